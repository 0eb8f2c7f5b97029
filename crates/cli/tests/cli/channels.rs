//! Webhooks, Telegram and A2A, against local servers.

use serde_json::{Value, json};

use crate::machine::{HOSTILE, HOSTILE_SHOWN, Machine, assert_plain, eventually, finish, on_one_sandbox};
use crate::peers::{Listening, installed};
use crate::served::{OPERATOR, Served};

const CHAT: i64 = -1001;
const TOKEN: &str = "123456:not-a-real-token";

pub(crate) struct Receivers(Listening);

impl Receivers {
    fn start(machine: &Machine, peers: &str) -> Self {
        let secret = machine.aforge(&["channels", "secret"]).exits(0).out;
        let listening = Listening::start(
            machine,
            &format!("{peers}/bin/python"),
            include_str!("peers/receivers.py"),
            secret.trim(),
        );
        machine.write("~/.config/aforge/bot.token", format!("\u{feff}{TOKEN}\r\n"));
        let url = &listening.url;
        machine.set_user_settings(&format!(
            "[channels]\ntelegram_token_file = 'bot.token'\ntelegram_chats = [{CHAT}]\ntelegram_url = '{url}'"
        ));
        machine.variables.borrow_mut().push(("AFORGE_WEBHOOK_URL", format!("{url}/hook")));
        Self(listening)
    }

    fn control(&self, orders: Value) -> Value {
        let client: ureq::Agent = ureq::Agent::config_builder().proxy(None).build().into();
        client.post(format!("{}/control", self.0.url)).send_json(orders).unwrap().body_mut().read_json().unwrap()
    }

    fn all(&self, what: &str) -> Vec<Value> {
        self.control(json!({}))[what].as_array().unwrap().clone()
    }

    pub(crate) fn await_count(&self, what: &str, count: usize) -> Vec<Value> {
        eventually(&format!("there are {count} {what}"), || self.all(what).len() >= count);
        self.all(what)
    }
}

fn user(id: i64) -> Value {
    json!({"id": id, "is_bot": false, "first_name": "Tester"})
}

fn typed(chat: i64, text: String) -> Value {
    json!({"message": {"message_id": 9, "date": 1, "chat": {"id": chat, "type": "group"}, "from": user(42), "text": text}})
}

fn pressed(chat: i64, from: i64, data: &Value) -> Value {
    let message = json!({"message_id": 1, "date": 1, "chat": {"id": chat, "type": "group"}});
    json!({"callback_query": {"id": "q", "from": user(from), "chat_instance": "c", "message": message, "data": data}})
}

pub(crate) fn with_receivers(test: impl FnOnce(&Machine, &Receivers)) {
    let Some(peers) = installed() else { return };
    on_one_sandbox(|machine| test(machine, &Receivers::start(machine, &peers)));
}

#[test]
fn a_waiting_command_asks_by_itself_in_plain_text_and_only_a_listed_chat_can_answer() {
    with_receivers(|machine, receivers| {
        let waiting = machine.start(&["run", "--wait", "60", "-c", HOSTILE]);
        let (message, hook) =
            (receivers.await_count("messages", 1).remove(0), receivers.await_count("hooks", 1).remove(0));
        let (text, id) = (message["text"].as_str().unwrap(), machine.next_ticket());
        assert_eq!(message["entities"], json!([{"type": "pre", "offset": 0, "length": text.encode_utf16().count()}]));
        assert!(message.get("parse_mode").is_none() && hook["event"] == "888_HOLD" && hook["holdId"] == id);
        for shown in
            [text, hook["prompt"].as_str().unwrap(), hook["summary"].as_str().unwrap(), &machine.aforge(&["holds"]).out]
        {
            assert!(shown.contains(HOSTILE_SHOWN), "{shown}");
            assert_plain(shown);
        }

        let approve = &message["reply_markup"]["inline_keyboard"][0][0]["callback_data"];
        let mut forwarded = typed(CHAT, format!("888 approve {id}"));
        forwarded["message"]["forward_origin"] = json!({"type": "hidden_user", "date": 1, "sender_user_name": "x"});
        receivers
            .control(json!({"updates": [forwarded, typed(5, format!("888 approve {id}")), pressed(5, 42, approve)]}));
        // The last two stay, for any machine that lists their chat.
        eventually("those have been read", || receivers.all("updates").len() == 2);
        assert_eq!(machine.open_tickets(), [id]);

        receivers.control(json!({"updates": [pressed(CHAT, 42, approve)]}));
        finish(waiting).exits(0);
        assert_eq!(machine.last_receipt("approve")["approver"], "telegram:42");
        let edited = receivers.all("messages").remove(0);
        assert!(
            edited["text"].as_str().unwrap().starts_with("Approved by Tester")
                && edited["reply_markup"]["inline_keyboard"] == json!([])
        );

        machine.hold(&format!("npm publish --tag {} --force", "😀".repeat(3000)));
        let buttons = receivers.await_count("messages", 2)[1]["reply_markup"]["inline_keyboard"][0].take();
        assert!(buttons.as_array().unwrap().len() == 1 && buttons[0]["text"] == "Deny");
    });
}

