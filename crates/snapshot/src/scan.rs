//! Compares a project with its mirror, one folder at a time, and stores what is new.
//!
//! Every name is opened relative to its folder and never through a symlink, so a command that is still running cannot
//! lead the scan out of the project.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::File;
use std::ops::ControlFlow;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use aforge_inspect::{MAX_SAVED_FILE_BYTES, Project};
use jiff::{SignedDuration, Timestamp};
use rusqlite::{Connection, OptionalExtension};
use rustix::fs::{AtFlags, CWD, Dir, FileType, OFlags, Stat};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::content::Saver;
use crate::node::Access;
use crate::opening::Opened;
use crate::watch::{Changed, Look};
use crate::{Change, Node, SnapshotError};

pub(crate) const DEEPEST_FOLDER: usize = 256;
const MAX_PATH_LEN: usize = 3800;
/// A regenerable folder is saved like any other while it is within both of these.
pub(crate) const SMALL_FOLDER_ENTRIES: usize = 2000;
const SMALL_FOLDER_BYTES: u64 = 32 << 20;

#[derive(Debug, Clone, Copy, Default)]
pub struct Progress {
    pub files: u64,
    pub bytes: u64,
}

/// Hears of each file that is read, and can stop the scan.
pub type Watcher<'a> = &'a dyn Fn(Progress) -> ControlFlow<()>;

/// An inode, a size and a change time. No program can set the last, so while all three hold the contents do too.
type Stamp = (u64, u64, i64, u32);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub node: Node,
    stamp: Option<Stamp>,
}

/// A folder's entries by name. The listing of the empty path holds the project's roots, by their whole paths.
pub(crate) type Listing = BTreeMap<Vec<u8>, Entry>;

/// Each with what has changed there, if that is known.
type Names<'a> = Vec<(Vec<u8>, Option<&'a Changed>)>;

pub(crate) fn listing(connection: &Connection, folder: &Path) -> Result<Listing, SnapshotError> {
    let mut query = connection.prepare_cached("SELECT listing FROM folders WHERE path = ?1")?;
    let stored: Option<Vec<u8>> = query.query_row([folder.as_os_str().as_bytes()], |row| row.get(0)).optional()?;
    Ok(stored.map(|bytes| postcard::from_bytes(&bytes)).transpose()?.unwrap_or_default())
}

#[derive(Clone, Copy)]
pub(crate) enum Extent<'a> {
    Project,
    /// All that a watcher has seen change since the mirror was last synced.
    Changed(&'a Changed),
    /// Paths that have no mirror.
    Elsewhere(&'a [PathBuf]),
}

pub(crate) struct Scan<'a> {
    connection: &'a Connection,
    project: &'a Project,
    watcher: Watcher<'a>,
    started: Timestamp,
    progress: Progress,
    /// Without the mirror, all that is found counts as new.
    is_mirrored: bool,
    pub saver: Saver<'a>,
    pub unsaved: Vec<PathBuf>,
    /// How many it has looked at.
    pub entries: usize,
    on_change: &'a mut dyn FnMut(Change) -> Result<(), SnapshotError>,
}

impl Entry {
    pub(crate) fn of(node: Node) -> Self {
        Self { node, stamp: None }
    }
}

