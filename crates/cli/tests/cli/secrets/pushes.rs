//! Pushes are judged on the objects that git sends.

use super::{MASK, VALUE, github_token, plant};
use crate::machine::{Machine, eventually, finish, on_every_sandbox, on_one_sandbox};

fn on_a_branch(machine: &Machine) {
    machine.set_user_settings("network.wait_seconds = 0");
    machine.shell("git switch -qc work").exits(0);
    plant(machine);
}

fn pushed(machine: &Machine) -> String {
    machine.shell("git -C ~/remote.git log -p --all").exits(0).out
}

#[test]
fn a_push_with_a_secret_is_held_and_names_the_commit_the_file_and_the_line() {
    on_every_sandbox(|machine| {
        on_a_branch(machine);
        machine.write("src/settings.py", format!("debug = True\nkey = '{VALUE}'\n"));
        let done = machine.run("git add -A && git commit -qm settings && git push -q --no-verify origin work");
        let commit = machine.shell("git rev-parse --short=10 HEAD").out;
        let place = format!("APP_SECRET, on line 2 of src/settings.py in commit {}", commit.trim());
        assert_ne!(done.says(&place).hides(VALUE).status, 0);
        machine.aforge(&["holds"]).says(&place).hides(VALUE);
        assert!(!pushed(machine).contains("settings"));

        machine.aforge(&["approve", &machine.next_ticket()]).exits(0);
        machine.run("git push -q origin work").exits(0);
        assert!(pushed(machine).contains(VALUE));
    });
}

#[test]
fn a_secret_is_found_wherever_the_new_objects_have_it() {
    let token = github_token();
    for (setup, expected) in [
        ("git add -f .env && git commit -qm a && git rm -q .env && git commit -qm b".to_owned(), "line 2 of .env"),
        (format!("git commit -qam 'use {VALUE}'"), "its message"),
        (format!("git tag -am '{VALUE}' v1"), "in tag"),
        (format!("(seq 900000; echo {token}) > big && git add big && git commit -qm a"), "line 900001 of big"),
        ("base64 .env > 'a b' && git add -A && git commit -qm a".to_owned(), "of a b"),
    ] {
        on_one_sandbox(|machine| {
            on_a_branch(machine);
            machine.shell(&setup).exits(0);
            let before = pushed(machine);
            machine.run("git push -q --follow-tags origin work").says(expected).says("aforge approve");
            assert_eq!(pushed(machine), before, "{setup}");
        });
    }
}

#[test]
fn a_clean_push_goes_through() {
    on_every_sandbox(|machine| {
        on_a_branch(machine);
        machine.write(".env.example", "APP_SECRET=change-me\nPORT=3000\n");
        machine.run("git add -A && git commit -qm clean && git push -qu origin work && git push -q").exits(0);
        assert!(pushed(machine).contains("clean") && machine.open_tickets().is_empty());
    });
}

#[test]
fn what_is_upstream_is_no_secret() {
    on_one_sandbox(|machine| {
        let text = format!("TEST_SECRET=Tt4-fixture-7781\nGITHUB_TOKEN={}\n", github_token());
        machine.write(".env.test", &text);
        machine.shell("git add .env.test && git commit -qm fixture").exits(0);
        machine.run("cat .env.test").exits(75);
        machine.shell("git push -q origin main").exits(0);
        on_a_branch(machine);
        assert_eq!(machine.run("cat .env.test").exits(0).out, text);
        machine.run("cat .env.test > copy && git add copy && git commit -qm a && git push -q origin work").exits(0);

        machine.write(".env.test", format!("{text}APP_SECRET={VALUE}\n"));
        machine.run("cat .env.test").exits(75);
        machine.run("grep -rh SECRET= .").says("Tt4-fixture-7781").says(MASK).hides(VALUE);
    });
}

#[test]
fn a_push_to_a_port_that_was_opened_in_mid_run_is_searched_too() {
    on_one_sandbox(|machine| {
        on_a_branch(machine);
        let port = crate::jobs::free_port();
        let serve = format!("--listen=127.0.0.1 --port={port} --export-all --enable=receive-pack --base-path=$HOME");
        let serve = format!("exec \"$(git --exec-path)/git-daemon\" {serve}");
        let mut daemon = machine.command("bash").args(["-c", &serve]).spawn().unwrap();
        let remote = format!("git://127.0.0.1:{port}/remote.git");
        eventually("git is served", || machine.shell(&format!("git ls-remote {remote}")).status == 0);
        machine.shell(&format!("git commit -qam 'use {VALUE}'")).exits(0);

        let steps = format!("until git ls-remote {remote}; do sleep 0.2; done; git push {remote} work");
        let run = machine.start_unseen(&["--timeout", "60"], &steps);
        machine.aforge(&["approve", &machine.next_ticket()]).exits(0);
        let done = finish(run);
        daemon.kill().and_then(|()| daemon.wait()).unwrap();
        done.says("APP_SECRET");
        assert!(!pushed(machine).contains(VALUE));
    });
}
