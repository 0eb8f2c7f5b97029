//! Hold, wait and retry. Every entrance that waits for a person while its caller waits uses this one loop.

use std::time::{Duration, Instant};

use aforge_core::Decision;
use aforge_vault::{Ticket, TicketStatus, Vault};
use jiff::Timestamp;

use crate::{Engine, EngineError, Refusal, Reply};

const TICKET_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// How a wait for a person ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Waited {
    /// A ticket was approved, denied or withdrawn. Retry the action to learn which.
    Answered,
    /// A ticket expired, which denies it.
    Expired,
    /// The time ran out, aforge was halted, or the caller gave up.
    Unanswered,
}

/// The result of an attempt that a person may have to approve.
pub trait MayBeHeld {
    /// Returns the ids of the tickets that hold it. There are none if it ran, was denied, or cannot be approved.
    fn holding_tickets(&self) -> Vec<String>;
}

/// The last attempt that [`retry_while_held`] made.
pub struct Retried<T> {
    /// What the attempt came to.
    pub result: T,
    /// How the wait ended, if that attempt was held and waited for.
    pub waited: Option<Waited>,
}

/// Makes an attempt, and while that is held, calls `wait` and tries again if a person has answered.
///
/// A retry can be held again, because an approval is withdrawn when what its preview showed has changed.
pub fn retry_while_held<T: MayBeHeld, E>(
    mut attempt: impl FnMut() -> Result<T, E>,
    mut wait: impl FnMut(&T) -> Result<Waited, E>,
) -> Result<Retried<T>, E> {
    loop {
        let result = attempt()?;
        if result.holding_tickets().is_empty() {
            return Ok(Retried { result, waited: None });
        }
        let waited = wait(&result)?;
        if waited != Waited::Answered {
            return Ok(Retried { result, waited: Some(waited) });
        }
    }
}

/// A limit on the time spent waiting for people, over all the retries of one request.
pub struct TimedWait<'a> {
    engine: &'a Engine,
    remaining: Duration,
    has_waited: bool,
}

impl<'a> TimedWait<'a> {
    /// Allows `timeout` of waiting in all.
    pub fn new(engine: &'a Engine, timeout: Duration) -> Self {
        Self { engine, remaining: timeout, has_waited: false }
    }

    /// Returns how long the next wait can take.
    pub fn remaining(&self) -> Duration {
        self.remaining
    }

    /// Waits until one of the tickets that hold `held` is answered, the time is used up, or `is_cancelled` says so.
    pub fn wait(&mut self, held: &impl MayBeHeld, is_cancelled: &dyn Fn() -> bool) -> Result<Waited, EngineError> {
        if self.has_waited && self.remaining.is_zero() {
            return Ok(Waited::Unanswered);
        }
        let started = Instant::now();
        let waited = self.engine.wait_for_any(&held.holding_tickets(), self.remaining, is_cancelled);
        // A wait costs at least one poll, so that answers which come at once cannot keep the loop going for ever.
        self.remaining = self.remaining.saturating_sub(started.elapsed().max(TICKET_POLL_INTERVAL));
        self.has_waited = true;
        waited
    }
}

impl Engine {
    /// Waits until the ticket is answered, for at most `timeout`.
    pub fn wait_for(&self, ticket: &Ticket, timeout: Duration) -> Result<Waited, EngineError> {
        self.wait_for_any(std::slice::from_ref(&ticket.id), timeout, &|| false)
    }

    /// While it waits, this process carries the channels' messages if no other does.
    fn wait_for_any(
        &self,
        tickets: &[String],
        timeout: Duration,
        is_cancelled: &dyn Fn() -> bool,
    ) -> Result<Waited, EngineError> {
        let mut vault = self.vault()?;
        let started = Instant::now();
        loop {
            for ticket in tickets {
                let waited = state_of_ticket(&mut vault, ticket)?;
                if waited != Waited::Unanswered {
                    self.forget_awaited(ticket);
                    self.integrations.send_notices(self);
                    return Ok(waited);
                }
            }
            if started.elapsed() >= timeout || self.is_halted() || is_cancelled() {
                return Ok(Waited::Unanswered);
            }
            self.integrations.exchange_messages(self);
            std::thread::sleep(TICKET_POLL_INTERVAL);
        }
    }
}

fn state_of_ticket(vault: &mut Vault, id: &str) -> Result<Waited, EngineError> {
    let ticket = match vault.deny_expired(Timestamp::now()).and_then(|()| vault.ticket(id)) {
        Ok(ticket) => ticket,
        // The database may be back before the time runs out.
        Err(error) if error.is_passing() => return Ok(Waited::Unanswered),
        Err(error) => return Err(error.into()),
    };
    Ok(match ticket.map(|ticket| ticket.status) {
        Some(TicketStatus::Open) => Waited::Unanswered,
        Some(TicketStatus::Expired) => Waited::Expired,
        _ => Waited::Answered,
    })
}

impl Refusal {
    /// Returns the ticket by which a person can approve the action, if it is held and has one.
    pub fn holding_ticket(&self) -> Option<&Ticket> {
        if self.ruling.decision != Decision::Hold {
            return None;
        }
        self.ticket.as_deref()
    }
}

impl MayBeHeld for Refusal {
    fn holding_tickets(&self) -> Vec<String> {
        Vec::from_iter(self.holding_ticket().map(|ticket| ticket.id.clone()))
    }
}

impl<T> MayBeHeld for Result<T, Refusal> {
    fn holding_tickets(&self) -> Vec<String> {
        match self {
            Ok(_) => Vec::new(),
            Err(refusal) => refusal.holding_tickets(),
        }
    }
}

impl MayBeHeld for Reply {
    fn holding_tickets(&self) -> Vec<String> {
        match self {
            Self::Completed(_) => Vec::new(),
            Self::Refused(refusal) => refusal.holding_tickets(),
        }
    }
}
