//! The record of what changed during one run, and the queries that find records.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use aforge_core::Operation;
use rusqlite::{Params, Row};
use serde::de::DeserializeOwned;

use crate::{Change, SnapshotError, Store};

/// The SQL condition for a run or an edit that has ended and has not been undone.
pub(crate) const UNDOABLE: &str = "kind IN ('run', 'tool') AND NOT undone AND NOT open";

/// Describes one run, edit, job, undo or whole session. [`Store::changes`] returns what it changed.
#[derive(Debug, Clone)]
pub struct Record {
    /// The row's key, which orders the records by when they were opened.
    pub(crate) seq: i64,
    /// The id that was given to [`Store::begin`]. For a whole session, it is `session:` and the session's id.
    pub id: String,
    pub(crate) is_open: bool,
    pub kind: Kind,
    /// The time at which the record was opened, in seconds since the Unix epoch.
    pub began: i64,
    /// Whether other runs were in progress at the same time, so that some of the changes may be theirs.
    pub is_shared: bool,
    /// The protected paths that a person allowed this run to change.
    pub unguarded: Vec<PathBuf>,
    /// The only paths that the record covers. If this is empty, it covers the whole project.
    scope: Vec<PathBuf>,
    /// The paths that the action said that it would change. They are sorted, and none is beneath another.
    pub(crate) named: Vec<PathBuf>,
    pub(crate) session: Option<String>,
    /// The paths outside the project that the record also covers.
    pub outside: Vec<PathBuf>,
    /// The id of the record that this one undoes.
    undoes: Option<String>,
    /// The digest from [`Store::git_state`] when the record closed, if the run changed anything in `.git`.
    pub(crate) git_state: Option<Vec<u8>>,
    /// The time at which the record was closed, in microseconds since the Unix epoch.
    pub(crate) closed: Option<i64>,
    /// The records of a whole session, oldest first. This is empty for any other record.
    pub(crate) parts: Vec<Record>,
}

/// The kind of work that a record covers. The names are stored in lower case.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, strum::EnumString, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Kind {
    /// The record covers a command or a call that aforge runs.
    #[default]
    Run,
    /// The record covers an edit that an agent makes itself, after the process that opened the record has gone.
    Tool,
    /// The record stays open as long as the processes that a run leaves behind.
    Job,
    /// The record covers the reverting of all or part of another record.
    Reversal,
}

/// Describes the record that [`Store::begin`] is to open.
#[derive(Default)]
pub struct Purpose<'a> {
    pub kind: Kind,
    /// The protected paths that a person allowed the run to change.
    pub unguarded: &'a [PathBuf],
    /// The only paths that the record is to cover. If this is empty, it covers the whole project.
    pub scope: &'a [PathBuf],
    /// The paths that the action says that it will change. They decide which of two overlapping runs made a change.
    pub named: &'a [PathBuf],
    /// The paths outside the project that the record is also to cover.
    pub outside: &'a [PathBuf],
    /// The id of the session that the run belongs to. A session's runs can be undone together.
    pub session: Option<&'a str>,
    /// The id of the record that is being undone.
    pub undoes: Option<&'a str>,
}

/// A record that this process opened or adopted. Once this is dropped, another process may adopt the record if it is
/// still open.
pub struct OpenRecord {
    pub record: Record,
    /// The lock shows other processes that the record's owner is alive.
    pub(crate) _lock: File,
    /// The paths whose contents could not be saved, because they are too big, too deep or unreadable.
    pub unsaved: Vec<PathBuf>,
    /// Whether any path has joined `unsaved` since the previous snapshot.
    pub has_new_unsaved: bool,
}

impl Record {
    /// Returns whether a change to `path` is added to this record, given all the records that are open.
    ///
    /// A record is not held responsible for a path that a person approved only in another record, and a job is not
    /// held responsible for what changes during an undo.
    pub(crate) fn covers(&self, path: &Path, open_records: &[Self]) -> bool {
        if !self.has_in_scope(path) {
            return false;
        }
        if self.kind == Kind::Reversal {
            return true;
        }
        for other in open_records {
            if other.is_unguarded(path) && !self.is_unguarded(path) {
                return false;
            }
            if other.undoes.is_some() && self.kind == Kind::Job {
                return false;
            }
        }
        true
    }

