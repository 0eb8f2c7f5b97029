//! The person's controls. A governed command can reach none of them, because it cannot reach the state.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use aforge_core::Event;
use aforge_sandbox::{Detached, Job};
use aforge_snapshot::Collected;

use crate::policy_files::PolicyFiles;
use crate::{Engine, EngineError, ProjectContext};

const CANCEL_TIMEOUT: Duration = Duration::from_secs(30);

impl Engine {
    /// Stops first and records afterwards, so that a broken vault cannot keep anything running. On a member of a team it
    /// stops only that machine.
    pub fn halt(&self, by: String) -> Result<(), EngineError> {
        self.folders.create()?;
        self.halt.switch_on().map_err(EngineError::state(&self.folders.state))?;
        self.record_halt("halt", Event::Halt { by }).map_err(|cause| EngineError::HaltUnrecorded(cause.into()))?;
        if self.joined.is_some() {
            return Ok(());
        }
        self.halt.settle(true).map_err(EngineError::state(&self.folders.state))
    }

    pub fn resume(&self, by: String) -> Result<(), EngineError> {
        self.record_halt("resume", Event::Resume { by }).map_err(|cause| EngineError::StillHalted(cause.into()))?;
        self.halt.settle(false).map_err(EngineError::state(&self.folders.state))
    }

    fn record_halt(&self, purpose: &str, event: Event) -> Result<(), EngineError> {
        match self.joined {
            Some(_) => self.note_in_team(purpose),
            None => Ok(self.vault()?.record(event).map(drop)?),
        }
    }

    /// From a member, for every machine.
    pub fn halt_team(&self, is_on: bool) -> Result<(), EngineError> {
        Ok(self.joined.as_ref().ok_or(EngineError::NoTeam)?.team.call("halt", &is_on)?)
    }

    /// Lets the project's policy files loosen, as they now stand, or takes that back. Returns the files.
    pub fn trust(&self, context: &ProjectContext, is_trusted: bool) -> Result<Vec<PathBuf>, EngineError> {
        let root = context.project().ok_or(EngineError::NoProject)?;
        let mut files = if is_trusted { PolicyFiles::of_project(root, &self.folders)? } else { PolicyFiles::default() };
        files.set_trusted(true);
        files.compile(&self.folders.home)?;
        let policy = is_trusted.then(|| files.digest());
        self.vault()?.record(Event::Trust { project: root.to_owned(), policy, by: person() })?;
        files.remember_trust(root, &self.folders, is_trusted)?;
        Ok(files.all().map(|source| source.path.clone()).collect())
    }

    /// Call this with one thread, and with no database open.
    pub fn detach(&self, context: &ProjectContext, command: &str) -> Result<Detached, EngineError> {
        self.folders.create()?;
        self.jobs
            .detach(aforge_vault::new_id()?, context.project(), command, &self.halt)
            .map_err(EngineError::state(&self.folders.state))
    }

    /// Returns once the job has gone.
    pub fn cancel(&self, prefix: &str) -> Result<Job, EngineError> {
        let prefix = prefix.trim().to_lowercase();
        let named = || -> Vec<Job> {
            self.jobs.list().into_iter().filter(|job| !prefix.is_empty() && job.id.starts_with(&prefix)).collect()
        };
        let job = match <[Job; 1]>::try_from(named()) {
            Ok([job]) => job,
            Err(none) if none.is_empty() => return Err(EngineError::NoSuchJob(prefix)),
            Err(_) => return Err(EngineError::AmbiguousRun(prefix)),
        };
        let started = self.jobs.cancel(&job).map(|()| Instant::now()).map_err(EngineError::Cancel)?;
        while !named().is_empty() {
            if started.elapsed() > CANCEL_TIMEOUT {
                return Err(EngineError::Cancel(std::io::ErrorKind::TimedOut.into()));
            }
            std::thread::sleep(Duration::from_millis(20));
        }
        Ok(job)
    }

    pub fn collect(&self, days: Option<u32>, mib: Option<u32>) -> Result<Collected, EngineError> {
        Ok(self.snapshots.collect(days, mib)?)
    }
}

/// The name is only what the environment claims. The number is the kernel's word.
pub fn person() -> String {
    let user = rustix::process::getuid().as_raw();
    std::env::var("USER").map_or_else(|_| format!("uid {user}"), |name| format!("{name} (uid {user})"))
}
