//! Opens a record before a run, closes it afterwards, and recovers the records of runs that were killed.

use std::fs::File;
use std::path::{Path, PathBuf};

use aforge_core::Operation;
use jiff::Timestamp;

use crate::outside::Phase;
use crate::store::Durability;
use crate::{
    Change, Kind, OpenRecord, Purpose, Record, Retention, SnapshotError, Store, Watcher, file_error, outermost,
};

impl Store {
    /// Saves the project as it is now, and opens a record named `id` for the changes that follow.
    ///
    /// When this returns, the saved state survives a crash. For [`Kind::Run`] and [`Kind::Job`], it survives a power
    /// cut only once the caller has flushed [`Self::unsynced`]. For the other kinds it is already on the disk.
    pub fn begin(
        &mut self,
        id: &str,
        purpose: &Purpose<'_>,
        keep: Retention,
        watcher: Watcher<'_>,
    ) -> Result<OpenRecord, SnapshotError> {
        let lock_path = self.lock_file(id);
        let lock = File::create(&lock_path).map_err(file_error(&lock_path))?;
        lock.lock().map_err(file_error(&lock_path))?;

        let durability = match purpose.kind {
            Kind::Run | Kind::Job => Durability::Deferred,
            Kind::Tool | Kind::Reversal => Durability::Immediate,
        };
        let transaction = self.lock(durability)?;
        let synced = match self.sync(watcher) {
            Ok(synced) => synced,
            Err(error) => {
                remove_lock_file(&lock_path);
                return Err(error);
            }
        };
        let now = Timestamp::now().as_second();
        self.insert_record(id, purpose, now)?;
        transaction.execute("INSERT OR REPLACE INTO usage VALUES (1, ?1, ?2, ?3)", (now, keep.days, keep.mib))?;
        let record = self.find(id)?;
        self.record_outside_paths(&record, Phase::Opening)?;
        transaction.commit()?;
        tracing::debug!(id, kind = ?record.kind, is_shared = record.is_shared, "opened a record");

        self.added_bytes = self.added_bytes.saturating_add(synced.added_bytes);
        if purpose.kind == Kind::Tool {
            std::fs::remove_file(&lock_path).map_err(file_error(&lock_path))?;
        }
        Ok(OpenRecord { record, _lock: lock, unsaved: synced.unsaved, has_new_unsaved: synced.has_new_unsaved })
    }

    fn insert_record(&self, id: &str, purpose: &Purpose<'_>, now: i64) -> Result<(), SnapshotError> {
        let outside = postcard::to_stdvec(purpose.outside)?;
        let named = postcard::to_stdvec(&outermost(purpose.named.to_vec()))?;
        let unguarded = postcard::to_stdvec(purpose.unguarded)?;
        let scope = postcard::to_stdvec(purpose.scope)?;
        if purpose.kind == Kind::Tool {
            // An open, empty record with the same scope is an earlier try at this edit, which changed nothing.
            let is_empty = "NOT EXISTS (SELECT 1 FROM changes WHERE record = seq)";
            let sql = format!("DELETE FROM records WHERE open AND kind = 'tool' AND scope = ?1 AND {is_empty}");
            self.connection.execute(&sql, [&scope])?;
        }
        let is_shared = match purpose.kind {
            Kind::Run => self.mark_open_runs_shared()? > 0,
            Kind::Tool => {
                self.mark_open_runs_shared()?;
                false
            }
            Kind::Job => true,
            Kind::Reversal => false,
        };
        let kind = <&str>::from(purpose.kind);
        self.connection.execute(
            "INSERT INTO records (id, time, open, kind, undoes, shared, unguarded, scope, session, outside, named)
             VALUES (?1, ?2, 1, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10)",
            (id, now, kind, purpose.undoes, is_shared, unguarded, scope, purpose.session, outside, named),
        )?;
        Ok(())
    }

    /// Marks the runs in progress as overlapping with other work, and returns how many there are.
    fn mark_open_runs_shared(&self) -> Result<usize, SnapshotError> {
        Ok(self.connection.execute("UPDATE records SET shared = 1 WHERE open AND kind = 'run'", [])?)
    }

