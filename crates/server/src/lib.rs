//! Serves the judge and the forge over MCP and HTTP.
//!
//! Every transport finds out who is calling and then calls a tool by its name. No tool has a gate of its own.

mod call;
mod callers;
mod catalog;
mod conduct;
mod deciders;
mod fault;
mod http;
mod mcp;
mod proposal;
mod reply;
mod tools;
mod verbs;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use aforge_core::Band;
use aforge_forge::Forge;
use serde_json::Value;
use strum::{Display, EnumString};

use crate::callers::{Caller, Keys};
use crate::conduct::Conducts;
use crate::deciders::Deciders;
pub use crate::fault::Fault;
pub use crate::http::Listening;

/// As much as the inspector needs for the deepest command that it accepts.
const STACK_BYTES: usize = 16 << 20;
/// Calls beyond these wait their turn. A background job keeps its thread.
const MOST_THREADS: usize = 128;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Display, EnumString)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum Role {
    All,
    /// Rules and records, and runs nothing.
    Judge,
    /// Runs only what a judge elsewhere has granted.
    Forge,
}

pub struct Server {
    forge: Forge,
    cwd: PathBuf,
    role: Role,
    lists_aliases: bool,
    keys: Keys,
    conducts: Conducts,
    deciders: Deciders,
    readiness: http::Readiness,
    started: Instant,
}

impl Server {
    pub fn new(forge: &Forge, cwd: &Path, role: Role, lists_aliases: bool) -> Result<Arc<Self>, Fault> {
        let workplace = forge.workplace(cwd)?;
        if role == Role::Forge && workplace.remote_judge().is_none() {
            let why = workplace.mistake.unwrap_or("name its judge under [judge] in your own aforge.toml".to_owned());
            return Err(Fault::Invalid(format!("a forge cannot rule by itself; {why}")));
        }
        Ok(Arc::new(Self {
            keys: Keys::load(forge)?,
            conducts: Conducts::default(),
            deciders: Deciders::start(forge, &workplace.cwd)?,
            readiness: http::Readiness::default(),
            started: Instant::now(),
            forge: forge.clone(),
            cwd: workplace.cwd,
            role,
            lists_aliases,
        }))
    }

    /// Speaks MCP on the standard streams until the client closes them.
    pub fn serve_stdio(self: Arc<Self>, actor: &str) -> Result<(), Fault> {
        let caller = Caller::local(actor, Band::Full)?;
        run(mcp::serve_stdio(self, caller))
    }

    /// Serves until SIGINT or SIGTERM. `on_ready` hears the address.
    pub fn serve_http(self: Arc<Self>, listening: &Listening, on_ready: impl FnOnce(&str)) -> Result<(), Fault> {
        run(http::serve(self, listening, on_ready))
    }

    /// One call from this process.
    pub fn call_as(self: &Arc<Self>, actor: &str, band: Band, tool: &str, arguments: Value) -> Result<Value, Fault> {
        run(self.call(Caller::local(actor, band)?, tool, arguments))
    }
}

fn run<T>(work: impl Future<Output = Result<T, Fault>>) -> Result<T, Fault> {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.enable_all().thread_stack_size(STACK_BYTES).max_blocking_threads(MOST_THREADS).build()?;
    let result = runtime.block_on(work);
    runtime.shutdown_background();
    result
}
