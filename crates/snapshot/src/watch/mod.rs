//! Keeps the cost of a run from growing with its project: a watcher says what has changed, and only that is looked at.
//!
//! A watcher is a process for one project. It holds no state that matters, and starts nothing. Whenever it is missing,
//! slow, of another version, or unsure, the whole project is scanned.

mod limits;
mod process;
mod tracker;

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use aforge_inspect::Project;
use rusqlite::OptionalExtension;
use serde::{Deserialize, Serialize};

pub use self::process::{WATCHER_ARGUMENT, watcher_main};
use super::{SnapshotError, Store};
use aforge_sandbox::{receive, send};

/// These hold the version of what is said, so that an older watcher is not asked, and ends when it is idle.
const SOCKET: &str = "watcher-v1";
const LOCK: &str = "watches-v1";
/// A smaller project is scanned in less time than a watcher takes to answer.
const MIN_ENTRIES: usize = 400;
const TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Look {
    /// At the entry, and at whatever is listed within it.
    #[default]
    Itself,
    /// At all of it, unless it is build output that is left out.
    Unwatched,
    Whole,
}

/// At the top, the project's roots by their whole paths.
#[derive(Debug, Default)]
pub(super) struct Changed {
    pub look: Look,
    pub within: BTreeMap<Vec<u8>, Changed>,
}

/// A moment in the life of one watcher.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
struct Mark {
    watcher: u64,
    tick: u64,
}

/// The mount namespace, and each root with its device and inode. Both sides must see the same.
type View = (u64, Vec<(PathBuf, u64, u64)>);
/// With no paths, the watcher cannot say what has changed since the mark that it was given.
type WatcherReply = (Mark, Option<Vec<(Vec<u8>, Look)>>);

pub(super) struct WatcherReport {
    mark: Option<Mark>,
    pub changed: Option<Changed>,
}

fn view_of(project: &Project) -> io::Result<View> {
    let roots = project
        .folders()
        .into_iter()
        .map(|root| root.symlink_metadata().map(|it| (root.to_owned(), it.dev(), it.ino())));
    Ok((std::fs::metadata("/proc/self/ns/mnt")?.ino(), roots.collect::<io::Result<_>>()?))
}

/// A socket's path has at most 108 bytes, so it is reached through its folder's descriptor.
fn at_socket<T>(store: &Path, act: impl FnOnce(PathBuf) -> io::Result<T>) -> io::Result<T> {
    let (folder, name) = store.parent().zip(store.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
    let folder = File::open(folder)?;
    act(Path::new(&format!("/proc/self/fd/{}", folder.as_raw_fd())).join(name).with_extension(SOCKET))
}

impl Changed {
    fn add(&mut self, path: &[u8], look: Look) {
        let path = Path::new(std::ffi::OsStr::from_bytes(path));
        for (root, changed) in &mut self.within {
            if let Ok(rest) = path.strip_prefix(std::ffi::OsStr::from_bytes(root)) {
                let entry = rest
                    .iter()
                    .fold(changed, |folder, name| folder.within.entry(name.as_bytes().to_vec()).or_default());
                entry.look = entry.look.max(look);
            }
        }
    }
}

impl Store {
    /// Ask before the scan, and with the store locked, so that whatever changes during the scan is told the next time.
    pub(super) fn report(&self, project: &Project) -> Result<WatcherReport, SnapshotError> {
        let mut query = self.connection.prepare_cached("SELECT state FROM watched")?;
        let stored: Option<Vec<u8>> = query.query_row([], |row| row.get(0)).optional()?;
        let (since, unsaved): (Mark, Vec<Vec<u8>>) =
            stored.and_then(|it| postcard::from_bytes(&it).ok()).unwrap_or_default();
        let ask = || {
            let watcher = at_socket(&self.file, connect_at_once)?;
            watcher.set_read_timeout(Some(TIMEOUT))?;
            send(&watcher, &(view_of(project)?, since))?;
            receive::<WatcherReply>(&watcher)
        };
        let Ok((mark, paths)) = ask() else { return Ok(WatcherReport { mark: None, changed: None }) };
        let changed = paths.map(|paths| {
            let roots =
                project.folders().into_iter().map(|root| (root.as_os_str().as_bytes().to_vec(), Changed::default()));
            let mut changed = Changed { look: Look::Itself, within: roots.collect() };
            paths.iter().for_each(|(path, look)| changed.add(path, *look));
            unsaved.iter().for_each(|path| changed.add(path, Look::Whole));
            changed
        });
        Ok(WatcherReport { mark: Some(mark), changed })
    }

    /// In the transaction that holds the scan.
    pub(super) fn note_scan(
        &self,
        report: WatcherReport,
        unsaved: &[PathBuf],
        entries: usize,
    ) -> Result<(), SnapshotError> {
        let Some(mark) = report.mark else {
            self.connection.prepare_cached("DELETE FROM watched WHERE one")?.execute([])?;
            if self.starts_watcher && entries >= MIN_ENTRIES && process::is_vacant(&self.file) {
                // Without one, runs only take longer.
                let _ = self.start_watcher();
            }
            return Ok(());
        };
        let unsaved: Vec<&[u8]> = unsaved.iter().map(|path| path.as_os_str().as_bytes()).collect();
        let mut store = self.connection.prepare_cached("INSERT OR REPLACE INTO watched VALUES (1, ?1)")?;
        Ok(store.execute([postcard::to_stdvec(&(mark, unsaved))?]).map(drop)?)
    }

    #[expect(clippy::disallowed_methods, reason = "this starts aforge's own watcher, which runs nothing")]
    fn start_watcher(&self) -> io::Result<()> {
        let mut command = Command::new("/proc/self/exe");
        std::os::unix::process::CommandExt::arg0(&mut command, "aforge");
        command.arg(WATCHER_ARGUMENT).args([&self.root, &self.file]).env_clear().current_dir("/");
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).status().map(drop)
    }
}

/// A watcher that is stopped has a full queue in the end, and a plain connect would then wait for ever.
fn connect_at_once(path: PathBuf) -> io::Result<UnixStream> {
    use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
    let socket = rustix::net::socket_with(
        AddressFamily::UNIX,
        SocketType::STREAM,
        SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
        None,
    )?;
    rustix::net::connect(&socket, &SocketAddrUnix::new(path)?)?;
    let socket = UnixStream::from(socket);
    socket.set_nonblocking(false).map(|()| socket)
}
