//! The judge alone: rules on actions and records the rulings, many to one sync of the disk, and runs nothing.

use aforge_core::{
    Action, Band, Decision, Digest, Effect, Event, Grant, Preview, Receipt, RecordedRequest, RuleId, Ruling,
};
use aforge_judge::Judgement;
use aforge_sandbox::Streams;
use aforge_vault::{Durability, Ticket, Vault, Writer};
use jiff::Timestamp;

use crate::judges::{RemoteDecisionRequest, SignedRuling};
use crate::pipeline::proposal_for;
use crate::previews::Held;
use crate::refunds::over_daily_total;
use crate::{Engine, EngineError, ProjectContext, Proposal, Refusal, Request, standing_objections};

/// A state hash is the id of a decision's receipt, and then as much of its grant's digest as makes 64 digits.
const STATE_HASH_LENGTH: usize = 64;
const ID_LENGTH: usize = 14;

/// A request for a ruling alone.
pub enum DecisionRequest {
    /// The request comes from a caller of this process.
    Own(Box<Request>),
    /// The request comes from a forge in another process, which has its own gate and tickets.
    Referred(Box<RemoteDecisionRequest>),
}

/// A ruling that is not yet on the record, and so is not yet given out.
pub struct PendingDecision {
    signed: SignedRuling,
    recorded: RecordedRequest,
    /// The caller's request. A referred ruling has none.
    own: Option<Box<Request>>,
    preview: Preview,
}

/// A ruling that is on the record.
pub struct RecordedDecision {
    /// The ruling, and the grant if there is one that can be used.
    pub signed: SignedRuling,
    /// The id of its receipt. There is none if a team's server could not record a refusal.
    pub receipt: Option<String>,
    /// Names the grant, so that a later request can ask for it to be used.
    pub state_hash: Option<String>,
    /// The ticket that holds the action, or that approved it.
    pub ticket: Option<Box<Ticket>>,
    /// Whether the rules hold the action, but a person has approved it.
    pub is_approved: bool,
}

impl Engine {
    /// Has the judge rule. This writes nothing to the ledger but a preview's trial, so many threads can do it at once.
    pub fn prepare_decision(
        &self,
        context: &ProjectContext,
        request: DecisionRequest,
    ) -> Result<PendingDecision, EngineError> {
        match request {
            DecisionRequest::Own(request) => self.prepare_own(context, request),
            DecisionRequest::Referred(referral) => self.prepare_referred(context, &referral),
        }
    }

    /// Records the rulings with one sync of the disk. When this returns, all of them survive a crash.
    pub fn record_decisions(
        &self,
        vault: &mut Vault,
        context: &ProjectContext,
        pending: Vec<PendingDecision>,
    ) -> Result<Vec<RecordedDecision>, EngineError> {
        let principals: Vec<_> =
            pending.iter().map(|pending| pending.own.as_ref().map(|own| own.principal.clone())).collect();
        let decisions: Vec<RecordedDecision> = vault.write(Durability::Now, |writer| {
            pending
                .into_iter()
                .map(|pending| self.record_decision(writer, context, pending))
                .collect::<Result<_, EngineError>>()
        })?;
        // A mark is a write of its own, so this comes after the transaction.
        for (principal, decision) in principals.iter().zip(&decisions) {
            if let Some(principal) = principal {
                self.note_ruling(principal, decision.ruling(), decision.signed.judgement.stop_cause.as_deref())?;
            }
        }
        Ok(decisions)
    }

    fn prepare_own(&self, context: &ProjectContext, request: Box<Request>) -> Result<PendingDecision, EngineError> {
        let action = &request.action;
        // A receipt masks the values that have been found by then.
        context.secrets();
        let evidence = self.evidence_for(&request)?;
        let is_contained = self.is_contained(&request)?;
        let mut signed = if request.principal.band().is_none_or(Band::may_act) {
            self.rule_and_sign(context, action, is_contained, evidence)?
        } else {
            // A caller that cannot act gets no grant, and so cannot fill the queue with tickets.
            SignedRuling { grant: None, ..self.rule(context, action, is_contained, evidence) }
        };
        for objection in standing_objections(action, &signed.judgement.ruling.effects, context.models(), &self.halt) {
            signed.judgement.ruling = signed.judgement.ruling.with(objection);
            signed.grant = None;
        }
        let recorded = RecordedRequest::new(action, context.project().map(Into::into), &signed.judgement.ruling)?;

        let mut preview = Preview::default();
        if signed.needs_person() {
            let held = Held {
                engine: self,
                context,
                gate: &self.gate(context)?,
                request: &request,
                proposal: &proposal_for(&request, &signed.judgement, signed.grant.clone()),
                rights: &signed.judgement.rights,
                streams: Streams::Quiet,
            };
            preview = held.preview(&mut self.vault()?)?;
            if request.acts_alone {
                // No snapshot will be taken, so the ticket must not promise an undo.
                preview.outside.clear();
            }
        }
        Ok(PendingDecision { signed, recorded, own: Some(request), preview })
    }

    fn prepare_referred(
        &self,
        context: &ProjectContext,
        referral: &RemoteDecisionRequest,
    ) -> Result<PendingDecision, EngineError> {
        let policy = match &context.config_error {
            Some(error) => Err(error.clone()),
            None => Ok(&context.policy),
        };
        let judgement = referral.judged_by(policy, self.is_halted());
        let grant = self.own_judge()?.grant(&referral.action, &judgement, Timestamp::now())?;
        let recorded = RecordedRequest::new(&referral.action, referral.project.clone(), &judgement.ruling)?;
        Ok(PendingDecision {
            signed: SignedRuling { judgement, grant },
            recorded,
            own: None,
            preview: Preview::default(),
        })
    }

