//! What a run tells whoever is watching it.

use aforge_engine::Refusal;
use serde_json::Value;

use crate::ToolCall;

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
    Called(&'a ToolCall, &'a Value),
}

pub trait Observer: Sync {
    /// Workers count from 1, and the agent itself is 0.
    fn on_event(&self, worker: usize, news: AgentEvent<'_>);

    /// Says whether the ticket has been answered, either way.
    fn has_answer(&self, ticket: &str) -> bool;
}

pub struct Nobody;

impl Observer for Nobody {
    fn on_event(&self, _: usize, _: AgentEvent<'_>) {}

    fn has_answer(&self, _: &str) -> bool {
        false
    }
}
