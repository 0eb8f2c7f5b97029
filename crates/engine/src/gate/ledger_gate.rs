//! The last two layers, the grant and the approval, in one transaction with the receipt.
//!
//! This runs where the ledger is. For a member of a team, that is on the team's server.

use std::borrow::Cow;
use std::path::PathBuf;

use aforge_core::{
    Claims, Decision, Event, Finding, Layer, LayerStatus, Operation, RecordedRequest, RuleId, Ruling, Tier, Verdict,
};
use aforge_vault::{OrderError, Share, Ticket, TicketStatus, VaultError, Writer};
use ed25519_dalek::VerifyingKey;
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::approval::{approval_layer, needs_lease, standing_ticket};
use super::cards::{self, Cards};
use super::{LayerResults, Proposal, Refusal};

pub(crate) struct LedgerGate<'a> {
    /// With no key, no grant passes.
    pub judge: Option<VerifyingKey>,
    pub models: &'a Cards,
    pub ticket_lifetime: SignedDuration,
}

/// A proposal, with what the machine that would run it has found.
#[derive(Serialize, Deserialize)]
pub(crate) struct LedgerGateRequest<'a> {
    pub proposal: Cow<'a, Proposal>,
    pub(super) aim: GateMode,
    pub(super) inspection: LayerResults,
    pub(super) project: Option<PathBuf>,
    pub(super) tier: Tier,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum GateMode {
    Run,
    Screen,
    Trial,
    /// Only asks whether a plan's approval covers it.
    Share,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum LedgerGateResponse {
    Recorded {
        run: String,
        tier: Tier,
        claims: Box<Claims>,
    },
    WouldPass(Option<Box<Ticket>>),
    Refused(Refusal),
    /// With no receipt, since it was only a question.
    Stopped,
}

impl LedgerGateRequest<'_> {
    pub(super) fn tier_for(&self, claims: &Claims) -> Tier {
        let operation = &self.proposal.action.operation;
        // A call to a sandboxed server, and a running command's connection, are contained by a sandbox that exists.
        let is_in_sandbox = match operation {
            Operation::Call(call) => !call.callee.folders.is_empty(),
            Operation::Connect { .. } => true,
            _ => false,
        };
        match self.aim {
            GateMode::Trial => Tier::Bubblewrap,
            _ if claims.rights.uncontained || (operation.is_delegated() && !is_in_sandbox) => Tier::Uncontained,
            _ => self.tier,
        }
    }
}

