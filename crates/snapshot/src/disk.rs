//! Looks at single paths as they are now, and never through a symlink, so that a command which is still running cannot
//! lead aforge to another file.

use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Dir, FileType, Mode, OFlags, ResolveFlags, Statx, StatxFlags};
use rustix::io::Errno;

use crate::node::{Access, Attributes, Identity, ObservedFile};
use crate::permissions::{ModeGuard, Readable};
use crate::{Node, SnapshotError, file_error};

/// The security module gives every file this attribute by itself.
const SELINUX_LABEL: &[u8] = b"security.selinux";
const USUAL_ATTRIBUTE_LEN: usize = 256;
/// This is the kernel's limit, both for a value and for the list of names.
const MAX_ATTRIBUTE_LEN: usize = 64 << 10;
const SEARCH: u32 = 0o100;
const SEARCH_AND_WRITE: u32 = 0o700;

/// Keeps open the folder that is being worked in. Paths come sorted, so the next usually needs it too.
#[derive(Default)]
pub(crate) struct FolderCursor {
    current: Option<OpenFolder>,
    /// The folder that was last found not to exist. After a deletion, many paths in a row are in it.
    missing: Option<OsString>,
    /// The guards of the folders whose modes were widened to work in the current one, outermost first.
    mode_guards: Vec<ModeGuard>,
}

struct OpenFolder {
    path: PathBuf,
    handle: OwnedFd,
    is_writable: bool,
}

/// Something that exists, with the open folder that holds it.
pub(crate) struct Found<'a> {
    pub folder: &'a OwnedFd,
    pub name: &'a OsStr,
    pub path: &'a Path,
    pub status: Statx,
}

impl FolderCursor {
    /// Returns what is at `path`, or `None` if there is nothing, or the way to it is not through folders alone.
    pub(crate) fn find<'a>(&'a mut self, path: &'a Path) -> Result<Option<Found<'a>>, SnapshotError> {
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { return Ok(None) };
        if self.missing.as_deref() == Some(parent.as_os_str()) {
            return Ok(None);
        }
        let status = match self.status(parent, name) {
            Ok(status) => status,
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => {
                self.missing = self.current.is_none().then(|| parent.into());
                return Ok(None);
            }
            Err(errno) => return Err(file_error(path)(errno)),
        };
        Ok(self.current.as_ref().map(|folder| Found { folder: &folder.handle, name, path, status }))
    }

    /// Returns the names in the folder at `path`, sorted. Anything else has none.
    pub(crate) fn children(&mut self, path: &Path) -> Result<Vec<OsString>, SnapshotError> {
        let Some(found) = self.find(path)? else { return Ok(Vec::new()) };
        if found.file_type() != FileType::Directory {
            return Ok(Vec::new());
        }
        let folder = found.open(OFlags::DIRECTORY).map_err(file_error(path))?;
        let mut names = Vec::new();
        for entry in Dir::read_from(&folder.file).map_err(file_error(path))? {
            let entry = entry.map_err(file_error(path))?;
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            if name != "." && name != ".." {
                names.push(name.to_owned());
            }
        }
        names.sort();
        Ok(names)
    }

    /// Returns `root` and every path beneath it, each folder before what is in it.
    pub(crate) fn tree(&mut self, root: &Path) -> Result<Vec<PathBuf>, SnapshotError> {
        let mut paths = vec![root.to_owned()];
        let mut next = 0;
        while let Some(path) = paths.get(next).cloned() {
            paths.extend(self.children(&path)?.into_iter().map(|name| path.join(name)));
            next += 1;
        }
        Ok(paths)
    }

    /// Moves to the folder that holds `path`, and makes it writable. Returns its descriptor, and the name in it.
    pub(crate) fn enter_parent<'p>(&mut self, path: &'p Path) -> Result<(&OwnedFd, &'p OsStr), SnapshotError> {
        let parent = path.parent().ok_or(Errno::INVAL).map_err(file_error(path))?;
        let name = path.file_name().ok_or(Errno::INVAL).map_err(file_error(path))?;
        let mut folder = self.enter(parent).map_err(file_error(parent))?;
        if !folder.is_writable {
            self.widen(&folder.handle, SEARCH_AND_WRITE);
            folder.is_writable = true;
        }
        Ok((&self.current.insert(folder).handle, name))
    }

    /// Returns whether a folder's mode is widened at the moment.
    pub(crate) fn has_widened(&self) -> bool {
        !self.mode_guards.is_empty()
    }

    fn status(&mut self, parent: &Path, name: &OsStr) -> Result<Statx, Errno> {
        let folder = self.enter(parent)?;
        let wanted = StatxFlags::BASIC_STATS | StatxFlags::BTIME;
        let stat = || rustix::fs::statx(&folder.handle, name, AtFlags::SYMLINK_NOFOLLOW, wanted);
        let mut status = stat();
        if matches!(status, Err(Errno::ACCESS)) {
            self.widen(&folder.handle, SEARCH);
            status = stat();
        }
        self.current = Some(folder);
        status
    }

    fn enter(&mut self, path: &Path) -> Result<OpenFolder, Errno> {
        if let Some(current) = self.current.take()
            && current.path.as_os_str() == path.as_os_str()
        {
            return Ok(current);
        }
        // The guards go innermost first, since a folder may have been widened twice.
        while self.mode_guards.pop().is_some() {}
        Ok(OpenFolder { path: path.to_owned(), handle: self.open_folder(path)?, is_writable: false })
    }

    /// Opens a folder without following any symlink. A folder above it that cannot be searched is widened.
    fn open_folder(&mut self, path: &Path) -> Result<OwnedFd, Errno> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let result = rustix::fs::openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS);
        // A sandbox around aforge itself may hide `openat2`, so that too means going one folder at a time.
        if !matches!(result, Err(Errno::ACCESS | Errno::NOSYS | Errno::NAMETOOLONG)) {
            return result;
        }
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
            return rustix::fs::open(path, flags, Mode::empty());
        };
        let parent = self.open_folder(parent)?;
        self.widen(&parent, SEARCH);
        rustix::fs::openat(&parent, name, flags | OFlags::NOFOLLOW, Mode::empty())
    }

    fn widen(&mut self, folder: &OwnedFd, needed: u32) {
        if let Ok(duplicate) = folder.try_clone()
            && let Some(guard) = ModeGuard::widen(duplicate, needed)
        {
            self.mode_guards.push(guard);
        }
    }
}

