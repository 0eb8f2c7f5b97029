//! Compares a project with its mirror, one folder at a time, and stores what is new.
//!
//! Every name is opened relative to its folder and never through a symlink, so a command that is still running cannot
//! lead the scan out of the project.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::ops::ControlFlow;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use aforge_inspect::{MAX_SAVED_FILE_BYTES, Project};
use jiff::{SignedDuration, Timestamp};
use rusqlite::Connection;
use rustix::fs::{AtFlags, CWD, Dir, FileType, OFlags, Stat};
use rustix::io::Errno;

use crate::content::ContentWriter;
use crate::mirror::{Entry, Listing, Stamp, delete_listing, load_listing, save_listing};
use crate::node::{Access, is_folder};
use crate::permissions::Readable;
use crate::{Change, Node, SnapshotError};

/// A folder that is nested this deeply is not saved.
pub(crate) const MAX_DEPTH: usize = 256;
const MAX_PATH_LEN: usize = 3800;

/// Counts what a scan has read so far. Unchanged files are not read, so they are not counted.
#[derive(Debug, Clone, Copy, Default)]
pub struct Progress {
    pub files: u64,
    pub bytes: u64,
    /// Whether the bytes are those of a database's checkpoint instead.
    pub is_of_database: bool,
}

/// A progress callback, which is called after each file is read. It stops the scan by returning `Break`.
pub type Watcher<'a> = &'a dyn Fn(Progress) -> ControlFlow<()>;

/// Says which paths a scan examines.
#[derive(Clone, Copy)]
pub(crate) enum Extent<'a> {
    /// The whole project is scanned.
    Project,
    /// These paths are scanned without the mirror, so everything that is found counts as new.
    Outside(&'a [PathBuf]),
}

/// The totals of a finished scan.
pub(crate) struct ScanSummary {
    /// The paths whose contents could not be saved.
    pub unsaved: Vec<PathBuf>,
    /// The compressed size of the contents that were new to the store.
    pub added_bytes: u64,
}

/// The state of a scan in progress.
pub(crate) struct Scan<'a> {
    connection: &'a Connection,
    project: &'a Project,
    on_progress: Watcher<'a>,
    on_change: &'a mut dyn FnMut(Change) -> Result<(), SnapshotError>,
    started: Timestamp,
    progress: Progress,
    uses_mirror: bool,
    writer: ContentWriter<'a>,
    unsaved: Vec<PathBuf>,
    entries: usize,
}

/// A name that exists and must be read, because the mirror's entry for it cannot be reused.
struct Target<'a> {
    parent: BorrowedFd<'a>,
    name: &'a OsStr,
    path: &'a Path,
    status: &'a Stat,
    depth: usize,
    /// Whether the mirror has it as an omitted folder with the same stamp.
    was_omitted: bool,
}

impl Target<'_> {
    fn access(&self) -> Access {
        Access { mode: self.status.st_mode & 0o7777, owner: (self.status.st_uid, self.status.st_gid) }
    }

    fn open(&self, flags: OFlags) -> Option<Readable> {
        match Readable::open(self.parent, self.name, flags, self.access()) {
            Ok(opened) => Some(opened),
            Err(error) => {
                tracing::debug!(path = ?self.path, %error, "could not open a path to save it");
                None
            }
        }
    }
}

impl<'a> Scan<'a> {
    /// Scans `extent`, saves new contents, and calls `on_change` for each path that differs from the mirror.
    pub(crate) fn run(
        connection: &'a Connection,
        project: &'a Project,
        extent: Extent<'_>,
        on_progress: Watcher<'a>,
        on_change: &'a mut dyn FnMut(Change) -> Result<(), SnapshotError>,
    ) -> Result<ScanSummary, SnapshotError> {
        let mut scan = Self {
            connection,
            project,
            on_progress,
            on_change,
            started: Timestamp::now(),
            progress: Progress::default(),
            uses_mirror: !matches!(extent, Extent::Outside(_)),
            writer: ContentWriter::new(connection),
            unsaved: Vec::new(),
            entries: 0,
        };
        let roots = scan.roots(extent)?;
        scan.scan_folder(CWD, Path::new(""), roots, 0)?;
        tracing::debug!(
            uses_mirror = scan.uses_mirror,
            entries = scan.entries,
            files_read = scan.progress.files,
            bytes_read = scan.progress.bytes,
            bytes_added = scan.writer.added_bytes,
            unsaved = scan.unsaved.len(),
            "finished a scan"
        );
        Ok(ScanSummary { unsaved: scan.unsaved, added_bytes: scan.writer.added_bytes })
    }

