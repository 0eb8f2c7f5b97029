//! Serves the judge and the forge over MCP, A2A and HTTP.
//!
//! Every transport finds out who is calling, and then calls a tool or one of arifOS's verbs by its name.

mod a2a;
mod call;
mod catalog;
mod decisions;
mod drift;
mod error;
mod http;
mod in_flight;
mod jobs;
mod keys;
mod mcp;
mod proposal;
mod reply;
mod verbs;

use aforge_tools::{Caller, Tools, ToolsOptions, run};
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use aforge_agent::Choice;
use aforge_core::{Band, STACK_BYTES};
use aforge_engine::Engine;
use aforge_fleet::Telemetry;
use serde_json::Value;
use strum::{Display, EnumString};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Semaphore;

use crate::decisions::DecisionBatcher;
pub use crate::error::ApiError;
pub use crate::http::cockpit::sign_in::{SignIn, new_sign_in, running_cockpit};
pub use crate::http::{Listening, serve_witness};
use crate::keys::Keys;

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

/// The transports of one folder's tools, and the verbs of arifOS.
pub struct Server {
    tools: Arc<Tools>,
    role: Role,
    lists_aliases: bool,
    keys: Arc<Keys>,
    decisions: DecisionBatcher,
    readiness: http::Readiness,
    drift: drift::LastDrift,
    /// Each client of `/events` takes one permit.
    streams: Arc<Semaphore>,
    tasks: a2a::Tasks,
    in_flight: in_flight::InFlightRequests,
    pub telemetry: Telemetry,
    started: Instant,
}

impl Server {
    /// Starts the threads that rule, and listens on nothing yet.
    pub fn new(engine: &Engine, cwd: &Path, role: Role, lists_aliases: bool) -> Result<Arc<Self>, ApiError> {
        let context = engine.context(cwd)?;
        if role == Role::Forge && context.remote_judge().is_none() {
            let why = context.config_error.unwrap_or("name its judge under [judge] in your own aforge.toml".to_owned());
            return Err(ApiError::Invalid(format!("a forge cannot rule by itself; {why}")));
        }
        let keys = Arc::new(Keys::load(engine)?);
        let options = ToolsOptions { choice: Choice::default(), has_forge: role.has_forge(), keys: Some(keys.clone()) };
        let tools = Tools::new(engine, cwd, options)?;
        Ok(Arc::new(Self {
            role,
            lists_aliases,
            keys,
            decisions: DecisionBatcher::start(&tools.engine, &tools.cwd)?,
            readiness: http::Readiness::default(),
            drift: drift::LastDrift::default(),
            streams: Arc::new(Semaphore::new(http::MAX_STREAMS)),
            tasks: a2a::Tasks::new(&tools.engine, &tools.cwd),
            in_flight: Default::default(),
            telemetry: Telemetry::new(&tools.engine),
            started: Instant::now(),
            tools,
        }))
    }

    /// Speaks MCP on the standard streams until the client closes them.
    pub fn serve_stdio(self: Arc<Self>, actor: &str) -> Result<(), ApiError> {
        let caller = Caller::local(actor, Band::Full)?;
        run(self.tools.connected(async {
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
        run(self.tools.connected(http::serve(self.clone(), listening, on_ready)))
    }

    /// One call from this process.
    pub fn call_as(self: &Arc<Self>, actor: &str, band: Band, tool: &str, arguments: Value) -> Result<Value, ApiError> {
        run(self.call(Caller::local(actor, band)?, tool, arguments))
    }
}