impl LedgerGate<'_> {
    pub(crate) fn cross(
        &self,
        writer: &Writer<'_>,
        crossing: &LedgerGateRequest<'_>,
        now: Timestamp,
    ) -> Result<LedgerGateResponse, VaultError> {
        let (proposal, mut inspection) = (&*crossing.proposal, crossing.inspection.clone());
        let carded = cards::objection_of_known(&proposal.action, &proposal.ruling.effects, self.models);
        if let Some(objection) = carded.filter(|objection| !inspection.objections.contains(objection)) {
            inspection.model_needs_person = true;
            inspection.overrule_model_layer(objection);
        }
        match crossing.aim {
            GateMode::Run | GateMode::Screen => self.pass(writer, crossing, inspection, now),
            GateMode::Share => {
                let share = proposal
                    .claims(self.judge.as_ref(), now)
                    .map(|claims| self.share_for(writer, proposal, claims, now));
                Ok(share
                    .transpose()?
                    .flatten()
                    .map_or(LedgerGateResponse::Stopped, |_| LedgerGateResponse::WouldPass(None)))
            }
            GateMode::Trial => {
                let claims = self.grant_layer(writer, crossing, now, &mut inspection)?;
                let Some(claims) = claims.filter(|_| inspection.objections.is_empty()) else {
                    return Ok(LedgerGateResponse::Stopped);
                };
                inspection.note(Layer::Approval, LayerStatus::NotApplicable, "all that it writes is thrown away");
                let request = RecordedRequest::new(&proposal.action, claims.project.clone(), &proposal.ruling)?;
                let run = writer.append(Event::Trial { request, gate: inspection.results })?.id;
                Ok(LedgerGateResponse::Recorded { run, tier: crossing.tier_for(claims), claims: claims.clone().into() })
            }
        }
    }

    fn pass(
        &self,
        writer: &Writer<'_>,
        crossing: &LedgerGateRequest<'_>,
        mut inspection: LayerResults,
        now: Timestamp,
    ) -> Result<LedgerGateResponse, VaultError> {
        let proposal = &*crossing.proposal;
        if let Some(objection) = cards::rate_objection(writer, &proposal.action, self.models, now)? {
            inspection.overrule_model_layer(objection);
        }
        let is_stopped = inspection.objections.iter().any(cards::is_final);
        let claims = self.grant_layer(writer, crossing, now, &mut inspection)?.filter(|_| !is_stopped);
        let needs_person =
            claims.is_some_and(|claims| inspection.model_needs_person || claims.verdict.decision() == Decision::Hold);
        let asked = claims.filter(|_| needs_person);
        let share = asked.map(|claims| self.share_for(writer, proposal, claims, now)).transpose()?.flatten();
        let asked = asked.filter(|_| share.is_none());
        let ticket = asked.map(|claims| standing_ticket(writer, claims, proposal, now, &mut inspection));
        let ticket = ticket.transpose()?.flatten();
        let passes = approval_layer(claims.is_some(), needs_person, (ticket.as_ref(), share.as_ref()), &mut inspection);
        if let Some(denied) = ticket.as_ref().filter(|ticket| ticket.status == TicketStatus::Denied) {
            writer.close_ticket(denied)?;
        }

        // The judge's own refusal explains itself better than the gate's echo of it.
        let judge_refused = proposal.grant.is_none() && proposal.ruling.decision != Decision::Allow;
        let objections = inspection.objections.into_iter().filter(|_| !judge_refused);
        let ruling = objections.fold(proposal.ruling.clone(), Ruling::with);
        let (request, gate) =
            (RecordedRequest::new(&proposal.action, crossing.project.clone(), &ruling)?, inspection.results);
        if let (true, Some(claims), Some(grant)) = (passes, claims, &proposal.grant) {
            if crossing.aim == GateMode::Screen {
                return Ok(LedgerGateResponse::WouldPass(ticket.map(Box::new)));
            }
            self.spend(writer, proposal, (claims, ticket.as_ref(), share.as_ref()), now)?;
            let (grant, tier) = (Box::new(grant.clone()), crossing.tier_for(claims));
            let (ticket, plan) = (ticket.map(|ticket| ticket.id), share.map(|share| share.plan));
            let order = proposal.order.as_ref().map(|ordered| ordered.id.clone());
            let run = writer.append(Event::Intent { request, gate, grant, tier, ticket, plan, order })?.id;
            return Ok(LedgerGateResponse::Recorded { run, tier, claims: claims.clone().into() });
        }
        let ticket = match (ticket, claims) {
            (None, Some(claims)) => {
                let expires = now.saturating_add(self.ticket_lifetime).unwrap_or(now);
                Some(writer.open_ticket(claims, request.clone(), proposal.preview.clone(), now, expires)?)
            }
            (ticket, _) => ticket,
        };
        let receipt = writer
            .append(Event::Refusal { request, gate, ticket: ticket.as_ref().map(|ticket| ticket.id.clone()) })?
            .id;
        Ok(LedgerGateResponse::Refused(Refusal { ruling, ticket: ticket.map(Box::new), receipt: Some(receipt) }))
    }

    fn spend(
        &self,
        writer: &Writer<'_>,
        proposal: &Proposal,
        (claims, ticket, share): (&Claims, Option<&Ticket>, Option<&Share>),
        now: Timestamp,
    ) -> Result<(), VaultError> {
        writer.spend(&claims.nonce, claims.expires, now)?;
        ticket.iter().try_for_each(|ticket| writer.use_approval(ticket))?;
        share.iter().try_for_each(|share| writer.spend_share(share, now))?;
        cards::rate_limit(&proposal.action, self.models)
            .map_or(Ok(()), |(model, _)| writer.count_model_call(model, now))
    }

    fn share_for(
        &self,
        writer: &Writer<'_>,
        proposal: &Proposal,
        claims: &Claims,
        now: Timestamp,
    ) -> Result<Option<Share>, VaultError> {
        let plan = proposal.plan.as_ref().filter(|_| !needs_lease(proposal));
        plan.zip(self.judge).map_or(Ok(None), |(plan, judge)| writer.share_of(plan, claims, &judge, now))
    }

    fn grant_layer<'p>(
        &self,
        writer: &Writer<'_>,
        crossing: &'p LedgerGateRequest<'_>,
        now: Timestamp,
        inspection: &mut LayerResults,
    ) -> Result<Option<&'p Claims>, VaultError> {
        let (proposal, digest) = (&*crossing.proposal, crossing.proposal.action.digest()?);
        let flaw = proposal.order.as_ref().map(|ordered| writer.flaw_of_order(ordered, &proposal.action, now));
        if let Some(flaw) = flaw.transpose()?.flatten() {
            let rule = if matches!(flaw, OrderError::Taken(_)) { RuleId::GateOrderTaken } else { RuleId::GateOrder };
            inspection.fail(Layer::Grant, Finding::new(Verdict::Void, rule, flaw.to_string()));
            return Ok(None);
        }
        let problem = match proposal
            .grant
            .as_ref()
            .map(|grant| grant.verify(self.judge.as_ref().ok_or(aforge_core::GrantError::Forged)?, &digest, now))
        {
            None => "the judge gave no grant".to_owned(),
            Some(Err(error)) => error.to_string(),
            Some(Ok(claims)) if claims.verdict == Verdict::Void => "the grant carries a denial".to_owned(),
            Some(Ok(claims)) if writer.is_spent(&claims.nonce)? => {
                "the grant has already been used; propose the action again".to_owned()
            }
            Some(Ok(claims)) if claims.project != crossing.project => {
                "the grant is for another project; propose the action again".to_owned()
            }
            Some(Ok(claims))
                if crossing.tier == Tier::Uncontained
                    && !claims.rights.uncontained
                    && !proposal.action.operation.is_delegated() =>
            {
                "the grant counts on a sandbox, and there is none; run `aforge doctor`".to_owned()
            }
            Some(Ok(claims)) => {
                inspection.note(
                    Layer::Grant,
                    LayerStatus::Pass,
                    format!("signed {} for this action, and unspent", claims.verdict),
                );
                return Ok(Some(claims));
            }
        };
        inspection.fail(Layer::Grant, Finding::new(Verdict::Void, RuleId::GateGrant, problem));
        Ok(None)
    }
}
