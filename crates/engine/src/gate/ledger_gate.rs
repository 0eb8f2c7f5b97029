//! The last two layers, the grant and the approval, in one transaction with the receipt.
//!
//! This runs where the ledger is. For a member of a team, that is on the team's server.

use std::borrow::Cow;
use std::path::PathBuf;

use aforge_core::{Claims, Decision, Event, Layer, LayerResult, LayerStatus, Operation, RecordedRequest, Ruling, Tier};
use aforge_vault::{Share, Ticket, TicketStatus, VaultError, Writer};
use ed25519_dalek::VerifyingKey;
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::approval::{Approval, approval_layer, needs_lease, valid_ticket};
use super::cards::{self, Cards};
use super::{LayerResults, Proposal, Refusal};

/// The half of the gate that needs the ledger. It checks and spends the grant and the approval.
pub(crate) struct LedgerGate<'a> {
    /// The judge's public key. With no key, no grant passes.
    pub judge: Option<VerifyingKey>,
    /// The governance card of each model that is known where the ledger is.
    pub models: &'a Cards,
    /// How long a new ticket stays valid.
    pub ticket_lifetime: SignedDuration,
}

/// A proposal, with what the machine that would run it has found.
#[derive(Serialize, Deserialize)]
pub(crate) struct LedgerGateRequest<'a> {
    /// The action and the judge's answer to it.
    pub proposal: Cow<'a, Proposal>,
    #[serde(rename = "aim")]
    pub(super) mode: GateMode,
    /// The results of the first two layers.
    #[serde(rename = "inspection")]
    pub(super) layers: LayerResults,
    pub(super) project: Option<PathBuf>,
    pub(super) tier: Tier,
}

/// What a request asks of the gate.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum GateMode {
    /// Decides, and spends the grant and the approval if the action passes.
    Run,
    /// Refuses as `Run` does, but spends and records nothing if the action would pass.
    #[serde(rename = "screen")]
    Preflight,
    /// Permits a throw-away run, which needs no approval.
    #[serde(rename = "trial")]
    Preview,
    /// Only asks whether a plan's approval covers the action.
    #[serde(rename = "share")]
    PlanCoverage,
}

/// The answer to a [`LedgerGateRequest`].
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum LedgerGateResponse {
    /// The action or its throw-away run may start, and `run` is the id of its receipt.
    Recorded { run: String, tier: Tier, claims: Box<Claims> },
    /// The action would pass, by this ticket if it needs one. Nothing was spent.
    WouldPass(Option<Box<Ticket>>),
    /// The action was held or denied, and the refusal is recorded.
    Refused(Refusal),
    /// The answer is no. There is no receipt, since the request was only a question.
    Stopped,
}

/// What a receipt says about a decision, and the ruling that the caller is given.
struct Record {
    ruling: Ruling,
    request: RecordedRequest,
    gate: Vec<LayerResult>,
}

impl LedgerGateRequest<'_> {
    /// Returns the kind of sandbox in which the action will really run.
    pub(super) fn tier_for(&self, claims: &Claims) -> Tier {
        if self.mode == GateMode::Preview {
            return Tier::Bubblewrap;
        }
        let operation = &self.proposal.action.operation;
        // A call to a sandboxed server, and a running command's connection, are contained by a sandbox that exists.
        let is_in_sandbox = match operation {
            Operation::Call(call) => !call.callee.folders.is_empty(),
            Operation::Connect { .. }
            | Operation::Disclose { .. }
            | Operation::Push { .. }
            | Operation::Open { .. } => true,
            _ => false,
        };
        if claims.rights.uncontained || (operation.is_delegated() && !is_in_sandbox) {
            return Tier::Uncontained;
        }
        self.tier
    }
}

