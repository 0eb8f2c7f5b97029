//! One call of a tool, and its two ways through the pipeline: as a sandboxed command, or as work done in this process.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use aforge_agent::{Memory, MemoryOwner};
use aforge_core::{Ending, Operation, Secrets, SessionState};
use aforge_engine::{ApprovalRef, LiveJob, ProjectContext, Reply, Request, RunOptions, Shown, WorkResult};
use aforge_sandbox::{Connection, Streams};
use serde_json::Value;
use tokio::sync::oneshot;

use crate::{Caller, Tool, ToolAnswer, ToolError, ToolReply, Tools};

/// The exit status in the outcome of a tool that could not do its work.
const FAILURE_STATUS: u8 = 1;

/// One call, on a thread that may block.
pub struct Call {
    pub tools: Arc<Tools>,
    pub caller: Caller,
    /// The project and its policy, as they stood when the call began.
    pub context: ProjectContext,
    /// Names an earlier decision, whose grant the call's action is to use.
    pub state_hash: Option<String>,
    pub(crate) timeout: Option<Duration>,
    pub(crate) cancellation: Arc<AtomicBool>,
    /// What a command has left running, with the id of its run.
    job: Option<(String, LiveJob)>,
}

/// The result of work that a tool did in this process.
pub(crate) struct Worked {
    fields: Value,
    shown: Option<Shown>,
}

impl Worked {
    /// Returns a result with no text from a file or a stranger in it.
    pub(crate) fn facts(fields: Value) -> Self {
        Self { fields, shown: None }
    }

    /// Returns a result that gives its caller `text`, which came from `source`.
    pub(crate) fn showing(fields: Value, source: &str, text: String) -> Self {
        Self { fields, shown: Some(Shown { source: source.to_owned(), text, content: Vec::new() }) }
    }
}

impl Tools {
    /// Calls one of aforge's own tools, or a federated one, by its name.
    pub async fn call(self: &Arc<Self>, caller: Caller, name: &str, arguments: Value) -> Result<ToolReply, ToolError> {
        if !arguments.is_object() {
            return Err(ToolError::Invalid("the arguments must be a JSON object".to_owned()));
        }
        match Tool::named(name) {
            Some(tool) => self.blocking(caller, move |call| tool.call(call, &arguments)).await,
            None => self.call_federated_tool(&caller, name, arguments).await,
        }
    }

    /// Does `work` on a thread that may block. The thread answers first, and then stays with any job that the call has
    /// left. A panic in `work` ends this call alone.
    pub async fn blocking<T, E>(
        self: &Arc<Self>,
        caller: Caller,
        work: impl FnOnce(&mut Call) -> Result<T, E> + Send + 'static,
    ) -> Result<T, E>
    where
        T: Send + 'static,
        E: From<ToolError> + Send + 'static,
    {
        let (sender, mut answer) = oneshot::channel();
        let cancelled = caller.control.cancellation.clone();
        let cancellation = self.new_cancellation();
        let flag = cancellation.clone();
        let tools = self.clone();
        // If the caller has gone, nobody takes the answer, and the ledger has it all the same.
        self.threads.spawn_blocking(move || match Call::new(tools, caller, cancellation) {
            Err(error) => _ = sender.send(Err(error.into())),
            Ok(mut call) => {
                let _ = sender.send(work(&mut call));
                call.supervise_job();
            }
        });
        let answer = match cancelled.run_until_cancelled(&mut answer).await {
            Some(answer) => answer,
            None => {
                flag.store(true, Ordering::Relaxed);
                answer.await
            }
        };
        let why = "this call ended in a fault in aforge; please report it, with what aforge printed";
        answer.unwrap_or_else(|_| Err(ToolError::Internal(why.to_owned()).into()))
    }
}

impl Call {
    fn new(tools: Arc<Tools>, caller: Caller, cancellation: Arc<AtomicBool>) -> Result<Self, ToolError> {
        let context = tools.engine.context(&tools.cwd)?;
        Ok(Self { tools, caller, context, state_hash: None, timeout: None, cancellation, job: None })
    }

