//! Finds the files that processes have open, from `/proc`. A process that cannot be looked into counts as having none.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::readable_entries;

/// A file that a process has open or has mapped.
pub(crate) struct OpenFile {
    pub path: PathBuf,
    pub reads: bool,
    pub writes: bool,
}

/// Returns the files that one process has open, and those that it has mapped so that writes reach the file.
pub(crate) fn files_open_in(process: i32) -> Vec<OpenFile> {
    let mut files = Vec::new();
    for descriptor in readable_entries(Path::new(&format!("/proc/{process}/fd"))) {
        // The mode of the link says how the file was opened.
        if let Ok(path) = descriptor.path().read_link()
            && path.is_absolute()
            && let Ok(link) = descriptor.metadata()
        {
            files.push(OpenFile { path, reads: link.mode() & 0o400 != 0, writes: link.mode() & 0o200 != 0 });
        }
    }
    let maps = std::fs::read(format!("/proc/{process}/maps")).unwrap_or_default();
    for line in maps.split(|byte| *byte == b'\n') {
        let is_shared = line.split(|byte| *byte == b' ').nth(1).is_some_and(|mode| matches!(mode, [_, b'w', _, b's']));
        if is_shared && let Some(start) = line.iter().position(|byte| *byte == b'/') {
            files.push(OpenFile { path: OsStr::from_bytes(line.split_at(start).1).into(), reads: true, writes: true });
        }
    }
    files
}

/// Returns the paths of the files that any of these processes can write through a descriptor or a mapping.
pub fn files_written_by(processes: &[i32]) -> Vec<PathBuf> {
    let files = processes.iter().flat_map(|process| files_open_in(*process));
    files.filter(|file| file.writes).map(|file| file.path).collect()
}

/// Returns the ids of all processes but this one, lowest first.
pub(crate) fn other_processes() -> Vec<i32> {
    let names = readable_entries(Path::new("/proc")).map(|entry| entry.file_name());
    let mut processes: Vec<i32> = names.filter_map(|name| name.to_str()?.parse().ok()).collect();
    processes.retain(|process| process.cast_unsigned() != std::process::id());
    processes.sort_unstable();
    processes
}
