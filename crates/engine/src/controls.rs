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
    /// Halts every action. The halt comes before its record, so that a broken vault cannot keep anything running. On a
    /// member of a team, only that machine is halted.
    pub fn halt(&self, by: String) -> Result<(), EngineError> {
        self.folders.create()?;
        self.halt.switch_on().map_err(EngineError::state(&self.folders.state))?;
        self.record_halt("halt", Event::Halt { by }).map_err(|cause| EngineError::HaltUnrecorded(cause.into()))?;
        if self.joined.is_some() {
            return Ok(());
        }
        self.halt.settle(true).map_err(EngineError::state(&self.folders.state))
    }

    /// Ends a halt. The halt stays if its end cannot be recorded.
    pub fn resume(&self, by: String) -> Result<(), EngineError> {
        self.record_halt("resume", Event::Resume { by }).map_err(|cause| EngineError::StillHalted(cause.into()))?;
        self.halt.settle(false).map_err(EngineError::state(&self.folders.state))
    }

    fn record_halt(&self, purpose: &str, event: Event) -> Result<(), EngineError> {
        if self.joined.is_some() {
            return self.note_in_team(purpose);
        }
        self.vault()?.record(event)?;
        Ok(())
    }

    /// Asks the team's server to halt or resume every machine in the team.
    pub fn halt_team(&self, is_on: bool) -> Result<(), EngineError> {
        let Some(joined) = &self.joined else {
            return Err(EngineError::NoTeam);
        };
        Ok(joined.team.call("halt", &is_on)?)
    }

    /// Trusts the project's policy files as they now stand, so that they may loosen the policy, or withdraws that
    /// trust. Returns the paths of the files that are now trusted.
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

    /// Starts a background job, and returns twice: once in the caller and once in the job's worker. Call this with one
    /// thread, and with no database open.
    pub fn detach(&self, context: &ProjectContext, command: &str) -> Result<Detached, EngineError> {
        self.folders.create()?;
        // The list of jobs masks the values that have been found by then.
        context.secrets();
        self.jobs
            .detach(aforge_vault::new_id()?, context.project(), command, &self.halt)
            .map_err(EngineError::state(&self.folders.state))
    }

    /// Stops the job whose id starts with `prefix`, and returns once it has gone.
    pub fn cancel(&self, prefix: &str) -> Result<Job, EngineError> {
        let prefix = prefix.trim().to_lowercase();
        let matching_jobs = || -> Vec<Job> {
            self.jobs.list().into_iter().filter(|job| !prefix.is_empty() && job.id.starts_with(&prefix)).collect()
        };
        let job = match <[Job; 1]>::try_from(matching_jobs()) {
            Ok([job]) => job,
            Err(none) if none.is_empty() => return Err(EngineError::NoSuchJob(prefix)),
            Err(_) => return Err(EngineError::AmbiguousRun(prefix)),
        };
        self.jobs.cancel(&job).map_err(EngineError::Cancel)?;
        let started = Instant::now();
        while !matching_jobs().is_empty() {
            if started.elapsed() > CANCEL_TIMEOUT {
                return Err(EngineError::Cancel(std::io::ErrorKind::TimedOut.into()));
            }
            std::thread::sleep(Duration::from_millis(20));
        }
        Ok(job)
    }

    /// Forgets old snapshots in every project. Each keeps the limits that it last ran with, unless others are given.
    /// A limit in days applies to jobs' output too.
    pub fn collect(&self, days: Option<u32>, mib: Option<u32>) -> Result<Collected, EngineError> {
        if let Some(days) = days {
            let age = Duration::from_secs(u64::from(days) * 86_400);
            self.jobs.erase_output(age).map_err(EngineError::state(&self.folders.state))?;
        }
        if days == Some(0) {
            self.forget_secret_notes()?;
        }
        Ok(self.snapshots.collect(days, mib)?)
    }
}

/// Names the person who runs this process, for a receipt. The name is only what the environment claims, but the user id
/// comes from the kernel.
pub fn person() -> String {
    let user = rustix::process::getuid().as_raw();
    match std::env::var("USER") {
        Ok(name) => format!("{name} (uid {user})"),
        Err(_) => format!("uid {user}"),
    }
}
