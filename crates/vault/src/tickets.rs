//! Held actions that wait for a person.
//!
//! A ticket is answered once, and its answer is used once unless it is a lease. Past its expiry it counts for nothing,
//! approved or not. The gate believes an approval only if the ledger holds it, signed.

mod answers;

use aforge_core::{Claims, Digest, Effect, EffectKind, Preview, RecordedRequest, Rights};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use strum::{Display, IntoStaticStr};

pub use self::answers::{Answer, Approver, TicketError};
use crate::store::new_id;
use crate::{Cell, Database, News, Query, Vault, VaultError, Writer, cells};

/// A held action, and what people have answered about it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ticket {
    pub id: String,
    pub status: TicketStatus,
    pub created: Timestamp,
    pub expires: Timestamp,
    /// The digest of exactly what a single approval covers.
    pub subject: Digest,
    /// The digest of what the ticket covers if it is approved as a lease.
    pub lease: Digest,
    #[serde(flatten)]
    pub request: RecordedRequest,
    /// The rights that the action gets if it is approved.
    pub rights: Rights,
    #[serde(default)]
    pub preview: Preview,
    /// Two different people must approve the action.
    #[serde(default)]
    pub needs_two: bool,
    #[serde(default)]
    pub approvals: Vec<Approval>,
}

/// One person's approval of a ticket. Only the signed receipt that it names is believed.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Approval {
    /// The approver's [`Approver::id`].
    pub approver: String,
    /// The approver's name, for people to read.
    pub by: String,
    /// The id of the receipt that records the approval.
    pub receipt: String,
    /// The end of the lease, or `None` if the approval is for one run.
    pub until: Option<Timestamp>,
}

/// The stage that a ticket has reached.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, Display, IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum TicketStatus {
    Open,
    Approved,
    /// The action is approved for any number of runs, until the lease expires or is revoked.
    Leased,
    Denied,
    /// Nobody answered in time, which is a denial.
    Expired,
    /// The answer has reached the action.
    Closed,
}

impl Ticket {
    /// Returns whether the ticket asks only that secret variables be given to a project's code, whatever the command.
    pub fn gives_variables(&self) -> bool {
        let effects = &self.request.ruling.effects;
        let is_variable = |effect: &Effect| effect.kind == EffectKind::ReadSecret && effect.target.starts_with('$');
        self.request.tool.is_none() && !effects.is_empty() && effects.iter().all(is_variable)
    }

    /// Returns whether the ticket's time has run out unused, whether or not that is on the record yet.
    pub(crate) fn has_lapsed(&self, now: Timestamp) -> bool {
        self.expires <= now && !matches!(self.status, TicketStatus::Denied | TicketStatus::Closed)
    }
}

/// Returns the lease that covers a grant, or else the ticket for its subject that is waiting, or answered and unused.
fn find_live(database: &Database, claims: &Claims, now: Timestamp) -> Result<Option<Ticket>, VaultError> {
    let filter = "subject IN (?1, ?2) AND status NOT IN ('closed', 'expired') AND expires > ?3";
    let tickets =
        select(database, filter, cells![claims.subject.as_str(), claims.lease.as_str(), now.as_millisecond()])?;
    Ok(tickets.into_iter().max_by_key(|ticket| ticket.status == TicketStatus::Leased))
}

