//! Saves what a run is about to change, and restores it when the run is undone.
//!
//! Each project has one store. A [`Recorder`] hears of each write that a run is about to make, saves what that would
//! destroy, and notes what the run leaves. So a record holds the run's own changes and nobody else's, and costs the same
//! in a project of any size. Only where writes cannot be watched is a record filled by comparing two scans of the
//! project, the first of which the store keeps as its mirror.

mod checkpoints;
mod clock;
mod content;
mod diff;
mod disk;
mod git;
mod git_state;
mod kept;
mod lifecycle;
mod merging;
mod mirror;
mod node;
mod open_files;
mod outside;
mod permissions;
mod precious;
mod record;
mod recorder;
mod renamed;
mod restore;
mod retention;
mod room;
mod rows;
mod scan;
mod session;
mod store;
mod transcript;
mod undo;
mod unwatched;

use std::fs::DirEntry;
use std::io;
use std::path::{Path, PathBuf};

use aforge_core::Digest;
use aforge_vault::VaultError;

pub use checkpoints::{Checkpoint, Contents, Database, DatabaseChange, DatabaseState, Latest, Server, Table};
pub use git::GitPart;
pub use node::{Access, Change, Node, ObservedFile, are_alike};
pub use open_files::files_written_by;
pub use outside::{outermost, state_of};
pub use record::{Kind, Purpose, Record};
pub use recorder::{IntendedEdit, Recorder};
pub use retention::{Collected, Retention};
pub use room::free_bytes;
pub use scan::{Progress, Watcher};
pub use session::RecordedChanges;
pub use store::Store;
pub use transcript::{Transcript, TranscriptEntry};
pub use undo::{Left, Process, Reason, Selection, UndoPlan, main_file};

/// The reason why a snapshot could not be taken, read or restored.
#[derive(Debug, thiserror::Error)]
pub enum SnapshotError {
    /// The database could not be opened or brought up to the current format.
    #[error(transparent)]
    Open(#[from] VaultError),
    /// A query on the database failed.
    #[error("the snapshot store cannot be read or written: {0}; free some room on its disk, or run `aforge doctor`")]
    Store(#[from] rusqlite::Error),
    /// A stored value is missing, or could not be encoded or decoded.
    #[error(
        "the snapshot store is damaged ({0}); move the `snapshots` folder aside, and the next run starts a new one"
    )]
    Damaged(String),
    /// An operation on a file or folder failed.
    #[error("{}: {source}", path.display())]
    File { path: PathBuf, source: io::Error },
    /// The progress callback stopped the scan, or a thread that was restoring files panicked.
    #[error("the snapshot was interrupted")]
    Interrupted,
    /// No record has the given id.
    #[error(
        "there is no snapshot of run {0}: it changed no files, or its snapshot has expired; `aforge log` lists the runs"
    )]
    Missing(String),
    /// No session that matches has a run left to undo.
    #[error("no such session has changes left to undo here; `aforge sessions` lists them, and `--session` chooses one")]
    NoSession,
    /// The turn has no run left to undo.
    #[error("that turn has no changes left to undo here; `aforge review` lists the turns")]
    NoTurn,
    /// No prompt of the session was kept.
    #[error(
        "no prompt of that session is known, so it has no turns; `aforge undo --session` takes back all of it, and `aforge install` adds the hook for prompts"
    )]
    NoPrompts,
    /// The given prefix matches the ids of several sessions.
    #[error("more than one session here begins with {0}; give more of the id")]
    AmbiguousSession(String),
    /// The run's record is still open, so it cannot be undone yet.
    #[error("run {0} has not ended yet; wait for it, or stop it with `aforge halt`")]
    Running(String),
    /// A file is about to be destroyed, and no copy of it could be made.
    #[error("{} cannot be saved: {source}", path.display())]
    CannotSave { path: PathBuf, source: io::Error },
    /// The record holds no change at or beneath a path that was selected.
    #[error("it changed nothing at {}; `aforge diff --stat` lists what it did change", .0.display())]
    NotChanged(PathBuf),
}

impl From<postcard::Error> for SnapshotError {
    fn from(error: postcard::Error) -> Self {
        Self::Damaged(error.to_string())
    }
}

/// Returns a function for `map_err` that adds the path to an I/O error.
fn file_error<E: Into<io::Error>>(path: &Path) -> impl FnOnce(E) -> SnapshotError {
    move |source| SnapshotError::File { path: path.to_owned(), source: source.into() }
}

/// Lists a folder, and skips whatever cannot be read. A folder that cannot be opened counts as empty.
fn readable_entries(folder: &Path) -> impl Iterator<Item = DirEntry> + use<> {
    std::fs::read_dir(folder).into_iter().flatten().flatten()
}

/// The folder that holds every project's store.
#[derive(Clone)]
pub struct Snapshots {
    folder: PathBuf,
}

impl Snapshots {
    /// Keeps the stores in `folder`, which is created when the first store is opened.
    pub fn new(folder: PathBuf) -> Self {
        Self { folder }
    }

    fn file_for(&self, root: &Path) -> PathBuf {
        let name = Digest::of_bytes(root.as_os_str().as_encoded_bytes());
        self.folder.join(name.as_str().get(..32).unwrap_or_default()).with_extension("db")
    }

    /// Returns whether the project at `root` already has a store.
    pub fn has(&self, root: &Path) -> bool {
        self.file_for(root).exists() || self.former_root(root).is_some()
    }

    /// Opens the store of the project at `root`, and creates it if there is none.
    pub fn open(&self, root: &Path) -> Result<Store, SnapshotError> {
        self.follow_rename(root)?;
        Store::open(&self.file_for(root), root)
    }
}

#[cfg(test)]
mod tests;
