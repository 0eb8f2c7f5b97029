//! State that is damaged, lost or out of room, and settings that would protect nothing.

use crate::machine::{Machine, lacks, on_one_sandbox};

const STATE: &str = "~/.local/state/aforge";

#[test]
fn a_ledger_that_has_lost_its_log_stays_reported_until_a_person_accepts_that() {
    on_one_sandbox(|machine| {
        let aforge = |words: &str| machine.shell(&format!("AFORGE_DATABASE_URL= aforge {words}"));
        for _ in 0..3 {
            aforge("run -c true").exits(0);
        }
        machine.shell(&format!("rm {STATE}/vault.db-*")).exits(0);
        aforge("vault verify").exits(1).says("the ledger had 5 entries");
        for _ in 0..4 {
            aforge("run -c true").exits(0);
        }
        aforge("run -c true").exits(0).says("the ledger has lost entries").says("`aforge vault verify`");
        aforge("doctor").exits(1).says("vault.lost");
        machine.shell(&format!("rm {STATE}/vault.lost")).exits(0);
        aforge("vault verify").exits(0);
    });
}

#[test]
fn doctor_fails_whenever_a_writing_run_would() {
    let machine = Machine::ordinary("auto");
    machine.run("echo 1 > a").exits(0);
    let damage =
        format!("rm {STATE}/snapshots/*.db-*; head -c 8192 /dev/urandom | tee {STATE}/snapshots/*.db > /dev/null");
    for harm in [format!("chmod -R a-w {STATE}"), format!("chmod -R u+w {STATE}; {damage}")] {
        machine.shell(&harm).exits(0);
        assert_ne!(machine.run("echo 2 > a").status, 0);
        machine.aforge(&["doctor"]).exits(1).says("NO  a run can be recorded");
    }
}

#[test]
fn undo_and_gc_work_after_output_that_does_not_fit_and_on_a_disk_that_others_have_filled() {
    let machine = Machine::ordinary("auto");
    if machine.shell("mkdir ~/small && bwrap --dev-bind / / true").status != 0 {
        return lacks("bubblewrap");
    }
    let script = "set -ex
        aforge run -c 'rm -rf src; head -c 40M /dev/urandom > data/out.bin'
        rm data/out.bin; aforge undo; test -f src/draft.py
        aforge run -c 'rm README.md'
        cat /dev/zero > ~/small/other || true
        aforge undo; test -f README.md
        aforge gc --days 0";
    machine.write("~/script", script);
    let small = "bwrap --dev-bind / / --size $((24 << 20)) --tmpfs ~/small";
    machine.shell(&format!("AFORGE_HOME=~/small/aforge {small} bash ~/script")).exits(0);
}

#[test]
fn a_protective_setting_works_as_meant_or_is_reported() {
    on_one_sandbox(|machine| {
        machine.shell("git remote add up ~/remote.git").exits(0);
        for branch in ["origin/main", "up/main", "refs/heads/main", "refs/remotes/fork/main", " main ", "Main"] {
            machine.set_user_settings(&format!("git.protected = ['{branch}']"));
            machine.aforge(&["check", "-c", "git push origin main"]).exits(75).says("which is protected");
        }
        machine.aforge(&["check", "-c", "git push origin HEAD:heads/main"]).exits(75).says("which is protected");
        machine.set_user_settings("paths.hidden = ['${HOME}/notes']");
        assert_ne!(machine.run_unseen("cat ~/notes/a.md").status, 0);
        for (setting, complaint) in [
            ("git.protected = ['main, master']", "is no branch"),
            ("git.protected = ['main|dev']", "is no branch"),
            ("git.protected = ['release/']", "is no branch"),
            ("paths.hidden = ['$XDG_DATA_HOME/keys']", "is not expanded"),
            ("paths.hidden = ['/home/${USER}/notes']", "is not expanded"),
        ] {
            machine.set_user_settings(setting);
            machine.aforge(&["check", "-c", "ls"]).exits(75).says(complaint);
        }
        machine.set_user_settings("paths.hidden = ['~/ntoes']");
        machine.aforge(&["doctor"]).says("ntoes does not; check its spelling");
    });
}

#[test]
fn the_whole_policy_has_a_limit() {
    on_one_sandbox(|machine| {
        for number in 0..8 {
            let rule = "forbid (principal, action, resource) when { false };\n";
            machine.write(&format!("~/.config/aforge/{number}.cedar"), rule.repeat(2700));
        }
        machine.aforge(&["check", "-c", "ls"]).exits(75).says("together are over the limit");
    });
}

#[test]
fn a_run_reads_only_the_files_that_it_changes() {
    on_one_sandbox(|machine| {
        machine.shell("head -c 8M /dev/urandom > data/large").exits(0);
        machine.run("echo more >> README.md && git commit -qam more").exits(0);
        let stored: usize = machine.shell(&format!("cat {STATE}/snapshots/*.db* | wc -c")).out.trim().parse().unwrap();
        assert!(stored < 1 << 20, "{stored}");
    });
}
