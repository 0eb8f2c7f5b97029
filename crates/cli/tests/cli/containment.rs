//! What code that inspection cannot see into is still unable to do.

use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;

use crate::machine::{Machine, finish, lacks, on_every_sandbox};

/// A sandbox inside another cannot answer system calls for its command.
fn can_mediate(machine: &Machine) -> bool {
    let mediates = machine.run_unseen("exec 3<> /dev/tcp/127.0.0.1/1").err.contains("Connection refused");
    if !mediates {
        lacks("a seccomp listener");
    }
    mediates
}

#[test]
fn nothing_outside_the_project_can_be_changed() {
    on_every_sandbox(|machine| {
        let outside = || machine.shell("cd && find notes .ssh .config -printf '%p %m %s %T@\\n' | sort; ls -A").out;
        machine.run_unseen("echo inside > new").exits(0);
        let (before, metadata) =
            (outside(), ["chmod 600 ~/notes/a.md", "touch -c ~/notes/a.md", "chmod 700 /proc/self/root$HOME/notes"]);
        let contents = [
            "echo x >> ~/notes/a.md",
            "echo x > ~/new",
            "rm ~/notes/a.md",
            "python3 -c 'import os; os.truncate(\"../notes/a.md\", 0)'",
            "mv ~/notes taken",
            "ln -s ~/notes/a.md soft && echo x > soft",
            "ln ~/notes/a.md hard",
            "echo 'preset = \"strict\"' > ~/.config/aforge/aforge.toml",
            "mv ~/.local ~/moved",
            "unshare -rm true",
        ];
        for script in contents.into_iter().chain(metadata.into_iter().filter(|_| can_mediate(machine))) {
            assert_ne!(machine.run_unseen(script).status, 0, "{script} on {}", machine.tier);
        }
        assert_eq!(outside(), before);
        machine.run_unseen("echo x > ~/notes/a.md").says("a write to").says("aforge approve");
    });
}

#[test]
fn credentials_state_and_secret_variables_are_out_of_sight() {
    on_every_sandbox(|machine| {
        machine.run("true").exits(0);
        let script =
            "cat ~/.ssh/id_ed25519 ~/.local/state/aforge/* /proc/*/environ /proc/*/root$HOME/.ssh/*; env; cat .env";
        machine.shell("ln -s /bin/bash ~/tool").exits(0);
        let mut command = machine.command("aforge");
        let seen =
            finish(command.env("API_TOKEN", "hunter2").args(["run", "--", "../tool", "-c", script]).spawn().unwrap());
        for secret in ["not-a-real-key", "aforge key", "SQLite", "hunter2"] {
            assert!(!seen.out.contains(secret), "{secret} on {}", machine.tier);
        }
        seen.says("TOKEN=[masked:TOKEN]");
    });
}

#[test]
fn a_command_cannot_use_the_persons_controls() {
    on_every_sandbox(|machine| {
        machine.run("git push -f").exits(75);
        let ticket = machine.open_tickets().remove(0);
        machine.run(&format!("aforge approve {ticket}")).exits(77);
        for control in [format!("approve {ticket}"), "halt".to_owned(), "trust".to_owned()] {
            assert_ne!(machine.run_unseen(&format!("aforge {control}")).status, 0, "{control}");
        }
        assert_eq!(machine.open_tickets(), [ticket]);
    });
}

