//! Whether the ledger lets a worker carry out an order. It does so once, however often the order is delivered.

use aforge_core::{Action, Event, Order, Ordered};
use jiff::Timestamp;

use crate::ledger::linked_to;
use crate::{VaultError, Writer};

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
    /// The intent that is then appended takes the order.
    pub fn flaw_of_order(
        &self,
        ordered: &Ordered,
        action: &Action,
        now: Timestamp,
    ) -> Result<Option<OrderError>, VaultError> {
        let digest = ordered.action.digest()?;
        let is_its_intent = |event: &Event| matches!(event, Event::Intent { request, .. } if request.action == digest);
        let receipt = self.signed_receipt(&ordered.id)?.filter(|receipt| is_its_intent(&receipt.event));
        Ok(match receipt.filter(|_| ordered.action_in(&action.cwd).as_ref() == Some(action)) {
            None => Some(OrderError::Unknown),
            Some(receipt) if now.duration_since(receipt.time) > Order::TTL => Some(OrderError::Expired),
            Some(_) => {
                let mut linked = linked_to(self.database, &ordered.id, 4)?.into_iter().map(|stored| stored.receipt);
                linked.find(|receipt| receipt.event.request().is_some()).map(|intent| OrderError::Taken(intent.id))
            }
        })
    }
}
