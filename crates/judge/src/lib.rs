//! Rules on an action's effects, works out the rights that follow, and signs the grant.
//!
//! The judge reads no file and starts no process. The same effects and the same policy always give the same ruling.

mod agent_rules;
mod cedar;
mod databases;
mod defaults;
mod deployment;
mod error;
mod floors;
mod models;
mod money;
mod network;
mod oversight;
mod patterns;
mod policy;
mod profiles;
mod read_rules;
mod rights;
mod ruling;
mod servers;
mod settings;
mod speech;

use aforge_core::{Action, Claims, Decision, Digest, Effect, EncodeError, Grant, Operation};
use ed25519_dalek::{SigningKey, VerifyingKey};
use jiff::{SignedDuration, Timestamp};

pub use agent_rules::{AgentRule, PathPattern, Subject};
pub use cedar::{DEFAULT_RULES, SCHEMA};
pub use databases::DatabaseSettings;
pub use deployment::Deployment;
pub use error::PolicyError;
pub use floors::FLOORS;
pub use models::Chat;
pub use oversight::{Channels, Oversight, WitnessEntry};
pub use policy::{Policy, Source};
pub use read_rules::ReadRules;
pub use ruling::{Judgement, PolicyInput};
pub use servers::{Content, Endpoint, ServerSettings, ToolRule};
pub use settings::{Example, RemoteJudge, Settings};
pub use speech::{screen_reply, screen_request};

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

    pub fn public_key(&self) -> VerifyingKey {
        self.key.verifying_key()
    }

    /// A denied action gets no grant. A held one does, but the gate takes it only with an approved ticket.
    pub fn grant(&self, action: &Action, judgement: &Judgement, now: Timestamp) -> Result<Option<Grant>, SignError> {
        let Some(policy) = judgement.policy.clone().filter(|_| judgement.ruling.decision != Decision::Deny) else {
            return Ok(None);
        };
        let effects = Effect::digest_of(&judgement.ruling.effects)?;
        let claims = Claims {
            nonce: format!("{:016x}{:016x}", getrandom::u64()?, getrandom::u64()?),
            expires: now.saturating_add(GRANT_LIFETIME).unwrap_or(now),
            action: action.digest()?,
            subject: Digest::of_json(&(as_approved(action), &effects, &judgement.rights))?,
            needs_two: judgement.needs_two,
            effects,
            lease: lease(action, judgement)?,
            policy,
            project: judgement.project.clone(),
            verdict: judgement.ruling.verdict,
            rights: judgement.rights.clone(),
        };
        Ok(Some(Grant::sign(claims, &self.key)?))
    }
}

/// What a lease covers. The first run may make a file that the second overwrites, so kinds of change are left out.
pub fn lease(action: &Action, judgement: &Judgement) -> Result<Digest, EncodeError> {
    let mut action = as_approved(action);
    // A value that decides where the action reaches shows in its targets.
    action.inputs.values_mut().for_each(|value| *value = None);
    if let Operation::Tool { input, .. } = &mut action.operation {
        *input = Digest::of_bytes(&[]);
    }
    let held = || judgement.ruling.findings.iter().filter(|finding| finding.verdict.decision() == Decision::Hold);
    let is_held = |effect: &Effect| held().any(|finding| finding.effect.as_ref() == Some(&effect.to_string()));
    let effects = judgement.ruling.effects.iter().filter(|effect| effect.contents.is_some() || is_held(effect));
    let targets: Vec<_> = effects.map(|effect| (&effect.target, &effect.branches, &effect.contents)).collect();
    Digest::of_json(&(action, targets, held().map(|finding| &finding.rule).collect::<Vec<_>>()))
}

/// An approval outlives the agent's session, and that of one thing which a command needs outlives the command that first wanted it.
fn as_approved(action: &Action) -> Action {
    let mut action = Action { session: None, ..action.clone() };
    if let Operation::Connect { during, .. }
    | Operation::Disclose { during, .. }
    | Operation::Push { during, .. }
    | Operation::Open { during, .. } = &mut action.operation
    {
        during.clear();
    }
    action
}

#[cfg(test)]
mod tests;