impl LedgerGate<'_> {
    /// Answers a request within the transaction of `writer`.
    pub(crate) fn decide(
        &self,
        writer: &Writer<'_>,
        request: &LedgerGateRequest<'_>,
        now: Timestamp,
    ) -> Result<LedgerGateResponse, VaultError> {
        let proposal = &*request.proposal;
        let mut layers = request.layers.clone();
        if let Some(objection) = cards::objection_of_known(&proposal.action, &proposal.ruling.effects, self.models)
            && !layers.objections.contains(&objection)
        {
            layers.model_needs_person = true;
            layers.overrule_model_layer(objection);
        }
        match request.mode {
            GateMode::Run | GateMode::Preflight => self.pass(writer, request, layers, now),
            GateMode::PlanCoverage => self.check_plan_coverage(writer, proposal, now),
            GateMode::Preview => self.permit_preview(writer, request, layers, now),
        }
    }

    /// Decides whether the action may run. Every refusal returns early, and only the end records an intent.
    fn pass(
        &self,
        writer: &Writer<'_>,
        request: &LedgerGateRequest<'_>,
        mut layers: LayerResults,
        now: Timestamp,
    ) -> Result<LedgerGateResponse, VaultError> {
        let proposal = &*request.proposal;
        if let Some(objection) = cards::rate_objection(writer, &proposal.action, self.models, now)? {
            layers.overrule_model_layer(objection);
        }
        let is_stopped = layers.has_final_objection();

        // The grant layer runs even for an action that is stopped, because every layer's result goes into the receipt.
        let Some(granted) = self.grant_layer(writer, request, now, &mut layers)? else {
            return refuse_outright(writer, request, layers);
        };
        if is_stopped {
            return refuse_outright(writer, request, layers);
        }
        let claims = granted.claims;

        let approval = self.find_approval(writer, proposal, claims, now, &mut layers)?;
        if !approval_layer(&approval, &mut layers) {
            return self.refuse_with_ticket(writer, request, claims, approval.into_ticket(), layers, now);
        }

        let record = Record::new(request, layers)?;
        if request.mode == GateMode::Preflight {
            return Ok(LedgerGateResponse::WouldPass(approval.into_ticket()));
        }
        self.spend(writer, proposal, claims, &approval, now)?;
        let tier = request.tier_for(claims);
        let intent = writer.append(Event::Intent {
            request: record.request,
            gate: record.gate,
            grant: Box::new(granted.grant.clone()),
            tier,
            ticket: approval.ticket().map(|ticket| ticket.id.clone()),
            plan: approval.share().map(|share| share.plan.clone()),
            order: proposal.order.as_ref().map(|ordered| ordered.id.clone()),
        })?;
        Ok(LedgerGateResponse::Recorded { run: intent.id, tier, claims: claims.clone().into() })
    }

    /// Finds out whether the action needs a person, and what a person has said. A plan's approval comes
    /// before a ticket.
    fn find_approval(
        &self,
        writer: &Writer<'_>,
        proposal: &Proposal,
        claims: &Claims,
        now: Timestamp,
        layers: &mut LayerResults,
    ) -> Result<Approval, VaultError> {
        let needs_person = layers.model_needs_person || claims.verdict.decision() == Decision::Hold;
        if !needs_person {
            return Ok(Approval::NotNeeded);
        }
        if let Some(share) = self.share_for(writer, proposal, claims, now)? {
            return Ok(Approval::Plan(share));
        }
        if let Some(ticket) = valid_ticket(writer, claims, proposal, now, layers)? {
            return Ok(Approval::Ticket(Box::new(ticket)));
        }
        Ok(Approval::Missing)
    }

    /// Refuses an action that lacks only an approval. A denied ticket is closed, and a missing one is opened.
    fn refuse_with_ticket(
        &self,
        writer: &Writer<'_>,
        request: &LedgerGateRequest<'_>,
        claims: &Claims,
        ticket: Option<Box<Ticket>>,
        layers: LayerResults,
        now: Timestamp,
    ) -> Result<LedgerGateResponse, VaultError> {
        if let Some(ticket) = &ticket
            && ticket.status == TicketStatus::Denied
        {
            writer.close_ticket(ticket)?;
        }
        let record = Record::new(request, layers)?;
        if ticket.is_some() {
            return record.refuse(writer, ticket);
        }
        let expires = now.saturating_add(self.ticket_lifetime).unwrap_or(now);
        let preview = request.proposal.preview.clone();
        let opened = writer.open_ticket(claims, record.request.clone(), preview, now, expires)?;
        record.refuse(writer, Some(Box::new(opened)))
    }

    /// Uses up the grant and the approval, and counts a call to a model towards that model's limit.
    fn spend(
        &self,
        writer: &Writer<'_>,
        proposal: &Proposal,
        claims: &Claims,
        approval: &Approval,
        now: Timestamp,
    ) -> Result<(), VaultError> {
        writer.spend(&claims.nonce, claims.expires, now)?;
        if let Some(ticket) = approval.ticket() {
            writer.use_approval(ticket)?;
        }
        if let Some(share) = approval.share() {
            writer.spend_share(share, now)?;
        }
        if let Some((model, _)) = cards::rate_limit(&proposal.action, self.models) {
            writer.count_model_call(model, now)?;
        }
        Ok(())
    }

    fn check_plan_coverage(
        &self,
        writer: &Writer<'_>,
        proposal: &Proposal,
        now: Timestamp,
    ) -> Result<LedgerGateResponse, VaultError> {
        let Some(claims) = proposal.claims(self.judge.as_ref(), now) else {
            return Ok(LedgerGateResponse::Stopped);
        };
        if self.share_for(writer, proposal, claims, now)?.is_none() {
            return Ok(LedgerGateResponse::Stopped);
        }
        Ok(LedgerGateResponse::WouldPass(None))
    }

    fn permit_preview(
        &self,
        writer: &Writer<'_>,
        request: &LedgerGateRequest<'_>,
        mut layers: LayerResults,
        now: Timestamp,
    ) -> Result<LedgerGateResponse, VaultError> {
        let Some(granted) = self.grant_layer(writer, request, now, &mut layers)? else {
            return Ok(LedgerGateResponse::Stopped);
        };
        if !layers.objections.is_empty() {
            return Ok(LedgerGateResponse::Stopped);
        }
        layers.note(Layer::Approval, LayerStatus::NotApplicable, "all that it writes is thrown away");
        let proposal = &*request.proposal;
        let claims = granted.claims;
        let recorded = RecordedRequest::new(&proposal.action, claims.project.clone(), &proposal.ruling)?;
        let run = writer.append(Event::Trial { request: recorded, gate: layers.results })?.id;
        Ok(LedgerGateResponse::Recorded { run, tier: request.tier_for(claims), claims: claims.clone().into() })
    }

    /// Returns the part of a plan's approval that covers this step, if there is one.
    fn share_for(
        &self,
        writer: &Writer<'_>,
        proposal: &Proposal,
        claims: &Claims,
        now: Timestamp,
    ) -> Result<Option<Share>, VaultError> {
        let Some(plan) = &proposal.plan else {
            return Ok(None);
        };
        if needs_lease(proposal) {
            return Ok(None);
        }
        let Some(judge) = &self.judge else {
            return Ok(None);
        };
        writer.share_of(plan, claims, judge, now)
    }
}

