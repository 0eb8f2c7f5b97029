//! Reaching a model: protocols, routing, outages and budgets.

use std::io::Read;

use serde_json::{Value, json};

use crate::machine::{Machine, eventually, finish, on_one_sandbox};
use crate::scripted::{KEY, Scripted, llama, real, runs, says};

#[test]
fn each_provider_streams_thinking_text_and_calls() {
    on_one_sandbox(|machine| {
        for (provider, variable, path) in [
            ("openai", "OPENAI_BASE_URL", "/v1/chat/completions"),
            ("sea-lion", "SEA_LION_BASE_URL", "/v1/chat/completions"),
            ("anthropic", "ANTHROPIC_BASE_URL", "/v1/messages"),
            ("minimax", "MINIMAX_BASE_URL", "/v1/messages"),
            ("ollama", "OLLAMA_HOST", "/api/chat"),
            ("gemini", "GEMINI_BASE_URL", "/v1beta/models/main:streamGenerateContent?alt=sse"),
            ("openrouter", "OPENROUTER_BASE_URL", "/v1/chat/completions"),
        ] {
            let first = json!({"think": "Let me look.", "text": "Looking.", "calls": [["shell", {"command": "cat src/draft.py"}]]});
            let model = Scripted::start(machine, json!({"main": [first, {"when": "draft", "text": "Héllo\u{1b}[2J"}]}));
            machine.variables.borrow_mut().push((variable, model.server.url.clone()));
            let done = model.chat(&["--provider", provider], "Look").exits(0).says("Let me look.").says("2,200 tokens");
            assert_eq!(done.out, "Looking.\nHéllo\\u{1b}[2J\n", "{provider}");
            let request = model.requests().remove(1);
            assert_eq!(request["path"], path);
            assert_eq!(request["key"].to_string().contains(KEY), provider == "openai", "{provider}");
            assert_eq!(model.last_heard().contains("signed"), path == "/v1/messages", "{provider}");
        }
    });
}

