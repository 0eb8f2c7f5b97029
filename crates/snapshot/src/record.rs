//! The record of what changed during one run, and the queries that find records.

use std::path::PathBuf;

use aforge_core::Span;
use rusqlite::{OptionalExtension, Params, Row};
use serde::de::DeserializeOwned;

use crate::{SnapshotError, Store};

/// The SQL condition for a run or an edit that has ended and has not been undone.
pub(crate) const UNDOABLE: &str = "kind IN ('run', 'tool') AND NOT undone AND NOT open";

/// Describes one run, edit, job, undo or whole session. [`Store::changes`] returns what it changed.
#[derive(Debug, Clone)]
pub struct Record {
    /// The row's key, which orders the records by when they were opened.
    pub(crate) seq: i64,
    /// The id that was given to [`Store::begin`]. For a session or a turn, it names that [`Span`].
    pub id: String,
    /// Whether the run is still going on.
    pub is_open: bool,
    /// The kind of work that it covers.
    pub kind: Kind,
    /// The time at which the record was opened, in microseconds since the Unix epoch.
    pub opened: i64,
    /// Whether some of its changes may be somebody else's.
    pub is_shared: bool,
    /// Whether scans fill it, because the run's writes could not all be watched.
    pub(crate) is_scanned: bool,
    /// The position in the run's log at which this record's entries begin, if it has a log.
    pub(crate) log_start: Option<i64>,
    /// The protected paths that a person allowed this run to change.
    pub unguarded: Vec<PathBuf>,
    /// The paths that the action said that it would change. They are sorted, and none is beneath another.
    pub(crate) named: Vec<PathBuf>,
    /// The session that the run belongs to.
    pub session: Option<String>,
    /// The paths outside the project that the record also covers.
    pub outside: Vec<PathBuf>,
    /// The id of the record that this one undoes.
    pub(crate) undoes: Option<String>,
    /// The state of each repository whose `.git` the run changed, as it was when the record closed.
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
    /// The kind of work that the record is to cover.
    pub kind: Kind,
    /// The protected paths that a person allowed the run to change.
    pub unguarded: &'a [PathBuf],
    /// Whether the run's writes will be reported to its recorder. If not, the project is scanned when it ends.
    pub is_watched: bool,
    /// The paths that the action says that it will change. If the run is not watched, only these count as its own.
    pub named: &'a [PathBuf],
    /// The paths outside the project that the record is also to cover.
    pub outside: &'a [PathBuf],
    /// The id of the session that the run belongs to. A session's runs can be undone together.
    pub session: Option<&'a str>,
    /// The id of the record that is being undone.
    pub undoes: Option<&'a str>,
}

impl Record {
    /// Returns the ids of the runs that the record covers. For a session, there are several.
    pub fn run_ids(&self) -> Vec<&str> {
        if self.parts.is_empty() {
            return vec![&self.id];
        }
        self.parts.iter().map(|part| part.id.as_str()).collect()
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
            opened: row.get(7)?,
            is_scanned: row.get(8)?,
            undoes: row.get(9)?,
            closed: row.get(10)?,
            outside: decode_column(row, 11)?,
            named: decode_column(row, 12)?,
            session: row.get(13)?,
            log_start: row.get(14)?,
            parts: Vec::new(),
        })
    }
}

impl Store {
    /// Finds a record by its id. An id that names a [`Span`] gives all its runs that are not undone, as one record.
    pub fn find(&self, id: &str) -> Result<Record, SnapshotError> {
        if let Some(span) = Span::parse(id) {
            return self.span(&span);
        }
        self.records("id = ?1", [id])?.pop().ok_or_else(|| SnapshotError::Missing(id.to_owned()))
    }

    /// Says whether the record `id` has been undone. Returns `None` if there is no such record.
    pub fn is_undone(&self, id: &str) -> Result<Option<bool>, SnapshotError> {
        let mut query = self.connection.prepare_cached("SELECT undone FROM records WHERE id = ?1")?;
        Ok(query.query_row([id], |row| row.get(0)).optional()?)
    }

    /// Returns the runs that changed files and have not been undone, newest first.
    pub fn undoable_runs(&self) -> Result<Vec<Record>, SnapshotError> {
        let mut records = self.records(UNDOABLE, [])?;
        records.reverse();
        Ok(records)
    }

    /// Returns the records that meet the SQL condition `filter`, oldest first.
    pub(crate) fn records(&self, filter: &str, params: impl Params) -> Result<Vec<Record>, SnapshotError> {
        let sql = format!(
            "SELECT seq, id, open, shared, unguarded, git_state, kind, opened, scanned, undoes, closed, outside, named,
             session, log_start FROM records WHERE {filter} ORDER BY seq"
        );
        let mut query = self.connection.prepare_cached(&sql)?;
        query.query_and_then(params, Record::from_row)?.collect()
    }
}

/// Decodes a column that holds a postcard encoding.
pub(crate) fn decode_column<T: DeserializeOwned>(row: &Row<'_>, column: usize) -> Result<T, SnapshotError> {
    let bytes: Vec<u8> = row.get(column)?;
    Ok(postcard::from_bytes(&bytes)?)
}
