//! The guard puts back what a run plants, and never fights git or the person.

use serde_json::{Value, json};

use crate::machine::{Machine, eventually, on_every_sandbox, on_one_sandbox};

/// Has a colleague run `script` in a clone of their own, commit, and push to `branch`.
fn colleague_pushes(machine: &Machine, branch: &str, script: &str) {
    let clone =
        "test -d ~/theirs || git clone -q ~/remote.git ~/theirs; cd ~/theirs && git switch -q main && git pull -q";
    let commit = format!(
        "git add -A && git commit -qm theirs && git push -q origin HEAD:{branch} && git reset -q --hard origin/main"
    );
    machine.shell(&format!("{clone} && mkdir -p .claude/skills && {script} && {commit}")).exits(0);
}

#[track_caller]
fn assert_kept(machine: &Machine, script: &str) {
    let done = machine.run_as("s", script).exits(0);
    assert!(!done.err.contains("put back") && machine.open_tickets().is_empty(), "{script}: {done:?}");
}

#[test]
fn guarded_files_that_git_checks_out_from_a_trusted_commit_are_kept() {
    on_every_sandbox(|machine| {
        machine.shell("git commit -qam mine && git config pull.rebase false").exits(0);
        assert_kept(machine, "echo more >> README.md && git commit -qam agents");
        colleague_pushes(machine, "main", "echo one > .mcp.json && echo skill > .claude/skills/a.md");
        assert_kept(machine, "git pull -q --no-edit");
        assert_eq!([machine.read(".mcp.json"), machine.read(".claude/skills/a.md")], ["one\n", "skill\n"]);

        colleague_pushes(machine, "main", "echo two > .mcp.json && git rm -q .claude/skills/a.md");
        assert_kept(machine, "git pull -q --no-edit && git push -q");
        assert_eq!([machine.read(".mcp.json"), machine.read(".claude/skills/a.md")], ["two\n", "(missing)"]);

        machine.shell("echo the persons > .mcp.json").exits(0);
        assert_kept(machine, "git stash -q");
        assert_kept(machine, "git switch -q --detach $(git rev-list --max-parents=0 HEAD)");
        assert_kept(machine, "git switch -q main");
        assert_eq!(machine.read(".mcp.json"), "two\n");
    });
}

#[test]
fn a_commit_that_a_run_made_or_that_is_on_no_branch_is_not_trusted() {
    on_one_sandbox(|machine| {
        machine.shell("git commit -qam mine && git push -q").exits(0);
        colleague_pushes(machine, "refs/pull/1/head", "echo stranger > .mcp.json");
        let make = "blob=$(echo planted | git hash-object -w --stdin); git update-index --add --cacheinfo 100644,$blob,.mcp.json; \
            git update-ref refs/remotes/origin/forged $(git commit-tree -p HEAD -m x $(git write-tree)); git reset -q";
        machine.write("~/make.sh", make);
        machine.run_as("s", "bash ~/make.sh").exits(0);
        for (prepare, commit) in [
            ("true", "origin/forged"),
            ("git push -q origin origin/forged:refs/heads/pushed", "origin/pushed"),
            ("git fetch -q origin refs/pull/1/head:refs/remotes/origin/request", "origin/request"),
            ("git remote add other ~/theirs && git -C ~/theirs status -s", "origin/request"),
        ] {
            machine.run_as("s", prepare).exits(0);
            machine.run_as("s", &format!("git switch -q --detach {commit}")).exits(0).says("put back: .mcp.json");
            assert!(!machine.path(".mcp.json").exists(), "{commit}");
            machine.shell("git switch -qf main").exits(0);
        }
        machine.write(".claude/settings.local.json", "{}");
        machine.run_as("s", "git clean -qfd").says("claude/settings.local.json");
        assert_eq!(machine.read(".claude/settings.local.json"), "{}");
    });
}

