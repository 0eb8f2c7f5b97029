//! Holds a refund that would take a day's total over its ceiling.

use aforge_core::{Effect, EffectKind, Finding, RuleId, Verdict};
use aforge_vault::{RefundParty, VaultError, Writer};
use jiff::Timestamp;

use crate::ProjectContext;

/// Sums of shares are not exact, and one that just reaches its limit is within it.
const ROUNDING: f64 = 1e-9;

/// Returns the objection to these effects, if there is one. Call this in the transaction that records the ruling, so that
/// two requests at once cannot both count on what is left.
pub(crate) fn over_daily_total(
    writer: &Writer<'_>,
    context: &ProjectContext,
    actor: &str,
    effects: &[Effect],
) -> Result<Option<Finding>, VaultError> {
    let ceilings = &context.policy.settings.ceilings;
    let refunds: Vec<&Effect> = effects.iter().filter(|effect| effect.kind == EffectKind::Refund).collect();
    let to_customers =
        refunds.iter().map(|refund| (RefundParty::Customer(&refund.target), ceilings.daily_per_customer));
    let by_actor = refunds.first().map(|_| (RefundParty::Actor(actor), ceilings.daily_per_actor));
    for (party, limit) in to_customers.chain(by_actor) {
        let earlier = writer.refunds_in_last_day(party, Timestamp::now())?;
        let own = refunds.iter().copied().filter(|refund| party.covers(refund));
        let total = earlier
            .as_ref()
            .map(|earlier| earlier.iter().chain(own).map(|refund| ceilings.share_of(refund)).sum::<f64>());
        if total.is_some_and(|total| total <= f64::from(limit) + ROUNDING) {
            continue;
        }
        let whose = match party {
            RefundParty::Actor(name) => format!("by {name}"),
            RefundParty::Customer(name) => format!("to {name}"),
        };
        let reason = match total {
            Some(_) => format!(
                "with this one, the refunds {whose} in the last 24 hours would be over {limit} times the ceiling"
            ),
            None => format!("the refunds {whose} in the last 24 hours are too many to add up"),
        };
        return Ok(Some(Finding::new(Verdict::Hold, RuleId::CeilingDaily, reason)));
    }
    Ok(None)
}