/// Refuses an action that no approval could allow, so no ticket is opened.
fn refuse_outright(
    writer: &Writer<'_>,
    request: &LedgerGateRequest<'_>,
    mut layers: LayerResults,
) -> Result<LedgerGateResponse, VaultError> {
    layers.note(Layer::Approval, LayerStatus::NotApplicable, "no approval could allow this");
    Record::new(request, layers)?.refuse(writer, None)
}

impl Record {
    fn new(request: &LedgerGateRequest<'_>, layers: LayerResults) -> Result<Self, VaultError> {
        let proposal = &*request.proposal;
        let mut ruling = proposal.ruling.clone();
        // The judge's own refusal explains itself better than the gate's echo of it.
        let judge_refused = proposal.grant.is_none() && proposal.ruling.decision != Decision::Allow;
        if !judge_refused {
            for objection in layers.objections {
                ruling = ruling.with(objection);
            }
        }
        let recorded = RecordedRequest::new(&proposal.action, request.project.clone(), &ruling)?;
        Ok(Self { ruling, request: recorded, gate: layers.results })
    }

    /// Appends the receipt of a refusal.
    fn refuse(self, writer: &Writer<'_>, ticket: Option<Box<Ticket>>) -> Result<LedgerGateResponse, VaultError> {
        let ticket_id = ticket.as_ref().map(|ticket| ticket.id.clone());
        let receipt = writer.append(Event::Refusal { request: self.request, gate: self.gate, ticket: ticket_id })?;
        Ok(LedgerGateResponse::Refused(Refusal { ruling: self.ruling, ticket, receipt: Some(receipt.id) }))
    }
}
