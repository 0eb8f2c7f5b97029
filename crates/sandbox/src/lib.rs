//! Runs one command with no more than its rights, and sees that all of it stops.
//!
//! aforge starts a copy of itself, the supervisor, inside bubblewrap if that works here. The supervisor starts the command
//! under Landlock and seccomp, answers the system calls that need a decision, and outlives every process in the tree.

mod browser;
mod bubblewrap;
mod connection;
mod daemon;
mod detaching;
mod halt;
mod jobs;
mod layout;
mod overlays;
mod proxy;
mod questions;
mod relay;
mod spec;
mod supervise;
mod supervisor;
#[expect(unsafe_code, reason = "process set-up and seccomp calls that have no safe wrapper")]
mod sys;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use aforge_core::Tier;

pub use crate::browser::show_in_browser;
pub use crate::connection::{Connection, SecretEnv};
pub use crate::daemon::{JobDaemon, Side};
pub use crate::detaching::Detached;
pub use crate::halt::Halt;
pub use crate::jobs::{Job, JobEntry, Jobs, Listed};
pub use crate::layout::{Layout, spare_scratch};
pub use crate::overlays::{Layers, Overlay};
pub use crate::proxy::{EgressAuthorizer, EgressRequest, Proxy, TemporaryHosts, permitted_addresses};
pub use crate::relay::Streams;
pub use crate::spec::{SandboxSpec, receive, send};
pub use crate::supervise::{CapturedOutput, Signals, Supervised};
pub use crate::supervisor::{SUPERVISOR_ARGUMENT, supervisor_main};
pub use crate::sys::{close_inherited, exit_at_once, fork, landlock_version};

/// Before this version Landlock cannot stop a file being truncated.
const OLDEST_LANDLOCK: u32 = 3;

#[derive(Debug, thiserror::Error)]
pub enum SandboxError {
    #[error("the {tier} sandbox was asked for, but {cause}; unset AFORGE_SANDBOX, or run `aforge doctor`")]
    Unavailable { tier: Tier, cause: String },
    #[error("could not prepare {path} for the command: {source}")]
    Prepare { path: PathBuf, source: io::Error },
    #[error("could not start the sandbox: {0}; run `aforge doctor`")]
    Start(#[from] io::Error),
    #[error("the sandbox ended without a report ({0}); run `aforge doctor`")]
    Lost(std::process::ExitStatus),
}

/// Finds out what this machine can enforce.
#[derive(Clone)]
pub struct Sandbox {
    wanted: Option<Tier>,
    /// Where the result of trying bubblewrap is remembered.
    memo: PathBuf,
    found: Arc<Mutex<Option<Tier>>>,
}

impl Sandbox {
    /// With no tier wanted, the strongest available is used.
    pub fn new(wanted: Option<Tier>, state: &Path) -> Self {
        Self { wanted, memo: state.join("bubblewrap-trial"), found: Arc::default() }
    }

    pub fn tier(&self) -> Result<Tier, SandboxError> {
        let mut found = self.found.lock().unwrap_or_else(PoisonError::into_inner);
        found.map_or_else(|| self.find_tier().map(|tier| *found.insert(tier)), Ok)
    }

    fn find_tier(&self) -> Result<Tier, SandboxError> {
        let Some(tier) = self.wanted else {
            let works = |tier: &Tier| self.obstacle(*tier).is_none();
            return Ok([Tier::Bubblewrap, Tier::Landlock].into_iter().find(works).unwrap_or(Tier::Uncontained));
        };
        self.obstacle(tier).map_or(Ok(tier), |cause| Err(SandboxError::Unavailable { tier, cause }))
    }

    /// Quicker than [`Self::tier`], since it need not know which sandbox.
    pub fn contains(&self) -> Result<bool, SandboxError> {
        Ok((self.wanted.is_none() && self.obstacle(Tier::Landlock).is_none()) || self.tier()? != Tier::Uncontained)
    }

    /// Why a tier does not work here, if it does not.
    pub fn obstacle(&self, tier: Tier) -> Option<String> {
        match (tier, crate::sys::landlock_version()) {
            (Tier::Bubblewrap, _) => bubblewrap::obstacle(&self.memo),
            (Tier::Landlock, 0) => Some("this kernel has no Landlock".to_owned()),
            (Tier::Landlock, ..OLDEST_LANDLOCK) => {
                Some("this kernel's Landlock is older than that of Linux 6.2".to_owned())
            }
            _ => None,
        }
    }

    /// Makes the next question try bubblewrap again.
    pub fn forget(&self) {
        *self.found.lock().unwrap_or_else(PoisonError::into_inner) = None;
        // If there is no memo, there is nothing to forget.
        let _ = std::fs::remove_file(&self.memo);
    }
}
