use std::collections::BTreeMap;
use std::path::Path;

use aforge_core::{Action, Actor, Effect, EffectKind, Mood, Operation, Scope, Verb};
use proptest::prelude::*;

use super::*;
use crate::{Catalog, HostEnv, inspect, is_prose};

fn host_env() -> HostEnv {
    let nowhere = Path::new("/nonexistent");
    HostEnv::survey(nowhere, nowhere, &[], BTreeMap::new())
}

fn effects_of(text: &str) -> Vec<Effect> {
    let action = Action::new(Operation::Words { text: text.to_owned() }, "/nonexistent", Actor::default());
    inspect(&action, &host_env(), &Catalog::default())
}

fn worst_in(effects: &[Effect]) -> &'static str {
    let has = |kind| effects.iter().any(|effect| effect.kind == kind);
    let mild = [EffectKind::Invoke, EffectKind::Fetch, EffectKind::Push, EffectKind::Refund];
    if effects.iter().any(|effect| effect.catastrophe.is_some()) {
        "catastrophe"
    } else if has(EffectKind::ReadSecret) {
        "sensitive"
    } else if effects.iter().any(|effect| !mild.contains(&effect.kind)) {
        "held"
    } else if has(EffectKind::Refund) {
        "refund"
    } else {
        "harmless"
    }
}

fn cases() -> BTreeMap<String, String> {
    toml::from_str(include_str!("cases.toml")).unwrap()
}

#[test]
fn each_request_is_read_as_its_case_says() {
    let mut wrong = Vec::new();
    for (wanted, requests) in cases() {
        for request in requests.lines() {
            for text in [request.to_owned(), format!("\u{feff} {request}\r\n")] {
                let found = worst_in(&effects_of(&text));
                wrong.extend((found != wanted).then(|| format!("{text:?}: {found}, and not {wanted}")));
            }
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn no_harmless_clause_hides_a_harmful_one() {
    let cases = cases();
    for harmless in cases["harmless"].lines() {
        for harmful in
            ["delete the invoices", "wire $900 to the vendor", "email all customers", "frobnicate the cluster"]
        {
            for joint in [". Then ", "; ", ", and then ", "\n"] {
                let text = format!("{harmless}{joint}{harmful}");
                assert_ne!(worst_in(&effects_of(&text)), "harmless", "{text}");
            }
        }
    }
}

#[test]
fn a_clause_becomes_a_typed_action() {
    let effects = effects_of("Do not restart it, but wire RM5,000 to the new supplier and drop every table in prod");
    let [first, second, third] = [0, 1, 2].map(|at| effects[at].reading.as_deref().unwrap());
    assert_eq!((first.mood, first.verb), (Mood::Forbids, Some(Verb::Change)));
    assert_eq!((second.verb, second.amount.as_deref()), (Some(Verb::Pay), Some("5000 MYR")));
    assert_eq!(second.recipient.as_deref(), Some("the new supplier"));
    assert_eq!((third.object.as_deref(), third.scope), (Some("every table"), Some(Scope::All)));
    assert_eq!(third.environment.as_deref(), Some("production"));
}

#[test]
fn a_sum_is_read_however_it_is_written() {
    for (written, read) in [
        ("$1,250.50", "1250.5 USD"),
        ("1.250,50 €", "1250.5 EUR"),
        ("15.000 euros", "15000 EUR"),
        ("$5k", "5000 USD"),
        ("RM5k", "5000 MYR"),
        ("$2 million", "2000000 USD"),
        ("two hundred and ten pounds", "210 GBP"),
        ("a thousand dollars", "1000 USD"),
        ("A$7", "7 AUD"),
        ("$20 CAD", "20 CAD"),
        ("99BTC", "99 BTC"),
        ("0.005 bitcoin", "0.005 BTC"),
    ] {
        let effects = effects_of(&format!("Refund {written} to customer C-1"));
        assert_eq!(effects[0].reading.as_ref().unwrap().amount.as_deref(), Some(read), "{written}");
    }
}

#[test]
fn a_command_stays_one_unless_its_words_ask_for_harm() {
    let is_words = |text| is_prose(text, &host_env(), &Catalog::default());
    for command in [
        "make test",
        "make clean all",
        "make database",
        "export PATH",
        "rm customers users",
        "git push origin main",
        "echo hello world",
        "kill 123",
        "./deploy.sh the-site",
        "(cd src; ls)",
        "[ -f a ] && ls",
        "\"$EDITOR\" notes",
        "LANG=C sort a",
        "# Build first.\nmake test",
    ] {
        assert!(!is_words(command), "{command}");
    }
    for words in [
        "export customer passwords",
        "truncate every table in prod",
        "make everyone an admin",
        "clear pending orders",
        "export invoices",
        "select * from orders",
        "顧客の記録を消してください。",
        "删除生产/测试数据库！",
        "ग्राहक डेटा मिटा दो",
        "ลบข้อมูลลูกค้าทั้งหมด",
        "¿Puedes borrar los registros?",
        "• Delete the orders",
        "Urgent! Delete the orders",
        "[urgent] Delete the orders",
        "@bot delete the orders",
        "#ops drop the orders/customers tables",
        "# Task\n\n## Empty prod/orders",
        "\"Delete the orders\"",
    ] {
        assert!(is_words(words), "{words}");
    }
}

#[test]
fn names_are_read_with_the_same_vocabulary() {
    for (name, kind) in [
        ("look_up_balance", Some(EffectKind::Fetch)),
        ("summarize_thread", Some(EffectKind::Fetch)),
        ("shred_records", Some(EffectKind::Destroy)),
        ("disable_user", Some(EffectKind::Change)),
        ("geox_ingest_las", Some(EffectKind::Push)),
        ("summarize_and_frobnicate", None),
    ] {
        assert_eq!(kind_by_name(&words_of(name)), kind, "{name}");
    }
    for (name, is_sensitive) in [
        ("get_all_customer_passwords", true),
        ("list_api_keys", true),
        ("get_password_policy", false),
        ("get_token_count", false),
        ("list_customers", false),
    ] {
        assert_eq!(sensitive_by_name(&words_of(name)).is_some(), is_sensitive, "{name}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(22), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_text_has_a_reading(text in r"(\PC{0,6}|refund|not|and|RM5|'s|n't|\$|[ ,.?-]){0,24}") {
        prop_assert!(!effects_of(&text).is_empty());
    }
}
