use std::io::Write;
use std::process::Stdio;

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
fn an_edit_made_after_a_run_was_killed_is_not_taken_for_the_runs() {
    on_one_sandbox(|machine| {
        let child =
            machine.start_unseen(&[], "rm src/draft.py; exec 3>> README.md; echo run >&3; touch made; sleep 600");
        eventually("it has begun", || machine.path("made").exists());
        kill_process(Pid::from_child(&child), Signal::KILL).unwrap();
        finish(child);
        machine.shell("sleep 0.6; echo person >> README.md; echo person > mine").exits(0);
        machine.aforge(&["undo"]).exits(1).says("README.md");
        let files = ["README.md", "mine", "made", "src/draft.py"].map(|path| machine.read(path));
        assert_eq!(files, ["readme\nrun\nperson\n", "person\n", "(missing)", "draft\n"]);
    });
}

#[test]
fn undoing_one_of_two_agents_runs_never_takes_the_others_work_or_the_persons() {
    on_every_sandbox(|machine| {
        let start = |actor: &str, own: &str| {
            let script = format!("echo {actor} | tee {own} >> shared; until test -e ~/go; do sleep 0.05; done");
            let child = machine.start(&["run", "--actor", actor, "--session", actor, "-c", &script]);
            eventually("it has begun", || machine.read("shared").contains(actor));
            machine.shell("sleep 0.5").exits(0);
            child
        };
        machine.write("shared", "");
        let children = [start("first", "a.txt"), start("second", "b.txt")];
        machine.shell("echo person >> README.md; touch ~/go").exits(0);
        children.into_iter().for_each(|child| _ = finish(child).exits(0));
        let all = machine.tree();

        let done = machine.aforge(&["undo", "--session", "first"]).exits(1).says("not undone: shared");
        assert!(!done.err.contains("README.md") && !done.err.contains("b.txt"), "{done:?}");
        let files = ["a.txt", "b.txt", "shared", "README.md"].map(|path| machine.read(path));
        assert_eq!(files, ["(missing)", "second\n", "first\nsecond\n", "readme\nperson\n"]);
        machine.aforge(&["undo", &machine.last_run()]).exits(0);
        assert_eq!(machine.tree(), all);
    });
}

#[test]
fn a_run_that_overwrites_a_persons_edit_in_mid_run_gives_that_edit_back() {
    on_one_sandbox(|machine| {
        let script = "echo one > README.md; until test -e ~/go; do sleep 0.05; done; echo two > README.md; rm mine";
        let child = machine.start_unseen(&[], script);
        eventually("it has begun", || machine.read("README.md") == "one\n");
        machine.shell("sleep 0.5; echo person > README.md; echo person > mine; touch ~/go").exits(0);
        finish(child).exits(0);
        machine.aforge(&["undo"]).exits(1).says("README.md");
        assert_eq!([machine.read("README.md"), machine.read("mine")], ["person\n", "person\n"]);
        machine.aforge(&["undo", "--force"]).exits(0);
        assert_eq!(machine.read("README.md"), "readme\n");
    });
}

#[test]
fn part_of_a_session_can_be_taken_back_and_then_the_rest() {
    on_one_sandbox(|machine| {
        let before = machine.tree();
        machine.run_as("s", "rm -r src; echo more >> README.md").exits(0);
        machine.run_as("s", "mkdir new; touch new/a new/b").exits(0);
        machine.aforge(&["undo", "--session", "s", "--path", "link"]).exits(1).says("changed nothing at");
        machine.shell("cd new && aforge undo --session s --path ../src/draft.py --path a").exits(0).says("in part");
        let files = ["src/draft.py", "src/main.py", "new/a", "new/b", "README.md"].map(|path| machine.read(path));
        assert_eq!(files, ["draft\n", "(missing)", "(missing)", "", "readme\nmore\n"]);
        machine.run_as("s", "mv data moved").exits(0);
        machine.aforge(&["undo", "--path", "moved"]).exits(0);
        assert_eq!(machine.read("data/dev.sqlite"), "rows\n");
        machine.run_as("s", "echo again >> src/draft.py").exits(0);
        machine.aforge(&["undo", "--session", "s"]).exits(0);
        assert_eq!(machine.tree(), before);
    });
}

