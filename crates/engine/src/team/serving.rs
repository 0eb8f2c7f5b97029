//! The server's side of a member's calls.

use std::path::Path;

use aforge_core::{Action, Digest, start_of};
use aforge_judge::Policy;
use aforge_vault::{Answer, Durability, Member, VaultError};
use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{MemberStatus, TeamPolicy, VERSION};
use crate::policy_files::PolicyFiles;
use crate::{Engine, EngineError, LedgerGate, LedgerGateRequest, RemoteDecisionRequest, SignedRuling};

#[derive(Deserialize)]
struct Envelope {
    v: u32,
    body: Value,
}

fn refused(why: impl Into<String>) -> EngineError {
    VaultError::NotAMembers(why.into()).into()
}

fn parse<T: DeserializeOwned>(body: Value) -> Result<T, EngineError> {
    serde_json::from_value(body).map_err(|error| refused(format!("that is no call of a member's: {error}")))
}

/// Refuses an action that is not the member's own. A worker acts under its label, and the gate then asks for the order.
fn require_own_action(action: &Action, member: &Member, may_be_ordered: bool) -> Result<(), EngineError> {
    let is_own = match &action.machine {
        Some(label) if label.starts_with('@') => may_be_ordered,
        Some(machine) => *machine == member.name,
        None => false,
    };
    if !is_own {
        return Err(refused(format!("that action is not {}'s", member.name)));
    }
    Ok(())
}

impl Engine {
    /// Answers the call named `call` from a team member whom the caller has authenticated.
    pub fn serve_member(&self, member: &Member, call: &str, envelope: Value) -> Result<Value, EngineError> {
        let Envelope { v, body } = parse(envelope)?;
        let now = Timestamp::now();
        if v != VERSION {
            return Err(refused(format!("this server speaks version {VERSION} to its members; upgrade it")));
        }
        let by = format!("{} (from their own machine)", member.name);
        match call {
            "standing" => self.status_of(member, parse(body)?),
            "referral" => self.rule_for(member, &parse(body)?, now),
            "gate" => self.open_gate_for(member, &parse(body)?, now),
            "vault" => Ok(self.vault()?.for_member(member).serve(member, parse(body)?, now)?),
            "answer" | "halt" if !member.oversees() => Err(refused(format!(
                "that takes the SOVEREIGN band, and {} is in {}; ask one of the team's approvers",
                member.name, member.band
            ))),
            "answer" => {
                // Whoever answered there counts as the member, and must not be the asker either.
                let (ticket, answer, id, name): (String, Answer, String, String) = parse(body)?;
                self.approver_of(&self.vault()?.ticket_starting_with(&ticket)?, answer, &id)?;
                let by = format!("{}: {}", member.name, start_of(&name, 200));
                Ok(json!(self.answer_as(&ticket, answer, (&format!("actor:{}", member.name), by))?))
            }
            "halt" => Ok(json!(if parse(body)? { self.halt(by)? } else { self.resume(by)? })),
            _ => Err(refused("this server does not know that call; upgrade it")),
        }
    }

    /// Returns the shared policy, and that policy compiled for a machine with this home and this project.
    fn team_policy(&self, home: &Path, project: Option<&Path>) -> Result<(TeamPolicy, Policy), EngineError> {
        let own = PolicyFiles::of_user(&self.folders, None)?;
        if self.joined.is_some() || own.compile(&self.folders.home)?.0.settings.judge.is_some() {
            return Err(refused("this server's judge is elsewhere; join the server that has it"));
        }
        let shared = TeamPolicy::of(&own);
        Ok((shared.clone(), shared.files(project.unwrap_or(home)).compile(home)?.0))
    }

    fn status_of(&self, member: &Member, known: Option<Digest>) -> Result<Value, EngineError> {
        let policy = self.policy_update(known.as_ref())?;
        let judge_key = self.public_judge_key()?;
        let is_halted = self.is_halted();
        Ok(json!(MemberStatus { name: member.name.clone(), band: member.band, judge_key, is_halted, policy }))
    }

    /// Returns the team's policy, unless the member has it already or it has a mistake.
    ///
    /// A mistake is no error here, because a halt must get through even so. Each ruling says what the mistake is.
    fn policy_update(&self, known: Option<&Digest>) -> Result<Option<TeamPolicy>, EngineError> {
        let Ok(files) = PolicyFiles::of_user(&self.folders, None) else {
            return Ok(None);
        };
        if known == Some(&TeamPolicy::of(&files).digest()) {
            return Ok(None);
        }
        match self.team_policy(&self.folders.home, None) {
            Ok((shared, _)) => Ok(Some(shared)),
            Err(EngineError::Policy(_)) => Ok(None),
            Err(error) => Err(error),
        }
    }

    fn rule_for(
        &self,
        member: &Member,
        referral: &RemoteDecisionRequest,
        now: Timestamp,
    ) -> Result<Value, EngineError> {
        require_own_action(&referral.action, member, true)?;
        let policy = self.team_policy(&referral.home, referral.project.as_deref());
        let policy = policy.as_ref().map(|(_, policy)| policy).map_err(ToString::to_string);
        let judgement = referral.judged_by(policy, self.is_halted());
        let grant = self.own_judge()?.grant(&referral.action, &judgement, now)?;
        Ok(json!(SignedRuling { judgement, grant }))
    }

    fn open_gate_for(
        &self,
        member: &Member,
        request: &LedgerGateRequest<'_>,
        now: Timestamp,
    ) -> Result<Value, EngineError> {
        require_own_action(&request.proposal.action, member, request.proposal.order.is_some())?;
        // With a mistake in the policy there is no grant, and the refusal must still be recorded.
        let settings = self.own_settings().unwrap_or_default();
        let ledger_gate = LedgerGate {
            judge: Some(self.own_judge()?.public_key()),
            models: &settings.models,
            ticket_lifetime: SignedDuration::from_secs(settings.ticket_seconds.into()),
        };
        let mut vault = self.vault()?.for_member(member);
        Ok(json!(vault.write(Durability::Now, |writer| ledger_gate.decide(writer, request, now))?))
    }
}
