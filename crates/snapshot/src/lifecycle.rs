//! Adds, closes and deletes the records in the database.

use aforge_core::Span;
use jiff::Timestamp;

use crate::rows::{Author, Row};
use crate::store::Durability;
use crate::{DatabaseChange, Purpose, Record, Retention, SnapshotError, Store, outermost};

impl Store {
    /// Adds an open record, whose entries begin at `log_start` in its run's log. The store must be locked.
    pub(crate) fn insert_record(
        &self,
        id: &str,
        purpose: &Purpose<'_>,
        log_start: i64,
        keep: Retention,
    ) -> Result<Record, SnapshotError> {
        let time = self.advance_clock(&crate::clock::Reading::now())?;
        let mut set_usage = self.connection.prepare_cached("INSERT OR REPLACE INTO usage VALUES (1, ?1, ?2, ?3)")?;
        set_usage.execute((time, keep.days, keep.mib))?;
        // Paths are stored as text, and one that is not text is left out.
        let encode = |paths: &[std::path::PathBuf]| {
            postcard::to_stdvec(&paths.iter().filter_map(|path| path.to_str()).collect::<Vec<_>>())
        };
        let sql = "INSERT INTO records (id, time, opened, open, kind, undoes, scanned, log_start, unguarded, session, outside, named)
                   VALUES (?1, ?2, ?3, 1, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11)";
        self.connection.prepare_cached(sql)?.execute((
            id,
            time,
            Timestamp::now().as_microsecond(),
            <&str>::from(purpose.kind),
            purpose.undoes,
            !purpose.is_watched,
            log_start,
            encode(purpose.unguarded)?,
            purpose.session,
            encode(purpose.outside)?,
            encode(&outermost(purpose.named.to_vec()))?,
        ))?;
        self.find(id)
    }

    /// Stores a record's rows and closes it, or deletes it if nothing changed. The store must be locked.
    pub(crate) fn close_record(&self, record: &Record, rows: &[Row]) -> Result<(), SnapshotError> {
        if rows.is_empty() && self.database_changes(record)?.iter().all(DatabaseChange::is_empty) {
            return self.delete_record(record);
        }
        // A run that was killed has not said that it is done with its databases.
        let done = "UPDATE database_changes SET writing = 0 WHERE record = ?1";
        self.connection.prepare_cached(done)?.execute([record.seq])?;
        self.replace_rows(record, rows)?;
        let git_state = crate::git_state::state_after(rows)?;
        let is_shared = rows.iter().any(|row| row.author != Author::Own);
        self.connection.execute(
            "UPDATE records SET open = 0, git_state = ?2, closed = ?3, shared = ?4 WHERE seq = ?1",
            (record.seq, git_state, Timestamp::now().as_microsecond(), is_shared),
        )?;
        Ok(())
    }

    /// Deletes a record and its changes. The file contents that they refer to stay until the next collection.
    pub(crate) fn delete_record(&self, record: &Record) -> Result<(), SnapshotError> {
        self.connection.execute("DELETE FROM changes WHERE record = ?1", [record.seq])?;
        self.connection.execute("DELETE FROM database_changes WHERE record = ?1", [record.seq])?;
        self.connection.execute("DELETE FROM records WHERE seq = ?1", [record.seq])?;
        Ok(())
    }

    /// Returns whether some open record is filled by scans.
    pub(crate) fn has_unwatched_run(&self) -> Result<bool, SnapshotError> {
        Ok(self.connection.prepare_cached("SELECT 1 FROM records WHERE open AND scanned")?.exists([])?)
    }

    /// Marks a run, or all the closed runs and jobs of a session or a turn, as undone.
    ///
    /// Undoing an undo brings back what it undid, and so on down the chain.
    pub fn mark_undone(&self, id: &str) -> Result<(), SnapshotError> {
        let transaction = self.lock(Durability::Immediate)?;
        self.mark(id, true)?;
        Ok(transaction.commit()?)
    }

    fn mark(&self, id: &str, is_undone: bool) -> Result<(), SnapshotError> {
        let records = match Span::parse(id) {
            Some(span) => self.parts_of(&span, "kind != 'reversal' AND NOT open")?,
            None => self.records("id = ?1", [id])?,
        };
        for record in records {
            let mut update = self.connection.prepare_cached("UPDATE records SET undone = ?2 WHERE seq = ?1")?;
            update.execute((record.seq, is_undone))?;
            if let Some(earlier) = &record.undoes {
                self.mark(earlier, !is_undone)?;
            }
        }
        Ok(())
    }
}
