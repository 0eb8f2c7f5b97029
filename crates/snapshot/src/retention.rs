//! Forgets old records, and frees the contents that only they held.

use std::collections::HashSet;
use std::path::Path;
use std::time::Duration;

use jiff::Timestamp;
use rusqlite::OptionalExtension;

use crate::content::chunks_of;
use crate::node::Hash;
use crate::scan::Listing;
use crate::{Node, SnapshotError, Snapshots, Store, at};

const COLLECTING_INTERVAL: Duration = Duration::from_secs(3600);
/// A run that adds this much is followed by a collection at once.
const LARGE_ADDITION: u64 = 64 << 20;
const SECONDS_A_DAY: i64 = 86_400;

/// How much of a project's past is kept. The size does not count the copy of the project as it now is.
#[derive(Debug, Clone, Copy)]
pub struct Retention {
    pub days: u32,
    pub mib: u32,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Collected {
    pub forgotten_runs: u64,
    pub freed_bytes: u64,
    pub kept_bytes: u64,
}

impl Snapshots {
    /// Each project keeps the limits that it last ran with, unless others are given here.
    pub fn collect(&self, days: Option<u32>, mib: Option<u32>) -> Result<Collected, SnapshotError> {
        self.collect_waiting(days, mib, Duration::from_secs(60))
    }

    fn collect_waiting(
        &self,
        days: Option<u32>,
        mib: Option<u32>,
        timeout: Duration,
    ) -> Result<Collected, SnapshotError> {
        let (mut total, mut failure) = (Collected::default(), None);
        let files = std::fs::read_dir(&self.folder).into_iter().flatten().flatten().map(|entry| entry.path());
        for file in files.filter(|file| file.extension().is_some_and(|extension| extension == "db")) {
            let collected = Store::open(&file, Path::new("")).and_then(|store| {
                store.connection.busy_timeout(timeout)?;
                store.collect(days, mib, Timestamp::now(), &mut total)
            });
            failure = failure.or(collected.err());
        }
        failure.map_or(Ok(total), Err)
    }

    /// A store that is busy is left for the next time.
    pub fn collect_if_due(&self, used: &Store) -> Result<(), SnapshotError> {
        let stamp = self.folder.join("collected");
        let age = stamp.metadata().ok().and_then(|stamp| stamp.modified().ok()?.elapsed().ok());
        if age.is_none_or(|age| age > COLLECTING_INTERVAL) || used.added_bytes > LARGE_ADDITION {
            std::fs::write(&stamp, "\n").map_err(at(&stamp))?;
            if age.is_some() {
                self.collect_waiting(None, None, Duration::ZERO)?;
            }
        }
        Ok(())
    }
}

impl Store {
    pub(crate) fn collect(
        &self,
        days: Option<u32>,
        mib: Option<u32>,
        now: Timestamp,
        total: &mut Collected,
    ) -> Result<(), SnapshotError> {
        let (transaction, size_before) = (self.lock(true)?, self.size()?);
        let usage = transaction.query_row("SELECT time, days, mib FROM usage", [], |row| {
            Ok((row.get::<_, i64>(0)?, row.get(1)?, row.get(2)?))
        });
        let Some((last_used, own_days, own_mib)) = usage.optional()? else { return Ok(()) };
        let oldest = now.as_second() - i64::from(days.unwrap_or(own_days)) * SECONDS_A_DAY;
        // A run that began this long ago, and is still open, was killed.
        let is_expired = "time <= ?1 AND (NOT open OR time < ?2)";
        let mut forgotten = self.records(is_expired, (oldest, now.as_second() - 30 * SECONDS_A_DAY))?;
        let kept = self.records(&format!("NOT ({is_expired})"), (oldest, now.as_second() - 30 * SECONDS_A_DAY))?;
        if last_used <= oldest && kept.is_empty() {
            transaction.execute("DELETE FROM folders", [])?;
        }

        let mut needed = self.mirrored_chunks()?;
        let mut room = i64::from(mib.unwrap_or(own_mib)) << 20;
        for (age, record) in kept.into_iter().rev().enumerate() {
            let mut own = HashSet::new();
            for node in self.changes(&record)?.iter().flat_map(|change| [&change.before, &change.after]).flatten() {
                own.extend(self.chunks_for(node)?.into_iter().filter(|hash| !needed.contains(hash)));
            }
            let mut length = transaction.prepare_cached("SELECT length(data) FROM chunks WHERE hash = ?1")?;
            room -=
                own.iter().map(|hash| length.query_row([hash], |row| row.get::<_, i64>(0))).sum::<Result<i64, _>>()?;
            // The newest run stays undoable, however much it destroyed.
            if room >= 0 || age == 0 || record.is_open { needed.extend(own) } else { forgotten.push(record) }
        }
        for record in &forgotten {
            transaction.execute("DELETE FROM changes WHERE record = ?1", [record.seq])?;
            transaction.execute("DELETE FROM records WHERE seq = ?1", [record.seq])?;
        }
        let stored = transaction
            .prepare("SELECT hash FROM chunks")?
            .query_map([], |row| row.get(0))?
            .collect::<Result<Vec<Hash>, _>>()?;
        for hash in stored.iter().filter(|hash| !needed.contains(*hash)) {
            transaction.prepare_cached("DELETE FROM chunks WHERE hash = ?1")?.execute([hash])?;
        }
        transaction.prepare("PRAGMA incremental_vacuum")?.query_map([], |_| Ok(()))?.collect::<Result<(), _>>()?;
        transaction.commit()?;
        self.connection.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)")?;
        total.forgotten_runs += forgotten.len() as u64;
        total.freed_bytes += size_before.saturating_sub(self.size()?);
        total.kept_bytes += self.size()?;
        Ok(())
    }

    fn size(&self) -> Result<u64, SnapshotError> {
        let sql = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size";
        Ok(self.connection.query_row(sql, [], |row| row.get::<_, i64>(0))?.unsigned_abs())
    }

    fn mirrored_chunks(&self) -> Result<HashSet<Hash>, SnapshotError> {
        let (mut query, mut hashes) = (self.connection.prepare("SELECT listing FROM folders")?, HashSet::new());
        for stored in query.query_map([], |row| row.get::<_, Vec<u8>>(0))? {
            for entry in postcard::from_bytes::<Listing>(&stored?)?.values() {
                hashes.extend(self.chunks_for(&entry.node)?);
            }
        }
        Ok(hashes)
    }

    fn chunks_for(&self, node: &Node) -> Result<Vec<Hash>, SnapshotError> {
        let Node::File { content, size, .. } = node else { return Ok(Vec::new()) };
        Ok([chunks_of(&self.connection, content, *size)?, vec![*content]].concat())
    }
}