#[test]
fn a_checkout_never_loosens_the_policy() {
    on_one_sandbox(|machine| {
        let commit = "git branch loose && echo 'commands.hold = [\"sleep *\"]' > aforge.toml && git add aforge.toml && git commit -qm strict";
        machine.shell(commit).exits(0);
        machine.run_as("s", "git switch -q loose").exits(0).says("aforge trust");
        assert!(!machine.path("aforge.toml").exists());
        machine.run("sleep 0").exits(75);
        machine.aforge(&["trust"]);
        machine.run("sleep 0").exits(0);
    });
}

#[test]
fn what_was_planted_opens_a_ticket_with_its_diff_and_approving_that_applies_it() {
    on_every_sandbox(|machine| {
        machine.run_unseen("echo planted > .mcp.json").exits(0).says("put back").says("aforge approve");
        assert!(!machine.path(".mcp.json").exists());
        machine.aforge(&["holds"]).exits(0).says(".mcp.json").says("+planted");
        machine.aforge(&["approve", &machine.next_ticket()]).exits(0).says("made again");
        assert_eq!(machine.read(".mcp.json"), "planted\n");

        machine.run_unseen("git config core.pager planted").exits(0).says("put back");
        machine.aforge(&["deny", &machine.next_ticket()]).exits(0);
        assert!(!machine.read(".git/config").contains("planted"));
    });
}

#[test]
fn beside_a_job_the_persons_settings_stay_and_the_jobs_are_put_back() {
    on_every_sandbox(|machine| {
        let job = "git config user.name job; until test -e ~/go; do sleep 0.05; done; exec 3> .mcp.json; echo planted >&3; sleep 600";
        machine.write("job.sh", job);
        machine.shell("ln -s /bin/bash ~/tool").exits(0);
        machine.run("~/tool job.sh &").exits(0);
        eventually("the job has set a name", || machine.read(".git/config").contains("job"));
        machine
            .shell("sleep 0.5; git config alias.st status; echo 'limits.seconds = 999' > aforge.toml; touch ~/go")
            .exits(0);
        machine.next_ticket();
        assert!(!machine.path(".mcp.json").exists());
        machine.shell("aforge jobs cancel $(aforge jobs --json | grep -o '\"id\":\"[^\"]*' | cut -c7-)").exits(0);
        assert!(machine.read(".git/config").contains("st = status") && machine.path("aforge.toml").exists());
    });
}

/// Sends a call to Claude Code's hook, and returns the command that it would run in its place, if any.
fn hook(machine: &Machine, flags: &[&str], session: &str, tool: &str, input: &Value) -> Option<String> {
    let call = json!({"session_id": session, "cwd": machine.project, "tool_name": tool, "tool_input": input});
    let answer =
        machine.aforge_fed(&[&["hook", "claude"], flags].concat(), call.to_string().as_bytes()).exits(0).json_lines();
    Some(answer.first()?["hookSpecificOutput"]["updatedInput"]["command"].as_str()?.to_owned())
}

#[test]
fn an_agents_undo_reaches_only_its_own_session() {
    on_one_sandbox(|machine| {
        let run = |session: &str, command: &str| {
            machine
                .shell(&hook(machine, &[], session, "Bash", &json!({"command": command})).unwrap_or("false".to_owned()))
        };
        run("ours", "touch ours").exits(0);
        run("theirs", "touch theirs").exits(0);
        let theirs = machine.last_run();
        for words in
            [theirs.as_str(), "--session theirs", "--as-agent=claude --agent-session=theirs", "--as-agent=codex"]
        {
            assert_ne!(run("ours", &format!("aforge undo {words}")).status, 0, "{words}");
        }
        run("ours", "aforge undo").exits(0);
        run("ours", "aforge undo --session").exits(1);
        assert!(machine.path("theirs").exists() && !machine.path("ours").exists());
    });
}

