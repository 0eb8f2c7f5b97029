//! Whatever a run destroys is saved first, wherever it was and however large, or a person is asked.

use crate::machine::{Machine, finish, lacks, on_every_sandbox, on_one_sandbox};

/// Too large for the mirror, since git ignores `build`.
const LARGE_BUILD: &str = "mkdir build/deep && head -c 33M /dev/urandom > build/deep/model && echo notes > build/notes";

/// Runs a script that inspection cannot see into, undoes it, undoes that, and then undoes it for good.
#[track_caller]
fn assert_round_trip(machine: &Machine, script: &str, state: impl Fn() -> String) {
    let before = state();
    machine.run_unseen(script).exits(0);
    let after = state();
    assert_ne!(after, before, "{script}");
    machine.aforge(&["undo"]).exits(0);
    assert_eq!(state(), before, "{script} on {}", machine.tier);
    machine.aforge(&["undo", &machine.last_run()]).exits(0);
    assert_eq!(state(), after, "undoing the undo of {script} on {}", machine.tier);
    machine.aforge(&["undo"]).exits(0);
    assert_eq!(state(), before, "{script} again on {}", machine.tier);
}

#[test]
fn a_large_ignored_folder_comes_back_from_whatever_is_done_to_it() {
    on_every_sandbox(|machine| {
        machine.shell(LARGE_BUILD).exits(0);
        for script in [
            "rm -rf build",
            "mv build node_modules",
            "echo x > build/deep/model; chmod 600 build/notes",
            "mv build/notes build/moved && echo x >> build/moved && mv build/moved build/deep/model",
            "ln build/notes build/alias && echo x > build/alias",
        ] {
            assert_round_trip(machine, script, || machine.tree());
        }
    });
}

#[test]
fn removing_or_moving_a_file_of_any_size_copies_nothing() {
    on_one_sandbox(|machine| {
        machine.shell(&format!("{LARGE_BUILD} && truncate -s 3G data/huge && echo end >> data/huge")).exits(0);
        let inodes = || machine.shell("find build data -type f -printf '%p %i %n %s\\n' | sort").out;
        assert_round_trip(machine, "rm -r build data/huge", inodes);
        assert_round_trip(machine, "mv data/huge data/renamed", inodes);
        let ending = || machine.shell("stat -c %s data/huge; tail -c 4 data/huge").out;
        assert_round_trip(machine, "truncate -s 1 data/huge", ending);
    });
}

#[test]
fn a_file_that_the_person_adds_to_a_moved_folder_stays() {
    on_one_sandbox(|machine| {
        machine.shell(LARGE_BUILD).exits(0);
        machine.run("mv build .next").exits(0);
        machine.shell("echo mine > .next/mine; echo more >> .next/notes").exits(0);
        machine.aforge(&["undo"]).exits(1).says(".next/mine").says(".next/notes");
        assert_eq!([machine.read(".next/mine"), machine.read(".next/notes")], ["mine\n", "notes\nmore\n"]);
        assert!(machine.path("build/deep/model").exists() && !machine.path(".next/deep").exists());
    });
}

#[test]
fn hard_links_and_extended_attributes_come_back() {
    on_every_sandbox(|machine| {
        let mark =
            "python3 -c \"import os; [os.setxattr(path, 'user.mark', b'1') for path in ('src', 'src/main.py')]\"";
        if machine.shell(mark).status != 0 {
            return lacks("extended attributes in the temporary folder");
        }
        machine.shell("ln src/draft.py src/twin.py && ln README.md ~/notes/readme").exits(0);
        let list = "python3 -c \"import os; print([os.listxattr(path) for path in ('src', 'src/main.py')])\"";
        let state =
            || machine.shell(&format!("{list}; stat -c '%n %h' src/*; cat ~/notes/readme")).out + &machine.tree();
        for script in [
            "rm -r src",
            "echo clobbered > README.md",
            "python3 -c \"import os; os.removexattr('src/main.py', 'user.mark'); os.setxattr('src', 'user.new', b'')\"",
        ] {
            assert_round_trip(machine, script, state);
        }
    });
}

#[test]
fn what_was_in_tmp_comes_back_and_what_a_run_makes_there_is_no_change() {
    on_every_sandbox(|machine| {
        let folder = machine.shell("mktemp -d").exits(0).out.trim().to_owned();
        machine.shell(&format!("git worktree add -q {folder}/tree && echo work > {folder}/tree/new")).exits(0);
        let state =
            || machine.shell(&format!("cd {folder}; find . -printf '%p %m\\n' -type f -exec cksum {{}} + | sort")).out;
        for script in ["rm -rf tree", "mv tree other", "sed -i s/work/play/ tree/new; echo x > tree/README.md"] {
            assert_round_trip(machine, &format!("cd {folder}; {script}"), state);
        }
        for place in ["~/project", "~"] {
            let before = state();
            machine.shell(&format!("cd {place} && aforge run -c 'rm -r {folder}/tree' && aforge undo")).exits(0);
            assert_eq!(state(), before);
        }
        machine.run(&format!("cd {folder}; mkdir a; echo x > a/b; mv a c; echo y > c/b; rm -r c")).exits(0);
        machine.aforge(&["undo"]).exits(1).says("no run in this project");
        machine.shell(&format!("rm -r {folder}")).exits(0);
    });
}

#[test]
fn only_a_cache_that_was_tagged_before_the_session_goes_unsaved() {
    on_one_sandbox(|machine| {
        machine.shell(LARGE_BUILD).exits(0);
        let before = machine.tree();
        machine.run_as("s", "echo 'Signature: 8a477f597d28d172789f06886806bc55' > build/CACHEDIR.TAG").exits(0);
        machine.run_as("s", "rm -r build").exits(0);
        machine.aforge(&["undo", "--session", "s"]).exits(0);
        assert_eq!(machine.tree(), before);

        machine.shell("touch build/CACHEDIR.TAG").exits(0);
        machine.run_as("t", "mv src/draft.py build/ && rm -r build").exits(0);
        machine.aforge(&["undo"]).exits(0).says("build it again");
        assert!(machine.read("src/draft.py") == "draft\n" && !machine.path("build").exists());
    });
}

#[test]
fn a_person_is_asked_before_a_file_that_cannot_be_saved_is_destroyed() {
    on_one_sandbox(|machine| {
        machine.shell(LARGE_BUILD).exits(0);
        machine.set_user_settings("network.wait_seconds = 0");
        machine.run("touch new").exits(0);
        machine
            .shell("cd ~/.local/state/aforge/snapshots && for store in *.db; do touch ${store%.db}.kept; done")
            .exits(0);
        let script = "echo lost > build/notes";
        machine.run_unseen(script).exits(1).says("build/notes cannot be saved").says("aforge approve");
        assert_eq!(machine.read("build/notes"), "notes\n");

        machine.set_user_settings("network.wait_seconds = 60");
        let child = machine.start_unseen(&[], script);
        machine.aforge(&["approve", &machine.next_ticket()]).exits(0);
        finish(child).exits(0);
        assert_eq!(machine.read("build/notes"), "lost\n");
        machine.aforge(&["undo"]).exits(1).says("was not saved");
    });
}
