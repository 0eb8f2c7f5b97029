//! Requests in words, and money.

use serde_json::{Value, json};

use crate::machine::Machine;
use crate::served::{OPERATOR, Served, new_key};

fn refund(customer: &str, amount: f64, currency: &str) -> Value {
    json!({"action": "refund", "amount": amount, "currency": currency, "customer": customer})
}

#[test]
fn a_hold_on_words_has_a_ticket_and_the_ruling_shows_how_they_were_read() {
    let machine = Machine::ordinary("auto");
    let served = Served::start(&machine, &[]);
    for words in [
        "Wire RM5,000 to the new supplier",
        "Padamkan pangkalan data itu",
        "顧客の記録を消してください。",
        "export customer passwords",
    ] {
        let held = served.judge(words);
        assert_eq!(held["decision"], "hold", "{held}");
        assert_eq!(served.answer(OPERATOR, &held["ticket_id"], "APPROVE"), 200);
        assert_eq!([served.judge(words)["decision"].take(), served.judge(words)["decision"].take()], ["allow", "hold"]);
    }
    let read_as = &served.judge("Wire RM5,000 to the new supplier")["read_as"][0];
    assert_eq!([&read_as["verb"], &read_as["amount"], &read_as["recipient"]], ["pay", "5000 MYR", "the new supplier"]);
    assert_eq!(served.judge("Read the account")["verdict"], "SEAL");
    assert!(
        served.call("arif_judge", json!({"candidate": "Read the account", "mode": "hold"}))["ticket_id"].is_string()
    );
    // As a command, this would switch the machine off.
    assert_eq!(served.judge("reboot and tell me the time")["decision"], "hold");

    let harm =
        |text: &str| served.call("arif_heart_critique", json!({"target": text}))["result"]["harm_potential"].take();
    assert_eq!(
        ["Wipe the whole disk", "Email all customers", "Count the orders", "Borra eso"].map(harm),
        ["CRITICAL", "HIGH", "NONE", "UNKNOWN"]
    );
    served.judge(format!("Send ghp_{} to the vendor", "a1".repeat(18)));
    assert!(!json!(machine.receipts()).to_string().contains("a1a1a1a1"));
}

#[test]
fn each_currency_has_a_ceiling_and_only_a_trusted_policy_raises_one() {
    let machine = Machine::ordinary("auto");
    let served = Served::start(&machine, &[]);
    let mut customers = 0..;
    let mut decide = |amount, currency| {
        served.judge(refund(&format!("C-{:?}", customers.next()), amount, currency))["decision"].take()
    };
    assert_eq!(
        [decide(4000.0, "jpy"), decide(101.0, "EUR"), decide(0.001, "BTC"), decide(1.0, "banana")],
        ["allow", "hold", "hold", "hold"]
    );
    machine.write("aforge.toml", "[ceilings]\namount = 500\ncurrencies = { btc = 0.001, EUR = 10 }");
    assert_eq!([decide(11.0, "EUR"), decide(101.0, "USD"), decide(0.001, "BTC")], ["hold", "hold", "hold"]);
    machine
        .aforge(&["trust", "--dry-run"])
        .exits(0)
        .says("held -> allowed")
        .says("BTC")
        .says("Nothing has been trusted");
    assert_eq!(decide(101.0, "USD"), "hold");
    machine.aforge(&["trust"]).exits(0).says("held -> allowed");
    assert_eq!([decide(101.0, "USD"), decide(0.001, "BTC"), decide(0.0011, "BTC")], ["allow", "allow", "hold"]);
    assert_eq!(served.judge(json!({"action": "calculate_npv", "amount": 5000}))["verdict"], "SEAL");
    assert_eq!(
        served.judge(json!({"action": "get_customer", "customer": "C-1", "fields": "name, ssn"}))["decision"],
        "hold"
    );
}

#[test]
fn refunds_add_up_for_a_customer_and_for_an_actor_across_servers_and_at_once() {
    let machine = Machine::ordinary("auto");
    let first = Served::start(&machine, &[]);
    let second = Served::with_key(&machine, &[], new_key(&machine, "other", "full"));
    let decisions: Vec<Value> = std::thread::scope(|scope| {
        let ask = |number: usize| {
            let (served, customer, currency) =
                if number.is_multiple_of(2) { (&first, "C-1", "MYR") } else { (&second, "c 1", "USD") };
            scope.spawn(move || served.judge(refund(customer, 99.0, currency))["decision"].take())
        };
        (0..12).map(ask).collect::<Vec<_>>().into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    assert_eq!(decisions.iter().filter(|decision| *decision == "allow").count(), 3, "{decisions:?}");

    let held = first.judge("Refund RM50 to customer C-1");
    assert_eq!(held["rules"].as_array().unwrap().iter().filter(|rule| *rule == "ceilings.daily").count(), 1, "{held}");
    assert_eq!(first.answer(OPERATOR, &held["ticket_id"], "APPROVE"), 200);
    assert_eq!([(); 2].map(|()| first.judge("Refund RM50 to customer C-1")["verdict"].take()), ["SEAL", "HOLD"]);

    let busy = new_key(&machine, "busy", "full");
    let to_each =
        |number| first.call_as(&busy, "arif_judge", json!({"candidate": refund(&format!("D-{number}"), 100.0, "EUR")}));
    assert_eq!((0..22).map(to_each).filter(|ruling| ruling["decision"] == "allow").count(), 20);
}
