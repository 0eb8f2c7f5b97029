//! The folder of kept files: what a run destroyed that the mirror did not hold.
//!
//! A file that is removed is kept as a hard link, which costs no time and no space. One that is written in place, or is
//! on another file system, is kept as a copy.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, OFlags};
use rustix::io::Errno;

use crate::disk::Found;
use crate::node::ObservedFile;

/// A copy must leave this much of the disk free, so that saving one file does not stop all other work.
const RESERVED_BYTES: u64 = 256 << 20;
/// Free space is looked at only for a file larger than this.
const LARGE_FILE_BYTES: u64 = 1 << 20;

/// One store's folder of kept files.
#[derive(Clone)]
pub(crate) struct Kept {
    pub folder: PathBuf,
}

impl Kept {
    /// Returns the folder that goes with the database at `file`. It is made when the first file is kept.
    pub(crate) fn beside(file: &Path) -> Self {
        Self { folder: file.with_extension("kept") }
    }

    /// Returns where the inode itself is kept.
    pub(crate) fn link_path(&self, file: &ObservedFile) -> PathBuf {
        self.folder.join(hex::encode(file.identity))
    }

    /// Returns where a copy of this version of the file is kept.
    pub(crate) fn copy_path(&self, file: &ObservedFile) -> PathBuf {
        let (seconds, nanoseconds) = file.modified;
        self.folder.join(format!("{}-{}-{seconds}.{nanoseconds}", hex::encode(file.identity), file.size))
    }

    /// Returns whether the inode is kept, and has not been written since `file` was observed.
    pub(crate) fn has_unchanged_link(&self, file: &ObservedFile) -> bool {
        let Ok(kept) = self.link_path(file).symlink_metadata() else { return false };
        kept.len() == file.size && (kept.mtime(), kept.mtime_nsec() as u32) == file.modified
    }

    /// Returns a kept file with the bytes of `file`. Failing that, returns the inode as it has since become.
    pub(crate) fn source_of(&self, file: &ObservedFile) -> Option<PathBuf> {
        [self.copy_path(file), self.link_path(file)].into_iter().find(|path| path.exists())
    }

    /// Keeps the inode by giving it another name.
    pub(crate) fn link(&self, found: &Found<'_>, file: &ObservedFile) -> io::Result<()> {
        let link = || rustix::fs::linkat(found.folder, found.name, CWD, self.link_path(file), AtFlags::empty());
        let mut result = link();
        if result == Err(Errno::NOENT) {
            self.create_folder()?;
            result = link();
        }
        match result {
            Ok(()) | Err(Errno::EXIST) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Keeps a copy of the file's bytes, unless there is one already.
    pub(crate) fn copy(&self, found: &Found<'_>, file: &ObservedFile) -> io::Result<()> {
        let path = self.copy_path(file);
        if path.exists() {
            return Ok(());
        }
        self.create_folder()?;
        let source = found.open(OFlags::empty())?;
        let partial = path.with_added_extension(format!("{}.partial", std::process::id()));
        let copy = File::options().write(true).create(true).truncate(true).mode(0o600).open(&partial)?;
        let result = copy_bytes(&source.file, &copy).and_then(|()| std::fs::rename(&partial, &path));
        if result.is_err() {
            // What cannot be removed now goes at the next collection.
            let _ = std::fs::remove_file(&partial);
        }
        result
    }

    pub(crate) fn create_folder(&self) -> io::Result<()> {
        std::fs::DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)
    }
}

/// Copies a file into an empty one. The two share their blocks if the file system can, and holes stay holes.
pub(crate) fn copy_bytes(mut source: &File, mut copy: &File) -> io::Result<()> {
    if rustix::fs::ioctl_ficlone(copy, source).is_ok() {
        return Ok(());
    }
    let metadata = source.metadata()?;
    if metadata.len() <= LARGE_FILE_BYTES {
        return io::copy(&mut source, &mut copy).map(drop);
    }
    let disk = rustix::fs::fstatvfs(copy)?;
    let needed = metadata.blocks().saturating_mul(512).saturating_add(RESERVED_BYTES);
    if disk.f_bavail.saturating_mul(disk.f_frsize) < needed {
        return Err(io::ErrorKind::StorageFull.into());
    }
    let mut position = 0;
    loop {
        let start = match rustix::fs::seek(source, rustix::fs::SeekFrom::Data(position)) {
            Err(Errno::NXIO) => return copy.set_len(metadata.len()),
            start => start?,
        };
        position = rustix::fs::seek(source, rustix::fs::SeekFrom::Hole(start))?;
        source.seek(SeekFrom::Start(start))?;
        copy.seek(SeekFrom::Start(start))?;
        io::copy(&mut source.take(position.saturating_sub(start)), &mut copy)?;
    }
}
