//! Carries out the steps of an undo.
//!
//! No symlink is followed, and each file appears whole or not at all, so an interrupted undo can be run again.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::Path;
use std::sync::{Mutex, PoisonError};
use std::thread;

use rusqlite::{Connection, OpenFlags, Transaction, TransactionBehavior};
use rustix::fs::{AtFlags, CWD, FileType, Gid, Mode, OFlags, ResolveFlags, Uid};
use rustix::io::Errno;

use crate::content::copy_out;
use crate::node::{Access, is_folder};
use crate::permissions::{ModeGuard, set_mode};
use crate::{Change, Node, SnapshotError, Store, file_error};

/// Each file is written under this name in its folder, and then renamed into place.
const TEMPORARY_NAME: &str = ".aforge-restoring";
const FILES_PER_EXTRA_THREAD: usize = 200;
const MAX_EXTRA_THREADS: usize = 7;

/// A file, symlink, pipe or socket that is to be put at a path.
struct PendingFile<'a> {
    path: &'a Path,
    node: &'a Node,
}

impl Store {
    /// Makes each step's path hold its `after` node. The steps must be sorted by path, as those of an undo plan are.
    pub fn restore(&self, steps: &[Change]) -> Result<(), SnapshotError> {
        let mut cursor = FolderCursor::default();
        remove_obsolete(&mut cursor, steps)?;
        let mut files = Vec::new();
        for step in steps {
            let Some(node) = &step.after else { continue };
            if !node.is_folder() {
                files.push(PendingFile { path: &step.path, node });
            } else if !is_folder(&step.before) {
                let (folder, name) = cursor.enter_parent(&step.path)?;
                rustix::fs::mkdirat(folder, name, Mode::RWXU).map_err(file_error(&step.path))?;
            }
        }
        // This restores any widened modes before the threads start.
        drop(cursor);

        files.sort_by_cached_key(|file| file.path.parent().map(Path::as_os_str));
        self.write_in_parallel(&files)?;
        set_folder_access(steps)
    }

    /// Writes the files, which must be grouped by folder.
    ///
    /// Making a file is mostly the kernel's work, which it can do for different folders at once.
    fn write_in_parallel(&self, files: &[PendingFile<'_>]) -> Result<(), SnapshotError> {
        let queue = Mutex::new(files.chunk_by(|a, b| a.path.parent() == b.path.parent()));
        let database = &self.file;
        let work = || {
            let connection = Connection::open_with_flags(database, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
            write_queued_folders(&connection, &queue)
        };
        let spare_cores = thread::available_parallelism().map_or(0, |cores| cores.get() - 1);
        let extra_threads = spare_cores.min(MAX_EXTRA_THREADS).min(files.len() / FILES_PER_EXTRA_THREAD);
        tracing::debug!(files = files.len(), extra_threads, "restoring files");
        thread::scope(|scope| {
            let mut workers = Vec::new();
            for _ in 0..extra_threads {
                // If a thread cannot start, the others do its share.
                if let Ok(worker) = thread::Builder::new().spawn_scoped(scope, work) {
                    workers.push(worker);
                }
            }
            write_queued_folders(&self.connection, &queue)?;
            for worker in workers {
                let Ok(result) = worker.join() else { return Err(SnapshotError::Interrupted) };
                result?;
            }
            Ok(())
        })
    }
}

/// Removes, from the inside out, whatever must go and whatever a rename could not replace.
fn remove_obsolete<'a>(cursor: &mut FolderCursor<'a>, steps: &'a [Change]) -> Result<(), SnapshotError> {
    for step in steps.iter().rev() {
        let Some(current) = &step.before else { continue };
        let changes_type = current.is_folder() != is_folder(&step.after);
        if step.after.is_none() || changes_type || *current == Node::Omitted {
            let (folder, name) = cursor.enter_parent(&step.path)?;
            remove(folder, name, current).map_err(file_error(&step.path))?;
        }
    }
    Ok(())
}

/// Gives folders their owners and modes.
///
/// This comes last, and goes from the inside out, because a folder's own mode may deny everyone access.
fn set_folder_access(steps: &[Change]) -> Result<(), SnapshotError> {
    let mut cursor = FolderCursor::default();
    for step in steps.iter().rev() {
        if let Some(Node::Folder(access)) = step.after {
            let (folder, name) = cursor.enter_parent(&step.path)?;
            set_access(folder, name, access).map_err(file_error(&step.path))?;
        }
    }
    Ok(())
}

/// Takes one folder's files at a time from the queue and writes them, until the queue is empty.
fn write_queued_folders<'a>(
    connection: &Connection,
    queue: &Mutex<impl Iterator<Item = &'a [PendingFile<'a>]>>,
) -> Result<(), SnapshotError> {
    let transaction = Transaction::new_unchecked(connection, TransactionBehavior::Deferred)?;
    loop {
        let mut locked_queue = queue.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(files @ [first, ..]) = locked_queue.next() else { return Ok(()) };
        // The cursor is declared after the lock, so on every way out it restores modes before the lock is released.
        let mut cursor = FolderCursor::default();
        cursor.enter_parent(first.path)?;
        // Another thread would take a widened mode for the folder's own, so the lock is kept while there is one.
        if cursor.mode_guards.is_empty() {
            drop(locked_queue);
        }
        for file in files {
            let (folder, name) = cursor.enter_parent(file.path)?;
            write_file(&transaction, folder, name, file)?;
        }
    }
}

