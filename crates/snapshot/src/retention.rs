//! Garbage collection: deletes old records, and frees the contents that matter least once there are too many.

use std::collections::HashSet;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rusqlite::OptionalExtension;

use crate::clock::{Reading, SECONDS_PER_DAY};
use crate::node::Hash;
use crate::precious::Needed;
use crate::renamed::MARKER_EXTENSION;
use crate::store::Durability;
use crate::{SnapshotError, Snapshots, Store, file_error, readable_entries};

const COLLECTION_INTERVAL: Duration = Duration::from_secs(3600);
/// A collection that a person asked for waits this long for each store that is busy.
const BUSY_TIMEOUT: Duration = Duration::from_secs(60);
/// A run that adds more than this is followed by a collection at once.
const LARGE_ADDITION_BYTES: u64 = 64 << 20;
/// A record that has been open for longer than this belongs to a run that was killed.
const MAX_OPEN_DAYS: u32 = 30;
/// A file that is being written is left alone for this long.
const ABANDONED_AFTER: Duration = Duration::from_secs(3600);

/// Limits how much of a project's past is kept.
#[derive(Debug, Clone, Copy)]
pub struct Retention {
    /// A record is deleted once it is this many days old.
    pub days: u32,
    /// Beyond this size, the contents that matter least are dropped. The copy of the project as it is now does not count.
    pub mib: u32,
}

/// The totals of a collection, over all the stores.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Collected {
    /// The number of records that were deleted.
    pub forgotten_runs: u64,
    /// The amount by which the stores shrank.
    pub freed_bytes: u64,
    /// The size of the stores afterwards.
    pub kept_bytes: u64,
}

/// The time at which a store last opened a record, and the limits that were given then.
struct Usage {
    last_used: i64,
    retention: Retention,
}

impl Snapshots {
    /// Collects every store. Each project keeps the limits that it last ran with, unless others are given here.
    ///
    /// If a store fails, the others are still collected, and the first error is returned.
    pub fn collect(&self, days: Option<u32>, mib: Option<u32>) -> Result<Collected, SnapshotError> {
        self.release_reserve_if_full();
        self.collect_all(days, mib, BUSY_TIMEOUT)
    }

    fn collect_all(&self, days: Option<u32>, mib: Option<u32>, timeout: Duration) -> Result<Collected, SnapshotError> {
        let mut total = Collected::default();
        let mut collect_store = |file: &Path| {
            let store = Store::open(file, Path::new(""))?;
            store.connection.busy_timeout(timeout)?;
            store.collect(days, mib, &Reading::now(), &mut total)
        };
        self.collect_transcripts(days);
        let mut first_error = None;
        for entry in readable_entries(&self.folder) {
            let file = entry.path();
            if file.extension().is_none_or(|extension| extension != "db") {
                self.remove_if_leftover(&file);
                continue;
            }
            if let Err(error) = collect_store(&file) {
                tracing::debug!(store = ?file, %error, "could not collect a store");
                first_error.get_or_insert(error);
            }
        }
        match first_error {
            Some(error) => Err(error),
            None => Ok(total),
        }
    }

    /// Removes the marker of a project that has no store any more, and an old log that nothing was ever added to.
    fn remove_if_leftover(&self, file: &Path) {
        let is_leftover = match file.extension().and_then(|extension| extension.to_str()) {
            Some(MARKER_EXTENSION) => file.read_link().is_ok_and(|root| !self.file_for(&root).exists()),
            Some("running") => {
                age_of(file).is_some_and(|age| age > ABANDONED_AFTER)
                    && File::open(file)
                        .is_ok_and(|log| log.try_lock().is_ok() && log.metadata().is_ok_and(|it| it.len() == 0))
            }
            _ => false,
        };
        if is_leftover {
            // If this fails, the next collection tries again.
            let _ = std::fs::remove_file(file);
        }
    }

    /// Collects every store if an hour has passed since the last time, or if much has just been added to `used`.
    ///
    /// This does not wait for a store that is busy. That store is left for the next time.
    pub fn collect_if_due(&self, used: &Store) -> Result<(), SnapshotError> {
        self.keep_reserve();
        let marker = self.folder.join("collected");
        let age = age_of(&marker);
        let is_first = !marker.exists();
        let is_recent = age.is_some_and(|age| age <= COLLECTION_INTERVAL);
        let is_small = used.added_bytes.saturating_add(used.checkpoint_bytes.get()) <= LARGE_ADDITION_BYTES;
        if is_recent && is_small {
            return Ok(());
        }
        std::fs::write(&marker, "\n").map_err(file_error(&marker))?;
        // The first call only starts the clock.
        if is_first && is_small {
            return Ok(());
        }
        self.collect_all(None, None, Duration::ZERO)?;
        Ok(())
    }
}

