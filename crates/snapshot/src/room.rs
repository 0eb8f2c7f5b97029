//! Keeps a store from filling its disk, and keeps room in hand for undo and for a collection if something else does.

use std::fs::File;
use std::path::Path;

use rusqlite::Connection;
use rustix::fs::FallocateFlags;

use crate::Snapshots;

const RESERVE_FILE: &str = "reserve";
const RESERVE_BYTES: u64 = 2 << 20;
/// A chunk over this size is stored only while the disk has more room than a small one needs.
const SMALL_CHUNK_BYTES: usize = 64 << 10;
const ROOM_AFTER_SMALL_CHUNK: u64 = 1 << 20;
const ROOM_AFTER_LARGE_CHUNK: u64 = 6 << 20;
/// SQLite's log is this long in ordinary use, and mostly holds pages that the database has room for already.
const USUAL_LOG_BYTES: u64 = 4 << 20;

/// Returns the bytes that are free on the disk of `path`. A disk that does not say counts as roomy.
pub fn free_bytes(path: &Path) -> u64 {
    let disk = rustix::fs::statvfs(path).ok().filter(|disk| disk.f_blocks > 0);
    disk.map_or(u64::MAX, |disk| disk.f_bavail.saturating_mul(disk.f_frsize))
}

/// Returns whether the store can take a chunk. All that is in its log needs the same room again in the database.
pub(crate) fn has_room_for(connection: &Connection, chunk_bytes: usize) -> bool {
    let file = connection.path().unwrap_or_default();
    let logged = std::fs::metadata(format!("{file}-wal")).map_or(0, |log| log.len());
    let needed = match chunk_bytes {
        ..=SMALL_CHUNK_BYTES => logged.saturating_sub(USUAL_LOG_BYTES) + ROOM_AFTER_SMALL_CHUNK,
        _ => logged + ROOM_AFTER_LARGE_CHUNK,
    };
    free_bytes(Path::new(file)) >= needed
}

impl Snapshots {
    /// Sets a little of the disk aside, if it has room to spare.
    pub(crate) fn keep_reserve(&self) {
        let path = self.folder.join(RESERVE_FILE);
        if !path.exists() && free_bytes(&self.folder) > 4 * RESERVE_BYTES {
            // Not every file system can do this, and then there is no reserve.
            let _ =
                File::create(path).map(|file| rustix::fs::fallocate(file, FallocateFlags::empty(), 0, RESERVE_BYTES));
        }
    }

    /// Gives that room back if the disk is full. Call this before an undo or a collection.
    pub fn release_reserve_if_full(&self) {
        if free_bytes(&self.folder) < RESERVE_BYTES {
            // It may have been released already.
            let _ = std::fs::remove_file(self.folder.join(RESERVE_FILE));
        }
    }
}
