//! Has a model draw up a plan for a goal, from commands and the federated tools. Nothing is run or granted.

use aforge_agent::{NewEntry, Tier, new_id};
use aforge_core::{Verdict, start_of};
use aforge_federation::rank;
use aforge_plans::Plan;
use aforge_tools::Call;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use tokio::runtime::Handle;

use super::mind::{Mind, ThinkError, json_in};
use crate::ApiError;

const MAX_STEPS: usize = 50;
/// The model is told of this many federated tools, which fit the goal best.
const MAX_TOOLS: usize = 12;
const MAX_DESCRIPTION_LEN: usize = 600;
const MAX_SCHEMA_BYTES: usize = 6000;
const PLANNER: &str = r#"Plan the steps that reach the goal. A step either runs a bash command, or calls one of the tools that you are given; prefer a tool that fits. `needs` names earlier steps. Reply with only this JSON: {"step": [{"name": "", "run": "", "needs": []}, {"name": "", "tool": "", "arguments": {}, "needs": []}]}"#;

/// A plan as a model gives it. It has none of the fields by which a step asks for more rights.
#[derive(Serialize, Deserialize)]
pub(super) struct Draft {
    #[serde(alias = "steps")]
    step: Vec<Step>,
}

#[derive(Serialize, Deserialize)]
struct Step {
    name: String,
    #[serde(alias = "command", skip_serializing_if = "is_blank")]
    run: Option<String>,
    #[serde(skip_serializing_if = "is_blank")]
    tool: Option<String>,
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    arguments: Map<String, Value>,
    #[serde(default)]
    needs: Vec<String>,
}

/// Models fill in the fields that a step does not use.
fn is_blank(text: &Option<String>) -> bool {
    text.as_deref().is_none_or(str::is_empty)
}

impl Draft {
    pub(super) fn runnable(&self) -> Result<Plan, String> {
        match self.step.len() {
            1..=MAX_STEPS => Plan::parse(&json!(self).to_string()).map_err(|error| error.to_string()),
            count => Err(format!("it has {count} steps, and not 1 to {MAX_STEPS}")),
        }
    }
}

/// Returns the plan with the id under which it is remembered, or else the reply that says why there is none.
pub(super) fn draw_up(mind: &Mind<'_>, goal: &str) -> Result<Result<(String, Draft), Value>, ThinkError> {
    let unsound = |why: String| Ok(Err(super::mind::withheld(Verdict::Sabar, &why)));
    let Some(draft) = json_in::<Draft>(&mind.ask(PLANNER, goal, &tools_for(mind.call, goal)?)?) else {
        return unsound("the model gave no plan in JSON; ask again, or use a larger model".to_owned());
    };
    if let Err(flaw) = draft.runnable() {
        return unsound(format!("the model's plan is unsound: {flaw}; ask again"));
    }
    let (id, (memory, owner)) = (new_id("plan-")?, mind.call.memory()?);
    let (content, reason) = (json!(draft).to_string(), Some(start_of(goal, 200)));
    let entry = NewEntry { id: Some(id.clone()), content, reason, tier: Some(Tier::Ephemeral), ..NewEntry::default() };
    memory.remember(&owner, entry)?;
    Ok(Ok((id, draft)))
}

/// Describes the federated tools that fit the goal. One whose definition has changed since it was pinned is left out.
fn tools_for(call: &Call, goal: &str) -> Result<String, ApiError> {
    let offers = Handle::current().block_on(call.tools.federation.known_offers());
    let mut lines = Vec::new();
    for route in rank(&offers, goal, None, MAX_TOOLS) {
        let mut listed = offers.iter().flat_map(|offers| offers.listed_tools());
        let Some(tool) = listed.find(|tool| tool.listed.name == route.tool && tool.doubt.is_none()) else { continue };
        let description = start_of(tool.listed.description.as_deref().unwrap_or_default(), MAX_DESCRIPTION_LEN);
        let schema =
            Some(json!(tool.listed.input_schema)).filter(|schema| schema.to_string().len() <= MAX_SCHEMA_BYTES);
        lines.push(json!({"tool": route.tool, "description": description, "arguments": schema}).to_string());
    }
    if lines.is_empty() {
        return Ok(String::new());
    }
    let text = format!("The tools that a step can call:\n{}", lines.join("\n"));
    call.scan("the descriptions of the federated tools", &text)?;
    Ok(text)
}

pub(super) fn remembered(call: &Call, id: &str) -> Result<Draft, ApiError> {
    let (memory, owner) = call.memory()?;
    let entry = memory.get(&owner, id.trim())?.filter(|entry| entry.tier != Tier::Quarantine);
    let missing = || ApiError::NotFound("you have no plan with that id; a plan is kept for 7 days".to_owned());
    entry.and_then(|entry| json_in(&entry.content)).ok_or_else(missing)
}

/// Says whether `text` has the form of a plan's id.
pub(super) fn is_plan_id(text: &str) -> bool {
    text.trim()
        .strip_prefix("plan-")
        .is_some_and(|digits| digits.len() >= 8 && digits.chars().all(|c| c.is_ascii_hexdigit()))
}
