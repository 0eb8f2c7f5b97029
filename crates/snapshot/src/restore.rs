//! Carries out the steps of an undo.
//!
//! No symlink is followed, and each file appears whole or not at all, so an interrupted undo can be run again.

use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::{Mutex, PoisonError};
use std::thread;

use rusqlite::{Connection, OpenFlags, Transaction, TransactionBehavior};
use rustix::fs::{AtFlags, CWD, FileType, Gid, Mode, OFlags, ResolveFlags, Uid};
use rustix::io::Errno;

use crate::content::copy_out;
use crate::node::Access;
use crate::opening::{ModeGuard, set_mode};
use crate::{Change, Node, SnapshotError, Store, at};

const PARTIAL_FILE: &str = ".aforge-restoring";
const FILES_FOR_A_HELPER: usize = 200;
const MAX_HELPERS: usize = 7;

/// What is to be put in one folder.
type Files<'a> = &'a [(&'a Path, &'a Node)];

impl Store {
    pub fn restore(&self, steps: &[Change]) -> Result<(), SnapshotError> {
        let is_folder = |node: &Option<Node>| node.as_ref().is_some_and(Node::is_folder);
        let mut place = Place::default();
        for step in steps.iter().rev().filter(|step| {
            step.after.is_none()
                || is_folder(&step.before) != is_folder(&step.after)
                || step.before == Some(Node::Omitted)
        }) {
            if let Some(node) = &step.before {
                let (folder, name) = place.enter(&step.path)?;
                remove(folder, name, node).map_err(at(&step.path))?;
            }
        }
        let mut files = Vec::new();
        for (step, node) in steps.iter().filter_map(|step| Some((step, step.after.as_ref()?))) {
            match node {
                Node::Folder(_) if is_folder(&step.before) => {}
                Node::Folder(_) => {
                    let (folder, name) = place.enter(&step.path)?;
                    rustix::fs::mkdirat(folder, name, Mode::RWXU).map_err(at(&step.path))?;
                }
                _ => files.push((step.path.as_path(), node)),
            }
        }
        place = Place::default();
        files.sort_by_cached_key(|(path, _)| path.parent().map(Path::as_os_str));
        self.put_all(&files)?;
        // Last, and from the inside out, because a folder's own mode may shut everyone out.
        for step in steps.iter().rev() {
            if let Some(Node::Folder(access)) = step.after {
                let (folder, name) = place.enter(&step.path)?;
                set_access(folder, name, access).map_err(at(&step.path))?;
            }
        }
        Ok(())
    }

    /// Making a file is mostly the kernel's work, which it does for different folders at once.
    fn put_all(&self, files: Files<'_>) -> Result<(), SnapshotError> {
        let (folders, store) = (Mutex::new(files.chunk_by(|a, b| a.0.parent() == b.0.parent())), &self.file);
        let help = || put_folders(&Connection::open_with_flags(store, OpenFlags::SQLITE_OPEN_READ_ONLY)?, &folders);
        let spare_cores = thread::available_parallelism().map_or(0, |cores| cores.get() - 1);
        thread::scope(|scope| {
            let helpers: Vec<_> = (0..spare_cores.min(MAX_HELPERS).min(files.len() / FILES_FOR_A_HELPER))
                .filter_map(|_| thread::Builder::new().spawn_scoped(scope, help).ok())
                .collect();
            put_folders(&self.connection, &folders)?;
            helpers.into_iter().try_for_each(|helper| helper.join().unwrap_or(Err(SnapshotError::Interrupted)))
        })
    }
}

fn put_folders<'a>(
    connection: &Connection,
    folders: &Mutex<impl Iterator<Item = Files<'a>>>,
) -> Result<(), SnapshotError> {
    let reading = Transaction::new_unchecked(connection, TransactionBehavior::Deferred)?;
    loop {
        let mut waiting = folders.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(files @ [(first, _), ..]) = waiting.next() else { return Ok(()) };
        let mut place = Place::default();
        place.enter(first)?;
        // Another thread would take a widened mode for the folder's own, so it waits until that is put back.
        let alone = (!place.widened.is_empty()).then_some(waiting);
        let done = files.iter().try_for_each(|(path, node)| {
            let (folder, name) = place.enter(path)?;
            put(&reading, folder, name, node, path)
        });
        drop((place, alone));
        done?;
    }
}

