//! Garbage collection: deletes old records, and frees the file contents that only they referred to.

use std::collections::HashSet;
use std::path::Path;
use std::time::Duration;

use jiff::Timestamp;
use rusqlite::OptionalExtension;

use crate::content::chunks_of;
use crate::mirror::Listing;
use crate::node::Hash;
use crate::store::Durability;
use crate::{Node, Record, SnapshotError, Snapshots, Store, file_error, readable_entries};

const COLLECTION_INTERVAL: Duration = Duration::from_secs(3600);
/// A collection that a person asked for waits this long for each store that is busy.
const BUSY_TIMEOUT: Duration = Duration::from_secs(60);
/// A run that adds more than this is followed by a collection at once.
const LARGE_ADDITION_BYTES: u64 = 64 << 20;
/// A record that has been open for longer than this belongs to a run that was killed.
const MAX_OPEN_DAYS: u32 = 30;
const SECONDS_PER_DAY: i64 = 86_400;
const BYTES_PER_MIB: i64 = 1 << 20;

/// Limits how much of a project's past is kept.
#[derive(Debug, Clone, Copy)]
pub struct Retention {
    /// A record is deleted once it is this many days old.
    pub days: u32,
    /// The oldest records are deleted beyond this size. The copy of the project as it is now does not count.
    pub mib: u32,
}

/// The totals of a collection, over all the stores.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Collected {
    /// The number of records that were deleted.
    pub forgotten_runs: u64,
    /// The amount by which the databases shrank.
    pub freed_bytes: u64,
    /// The size of the databases afterwards.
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
        self.collect_all(days, mib, BUSY_TIMEOUT)
    }

    fn collect_all(&self, days: Option<u32>, mib: Option<u32>, timeout: Duration) -> Result<Collected, SnapshotError> {
        let mut total = Collected::default();
        let mut collect_store = |file: &Path| {
            let store = Store::open(file, Path::new(""))?;
            store.connection.busy_timeout(timeout)?;
            store.collect(days, mib, Timestamp::now(), &mut total)
        };
        let mut first_error = None;
        for entry in readable_entries(&self.folder) {
            let file = entry.path();
            if file.extension().is_none_or(|extension| extension != "db") {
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

    /// Collects every store if an hour has passed since the last time, or if much has just been added to `used`.
    ///
    /// This does not wait for a store that is busy. That store is left for the next time.
    pub fn collect_if_due(&self, used: &Store) -> Result<(), SnapshotError> {
        let marker = self.folder.join("collected");
        let age = age_of(&marker);
        let is_recent = age.is_some_and(|age| age <= COLLECTION_INTERVAL);
        if is_recent && used.added_bytes <= LARGE_ADDITION_BYTES {
            return Ok(());
        }
        std::fs::write(&marker, "\n").map_err(file_error(&marker))?;
        // The first call only starts the clock.
        if age.is_none() {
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
        now: Timestamp,
        total: &mut Collected,
    ) -> Result<(), SnapshotError> {
        let transaction = self.lock(Durability::Immediate)?;
        let size_before = self.size()?;
        let Some(usage) = self.usage()? else { return Ok(()) };
        let days = days.unwrap_or(usage.retention.days);
        let mib = mib.unwrap_or(usage.retention.mib);

        let cutoff = days_before(now, days);
        let open_cutoff = days_before(now, MAX_OPEN_DAYS);
        let is_expired = "time <= ?1 AND (NOT open OR time < ?2)";
        let mut to_delete = self.records(is_expired, (cutoff, open_cutoff))?;
        let unexpired = self.records(&format!("NOT ({is_expired})"), (cutoff, open_cutoff))?;
        // A project that is no longer used loses its mirror too.
        if usage.last_used <= cutoff && unexpired.is_empty() {
            transaction.execute("DELETE FROM folders", [])?;
        }

        let mut needed = self.mirrored_chunks()?;
        let mut bytes_left = i64::from(mib).saturating_mul(BYTES_PER_MIB);
        for (position, record) in unexpired.into_iter().rev().enumerate() {
            let extra = self.extra_chunks(&record, &needed)?;
            bytes_left = bytes_left.saturating_sub(self.stored_size(&extra)?);
            // The newest run stays undoable, however much it destroyed.
            let is_newest = position == 0;
            if bytes_left >= 0 || is_newest || record.is_open {
                needed.extend(extra);
            } else {
                to_delete.push(record);
            }
        }
        for record in &to_delete {
            self.delete_record(record)?;
        }
        self.delete_chunks_except(&needed)?;
        self.vacuum()?;
        transaction.commit()?;
        self.connection.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)")?;

        let size_after = self.size()?;
        tracing::debug!(store = ?self.file, days, mib, deleted = to_delete.len(), size_before, size_after, "collected");
        total.forgotten_runs = total.forgotten_runs.saturating_add(to_delete.len() as u64);
        total.freed_bytes = total.freed_bytes.saturating_add(size_before.saturating_sub(size_after));
        total.kept_bytes = total.kept_bytes.saturating_add(size_after);
        Ok(())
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

    fn mirrored_chunks(&self) -> Result<HashSet<Hash>, SnapshotError> {
        let mut query = self.connection.prepare("SELECT listing FROM folders")?;
        let mut hashes = HashSet::new();
        for stored in query.query_map([], |row| row.get::<_, Vec<u8>>(0))? {
            let listing: Listing = postcard::from_bytes(&stored?)?;
            for entry in listing.values() {
                hashes.extend(self.chunks_for(&entry.node)?);
            }
        }
        Ok(hashes)
    }

    /// Returns the chunks that a record refers to and that are not yet in `needed`.
    fn extra_chunks(&self, record: &Record, needed: &HashSet<Hash>) -> Result<HashSet<Hash>, SnapshotError> {
        let mut extra = HashSet::new();
        for change in self.changes(record)? {
            for node in [&change.before, &change.after].into_iter().flatten() {
                extra.extend(self.chunks_for(node)?.into_iter().filter(|hash| !needed.contains(hash)));
            }
        }
        Ok(extra)
    }

    /// Returns every chunk that a node needs. For a long file, that includes the chunk that lists the others.
    fn chunks_for(&self, node: &Node) -> Result<Vec<Hash>, SnapshotError> {
        let Node::File { content, size, .. } = node else { return Ok(Vec::new()) };
        let mut hashes = chunks_of(&self.connection, content, *size)?;
        hashes.push(*content);
        Ok(hashes)
    }

    fn stored_size(&self, chunks: &HashSet<Hash>) -> Result<i64, SnapshotError> {
        let mut query = self.connection.prepare_cached("SELECT length(data) FROM chunks WHERE hash = ?1")?;
        let mut size: i64 = 0;
        for hash in chunks {
            let length: i64 = query.query_row([hash], |row| row.get(0))?;
            size = size.saturating_add(length);
        }
        Ok(size)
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

/// Returns the time `days` before `now`, in seconds since the Unix epoch.
fn days_before(now: Timestamp, days: u32) -> i64 {
    now.as_second().saturating_sub(i64::from(days).saturating_mul(SECONDS_PER_DAY))
}

/// Returns how long ago a file was modified, or `None` if it is missing or its time is in the future.
fn age_of(file: &Path) -> Option<Duration> {
    let modified = file.metadata().ok()?.modified().ok()?;
    modified.elapsed().ok()
}
