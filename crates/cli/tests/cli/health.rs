//! What a server shows of itself and of a session: vitality, drift, the stream of events and the page of tools.

use std::io::{BufRead, BufReader};

use serde_json::{Value, json};

use crate::browser::Browser;
use crate::machine::{Machine, eventually, on_one_sandbox};
use crate::peers::odd_server;
use crate::served::{OPERATOR, Served, new_key};

#[test]
fn a_thrashing_agent_is_held_until_a_person_has_looked() {
    on_one_sandbox(|machine| {
        for _ in 0..15 {
            machine.run_as("stuck", "mkdir README.md").exits(1);
        }
        machine.run_as("stuck", "touch more").exits(75).says("thrashing").says("14 repeated a failure");
        machine.run_as("stuck", "cat README.md").exits(0);
        machine.run_as("other", "touch other").exits(0);
        machine.aforge(&["approve", &machine.next_ticket()]).exits(0);
        machine.run_as("stuck", "touch more").exits(0);
        machine.run_as("stuck", "touch again").exits(0);

        let served = Served::start(machine, &[]);
        served.shell("false");
        served.shell("rm -rf /");
        assert_eq!(served.call("arif_init", json!({"mode": "status"}))["result"]["vitality"], 0.925);
    });
}

#[test]
fn drift_is_found_against_the_disk_and_the_other_servers() {
    let machine = Machine::ordinary("auto");
    let served = Served::start(&machine, &[]);
    let drift = || served.ask(OPERATOR, "/operator/drift", None).1;
    eventually("the first check has ended", || drift()["status"] == "aligned");
    let health = served.ask("", "/health", None).1;
    assert_eq!(
        [&health["deployment_drift_status"], &health["vault999_health"], &health["runtime_floors"]["F1"]],
        ["aligned", "healthy", "pass"]
    );

    // A byte after the end of a program changes only its digest.
    machine.shell("mkdir ~/old && cp $(which aforge) ~/old/aforge && echo >> ~/old/aforge").exits(0);
    let mut other = machine
        .command(&machine.path("~/old/aforge").to_string_lossy())
        .args(["serve", "--port", "0"])
        .env("OPERATOR_API_TOKEN", OPERATOR)
        .spawn()
        .unwrap();
    let line = BufReader::new(other.stderr.as_mut().unwrap()).lines().next().unwrap().unwrap();
    let url = line.split(' ').find(|word| word.starts_with("http")).unwrap();
    machine.shell("rm ~/old/aforge").exits(0);
    machine.write("aforge.toml", "commands.allow = ['npm publish']");
    eventually("both differences show", || {
        let differences = drift()["differences"].to_string();
        differences.contains("runs another program") && differences.contains("commands.allow")
    });
    machine
        .shell(&format!("curl -s --noproxy '*' --oauth2-bearer {OPERATOR} {url}/operator/drift"))
        .says("no longer the program that is running");
    other.kill().and_then(|()| other.wait()).unwrap();
}

#[test]
fn events_go_to_those_who_may_read_them_and_stop_with_the_key() {
    let machine = Machine::ordinary("auto");
    let served = Served::start(&machine, &[]);
    let other = new_key(&machine, "other", "full");
    assert_eq!(served.ask("", "/events", None).0, 401);
    served.call_as(&other, "arif_judge", json!({"candidate": "echo theirs"}));
    served.judge("echo earlier");
    let mut curl = machine.command("curl");
    curl.args([
        "-sN",
        "--noproxy",
        "*",
        "-H",
        "Last-Event-ID: 0",
        "--oauth2-bearer",
        &served.key,
        &format!("{}/events", served.url),
    ]);
    let mut curl = curl.spawn().unwrap();
    let lines = BufReader::new(curl.stdout.take().unwrap()).lines().map(Result::unwrap);
    let mut commands = lines.filter_map(|line| {
        Some(serde_json::from_str::<Value>(line.strip_prefix("data: ")?).unwrap()["command"].take())
    });
    assert_eq!(commands.next().unwrap(), "echo earlier");
    served.call_as(&other, "arif_judge", json!({"candidate": "echo theirs again"}));
    served.judge("echo later");
    assert_eq!(commands.next().unwrap(), "echo later");
    machine.aforge(&["actors", "remove", "agent"]).exits(0);
    assert_eq!(commands.next(), None);
    curl.wait().unwrap();
}

#[test]
fn plain_curl_reads_the_policy_and_a_seal_is_recalled_but_never_given_a_tier() {
    let machine = Machine::ordinary("auto");
    machine.set_user_settings(
        "commands.hold = ['make release']\ndatabases.urls = ['postgres://app:hunter2-long@localhost/shop']",
    );
    let served = Served::start(&machine, &[]);
    let request = json!({"jsonrpc": "2.0", "id": 1, "method": "resources/read", "params": {"uri": "arifos://policy"}});
    let policy = machine
        .shell(&format!("curl -s --noproxy '*' -H 'content-type: application/json' -d '{request}' {}/mcp", served.url));
    assert!(!policy.says("make release").says("ordinary-work").out.contains("hunter2"));

    assert_eq!(served.status_of(&served.key, "vault_ledger", json!({"data": "soon gone", "tier": "transient"})), 400);
    served.call("arif_seal", json!({"payload": "Drilling was approved"}));
    let recall = |key: &str| {
        served.call_as(key, "arif_memory", json!({"query": "approved drilling"}))["result"]["results"].take()
    };
    assert_eq!(recall(&served.key)[0]["content"], "Drilling was approved");
    assert_eq!(recall(&new_key(&machine, "other", "full")), json!([]));
}

#[test]
fn a_browser_shows_each_tools_schema_and_ruling_and_runs_nothing() {
    on_one_sandbox(|machine| {
        let Some(browser) = Browser::find(machine) else { return };
        machine.set_user_settings(&odd_server(machine, "odd", "").replace("write = ['data']\n", ""));
        let served = Served::start(machine, &[]);
        served.await_organ("odd");
        browser.drive(include_str!("peers/tools.cjs"), &[&served.url, &served.key]);
        assert!(machine.path("README.md").exists() && machine.open_tickets().is_empty());
    });
}