    /// Returns the paths at which the scan starts: the roots of `extent`, and any earlier roots in the mirror.
    fn roots(&self, extent: Extent<'_>) -> Result<Vec<Vec<u8>>, SnapshotError> {
        let mut roots: Vec<Vec<u8>> = self.known_listing(Path::new(""))?.into_keys().collect();
        let current = match extent {
            Extent::Outside(paths) => paths.iter().map(PathBuf::as_path).collect(),
            Extent::Project => self.project.folders(),
        };
        roots.extend(current.iter().map(|root| root.as_os_str().as_bytes().to_vec()));
        roots.sort();
        roots.dedup();
        Ok(roots)
    }

    fn known_listing(&self, folder: &Path) -> Result<Listing, SnapshotError> {
        if !self.uses_mirror {
            return Ok(Listing::new());
        }
        load_listing(self.connection, folder)
    }

    fn scan_folder(
        &mut self,
        folder: BorrowedFd<'_>,
        path: &Path,
        names: Vec<Vec<u8>>,
        depth: usize,
    ) -> Result<(), SnapshotError> {
        let mut known = self.known_listing(path)?;
        let mut found = Listing::new();
        let mut differs = false;
        self.entries += names.len();
        for name in names {
            let before = known.remove(&name);
            let status = rustix::fs::statat(folder, name.as_slice(), AtFlags::SYMLINK_NOFOLLOW);
            let mut was_omitted = false;
            if let Some(before) = &before
                && let Ok(status) = &status
                && before.stamp == Some(Stamp::of(status))
            {
                was_omitted = before.node == Node::Omitted;
                // Whether a folder is omitted also depends on what git tracks and ignores, so it is checked again.
                if !was_omitted {
                    found.insert(name, before.clone());
                    continue;
                }
            }

            let child_path = path.join(OsStr::from_bytes(&name));
            let after = match &status {
                Ok(status) => Some(self.read_entry(&Target {
                    parent: folder,
                    name: OsStr::from_bytes(&name),
                    path: &child_path,
                    status,
                    depth,
                    was_omitted,
                })?),
                Err(Errno::NOENT | Errno::NOTDIR) => None,
                Err(error) => {
                    tracing::debug!(path = ?child_path, %error, "could not stat a path to save it");
                    Some(Entry::unstamped(Node::Unsaved { size: 0, modified: (0, 0) }))
                }
            };
            differs |= before != after;
            self.report(child_path, before.map(|entry| entry.node), after.as_ref().map(|entry| entry.node.clone()))?;
            if let Some(after) = after {
                found.insert(name, after);
            }
        }
        // Whatever is still in `known` has been deleted.
        if self.uses_mirror && (differs || !known.is_empty()) {
            save_listing(self.connection, path, &found)?;
        }
        self.report_deleted(path, known)
    }

    /// Passes a difference to `on_change`. If a folder has gone, all that was in it is reported and leaves the mirror.
    fn report(&mut self, path: PathBuf, before: Option<Node>, after: Option<Node>) -> Result<(), SnapshotError> {
        if matches!(after, Some(Node::Unsaved { .. })) {
            self.unsaved.push(path.clone());
        }
        if is_folder(&before) && !is_folder(&after) {
            let deleted = load_listing(self.connection, &path)?;
            self.report_deleted(&path, deleted)?;
            delete_listing(self.connection, &path)?;
        }
        if before == after {
            return Ok(());
        }
        (self.on_change)(Change { path, before, after })
    }

