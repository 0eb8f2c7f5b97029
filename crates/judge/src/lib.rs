//! Rules on an action's effects, works out the rights that follow, and signs the grant.
//!
//! The judge reads no file and starts no process. The same effects and the same policy always give the same ruling.

mod cedar;
mod error;
mod patterns;
mod policy;
mod rights;
mod ruling;
mod settings;

use aforge_core::{Action, Claims, Decision, Digest, Effect, EncodeError, Grant};
use ed25519_dalek::SigningKey;
use jiff::{SignedDuration, Timestamp};

pub use cedar::SCHEMA;
pub use error::PolicyError;
pub use policy::{Policy, Source};
pub use ruling::{Case, Judgement};
pub use settings::{Example, Settings};

/// A grant is spent moments after it is made.
const GRANT_LIFETIME: SignedDuration = SignedDuration::from_mins(5);

#[derive(Debug, thiserror::Error)]
pub enum SignError {
    #[error(transparent)]
    Encode(#[from] EncodeError),
    #[error("the system gave no random bytes for a grant: {0}")]
    Random(#[from] getrandom::Error),
}

pub struct Judge {
    key: SigningKey,
}

impl Judge {
    pub fn new(key: SigningKey) -> Self {
        Self { key }
    }

    /// A denied action gets no grant. A held one does, but the gate takes it only with an approved ticket.
    pub fn grant(&self, action: &Action, judgement: &Judgement, now: Timestamp) -> Result<Option<Grant>, SignError> {
        let Some(policy) = judgement.policy.clone().filter(|_| judgement.ruling.decision != Decision::Deny) else {
            return Ok(None);
        };
        let claims = Claims {
            nonce: format!("{:016x}{:016x}", getrandom::u64()?, getrandom::u64()?),
            expires: now.saturating_add(GRANT_LIFETIME).unwrap_or(now),
            action: action.digest()?,
            subject: subject(action, judgement)?,
            policy,
            project: judgement.project.clone(),
            verdict: judgement.ruling.verdict,
            rights: judgement.rights.clone(),
        };
        Ok(Some(Grant::sign(claims, &self.key)?))
    }
}

/// What a person approves. Counts of files are left out: they drift while the person decides.
fn subject(action: &Action, judgement: &Judgement) -> Result<Digest, EncodeError> {
    let is_shown = |effect: &&Effect| !effect.kind.is_routine() || effect.contents.is_some();
    let effects =
        judgement.ruling.effects.iter().filter(is_shown).map(|effect| Effect { files: None, ..effect.clone() });
    Digest::of_json(&(action, effects.collect::<Vec<_>>(), &judgement.rights))
}

#[cfg(test)]
mod tests;
