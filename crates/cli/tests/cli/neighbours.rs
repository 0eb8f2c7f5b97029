//! A linked work tree, and a second repository that the user has named, need no ticket.

use serde_json::json;

use crate::hooks::{ask, tool_call};
use crate::machine::{on_every_sandbox, on_one_sandbox};

#[test]
fn work_in_a_linked_tree_needs_no_ticket_and_is_guarded_and_undone() {
    on_every_sandbox(|machine| {
        machine.shell("ln -s /bin/bash ~/tool").exits(0);
        machine.run("git worktree add -q ../tree -b other").exits(0);
        machine.run("cd ../tree && echo new > new && git add new && git commit -qm new").exits(0);
        machine.run("git -C ../tree commit -q --allow-empty -m more").exits(0);
        machine.write("~/steps", "echo built > built; echo {} > .mcp.json; cat ../project/.env");
        machine.run("cd ../tree && ~/tool < ~/steps").exits(0).says("put back").says("[masked:TOKEN]");
        assert!(machine.path("~/tree/built").exists() && !machine.path("~/tree/.mcp.json").exists());
        machine.aforge(&["undo"]).exits(0);
        assert!(!machine.path("~/tree/built").exists() && machine.path("~/tree/new").exists());

        machine.run("rm -rf ../tree").exits(75);
        machine.run("touch here ../tree/there").exits(75);
        machine.write("aforge.toml", "commands.deny = ['touch']");
        machine.run("cd ../tree && touch there").exits(77);
    });
}

#[test]
fn a_folder_that_a_command_lists_as_a_work_tree_is_not_one() {
    on_one_sandbox(|machine| {
        machine.run_unseen("mkdir -p .git/worktrees/a && echo ~/notes/.git > .git/worktrees/a/gitdir").exits(0);
        machine.run("cd ../notes && echo more >> a.md").exits(75);
    });
}

#[test]
fn a_second_repository_that_the_user_named_is_undone_with_the_session() {
    on_one_sandbox(|machine| {
        let named = json!({"permissions": {"additionalDirectories": ["~/notes"]}}).to_string();
        let append = "cd ../notes && echo more >> a.md";
        machine.write(".claude/settings.json", &named);
        machine.run_as("a", append).exits(75);

        machine.write("~/.claude/settings.json", &named);
        machine.run(append).exits(75);
        machine.run_as("a", append).exits(0);
        machine.run_as("a", "rm README.md").exits(0);
        let write =
            tool_call(machine, "a", "Write", json!({"file_path": machine.path("~/notes/b.md"), "content": "b"}));
        assert!(ask(machine, "claude", &write).is_null());
        machine.write("~/notes/b.md", "b");

        machine.aforge(&["undo", "--session", "a"]).exits(0);
        assert_eq!(
            ["~/notes/a.md", "~/notes/b.md", "README.md"].map(|file| machine.read(file)),
            ["notes\n", "(missing)", "readme\n"]
        );
    });
}
