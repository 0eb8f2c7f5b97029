//! The judge alone: rules on actions and records the rulings, many to one sync of the disk, and runs nothing.

use crate::{Engine, EngineError, ProjectContext, Proposal, RunOptions, standing_objections};
use aforge_core::{Action, Decision, Digest, Event, Evidence, Grant, Preview, Receipt, Request, Ruling};
use aforge_judge::Judgement;
use aforge_vault::{Durability, Ticket, Vault, Writer};
use jiff::Timestamp;

use crate::judges::{RemoteDecisionRequest, Verdict};
use crate::previews::Held;

/// A state hash is the id of a decision's receipt, and then as much of its grant's digest as makes 64 digits.
const STATE_HASH_LENGTH: usize = 64;
const ID_LENGTH: usize = 14;

pub enum DecisionRequest {
    /// With `acts_alone`, the caller will carry the action out itself, with no sandbox.
    Own { action: Action, evidence: Evidence, acts_alone: bool },
    /// From a forge in another process, which has its own gate and tickets.
    Referred(RemoteDecisionRequest),
}

/// A ruling that is not yet on the record, and so is not yet given out.
pub struct PendingDecision {
    action: Action,
    verdict: Verdict,
    request: Request,
    preview: Preview,
    acts_alone: bool,
    is_referred: bool,
}

pub struct RecordedDecision {
    pub verdict: Verdict,
    pub receipt: String,
    /// Names the grant, where the forge may be asked to use it.
    pub state_hash: Option<String>,
    pub ticket: Option<Box<Ticket>>,
    /// The action is held by the rules, but a person has approved it.
    pub is_approved: bool,
}

impl Engine {
    pub fn draft(&self, context: &ProjectContext, question: DecisionRequest) -> Result<PendingDecision, EngineError> {
        let (action, (mut judgement, mut grant), (acts_alone, evidence), project) = match question {
            DecisionRequest::Own { action, evidence, acts_alone } => {
                let contained = if acts_alone { action.operation.is_delegated() } else { self.contains(&action)? };
                // A caller that cannot act gets no grant, and so cannot fill the queue with tickets.
                let ruled = match evidence.band.is_none_or(|band| band.may_act()) {
                    true => self.rule_and_sign(context, &action, contained, &evidence)?,
                    false => (self.rule(context, &action, contained, &evidence).0, None),
                };
                (action, ruled, (acts_alone, Some(evidence)), None)
            }
            DecisionRequest::Referred(referral) => {
                let judgement =
                    referral.judged_by(context.config_error.clone().map_or(Ok(&context.policy), Err), self.is_halted());
                let grant = self.own_judge()?.grant(&referral.action, &judgement, Timestamp::now())?;
                (referral.action, (judgement, grant), (false, None), Some(referral.project))
            }
        };
        let is_referred = project.is_some();
        if !is_referred {
            for objection in
                standing_objections(&action, &judgement.ruling.effects, &context.policy.settings.models, &self.halt)
            {
                (judgement.ruling, grant) = (judgement.ruling.with(objection), None);
            }
        }
        let request = Request::new(&action, project.unwrap_or(context.project().map(Into::into)), &judgement.ruling)?;
        let mut preview = Preview::default();
        if !is_referred && grant.is_some() && judgement.ruling.decision == Decision::Hold {
            let proposal = &Proposal::new(action.clone(), judgement.ruling.clone(), grant.clone());
            let gate = &self.gate(context)?;
            let options = &RunOptions { evidence: evidence.as_ref(), ..RunOptions::QUIET };
            preview = Held { engine: self, context, gate, proposal, rights: &judgement.rights, options }
                .preview(&mut self.vault()?)?;
            if acts_alone {
                preview.outside.clear();
            }
        }
        Ok(PendingDecision { action, verdict: Verdict { judgement, grant }, request, preview, acts_alone, is_referred })
    }

    /// When this returns, all of them survive a crash.
    pub fn record_decisions(
        &self,
        vault: &mut Vault,
        context: &ProjectContext,
        drafts: Vec<PendingDecision>,
    ) -> Result<Vec<RecordedDecision>, EngineError> {
        vault.write(Durability::Now, |writer| {
            drafts.into_iter().map(|draft| self.record_decision(writer, context, draft)).collect()
        })
    }

