//! The mirror: one stored listing for each folder of the project, as the last scan saw it.
//!
//! These types are stored, so the order of their fields is part of the store's format.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rusqlite::{Connection, OptionalExtension};
use rustix::fs::{Stat, Statx};
use serde::{Deserialize, Serialize};

use crate::{Node, SnapshotError};

/// A folder's entries by name. The listing of the empty path holds the project's roots, by their whole paths.
pub(crate) type Listing = BTreeMap<Vec<u8>, Entry>;

/// What the mirror knows of one name in a folder.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub node: Node,
    /// A scan need not read the entry again while this matches. An entry with no stamp is always read again.
    pub stamp: Option<Stamp>,
}

/// A file's inode, size and change time.
///
/// No program can set the change time, so while all three stay the same, the contents do too.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Stamp {
    inode: u64,
    size: u64,
    ctime_seconds: i64,
    ctime_nanoseconds: u32,
}

impl Entry {
    /// Makes an entry that has no stamp.
    pub(crate) fn unstamped(node: Node) -> Self {
        Self { node, stamp: None }
    }
}

impl Stamp {
    /// Takes the stamp from the result of `stat`.
    pub(crate) fn of(status: &Stat) -> Self {
        Self {
            inode: status.st_ino,
            size: status.st_size as u64,
            ctime_seconds: status.st_ctime,
            ctime_nanoseconds: status.st_ctime_nsec as u32,
        }
    }

    /// Takes the stamp from the result of `statx`.
    pub(crate) fn of_statx(status: &Statx) -> Self {
        Self {
            inode: status.stx_ino,
            size: status.stx_size,
            ctime_seconds: status.stx_ctime.tv_sec,
            ctime_nanoseconds: status.stx_ctime.tv_nsec,
        }
    }
}

/// Reads a folder's listing. A folder that is not in the mirror has an empty one.
pub(crate) fn load_listing(connection: &Connection, folder: &Path) -> Result<Listing, SnapshotError> {
    let mut query = connection.prepare_cached("SELECT listing FROM folders WHERE path = ?1")?;
    let stored: Option<Vec<u8>> = query.query_row([folder.as_os_str().as_bytes()], |row| row.get(0)).optional()?;
    match stored {
        Some(bytes) => Ok(postcard::from_bytes(&bytes)?),
        None => Ok(Listing::new()),
    }
}

/// Reads the mirror's entries, and remembers each folder's listing once it has been read.
#[derive(Default)]
pub(crate) struct MirrorCache(HashMap<OsString, Listing>);

impl MirrorCache {
    /// Returns what the mirror has for `path`.
    pub(crate) fn entry(&mut self, connection: &Connection, path: &Path) -> Result<Option<&Entry>, SnapshotError> {
        let (Some(folder), Some(name)) = (path.parent(), path.file_name()) else { return Ok(None) };
        if !self.0.contains_key(folder.as_os_str()) {
            self.0.insert(folder.into(), load_listing(connection, folder)?);
        }
        Ok(self.0.get(folder.as_os_str()).and_then(|listing| listing.get(name.as_bytes())))
    }
}

/// Stores a folder's listing in place of any earlier one.
pub(crate) fn save_listing(connection: &Connection, folder: &Path, listing: &Listing) -> Result<(), SnapshotError> {
    let bytes = postcard::to_stdvec(listing)?;
    let mut insert = connection.prepare_cached("INSERT OR REPLACE INTO folders VALUES (?1, ?2)")?;
    insert.execute((folder.as_os_str().as_bytes(), bytes))?;
    Ok(())
}

/// Deletes a folder's listing. The listings of the folders inside it are left.
pub(crate) fn delete_listing(connection: &Connection, folder: &Path) -> Result<(), SnapshotError> {
    connection.prepare_cached("DELETE FROM folders WHERE path = ?1")?.execute([folder.as_os_str().as_bytes()])?;
    Ok(())
}
