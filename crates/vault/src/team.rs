//! A vault whose ledger and tickets are on a team's server, and that server's side of it.
//!
//! A member has neither the ledger's key nor the database. It reads only what it recorded itself, and records only what
//! is its own to say. What concerns its own machine alone, such as pins and tasks, stays in its own file.

use std::sync::Arc;

use aforge_core::{Band, Claims, Event, Outcome, Receipt, Ruling};
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::ledger::linked_to;
use crate::orders::intent_that_took;
use crate::{Durability, Ticket, TicketError, TicketStatus, Vault, VaultError, Writer};

type Transport = dyn Fn(&str, Value) -> Result<Value, VaultError> + Send + Sync;

/// A member's connection to the team's server.
#[derive(Clone)]
pub struct Team(Arc<Transport>);

/// A laptop or a worker, as the server knows it from its key.
pub struct Member {
    pub name: String,
    pub band: Band,
}

/// A request from a member's vault to the vault on the team's server. [`Vault::serve`] answers it.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Query {
    /// Asks for up to two of the member's receipts whose ids begin with this prefix.
    StartingWith(String),
    /// Asks for the member's receipts about this run or ticket, up to this number.
    About(String, u32),
    /// Asks for a page of the member's entries from this position on, oldest first.
    From(i64),
    /// Asks for a page of the member's entries before this position, newest first.
    Before(i64),
    /// Asks for the member's entries at these positions.
    At(Vec<i64>),
    Size,
    /// Asks for the position and the leaf hash of the receipt with this id.
    Position(String),
    /// Asks which run took the order with this id.
    #[serde(rename = "taking")]
    OrderClaim(String),
    Ticket(String),
    OpenTickets,
    Leases,
    LiveTicket(Box<Claims>),
    /// Asks how long to wait before calling this model, given its limit of calls in a minute.
    ModelWait(String, u32),
    Record(Box<Event>),
    /// Uses up the approval of the member's ticket with this id.
    UseApproval(String),
    /// Withdraws the member's ticket with this id. The second value says who withdraws it.
    Withdraw(String, String),
}

/// The run with which a worker took an order, and that run's outcome once it has one.
#[derive(Serialize, Deserialize)]
pub struct OrderClaim {
    pub run: String,
    pub worker: String,
    /// The ruling that the worker got.
    pub ruling: Ruling,
    pub outcome: Option<Outcome>,
}

impl Team {
    /// Wraps a function that sends a named call with a JSON body to the server, and returns the server's reply.
    pub fn new(link: impl Fn(&str, Value) -> Result<Value, VaultError> + Send + Sync + 'static) -> Self {
        Self(Arc::new(link))
    }

    /// Sends the call `name` to the server, and parses the reply.
    pub fn call<T: DeserializeOwned>(&self, name: &str, body: &impl Serialize) -> Result<T, VaultError> {
        let reply = self.0(name, serde_json::to_value(body)?)?;
        serde_json::from_value(reply).map_err(|error| {
            VaultError::Team(format!("its answer cannot be read ({error}); use the same release of aforge on both"))
        })
    }

    /// Sends a query to the server's vault, and parses the reply.
    pub(crate) fn ask<T: DeserializeOwned>(&self, query: Query) -> Result<T, VaultError> {
        self.call("vault", &query)
    }
}

impl Member {
    /// Returns whether this member may see every member's tickets.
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

    fn visible_tickets(&self, mut tickets: Vec<Ticket>) -> Vec<Ticket> {
        tickets.retain(|ticket| self.sees(ticket));
        tickets
    }
}

impl Vault {
    /// Makes this vault use the ledger and the tickets on the server of `team`, if there is a team.
    #[must_use]
    pub fn in_team(self, team: Option<Team>) -> Self {
        Self { team, ..self }
    }

    /// Returns the team whose server holds the ledger, if this machine has joined one.
    pub fn team(&self) -> Option<&Team> {
        self.team.as_ref()
    }

    /// Makes the server's vault act for one member: each new receipt names the member, and no one else's is read.
    #[must_use]
    pub fn for_member(self, member: &Member) -> Self {
        Self { member: Some(member.name.clone()), ..self }
    }

