//! Who can answer a ticket, what their answer rests on, and WELL.

use serde_json::{Value, json};

use crate::interactive::on_terminal;
use crate::machine::{finish, on_one_sandbox};
use crate::served::{Served, new_key};

const APPEND: &str = "echo once >> ~/notes/a.md";

#[test]
fn two_approvers_are_two_different_people_whatever_the_channel() {
    on_one_sandbox(|machine| {
        for id in ["uid 0", "uid:root", "telegram:@me", "actor: me", "me"] {
            machine.set_user_settings(&format!("approvers.me = ['{id}']"));
            machine.run("true").exits(75).says("is no approver's id");
        }
        let user = machine.shell("id -u").out;
        machine.set_user_settings(&format!(
            "commands.two_approvers = ['touch']\napprovers.me = ['uid:{}', 'actor:my-key']\napprovers.you = ['actor:other']",
            user.trim()
        ));
        let (served, mine, theirs) = (
            Served::start(machine, &[]),
            new_key(machine, "my-key", "sovereign"),
            new_key(machine, "other", "sovereign"),
        );
        let ticket = machine.hold("touch made");
        machine.approve(&ticket).exits(0).says("needs a second");
        machine.approve(&ticket).exits(1).says("second, different person");
        assert_eq!(served.answer(&mine, &ticket["id"], "APPROVE"), 409);
        assert_eq!(served.answer(&new_key(machine, "spare", "sovereign"), &ticket["id"], "APPROVE"), 409);
        machine.run("touch made").exits(75).says("two different approvers");

        let say = |key: &str| {
            let message = json!({"messageId": "m", "role": "ROLE_USER", "parts": [{"text": format!("888 approve {}", ticket["id"].as_str().unwrap())}]});
            let request = json!({"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": {"message": message}});
            served.ask(key, "/a2a?A2A-Version=1.0", Some(&request)).1.to_string()
        };
        assert!(say(&served.key).contains("SOVEREIGN") && say(&theirs).contains("is approved"));
        machine.run("touch made").exits(0);
        let approvals = machine.receipts().into_iter().filter(|receipt| receipt["kind"] == "approve");
        assert_eq!(
            approvals.map(|receipt| receipt["approver"].clone()).collect::<Vec<_>>(),
            ["person:me", "person:you"]
        );

        for id in [&format!("uid:{}", user.trim()), "actor:other"] {
            let theirs = machine.aforge(&["log", "--json", "--actor", id]).json_lines();
            assert_eq!(theirs.iter().filter(|receipt| receipt["kind"] == "approve").count(), 1);
        }

        machine.approve(&machine.hold(APPEND)).exits(0);
        machine.aforge(&["log", "--path=~/notes"]).says(APPEND);
        machine.write("aforge.toml", "tickets.approvers = 2");
        assert_eq!(machine.hold(APPEND)["needs_two"], true);
    });
}

#[test]
fn an_approval_that_is_not_signed_in_the_ledger_counts_for_nothing() {
    on_one_sandbox(|machine| {
        let other = machine.hold("npm publish");
        machine.approve(&other).exits(0);
        let receipt = machine.last_receipt("approve")["id"].take();
        let (ticket, borrowed) =
            (machine.hold(APPEND), json!([{"approver": "uid:0", "by": "root", "receipt": receipt}]));
        let sql = format!(
            "UPDATE tickets SET status = 'approved', ticket = json_set(ticket, '$.status', 'approved', '$.approvals', json('{borrowed}')) WHERE id = {}",
            ticket["id"].to_string().replace('"', "'")
        );
        let script = "import sqlite3, sys; c = sqlite3.connect(sys.argv[1]); c.execute(sys.argv[2]); c.commit()";
        finish(
            machine
                .command("python3")
                .args(["-c", script])
                .arg(machine.path("~/.local/state/aforge/vault.db"))
                .arg(sql)
                .spawn()
                .unwrap(),
        )
        .exits(0);
        machine.run(APPEND).exits(75).says("signed approvals");
        assert_eq!(machine.read("~/notes/a.md"), "notes\n");
    });
}

#[test]
fn a_ticket_that_expires_is_denied_and_that_is_recorded() {
    on_one_sandbox(|machine| {
        machine.set_user_settings("tickets.seconds = 1");
        machine.aforge(&["run", "--wait", "60", "-c", APPEND]).exits(77).says("expired");
        let (denial, refusal) = (machine.last_receipt("deny"), machine.last_receipt("refusal"));
        assert_eq!((&denial["ticket"], &denial["by"]), (&refusal["ticket"], &json!("its expiry")));
    });
}

#[test]
fn the_terminal_watches_for_tickets_and_asks_about_each() {
    on_one_sandbox(|machine| {
        let waiting = |script| machine.start(&["run", "--wait", "60", "-c", script]);
        let first = waiting(APPEND);
        machine.next_ticket();
        let (second, prompt) = (waiting("sleep 0; npm publish"), "[a/d/s]\x1b[0m ");
        let third = std::thread::spawn(|| finish(second).status);
        let dialogue = [(prompt, "what?\n"), (prompt, "a\n"), (prompt, "d\n"), ("is denied", "\x03")];
        on_terminal(machine, "aforge holds --watch", &dialogue).says("is approved");
        assert_eq!((finish(first).status, third.join().unwrap()), (0, 77));
        for control in [
            "holds --watch",
            "holds -w",
            "open --print",
            "well clear",
            "vault rotate",
            "vault import x",
            "channels secret",
        ] {
            machine.run(&format!("aforge {control}")).exits(77);
        }
    });
}

#[test]
fn well_is_shown_beside_a_ticket_and_only_ever_adds_holds_that_can_be_approved() {
    on_one_sandbox(|machine| {
        let set = |changes: Value| {
            let mut metrics = json!({"hrv": 60, "sleep_deep_min": 60, "sleep_rem_min": 90, "sleep_efficiency": 1, "decision_reserve_pct": 1});
            metrics.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
            machine.write("~/well.json", format!("\u{feff}{}\r\n", json!({"metrics": metrics})));
            machine.aforge(&["well", "set", "../well.json"])
        };
        let statuses = || ["ls", "touch a", "git push"].map(|script| machine.aforge(&["check", "-c", script]).status);
        machine.hold(APPEND);
        assert!(!machine.aforge(&["holds"]).out.contains("well") && machine.hold(APPEND).get("well").is_none());

        set(json!({})).exits(0);
        machine.aforge(&["holds"]).says("consent reliability 1.000, OPTIMAL");
        assert_eq!(statuses(), [0, 0, 0]);
        set(json!({"hrv": 30, "strain_debt": 2.5})).exits(0).says("0.476, LOW_CAPACITY");
        assert_eq!(statuses(), [0, 0, 75]);
        set(json!({"acute_stress_active": true})).exits(0);
        assert_eq!(statuses(), [0, 75, 75]);
        machine.approve(&machine.hold("touch a")).exits(0);
        machine.run("touch a").exits(0);
        machine.aforge(&["undo"]).exits(0);
        assert!(!machine.aforge(&["vault", "export"]).out.contains("stress"));

        set(json!({"sleep_efficiency": 85})).exits(1).says("from 0 to 1");
        set(json!({"acute_stress": true})).exits(1).says("did you mean `acute_stress_active`");
        set(json!({"hrv": null})).exits(1).says("lacks hrv");
        set(json!({"timestamp": "2020-01-01T00:00:00Z"})).exits(1).says("a day old");
        machine.set_user_settings("preset = 'unattended'");
        assert_eq!(statuses(), [0, 0, 0]);
        machine.aforge(&["well", "clear"]).exits(0).says("no data");
    });
}
