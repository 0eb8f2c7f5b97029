//! A plan's one approval, as shared out among its steps. Each use is a spent nonce, so no step gets more than its share.

use aforge_core::{Claims, Event};
use ed25519_dalek::VerifyingKey;
use jiff::{SignedDuration, Timestamp};

use crate::{VaultError, Writer};

/// From when the plan begins.
const APPROVAL_TTL: SignedDuration = SignedDuration::from_hours(24);

/// One run of one step.
pub struct Share {
    pub plan: String,
    pub ticket: String,
    nonce: String,
    expires: Timestamp,
}

impl Writer<'_> {
    /// A share that is still unspent, if the signed ledger shows that the run `plan` began with an approval which covers the step.
    pub fn share_of(
        &self,
        plan: &str,
        (step, judge): (&Claims, &VerifyingKey),
        now: Timestamp,
    ) -> Result<Option<Share>, VaultError> {
        let Some(receipt) = self.signed_receipt(plan)? else { return Ok(None) };
        let Event::Intent { request, grant, ticket: Some(ticket), .. } = receipt.event else { return Ok(None) };
        let expires = receipt.time.checked_add(APPROVAL_TTL);
        let (Ok(claims), Ok(expires)) = (grant.verify(judge, &request.action, Timestamp::MIN), expires) else {
            return Ok(None);
        };
        let times = if now < expires { claims.times_covered(step) } else { 0 };
        for nonce in (0..times).map(|time| format!("{plan} {} {time}.", step.lease.as_str())) {
            if !self.is_spent(&nonce)? {
                return Ok(Some(Share { plan: plan.to_owned(), ticket, nonce, expires }));
            }
        }
        Ok(None)
    }

    pub fn spend_share(&self, share: &Share, now: Timestamp) -> Result<(), VaultError> {
        self.spend(&share.nonce, share.expires, now)
    }
}