    /// Syncs the mirror, and returns the changes that the record holds so far.
    ///
    /// The record is closed if `closes` returns true for those changes. A record that closes with no changes is
    /// deleted.
    pub fn settle(
        &mut self,
        record: &Record,
        watcher: Watcher<'_>,
        closes: impl FnOnce(&Self, &[Change]) -> bool,
    ) -> Result<Vec<Change>, SnapshotError> {
        let transaction = self.lock(Durability::Deferred)?;
        let synced = self.sync(watcher)?;
        self.record_outside_paths(record, Phase::Settling)?;
        let mut changes = self.changes(record)?;
        changes.retain(|change| change.before != change.after);
        let should_close = closes(self, &changes);
        if should_close {
            self.close_record(record, &changes)?;
        }
        transaction.commit()?;
        tracing::debug!(id = record.id, changes = changes.len(), closed = should_close, "settled a record");

        self.added_bytes = self.added_bytes.saturating_add(synced.added_bytes);
        if should_close {
            remove_lock_file(&self.lock_file(&record.id));
        }
        Ok(changes)
    }

    fn close_record(&self, record: &Record, changes: &[Change]) -> Result<(), SnapshotError> {
        // Rows for unchanged paths must stay while the record is open, because nothing else holds the earlier state
        // of a path outside the project.
        self.connection.execute("DELETE FROM changes WHERE record = ?1 AND before = after", [record.seq])?;
        if changes.is_empty() {
            self.connection.execute("DELETE FROM records WHERE seq = ?1", [record.seq])?;
            return Ok(());
        }
        let git_state = if changes.iter().any(Change::is_in_git) { Some(self.git_state()?) } else { None };
        self.connection.execute(
            "UPDATE records SET open = 0, git_state = ?2, closed = ?3 WHERE seq = ?1",
            (record.seq, git_state, Timestamp::now().as_microsecond()),
        )?;
        Ok(())
    }

    /// Deletes an open record that turned out not to be needed.
    pub fn discard(&self, open: OpenRecord) -> Result<(), SnapshotError> {
        let transaction = self.lock(Durability::Deferred)?;
        self.delete_record(&open.record)?;
        transaction.commit()?;
        tracing::debug!(id = open.record.id, "discarded a record");
        let lock_path = self.lock_file(&open.record.id);
        std::fs::remove_file(&lock_path).map_err(file_error(&lock_path))
    }

    /// Deletes a record and its changes. The file contents that they refer to stay until the next collection.
    pub(crate) fn delete_record(&self, record: &Record) -> Result<(), SnapshotError> {
        self.connection.execute("DELETE FROM changes WHERE record = ?1", [record.seq])?;
        self.connection.execute("DELETE FROM records WHERE seq = ?1", [record.seq])?;
        Ok(())
    }

    /// Returns the records of [`Kind::Tool`] that are still open, oldest first.
    pub fn open_tool_records(&self) -> Result<Vec<Record>, SnapshotError> {
        self.records("open AND kind = 'tool'", [])
    }

    /// Takes over the oldest record whose process was killed before it could close it, if there is one.
    pub fn adopt_abandoned(&self) -> Result<Option<OpenRecord>, SnapshotError> {
        for record in self.records("open AND kind != 'tool'", [])? {
            if let Some(adopted) = self.try_adopt(&record.id) {
                tracing::debug!(id = record.id, kind = ?record.kind, "adopted a record whose process has gone");
                return Ok(Some(adopted));
            }
        }
        Ok(None)
    }

    fn try_adopt(&self, id: &str) -> Option<OpenRecord> {
        let lock = match File::create(self.lock_file(id)) {
            Ok(lock) => lock,
            Err(error) => {
                tracing::debug!(id, %error, "could not open the lock file of an open record");
                return None;
            }
        };
        if lock.try_lock().is_err() {
            return None;
        }
        // The record is read again, because its owner may have closed it a moment ago.
        let record = self.find(id).ok()?;
        if !record.is_open {
            return None;
        }
        Some(OpenRecord { record, _lock: lock, unsaved: Vec::new(), has_new_unsaved: false })
    }

    fn lock_file(&self, id: &str) -> PathBuf {
        self.file.with_file_name(format!("{id}.running"))
    }

    /// Marks a run, or all the closed runs of a session, as undone.
    ///
    /// Undoing an undo brings back the run that it undid, and so on down the chain.
    pub fn mark_undone(&self, id: &str) -> Result<(), SnapshotError> {
        let sql = "WITH RECURSIVE chain(id, undone) AS (
                SELECT ?1, 1 UNION SELECT records.undoes, NOT chain.undone FROM records JOIN chain USING (id)
            ) UPDATE records SET undone = chain.undone FROM chain
            WHERE chain.id = records.id OR (chain.id = ?2 || records.session AND NOT records.open AND records.kind != 'job')";
        self.connection.execute(sql, [id, Operation::SESSION])?;
        Ok(())
    }
}

/// Removes a record's lock file. A failure is ignored, because a lock file that stays behind does no harm.
fn remove_lock_file(path: &Path) {
    let _ = std::fs::remove_file(path);
}
