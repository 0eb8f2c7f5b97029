//! Saves and restores an SQLite database through SQLite's backup API, which is right while an application has it open.
//!
//! A command chooses the file's bytes and can swap its path, so aforge starts a copy of itself in a sandbox to open it.

mod helper;

use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use aforge_sandbox::receive;
use aforge_snapshot::{Contents, Database, DatabaseState, Progress, Store};
use rustix::fs::{Mode, OFlags};
use tempfile::NamedTempFile;

use self::helper::{RESTORE, SAVE};
pub use self::helper::{SQLITE_ARGUMENT, sqlite_main};
use crate::dump::check_room;
use crate::tools::{Invocation, LONG_TIMEOUT};
use crate::{DatabaseError, Databases};

const MAGIC: &[u8; 16] = b"SQLite format 3\0";
const SMALLEST_PAGE: u64 = 512;
const MAX_ANSWER_BYTES: u64 = 16 << 20;

/// Says whether `path` is itself a file, and begins as an SQLite database does.
pub(crate) fn is_database(path: &Path) -> bool {
    if !path.symlink_metadata().is_ok_and(|file| file.is_file() && file.len() > 0 && file.len() % SMALLEST_PAGE == 0) {
        return false;
    }
    let Ok(file) = rustix::fs::open(path, OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty()) else {
        return false;
    };
    let mut start = [0; MAGIC.len()];
    rustix::io::read(file, &mut start).is_ok() && start == *MAGIC
}

pub(crate) fn log_of(path: &Path) -> PathBuf {
    let mut log = path.as_os_str().to_owned();
    log.push("-wal");
    log.into()
}

/// Returns what changes whenever the database or its log is written.
pub(crate) fn mark_of(path: &Path) -> String {
    let stamp = |file: &Path| {
        let file = file.symlink_metadata().ok().filter(|file| file.len() > 0);
        file.map(|file| (file.ino(), file.len(), file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec()))
    };
    format!("{:?} {:?}", stamp(path), stamp(&log_of(path)))
}

impl Databases<'_> {
    /// Returns the database's present state, and takes a checkpoint unless there is one of that state.
    pub(crate) fn sqlite_state(&self, store: &Store, path: &Path) -> Result<DatabaseState, DatabaseError> {
        if path.symlink_metadata().is_err() {
            return Ok(DatabaseState::Absent);
        }
        let (database, marks) = (Database::Sqlite(path.to_owned()), vec![mark_of(path)]);
        if let Some(latest) = store.latest_checkpoint(&database)?.filter(|latest| latest.marks == marks) {
            return Ok(DatabaseState::Saved(latest.checkpoint));
        }
        let (file, contents) = self.back_up(store, path)?;
        Ok(DatabaseState::Saved(store.keep_checkpoint(&database, marks, file, contents)?))
    }

    pub(crate) fn back_up(&self, store: &Store, path: &Path) -> Result<(NamedTempFile, Contents), DatabaseError> {
        if !is_database(path) {
            return Err(DatabaseError::obstacle("it is no longer an SQLite database"));
        }
        let (bytes, max_mib) = (path.metadata().map_or(0, |file| file.len()), self.setup.settings.max_mib);
        if bytes > u64::from(max_mib) << 20 {
            return Err(DatabaseError::obstacle(format!("it is over the {max_mib} MiB that databases.max_mib allows")));
        }
        let file = store.new_checkpoint_file()?;
        check_room(file.as_file(), bytes).map_err(DatabaseError::obstacle)?;
        let read = |output: std::process::ChildStdout| {
            let mut output = output.take(MAX_ANSWER_BYTES);
            loop {
                match receive(&mut output)? {
                    helper::Message::Copied(bytes) => {
                        _ = (self.on_progress)(Progress { files: 0, bytes, is_of_database: true })
                    }
                    helper::Message::Saved(contents) => return Ok(contents),
                }
            }
        };
        let mut invocation = self.helper(SAVE, path, file.path())?;
        invocation.writable.push(file.path().to_owned());
        let contents = self.run(invocation, |_| Ok(()), read)?;
        Ok((file, contents))
    }

    /// Replaces all that the database holds, in one transaction.
    pub(crate) fn restore_sqlite(&self, path: &Path, saved: &Path) -> Result<(), DatabaseError> {
        let mut invocation = self.helper(RESTORE, path, saved)?;
        invocation.readable.push(saved.to_owned());
        self.run(invocation, |_| Ok(()), |mut output| io::copy(&mut output, &mut io::sink()).map(drop))
    }

    /// The helper may write the whole project, since a folder inside it could be swapped for a link as it is mounted.
    fn helper(&self, task: &str, path: &Path, checkpoint: &Path) -> Result<Invocation<'static>, DatabaseError> {
        let root = self.host_env.project.as_ref().map(|project| &project.root).filter(|root| path.starts_with(root));
        let (Some(root), Some(path), Some(checkpoint)) = (root, path.to_str(), checkpoint.to_str()) else {
            return Err(DatabaseError::obstacle("its path is not text, or is outside the project"));
        };
        Ok(Invocation {
            program: std::env::current_exe().map_err(DatabaseError::obstacle)?,
            arguments: [SQLITE_ARGUMENT, task, path, checkpoint].map(str::to_owned).into(),
            writable: vec![root.clone()],
            timeout: LONG_TIMEOUT,
            ..Invocation::default()
        })
    }
}
