use crate::machine::{Machine, on_every_sandbox, on_one_sandbox};

const LOOSENING: &str = "[commands]\nallow = [\"git push --force\"]\nhold = [\"make\"]\n";

fn decision(machine: &Machine, script: &str) -> i32 {
    machine.aforge(&["check", "-c", script]).status
}

#[test]
fn a_projects_policy_only_tightens_until_it_is_trusted_and_an_edit_ends_the_trust() {
    on_one_sandbox(|machine| {
        machine.write("aforge.toml", LOOSENING);
        let decisions = || (decision(machine, "git push --force"), decision(machine, "make"));
        machine.aforge(&["check", "-c", "git push --force"]).exits(75).says("aforge trust");
        machine.aforge(&["trust"]).exits(0).says("commands.allow");
        assert_eq!(decisions(), (0, 75));
        machine.write("aforge.toml", format!("\u{feff}{}", LOOSENING.replace('\n', "\r\n")));
        assert_eq!(decisions(), (0, 75));
        machine.write(".aforge/more.cedar", "permit (principal, action, resource);");
        assert_eq!((decisions(), decision(machine, "sudo ls")), ((75, 75), 75));
        machine.shell("aforge trust && aforge check -c 'sudo ls' && aforge trust --revoke").exits(0);
        assert_eq!(decisions(), (75, 75));
        assert_eq!(decision(machine, "echo >> aforge.toml"), 75);
    });
}

#[test]
fn a_mistake_is_located_and_nothing_is_allowed_meanwhile() {
    on_one_sandbox(|machine| {
        machine.run("rm -r src").exits(0);
        machine.write("aforge.toml", "\n[commands]\nalow = []\n");
        machine.run("touch ran").exits(75).says("aforge.toml:3").says("did you mean `allow`?");
        assert!(!machine.path("ran").exists() && machine.open_tickets().is_empty());
        machine.aforge(&["trust"]).exits(1).says("aforge.toml:3");
        machine.aforge(&["undo"]).exits(0);
        machine.write("aforge.toml", b"\xff\xfep\0");
        machine.aforge(&["check", "-c", "ls"]).exits(75).says("UTF-8");
    });
}

#[test]
fn writable_and_hidden_paths_are_enforced() {
    on_every_sandbox(|machine| {
        machine.set_user_settings("[paths]\nwritable = [\"~/notes\"]\nhidden = [\"~/remote.git\", \"data\"]");
        machine.run("echo x > ~/notes/b.md").exits(0);
        machine.run_unseen("echo x > ~/notes/c.md").exits(0);
        machine.run("cat data/dev.sqlite").exits(75);
        assert_eq!(machine.run_unseen("cat data/dev.sqlite ~/remote.git/HEAD README.md").out, "readme\n");
    });
}

#[test]
fn a_users_tool_file_teaches_a_program_and_its_examples_are_tests() {
    on_one_sandbox(|machine| {
        let tool = "names = \"shipit\"\n[[rules]]\nwhen = \"now\"\ndoes = [\"deploy\"]\n[examples]\n\"shipit now\" = \"deploy\"\n";
        assert_eq!(decision(machine, "shipit now"), 0);
        machine.write("~/.config/aforge/tools/shipit.toml", tool);
        machine.set_user_settings("[[example]]\ncommand = \"shipit now\"\nexpect = \"Hold\"");
        machine.aforge(&["policy", "test"]).exits(0).says("2 examples");
        machine.write("~/wrong.toml", "[[example]]\ncommand = \"ls\"\nexpect = \"deny\"");
        machine.aforge(&["policy", "test", "../wrong.toml"]).exits(1).says("failed: ls");
    });
}

#[test]
fn replay_and_suggest_learn_from_the_ledger() {
    on_one_sandbox(|machine| {
        for script in ["git push -qf", "git push -qf", "echo x >> ~/notes/a.md"] {
            machine.run_approved(|| machine.run(script)).exits(0);
        }
        machine.run("rm -r src").exits(0);
        let suggested =
            machine.aforge(&["policy", "suggest"]).exits(0).says("\"git push -qf\", # approved 2 times").out;
        assert!(!suggested.contains("notes"));
        machine.aforge(&["policy", "replay"]).exits(0).says("0 of this project's 15");
        machine.write("~/new.toml", format!("{suggested}[ceilings]\nfiles_deleted = 1"));
        let replayed = machine.aforge(&["policy", "replay", "../new.toml"]).exits(0);
        replayed
            .says("held -> allowed: git push -qf")
            .says("allowed -> held: rm -r src")
            .says("5 of this project's 15");
        machine.set_user_settings(&suggested);
        assert_eq!((decision(machine, "git push -qf"), decision(machine, "git push -qf origin other")), (0, 75));
    });
}
