//! A tool's result as the few words that a model needs.

use serde_json::{Value, json};

use crate::ToolCall;

/// They matter to the ledger, and not to a model.
const BOOKKEEPING: [&str; 17] = [
    "status",
    "decision",
    "verdict",
    "effective_verdict",
    "run_id",
    "tool",
    "session_id",
    "actor",
    "autonomy_band",
    "band",
    "authority",
    "allowed_next_verbs",
    "trace_id",
    "call_hash",
    "timestamp",
    "resultType",
    "ending",
];

pub(crate) fn failure(why: impl ToString) -> Value {
    json!({"status": "failed", "error": why.to_string()})
}

pub(crate) fn text_at<'a>(result: &'a Value, pointer: &str) -> &'a str {
    result.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
}

pub(crate) fn open_ticket(result: &Value) -> Option<&str> {
    result.get("ticket_id")?.as_str().filter(|_| text_at(result, "/status") == "held")
}

/// The id of the run, if it changed files.
pub fn changing_run(call: &ToolCall, result: &Value) -> Option<String> {
    let is_edit = ["write", "edit"].contains(&call.name.as_str());
    result.get("run_id")?.as_str().filter(|_| is_edit || has_changes(result)).map(str::to_owned)
}

fn has_changes(result: &Value) -> bool {
    let counts = result.get("changes").and_then(Value::as_object);
    counts.is_some_and(|counts| counts.values().any(|count| count != 0))
}

pub fn result_in_words(result: &Value) -> String {
    let [status, why, ticket, safer] =
        ["/status", "/reasons/0", "/ticket_id", "/next_safe_action/reason"].map(|at| text_at(result, at));
    let safer = if safer.is_empty() { String::new() } else { format!(" Safer: {safer}.") };
    match (status, result.get("error").and_then(Value::as_str)) {
        ("held", _) if !ticket.is_empty() => {
            return format!(
                "held: {why}. It did not run. A person can allow it with `aforge approve {ticket}`.{safer}"
            );
        }
        ("held" | "denied" | "unavailable", _) => return format!("{status}: {why}. It did not run.{safer}"),
        (_, Some(error)) => return format!("failed: {error}"),
        _ => {}
    }
    let mut fields = result.as_object().cloned().unwrap_or_default();
    let mut texts: Vec<String> = Vec::new();
    for name in ["content", "stdout", "stderr", "diff"] {
        match fields.shift_remove(name) {
            Some(Value::String(text)) if !text.is_empty() && name == "stderr" => texts.push(format!("stderr:\n{text}")),
            Some(Value::String(text)) => texts.push(text),
            Some(Value::Array(blocks)) => {
                fields.shift_remove("structuredContent");
                texts.extend(blocks.iter().map(block_in_words));
            }
            _ => {}
        }
    }
    let is_blank = |value: &Value| value.is_null() || *value == false || *value == json!([]);
    let has_news = result.pointer("/ending/exited").is_none();
    fields.retain(|name, value| {
        (!BOOKKEEPING.contains(&name.as_str()) || (name == "ending" && has_news))
            && (!is_blank(value) || name == "matches" || name == "paths")
            && (name != "changes" || has_changes(result))
    });
    texts.insert(0, if fields.is_empty() { "ok".to_owned() } else { Value::Object(fields).to_string() });
    texts.retain(|text| !text.is_empty());
    texts.join("\n")
}

fn block_in_words(block: &Value) -> String {
    let text = block.get("text").or(block.pointer("/resource/text")).or(block.get("uri")).and_then(Value::as_str);
    text.map_or_else(|| format!("[{} left out]", text_at(block, "/type")), str::to_owned)
}
