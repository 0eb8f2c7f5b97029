//! Sending a command to a worker takes the one path, as an action that does nothing here.

use crate::{Engine, EngineError, Performed, ProjectContext, Refusal, RunOptions};
use aforge_core::{Action, Decision, Evidence, Grant, Operation, Order, Ordered, SessionState};
use serde::{Deserialize, Serialize};

/// What travels to a worker.
#[derive(Serialize, Deserialize)]
pub struct SignedOrder {
    #[serde(flatten)]
    pub ordered: Ordered,
    pub grant: Grant,
}

impl Engine {
    /// The order for a command, and the evidence to judge that by. What would be denied here is not sent.
    pub fn order_for(
        &self,
        context: &ProjectContext,
        command: Action,
        (label, timeout): (&str, Option<std::time::Duration>),
        mut evidence: Evidence,
    ) -> (Action, Evidence) {
        let here = context.judge(&command, context.inspect(&command), true, &Evidence::default()).ruling;
        evidence.objections.extend(here.findings.into_iter().filter(|it| it.verdict.decision() == Decision::Deny));
        // The counts are judged here, and would make every order differ from the last.
        let conduct = SessionState { requests: 0, denied: 0, checked: 0, untrue: 0, ..evidence.conduct.clone() };
        let order = Order {
            label: label.to_owned(),
            script: command.operation.command_line(),
            asks: command.asks,
            inputs: command.inputs,
            timeout_ms: timeout.map(|limit| limit.as_millis().try_into().unwrap_or(u64::MAX)),
            band: evidence.band,
            conduct,
        };
        let action = context.action(Operation::Order(order.into()));
        (Action { actor: command.actor, session: command.session, ..action }, evidence)
    }

    pub fn sign_order(
        &self,
        context: &ProjectContext,
        action: Action,
        evidence: &Evidence,
    ) -> Result<Result<SignedOrder, Refusal>, EngineError> {
        let id = match self.perform(
            context,
            action.clone(),
            &RunOptions { evidence: Some(evidence), ..RunOptions::QUIET },
        )? {
            Performed::Ran { run, .. } => run,
            Performed::Refused(refusal) => return Ok(Err(refusal)),
        };
        match self.vault()?.receipt(&id)?.map(|receipt| receipt.event) {
            Some(aforge_core::Event::Intent { grant, .. }) => {
                Ok(Ok(SignedOrder { ordered: Ordered { id, action }, grant: *grant }))
            }
            _ => Err(EngineError::NoSuchRun(id)),
        }
    }
}
