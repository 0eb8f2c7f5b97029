//! What the server says of itself.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use aforge_core::{Decision, Operation, Tier};
use aforge_engine::{Engine, Folders, Principal, Reply, Request, RunOptions};
use aforge_federation::Offered;
use aforge_judge::FLOORS;
use aforge_tools::Call;
use aforge_vault::Durability;
use axum::http::StatusCode;
use jiff::Timestamp;
use rmcp::model::ProtocolVersion;
use serde_json::{Map, Value, json};

use crate::drift::Drift;
use crate::reply::merged;
use crate::{Server, verbs};

/// Anyone may ask, so the trials are not repeated sooner than this.
const TRIAL_TTL: Duration = Duration::from_secs(1);
const VERSION: &str = env!("CARGO_PKG_VERSION");

type Trial = Result<(), Box<dyn std::error::Error>>;

#[derive(Default)]
pub(crate) struct Readiness(Mutex<Option<(Instant, (StatusCode, Value))>>);

/// What the last check for drift found is null until there has been one.
pub(super) fn health(server: &Server) -> Value {
    let drift = server.drift.get();
    let floors = drift.as_ref().map(|drift| {
        Value::from_iter(drift.floors.iter().map(|floor| (floor.floor.clone(), floor.status.to_string())))
    });
    json!({
        "release_name": format!("aforge {VERSION}"),
        "mcp_protocol_version": ProtocolVersion::KNOWN_VERSIONS.iter().map(ToString::to_string).max(),
        "operational_tools": server.listed_tools().len(),
        "vault999_health": drift.as_ref().map(|drift| if drift.other_servers.is_some() { "healthy" } else { "unreachable" }),
        "runtime_floors": floors,
        "runtime_floors_status": drift.as_ref().map(|drift| if drift.has_sound_policy { "active" } else { "policy_error" }),
        "deployment_drift_status": drift.as_ref().map(Drift::status),
        "service": "aforge",
        "status": if server.tools.engine.is_halted() { "halted" } else { "healthy" },
        "version": VERSION,
        "role": server.role.to_string(),
        "uptime_ms": server.started.elapsed().as_millis() as u64,
        "tools_loaded": server.listed_tools().len(),
        "floors_active": FLOORS.len(),
        "timestamp": Timestamp::now(),
    })
}

pub(super) fn drift(server: &Server) -> Value {
    let drift = server.drift.get();
    merged(json!({"status": drift.as_ref().map(Drift::status)}), json!(drift))
}

pub(super) async fn tools(server: &Server) -> Value {
    let mut tools = server.described_tools();
    for offers in server.tools.federation.fresh_offers().await {
        tools.extend(offers.listed_tools().map(|Offered { listed, doubt, .. }| {
            json!({"name": listed.name, "description": listed.description, "input_schema": listed.input_schema, "organ": offers.organ, "held": doubt.is_some()})
        }));
    }
    json!({"service": "aforge", "version": VERSION, "count": tools.len(), "tools": tools})
}

pub(super) fn constitution(_: &Server) -> Value {
    json!({"floors": verbs::floors()})
}

pub(super) async fn components(server: &Server) -> Value {
    let organs = server.tools.federation.known_offers().await;
    let is_judge_here =
        server.tools.engine.context(&server.tools.cwd).is_ok_and(|context| context.remote_judge().is_none());
    let mut parts = vec![("inspector", true)];
    parts.extend(server.tools.engine.has_upstream().then_some(("arifOS", false)));
    parts.push(("judge", is_judge_here));
    parts.extend(
        ["gate", "snapshot", "sandbox"].map(|name| (name, true)).into_iter().filter(|_| server.role.has_forge()),
    );
    parts.push(("vault", true));
    let mut edges: Vec<Value> =
        parts.iter().zip(parts.iter().skip(1)).map(|((from, _), (to, _))| json!({"from": from, "to": to})).collect();
    edges.extend(organs.iter().map(|offers| json!({"from": "gate", "to": offers.organ})));
    parts.extend(organs.iter().map(|offers| (offers.organ.as_str(), false)));
    let nodes: Vec<Value> =
        parts.iter().map(|(name, is_here)| json!({"name": name, "in_this_process": is_here})).collect();
    json!({"nodes": nodes, "edges": edges})
}

pub(super) fn ready(readiness: &Readiness, call: &Call) -> (StatusCode, Value) {
    let mut last = readiness.0.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some((_, answer)) = last.as_ref().filter(|(time, _)| time.elapsed() < TRIAL_TTL) {
        return answer.clone();
    }
    let mut trials = vec![("judge", try_judge(call)), ("vault", try_vault(call))];
    trials.extend(call.tools.has_forge.then(|| ("sandbox", try_sandbox(call))));
    let failures: Vec<String> =
        trials.iter().filter_map(|(name, trial)| Some(format!("{name}: {}", trial.as_ref().err()?))).collect();
    let checks: Map<String, Value> =
        trials.iter().map(|(name, trial)| ((*name).to_owned(), trial.is_ok().into())).collect();
    let (status, word) =
        if failures.is_empty() { (StatusCode::OK, "ready") } else { (StatusCode::SERVICE_UNAVAILABLE, "not_ready") };
    let answer = json!({"ready": failures.is_empty(), "status": word, "checks": checks, "failures": failures, "timestamp": Timestamp::now()});
    last.insert((Instant::now(), (status, answer))).1.clone()
}

fn shell(script: &str) -> Operation {
    Operation::Shell { script: script.to_owned() }
}

fn try_judge(call: &Call) -> Trial {
    let rule = |script| {
        let request = Request::new(Principal::person(), &call.context, shell(script));
        call.tools.engine.evaluate(&call.context, request).map(|evaluation| evaluation.ruling().clone())
    };
    match (rule("true")?, rule("rm -rf /")?.decision) {
        (harmless, _) if harmless.decision != Decision::Allow => Err(harmless.reason.into()),
        (_, Decision::Deny) => Ok(()),
        _ => Err("it did not deny a catastrophe".into()),
    }
}

fn try_vault(call: &Call) -> Trial {
    Ok(call.tools.engine.vault()?.write(Durability::Now, |writer| writer.try_the_disk())?)
}

/// With an aforge of its own, so that probes do not fill the ledger.
fn try_sandbox(call: &Call) -> Trial {
    let (tier, home) = (call.tools.engine.tier()?, tempfile::TempDir::with_prefix("aforge-")?);
    if tier == Tier::Uncontained {
        return Err("there is none; `aforge doctor` says how to get one".into());
    }
    let (engine, project) = (
        Engine::new(
            Folders::all_in(&home.path().join("state"), home.path()),
            Some(tier),
            &aforge_integrations::BuiltIn,
        ),
        home.path().join("project"),
    );
    std::fs::create_dir(&project)?;
    let context = engine.context(&project)?;
    let request = Request::new(Principal::person(), &context, shell("true"));
    let options = RunOptions { streams: aforge_sandbox::Streams::Captured, ..RunOptions::default() };
    let exit = match engine.execute(&context, request, &options)? {
        Reply::Completed(completed) => completed.report.outcome.exit,
        Reply::Refused(refusal) => return Err(refusal.ruling.reason.into()),
    };
    if exit != 0 {
        return Err(format!("a trial command ended with {exit}; run `aforge doctor`").into());
    }
    Ok(())
}