/// Creates a new file and renames it to `name`. It has a new time, so build tools see that it changed.
fn write_file(
    connection: &Connection,
    folder: &OwnedFd,
    name: &OsStr,
    pending: &PendingFile<'_>,
) -> Result<(), SnapshotError> {
    let path = pending.path;
    let temporary = OsStr::new(TEMPORARY_NAME);
    match pending.node {
        Node::File { access, size, content } => {
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
            let create = || rustix::fs::openat(folder, temporary, flags, Mode::RUSR | Mode::WUSR);
            let file = File::from(create_temporary(folder, create).map_err(file_error(path))?);
            if let Err(error) = copy_out(connection, content, *size, &file, path) {
                let _ = rustix::fs::unlinkat(folder, temporary, AtFlags::empty());
                return Err(error);
            }
            set_owner(&file, *access);
            rustix::fs::fchmod(&file, Mode::from_raw_mode(access.mode)).map_err(file_error(path))?;
        }
        Node::Link(target) => {
            let create = || rustix::fs::symlinkat(target.as_slice(), folder, temporary);
            create_temporary(folder, create).map_err(file_error(path))?;
        }
        Node::Special(access) => {
            let file_type = FileType::from_raw_mode(access.mode);
            let create = || rustix::fs::mknodat(folder, temporary, file_type, Mode::empty(), 0);
            create_temporary(folder, create).map_err(file_error(path))?;
            set_access(folder, temporary, *access).map_err(file_error(path))?;
        }
        Node::Folder(_) | Node::Omitted | Node::Unsaved { .. } => return Ok(()),
    }
    rustix::fs::renameat(folder, temporary, folder, name).map_err(file_error(path))
}

/// Keeps open and writable the folder that is being worked in. Steps are sorted, so the next usually needs it too.
#[derive(Default)]
struct FolderCursor<'a> {
    current: Option<OpenFolder<'a>>,
    /// The guards of the folders whose modes were widened to work in the current one, outermost first.
    mode_guards: Vec<ModeGuard>,
}

struct OpenFolder<'a> {
    path: &'a Path,
    handle: OwnedFd,
}

impl<'a> FolderCursor<'a> {
    /// Moves to the folder that holds `path`. Returns that folder's descriptor, and the name of `path` in it.
    fn enter_parent(&mut self, path: &'a Path) -> Result<(&OwnedFd, &'a OsStr), SnapshotError> {
        let parent = path.parent().ok_or(Errno::INVAL).map_err(file_error(path))?;
        let name = path.file_name().ok_or(Errno::INVAL).map_err(file_error(path))?;
        let folder = match self.current.take() {
            Some(current) if current.path == parent => current,
            _ => self.open_writable(parent)?,
        };
        Ok((&self.current.insert(folder).handle, name))
    }

    fn open_writable(&mut self, path: &'a Path) -> Result<OpenFolder<'a>, SnapshotError> {
        self.mode_guards.clear();
        let handle = self.open_folder(path).map_err(file_error(path))?;
        if let Ok(duplicate) = handle.try_clone() {
            self.widen(duplicate, 0o700);
        }
        Ok(OpenFolder { path, handle })
    }

    /// Opens a folder without following any symlink. A folder above it that cannot be searched is widened.
    fn open_folder(&mut self, path: &Path) -> Result<OwnedFd, Errno> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let open = || rustix::fs::openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS);
        match open() {
            Err(Errno::ACCESS) => {
                let Some(parent) = path.parent() else { return Err(Errno::ACCESS) };
                let parent = self.open_folder(parent)?;
                self.widen(parent, 0o100);
                open()
            }
            result => result,
        }
    }

    fn widen(&mut self, folder: OwnedFd, needed: u32) {
        if let Some(guard) = ModeGuard::widen(folder, needed) {
            self.mode_guards.push(guard);
        }
    }
}

fn remove(folder: &OwnedFd, name: &OsStr, node: &Node) -> io::Result<()> {
    let flags = if node.is_folder() { AtFlags::REMOVEDIR } else { AtFlags::empty() };
    match rustix::fs::unlinkat(folder, name, flags) {
        Ok(()) | Err(Errno::NOENT) => Ok(()),
        // No steps empty a folder that was not scanned, so it is removed with all that it holds.
        Err(Errno::ISDIR) if !node.is_saved() => {
            let folder_path = format!("/proc/self/fd/{}", folder.as_raw_fd());
            std::fs::remove_dir_all(Path::new(&folder_path).join(name))
        }
        Err(error) => Err(error.into()),
    }
}

/// Calls `create` to make the temporary file. If an interrupted undo left one behind, that is removed first.
fn create_temporary<T>(folder: &OwnedFd, create: impl Fn() -> Result<T, Errno>) -> Result<T, Errno> {
    match create() {
        Err(Errno::EXIST) => {
            rustix::fs::unlinkat(folder, TEMPORARY_NAME, AtFlags::empty())?;
            create()
        }
        result => result,
    }
}

fn set_access(folder: &OwnedFd, name: &OsStr, access: Access) -> Result<(), Errno> {
    let handle = rustix::fs::openat(folder, name, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?;
    set_owner(&handle, access);
    set_mode(&handle, access.mode)
}

/// Restores a file's owner if that is allowed. Only root can give a file away, so for anyone else it stays their own.
fn set_owner(file: impl AsFd, access: Access) {
    let (user, group) = access.owner;
    // Asking is cheaper than a change, which is journalled and wakes the watcher.
    if let Ok(status) = rustix::fs::fstat(&file)
        && status.st_uid == user
        && status.st_gid == group
    {
        return;
    }
    let result =
        rustix::fs::chownat(file, "", Some(Uid::from_raw(user)), Some(Gid::from_raw(group)), AtFlags::EMPTY_PATH);
    if let Err(error) = result {
        tracing::debug!(user, group, %error, "could not restore a file's owner");
    }
}