    fn record_decision(
        &self,
        writer: &Writer<'_>,
        context: &ProjectContext,
        draft: PendingDecision,
    ) -> Result<RecordedDecision, EngineError> {
        let PendingDecision { action, mut verdict, request, preview, acts_alone, is_referred } = draft;
        let needs_person =
            verdict.judgement.ruling.decision == Decision::Hold && verdict.grant.is_some() && !is_referred;
        let mut ticket = None;
        if needs_person {
            let proposal =
                Proposal { preview, ..Proposal::new(action, verdict.judgement.ruling.clone(), verdict.grant.clone()) };
            match self.gate(context)?.screen(writer, &proposal, Timestamp::now())? {
                Ok(approval) => ticket = approval.map(Box::new),
                Err(refusal) => {
                    (verdict.judgement.ruling, verdict.grant) = (refusal.ruling, None);
                    return Ok(RecordedDecision {
                        verdict,
                        receipt: refusal.receipt,
                        state_hash: None,
                        ticket: refusal.ticket,
                        is_approved: false,
                    });
                }
            }
        }
        if acts_alone {
            // The gate will not see this action again, so its approval is used up here. Its grant counts on no sandbox.
            ticket.iter().try_for_each(|ticket| writer.use_approval(ticket))?;
            verdict.grant = None;
        }
        let digest = verdict.grant.as_ref().map(Grant::digest);
        let (grant, approval) = (verdict.grant.clone().map(Box::new), ticket.as_ref().map(|ticket| ticket.id.clone()));
        let receipt = writer.append(Event::Decision { request, grant, ticket: approval })?.id;
        Ok(RecordedDecision {
            state_hash: digest.map(|digest| state_hash(&receipt, &digest)),
            verdict,
            receipt,
            ticket,
            is_approved: needs_person,
        })
    }

    /// Puts the grant that a state hash names in place of a fresh one, unless things now stand worse than they did.
    pub(crate) fn recall_grant(
        &self,
        vault: &Vault,
        context: &ProjectContext,
        action: &Action,
        hash: &str,
        now: Judgement,
    ) -> Result<(Judgement, Option<Grant>), EngineError> {
        let refuse = |reason: &str, now: Judgement| {
            Ok((
                Judgement::policy_unavailable(
                    "grant.stale",
                    format!("{reason}; have the action judged again"),
                    now.ruling.effects,
                ),
                None,
            ))
        };
        let Some((_, grant)) = decision_named(vault, hash)? else {
            return refuse("that judge_state_hash names no grant", now);
        };
        // If it does not verify, the gate says why.
        if let Ok(claims) = grant.verify(&self.judges_key(context)?, &action.digest()?, Timestamp::now()) {
            let is_own_policy = context.remote_judge().is_none();
            if claims.effects != aforge_core::Effect::digest_of(&now.ruling.effects)? {
                return refuse("what the action would do has changed since it was judged", now);
            } else if now.ruling.decision > claims.verdict.decision() || now.is_policy_unavailable() {
                return refuse(&format!("it is no longer allowed: {}", now.ruling.reason), now);
            } else if is_own_policy && claims.policy != context.policy.digest {
                return refuse("the policy has changed since the action was judged", now);
            }
        }
        Ok((now, Some(grant)))
    }
}

pub fn decision_named(vault: &Vault, hash: &str) -> Result<Option<(Receipt, Grant)>, EngineError> {
    let receipt = hash.get(..ID_LENGTH).map(|id| vault.receipt(id)).transpose()?.flatten();
    Ok(receipt.and_then(|receipt| match receipt.event.clone() {
        Event::Decision { grant: Some(grant), .. } if state_hash(&receipt.id, &grant.digest()) == hash => {
            Some((receipt, *grant))
        }
        _ => None,
    }))
}

fn state_hash(receipt: &str, grant: &Digest) -> String {
    receipt.chars().chain(grant.as_str().chars()).take(STATE_HASH_LENGTH).collect()
}

impl RecordedDecision {
    pub fn ruling(&self) -> &Ruling {
        &self.verdict.judgement.ruling
    }
}