#[test]
fn no_ticket_or_answer_is_lost_to_an_outage_a_rate_limit_or_a_restart() {
    with_receivers(|machine, receivers| {
        receivers.control(json!({"down": true}));
        let served = Served::start(machine, &[]);
        let ids: Vec<String> =
            (0..3).map(|n| machine.hold(&format!("npm publish --tag t{n}"))["id"].as_str().unwrap().into()).collect();
        machine.aforge(&["deny", &ids[0]]).exits(0);
        eventually("it is seen to fail", || machine.aforge(&["channels"]).status == 1);
        assert!(!machine.aforge(&["channels"]).says("4 notices to send").out.contains(TOKEN));
        drop(served);

        let faults = json!({"hook": [429, 503], "sendMessage": [429, 502], "getUpdates": [429]});
        receivers.control(
            json!({"down": false, "faults": faults, "updates": [pressed(CHAT, 42, &json!(format!("888 deny {}", ids[1])))]}),
        );
        let _two = [Served::start(machine, &[]), Served::start(machine, &[])];
        let heard: Vec<Value> = receivers.await_count("hooks", 5).iter().map(|hook| hook["id"].clone()).collect();
        let expected = [(0, "held"), (1, "held"), (2, "held"), (0, "denied"), (1, "denied")];
        assert_eq!(heard, expected.map(|(n, news)| format!("{}-{news}", ids[n])));
        eventually("all is sent", || {
            machine.aforge(&["channels", "--json"]).json_lines().iter().all(|state| state["waiting"] == 0)
        });
        let (messages, open) = (receivers.all("messages"), machine.open_tickets());
        let about = |id: &String| {
            messages.iter().filter(|it| it["text"].as_str().unwrap().contains(&format!("ticket  {id}"))).count()
        };
        assert!(ids.iter().all(|id| about(id) == 1) && open == ids[2..], "{messages:#?}");
        assert_eq!(receivers.control(json!({}))["too_soon"], 0);

        receivers.control(json!({"updates": [typed(CHAT, format!("888  DENY {}", &ids[2][..8]))]}));
        assert_eq!(receivers.await_count("messages", 4)[3]["text"], format!("Ticket {} is denied.", ids[2]));
    });
}

#[test]
fn answers_that_race_give_one_result() {
    with_receivers(|machine, receivers| {
        let served = Served::start(machine, &[]);
        for round in 1..=4 {
            let ticket = machine.hold(&format!("npm publish --tag t{round}"))["id"].take();
            let (id, served) = (ticket.as_str().unwrap(), &served);
            let data = json!(format!("888 approve {id}"));
            let at_terminals = [machine.start(&["approve", id]), machine.start(&["approve", id])];
            std::thread::scope(|scope| {
                scope.spawn(|| served.answer(OPERATOR, &ticket, "APPROVE"));
                receivers.control(json!({"updates": [pressed(CHAT, 42, &data), pressed(CHAT, 43, &data)]}));
            });
            at_terminals.into_iter().for_each(|child| _ = finish(child));
            receivers.await_count("toasts", 2 * round);
            let answers = machine.receipts().into_iter().filter(|it| it["ticket"] == id && it["kind"] != "refusal");
            assert_eq!(answers.count(), 1);
        }
    });
}

