//! Keeps the cost of a run from growing with its project: a watcher says what has changed, and only that is scanned.
//!
//! A watcher is a process for one project. It holds no state that matters, and starts nothing. Whenever it is missing,
//! slow, of another version, or unsure, the whole project is scanned.

mod limits;
mod process;
mod protocol;
mod tracker;

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};

use aforge_inspect::Project;
use aforge_sandbox::{receive, send};
use rusqlite::OptionalExtension;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use serde::{Deserialize, Serialize};

pub use self::process::{WATCHER_ARGUMENT, watcher_main};
pub(crate) use self::protocol::Rescan;
use self::protocol::{Cursor, ProjectIdentity, TIMEOUT, WatcherReply, WatcherRequest, with_socket_path};
use crate::scan::ScanSummary;
use crate::{SnapshotError, Store};

/// A smaller project gets no watcher, because it is scanned in less time than a watcher takes to answer.
const MIN_ENTRIES: usize = 400;

/// The paths that may have changed, as a tree. The children at the top are the project's roots, by their whole paths.
#[derive(Debug, Default)]
pub(crate) struct ChangedTree {
    pub rescan: Rescan,
    pub children: BTreeMap<Vec<u8>, ChangedTree>,
}

/// The result of asking the watcher what has changed.
pub(crate) struct WatcherReport {
    /// This is `None` if no watcher answered.
    cursor: Option<Cursor>,
    /// This is `None` if the whole project must be scanned.
    pub changed: Option<ChangedTree>,
}

/// What the `watched` table keeps from one sync to the next. The order of the fields is part of the store's format.
#[derive(Default, Serialize, Deserialize)]
struct WatcherState {
    cursor: Cursor,
    /// The paths that the last scan could not save. Each scan tries them again.
    unsaved: Vec<Vec<u8>>,
}

impl ChangedTree {
    fn with_roots_of(project: &Project) -> Self {
        let mut tree = Self::default();
        for root in project.folders() {
            tree.children.insert(root.as_os_str().as_bytes().to_vec(), Self::default());
        }
        tree
    }

    /// Adds a path beneath each root that contains it.
    fn add(&mut self, path: &[u8], rescan: Rescan) {
        let path = Path::new(OsStr::from_bytes(path));
        for (root, root_tree) in &mut self.children {
            let Ok(relative) = path.strip_prefix(OsStr::from_bytes(root)) else { continue };
            let mut tree = root_tree;
            for name in relative {
                tree = tree.children.entry(name.as_bytes().to_vec()).or_default();
            }
            tree.rescan = tree.rescan.max(rescan);
        }
    }
}

impl Store {
    /// Asks the project's watcher what has changed since the last sync.
    ///
    /// Call this before the scan and with the store locked, so that a change during the scan is reported next time.
    pub(crate) fn query_watcher(&self, project: &Project) -> Result<WatcherReport, SnapshotError> {
        let state = self.load_watcher_state()?;
        let reply = match self.request_changes(project, state.cursor) {
            Ok(reply) => reply,
            Err(error) => {
                tracing::debug!(root = ?self.root, %error, "scanning the whole project, because no watcher answered");
                return Ok(WatcherReport { cursor: None, changed: None });
            }
        };
        let Some(paths) = reply.paths else {
            tracing::debug!(root = ?self.root, "scanning the whole project, because the watcher is new or lost events");
            return Ok(WatcherReport { cursor: Some(reply.cursor), changed: None });
        };
        tracing::debug!(root = ?self.root, paths = paths.len(), "scanning only the paths that the watcher reported");
        let mut tree = ChangedTree::with_roots_of(project);
        for changed in &paths {
            tree.add(&changed.path, changed.rescan);
        }
        for path in &state.unsaved {
            tree.add(path, Rescan::Subtree);
        }
        Ok(WatcherReport { cursor: Some(reply.cursor), changed: Some(tree) })
    }

    /// Reads the stored state. If it is missing or damaged, the default's cursor leads to a scan of the whole project.
    fn load_watcher_state(&self) -> Result<WatcherState, SnapshotError> {
        let mut query = self.connection.prepare_cached("SELECT state FROM watched")?;
        let stored: Option<Vec<u8>> = query.query_row([], |row| row.get(0)).optional()?;
        let Some(bytes) = stored else { return Ok(WatcherState::default()) };
        Ok(postcard::from_bytes(&bytes).unwrap_or_default())
    }

    fn request_changes(&self, project: &Project, since: Cursor) -> io::Result<WatcherReply> {
        let socket = with_socket_path(&self.file, connect_without_waiting)?;
        socket.set_read_timeout(Some(TIMEOUT))?;
        send(&socket, &WatcherRequest { identity: ProjectIdentity::of(project)?, since })?;
        receive(&socket)
    }

    /// Stores the watcher's cursor for the next sync. If no watcher answered, this starts one where that would help.
    ///
    /// Call this in the scan's transaction, so that the cursor and the mirror are committed together.
    pub(crate) fn update_watcher_state(&self, report: WatcherReport, scan: &ScanSummary) -> Result<(), SnapshotError> {
        let Some(cursor) = report.cursor else {
            self.connection.prepare_cached("DELETE FROM watched WHERE one")?.execute([])?;
            if self.starts_watcher && scan.entries >= MIN_ENTRIES && process::needs_watcher(&self.file) {
                // A failure is only logged, because without a watcher runs just take longer.
                match self.start_watcher() {
                    Ok(status) => tracing::debug!(%status, "launched a watcher"),
                    Err(error) => tracing::debug!(%error, "could not launch a watcher"),
                }
            }
            return Ok(());
        };
        let unsaved = scan.unsaved.iter().map(|path| path.as_os_str().as_bytes().to_vec()).collect();
        let state = postcard::to_stdvec(&WatcherState { cursor, unsaved })?;
        self.connection.prepare_cached("INSERT OR REPLACE INTO watched VALUES (1, ?1)")?.execute([state])?;
        Ok(())
    }

    #[expect(clippy::disallowed_methods, reason = "this starts aforge's own watcher, which runs nothing")]
    fn start_watcher(&self) -> io::Result<ExitStatus> {
        let mut command = Command::new("/proc/self/exe");
        command.arg0("aforge").arg(WATCHER_ARGUMENT).args([&self.root, &self.file]).env_clear().current_dir("/");
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).status()
    }
}

/// Connects to a socket, or fails at once if its queue is full.
///
/// The queue of a watcher that is stopped fills up in the end, and a plain connect would then wait for ever.
fn connect_without_waiting(path: PathBuf) -> io::Result<UnixStream> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    rustix::net::connect(&socket, &SocketAddrUnix::new(path)?)?;
    let socket = UnixStream::from(socket);
    socket.set_nonblocking(false)?;
    Ok(socket)
}
