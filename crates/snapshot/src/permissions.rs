//! Reaches files and folders whose permissions deny their own owner, by widening the mode for a moment.

use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use crate::node::Access;

/// A file or folder that is open for reading. If its owner could not read it, its mode is widened until this is
/// dropped.
pub(crate) struct Readable {
    pub file: File,
    _mode_guard: Option<ModeGuard>,
}

impl Readable {
    /// Opens `name` in `folder` without following a symlink. `access` is what `stat` last reported for it.
    pub(crate) fn open(folder: BorrowedFd<'_>, name: &OsStr, flags: OFlags, access: Access) -> Result<Self, Errno> {
        let needed = if flags.contains(OFlags::DIRECTORY) { 0o500 } else { 0o400 };
        let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let mut mode_guard = None;
        if access.mode & needed != needed
            && let Ok(handle) = rustix::fs::openat(folder, name, flags | OFlags::PATH, Mode::empty())
        {
            mode_guard = ModeGuard::widen(handle, needed);
        }
        let file = rustix::fs::openat(folder, name, flags | OFlags::NOCTTY, Mode::empty())?;
        Ok(Self { file: file.into(), _mode_guard: mode_guard })
    }
}

/// Restores a file's original mode when it is dropped.
pub(crate) struct ModeGuard {
    handle: OwnedFd,
    original_mode: u32,
}

impl ModeGuard {
    /// Adds the `needed` permission bits to a file. Returns `None` if it has them already, or cannot be changed.
    pub(crate) fn widen(handle: OwnedFd, needed: u32) -> Option<Self> {
        let original_mode = rustix::fs::fstat(&handle).ok()?.st_mode;
        if original_mode & needed == needed {
            return None;
        }
        set_mode(&handle, original_mode | needed).ok()?;
        Some(Self { handle, original_mode })
    }
}

impl Drop for ModeGuard {
    fn drop(&mut self) {
        // The same call worked a moment ago, and a failure leaves only the owner with more access.
        if let Err(error) = set_mode(&self.handle, self.original_mode) {
            tracing::debug!(%error, "could not restore a mode that was widened");
        }
    }
}

/// Sets a file's permission bits. `fchmod` refuses an `O_PATH` descriptor, so that takes the slower way through `/proc`.
pub(crate) fn set_mode(handle: &OwnedFd, mode: u32) -> Result<(), Errno> {
    let mode = Mode::from_raw_mode(mode & 0o7777);
    match rustix::fs::fchmod(handle, mode) {
        Err(Errno::BADF) => rustix::fs::chmod(format!("/proc/self/fd/{}", handle.as_raw_fd()), mode),
        result => result,
    }
}