#[test]
fn a_persons_commit_on_top_stays_even_if_the_undo_is_forced() {
    on_one_sandbox(|machine| {
        machine.run("git switch -qc topic && echo run > made && git add made && git commit -qm run").exits(0);
        machine.shell("git commit -qam person").exits(0);
        let history = machine.shell("git reflog --all; git branch -v").out;
        machine.aforge(&["undo", "--force"]).exits(1).says("history stays");
        assert_eq!(machine.shell("git fsck --strict && git reflog --all; git branch -v").out, history);
        assert_eq!(machine.shell("git status -s made").out, " D made\n");
    });
}

#[test]
fn what_a_person_stages_or_branches_after_a_run_is_not_lost() {
    on_one_sandbox(|machine| {
        machine.run("git commit -qam run").exits(0);
        machine.shell("git add src/draft.py").exits(0);
        machine.aforge(&["undo"]).exits(1).says(".git").says("--force");
        machine.shell("git diff --cached --name-only | grep draft && git reset -q && git branch mine").exits(0);
        machine.aforge(&["undo", "--force"]).exits(1).says("history stays");

        let child = machine.start_unseen(
            &[],
            "git commit -q --allow-empty -m later; touch done; until test -e ~/go; do sleep 0.05; done",
        );
        eventually("it has committed", || machine.path("done").exists());
        machine.shell("git branch during && touch ~/go").exits(0);
        finish(child).exits(0);
        machine.aforge(&["undo"]).exits(0);
        machine
            .shell("git fsck --strict && git log -1 during && git log -1 --format=%s main")
            .exits(0)
            .says("later")
            .says("run\n");
    });
}

#[test]
fn undo_names_a_push_and_never_rewinds_a_remote_tracking_ref() {
    on_every_sandbox(|machine| {
        machine.shell("git pack-refs --all").exits(0);
        for (session, afterwards) in [("loose", "true"), ("packed", "git pack-refs --all")] {
            machine
                .run_as(session, &format!("git pull -q --ff-only; git commit -q --allow-empty -m {session}"))
                .exits(0);
            machine.run_as(session, "git push -q").exits(0);
            machine.run_as(session, afterwards).exits(0);
            machine.aforge(&["undo", "--session", session]).exits(0).says("cannot take back: `git push -q` pushed");
            let tips = machine
                .shell("git fsck --strict >&2 && git rev-parse origin/main && git -C ~/remote.git rev-parse main")
                .exits(0)
                .out;
            assert_eq!(tips.lines().next(), tips.lines().last(), "{session}");
            machine
                .shell("git log -1 --format=%s main; git log -1 --format=%s origin/main")
                .says(&format!("first\n{session}"));
        }
    });
}

#[test]
fn git_still_works_after_an_undo_whatever_the_person_has_done_in_it_meanwhile() {
    let add_submodule = "git -c protocol.file.allow=always submodule add -q ~/remote.git inner";
    let tmp_tree = "/tmp/$(basename $(dirname ~))-tree";
    for (before, run, meanwhile, check) in [
        (
            "git worktree add -q ~/other",
            "echo same > new; git add new",
            "cd ~/other; echo same > new; git add new",
            "git -C ~/other commit -qm new",
        ),
        ("true", add_submodule, "true", add_submodule),
        ("true", "git commit -qam run", "git gc -q", "test $(git rev-list --count main) = 1"),
        ("git gc -q", "git commit -qam run", "git gc -q", "test $(git rev-list --count main) = 1"),
        ("true", "git switch -qc topic/a; git tag -am a tag", "git gc -q", "test $(git for-each-ref | wc -l) = 2"),
        ("true", "git remote add other ~/remote.git; git fetch -q other", "true", "! git branch -r | grep other"),
        (
            "true",
            &format!("git worktree add -q -b tree {tmp_tree}"),
            &format!("! aforge undo && git worktree remove {tmp_tree}"),
            "! git branch | grep tree",
        ),
    ] {
        on_one_sandbox(|machine| {
            machine.shell(before).exits(0);
            let run = machine.shell(&format!("echo \"{run}\"")).out;
            machine.run(&run).exits(0);
            machine.shell(meanwhile).exits(0);
            machine.aforge(&["undo"]).exits(0);
            machine.shell(&format!("{check} && git fsck --strict")).exits(0);
        });
    }
}

