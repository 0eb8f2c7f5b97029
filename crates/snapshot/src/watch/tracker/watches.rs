//! Adds and removes a tracker's inotify watches as files and folders come and go.

use std::ffi::OsStr;
use std::io;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use aforge_inspect::Project;
use rustix::fs::inotify::{self, WatchFlags};
use rustix::io::Errno;

use super::{PathBytes, Tracker, join};
use aforge_inspect::SMALL_FOLDER_ENTRIES;

use crate::scan::MAX_DEPTH;
use crate::watch::Rescan;

const FILE_EVENTS: WatchFlags =
    WatchFlags::MODIFY.union(WatchFlags::ATTRIB).union(WatchFlags::CLOSE_WRITE).union(WatchFlags::DONT_FOLLOW);
const FOLDER_EVENTS: WatchFlags = WatchFlags::CREATE
    .union(WatchFlags::DELETE)
    .union(WatchFlags::MOVE)
    .union(WatchFlags::ATTRIB)
    .union(WatchFlags::OPEN)
    .union(WatchFlags::CLOSE)
    .union(WatchFlags::ONLYDIR)
    .union(WatchFlags::EXCL_UNLINK)
    .union(WatchFlags::DONT_FOLLOW);

/// A file or folder that is waiting for its watch.
struct PendingWatch {
    path: PathBytes,
    is_folder: bool,
    depth: usize,
}

impl Tracker {
    /// Watches a path that has just appeared, unless it has gone again.
    pub(super) fn watch_new_path(&mut self, path: PathBytes) {
        let parent_device = as_path(&path).parent().and_then(device_of);
        let metadata = match as_path(&path).symlink_metadata() {
            Ok(metadata) => metadata,
            Err(error) if error.kind() == io::ErrorKind::NotFound => return,
            Err(_) => {
                self.unwatched.insert(path);
                return;
            }
        };
        let Some(device) = parent_device else {
            self.unwatched.insert(path);
            return;
        };
        self.watch_tree(path, metadata.is_dir(), device);
    }

    /// Watches a path and all that is beneath it on `device`. Whatever cannot be watched is added to `unwatched`.
    pub(super) fn watch_tree(&mut self, path: PathBytes, is_folder: bool, device: u64) {
        let mut pending = vec![PendingWatch { path, is_folder, depth: 0 }];
        while let Some(next) = pending.pop() {
            if !self.admit(&next.path) {
                continue;
            }
            match self.watch_and_list(&next, device) {
                Ok(children) => pending.extend(children),
                Err(_) => {
                    self.unwatched.insert(next.path.clone());
                }
            }
            if next.is_folder && Project::is_named_like_build_output(as_path(&next.path)) {
                self.build_folders.insert(next.path, 0);
            }
        }
    }

    /// Adds one watch, and returns the entries of a folder.
    ///
    /// A folder is watched before it is listed, so that an entry made in between is not missed.
    fn watch_and_list(&mut self, target: &PendingWatch, device: u64) -> io::Result<Vec<PendingWatch>> {
        let path = as_path(&target.path);
        if target.is_folder && (target.depth > MAX_DEPTH || device_of(path) != Some(device)) {
            return Err(io::ErrorKind::Unsupported.into());
        }
        if self.watch_count() >= self.max_watches {
            return Err(Errno::NOSPC.into());
        }
        let events = if target.is_folder { FOLDER_EVENTS } else { FILE_EVENTS };
        let watch = inotify::add_watch(&self.inotify, path, events | WatchFlags::MASK_ADD)?;
        self.paths_by_watch.entry(watch).or_default().push(target.path.clone());
        self.watch_by_path.insert(target.path.clone(), watch);
        if !target.is_folder {
            return Ok(Vec::new());
        }
        let mut children = Vec::new();
        for entry in path.read_dir()? {
            let entry = entry?;
            children.push(PendingWatch {
                path: join(&target.path, entry.file_name().as_bytes()),
                is_folder: entry.file_type()?.is_dir(),
                depth: target.depth + 1,
            });
        }
        Ok(children)
    }

    /// Counts a new path against each folder of build output above it, and returns whether to watch the path.
    ///
    /// Build output that grows too large for the snapshot loses all its watches.
    fn admit(&mut self, path: &[u8]) -> bool {
        for folder in ancestors(path) {
            if self.unwatched.contains(folder) {
                return false;
            }
            let Some(added) = self.build_folders.get_mut(folder) else { continue };
            *added += 1;
            if *added <= 2 * SMALL_FOLDER_ENTRIES {
                continue;
            }
            *added = 0;
            if self.is_large_build_output(folder) {
                self.unwatch_tree(folder);
                self.unwatched.insert(folder.into());
                self.mark_changed(folder.into(), Rescan::Subtree);
                return false;
            }
        }
        true
    }

    fn is_large_build_output(&self, folder: &[u8]) -> bool {
        let is_large = self.watch_by_path.range(beneath(folder)).nth(SMALL_FOLDER_ENTRIES).is_some();
        if !is_large {
            return false;
        }
        let Some(root) = self.roots.first() else { return false };
        Project::at(root).is_regenerable(as_path(folder))
    }

    /// Removes the watches of a path and of all that is beneath it, and forgets their state. Recorded changes stay.
    pub(super) fn unwatch_tree(&mut self, path: &[u8]) {
        let own_watch = self.watch_by_path.remove_entry(path);
        let watches_beneath = self.watch_by_path.extract_if(beneath(path), |_, _| true);
        for (removed, watch) in watches_beneath.chain(own_watch) {
            let paths = self.paths_by_watch.entry(watch).or_default();
            paths.retain(|other| *other != removed);
            if paths.is_empty() {
                self.paths_by_watch.remove(&watch);
                // The watch may have gone with its file.
                let _ = inotify::remove_watch(&self.inotify, watch);
            }
        }
        self.unwatched.remove(path);
        self.build_folders.remove(path);
        self.open_files.remove(path);
        // `extract_if` removes only the items that are taken from it.
        self.unwatched.extract_if(beneath(path), |_| true).for_each(drop);
        self.build_folders.extract_if(beneath(path), |_, _| true).for_each(drop);
        self.open_files.extract_if(beneath(path), |_, _| true).for_each(drop);
    }
}

fn as_path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

fn device_of(path: &Path) -> Option<u64> {
    path.symlink_metadata().ok().map(|metadata| metadata.dev())
}

/// Yields the folders above a path, outermost first.
fn ancestors(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    let slashes = path.iter().enumerate().filter(|(_, byte)| **byte == b'/');
    slashes.filter_map(|(index, _)| path.get(..index))
}

/// Returns the range that holds every path beneath a folder. It ends at `0`, which is the byte after `/`.
fn beneath(folder: &[u8]) -> Range<PathBytes> {
    let start = join(folder, b"");
    let end = [folder, b"0"].concat().into();
    start..end
}
