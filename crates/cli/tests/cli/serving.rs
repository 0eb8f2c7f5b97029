//! `aforge serve`: who may call it, and what it says of itself.

use serde_json::{Value, json};

use crate::machine::{Machine, eventually, finish, lacks, on_one_sandbox};
use crate::served::{OPERATOR, Served, new_key};

fn client(program: &str) -> Option<String> {
    Some(format!("{}/bin/{program}", crate::peers::installed()?))
}

#[test]
fn the_official_client_judges_forges_and_seals_over_stdio_and_http() {
    let Some(python) = client("python") else { return };
    on_one_sandbox(|machine| {
        let served = Served::start(machine, &[]);
        for mode in ["legacy", "2026-07-28"] {
            for address in [vec![], vec![format!("{}/mcp", served.url), served.key.clone()]] {
                let mut command = machine.command(&python);
                finish(command.args(["-c", include_str!("peers/mcp_client.py"), mode]).args(address).spawn().unwrap())
                    .exits(0);
            }
        }
        machine.aforge(&["vault", "verify"]).exits(0);
        machine.aforge(&["log"]).says("sealed   made a file by agent");
    });
}

#[test]
fn every_protocol_version_is_spoken() {
    let machine = Machine::ordinary("auto");
    for version in ["2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25"] {
        let params =
            json!({"protocolVersion": version, "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}});
        let opening = json!({"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": params});
        let answers = machine.aforge_fed(&["mcp"], format!("{opening}\n").as_bytes()).json_lines();
        assert_eq!(answers[0]["result"]["protocolVersion"], version);
    }
}

/// The suite's other scenarios need its own sample tools, prompts and resources.
#[test]
fn the_conformance_suites_protocol_scenarios_pass() {
    let (Ok(suite), Ok(agents)) = (std::env::var("AFORGE_MCP_CONFORMANCE"), std::env::var("AGENTS_PREFIX")) else {
        return lacks("the MCP conformance suite in AFORGE_MCP_CONFORMANCE, and Node.js in AGENTS_PREFIX");
    };
    let machine = Machine::ordinary("auto");
    let served = Served::start(&machine, &[]);
    let scenarios = "server-initialize ping logging-set-level completion-complete tools-list resources-list prompts-list \
        server-sse-multiple-streams dns-rebinding-protection";
    for scenario in scenarios.split(' ') {
        let mut node = machine.command(&format!("{agents}/node/bin/node"));
        node.args([&suite, "server", "--url", &format!("{}/mcp", served.url), "--scenario", scenario]);
        finish(node.spawn().unwrap()).exits(0).says(" 0 failed");
    }
}

#[test]
fn schemathesis_finds_no_server_error() {
    let Some(schemathesis) = client("schemathesis") else { return };
    on_one_sandbox(|machine| {
        let served = Served::with_key(machine, &[], new_key(machine, "tester", "sovereign"));
        let (mut command, login) = (machine.command(&schemathesis), format!("Authorization: Bearer {}", served.key));
        command.args(["run", &format!("{}/openapi.json", served.url), "-H", &login, "--checks=not_a_server_error"]);
        command
            .args(["--phases=fuzzing", "--max-examples=8", "--seed=1"])
            // Its answer never ends.
            .arg("--exclude-path=/events")
            .current_dir(&machine.home)
            .env("PYTHONUTF8", "1");
        finish(command.spawn().unwrap()).exits(0);
    });
}

#[test]
fn a_dry_run_of_a_mistaken_call_blames_the_call_and_not_the_server() {
    on_one_sandbox(|machine| {
        let served = Served::start(machine, &[]);
        for call in [json!({"tool": "no_such_tool"}), json!({"tool": "write", "args": {"path": 7}})] {
            assert_eq!(served.ask(&served.key, "/dry-run", Some(&call)).0, 400, "{call}");
        }
    });
}

#[test]
fn every_route_that_changes_anything_or_shows_receipts_refuses_a_caller_without_the_right() {
    on_one_sandbox(|machine| {
        let (served, observer) = (Served::start(machine, &[]), new_key(machine, "observer", "observe_only"));
        let open = "/health /ready /metrics /contract /llms.txt /tools /components /api/constitution /openapi.json /governance/evaluate /dry-run /route /api/federation-probe /.well-known/agent-card.json";
        let (paths, before) = (served.ask("", "/openapi.json", None).1["paths"].take(), machine.tree());
        for (path, operations) in paths.as_object().unwrap() {
            let (body, path) = (operations.get("post").map(|_| json!({})), path.replace("{id}", "a"));
            // These show a caller only what is its own.
            if path.starts_with("/a2a") || path.starts_with("/jobs") || path == "/events" {
                assert_eq!(["", "wrong"].map(|key| served.ask(key, &path, body.as_ref()).0), [401, 401], "{path}");
            } else if !open.split(' ').any(|open| open == path) && !path.starts_with("/tools/") {
                let statuses = ["", "wrong", &observer].map(|key| served.ask(key, &path, body.as_ref()).0);
                assert_eq!(statuses, [401, 401, 403], "{path}");
                let is_for_agents = ["/execute", "/judge/referrals"].contains(&path.as_str());
                assert_eq!(served.ask(&served.key, &path, body.as_ref()).0 != 403, is_for_agents, "{path}");
            }
        }
        assert_eq!(served.ask(&observer, "/jobs/a/cancel", Some(&json!({}))).0, 403);
        let hash = served.judge("touch a")["judge_state_hash"].take();
        let changes = [
            ("shell", json!({"command": "touch a"})),
            ("write", json!({"path": "a", "content": ""})),
            ("edit", json!({"path": "README.md", "old_string": "r", "new_string": ""})),
            ("undo", json!({})),
            ("diff", json!({})),
            ("arif_forge", json!({"manifest": "touch a", "judge_state_hash": hash})),
            ("code_engine", json!({"code": "open('a', 'w')"})),
            ("arif_seal", json!({"payload": "a"})),
            ("arif_seal", json!({"mode": "ledger"})),
            ("arif_memory", json!({"mode": "remember", "content": "a"})),
        ];
        for (tool, arguments) in changes {
            let statuses = ["", &observer, OPERATOR].map(|key| served.status_of(key, tool, arguments.clone()));
            assert_eq!(statuses, [401, 403, if arguments["mode"] == "ledger" { 200 } else { 403 }], "{tool}");
        }
        let stranger = served.call_as("", "arif_judge", json!({"candidate": "git push -f", "actor_id": "agent"}));
        assert_eq!((&stranger["actor"]["actor_id"], &stranger["ticket_id"]), (&json!("anonymous"), &Value::Null));
        let expected = if machine.user.is_some() { 401 } else { 200 };
        assert_eq!(served.status_of("", "read", json!({"path": "README.md"})), expected);
        assert_eq!(machine.tree(), before);
    });
}

#[test]
fn a_session_token_carries_a_narrowed_band_until_its_key_is_withdrawn() {
    on_one_sandbox(|machine| {
        let served = Served::start(machine, &[]);
        let token = |key: &str, band: &str| {
            let opened = served.call_as(key, "arif_init", json!({"requested_authority": band}));
            opened["session_token"].as_str().unwrap().to_owned()
        };
        let acts = |token: &str| served.status_of("", "shell", json!({"command": "true", "session_token": token}));
        let (limited, observing) = (token(&served.key, "LIMITED_MUTATE"), token(&served.key, "OBSERVE_ONLY"));
        assert_eq!([acts(&limited), acts(&observing), acts(&token("", "SOVEREIGN"))], [200, 403, 401]);
        assert_eq!(acts(&token(&observing, "FULL")), 403);
        assert_eq!(served.status_of(&limited, "arif_seal", json!({"payload": "a"})), 403);
        assert_eq!(served.ask(&token(&served.key, "SOVEREIGN"), "/operator/vault", None).0, 403);
        let narrowed = served.call("arif_init", json!({"requested_authority": "OBSERVE_ONLY"}))["session_id"].take();
        assert_eq!(served.status_of(&served.key, "shell", json!({"command": "true", "session_id": narrowed})), 403);
        let spliced = [limited.rsplit_once('.').unwrap().0, observing.rsplit_once('.').unwrap().1].join(".");
        assert_eq!(acts(&spliced), 401);
        machine.aforge(&["actors", "remove", "agent"]).exits(0);
        assert_eq!([acts(&limited), served.status_of(&served.key, "arif_init", json!({}))], [401, 401]);
    });
}

#[test]
fn the_proposer_cannot_approve_and_an_answer_is_final() {
    on_one_sandbox(|machine| {
        let served = Served::with_key(machine, &[], new_key(machine, "boss", "sovereign"));
        machine.shell("git commit -q --amend -m rewritten").exits(0);
        let push = json!({"tool": "shell", "args": {"command": "git push -f origin main"}});
        let (status, held) = served.ask(&served.key, "/execute", Some(&push));
        assert_eq!((status, &held["adat_gate"]), (423, &json!("888_HOLD")));
        let ticket = &held["hold_id"];
        let answers = [served.key.as_str(), OPERATOR, OPERATOR].map(|key| served.answer(key, ticket, "APPROVE"));
        assert_eq!(answers, [403, 200, 409]);
        assert_eq!(served.call("ticket_status", json!({"ticket_id": ticket}))["status"], "APPROVED");
        assert_eq!(
            served.status_of(&new_key(machine, "other", "full"), "ticket_status", json!({"ticket_id": ticket})),
            404
        );
        assert_eq!([(); 2].map(|()| served.ask(&served.key, "/execute", Some(&push)).0), [200, 423]);
        assert_eq!(machine.shell("git -C ~/remote.git log --format=%s main").out, "rewritten\n");
        assert_eq!(served.ask(OPERATOR, "/operator/approvals?status=PENDING", None).1["count"], 1);
        assert_eq!(served.ask(OPERATOR, "/operator/vault?limit=2", None).1["count"], 2);
        assert_eq!(served.ask(OPERATOR, "/vault/merkle/verify", None).1["valid"], true);
    });
}

#[test]
fn foreign_pages_floods_and_open_addresses_are_refused() {
    let machine = Machine::ordinary("auto");
    machine.aforge(&["serve", "--host", "0.0.0.0"]).exits(1).says("--tls-cert");
    let served = Served::start(&machine, &[]);
    for (header, expected) in [
        (("host", "localhost:1"), 200),
        (("origin", served.url.as_str()), 200),
        (("host", "rebound.example.test"), 403),
        (("origin", "http://localhost:1"), 403),
        (("origin", "null"), 403),
    ] {
        assert_eq!(served.send(&[header], "/health", None).0, expected, "{header:?}");
    }
    assert_eq!(served.status_of("", "arif_judge", json!({"candidate": "a".repeat(4 << 20)})), 413);
    let slow = Served::start(&machine, &["--rate", "2"]);
    eventually("the rate limit is met", || slow.ask("", "/health", None).0 == 429);
    assert_eq!(slow.ask(&slow.key, "/health", None).0, 200);
}

#[test]
fn a_named_server_takes_a_key_and_speaks_tls() {
    let machine = Machine::ordinary("auto");
    let subject = "-subj /CN=here -addext subjectAltName=IP:127.0.0.1";
    machine
        .shell(&format!("openssl req -x509 -newkey rsa:2048 -nodes {subject} -keyout key.pem -out cert.pem"))
        .exits(0);
    let served =
        Served::start(&machine, &["--tls-cert", "cert.pem", "--tls-key", "key.pem", "--name", "forge.example.test"]);
    let fetch = |more: &str| {
        machine.shell(&format!("curl -s --cacert cert.pem -H 'Host: forge.example.test' {}/tools {more}", served.url))
    };
    fetch("").says("unauthorized");
    fetch(&format!("--oauth2-bearer {}", served.key)).says("arif_judge");
}

#[test]
fn readiness_is_tried_and_a_call_under_way_outlasts_a_shutdown() {
    on_one_sandbox(|machine| {
        let mut served = Served::start(machine, &[]);
        let (status, answer) = served.ask("", "/ready", None);
        assert_eq!(
            (status, &answer["checks"]),
            (200, &json!({"judge": true, "sandbox": true, "vault": true})),
            "{answer}"
        );
        machine.set_user_settings("nonsense");
        eventually("the mistake shows", || served.ask("", "/ready", None).0 == 503);
        machine.set_user_settings("");
        std::thread::scope(|scope| {
            let call =
                scope.spawn(|| served.shell("touch begun; until test -e go; do sleep 0.05; done; echo finished"));
            eventually("the command has begun", || machine.path("begun").exists());
            machine.shell(&format!("kill {}; sleep 0.2; touch go", served.process.id())).exits(0);
            assert_eq!(call.join().unwrap()["stdout"], "finished\n");
        });
        assert!(served.process.wait().unwrap().success());
    });
    let uncontained = Machine::ordinary("uncontained");
    assert_eq!(Served::start(&uncontained, &[]).ask("", "/ready", None).1["checks"]["sandbox"], false);
}

#[test]
fn a_separate_judge_rules_and_while_it_is_dead_everything_is_held() {
    on_one_sandbox(|machine| {
        let court = Machine::ordinary("auto");
        court.set_user_settings("commands.deny = ['date']");
        let (mut judge, key) = (Served::start(&court, &["--role", "judge"]), court.aforge(&["judge-key"]).exits(0).out);
        assert_eq!(judge.status_of(&judge.key, "shell", json!({"command": "true"})), 404);
        machine.aforge(&["serve", "--role", "forge"]).exits(1).says("[judge]");
        let name_judge = |key: &str| {
            machine.set_user_settings(&format!(
                "[judge]\nurl = '{}'\nkey = '{}'\ntoken_file = 'token'",
                judge.url,
                key.trim()
            ))
        };
        name_judge(&machine.aforge(&["judge-key"]).out);
        machine
            .shell(&format!("echo {} > ~/.config/aforge/token; rm ~/.local/state/aforge/judge.key", judge.key))
            .exits(0);
        let forge = Served::start(machine, &["--role", "forge"]);
        assert_eq!(forge.shell("touch a")["status"], "held");

        name_judge(&key);
        assert_eq!(
            [&forge.shell("touch a")["exit_code"], &forge.shell("date")["verdict"]],
            [&json!(0), &json!("VOID")]
        );
        court.aforge(&["log"]).says("touch a");
        let [used, hash] = ["touch c", "touch b"].map(|command| forge.judge(command)["judge_state_hash"].take());
        assert_eq!(
            forge.call("arif_forge", json!({"manifest": "touch c", "judge_state_hash": used}))["verdict"],
            "SEAL"
        );
        judge.process.kill().and_then(|()| judge.process.wait()).unwrap();
        assert_eq!(
            forge.call("arif_forge", json!({"manifest": "touch b", "judge_state_hash": hash}))["status"],
            "held"
        );
        let held = forge.shell("touch b");
        assert_eq!((&held["verdict"], &held["ticket_id"]), (&json!("HOLD"), &Value::Null), "{held}");
        machine.run("touch b").exits(75).says("gave no ruling");
        assert!(
            machine.path("a").exists()
                && !machine.path("b").exists()
                && !machine.path("~/.local/state/aforge/judge.key").exists()
        );
    });
}

#[test]
fn a_second_judge_can_only_make_a_verdict_worse() {
    on_one_sandbox(|machine| {
        // To another aforge this one is anonymous, so that seals a read and holds a change.
        let other = Machine::ordinary("auto");
        let second = Served::start(&other, &[]);
        machine.variables.borrow_mut().push(("ARIFOS_MCP_URL", second.url.clone()));
        machine.run("ls").exits(0);
        machine.run("touch a").exits(75).says("upstream arifOS answered HOLD");
        drop(second);
        machine.run("ls").exits(75).says("gave no ruling");
        machine.aforge(&["check", "-c", "rm -rf /"]).exits(77);
    });
}
