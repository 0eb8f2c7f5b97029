//! Keeps an undo away from a database that is in use.
//!
//! A process goes on writing the files that it has open, so one that is swapped under it loses its later commits.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::{Planner, Reason};
use crate::open_files::{files_open_in, other_processes};

/// SQLite and DuckDB keep part of a database in files with these endings beside it.
const COMPANION_ENDINGS: [&str; 4] = ["-wal", "-shm", "-journal", ".wal"];
/// A folder that holds one of these is all one database: PostgreSQL, MySQL, MongoDB, LevelDB or RocksDB, LMDB, and Redis.
const FOLDER_MARKERS: [&str; 6] =
    ["postmaster.pid", "ibdata1", "WiredTiger", "CURRENT", "lock.mdb", "appendonly.aof.manifest"];

/// A process that has a database open.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Process {
    /// The process id.
    pub id: i32,
    /// The name that the process gives itself.
    pub name: String,
}

impl Planner<'_> {
    /// Leaves the files of each database that a live process has open, and keeps those of any other together.
    pub(super) fn leave_databases_in_use(&mut self) {
        let in_use = if self.steps.is_empty() { HashMap::new() } else { databases_in_use() };
        let paths: Vec<PathBuf> = self.steps.keys().cloned().collect();
        let hindered: HashMap<PathBuf, Reason> =
            self.left.iter().map(|(path, reason)| (main_file(path).to_owned(), reason.clone())).collect();
        for path in paths {
            let database = main_file(&path);
            if let Some(id) = database.ancestors().find_map(|database| in_use.get(database)) {
                let name = std::fs::read_to_string(format!("/proc/{id}/comm")).unwrap_or_default().trim().to_owned();
                self.leave(&path, Reason::InUse(Process { id: *id, name }));
            } else if let Some(reason) = hindered.get(database).filter(|_| !self.left.contains_key(&path)) {
                self.leave(&path, reason.clone());
            } else if !self.force && self.has_later_log(database) {
                self.leave(&path, Reason::Edited);
            }
        }
    }

    /// Returns whether somebody has since left commits in a write-ahead log, which would not fit the earlier database.
    fn has_later_log(&self, database: &Path) -> bool {
        let mut log = database.as_os_str().to_owned();
        log.push("-wal");
        let log = Path::new(&log);
        let is_rewritten =
            self.steps.get(database).is_some_and(|step| step.current.as_ref().is_some_and(|node| node.is_file()));
        is_rewritten && !self.steps.contains_key(log) && log.metadata().is_ok_and(|file| file.len() > 0)
    }
}

/// Returns the main file or the folder of each database that is open, with the first process that has it.
///
/// Any file that is open for both reading and writing counts, since programs open only their own stores that way.
fn databases_in_use() -> HashMap<PathBuf, i32> {
    let mut databases = HashMap::new();
    let mut is_database_folder: HashMap<PathBuf, bool> = HashMap::new();
    for process in other_processes() {
        // A PostgreSQL server that is idle may have no file open, but it works in its data folder.
        if let Ok(folder) = std::fs::read_link(format!("/proc/{process}/cwd"))
            && folder.join("postmaster.pid").exists()
        {
            databases.entry(folder).or_insert(process);
        }
        for file in files_open_in(process) {
            if !file.writes || file.path.starts_with("/dev") {
                continue;
            }
            if file.reads {
                databases.entry(main_file(&file.path).to_owned()).or_insert(process);
            }
            let Some(folder) = file.path.parent() else { continue };
            let has_marker =
                || !folder.join(".git").exists() && FOLDER_MARKERS.iter().any(|marker| folder.join(marker).is_file());
            if *is_database_folder.entry(folder.to_owned()).or_insert_with(has_marker) {
                databases.entry(folder.to_owned()).or_insert(process);
            }
        }
    }
    databases
}

/// Returns the database that `path` is the journal or the log of, or else `path` itself.
pub fn main_file(path: &Path) -> &Path {
    let bytes = path.as_os_str().as_bytes();
    let main = COMPANION_ENDINGS.iter().find_map(|ending| bytes.strip_suffix(ending.as_bytes()));
    main.filter(|main| !main.ends_with(b"/")).map_or(path, |main| Path::new(OsStr::from_bytes(main)))
}

/// Returns the database whose write-ahead log `path` is, if it is one.
pub(crate) fn database_of_log(path: &Path) -> Option<&Path> {
    path.as_os_str().as_bytes().ends_with(b"-wal").then(|| main_file(path))
}
