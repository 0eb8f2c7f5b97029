//! What a run tells whoever is watching it.

use aforge_engine::{MayBeHeld, Refusal, Waited};

use crate::{ToolCall, ToolResult};

pub enum AgentEvent<'a> {
    Text(&'a str),
    Thought(&'a str),
    /// The text since the last `Replied` is a whole reply.
    Replied,
    /// That text was cut off, and counts for nothing.
    Withdrawn,
    Notice(String),
    Refused(&'a Refusal),
    Calling(&'a ToolCall),
    Called(&'a ToolResult),
}

pub trait Observer: Sync {
    /// Workers count from 1, and the agent itself is 0.
    fn on_event(&self, worker: usize, news: AgentEvent<'_>);

    /// Waits for a person to answer the ticket, if there is one to ask.
    fn wait_for_answer(&self, ticket: &str) -> Waited;
}

impl dyn Observer + '_ {
    /// Waits for an answer to the ticket that holds `held`.
    pub(crate) fn wait_while(&self, held: &impl MayBeHeld) -> Waited {
        match held.holding_tickets().first() {
            Some(ticket) => self.wait_for_answer(ticket),
            None => Waited::Unanswered,
        }
    }
}

pub struct Nobody;

impl Observer for Nobody {
    fn on_event(&self, _: usize, _: AgentEvent<'_>) {}

    fn wait_for_answer(&self, _: &str) -> Waited {
        Waited::Unanswered
    }
}
