//! A watcher only saves time: whatever befalls it, a snapshot misses nothing.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use crate::machine::{Machine, eventually, finish, lacks, on_one_sandbox};

const WATCHER: &str = "[-]-watcher-of-project $HOME/project";

fn fill(machine: &Machine) {
    machine
        .shell("for d in {1..20}; do mkdir -p big/$d; for f in {1..25}; do echo $d $f > big/$d/$f; done; done")
        .exits(0);
}

/// Returns once a run has used a watcher's answer, which shows in its not looking at the rest.
fn await_watcher(machine: &Machine) {
    eventually("a run looks only at what has changed", || {
        let trace = "strace -o ~/trace -e trace=newfstatat,statx aforge run -c 'date >> README.md' && wc -l < ~/trace";
        machine.shell(trace).exits(0).out.trim().parse::<u32>().unwrap() < 400
    });
}

/// Whatever the person did last is in the snapshot.
#[track_caller]
fn assert_nothing_is_missed(machine: &Machine, after: &str) {
    let before = machine.tree();
    machine.run("rm -rf big").exits(0);
    machine.aforge(&["undo"]).exits(0);
    assert!(machine.tree() == before, "a change was missed after {after}");
}

#[test]
fn no_kind_of_change_escapes_the_watcher() {
    on_one_sandbox(|machine| {
        fill(machine);
        for change in [
            "ln big/1/1 ~/alias && aforge run -c 'touch README.md' && echo through-a-link >> ~/alias",
            "mv big/2 big/moved && echo more >> big/moved/1 && mv big/3 ~/away && mv ~/away big/2",
            "mkdir -p big/new/a/b && echo deep > big/new/a/b/c && chmod 700 big/4 && ln -sf 5 big/5/1",
            "rm -r big/6 && mkdir big/6 && echo again > big/6/1 && truncate -s 0 big/7/1",
        ] {
            await_watcher(machine);
            machine.shell(change).exits(0);
            assert_nothing_is_missed(machine, change);
        }
    });
}

#[test]
fn a_write_through_a_mapping_is_seen_though_it_raises_no_event() {
    on_one_sandbox(|machine| {
        fill(machine);
        await_watcher(machine);
        let script = "import mmap; f = open('big/1/1', 'r+b'); m = mmap.mmap(f.fileno(), 0); f.close()\n\
            print(flush=True); input(); m[0] = 88; print(flush=True); input()";
        let mut writer = machine.command("python3").args(["-c", script]).stdin(Stdio::piped()).spawn().unwrap();
        let mut said = BufReader::new(writer.stdout.take().unwrap()).lines();
        said.next();
        await_watcher(machine);
        writeln!(writer.stdin.as_ref().unwrap()).unwrap();
        said.next();
        assert_nothing_is_missed(machine, "a mapped write");
        assert_eq!(machine.read("big/1/1"), "X 1\n");
        finish(writer);
    });
}

#[test]
fn a_watcher_that_is_killed_stopped_or_flooded_costs_only_a_scan() {
    on_one_sandbox(|machine| {
        fill(machine);
        let signal = |name: &str| format!("pkill -{name} -f \"{WATCHER}\"");
        let flood = "n=$(< /proc/sys/fs/inotify/max_queued_events); for ((i = 0; i < n; i++)); do : >> big/9/1; done";
        let edit = "date +%N >> big/8/1";
        for (trouble, cure) in [
            (format!("{} && {edit}", signal("KILL")), ":".to_owned()),
            (format!("{} && {flood} && {edit} && {}", signal("STOP"), signal("CONT")), ":".to_owned()),
            (format!("{} && {edit}", signal("STOP")), signal("KILL")),
        ] {
            await_watcher(machine);
            machine.write("~/trouble", &trouble);
            machine.shell("bash ~/trouble").exits(0);
            assert_nothing_is_missed(machine, &trouble);
            machine.shell(&cure).exits(0);
        }
        await_watcher(machine);
        machine.shell("rm -r ~/.local/state/aforge/snapshots").exits(0);
        eventually("the watcher ends with its store", || machine.shell(&format!("pgrep -f \"{WATCHER}\"")).status == 1);
    });
}

#[test]
fn what_gets_no_watch_is_scanned() {
    on_one_sandbox(|machine| {
        fill(machine);
        let script = r#"
            echo 200 > /proc/sys/user/max_inotify_watches || exit 99
            until grep -qs 150 ~/.local/state/aforge/snapshots/*.watches-v1; do aforge run -c 'date >> README.md' || exit; done
            aforge run -c 'date >> README.md' && for file in big/*/*; do echo edited >> $file; done
            aforge run -c 'rm -r big' && aforge undo && grep -L edited big/*/* | wc -l"#;
        let mut unshared = machine.command("unshare");
        match finish(unshared.args(["-r", "timeout", "60", "bash", "-c", script]).spawn().unwrap()) {
            done if done.status == 99 || done.err.starts_with("unshare") => lacks("user namespaces"),
            done => assert_eq!(done.exits(0).out.lines().last(), Some("0")),
        }
    });
}
