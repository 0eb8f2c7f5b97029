//! A command for a worker on another machine.

use std::collections::BTreeMap;
use std::path::Path;

use jiff::SignedDuration;
use serde::{Deserialize, Serialize};

use crate::{Action, Actor, Asks, Band, Operation, SessionState};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Order {
    pub label: String,
    pub script: String,
    pub asks: Asks,
    pub inputs: BTreeMap<String, Option<String>>,
    pub timeout_ms: Option<u64>,
    /// Those of whoever sent it, which bind the command too.
    pub band: Option<Band>,
    pub conduct: SessionState,
}

/// An order that has passed the gate.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Ordered {
    /// The id of its receipt.
    pub id: String,
    pub action: Action,
}

impl Order {
    /// How long it may wait for a worker.
    pub const TTL: SignedDuration = SignedDuration::from_hours(24);

    /// A label is part of a subject in NATS, so it has no dot and no wildcard.
    pub fn label(text: &str) -> Result<String, &'static str> {
        let label = text.trim().to_ascii_lowercase();
        let is_plain = label.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
        let label = Some(label).filter(|label| is_plain && (1..=64).contains(&label.len()));
        label.ok_or("a label has up to 64 letters, digits, - and _")
    }
}

impl Ordered {
    pub fn order(&self) -> Option<&Order> {
        if let Operation::Order(order) = &self.action.operation { Some(order) } else { None }
    }

    /// The one action that it lets a worker take. A member's order bears its name, so that it cannot approve its own.
    pub fn action_in(&self, cwd: &Path) -> Option<Action> {
        let (Order { label, script, asks, inputs, .. }, sent) = (self.order()?.clone(), self.action.clone());
        let actor = Actor { name: sent.machine.unwrap_or(sent.actor.name), ..sent.actor };
        Some(Action {
            session: sent.session,
            asks,
            inputs,
            machine: Some(format!("@{label}")),
            ..Action::new(Operation::Shell { script }, cwd, actor)
        })
    }
}
