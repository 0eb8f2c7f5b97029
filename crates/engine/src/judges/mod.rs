//! Who rules on an action: the judge in this process or one in another, and upstream arifOS if that is named too.
//!
//! Every policy that is asked applies, and the worst verdict wins. A judge that cannot be reached holds the action.

mod remote;
mod upstream;

use aforge_core::{Action, Decision, Evidence, Grant, Operation, RuleId};
use aforge_judge::{Judge, Judgement};
use ed25519_dalek::VerifyingKey;
use jiff::Timestamp;

pub use self::remote::{RemoteDecisionRequest, SignedRuling};
use crate::{Engine, EngineError, ProjectContext};

impl Engine {
    /// Returns the ruling, with a grant if a judge elsewhere gave one. Nothing on the disk is touched.
    pub(crate) fn rule(
        &self,
        context: &ProjectContext,
        action: &Action,
        contained: bool,
        mut evidence: Evidence,
    ) -> SignedRuling {
        let mut effects = context.inspect(action);
        // A caller of aforge's own tools has a band, and gets their results masked.
        if evidence.band.is_none() && self.integrations.is_agent(&action.actor.name) {
            context.add_unmasked_reads(action, &mut effects);
        }
        let mut own = context.judge(action, effects, contained, &evidence);
        if own.ruling.decision == Decision::Deny || context.policy_error_for(&action.actor).is_some() {
            return SignedRuling { judgement: own, grant: None };
        }
        // With nobody to ask, a hold would be a veto.
        if let Some(well) = &context.well
            && context.policy.settings.is_attended()
            && own.ruling.decision == Decision::Allow
            && let Some(objection) = well.objection(action, &own.ruling.effects)
        {
            evidence.objections.push(objection);
            own = context.judge(action, own.ruling.effects, contained, &evidence);
        }
        if let Some(url) = &self.upstream
            && !matches!(action.operation, Operation::Undo { .. })
        {
            evidence.objections.extend(upstream::objection(url, action));
            own = context.judge(action, own.ruling.effects, contained, &evidence);
        }
        let Some(url) = context.remote_judge() else {
            return SignedRuling { judgement: own, grant: None };
        };
        evidence.objections = own.ruling.findings;
        let referral = RemoteDecisionRequest::new(context, action, &own.ruling.effects, contained, evidence);
        let cause = match self.refer(context, &referral) {
            Ok(signed) => return signed,
            Err(cause) => cause,
        };
        let reason = match self.joined {
            Some(_) => cause.to_string(),
            None => format!("the judge at {url} gave no ruling: {cause}; nothing runs until it does"),
        };
        let judgement = Judgement::policy_unavailable(RuleId::JudgeUnreachable, reason, own.ruling.effects);
        SignedRuling { judgement, grant: None }
    }

    /// Returns the ruling with its grant, which the judge in this process signs unless the judge is elsewhere.
    pub(crate) fn rule_and_sign(
        &self,
        context: &ProjectContext,
        action: &Action,
        contained: bool,
        evidence: Evidence,
    ) -> Result<SignedRuling, EngineError> {
        let mut signed = self.rule(context, action, contained, evidence);
        if context.remote_judge().is_some() {
            return Ok(signed);
        }
        // A policy with a mistake may be the one that names the judge, so then no key is made either.
        if context.config_error.is_some() && !matches!(action.operation, Operation::Undo { .. }) {
            return Ok(signed);
        }
        signed.grant = self.own_judge()?.grant(action, &signed.judgement, Timestamp::now())?;
        Ok(signed)
    }

    /// Returns the judge in this process. Its key is made on first use.
    pub(crate) fn own_judge(&self) -> Result<&Judge, EngineError> {
        if let Some(judge) = self.judge.get() {
            return Ok(judge);
        }
        self.folders.create()?;
        let key = aforge_vault::own_key(&self.folders.state.join("judge.key"))?;
        Ok(self.judge.get_or_init(|| Judge::new(key)))
    }

    /// Says whether the judge signed this grant for this action, at any time. A worker checks that before it takes an
    /// order's word for anything.
    pub fn is_granted(&self, context: &ProjectContext, action: &Action, grant: &Grant) -> bool {
        let Ok(Some(key)) = self.judges_key(context) else { return false };
        let Ok(digest) = action.digest() else { return false };
        grant.verify(&key, &digest, Timestamp::MIN).is_ok()
    }

    /// Returns the key that the gate checks grants against. There is none if the settings do not give a usable one,
    /// and then no grant passes.
    pub(crate) fn judges_key(&self, context: &ProjectContext) -> Result<Option<VerifyingKey>, EngineError> {
        if let Some(membership) = self.membership() {
            return Ok(remote::parse_key(&membership.judge_key));
        }
        if let Some(judge) = &context.policy.settings.judge {
            return Ok(remote::parse_key(&judge.key));
        }
        if context.config_error.is_some() && self.judge.get().is_none() {
            return Ok(None);
        }
        Ok(Some(self.own_judge()?.public_key()))
    }

    /// Returns the public key that a forge must be given to use this aforge as its judge.
    pub fn public_judge_key(&self) -> Result<String, EngineError> {
        Ok(remote::show_key(&self.own_judge()?.public_key()))
    }
}
