//! Whether the ledger lets a worker carry out an order. It does so once, however often the order is delivered.

use aforge_core::{Action, Event, Order, Ordered, Receipt};
use jiff::Timestamp;

use crate::ledger::linked_to;
use crate::{Database, VaultError, Writer};

/// The reason why a worker may not carry out an order.
#[derive(Debug, thiserror::Error)]
pub enum OrderError {
    #[error("the ledger has no order for this command")]
    Unknown,
    #[error("the order waited for more than a day")]
    Expired,
    #[error("the order has already been taken, as run {0}")]
    Taken(String),
}

impl Writer<'_> {
    /// Returns the reason why `action` may not run for this order, or `None` if it may.
    ///
    /// The caller takes the order by appending its intent in the same transaction.
    pub fn flaw_of_order(
        &self,
        ordered: &Ordered,
        action: &Action,
        now: Timestamp,
    ) -> Result<Option<OrderError>, VaultError> {
        let digest = ordered.action.digest()?;
        let Some(receipt) = self.signed_receipt(&ordered.id)? else {
            return Ok(Some(OrderError::Unknown));
        };
        let Event::Intent { request, .. } = &receipt.event else {
            return Ok(Some(OrderError::Unknown));
        };
        if request.action != digest {
            return Ok(Some(OrderError::Unknown));
        }
        if ordered.action_in(&action.cwd).as_ref() != Some(action) {
            return Ok(Some(OrderError::Unknown));
        }
        if now.duration_since(receipt.time) > Order::TTL {
            return Ok(Some(OrderError::Expired));
        }
        if let Some(intent) = intent_that_took(self.database, &ordered.id)? {
            return Ok(Some(OrderError::Taken(intent.id)));
        }
        Ok(None)
    }
}

/// Returns the receipt of the run with which a worker took `order`, if any worker has.
pub(crate) fn intent_that_took(database: &Database, order: &str) -> Result<Option<Receipt>, VaultError> {
    for entry in linked_to(database, order, 4)? {
        if entry.receipt.event.request().is_some() {
            return Ok(Some(entry.receipt));
        }
    }
    Ok(None)
}
