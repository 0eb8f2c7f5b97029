//! Who rules on an action: the judge in this process or one in another, and upstream arifOS if that is named too.
//!
//! Every policy that is asked applies, and the worst verdict wins. A judge that cannot be reached holds the action.

mod remote;
mod upstream;

use std::time::Duration;

use aforge_core::{Action, Decision, Evidence, Grant, Operation};
use aforge_judge::{Judge, Judgement};
use ed25519_dalek::VerifyingKey;
use jiff::Timestamp;
use ureq::tls::{RootCerts, TlsConfig};

pub use self::remote::{Referral, Verdict};
use crate::{Forge, ForgeError, Workplace};

impl Forge {
    /// The ruling, and a grant if a judge elsewhere gave one. Touches nothing on the disk.
    pub(crate) fn rule(
        &self,
        workplace: &Workplace,
        action: &Action,
        contained: bool,
        evidence: &Evidence,
    ) -> (Judgement, Option<Grant>) {
        let mut evidence = Evidence { is_halted: self.is_halted(), ..evidence.clone() };
        let mut own = workplace.judge(action, workplace.inspect(action), contained, &evidence);
        if own.ruling.decision == Decision::Deny || workplace.mistake.is_some() {
            return (own, None);
        }
        // With nobody to ask, a hold would be a veto.
        let well = workplace.well.as_ref().filter(|_| workplace.policy.settings.is_attended());
        if let Some(objection) = well.and_then(|well| well.objection(action, &own.ruling.effects))
            && own.ruling.decision == Decision::Allow
        {
            evidence.objections.push(objection);
            own = workplace.judge(action, own.ruling.effects, contained, &evidence);
        }
        if let Some(url) = self.upstream.as_ref().filter(|_| !matches!(action.operation, Operation::Undo { .. })) {
            evidence.objections.extend(upstream::objection(url, action));
            own = workplace.judge(action, own.ruling.effects, contained, &evidence);
        }
        let Some(judge) = &workplace.policy.settings.judge else { return (own, None) };
        evidence.objections = own.ruling.findings;
        match remote::refer(
            judge,
            &self.folders.settings,
            Referral::new(workplace, action, &own.ruling.effects, contained, evidence),
        ) {
            Ok(Verdict { judgement, grant }) => (judgement, grant),
            Err(cause) => {
                let reason = format!("the judge at {} gave no ruling: {cause}; nothing runs until it does", judge.url);
                (Judgement::in_abeyance("judge.unreachable", reason, own.ruling.effects), None)
            }
        }
    }

    pub(crate) fn rule_and_sign(
        &self,
        workplace: &Workplace,
        action: &Action,
        contained: bool,
        evidence: &Evidence,
    ) -> Result<(Judgement, Option<Grant>), ForgeError> {
        let (judgement, mut grant) = self.rule(workplace, action, contained, evidence);
        // A policy with a mistake may be the one that names the judge, so then no key is made either.
        let is_unsigned = workplace.mistake.is_some() && !matches!(action.operation, Operation::Undo { .. });
        if workplace.policy.settings.judge.is_none() && !is_unsigned {
            grant = self.own_judge()?.grant(action, &judgement, Timestamp::now())?;
        }
        Ok((judgement, grant))
    }

    pub(crate) fn own_judge(&self) -> Result<&Judge, ForgeError> {
        if let Some(judge) = self.judge.get() {
            return Ok(judge);
        }
        self.folders.create()?;
        let key = aforge_vault::own_key(&self.folders.state.join("judge.key"))?;
        Ok(self.judge.get_or_init(|| Judge::new(key)))
    }

    /// The key that the gate checks grants against. The default one verifies nothing.
    pub(crate) fn judges_key(&self, workplace: &Workplace) -> Result<VerifyingKey, ForgeError> {
        match &workplace.policy.settings.judge {
            Some(judge) => Ok(remote::parse_key(&judge.key).unwrap_or_default()),
            None if workplace.mistake.is_some() && self.judge.get().is_none() => Ok(VerifyingKey::default()),
            None => Ok(self.own_judge()?.public_key()),
        }
    }

    /// What a forge that uses this aforge as its judge must be told.
    pub fn public_judge_key(&self) -> Result<String, ForgeError> {
        Ok(remote::show_key(&self.own_judge()?.public_key()))
    }
}

/// It uses no proxy, since it carries a token.
fn client(patience: Duration, roots: RootCerts) -> ureq::Agent {
    let tls = TlsConfig::builder().root_certs(roots).build();
    crate::http::configuration(patience).proxy(None).tls_config(tls).build().into()
}
