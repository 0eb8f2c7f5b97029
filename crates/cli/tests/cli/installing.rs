//! `install`, `uninstall`, and what `doctor` says of them.

use serde_json::json;

use crate::machine::{Machine, lacks, on_one_sandbox};

pub(crate) const AGENTS: [(&str, &str); 8] = [
    ("claude", "~/.claude/settings.json"),
    ("codex", "~/.codex/hooks.json"),
    ("gemini", "~/.gemini/settings.json"),
    ("copilot", "~/.copilot/hooks/aforge.json"),
    ("opencode", "~/.config/opencode/plugins/aforge.js"),
    ("factory", "~/.factory/settings.json"),
    ("cline", "~/.cline/plugins/aforge.js"),
    ("cursor", "~/.cursor/hooks.json"),
];
const THEIRS: &str = "\u{feff}{\r\n\t// mine\r\n\t\"model\": \"a\",\r\n\t\"hooks\": {\"PreToolUse\": [{\"hooks\": [{\"command\": \"lint\"}]}]},\r\n}";

fn settings(machine: &Machine) -> String {
    machine.shell("cd && find . -path ./.local -prune -o -path ./.config/aforge -prune -o ! -path ./.config -printf '%p %m %l\\n' -type f -exec cksum {} + | sort").out
}

#[test]
fn installing_is_idempotent_and_uninstalling_gives_back_every_byte() {
    let machine = Machine::ordinary("auto");
    for has_settings in [false, true] {
        if has_settings {
            ["~/.codex/hooks.json", "~/dotfiles/claude.json", ".gemini/settings.json"]
                .iter()
                .for_each(|file| machine.write(file, THEIRS));
            machine.write("~/.codex/config.toml", "# mine\r\nmodel = 'a'");
            machine.shell("mkdir ~/.claude && ln -s ../dotfiles/claude.json ~/.claude/settings.json && chmod 600 ~/dotfiles/*").exits(0);
        }
        let before = settings(&machine);
        for ((agent, _), level) in AGENTS.iter().flat_map(|agent| [(agent, "--cwd=."), (agent, "--project")]) {
            machine.aforge(&["install", agent, level, "--dry-run"]).exits(0).says(&format!("hook {agent}"));
            assert_eq!(settings(&machine), before);
            machine.aforge(&["install", agent, level, "--exempt"]).exits(0).says(&format!("hook {agent}"));
            let installed = settings(&machine);
            machine.aforge(&["install", agent, level]).exits(0).says("already there");
            assert_eq!(settings(&machine), installed);
            machine.aforge(&["uninstall", agent, level]).exits(0).says("uninstalled:");
            assert_eq!(settings(&machine), before, "{agent} {level}");
        }
    }
}

#[test]
fn what_the_person_has_or_adds_later_is_kept() {
    let machine = Machine::ordinary("auto");
    machine.write("~/.claude/settings.json", THEIRS);
    machine.aforge(&["install", "claude"]).exits(0);
    let installed = machine.read("~/.claude/settings.json");
    assert!(["// mine\r\n", "\"lint\"", "hook claude"].iter().all(|text| installed.contains(text)), "{installed}");
    machine.write("~/.claude/settings.json", installed.replace("\"a\"", "\"b\""));
    machine.aforge(&["uninstall", "claude"]).exits(0);
    let left = machine.read("~/.claude/settings.json");
    assert!(
        left.contains("\"b\"")
            && left.contains("\"lint\"")
            && !left.contains("aforge")
            && !left.contains("disableSkill")
            && !left.contains("PostToolUse"),
        "{left}"
    );

    for level in ["--cwd=.", "--project"] {
        machine.aforge(&["install", "codex", level]).exits(0);
    }
    machine.aforge(&["uninstall", "codex"]).exits(0);
    assert_eq!(machine.read("~/.codex/config.toml").matches("project/.codex/hooks.json").count(), 3);

    for broken in ["{\"hooks\": ", "{\"hooks\": []}"] {
        machine.write("~/.gemini/settings.json", broken);
        machine.aforge(&["install", "gemini"]).exits(1).says(".gemini/settings.json");
        assert_eq!(machine.read("~/.gemini/settings.json"), broken);
    }
}