impl<'a> Scan<'a> {
    pub(crate) fn run(
        connection: &'a Connection,
        (project, extent): (&'a Project, Extent<'_>),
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
            is_mirrored: !matches!(extent, Extent::Elsewhere(_)),
            saver,
            unsaved: Vec::new(),
            entries: 0,
            on_change,
        };
        let mut roots: Vec<Vec<u8>> = scan.known(Path::new(""))?.into_keys().collect();
        let named = match extent {
            Extent::Elsewhere(paths) => paths.iter().map(PathBuf::as_path).collect(),
            _ => project.folders(),
        };
        roots.extend(named.iter().map(|root| root.as_os_str().as_bytes().to_vec()));
        roots.sort();
        roots.dedup();
        let changed = |root: &[u8]| if let Extent::Changed(changed) = extent { changed.within.get(root) } else { None };
        let roots =
            roots.into_iter().map(|root| (changed(&root), root)).map(|(changed, root)| (root, changed)).collect();
        scan.folder(CWD, Path::new(""), (roots, true), 0)?;
        Ok(scan)
    }

    fn known(&self, folder: &Path) -> Result<Listing, SnapshotError> {
        if self.is_mirrored { listing(self.connection, folder) } else { Ok(Listing::new()) }
    }

    /// Unless the names are all that the folder holds, the rest stay as they were.
    fn folder(
        &mut self,
        folder: BorrowedFd<'_>,
        path: &Path,
        (names, are_all): (Names<'_>, bool),
        depth: usize,
    ) -> Result<(), SnapshotError> {
        let (mut known, mut found, mut differs) = (self.known(path)?, Listing::new(), false);
        self.entries += names.len();
        for (name, changed) in names {
            let before = known.remove(&name);
            let status = rustix::fs::statat(folder, name.as_slice(), AtFlags::SYMLINK_NOFOLLOW);
            let is_unchanged = before
                .as_ref()
                .is_some_and(|before| status.is_ok_and(|status| before.stamp == Some(stamp_of(&status))));
            // Whether a folder is left out also depends on what git tracks and ignores.
            let stands =
                |before: &&Entry| before.node != Node::Omitted || changed.is_some_and(|it| it.look == Look::Unwatched);
            if let Some(same) = before.as_ref().filter(|before| is_unchanged && stands(before)) {
                found.insert(name, same.clone());
                continue;
            }
            let name_in_folder = OsStr::from_bytes(&name);
            let entry_path = path.join(name_in_folder);
            let within =
                changed.filter(|it| it.look == Look::Itself && before.as_ref().is_some_and(|it| it.node.is_folder()));
            let after = match status {
                Ok(status) => {
                    Some(self.entry((folder, name_in_folder), &entry_path, &status, (is_unchanged, within), depth)?)
                }
                Err(Errno::NOENT | Errno::NOTDIR) => None,
                Err(_) => Some(Entry { node: Node::Unsaved { size: 0, modified: (0, 0) }, stamp: None }),
            };
            differs |= before != after;
            self.note(entry_path, before.map(|before| before.node), after.as_ref().map(|after| after.node.clone()))?;
            found.extend(after.map(|after| (name, after)));
        }
        if !are_all {
            found.append(&mut known);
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
        (folder, name): (BorrowedFd<'_>, &OsStr),
        path: &Path,
        status: &Stat,
        (was_omitted, within): (bool, Option<&Changed>),
        depth: usize,
    ) -> Result<Entry, SnapshotError> {
        let access = Access { mode: status.st_mode & 0o7777, owner: (status.st_uid, status.st_gid) };
        let (mut stamp, size) = (None, status.st_size as u64);
        let node = match FileType::from_raw_mode(status.st_mode) {
            FileType::RegularFile if size <= MAX_SAVED_FILE_BYTES => {
                stamp = self.is_settled(status).then(|| stamp_of(status));
                self.file(folder, name, access)?
            }
            FileType::Directory
                if self.is_mirrored && self.project.is_regenerable(path) && (was_omitted || !is_small(path)) =>
            {
                stamp = Some(stamp_of(status));
                Some(Node::Omitted)
            }
            FileType::Directory if depth < DEEPEST_FOLDER && path.as_os_str().len() < MAX_PATH_LEN => {
                let names = |opened: &Opened| match within {
                    Some(changed) => Some(changed.within.iter().map(|(name, it)| (name.clone(), Some(it))).collect()),
                    None => Some(names_in(&opened.file)?.into_iter().map(|name| (name, None)).collect()),
                };
                match Opened::at(folder, name, OFlags::DIRECTORY, access)
                    .and_then(|opened| Some((names(&opened)?, opened)))
                {
                    Some((names, opened)) => self
                        .folder(opened.file.as_fd(), path, (names, within.is_none()), depth + 1)
                        .map(|()| Some(Node::Folder(access)))?,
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
        let Some((content, size)) = self.saver.save(std::io::Read::take(&opened.file, MAX_SAVED_FILE_BYTES))? else {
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
