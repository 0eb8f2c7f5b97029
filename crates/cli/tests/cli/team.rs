//! Laptops that have joined a team's server.

use serde_json::{Value, json};

use crate::machine::{Machine, eventually, finish, on_one_sandbox};
use crate::plans::{run_plan, write_plan};
use crate::served::{OPERATOR, Served, new_key};

const HELD: &str = "echo a >> ~/notes/a.md";

/// A new machine that has joined these servers.
pub(crate) fn member(server: &Machine, served: &[&Served], name: &str, band: &str) -> Machine {
    let (machine, key) = (Machine::ordinary("auto"), new_key(server, name, band));
    machine.variables.borrow_mut().clear();
    let urls = served.iter().map(|served| served.url.as_str());
    let arguments: Vec<&str> = ["join", "--token", "-"].into_iter().chain(urls).collect();
    machine.aforge_fed(&arguments, format!("{key}\r\n").as_bytes()).exits(0).says(name);
    machine
}

fn hook(machine: &Machine, command: &str) -> String {
    let call =
        json!({"session_id": "s", "cwd": machine.project, "tool_name": "Bash", "tool_input": {"command": command}});
    machine.aforge_fed(&["hook", "claude"], call.to_string().as_bytes()).exits(0).out
}

#[test]
fn a_laptop_uses_the_teams_policy_queue_and_ledger_and_keeps_its_own_snapshots() {
    on_one_sandbox(|server| {
        let settings = "commands.deny = ['make clean']\nagents.wait_seconds = 0\npaths.writable = ['~/shared']\npaths.hidden = ['~/diary']";
        server
            .set_user_settings(&format!("{settings}\nchannels.webhook_url = 'http://127.0.0.1:1/the-servers-secret'"));
        let served = Served::start(server, &["--role", "judge"]);
        let (ana, lead) = (member(server, &[&served], "ana", "full"), member(server, &[&served], "lead", "sovereign"));

        ana.set_user_settings("commands.allow = ['make *', 'git push *']\ncommands.hold = ['date']");
        assert!(
            hook(&ana, "make clean").contains("aforge denied")
                && hook(&ana, "git push --force").contains("aforge approve")
        );
        ana.run("date").exits(75);
        ana.shell("mkdir ~/shared && echo private > ~/diary").exits(0);
        ana.run("echo x > ~/shared/a").exits(0);
        assert!(!ana.run_unseen("cat ~/diary").out.contains("private"));
        assert_eq!(ana.shell("cd ~/.local/state/aforge; ! grep -r the-servers-secret . && ! ls judge.key").status, 0);

        let before = ana.tree();
        ana.run("rm -r src").exits(0);
        assert_eq!(server.last_receipt("intent")["member"], "ana");
        ana.aforge(&["undo"]).exits(0);
        assert_eq!(ana.tree(), before);

        let ticket = ana.hold(HELD);
        ana.approve(&ticket).exits(1).says("SOVEREIGN");
        lead.aforge(&["holds"]).says("ana:");
        lead.approve(&ticket).exits(0);
        ana.run(HELD).exits(0);
        let waiting = ana.start(&["run", "--wait", "60", "-c", HELD]);
        let is_it = |ticket: &Value| ticket["command"] == HELD;
        eventually("it is held again", || server.aforge(&["holds", "--json"]).json_lines().iter().any(is_it));
        let ticket = server.aforge(&["holds", "--json"]).json_lines().into_iter().find(is_it).unwrap();
        assert_eq!(served.answer(OPERATOR, &ticket["id"], "APPROVE"), 200);
        finish(waiting).exits(0);

        write_plan(&ana, json!([{"name": "a", "run": "touch made"}, {"name": "b", "run": HELD, "needs": ["a"]}]));
        ana.aforge(&["deny", &ana.open_tickets()[0]]).exits(1);
        lead.open_tickets().iter().for_each(|id| _ = lead.aforge(&["deny", id]).exits(0));
        run_plan(&ana, &[]).exits(75);
        lead.aforge(&["approve", &lead.next_ticket()]).exits(0);
        run_plan(&ana, &[]).exits(0);

        assert!(lead.receipts().iter().all(|receipt| receipt["member"] == "lead"));
        ana.aforge(&["log"]).exits(0).says("rm -r src");
        ana.aforge(&["vault", "verify"]).exits(1).says("run this there");
        server.aforge(&["vault", "verify"]).exits(0);
    });
}

