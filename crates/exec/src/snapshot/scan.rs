//! Compares a project with its mirror, one folder at a time, and stores what is new.
//!
//! Every name is opened relative to its folder and never through a symlink, so a command that is still running cannot
//! lead the scan out of the project.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::File;
use std::ops::ControlFlow;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use aforge_inspect::{LARGEST_SAVED_FILE, Project};
use jiff::{SignedDuration, Timestamp};
use rusqlite::{Connection, OptionalExtension};
use rustix::fs::{AtFlags, CWD, Dir, FileType, Mode, OFlags, Stat};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::content::Saver;
use super::node::Access;
use super::{Change, Node, SnapshotError};

const DEEPEST_FOLDER: usize = 256;
const LONGEST_PATH: usize = 3800;
/// A regenerable folder is saved like any other while it is within both of these.
const SMALL_FOLDER_ENTRIES: usize = 2000;
const SMALL_FOLDER_BYTES: u64 = 32 << 20;

#[derive(Debug, Clone, Copy, Default)]
pub struct Progress {
    pub files: u64,
    pub bytes: u64,
}

/// Hears of each file that is read, and can stop the scan.
pub(crate) type Watcher<'a> = &'a dyn Fn(Progress) -> ControlFlow<()>;

/// An inode, a size and a change time. No program can set the last, so while all three hold the contents do too.
type Stamp = (u64, u64, i64, u32);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Entry {
    pub node: Node,
    stamp: Option<Stamp>,
}

/// A folder's entries by name. The listing of the empty path holds the project's roots, by their whole paths.
pub(super) type Listing = BTreeMap<Vec<u8>, Entry>;

pub(super) fn listing(connection: &Connection, folder: &Path) -> Result<Listing, SnapshotError> {
    let mut query = connection.prepare_cached("SELECT listing FROM folders WHERE path = ?1")?;
    let stored: Option<Vec<u8>> = query.query_row([folder.as_os_str().as_bytes()], |row| row.get(0)).optional()?;
    Ok(stored.map(|bytes| postcard::from_bytes(&bytes)).transpose()?.unwrap_or_default())
}

pub(super) struct Scan<'a> {
    connection: &'a Connection,
    project: &'a Project,
    watcher: Watcher<'a>,
    started: Timestamp,
    progress: Progress,
    /// Without the mirror, all that is found counts as new.
    is_mirrored: bool,
    pub saver: Saver<'a>,
    pub unsaved: Vec<PathBuf>,
    on_change: &'a mut dyn FnMut(Change) -> Result<(), SnapshotError>,
}

impl Entry {
    pub(super) fn of(node: Node) -> Self {
        Self { node, stamp: None }
    }
}

