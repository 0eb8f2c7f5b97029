//! `arif_think`. An action is worked out by rules, and only words go to a model.

use std::collections::BTreeSet;

use aforge_core::{Finding, FloorStatus, RuleId, Ruling, Verdict};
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
        (Mode::Plan, _) => plans::propose(&mind, &words(query)?),
        (Mode::Compose, _) => mind.compose(&words(query)?, [style, language], &citations),
    };
    mind.answer(thought)
}

/// A ruling that grants nothing and is not recorded.
pub(crate) fn simulated(call: &Call, action: Option<TextOrObject>, argument: &str) -> Result<Value, ApiError> {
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
    let result =
        reply::merged(json!({"facts": facts, "inferences": inferences, "unknowns": unknowns}), harm_in(ruling));
    let result = json!({"simulated": true, "result": result});
    Ok(reply::merged(reply::ruled(ruling, None, false), result))
}

/// Returns the fields in which arifOS's critique gives harm. A caller's own lack of authority is no harm.
pub(super) fn harm_in(ruling: &Ruling) -> Value {
    let harm = match worst_harm(ruling).map(|finding| finding.verdict) {
        Some(Verdict::Void) => "CRITICAL",
        Some(_) => "HIGH",
        None if ruling.has(&RuleId::UnreadableCommand) => "UNKNOWN",
        None if ruling.reversibility.is_some() => "LOW",
        None => "NONE",
    };
    let passes = |name: &str| {
        let floor = ruling.floors.iter().find(|floor| floor.floor == name).filter(|_| harm != "UNKNOWN");
        floor.map(|floor| floor.status != FloorStatus::Fail)
    };
    let recommendations: BTreeSet<&String> =
        ruling.findings.iter().filter_map(|finding| finding.instead.as_ref()).collect();
    json!({"harm_potential": harm, "f5_pass": passes("F5"), "f9_pass": passes("F9"), "recommendations": recommendations})
}

/// Returns the worst finding that holds or denies one of the action's effects.
pub(super) fn worst_harm(ruling: &Ruling) -> Option<&Finding> {
    ruling.findings.iter().find(|finding| finding.verdict >= Verdict::Hold && finding.effect.is_some())
}
