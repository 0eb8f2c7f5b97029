//! One call of a tool, and its way to the one path.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use aforge_agent::{Memory, MemoryOwner};
use aforge_core::{Action, Actor, Ending, Evidence, Operation};
use aforge_engine::{LiveJob, Performed, ProjectContext, RunOptions, RunReport};
use aforge_sandbox::{Connection, Streams};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::oneshot;

use crate::callers::{Caller, SessionArguments};
use crate::catalog::{self, Work};
use crate::{ApiError, Server, reply, verbs};

pub(crate) struct Call {
    pub server: Arc<Server>,
    pub caller: Caller,
    pub context: ProjectContext,
    pub evidence: Evidence,
    pub state_hash: Option<String>,
    pub timeout: Option<Duration>,
    pub connection: Option<Connection>,
    pub cancellation: Arc<AtomicBool>,
    job: Option<(String, LiveJob)>,
}

/// An action that has passed the gate, with the start of the reply.
pub(crate) struct Passed {
    pub reply: Value,
    pub ran: RunReport,
}

pub(crate) fn parse<T: DeserializeOwned>(arguments: &Value) -> Result<T, ApiError> {
    T::deserialize(arguments)
        .map_err(|error| ApiError::Invalid(format!("the arguments do not fit the schema: {error}")))
}

impl Caller {
    pub(crate) fn actor(&self) -> Actor {
        self.agent.clone().unwrap_or_else(|| Actor::named(&self.name))
    }

    pub(crate) fn action(&self, context: &ProjectContext, operation: Operation) -> Action {
        Action { actor: self.actor(), session: self.session.clone(), ..context.action(operation) }
    }
}

impl Server {
    pub(crate) async fn call(
        self: &Arc<Self>,
        caller: Caller,
        name: &str,
        mut arguments: Value,
    ) -> Result<Value, ApiError> {
        if !arguments.is_object() {
            return Err(ApiError::Invalid("the arguments must be a JSON object".to_owned()));
        }
        if self.is_federated(name) {
            return self.bridged_tool(&caller, name, arguments).await;
        }
        let call_hash = catalog::is_verb_or_alias(name).then(|| reply::call_hash(name, &arguments));
        let tool = catalog::find(name, &mut arguments)?;
        if !tool.is_served_by(self.role) {
            return Err(ApiError::NotFound(format!("this server is only a {}; call {name} on a forge", self.role)));
        }
        let session =
            SessionArguments::deserialize(&arguments).map_err(|error| ApiError::Invalid(error.to_string()))?;
        let caller = self.keys.in_session(caller, session)?;
        let (answer, caller) = match tool.work {
            Work::Judge => (verbs::judge(self, &caller, parse(&arguments)?).await?, caller),
            Work::Route => (verbs::route(self, &caller, parse(&arguments)?).await?, caller),
            Work::Blocking(work) => {
                self.blocking(caller, move |call| work(call, &arguments).map(|answer| (answer, call.caller.clone())))
                    .await?
            }
        };
        match call_hash {
            Some(call_hash) => reply::enveloped(answer, tool.name, &caller, call_hash),
            None => Ok(answer),
        }
    }

    /// No server can take over the name of one of aforge's own tools.
    pub(crate) fn is_federated(&self, name: &str) -> bool {
        !catalog::has(name) && self.federation.has_tool(name)
    }

    /// The thread answers first, and then stays with any job that the call has left.
    pub(crate) async fn blocking<T: Send + 'static>(
        self: &Arc<Self>,
        caller: Caller,
        work: impl FnOnce(&mut Call) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let ((sender, mut answer), server) = (oneshot::channel(), self.clone());
        let (wish, cancellation) = (caller.control.cancellation.clone(), Arc::new(AtomicBool::new(false)));
        let flag = cancellation.clone();
        tokio::task::spawn_blocking(move || match Call::new(server, caller, cancellation) {
            Err(fault) => _ = sender.send(Err(fault)),
            Ok(mut call) => {
                let _ = sender.send(work(&mut call));
                // Nobody is left to tell of a failure, and the job's record is closed by the next run.
                let _ = call.job.map(|(run, job)| call.server.engine.keep(&call.context, &run, job, Streams::Captured));
            }
        });
        if let Some(answer) = wish.run_until_cancelled(&mut answer).await {
            return answer?;
        }
        flag.store(true, Ordering::Relaxed);
        answer.await?
    }
}

