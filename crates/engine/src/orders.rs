//! Sending a command to a worker is an action that does nothing here. The worker's gate then checks that order.

use std::time::Duration;

use aforge_core::{Decision, Evidence, Grant, Operation, Order, Ordered, Ruling, SessionState};
use aforge_judge::Content;
use serde::{Deserialize, Serialize};

use crate::running::output_of;
use crate::{Engine, EngineError, ProjectContext, Refusal, Request, RunOptions};

/// What travels to a worker.
#[derive(Serialize, Deserialize)]
pub struct SignedOrder {
    /// The order, and the id of its receipt.
    #[serde(flatten)]
    pub ordered: Ordered,
    /// The judge's grant for sending it.
    pub grant: Grant,
}

/// The gate's answer to an order.
#[must_use]
pub enum OrderAdmission {
    /// The order is recorded, and may be sent.
    Signed(Box<SignedOrder>),
    /// The order is held or denied.
    Refused(Refusal),
}

impl Engine {
    /// Turns a request to run a command here into a request to send it to the workers with this label. What would be
    /// denied here is denied as an order too.
    pub fn order_for(
        &self,
        context: &ProjectContext,
        command: Request,
        label: &str,
        timeout: Option<Duration>,
    ) -> Result<Request, EngineError> {
        let action = command.action;
        // Only the policy's view is wanted here, since the principal is judged with the order itself.
        let here = context.judge(&action, context.inspect(&action), true, &Evidence::of_local_user()).ruling;
        let denials = here.findings.into_iter().filter(|finding| finding.verdict.decision() == Decision::Deny);
        // The counts are judged here, and would make every order differ from the last.
        let state = self.session_state(&command.principal)?;
        let order = Order {
            label: label.to_owned(),
            script: action.operation.command_line(),
            asks: action.asks,
            inputs: action.inputs,
            timeout_ms: timeout.map(|limit| limit.as_millis().try_into().unwrap_or(u64::MAX)),
            band: command.principal.band(),
            conduct: SessionState {
                requests: 0,
                denied: 0,
                checked: 0,
                untrue: 0,
                vitality: Default::default(),
                ..state
            },
        };
        let mut request = Request::new(command.principal, context, Operation::Order(order.into()));
        request.approval = command.approval;
        Ok(request.objecting(command.objections).objecting(denials))
    }

    /// Takes an order from [`Self::order_for`] through the pipeline.
    pub fn sign_order(&self, context: &ProjectContext, order: &Request) -> Result<OrderAdmission, EngineError> {
        let mut vault = self.vault_for(context)?;
        let options = RunOptions::default();
        let authorized = match self.authorize(&mut vault, context, order.clone(), &options)?.allowed() {
            Ok(authorized) => authorized,
            Err(refusal) => return Ok(OrderAdmission::Refused(refusal)),
        };
        let grant = authorized.grant().cloned();
        let id = authorized.execute(&mut vault, context, &options, crate::executor::Given::default())?.run;
        let Some(grant) = grant else {
            return Err(EngineError::NoSuchRun(id));
        };
        Ok(OrderAdmission::Signed(SignedOrder { ordered: Ordered { id, action: order.action.clone() }, grant }.into()))
    }

    /// Counts a worker's refusal against the principal who sent the order.
    pub fn note_worker_refusal(&self, order: &Request, refusal: &Refusal) -> Result<(), EngineError> {
        self.note_ruling(&order.principal, &refusal.ruling, None)
    }

    /// Marks the session of the principal who sent an order with what the worker's run printed.
    ///
    /// `ruling` is the worker's, from the ledger. Returns the signs that the output holds orders for a model.
    pub fn note_worker_output(
        &self,
        context: &ProjectContext,
        order: &Request,
        worker: &str,
        ruling: &Ruling,
        printed: &str,
    ) -> Result<Vec<&'static str>, EngineError> {
        let principal = &order.principal;
        self.note_reading(principal, worker, &[Content::Private])?;
        self.note_effects(context, principal, &ruling.effects)?;
        self.scan_for_injection(principal, &output_of(&order.action.operation), printed)
    }
}
