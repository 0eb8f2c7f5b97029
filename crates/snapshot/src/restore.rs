//! Carries out the steps of an undo.
//!
//! Whatever a step replaces is saved first. No symlink is followed, and each file appears whole or not at all, so an
//! interrupted undo can be run again.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::Path;
use std::sync::{Mutex, PoisonError};
use std::thread;

use rusqlite::{Connection, OpenFlags, Transaction, TransactionBehavior};
use rustix::fs::{AtFlags, CWD, FileType, Gid, Mode, OFlags, Timespec, Timestamps, UTIME_OMIT, Uid, XattrFlags};
use rustix::io::Errno;

use crate::content::{copy_out, has_chunk};
use crate::disk::{FolderCursor, attributes_of, identity_of_status};
use crate::kept::{Kept, copy_bytes};
use crate::node::{Access, Identity, identity_of, is_folder};
use crate::permissions::{ModeGuard, set_mode};
use crate::recorder::Fate;
use crate::{Change, Node, Recorder, SnapshotError, UndoPlan, file_error};

/// Each file is written under this name in its folder, and then renamed into place.
const TEMPORARY_NAME: &str = ".aforge-restoring-5e1f9c7a";
const FILES_PER_EXTRA_THREAD: usize = 200;
const MAX_EXTRA_THREADS: usize = 7;

/// Says how a step gives its path the node that is wanted there.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Method {
    /// What is there is removed, or replaced by a rename.
    Replace,
    /// The file has the right bytes already, and needs only its mode, owner and attributes.
    Adjust,
    /// The file is the right inode and has other names, which must get the old bytes back too.
    Rewrite,
}

impl Method {
    fn of(step: &Change) -> Self {
        let (Some(current), Some(wanted)) = (&step.before, &step.after) else { return Self::Replace };
        if current.is_folder() && wanted.is_folder() {
            return Self::Adjust;
        }
        let (Some(file), Some(wanted_file)) = (current.observed_file(), wanted.observed_file()) else {
            return Self::Replace;
        };
        if file.identity != wanted_file.identity {
            return Self::Replace;
        }
        if current.has_bytes_of(wanted) {
            return Self::Adjust;
        }
        if file.has_other_names && wanted_file.has_other_names { Self::Rewrite } else { Self::Replace }
    }
}

impl Recorder {
    /// Carries out a plan, and records that as this record's own changes. If a file cannot be saved, nothing is done.
    pub fn restore(&mut self, plan: &UndoPlan) -> Result<(), SnapshotError> {
        let saved = self.save_before_restoring(plan);
        self.commit()?;
        saved?;
        self.store.unsynced().sync()?;
        self.log().sync_data().map_err(file_error(&self.store.file))?;

        let steps = &plan.steps;
        let mut cursor = FolderCursor::default();
        remove_obsolete(&mut cursor, steps)?;
        let mut files = Vec::new();
        for step in steps {
            let Some(node) = &step.after else { continue };
            if !node.is_folder() {
                files.push(step);
            } else if !is_folder(&step.before) {
                let (folder, name) = cursor.enter_parent(&step.path)?;
                rustix::fs::mkdirat(folder, name, Mode::RWXU).map_err(file_error(&step.path))?;
            }
        }
        // This restores any widened modes before the threads start.
        drop(cursor);

        files.sort_by_cached_key(|step| step.path.parent().map(Path::as_os_str));
        self.write_in_parallel(&files)?;
        join_names(&files)?;
        for step in files {
            // A kept file that has been written since may have come back with other bytes, so only the store's are known.
            let is_from_store = step.after.as_ref().is_some_and(|node| !may_come_from_kept(node));
            let content = step.after.as_ref().and_then(Node::content).filter(|_| is_from_store);
            self.restored.extend(content.map(|content| (step.path.clone().into(), content)));
        }
        set_folder_access(steps)?;
        self.release_links(steps)
    }

    fn save_before_restoring(&mut self, plan: &UndoPlan) -> Result<(), SnapshotError> {
        let wanted: HashSet<Identity> = plan.steps.iter().filter_map(|step| identity_of(&step.after)).collect();
        let mut cursor = FolderCursor::default();
        for step in &plan.steps {
            let method = Method::of(step);
            let fate = match method {
                Method::Replace => Fate::Unlinked,
                Method::Adjust => Fate::Survives,
                Method::Rewrite => Fate::Overwritten,
            };
            self.save(&step.path, fate, &mut cursor)?;
            // A file that the run moved goes back by way of the kept files.
            let is_moved = identity_of(&step.before) != identity_of(&step.after);
            if is_moved && identity_of(&step.before).is_some_and(|identity| wanted.contains(&identity)) {
                self.keep_for_restoring(&step.path, Fate::Unlinked, &mut cursor)?;
            }
        }
        for path in &plan.copied {
            self.keep_for_restoring(path, Fate::Overwritten, &mut cursor)?;
        }
        Ok(())
    }

