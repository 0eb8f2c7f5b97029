//! Works out which file a path means to the process that gave it.
//!
//! The supervisor shares the command's mounts, so most paths mean the same to both. Those through `/proc/self` do not,
//! and none may lead to the supervisor's own descriptors or memory.

use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, PROC_SUPER_MAGIC, ResolveFlags, Statx, StatxFlags};
use rustix::io::{Errno, Result};

use super::calls::Call;

/// This is the kernel's own limit on symlinks in one path.
const MAX_LINKS: u32 = 40;
const PIN: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);
const STICKY_AND_SHARED: u16 = 0o1002;

/// A name in a folder. The folder is held open, so it cannot be swapped after it is checked.
pub(super) struct Location {
    pub folder: OwnedFd,
    /// This is the last name as the caller wrote it, with any slashes that follow it.
    pub name: OsString,
    /// This is `None` if the folder's path is too long for the kernel to give.
    folder_path: Option<PathBuf>,
}

/// Where a path leads once the symlinks at its end have been followed.
#[expect(clippy::large_enum_variant, reason = "there is one at a time, and nearly always the larger")]
pub(super) enum Resolved {
    /// It leads to a name, at which there is no symlink. There may be nothing.
    Name(Location, Option<Statx>),
    /// It leads through one of the links in `/proc` to this file.
    File(OwnedFd),
}

impl Location {
    /// Returns the whole path, with no symlink before its last name.
    pub(super) fn path(&self) -> Option<PathBuf> {
        Some(self.folder_path.as_ref()?.join(self.bare_name()))
    }

    /// Returns what has the name now, without following a symlink.
    pub(super) fn status(&self) -> Result<Option<Statx>> {
        match status_at(self.folder.as_fd(), self.bare_name()) {
            Err(Errno::NOENT) => Ok(None),
            result => result.map(Some),
        }
    }

    /// Returns whether the name is `.`, `..` or the root. No call can create, remove or rename those.
    pub(super) fn is_special(&self) -> bool {
        matches!(self.bare_name().as_bytes(), b"" | b"." | b"..")
    }

    /// Returns whether the name is followed by a slash, so that it can only mean a folder.
    pub(super) fn must_be_folder(&self) -> bool {
        self.name.as_bytes().ends_with(b"/")
    }

    /// Returns whether the folder has been renamed since it was found, as another run could do.
    pub(super) fn has_moved(&self) -> bool {
        real_path_of(&self.folder).ok() != self.folder_path
    }

    /// Returns whether the folder is in `/proc`.
    pub(super) fn is_in_proc(&self) -> bool {
        self.folder_path.as_ref().is_some_and(|path| path.starts_with("/proc"))
    }

    fn bare_name(&self) -> &OsStr {
        let bytes = self.name.as_bytes();
        OsStr::from_bytes(bytes.split(|byte| *byte == b'/').next().unwrap_or_default())
    }

    /// Refuses another user's symlink in a folder such as `/tmp`, as the kernel's `protected_symlinks` does.
    fn check_may_follow(&self, link: &Statx) -> Result<()> {
        if link.stx_uid == rustix::process::geteuid().as_raw() {
            return Ok(());
        }
        let folder = status_of(self.folder.as_fd())?;
        if folder.stx_mode & STICKY_AND_SHARED == STICKY_AND_SHARED && folder.stx_uid != link.stx_uid {
            return Err(Errno::ACCESS);
        }
        Ok(())
    }
}

impl Call {
    /// Finds the folder that holds the last name of `path`. A relative path starts at the caller's descriptor `folder`.
    pub(super) fn locate(&self, folder: i32, path: &Path) -> Result<Location> {
        if path.is_absolute() {
            return self.locate_from(CWD, path, MAX_LINKS);
        }
        if path.as_os_str().is_empty() {
            return Err(Errno::NOENT);
        }
        let start = self.open_descriptor(folder)?;
        let (parent, name) = split_last(path);
        if parent != Path::new(".") {
            return self.locate_from(start.as_fd(), path, MAX_LINKS);
        }
        let folder_path = real_path_of(&start).ok();
        check_not_ours(folder_path.as_deref())?;
        Ok(Location { folder: start, name: name.to_owned(), folder_path })
    }

    /// Follows any symlinks at `location`.
    pub(super) fn follow(&self, location: Location) -> Result<Resolved> {
        self.follow_at_most(location, MAX_LINKS)
    }

    /// Opens with `O_PATH` the file that `path` means to the caller, so that it cannot be swapped after it is checked.
    ///
    /// A relative path starts at the caller's descriptor `folder`, and an empty path means `folder` itself.
    pub(super) fn pin(&self, folder: i32, path: &Path, follows: bool) -> Result<OwnedFd> {
        if path.as_os_str().is_empty() {
            return self.open_descriptor(folder);
        }
        let location = self.locate(folder, path)?;
        if !follows && !location.must_be_folder() {
            return rustix::fs::openat(&location.folder, &location.name, PIN | OFlags::NOFOLLOW, Mode::empty());
        }
        self.follow(location)?.pin()
    }

    fn open_descriptor(&self, descriptor: i32) -> Result<OwnedFd> {
        let link = match descriptor {
            libc::AT_FDCWD => format!("/proc/{}/cwd", self.thread),
            _ => format!("/proc/{}/fd/{descriptor}", self.thread),
        };
        let file = match rustix::fs::open(link, PIN, Mode::empty()) {
            Err(Errno::NOENT) => return Err(Errno::BADF),
            result => result?,
        };
        self.check_still_waiting()?;
        Ok(file)
    }

