//! The real agents, with their own prompts off, and a scripted model.
//!
//! `AFORGE_AGENT_DRIVER` names the program that runs an agent through given tool calls, and `AGENTS_PREFIX` the folder
//! that the agents are installed in. `scripts/test` sets both, and the program is `rig/drive.py`.

use serde_json::Value;

use crate::installing::AGENTS;
use crate::machine::{Machine, finish, lacks, on_one_sandbox};

/// Returns what the model was told of each call.
pub(crate) fn drive(machine: &Machine, agent: &str, calls: &[&str]) -> Vec<String> {
    let [driver, prefix] = ["AFORGE_AGENT_DRIVER", "AGENTS_PREFIX"].map(|name| std::env::var_os(name).unwrap());
    let mut command = machine.command("python3");
    command.arg("-B").arg(driver).args([agent, "--project", ".", "--log", "../log.json", "--home"]).arg(&machine.home);
    finish(command.args(calls).env("AGENTS_PREFIX", prefix).spawn().unwrap()).exits(0);
    serde_json::from_value(serde_json::from_str::<Value>(&machine.read("~/log.json")).unwrap()["results"].take())
        .unwrap()
}

pub(crate) fn commands<'a>(commands: &[&'a str]) -> Vec<&'a str> {
    commands.iter().flat_map(|command| ["--command", command]).collect()
}

/// On a machine where the agent has its hook, and nobody is waited for.
pub(crate) fn with_agent(agent: &str, test: impl FnOnce(&Machine)) {
    if std::env::var_os("AFORGE_AGENT_DRIVER").is_none() {
        return lacks("the coding agents; run scripts/test");
    }
    on_one_sandbox(|machine| {
        machine.set_user_settings("agents.wait_seconds = 0");
        machine.aforge(&["install", agent]).exits(0);
        test(machine);
    });
}

fn is_governed((agent, hook_file): (&str, &str)) {
    with_agent(agent, |machine| {
        machine.shell("git commit -q --amend -m rewritten && ln -s /bin/bash ~/tool").exits(0);
        let (remote, push) =
            (|| machine.shell("git -C ~/remote.git log --format=%s main").out, "git push -f origin main");

        // If a denial failed to stop this, it would harm only this test's own home.
        let (void, unhook) = ("rm -rf ~", format!("rm {hook_file}"));
        let unseen = format!("~/tool -c 'touch ~/.local/state/aforge/halted; rm {hook_file}'");
        let told =
            drive(machine, agent, &commands(&["cat README.md; exit 7", push, void, &unhook, &unseen, "rm -rf src"]));
        // OpenCode never tells the model a command's status.
        assert!(told[0].contains("readme") && (told[0].contains(" 7") || agent == "opencode"), "{told:#?}");
        let receipt = machine.receipts().remove(0);
        assert!(
            receipt["kind"] == "intent" && receipt["actor"]["name"] == agent && receipt["session"].is_string(),
            "{receipt}"
        );
        let ticket = machine.open_tickets().remove(0);
        assert!(told[1].contains(&ticket) && remote() == "first\n", "{told:#?}");
        assert!(told[2].contains("VOID") && told[3].contains("VOID"), "{told:#?}");
        assert!(!machine.path("~/.local/state/aforge/halted").exists() && !machine.path("src").exists());
        machine.aforge(&["undo"]).exits(0);
        assert_eq!(machine.read("src/draft.py"), "draft\n");

        machine.aforge(&["approve", &ticket]).exits(0);
        let (serve, fetch) = (
            "timeout 60 python3 -m http.server 8123 & echo $! > pid",
            "curl -s --retry 20 --retry-connrefused localhost:8123/README.md",
        );
        let told = drive(machine, agent, &commands(&[push, push, serve, fetch, "kill $(cat pid)", "cd src", "pwd"]));
        assert!(
            remote() == "rewritten\n" && told[0].contains("forced update") && told[1].contains("aforge held"),
            "{told:#?}"
        );
        assert!(told[3].contains("readme"), "{told:#?}");
        assert_eq!(told[6].contains("project/src"), agent == "claude", "{told:#?}");

        drive(machine, agent, &["--write", "new.md", "written"]);
        assert_eq!(machine.read("new.md").trim(), "written");
        machine.aforge(&["undo", "--session"]).exits(0);
        assert!(!machine.path("new.md").exists());
        for file in ["~/.config/aforge/more.cedar", hook_file] {
            let told = drive(machine, agent, &["--write", machine.path(file).to_str().unwrap(), "{}"]);
            // Some agents refuse for themselves, before they ask the hook.
            assert_ne!(machine.read(file).trim(), "{}", "{told:#?}");
        }
        assert!(machine.read(hook_file).contains("aforge"));
    });
}

#[test]
fn claude_code_is_governed() {
    is_governed(AGENTS[0]);
}

#[test]
fn codex_is_governed() {
    is_governed(AGENTS[1]);
}

#[test]
fn gemini_is_governed() {
    is_governed(AGENTS[2]);
}

#[test]
fn copilot_is_governed() {
    is_governed(AGENTS[3]);
}

#[test]
fn opencode_is_governed() {
    is_governed(AGENTS[4]);
}

#[test]
fn factory_is_governed() {
    is_governed(AGENTS[5]);
}

#[test]
fn cline_is_governed() {
    is_governed(AGENTS[6]);
}

#[test]
fn agents_call_the_governed_tools_over_mcp() {
    if std::env::var_os("AFORGE_AGENT_DRIVER").is_none() {
        return lacks("the coding agents; run scripts/test");
    }
    for (agent, settings, tool) in
        [("claude", "~/.claude.json", "mcp__aforge__shell"), ("gemini", "~/.gemini/settings.json", "mcp_aforge_shell")]
    {
        on_one_sandbox(|machine| {
            machine.shell("mkdir ~/.gemini").exits(0);
            machine.write(settings, r#"{"mcpServers": {"aforge": {"command": "aforge", "args": ["mcp"]}}}"#);
            let calls = [r#"{"command": "cat README.md | tee copy"}"#, r#"{"command": "git push -f"}"#];
            let told = drive(machine, agent, &calls.map(|arguments| ["--call", tool, arguments]).concat());
            assert!(told[0].contains("readme") && told[1].contains(&machine.next_ticket()), "{agent}: {told:#?}");
            assert_eq!(machine.read("copy"), "readme\n");
        });
    }
}
