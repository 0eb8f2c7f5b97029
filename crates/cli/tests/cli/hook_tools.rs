//! Tools that aforge knows only by their names and arguments.

use serde_json::{Value, json};

use crate::hooks::{NO_WAIT, ask, denial, tool_call};
use crate::machine::on_one_sandbox;

#[test]
fn an_unknown_tool_is_judged_and_recorded() {
    on_one_sandbox(|machine| {
        machine.set_user_settings(NO_WAIT);
        machine.write(".env", "SHOP_KEY=s3cr3t-Value-of-the-shop-91");
        let credentials = format!("file://{}", machine.path("~/.aws/credentials").display());
        for (tool, input, expected) in [
            ("Artifact", json!({"action": "publish", "file_path": "README.md"}), "held"),
            ("ShareFile", json!({"path": ".env"}), "held"),
            ("ReadMcpResourceTool", json!({"server": "fs", "uri": credentials}), "the secret"),
            ("Workflow", json!({"scriptPath": "~/.ssh/id_ed25519"}), "the secret"),
            ("PowerShell", json!({"command": "Get-Date"}), "cannot contain"),
            ("RemoteTrigger", json!({"action": "create"}), "run elsewhere"),
            ("RemoteTrigger", json!({"action": "list"}), ""),
            ("WebSearch", json!({"query": "what is s3cr3t-Value-of-the-shop-91"}), "SHOP_KEY"),
            ("Monitor", json!({"ws": {"url": "ws://localhost:9/events"}}), ""),
            ("Monitor", json!({"ws": {"url": "ws://169.254.169.254/"}}), "the secret"),
            ("CronCreate", json!({"cron": "* * * * *", "prompt": "delete it"}), ""),
            ("SomethingNew", json!({"note": "hello"}), ""),
        ] {
            let answer = ask(machine, "claude", &tool_call(machine, "s", tool, input));
            let is_expected =
                if expected.is_empty() { answer.is_null() } else { denial("claude", &answer).contains(expected) };
            assert!(is_expected, "{tool}: {answer}");
            machine.aforge(&["log"]).says(&tool.replace("ReadMcpResourceTool", "mcp__fs__read_resource"));
        }
    });
}

#[test]
fn what_an_unknown_tool_writes_can_be_undone_whether_or_not_its_end_is_reported() {
    for is_reported in [true, false] {
        on_one_sandbox(|machine| {
            let before = machine.tree();
            let named = json!({"path": machine.path("README.md"), "content": "new"});
            for (tool, input, flags) in
                [("mcp__files__write_file", named, &[][..]), ("Refactor", json!({}), &["--force"])]
            {
                let call = tool_call(machine, "s", tool, input);
                assert_eq!(ask(machine, "claude", &call), Value::Null);
                machine.write("README.md", "new");
                if is_reported {
                    machine.aforge_fed(&["hook", "claude", "--after"], call.to_string().as_bytes()).exits(0);
                }
                machine.aforge(&[&["undo"], flags].concat()).exits(0).says(tool);
                assert_eq!(machine.tree(), before);
            }
        });
    }
}

#[test]
fn a_server_has_the_same_name_and_rules_under_every_agent() {
    on_one_sandbox(|machine| {
        machine.set_user_settings(&format!("{NO_WAIT}commands.deny = ['mcp__my-issue_tracker__* *']"));
        let servers =
            json!({"my-issue_tracker": {"command": "a"}, "cloud-run": {"command": "a"}, "cloud_run": {"command": "a"}});
        machine.write("opencode.json", json!({"mcp": servers}).to_string());
        machine.write("~/.gemini/settings.json", json!({"mcpServers": servers}).to_string());
        machine.write("~/.copilot/mcp-config.json", json!({"mcpServers": servers}).to_string());
        for (agent, prefix, separator) in [
            ("claude", "mcp__", "__"),
            ("codex", "mcp__", "__"),
            ("gemini", "mcp_", "_"),
            ("copilot", "", "-"),
            ("opencode", "", "_"),
            ("factory", "", "___"),
            ("cline", "", "__"),
        ] {
            let answer = |server: &str, tool: &str| {
                let server = if agent == "codex" { server.replace('-', "_") } else { server.to_owned() };
                let name = format!("{prefix}{server}{separator}{tool}");
                let call = agent.parse::<aforge_integrations::Agent>().unwrap();
                ask(machine, agent, &call.sample_call(&name, &json!({}), machine.project.to_str().unwrap(), None))
            };
            assert!(denial(agent, &answer("my-issue_tracker", "get_issue")).contains("commands.deny"), "{agent}");
            assert_eq!(
                [answer("cloud-run", "list_services"), answer("cloud_run", "list_services")],
                [const { Value::Null }; 2]
            );
            // These two are in no settings, as when a flag names them.
            for server in ["elastic-search", "elastic_search"] {
                assert!(denial(agent, &answer(server, "update_by_query")).contains("held"), "{agent}");
            }
        }
    });
}

#[test]
fn a_call_of_many_values_is_refused_and_running_out_of_memory_blocks() {
    on_one_sandbox(|machine| {
        let call = tool_call(machine, "s", "mcp__db__get_rows", json!({"rows": vec![json!({"a": 1}); 30_000]}));
        assert!(denial("claude", &ask(machine, "claude", &call)).contains("limit of 20000 values"));
        // A failed allocation ends in this signal.
        machine.shell("mkfifo ~/in; aforge hook claude <> ~/in & until test $(ls /proc/$!/task | wc -l) = 2; do :; done; kill -ABRT $!; wait $!").exits(2);
    });
}
