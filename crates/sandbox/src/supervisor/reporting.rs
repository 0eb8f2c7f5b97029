//! Decides which of the command's writes the journal must hear of, and tells it before they happen.

use std::collections::HashSet;
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::fs::{FileType, Statx};
use rustix::io::{Errno, Result};

use super::calls::RequestChannel;
use super::paths::{Location, file_type, real_path_of, status_of};
use crate::affinity::Affinity;
use crate::layout::{is_under_any, longest_prefix};
use crate::spec::SupervisorRequest;
use crate::{JournalScope, Layout, LogEntry, RefusedWrite, Write, WriteAnswer, WriteKind};

/// After this long with no write, the journal notes what the command has left. A later edit is then somebody else's.
const QUIET: Duration = Duration::from_millis(2);
/// While a file stays open, the time between checkpoints doubles up to this.
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// A checkpoint is followed by a pause this many times as long, so checkpoints take at most 2% of a run.
const PAUSE_FACTOR: u32 = 50;
const MAX_REFUSALS_KEPT: usize = 32;

/// Says which changes are reported in a place.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Area {
    Tracked,
    Scratch,
    Unreported,
    /// The sandbox refuses any write here, so there is nothing to save.
    ReadOnly,
}

/// Tells one file from every other, even after its inode number is used again.
#[derive(PartialEq, Eq, Hash)]
struct FileId {
    device: (u32, u32),
    inode: u64,
    born: (i64, u32),
}

/// The supervisor's end of the write journal.
pub(super) struct Reporter {
    scope: JournalScope,
    layout: Layout,
    aforge: RequestChannel,
    /// Without a log, aforge is told of each new path too.
    log: Option<File>,
    /// The command made these files in scratch space, so it may destroy them unreported.
    own_scratch: HashSet<FileId>,
    /// Once this is set, a scratch folder of the command's own may hold what it did not make.
    has_moved_into_scratch: bool,
    has_lost_track: bool,
    affinity: Affinity,
    next_checkpoint: Option<Instant>,
    earliest_checkpoint: Instant,
    pause: Duration,
    /// The command has tried to write these paths, and the sandbox has refused.
    pub refused: Vec<RefusedWrite>,
}

impl FileId {
    fn of(status: &Statx) -> Self {
        Self {
            device: (status.stx_dev_major, status.stx_dev_minor),
            inode: status.stx_ino,
            born: (status.stx_btime.tv_sec, status.stx_btime.tv_nsec),
        }
    }
}

impl Reporter {
    /// Makes a reporter for a command that has written nothing yet.
    pub(super) fn new(scope: JournalScope, layout: Layout, aforge: RequestChannel, log: Option<File>) -> Self {
        Self {
            scope,
            layout,
            aforge,
            log,
            own_scratch: HashSet::new(),
            has_moved_into_scratch: false,
            has_lost_track: false,
            affinity: Affinity::default(),
            next_checkpoint: None,
            earliest_checkpoint: Instant::now(),
            pause: QUIET,
            refused: Vec::new(),
        }
    }

    /// Announces a new path, and has `create` make it. `create` must fail if the name has been taken meanwhile.
    pub(super) fn creating<T>(&mut self, location: &Location, create: impl FnOnce() -> Result<T>) -> Result<T> {
        let Some(path) = self.path_of(location)? else { return create() };
        let area = self.area_of(&path);
        if area == Area::Tracked {
            self.announce_creation(&path)?;
        }
        let created = create();
        if area == Area::Tracked
            && created.is_err()
            && let Some(log) = &self.log
        {
            // Without this entry the path is only looked at needlessly.
            let _ = LogEntry::<()>::NotCreated(path.clone().into()).append_to(log);
        }
        if area == Area::Scratch
            && created.is_ok()
            && let Ok(Some(status)) = location.status()
            && (status.stx_nlink == 1 || file_type(&status) == FileType::Directory)
        {
            self.own_scratch.insert(FileId::of(&status));
        }
        if area == Area::ReadOnly && matches!(created, Err(Errno::ROFS | Errno::ACCESS)) {
            self.note_refusal(&path);
        }
        if matches!(area, Area::Tracked | Area::Scratch) && location.has_moved() {
            self.lose_track()?;
        }
        created
    }

