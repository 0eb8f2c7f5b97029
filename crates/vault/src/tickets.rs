//! Held actions that wait for a person.
//!
//! A ticket is answered once, and its answer is used once unless it is a lease. Past its expiry it counts for nothing, approved or not.

use aforge_core::{Claims, Digest, Event, Request, Rights};
use jiff::Timestamp;
use rusqlite::{Connection, Params};
use serde::{Deserialize, Serialize};
use strum::{Display, IntoStaticStr};

use crate::store::new_id;
use crate::{Durability, Vault, VaultError, Writer};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ticket {
    pub id: String,
    pub status: TicketStatus,
    pub created: Timestamp,
    pub expires: Timestamp,
    pub subject: Digest,
    /// What it would cover as a lease.
    pub lease: Digest,
    #[serde(flatten)]
    pub request: Request,
    /// What the action gets if it is approved.
    pub rights: Rights,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, Display, IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum TicketStatus {
    Open,
    Approved,
    /// Approved for any number of runs, until it expires or is revoked.
    Leased,
    Denied,
    /// The answer has reached the action.
    Closed,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Answer {
    Approve,
    LeaseUntil(Timestamp),
    /// Also takes back a lease, or an approval that is not yet used.
    Deny,
}

#[derive(Debug, thiserror::Error)]
pub enum TicketError {
    #[error("there is no ticket {0}; `aforge holds` lists the open ones, and a denied action never has one")]
    Missing(String),
    #[error("more than one ticket begins with {0}; give more of the id")]
    Ambiguous(String),
    #[error("ticket {id} expired at {at:.0}; run the command again for a new ticket")]
    Expired { id: String, at: Timestamp },
    #[error("ticket {id} is already {status}; run the command again for a new ticket")]
    Answered { id: String, status: TicketStatus },
    #[error(transparent)]
    Vault(#[from] VaultError),
}

impl Writer<'_> {
    /// The lease that covers a grant, or else the ticket that is waiting, or answered and unused, for its subject.
    pub fn live_ticket(&self, claims: &Claims, now: Timestamp) -> Result<Option<Ticket>, VaultError> {
        let filter = "subject IN (?1, ?2) AND status != 'closed' AND expires > ?3";
        let tickets =
            select(&self.transaction, filter, (claims.subject.as_str(), claims.lease.as_str(), now.as_millisecond()))?;
        Ok(tickets.into_iter().max_by_key(|ticket| ticket.status == TicketStatus::Leased))
    }

    pub fn open_ticket(
        &self,
        claims: &Claims,
        request: Request,
        (created, expires): (Timestamp, Timestamp),
    ) -> Result<Ticket, VaultError> {
        let Claims { subject, lease, rights, .. } = claims.clone();
        let ticket =
            Ticket { id: new_id()?, status: TicketStatus::Open, created, expires, subject, lease, request, rights };
        self.store_ticket(&ticket)?;
        Ok(ticket)
    }

    /// A lease is not used up.
    pub fn use_approval(&self, ticket: &Ticket) -> Result<(), VaultError> {
        if ticket.status == TicketStatus::Approved { self.close_ticket(ticket) } else { Ok(()) }
    }

    pub fn close_ticket(&self, ticket: &Ticket) -> Result<(), VaultError> {
        self.store_ticket(&Ticket { status: TicketStatus::Closed, ..ticket.clone() })
    }

    fn store_ticket(&self, ticket: &Ticket) -> Result<(), VaultError> {
        let status: &str = ticket.status.into();
        let expires = ticket.expires.as_millisecond();
        let subject = if ticket.status == TicketStatus::Leased { &ticket.lease } else { &ticket.subject };
        let row = (&ticket.id, subject.as_str(), status, expires, serde_json::to_string(ticket)?);
        self.transaction.execute("INSERT OR REPLACE INTO tickets VALUES (?1, ?2, ?3, ?4, ?5)", row)?;
        Ok(())
    }
}

impl Vault {
    pub fn open_tickets(&self, now: Timestamp) -> Result<Vec<Ticket>, VaultError> {
        select(&self.connection, "status = 'open' AND expires > ?1", [now.as_millisecond()])
    }

    /// The newest `most`, whatever their state.
    pub fn tickets(&self, most: u32) -> Result<Vec<Ticket>, VaultError> {
        select(&self.connection, "id IN (SELECT id FROM tickets ORDER BY expires DESC LIMIT ?1)", [most])
    }

    pub fn ticket(&self, id: &str) -> Result<Option<Ticket>, VaultError> {
        Ok(select(&self.connection, "id = ?1", [id])?.pop())
    }

    pub fn leases(&self, now: Timestamp) -> Result<Vec<Ticket>, VaultError> {
        select(&self.connection, "status = 'leased' AND expires > ?1", [now.as_millisecond()])
    }

    pub fn is_waiting(&self, id: &str, now: Timestamp) -> Result<bool, VaultError> {
        let filter = "id = ?1 AND status = 'open' AND expires > ?2";
        Ok(!select(&self.connection, filter, (id, now.as_millisecond()))?.is_empty())
    }

    /// Stores a person's answer together with its receipt.
    pub fn answer(&mut self, prefix: &str, answer: Answer, by: &str, now: Timestamp) -> Result<Ticket, TicketError> {
        self.write(Durability::Now, |writer| {
            let mut found = select(&writer.transaction, "?1 != '' AND id >= ?1 AND id < ?1 || '~'", [prefix])?;
            let mut ticket = found.pop().ok_or_else(|| TicketError::Missing(prefix.to_owned()))?;
            if !found.is_empty() {
                return Err(TicketError::Ambiguous(prefix.to_owned()));
            }
            let (id, by) = (ticket.id.clone(), by.to_owned());
            let (status, event) = match (ticket.status, answer) {
                (TicketStatus::Open, Answer::Approve) => {
                    (TicketStatus::Approved, Event::Approve { ticket: id, by, until: None })
                }
                (TicketStatus::Open, Answer::LeaseUntil(until)) => {
                    (TicketStatus::Leased, Event::Approve { ticket: id, by, until: Some(until) })
                }
                (TicketStatus::Open | TicketStatus::Approved, Answer::Deny) => {
                    (TicketStatus::Denied, Event::Deny { ticket: id, by })
                }
                (TicketStatus::Leased, Answer::Deny) => (TicketStatus::Closed, Event::Revoke { ticket: id, by }),
                (status, _) => return Err(TicketError::Answered { id, status }),
            };
            if ticket.expires <= now {
                return Err(TicketError::Expired { id: ticket.id, at: ticket.expires });
            }
            ticket.status = status;
            if let Answer::LeaseUntil(until) = answer {
                ticket.expires = until;
            }
            writer.store_ticket(&ticket)?;
            writer.append(event)?;
            Ok(ticket)
        })
    }
}

fn select(connection: &Connection, filter: &str, params: impl Params) -> Result<Vec<Ticket>, VaultError> {
    let mut query =
        connection.prepare_cached(&format!("SELECT ticket FROM tickets WHERE {filter} ORDER BY expires"))?;
    let rows = query.query_map(params, |row| row.get::<_, String>(0))?;
    rows.map(|json| Ok(serde_json::from_str(&json?)?)).collect()
}
