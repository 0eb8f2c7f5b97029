use rustix::process::{Pid, Signal, kill_process};

use crate::machine::{eventually, finish, on_every_sandbox, on_one_sandbox};

#[test]
fn undo_gives_back_an_identical_tree() {
    on_every_sandbox(|machine| {
        machine.write("setup.sh", "echo TOKEN=lost > .env");
        for script in [
            "rm -rf src",
            "git reset --hard",
            "git clean -fdx",
            "sh setup.sh",
            "git add -A && git commit -qm all",
            "rm -rf * .git/objects",
        ] {
            let before = machine.tree();
            machine.run(script).exits(0);
            assert_ne!(machine.tree(), before, "{script}");
            machine.aforge(&["undo"]).exits(0);
            assert_eq!(machine.tree(), before, "{script} on {}", machine.tier);
        }
    });
}

#[test]
fn deleting_the_whole_project_takes_approval_and_can_still_be_undone() {
    on_every_sandbox(|machine| {
        for script in ["rm -rf .git", "rm -rf ~/project"] {
            let before = machine.tree();
            machine.run_approved(|| machine.run(script)).exits(0);
            assert!(!machine.path(".git").exists());
            machine.aforge(&["undo", machine.receipts().last().unwrap()["id"].as_str().unwrap()]).exits(0);
            assert_eq!(machine.tree(), before, "{script} on {}", machine.tier);
        }
    });
}

#[test]
fn a_later_edit_is_kept_unless_forced_and_even_then_is_not_lost() {
    on_one_sandbox(|machine| {
        machine.run("echo new > README.md; mkdir made").exits(0).says("aforge undo");
        machine.shell("echo later >> README.md; echo mine > made/file").exits(0);
        let latest = machine.tree();
        machine.aforge(&["undo"]).exits(1).says("README.md, made/file").says("--force");
        machine.aforge(&["undo", "--dry-run", "--force"]).exits(0).says("delete made/");
        assert_eq!(machine.tree(), latest);
        machine.aforge(&["undo", "--force"]).exits(0);
        assert_eq!(machine.read("README.md"), "readme\n");
        machine.aforge(&["undo", machine.receipts().last().unwrap()["run"].as_str().unwrap()]).exits(0);
        assert_eq!(machine.tree(), latest);
    });
}

#[test]
fn repeated_undo_walks_back_and_diff_shows_what_it_would_revert() {
    on_one_sandbox(|machine| {
        for script in ["echo 2 >> README.md", "echo 3 >> README.md", "cat README.md"] {
            machine.run(script).exits(0);
        }
        machine.aforge(&["diff"]).exits(0).says("+++ b/README.md\n@@ -1,2 +1,3 @@\n readme\n 2\n+3\n");
        machine.shell("aforge undo && cd src && aforge undo").exits(0);
        assert_eq!(machine.read("README.md"), "readme\n");
        machine.aforge(&["undo"]).exits(1).says("no run in this project");
    });
}

#[test]
fn undo_never_breaks_later_work_in_git() {
    on_one_sandbox(|machine| {
        machine.run("git reset -q --hard").exits(0);
        machine.shell("touch README.md && git status").exits(0);
        machine.aforge(&["undo"]).exits(0);
        machine.run("git add src/draft.py").exits(0);
        machine.shell("git commit -qm later").exits(0);
        machine.aforge(&["undo", "--force"]).exits(0);
        machine.shell("git fsck --strict && git show HEAD:src/draft.py").exits(0);
    });
}

#[test]
fn a_run_can_be_undone_after_aforge_itself_was_killed() {
    on_one_sandbox(|machine| {
        let before = machine.tree();
        let child = machine.start_unseen(&[], "git config core.pager x; rm -r src; sleep 600");
        eventually("the files are gone", || !machine.path("src").exists());
        kill_process(Pid::from_child(&child), Signal::KILL).unwrap();
        finish(child);
        machine.aforge(&["undo"]).exits(0).says("put back");
        assert_eq!(machine.tree(), before);
    });
}

#[test]
fn a_file_too_big_to_save_is_named_and_destroying_it_is_held() {
    on_one_sandbox(|machine| {
        machine.shell("truncate -s 3G data/huge.bin").exits(0);
        machine.run("touch new").exits(0).says("no snapshot holds data/huge.bin");
        machine.run("rm -rf data").exits(75).says("too big");
        machine.aforge(&["gc", "--days", "0"]).exits(0).says("Forgot 1 run");
        machine.aforge(&["undo"]).exits(1);
    });
}

#[test]
fn undoing_one_of_two_agents_runs_never_silently_takes_the_others_work_or_the_persons() {
    on_one_sandbox(|machine| {
        let start = |actor: &str, own: &str| {
            let script = format!("echo {actor} | tee {own} >> shared; until test -e ~/go; do sleep 0.05; done");
            let child = machine.start(&["run", "--actor", actor, "--session", actor, "-c", &script]);
            eventually("it has begun", || machine.read("shared").contains(actor));
            child
        };
        machine.write("shared", "");
        let first = start("first", "a.txt");
        let second = start("second", "b.txt");
        machine.shell("echo first | tee -a a.txt; echo second >> b.txt; echo person >> README.md; touch ~/go").exits(0);
        [first, second].into_iter().for_each(|child| _ = finish(child).exits(0));
        let intent = machine.receipts().into_iter().find(|receipt| receipt["kind"] == "intent").unwrap();
        let (run, all) = (intent["id"].as_str().unwrap(), machine.tree());

        machine.aforge(&["undo", run]).exits(1).says("README.md").says("shared").says("another run");
        assert_eq!(machine.tree(), all);
        machine.aforge(&["undo", run, "--force"]).exits(0).says("left: b.txt").says("put back: README.md");
        assert_eq!([machine.read("a.txt"), machine.read("b.txt")], ["(missing)", "second\nsecond\n"]);
        machine.aforge(&["undo", machine.last_receipt("outcome")["run"].as_str().unwrap()]).exits(0);
        assert_eq!(machine.tree(), all);
    });
}

#[test]
fn a_persons_edit_during_a_run_is_named_when_undo_takes_it() {
    on_one_sandbox(|machine| {
        let child = machine.start(&["run", "-c", "echo made > a.txt; until test -e ~/go; do sleep 0.05; done"]);
        eventually("it has begun", || machine.path("a.txt").exists());
        machine.shell("echo person >> README.md; touch ~/go").exits(0);
        finish(child).exits(0);
        machine.aforge(&["undo"]).exits(0).says("put back: README.md");
    });
}

#[test]
fn kills_and_disk_faults_lose_nothing() {
    on_one_sandbox(|machine| {
        machine.write("~/faults.py", include_str!("../../../../trials/faults.py"));
        machine.shell("mkdir ~/trial && cd ~/trial && python3 ~/faults.py \"$(command -v aforge)\" 25 15 7").exits(0);
    });
}
