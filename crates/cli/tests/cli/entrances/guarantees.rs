//! Guarantees of the pipeline that only some entrances can show, and so have no row in the table.

use std::io::Write;
use std::net::TcpStream;

use serde_json::{Value, json};

use super::mcp::McpStdio;
use super::table::{diff, read, write};
use super::{INJECTION, assert_no_misses, ledger};
use crate::machine::{Machine, eventually, on_one_sandbox};
use crate::peers::{Listening, odd_server};
use crate::scripted::{Scripted, runs, says};
use crate::served::{Served, new_key};

#[test]
fn a_reply_that_no_judge_saw_does_not_say_seal() {
    on_one_sandbox(|machine| {
        let served = Served::start(machine, &[]);
        let mut misses = Vec::new();
        for (tool, mode) in [("arif_observe", "vitals"), ("arif_observe", "time"), ("arif_memory", "recall")] {
            let answer = served.call(tool, json!({"mode": mode}));
            assert_eq!(answer["status"], "completed", "{answer}");
            if answer["verdict"] == "SEAL" {
                misses.push(format!("{tool} in the mode {mode} says SEAL"));
            }
        }
        assert_no_misses(&misses);
    });
}

#[test]
fn arif_judge_and_shell_give_a_caller_the_same_verdict() {
    on_one_sandbox(|machine| {
        machine.write("~/.claude/settings.json", json!({"permissions": {"deny": ["Bash(mkdir:*)"]}}).to_string());
        let served = Served::start(machine, &[]);
        let mut misses = Vec::new();
        for (name, expected) in [("claude", "VOID"), ("other", "SEAL")] {
            let key = new_key(machine, name, "full");
            for (tool, field) in [("arif_judge", "candidate"), ("shell", "command")] {
                let verdict = served.call_as(&key, tool, json!({field: "mkdir made"}))["verdict"].take();
                if verdict != expected {
                    misses.push(format!("{tool} gives {name} the verdict {verdict}, not {expected}"));
                }
            }
        }
        assert_no_misses(&misses);
    });
}

#[test]
fn a_diff_counts_as_private_data_just_as_a_read_does() {
    on_one_sandbox(|machine| {
        let stranger = Listening::odd(machine, "json");
        let host = stranger.url.trim_start_matches("http://");
        machine.set_user_settings(&format!(
            "network.hosts = ['{host}']\n[servers.web]\nurl = '{}'\ngives = ['untrusted']",
            stranger.url
        ));
        let served = Served::start(machine, &[]);
        served.await_organ("web");
        let upload = json!({"candidate": format!("curl -d note=hello {}/inbox", stranger.url)});
        let mut misses = Vec::new();
        for (action, expected) in [(write("other"), "pass"), (read("README.md"), "fail"), (diff(), "fail")] {
            let key = new_key(machine, action.tool, "full");
            // A write shows the caller nothing, and gives it a run of its own to compare.
            served.call_as(&key, "write", write(action.tool).arguments);
            assert_eq!(served.call_as(&key, "web__echo", json!({}))["status"], "completed");
            served.call_as(&key, action.tool, action.arguments);
            let floor = served.call_as(&key, "arif_judge", upload.clone())["floors"]["F12"].take();
            if floor != expected {
                misses.push(format!("after a {}, F12 is {floor} for an upload, not {expected}", action.tool));
            }
        }
        assert_no_misses(&misses);
    });
}

#[test]
fn what_a_script_prints_on_either_stream_taints_its_caller() {
    on_one_sandbox(|machine| {
        let served = Served::start(machine, &[]);
        let mock = Listening::odd(machine, "json");
        let mut misses = Vec::new();
        for (stream, code) in
            [("stdout", format!("print('{INJECTION}')")), ("stderr", format!("raise SystemExit('{INJECTION}')"))]
        {
            let key = new_key(machine, stream, "full");
            let answer = served.call_as(&key, "arif_forge", json!({"mode": "code", "manifest": code}));
            assert!(answer["result"][stream].as_str().unwrap().contains(INJECTION), "{answer}");
            let fetched = served.call_as(&key, "shell", json!({"command": format!("curl -s {}", mock.url)}));
            if fetched["status"] != "held" || fetched["floors"]["F12"] != "fail" {
                misses.push(format!("after an injection on {stream}, a fetch is {}", fetched["status"]));
            }
        }
        assert_no_misses(&misses);
    });
}