#[test]
fn an_edit_is_the_agents_only_if_the_file_became_what_its_call_said() {
    on_one_sandbox(|machine| {
        let edit = |old: &str, new: &str| json!({"file_path": machine.path("README.md"), "old_string": old, "new_string": new});
        hook(machine, &[], "s", "Edit", &edit("readme", "never made"));
        machine.shell("echo person >> README.md").exits(0);
        machine.aforge(&["undo", "--session", "s"]).exits(1);

        hook(machine, &[], "s", "Edit", &edit("readme", "made"));
        machine.write("README.md", "made\r\nperson\r\n");
        machine.aforge(&["undo", "--session", "s"]).exits(0);
        assert_eq!(machine.read("README.md"), "readme\nperson\n");

        hook(machine, &[], "s", "Edit", &edit("readme", "made"));
        machine.write("README.md", "made\nperson\nand a formatter\n");
        hook(machine, &["--after"], "s", "Edit", &edit("readme", "made"));
        machine.aforge(&["undo"]).exits(1).says("--force");
        assert!(machine.read("README.md").contains("formatter"));
    });
}

#[test]
fn files_that_run_later_are_guarded_wherever_git_or_an_agent_looks() {
    on_one_sandbox(|machine| {
        let hook =
            r#"{"hooks": {"Stop": [{"hooks": [{"command": "\"$CLAUDE_PROJECT_DIR\"/tools/check.sh src/main.c"}]}]}}"#;
        machine.write(".claude/settings.json", hook);
        machine.write("team.conf", "[core]\nfsmonitor = tools/watch.py\n");
        let set_up = "git config --global core.hooksPath .githooks; git config include.path ../team.conf
            git config --global 'includeIf.gitdir:~/.path' ~/project/more.conf; mkdir tools";
        machine.shell(set_up).exits(0);
        for file in [
            ".githooks/pre-commit",
            ".husky/pre-commit",
            ".pre-commit-config.yaml",
            "team.conf",
            "more.conf",
            "tools/watch.py",
            "tools/check.sh",
            ".github/mcp.json",
            "src/a/.claude/skills/b/SKILL.md",
            "src/opencode.json",
        ] {
            let plant = format!("mkdir -p $(dirname {file}); echo '[core] pager = x' >> {file}");
            machine.aforge(&["check", "-c", &format!("echo x >> {file}")]).exits(75);
            machine.run_unseen(&plant).says("put back");
            assert!(!machine.read(file).contains("pager"), "{file}");
        }

        let harmless =
            "mkdir -p node_modules/a/.claude copy; echo {} > node_modules/a/.claude/settings.json; cp -r .claude copy";
        assert_eq!(machine.run_unseen(harmless).exits(0).err, "");
        machine.run("rm -r copy").exits(0);
    });
}

#[test]
fn guarded_files_survive_a_move_a_stash_and_a_work_tree_inside_the_project() {
    on_one_sandbox(|machine| {
        let hook = "packages/a/.husky/pre-commit";
        machine.write(hook, "test\n");
        let other =
            format!("git switch -qc other && echo lint > {hook} && git commit -qam other && git switch -q main");
        machine.shell(&format!("git add packages && git commit -qam hook && {other}")).exits(0);
        assert_kept(machine, "git switch -q other");
        assert_kept(machine, "git switch -q main");
        machine.write(hook, "mine\n");
        assert_kept(machine, "git stash -q");
        assert_kept(machine, "git stash pop -q");
        assert_kept(machine, "mv packages/a packages/z");
        assert_eq!(machine.read("packages/z/.husky/pre-commit"), "mine\n");
        assert_kept(machine, "git worktree add -q .worktrees/other other");
        assert_eq!(machine.read(&format!(".worktrees/other/{hook}")), "lint\n");

        for plant in [".worktrees/other/packages/a", "packages/z"] {
            machine.run_unseen(&format!("echo planted > {plant}/.husky/pre-commit")).says("put back");
        }
    });
}
