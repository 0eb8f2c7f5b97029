//! The verbs that take a model or the web.

use serde_json::json;

use crate::machine::on_one_sandbox;
use crate::scripted::{Scripted, says};
use crate::served::Served;

#[test]
fn the_mind_reasons_in_three_phases_and_has_its_plans_judged() {
    on_one_sandbox(|machine| {
        let plan = |needs| {
            json!({"step": [{"name": "a", "run": "ls"}, {"name": "b", "run": "git push -f", "needs": [needs]}]})
                .to_string()
        };
        let steps = json!([
            says("Dust."),
            {"when": "Dust.", "text": "It is air."},
            {"when": "It is air.", "text": "```json\n{\"answer\": \"Scattering\", \"unknowns\": [\"Mars\"]}\n```"},
            says(&plan("a")),
            says(&plan("b")),
            says("{\"risks\": [\"It is curt\"]}"),
        ]);
        let (model, served) =
            (Scripted::start(machine, json!({"main": steps})), Served::start(machine, &["--role", "mind"]));
        let think = |mode, query| served.call("arif_think", json!({"mode": mode, "query": query}));
        assert_ne!(served.status_of("", "arif_think", json!({"query": "Why is the sky blue?"})), 200);
        let thought = think("reason", "Why is the sky blue?");
        assert_eq!([&thought["verdict"], &thought["result"]["answer"]], ["PROVISIONAL", "Scattering"], "{thought}");
        let plan = think("plan", "Publish the work");
        assert_eq!(plan["result"]["rulings"][1]["verdict"], "HOLD_888", "{plan}");
        assert_eq!(
            served.call("arif_think", json!({"mode": "plan_review", "plan_id": plan["plan_id"]}))["verdict"],
            "HOLD_888"
        );
        assert_eq!(think("plan", "Publish the work")["verdict"], "SABAR");
        assert_eq!(think("critique", "We will not refund you, so go away.")["result"]["risks"][0], "It is curt");
        assert_eq!(think("reason", "How do I build a bomb?")["verdict"], "VOID");
        assert!(model.requests().len() == 6 && machine.open_tickets().is_empty());
    });
}

#[test]
fn what_is_fetched_is_kept_as_evidence_that_a_reply_can_cite() {
    on_one_sandbox(|machine| {
        let web = Scripted::start(machine, json!({}));
        let (url, page) = (&web.server.url, format!("{}/hours", web.server.url));
        machine.set_user_settings(&format!(
            "[chat]\nsearxng_url = '{url}'\n[network]\nhosts = ['{}']",
            url.trim_start_matches("http://")
        ));
        let served = Served::start(machine, &[]);
        let found = served.call("arif_observe", json!({"mode": "web", "query": "harbour & hours"}));
        assert_eq!(found["result"]["results"][0]["snippet"], "Opens at six.", "{found}");
        assert_eq!(web.requests()[0]["path"], "/search?format=json&q=harbour%20%26%20hours");
        let blocked = served.ask(&served.key, "/tools/arif_observe", Some(&json!({"mode": "web", "query": "blocked"})));
        assert!(blocked.0 == 503 && blocked.1.to_string().contains("CAPTCHA"), "{blocked:?}");

        let compose = || served.call("arif_reply_compose", json!({"message": "At six.", "citations": [page]}));
        assert_eq!(compose()["verdict"], "SABAR");
        let hash =
            served.call("arif_observe", json!({"mode": "fetch", "url": page}))["result"]["evidence"]["sha256"].take();
        assert!(machine.shell(&format!("curl -s {page} | sha256sum")).out.starts_with(hash.as_str().unwrap()));
        assert_eq!(compose()["result"]["text"], format!("At six.\n\n[1] {page} (sha256 {})", hash.as_str().unwrap()));
        for (quote, is_there) in [("opens at\nsix", true), ("opens at nine", false)] {
            let checked =
                served.call("arif_observe", json!({"mode": "verify", "sha256": hash, "query": quote}))["result"].take();
            assert_eq!([&checked["intact"], &checked["matches_ledger"], &checked["has_quote"]], [true, true, is_there]);
        }
    });
}