impl<'a> Scan<'a> {
    /// Of the project, or with `elsewhere`, of those paths and with no mirror.
    pub(super) fn run(
        connection: &'a Connection,
        (project, elsewhere): (&'a Project, Option<&[PathBuf]>),
        watcher: Watcher<'a>,
        on_change: &'a mut dyn FnMut(Change) -> Result<(), SnapshotError>,
    ) -> Result<Self, SnapshotError> {
        let (started, saver) = (Timestamp::now(), Saver::new(connection));
        let mut scan = Self {
            connection,
            project,
            watcher,
            started,
            progress: Progress::default(),
            is_mirrored: elsewhere.is_none(),
            saver,
            unsaved: Vec::new(),
            on_change,
        };
        let mut roots: Vec<Vec<u8>> = scan.known(Path::new(""))?.into_keys().collect();
        let named = elsewhere.map_or_else(|| project.folders(), |paths| paths.iter().map(PathBuf::as_path).collect());
        roots.extend(named.iter().map(|root| root.as_os_str().as_bytes().to_vec()));
        roots.sort();
        roots.dedup();
        scan.folder(CWD, Path::new(""), roots, 0)?;
        Ok(scan)
    }

    fn known(&self, folder: &Path) -> Result<Listing, SnapshotError> {
        if self.is_mirrored { listing(self.connection, folder) } else { Ok(Listing::new()) }
    }

    fn folder(
        &mut self,
        folder: BorrowedFd<'_>,
        path: &Path,
        names: Vec<Vec<u8>>,
        depth: usize,
    ) -> Result<(), SnapshotError> {
        let (mut known, mut found, mut differs) = (self.known(path)?, Listing::new(), false);
        for name in names {
            let before = known.remove(&name);
            let status = rustix::fs::statat(folder, name.as_slice(), AtFlags::SYMLINK_NOFOLLOW);
            let is_unchanged = before
                .as_ref()
                .is_some_and(|before| status.is_ok_and(|status| before.stamp == Some(stamp_of(&status))));
            if let Some(same) = before.as_ref().filter(|before| is_unchanged && before.node != Node::Omitted) {
                found.insert(name, same.clone());
                continue;
            }
            let name_in_folder = OsStr::from_bytes(&name);
            let entry_path = path.join(name_in_folder);
            let after = match status {
                Ok(status) => Some(self.entry(folder, name_in_folder, &entry_path, &status, is_unchanged, depth)?),
                Err(Errno::NOENT | Errno::NOTDIR) => None,
                Err(_) => Some(Entry { node: Node::Unsaved { size: 0, modified: (0, 0) }, stamp: None }),
            };
            differs |= before != after;
            self.note(entry_path, before.map(|before| before.node), after.as_ref().map(|after| after.node.clone()))?;
            found.extend(after.map(|after| (name, after)));
        }
        if self.is_mirrored && (differs || !known.is_empty()) {
            let row = (path.as_os_str().as_bytes(), postcard::to_stdvec(&found)?);
            self.connection.prepare_cached("INSERT OR REPLACE INTO folders VALUES (?1, ?2)")?.execute(row)?;
        }
        known
            .into_iter()
            .try_for_each(|(name, gone)| self.note(path.join(OsStr::from_bytes(&name)), Some(gone.node), None))
    }

    fn note(&mut self, path: PathBuf, before: Option<Node>, after: Option<Node>) -> Result<(), SnapshotError> {
        if matches!(after, Some(Node::Unsaved { .. })) {
            self.unsaved.push(path.clone());
        }
        if before.as_ref().is_some_and(Node::is_folder) && !after.as_ref().is_some_and(Node::is_folder) {
            for (name, inner) in listing(self.connection, &path)? {
                self.note(path.join(OsStr::from_bytes(&name)), Some(inner.node), None)?;
            }
            self.connection
                .prepare_cached("DELETE FROM folders WHERE path = ?1")?
                .execute([path.as_os_str().as_bytes()])?;
        }
        if before == after { Ok(()) } else { (self.on_change)(Change { path, before, after }) }
    }

    fn entry(
        &mut self,
        folder: BorrowedFd<'_>,
        name: &OsStr,
        path: &Path,
        status: &Stat,
        was_omitted: bool,
        depth: usize,
    ) -> Result<Entry, SnapshotError> {
        let access = Access { mode: status.st_mode & 0o7777, owner: (status.st_uid, status.st_gid) };
        let (mut stamp, size) = (None, status.st_size as u64);
        let node = match FileType::from_raw_mode(status.st_mode) {
            FileType::RegularFile if size <= LARGEST_SAVED_FILE => {
                stamp = self.is_settled(status).then(|| stamp_of(status));
                self.file(folder, name, access)?
            }
            FileType::Directory
                if self.is_mirrored && self.project.is_regenerable(path) && (was_omitted || !is_small(path)) =>
            {
                stamp = Some(stamp_of(status));
                Some(Node::Omitted)
            }
            FileType::Directory if depth < DEEPEST_FOLDER && path.as_os_str().len() < LONGEST_PATH => {
                match Opened::at(folder, name, OFlags::DIRECTORY, access)
                    .and_then(|opened| Some((names_in(&opened.file)?, opened)))
                {
                    Some((names, opened)) => {
                        self.folder(opened.file.as_fd(), path, names, depth + 1).map(|()| Some(Node::Folder(access)))?
                    }
                    None => None,
                }
            }
            FileType::Symlink => {
                rustix::fs::readlinkat(folder, name, Vec::new()).ok().map(|target| Node::Link(target.into_bytes()))
            }
            FileType::Fifo | FileType::Socket => Some(Node::Special(Access { mode: status.st_mode, ..access })),
            _ => None,
        };
        let unsaved = Node::Unsaved { size, modified: (status.st_mtime, status.st_mtime_nsec as u32) };
        Ok(Entry { stamp: stamp.filter(|_| node.is_some()), node: node.unwrap_or(unsaved) })
    }

    fn file(&mut self, folder: BorrowedFd<'_>, name: &OsStr, access: Access) -> Result<Option<Node>, SnapshotError> {
        let Some(opened) = Opened::at(folder, name, OFlags::NONBLOCK, access) else { return Ok(None) };
        let Some((content, size)) = self.saver.save(std::io::Read::take(&opened.file, LARGEST_SAVED_FILE))? else {
            return Ok(None);
        };
        self.progress = Progress { files: self.progress.files + 1, bytes: self.progress.bytes + size };
        match (self.watcher)(self.progress) {
            ControlFlow::Continue(()) => Ok(Some(Node::File { access, size, content })),
            ControlFlow::Break(()) => Err(SnapshotError::Interrupted),
        }
    }

    /// A file written again within the same tick of the file system's clock would keep its stamp.
    fn is_settled(&self, status: &Stat) -> bool {
        let tick = SignedDuration::from_millis(if status.st_ctime_nsec == 0 { 2000 } else { 20 });
        Timestamp::new(status.st_ctime, status.st_ctime_nsec as i32)
            .is_ok_and(|changed| self.started.duration_since(changed) > tick)
    }
}

fn stamp_of(status: &Stat) -> Stamp {
    (status.st_ino, status.st_size as u64, status.st_ctime, status.st_ctime_nsec as u32)
}

fn names_in(folder: &File) -> Option<Vec<Vec<u8>>> {
    let names = Dir::new(folder.try_clone().ok()?)
        .ok()?
        .map(|entry| entry.ok().map(|entry| entry.file_name().to_bytes().to_vec()));
    names.filter(|name| !matches!(name.as_deref(), Some(b"." | b".."))).collect()
}

fn is_small(folder: &Path) -> bool {
    let (mut waiting, mut entries, mut bytes) = (vec![folder.to_owned()], 0, 0);
    while let Some(folder) = waiting.pop() {
        for (entry, file) in std::fs::read_dir(folder)
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(|entry| entry.metadata().ok().map(|file| (entry, file)))
        {
            (entries, bytes) = (entries + 1, bytes + file.len());
            if entries > SMALL_FOLDER_ENTRIES || bytes > SMALL_FOLDER_BYTES {
                return false;
            }
            waiting.extend(file.is_dir().then(|| entry.path()));
        }
    }
    true
}

/// A file or folder opened for reading. If its owner has shut themselves out, its mode is widened meanwhile.
struct Opened {
    file: File,
    _widened: Option<Widened>,
}

impl Opened {
    fn at(folder: BorrowedFd<'_>, name: &OsStr, flags: OFlags, access: Access) -> Option<Self> {
        let (needed, flags) =
            (if flags.contains(OFlags::DIRECTORY) { 0o500 } else { 0o400 }, flags | OFlags::NOFOLLOW | OFlags::CLOEXEC);
        let pin = || rustix::fs::openat(folder, name, flags | OFlags::PATH, Mode::empty()).ok();
        let widened = (access.mode & needed != needed).then(|| Widened::to(pin()?, needed)).flatten();
        Some(Self {
            file: rustix::fs::openat(folder, name, flags | OFlags::NOCTTY, Mode::empty()).ok()?.into(),
            _widened: widened,
        })
    }
}

/// Puts a mode back when it is dropped.
pub(super) struct Widened {
    pinned: OwnedFd,
    mode: u32,
}

impl Widened {
    /// `None` if there is no need, or no way.
    pub(super) fn to(pinned: OwnedFd, needed: u32) -> Option<Self> {
        let status = rustix::fs::fstat(&pinned).ok().filter(|status| status.st_mode & needed != needed)?;
        set_mode(&pinned, status.st_mode | needed).ok().map(|()| Self { pinned, mode: status.st_mode })
    }
}

impl Drop for Widened {
    fn drop(&mut self) {
        // It was changed a moment ago by the same means, and a failure leaves only the owner with more access.
        let _ = set_mode(&self.pinned, self.mode);
    }
}

pub(super) fn set_mode(pinned: &OwnedFd, mode: u32) -> Result<(), Errno> {
    rustix::fs::chmod(format!("/proc/self/fd/{}", pinned.as_raw_fd()), Mode::from_raw_mode(mode & 0o7777))
}