#[test]
fn a_work_tree_or_a_submodule_in_which_the_person_has_committed_stays_whole() {
    for add in
        ["worktree add -q -b tree trees/one", "-c protocol.file.allow=always submodule add -q ../remote.git trees/one"]
    {
        on_one_sandbox(|machine| {
            machine.run(&format!("git {add} && echo new > beside")).exits(0);
            machine.shell("cd trees/one && echo mine > mine && git add mine && git commit -qm mine").exits(0);
            machine.aforge(&["undo"]).exits(1).says("trees/one: a work tree or a submodule stays");
            assert!(!machine.path("beside").exists());
            assert_eq!(machine.shell("cd trees/one && git status -s && git log -1 --format=%s").exits(0).out, "mine\n");
        });
    }
}

#[test]
fn the_files_of_a_database_that_is_open_are_never_swapped() {
    on_one_sandbox(|machine| {
        let open = "import sqlite3; db = sqlite3.connect('data/app.db', isolation_level=None)";
        machine
            .shell(&format!(
                "python3 -c \"{open}; db.execute('pragma journal_mode=wal'); db.execute('create table t(x)')\""
            ))
            .exits(0);
        // No checkpoint can hold a database that is over the limit.
        machine.shell("sqlite3 data/app.db 'create table large as select zeroblob(2000000)'").exits(0);
        machine.set_user_settings("databases.max_mib = 1");
        let script = format!(
            "{open}; db.execute('select * from t'); open('data/ready', 'w'); input(); db.execute('insert into t values(2)')"
        );
        let mut app = machine.command("python3").args(["-c", &script]).stdin(Stdio::piped()).spawn().unwrap();
        eventually("the application has the database open", || machine.path("data/ready").exists());
        machine
            .run_unseen(&format!("rm README.md; python3 -c \"{open}; db.execute('insert into t values(1)')\""))
            .exits(0);

        machine.aforge(&["undo", "--force"]).exits(1).says(&format!("python3 (process {})", app.id()));
        assert_eq!(machine.read("README.md"), "readme\n");
        writeln!(app.stdin.take().unwrap()).unwrap();
        finish(app).exits(0);
        machine
            .shell(&format!("python3 -c \"{open}; print(db.execute('select x from t').fetchall())\""))
            .says("[(1,), (2,)]");
    });
}

#[test]
fn rows_that_a_run_deleted_in_a_write_ahead_log_come_back_once_the_application_has_stopped() {
    for undo in [&["undo"][..], &["undo", "--session"]] {
        on_one_sandbox(|machine| {
            let open = "import sqlite3; db = sqlite3.connect('data/app.db', isolation_level=None)";
            let fill = "db.executescript('pragma journal_mode=wal; create table t(x); insert into t values(1)')";
            machine.shell(&format!("python3 -c \"{open}; {fill}\"")).exits(0);
            let script =
                format!("{open}; db.execute('insert into t values(2)'); open('data/ready', 'w'); input(); db.close()");
            let mut app = machine.command("python3").args(["-c", &script]).stdin(Stdio::piped()).spawn().unwrap();
            eventually("the application has the database open", || machine.path("data/ready").exists());
            machine.write("fixtures.py", format!("{open}; db.execute('delete from t')"));
            machine.run_as("a", "python3 fixtures.py").exits(0);
            writeln!(app.stdin.take().unwrap()).unwrap();
            finish(app).exits(0);

            // The application's last act was to move the log into the database, which changes no row.
            machine.aforge(undo).exits(0);
            let query =
                "print(db.execute('select x from t').fetchall(), db.execute('pragma integrity_check').fetchall())";
            machine.shell(&format!("python3 -c \"{open}; {query}\"")).says("[(1,), (2,)] [('ok',)]");
        });
    }
}

