//! One call of a tool, and its way to the one path.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use aforge_agent::{Hand, Memory};
use aforge_core::{Action, Actor, Ending, Evidence, Operation};
use aforge_forge::{Connection, LiveJob, Manner, Performed, Ran, Streams, Workplace};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::oneshot;

use crate::callers::{Caller, SessionArguments};
use crate::catalog::{self, Work};
use crate::{Fault, Server, reply, verbs};

pub(crate) struct Call {
    pub server: Arc<Server>,
    pub caller: Caller,
    pub workplace: Workplace,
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
    pub ran: Ran,
}

pub(crate) fn parse<T: DeserializeOwned>(arguments: &Value) -> Result<T, Fault> {
    T::deserialize(arguments).map_err(|error| Fault::Invalid(format!("the arguments do not fit the schema: {error}")))
}

impl Caller {
    pub(crate) fn actor(&self) -> Actor {
        self.agent.clone().unwrap_or_else(|| Actor::named(&self.name))
    }

    pub(crate) fn action(&self, workplace: &Workplace, operation: Operation) -> Action {
        Action { actor: self.actor(), session: self.session.clone(), ..workplace.action(operation) }
    }
}

impl Server {
    pub(crate) async fn call(
        self: &Arc<Self>,
        caller: Caller,
        name: &str,
        mut arguments: Value,
    ) -> Result<Value, Fault> {
        if !arguments.is_object() {
            return Err(Fault::Invalid("the arguments must be a JSON object".to_owned()));
        }
        if self.is_federated(name) {
            return self.bridged_tool(&caller, name, arguments).await;
        }
        let call_hash = catalog::is_verb_or_alias(name).then(|| reply::call_hash(name, &arguments));
        let tool = catalog::find(name, &mut arguments)?;
        if !tool.is_served_by(self.role) {
            return Err(Fault::NotFound(format!("this server is only a {}; call {name} on a forge", self.role)));
        }
        let session = SessionArguments::deserialize(&arguments).map_err(|error| Fault::Invalid(error.to_string()))?;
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
        work: impl FnOnce(&mut Call) -> Result<T, Fault> + Send + 'static,
    ) -> Result<T, Fault> {
        let ((sender, mut answer), server) = (oneshot::channel(), self.clone());
        let (wish, cancellation) = (caller.following.cancellation.clone(), Arc::new(AtomicBool::new(false)));
        let flag = cancellation.clone();
        tokio::task::spawn_blocking(move || match Call::new(server, caller, cancellation) {
            Err(fault) => _ = sender.send(Err(fault)),
            Ok(mut call) => {
                let _ = sender.send(work(&mut call));
                // Nobody is left to tell of a failure, and the job's record is closed by the next run.
                let _ =
                    call.job.map(|(run, job)| call.server.forge.keep(&call.workplace, &run, job, Streams::Captured));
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
    fn new(server: Arc<Server>, caller: Caller, cancellation: Arc<AtomicBool>) -> Result<Self, Fault> {
        let (workplace, evidence) =
            (server.forge.workplace_for(&server.cwd, &caller.name)?, server.evidence_of(&caller)?);
        Ok(Self {
            server,
            caller,
            workplace,
            evidence,
            state_hash: None,
            timeout: None,
            connection: None,
            cancellation,
            job: None,
        })
    }

    pub(crate) fn memory(&self) -> Result<(Memory, Hand), Fault> {
        let (caller, session) = (&self.caller, self.caller.session.as_deref());
        let hand = match caller.agent {
            Some(_) => Hand::of_chat(&self.workplace, session.unwrap_or_default()),
            None => Hand::of_actor(&caller.name, session, caller.oversees()),
        };
        Ok((Memory::open(&self.server.forge, &self.workplace)?, hand))
    }

    /// For work that is no action, and so meets no judge.
    pub(crate) fn needs_good_standing(&self) -> Result<(), Fault> {
        self.evidence
            .conduct
            .stopped_for
            .as_ref()
            .map_or(Ok(()), |cause| Err(Fault::Forbidden(format!("this session is stopped: {cause}"))))
    }

    pub(crate) fn action(&self, operation: Operation) -> Action {
        self.caller.action(&self.workplace, operation)
    }

    /// `then` makes the reply if the action passes the gate.
    pub(crate) fn perform(
        &mut self,
        action: Action,
        then: impl FnOnce(&Self, Passed) -> Result<Value, Fault>,
    ) -> Result<Value, Fault> {
        let (evidence, state_hash) = (Some(&self.evidence), self.state_hash.as_deref());
        let manner = Manner {
            streams: Streams::Captured,
            timeout: self.timeout,
            evidence,
            state_hash,
            cancellation: Some(&self.cancellation),
            connection: self.connection.as_ref(),
            ..Manner::QUIET
        };
        match self.server.forge.perform(&self.workplace, action, &manner)? {
            Performed::Refused(refusal) => {
                self.server.note_ruling(&self.caller, &refusal.ruling)?;
                Ok(reply::refused(&refusal))
            }
            Performed::Ran { run, judgement, mut ran } => {
                self.job = ran.job.take().map(|job| (run.clone(), job));
                self.server.note_ruling(&self.caller, &judgement.ruling)?;
                // Orders in a README need not look like orders, and aforge's own agent reads whatever is there.
                let distrusts_project =
                    self.caller.agent.is_some() && self.workplace.chat().trust_project_text != Some(true);
                self.server.note_effects(&self.caller, &judgement.ruling.effects, distrusts_project)?;
                match &ran.outcome.ending {
                    Ending::Failed(cause) => Err(Fault::Conflict(format!("run {run} failed: {cause}"))),
                    _ => then(self, Passed { reply: reply::passed(&run, &judgement.ruling), ran: *ran }),
                }
            }
        }
    }

    /// Adds a warning to the reply if `text` holds orders for a model.
    pub(crate) fn screened(&self, reply: Value, source: &str, text: &str) -> Result<Value, Fault> {
        let warning = self.server.screen(&self.caller, source, text)?;
        Ok(reply::merged(reply, warning.map(|warning| serde_json::json!({"injection": warning})).unwrap_or_default()))
    }
}
