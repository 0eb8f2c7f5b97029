//! The fourth layer: a person's approval, from a ticket, a lease or a plan.

use aforge_core::{Claims, Finding, Layer, LayerStatus, RuleId, Verdict};
use aforge_vault::{Share, Ticket, TicketStatus, VaultError, Writer};
use jiff::Timestamp;

use super::{LayerResults, Proposal};

pub(super) fn needs_lease(proposal: &Proposal) -> bool {
    proposal.ruling.findings.iter().any(|finding| finding.rule == RuleId::PlanLease)
}

/// Withdraws a ticket that no longer shows what would happen, or whose approval is not on the record.
pub(super) fn standing_ticket(
    writer: &Writer<'_>,
    claims: &Claims,
    proposal: &Proposal,
    now: Timestamp,
    inspection: &mut LayerResults,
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
    inspection.objections.push(Finding::new(Verdict::Hold, RuleId::GateStale, reason));
    writer.withdraw(&ticket, &format!("the gate, since {cause}")).map(|()| None)
}

/// Says whether the action may go on.
pub(super) fn approval_layer(
    is_granted: bool,
    needs_person: bool,
    (ticket, share): (Option<&Ticket>, Option<&Share>),
    inspection: &mut LayerResults,
) -> bool {
    let (status, evidence) = match ticket.map(|ticket| (ticket.status, &ticket.id)) {
        _ if !is_granted => (LayerStatus::NotApplicable, "no approval could allow this".to_owned()),
        _ if !needs_person => (LayerStatus::Pass, "it needs no person".to_owned()),
        _ if let Some(share) = share => (LayerStatus::Pass, format!("its plan's ticket {} was approved", share.ticket)),
        Some((TicketStatus::Approved, id)) => (LayerStatus::Pass, format!("ticket {id} was approved")),
        Some((TicketStatus::Leased, id)) => (LayerStatus::Pass, format!("lease {id} covers it")),
        Some((TicketStatus::Denied, id)) => {
            inspection.fail(
                Layer::Approval,
                Finding::new(Verdict::Void, RuleId::GateApproval, format!("a person denied ticket {id}")),
            );
            return false;
        }
        _ => (LayerStatus::Fail, "no person has approved it".to_owned()),
    };
    inspection.note(Layer::Approval, status, evidence);
    status == LayerStatus::Pass
}
