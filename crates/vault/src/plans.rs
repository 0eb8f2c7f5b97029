//! A plan's one approval, as shared out among its steps.
//!
//! Each use is a spent nonce, so no step gets more than its share.

use aforge_core::{Claims, Event};
use ed25519_dalek::VerifyingKey;
use jiff::{SignedDuration, Timestamp};

use crate::{VaultError, Writer};

/// A plan's approval lasts this long from when the plan begins.
const APPROVAL_TTL: SignedDuration = SignedDuration::from_hours(24);

/// The right to run one step once, under its plan's approval.
pub struct Share {
    /// The id of the receipt with which the plan began.
    pub plan: String,
    /// The id of the ticket that approved the plan.
    pub ticket: String,
    nonce: String,
    expires: Timestamp,
}

impl Writer<'_> {
    /// Returns an unspent share for the step that `claims` describes, if the signed ledger shows that the run `plan`
    /// began with an approval which covers that step.
    pub fn share_of(
        &self,
        plan: &str,
        claims: &Claims,
        judge: &VerifyingKey,
        now: Timestamp,
    ) -> Result<Option<Share>, VaultError> {
        let Some(receipt) = self.signed_receipt(plan)? else {
            return Ok(None);
        };
        let Event::Intent { request, grant, ticket: Some(ticket), .. } = receipt.event else {
            return Ok(None);
        };
        // The plan's grant may have expired since the plan began. The approval has an expiry of its own.
        let Ok(plan_claims) = grant.verify(judge, &request.action, Timestamp::MIN) else {
            return Ok(None);
        };
        let Ok(expires) = receipt.time.checked_add(APPROVAL_TTL) else {
            return Ok(None);
        };
        if now >= expires {
            return Ok(None);
        }
        for run in 0..plan_claims.times_covered(claims) {
            let nonce = format!("{plan} {} {run}.", claims.lease.as_str());
            if !self.is_spent(&nonce)? {
                return Ok(Some(Share { plan: plan.to_owned(), ticket, nonce, expires }));
            }
        }
        Ok(None)
    }

    /// Records that a share has been used, so that it is not given out again.
    pub fn spend_share(&self, share: &Share, now: Timestamp) -> Result<(), VaultError> {
        self.spend(&share.nonce, share.expires, now)
    }
}
