//! How a ticket is settled: by a person, by the clock, or by being withdrawn.
//!
//! Each change is stored in one transaction with its receipt.

use std::collections::BTreeSet;

use aforge_core::{Claims, Digest, Event};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Approval, Ticket, TicketStatus, select};
use crate::{Durability, News, Query, Vault, VaultError, Writer, cells};

const EXPIRED: &str = "status = 'open' AND expires <= ?1";

/// A person's answer to a ticket.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    Approve,
    LeaseUntil(Timestamp),
    /// Denying also takes back a lease, or an approval that has not been used yet.
    Deny,
}

/// The person who answers a ticket.
#[derive(Debug, Clone)]
pub struct Approver {
    /// An identity such as `uid:1000`, `telegram:42` or `actor:ana`. No two approvals of one ticket share an id.
    pub id: String,
    /// The person's name and the channel that they used, for people to read.
    pub name: String,
}

/// The reason why a ticket could not be found or answered.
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
    #[error(
        "ticket {id} needs a second, different person, and the key of {actor} was made by the user who answers at the terminal; if it is someone else's, name them apart under [approvers]"
    )]
    KeyOfSameUser { id: String, actor: String },
    #[error("{0} proposed this, so someone else must approve it")]
    OwnTicket(String),
    #[error(transparent)]
    Vault(#[from] VaultError),
}

impl Vault {
    /// Records a person's answer, and returns the ticket as it then is. If answers race, the first counts and the rest
    /// are errors.
    pub fn answer(
        &mut self,
        id: &str,
        answer: Answer,
        approver: &Approver,
        now: Timestamp,
    ) -> Result<Ticket, TicketError> {
        self.deny_expired(now)?;
        self.write(Durability::Now, |writer| {
            let Some(mut ticket) = writer.ticket(id)? else {
                return Err(TicketError::Missing(id.into()));
            };
            if ticket.has_lapsed(now) {
                return Err(TicketError::Expired { id: ticket.id, at: ticket.expires });
            }
            let news = writer.apply_answer(&mut ticket, answer, approver)?;
            writer.store_ticket(&ticket)?;
            writer.queue_notice(&ticket, news, Some(&approver.name))?;
            Ok(ticket)
        })
    }

    /// Returns the one ticket whose id begins with `prefix`, ignoring case and surrounding space.
    pub fn ticket_starting_with(&self, prefix: &str) -> Result<Ticket, TicketError> {
        let prefix = prefix.trim().to_lowercase();
        let mut found = select(&self.database, "?1 != '' AND id >= ?1 AND id < ?1 || '~'", cells![&prefix])?;
        if found.len() > 1 {
            return Err(TicketError::Ambiguous(prefix));
        }
        found.pop().ok_or(TicketError::Missing(prefix))
    }

    /// Records a denial for each open ticket whose time has run out. The write lock is taken only if there is one.
    pub fn deny_expired(&mut self, now: Timestamp) -> Result<(), VaultError> {
        if self.team.is_some() {
            return Ok(());
        }
        if select(&self.database, EXPIRED, cells![now.as_millisecond()])?.is_empty() {
            return Ok(());
        }
        self.write(Durability::Now, |writer| writer.deny_expired(now))
    }
}

impl Writer<'_> {
    /// Appends the answer's receipt and changes `ticket`, which the caller then stores.
    fn apply_answer(&self, ticket: &mut Ticket, answer: Answer, approver: &Approver) -> Result<News, TicketError> {
        match (ticket.status, answer) {
            (TicketStatus::Open, Answer::Approve) => self.approve(ticket, approver, None),
            (TicketStatus::Open, Answer::LeaseUntil(until)) => self.approve(ticket, approver, Some(until)),
            (TicketStatus::Open | TicketStatus::Approved, Answer::Deny) => {
                ticket.status = TicketStatus::Denied;
                self.append(Event::Deny { ticket: ticket.id.clone(), by: approver.name.clone() })?;
                Ok(News::Denied)
            }
            (TicketStatus::Leased, Answer::Deny) => {
                ticket.status = TicketStatus::Closed;
                self.append(Event::Revoke { ticket: ticket.id.clone(), by: approver.name.clone() })?;
                Ok(News::Revoked)
            }
            (status, _) => Err(TicketError::Answered { id: ticket.id.clone(), status }),
        }
    }

    fn approve(&self, ticket: &mut Ticket, approver: &Approver, until: Option<Timestamp>) -> Result<News, TicketError> {
        if let Some(earlier) = ticket.approvals.iter().find(|earlier| earlier.approver == approver.id) {
            return Err(TicketError::SameApprover { id: ticket.id.clone(), by: earlier.by.clone() });
        }
        let subject = if until.is_some() { &ticket.lease } else { &ticket.subject };
        let preview = Digest::of_json(&ticket.preview).map_err(VaultError::from)?;
        let receipt = self.append(Event::Approve {
            ticket: ticket.id.clone(),
            by: approver.name.clone(),
            until,
            approver: approver.id.clone(),
            subject: Some(subject.clone()),
            preview: Some(preview),
        })?;
        ticket.approvals.push(Approval {
            approver: approver.id.clone(),
            by: approver.name.clone(),
            receipt: receipt.id,
            until,
        });
        if ticket.needs_two && ticket.approvals.len() < 2 {
            return Ok(News::HalfApproved);
        }
        // The ticket gets the least that any approver gave. `None`, which is a single run, sorts before every lease.
        let shortest_lease = ticket.approvals.iter().map(|approval| approval.until).min().flatten();
        if let Some(until) = shortest_lease {
            ticket.status = TicketStatus::Leased;
            ticket.expires = until;
        } else {
            ticket.status = TicketStatus::Approved;
        }
        Ok(News::Approved)
    }

    /// Returns whether the ledger holds enough signed approvals, by different people, of exactly what the grant is for.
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

    /// Records a denial for each open ticket whose time has run out.
    pub(super) fn deny_expired(&self, now: Timestamp) -> Result<(), VaultError> {
        let expired = select(self.database, EXPIRED, cells![now.as_millisecond()])?;
        for ticket in &expired {
            self.end_with_denial(ticket, TicketStatus::Expired, News::Expired, "its expiry")?;
        }
        Ok(())
    }

    /// Closes a ticket that nobody should answer or use any more.
    pub fn withdraw(&self, ticket: &Ticket, by: &str) -> Result<(), VaultError> {
        match self.team {
            Some(team) => team.ask(Query::Withdraw(ticket.id.clone(), by.to_owned())),
            None => self.end_with_denial(ticket, TicketStatus::Closed, News::Withdrawn, by),
        }
    }

    fn end_with_denial(&self, ticket: &Ticket, status: TicketStatus, news: News, by: &str) -> Result<(), VaultError> {
        self.store_ticket(&Ticket { status, ..ticket.clone() })?;
        self.append(Event::Deny { ticket: ticket.id.clone(), by: by.to_owned() })?;
        self.queue_notice(ticket, news, Some(by))
    }
}
