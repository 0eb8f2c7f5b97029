//! Turns inotify's events into the paths that may have changed.
//!
//! Each file has a watch of its own, since a write through a hard link elsewhere reaches no watch on this folder.
//! Whatever cannot be watched, and whatever is open and so may be mapped, is always reported.

mod watches;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use aforge_inspect::Project;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags};
use rustix::io::Errno;

use super::limits;
use super::protocol::{ChangedPath, Cursor, Rescan, WatcherReply};

/// Past this many changed paths a scan is as quick, and the list would only grow.
const MAX_CHANGES: usize = 200_000;

/// A whole path as bytes, which compare quickly and sort all that is beneath a folder together.
type PathBytes = Rc<[u8]>;

/// Watches a project with inotify, and remembers which paths may have changed.
pub(super) struct Tracker {
    inotify: OwnedFd,
    roots: Vec<PathBuf>,
    max_watches: usize,
    cursor: Cursor,
    /// The tracker cannot answer for a cursor whose tick is earlier than this.
    oldest_known_tick: u64,
    watch_by_path: BTreeMap<PathBytes, i32>,
    /// A watch can have several paths, because hard links share one.
    paths_by_watch: HashMap<i32, Vec<PathBytes>>,
    unwatched: BTreeSet<PathBytes>,
    /// The folders that are named like build output, each with the entries added since its size was last checked.
    build_folders: BTreeMap<PathBytes, usize>,
    /// The files that are open, each with the number of opens that have not been closed.
    open_files: BTreeMap<PathBytes, u32>,
    mapped_files: Vec<PathBytes>,
    may_have_missed_an_open: bool,
    changed: HashMap<PathBytes, PendingChange>,
}

#[derive(Default)]
struct PendingChange {
    /// The tick of the path's latest event.
    tick: u64,
    rescan: Rescan,
}

struct Event {
    watch: i32,
    flags: ReadFlags,
    /// The name in the watched folder that the event is about, or `None` if it is about the watched path itself.
    child: Option<Vec<u8>>,
}

impl AsFd for Tracker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inotify.as_fd()
    }
}

impl Tracker {
    /// Starts to watch the project. This fails if a root is not on a local file system, or cannot be watched.
    pub(super) fn new(project: &Project, max_watches: usize) -> io::Result<Self> {
        Self::for_roots(project.folders().into_iter().map(Path::to_owned).collect(), max_watches)
    }

