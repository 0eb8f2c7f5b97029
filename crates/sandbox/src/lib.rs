//! Runs one command with no more than its rights, and sees that all of it stops.
//!
//! aforge starts a copy of itself, the supervisor, inside bubblewrap if that works here. The supervisor starts the
//! command under Landlock and seccomp, answers the system calls that need a decision, and outlives every process in the
//! tree.

mod affinity;
mod alerts;
mod broker;
mod browser;
mod bubblewrap;
mod concealment;
mod connection;
mod daemon;
mod detaching;
mod devices;
mod environment;
mod files;
mod halt;
mod jobs;
mod journal;
mod layout;
mod local_services;
mod overlays;
mod own_processes;
mod proxy;
mod relay;
mod requests;
mod run_cache;
mod scanning;
mod signals;
mod spec;
mod supervise;
mod supervisor;
#[expect(unsafe_code, reason = "process set-up and seccomp calls that have no safe wrapper")]
mod sys;
mod terminal;
mod tool;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use aforge_core::Tier;

pub use crate::alerts::{leave_parent, ring_terminal, start_own_helper};
pub use crate::broker::{
    Broker, Door, DoorInput, GitAuthorizer, RefUpdate, SHIM_ARGUMENT, User, read_updates, secrets_among, shim_main,
};
pub use crate::browser::show_in_browser;
pub use crate::concealment::{Concealment, Substitute};
pub use crate::connection::{Connection, SecretEnv};
pub use crate::daemon::{JobDaemon, Side};
pub use crate::detaching::Detached;
pub use crate::files::kept_file;
pub use crate::halt::Halt;
pub use crate::jobs::{Job, JobEntry, Jobs, Listed};
pub use crate::journal::{
    ConnectAnswer, Journal, JournalScope, LogEntry, NoJournal, RefusedWrite, Write, WriteAnswer, WriteKind,
    can_journal, is_listener_taken,
};
pub use crate::layout::{Layout, spare_scratch};
pub use crate::local_services::{ServiceAnswer, ServiceAuthorizer};
pub use crate::overlays::{Layers, Overlay};
pub use crate::own_processes::private_tmux;
pub use crate::proxy::{EgressAuthorizer, EgressRequest, Outbound, Proxy, TemporaryHosts, permitted_addresses};
pub use crate::relay::{Masking, Streams};
pub use crate::signals::Signals;
pub use crate::spec::{SandboxSpec, SpecInput, receive, send};
pub use crate::supervise::{CapturedOutput, StartInput, Supervised};
pub use crate::supervisor::{ListeningSocket, SUPERVISOR_ARGUMENT, listening_sockets, supervisor_main};
pub use crate::sys::{exit_at_once, exit_on_abort, landlock_version};
pub use crate::tool::{Tool, ToolInput, ToolResult};

/// Before this version Landlock cannot stop a file being truncated.
const OLDEST_LANDLOCK: u32 = 3;
/// Before this version Landlock forbids moving a file to another folder, whatever its rules say.
const OLDEST_LANDLOCK_THAT_MOVES: u32 = 2;

/// The sandbox could not be set up, or did not see a command through.
#[derive(Debug, thiserror::Error)]
pub enum SandboxError {
    /// The tier that the user asked for does not work on this machine.
    #[error("the {tier} sandbox was asked for, but {cause}; unset AFORGE_SANDBOX, or run `aforge doctor`")]
    Unavailable { tier: Tier, cause: String },
    /// A folder that the command needs could not be made.
    #[error("could not prepare {path} for the command: {source}")]
    Prepare { path: PathBuf, source: io::Error },
    /// A system call failed while the sandbox was being started or watched.
    #[error("could not start the sandbox: {0}; run `aforge doctor`")]
    Start(#[from] io::Error),
    /// The supervisor ended with this status before it reported how the command ended.
    #[error("the sandbox ended without a report ({0}); run `aforge doctor`")]
    Lost(std::process::ExitStatus),
}

/// Finds out which sandbox tier this machine can enforce, and remembers the answer.
#[derive(Debug, Clone)]
pub struct Sandbox {
    wanted: Option<Tier>,
    /// The result of trying bubblewrap is cached in this file.
    trial_cache: PathBuf,
    found: Arc<Mutex<Option<Tier>>>,
}

impl Sandbox {
    /// Makes a detector that keeps its cache in the folder `state`. With no tier wanted, it picks the strongest.
    pub fn new(wanted: Option<Tier>, state: &Path) -> Self {
        Self { wanted, trial_cache: state.join("bubblewrap-trial"), found: Arc::default() }
    }

    /// Returns the tier in which commands run. Fails if a tier was asked for that does not work here.
    pub fn tier(&self) -> Result<Tier, SandboxError> {
        let mut found = self.found.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(tier) = *found {
            return Ok(tier);
        }
        let tier = self.find_tier()?;
        tracing::debug!(%tier, was_requested = self.wanted.is_some(), "chose the sandbox tier");
        *found = Some(tier);
        Ok(tier)
    }

    fn find_tier(&self) -> Result<Tier, SandboxError> {
        if let Some(tier) = self.wanted {
            if let Some(cause) = self.obstacle(tier) {
                return Err(SandboxError::Unavailable { tier, cause });
            }
            return Ok(tier);
        }
        for tier in [Tier::Bubblewrap, Tier::Landlock] {
            let Some(cause) = self.obstacle(tier) else {
                return Ok(tier);
            };
            tracing::debug!(%tier, cause, "a sandbox tier is unavailable");
        }
        Ok(Tier::Uncontained)
    }

    /// Returns whether commands run in any sandbox. This is quicker than [`Self::tier`], which may try bubblewrap.
    pub fn contains(&self) -> Result<bool, SandboxError> {
        if self.wanted.is_none() && self.obstacle(Tier::Landlock).is_none() {
            return Ok(true);
        }
        Ok(self.tier()? != Tier::Uncontained)
    }

    /// Returns false if commands are known to run with no sandbox. This never tries bubblewrap.
    pub fn may_contain(&self) -> bool {
        self.wanted != Some(Tier::Uncontained) && (self.wanted.is_some() || self.obstacle(Tier::Landlock).is_none())
    }

    /// Returns the reason why `tier` does not work on this machine, or `None` if it works.
    pub fn obstacle(&self, tier: Tier) -> Option<String> {
        let landlock_version = sys::landlock_version();
        match tier {
            Tier::Bubblewrap => bubblewrap::obstacle(&self.trial_cache),
            Tier::Landlock if landlock_version == 0 => Some("this kernel has no Landlock".to_owned()),
            Tier::Landlock if landlock_version < OLDEST_LANDLOCK => {
                Some("this kernel's Landlock is older than that of Linux 6.2".to_owned())
            }
            _ => None,
        }
    }

    /// Clears what was found out, so that the next call tries bubblewrap again.
    pub fn forget(&self) {
        *self.found.lock().unwrap_or_else(PoisonError::into_inner) = None;
        // If there is no cache file, there is nothing to forget.
        let _ = std::fs::remove_file(&self.trial_cache);
    }
}