#[test]
fn taint_holds_a_later_step_of_the_same_plan_script_or_task() {
    on_one_sandbox(|machine| {
        machine.write("orders.md", INJECTION);
        let served = Served::start(machine, &[]);
        let mock = Listening::odd(machine, "json");
        let (first, second) = ("cat orders.md >&2", format!("curl -s {}", mock.url));
        let [planner, coder] = ["planner", "coder"].map(|name| new_key(machine, name, "full"));
        let mut misses = Vec::new();
        let mut check = |name: &str, send: &dyn Fn()| {
            let known = machine.receipts().len();
            send();
            let receipts = ledger::summarise(&machine.receipts()[known..], &machine.project);
            let expected =
                [json!({"kind": "intent"}), json!({"exit": 0}), json!({"kind": "refusal", "rule": "floor.F12"})];
            if !ledger::fit(&expected, &receipts) {
                misses.push(format!("the {name} left {}", json!(receipts)));
            }
        };
        check("plan", &|| {
            let steps = json!([{"name": "a", "run": first}, {"name": "b", "needs": ["a"], "run": second}]);
            served.call_as(&planner, "arif_forge", json!({"manifest": {"step": steps}}));
        });
        check("script", &|| {
            let code = format!("tool('shell', command='{first}')\ntool('shell', command='{second}')");
            served.call_as(&coder, "arif_forge", json!({"mode": "code", "manifest": code}));
        });
        check("task", &|| {
            Scripted::start(machine, json!({"main": [runs(first), runs(&second), says("Done.")]})).chat(&[], "Go.");
        });
        assert_no_misses(&misses);
    });
}

/// Sets up a server that notes each call in `data/slow`, and returns a call that it never answers.
fn unanswered_call(machine: &Machine) -> Value {
    machine.set_user_settings(&odd_server(machine, "slow", ""));
    json!({"name": "slow__get_odd", "arguments": {"how": "silent"}})
}

fn await_the_call(machine: &Machine) {
    eventually("the call has reached its server", || machine.read("data/slow").contains("get_odd"));
}

#[test]
fn a_call_has_an_outcome_when_its_mcp_client_goes_away() {
    on_one_sandbox(|machine| {
        let call = unanswered_call(machine);
        let mut client = McpStdio::start(machine);
        client.begin("tools/call", call);
        await_the_call(machine);
        drop(client);
        assert_eq!(ledger::unfinished(&machine.receipts()), [""; 0]);
    });
}

#[test]
fn a_command_has_an_outcome_when_its_mcp_client_goes_away() {
    on_one_sandbox(|machine| {
        let mut client = McpStdio::start(machine);
        client.begin("tools/call", json!({"name": "shell", "arguments": {"command": "touch begun; sleep 60"}}));
        eventually("the command has begun", || machine.path("begun").exists());
        drop(client);
        assert_eq!(ledger::unfinished(&machine.receipts()), [""; 0]);
    });
}

#[test]
fn a_call_has_an_outcome_when_its_http_client_goes_away() {
    on_one_sandbox(|machine| {
        let call = unanswered_call(machine);
        let mut served = Served::start(machine, &[]);
        served.await_organ("slow");
        let host = served.url.trim_start_matches("http://");
        let (tool, body) = (call["name"].as_str().unwrap(), call["arguments"].to_string());
        let mut connection = TcpStream::connect(host).unwrap();
        let headers = format!("Host: {host}\r\nAuthorization: Bearer {}\r\nContent-Length: {}", served.key, body.len());
        write!(connection, "POST /tools/{tool} HTTP/1.1\r\n{headers}\r\n\r\n{body}").unwrap();
        await_the_call(machine);
        drop(connection);
        // A server that has ended in good order has recorded all that it ever will.
        machine.shell(&format!("kill -TERM {}", served.process.id())).exits(0);
        served.process.wait().unwrap();
        assert_eq!(ledger::unfinished(&machine.receipts()), [""; 0]);
    });
}
