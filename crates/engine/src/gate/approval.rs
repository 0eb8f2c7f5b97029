//! The fourth layer: a person's approval, from a ticket, a lease or a plan.

use aforge_core::{Claims, Finding, Layer, LayerStatus, RuleId, Verdict};
use aforge_vault::{Share, Ticket, TicketStatus, VaultError, Writer};
use jiff::Timestamp;

use super::{LayerResults, Proposal};

/// Whether an action needs a person, and what a person has said about it.
pub(super) enum Approval {
    /// The action needs no person.
    NotNeeded,
    /// The approval of the action's plan covers this step.
    Plan(Share),
    /// The action has a ticket, which may be open, approved, leased or denied.
    Ticket(Box<Ticket>),
    /// The action needs a person, and has no ticket.
    Missing,
}

impl Approval {
    pub(super) fn ticket(&self) -> Option<&Ticket> {
        match self {
            Self::Ticket(ticket) => Some(ticket),
            _ => None,
        }
    }

    pub(super) fn into_ticket(self) -> Option<Box<Ticket>> {
        match self {
            Self::Ticket(ticket) => Some(ticket),
            _ => None,
        }
    }

    pub(super) fn share(&self) -> Option<&Share> {
        match self {
            Self::Plan(share) => Some(share),
            _ => None,
        }
    }
}

/// Returns whether the policy accepts only a lease for the action, and no single approval.
pub(super) fn needs_lease(proposal: &Proposal) -> bool {
    proposal.ruling.findings.iter().any(|finding| finding.rule == RuleId::PlanLease)
}

/// Returns the action's live ticket. A ticket that no longer shows what would happen, or whose approval is not on the
/// record, is withdrawn instead.
pub(super) fn valid_ticket(
    writer: &Writer<'_>,
    claims: &Claims,
    proposal: &Proposal,
    now: Timestamp,
    layers: &mut LayerResults,
) -> Result<Option<Ticket>, VaultError> {
    let Some(ticket) = writer.live_ticket(claims, now)? else { return Ok(None) };
    let cause = match ticket.status {
        TicketStatus::Open | TicketStatus::Approved if ticket.preview.state != proposal.preview.state => {
            "what it would change is no longer as in its preview"
        }
        TicketStatus::Approved if needs_lease(proposal) => "this takes a lease; approve it with --for",
        TicketStatus::Open if claims.needs_two && !ticket.needs_two => "the policy now asks for two approvers",
        TicketStatus::Approved | TicketStatus::Leased if !writer.is_approved(&ticket, claims, now)? => {
            "the ledger does not hold the signed approvals that it needs"
        }
        _ => return Ok(Some(ticket)),
    };
    let reason = format!("ticket {} is withdrawn, since {cause}", ticket.id);
    layers.objections.push(Finding::new(Verdict::Hold, RuleId::GateStale, reason));
    tracing::debug!(cause, "a ticket is withdrawn");
    writer.withdraw(&ticket, &format!("the gate, since {cause}"))?;
    Ok(None)
}

/// Adds the result of the fourth layer to `layers`, and returns whether the action may go on.
#[must_use]
pub(super) fn approval_layer(approval: &Approval, layers: &mut LayerResults) -> bool {
    let evidence = match approval {
        Approval::NotNeeded => "it needs no person".to_owned(),
        Approval::Plan(share) => format!("its plan's ticket {} was approved", share.ticket),
        Approval::Ticket(ticket) if ticket.status == TicketStatus::Approved => {
            format!("ticket {} was approved", ticket.id)
        }
        Approval::Ticket(ticket) if ticket.status == TicketStatus::Leased => format!("lease {} covers it", ticket.id),
        Approval::Ticket(ticket) if ticket.status == TicketStatus::Denied => {
            let reason = format!("a person denied ticket {}", ticket.id);
            layers.fail(Layer::Approval, Finding::new(Verdict::Void, RuleId::GateApproval, reason));
            return false;
        }
        Approval::Ticket(_) | Approval::Missing => {
            layers.note(Layer::Approval, LayerStatus::Fail, "no person has approved it");
            return false;
        }
    };
    layers.note(Layer::Approval, LayerStatus::Pass, evidence);
    true
}