#[test]
fn the_doctor_proves_each_hook_and_finds_what_switches_it_off() {
    on_one_sandbox(|machine| {
        AGENTS.iter().for_each(|(agent, _)| _ = machine.aforge(&["install", agent]).exits(0));
        let report = machine.aforge(&["doctor"]).out;
        assert_eq!(report.matches("yes its commands are sent through").count(), 8, "{report}");
        assert_eq!(report.matches("yes its hook is current").count(), 8, "{report}");
        assert_eq!(report.matches("yes a secret that it reads is masked").count(), 6, "{report}");
        machine
            .write(".claude/settings.local.json", r#"{"disableAllHooks": true, "disableSkillShellExecution": false}"#);
        machine.write(".gemini/settings.json", "{\"hooksConfig\": {\"enabled\": false}}");
        machine.write("~/.codex/config.toml", "");
        machine.write(AGENTS[4].1, machine.read(AGENTS[4].1) + "}");
        let report = machine
            .aforge(&["doctor"])
            .exits(1)
            .says("`disableAllHooks` is true")
            .says("a skill runs commands with no hook")
            .says("`hooksConfig.enabled` is false");
        report.says("run `aforge install codex`").says("run `aforge install opencode`");
    });
}

#[test]
fn a_hook_for_the_whole_machine_goes_under_etc_and_comes_out_again() {
    const PRIVATE_ETC: &str =
        "set -e; cp -a /etc ~/etc; mount --bind ~/etc /etc; list() { find /etc | sort; }; list > ~/before
        for agent in claude codex gemini copilot opencode cursor factory; do aforge install $agent --system; done
        for agent in claude codex gemini copilot opencode cursor factory; do aforge uninstall $agent --system; done
        list | diff ~/before -";
    let machine = Machine::as_user("auto", None);
    if machine.shell("unshare --mount true").status != 0 {
        return lacks("a mount namespace, which takes root");
    }
    let done = machine.shell(&format!("unshare --mount bash -c '{PRIVATE_ETC}'")).exits(0);
    done.says("new: /etc/claude-code/managed-settings.json")
        .says("+hooks = true")
        .says("removed: /etc/opencode/aforge.js");
}

#[test]
fn with_no_name_each_agent_that_is_found_is_hooked_and_unhooked() {
    let machine = Machine::ordinary("auto");
    machine.variables.borrow_mut().push(("PATH", format!("{0}/bin:{0}/..:/usr/bin", machine.home.display())));
    machine.aforge(&["install"]).exits(1).says("no coding agent was found");
    machine.write("~/bin/droid", "");
    machine.write("~/.gemini/settings.json", r#"{"advanced": {"excludedEnvVars": ["EDITOR"]}}"#);
    machine.write("~/.codex/hooks.json", "{");
    machine.aforge(&["install"]).exits(1).says("codex: ").says("gemini's calls").says("factory's calls");
    assert!(!machine.path("~/.claude").exists());

    machine.write("~/.gemini/settings.json", machine.read("~/.gemini/settings.json") + "// edited");
    machine.aforge(&["uninstall"]).exits(0);
    let left = machine.read("~/.gemini/settings.json");
    assert!(left.contains("EDITOR") && !left.contains("BASH_ENV") && !left.contains("aforge"), "{left}");
    assert!(!machine.path("~/.factory").exists());
}

#[test]
fn a_hook_that_an_earlier_release_installed_says_so_and_still_works() {
    on_one_sandbox(|machine| {
        let answer = |agent: &str, call: serde_json::Value| crate::hooks::ask(machine, agent, &call);
        let of_claude = || answer("claude", crate::hooks::tool_call(machine, "s", "Bash", json!({"command": "true"})));
        let of_copilot = || {
            let call = json!({"toolName": "bash", "toolArgs": {"command": "true"}, "cwd": machine.project});
            machine.shell(answer("copilot", call)["modifiedArgs"]["command"].as_str().unwrap()).exits(0).err
        };
        for (agent, file) in [AGENTS[0], AGENTS[3]] {
            machine.aforge(&["install", agent]).exits(0);
            machine.write(file, machine.read(file).replace("|| echo", "|| true").replace("disableSkill", "other"));
        }
        assert!(of_claude()["systemMessage"].as_str().unwrap().contains("`aforge install claude`"));
        assert!(of_copilot().contains("`aforge install copilot`"));
        machine.aforge(&["doctor"]).exits(1).says("run `aforge install claude`");

        machine.aforge(&["install"]).exits(0);
        assert_eq!((of_claude().get("systemMessage"), of_copilot().as_str()), (None, ""));
    });
}