/// The file is new, so it has a new time and build tools see that it changed.
fn put(connection: &Connection, folder: &OwnedFd, name: &OsStr, node: &Node, path: &Path) -> Result<(), SnapshotError> {
    let partial = OsStr::new(PARTIAL_FILE);
    match node {
        Node::File { access, size, content } => {
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
            let file = afresh(folder, || rustix::fs::openat(folder, partial, flags, Mode::RUSR | Mode::WUSR));
            let file = File::from(file.map_err(at(path))?);
            copy_out(connection, content, *size, &file, path)
                .inspect_err(|_| _ = rustix::fs::unlinkat(folder, partial, AtFlags::empty()))?;
            set_owner(&file, *access);
            rustix::fs::fchmod(&file, Mode::from_raw_mode(access.mode)).map_err(at(path))?;
        }
        Node::Link(target) => {
            afresh(folder, || rustix::fs::symlinkat(target.as_slice(), folder, partial)).map_err(at(path))?
        }
        Node::Special(access) => {
            afresh(folder, || {
                rustix::fs::mknodat(folder, partial, FileType::from_raw_mode(access.mode), Mode::empty(), 0)
            })
            .map_err(at(path))?;
            set_access(folder, partial, *access).map_err(at(path))?;
        }
        Node::Folder(_) | Node::Omitted | Node::Unsaved { .. } => return Ok(()),
    }
    rustix::fs::renameat(folder, partial, folder, name).map_err(at(path))
}

/// The folder being worked in. Steps come in order, so it is mostly the same as for the step before.
#[derive(Default)]
struct Place<'a> {
    current: Option<(&'a Path, OwnedFd)>,
    /// Outermost first.
    widened: Vec<ModeGuard>,
}

impl<'a> Place<'a> {
    fn enter(&mut self, path: &'a Path) -> Result<(&OwnedFd, &'a OsStr), SnapshotError> {
        let (folder, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL).map_err(at(path))?;
        let pinned = match self.current.take() {
            Some((current, pinned)) if current == folder => pinned,
            _ => {
                self.widened.clear();
                let pinned = self.pin(folder).map_err(at(folder))?;
                self.widened.extend(pinned.try_clone().ok().and_then(|pinned| ModeGuard::to(pinned, 0o700)));
                pinned
            }
        };
        Ok((&self.current.insert((folder, pinned)).1, name))
    }

    fn pin(&mut self, folder: &Path) -> Result<OwnedFd, Errno> {
        let open = || {
            rustix::fs::openat2(
                CWD,
                folder,
                OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC,
                Mode::empty(),
                ResolveFlags::NO_SYMLINKS,
            )
        };
        match (open(), folder.parent()) {
            (Err(Errno::ACCESS), Some(outer)) => {
                let outer = self.pin(outer)?;
                self.widened.extend(ModeGuard::to(outer, 0o100));
                open()
            }
            (pinned, _) => pinned,
        }
    }
}

fn remove(folder: &OwnedFd, name: &OsStr, node: &Node) -> std::io::Result<()> {
    let whole_path = || Path::new(&format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(folder))).join(name);
    match rustix::fs::unlinkat(folder, name, if node.is_folder() { AtFlags::REMOVEDIR } else { AtFlags::empty() }) {
        Err(Errno::ISDIR) if !node.is_saved() => std::fs::remove_dir_all(whole_path()),
        Err(Errno::NOENT) => Ok(()),
        result => Ok(result?),
    }
}

/// The partial file is there already only if an earlier undo was cut short.
fn afresh<T>(folder: &OwnedFd, make: impl Fn() -> Result<T, Errno>) -> Result<T, Errno> {
    match make() {
        Err(Errno::EXIST) => rustix::fs::unlinkat(folder, PARTIAL_FILE, AtFlags::empty()).and_then(|()| make()),
        made => made,
    }
}

fn set_access(folder: &OwnedFd, name: &OsStr, access: Access) -> Result<(), Errno> {
    let pinned = rustix::fs::openat(folder, name, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?;
    set_owner(&pinned, access);
    set_mode(&pinned, access.mode)
}

/// Only root can give a file to another user. For anyone else it stays their own.
fn set_owner(file: impl AsFd, Access { owner: (user, group), .. }: Access) {
    // Asking is cheaper than a change, which is journalled and wakes the watcher.
    if rustix::fs::fstat(&file).is_ok_and(|now| (now.st_uid, now.st_gid) == (user, group)) {
        return;
    }
    let _ = rustix::fs::chownat(file, "", Some(Uid::from_raw(user)), Some(Gid::from_raw(group)), AtFlags::EMPTY_PATH);
}