    fn keep_for_restoring(&mut self, path: &Path, fate: Fate, cursor: &mut FolderCursor) -> Result<(), SnapshotError> {
        let Some(found) = cursor.find(path)? else { return Ok(()) };
        let Node::ObservedFile(mut file) = found.node() else { return Ok(()) };
        // The only other name may be the one that was kept a moment ago.
        file.has_other_names = false;
        self.keep(&found, &file, fate)
    }

    /// Removes the kept name of each inode that is back in its place, so that it has as many names as before.
    fn release_links(&self, steps: &[Change]) -> Result<(), SnapshotError> {
        if !self.store.kept.folder.exists() {
            return Ok(());
        }
        let mut cursor = FolderCursor::default();
        for step in steps {
            let Some(Node::ObservedFile(file)) = &step.after else { continue };
            // If this is the only copy of a file that had several names, another record may need it too.
            if file.has_other_names && file.content.is_none() && !self.store.kept.copy_path(file).exists() {
                continue;
            }
            let link = self.store.kept.link_path(file);
            if link.exists()
                && let Some(found) = cursor.find(&step.path)?
                && identity_of_status(&found.status) == file.identity
            {
                std::fs::remove_file(&link).map_err(file_error(&link))?;
            }
        }
        Ok(())
    }

    /// Writes the files, which must be grouped by folder.
    ///
    /// Making a file is mostly the kernel's work, which it can do for different folders at once.
    fn write_in_parallel(&self, files: &[&Change]) -> Result<(), SnapshotError> {
        let queue = Mutex::new(files.chunk_by(|a, b| a.path.parent() == b.path.parent()));
        let (database, kept) = (&self.store.file, &self.store.kept);
        let work = || {
            let connection = Connection::open_with_flags(database, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
            Writer { connection: &connection, kept }.write_queued_folders(&queue)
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
            Writer { connection: &self.store.connection, kept }.write_queued_folders(&queue)?;
            for worker in workers {
                let Ok(result) = worker.join() else { return Err(SnapshotError::Interrupted) };
                result?;
            }
            Ok(())
        })
    }
}

/// Removes, from the inside out, whatever must go and whatever a rename could not replace.
fn remove_obsolete(cursor: &mut FolderCursor, steps: &[Change]) -> Result<(), SnapshotError> {
    for step in steps.iter().rev() {
        let Some(current) = &step.before else { continue };
        if step.after.is_some() && current.is_folder() == is_folder(&step.after) {
            continue;
        }
        let (folder, name) = cursor.enter_parent(&step.path)?;
        let flags = if current.is_folder() { AtFlags::REMOVEDIR } else { AtFlags::empty() };
        match rustix::fs::unlinkat(folder, name, flags) {
            // Somebody has put a file in the folder since the plan was made.
            Err(Errno::NOTEMPTY) if step.after.is_none() => {}
            Ok(()) | Err(Errno::NOENT) => {}
            Err(errno) => return Err(file_error(&step.path)(errno)),
        }
    }
    Ok(())
}

/// Makes the names that one file had lead to one file again. They come back apart if the run removed one name and then
/// wrote through another.
fn join_names(files: &[&Change]) -> Result<(), SnapshotError> {
    let mut names: HashMap<Identity, Vec<&Change>> = HashMap::new();
    for step in files {
        if let Some(identity) = identity_of(&step.after) {
            names.entry(identity).or_default().push(step);
        }
    }
    let mut cursor = FolderCursor::default();
    for (identity, steps) in names.iter().filter(|(_, steps)| steps.len() > 1) {
        let mut present = Vec::new();
        for step in steps {
            present.extend(cursor.find(&step.path)?.map(|found| (identity_of_status(&found.status), *step)));
        }
        // The original may have further names, which no step knows of.
        present.sort_by_key(|(now, _)| now != identity);
        let Some(((joined, first), others)) = present.split_first() else { continue };
        let (folder, name) = cursor.enter_parent(&first.path)?;
        let file = pin(folder, name).map_err(file_error(&first.path))?;
        let is_same =
            |step: &Change| step.after.as_ref().zip(first.after.as_ref()).is_some_and(|(a, b)| a.has_bytes_of(b));
        for (_, step) in others.iter().filter(|(now, step)| now != joined && is_same(step)) {
            let (folder, name) = cursor.enter_parent(&step.path)?;
            let link = || rustix::fs::linkat(CWD, path_to(&file), folder, TEMPORARY_NAME, AtFlags::SYMLINK_FOLLOW);
            let place = |()| rustix::fs::renameat(folder, TEMPORARY_NAME, folder, name);
            create_temporary(folder, link).and_then(place).map_err(file_error(&step.path))?;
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
        if let Some(node) = step.after.as_ref().filter(|node| node.is_folder()) {
            let (folder, name) = cursor.enter_parent(&step.path)?;
            pin(folder, name).and_then(|handle| set_metadata(&handle, node)).map_err(file_error(&step.path))?;
        }
    }
    Ok(())
}

/// An ordinary source file is written anew, since only a new file has a new time.
fn may_come_from_kept(node: &Node) -> bool {
    node.observed_file().is_some_and(|file| file.has_other_names || !file.is_source || file.content.is_none())
}

/// Writes files from what one store holds.
struct Writer<'a> {
    connection: &'a Connection,
    kept: &'a Kept,
}