    fn for_roots(roots: Vec<PathBuf>, max_watches: usize) -> io::Result<Self> {
        if !roots.iter().all(|root| limits::is_local(root)) {
            return Err(io::ErrorKind::Unsupported.into());
        }
        let random_id = aforge_vault::new_id().map_err(io::Error::other)?;
        let watcher_id = u64::from_str_radix(&random_id, 16).map_err(io::Error::other)?;
        let mut tracker = Self {
            inotify: inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?,
            roots: roots.clone(),
            max_watches,
            cursor: Cursor { watcher_id, tick: 1 },
            oldest_known_tick: 1,
            watch_by_path: BTreeMap::new(),
            paths_by_watch: HashMap::new(),
            unwatched: BTreeSet::new(),
            build_folders: BTreeMap::new(),
            open_files: BTreeMap::new(),
            mapped_files: Vec::new(),
            may_have_missed_an_open: true,
            changed: HashMap::new(),
        };
        for root in roots {
            let device = root.symlink_metadata()?.dev();
            tracker.watch_tree(root.as_os_str().as_bytes().into(), true, device);
        }
        tracker.refresh_mapped_files();
        if tracker.has_lost_a_root() {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        Ok(tracker)
    }

    /// Returns how many of the user's inotify watches this tracker holds.
    pub(super) fn watch_count(&self) -> usize {
        self.paths_by_watch.len()
    }

    /// Returns whether any root of the project has no watch.
    ///
    /// A root that is deleted and made again can get its old inode, and no watch above it sees that.
    pub(super) fn has_lost_a_root(&self) -> bool {
        self.roots.iter().any(|root| !self.watch_by_path.contains_key(root.as_os_str().as_bytes()))
    }

    /// Reports the paths that may have changed since the reply that carried `since`, and advances the cursor.
    pub(super) fn changes_since(&mut self, since: Cursor) -> io::Result<WatcherReply> {
        self.process_events()?;
        let cursor = self.cursor;
        self.cursor.tick += 1;
        if since.watcher_id != cursor.watcher_id || since.tick < self.oldest_known_tick || self.has_lost_a_root() {
            return Ok(WatcherReply { cursor, paths: None });
        }
        // The store already has every change up to its cursor.
        self.oldest_known_tick = since.tick;
        self.changed.retain(|_, change| change.tick > since.tick);
        Ok(WatcherReply { cursor, paths: Some(self.paths_to_rescan()) })
    }

    fn paths_to_rescan(&self) -> Vec<ChangedPath> {
        // What git tracks and ignores decides which folders of build output the snapshot omits.
        let git_rules_changed =
            self.changed.keys().any(|path| path.ends_with(b"/.gitignore") || path.ends_with(b"/index"));
        let mut paths = Vec::new();
        for (path, change) in &self.changed {
            paths.push(ChangedPath { path: path.to_vec(), rescan: change.rescan });
        }
        let unwatched_rescan = if git_rules_changed { Rescan::Subtree } else { Rescan::UnlessOmitted };
        for path in &self.unwatched {
            paths.push(ChangedPath { path: path.to_vec(), rescan: unwatched_rescan });
        }
        for path in self.open_files.keys().chain(&self.mapped_files) {
            paths.push(ChangedPath { path: path.to_vec(), rescan: Rescan::Entry });
        }
        if git_rules_changed {
            for path in self.build_folders.keys() {
                paths.push(ChangedPath { path: path.to_vec(), rescan: Rescan::Entry });
            }
        }
        paths
    }

    /// Finds out again which of the project's files are mapped, if the opening of a file may have been missed.
    ///
    /// That happens when a file is opened before its folder is watched.
    pub(super) fn refresh_mapped_files(&mut self) {
        if !self.may_have_missed_an_open {
            return;
        }
        self.may_have_missed_an_open = false;
        let previous = std::mem::take(&mut self.mapped_files);
        for file in limits::mapped_files() {
            if self.roots.iter().any(|root| file.starts_with(root)) {
                self.mapped_files.push(file.as_os_str().as_bytes().into());
            }
        }
        // A file that is no longer mapped may have been written since the last reply.
        for path in previous {
            self.mark_changed(path, Rescan::Entry);
        }
    }

    /// Handles the events that are queued. If the kernel has dropped any, the tracker starts again with a new id.
    pub(super) fn process_events(&mut self) -> io::Result<()> {
        let events = self.read_events()?;
        if events.iter().any(|event| event.flags.contains(ReadFlags::QUEUE_OVERFLOW)) {
            // The old watches go first, or the two sets together could pass the user's limit.
            self.inotify = inotify::init(CreateFlags::CLOEXEC)?;
            *self = Self::for_roots(self.roots.clone(), self.max_watches)?;
            return Ok(());
        }
        for event in events {
            self.handle_event(&event);
        }
        if self.changed.len() > MAX_CHANGES {
            self.changed = HashMap::new();
            self.oldest_known_tick = self.cursor.tick;
        }
        Ok(())
    }

    /// Reads at least all that is queued now. It does not wait for an empty queue, which a busy project never has.
    fn read_events(&self) -> io::Result<Vec<Event>> {
        let mut buffer = [MaybeUninit::uninit(); 64 << 10];
        let mut reader = inotify::Reader::new(&self.inotify, &mut buffer);
        let mut bytes_left = rustix::io::ioctl_fionread(&self.inotify)?;
        let mut events = Vec::new();
        while bytes_left > 0 || !reader.is_buffer_empty() {
            let event = match reader.next() {
                Ok(event) => event,
                Err(Errno::AGAIN) => break,
                Err(error) => return Err(error.into()),
            };
            bytes_left = bytes_left.saturating_sub(size_of::<libc::inotify_event>() as u64);
            let child = event.file_name().map(|name| name.to_bytes().to_vec());
            events.push(Event { watch: event.wd(), flags: event.events(), child });
        }
        Ok(events)
    }

    fn handle_event(&mut self, event: &Event) {
        let flags = event.flags;
        let is_folder = flags.contains(ReadFlags::ISDIR);
        if is_folder && flags.intersects(ReadFlags::OPEN | ReadFlags::CLOSE_NOWRITE) {
            return;
        }
        let Some(watched_paths) = self.paths_by_watch.get(&event.watch).cloned() else { return };
        for watched in watched_paths {
            let path = match &event.child {
                Some(child) => join(&watched, child),
                None => watched,
            };
            if flags.contains(ReadFlags::OPEN) {
                let count = self.open_files.entry(path).or_default();
                *count = count.saturating_add(1);
                continue;
            }
            if event.child.is_some() && flags.intersects(ReadFlags::CLOSE_WRITE | ReadFlags::CLOSE_NOWRITE) {
                self.count_close(&path);
            }
            // `IGNORED` means that the watch has ended, so whatever is at the path now needs a new one.
            let has_arrived = flags.intersects(ReadFlags::CREATE | ReadFlags::MOVED_TO | ReadFlags::IGNORED);
            let has_left = flags.intersects(ReadFlags::DELETE | ReadFlags::MOVED_FROM);
            if has_arrived || has_left {
                if (is_folder && has_arrived) || self.open_files.contains_key(&path) {
                    self.may_have_missed_an_open = true;
                }
                self.unwatch_tree(&path);
                if has_arrived {
                    self.watch_new_path(path.clone());
                }
                self.mark_changed(path, Rescan::Subtree);
            } else if !flags.contains(ReadFlags::CLOSE_NOWRITE) {
                self.mark_changed(path, Rescan::Entry);
            }
        }
    }

    fn count_close(&mut self, path: &[u8]) {
        let Some(count) = self.open_files.get_mut(path) else { return };
        if *count > 1 {
            *count -= 1;
        } else {
            self.open_files.remove(path);
        }
    }

    fn mark_changed(&mut self, path: PathBytes, rescan: Rescan) {
        let change = self.changed.entry(path).or_default();
        change.tick = self.cursor.tick;
        change.rescan = change.rescan.max(rescan);
    }
}

fn join(folder: &[u8], name: &[u8]) -> PathBytes {
    [folder, b"/", name].concat().into()
}