impl Store {
    /// Deletes the records that are beyond the limits and the chunks that nothing needs, and adds to `total`.
    ///
    /// A limit that is `None` is the one that the store last ran with.
    pub(crate) fn collect(
        &self,
        days: Option<u32>,
        mib: Option<u32>,
        now: &Reading,
        total: &mut Collected,
    ) -> Result<(), SnapshotError> {
        let transaction = self.lock(Durability::Immediate)?;
        // They are listed before any log is read, so that a file which a run keeps meanwhile is not among them.
        let kept_files = self.kept_files();
        let size_before = self.size()?.saturating_add(kept_files.iter().map(|(_, size)| size).sum());
        let Some(usage) = self.usage()? else { return Ok(()) };
        let days = days.unwrap_or(usage.retention.days);
        let mib = mib.unwrap_or(usage.retention.mib);

        let time = self.advance_clock(now)?;
        let cutoff = days_before(time, days);
        let open_cutoff = days_before(time, MAX_OPEN_DAYS);
        let (mut to_delete, mut unexpired) = (Vec::new(), self.records("time > ?1", [cutoff])?);
        let long_open: Vec<i64> =
            self.records("open AND time < ?1", [open_cutoff])?.iter().map(|record| record.seq).collect();
        for record in self.records("time <= ?1", [cutoff])? {
            let is_alive = File::open(self.log_path(&record)).is_ok_and(|log| log.try_lock().is_err());
            if record.is_open && (is_alive || !long_open.contains(&record.seq)) {
                unexpired.insert(0, record);
            } else {
                to_delete.push(record);
            }
        }
        // A project that is no longer used loses its mirror too.
        if usage.last_used <= cutoff && unexpired.is_empty() {
            transaction.execute_batch("DELETE FROM folders; DELETE FROM trusted_commits")?;
        }

        let latest = self.latest_checkpoint_files(cutoff)?;
        let Needed { chunks, files, emptied } = self.most_precious(&unexpired, latest, u64::from(mib) << 20)?;
        to_delete.extend(emptied);
        for record in &to_delete {
            self.delete_record(record)?;
        }
        self.delete_chunks_except(&chunks)?;
        self.vacuum()?;
        transaction.commit()?;
        if days == 0 {
            // This is how secrets are erased, and a page that is still in use keeps what was deleted from it.
            self.connection.execute_batch("VACUUM")?;
        }
        self.connection.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)")?;
        for record in to_delete.iter().filter(|record| record.is_open) {
            // An open record need not have a log.
            let _ = std::fs::remove_file(self.log_path(record));
        }

        let mut size_after = self.size()?;
        for (path, size) in kept_files {
            let is_being_written = path.extension().is_some_and(|ending| ending == "partial")
                && age_of(&path).is_none_or(|age| age < ABANDONED_AFTER);
            if files.contains(&path) || is_being_written || std::fs::remove_file(&path).is_err() {
                size_after = size_after.saturating_add(size);
            }
        }
        tracing::debug!(store = ?self.file, days, mib, deleted = to_delete.len(), size_before, size_after, "collected");
        total.forgotten_runs = total.forgotten_runs.saturating_add(to_delete.len() as u64);
        total.freed_bytes = total.freed_bytes.saturating_add(size_before.saturating_sub(size_after));
        total.kept_bytes = total.kept_bytes.saturating_add(size_after);
        Ok(())
    }

    /// Returns each kept file with the space that it takes.
    fn kept_files(&self) -> Vec<(PathBuf, u64)> {
        let with_size =
            |entry: std::fs::DirEntry| Some((entry.path(), entry.metadata().ok()?.blocks().saturating_mul(512)));
        readable_entries(&self.kept.folder).filter_map(with_size).collect()
    }

    fn usage(&self) -> Result<Option<Usage>, SnapshotError> {
        let usage = self.connection.query_row("SELECT time, days, mib FROM usage", [], |row| {
            Ok(Usage { last_used: row.get(0)?, retention: Retention { days: row.get(1)?, mib: row.get(2)? } })
        });
        Ok(usage.optional()?)
    }

    /// Returns the size of the database in bytes.
    fn size(&self) -> Result<u64, SnapshotError> {
        let sql = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size";
        let size: i64 = self.connection.query_row(sql, [], |row| row.get(0))?;
        Ok(size.unsigned_abs())
    }

    fn delete_chunks_except(&self, needed: &HashSet<Hash>) -> Result<(), SnapshotError> {
        let mut query = self.connection.prepare("SELECT hash FROM chunks")?;
        let stored = query.query_map([], |row| row.get(0))?.collect::<Result<Vec<Hash>, _>>()?;
        for hash in &stored {
            if !needed.contains(hash) {
                self.connection.prepare_cached("DELETE FROM chunks WHERE hash = ?1")?.execute([hash])?;
            }
        }
        Ok(())
    }

    fn vacuum(&self) -> Result<(), SnapshotError> {
        let mut statement = self.connection.prepare("PRAGMA incremental_vacuum")?;
        let mut rows = statement.query([])?;
        // SQLite frees one page for each row that is read.
        while rows.next()?.is_some() {}
        Ok(())
    }
}

/// Returns the time `days` before `now`, on the store's clock.
fn days_before(now: i64, days: u32) -> i64 {
    now.saturating_sub(i64::from(days).saturating_mul(SECONDS_PER_DAY))
}

/// Returns how long ago a file was modified, or `None` if it is missing or its time is in the future.
pub(crate) fn age_of(file: &Path) -> Option<Duration> {
    let modified = file.metadata().ok()?.modified().ok()?;
    modified.elapsed().ok()
}
