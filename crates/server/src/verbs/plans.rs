//! A model's plan for a goal, with the judge's ruling on each step. Nothing is run or granted.

use aforge_agent::{NewEntry, Tier, new_id};
use aforge_core::{Operation, Verdict};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::mind::{Mind, Unthought, json_in, withheld};
use crate::Fault;
use crate::call::Call;

const MOST_STEPS: usize = 50;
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
    /// A step may need only earlier ones, so there is no cycle.
    fn flaw(&self) -> Option<String> {
        if !(1..=MOST_STEPS).contains(&self.step.len()) {
            return Some(format!("it has {} steps, and not 1 to {MOST_STEPS}", self.step.len()));
        }
        self.step.iter().enumerate().find_map(|(place, step)| {
            let is_earlier = |name: &String| self.step.iter().take(place).any(|earlier| earlier.name == *name);
            let unmet = step.needs.iter().find(|need| !is_earlier(need));
            let twice = is_earlier(&step.name).then(|| format!("two steps are named {}", step.name));
            twice.or(unmet.map(|need| format!("{} needs {need}, which is no earlier step", step.name)))
        })
    }

    fn judged(&self, call: &Call, id: &str) -> Result<Value, Fault> {
        let (mut worst, mut rulings) = (Verdict::Provisional, Vec::new());
        for step in &self.step {
            let action = call.action(Operation::Shell { script: step.run.clone() });
            let is_contained = call.server.forge.contains(&action)?;
            let ruling = call.server.forge.check_with(&call.workplace, &action, is_contained, &call.evidence).ruling;
            worst = worst.max(ruling.verdict);
            rulings.push(json!({"name": step.name, "verdict": ruling.verdict, "decision": ruling.decision, "reason": ruling.reason}));
        }
        let why = "nothing has run or been granted; arif_forge runs it, given this plan_id, and only a person approves a hold";
        let result = json!({"plan_id": id, "manifest": self, "rulings": rulings});
        Ok(
            json!({"verdict": worst, "effective_verdict": worst, "simulated": true, "reasons": [why], "plan_id": id, "result": result}),
        )
    }
}

pub(super) fn draw_up(mind: &Mind<'_>, goal: &str) -> Result<Value, Unthought> {
    let plan: Option<Plan> = json_in(&mind.ask(PLANNER, goal, "")?);
    let plan = match plan.map(|plan| (plan.flaw(), plan)) {
        Some((None, plan)) => plan,
        Some((Some(flaw), _)) => {
            return Ok(withheld(Verdict::Sabar, &format!("the model's plan is unsound: {flaw}; ask again")));
        }
        None => {
            return Ok(withheld(Verdict::Sabar, "the model gave no plan in JSON; ask again, or use a larger model"));
        }
    };
    let (id, (memory, hand)) = (new_id("plan-")?, mind.call.memory()?);
    let (content, reason) = (json!(plan).to_string(), Some(aforge_core::start_of(goal, 200)));
    memory.remember(
        &hand,
        NewEntry { id: Some(id.clone()), content, reason, tier: Some(Tier::Ephemeral), ..NewEntry::default() },
    )?;
    Ok(plan.judged(mind.call, &id)?)
}

fn remembered(call: &Call, id: &str) -> Result<Plan, Fault> {
    let (memory, hand) = call.memory()?;
    let plan = memory
        .get(&hand, id)?
        .filter(|entry| entry.tier != Tier::Quarantine)
        .and_then(|entry| json_in::<Plan>(&entry.content));
    let missing = || Fault::NotFound("you have no plan with that id; a plan is kept for 7 days".to_owned());
    plan.filter(|plan| plan.flaw().is_none()).ok_or_else(missing)
}

pub(super) fn review(call: &Call, id: &str) -> Result<Value, Fault> {
    remembered(call, id)?.judged(call, id)
}

pub(super) fn runnable(call: &Call, id: &str) -> Result<aforge_plans::Plan, Fault> {
    Ok(aforge_plans::Plan::parse(&json!(remembered(call, id)?).to_string())?)
}