    /// Says whether any folder that was made for the command to make is still to be claimed.
    pub(super) fn has_unclaimed_folders(&self) -> bool {
        !self.layout.made_for_command.is_empty()
    }

    /// Says whether the folder at `location` was made for the command to make, and has not been claimed before.
    pub(super) fn claims_folder(&mut self, location: &Location) -> bool {
        let folders = &mut self.layout.made_for_command;
        !folders.is_empty() && folders.extract_if(.., |folder| Some(&*folder) == location.path().as_ref()).count() > 0
    }

    /// Notes that what has just been refused at `location`, if anything has, was a new folder.
    pub(super) fn note_folder(&mut self, location: &Location) {
        if let Some(last) = self.refused.last_mut().filter(|last| Some(&last.path) == location.path().as_ref()) {
            last.is_folder = true;
        }
    }

    /// Notes a write to `location` that has failed, if that may have been for the sandbox.
    pub(super) fn note_if_read_only(&mut self, location: &Location) {
        if let Some(path) = location.path().filter(|path| self.area_of(path) == Area::ReadOnly) {
            self.note_refusal(&path);
        }
    }

    fn note_refusal(&mut self, path: &Path) {
        // Python does without its cache in silence, and would fill the list.
        let is_new =
            !path.iter().any(|name| name == "__pycache__") && self.refused.iter().all(|known| known.path != path);
        if is_new && self.refused.len() < MAX_REFUSALS_KEPT && path.to_str().is_some() {
            self.refused.push(RefusedWrite { path: path.to_owned(), is_folder: false });
        }
    }

    /// Reports a change to what is at `location`, whose status is `status`.
    pub(super) fn changing(&mut self, kind: WriteKind, location: &Location, status: &Statx) -> Result<()> {
        let Some(path) = self.path_of(location)? else { return Ok(()) };
        if !self.is_reported(&path, status) {
            if kind == WriteKind::Remove && status.stx_nlink == 1 {
                self.own_scratch.remove(&FileId::of(status));
            }
            return Ok(());
        }
        self.report(Write::new(kind, &path))
    }

    /// Reports a change to a file that the command named by a descriptor, or that has been pinned.
    pub(super) fn changing_file(&mut self, kind: WriteKind, file: &OwnedFd) -> Result<()> {
        let status = status_of(file.as_fd())?;
        if status.stx_nlink == 0 {
            return Ok(());
        }
        let Ok(path) = real_path_of(file) else { return self.lose_track() };
        if !self.is_reported(&path, &status) {
            return Ok(());
        }
        // The file's name has been removed, and the link that remains may be the one that undo would restore.
        if path.as_os_str().as_bytes().ends_with(b" (deleted)") && path.symlink_metadata().is_err() {
            return if kind == WriteKind::Metadata { Ok(()) } else { Err(Errno::ACCESS) };
        }
        self.report(Write::new(kind, &path))
    }

    /// Reports that `file` is about to get a second name.
    pub(super) fn linking(&mut self, file: &OwnedFd, to: &Location) -> Result<()> {
        let Some(to) = self.path_of(to)? else { return Ok(()) };
        // Nothing would report a write through a name in such a place, so the contents are saved now.
        if matches!(self.area_of(&to), Area::Unreported | Area::ReadOnly) {
            return self.changing_file(WriteKind::Contents, file);
        }
        self.changing_file(WriteKind::Link { to: to.into() }, file)
    }

    /// Reports that what is at `from` is about to replace what is at `to`, or with `swaps` to change places with it.
    pub(super) fn renaming(&mut self, from: &Location, to: &Location, swaps: bool) -> Result<()> {
        let Some(moved) = from.status()? else { return Ok(()) };
        let (Some(from_path), Some(to_path)) = (self.path_of(from)?, self.path_of(to)?) else { return Ok(()) };
        let moves_others = self.is_reported(&from_path, &moved)
            || (self.has_moved_into_scratch && file_type(&moved) == FileType::Directory);
        let replaces_others = to.status()?.is_some_and(|replaced| self.is_reported(&to_path, &replaced));
        if !moves_others && !replaces_others && self.area_of(&to_path) != Area::Tracked {
            return Ok(());
        }
        if (moves_others && self.area_of(&to_path) == Area::Scratch) || swaps {
            self.has_moved_into_scratch = true;
        }
        // The command's own temporary file is no part of the record. What a folder brings into the project must be listed.
        let brings_nothing = file_type(&moved) != FileType::Directory || self.area_of(&to_path) == Area::Scratch;
        if !moves_others && !swaps && brings_nothing {
            return self.report(Write::new(WriteKind::Remove, &to_path));
        }
        self.report(Write::new(WriteKind::Rename { to: to_path.into(), swaps }, &from_path))
    }