    fn report_deleted(&mut self, folder: &Path, deleted: Listing) -> Result<(), SnapshotError> {
        for (name, entry) in deleted {
            self.report(folder.join(OsStr::from_bytes(&name)), Some(entry.node), None)?;
        }
        Ok(())
    }

    fn read_entry(&mut self, target: &Target<'_>) -> Result<Entry, SnapshotError> {
        let status = target.status;
        let size = status.st_size as u64;
        let mut stamp = None;
        let node = match FileType::from_raw_mode(status.st_mode) {
            FileType::RegularFile if size <= MAX_SAVED_FILE_BYTES => {
                if self.is_stamp_reliable(status) {
                    stamp = Some(Stamp::of(status));
                }
                self.save_file(target)?
            }
            FileType::Directory if self.should_omit(target) => {
                stamp = Some(Stamp::of(status));
                Some(Node::Omitted)
            }
            FileType::Directory => self.save_folder(target)?,
            FileType::Symlink => {
                let link = rustix::fs::readlinkat(target.parent, target.name, Vec::new());
                link.ok().map(|link| Node::Link(link.into_bytes()))
            }
            FileType::Fifo | FileType::Socket => {
                Some(Node::Special(Access { mode: status.st_mode, ..target.access() }))
            }
            _ => None,
        };
        let Some(node) = node else {
            let modified = (status.st_mtime, status.st_mtime_nsec as u32);
            return Ok(Entry::unstamped(Node::Unsaved { size, modified }));
        };
        Ok(Entry { node, stamp })
    }

    /// Returns whether a folder is build output that is too large to save.
    fn should_omit(&self, target: &Target<'_>) -> bool {
        if !self.uses_mirror || !self.project.is_regenerable(target.path) {
            return false;
        }
        target.was_omitted || !Project::is_small(target.path)
    }

    /// Scans a folder. Returns `None` if it is too deep or cannot be listed.
    fn save_folder(&mut self, target: &Target<'_>) -> Result<Option<Node>, SnapshotError> {
        if target.depth >= MAX_DEPTH || target.path.as_os_str().len() >= MAX_PATH_LEN {
            return Ok(None);
        }
        let Some(opened) = target.open(OFlags::DIRECTORY) else { return Ok(None) };
        let children = match names_in(&opened.file) {
            Ok(children) => children,
            Err(error) => {
                tracing::debug!(path = ?target.path, %error, "could not list a folder to save it");
                return Ok(None);
            }
        };
        self.scan_folder(opened.file.as_fd(), target.path, children, target.depth + 1)?;
        Ok(Some(Node::Folder(target.access())))
    }

    /// Saves a file's contents. Returns `None` if it cannot be read.
    fn save_file(&mut self, target: &Target<'_>) -> Result<Option<Node>, SnapshotError> {
        let Some(opened) = target.open(OFlags::NONBLOCK) else { return Ok(None) };
        let Some(saved) = self.writer.save((&opened.file).take(MAX_SAVED_FILE_BYTES))? else { return Ok(None) };
        self.progress.files += 1;
        self.progress.bytes = self.progress.bytes.saturating_add(saved.size);
        if (self.on_progress)(self.progress).is_break() {
            return Err(SnapshotError::Interrupted);
        }
        Ok(Some(Node::File { access: target.access(), size: saved.size, content: saved.hash }))
    }

    /// Returns whether the file last changed more than one tick of the file system's clock before the scan began.
    ///
    /// A file that is written again within the same tick would keep its stamp.
    fn is_stamp_reliable(&self, status: &Stat) -> bool {
        let tick = SignedDuration::from_millis(if status.st_ctime_nsec == 0 { 2000 } else { 20 });
        let Ok(changed) = Timestamp::new(status.st_ctime, status.st_ctime_nsec as i32) else { return false };
        self.started.duration_since(changed) > tick
    }
}

fn names_in(folder: &File) -> io::Result<Vec<Vec<u8>>> {
    let mut names = Vec::new();
    for entry in Dir::new(folder.try_clone()?)? {
        let entry = entry?;
        let name = entry.file_name().to_bytes();
        if name != b"." && name != b".." {
            names.push(name.to_vec());
        }
    }
    Ok(names)
}
