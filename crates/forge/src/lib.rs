//! The one path: inspect, judge, gate, snapshot, sandbox, receipt.
//!
//! Every entrance builds an [`Action`](aforge_core::Action) and calls [`Forge::perform`]. None has a gate of its own.

mod agents;
mod controls;
mod error;
mod folders;
mod history;
mod hosts;
mod keys;
mod path;
mod policy_files;
mod review;
mod text_file;
mod workplace;

use std::path::PathBuf;

use aforge_core::Tier;
use aforge_exec::{Halt, Jobs, Sandbox, Snapshots};
use aforge_vault::{LedgerKey, Vault};

pub use aforge_exec::{
    Change, Collected, Job, Keeper, LiveJob, Node, Progress, Ran, Record, Refusal, Side, SnapshotError, Store, Streams,
    UndoPlan, WARDEN_ARGUMENT, warden_main,
};
pub use aforge_inspect::{Aftermath, LeftVariable, is_unfinished, literal_words};
pub use aforge_judge::{Judgement, SCHEMA};
pub use aforge_vault::{Answer, Break, Ticket, TicketStatus, VaultError, Verified, Verifier};
pub use agents::{Agent, AgentCall, FileEdit, Installation, Intent, Launcher, Level, Reply};
pub use error::ForgeError;
pub use folders::Folders;
pub use history::PastRun;
pub use path::{Manner, Performed};
pub use review::{ExampleResult, Replayed, Suggestion};
pub use text_file::read_text;
pub use workplace::Workplace;

#[derive(Clone)]
pub struct Forge {
    pub folders: Folders,
    pub sandbox: Sandbox,
    pub jobs: Jobs,
    halt: Halt,
    snapshots: Snapshots,
}

impl Forge {
    /// Touches nothing on the disk. With no tier wanted, the strongest available is used.
    pub fn new(folders: Folders, wanted: Option<Tier>) -> Self {
        let state = |name: &str| -> PathBuf { folders.state.join(name) };
        let (halt, snapshots) = (Halt::new(state("halted")), Snapshots::new(state("snapshots")));
        Self {
            sandbox: Sandbox::new(wanted, &folders.state),
            jobs: Jobs::new(&folders.state),
            halt,
            snapshots,
            folders,
        }
    }

    pub fn from_environment() -> Result<Self, ForgeError> {
        let wanted = std::env::var_os("AFORGE_SANDBOX").map(|name| name.to_string_lossy().trim().to_owned());
        let wanted = wanted.filter(|name| !name.is_empty() && !name.eq_ignore_ascii_case("auto"));
        let wanted = wanted.map(|name| name.parse().map_err(|_| ForgeError::UnknownTier(name))).transpose()?;
        Ok(Self::new(Folders::locate()?, wanted))
    }

    pub fn vault(&self) -> Result<Vault, ForgeError> {
        self.folders.create()?;
        let key = LedgerKey::new(keys::load_or_create(&self.folders.state.join("vault.key"))?);
        Ok(Vault::open(&self.folders.state.join("vault.db"), key)?)
    }

    pub fn is_halted(&self) -> bool {
        self.halt.is_on()
    }
}
