//! `arif_think`. An action is worked out by rules, and only words go to a model.

use aforge_judge::FLOORS;
use aforge_tools::Call;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::mind::Mind;
use super::plans;
use crate::proposal::{Proposal, TextOrObject};
use crate::{ApiError, reply};

#[derive(Deserialize, JsonSchema)]
pub(crate) struct ThinkArguments {
    /// A question, a goal or a draft in words; or an action, in any form that arif_judge takes.
    #[serde(alias = "prompt", alias = "input", alias = "question", alias = "target", alias = "action_plan")]
    #[serde(alias = "message", alias = "topic", alias = "text", alias = "content")]
    query: Option<TextOrObject>,
    mode: Option<Mode>,
    /// What the model should know besides.
    context: Option<TextOrObject>,
    /// From the mode `plan`, for plan_review.
    plan_id: Option<String>,
    /// For compose. With neither of these two, the draft is only checked.
    style: Option<String>,
    language: Option<String>,
    /// For compose: a URL or a hash of fetched evidence, or a path in the project.
    #[serde(default)]
    citations: Vec<String>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Mode {
    #[default]
    #[serde(alias = "think", alias = "reflect", alias = "decide", alias = "verify", alias = "simulate")]
    Reason,
    #[serde(alias = "redteam")]
    Critique,
    #[serde(alias = "dag")]
    Plan,
    #[serde(alias = "plan_approve")]
    PlanReview,
    Compose,
    Axioms,
    #[serde(other)]
    #[schemars(skip)]
    Other,
}

pub(crate) fn floors() -> Value {
    (1..)
        .zip(FLOORS)
        .map(|(number, (name, passes))| json!({"floor": format!("F{number}"), "name": name, "passes_when": passes}))
        .collect()
}

pub(crate) fn think(call: &mut Call, arguments: ThinkArguments) -> Result<Value, ApiError> {
    let ThinkArguments { query, mode, context, plan_id, style, language, citations } = arguments;
    let is_words = matches!(&query, Some(TextOrObject::Text(text)) if call.context.is_prose(text) || text.trim_end().ends_with('?'));
    let mind = Mind::new(call, context.map(TextOrObject::into_text));
    let words = |query: Option<TextOrObject>| {
        query.map(TextOrObject::into_text).filter(|text| !text.trim().is_empty()).ok_or(ApiError::missing("query"))
    };
    let thought = match (mode.unwrap_or_default(), plan_id) {
        (Mode::Other, _) => return Ok(reply::unavailable("arif_think has no such mode; its schema lists them")),
        (Mode::Axioms, _) => return Ok(json!({"result": {"floors": floors()}})),
        (Mode::PlanReview, Some(id)) => return plans::review(call, &id),
        (Mode::Reason | Mode::Critique | Mode::PlanReview, _) if !is_words => return simulated(call, query, "query"),
        (Mode::Reason, _) => mind.reason(&words(query)?),
        (Mode::Critique | Mode::PlanReview, _) => mind.critique(&words(query)?),
        (Mode::Plan, _) => plans::draw_up(&mind, &words(query)?),
        (Mode::Compose, _) => mind.compose(&words(query)?, [style, language], &citations),
    };
    mind.answer(thought)
}

/// A ruling that grants nothing and is not recorded.
pub(super) fn simulated(call: &Call, action: Option<TextOrObject>, argument: &str) -> Result<Value, ApiError> {
    let request = call.request(Proposal::read(action, argument, &call.context)?.operation(&call.context)?);
    let evaluation = call.tools.engine.evaluate(&call.context, request)?;
    let ruling = evaluation.ruling();
    let (unknown, known): (Vec<_>, Vec<_>) = ruling
        .effects
        .iter()
        .filter(|effect| !effect.kind.is_routine())
        .take(100)
        .partition(|effect| effect.kind.is_opaque());
    let [facts, unknowns] = [known, unknown]
        .map(|effects| effects.iter().map(|effect| format!("{} {}", effect.kind, effect.target)).collect::<Vec<_>>());
    let inferences: Vec<_> = ruling.findings.iter().take(100).map(|finding| &finding.reason).collect();
    let result = json!({"simulated": true, "result": {"facts": facts, "inferences": inferences, "unknowns": unknowns}});
    Ok(reply::merged(reply::ruled(ruling, None, false), result))
}
