//! The messages between a store and its watcher process, and the socket that carries them.
//!
//! The messages are encoded with postcard and a [`Cursor`] is stored, so the order of fields and variants is fixed.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use aforge_inspect::Project;
use serde::{Deserialize, Serialize};

/// The extension of the watcher's socket, which lies beside the store.
///
/// It holds the protocol's version, so that a watcher of an older version is not asked, and ends when it is idle.
pub(super) const SOCKET_EXTENSION: &str = "watcher-v1";
/// The extension of the file that a live watcher keeps locked, and in which it writes how many watches it has.
pub(super) const LOCK_EXTENSION: &str = "watches-v1";
/// Each side waits this long for the other.
pub(super) const TIMEOUT: Duration = Duration::from_secs(2);

/// Says how much must be scanned at a reported path. Of two reports for one path, the later variant wins.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Rescan {
    /// Scan the entry itself, and whatever is reported beneath it.
    #[default]
    Entry,
    /// The path is not watched. Scan all of it, unless it is build output that the snapshot omits.
    UnlessOmitted,
    /// Scan the entry and everything beneath it.
    Subtree,
}

/// A position in one watcher's stream of changes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Cursor {
    /// A random number that tells this watcher from earlier ones.
    pub watcher_id: u64,
    /// A counter that goes up with each request.
    pub tick: u64,
}

/// Identifies the folders that a process sees as the project. A watcher answers only a process that sees the same.
#[derive(PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct ProjectIdentity {
    mount_namespace: u64,
    roots: Vec<RootIdentity>,
}

#[derive(PartialEq, Eq, Serialize, Deserialize)]
struct RootIdentity {
    path: PathBuf,
    device: u64,
    inode: u64,
}

/// Asks a watcher what has changed since the cursor of its last reply.
#[derive(Serialize, Deserialize)]
pub(super) struct WatcherRequest {
    pub identity: ProjectIdentity,
    pub since: Cursor,
}

/// A watcher's answer to a [`WatcherRequest`].
#[derive(Serialize, Deserialize)]
pub(super) struct WatcherReply {
    /// The cursor to send with the next request.
    pub cursor: Cursor,
    /// This is `None` if the watcher cannot say what has changed since the cursor that it was given.
    pub paths: Option<Vec<ChangedPath>>,
}

/// A path that may have changed.
#[derive(Serialize, Deserialize)]
pub(super) struct ChangedPath {
    pub path: Vec<u8>,
    pub rescan: Rescan,
}

impl ProjectIdentity {
    /// Reads the identity of the project as this process now sees it.
    pub(super) fn of(project: &Project) -> io::Result<Self> {
        let folders = project.folders();
        let mount_namespace = std::fs::metadata("/proc/self/ns/mnt")?.ino();
        let mut roots = Vec::new();
        for root in folders {
            let metadata = root.symlink_metadata()?;
            roots.push(RootIdentity { path: root.to_owned(), device: metadata.dev(), inode: metadata.ino() });
        }
        Ok(Self { mount_namespace, roots })
    }

    /// Returns the project's root folder, which is the first of its roots.
    pub(super) fn main_root(&self) -> Option<&Path> {
        self.roots.first().map(|root| root.path.as_path())
    }
}

/// Calls `action` with a path to the socket of the watcher for `store`. The path is valid only during the call.
///
/// A socket's path has at most 108 bytes, so the socket is reached through its folder's descriptor.
pub(super) fn with_socket_path<T>(store: &Path, action: impl FnOnce(PathBuf) -> io::Result<T>) -> io::Result<T> {
    let folder = store.parent().ok_or(io::ErrorKind::InvalidInput)?;
    let name = store.file_name().ok_or(io::ErrorKind::InvalidInput)?;
    let folder = File::open(folder)?;
    let folder_path = format!("/proc/self/fd/{}", folder.as_raw_fd());
    action(Path::new(&folder_path).join(name).with_extension(SOCKET_EXTENSION))
}