#[test]
fn a_member_is_held_while_its_server_is_away_halted_or_has_withdrawn_its_key() {
    on_one_sandbox(|server| {
        let served = Served::start(server, &[]);
        let (ana, lead) = (member(server, &[&served], "ana", "full"), member(server, &[&served], "lead", "sovereign"));
        lead.aforge(&["join", &served.url, "--token", "wrong"]).exits(1).says("not known here");
        lead.aforge(&["join", "http://team.example.test", "--token", "any"]).exits(1).says("https://");

        ana.aforge(&["halt"]).exits(0).says("on this machine");
        ana.run("true").exits(75);
        lead.run("true").exits(0);
        ana.aforge(&["resume"]).exits(0);
        ana.aforge(&["halt", "--team"]).exits(1).says("SOVEREIGN");
        let running = ana.start(&["run", "-c", "touch begun; sleep 600"]);
        eventually("it runs", || ana.path("begun").exists());
        lead.aforge(&["halt", "--team"]).exits(0);
        finish(running).exits(137).says("aforge halt");
        ana.aforge(&["resume"]).exits(1).says("whole team");
        ana.aforge(&["undo"]).exits(0);
        lead.aforge(&["resume", "--team"]).exits(0);

        server.aforge(&["actors", "remove", "ana"]).exits(0);
        eventually("the key is withdrawn", || ana.run("true").status == 75);
        ana.run("touch made").exits(75).says("not known here");
        drop(served);
        lead.run("touch made").exits(75).says("the team's server cannot be reached");
        lead.run("rm -rf /").exits(77);
        assert!(hook(&lead, "ls").contains("the team's server cannot be reached"));
        assert!(!lead.path("made").exists() && !ana.path("made").exists());
        lead.aforge(&["leave"]).exits(0);
        lead.run("touch made").exits(0);
    });
}

#[test]
fn a_members_key_records_nothing_in_anothers_name() {
    on_one_sandbox(|server| {
        let served = Served::start(server, &[]);
        let ana = member(server, &[&served], "ana", "full");
        ana.run("true").exits(0);
        let (ticket, intent, outcome) = (ana.hold(HELD), server.last_receipt("intent"), server.last_receipt("outcome"));
        let call = |name: &str, body: Value| {
            served.ask(&served.key, &format!("/team/{name}"), Some(&json!({"v": 1, "body": body})))
        };
        let approval = json!({"kind": "approve", "ticket": ticket["id"], "by": "a person"});
        for event in [approval, json!({"kind": "resume", "by": "a person"}), intent.clone(), outcome] {
            assert_eq!(call("vault", json!({"record": event})).0, 403, "{event}");
        }
        assert_eq!(call("vault", json!({"withdraw": [ticket["id"], "a person"]})).0, 403);
        for query in [json!({"starting_with": intent["id"]}), json!({"from": 0}), json!("open_tickets")] {
            assert_eq!(call("vault", query).1["answer"], json!([]));
        }
        let action = json!({"operation": {"type": "shell", "script": HELD}, "cwd": "/", "actor": {"name": "cli"}, "machine": "ana",
            "asks": {"read": [], "write": [], "hosts": [], "variables": []}});
        let evidence = serde_json::to_value(aforge_core::Evidence::of_local_user()).unwrap();
        let (status, answer) = call(
            "referral",
            json!({"action": action, "effects": [], "home": "/", "contained": true, "evidence": evidence}),
        );
        assert_eq!((status, &answer["error"]["message"]), (403, &json!("that action is not agent's")));
    });
}

#[test]
fn a_members_own_server_and_cards_give_it_no_more_than_the_team_does() {
    on_one_sandbox(|server| {
        server.set_user_settings("models.small = 'read'");
        let team = Served::start(server, &[]);
        let lead = member(server, &[&team], "lead", "sovereign");
        lead.set_user_settings("models.small = 'outward'\nmodels.own = 'outward'");
        lead.aforge(&["run", "--model", "small", "-c", "touch made"]).exits(75).says("has the read capability");
        lead.aforge(&["run", "--model", "own", "-c", "touch made"]).exits(0);

        let own = Served::with_key(&lead, &[], new_key(&lead, "bot", "sovereign"));
        let ticket = own.shell(HELD)["ticket_id"].take();
        assert_ne!(own.answer(&own.key, &ticket, "APPROVE"), 200);
        assert_eq!(own.answer(OPERATOR, &ticket, "APPROVE"), 200);
        assert!(server.last_receipt("approve")["by"].as_str().unwrap().starts_with("lead: operator"));
        lead.aforge(&["actors", "remove", "bot"]).exits(0);
        assert_eq!(own.status_of(&own.key, "shell", json!({"command": "true"})), 401);
    });
}

#[test]
fn a_silent_server_does_not_delay_a_halt_on_this_machine() {
    on_one_sandbox(|server| {
        let served = Served::start(server, &[]);
        let ana = member(server, &[&served], "ana", "full");
        let running = ana.start(&["run", "-c", "touch begun; sleep 5; touch finished"]);
        eventually("it runs", || ana.path("begun").exists());
        server.shell(&format!("kill -STOP {}; sleep 1", served.process.id())).exits(0);
        ana.aforge(&["halt"]);
        server.shell(&format!("kill -CONT {}", served.process.id())).exits(0);
        finish(running).exits(137);
        assert!(!ana.path("finished").exists());
    });
}
