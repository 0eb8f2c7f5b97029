//! The routes that call a tool or ask the judge.

use std::sync::Arc;
use std::time::Instant;

use a2a::{A2AError, Task, error_code};
use aforge_engine::DecisionRequest;
use aforge_plans::Host;
use aforge_tools::{Call, Caller, PlanHost, parse};
use aforge_vault::Member;
use axum::http::StatusCode;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::routes::Asked;
use crate::keys::SessionArguments;
use crate::reply::{is_refusal, merged, ruled};
use crate::{ApiError, Role, Server, catalog, verbs};

#[derive(Deserialize, JsonSchema)]
pub(super) struct Execution {
    tool: String,
    #[serde(default, alias = "arguments")]
    args: Map<String, Value>,
    session_id: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct EvaluationRequest {
    /// A command, or a business action as an object.
    #[serde(alias = "action")]
    task: Value,
    session_id: Option<String>,
    risk_level: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct Routing {
    prompt: String,
}

pub(super) async fn route(server: &Server, asked: Asked) -> Result<Value, ApiError> {
    let routes = server.routes(&parse::<Routing>(&asked.input)?.prompt, None, 3).await?;
    let (tool, organ) = routes.first().map(|best| (&best.tool, &best.organ)).unzip();
    Ok(json!({"routing_decision": tool, "agent_id": organ, "is_hold": tool.is_none(), "candidates": routes}))
}

pub(super) fn task(found: Result<Task, A2AError>) -> Result<Value, ApiError> {
    found.map(|task| json!({"task": task})).map_err(|error| match error.code {
        error_code::TASK_NOT_FOUND => ApiError::NotFound(error.message),
        error_code::TASK_NOT_CANCELABLE => ApiError::Conflict(error.message),
        _ => ApiError::Internal(error.message),
    })
}

pub(super) async fn tool(server: &Arc<Server>, caller: Caller, asked: Asked) -> Result<Value, ApiError> {
    let started = Instant::now();
    let result = server.call(caller, &asked.id, asked.input).await?;
    let own = json!({
        "status": result.get("status").unwrap_or(&"completed".into()),
        "canonical": result.get("tool").and_then(Value::as_str).unwrap_or(&asked.id),
        "request_id": result.get("trace_id").or(result.get("run_id")),
        "latency_ms": started.elapsed().as_secs_f64() * 1000.0,
        "tool": asked.id,
    });
    Ok(merged(own, Map::from_iter([("result".to_owned(), result)]).into()))
}

pub(super) async fn execute(
    server: &Arc<Server>,
    caller: Caller,
    asked: Asked,
) -> Result<(StatusCode, Value), ApiError> {
    let Execution { tool, args, session_id } = parse(&asked.input)?;
    let caller = server.keys.in_session(caller, SessionArguments { session_id, session_token: None })?;
    let result = server.call(caller, &tool, args.into()).await?;
    if !is_refusal(&result) && result.get("decision").is_none_or(|decision| decision == "allow") {
        return Ok((StatusCode::OK, json!({"tool": tool, "result": result, "timestamp": jiff::Timestamp::now()})));
    }
    let gate = if result.get("verdict") == Some(&"VOID".into()) { "PRE_FORGE_VOID" } else { "888_HOLD" };
    let error = json!({"type": "governance_hold", "message": result.pointer("/reasons/0")});
    Ok((
        StatusCode::LOCKED,
        json!({"error": error, "adat_gate": gate, "hold_id": result.get("ticket_id"), "result": result}),
    ))
}

/// Nothing is run, granted or recorded.
pub(super) fn dry_run(call: &Call, asked: Asked) -> Result<Value, ApiError> {
    let Execution { tool, args, .. } = parse(&asked.input)?;
    call.caller.needs_to_look()?;
    let action = match tool.as_str() {
        "shell" => Some(json!({"command": args.get("command").ok_or(ApiError::missing("command"))?})),
        "arif_judge" => args.get("candidate").cloned(),
        "arif_forge" => args.get("manifest").cloned(),
        _ => None,
    };
    if let Some(action) = action {
        return verbs::simulated(call, Some(parse(&action)?), "args");
    }
    if catalog::has(&tool) && !["read", "write", "edit"].contains(&tool.as_str()) {
        let why = "the judge rules only on the action that a call of this tool leads to, if it leads to one";
        return Ok(json!({"verdict": null, "decision": null, "reasons": [why]}));
    }
    let evaluation = PlanHost::new(&call.tools, call.caller.clone()).evaluate_tool(&tool, &args.into())?;
    Ok(merged(ruled(evaluation.ruling(), None, false), json!({"simulated": true})))
}

pub(super) async fn evaluate(server: &Arc<Server>, caller: Caller, asked: Asked) -> Result<Value, ApiError> {
    let EvaluationRequest { task, session_id, risk_level } = parse(&asked.input)?;
    let arguments = json!({"candidate": task, "session_id": session_id, "stakes": risk_level, "acts_alone": true});
    let ruling = server.call(caller, "arif_judge", arguments).await?;
    // This route's clients know four verdicts.
    let verdict =
        ruling.get("effective_verdict").and_then(Value::as_str).map(|verdict| verdict.trim_end_matches("_888"));
    let own = json!({"verdict": verdict, "floorsTriggered": ruling.pointer("/constitutional_check/failed_floors"), "message": ruling.pointer("/reasons/0")});
    Ok(merged(ruling, own))
}

pub(super) async fn refer(server: &Arc<Server>, caller: &Caller, asked: Asked) -> Result<Value, ApiError> {
    if server.role != Role::Judge {
        return Err(ApiError::NotFound(format!(
            "only `aforge serve --role judge` rules for another forge, such as {}",
            caller.name
        )));
    }
    let referral = parse(&asked.input)?;
    Ok(json!(server.decisions.decide(|_| Ok(DecisionRequest::Referred(referral))).await?.signed))
}

pub(super) async fn member(server: Arc<Server>, caller: Caller, asked: Asked) -> Result<Value, ApiError> {
    let member = Member { name: caller.name, band: caller.band };
    let answer = tokio::task::spawn_blocking(move || server.tools.engine.serve_member(&member, &asked.id, asked.input));
    Ok(json!({"answer": answer.await??}))
}