impl Writer<'_> {
    /// Takes one folder's files at a time from the queue and writes them, until the queue is empty.
    fn write_queued_folders<'a>(
        &self,
        queue: &Mutex<impl Iterator<Item = &'a [&'a Change]>>,
    ) -> Result<(), SnapshotError> {
        let _reading = Transaction::new_unchecked(self.connection, TransactionBehavior::Deferred)?;
        loop {
            let mut locked_queue = queue.lock().unwrap_or_else(PoisonError::into_inner);
            let Some(steps @ [first, ..]) = locked_queue.next() else { return Ok(()) };
            // The cursor is declared after the lock, so on every way out it restores modes before the lock is released.
            let mut cursor = FolderCursor::default();
            cursor.enter_parent(&first.path)?;
            // Another thread would take a widened mode for the folder's own, so the lock is kept while there is one.
            if !cursor.has_widened() {
                drop(locked_queue);
            }
            for step in steps {
                let (folder, name) = cursor.enter_parent(&step.path)?;
                self.write(folder, name, step)?;
            }
        }
    }

    fn write(&self, folder: &OwnedFd, name: &OsStr, step: &Change) -> Result<(), SnapshotError> {
        let (path, Some(node)) = (step.path.as_path(), &step.after) else { return Ok(()) };
        let method = Method::of(step);
        if method == Method::Replace {
            let written = self.write_temporary(folder, node, path);
            let placed = written
                .and_then(|()| rustix::fs::renameat(folder, TEMPORARY_NAME, folder, name).map_err(file_error(path)));
            if placed.is_err() {
                // There may be nothing to remove.
                let _ = rustix::fs::unlinkat(folder, TEMPORARY_NAME, AtFlags::empty());
            }
            return placed;
        }
        let handle = pin(folder, name).map_err(file_error(path))?;
        if method == Method::Rewrite {
            let _writable = handle.try_clone().ok().and_then(|handle| ModeGuard::widen(handle, 0o200));
            let file = File::options().write(true).truncate(true).open(path_to(&handle)).map_err(file_error(path))?;
            self.fill(&file, node, path)?;
        }
        set_metadata(&handle, node).map_err(file_error(path))
    }

    fn write_temporary(&self, folder: &OwnedFd, node: &Node, path: &Path) -> Result<(), SnapshotError> {
        let handle = match node {
            Node::Link(target) => {
                let create = || rustix::fs::symlinkat(target.as_slice(), folder, TEMPORARY_NAME);
                return create_temporary(folder, create).map_err(file_error(path));
            }
            Node::Special(access) => {
                let file_type = FileType::from_raw_mode(access.mode);
                let create = || rustix::fs::mknodat(folder, TEMPORARY_NAME, file_type, Mode::empty(), 0);
                create_temporary(folder, create).and_then(|()| pin(folder, TEMPORARY_NAME.as_ref()))
            }
            _ if self.link_from_kept(folder, node) => pin(folder, TEMPORARY_NAME.as_ref()),
            _ => {
                let file = create_temporary_file(folder).map_err(file_error(path))?;
                self.fill(&file, node, path)?;
                Ok(file.into())
            }
        };
        handle.and_then(|handle| set_metadata(&handle, node)).map_err(file_error(path))
    }

    /// Gives the kept inode the temporary name, if that is the best way to bring the file back. Says whether it did.
    fn link_from_kept(&self, folder: &OwnedFd, node: &Node) -> bool {
        let Some(file) = node.observed_file() else { return false };
        let has_copy = || file.content.is_some() || self.kept.copy_path(file).exists();
        // One that has been written since is right only if there is no other.
        if !may_come_from_kept(node) || (!self.kept.has_unchanged_link(file) && has_copy()) {
            return false;
        }
        let link = || rustix::fs::linkat(CWD, self.kept.link_path(file), folder, TEMPORARY_NAME, AtFlags::empty());
        create_temporary(folder, link).is_ok()
    }

    /// Writes a saved file's bytes into an empty file. A source file keeps its new time, so that build tools notice.
    fn fill(&self, file: &File, node: &Node, path: &Path) -> Result<(), SnapshotError> {
        let observed = node.observed_file();
        if let Some((content, size)) = node.content()
            && (observed.is_none() || has_chunk(self.connection, &content)?)
        {
            copy_out(self.connection, &content, size, file, path)?;
        } else {
            let kept = observed.and_then(|observed| self.kept.source_of(observed));
            let kept = kept.ok_or_else(|| SnapshotError::Damaged("a kept file is missing".to_owned()))?;
            File::open(kept).and_then(|source| copy_bytes(&source, file)).map_err(file_error(path))?;
        }
        if let Some(observed) = observed
            && (!observed.is_source || observed.content.is_none())
        {
            let last_modification = Timespec { tv_sec: observed.modified.0, tv_nsec: observed.modified.1.into() };
            let times = Timestamps { last_access: Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT }, last_modification };
            rustix::fs::futimens(file, &times).map_err(file_error(path))?;
        }
        Ok(())
    }
}

