//! What a ticket shows, and what an approval then covers.

use serde_json::{Value, json};

use crate::machine::{Machine, lacks, on_every_sandbox, on_one_sandbox};

fn summary(ticket: &Value) -> &str {
    ticket["preview"]["summary"].as_str().unwrap()
}

/// Every name, mode and checksum in the home, apart from the project and aforge's own.
fn home(machine: &Machine) -> String {
    let skipped = "-path ./project -prune -o -path ./.local -prune -o -path ./.config -prune -o -path ./.cache -prune";
    machine.shell(&format!("cd; find . {skipped} -o -printf '%p %y %m %l\\n' -type f -exec cksum {{}} + | sort")).out
}

fn with_overlays(test: impl Fn(&Machine)) {
    on_every_sandbox(|machine| match machine.tier {
        "bubblewrap" if machine.shell("bwrap --help | grep -e --overlay-src").status != 0 => lacks("bubblewrap 0.11"),
        "bubblewrap" => test(machine),
        _ => assert!(summary(&machine.hold("echo x > ~/x")).starts_with("none: a throw-away run takes")),
    });
}

#[test]
fn a_ticket_has_the_real_diff_and_the_approved_run_does_just_that_and_can_be_undone() {
    with_overlays(|machine| {
        machine
            .shell("cd; mkdir -p old/deep && echo gone > old/deep/f && echo a=1 > settings && echo 1 > renamed")
            .exits(0);
        let cases = [
            ("sed -i s/notes/NOTES/ ~/notes/a.md", "notes/a.md: changed\n@@ -1 +1 @@\n-notes\n+NOTES\n"),
            ("cp src/main.py ~/notes/", "notes/main.py: nothing -> file 644\n@@ -0,0 +1,2 @@\n+one\n+two\n"),
            ("mkdir -p ~/a/b && echo $((6 * 7)) > ~/a/b/c", "a/b/c: nothing -> file 644\n@@ -0,0 +1 @@\n+42\n"),
            ("rm -r ~/old", "old/deep/f: file 644 -> nothing\n@@ -1 +0,0 @@\n-gone\n"),
            ("rm -r ~/old && mkdir ~/old", "old/deep: folder 755 -> nothing\n"),
            ("chmod 700 ~/notes", "notes: folder 755 -> folder 700\n"),
            ("mv ~/renamed ~/notes/b", "renamed: file 644 -> nothing\n"),
            (
                "python3 -c 'import sys; print(sys.stdin.read().upper())' < README.md >> ~/settings; rm README.md",
                "+README\n",
            ),
        ];
        for (script, shown) in cases {
            let before = (home(machine), machine.tree());
            let ticket = machine.hold(&format!("umask 22; {script}"));
            let describe =
                |file: &Value| ["path", "change", "diff"].map(|name| file[name].as_str().unwrap().to_owned());
            let files = ticket["preview"]["files"].as_array().unwrap().iter().map(describe);
            let text: String = files.map(|[path, change, diff]| format!("{path}: {change}\n{diff}")).collect();
            assert!(text.contains(shown), "{script}: {}\n{text}", summary(&ticket));
            assert_eq!((home(machine), machine.tree()), before, "{script}");

            machine.approve(&ticket).exits(0);
            let done = machine.run(&format!("umask 22; {script}")).exits(0);
            assert!(home(machine) != before.0 && !done.err.contains("unlike"), "{script}: {done:?}");
            machine.aforge(&["undo"]).exits(0);
            assert_eq!((home(machine), machine.tree()), before, "{script}");
        }
        assert_eq!(machine.shell("ls ~/.local/state/aforge | grep preview").out, "");
    });
}

#[test]
fn a_throw_away_run_leaves_nothing_reaches_nothing_and_shows_no_secret() {
    with_overlays(|machine| {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let (port, mark) = (listener.local_addr().unwrap().port(), format!("/tmp/aforge-trial-{}", std::process::id()));
        machine.variables.borrow_mut().push(("MY_TOKEN", "hunter2".to_owned()));
        machine.shell("ln -s /bin/bash ~/tool").exits(0);
        let unseen = format!(
            "touch {mark} made ~/other; cat ~/.ssh/id*; printenv | grep ^MY_ | cut -c10-24; echo > /dev/tcp/127.0.0.1/{port}"
        );
        machine.write("steps", unseen);
        let ticket = machine.hold("~/tool < steps >> ~/notes/a.md");
        assert_eq!(ticket["preview"]["files"].as_array().unwrap().len(), 1, "{ticket}");
        assert_eq!(ticket["preview"]["files"][0]["diff"], "@@ -1 +1,2 @@\n notes\n+aforge-stand-in\n");
        listener.set_nonblocking(true).unwrap();
        assert!(
            listener.accept().is_err() && ["made", "~/other", &mark].iter().all(|path| !machine.path(path).exists())
        );

        machine.set_user_settings("tickets.preview_seconds = 1\ncommands.hold = ['date']");
        let causes = [
            ("rm ~/.ssh/id_ed25519", "could show a secret"),
            ("cat .env > ~/copy", "could show a secret"),
            ("curl -s http://localhost:1/ > ~/page", "reaches the network"),
            ("date > ~/now", "not even tried"),
            ("sleep 60 > ~/slow", "did not end"),
            ("sudo true", "no sandbox"),
            ("npm publish", "another machine"),
        ];
        for (script, cause) in causes {
            let ticket = machine.hold(script);
            assert!(
                summary(&ticket).starts_with("none: ") && summary(&ticket).contains(cause),
                "{script}: {}",
                summary(&ticket)
            );
        }
        let call = json!({"hook_event_name": "PreToolUse", "cwd": machine.project, "tool_name": "Bash", "tool_input": {"command": "aforge holds"}});
        machine.aforge_fed(&["hook", "claude"], call.to_string().as_bytes()).says("holds --as-agent");
        assert!(
            machine.aforge(&["holds"]).out.contains("+aforge-")
                && !machine.aforge(&["holds", "--as-agent"]).out.contains("+aforge-")
        );
    });
}