    fn locate_from(&self, start: BorrowedFd<'_>, path: &Path, links_left: u32) -> Result<Location> {
        let (parent, name) = split_last(path);
        let flags = PIN | OFlags::DIRECTORY;
        let folder = match rustix::fs::openat2(start, parent, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS) {
            Err(Errno::LOOP) => self.walk(start, parent, links_left)?,
            result => result?,
        };
        let folder_path = real_path_of(&folder).ok();
        check_not_ours(folder_path.as_deref())?;
        Ok(Location { folder, name: name.to_owned(), folder_path })
    }

    /// Opens a folder whose path has a symlink in it, by following its last name from the folder before.
    fn walk(&self, start: BorrowedFd<'_>, path: &Path, links_left: u32) -> Result<OwnedFd> {
        // Most symlinks have nothing to do with `/proc`, and the kernel can follow those.
        let flags = PIN | OFlags::DIRECTORY;
        if let Ok(folder) = rustix::fs::openat2(start, path, flags, Mode::empty(), ResolveFlags::NO_MAGICLINKS)
            && rustix::fs::fstatfs(&folder)?.f_type != PROC_SUPER_MAGIC
        {
            return Ok(folder);
        }
        let location = self.locate_from(start, path, links_left)?;
        self.follow_at_most(location, links_left)?.pin()
    }

    fn follow_at_most(&self, location: Location, links_left: u32) -> Result<Resolved> {
        let status = location.status()?;
        let Some(link) = status.filter(|status| file_type(status) == FileType::Symlink) else {
            return Ok(Resolved::Name(location, status));
        };
        let links_left = links_left.checked_sub(1).ok_or(Errno::LOOP)?;
        let is_top_of_proc = location.folder_path.as_deref() == Some(Path::new("/proc"));
        let mut target = match location.bare_name().as_bytes() {
            b"self" | b"thread-self" if is_top_of_proc => self.thread.to_string().into_bytes(),
            _ if location.is_in_proc() && !is_top_of_proc => {
                return rustix::fs::openat(&location.folder, &location.name, PIN, Mode::empty()).map(Resolved::File);
            }
            _ => {
                location.check_may_follow(&link)?;
                rustix::fs::readlinkat(&location.folder, location.bare_name(), Vec::new())?.into_bytes()
            }
        };
        if location.must_be_folder() {
            target.push(b'/');
        }
        let target = PathBuf::from(OsString::from_vec(target));
        let next = self.locate_from(location.folder.as_fd(), &target, links_left)?;
        self.follow_at_most(next, links_left)
    }
}

impl Resolved {
    /// Opens the file with `O_PATH`.
    pub(super) fn pin(self) -> Result<OwnedFd> {
        match self {
            Self::File(file) => Ok(file),
            Self::Name(location, _) => {
                rustix::fs::openat(&location.folder, &location.name, PIN | OFlags::NOFOLLOW, Mode::empty())
            }
        }
    }
}

/// Says whether `path` is absolute and leads to something through no symlink, so that it means the same to any process.
pub(super) fn plainly_exists(path: &Path) -> bool {
    path.is_absolute() && rustix::fs::openat2(CWD, path, PIN, Mode::empty(), ResolveFlags::NO_SYMLINKS).is_ok()
}

/// Splits a path into its folder and its last name. Slashes at the end stay with the name.
fn split_last(path: &Path) -> (&Path, &OsStr) {
    let bytes = path.as_os_str().as_bytes();
    let Some(last) = bytes.iter().rposition(|byte| *byte != b'/') else {
        return (Path::new("/"), OsStr::new("."));
    };
    let Some(slash) = bytes.iter().take(last).rposition(|byte| *byte == b'/') else {
        return (Path::new("."), path.as_os_str());
    };
    let (parent, name) = bytes.split_at(slash + 1);
    (Path::new(OsStr::from_bytes(parent)), OsStr::from_bytes(name))
}

/// Refuses the supervisor's own folders in `/proc`. The kernel would let the supervisor into those, and not the command.
fn check_not_ours(folder: Option<&Path>) -> Result<()> {
    let in_proc = folder.and_then(|folder| folder.strip_prefix("/proc").ok());
    let Some(process) = in_proc.and_then(|rest| rest.iter().next()) else { return Ok(()) };
    if Path::new("/proc/self/task").join(process).exists() {
        return Err(Errno::ACCESS);
    }
    Ok(())
}

fn status_at(folder: BorrowedFd<'_>, name: &OsStr) -> Result<Statx> {
    let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH;
    rustix::fs::statx(folder, name, flags, StatxFlags::BASIC_STATS | StatxFlags::BTIME)
}

/// Returns the status of an open or pinned file.
pub(super) fn status_of(file: BorrowedFd<'_>) -> Result<Statx> {
    status_at(file, OsStr::new(""))
}

/// Returns what kind of file a status describes.
pub(super) fn file_type(status: &Statx) -> FileType {
    FileType::from_raw_mode(status.stx_mode.into())
}

/// Returns a path that leads to a pinned file and nowhere else.
pub(super) fn path_to(pinned: &OwnedFd) -> PathBuf {
    format!("/proc/self/fd/{}", pinned.as_raw_fd()).into()
}

/// Returns the path at which a pinned file is now.
pub(super) fn real_path_of(pinned: &OwnedFd) -> Result<PathBuf> {
    std::fs::read_link(path_to(pinned)).map_err(|_| Errno::ACCESS)
}
