//! The second layer: what a model's governance card lets it do.

use std::collections::BTreeMap;

use aforge_core::{Action, Capability, Effect, Finding, ModelCard, Operation, RuleId, Verdict};
use aforge_vault::{VaultError, Writer};
use jiff::Timestamp;

/// The governance cards, by the name of their model.
pub(super) type Cards = BTreeMap<String, ModelCard>;

/// Returns the worst objection that the card of the model, or of its coordinator, has to the action.
pub(super) fn objection(action: &Action, effects: &[Effect], cards: &Cards) -> Option<Finding> {
    let objections = bound_models(action).filter_map(|model| objection_of(model, cards.get(model), action, effects));
    objections.max_by_key(|found| found.verdict)
}

/// Returns the worst objection among the models that have a card where the ledger is. An unknown model is passed over,
/// because a member of a team may have cards of its own for further models.
pub(super) fn objection_of_known(action: &Action, effects: &[Effect], cards: &Cards) -> Option<Finding> {
    let objections =
        bound_models(action).filter_map(|model| objection_of(model, Some(cards.get(model)?), action, effects));
    objections.max_by_key(|found| found.verdict)
}

fn bound_models(action: &Action) -> impl Iterator<Item = &String> {
    let is_ask = matches!(action.operation, Operation::Ask(_));
    let coordinator = if is_ask { None } else { action.actor.coordinator.as_ref() };
    action.actor.model.iter().chain(coordinator)
}

/// Returns whether no approval can lift the objection.
pub(super) fn is_final(objection: &Finding) -> bool {
    objection.verdict == Verdict::Void || objection.rule != RuleId::GateModel
}

fn objection_of(model: &str, card: Option<&ModelCard>, action: &Action, effects: &[Effect]) -> Option<Finding> {
    let found = |verdict, rule, why: String| Some(Finding::new(verdict, rule, format!("the model {model} {why}")));
    let Some(card) = card else {
        let how = format!("is not known; give it a card under [models.{model:?}] in your aforge.toml");
        return found(Verdict::Hold, RuleId::GateModel, how);
    };
    let needed = Capability::needed_for(effects);
    if let Some(tool) = action.operation.tool()
        && !card.grants(tool)
    {
        return found(Verdict::Void, RuleId::GateModel, format!("is not granted the tool {tool} by its card"));
    }
    if card.degraded {
        return found(Verdict::Hold, RuleId::GateModelDegraded, "is marked as degraded on its card".to_owned());
    }
    if card.capability < needed {
        let why = format!("has the {} capability, and this takes {needed}", card.capability);
        return found(Verdict::Hold, RuleId::GateModel, why);
    }
    if let Some(effect) = effects.iter().find(|effect| card.ask_before.contains(&effect.kind)) {
        return found(Verdict::Hold, RuleId::GateModel, format!("must ask before a `{}`, by its card", effect.kind));
    }
    None
}

/// Returns the model and the calls that it may make in a minute, if the action counts towards such a limit.
pub(super) fn rate_limit<'a>(action: &'a Action, cards: &Cards) -> Option<(&'a str, u32)> {
    if !matches!(action.operation, Operation::Ask(_)) {
        return None;
    }
    let model = action.actor.model.as_ref()?;
    let limit = cards.get(model)?.calls_per_minute?;
    Some((model, limit.get()))
}

/// Objects if the model is at its rate limit. The count is in the vault, so it covers every process.
pub(super) fn rate_objection(
    writer: &Writer<'_>,
    action: &Action,
    cards: &Cards,
    now: Timestamp,
) -> Result<Option<Finding>, VaultError> {
    let Some((model, max)) = rate_limit(action, cards) else { return Ok(None) };
    let Some(wait) = writer.wait_for_model(model, max, now)? else { return Ok(None) };
    let why = format!("the model {model} is at its limit of {max} a minute; the next is due in {wait:#}");
    Ok(Some(Finding::new(Verdict::Hold, RuleId::GateModelRate, why)))
}
