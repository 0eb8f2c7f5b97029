//! The record of what changed during one run, and how records are found.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use aforge_core::Operation;
use rusqlite::Params;

use crate::{Change, SnapshotError, Store};

pub(crate) const UNDOABLE: &str = "kind IN ('run', 'tool') AND NOT undone AND NOT open";

#[derive(Debug, Clone)]
pub struct Record {
    pub(crate) seq: i64,
    pub id: String,
    pub(crate) is_open: bool,
    pub kind: Kind,
    pub began: i64,
    /// Other runs were under way at the same time, so some of its changes may be theirs.
    pub is_shared: bool,
    pub unguarded: Vec<PathBuf>,
    /// If there are any, the only paths that it holds.
    scope: Vec<PathBuf>,
    /// The paths that its action said that it would change.
    pub(crate) named: Vec<PathBuf>,
    pub(crate) session: Option<String>,
    /// The paths beyond the project that it holds too.
    pub outside: Vec<PathBuf>,
    undoes: Option<String>,
    pub(crate) git_state: Option<Vec<u8>>,
    pub(crate) closed: Option<i64>,
    /// For a whole session, its records in order.
    pub(crate) parts: Vec<Record>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, strum::EnumString, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Kind {
    #[default]
    Run,
    /// An edit that an agent makes itself, after the process that opened the record has gone.
    Tool,
    /// Lasts as long as the processes that a run leaves behind.
    Job,
    /// Reverts all or part of another record.
    Reversal,
}

#[derive(Default)]
pub struct Purpose<'a> {
    pub kind: Kind,
    pub unguarded: &'a [PathBuf],
    pub scope: &'a [PathBuf],
    pub named: &'a [PathBuf],
    pub outside: &'a [PathBuf],
    pub session: Option<&'a str>,
    pub undoes: Option<&'a str>,
}

impl Record {
    /// What a person approved in another record, or is undoing, is not this record's to answer for.
    pub(crate) fn holds(&self, path: &Path, open: &[Self]) -> bool {
        let frees = |record: &Self| record.unguarded.iter().any(|free| path.starts_with(free));
        let is_anothers =
            |other: &Self| (frees(other) && !frees(self)) || (other.undoes.is_some() && self.kind == Kind::Job);
        let is_in_scope =
            self.scope.is_empty() || self.scope.iter().any(|named| named.starts_with(path) || path.starts_with(named));
        is_in_scope && (self.kind == Kind::Reversal || !open.iter().any(is_anothers))
    }
}

/// The lock shows other processes that this record's owner is alive.
pub struct OpenRecord {
    pub record: Record,
    pub(crate) _lock: File,
    /// The files that no snapshot holds, and whether any of them is new.
    pub unsaved: Vec<PathBuf>,
    pub has_new_unsaved: bool,
}

impl Store {
    pub fn find(&self, id: &str) -> Result<Record, SnapshotError> {
        if let Some(session) = id.strip_prefix(Operation::SESSION) {
            return self.session(session);
        }
        self.records("id = ?1", [id])?.pop().ok_or_else(|| SnapshotError::Missing(id.to_owned()))
    }

    /// The last run that changed files and has not been undone.
    pub fn last_run(&self) -> Result<Option<Record>, SnapshotError> {
        Ok(self.records(&format!("seq = (SELECT max(seq) FROM records WHERE {UNDOABLE})"), [])?.pop())
    }

    pub(crate) fn records(&self, filter: &str, params: impl Params) -> Result<Vec<Record>, SnapshotError> {
        let sql = format!(
            "SELECT seq, id, open, shared, unguarded, git_state, kind, time, scope, undoes, closed, outside, named, session FROM records WHERE {filter} ORDER BY seq"
        );
        let mut query = self.connection.prepare_cached(&sql)?;
        let records = query.query_and_then(params, |row| {
            let unguarded = postcard::from_bytes(&row.get::<_, Vec<u8>>(4)?)?;
            Ok(Record {
                seq: row.get(0)?,
                id: row.get(1)?,
                is_open: row.get(2)?,
                is_shared: row.get(3)?,
                unguarded,
                git_state: row.get(5)?,
                kind: row
                    .get::<_, String>(6)?
                    .parse()
                    .map_err(|_| SnapshotError::Damaged("a record of no known kind".to_owned()))?,
                began: row.get(7)?,
                scope: postcard::from_bytes(&row.get::<_, Vec<u8>>(8)?)?,
                undoes: row.get(9)?,
                closed: row.get(10)?,
                outside: postcard::from_bytes(&row.get::<_, Vec<u8>>(11)?)?,
                named: postcard::from_bytes(&row.get::<_, Vec<u8>>(12)?)?,
                session: row.get(13)?,
                parts: Vec::new(),
            })
        })?;
        records.collect()
    }

    /// Each folder comes just before what is in it.
    pub fn changes(&self, record: &Record) -> Result<Vec<Change>, SnapshotError> {
        if !record.parts.is_empty() {
            return Ok(self.joined_changes(&record.parts)?.0);
        }
        let mut query = self.connection.prepare_cached("SELECT path, before, after FROM changes WHERE record = ?1")?;
        let rows = query.query_and_then([record.seq], |row| {
            let node = |column| Ok::<_, SnapshotError>(postcard::from_bytes(&row.get::<_, Vec<u8>>(column)?)?);
            Ok(Change { path: OsStr::from_bytes(&row.get::<_, Vec<u8>>(0)?).into(), before: node(1)?, after: node(2)? })
        })?;
        let mut changes = rows.collect::<Result<Vec<_>, SnapshotError>>()?;
        changes.sort_by(|a, b| a.path.cmp(&b.path));
        Ok(changes)
    }
}
