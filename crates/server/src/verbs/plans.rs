//! A model's plan for a goal, with the judge's ruling on each step. Nothing is run or granted.

use aforge_agent::{NewEntry, Tier, new_id};
use aforge_core::Verdict;
use aforge_plans::Judged;
use aforge_tools::Call;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::mind::{Mind, ThinkError, json_in, withheld};
use super::transactions::host_for;
use crate::ApiError;

const MAX_STEPS: usize = 50;
const PLANNER: &str = r#"Plan bash commands that reach the goal. `needs` names earlier steps. Reply with only this JSON: {"step": [{"name": "", "run": "", "needs": []}]}"#;

#[derive(Serialize, Deserialize)]
struct Plan {
    #[serde(alias = "steps")]
    step: Vec<Step>,
}

#[derive(Serialize, Deserialize)]
struct Step {
    name: String,
    #[serde(alias = "command")]
    run: String,
    #[serde(default)]
    needs: Vec<String>,
}

impl Plan {
    fn runnable(&self) -> Result<aforge_plans::Plan, String> {
        match self.step.len() {
            1..=MAX_STEPS => aforge_plans::Plan::parse(&json!(self).to_string()).map_err(|error| error.to_string()),
            count => Err(format!("it has {count} steps, and not 1 to {MAX_STEPS}")),
        }
    }

    fn judged(&self, call: &Call, id: &str) -> Result<Value, ApiError> {
        let plan = self.runnable().map_err(ApiError::Invalid)?;
        let steps = aforge_plans::check(&call.tools.engine, host_for(call), plan, &call.context.cwd)?;
        let worst = steps.iter().map(|step| step.verdict).fold(Verdict::Provisional, Verdict::max);
        let ruling = |step: &Judged| json!({"name": step.step, "verdict": step.verdict, "decision": step.decision, "reason": step.reason});
        let rulings: Vec<Value> = steps.iter().map(ruling).collect();
        let why = "nothing has run or been granted; arif_forge runs it, given this plan_id, and only a person approves a hold";
        let result = json!({"plan_id": id, "manifest": self, "rulings": rulings});
        Ok(
            json!({"verdict": worst, "effective_verdict": worst, "simulated": true, "reasons": [why], "plan_id": id, "result": result}),
        )
    }
}

pub(super) fn draw_up(mind: &Mind<'_>, goal: &str) -> Result<Value, ThinkError> {
    let plan: Option<Plan> = json_in(&mind.ask(PLANNER, goal, "")?);
    let plan = match plan.map(|plan| (plan.runnable().err(), plan)) {
        Some((None, plan)) => plan,
        Some((Some(flaw), _)) => {
            return Ok(withheld(Verdict::Sabar, &format!("the model's plan is unsound: {flaw}; ask again")));
        }
        None => {
            return Ok(withheld(Verdict::Sabar, "the model gave no plan in JSON; ask again, or use a larger model"));
        }
    };
    let (id, (memory, owner)) = (new_id("plan-")?, mind.call.memory()?);
    let (content, reason) = (json!(plan).to_string(), Some(aforge_core::start_of(goal, 200)));
    memory.remember(
        &owner,
        NewEntry { id: Some(id.clone()), content, reason, tier: Some(Tier::Ephemeral), ..NewEntry::default() },
    )?;
    Ok(plan.judged(mind.call, &id)?)
}

fn remembered(call: &Call, id: &str) -> Result<Plan, ApiError> {
    let (memory, owner) = call.memory()?;
    let plan = memory
        .get(&owner, id)?
        .filter(|entry| entry.tier != Tier::Quarantine)
        .and_then(|entry| json_in::<Plan>(&entry.content));
    let missing = || ApiError::NotFound("you have no plan with that id; a plan is kept for 7 days".to_owned());
    plan.ok_or_else(missing)
}

pub(super) fn review(call: &Call, id: &str) -> Result<Value, ApiError> {
    remembered(call, id)?.judged(call, id)
}

pub(super) fn runnable(call: &Call, id: &str) -> Result<aforge_plans::Plan, ApiError> {
    remembered(call, id)?.runnable().map_err(ApiError::Invalid)
}
