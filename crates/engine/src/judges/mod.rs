//! Who rules on an action: the judge in this process or one in another, and upstream arifOS if that is named too.
//!
//! Every policy that is asked applies, and the worst verdict wins. A judge that cannot be reached holds the action.

mod remote;
mod upstream;

use aforge_core::{Action, Decision, Evidence, Grant, Operation};
use aforge_judge::{Judge, Judgement};
use ed25519_dalek::VerifyingKey;
use jiff::Timestamp;

pub use self::remote::{RemoteDecisionRequest, Verdict};
use crate::{Engine, EngineError, ProjectContext};

/// A judge or a team's server gave no answer.
pub const UNREACHABLE_RULE: &str = "judge.unreachable";

impl Engine {
    /// The ruling, and a grant if a judge elsewhere gave one. Touches nothing on the disk.
    pub(crate) fn rule(
        &self,
        context: &ProjectContext,
        action: &Action,
        contained: bool,
        evidence: &Evidence,
    ) -> (Judgement, Option<Grant>) {
        let mut evidence = Evidence { is_halted: self.is_halted(), ..evidence.clone() };
        let mut own = context.judge(action, context.inspect(action), contained, &evidence);
        if own.ruling.decision == Decision::Deny || context.config_error.is_some() {
            return (own, None);
        }
        // With nobody to ask, a hold would be a veto.
        let well = context.well.as_ref().filter(|_| context.policy.settings.is_attended());
        if let Some(objection) = well.and_then(|well| well.objection(action, &own.ruling.effects))
            && own.ruling.decision == Decision::Allow
        {
            evidence.objections.push(objection);
            own = context.judge(action, own.ruling.effects, contained, &evidence);
        }
        if let Some(url) = self.upstream.as_ref().filter(|_| !matches!(action.operation, Operation::Undo { .. })) {
            evidence.objections.extend(upstream::objection(url, action));
            own = context.judge(action, own.ruling.effects, contained, &evidence);
        }
        let Some(url) = context.remote_judge() else { return (own, None) };
        evidence.objections = own.ruling.findings;
        let referral = RemoteDecisionRequest::new(context, action, &own.ruling.effects, contained, evidence);
        match self.refer(context, &referral) {
            Ok(Verdict { judgement, grant }) => (judgement, grant),
            Err(cause) => {
                let reason = match self.joined {
                    Some(_) => cause.to_string(),
                    None => format!("the judge at {url} gave no ruling: {cause}; nothing runs until it does"),
                };
                (Judgement::policy_unavailable(UNREACHABLE_RULE, reason, own.ruling.effects), None)
            }
        }
    }

    pub(crate) fn rule_and_sign(
        &self,
        context: &ProjectContext,
        action: &Action,
        contained: bool,
        evidence: &Evidence,
    ) -> Result<(Judgement, Option<Grant>), EngineError> {
        let (judgement, mut grant) = self.rule(context, action, contained, evidence);
        // A policy with a mistake may be the one that names the judge, so then no key is made either.
        let is_unsigned = context.config_error.is_some() && !matches!(action.operation, Operation::Undo { .. });
        if context.remote_judge().is_none() && !is_unsigned {
            grant = self.own_judge()?.grant(action, &judgement, Timestamp::now())?;
        }
        Ok((judgement, grant))
    }

    pub(crate) fn own_judge(&self) -> Result<&Judge, EngineError> {
        if let Some(judge) = self.judge.get() {
            return Ok(judge);
        }
        self.folders.create()?;
        let key = aforge_vault::own_key(&self.folders.state.join("judge.key"))?;
        Ok(self.judge.get_or_init(|| Judge::new(key)))
    }

    /// What a worker checks before it takes an order's word for anything.
    pub fn is_granted(&self, context: &ProjectContext, action: &Action, grant: &Grant) -> bool {
        let (key, digest) = (self.judges_key(context).ok(), action.digest().ok());
        key.zip(digest).is_some_and(|(key, digest)| grant.verify(&key, &digest, Timestamp::MIN).is_ok())
    }

    /// The key that the gate checks grants against. The default one verifies nothing.
    pub(crate) fn judges_key(&self, context: &ProjectContext) -> Result<VerifyingKey, EngineError> {
        let named = || context.policy.settings.judge.as_ref().map(|judge| &judge.key);
        match self.membership().map(|membership| &membership.judge_key).or_else(named) {
            Some(key) => Ok(remote::parse_key(key).unwrap_or_default()),
            None if context.config_error.is_some() && self.judge.get().is_none() => Ok(VerifyingKey::default()),
            None => Ok(self.own_judge()?.public_key()),
        }
    }

    /// What a forge that uses this aforge as its judge must be told.
    pub fn public_judge_key(&self) -> Result<String, EngineError> {
        Ok(remote::show_key(&self.own_judge()?.public_key()))
    }
}