impl Writer<'_> {
    /// Denies the tickets that have expired, and then returns the lease or the unused ticket that matches `claims`.
    pub fn live_ticket(&self, claims: &Claims, now: Timestamp) -> Result<Option<Ticket>, VaultError> {
        self.deny_expired(now)?;
        find_live(self.database, claims, now)
    }

    /// Opens a ticket for a held action, and queues a notice for the approval channels.
    pub fn open_ticket(
        &self,
        claims: &Claims,
        request: RecordedRequest,
        preview: Preview,
        now: Timestamp,
        expires: Timestamp,
    ) -> Result<Ticket, VaultError> {
        let Claims { subject, lease, rights, needs_two, .. } = claims.clone();
        let ticket = Ticket {
            id: new_id()?,
            status: TicketStatus::Open,
            created: now,
            expires,
            subject,
            lease,
            request,
            rights,
            preview,
            needs_two,
            approvals: Vec::new(),
        };
        self.store_ticket(&ticket)?;
        self.queue_notice(&ticket, News::Held, None)?;
        Ok(ticket)
    }

    /// Closes a ticket that is approved for one run. Any other ticket is left as it is, so a lease is not used up.
    pub fn use_approval(&self, ticket: &Ticket) -> Result<(), VaultError> {
        if ticket.status != TicketStatus::Approved {
            return Ok(());
        }
        match self.team {
            Some(team) => team.ask(Query::UseApproval(ticket.id.clone())),
            None => self.close_ticket(ticket),
        }
    }

    /// Returns the ticket with exactly this id from this vault's own database.
    pub(crate) fn ticket(&self, id: &str) -> Result<Option<Ticket>, VaultError> {
        Ok(select(self.database, "id = ?1", cells![id])?.pop())
    }

    /// Marks a ticket as closed, with no receipt and no notice.
    pub fn close_ticket(&self, ticket: &Ticket) -> Result<(), VaultError> {
        self.store_ticket(&Ticket { status: TicketStatus::Closed, ..ticket.clone() })
    }

    fn store_ticket(&self, ticket: &Ticket) -> Result<(), VaultError> {
        let status: &str = ticket.status.into();
        let expires = ticket.expires.as_millisecond();
        let subject = if ticket.status == TicketStatus::Leased { &ticket.lease } else { &ticket.subject };
        let sql = "INSERT INTO tickets VALUES (?1, ?2, ?3, ?4, ?5)
            ON CONFLICT (id) DO UPDATE SET subject = ?2, status = ?3, expires = ?4, ticket = ?5";
        self.database
            .execute(sql, cells![&ticket.id, subject.as_str(), status, expires, &serde_json::to_string(ticket)?])
    }
}

impl Vault {
    /// Returns the lease that covers `claims`, or else their ticket that is waiting, or answered and unused.
    pub fn live_ticket(&self, claims: &Claims, now: Timestamp) -> Result<Option<Ticket>, VaultError> {
        match &self.team {
            Some(team) => team.ask(Query::LiveTicket(claims.clone().into())),
            None => find_live(&self.database, claims, now),
        }
    }

    /// Returns the tickets that are waiting for an answer, in the order in which they expire.
    pub fn open_tickets(&self, now: Timestamp) -> Result<Vec<Ticket>, VaultError> {
        match &self.team {
            Some(team) => team.ask(Query::OpenTickets),
            None => select(&self.database, "status = 'open' AND expires > ?1", cells![now.as_millisecond()]),
        }
    }

    /// Returns the `max` tickets that expire last, whatever their status.
    pub fn tickets(&self, max: u32) -> Result<Vec<Ticket>, VaultError> {
        self.insist_on_own_ledger()?;
        select(&self.database, "id IN (SELECT id FROM tickets ORDER BY expires DESC LIMIT ?1)", cells![i64::from(max)])
    }

    /// Returns the ticket with exactly this id.
    pub fn ticket(&self, id: &str) -> Result<Option<Ticket>, VaultError> {
        match &self.team {
            Some(team) => team.ask(Query::Ticket(id.to_owned())),
            None => Ok(select(&self.database, "id = ?1", cells![id])?.pop()),
        }
    }

    /// Returns the leases that are in force, in the order in which they expire.
    pub fn leases(&self, now: Timestamp) -> Result<Vec<Ticket>, VaultError> {
        match &self.team {
            Some(team) => team.ask(Query::Leases),
            None => select(&self.database, "status = 'leased' AND expires > ?1", cells![now.as_millisecond()]),
        }
    }
}

fn select(database: &Database, filter: &str, cells: &[Cell<'_>]) -> Result<Vec<Ticket>, VaultError> {
    database.rows(&format!("SELECT ticket FROM tickets WHERE {filter} ORDER BY expires"), cells, |row| row.json(0))
}
