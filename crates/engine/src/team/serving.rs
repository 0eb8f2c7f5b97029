//! The server's side of a member's calls.

use std::path::Path;

use aforge_core::{Action, Digest, start_of};
use aforge_judge::Policy;
use aforge_vault::{Answer, Durability, Member, VaultError};
use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{Standing, TeamPolicy, VERSION};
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

/// A worker acts under its label, and the gate then asks for the order.
fn insist_on_own(action: &Action, member: &Member, may_be_ordered: bool) -> Result<(), EngineError> {
    let is_own = |machine: &String| if machine.starts_with('@') { may_be_ordered } else { *machine == member.name };
    action
        .machine
        .as_ref()
        .filter(|it| is_own(it))
        .map(drop)
        .ok_or(refused(format!("that action is not {}'s", member.name)))
}

impl Engine {
    pub fn serve_member(&self, member: &Member, call: &str, envelope: Value) -> Result<Value, EngineError> {
        let (Envelope { v, body }, now) = (parse(envelope)?, Timestamp::now());
        if v != VERSION {
            return Err(refused(format!("this server speaks version {VERSION} to its members; upgrade it")));
        }
        let by = format!("{} (from their own machine)", member.name);
        match call {
            "standing" => self.standing_of(member, parse(body)?),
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

    /// Compiled for a machine with this home and this project.
    fn team_policy(&self, home: &Path, project: Option<&Path>) -> Result<(TeamPolicy, Policy), EngineError> {
        let own = PolicyFiles::of_user(&self.folders, None)?;
        if self.joined.is_some() || own.compile(&self.folders.home)?.0.settings.judge.is_some() {
            return Err(refused("this server's judge is elsewhere; join the server that has it"));
        }
        let shared = TeamPolicy::of(&own);
        Ok((shared.clone(), shared.files(project.unwrap_or(home)).compile(home)?.0))
    }

    fn standing_of(&self, member: &Member, known: Option<Digest>) -> Result<Value, EngineError> {
        let files = PolicyFiles::of_user(&self.folders, None);
        let is_stale = |files: &PolicyFiles| known != Some(TeamPolicy::of(files).digest());
        let policy = match files.is_ok_and(|files| is_stale(&files)).then(|| self.team_policy(&self.folders.home, None))
        {
            // A halt must get through even so. Each ruling says what the mistake is.
            None | Some(Err(EngineError::Policy(_))) => None,
            Some(policy) => Some(policy?.0),
        };
        let (judge_key, is_halted) = (self.public_judge_key()?, self.is_halted());
        Ok(json!(Standing { name: member.name.clone(), band: member.band, judge_key, is_halted, policy }))
    }

    fn rule_for(
        &self,
        member: &Member,
        referral: &RemoteDecisionRequest,
        now: Timestamp,
    ) -> Result<Value, EngineError> {
        insist_on_own(&referral.action, member, true)?;
        let policy = self.team_policy(&referral.home, referral.project.as_deref());
        let policy = policy.as_ref().map(|(_, policy)| policy).map_err(ToString::to_string);
        let judgement = referral.judged_by(policy, self.is_halted());
        let grant = self.own_judge()?.grant(&referral.action, &judgement, now)?;
        Ok(json!(SignedRuling { judgement, grant }))
    }

    fn open_gate_for(
        &self,
        member: &Member,
        crossing: &LedgerGateRequest<'_>,
        now: Timestamp,
    ) -> Result<Value, EngineError> {
        insist_on_own(&crossing.proposal.action, member, crossing.proposal.order.is_some())?;
        // With a mistake in the policy there is no grant, and the refusal must still be recorded.
        let settings = self.own_settings().unwrap_or_default();
        let ledger_gate = LedgerGate {
            judge: Some(self.own_judge()?.public_key()),
            models: &settings.models,
            ticket_lifetime: SignedDuration::from_secs(settings.ticket_seconds.into()),
        };
        let mut vault = self.vault()?.for_member(member);
        Ok(json!(vault.write(Durability::Now, |writer| ledger_gate.cross(writer, crossing, now))?))
    }
}