#[test]
fn an_approved_run_stops_if_what_it_changes_or_copies_has_changed_since() {
    on_every_sandbox(|machine| {
        let script = "cat README.md >> ~/notes/a.md";
        for edit in ["echo mine >> ~/notes/a.md", "echo more >> README.md"] {
            let ticket = machine.hold(script);
            machine.approve(&ticket).exits(0);
            machine.shell(edit).exits(0);
            machine.run(script).exits(75).says("no longer as in its preview");
            assert_ne!(machine.next_ticket(), ticket["id"]);
        }
        machine.shell("touch README.md").exits(0);
        machine.run_approved(|| machine.run(script)).exits(0);
        assert_eq!(machine.read("~/notes/a.md"), "notes\nmine\nreadme\nmore\n");
        machine.aforge(&["undo", "--as-agent=claude"]).exits(1).says("no run in this project");
        machine.shell("echo later >> ~/notes/a.md").exits(0);
        machine.aforge(&["undo"]).exits(1).says("somebody else has changed that too");
        machine.aforge(&["undo", "--force"]).exits(0);
        assert_eq!(machine.read("~/notes/a.md"), "notes\nmine\n");
    });
}

#[test]
fn a_run_that_does_other_than_its_preview_says_so() {
    with_overlays(|machine| {
        machine.run_approved(|| machine.run("date +%N > ~/now")).exits(0).says("unlike its preview");
        assert_eq!(machine.last_receipt("outcome")["unlike_preview"], true);
    });
}

#[test]
fn a_force_push_shows_the_commits_that_the_remote_would_lose_as_it_now_is() {
    on_every_sandbox(|machine| {
        let push_theirs = |subject: &str| {
            machine.shell(&format!("cd ~/theirs && git commit -q --allow-empty -m {subject} && git push -q")).exits(0)
        };
        machine.shell("git clone -q ~/remote.git ~/theirs && git push -q origin main:spare").exits(0);
        assert_eq!(summary(&machine.hold("git push -f")), "the remote would lose no commit from main");
        push_theirs("never-fetched");
        let (before, ticket) = (machine.tree(), machine.hold("git push -f"));
        assert_eq!(summary(&ticket), "the remote would lose 1 commit from main");
        assert!(ticket["preview"]["commits"][0].as_str().unwrap().contains(" never-fetched (Test, "));
        assert_eq!(machine.tree(), before);

        machine.approve(&ticket).exits(0);
        push_theirs("after-the-approval");
        assert_eq!(summary(&machine.hold("git push -f")), "the remote would lose 2 commits from main");
        assert_eq!(
            summary(&machine.hold("git push origin +HEAD:new :spare")),
            "the remote would lose no commit from new, and no commit from spare"
        );
        assert!(summary(&machine.hold("git commit --amend -m x && git push -f")).starts_with("none: an earlier part"));
        assert!(summary(&machine.hold("git push --mirror")).starts_with("none: "));
    });
}

#[test]
fn an_agents_own_edit_outside_the_project_shows_its_arguments_and_can_be_undone() {
    on_one_sandbox(|machine| {
        machine.set_user_settings("agents.wait_seconds = 0");
        let input = json!({"file_path": machine.path("~/notes/a.md"), "content": "rewritten\n"});
        let call =
            json!({"hook_event_name": "PreToolUse", "cwd": machine.project, "tool_name": "Write", "tool_input": input});
        let ask = || machine.aforge_fed(&["hook", "claude"], call.to_string().as_bytes()).exits(0);
        ask().says("deny");
        machine.aforge(&["holds"]).says(r#""content": "rewritten\n""#);
        machine.aforge(&["approve", &machine.next_ticket()]).exits(0);
        assert_eq!(ask().out, "");
        machine.write("~/notes/a.md", "rewritten\n");
        machine.aforge(&["undo"]).exits(0);
        assert_eq!(machine.read("~/notes/a.md"), "notes\n");
    });
}
