//! A watcher's life: it starts on demand, answers on a socket in aforge's hidden state, and ends when it is idle.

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

use super::tracker::Tracker;
use super::{LOCK, Mark, SOCKET, TIMEOUT, View, WatcherReply, at_socket, limits, view_of};

/// The first argument with which aforge starts itself as a watcher.
pub const WATCHER_ARGUMENT: &str = "--watcher-of-project";

const IDLE_LIFE: Duration = Duration::from_secs(15 * 60);
const TICK: Duration = Duration::from_secs(1);
/// Events are taken in batches, so that a busy build does not wake the watcher for each.
const BREATH: Timespec = Timespec { tv_sec: 0, tv_nsec: 5_000_000 };
/// What a lock file says once a watcher has found that it cannot work here.
const UNFIT: &str = "unfit";

/// Whether a new watcher would be of use.
pub(super) fn is_vacant(store: &Path) -> bool {
    let Ok(lock) = File::open(store.with_extension(LOCK)) else { return true };
    let is_recent = || {
        lock.metadata().and_then(|it| it.modified()).is_ok_and(|time| time.elapsed().is_ok_and(|age| age < IDLE_LIFE))
    };
    lock.try_lock_shared().is_ok() && !(io::read_to_string(&lock).is_ok_and(|text| text.trim() == UNFIT) && is_recent())
}

/// Returns at once in the process that was started. Its child does the watching.
pub fn watcher_main(root: &Path, store: &Path) -> io::Result<()> {
    aforge_sandbox::close_inherited()?;
    let lock = File::options().write(true).create(true).truncate(false).open(store.with_extension(LOCK))?;
    if lock.try_lock().is_err() || aforge_sandbox::fork()?.is_some() {
        return Ok(());
    }
    rustix::process::setsid()?;
    SigSet::empty().thread_set_mask()?;
    let note = |text: &str| lock.write_all_at(format!("{text:12}").as_bytes(), 0);
    let watched = Watch::start(root, store).and_then(|mut watch| watch.serve(store, &|count| note(&count.to_string())));
    let _ = std::fs::remove_file(store.with_extension(SOCKET));
    watched.or_else(|_| note(UNFIT))
}

struct Watch {
    tracker: Tracker,
    view: View,
    mounts: limits::Mounts,
    listener: UnixListener,
}

impl Watch {
    fn start(root: &Path, store: &Path) -> io::Result<Self> {
        let project = Project::at(root);
        let (view, mounts) = (view_of(&project)?, limits::Mounts::beneath(&project)?);
        let tracker = Tracker::new(&project, limits::allowance(store))?;
        let _ = std::fs::remove_file(store.with_extension(SOCKET));
        Ok(Self { tracker, view, mounts, listener: at_socket(store, UnixListener::bind)? })
    }

    fn serve(&mut self, store: &Path, note_watches: &dyn Fn(usize) -> io::Result<()>) -> io::Result<()> {
        let (mut asked, mut ticked, mut noted) = (Instant::now(), Instant::now(), None);
        let tick = Timespec::try_from(TICK).map_err(io::Error::other)?;
        while asked.elapsed() < IDLE_LIFE {
            if noted.is_none() || ticked.elapsed() >= TICK {
                if !store.with_extension(SOCKET).exists() || !self.is_in_place() {
                    break;
                }
                self.tracker.look_for_mappings();
                if noted.replace(self.tracker.watches()) != Some(self.tracker.watches()) {
                    note_watches(self.tracker.watches())?;
                }
                ticked = Instant::now();
            }
            let mut watched = [PollFd::new(&self.listener, PollFlags::IN), PollFd::new(&self.tracker, PollFlags::IN)];
            let _ = rustix::event::poll(&mut watched, Some(&tick));
            if watched[0].revents().is_empty() {
                let _ = rustix::event::poll(&mut watched[..1], Some(&BREATH));
            }
            if watched[0].revents().is_empty() {
                self.tracker.take_events()?;
            } else if let Ok((asker, _)) = self.listener.accept() {
                if !self.is_in_place() {
                    break;
                }
                // An asker that goes away has scanned for itself.
                asked = if self.answer(&asker)? { Instant::now() } else { asked };
            }
        }
        Ok(())
    }

    /// A folder above the project can be renamed, or a disk mounted in it, with no event.
    fn is_in_place(&mut self) -> bool {
        let project = self.view.1.first().map(|(root, ..)| Project::at(root));
        !self.tracker.has_lost_a_root()
            && project
                .is_some_and(|it| view_of(&it).is_ok_and(|view| view == self.view) && self.mounts.are_as_before(&it))
    }

    fn answer(&mut self, asker: &UnixStream) -> io::Result<bool> {
        asker.set_read_timeout(Some(TIMEOUT)).and_then(|()| asker.set_write_timeout(Some(TIMEOUT)))?;
        match receive::<(View, Mark)>(asker) {
            Ok((view, since)) if view == self.view => {
                let answer: WatcherReply = self.tracker.changes_since(since)?;
                Ok(send(asker, &answer).is_ok())
            }
            _ => Ok(false),
        }
    }
}
