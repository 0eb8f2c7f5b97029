//! Authorizes what a running command turns out to need, as an action of its own: a host that is not in its grant, a
//! secret in a request, what git really pushes, or the loss of a file or a database that cannot be saved.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use aforge_core::{Credential, Disclosure, Opening, Operation};
use aforge_databases::Unsaved;
use aforge_sandbox::{EgressAuthorizer, EgressRequest};
use aforge_vault::Ticket;

use crate::{
    Completed, Engine, EngineError, Principal, ProjectContext, Reply, Request, RunOptions, TimedWait, Waited,
    retry_while_held,
};

const MAX_COMMAND_LEN: usize = 2000;

/// A running command, on whose principal's behalf further requests are made.
#[derive(Clone)]
pub(crate) struct RunningCommand {
    engine: Engine,
    principal: Principal,
    root: PathBuf,
    command: String,
    on_hold: fn(&Ticket, Duration),
}

/// Why a running command may not do something. The words are passed on to the command or its caller.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Refused {
    #[error("{0}")]
    Ruled(String),
    #[error("ticket {0} expired, which denies it")]
    Expired(String),
    #[error("{what} is held; a person can run `aforge approve {ticket}`, and then it can be tried again")]
    Held { what: &'static str, ticket: String },
    #[error("{reason}; it is held, so {instead}, or try again once a person runs `aforge approve {ticket}`")]
    Explained { reason: String, instead: String, ticket: String },
    #[error(transparent)]
    Engine(#[from] EngineError),
}

/// One thing that a running command needs.
struct Need<'a> {
    operation: Operation,
    /// These words name it in a refusal. Without them, the judge's own are used.
    what: Option<&'static str>,
    /// Whether the command waits for a person.
    waits: bool,
    is_cancelled: &'a dyn Fn() -> bool,
}

impl Engine {
    /// Describes a command that is about to run for `principal`.
    pub(crate) fn running_command(
        &self,
        context: &ProjectContext,
        principal: &Principal,
        running: &Operation,
        on_hold: fn(&Ticket, Duration),
    ) -> RunningCommand {
        RunningCommand {
            engine: self.clone(),
            principal: principal.clone(),
            root: context.project().unwrap_or(&context.cwd).to_owned(),
            command: running.command_line().chars().take(MAX_COMMAND_LEN).collect(),
            on_hold,
        }
    }
}

impl RunningCommand {
    /// Returns the function that the proxy asks about a host.
    pub(crate) fn egress_authorizer(&self, running: &Operation) -> EgressAuthorizer {
        // What a server can reach decides how its calls are judged, so that cannot grow while it runs.
        if let Operation::Serve { name, .. } = running {
            let advice = format!("it is not among the `hosts` of [servers.{name}] in aforge.toml");
            return Arc::new(move |_| Err(advice.clone()));
        }
        let command = self.clone();
        Arc::new(move |egress| command.authorize_host(&egress).map_err(|refused| refused.to_string()))
    }

    /// Asks about something that git turns out to need. `operation` is given the command's text.
    pub(crate) fn authorize_for_git(
        &self,
        operation: impl FnOnce(String) -> Operation,
        has_ended: &AtomicBool,
    ) -> Result<(), String> {
        let is_cancelled = &|| has_ended.load(Ordering::Relaxed);
        let need = Need { operation: operation(self.command.clone()), what: None, waits: true, is_cancelled };
        self.authorize(need).map(drop).map_err(|refused| refused.to_string())
    }

    /// Asks whether the command may destroy the file at `path`, which cannot be saved.
    pub(crate) fn authorize_loss(&self, path: &Path, is_cancelled: &dyn Fn() -> bool) -> Result<(), Refused> {
        let operation = Operation::Destroy { path: path.to_string_lossy().into_owned(), during: self.command.clone() };
        self.authorize(Need { operation, what: Some("destroying it"), waits: true, is_cancelled }).map(drop)
    }

    /// Asks whether the command may use a database server where something cannot be saved.
    pub(crate) fn authorize_unsaved(&self, unsaved: Unsaved, is_cancelled: &dyn Fn() -> bool) -> Result<(), Refused> {
        let what = vec![Opening::Database { server: unsaved.server, reason: unsaved.reason }];
        let operation = Operation::Open { what, during: self.command.clone() };
        self.authorize(Need { operation, what: None, waits: true, is_cancelled }).map(drop)
    }

    /// Returns the credentials that the proxy may add for the host.
    fn authorize_host(&self, egress: &EgressRequest) -> Result<Vec<Credential>, Refused> {
        let (host, during) = (egress.host.clone(), self.command.clone());
        let operation = match egress.secret.clone() {
            Some(name) => Operation::Disclose { what: Disclosure::Request { name, host }, during },
            None => Operation::Connect { host, sends: egress.sends, during },
        };
        let completed = self.authorize(Need {
            operation,
            what: egress.secret.is_none().then_some(if egress.sends {
                "an upload there"
            } else if egress.is_private {
                "a request there"
            } else {
                "a host that nothing names"
            }),
            waits: !egress.is_repeated,
            is_cancelled: &|| egress.has_ended.load(Ordering::Relaxed),
        })?;
        Ok(completed.judgement.rights.network.credentials)
    }

    /// The proxy calls this from threads of its own, so the project and the policy are looked at afresh.
    fn authorize(&self, need: Need<'_>) -> Result<Box<Completed>, Refused> {
        let context = self.engine.context(&self.root)?;
        let request = Request::new(self.principal.clone(), &context, need.operation);
        let seconds = if need.waits { context.policy.settings.host_wait_seconds } else { 0 };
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
                wait.wait(held, need.is_cancelled)
            },
        )?;
        let refusal = match retried.result {
            Reply::Completed(completed) => return Ok(completed),
            Reply::Refused(refusal) => refusal,
        };
        let Some(ticket) = refusal.holding_ticket() else {
            return Err(Refused::Ruled(refusal.ruling.reason));
        };
        if retried.waited == Some(Waited::Expired) {
            return Err(Refused::Expired(ticket.id.clone()));
        }
        let Some(what) = need.what else {
            let ruling = &ticket.request.ruling;
            let instead = ruling.findings.iter().find_map(|finding| finding.instead.clone());
            let instead = instead.unwrap_or_else(|| "do without it".to_owned());
            return Err(Refused::Explained { reason: ruling.reason.clone(), instead, ticket: ticket.id.clone() });
        };
        Err(Refused::Held { what, ticket: ticket.id.clone() })
    }
}