    fn record_decision(
        &self,
        writer: &Writer<'_>,
        context: &ProjectContext,
        pending: PendingDecision,
    ) -> Result<RecordedDecision, EngineError> {
        let PendingDecision { mut signed, mut recorded, own, preview } = pending;
        if let Some(request) = &own
            && signed.judgement.ruling.decision == Decision::Allow
            && let Some(objection) =
                over_daily_total(writer, context, &request.action.actor.name, &signed.judgement.ruling.effects)?
        {
            let mut evidence = self.evidence_for(request)?;
            evidence.objections.push(objection);
            signed = self.rule_and_sign(context, &request.action, self.is_contained(request)?, evidence)?;
            recorded =
                RecordedRequest::new(&request.action, context.project().map(Into::into), &signed.judgement.ruling)?;
        }
        let mut ticket = None;
        let mut is_approved = false;
        if let Some(request) = &own
            && signed.needs_person()
        {
            let proposal = Proposal { preview, ..proposal_for(request, &signed.judgement, signed.grant.clone()) };
            match self.gate(context)?.preflight(writer, &proposal, Timestamp::now())? {
                Ok(approval) => ticket = approval.map(Box::new),
                Err(Refusal { ruling, ticket, receipt }) => {
                    signed.judgement.ruling = ruling;
                    signed.grant = None;
                    return Ok(RecordedDecision { signed, receipt, state_hash: None, ticket, is_approved: false });
                }
            }
            is_approved = true;
        }
        if own.is_some_and(|request| request.acts_alone) {
            // The gate will not see this action again, so its approval is used up here. Its grant counts on no sandbox.
            if let Some(ticket) = &ticket {
                writer.use_approval(ticket)?;
            }
            signed.grant = None;
        }
        let event = Event::Decision {
            request: recorded,
            grant: signed.grant.clone().map(Box::new),
            ticket: ticket.as_ref().map(|ticket| ticket.id.clone()),
        };
        let receipt = writer.append(event)?.id;
        let state_hash = signed.grant.as_ref().map(|grant| state_hash(&receipt, &grant.digest()));
        Ok(RecordedDecision { signed, receipt: Some(receipt), state_hash, ticket, is_approved })
    }

    /// Puts the grant that a state hash names in place of a fresh one, unless things now stand worse than they did.
    pub(crate) fn recall_grant(
        &self,
        vault: &Vault,
        context: &ProjectContext,
        action: &Action,
        hash: &str,
        now: Judgement,
    ) -> Result<SignedRuling, EngineError> {
        let Some((_, grant)) = decision_named(vault, hash)? else {
            return Ok(stale("that judge_state_hash names no grant", now));
        };
        // If the grant does not verify, the gate says why.
        if let Some(key) = self.judges_key(context)?
            && let Ok(claims) = grant.verify(&key, &action.digest()?, Timestamp::now())
        {
            if claims.effects != Effect::digest_of(&now.ruling.effects)? {
                return Ok(stale("what the action would do has changed since it was judged", now));
            }
            if now.ruling.decision > claims.verdict.decision() || now.is_policy_unavailable() {
                return Ok(stale(&format!("it is no longer allowed: {}", now.ruling.reason), now));
            }
            if context.remote_judge().is_none() && claims.policy != context.policy_digest(&action.actor) {
                return Ok(stale("the policy has changed since the action was judged", now));
            }
        }
        Ok(SignedRuling { judgement: now, grant: Some(grant) })
    }
}

fn stale(reason: &str, now: Judgement) -> SignedRuling {
    let reason = format!("{reason}; have the action judged again");
    SignedRuling {
        judgement: Judgement::policy_unavailable(RuleId::GrantStale, reason, now.ruling.effects),
        grant: None,
    }
}

impl PendingDecision {
    /// Says whether recording this opens or uses a ticket, for which the settings must be current.
    pub fn needs_person(&self) -> bool {
        self.signed.needs_person()
    }
}

impl SignedRuling {
    /// Says whether the action is held, and a person's approval would let it run.
    fn needs_person(&self) -> bool {
        self.judgement.ruling.decision == Decision::Hold && self.grant.is_some()
    }
}

/// Returns the decision that a state hash names, with its grant.
pub fn decision_named(vault: &Vault, hash: &str) -> Result<Option<(Receipt, Grant)>, EngineError> {
    let Some(id) = hash.get(..ID_LENGTH) else { return Ok(None) };
    let Some(receipt) = vault.receipt(id)? else { return Ok(None) };
    let Event::Decision { grant: Some(grant), .. } = receipt.event.clone() else { return Ok(None) };
    if state_hash(&receipt.id, &grant.digest()) != hash {
        return Ok(None);
    }
    Ok(Some((receipt, *grant)))
}

fn state_hash(receipt: &str, grant: &Digest) -> String {
    receipt.chars().chain(grant.as_str().chars()).take(STATE_HASH_LENGTH).collect()
}

impl RecordedDecision {
    /// Returns the ruling as it is recorded.
    pub fn ruling(&self) -> &Ruling {
        &self.signed.judgement.ruling
    }
}
