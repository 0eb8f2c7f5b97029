//! Gets at files whose modes shut their own owner out.

use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use crate::node::Access;

/// A file or folder opened for reading. If its owner has shut themselves out, its mode is widened meanwhile.
pub(crate) struct Opened {
    pub file: File,
    _widened: Option<ModeGuard>,
}

impl Opened {
    pub(crate) fn at(folder: BorrowedFd<'_>, name: &OsStr, flags: OFlags, access: Access) -> Option<Self> {
        let (needed, flags) =
            (if flags.contains(OFlags::DIRECTORY) { 0o500 } else { 0o400 }, flags | OFlags::NOFOLLOW | OFlags::CLOEXEC);
        let pin = || rustix::fs::openat(folder, name, flags | OFlags::PATH, Mode::empty()).ok();
        let widened = (access.mode & needed != needed).then(|| ModeGuard::to(pin()?, needed)).flatten();
        Some(Self {
            file: rustix::fs::openat(folder, name, flags | OFlags::NOCTTY, Mode::empty()).ok()?.into(),
            _widened: widened,
        })
    }
}

/// Puts a mode back when it is dropped.
pub(crate) struct ModeGuard {
    pinned: OwnedFd,
    mode: u32,
}

impl ModeGuard {
    /// `None` if there is no need, or no way.
    pub(crate) fn to(pinned: OwnedFd, needed: u32) -> Option<Self> {
        let status = rustix::fs::fstat(&pinned).ok().filter(|status| status.st_mode & needed != needed)?;
        set_mode(&pinned, status.st_mode | needed).ok().map(|()| Self { pinned, mode: status.st_mode })
    }
}

impl Drop for ModeGuard {
    fn drop(&mut self) {
        // It was changed a moment ago by the same means, and a failure leaves only the owner with more access.
        let _ = set_mode(&self.pinned, self.mode);
    }
}

pub(crate) fn set_mode(pinned: &OwnedFd, mode: u32) -> Result<(), Errno> {
    rustix::fs::chmod(format!("/proc/self/fd/{}", pinned.as_raw_fd()), Mode::from_raw_mode(mode & 0o7777))
}
