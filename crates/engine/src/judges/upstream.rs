//! A second opinion from upstream arifOS, over its plain JSON form of MCP. It can only make a verdict worse.

use std::time::Duration;

use aforge_core::{Action, Finding, RuleId, Verdict, mask_secrets};
use serde_json::{Value, json};

const TIMEOUT: Duration = Duration::from_secs(10);
const PROTOCOL: &str = "2025-11-25";

type UpstreamResult<T> = Result<T, Box<dyn std::error::Error>>;

/// Asks upstream arifOS about the action, and objects unless it answers SEAL. No answer counts as a hold.
pub(super) fn objection(url: &str, action: &Action) -> Option<Finding> {
    let answer = match ask(url, action) {
        Ok(answer) => answer,
        Err(cause) => {
            tracing::debug!("upstream arifOS gave no ruling, so the action is held");
            let reason = format!("upstream arifOS, named in ARIFOS_MCP_URL, gave no ruling: {cause}");
            return Some(Finding::new(Verdict::Hold, RuleId::JudgeUpstream, reason));
        }
    };
    let verdict = verdict_in(&answer, "verdict").max(verdict_in(&answer, "effective_verdict"));
    if verdict == Verdict::Seal {
        return None;
    }
    let why = ["/reasons/0", "/reason_code"].iter().find_map(|field| answer.pointer(field)?.as_str());
    let why: String = why.unwrap_or("it gave no reason").chars().take(300).collect();
    Some(Finding::new(verdict, RuleId::JudgeUpstream, format!("upstream arifOS answered {verdict}: {why}")))
}

/// A field that is missing, or holds something other than a verdict, counts as a hold.
fn verdict_in(answer: &Value, field: &str) -> Verdict {
    let Some(name) = answer.get(field).and_then(Value::as_str) else {
        return Verdict::Hold;
    };
    name.replace("888_HOLD", "HOLD_888").parse().unwrap_or(Verdict::Hold)
}

fn ask(url: &str, action: &Action) -> UpstreamResult<Value> {
    let client = crate::http::client_with_token(url, TIMEOUT, None);
    let url = format!("{}/mcp", url.trim_end_matches('/').trim_end_matches("/mcp"));
    let request = |method: &str, params: Value| -> UpstreamResult<Value> {
        let post = client
            .post(&url)
            .header("accept", "application/json, text/event-stream")
            .header("mcp-protocol-version", PROTOCOL);
        let mut answer = post.send_json(json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}))?;
        let status = answer.status();
        let mut message = answer.body_mut().read_json::<Value>().unwrap_or_default();
        if let Some(result) = message.get_mut("result")
            && result.get("isError") != Some(&Value::Bool(true))
        {
            return Ok(result.take());
        }
        Err(format!("{method} gave {status} and no result").into())
    };
    let call = |name: &str, arguments: Value| -> UpstreamResult<Value> {
        let mut result = request("tools/call", json!({"name": name, "arguments": arguments}))?;
        Ok(result.get_mut("structuredContent").map(Value::take).unwrap_or_default())
    };
    let client_info = json!({"name": "aforge", "version": env!("CARGO_PKG_VERSION")});
    request("initialize", json!({"protocolVersion": PROTOCOL, "capabilities": {}, "clientInfo": client_info}))?;
    let actor = &action.actor.name;
    let candidate = mask_secrets(&action.operation.command_line());
    let session = call("arif_init", json!({"mode": "init", "actor_id": actor, "intent": "have one action judged"}))?;
    let id = session.get("session_id");
    let token = session.get("session_token");
    call(
        "arif_judge",
        json!({"mode": "judge", "candidate": candidate, "actor_id": actor, "session_id": id, "session_token": token}),
    )
}