    /// Makes the caller's request to do `operation`.
    pub fn request(&self, operation: Operation) -> Request {
        let mut request = Request::new(self.caller.principal(), &self.context, operation);
        request.approval = match &self.state_hash {
            Some(hash) => Some(ApprovalRef::Decision(hash.clone())),
            None => self.caller.plan.clone().map(ApprovalRef::Plan),
        };
        request
    }

    /// Opens the memory, and says whose entries this caller may see.
    pub fn memory(&self) -> Result<(Memory, MemoryOwner), ToolError> {
        let session = self.caller.session.as_deref();
        let owner = match self.caller.agent {
            Some(_) => MemoryOwner::of_chat(&self.context, session.unwrap_or_default()),
            None => MemoryOwner::of_actor(&self.caller.name, session, self.caller.oversees()),
        };
        Ok((Memory::open(&self.tools.engine, &self.context)?, owner))
    }

    /// Returns what the caller has done and read so far.
    pub fn session_state(&self) -> Result<SessionState, ToolError> {
        Ok(self.tools.engine.session_state(&self.caller.principal())?)
    }

    /// Fails if the kill switch has stopped the caller. This is for work that is no action, and so meets no judge.
    pub fn needs_good_standing(&self) -> Result<(), ToolError> {
        match self.session_state()?.stopped_for {
            Some(cause) => Err(ToolError::Forbidden(format!("this session is stopped: {cause}"))),
            None => Ok(()),
        }
    }

    /// Scans text that is no action's output for orders to a model, and returns the signs that were found.
    pub fn scan(&self, source: &str, text: &str) -> Result<Vec<&'static str>, ToolError> {
        Ok(self.tools.engine.scan_for_injection(&self.caller.principal(), source, text)?)
    }

    /// Has the engine carry out a request, with its output captured. It is an error if aforge could not see it through.
    pub(crate) fn execute(&mut self, request: Request, connection: Option<&Connection>) -> Result<Reply, ToolError> {
        let options = RunOptions {
            streams: Streams::Captured,
            timeout: self.timeout,
            cancellation: Some(&self.cancellation),
            connection,
            ..RunOptions::default()
        };
        let mut reply = self.tools.engine.execute(&self.context, request, &options)?;
        if let Reply::Completed(completed) = &mut reply {
            self.job = completed.report.job.take().map(|job| (completed.run.clone(), job));
            if let Ending::Failed(cause) = &completed.report.outcome.ending {
                return Err(ToolError::Conflict(format!("run {} failed: {cause}", completed.run)));
            }
        }
        Ok(reply)
    }

    /// Does `work` in this process if the gate allows the request, and records how it came out. Its result is
    /// masked. Work that cuts text short must mask it first, and is given the secrets for that.
    pub(crate) fn carry_out(
        &self,
        request: Request,
        work: impl FnOnce(&Self, &Secrets) -> Result<Worked, ToolError>,
    ) -> Result<ToolReply, ToolError> {
        let engine = &self.tools.engine;
        let mut vault = engine.vault_for(&self.context)?;
        let authorized = match engine.authorize(&mut vault, &self.context, request, &RunOptions::default())?.allowed() {
            Ok(authorized) => authorized,
            Err(refusal) => return Ok(refusal.into()),
        };
        let running = authorized.begin(&mut vault, &self.context)?;
        let secrets = running.secrets(&self.context);
        let Worked { mut fields, shown } = match work(self, &secrets) {
            Ok(worked) => worked,
            Err(error) => {
                running.finish(&mut vault, &self.context, WorkResult::silent(Ending::Exited(FAILURE_STATUS)))?;
                return Err(error);
            }
        };
        secrets.mask_json(&mut fields);
        let result = WorkResult { shown, ..WorkResult::silent(Ending::Exited(0)) };
        let completed = running.finish(&mut vault, &self.context, result)?;
        if let Ending::Failed(cause) = &completed.report.outcome.ending {
            return Err(ToolError::Conflict(format!("run {} failed: {cause}", completed.run)));
        }
        Ok(ToolAnswer::of(&completed, fields).into())
    }

    fn supervise_job(self) {
        let Some((run, job)) = self.job else { return };
        // Nobody is left to tell of a failure, and the job's record is closed by the next run.
        if let Err(error) = self.tools.engine.supervise_job(&self.context, &run, job, Streams::Captured) {
            tracing::warn!(run, %error, "the end of a job could not be recorded");
        }
    }
}
