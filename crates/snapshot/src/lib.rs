//! What makes a run undoable.
//!
//! Each project has one store, which mirrors the project as it was last seen. Syncing brings the mirror up to date and
//! adds what differed to every record that is open. A run is a record opened before it and closed after it, so a
//! record holds the changes made in that time, whoever made them.

mod claims;
mod content;
mod diff;
mod git;
mod node;
mod opening;
mod outside;
mod record;
mod restore;
mod retention;
mod scan;
mod session;
mod store;
mod undo;
mod watch;

use std::io;
use std::path::{Path, PathBuf};

use aforge_core::Digest;
use aforge_vault::VaultError;

pub use node::{Access, Change, Node};
pub use outside::{outermost, state_of};
pub use record::{Kind, OpenRecord, Purpose, Record};
pub use retention::{Collected, Retention};
pub use scan::{Progress, Watcher};
pub use store::Store;
pub use undo::UndoPlan;
pub use watch::{WATCHER_ARGUMENT, watcher_main};

#[derive(Debug, thiserror::Error)]
pub enum SnapshotError {
    #[error(transparent)]
    Open(#[from] VaultError),
    #[error("the snapshot store cannot be read or written: {0}; check that the disk has room, or run `aforge gc`")]
    Store(#[from] rusqlite::Error),
    #[error(
        "the snapshot store is damaged ({0}); move the `snapshots` folder aside, and the next run starts a new one"
    )]
    Damaged(String),
    #[error("{}: {source}", path.display())]
    File { path: PathBuf, source: io::Error },
    #[error("the snapshot was interrupted")]
    Interrupted,
    #[error(
        "there is no snapshot of run {0}: it changed no files, or its snapshot has expired; `aforge log` lists the runs"
    )]
    Missing(String),
    #[error("no such session has changes left to undo here; `aforge log` names each run's session")]
    NoSession,
    #[error("more than one session here begins with {0}; give more of the id")]
    AmbiguousSession(String),
    #[error("run {0} has not ended yet; wait for it, or stop it with `aforge halt`")]
    Running(String),
    #[error(
        "{0} files have changed again since that run; `aforge undo --dry-run` lists them, and `--force` overwrites them"
    )]
    Conflicts(usize),
}

impl From<postcard::Error> for SnapshotError {
    fn from(error: postcard::Error) -> Self {
        Self::Damaged(error.to_string())
    }
}

fn at<E: Into<io::Error>>(path: &Path) -> impl FnOnce(E) -> SnapshotError {
    move |source| SnapshotError::File { path: path.to_owned(), source: source.into() }
}

/// The folder that holds every project's store.
#[derive(Clone)]
pub struct Snapshots {
    folder: PathBuf,
    starts_watchers: bool,
}

impl Snapshots {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, starts_watchers: false }
    }

    /// Only in the aforge binary, since a watcher is a copy of it.
    #[must_use]
    pub fn with_watchers(self) -> Self {
        Self { starts_watchers: true, ..self }
    }

    fn file_for(&self, root: &Path) -> PathBuf {
        let name = Digest::of_bytes(root.as_os_str().as_encoded_bytes());
        self.folder.join(name.as_str().get(..32).unwrap_or_default()).with_extension("db")
    }

    pub fn has(&self, root: &Path) -> bool {
        self.file_for(root).exists()
    }

    pub fn open(&self, root: &Path) -> Result<Store, SnapshotError> {
        Ok(Store { starts_watcher: self.starts_watchers, ..Store::open(&self.file_for(root), root)? })
    }
}

#[cfg(test)]
mod tests;
