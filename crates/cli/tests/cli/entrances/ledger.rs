//! Receipts, reduced to the fields that must not depend on the entrance.

use std::path::Path;

use serde_json::{Value, json};

/// Some entrances record an action of their own around the caller's. These are how such commands begin.
const WRAPPERS: [&str; 4] = ["ask-model ", "plan ", "run-code ", "send-to-worker "];

/// Leaves out each wrapper that was allowed, with its outcome. A refused wrapper stays, since it refuses the action.
pub(super) fn summarise(receipts: &[Value], project: &Path) -> Vec<Value> {
    let mut wrappers = Vec::new();
    let mut summaries = Vec::new();
    for receipt in before_the_closing_request(receipts) {
        // Whether a held command is tried out for a preview depends on the sandbox, and a plan never has one.
        if receipt["kind"] == "trial" {
            continue;
        }
        let command = receipt["command"].as_str().unwrap_or_default();
        if receipt["kind"] == "intent" && WRAPPERS.iter().any(|start| command.starts_with(start)) {
            wrappers.push(&receipt["id"]);
        } else if receipt["kind"] != "outcome" {
            summaries.push(summarise_ruling(receipt));
        } else if !wrappers.contains(&&receipt["run"]) {
            summaries.push(summarise_outcome(receipt, project));
        }
    }
    summaries
}

/// After its last request to the model, a chat only files the exchange away, which is no part of the action.
fn before_the_closing_request(receipts: &[Value]) -> &[Value] {
    let asks_a_model =
        |receipt: &Value| receipt["kind"] == "intent" && receipt["command"].as_str().unwrap().starts_with("ask-model ");
    &receipts[..receipts.iter().rposition(asks_a_model).unwrap_or(receipts.len())]
}

fn summarise_ruling(receipt: &Value) -> Value {
    json!({
        "kind": receipt["kind"],
        "decision": receipt["decision"],
        "verdict": receipt["verdict"],
        "rule": receipt["findings"][0]["rule"],
    })
}

fn summarise_outcome(receipt: &Value, project: &Path) -> Value {
    let paths = receipt["paths"].as_array().into_iter().flatten().map(|path| Path::new(path.as_str().unwrap()));
    json!({
        "kind": "outcome",
        "exit": receipt["exit"],
        "failed": receipt["exit"] != 0,
        "delegated": receipt["ending"] == "delegated",
        "paths": paths.map(|path| path.strip_prefix(project).unwrap_or(path)).collect::<Vec<_>>(),
    })
}

/// Says whether there are as many summaries as expected, and each has the fields that are expected of it.
pub(super) fn fit(expected: &[Value], summaries: &[Value]) -> bool {
    let fits = |(expected, summary): (&Value, &Value)| {
        expected.as_object().unwrap().iter().all(|(field, value)| summary[field] == *value)
    };
    expected.len() == summaries.len() && expected.iter().zip(summaries).all(fits)
}

/// Returns the commands of the intents that have no outcome, wrappers included.
pub(super) fn unfinished(receipts: &[Value]) -> Vec<&str> {
    let has_outcome =
        |intent: &Value| receipts.iter().any(|receipt| receipt["kind"] == "outcome" && receipt["run"] == intent["id"]);
    let intents = receipts.iter().filter(|receipt| receipt["kind"] == "intent");
    intents.filter(|intent| !has_outcome(intent)).map(|intent| intent["command"].as_str().unwrap()).collect()
}
