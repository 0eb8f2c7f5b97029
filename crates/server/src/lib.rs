//! Serves the judge and the forge over MCP, A2A and HTTP.
//!
//! Every transport finds out who is calling and then calls a tool by its name. No tool has a gate of its own.

mod a2a;
mod bridge;
mod call;
mod callers;
mod catalog;
mod chat;
mod conduct;
mod decisions;
mod fault;
mod http;
mod in_flight;
mod jobs;
mod mcp;
mod plan_host;
mod proposal;
mod reply;
mod tools;
mod verbs;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Once, OnceLock};
use std::time::Instant;

use aforge_agent::{Choice, Models};
use aforge_core::{Band, STACK_BYTES};
use aforge_engine::Engine;
use aforge_federation::Federation;
use aforge_fleet::Telemetry;
use serde_json::Value;
use strum::{Display, EnumString};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use crate::callers::{Caller, Keys};
pub use crate::chat::{ChatHost, Interrupts};
use crate::conduct::Sessions;
use crate::decisions::DecisionBatcher;
pub use crate::fault::ApiError;
pub use crate::http::cockpit::sign_in::{SignIn, new_sign_in, running_cockpit};
pub use crate::http::{Listening, serve_witness};
pub use crate::plan_host::{PERSON, PlanHost};

/// Calls beyond these wait their turn. A background job keeps its thread, and so does a server that aforge has started.
const MAX_THREADS: usize = 256;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Display, EnumString)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum Role {
    All,
    /// Rules and records, and runs nothing.
    Judge,
    /// Runs only what a judge elsewhere has granted.
    Forge,
    /// Upstream's MIND service: `arif_think` alone.
    Mind,
    /// Upstream's MEMORY service: `arif_memory` alone.
    Memory,
}

impl Role {
    pub fn default_port(self) -> u16 {
        match self {
            Self::Mind => 51001,
            Self::Memory => 51002,
            _ => 7071,
        }
    }

    pub(crate) fn has_forge(self) -> bool {
        matches!(self, Self::All | Self::Forge)
    }
}

pub struct Server {
    engine: Engine,
    cwd: PathBuf,
    role: Role,
    lists_aliases: bool,
    keys: Keys,
    conducts: Sessions,
    decisions: DecisionBatcher,
    readiness: http::Readiness,
    federation: Federation,
    connecting: Once,
    /// The places for plans that no call waits for.
    background: Arc<Semaphore>,
    choice: Choice,
    models: OnceLock<Models>,
    tasks: a2a::Tasks,
    in_flight: in_flight::InFlightRequests,
    /// Ends the streams that would otherwise never end.
    closing: CancellationToken,
    pub telemetry: Telemetry,
    started: Instant,
}

impl Server {
    pub fn new(engine: &Engine, cwd: &Path, role: Role, lists_aliases: bool) -> Result<Arc<Self>, ApiError> {
        Self::with_models(engine, cwd, (role, lists_aliases), Choice::default())
    }

    pub fn with_models(
        engine: &Engine,
        cwd: &Path,
        (role, lists_aliases): (Role, bool),
        choice: Choice,
    ) -> Result<Arc<Self>, ApiError> {
        let (engine, choice) = choice.register(engine)?;
        let (engine, context) = (&engine, engine.context(cwd)?);
        if role == Role::Forge && context.remote_judge().is_none() {
            let why = context.config_error.unwrap_or("name its judge under [judge] in your own aforge.toml".to_owned());
            return Err(ApiError::Invalid(format!("a forge cannot rule by itself; {why}")));
        }
        let servers = if role.has_forge() { context.servers() } else { Default::default() };
        Ok(Arc::new(Self {
            federation: Federation::new(engine, &context.cwd, servers),
            tasks: a2a::Tasks::new(engine, &context.cwd),
            connecting: Once::new(),
            background: Arc::new(Semaphore::new(verbs::MAX_IN_BACKGROUND)),
            choice,
            models: OnceLock::new(),
            in_flight: Default::default(),
            closing: CancellationToken::new(),
            keys: Keys::load(engine)?,
            conducts: Sessions::default(),
            decisions: DecisionBatcher::start(engine, &context.cwd)?,
            readiness: http::Readiness::default(),
            telemetry: Telemetry::new(engine),
            started: Instant::now(),
            engine: engine.clone(),
            cwd: context.cwd,
            role,
            lists_aliases,
        }))
    }

    /// Speaks MCP on the standard streams until the client closes them.
    pub fn serve_stdio(self: Arc<Self>, actor: &str) -> Result<(), ApiError> {
        let caller = Caller::local(actor, Band::Full)?;
        run(self.federated(async {
            let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
            tokio::select! {
                served = mcp::serve_stdio(self.clone(), caller) => served,
                _ = terminate.recv() => Ok(()),
                _ = interrupt.recv() => Ok(()),
            }
        }))
    }

    /// Serves until SIGINT or SIGTERM. `on_ready` hears the address.
    pub fn serve_http(self: Arc<Self>, listening: &Listening, on_ready: impl FnOnce(&str)) -> Result<(), ApiError> {
        run(self.federated(http::serve(self.clone(), listening, on_ready)))
    }

    /// Keeps the federation connected while `work` lasts.
    async fn federated<T>(&self, work: impl Future<Output = T>) -> T {
        self.connect();
        let result = work.await;
        self.federation.close().await;
        result
    }

    /// Only on a thread of the runtime.
    pub(crate) fn connect(&self) {
        self.connecting.call_once(|| self.federation.start());
    }

    /// Only on a thread of the runtime.
    pub(crate) fn models(&self) -> &Models {
        self.models.get_or_init(|| Models::new(&self.engine, self.choice.clone(), tokio::runtime::Handle::current()))
    }

    /// One call from this process.
    pub fn call_as(self: &Arc<Self>, actor: &str, band: Band, tool: &str, arguments: Value) -> Result<Value, ApiError> {
        run(self.call(Caller::local(actor, band)?, tool, arguments))
    }
}

/// Runs `work` on a runtime whose threads can take the one path.
pub fn run<T>(work: impl Future<Output = Result<T, ApiError>>) -> Result<T, ApiError> {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.enable_all().thread_stack_size(STACK_BYTES).max_blocking_threads(MAX_THREADS).build()?;
    let result = runtime.block_on(work);
    runtime.shutdown_background();
    result
}
