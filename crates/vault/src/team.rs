//! A vault whose ledger and tickets are on a team's server, and that server's side of it.
//!
//! A member has neither the ledger's key nor the database. It reads only what it recorded itself, and records only what
//! is its own to say. What concerns its own machine alone, such as pins and tasks, stays in its own file.

use std::sync::Arc;

use aforge_core::{Band, Claims, Event, Outcome, Receipt};
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::ledger::linked_to;
use crate::{Durability, Ticket, TicketError, Vault, VaultError};

type Link = dyn Fn(&str, Value) -> Result<Value, VaultError> + Send + Sync;

/// Sends a named call to the team's server.
#[derive(Clone)]
pub struct Team(Arc<Link>);

/// A laptop or a worker, as the server knows it from its key.
pub struct Member {
    pub name: String,
    pub band: Band,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Query {
    StartingWith(String),
    About(String, u32),
    From(i64),
    Before(i64),
    Size,
    Position(String),
    #[serde(rename = "taking")]
    OrderClaim(String),
    Ticket(String),
    OpenTickets,
    Leases,
    LiveTicket(Box<Claims>),
    ModelWait(String, u32),
    Record(Box<Event>),
    UseApproval(String),
    Withdraw(String, String),
}

/// What a worker has made of an order.
#[derive(Serialize, Deserialize)]
pub struct OrderClaim {
    pub run: String,
    pub worker: String,
    pub outcome: Option<Outcome>,
}

impl Team {
    pub fn new(link: impl Fn(&str, Value) -> Result<Value, VaultError> + Send + Sync + 'static) -> Self {
        Self(Arc::new(link))
    }

    pub fn call<T: DeserializeOwned>(&self, name: &str, body: &impl Serialize) -> Result<T, VaultError> {
        let answer = self.0(name, serde_json::to_value(body)?)?;
        let unreadable = |error| format!("its answer cannot be read ({error}); use the same release of aforge on both");
        serde_json::from_value(answer).map_err(|error| VaultError::Team(unreadable(error)))
    }

    pub(crate) fn ask<T: DeserializeOwned>(&self, query: Query) -> Result<T, VaultError> {
        self.call("vault", &query)
    }
}

impl Member {
    pub fn oversees(&self) -> bool {
        self.band == Band::Sovereign
    }

    fn owns(&self, ticket: &Ticket) -> bool {
        match ticket.request.machine.as_deref() {
            Some(label) if label.starts_with('@') => ticket.request.actor.name == self.name,
            machine => machine == Some(&self.name),
        }
    }

    fn sees(&self, ticket: &Ticket) -> bool {
        self.oversees() || self.owns(ticket)
    }
}

impl Vault {
    #[must_use]
    pub fn in_team(self, team: Option<Team>) -> Self {
        Self { team, ..self }
    }

    pub fn team(&self) -> Option<&Team> {
        self.team.as_ref()
    }

    /// On the server: each receipt then names the member, and no other's is read.
    #[must_use]
    pub fn for_member(self, member: &Member) -> Self {
        Self { member: Some(member.name.clone()), ..self }
    }

    /// For whatever takes the whole ledger, or its key.
    pub fn insist_on_own_ledger(&self) -> Result<(), VaultError> {
        self.team.as_ref().map_or(Ok(()), |_| Err(VaultError::OnTheServer))
    }

    /// From the ledger, which a message from a worker cannot contradict.
    pub fn taking_of(&self, order: &str) -> Result<Option<OrderClaim>, VaultError> {
        if let Some(team) = &self.team {
            return team.ask(Query::OrderClaim(order.to_owned()));
        } else if self.receipt(order)?.is_none() {
            return Ok(None);
        }
        let about = |id: &str| Ok::<_, VaultError>(linked_to(&self.database, id, 4)?.into_iter().map(|it| it.receipt));
        let Some(intent) = about(order)?.find(|receipt| receipt.event.request().is_some()) else { return Ok(None) };
        let outcome = about(&intent.id)?.find_map(|receipt| Some(receipt.event.outcome()?.1.clone()));
        Ok(Some(OrderClaim { run: intent.id, worker: intent.member.unwrap_or_default(), outcome }))
    }

    /// Call this on [`Self::for_member`].
    pub fn serve(&mut self, member: &Member, query: Query, now: Timestamp) -> Result<Value, VaultError> {
        let seen = |tickets: Vec<Ticket>| json!(tickets.into_iter().filter(|it| member.sees(it)).collect::<Vec<_>>());
        Ok(match query {
            Query::StartingWith(prefix) => json!(self.receipts_starting_with(&prefix)?),
            Query::About(id, max) => json!(self.receipts_about(&id, max.min(1000))?),
            Query::From(first) => json!(self.members_page("links.seq >= ?2 ORDER BY links.seq", first)?),
            Query::Before(end) => json!(self.members_page("links.seq < ?2 ORDER BY links.seq DESC", end)?),
            Query::Size => json!(self.size()?),
            Query::Position(id) => json!(self.position_of(&id)?),
            Query::OrderClaim(order) => json!(self.taking_of(&order)?),
            Query::Ticket(id) => {
                self.deny_expired(now).and_then(|()| Ok(json!(self.ticket(&id)?.filter(|it| member.sees(it)))))?
            }
            Query::OpenTickets => seen(self.open_tickets(now)?),
            Query::Leases => seen(self.leases(now)?),
            // Only the action itself gives the digest that this takes.
            Query::LiveTicket(claims) => json!(self.live_ticket(&claims, now)?),
            Query::ModelWait(model, max) => json!(self.wait_for_model(&model, max, now)?),
            Query::Record(event) => json!(self.record_for(member, *event)?),
            Query::UseApproval(id) => {
                json!(self.change_own(member, &id, |writer, ticket| writer.use_approval(ticket))?)
            }
            Query::Withdraw(id, by) => {
                let by = format!("{by}, on {}", member.name);
                json!(self.change_own(member, &id, |writer, ticket| writer.withdraw(ticket, &by))?)
            }
        })
    }

    /// Only if it stands as it did, so that two cannot use one approval.
    fn change_own(
        &mut self,
        member: &Member,
        id: &str,
        change: impl FnOnce(&crate::Writer<'_>, &Ticket) -> Result<(), VaultError>,
    ) -> Result<(), VaultError> {
        self.write(Durability::Now, |writer| match writer.ticket(id)?.filter(|it| member.owns(it)) {
            Some(ticket) if !matches!(ticket.status, crate::TicketStatus::Closed | crate::TicketStatus::Denied) => {
                change(writer, &ticket)
            }
            _ => Err(VaultError::NotAMembers(TicketError::Missing(id.to_owned()).to_string())),
        })
    }

    fn record_for(&mut self, member: &Member, event: Event) -> Result<Receipt, VaultError> {
        let is_allowed = match &event {
            Event::Outcome { run, .. } | Event::JobEnded { run, .. } => {
                matches!(self.receipt(run)?, Some(Receipt { event: Event::Intent { .. }, .. }))
            }
            Event::Decision { request, .. } => request.machine.as_ref() == Some(&member.name),
            Event::Seal { decision: Some(ruling), .. } => self.receipt(ruling)?.is_some(),
            Event::Seal { .. } | Event::Pin { .. } | Event::Trust { .. } => true,
            _ => false,
        };
        if !is_allowed {
            let why = format!("{}, in the {} band, cannot record that; do it on the server", member.name, member.band);
            return Err(VaultError::NotAMembers(why));
        }
        self.record_once(event)
    }
}
