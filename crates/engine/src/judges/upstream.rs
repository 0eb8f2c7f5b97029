//! A second opinion from upstream arifOS, over its plain JSON form of MCP. It can only make a verdict worse.

use std::time::Duration;

use aforge_core::{Action, Finding, RuleId, Verdict, mask_secrets};
use serde_json::{Value, json};

const TIMEOUT: Duration = Duration::from_secs(10);
const PROTOCOL: &str = "2025-11-25";

type Asked<T> = Result<T, Box<dyn std::error::Error>>;

pub(super) fn objection(url: &str, action: &Action) -> Option<Finding> {
    let (verdict, reason) = match ask(url, action) {
        Ok(answer) => {
            // A field that is missing, or holds something other than a verdict, counts as a hold.
            let named = |field: &str| answer.get(field)?.as_str()?.replace("888_HOLD", "HOLD_888").parse().ok();
            let verdict = ["verdict", "effective_verdict"]
                .map(|field| named(field).unwrap_or(Verdict::Hold))
                .into_iter()
                .max()?;
            let why = ["/reasons/0", "/reason_code"]
                .iter()
                .find_map(|field| answer.pointer(field)?.as_str())
                .unwrap_or("it gave no reason");
            (verdict, format!("upstream arifOS answered {verdict}: {}", why.chars().take(300).collect::<String>()))
        }
        Err(cause) => (Verdict::Hold, format!("upstream arifOS, named in ARIFOS_MCP_URL, gave no ruling: {cause}")),
    };
    (verdict != Verdict::Seal).then(|| Finding::new(verdict, RuleId::JudgeUpstream, reason))
}

fn ask(url: &str, action: &Action) -> Asked<Value> {
    let (client, url) = (
        crate::http::client_with_token(TIMEOUT, None),
        format!("{}/mcp", url.trim_end_matches('/').trim_end_matches("/mcp")),
    );
    let request = |method: &str, params: Value| -> Asked<Value> {
        let post = client
            .post(&url)
            .header("accept", "application/json, text/event-stream")
            .header("mcp-protocol-version", PROTOCOL);
        let mut answer = post.send_json(json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}))?;
        let (status, mut message) = (answer.status(), answer.body_mut().read_json::<Value>().unwrap_or_default());
        let result = message
            .get_mut("result")
            .map(Value::take)
            .filter(|result| result.get("isError") != Some(&Value::Bool(true)));
        Ok(result.ok_or(format!("{method} gave {status} and no result"))?)
    };
    let call = |name: &str, arguments: Value| -> Asked<Value> {
        let mut result = request("tools/call", json!({"name": name, "arguments": arguments}))?;
        Ok(result.get_mut("structuredContent").map(Value::take).unwrap_or_default())
    };
    let client_info = json!({"name": "aforge", "version": env!("CARGO_PKG_VERSION")});
    request("initialize", json!({"protocolVersion": PROTOCOL, "capabilities": {}, "clientInfo": client_info}))?;
    let (actor, candidate) = (&action.actor.name, mask_secrets(&action.operation.command_line()));
    let session = call("arif_init", json!({"mode": "init", "actor_id": actor, "intent": "have one action judged"}))?;
    let (id, token) = (session.get("session_id"), session.get("session_token"));
    call(
        "arif_judge",
        json!({"mode": "judge", "candidate": candidate, "actor_id": actor, "session_id": id, "session_token": token}),
    )
}
