//! The watcher process. It starts on demand, answers on a socket beside the store, and ends when it is idle.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::{Duration, Instant};

use aforge_inspect::Project;
use aforge_sandbox::{receive, send};
use nix::sys::signal::SigSet;
use rustix::event::{PollFd, PollFlags, Timespec};

use super::limits::{self, Mounts};
use super::protocol::{LOCK_EXTENSION, ProjectIdentity, SOCKET_EXTENSION, TIMEOUT, WatcherRequest, with_socket_path};
use super::tracker::Tracker;

/// The first argument with which aforge starts itself as a watcher.
pub const WATCHER_ARGUMENT: &str = "--watcher-of-project";

/// A watcher ends after this long without a request. A watcher that failed is not tried again for as long.
const IDLE_TIMEOUT: Duration = Duration::from_secs(15 * 60);
/// The watcher checks this often that its socket and its project are still there.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// Events are left to gather for this long, so that a busy build does not wake the watcher for each.
const BATCH_DELAY: Timespec = Timespec { tv_sec: 0, tv_nsec: 5_000_000 };
/// The text in the lock file once a watcher has found that it cannot work on this project.
const FAILURE_MARKER: &str = "unfit";

/// Returns whether to start a watcher for `store`: none is running, and none has failed recently.
pub(super) fn needs_watcher(store: &Path) -> bool {
    let Ok(lock) = File::open(store.with_extension(LOCK_EXTENSION)) else { return true };
    if lock.try_lock_shared().is_err() {
        tracing::debug!("not launching a watcher, because one holds the lock");
        return false;
    }
    if has_failed_recently(&lock) {
        tracing::debug!("not launching a watcher, because the last one could not watch this project");
        return false;
    }
    true
}

fn has_failed_recently(lock: &File) -> bool {
    let Ok(text) = io::read_to_string(lock) else { return false };
    if text.trim() != FAILURE_MARKER {
        return false;
    }
    let Ok(metadata) = lock.metadata() else { return false };
    let Ok(failed_at) = metadata.modified() else { return false };
    failed_at.elapsed().is_ok_and(|age| age < IDLE_TIMEOUT)
}

/// Runs the watcher for the project at `root`, whose database is `store`, unless one is running already.
///
/// This forks. It returns at once in the parent, and in the child when the watcher ends.
pub fn watcher_main(root: &Path, store: &Path) -> io::Result<()> {
    aforge_sandbox::close_inherited()?;
    let lock = File::options().write(true).create(true).truncate(false).open(store.with_extension(LOCK_EXTENSION))?;
    if lock.try_lock().is_err() {
        return Ok(());
    }
    let is_parent = aforge_sandbox::fork()?.is_some();
    if is_parent {
        return Ok(());
    }
    rustix::process::setsid()?;
    SigSet::empty().thread_set_mask()?;
    let result = watch_project(root, store, &lock);
    let _ = std::fs::remove_file(store.with_extension(SOCKET_EXTENSION));
    if result.is_err() {
        return write_status(&lock, FAILURE_MARKER);
    }
    Ok(())
}

fn watch_project(root: &Path, store: &Path, lock: &File) -> io::Result<()> {
    let mut server = WatchServer::start(root, store)?;
    server.serve(store, lock)
}

/// Writes to the lock file. The text is padded, so that it covers whatever was there.
fn write_status(lock: &File, text: &str) -> io::Result<()> {
    lock.write_all_at(format!("{text:12}").as_bytes(), 0)
}

struct WatchServer {
    tracker: Tracker,
    identity: ProjectIdentity,
    mounts: Mounts,
    listener: UnixListener,
}

impl WatchServer {
    fn start(root: &Path, store: &Path) -> io::Result<Self> {
        let project = Project::at(root);
        let identity = ProjectIdentity::of(&project)?;
        let mounts = Mounts::beneath(&project)?;
        let tracker = Tracker::new(&project, limits::watch_budget(store))?;
        // A watcher that was killed leaves its socket behind.
        let _ = std::fs::remove_file(store.with_extension(SOCKET_EXTENSION));
        let listener = with_socket_path(store, UnixListener::bind)?;
        Ok(Self { tracker, identity, mounts, listener })
    }

    /// Answers requests until the watcher is idle, its socket is deleted, or the project is no longer the same.
    fn serve(&mut self, store: &Path, lock: &File) -> io::Result<()> {
        let mut last_request = Instant::now();
        let mut last_check = Instant::now();
        let mut published_watches = None;
        let poll_timeout = Timespec::try_from(CHECK_INTERVAL).map_err(io::Error::other)?;
        while last_request.elapsed() < IDLE_TIMEOUT {
            if published_watches.is_none() || last_check.elapsed() >= CHECK_INTERVAL {
                if !store.with_extension(SOCKET_EXTENSION).exists() || !self.is_same_project() {
                    break;
                }
                self.tracker.refresh_mapped_files();
                let watches = self.tracker.watch_count();
                if published_watches != Some(watches) {
                    published_watches = Some(watches);
                    write_status(lock, &watches.to_string())?;
                }
                last_check = Instant::now();
            }
            if !self.wait_for_client(&poll_timeout) {
                self.tracker.process_events()?;
                continue;
            }
            let Ok((client, _)) = self.listener.accept() else { continue };
            if !self.is_same_project() {
                break;
            }
            // A client that gets no answer scans the project for itself.
            let was_answered = self.answer(&client)?;
            if was_answered {
                last_request = Instant::now();
            }
        }
        Ok(())
    }

    /// Waits for a client, for file events or for the timeout. Returns whether a client is waiting.
    fn wait_for_client(&self, timeout: &Timespec) -> bool {
        let mut descriptors = [PollFd::new(&self.listener, PollFlags::IN), PollFd::new(&self.tracker, PollFlags::IN)];
        let _ = rustix::event::poll(&mut descriptors, Some(timeout));
        let [listener, _] = &mut descriptors;
        if listener.revents().is_empty() {
            let _ = rustix::event::poll(std::slice::from_mut(listener), Some(&BATCH_DELAY));
        }
        !listener.revents().is_empty()
    }

    /// Returns whether the project's paths still lead to the folders that are being watched.
    ///
    /// A folder above the project can be renamed, or a disk mounted in it, with no event.
    fn is_same_project(&mut self) -> bool {
        let Some(root) = self.identity.main_root() else { return false };
        let project = Project::at(root);
        if self.tracker.has_lost_a_root() {
            return false;
        }
        let Ok(identity) = ProjectIdentity::of(&project) else { return false };
        identity == self.identity && self.mounts.are_unchanged(&project)
    }

    /// Answers one request. Returns false if it is unreadable or for other folders, or if the client has gone.
    fn answer(&mut self, client: &UnixStream) -> io::Result<bool> {
        client.set_read_timeout(Some(TIMEOUT))?;
        client.set_write_timeout(Some(TIMEOUT))?;
        let Ok(request) = receive::<WatcherRequest>(client) else { return Ok(false) };
        if request.identity != self.identity {
            return Ok(false);
        }
        let reply = self.tracker.changes_since(request.since)?;
        Ok(send(client, &reply).is_ok())
    }
}
