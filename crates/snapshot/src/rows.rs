//! The rows of a record: one for each path, with who changed it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use crate::record::decode_column;
use crate::{Change, GitPart, Node, Record, SnapshotError, Store};

/// Says how sure it is that a record's own run made a change. The numbers are stored, so they must not change.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Author {
    /// The journal saw the run make it. With no journal, the run's action named the path.
    Own = 0,
    /// It happened while the run could not be watched, so it may be anybody's.
    Unsure = 1,
    /// A store of format 3 put it down to an overlapping run.
    OtherRun = 2,
}

/// One path's change in a record.
#[derive(Debug, Clone)]
pub(crate) struct Row {
    pub change: Change,
    pub author: Author,
    /// If somebody else changed the path between two of the run's writes, this is what they left there.
    pub displaced: Option<Option<Node>>,
    /// The time at which the run first wrote the path, in microseconds since the Unix epoch. Zero means unknown.
    pub touched: i64,
}

impl Row {
    /// Makes the row of a change that the run is known to have made.
    pub(crate) fn own(change: Change) -> Self {
        Self { change, author: Author::Own, displaced: None, touched: 0 }
    }

    /// Returns whether there is nothing to take back.
    pub(crate) fn is_empty(&self) -> bool {
        self.displaced.is_none() && self.change.is_empty()
    }

    /// Returns whether the row changes a repository in more than its index.
    pub(crate) fn moves_repository(&self) -> bool {
        GitPart::of(&self.change.path).is_some_and(|part| part != GitPart::Index)
    }

    /// Yields every state of the path that the row refers to.
    pub(crate) fn nodes(&self) -> impl Iterator<Item = &Node> {
        [&self.change.before, &self.change.after].into_iter().chain(&self.displaced).flatten()
    }
}

impl Store {
    /// Returns a record's changes sorted by path, so that each folder comes just before what is in it.
    pub fn changes(&self, record: &Record) -> Result<Vec<Change>, SnapshotError> {
        Ok(self.rows(record)?.into_iter().map(|row| row.change).collect())
    }

    /// Returns a record's rows, sorted by path.
    pub(crate) fn rows(&self, record: &Record) -> Result<Vec<Row>, SnapshotError> {
        if !record.parts.is_empty() {
            return Ok(self.merge_rows(&record.parts)?.into_iter().map(|merged| merged.row).collect());
        }
        let sql = "SELECT path, before, after, claim, displaced, touched FROM changes WHERE record = ?1";
        let mut query = self.connection.prepare_cached(sql)?;
        let mut stored = query.query([record.seq])?;
        let mut rows = Vec::new();
        while let Some(row) = stored.next()? {
            let path: Vec<u8> = row.get(0)?;
            let change = Change {
                path: OsStr::from_bytes(&path).into(),
                before: decode_column(row, 1)?,
                after: decode_column(row, 2)?,
            };
            let author = match row.get(3)? {
                0_u8 => Author::Own,
                2 => Author::OtherRun,
                _ => Author::Unsure,
            };
            let displaced = row.get::<_, Option<Vec<u8>>>(4)?.map(|bytes| postcard::from_bytes(&bytes)).transpose()?;
            rows.push(Row { change, author, displaced, touched: row.get(5)? });
        }
        sort_rows(&mut rows);
        Ok(rows)
    }

    /// Replaces all of a record's rows.
    pub(crate) fn replace_rows(&self, record: &Record, rows: &[Row]) -> Result<(), SnapshotError> {
        self.connection.prepare_cached("DELETE FROM changes WHERE record = ?1")?.execute([record.seq])?;
        let mut insert = self.connection.prepare_cached("INSERT INTO changes VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7)")?;
        for Row { change, author, displaced, touched } in rows {
            let before = postcard::to_stdvec(&change.before)?;
            let after = postcard::to_stdvec(&change.after)?;
            let displaced = displaced.as_ref().map(postcard::to_stdvec).transpose()?;
            let path = change.path.as_os_str().as_bytes();
            insert.execute((record.seq, path, before, after, *author as u8, displaced, touched))?;
        }
        Ok(())
    }

    /// Adds a difference that a scan found. A path that is already in the record keeps its first `before`.
    pub(crate) fn add_scanned(&self, record: &Record, change: &Change, author: Author) -> Result<(), SnapshotError> {
        let sql = "INSERT INTO changes (record, path, before, after, claim) VALUES (?1, ?2, ?3, ?4, ?5)
                   ON CONFLICT DO UPDATE SET after = ?4, claim = max(claim, ?5)";
        let before = postcard::to_stdvec(&change.before)?;
        let after = postcard::to_stdvec(&change.after)?;
        let path = change.path.as_os_str().as_bytes();
        self.connection.prepare_cached(sql)?.execute((record.seq, path, before, after, author as u8))?;
        Ok(())
    }
}

/// Sorts rows into the order of their paths. Comparing bytes is many times quicker than comparing name by name.
pub(crate) fn sort_rows(rows: &mut [Row]) {
    rows.sort_by_cached_key(|row| {
        let bytes = row.change.path.as_os_str().as_bytes();
        bytes.iter().map(|&byte| if byte == b'/' { 0 } else { byte }).collect::<Vec<u8>>()
    });
}
