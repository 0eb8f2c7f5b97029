//! Finds the changes that inotify cannot see, and sets how many watches a watcher may take.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};

use aforge_inspect::Project;
use rustix::event::{PollFd, PollFlags, Timespec};

use super::protocol::LOCK_EXTENSION;
use crate::readable_entries;

/// The magic numbers of ext4, XFS, Btrfs, tmpfs, F2FS, ZFS, bcachefs and overlayfs.
///
/// Another machine can change most other file systems with no event here.
const LOCAL_FILE_SYSTEMS: [u32; 8] =
    [0xef53, 0x5846_5342, 0x9123_683e, 0x0102_1994, 0xf2f5_2010, 0x2fc1_2fc1, 0xca45_1a4e, 0x794c_7630];
/// Each watch takes about a kilobyte of the kernel's memory.
const MAX_WATCHES: usize = 500_000;
const KERNEL_LIMIT_FILES: [&str; 2] = ["/proc/sys/fs/inotify/max_user_watches", "/proc/sys/user/max_inotify_watches"];

/// Returns whether `folder` is on a file system that only this machine can change.
pub(super) fn is_local(folder: &Path) -> bool {
    rustix::fs::statfs(folder).is_ok_and(|system| LOCAL_FILE_SYSTEMS.contains(&(system.f_type as u32)))
}

/// Returns how many watches the watcher for `store` may take.
///
/// All watchers together leave a quarter of the user's watches to editors and the like.
pub(super) fn watch_budget(store: &Path) -> usize {
    let kernel_limits = KERNEL_LIMIT_FILES.iter().filter_map(|path| read_number(File::open(path).ok()?));
    let kernel_limit = kernel_limits.min().unwrap_or(0);
    let for_all_watchers = kernel_limit / 4 * 3;
    for_all_watchers.saturating_sub(watches_of_other_watchers(store)).min(MAX_WATCHES)
}

fn watches_of_other_watchers(store: &Path) -> usize {
    let Some(folder) = store.parent() else { return 0 };
    let own_lock = store.with_extension(LOCK_EXTENSION);
    let mut total: usize = 0;
    for entry in readable_entries(folder) {
        let path = entry.path();
        if path.extension().is_none_or(|extension| extension != LOCK_EXTENSION) || path == own_lock {
            continue;
        }
        let Ok(lock) = File::open(path) else { continue };
        // A lock that can be taken belongs to a watcher that has ended.
        if lock.try_lock_shared().is_ok() {
            continue;
        }
        if let Some(watches) = read_number(lock) {
            total = total.saturating_add(watches);
        }
    }
    total
}

fn read_number(file: File) -> Option<usize> {
    io::read_to_string(file).ok()?.trim().parse().ok()
}

/// Returns the files of which some process has a shared mapping. A write through a mapping raises no event.
pub(super) fn mapped_files() -> Vec<PathBuf> {
    let mut files = Vec::new();
    for process in readable_entries(Path::new("/proc")) {
        let Ok(maps) = std::fs::read(process.path().join("maps")) else { continue };
        let maps = String::from_utf8_lossy(&maps);
        files.extend(maps.lines().filter_map(shared_file_in));
    }
    files
}

/// Returns the file that a line of `/proc/PID/maps` names, if the mapping is shared.
fn shared_file_in(line: &str) -> Option<PathBuf> {
    let permissions = line.split(' ').nth(1)?;
    if !permissions.ends_with('s') {
        return None;
    }
    let path_start = line.find('/')?;
    line.get(path_start..).map(PathBuf::from)
}

/// The mounts inside a project when its watcher started. Mounting a disk there raises no inotify event.
pub(super) struct Mounts {
    mountinfo: File,
    at_start: Vec<String>,
}

impl Mounts {
    /// Reads the mounts that are now at or beneath the project's roots.
    pub(super) fn beneath(project: &Project) -> io::Result<Self> {
        let mut mountinfo = File::open("/proc/self/mountinfo")?;
        let at_start = read_mounts(&mut mountinfo, project)?;
        Ok(Self { mountinfo, at_start })
    }

    /// Returns whether the project still has the mounts that it had at the start.
    pub(super) fn are_unchanged(&mut self, project: &Project) -> bool {
        // The kernel flags the file whenever any mount changes, so usually it need not be read.
        let mut descriptors = [PollFd::new(&self.mountinfo, PollFlags::PRI)];
        if rustix::event::poll(&mut descriptors, Some(&Timespec::default())) == Ok(0) {
            return true;
        }
        read_mounts(&mut self.mountinfo, project).is_ok_and(|current| current == self.at_start)
    }
}

/// Returns the lines of the mount table whose mount points may be in the project.
fn read_mounts(mountinfo: &mut File, project: &Project) -> io::Result<Vec<String>> {
    let mut table = Vec::new();
    mountinfo.rewind()?;
    mountinfo.read_to_end(&mut table)?;
    // The table escapes blanks and backslashes, so a root is matched only up to the first of them.
    let mut prefixes = Vec::new();
    for root in project.folders() {
        let root = root.to_string_lossy();
        prefixes.push(root.split([' ', '\t', '\n', '\\']).next().unwrap_or_default().to_owned());
    }
    let mut lines = Vec::new();
    for line in String::from_utf8_lossy(&table).lines() {
        let Some(mount_point) = line.split(' ').nth(4) else { continue };
        if prefixes.iter().any(|prefix| mount_point.starts_with(prefix)) {
            lines.push(line.to_owned());
        }
    }
    Ok(lines)
}