impl Call {
    fn new(server: Arc<Server>, caller: Caller, cancellation: Arc<AtomicBool>) -> Result<Self, ApiError> {
        let (context, evidence) = (server.engine.context_for(&server.cwd, &caller.name)?, server.evidence_of(&caller)?);
        Ok(Self {
            server,
            caller,
            context,
            evidence,
            state_hash: None,
            timeout: None,
            connection: None,
            cancellation,
            job: None,
        })
    }

    pub(crate) fn memory(&self) -> Result<(Memory, MemoryOwner), ApiError> {
        let (caller, session) = (&self.caller, self.caller.session.as_deref());
        let owner = match caller.agent {
            Some(_) => MemoryOwner::of_chat(&self.context, session.unwrap_or_default()),
            None => MemoryOwner::of_actor(&caller.name, session, caller.oversees()),
        };
        Ok((Memory::open(&self.server.engine, &self.context)?, owner))
    }

    /// For work that is no action, and so meets no judge.
    pub(crate) fn needs_good_standing(&self) -> Result<(), ApiError> {
        self.evidence
            .conduct
            .stopped_for
            .as_ref()
            .map_or(Ok(()), |cause| Err(ApiError::Forbidden(format!("this session is stopped: {cause}"))))
    }

    pub(crate) fn action(&self, operation: Operation) -> Action {
        self.caller.action(&self.context, operation)
    }

    /// `then` makes the reply if the action passes the gate.
    pub(crate) fn perform(
        &mut self,
        action: Action,
        then: impl FnOnce(&Self, Passed) -> Result<Value, ApiError>,
    ) -> Result<Value, ApiError> {
        let (evidence, state_hash) = (Some(&self.evidence), self.state_hash.as_deref());
        let options = RunOptions {
            streams: Streams::Captured,
            timeout: self.timeout,
            evidence,
            state_hash,
            cancellation: Some(&self.cancellation),
            connection: self.connection.as_ref(),
            ..RunOptions::QUIET
        };
        match self.server.engine.perform(&self.context, action, &options)? {
            Performed::Refused(refusal) => {
                self.server.note_ruling(&self.caller, &refusal.ruling)?;
                Ok(reply::refused(&refusal))
            }
            Performed::Ran { run, judgement, mut ran } => {
                self.job = ran.job.take().map(|job| (run.clone(), job));
                self.server.note_ruling(&self.caller, &judgement.ruling)?;
                // Orders in a README need not look like orders, and aforge's own agent reads whatever is there.
                let distrusts_project =
                    self.caller.agent.is_some() && self.context.chat().trust_project_text != Some(true);
                self.server.note_effects(&self.caller, &judgement.ruling.effects, distrusts_project)?;
                match &ran.outcome.ending {
                    Ending::Failed(cause) => Err(ApiError::Conflict(format!("run {run} failed: {cause}"))),
                    _ => then(self, Passed { reply: reply::passed(&run, &judgement.ruling), ran: *ran }),
                }
            }
        }
    }

    /// Adds a warning to the reply if `text` holds orders for a model.
    pub(crate) fn screened(&self, reply: Value, source: &str, text: &str) -> Result<Value, ApiError> {
        let warning = self.server.screen(&self.caller, source, text)?;
        Ok(reply::merged(reply, warning.map(|warning| serde_json::json!({"injection": warning})).unwrap_or_default()))
    }
}
