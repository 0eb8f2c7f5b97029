//! The envelope that clients of arifOS expect around a verb's answer, and what the transports read from a reply.

use aforge_core::{Decision, Verdict};
pub(crate) use aforge_tools::json::{floor_evidence, merged, refused, ruled, unavailable};
use aforge_tools::{Call, Caller, random_id};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::ApiError;

pub(crate) fn call_hash(tool: &str, arguments: &Value) -> String {
    format!("sha256:{:x}", Sha256::digest(format!("{tool}\n{arguments}")))
}

/// The envelope has no verdict of its own. An answer has one only if it brings one.
pub(crate) fn enveloped(answer: Value, tool: &str, caller: &Caller, call_hash: String) -> Result<Value, ApiError> {
    let mut verbs = vec!["arif_init", "arif_observe", "arif_think", "arif_route", "arif_memory", "arif_judge"];
    verbs.extend(
        caller.band.may_act().then_some("arif_forge").into_iter().chain(caller.band.may_seal().then_some("arif_seal")),
    );
    let envelope = json!({
        "status": "completed",
        "tool": tool,
        "session_id": caller.session,
        "actor": {"actor_id": caller.name, "actor_verified": !caller.is_anonymous(), "authority_level": caller.band},
        "autonomy_band": caller.band,
        "band": caller.band,
        "authority": caller.band,
        "allowed_next_verbs": verbs,
        "trace_id": random_id("trc-")?.get(..16),
        "call_hash": call_hash,
        "timestamp": Timestamp::now(),
    });
    let effective = match answer.get("verdict").and_then(|verdict| Verdict::deserialize(verdict).ok()) {
        Some(verdict) if verdict.decision() == Decision::Allow => json!({"effective_verdict": Verdict::Seal}),
        Some(verdict) => json!({"effective_verdict": verdict}),
        None => Value::Null,
    };
    Ok(merged(merged(envelope, effective), answer))
}

/// Scans text that is no action's output, such as a model's answer, and adds a warning if it holds orders for a model.
pub(crate) fn scanned(call: &Call, reply: Value, source: &str, text: &str) -> Result<Value, ApiError> {
    Ok(aforge_tools::json::with_warning(reply, &call.scan(source, text)?))
}

pub(crate) fn is_refusal(reply: &Value) -> bool {
    matches!(reply.get("status").and_then(Value::as_str), Some("held" | "denied"))
}

/// A refusal as one sentence.
pub(crate) fn in_words(refusal: &Value) -> String {
    let [status, why, next] = ["/status", "/reasons/0", "/next_safe_action/action"]
        .map(|at| refusal.pointer(at).and_then(Value::as_str).unwrap_or_default());
    format!("{status}: {why}; {next}")
}
