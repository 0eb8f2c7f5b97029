//! Authorizes a sandboxed command's connection to a host that is not in its grant, as an action of its own.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use aforge_core::{Credential, Operation};
use aforge_sandbox::{EgressAuthorizer, EgressRequest};
use aforge_vault::Ticket;

use crate::{
    Engine, EngineError, Principal, ProjectContext, Reply, Request, RunOptions, TimedWait, Waited, retry_while_held,
};

const MAX_COMMAND_LEN: usize = 2000;

/// A running command, as far as its connections are concerned.
struct RunningCommand {
    engine: Engine,
    principal: Principal,
    root: PathBuf,
    command: String,
    on_hold: fn(&Ticket, Duration),
}

/// Why a host may not be reached. The proxy passes the words on to the command.
#[derive(Debug, thiserror::Error)]
enum HostRefused {
    #[error("{0}")]
    Ruled(String),
    #[error("ticket {0} expired, which denies it")]
    Expired(String),
    #[error("{what} is held; a person can run `aforge approve {ticket}`, and then it can be tried again")]
    Held { what: &'static str, ticket: String },
    #[error(transparent)]
    Engine(#[from] EngineError),
}

impl Engine {
    /// Returns the function that the proxy asks about a host. It is judged for the principal who ran the command.
    pub(crate) fn egress_authorizer(
        &self,
        context: &ProjectContext,
        principal: &Principal,
        running: &Operation,
        on_hold: fn(&Ticket, Duration),
    ) -> EgressAuthorizer {
        // What a server can reach decides how its calls are judged, so that cannot grow while it runs.
        if let Operation::Serve { name, .. } = running {
            let advice = format!("it is not among the `hosts` of [servers.{name}] in aforge.toml");
            return Arc::new(move |_| Err(advice.clone()));
        }
        let command = RunningCommand {
            engine: self.clone(),
            principal: principal.clone(),
            root: context.project().unwrap_or(&context.cwd).to_owned(),
            command: running.command_line().chars().take(MAX_COMMAND_LEN).collect(),
            on_hold,
        };
        Arc::new(move |egress| command.authorize(&egress).map_err(|refused| refused.to_string()))
    }
}

impl RunningCommand {
    /// Returns the credentials that the proxy may add for the host. The proxy calls this from threads of its own, so
    /// the project and the policy are looked at afresh.
    fn authorize(&self, egress: &EgressRequest) -> Result<Vec<Credential>, HostRefused> {
        let context = self.engine.context(&self.root)?;
        let operation =
            Operation::Connect { host: egress.host.clone(), sends: egress.sends, during: self.command.clone() };
        let request = Request::new(self.principal.clone(), &context, operation);
        let seconds = if egress.is_repeated { 0 } else { context.policy.settings.host_wait_seconds };
        let mut wait = TimedWait::new(&self.engine, Duration::from_secs(seconds.into()));

        let retried = retry_while_held(
            || self.engine.execute(&context, request.clone(), &RunOptions::default()),
            |held| {
                if let Reply::Refused(refusal) = held
                    && let Some(ticket) = refusal.holding_ticket()
                    && !wait.remaining().is_zero()
                {
                    (self.on_hold)(ticket, Duration::from_secs(seconds.into()));
                }
                wait.wait(held, &|| egress.has_ended.load(Ordering::Relaxed))
            },
        )?;
        let refusal = match retried.result {
            Reply::Completed(completed) => return Ok(completed.judgement.rights.network.credentials),
            Reply::Refused(refusal) => refusal,
        };
        let Some(ticket) = refusal.holding_ticket() else {
            return Err(HostRefused::Ruled(refusal.ruling.reason));
        };
        if retried.waited == Some(Waited::Expired) {
            return Err(HostRefused::Expired(ticket.id.clone()));
        }
        let what = if egress.sends { "an upload there" } else { "a host that nothing names" };
        Err(HostRefused::Held { what, ticket: ticket.id.clone() })
    }
}
