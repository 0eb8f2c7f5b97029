//! A conversation that outgrows its model's context.

use serde_json::{Value, json};

use crate::machine::{Machine, on_one_sandbox};
use crate::scripted::{Scripted, calls, llama, real, says};

const TASK: &str = "Survey the logs, and never touch the billing folder";
const RULE: &str = "RULE every price is in cents.";

/// Reads a short specification, and then a log of `lines` lines, `count` times.
fn long_task(machine: &Machine, count: usize, lines: usize) -> Value {
    machine.write("SPEC", format!("{RULE}\n"));
    machine.write("log", "a line of the log\n".repeat(lines));
    let mut again = calls("read", json!({"path": "log"}));
    again["times"] = json!(count);
    json!([calls("read", json!({"path": "SPEC"})), again, says("Done.")])
}

/// Returns the requests for a next step, and the number of requests for a summary.
fn steps_and_summaries(model: &Scripted<'_>) -> (Vec<String>, usize) {
    let requests = model.requests().into_iter().map(|request| request["messages"].to_string());
    let (summaries, steps): (Vec<_>, Vec<_>) = requests.partition(|heard| heard.contains("Write a new summary"));
    (steps, summaries.len())
}

#[test]
fn two_hundred_calls_keep_the_task_and_the_rule_in_a_small_context_and_in_a_large_one() {
    for context in [8000, 200_000] {
        on_one_sandbox(|machine| {
            machine.set_user_settings(&format!("[models.main]\ncontext_tokens = {context}"));
            let model = Scripted::start(machine, json!({"main": long_task(machine, 199, 60)}));
            assert_eq!(model.chat(&["--max-turns", "201"], TASK).exits(0).out, "Done.\n");
            let (steps, summaries) = steps_and_summaries(&model);
            assert_eq!((steps.len(), summaries > 0), (201, context == 8000));
            assert!(steps.iter().skip(1).all(|heard| heard.contains(TASK) && heard.contains(RULE)));
            assert!(steps.iter().all(|heard| heard.len() < 4 * context));
            assert_eq!(steps.iter().any(|heard| heard.contains("bytes left out")), context == 8000);
        });
    }
}

#[test]
fn old_output_is_shortened_before_anything_is_summarised_and_the_settings_cap_the_window() {
    on_one_sandbox(|machine| {
        machine.set_user_settings("[chat]\nwindow_tokens = 6000");
        let model = Scripted::start(machine, json!({"main": long_task(machine, 8, 300)}));
        model.chat(&[], TASK).exits(0);
        let (steps, summaries) = steps_and_summaries(&model);
        assert!(summaries == 0 && steps[9].contains("bytes left out") && steps[9].len() < 4 * 7000);

        machine.set_user_settings("[chat]\nwindow_messages = 8");
        let model = Scripted::start(machine, json!({"main": long_task(machine, 12, 1)}));
        model.chat(&[], TASK).exits(0);
        assert!(model.requests().iter().all(|request| request["messages"].as_array().unwrap().len() <= 1 + 8));
        assert!(model.last_heard().contains(&format!("SUMMARY {RULE}")));
    });
}

#[test]
fn an_overflow_shrinks_the_request_in_a_task_and_in_one_that_is_taken_up_again() {
    on_one_sandbox(|machine| {
        let model = Scripted::start(machine, json!({"context": 20_000, "main": long_task(machine, 30, 300)}));
        model.chat(&[], TASK).exits(0).says("Done.");
        let model = Scripted::start(machine, json!({"context": 4000, "main": [says("Still here.")]}));
        model.chat(&["-c"], "Go on").exits(0).says("Still here.");
        assert!([TASK, RULE, "Go on"].iter().all(|kept| model.last_heard().contains(kept)));
        model.chat(&["-c"], &"Too long. ".repeat(3000)).exits(1).says("larger context");
        let model = Scripted::start(machine, json!({"context": 4000, "main": [says("Hello.")]}));
        model.chat(&["-c"], "Never mind").exits(0);
    });
}

#[test]
fn a_large_argument_piped_data_and_earlier_recalls_give_way() {
    on_one_sandbox(|machine| {
        machine.set_user_settings("[models.main]\ncontext_tokens = 8000");
        let facts = (0..400).map(|number| format!("Topic{} has the setting {number}\n", number % 5));
        let sacred = (0..30).map(|number| format!("aforge memory remember Never touch widget{number};"));
        machine.write("facts", facts.collect::<String>());
        machine.shell(&format!("{} aforge memory import facts", sacred.collect::<String>())).exits(0);
        machine.aforge(&["memory", "import", "facts"]).exits(0).says("Remembered 0 new lines");
        let write = calls("write", json!({"path": "large", "content": "line\n".repeat(8000)}));
        let model = Scripted::start(machine, json!({"main": [write, {"text": "Done.", "times": 6}]}));
        model.chat(&[], TASK).exits(0);
        for topic in 0..5 {
            let piped = "a line of the log\n".repeat(450);
            machine.aforge_fed(&["chat", "-c", "-p", &format!("Check topic{topic}")], piped.as_bytes()).exits(0);
        }
        let heard = model.last_heard();
        assert!(
            heard.contains(TASK) && heard.contains("widget0") && heard.matches("Topic4 has").count() == 60,
            "{heard}"
        );
        assert_eq!(machine.read("large").len(), 40_000);
    });
}

#[test]
fn a_task_on_a_real_model_survives_a_real_overflow() {
    let Some((server, weights)) = real("bin/llama-server").zip(real("chat.gguf")) else { return };
    on_one_sandbox(|machine| {
        let model = Scripted::start(machine, json!({"main": long_task(machine, 3, 1000)}));
        model.chat(&[], TASK).exits(0);
        let (mut process, url) = llama(machine, (&server, &weights), &["-n", "16", "-c", "1024"]);
        machine.set_user_settings(&format!("[models.real]\nurl = '{url}'"));
        let done = machine.aforge(&["chat", "-m", "real", "-c", "--no-tools", "-p", "What is the capital of France?"]);
        process.kill().and_then(|()| process.wait()).unwrap();
        assert!(!done.exits(0).out.trim().is_empty());
        machine.aforge(&["log", "--json"]).says("exceeds the available context size");
    });
}