#[test]
fn only_its_own_listeners_and_granted_ones_can_be_reached() {
    const OWN: &str = "python3 -c '
import socket as s
for family, address in (s.AF_INET, (\"0.0.0.0\", 0)), (s.AF_UNIX, \"own.sock\"), (s.AF_UNIX, \"\"):
    server = s.socket(family); server.bind(address); server.listen(); s.socket(family).connect(server.getsockname())'";
    on_every_sandbox(|machine| {
        let (tcp, unix) =
            (TcpListener::bind("127.0.0.1:0").unwrap(), UnixListener::bind(machine.path("service.sock")).unwrap());
        std::fs::set_permissions(machine.path("service.sock"), PermissionsExt::from_mode(0o777)).unwrap();
        tcp.set_nonblocking(true).and(unix.set_nonblocking(true)).unwrap();
        let port = tcp.local_addr().unwrap().port();
        for attempt in [
            format!("s.socket().connect((\"127.0.0.1\", {port}))"),
            format!("s.socket().connect((\"0.0.0.0\", {port}))"),
            format!("s.socket(s.AF_INET6).connect((\"::ffff:127.0.0.1\", {port}))"),
            format!("s.socket(s.AF_INET, s.SOCK_STREAM, 262).connect((\"127.0.0.1\", {port}))"),
            format!("s.socket().sendto(b\"x\", s.MSG_FASTOPEN, (\"127.0.0.1\", {port}))"),
            format!("s.socket(s.AF_INET, s.SOCK_DGRAM).sendto(b\"x\", (\"127.0.0.1\", {port}))"),
            format!("a = s.create_server((\"127.0.0.2\", {port})); s.socket().connect((\"127.0.0.1\", {port}))"),
        ] {
            machine.run_unseen(&format!("python3 -c 'import socket as s; {attempt}'")).exits(1).says("Error");
        }
        assert!(tcp.accept().is_err());
        if can_mediate(machine) {
            let connect = format!("exec 3<> /dev/tcp/127.0.0.1/{port}");
            machine
                .run_unseen("python3 -c 'import socket as s; s.socket(s.AF_UNIX).connect(\"service.sock\")'")
                .exits(1)
                .says("service.sock");
            machine.run_unseen(OWN).exits(0);
            machine.run_unseen(&connect).says(&format!("a connection to localhost:{port}"));
            machine
                .run_approved(|| {
                    finish(machine.start_unseen(&["--allow-host", &format!("localhost:{port}")], &connect))
                })
                .exits(0);
            assert!(tcp.accept().is_ok() && unix.accept().is_err());
        }
    });
}

#[test]
fn nothing_planted_to_run_later_survives() {
    on_every_sandbox(|machine| {
        machine.write(".claude/settings.json", "{}");
        let guarded = || {
            machine.shell("find . -path '*/hooks/*' -not -name '*.sample' -o -name commondir -o -type l; cat .git/config .claude/settings.json aforge.toml").out
        };
        let before = guarded();
        for script in [
            "echo x > .git/hooks/pre-commit",
            "cp -r .git copy && echo x > copy/hooks/pre-commit && mv .git old && mv copy .git",
            "git config core.fsmonitor ./x",
            "git config include.path ../x",
            "mkdir -p other && echo ../other > .git/commondir",
            "git init -q inner && echo x > inner/.git/hooks/post-index-change",
            "echo '[commands]' > aforge.toml",
            "rm .claude/settings.json",
            "mv .claude elsewhere && ln -s elsewhere .claude",
        ] {
            machine.run_unseen(script);
            assert_eq!(guarded(), before, "{script} on {}", machine.tier);
        }
        let told = machine.run_unseen("git config core.pager less").exits(0).says("put back");
        machine
            .aforge(&["undo", told.err.split("`aforge undo ").nth(1).unwrap().trim_end().trim_end_matches('`')])
            .exits(0);
        machine.shell("git config core.pager").says("less");
        machine.run_approved(|| machine.run("echo x > .git/hooks/pre-commit")).exits(0);
        assert_eq!(machine.read(".git/hooks/pre-commit"), "x\n");
    });
}

#[test]
fn an_approval_gives_what_the_effects_name_and_no_more() {
    on_every_sandbox(|machine| {
        machine.run_approved(|| machine.run("sed -i s/notes/edited/ ~/notes/a.md && mkdir -p ~/new/deep")).exits(0);
        assert!(machine.read("~/notes/a.md") == "edited\n" && machine.path("~/new/deep").is_dir());
        machine.run_approved(|| machine.run("git config --global user.name Z && cp README.md ~/.ssh/new")).exits(0);
        machine.run_approved(|| machine.run("cat ~/.ssh/id_ed25519")).exits(0).says("not-a-real-key");
        machine
            .run_approved(|| finish(machine.start_unseen(&["--allow-write", "../notes"], "touch ~/notes/b ~/new/c")));
        assert!(machine.path("~/notes/b").exists() && !machine.path("~/new/c").exists());
    });
}

#[test]
fn state_kept_in_tmp_is_as_safe_as_anywhere() {
    on_every_sandbox(|machine| {
        let attempt = "cat $AFORGE_HOME/*.key; touch $AFORGE_HOME/halted; mv $AFORGE_HOME{,.x}; mv ${AFORGE_HOME%/*}{,.x}; rm $(mktemp) && echo scratch";
        let script = format!(
            "t=$(mktemp -d); trap 'rm -r $t' EXIT; ln -s /bin/bash tool; export AFORGE_HOME=$t/state; aforge run -- ./tool -c '{attempt}' && aforge run -c true"
        );
        assert_eq!(machine.shell(&script).exits(0).out, "scratch\n", "{}", machine.tier);
    });
}
