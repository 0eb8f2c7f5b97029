//! The second layer: what a model's governance card lets it do.

use std::collections::BTreeMap;

use aforge_core::{Action, Capability, Effect, Finding, ModelCard, Operation, RuleId, Verdict};
use aforge_vault::{VaultError, Writer};
use jiff::Timestamp;

pub(super) type Cards = BTreeMap<String, ModelCard>;

/// The worst that the card of the model, or of its coordinator, has against the action.
pub(super) fn objection(action: &Action, effects: &[Effect], cards: &Cards) -> Option<Finding> {
    let each = bound_models(action).filter_map(|model| objection_of(model, cards.get(model), action, effects));
    each.max_by_key(|found| found.verdict)
}

/// The same where the ledger is. A member of a team may have cards of its own for further models.
pub(super) fn objection_of_known(action: &Action, effects: &[Effect], cards: &Cards) -> Option<Finding> {
    let each = bound_models(action).filter_map(|model| objection_of(model, Some(cards.get(model)?), action, effects));
    each.max_by_key(|found| found.verdict)
}

fn bound_models(action: &Action) -> impl Iterator<Item = &String> {
    let is_ask = matches!(action.operation, Operation::Ask(_));
    action.actor.model.iter().chain(action.actor.coordinator.iter().filter(move |_| !is_ask))
}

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
    if let Some(tool) = action.operation.tool().filter(|tool| !card.grants(tool)) {
        found(Verdict::Void, RuleId::GateModel, format!("is not granted the tool {tool} by its card"))
    } else if card.degraded {
        found(Verdict::Hold, RuleId::GateModelDegraded, "is marked as degraded on its card".to_owned())
    } else if card.capability < needed {
        found(
            Verdict::Hold,
            RuleId::GateModel,
            format!("has the {} capability, and this takes {needed}", card.capability),
        )
    } else {
        let effect = effects.iter().find(|effect| card.ask_before.contains(&effect.kind))?;
        found(Verdict::Hold, RuleId::GateModel, format!("must ask before a `{}`, by its card", effect.kind))
    }
}

/// The model, and the calls that it may make in a minute, if this is a call that counts towards a limit.
pub(super) fn rate_limit<'a>(action: &'a Action, cards: &Cards) -> Option<(&'a str, u32)> {
    let model = action.actor.model.as_ref().filter(|_| matches!(action.operation, Operation::Ask(_)))?;
    Some((model, cards.get(model)?.calls_per_minute?.get()))
}

/// The count is in the vault, so it covers every process.
pub(super) fn rate_objection(
    writer: &Writer<'_>,
    action: &Action,
    cards: &Cards,
    now: Timestamp,
) -> Result<Option<Finding>, VaultError> {
    let Some((model, max)) = rate_limit(action, cards) else { return Ok(None) };
    Ok(writer.wait_for_model(model, max, now)?.map(|wait| {
        let why = format!("the model {model} is at its limit of {max} a minute; the next is due in {wait:#}");
        Finding::new(Verdict::Hold, RuleId::GateModelRate, why)
    }))
}