/// Puts a copy of the regular file at `path` in its place, so that no descriptor or other name leads to it any more.
pub(crate) fn replace_with_copy(cursor: &mut FolderCursor, path: &Path) -> Result<(), SnapshotError> {
    let Some(found) = cursor.find(path)?.filter(|found| found.file_type() == FileType::RegularFile) else {
        return Ok(());
    };
    let node = found.node();
    let source = found.open(OFlags::empty()).map_err(file_error(path))?;
    let (folder, name) = cursor.enter_parent(path)?;
    let replace = || {
        let copy = create_temporary_file(folder)?;
        copy_bytes(&source.file, &copy)?;
        copy.set_modified(source.file.metadata()?.modified()?)?;
        set_metadata(&copy.into(), &node)?;
        Ok::<_, std::io::Error>(rustix::fs::renameat(folder, TEMPORARY_NAME, folder, name)?)
    };
    replace().map_err(file_error(path))
}

fn create_temporary_file(folder: &OwnedFd) -> Result<File, Errno> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    create_temporary(folder, || rustix::fs::openat(folder, TEMPORARY_NAME, flags, Mode::RUSR | Mode::WUSR))
        .map(File::from)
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

fn pin(folder: &OwnedFd, name: &OsStr) -> Result<OwnedFd, Errno> {
    let handle = rustix::fs::openat(folder, name, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?;
    if FileType::from_raw_mode(rustix::fs::fstat(&handle)?.st_mode) == FileType::Symlink {
        return Err(Errno::LOOP);
    }
    Ok(handle)
}

fn path_to(handle: &OwnedFd) -> String {
    format!("/proc/self/fd/{}", handle.as_raw_fd())
}

/// Gives a file or folder the owner, the extended attributes and the mode of `node`.
fn set_metadata(handle: &OwnedFd, node: &Node) -> Result<(), Errno> {
    let Some(access) = node.access() else { return Ok(()) };
    set_owner(handle, access);
    if let Some(wanted) = node.attributes()
        && (!wanted.is_empty() || has_attributes(handle))
    {
        set_attributes(handle, wanted);
    }
    set_mode(handle, access.mode)
}

fn has_attributes(handle: &OwnedFd) -> bool {
    let listed = match rustix::fs::flistxattr(handle, &mut [0; 1]) {
        Err(Errno::BADF) => rustix::fs::listxattr(path_to(handle), &mut [0; 1]),
        listed => listed,
    };
    listed == Err(Errno::RANGE)
}

/// Restores the attributes that the user may set. Some, such as a program's capabilities, take root.
fn set_attributes(handle: &OwnedFd, wanted: &[(Vec<u8>, Vec<u8>)]) {
    let _writable = handle.try_clone().ok().and_then(|handle| ModeGuard::widen(handle, 0o600));
    let path = path_to(handle);
    let current = std::fs::read_link(&path).map(|real| attributes_of(&real)).unwrap_or_default();
    let removed = current.iter().filter(|(name, _)| wanted.iter().all(|(other, _)| other != name));
    let removals = removed.map(|(name, _)| rustix::fs::removexattr(&path, name.as_slice()));
    let missing = wanted.iter().filter(|attribute| !current.contains(attribute));
    let additions =
        missing.map(|(name, value)| rustix::fs::setxattr(&path, name.as_slice(), value, XattrFlags::empty()));
    for error in removals.chain(additions).filter_map(Result::err) {
        tracing::debug!(%error, "could not restore an extended attribute");
    }
}

/// Restores a file's owner if that is allowed. Only root can give a file away, so for anyone else it stays their own.
fn set_owner(file: impl AsFd, access: Access) {
    let (user, group) = access.owner;
    // Asking is cheaper than a change, which would also wake whatever watches the project.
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
