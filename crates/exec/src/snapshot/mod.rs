//! What makes a run undoable.
//!
//! Each project has one store, which mirrors the project as it was last seen. Syncing brings the mirror up to date and
//! adds what differed to every record that is open. A run is a record opened before it and closed after it, so a
//! record holds the changes made in that time, whoever made them.

mod content;
mod node;
mod outside;
mod restore;
mod retention;
mod scan;
mod session;
mod store;
mod undo;

use std::io;
use std::path::{Path, PathBuf};

use aforge_core::Digest;
use aforge_vault::VaultError;

pub use node::{Change, Node};
pub use outside::{outermost, state_of};
pub use retention::{Collected, Retention};
pub use scan::Progress;
pub(crate) use scan::Watcher;
pub(crate) use store::{Kind, OpenRecord, Purpose};
pub use store::{Record, Store};
pub use undo::UndoPlan;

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
}

impl Snapshots {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder }
    }

    fn file_for(&self, root: &Path) -> PathBuf {
        let name = Digest::of_bytes(root.as_os_str().as_encoded_bytes());
        self.folder.join(name.as_str().get(..32).unwrap_or_default()).with_extension("db")
    }

    pub fn has(&self, root: &Path) -> bool {
        self.file_for(root).exists()
    }

    pub fn open(&self, root: &Path) -> Result<Store, SnapshotError> {
        Store::open(&self.file_for(root), root)
    }
}

#[cfg(test)]
mod tests;