    /// Tells aforge that from now on it must find out for itself what changes.
    pub(super) fn lose_track(&mut self) -> Result<()> {
        if !self.has_lost_track {
            self.aforge.ask(&SupervisorRequest::LostTrack)?;
            self.has_lost_track = true;
        }
        Ok(())
    }

    /// Returns how long it is until [`Self::checkpoint_if_due`] has something to do.
    pub(super) fn time_to_checkpoint(&self) -> Option<Duration> {
        Some(self.next_checkpoint?.saturating_duration_since(Instant::now()))
    }

    /// Has aforge note what the command has left, if it has paused. Call this only when no call is being answered.
    pub(super) fn checkpoint_if_due(&mut self) {
        self.affinity.release();
        let started = Instant::now();
        if self.next_checkpoint.is_none_or(|due| due > started) {
            return;
        }
        // A call that the kernel makes itself may be under way at any moment.
        let has_open_files = !self.has_lost_track && self.aforge.request(&SupervisorRequest::Checkpoint) == Some(true);
        self.earliest_checkpoint = Instant::now() + started.elapsed() * PAUSE_FACTOR;
        self.pause = (self.pause * 2).min(LONGEST_PAUSE);
        self.next_checkpoint = has_open_files.then(|| self.earliest_checkpoint.max(Instant::now() + self.pause));
    }

    /// Returns the path of a location. If it is too long to be known, the journal can no longer be complete.
    fn path_of(&mut self, location: &Location) -> Result<Option<std::path::PathBuf>> {
        let path = location.path();
        if path.is_none() {
            self.lose_track()?;
        }
        Ok(path)
    }

    fn area_of(&self, path: &Path) -> Area {
        let tracked = longest_prefix(path, &self.scope.tracked);
        let ignored = longest_prefix(path.parent().unwrap_or(path), &self.scope.ignored);
        if ignored > tracked {
            return Area::Unreported;
        }
        if tracked.is_some() {
            return Area::Tracked;
        }
        if path.starts_with("/dev") && !path.starts_with("/dev/shm") {
            return Area::Unreported;
        }
        if self.layout.allows_change(path) || is_under_any(path, self.layout.spare_scratch.as_slice()) {
            return Area::Scratch;
        }
        Area::ReadOnly
    }

    fn is_reported(&mut self, path: &Path, status: &Statx) -> bool {
        if matches!(file_type(status), FileType::CharacterDevice | FileType::BlockDevice) {
            return false;
        }
        match self.area_of(path) {
            Area::Tracked => true,
            Area::Scratch => !self.own_scratch.contains(&FileId::of(status)),
            Area::Unreported => false,
            Area::ReadOnly => {
                self.note_refusal(path);
                false
            }
        }
    }

    fn announce_creation(&mut self, path: &Path) -> Result<()> {
        let Some(log) = self.log.as_ref().filter(|_| !is_under_any(path, &self.scope.restricted)) else {
            return self.report(Write::new(WriteKind::Create, path));
        };
        LogEntry::<()>::Creating(path.into()).append_to(log).map_err(|_| Errno::NOSPC)?;
        self.note_write();
        Ok(())
    }

    fn report(&mut self, write: Write) -> Result<()> {
        let processor = rustix::thread::sched_getcpu();
        self.affinity.hold_on(processor);
        let answer = self.aforge.request(&SupervisorRequest::Write { write, processor });
        self.note_write();
        match answer {
            Some(WriteAnswer::Proceed) => Ok(()),
            Some(WriteAnswer::Ignore(folder)) => {
                self.scope.ignored.push(folder.into());
                Ok(())
            }
            Some(WriteAnswer::Refuse) | None => Err(Errno::ACCESS),
        }
    }

    fn note_write(&mut self) {
        self.pause = QUIET;
        self.next_checkpoint = Some(self.earliest_checkpoint.max(Instant::now() + QUIET));
    }
}
