//! The tools that MCP, HTTP, A2A, chat, plans and code mode all call.
//!
//! A tool turns its arguments into a request to the engine, and returns a typed [`ToolReply`]. No tool has a gate of
//! its own, and none knows of a socket.

mod arguments;
mod call;
mod caller;
mod catalog;
mod chat_host;
pub mod code;
mod error;
mod federated;
pub mod files;
mod finding;
pub mod history;
pub mod json;
mod memory;
mod observe;
mod plan_host;
mod reply;
pub mod shell;
mod walk;
mod web;

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Once, OnceLock, PoisonError, Weak};
use std::time::Duration;

use aforge_agent::{Choice, Models};
use aforge_core::STACK_BYTES;
use aforge_engine::Engine;
use aforge_federation::Federation;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub use crate::arguments::{Schema, parse, schema_of, text_of};
pub use crate::call::Call;
pub use crate::caller::{Caller, KeyCheck, band_of_session, random_id, session_id};
pub use crate::catalog::Tool;
pub use crate::chat_host::{ChatHost, Interrupts};
pub use crate::error::ToolError;
pub use crate::federated::tool_result;
pub use crate::plan_host::{LocalCaller, PlanHost};
pub use crate::reply::{CommandOutput, JudgedRun, ToolAnswer, ToolReply};

/// Calls beyond these wait their turn. A background job keeps its thread, and so does a server that aforge has started.
const MAX_THREADS: usize = 256;
const MAX_BACKGROUND_PLANS: usize = 32;
/// A command has two seconds to obey SIGTERM, and then its outcome must be recorded.
const CLOSING_TIMEOUT: Duration = Duration::from_secs(10);

/// The tools of one folder, with the federated servers and the models that they can reach.
pub struct Tools {
    pub engine: Engine,
    /// The folder in which every call works.
    pub cwd: PathBuf,
    pub federation: Federation,
    /// Whether this process may run commands and change files. A judge alone may not.
    pub has_forge: bool,
    /// Is cancelled when the process is stopping.
    pub closing: CancellationToken,
    keys: Option<Arc<dyn KeyCheck>>,
    connecting: Once,
    choice: Choice,
    models: OnceLock<Models>,
    background_plans: Arc<Semaphore>,
    /// The threads that may still owe the ledger an outcome.
    threads: TaskTracker,
    /// The flags that ask the commands of those threads to stop.
    cancellations: Mutex<Vec<Weak<AtomicBool>>>,
}

/// How a process wants its tools set up.
pub struct ToolsOptions {
    /// The models that the person named.
    pub choice: Choice,
    /// Whether this process may run commands and change files.
    pub has_forge: bool,
    /// Says whether a caller's API key still counts. Only a server has callers with keys.
    pub keys: Option<Arc<dyn KeyCheck>>,
}

impl ToolsOptions {
    /// Returns the options for a command that calls the tools from its own process.
    pub fn local(choice: Choice) -> Self {
        Self { choice, has_forge: true, keys: None }
    }
}

impl Tools {
    /// Starts no thread, and connects to nothing.
    pub fn new(engine: &Engine, cwd: &Path, options: ToolsOptions) -> Result<Arc<Self>, ToolError> {
        let (engine, choice) = options.choice.register(engine)?;
        let context = engine.context(cwd)?;
        let servers = if options.has_forge { context.servers() } else { Default::default() };
        Ok(Arc::new(Self {
            federation: Federation::new(&engine, &context.cwd, servers),
            engine,
            cwd: context.cwd,
            has_forge: options.has_forge,
            closing: CancellationToken::new(),
            keys: options.keys,
            connecting: Once::new(),
            choice,
            models: OnceLock::new(),
            background_plans: Arc::new(Semaphore::new(MAX_BACKGROUND_PLANS)),
            threads: TaskTracker::new(),
            cancellations: Mutex::default(),
        }))
    }

    /// Keeps the federation connected while `work` lasts, and then closes the tools.
    pub async fn connected<T>(&self, work: impl Future<Output = T>) -> T {
        self.connect();
        let result = work.await;
        self.close().await;
        result
    }

    /// Returns the models. Call this only on a thread of the runtime.
    pub fn models(&self) -> &Models {
        self.models.get_or_init(|| Models::new(&self.engine, self.choice.clone(), Handle::current()))
    }

    /// Runs a plan on a thread that no call waits for. `prepare` says whether the plan was admitted, and gives its work.
    pub fn spawn_plan<Work: FnOnce() + Send + 'static>(
        &self,
        prepare: impl FnOnce() -> Result<Option<Work>, ToolError>,
    ) -> Result<(), ToolError> {
        let Ok(place) = self.background_plans.clone().try_acquire_owned() else {
            let why = format!("{MAX_BACKGROUND_PLANS} plans are in the background already; wait for one");
            return Err(ToolError::Unavailable(why));
        };
        let Some(work) = prepare()? else { return Ok(()) };
        let tracked = self.threads.token();
        std::thread::Builder::new().stack_size(STACK_BYTES).spawn(move || {
            work();
            drop((place, tracked));
        })?;
        Ok(())
    }

    /// Starts connecting to the federated servers. Call this only on a thread of the runtime.
    fn connect(&self) {
        self.connecting.call_once(|| self.federation.start());
    }

    /// Stops whatever is still running, and waits until its outcome is recorded.
    async fn close(&self) {
        self.closing.cancel();
        let cancellations = std::mem::take(&mut *self.cancellations.lock().unwrap_or_else(PoisonError::into_inner));
        for flag in cancellations.iter().filter_map(Weak::upgrade) {
            flag.store(true, Ordering::Relaxed);
        }
        self.threads.close();
        let (ended, ()) =
            tokio::join!(tokio::time::timeout(CLOSING_TIMEOUT, self.threads.wait()), self.federation.close());
        if ended.is_err() {
            tracing::warn!(calls = self.threads.len(), "some calls had not ended when the process stopped");
        }
    }

    /// Returns a flag that asks one call's command to stop. Closing the tools sets it.
    fn new_cancellation(&self) -> Arc<AtomicBool> {
        let flag = Arc::new(AtomicBool::new(self.threads.is_closed()));
        let mut all = self.cancellations.lock().unwrap_or_else(PoisonError::into_inner);
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&flag));
        flag
    }
}

/// Runs `work` on a runtime whose threads have stack enough for the pipeline.
pub fn run<T, E: From<std::io::Error>>(work: impl Future<Output = Result<T, E>>) -> Result<T, E> {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.enable_all().thread_stack_size(STACK_BYTES).max_blocking_threads(MAX_THREADS).build()?;
    let result = runtime.block_on(work);
    runtime.shutdown_background();
    result
}

#[cfg(test)]
mod tests;
