//! Sending a command to a worker takes the one path, as an action that does nothing here.

use aforge_core::{Action, Conduct, Decision, Evidence, Grant, Operation, Order, Ordered};
use aforge_exec::Refusal;
use serde::{Deserialize, Serialize};

use crate::{Forge, ForgeError, Manner, Performed, Workplace};

/// What travels to a worker.
#[derive(Serialize, Deserialize)]
pub struct SignedOrder {
    #[serde(flatten)]
    pub ordered: Ordered,
    pub grant: Grant,
}

impl Forge {
    /// The order for a command, and the evidence to judge that by. What would be denied here is not sent.
    pub fn order_for(
        &self,
        workplace: &Workplace,
        command: Action,
        (label, timeout): (&str, Option<std::time::Duration>),
        mut evidence: Evidence,
    ) -> (Action, Evidence) {
        let here = workplace.judge(&command, workplace.inspect(&command), true, &Evidence::default()).ruling;
        evidence.objections.extend(here.findings.into_iter().filter(|it| it.verdict.decision() == Decision::Deny));
        // The counts are judged here, and would make every order differ from the last.
        let conduct = Conduct { requests: 0, denied: 0, checked: 0, untrue: 0, ..evidence.conduct.clone() };
        let order = Order {
            label: label.to_owned(),
            script: command.operation.command_line(),
            asks: command.asks,
            inputs: command.inputs,
            timeout_ms: timeout.map(|limit| limit.as_millis().try_into().unwrap_or(u64::MAX)),
            band: evidence.band,
            conduct,
        };
        let action = workplace.action(Operation::Order(order.into()));
        (Action { actor: command.actor, session: command.session, ..action }, evidence)
    }

    pub fn sign_order(
        &self,
        workplace: &Workplace,
        action: Action,
        evidence: &Evidence,
    ) -> Result<Result<SignedOrder, Refusal>, ForgeError> {
        let id = match self.perform(workplace, action.clone(), &Manner { evidence: Some(evidence), ..Manner::QUIET })? {
            Performed::Ran { run, .. } => run,
            Performed::Refused(refusal) => return Ok(Err(refusal)),
        };
        match self.vault()?.receipt(&id)?.map(|receipt| receipt.event) {
            Some(aforge_core::Event::Intent { grant, .. }) => {
                Ok(Ok(SignedOrder { ordered: Ordered { id, action }, grant: *grant }))
            }
            _ => Err(ForgeError::NoSuchRun(id)),
        }
    }
}
