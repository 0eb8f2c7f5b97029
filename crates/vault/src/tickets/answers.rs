//! How a ticket is settled: by a person, by the clock, or by being withdrawn. Each way is one transaction with its receipt.

use std::collections::BTreeSet;

use aforge_core::{Claims, Digest, Event};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Approval, Ticket, TicketStatus, select};
use crate::{Durability, News, Query, Vault, VaultError, Writer, cells};

const EXPIRED: &str = "status = 'open' AND expires <= ?1";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    Approve,
    LeaseUntil(Timestamp),
    /// Also takes back a lease, or an approval that is not yet used.
    Deny,
}

#[derive(Debug, Clone)]
pub struct Approver {
    /// Such as `uid:1000`, `telegram:42` or `actor:ana`. No two approvals of a ticket have the same.
    pub id: String,
    /// For people to read, with the channel.
    pub name: String,
}

#[derive(Debug, thiserror::Error)]
pub enum TicketError {
    #[error(
        "there is no ticket {0}; `aforge holds` lists the open ones with their ids, and a denied action never has one"
    )]
    Missing(String),
    #[error("more than one ticket begins with {0}; give more of the id")]
    Ambiguous(String),
    #[error("ticket {id} expired at {at:.0}, which denies it; run the command again for a new ticket")]
    Expired { id: String, at: Timestamp },
    #[error("ticket {id} is already {status}; `aforge log` shows who answered, and `aforge holds` what still waits")]
    Answered { id: String, status: TicketStatus },
    #[error("{by} has already approved ticket {id}; it needs a second, different person")]
    SameApprover { id: String, by: String },
    #[error("{0} proposed this, so someone else must approve it")]
    OwnTicket(String),
    #[error(transparent)]
    Vault(#[from] VaultError),
}

impl Vault {
    /// Of answers that race, the first counts and the rest are errors.
    pub fn answer(
        &mut self,
        id: &str,
        answer: Answer,
        approver: &Approver,
        now: Timestamp,
    ) -> Result<Ticket, TicketError> {
        self.deny_expired(now)?;
        self.write(Durability::Now, |writer| {
            let mut ticket = writer.ticket(id)?.ok_or(TicketError::Missing(id.into()))?;
            let (id, by) = (ticket.id.clone(), approver.name.clone());
            let news = match (ticket.status, answer) {
                _ if ticket.has_lapsed(now) => return Err(TicketError::Expired { id, at: ticket.expires }),
                (TicketStatus::Open, Answer::Approve) => writer.approve(&mut ticket, approver, None)?,
                (TicketStatus::Open, Answer::LeaseUntil(until)) => {
                    writer.approve(&mut ticket, approver, Some(until))?
                }
                (TicketStatus::Open | TicketStatus::Approved, Answer::Deny) => {
                    ticket.status = TicketStatus::Denied;
                    writer.append(Event::Deny { ticket: id, by }).map(|_| News::Denied)?
                }
                (TicketStatus::Leased, Answer::Deny) => {
                    ticket.status = TicketStatus::Closed;
                    writer.append(Event::Revoke { ticket: id, by }).map(|_| News::Revoked)?
                }
                (status, _) => return Err(TicketError::Answered { id, status }),
            };
            writer.store_ticket(&ticket)?;
            Ok(writer.announce(&ticket, news, Some(&approver.name)).map(|()| ticket)?)
        })
    }

    pub fn ticket_starting_with(&self, prefix: &str) -> Result<Ticket, TicketError> {
        let prefix = prefix.trim().to_lowercase();
        let mut found = select(&self.database, "?1 != '' AND id >= ?1 AND id < ?1 || '~'", cells![&prefix])?;
        match found.pop() {
            Some(_) if !found.is_empty() => Err(TicketError::Ambiguous(prefix)),
            only => only.ok_or(TicketError::Missing(prefix)),
        }
    }

    /// Writes only if there is any such ticket.
    pub fn deny_expired(&mut self, now: Timestamp) -> Result<(), VaultError> {
        match self.team.is_some() || select(&self.database, EXPIRED, cells![now.as_millisecond()])?.is_empty() {
            true => Ok(()),
            false => self.write(Durability::Now, |writer| writer.deny_expired(now)),
        }
    }
}

impl Writer<'_> {
    fn approve(&self, ticket: &mut Ticket, approver: &Approver, until: Option<Timestamp>) -> Result<News, TicketError> {
        if let Some(earlier) = ticket.approvals.iter().find(|earlier| earlier.approver == approver.id) {
            return Err(TicketError::SameApprover { id: ticket.id.clone(), by: earlier.by.clone() });
        }
        let (by, approver) = (approver.name.clone(), approver.id.clone());
        let receipt = self.append(Event::Approve {
            ticket: ticket.id.clone(),
            by: by.clone(),
            until,
            approver: approver.clone(),
            subject: Some(if until.is_some() { &ticket.lease } else { &ticket.subject }.clone()),
            preview: Some(Digest::of_json(&ticket.preview).map_err(VaultError::from)?),
        })?;
        ticket.approvals.push(Approval { approver, by, receipt: receipt.id, until });
        if ticket.needs_two && ticket.approvals.len() < 2 {
            return Ok(News::HalfApproved);
        }
        // It gets the least that either of them gave.
        match ticket.approvals.iter().map(|approval| approval.until).min().flatten() {
            Some(until) => (ticket.status, ticket.expires) = (TicketStatus::Leased, until),
            None => ticket.status = TicketStatus::Approved,
        }
        Ok(News::Approved)
    }

    /// Whether the ledger holds enough signed approvals, by different people, of just what the grant is for.
    pub fn is_approved(&self, ticket: &Ticket, claims: &Claims, now: Timestamp) -> Result<bool, VaultError> {
        let mut approvers = BTreeSet::new();
        for approval in &ticket.approvals {
            let Some(receipt) = self.signed_receipt(&approval.receipt)? else { continue };
            let Event::Approve { ticket: id, approver, subject, until, .. } = receipt.event else { continue };
            let covers = match until {
                Some(until) => now < until && subject.as_ref() == Some(&claims.lease),
                None => ticket.status == TicketStatus::Approved && subject.as_ref() == Some(&claims.subject),
            };
            if covers && id == ticket.id {
                approvers.insert(approver);
            }
        }
        Ok(approvers.len() >= claims.approvers())
    }

    pub(super) fn deny_expired(&self, now: Timestamp) -> Result<(), VaultError> {
        let expired = select(self.database, EXPIRED, cells![now.as_millisecond()])?;
        expired.iter().try_for_each(|ticket| self.end(ticket, TicketStatus::Expired, News::Expired, "its expiry"))
    }

    /// Closes a ticket that nobody should answer or use any more.
    pub fn withdraw(&self, ticket: &Ticket, by: &str) -> Result<(), VaultError> {
        match self.team {
            Some(team) => team.ask(Query::Withdraw(ticket.id.clone(), by.to_owned())),
            None => self.end(ticket, TicketStatus::Closed, News::Withdrawn, by),
        }
    }

    fn end(&self, ticket: &Ticket, status: TicketStatus, news: News, by: &str) -> Result<(), VaultError> {
        self.store_ticket(&Ticket { status, ..ticket.clone() })?;
        self.append(Event::Deny { ticket: ticket.id.clone(), by: by.to_owned() })?;
        self.announce(ticket, news, Some(by))
    }
}
