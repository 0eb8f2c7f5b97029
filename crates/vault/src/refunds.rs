//! Finds the refunds that were sealed with no person asked. They are read from the ledger, so every server that shares
//! it sees the same totals.

use aforge_core::{Decision, Effect, EffectKind, Event, Receipt};
use jiff::{SignedDuration, Timestamp};

use crate::ledger::linked_to;
use crate::{Query, VaultError, Writer};

const DAY: SignedDuration = SignedDuration::from_hours(24);
/// No more receipts than this are read for one calendar day.
const MAX_IN_DAY: u32 = 500;

/// Whose refunds are added up.
#[derive(Clone, Copy)]
pub enum RefundParty<'a> {
    Actor(&'a str),
    Customer(&'a str),
}

impl RefundParty<'_> {
    fn link_on(self, time: Timestamp) -> String {
        let day = time.as_second().div_euclid(DAY.as_secs());
        match self {
            Self::Actor(name) => format!("refunds {day} by {name}"),
            Self::Customer(name) => format!("refunds {day} to {}", spelt_alike(name)),
        }
    }

    /// Says whether one of a receipt's refunds counts for this party.
    pub fn covers(self, refund: &Effect) -> bool {
        match self {
            Self::Actor(_) => true,
            Self::Customer(name) => spelt_alike(name) == spelt_alike(&refund.target),
        }
    }
}

/// `C-1`, `c1` and `customer C 1` are one customer.
fn spelt_alike(name: &str) -> String {
    let letters: String = name.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).take(100).collect();
    ["customer", "client", "user"].iter().find_map(|title| letters.strip_prefix(title)).unwrap_or(&letters).to_owned()
}

fn refunds_in(receipt: &Receipt) -> impl Iterator<Item = &Effect> {
    let sealed = match &receipt.event {
        Event::Decision { request, ticket: None, .. } if request.ruling.decision == Decision::Allow => {
            request.ruling.effects.as_slice()
        }
        _ => &[],
    };
    sealed.iter().filter(|effect| effect.kind == EffectKind::Refund)
}

/// Returns the names under which a receipt's refunds are found.
pub(crate) fn links_of_refunds(receipt: &Receipt) -> Vec<String> {
    let mut links: Vec<String> =
        refunds_in(receipt).map(|refund| RefundParty::Customer(&refund.target).link_on(receipt.time)).collect();
    if let Some(request) = receipt.event.request().filter(|_| !links.is_empty()) {
        links.push(RefundParty::Actor(&request.actor.name).link_on(receipt.time));
    }
    links.sort();
    links.dedup();
    links
}

impl Writer<'_> {
    /// Returns the party's refunds of the 24 hours before `now`, or `None` if they are too many to add up.
    pub fn refunds_in_last_day(
        &self,
        party: RefundParty<'_>,
        now: Timestamp,
    ) -> Result<Option<Vec<Effect>>, VaultError> {
        let start = now.saturating_sub(DAY).unwrap_or(now);
        let mut refunds = Vec::new();
        for link in [party.link_on(start), party.link_on(now)] {
            let receipts: Vec<Receipt> = match self.team {
                Some(team) => team.ask(Query::About(link, MAX_IN_DAY))?,
                None => linked_to(self.database, &link, MAX_IN_DAY)?.into_iter().map(|entry| entry.receipt).collect(),
            };
            if receipts.len() >= MAX_IN_DAY as usize && receipts.last().is_some_and(|last| last.time > start) {
                return Ok(None);
            }
            let recent = receipts.iter().filter(|receipt| receipt.time > start);
            refunds.extend(recent.flat_map(refunds_in).filter(|refund| party.covers(refund)).cloned());
        }
        Ok(Some(refunds))
    }
}
