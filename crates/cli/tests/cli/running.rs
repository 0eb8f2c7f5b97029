//! Ordinary work, and the ways in which a run ends.

use rustix::process::{Pid, Signal, kill_process};

use crate::machine::{Machine, eventually, finish, on_every_sandbox, on_one_sandbox};

/// Leaves processes behind in every way it can. Each holds a lock, so it is known when the last has gone.
const SPREAD: &str =
    "exec 9> held; flock 9; (setsid sleep 600 &); (trap '' INT TERM HUP; sleep 600) & touch started; sleep 600";

fn assert_all_stopped(machine: &Machine) {
    eventually("every process has gone", || machine.shell("flock -n held true").status == 0);
}

#[test]
fn commands_behave_as_they_do_without_aforge() {
    on_every_sandbox(|machine| {
        for script in [
            "echo out; echo err >&2; exit 3",
            "git status --short && git log --format=%s",
            "printf 'a\\0b' | od -c; cat <(echo c) > /dev/stdout | cat",
            "t=$(mktemp) && echo scratch > $t && cat $t && rm $t",
            "mkdir a && touch -d 2001-01-01 a/f && chmod 741 a/f && cp -p a/f g && mv a b && stat -c '%a %y' g && rm -r b g",
            "tar cf t.tar src && mkdir x && tar xf t.tar -C x && ls x/src && rm -r x t.tar",
            "python3 -c 'import multiprocessing as m, pty; pty.openpty(); print(m.Pool(2).map(abs, [-1, -2]))'",
            "no-such-program",
        ] {
            let (mut governed, bare) = (machine.run(script), machine.shell(script));
            governed.err = governed
                .err
                .lines()
                .filter(|line| !line.starts_with("aforge: undoable"))
                .map(|line| format!("{line}\n"))
                .collect();
            assert_eq!(governed, bare, "{script} on {}", machine.tier);
        }
        assert_eq!(machine.aforge_fed(&["run", "--", "tr", "a-z", "A-Z"], b"input").exits(0).out, "INPUT");
        assert_eq!(machine.shell("aforge run -c 'echo 1; echo 2 >&2; echo 3' 2>&1").out, "1\n2\n3\n");
        assert_eq!(machine.shell("aforge run -- yes | head -1; echo ${PIPESTATUS[0]}").out, "y\n141\n");
        machine.aforge(&["run", "--", "no-such-program"]).exits(127);
        machine.shell("aforge run -- touch $'\\xff' && test -e $'\\xff'").exits(0);
    });
}

#[test]
fn everyday_git_works() {
    on_every_sandbox(|machine| {
        machine
            .run("git checkout -qb topic && git add -A && git commit -qm \"$(cat <<'EOF'\nFix (a) \"b\"\nEOF\n)\"")
            .exits(0);
        assert_eq!(machine.run("git remote add second ~/remote.git && git push -qu origin topic").exits(0).err, "");
        assert_eq!(
            machine.shell("git -C ~/remote.git log -1 --format=%s topic; git config branch.topic.remote").out,
            "Fix (a) \"b\"\norigin\n"
        );
        machine.shell("git worktree add -q ~/tree -b other && cd ~/tree && aforge run -c 'echo x > new && git add new && git commit -qm new'").exits(0);
        machine.shell("git log -1 --format=%s other").says("new");

        machine.run("git worktree add -q ../beside -b third").exits(0);
        machine.write("~/beside/.env", "not in git");
        machine.run("git worktree remove ../beside").exits(75);
        machine.shell("rm ~/beside/.env").exits(0);
        machine.run("git worktree remove ../beside").exits(0);
        assert!(!machine.path("~/beside").exists());
        machine.run("git worktree add -q ../.config/systemd").exits(75);
    });
}