    /// Fails if the ledger is on a team's server. Call this before anything that needs the whole ledger or its key.
    pub fn insist_on_own_ledger(&self) -> Result<(), VaultError> {
        if self.team.is_some() {
            return Err(VaultError::OnTheServer);
        }
        Ok(())
    }

    /// Returns the run that took an order, if any has. The answer comes from the ledger, so a message from a worker
    /// cannot contradict it.
    pub fn taking_of(&self, order: &str) -> Result<Option<OrderClaim>, VaultError> {
        if let Some(team) = &self.team {
            return team.ask(Query::OrderClaim(order.to_owned()));
        }
        if self.receipt(order)?.is_none() {
            return Ok(None);
        }
        let Some(intent) = intent_that_took(&self.database, order)? else {
            return Ok(None);
        };
        let endings = linked_to(&self.database, &intent.id, 4)?;
        let ending = endings.iter().find_map(|entry| entry.receipt.event.outcome());
        let outcome = ending.map(|(_, outcome)| outcome.clone());
        let ruling = intent.event.request().ok_or(VaultError::Malformed)?.ruling.clone();
        Ok(Some(OrderClaim { run: intent.id, worker: intent.member.unwrap_or_default(), ruling, outcome }))
    }

    /// Answers a member's query on the team's server. Call this on the vault that [`Self::for_member`] returned.
    pub fn serve(&mut self, member: &Member, query: Query, now: Timestamp) -> Result<Value, VaultError> {
        Ok(match query {
            Query::StartingWith(prefix) => json!(self.receipts_starting_with(&prefix)?),
            Query::About(id, max) => json!(self.receipts_about(&id, max.min(1000))?),
            Query::From(first) => json!(self.members_page("links.seq >= ?2 ORDER BY links.seq", first)?),
            Query::Before(end) => json!(self.members_page("links.seq < ?2 ORDER BY links.seq DESC", end)?),
            Query::At(positions) => json!(self.lines_at(positions.get(..1000).unwrap_or(&positions))?),
            Query::Size => json!(self.size()?),
            Query::Position(id) => json!(self.position_of(&id)?),
            Query::OrderClaim(order) => json!(self.taking_of(&order)?),
            Query::Ticket(id) => {
                self.deny_expired(now)?;
                json!(self.ticket(&id)?.filter(|ticket| member.sees(ticket)))
            }
            Query::OpenTickets => json!(member.visible_tickets(self.open_tickets(now)?)),
            Query::Leases => json!(member.visible_tickets(self.leases(now)?)),
            // Ownership is not checked, since only someone who has the action can know the digests in its claims.
            Query::LiveTicket(claims) => json!(self.live_ticket(&claims, now)?),
            Query::ModelWait(model, max) => json!(self.wait_for_model(&model, max, now)?),
            Query::Record(event) => json!(self.record_for(member, *event)?),
            Query::UseApproval(id) => {
                json!(self.change_own_ticket(member, &id, |writer, ticket| writer.use_approval(ticket))?)
            }
            Query::Withdraw(id, by) => {
                let by = format!("{by}, on {}", member.name);
                json!(self.change_own_ticket(member, &id, |writer, ticket| writer.withdraw(ticket, &by))?)
            }
        })
    }

    /// Changes one of the member's own tickets, unless it is closed or denied, so that two runs cannot use one
    /// approval.
    fn change_own_ticket(
        &mut self,
        member: &Member,
        id: &str,
        change: impl FnOnce(&Writer<'_>, &Ticket) -> Result<(), VaultError>,
    ) -> Result<(), VaultError> {
        let missing = || VaultError::NotAMembers(TicketError::Missing(id.to_owned()).to_string());
        self.write(Durability::Now, |writer| {
            let Some(ticket) = writer.ticket(id)? else {
                return Err(missing());
            };
            if !member.owns(&ticket) {
                return Err(missing());
            }
            if matches!(ticket.status, TicketStatus::Closed | TicketStatus::Denied) {
                return Err(missing());
            }
            change(writer, &ticket)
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