    fn has_in_scope(&self, path: &Path) -> bool {
        self.scope.is_empty() || self.scope.iter().any(|scope| scope.starts_with(path) || path.starts_with(scope))
    }

    fn is_unguarded(&self, path: &Path) -> bool {
        self.unguarded.iter().any(|approved| path.starts_with(approved))
    }

    /// Yields the parts of a session's record, if there are any, and then the record itself.
    pub(crate) fn with_parts(&self) -> impl Iterator<Item = &Self> {
        self.parts.iter().chain([self])
    }

    /// Reads a row whose columns are those that [`Store::records`] selects.
    fn from_row(row: &Row<'_>) -> Result<Self, SnapshotError> {
        let kind: String = row.get(6)?;
        let Ok(kind) = kind.parse() else {
            return Err(SnapshotError::Damaged("a record of no known kind".to_owned()));
        };
        Ok(Self {
            seq: row.get(0)?,
            id: row.get(1)?,
            is_open: row.get(2)?,
            is_shared: row.get(3)?,
            unguarded: decode_column(row, 4)?,
            git_state: row.get(5)?,
            kind,
            began: row.get(7)?,
            scope: decode_column(row, 8)?,
            undoes: row.get(9)?,
            closed: row.get(10)?,
            outside: decode_column(row, 11)?,
            named: decode_column(row, 12)?,
            session: row.get(13)?,
            parts: Vec::new(),
        })
    }
}

impl Store {
    /// Finds a record by its id. An id of the form `session:PREFIX` gives all of a session's runs as one record.
    pub fn find(&self, id: &str) -> Result<Record, SnapshotError> {
        if let Some(session) = id.strip_prefix(Operation::SESSION) {
            return self.session(session);
        }
        self.records("id = ?1", [id])?.pop().ok_or_else(|| SnapshotError::Missing(id.to_owned()))
    }

    /// Returns the last run that changed files and has not been undone.
    pub fn last_run(&self) -> Result<Option<Record>, SnapshotError> {
        let filter = format!("seq = (SELECT max(seq) FROM records WHERE {UNDOABLE})");
        Ok(self.records(&filter, [])?.pop())
    }

    /// Returns the records that meet the SQL condition `filter`, oldest first.
    pub(crate) fn records(&self, filter: &str, params: impl Params) -> Result<Vec<Record>, SnapshotError> {
        let sql = format!(
            "SELECT seq, id, open, shared, unguarded, git_state, kind, time, scope, undoes, closed, outside, named, session FROM records WHERE {filter} ORDER BY seq"
        );
        let mut query = self.connection.prepare_cached(&sql)?;
        query.query_and_then(params, Record::from_row)?.collect()
    }

    /// Returns a record's changes sorted by path, so that each folder comes just before what is in it.
    pub fn changes(&self, record: &Record) -> Result<Vec<Change>, SnapshotError> {
        if !record.parts.is_empty() {
            return Ok(self.merge_changes(&record.parts)?.changes);
        }
        let mut query = self.connection.prepare_cached("SELECT path, before, after FROM changes WHERE record = ?1")?;
        let mut rows = query.query([record.seq])?;
        let mut changes = Vec::new();
        while let Some(row) = rows.next()? {
            let path: Vec<u8> = row.get(0)?;
            let before = decode_column(row, 1)?;
            let after = decode_column(row, 2)?;
            changes.push(Change { path: OsStr::from_bytes(&path).into(), before, after });
        }
        changes.sort_by(|a, b| a.path.cmp(&b.path));
        Ok(changes)
    }
}

/// Decodes a column that holds a postcard encoding.
fn decode_column<T: DeserializeOwned>(row: &Row<'_>, column: usize) -> Result<T, SnapshotError> {
    let bytes: Vec<u8> = row.get(column)?;
    Ok(postcard::from_bytes(&bytes)?)
}
