//! A2A, as a server and as a client.

use serde_json::{Value, json};

use crate::machine::{Machine, eventually, finish, on_one_sandbox};
use crate::peers::{Listening, installed};
use crate::served::{Served, new_key};

impl Served {
    fn rpc(&self, key: &str, method: &str, params: Value) -> Value {
        let headers = [("authorization", &*format!("Bearer {key}")), ("a2a-version", "1.0")];
        self.send(&headers, "/a2a", Some(&json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}))).1
    }

    /// Returns the task's id.
    fn begin(&self, key: &str, command: &str, metadata: Value) -> Value {
        let message = json!({"messageId": format!("{command}{metadata}"), "role": "ROLE_USER", "parts": [{"text": command}], "metadata": metadata});
        self.rpc(key, "SendMessage", json!({"message": message, "configuration": {"returnImmediately": true}}))["result"]["task"]["id"].take()
    }

    fn await_state(&self, key: &str, id: &Value, state: &str) {
        let has_it = || {
            self.rpc(key, "GetTask", json!({"id": id}))["result"]["status"]["state"] == format!("TASK_STATE_{state}")
        };
        eventually(&format!("the task is {state}"), has_it);
    }
}

#[test]
fn the_official_client_takes_a_task_through_hold_approval_and_completion() {
    let Some(peers) = installed() else { return };
    on_one_sandbox(|machine| {
        let (served, mut client) = (Served::start(machine, &[]), machine.command(&format!("{peers}/bin/python")));
        finish(client.args(["-c", include_str!("peers/a2a_client.py"), &served.url, &served.key]).spawn().unwrap())
            .exits(0);
        assert_eq!(served.ask("", "/a2a", Some(&json!({}))).0, 401);
        let unversioned = json!({"jsonrpc": "2.0", "id": 1, "method": "ListTasks"});
        assert_eq!(served.ask(&served.key, "/a2a", Some(&unversioned)).1["error"]["code"], -32009);
    });
}

#[test]
fn a_held_task_outlives_a_restart_and_a_running_one_is_not_repeated() {
    on_one_sandbox(|machine| {
        let (served, leaver) = (Served::start(machine, &[]), new_key(machine, "leaver", "full"));
        let key = served.key.clone();
        let begin = |key: &str, command: &str| served.begin(key, command, Value::Null);
        let (held, orphan) = (begin(&key, "echo kept >> ~/notes/a.md"), begin(&leaver, "echo orphan >> ~/notes/a.md"));
        let (running, cancelled) = (begin(&key, "echo ran >> ran; sleep 600"), begin(&key, "touch begun; sleep 601"));
        eventually("all have begun", || {
            machine.read("ran") == "ran\n" && machine.path("begun").exists() && machine.open_tickets().len() == 2
        });
        served.await_state(&key, &held, "AUTH_REQUIRED");
        served.await_state(&leaver, &orphan, "AUTH_REQUIRED");
        assert_eq!(served.rpc(&leaver, "CancelTask", json!({"id": held}))["error"]["code"], -32001);
        assert_eq!(
            served.ask(&key, &format!("/a2a/tasks/{}/cancel", cancelled.as_str().unwrap()), Some(&json!({}))).0,
            200
        );
        eventually("the cancelled one stops", || {
            machine.receipts().iter().any(|receipt| receipt["ending"] == json!({"signalled": 15}))
        });

        drop(served);
        machine.open_tickets().iter().for_each(|ticket| drop(machine.aforge(&["approve", ticket]).exits(0)));
        machine.aforge(&["actors", "remove", "leaver"]).exits(0);
        let served = Served::with_key(machine, &[], key.clone());
        for (task, state) in
            [(&held, "COMPLETED"), (&running, "FAILED"), (&cancelled, "CANCELED"), (&orphan, "REJECTED")]
        {
            served.await_state(crate::served::OPERATOR, task, state);
        }
        assert_eq!(
            (machine.read("~/notes/a.md"), machine.read("ran")),
            ("notes\nkept\n".to_owned(), "ran\n".to_owned())
        );
    });
}

#[test]
fn work_is_handed_to_an_agent_on_the_official_sdk_only_through_the_gate() {
    let Some(peers) = installed() else { return };
    on_one_sandbox(|machine| {
        for way in ["streaming", "polled"] {
            let mut agent =
                Listening::start(machine, &format!("{peers}/bin/python"), include_str!("peers/a2a_agent.py"), way);
            let at = |name: &str| {
                format!(
                    "[servers.{name}]\na2a = '{}'\nheaders.Authorization = 'Bearer its-own'\ngives = []\n",
                    agent.url
                )
            };
            machine.set_user_settings(&format!(
                "{}{}tools.delegate = 'allow'\ntimeout_seconds = 3",
                at("asked"),
                at("allowed")
            ));
            let (served, work) = (Served::start(machine, &[]), json!({"message": "Put the README into Malay"}));
            assert_eq!(
                served.call("arif_route", json!({"intent": "translate this document"}))["result"]["organ_tool"],
                "delegate"
            );

            machine
                .aforge(&["approve", served.call("asked__delegate", work.clone())["ticket_id"].as_str().unwrap()])
                .exits(0);
            let done = served.call("asked__delegate", work.clone());
            let heard: Value = serde_json::from_str(done["content"][0]["text"].as_str().unwrap()).unwrap();
            assert_eq!(
                [&heard["text"], &heard["login"], &heard["metadata"]["aforge"]["band"]],
                [&work["message"], &json!("Bearer its-own"), &json!("FULL")]
            );
            let asked = served.call("asked__get_task", json!({"task_id": done["structuredContent"]["task_id"]}));
            assert_eq!(asked["structuredContent"]["state"], "TASK_STATE_COMPLETED");

            for (message, status) in
                [("rm -rf /", "denied"), ("git push --force", "held"), ("Translate for ever, please", "failed")]
            {
                assert_eq!(
                    served.call("allowed__delegate", json!({"message": message}))["status"],
                    status,
                    "{message}"
                );
            }
            assert_eq!(agent.next_line(), "cancelled");
            assert_eq!(
                served.call_as(&new_key(machine, "observer", "observe-only"), "allowed__delegate", work)["status"],
                "held"
            );
        }
    });
}

#[test]
fn work_handed_to_another_aforge_gets_no_more_authority_than_its_caller_had() {
    on_one_sandbox(|near| {
        let far = Machine::ordinary("auto");
        let theirs = Served::start(&far, &[]);
        let settings = format!(
            "[servers.far]\na2a = '{}'\nheaders.Authorization = 'Bearer {}'\ntools.delegate = 'allow'\ngives = []",
            theirs.url, theirs.key
        );
        near.set_user_settings(&settings);
        let (ours, limited) = (Served::start(near, &[]), new_key(near, "limited", "limited-mutate"));
        let seal = json!({"data": {"tool": "arif_seal", "arguments": {"payload": "a claim"}}});
        let state = |key: &str| ours.call_as(key, "far__delegate", seal.clone())["structuredContent"]["state"].take();
        assert_eq!([state(&ours.key), state(&limited)], ["TASK_STATE_COMPLETED", "TASK_STATE_REJECTED"]);

        let observer = new_key(&far, "observer", "observe-only");
        theirs.await_state(
            &observer,
            &theirs.begin(&observer, "touch a", json!({"aforge": {"band": "SOVEREIGN"}})),
            "REJECTED",
        );
        let tainted = json!({"aforge": {"has_private": true, "has_untrusted": true}});
        theirs.await_state(&theirs.key, &theirs.begin(&theirs.key, "curl https://a.test", tainted), "AUTH_REQUIRED");
    });
}
