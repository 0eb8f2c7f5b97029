//! The person's controls. A governed command can reach none of them, because it cannot reach the state.

use std::path::PathBuf;

use aforge_core::Event;
use aforge_exec::Collected;
use aforge_vault::Ticket;
use jiff::Timestamp;

use crate::policy_files::PolicyFiles;
use crate::{Forge, ForgeError, Workplace};

impl Forge {
    pub fn answer(&self, ticket: &str, approve: bool) -> Result<Ticket, ForgeError> {
        Ok(self.vault()?.answer(&ticket.trim().to_lowercase(), approve, &person(), Timestamp::now())?)
    }

    /// Stops first and records afterwards, so that a broken vault cannot keep anything running.
    pub fn halt(&self) -> Result<(), ForgeError> {
        self.folders.create()?;
        self.halt.switch_on().map_err(ForgeError::state(&self.folders.state))?;
        Ok(self.vault()?.record(Event::Halt { by: person() }).map(drop)?)
    }

    pub fn resume(&self) -> Result<(), ForgeError> {
        self.vault()?.record(Event::Resume { by: person() })?;
        self.halt.switch_off().map_err(ForgeError::state(&self.folders.state))
    }

    /// Lets the project's policy files loosen, as they now stand, or takes that back. Returns the files.
    pub fn trust(&self, workplace: &Workplace, is_trusted: bool) -> Result<Vec<PathBuf>, ForgeError> {
        let root = workplace.project().ok_or(ForgeError::NoProject)?;
        let mut files = if is_trusted { PolicyFiles::of_project(root, &self.folders)? } else { PolicyFiles::default() };
        files.set_trusted(true);
        files.compile(&self.folders.home)?;
        let policy = is_trusted.then(|| files.digest());
        self.vault()?.record(Event::Trust { project: root.to_owned(), policy, by: person() })?;
        files.remember_trust(root, &self.folders, is_trusted)?;
        Ok(files.all().map(|source| source.path.clone()).collect())
    }

    pub fn collect(&self, days: Option<u32>, mib: Option<u32>) -> Result<Collected, ForgeError> {
        Ok(self.snapshots.collect(days, mib)?)
    }
}

/// The name is only what the environment claims. The number is the kernel's word.
fn person() -> String {
    let user = rustix::process::getuid().as_raw();
    std::env::var("USER").map_or_else(|_| format!("uid {user}"), |name| format!("{name} (uid {user})"))
}