impl Drop for FolderCursor {
    fn drop(&mut self) {
        while self.mode_guards.pop().is_some() {}
    }
}

impl Found<'_> {
    /// Returns what kind of file this is.
    pub(crate) fn file_type(&self) -> FileType {
        FileType::from_raw_mode(self.status.stx_mode.into())
    }

    /// Returns the time of its last change of any kind, in microseconds since the Unix epoch.
    pub(crate) fn changed(&self) -> i64 {
        let time = self.status.stx_ctime;
        time.tv_sec.saturating_mul(1_000_000).saturating_add((time.tv_nsec / 1000).into())
    }

    /// Opens it for reading, even if its mode denies its owner that.
    pub(crate) fn open(&self, flags: OFlags) -> Result<Readable, Errno> {
        Readable::open(self.folder.as_fd(), self.name, flags | OFlags::NONBLOCK, self.access())
    }

    /// Describes it without reading its contents.
    pub(crate) fn node(&self) -> Node {
        let modified = (self.status.stx_mtime.tv_sec, self.status.stx_mtime.tv_nsec);
        let size = self.status.stx_size;
        match self.file_type() {
            FileType::RegularFile => Node::ObservedFile(Box::new(ObservedFile {
                access: self.access(),
                size,
                modified,
                identity: identity_of_status(&self.status),
                has_other_names: self.status.stx_nlink > 1,
                attributes: attributes_of(self.path),
                content: None,
                is_source: false,
            })),
            FileType::Directory => Node::ObservedFolder(self.access(), attributes_of(self.path)),
            FileType::Symlink => match rustix::fs::readlinkat(self.folder, self.name, Vec::new()) {
                Ok(target) => Node::Link(target.into_bytes()),
                Err(_) => Node::Unsaved { size, modified },
            },
            FileType::Fifo | FileType::Socket => {
                Node::Special(Access { mode: self.status.stx_mode.into(), ..self.access() })
            }
            _ => Node::Unsaved { size, modified },
        }
    }

    fn access(&self) -> Access {
        Access { mode: u32::from(self.status.stx_mode) & 0o7777, owner: (self.status.stx_uid, self.status.stx_gid) }
    }
}

/// An inode's number is used again, and its time of birth is not. Where that is unknown, its size and time stand in.
pub(crate) fn identity_of_status(status: &Statx) -> Identity {
    let has_birth = status.stx_mask & StatxFlags::BTIME.bits() != 0;
    let (time, size) = if has_birth { (status.stx_btime, 0) } else { (status.stx_mtime, status.stx_size) };
    let mut hasher = blake3::Hasher::new();
    for number in [status.stx_ino, time.tv_sec.cast_unsigned(), time.tv_nsec.into(), size] {
        hasher.update(&number.to_le_bytes());
    }
    let mut identity = Identity::default();
    hasher.finalize_xof().fill(&mut identity);
    identity
}

/// Returns the extended attributes that can be read at `path`.
pub(crate) fn attributes_of(path: &Path) -> Attributes {
    let names = read_sized(|buffer| rustix::fs::llistxattr(path, buffer)).unwrap_or_default();
    let mut attributes = Attributes::new();
    for name in names.split(|byte| *byte == 0) {
        if !name.is_empty()
            && name != SELINUX_LABEL
            && let Some(value) = read_sized(|buffer| rustix::fs::lgetxattr(path, name, buffer))
        {
            attributes.push((name.to_vec(), value));
        }
    }
    attributes.sort();
    attributes
}

/// Makes a call that fills a buffer, and fails if that is too small.
fn read_sized(read: impl Fn(&mut [u8]) -> Result<usize, Errno>) -> Option<Vec<u8>> {
    let mut usual = [0; USUAL_ATTRIBUTE_LEN];
    match read(&mut usual) {
        Err(Errno::RANGE) => {}
        length => return usual.get(..length.ok()?).map(<[u8]>::to_vec),
    }
    let mut buffer = vec![0; MAX_ATTRIBUTE_LEN];
    let length = read(&mut buffer).ok()?;
    buffer.truncate(length);
    Some(buffer)
}
