//! Rules on a plan as a whole, and ties a `judge_state_hash` to it.

use aforge_core::{Decision, Operation, Verdict};
use aforge_engine::{DecisionRequest, Reply, Request, RunOptions};
use aforge_plans::{Judged, Plan, Runner, check, reversibility_of};
use aforge_tools::Call;
use serde_json::{Value, json};

use super::mind::{Mind, ThinkError};
use super::planner::{self, Draft};
use super::transactions::{self, host_for};
use crate::ApiError;
use crate::reply::{self, merged};

/// Returns the plan that `text` is, or is the id of.
pub(super) fn given(call: &Call, text: &str) -> Result<Plan, ApiError> {
    if planner::is_plan_id(text) {
        return runnable(call, text);
    }
    Ok(Plan::parse(text)?)
}

pub(super) fn is_given_in(text: &str) -> bool {
    planner::is_plan_id(text) || Plan::is_in(text)
}

pub(super) fn runnable(call: &Call, id: &str) -> Result<Plan, ApiError> {
    planner::remembered(call, id)?.runnable().map_err(ApiError::Invalid)
}

/// `arif_think`'s mode `plan`.
pub(super) fn propose(mind: &Mind<'_>, goal: &str) -> Result<Value, ThinkError> {
    match planner::draw_up(mind, goal)? {
        Ok((id, draft)) => Ok(reviewed(mind.call, &id, &draft)?),
        Err(withheld) => Ok(withheld),
    }
}

pub(super) fn review(call: &Call, id: &str) -> Result<Value, ApiError> {
    reviewed(call, id, &planner::remembered(call, id)?)
}

fn reviewed(call: &Call, id: &str, draft: &Draft) -> Result<Value, ApiError> {
    let plan = draft.runnable().map_err(ApiError::Invalid)?;
    let steps = check(&call.tools.engine, host_for(call), plan, &call.context.cwd)?;
    let worst = steps.iter().map(|step| step.verdict).fold(Verdict::Provisional, Verdict::max);
    let why =
        "nothing has run or been granted; arif_forge runs it, given this plan_id, and only a person approves a hold";
    let result = json!({"plan_id": id, "manifest": draft, "rulings": rulings_of(&steps)});
    let ruling = json!({"verdict": worst, "effective_verdict": worst, "simulated": true, "reasons": [why]});
    Ok(merged(ruling, json!({"plan_id": id, "manifest": draft, "result": result})))
}

fn rulings_of(steps: &[Judged]) -> Value {
    let ruling = |step: &Judged| json!({"name": step.step, "verdict": step.verdict, "decision": step.decision, "reason": step.reason});
    steps.iter().map(ruling).collect()
}

/// The action that a plan's hash is for. Its digest covers the whole manifest.
fn as_action(plan: &Plan) -> Result<Operation, ApiError> {
    let digest = plan.digest()?;
    Ok(Operation::Plan { text: format!("plan {} ({:.16})", plan.name(), digest.as_str()), digest, covers: Vec::new() })
}

/// Rules on a plan and records that. A step that needs a person opens the very ticket that running the plan would.
///
/// `label` adds to the request what the caller says of it.
pub(super) fn judge(
    call: &Call,
    plan: Plan,
    label: impl FnOnce(&mut Request) -> Result<(), ApiError>,
) -> Result<Value, ApiError> {
    call.caller.needs_to_look()?;
    let engine = &call.tools.engine;
    let mut request = Request::new(call.caller.principal(), &call.context, as_action(&plan)?);
    request.acts_alone = !call.tools.has_forge;
    label(&mut request)?;
    let steps = check(engine, host_for(call), plan.clone(), &call.context.cwd)?;
    let is_held = steps.iter().any(|step| step.decision == Decision::Hold)
        && steps.iter().all(|step| step.decision != Decision::Deny);
    let mut held = Value::Null;
    let mut is_approved = false;
    if is_held && call.caller.band.may_act() && call.tools.has_forge {
        let runner = Runner::new(engine, host_for(call), plan, &call.context.cwd)?;
        is_approved = runner.preflight()?;
        if !is_approved {
            held = transactions::described(call, &runner.record())?;
        }
    }
    if !is_approved {
        request = request.objecting(steps.iter().flat_map(Judged::objections));
    }

    let mut answer = if held.is_null() {
        let pending = engine.prepare_decision(&call.context, DecisionRequest::Own(request.into()))?;
        let decided = engine.record_decisions(&mut engine.vault()?, &call.context, vec![pending])?.pop();
        super::action::decided(
            &call.caller,
            &decided.ok_or(ApiError::Internal("the ruling was not recorded".to_owned()))?,
        )
    } else {
        let evaluation = engine.evaluate(&call.context, request)?;
        let of_ticket = ["ticket_id", "reasons", "next_safe_action"]
            .map(|field| (field, held.get(field).cloned().unwrap_or_default()));
        let denied = (held.get("status") == Some(&"denied".into()))
            .then(|| json!({"verdict": Verdict::Void, "effective_verdict": Verdict::Void, "decision": Decision::Deny}));
        merged(
            merged(reply::ruled(evaluation.ruling(), None, false), Value::from_iter(of_ticket)),
            denied.unwrap_or_default(),
        )
    };
    if let Some(risk) = answer.get_mut("risk").and_then(Value::as_object_mut) {
        let lasts = steps.iter().any(|step| step.is_irreversible);
        risk.insert("reversibility".to_owned(), if lasts { "irreversible" } else { "reversible" }.into());
        risk.insert("reversibility_score".to_owned(), reversibility_of(&steps).into());
    }
    let result = merged(answer.get("result").cloned().unwrap_or(json!({})), json!({"rulings": rulings_of(&steps)}));
    Ok(merged(answer, json!({"result": result})))
}

/// Uses up the hash that came with a plan, if one did. Returns the refusal unless it was given for that very plan.
pub(super) fn redeem_hash(call: &mut Call, plan: &Plan) -> Result<Option<Value>, ApiError> {
    if call.state_hash.is_none() {
        return Ok(None);
    }
    call.caller.needs_to_act()?;
    let request = call.request(as_action(plan)?);
    call.state_hash = None;
    Ok(match call.tools.engine.execute(&call.context, request, &RunOptions::default())? {
        Reply::Completed(_) => None,
        Reply::Refused(refusal) => Some(reply::refused(&refusal)),
    })
}