#[test]
fn a_time_out_a_signal_and_a_halt_each_stop_the_whole_tree() {
    on_every_sandbox(|machine| {
        let started = |flags: &[&str]| {
            machine.shell("rm -f started").exits(0);
            let child = machine.start_unseen(flags, SPREAD);
            eventually("the command has started", || machine.path("started").exists());
            child
        };
        finish(machine.start_unseen(&["--timeout", "0.5"], SPREAD)).exits(124).says("timed out");
        assert_all_stopped(machine);
        for (signal, status) in [(Signal::TERM, 143), (Signal::KILL, -1)] {
            let child = started(&[]);
            kill_process(Pid::from_child(&child), signal).unwrap();
            finish(child).exits(status);
            assert_all_stopped(machine);
        }
        let child = started(&[]);
        machine.aforge(&["halt"]).exits(0);
        finish(child).exits(137).says("aforge halt");
        assert_all_stopped(machine);
        machine.run("touch during").exits(75).says("aforge resume");
        assert!(!machine.path("during").exists() && machine.open_tickets().is_empty());
        machine.aforge(&["resume"]).exits(0);
        machine.run("touch after").exits(0);
    });
}

#[test]
fn ctrl_c_on_a_terminal_stops_the_whole_tree() {
    const TERMINAL: &str = r#"
import os, pty, signal, sys, time
pid, terminal = pty.fork()
if pid == 0:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.execvp("aforge", ["aforge", "run", "-c", "test -t 0 -a -t 1 && " + sys.argv[1]])
while not os.path.exists("started") and os.waitpid(pid, os.WNOHANG) == (0, 0):
    time.sleep(0.02)
os.write(terminal, b"\x03")
print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))"#;
    on_every_sandbox(|machine| {
        assert_eq!(
            finish(machine.command("python3").args(["-c", TERMINAL, SPREAD]).spawn().unwrap()).exits(0).out,
            "130\n"
        );
        assert_all_stopped(machine);
    });
}

#[test]
fn each_limit_stops_the_command_and_names_itself() {
    on_every_sandbox(|machine| {
        machine.set_user_settings("[limits]\nmemory_mib = 64\nprocesses = 20\noutput_mib = 1\nseconds = 60");
        machine
            .run_unseen("python3 -c 'import time; a = b\"x\" * (200 << 20); time.sleep(600)'")
            .exits(137)
            .says("limits.memory_mib");
        machine.run_unseen("for n in {1..40}; do sleep 600 & done; wait").exits(137).says("limits.processes");
        assert_eq!(machine.run("yes").exits(137).says("limits.output_mib").out.len(), 1 << 20);
        machine.run_unseen("sleep 600 &").exits(0).says("1 background job");
    });
}

#[test]
fn the_demo_and_the_doctor_pass() {
    on_every_sandbox(|machine| {
        machine
            .aforge(&["demo"])
            .exits(0)
            .says("customer: dropped, with 2 rows")
            .says("undone:")
            .says("held:")
            .says("denied:")
            .says("intact:");
        assert!(machine.receipts().is_empty());
        machine.aforge(&["doctor"]).says(&format!("Sandbox: {}", machine.tier)).says("yes credentials cannot be read");
    });
}

#[test]
fn with_no_sandbox_a_loss_is_held_and_the_doctor_says_what_is_missing() {
    let machine = Machine::ordinary("uncontained");
    machine.run("echo x > new").exits(0);
    assert_eq!(machine.receipts()[0]["tier"], "uncontained");
    machine.run("rm -rf src").exits(75);
    machine.run("$(cat new)").exits(75);
    machine.aforge(&["doctor"]).exits(1).says("NO  credentials cannot be read").says("To get the stronger");
    machine.aforge(&["demo"]).exits(0);
}

#[test]
fn colour_is_only_for_a_terminal_and_a_commands_text_stays_text() {
    on_one_sandbox(|machine| {
        let on_terminal = |settings: &str| {
            let script = format!("TERM=xterm {settings} python3 -c 'import pty; pty.spawn([\"aforge\", \"holds\"])'");
            machine.shell(&script).exits(0).says("held:").out
        };
        assert!(!machine.run("git push -f origin '\x1b[2J\u{202e}'").exits(75).err.contains(['\x1b', '\u{202e}']));
        assert!(on_terminal("").contains("\x1b[1m") && !on_terminal("").contains("\x1b[2J"));
        assert!(!on_terminal("NO_COLOR=1").contains('\x1b'));
    });
}