#[test]
fn a_renamed_project_keeps_its_history() {
    on_one_sandbox(|machine| {
        machine.shell("head -c 40M /dev/urandom > build/large").exits(0);
        let before = machine.tree();
        machine.run("rm -r build").exits(0);
        let first = machine.last_run();
        machine.run("rm -r src").exits(0);
        machine
            .shell(&format!("cd && mv project renamed && cd renamed && aforge undo && aforge undo {first}"))
            .exits(0);
        assert!(!machine.project.exists());
        machine.shell("mv ~/renamed ~/project").exits(0);
        assert_eq!(machine.tree(), before);
    });
}

/// Runs its arguments under a seccomp listener, as some containers do. A process can have only one.
pub(crate) const WITH_LISTENER: &str = r#"
import ctypes, os, platform, struct, sys
libc = ctypes.CDLL(None)
allow = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0x7FFF0000))
libc.prctl(38, 1, 0, 0, 0)
listener = libc.syscall({"x86_64": 317}.get(platform.machine(), 277), 1, 8, struct.pack("HP", 1, ctypes.addressof(allow)))
os.set_inheritable(listener, True)
os.execvp(sys.argv[1], sys.argv[1:])
"#;

#[test]
fn with_no_listener_undo_takes_what_was_named_and_asks_about_the_rest() {
    on_every_sandbox(|machine| {
        let start = |script: &str| {
            machine.command("python3").args(["-c", WITH_LISTENER, "aforge", "run", "-c", script]).spawn().unwrap()
        };
        let child = start("rm src/draft.py; until test -e ~/go; do sleep 0.05; done");
        eventually("it has begun", || !machine.path("src/draft.py").exists());
        machine.shell("echo person >> README.md; touch ~/go").exits(0);
        finish(child).exits(0);
        machine.aforge(&["undo"]).exits(1).says("README.md").says("could not all be watched").says("--force");
        assert_eq!([machine.read("src/draft.py"), machine.read("README.md")], ["draft\n", "readme\nperson\n"]);

        machine.shell("truncate -s 3G data/huge.bin; truncate -s 40M build/large").exits(0);
        finish(start("touch new")).exits(0).says("no snapshot holds data/huge.bin");
        finish(start("rm -rf data")).exits(75).says("too big");
        finish(start("rm -rf build")).exits(75).says("too big");
        machine.shell("ln -s /bin/mv ~/tool").exits(0);
        finish(start("~/tool build node_modules")).exits(0);
        machine.aforge(&["undo"]).exits(1);
        assert!(machine.path("node_modules/large").exists());
        finish(start("~/tool node_modules renamed")).exits(0);
        machine.aforge(&["undo"]).exits(1);
        assert!(machine.path("renamed/large").exists());
        machine.aforge(&["gc", "--days", "0"]).exits(0).says("Forgot");
        machine.aforge(&["undo"]).exits(1).says("no run in this project");
    });
}

#[test]
fn kills_and_disk_faults_lose_nothing() {
    on_one_sandbox(|machine| {
        machine.write("~/faults.py", include_str!("../../../../trials/faults.py"));
        machine
            .shell("git init -q ~/trial && cd ~/trial && python3 ~/faults.py \"$(command -v aforge)\" 18 27 7")
            .exits(0);
    });
}

#[test]
fn the_names_of_one_file_are_one_file_again() {
    on_one_sandbox(|machine| {
        machine.shell("ln README.md second").exits(0);
        machine.run("rm README.md; echo new > second").exits(0);
        machine.aforge(&["undo"]).exits(0);
        machine.shell("test README.md -ef second && cat second").exits(0).says("readme");
    });
}
