//! What inotify cannot see, and how much of it a watcher may take.

use std::fs::File;
use std::io::{self, Seek};
use std::path::{Path, PathBuf};

use aforge_inspect::Project;
use rustix::event::{PollFd, PollFlags, Timespec};

use super::LOCK;

/// ext4, XFS, Btrfs, tmpfs, F2FS, ZFS, bcachefs and overlayfs. Another machine can change most others with no event here.
const LOCAL_FILE_SYSTEMS: [u32; 8] =
    [0xef53, 0x5846_5342, 0x9123_683e, 0x0102_1994, 0xf2f5_2010, 0x2fc1_2fc1, 0xca45_1a4e, 0x794c_7630];
/// Each takes about a kilobyte of the kernel's memory.
const MAX_WATCHES: usize = 500_000;

pub(super) fn is_local(folder: &Path) -> bool {
    rustix::fs::statfs(folder).is_ok_and(|system| LOCAL_FILE_SYSTEMS.contains(&(system.f_type as u32)))
}

/// All watchers together leave a quarter of the user's watches to editors and the like.
pub(super) fn allowance(store: &Path) -> usize {
    let number = |text: String| text.trim().parse::<usize>().ok();
    let limits = ["/proc/sys/fs/inotify/max_user_watches", "/proc/sys/user/max_inotify_watches"];
    let max = limits.iter().filter_map(|file| std::fs::read_to_string(file).ok().and_then(number)).min().unwrap_or(0);
    let files = store.parent().into_iter().flat_map(Path::read_dir).flatten().flatten().map(|entry| entry.path());
    let others =
        files.filter(|file| file.extension().is_some_and(|it| it == LOCK) && *file != store.with_extension(LOCK));
    let live = others.filter_map(|file| File::open(file).ok()).filter(|lock| lock.try_lock_shared().is_err());
    let taken: usize = live.filter_map(|lock| io::read_to_string(lock).ok().and_then(number)).sum();
    (max / 4 * 3).saturating_sub(taken).min(MAX_WATCHES)
}

/// The files that some process has mapped for writing. Such a write raises no event.
pub(super) fn mapped_files() -> Vec<PathBuf> {
    let processes = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    let tables = processes.filter_map(|process| std::fs::read(process.path().join("maps")).ok());
    let shared = |table: Vec<u8>| -> Vec<PathBuf> {
        let table = String::from_utf8_lossy(&table);
        let lines = table.lines().filter(|line| line.split(' ').nth(1).is_some_and(|rights| rights.ends_with('s')));
        lines.filter_map(|line| line.get(line.find('/')?..)).map(PathBuf::from).collect()
    };
    tables.flat_map(shared).collect()
}

pub(super) struct Mounts {
    table: File,
    beneath: Vec<String>,
}

impl Mounts {
    pub(super) fn beneath(project: &Project) -> io::Result<Self> {
        let mut mounts = Self { table: File::open("/proc/self/mountinfo")?, beneath: Vec::new() };
        mounts.beneath = mounts.read(project)?;
        Ok(mounts)
    }

    fn read(&mut self, project: &Project) -> io::Result<Vec<String>> {
        let mut bytes = Vec::new();
        self.table.rewind().and_then(|()| io::Read::read_to_end(&mut self.table, &mut bytes))?;
        // The table escapes blanks, so a root is matched up to its first.
        let folders = project.folders().into_iter().map(|root| root.to_string_lossy());
        let starts: Vec<String> = folders.map(|root| root.split([' ', '\t', '\n', '\\']).take(1).collect()).collect();
        let is_beneath =
            |line: &&str| line.split(' ').nth(4).is_some_and(|at| starts.iter().any(|it| at.starts_with(it)));
        Ok(String::from_utf8_lossy(&bytes).lines().filter(is_beneath).map(str::to_owned).collect())
    }

    pub(super) fn are_as_before(&mut self, project: &Project) -> bool {
        let has_news =
            rustix::event::poll(&mut [PollFd::new(&self.table, PollFlags::PRI)], Some(&Timespec::default())) != Ok(0);
        !has_news || self.read(project).is_ok_and(|now| now == self.beneath)
    }
}
