//! `arif_forge` with a plan: checks, runs, resumes, shows and cancels one.

use std::time::Duration;

use aforge_core::{Decision, Verdict};
use aforge_plans::{Plan, Record, Runner, Status, Store, check, reversibility_of};
use aforge_tools::{Call, Caller, PlanHost};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::reply::{self, merged};
use crate::{ApiError, jobs};

#[derive(Deserialize, JsonSchema)]
pub(crate) struct PlanOptions {
    /// From an earlier answer of arif_forge, or of arif_think.
    pub plan_id: Option<String>,
    /// Answer once the plan or the command has begun. The mode `status` then shows how it stands.
    pub background: Option<bool>,
    /// If the plan fails, leave things as they are.
    pub keep: Option<bool>,
    /// In the mode `resume`: roll the plan back instead.
    pub abort: Option<bool>,
}

pub(super) fn host_for(call: &Call) -> Box<PlanHost> {
    Box::new(PlanHost::new(&call.tools, Caller { control: Default::default(), ..call.caller.clone() }))
}

pub(super) fn simulate(call: &Call, plan: Plan) -> Result<Value, ApiError> {
    call.caller.needs_to_look()?;
    let judged = check(&call.tools.engine, host_for(call), plan, &call.context.cwd)?;
    let worst = judged.iter().max_by_key(|judged| judged.verdict);
    let verdict = worst.map_or(Verdict::Seal, |worst| worst.verdict);
    let reasons = judged.iter().filter(|judged| judged.decision != Decision::Allow);
    let reasons: Vec<String> = reasons.map(|judged| format!("step {}: {}", judged.title(), judged.reason)).collect();
    let ruling = json!({"status": "simulated", "simulated": true, "verdict": verdict, "effective_verdict": verdict});
    let risk = json!({"reversibility_score": reversibility_of(&judged)});
    Ok(merged(
        ruling,
        json!({"decision": verdict.decision(), "reasons": reasons, "risk": risk, "result": {"rulings": judged}}),
    ))
}

pub(super) fn start(call: &Call, plan: Plan, options: &PlanOptions) -> Result<Value, ApiError> {
    call.caller.needs_to_act()?;
    let runner = Runner::new(&call.tools.engine, host_for(call), plan, &call.context.cwd)?;
    runner.keep(options.keep == Some(true))?;
    carry_out(call, runner, options)
}

/// A plan runs with its owner's authority, so nobody else resumes it.
pub(super) fn resume(call: &Call, options: &PlanOptions) -> Result<Value, ApiError> {
    call.caller.needs_to_act()?;
    let record = visible(call, options.plan_id.as_deref())?;
    if record.actor != call.caller.name {
        return Err(ApiError::Forbidden(format!("only {} can resume {}", record.actor, record.id)));
    }
    let runner = Runner::open(&call.tools.engine, host_for(call), &record.id)?;
    if options.abort == Some(true) {
        runner.abort()?;
    }
    carry_out(call, runner, options)
}

fn carry_out(call: &Call, mut runner: Runner, options: &PlanOptions) -> Result<Value, ApiError> {
    if options.background != Some(true) {
        runner.stop = call.caller.control.cancellation.child_token();
        runner.list()?;
        return described(call, &runner.run(Duration::ZERO, &|_| {})?);
    }
    let mut record = runner.record();
    call.tools.spawn_plan(|| {
        let is_admitted = runner.admit()?;
        record = runner.record();
        if !is_admitted {
            return Ok(None);
        }
        runner.stop = call.tools.closing.child_token();
        runner.list()?;
        Ok(Some(move || {
            // The plan then shows as interrupted, and resuming it says why.
            if runner.run(Duration::ZERO, &|_| {}).is_err() {
                tracing::warn!(plan = runner.record().id, "a plan in the background could not go on");
            }
        }))
    })?;
    described(call, &record)
}

pub(super) fn status(call: &Call, options: &PlanOptions) -> Result<Value, ApiError> {
    described(call, &visible(call, options.plan_id.as_deref())?)
}

pub(super) fn cancel(call: &Call, options: &PlanOptions) -> Result<Value, ApiError> {
    jobs::cancel(call, options.plan_id.as_deref().ok_or(ApiError::missing("plan_id"))?)?;
    status(call, options)
}

pub(crate) fn visible(call: &Call, id: Option<&str>) -> Result<Record, ApiError> {
    call.caller.needs(!call.caller.is_anonymous(), "plans take a key")?;
    let record = Store::open(&call.tools.engine)?.find(id.ok_or(ApiError::missing("plan_id"))?)?;
    let is_theirs = call.caller.sees(&record.actor) && record.folder == call.context.cwd;
    is_theirs.then_some(record).ok_or(ApiError::NotFound("you have no plan with that id in this folder".to_owned()))
}

pub(super) fn described(call: &Call, record: &Record) -> Result<Value, ApiError> {
    let (status, verdict) = match record.status {
        Status::Held if record.tickets.is_empty() => ("held", Verdict::Hold),
        Status::Held => ("held", Verdict::Hold888),
        Status::Denied => ("denied", Verdict::Void),
        Status::Running => ("running", Verdict::Seal),
        Status::Completed => ("completed", Verdict::Seal),
        Status::Interrupted | Status::Failed | Status::RolledBack => ("failed", Verdict::Sabar),
    };
    let again = if record.begun_by.is_some() {
        "call with the mode resume and this plan_id"
    } else {
        "make the same call again"
    };
    let next = match record.status {
        Status::Held if !record.tickets.is_empty() => {
            format!("ask a person to run {}, and then {again}", record.approvals_needed())
        }
        Status::Held | Status::Interrupted | Status::Failed => format!("mend the cause, and then {again}"),
        Status::Running => "call with the mode status and this plan_id".to_owned(),
        _ => "nothing more is to be done with this plan".to_owned(),
    };
    let reply = json!({
        "status": status,
        "verdict": verdict,
        "effective_verdict": verdict,
        "plan_id": record.id,
        "ticket_id": record.tickets.last(),
        "vault_entry_id": record.begun_by,
        "reasons": record.reasons,
        "next_safe_action": {"action": next},
        "result": record.as_json(),
    });
    let printed: Vec<&str> = record.steps.iter().map(|state| state.printed.as_str()).collect();
    reply::scanned(call, reply, "the output of a plan", &printed.join("\n\n"))
}
