//! A run's log, which holds what the journal has seen until the record is closed.
//!
//! An entry is in the log before the write that it describes, so a run that is killed can still be undone.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use aforge_sandbox::LogEntry;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::node::are_alike;
use crate::rows::{Row, sort_rows};
use crate::{Change, Kind, Node, Record, SnapshotError, Store, file_error};

const READ_BYTES: usize = 64 << 10;

/// What aforge adds to the log. The order of the variants is part of the store's format.
#[derive(Serialize, Deserialize)]
enum Note {
    /// The run is about to write the path, which now holds this.
    Before(OsString, Option<Node>),
    /// The run has finished writing the path for now, and has left this.
    After(OsString, Option<Node>),
}

/// The log of one record, and the rows that its entries add up to.
pub(super) struct Log {
    pub file: File,
    pub path: PathBuf,
    /// The entries up to this position have been applied.
    pub position: u64,
    rows: HashMap<OsString, LoggedRow>,
    /// These paths may be being written. Some may have been settled since they were added.
    unsettled: Vec<OsString>,
    /// The supervisor has announced these paths since the list was last taken.
    pub announced: Vec<OsString>,
    buffer: Vec<u8>,
}

struct LoggedRow {
    row: Row,
    /// While this is false, the row's `after` is not known.
    is_settled: bool,
    /// This is true while the only entry for the path is the announcement of its creation.
    is_only_announced: bool,
}

impl Log {
    /// Reads from `file`, starting at `position`.
    pub(super) fn new(file: File, path: PathBuf, position: u64) -> Self {
        Self {
            file,
            path,
            position,
            rows: HashMap::new(),
            unsettled: Vec::new(),
            announced: Vec::new(),
            buffer: vec![0; READ_BYTES],
        }
    }

    /// Applies the entries that have been appended since the last call, by this process or by the supervisor.
    pub(super) fn catch_up(&mut self) -> Result<(), SnapshotError> {
        loop {
            let length = self.file.read_at(&mut self.buffer, self.position).map_err(file_error(&self.path))?;
            let is_full = length == self.buffer.len();
            let (entries, used) = LogEntry::decode_all(self.buffer.get_mut(..length).unwrap_or_default());
            self.position += used as u64;
            for entry in entries {
                self.apply(entry);
            }
            if !is_full {
                return Ok(());
            }
            if used <= 1 {
                self.buffer.resize(self.buffer.len() * 2, 0);
            }
        }
    }

    /// Notes what `path` holds before a write.
    pub(super) fn note_before(&self, path: &Path, node: Option<Node>) -> Result<(), SnapshotError> {
        self.append(Note::Before(path.into(), node))
    }

    /// Notes what the run has left at `path`.
    pub(super) fn note_after(&self, path: &Path, node: Option<Node>) -> Result<(), SnapshotError> {
        self.append(Note::After(path.into(), node))
    }

    /// Returns whether the run has begun a write to `path` whose result has not been noted.
    pub(super) fn is_unsettled(&self, path: &Path) -> bool {
        self.rows.get(path.as_os_str()).is_some_and(|logged| !logged.is_settled)
    }

    /// Returns the row of `path`, if the run has written it.
    pub(super) fn row(&self, path: &Path) -> Option<&Row> {
        self.rows.get(path.as_os_str()).map(|logged| &logged.row)
    }

    /// Returns the paths for which [`Self::is_unsettled`] is true, with those of each folder together.
    pub(super) fn unsettled_paths(&mut self) -> Vec<PathBuf> {
        self.unsettled.retain(|path| self.rows.get(path).is_some_and(|logged| !logged.is_settled));
        self.unsettled.sort_unstable();
        self.unsettled.dedup();
        self.unsettled.iter().map(PathBuf::from).collect()
    }

    /// Returns all the rows, sorted by path.
    pub(super) fn rows(&self) -> Vec<Row> {
        let mut rows: Vec<Row> = self.rows.values().map(|logged| logged.row.clone()).collect();
        sort_rows(&mut rows);
        rows
    }

    /// Sets what the run has left at `path`, without an entry. This is for a record that is about to be closed.
    pub(super) fn settle_unlogged(&mut self, path: &Path, node: Option<Node>) {
        self.apply(LogEntry::Note(Note::After(path.into(), node)));
    }

    /// Forgets the rows, so that the log from `position` on makes up another record.
    pub(super) fn start_afresh_at(&mut self, position: u64) {
        self.position = position;
        self.rows.clear();
        self.unsettled.clear();
    }

    fn append(&self, note: Note) -> Result<(), SnapshotError> {
        LogEntry::Note(note).append_to(&self.file).map_err(file_error(&self.path))
    }

    fn apply(&mut self, entry: LogEntry<Note>) {
        match entry {
            LogEntry::Creating(path) => {
                self.announced.push(path.clone());
                self.begin_write(path, None, true);
            }
            LogEntry::Note(Note::Before(path, node)) => self.begin_write(path, node, false),
            LogEntry::NotCreated(path) => {
                if self.rows.get(&path).is_some_and(|logged| logged.is_only_announced) {
                    self.rows.remove(&path);
                }
            }
            LogEntry::Note(Note::After(path, node)) => {
                if let Some(logged) = self.rows.get_mut(&path) {
                    logged.row.change.after = node;
                    logged.is_settled = true;
                    logged.is_only_announced = false;
                }
            }
        }
    }

    fn begin_write(&mut self, path: OsString, found: Option<Node>, is_announcement: bool) {
        let Some(logged) = self.rows.get_mut(&path) else {
            let change = Change { path: path.clone().into(), before: found.clone(), after: found };
            let row = Row { touched: Timestamp::now().as_microsecond(), ..Row::own(change) };
            self.unsettled.push(path.clone());
            self.rows.insert(path, LoggedRow { row, is_settled: false, is_only_announced: is_announcement });
            return;
        };
        logged.is_only_announced = false;
        if !logged.is_settled {
            return;
        }
        logged.is_settled = false;
        self.unsettled.push(path);
        let row = &mut logged.row;
        if are_alike(&row.change.after, &found) {
            return;
        }
        // Somebody else has changed the path. If the run had left no trace, it starts again from their version.
        if row.is_empty() {
            row.change.before = found;
        } else {
            row.displaced = Some(found);
        }
    }
}

impl Store {
    /// Returns the path of the file that is locked while a record's owner is alive. If the record has a log, this is it.
    pub(crate) fn log_path(&self, record: &Record) -> PathBuf {
        // A job goes on with the log of the run that left it.
        let is_continued = record.kind == Kind::Job && record.log_start.is_some();
        self.log_path_of(record.id.strip_suffix("-job").filter(|_| is_continued).unwrap_or(&record.id))
    }

    /// Returns the path of the log that the run with this id begins.
    pub(crate) fn log_path_of(&self, id: &str) -> PathBuf {
        self.file.with_file_name(format!("{id}.running"))
    }

    /// Returns the rows that an open record has so far in its log.
    pub(crate) fn logged_rows(&self, record: &Record) -> Result<Vec<Row>, SnapshotError> {
        let Some(start) = record.log_start.filter(|_| record.is_open) else { return Ok(Vec::new()) };
        let path = self.log_path(record);
        let file = match File::open(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            file => file.map_err(file_error(&path))?,
        };
        let mut log = Log::new(file, path, start.cast_unsigned());
        log.catch_up()?;
        Ok(log.rows())
    }
}