/// Has `provider` make one call, with `step` added to its reply, and returns the request that carries the result.
fn request_after(machine: &Machine, (provider, variable): (&str, &'static str), mut step: Value) -> Value {
    step["calls"] = json!([["glob", {"pattern": "*"}], ["glob", {"pattern": "*.md"}]]);
    let model = Scripted::start(machine, json!({"main": [step, says("Done.")]}));
    machine.variables.borrow_mut().push((variable, model.server.url.clone()));
    model.chat(&["--provider", provider], "Look").exits(0);
    model.requests().remove(1)
}

#[test]
fn each_provider_gets_back_what_its_protocol_asks_for() {
    on_one_sandbox(|machine| {
        let sent = request_after(machine, ("openai", "OPENAI_BASE_URL"), json!({"signature": "s1"}));
        let calls = &sent["messages"][2]["tool_calls"];
        assert_eq!(calls[0]["extra_content"], json!({"google": {"thought_signature": "s1"}}));
        assert!(calls[1]["extra_content"].is_null() && calls[1]["function"]["arguments"].is_string());

        let sent = request_after(machine, ("gemini", "GEMINI_BASE_URL"), json!({"signature": "s2"}));
        let parts = sent["contents"][1]["parts"].as_array().unwrap();
        assert_eq!((parts.len(), &parts[0]["thoughtSignature"]), (2, &json!("s2")), "{sent}");

        let piece =
            |text, signature| json!({"type": "reasoning.text", "index": 0, "text": text, "signature": signature});
        let sealed = json!({"type": "reasoning.encrypted", "data": "x"});
        let details = json!({"details": [piece("Let me ", None), piece("look.", Some("s3")), sealed]});
        let sent = request_after(machine, ("openrouter", "OPENROUTER_BASE_URL"), details);
        assert_eq!(sent["messages"][2]["reasoning_details"], json!([piece("Let me look.", Some("s3")), sealed]));

        let redacted = json!({"type": "redacted_thinking", "data": "x"});
        let sent = request_after(machine, ("anthropic", "ANTHROPIC_BASE_URL"), json!({"details": [redacted]}));
        let (messages, mark) = (sent["messages"].as_array().unwrap(), json!({"type": "ephemeral"}));
        assert_eq!(messages[1]["content"][0], redacted);
        assert_eq!(sent["system"][0]["cache_control"], mark);
        assert_eq!(messages.last().unwrap()["content"].as_array().unwrap().last().unwrap()["cache_control"], mark);

        for (card, context) in [("", 32_768), ("[models.main]\ncontext_tokens = 9000", 9000)] {
            machine.set_user_settings(card);
            let sent = request_after(machine, ("ollama", "OLLAMA_BASE_URL"), json!({}));
            assert_eq!((&sent["options"]["num_ctx"], &sent["truncate"]), (&json!(context), &json!(false)));
            assert_eq!(sent["messages"][3]["tool_name"], "glob");
        }
    });
}

#[test]
fn pings_are_life_overload_is_waited_out_and_a_refusal_is_no_success() {
    on_one_sandbox(|machine| {
        machine.set_user_settings("[chat]\ntimeout_seconds = 2\n[models.main]\ninput_price = 10\noutput_price = 0");
        let late = json!({"pings": 10, "text": "Late.", "cached": 10_000});
        let steps = json!([{"status": 529, "times": 3}, late, {"reason": "refusal"}, says("Gladly.")]);
        let model = Scripted::start(machine, json!({"main": steps}));
        machine.variables.borrow_mut().push(("ANTHROPIC_BASE_URL", model.server.url.clone()));
        let flags = ["--provider", "anthropic", "-c"];
        model.chat(&flags[..2], "Hello").exits(0).says("Late.").says("$0.02");
        model.chat(&flags, "An unwelcome request").exits(77).says("declined");
        model.chat(&flags, "Another").exits(0).says("Gladly.");
        assert!(model.requests().len() == 6 && !model.last_heard().contains("unwelcome"));
    });
}

#[test]
fn a_broken_stream_repeats_no_effect_and_retry_after_is_honoured() {
    on_one_sandbox(|machine| {
        let append = json!([["shell", {"command": "echo once >> log"}]]);
        let steps = json!([
            {"calls": append, "end": "break"},
            {"calls": append},
            {"status": 429, "headers": {"Retry-After": "2"}},
            {"text": "Half", "end": "break"},
            {"text": "Whole."},
        ]);
        let model = Scripted::start(machine, json!({"main": steps}));
        model.chat(&[], "Append").exits(0).says("Whole.").says("was cut off");
        assert_eq!(machine.read("log"), "once\n");
        let times: Vec<f64> = model.requests().iter().map(|request| request["time"].as_f64().unwrap()).collect();
        assert!(times[3] - times[2] >= 2.0);
    });
}

#[test]
fn the_fallback_takes_over_from_a_model_that_is_degraded_busy_limited_or_another() {
    on_one_sandbox(|machine| {
        let busy = json!({"status": 503, "headers": {"Retry-After": "3600"}});
        for (card, step, asked) in [
            ("degraded = true", says("No."), vec!["spare"]),
            ("", busy, vec!["main", "spare"]),
            ("identity = 'main-*'", json!({"as": "impostor", "text": "No."}), vec!["main", "spare"]),
            ("calls_per_minute = 1", runs("true"), vec!["main", "spare"]),
        ] {
            machine.set_user_settings(&format!("[models.main]\nfallback = 'spare'\n{card}"));
            let model = Scripted::start(machine, json!({"main": [step], "spare": [says("Spare.")]}));
            assert_eq!(model.chat(&[], "Hello").exits(0).says("spare takes over").out, "Spare.\n");
            assert_eq!(model.models_asked(), asked, "{card}");
        }
    });
}

#[test]
fn the_cheapest_capable_model_is_chosen() {
    on_one_sandbox(|machine| {
        let model = Scripted::start(machine, json!({"reader": [says("Read.")], "cheap": [says("Cheap.")]}));
        machine.variables.borrow_mut().retain(|(name, _)| *name != "AFORGE_MODEL");
        model.chat(&[], "Hello").exits(1).says("--model NAME");
        let card = |(name, capability, price)| {
            format!(
                "[models.{name}]\nurl = '{}'\ncapability = '{capability}'\ninput_price = {price}\noutput_price = {price}\n",
                model.server.url
            )
        };
        machine.set_user_settings(
            &[("a-dear", "outward", 9), ("cheap", "write", 2), ("reader", "read", 1)].map(card).concat(),
        );
        model.chat(&[], "Hello").exits(0).says("Cheap.").says("$0.0022");
        model.chat(&["--profile", "explore"], "Hello").exits(0).says("Read.");
        assert!(!machine.read("~/calls").contains(KEY));
    });
}

#[test]
fn budgets_stop_a_run_between_calls_and_within_a_reply() {
    on_one_sandbox(|machine| {
        let costly = json!({"input": 40_000, "calls": [["glob", {"pattern": "*"}]]});
        machine.set_user_settings("[models.main]\ninput_price = 10\noutput_price = 10");
        for flags in [["--max-tokens", "80000"], ["--max-cost", "0.80"]] {
            let model = Scripted::start(machine, json!({"main": vec![&costly; 5]}));
            model.chat(&flags, "Loop").exits(3).says(flags[0]);
            assert_eq!(model.requests().len(), 2);
        }
        let model = Scripted::start(machine, json!({"main": [{"text": "on and on ", "end": "endless"}]}));
        assert!(model.chat(&["--max-tokens", "5000"], "Talk").exits(3).out.len() <= 4 * 5000);
    });
}

#[test]
fn a_providers_refusal_is_explained_without_the_key() {
    on_one_sandbox(|machine| {
        let model = Scripted::start(machine, json!({"main": [{"status": 401, "text": format!("Wrong key {KEY}")}]}));
        assert!(!model.chat(&[], "Hello").exits(1).says("401").says("Wrong key").err.contains(KEY));
        assert!(!machine.aforge(&["vault", "export"]).out.contains(KEY));
    });
}

#[test]
fn a_real_model_streams_and_the_fallback_takes_over_when_its_server_is_killed() {
    let Some((server, weights)) = real("bin/llama-server").zip(real("chat.gguf")) else { return };
    on_one_sandbox(|machine| {
        let start = |flags: &[&str]| llama(machine, (&server, &weights), flags);
        let ((mut first, url), (mut second, spare_url)) = (start(&["--ignore-eos"]), start(&["-n", "24"]));
        machine.set_user_settings(&format!(
            "[models.main]\nurl = '{url}'\nfallback = 'spare'\n[models.spare]\nurl = '{spare_url}'"
        ));
        let mut chat = machine.start(&["chat", "-m", "main", "--no-tools", "-p", "What is the capital of France?"]);
        let began = chat.stdout.as_mut().unwrap().read_exact(&mut [0; 8]);
        first.kill().and_then(|()| first.wait()).unwrap();
        eventually("the task ends", || chat.try_wait().unwrap().is_some());
        second.kill().and_then(|()| second.wait()).unwrap();
        let done = finish(chat).exits(0).says("was cut off").says("spare takes over");
        assert!(began.is_ok() && done.out.split_once('\n').unwrap().1.contains("Paris"), "{done:?}");
    });
}