#[test]
fn a_webhooks_reply_decides_only_if_it_is_signed() {
    with_receivers(|machine, receivers| {
        let (_, url) = machine.variables.borrow_mut().pop().unwrap();
        machine.variables.borrow_mut().push(("HUMAN_ESCALATION_WEBHOOK_URL", url));
        assert_eq!(machine.run("echo [$HUMAN_ESCALATION_WEBHOOK_URL]").out.replace("[]\n", ""), "");
        receivers.control(json!({"reply": {"decision": "APPROVE", "humanId": "on-call", "signature": "v1,AAAA"}}));
        machine.hold("npm publish");
        machine.aforge(&["channels"]).exits(1).says("decision was not taken");
        receivers.control(json!({"reply": {"decision": "APPROVE", "humanId": "on-call", "signs": true}}));
        machine.run("echo x > ~/x").exits(0);
        assert!(machine.open_tickets().len() == 2 && machine.last_receipt("approve")["approver"] == "webhook:on-call");
        machine.variables.borrow_mut().push(("AFORGE_WEBHOOK_URL", "localhost/hook".to_owned()));
        machine.run("npm publish").exits(75).says("no channel was told");
    });
}

#[test]
fn an_agent_on_the_official_sdk_is_told_of_a_ticket() {
    let Some(peers) = installed() else { return };
    on_one_sandbox(|machine| {
        let mut agent =
            Listening::start(machine, &format!("{peers}/bin/python"), include_str!("peers/a2a_agent.py"), "listening");
        machine.set_user_settings(&format!("channels.a2a_url = '{}/rpc'", agent.url));
        machine.hold(HOSTILE);
        eventually("it is sent", || machine.aforge(&["channels", "--json"]).json_lines()[0]["waiting"] == 0);
        let heard: String = serde_json::from_str(&agent.next_line()).unwrap();
        assert!(heard.starts_with("888_HOLD") && heard.contains(HOSTILE_SHOWN), "{heard}");
        assert_plain(&heard);
    });
}

#[test]
fn two_machines_with_one_bot_each_get_their_own_approval() {
    with_receivers(|machine, receivers| {
        machine.shell("mkdir ~/second && cp ~/.config/aforge/* ~/second").exits(0);
        let second =
            |command: &str| machine.shell(&format!("AFORGE_HOME=~/second AFORGE_DATABASE_URL= aforge {command}"));
        second("run -c 'echo x > ~/theirs'").exits(75);
        let (theirs, ours) =
            (second("holds --json").json_lines()[0]["id"].take(), machine.hold("echo x > ~/ours")["id"].take());
        let approval = |ticket: &Value| pressed(CHAT, 42, &json!(format!("888 approve {}", ticket.as_str().unwrap())));
        receivers.control(json!({"updates": [approval(&theirs), approval(&ours)]}));
        eventually("ours is taken", || machine.aforge(&["channels"]).status == 0 && machine.open_tickets().is_empty());
        eventually("theirs is taken", || {
            second("channels").out.contains("ok: answers") && second("holds --json").out.is_empty()
        });
        second("run -c 'echo x > ~/theirs'").exits(0);
        eventually("both are confirmed", || {
            machine.aforge(&["channels"]).status == 0 && receivers.all("updates").is_empty()
        });
        assert_eq!(receivers.all("toasts").len(), 2);
    });
}

#[test]
fn a_slow_receiver_is_waited_for_in_the_background_and_one_that_is_gone_or_moved_is_named() {
    with_receivers(|machine, receivers| {
        let secret = machine.shell("AFORGE_WEBHOOK_SECRET=sixteen-bytes-or-more aforge channels secret").out;
        assert_eq!(secret, "whsec_c2l4dGVlbi1ieXRlcy1vci1tb3Jl\n");
        receivers.control(json!({"faults": {"hook": ["slow"]}}));
        machine.aforge(&["deny", machine.hold("npm publish")["id"].as_str().unwrap()]).exits(0);
        eventually("the second notice comes", || {
            receivers.all("hooks").iter().any(|hook| hook["type"] == "ticket.denied")
        });
        eventually("it is noted", || machine.aforge(&["channels"]).out.matches("0 notices").count() == 3);

        receivers.control(json!({"faults": {"hook": [410], "sendMessage": vec!["moved"; 9]}}));
        let count = receivers.all("hooks").len();
        machine.hold("npm publish --tag next");
        std::thread::sleep(std::time::Duration::from_millis(1100));
        machine.aforge(&["channels"]).exits(1).says("sent nothing more").says("list -1009");
        assert_eq!(receivers.all("hooks").len(), count);
    });
}
