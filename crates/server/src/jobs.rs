//! Plans, and what commands have left running, as upstream's jobs.

use std::collections::BTreeMap;

use aforge_plans::{Record, Status, Store};
use aforge_sandbox::Job;
use aforge_tools::Call;
use serde_json::{Value, json};

use crate::ApiError;
use crate::reply::merged;
use crate::verbs::visible_plan;

fn of_plan(record: &Record) -> Value {
    let status = match record.status {
        Status::Held => "PENDING",
        Status::Running => "RUNNING",
        Status::Completed => "COMPLETED",
        Status::Interrupted => "CANCELLED",
        Status::Denied | Status::Failed | Status::RolledBack => "FAILED",
    };
    json!({"id": record.id, "task": record.name, "status": status, "actorId": record.actor, "createdAt": record.created, "holds": record.tickets})
}

/// Those of this project that the caller may see.
fn commands(call: &Call) -> Result<Vec<Value>, ApiError> {
    let (vault, mut found) = (call.tools.engine.vault()?, Vec::new());
    let is_here = |job: &Job| job.has_sandbox() && job.project.as_deref() == call.context.project();
    for job in call.tools.engine.jobs.list().into_iter().filter(is_here) {
        let actor = vault.receipt(&job.id)?.and_then(|intent| Some(intent.event.request()?.actor.name.clone()));
        found.extend(actor.filter(|actor| call.caller.sees(actor)).map(|actor| {
            json!({"id": job.id, "task": job.command, "status": "RUNNING", "actorId": actor, "createdAt": job.started, "holds": []})
        }));
    }
    Ok(found)
}

fn all(call: &Call) -> Result<Vec<Value>, ApiError> {
    let Call { caller, context, tools, .. } = call;
    caller.needs(!caller.is_anonymous(), "jobs take a key")?;
    let plans =
        Store::open(&tools.engine)?.list(&context.cwd, Some(caller.name.as_str()).filter(|_| !caller.oversees()))?;
    let plans = plans.iter().filter(|record| record.folder == context.cwd).map(of_plan);
    Ok(commands(call)?.into_iter().chain(plans).collect())
}

fn status_of(job: &Value) -> &str {
    job.get("status").and_then(Value::as_str).unwrap_or_default()
}

pub(crate) fn list(call: &Call, status: Option<&str>) -> Result<Value, ApiError> {
    let mut jobs = all(call)?;
    jobs.retain(|job| status.is_none_or(|status| status_of(job) == status));
    Ok(json!({"count": jobs.len(), "jobs": jobs}))
}

pub(crate) fn metrics(call: &Call) -> Result<Value, ApiError> {
    let jobs = all(call)?;
    let count = |status: &'static str| (status, jobs.iter().filter(|job| status_of(job) == status).count());
    let counts = BTreeMap::from(["PENDING", "RUNNING", "COMPLETED", "FAILED", "CANCELLED"].map(count));
    let holds: usize = jobs.iter().filter_map(|job| job.get("holds")?.as_array()).map(Vec::len).sum();
    Ok(json!({"total": jobs.len(), "counts": counts, "openHolds": holds}))
}

pub(crate) fn one(call: &Call, id: &str) -> Result<Value, ApiError> {
    let job = match commands(call)?.into_iter().find(|job| job.get("id").is_some_and(|known| known == id)) {
        Some(command) => command,
        None => {
            visible_plan(call, Some(id)).map(|record| merged(of_plan(&record), json!({"plan": record.as_json()})))?
        }
    };
    Ok(json!({"job": job}))
}

pub(crate) fn cancel(call: &Call, id: &str) -> Result<Value, ApiError> {
    call.caller
        .needs(call.caller.band.may_act() || call.caller.oversees(), "cancelling takes the LIMITED_MUTATE band")?;
    let found = one(call, id)?;
    let id = found.pointer("/job/id").and_then(Value::as_str).unwrap_or_default();
    let (engine, by) = (&call.tools.engine, format!("{}, by cancelling its plan", call.caller.name));
    match id.starts_with("plan-") {
        true => Store::open(engine)?.cancel(engine, &visible_plan(call, Some(id))?, &by)?,
        false => drop(engine.cancel(id)?),
    }
    one(call, id).or(Ok(json!({"job": {"id": id, "status": "CANCELLED"}})))
}
