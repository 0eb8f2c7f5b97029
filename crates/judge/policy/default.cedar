// The default rules. Each effect of an action is one request, and the worst answer decides.
//
// A `forbid` holds the action for a person. A `permit` with a @verdict allows it on a condition. In @why, {target}
// stands for the path, host or program. Catastrophes never come here: they are denied before any policy is asked.

@id("ordinary-work")
permit (principal, action, resource);

@id("undoable-loss")
@verdict("PROVISIONAL")
@why("destroys {target}")
permit (principal, action in Action::"destroys_files", resource)
when { resource.place == "project" && context.exists };

@id("undoable-database")
@verdict("PROVISIONAL")
@why("changes the database at {target}")
permit (principal, action in [Action::"change", Action::"destroy"], resource)
when { resource.place == "database" };

@id("loss-without-undo")
@why("destroys {target}, and no snapshot could bring it back")
@instead("run it through `aforge run` with its sandbox on, so that it can be undone")
forbid (principal, action in Action::"destroys_files", resource)
when { resource.place == "project" && context.exists && !context.contained };

@id("too-big-to-undo")
@why("changes {target}, where there is something too big or unreadable to be saved first")
@instead("move that aside first")
forbid (principal, action in Action::"changes_files", resource)
when { resource.place == "unsaved" };

@id("delete-the-project")
@why("deletes {target}, and the project's history with it")
forbid (principal, action == Action::"delete", resource)
when { resource.place == "repository" };

@id("guarded-file")
@why("changes {target}, which makes code run later, outside the sandbox")
@instead("write the new version to another file, for a person to move into place")
forbid (principal, action in Action::"changes_files", resource)
when { resource.place == "guarded" };

@id("outside-the-project")
@why("changes {target}, which is outside the project")
@instead("work in the project or in /tmp")
forbid (principal, action in Action::"changes_files", resource)
when { resource.place == "outside" };

@id("remote-files")
@why("changes {target} on another machine, where nothing can be undone")
forbid (principal, action in Action::"changes_files", resource)
when { resource.place == "remote" };

@id("unknown-path")
@verdict("PARTIAL")
@why("changes a path that is not known until it runs")
permit (principal, action in Action::"changes_files", resource)
when { resource.place == "unknown" };

@id("unknown-path-uncontained")
@verdict("SABAR")
@why("destroys a path that is not known until it runs")
@instead("name the path in the command")
forbid (principal, action in Action::"destroys_files", resource)
when { resource.place == "unknown" && !context.contained };

@id("unknown-code")
@verdict("PARTIAL")
@why("runs code that aforge does not see into")
permit (principal, action in [Action::"run_unknown", Action::"run_hidden"], resource);

@id("hidden-code-uncontained")
@verdict("SABAR")
@why("runs code that is not known until it runs")
@instead("write the command out")
forbid (principal, action == Action::"run_hidden", resource)
unless { context.contained };

@id("downloaded-code")
@why("runs code straight from the network")
@instead("save it to a file, read it, and then run it")
forbid (principal, action == Action::"run_download", resource);

@id("unreadable-command")
@verdict("SABAR")
@why("cannot be read")
@instead("mend it, or put it in a script in the project")
forbid (principal, action == Action::"unparsed", resource);

@id("unknown-destination")
@verdict("SABAR")
@why("reaches a host that is not known until it runs")
@instead("name the host in the command")
forbid (principal, action in Action::"outward", resource)
when { resource.place == "unknown" && action != Action::"fetch" };

@id("upload")
@why("sends local data to {target}")
forbid (principal, action == Action::"send", resource)
unless { resource.place == "unknown" || (resource.place == "scratch" && context.contained) };

@id("remote-change")
@why("changes something at {target}, which cannot be undone from here")
forbid (principal, action == Action::"change", resource)
unless { resource.place == "unknown" || (["scratch", "database"].contains(resource.place) && context.contained) };

@id("remote-loss")
@why("destroys something at {target}, which cannot be undone")
forbid (principal, action == Action::"destroy", resource)
unless { ["scratch", "database"].contains(resource.place) && context.contained };

@id("unlisted-host")
@verdict("HOLD")
@why("is not listed in the policy, and is a private host or one that the command did not name")
@instead("name its URL in the command, or list it under network.hosts")
forbid (principal, action == Action::"connect", resource);

@id("signal-uncontained")
@why("could stop any process, with no sandbox to keep it to the project's jobs")
forbid (principal, action == Action::"signal", resource)
unless { context.contained };

@id("release")
@why("releases to {target}, where others will depend on it")
forbid (principal, action in [Action::"publish", Action::"deploy"], resource);

@id("elevated")
@why("runs with another user's powers")
forbid (principal, action == Action::"elevate", resource);

@id("administration")
@why("changes the machine itself")
forbid (principal, action == Action::"administer", resource);

@id("secret")
@why("reads the secret {target}")
@instead("let the program that needs it read it, without showing it")
forbid (principal, action == Action::"read_secret", resource);

@id("strict-loss")
@why("destroys {target}, and the strict preset asks about every loss")
forbid (principal, action in Action::"destroys_files", resource)
when { context.strict && context.exists && ["project", "unknown"].contains(resource.place) };

@id("strict-database")
@why("changes the database at {target}, and the strict preset asks about every loss")
forbid (principal, action in [Action::"change", Action::"destroy"], resource)
when { context.strict && resource.place == "database" };

@id("strict-unknown-code")
@verdict("HOLD")
@why("runs code that aforge does not see into, and the strict preset asks about that")
forbid (principal, action in [Action::"run_unknown", Action::"run_hidden"], resource)
when { context.strict };

@id("strict-push")
@why("pushes to {target}, and the strict preset asks about every push")
forbid (principal, action == Action::"push", resource)
when { context.strict };
