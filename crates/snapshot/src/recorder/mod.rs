//! Keeps one record while its run goes on: opens it, takes in the run's writes, and closes it.

mod areas;
mod edits;
mod log;
mod saving;
mod settling;

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::fs::File;
use std::ops::ControlFlow;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use aforge_inspect::{Guarded, MAX_SAVED_FILE_BYTES, Project};

use self::areas::{Area, Areas};
pub use self::edits::IntendedEdit;
use self::log::Log;
pub(crate) use self::saving::Fate;
use crate::disk::FolderCursor;
use crate::mirror::MirrorCache;
use crate::node::{Hash, Identity, are_alike};
use crate::outside::Phase;
use crate::rows::Row;
use crate::store::{Durability, SyncSummary};
use crate::{Change, Kind, Node, Purpose, Record, Retention, SnapshotError, Store, Watcher, file_error};

/// This many bytes of a run's build and scratch output are read.
const OUTPUT_BUDGET: u64 = 4 << 20;
/// Each such file counts as at least this, so that at most 128 are read.
const LEAST_COST_OF_FILE: u64 = 32 << 10;
/// The log's time shows that the run was alive, and is renewed this often.
const HEARTBEAT: Duration = Duration::from_millis(100);
/// A command dies within this many microseconds of aforge's last sign of life.
const DYING_TIME: i64 = 400_000;

/// An open record, and what has been saved for it. If this is dropped unclosed, another process adopts the record.
pub struct Recorder {
    pub(crate) store: Store,
    record: Record,
    /// The log's file stays locked, which shows other processes that the record's owner is alive.
    log: Log,
    is_watched: bool,
    areas: Areas,
    mirror: MirrorCache,
    /// Rows refer to these inodes, whose bytes are so far nowhere but in the files themselves.
    unkept: HashSet<Identity>,
    /// These are the names that the run has used of each inode that has several.
    names: HashMap<Identity, HashSet<PathBuf>>,
    /// An undo has just written these files from the store. Each has its content and its size, so it need not be read.
    pub(crate) restored: HashMap<OsString, (Hash, u64)>,
    allowed_unsaved: Vec<PathBuf>,
    output_budget: u64,
    has_new_guarded: bool,
    accepted: HashMap<PathBuf, Option<Node>>,
    last_heartbeat: Instant,
    /// For a run that was killed, the time after which no change can be its own.
    died: Option<i64>,
    /// These paths were still being written when the run was killed, and have changed since.
    unsure: HashSet<PathBuf>,
    /// The rows as [`Self::settle`] found them, until the record is closed.
    settled: Option<Vec<Row>>,
    /// The log's position when the run was settled. What follows belongs to its job.
    settled_at: u64,
    /// The paths that were still being written then.
    last_written: Vec<PathBuf>,
    /// The project's paths that its first snapshot could not take, because they are too big, too deep or unreadable.
    pub unsaved: Vec<PathBuf>,
    /// Whether any path has joined `unsaved` since the previous snapshot.
    pub has_new_unsaved: bool,
}

impl Store {
    /// Opens a record named `id` for the changes that follow.
    ///
    /// When this returns, the record survives a crash. It survives a power cut once [`Self::unsynced`] is flushed.
    pub fn begin(
        self,
        id: &str,
        purpose: &Purpose<'_>,
        keep: Retention,
        on_progress: Watcher<'_>,
    ) -> Result<Recorder, SnapshotError> {
        let log_path = self.log_path_of(id.strip_suffix("-job").unwrap_or(id));
        let log = open_log(&log_path)?;
        log.lock().map_err(file_error(&log_path))?;
        let (record, synced) = match self.open_record(id, purpose, keep, on_progress) {
            Ok(opened) => opened,
            Err(error) => {
                remove_log(&log_path);
                return Err(error);
            }
        };
        tracing::debug!(id, kind = ?record.kind, is_watched = purpose.is_watched, "opened a record");
        let mut recorder = Recorder::new(self, record, Log::new(log, log_path, 0));
        recorder.store.added_bytes = recorder.store.added_bytes.saturating_add(synced.added_bytes);
        recorder.unsaved = synced.unsaved;
        recorder.has_new_unsaved = synced.has_new_unsaved;
        Ok(recorder)
    }

    fn open_record(
        &self,
        id: &str,
        purpose: &Purpose<'_>,
        keep: Retention,
        on_progress: Watcher<'_>,
    ) -> Result<(Record, SyncSummary), SnapshotError> {
        let transaction = self.lock(Durability::Deferred)?;
        let mut synced = SyncSummary::default();
        if !purpose.is_watched || self.has_unwatched_run()? {
            synced = self.sync(on_progress)?;
        }
        let record = self.insert_record(id, purpose, 0, keep)?;
        if !purpose.is_watched {
            self.record_outside_paths(&record, Phase::Opening)?;
        }
        transaction.commit()?;
        Ok((record, synced))
    }

    /// Takes over the oldest record whose process was killed before it could close it, if there is one.
    pub fn adopt_abandoned(&self) -> Result<Option<Recorder>, SnapshotError> {
        for record in self.records("open AND intended IS NULL", [])? {
            let path = self.log_path(&record);
            let log = open_log(&path)?;
            if log.try_lock().is_err() {
                continue;
            }
            // The record is read again, because its owner may have closed it a moment ago.
            let Some(record) = self.records("open AND id = ?1", [&record.id])?.pop() else {
                remove_log(&path);
                continue;
            };
            tracing::debug!(id = record.id, kind = ?record.kind, "adopted a record whose process has gone");
            let alive = log.metadata().map_err(file_error(&path))?;
            let alive = alive.mtime().saturating_mul(1_000_000).saturating_add(alive.mtime_nsec() / 1000);
            // An undo gives no sign of life while it writes, and must be able to finish what it began.
            let died = (record.kind != Kind::Reversal).then(|| alive.saturating_add(DYING_TIME));
            let log = Log::new(log, path, record.log_start.unwrap_or(0).cast_unsigned());
            return Ok(Some(Recorder { died, ..Recorder::new(self.reopen()?, record, log) }));
        }
        Ok(None)
    }
}

impl Recorder {
    fn new(store: Store, record: Record, log: Log) -> Self {
        let project = store.project();
        if let Some(project) = &project {
            // The guard must know where the hooks and their scripts were before the run, and this remembers it.
            project.hooks_folder();
        }
        Self {
            store,
            is_watched: !record.is_scanned,
            allowed_unsaved: record.unguarded.clone(),
            record,
            log,
            areas: Areas::new(project),
            mirror: MirrorCache::default(),
            unkept: HashSet::new(),
            names: HashMap::new(),
            restored: HashMap::new(),
            output_budget: OUTPUT_BUDGET,
            has_new_guarded: false,
            accepted: HashMap::new(),
            last_heartbeat: Instant::now(),
            died: None,
            unsure: HashSet::new(),
            settled: None,
            settled_at: 0,
            last_written: Vec::new(),
            unsaved: Vec::new(),
            has_new_unsaved: false,
        }
    }

    /// Returns the store that the record is in.
    pub fn store(&self) -> &Store {
        &self.store
    }

    /// Returns the record.
    pub fn record(&self) -> &Record {
        &self.record
    }

    /// Returns the project as it was when the record was opened.
    pub fn project(&self) -> Option<&Project> {
        self.areas.project.as_ref()
    }

    /// Returns the log, for the supervisor to append to.
    pub fn log(&self) -> &File {
        &self.log.file
    }

    /// Returns whether the journal has seen every write so far.
    pub fn is_complete(&self) -> bool {
        !self.record.is_scanned
    }

    /// Returns whether the run has made or written `path` so far.
    pub fn has_written(&mut self, path: &Path) -> Result<bool, SnapshotError> {
        self.log.catch_up()?;
        Ok(self.log.row(path).is_some())
    }

    /// Returns whether the run has written a guarded file since this was last called.
    pub fn take_new_guarded(&mut self) -> bool {
        // If the log cannot be read now, the paths in it are looked at next time.
        let _ = self.log.catch_up();
        for path in std::mem::take(&mut self.log.announced) {
            self.note_if_guarded(Path::new(&path));
        }
        std::mem::take(&mut self.has_new_guarded)
    }

    /// Notes that the guard has let this change stand, so that it is not judged again once the repository has moved on.
    pub fn accept(&mut self, change: Change) {
        self.accepted.insert(change.path, change.after);
    }

    /// Returns all that the run has changed, once it is settled. Before that, the latest writes may lack their `after`.
    pub fn changes(&self) -> Vec<Change> {
        let rows = self.settled.clone().unwrap_or_else(|| self.log.rows());
        rows.into_iter().map(|row| row.change).collect()
    }

    /// Returns the changes by which a command has given new contents to a file, apart from git's own.
    pub fn rewritten_files(&self) -> Vec<Change> {
        if !matches!(self.record.kind, Kind::Run | Kind::Job) {
            return Vec::new();
        }
        let is_file = |node: &Option<Node>| node.as_ref().is_some_and(Node::is_file);
        let is_rewrite = |change: &&Change| is_file(&change.before) && is_file(&change.after) && !change.is_in_git();
        match &self.settled {
            Some(rows) => rows.iter().map(|row| &row.change).filter(is_rewrite).cloned().collect(),
            None => self.changes().iter().filter(is_rewrite).cloned().collect(),
        }
    }

    /// Shows that the run is still alive. Call this many times a second.
    pub fn heartbeat(&mut self) {
        if self.last_heartbeat.elapsed() > HEARTBEAT {
            self.last_heartbeat = Instant::now();
            // If this fails and the run is then killed, undo only asks about more paths.
            let _ = self.log.file.set_modified(SystemTime::now());
        }
    }

    /// From now on, has scans add to the record whatever the journal does not show.
    pub fn lose_track(&mut self) -> Result<(), SnapshotError> {
        if self.areas.project.is_some() && !self.record.is_scanned {
            // Later scans are compared with the project as it is now.
            self.begin_transaction()?;
            self.sync(&unstoppable)?;
            self.store.connection.execute("UPDATE records SET scanned = 1 WHERE seq = ?1", [self.record.seq])?;
            self.commit()?;
            self.record.is_scanned = true;
        }
        Ok(())
    }

    /// Saves these paths as if the run were about to overwrite them. This is for writes that the journal will not see.
    pub fn expect_writes(&mut self, paths: &[PathBuf]) -> Result<(), SnapshotError> {
        self.log.catch_up()?;
        let mut cursor = FolderCursor::default();
        let saved = paths.iter().try_for_each(|path| self.save(path, Fate::Overwritten, &mut cursor).map(drop));
        self.commit()?;
        saved
    }

    /// Notes that aforge has put these paths back, so that the record holds them as they now are.
    pub fn note_reverted(&mut self, reverted: &[Change]) -> Result<(), SnapshotError> {
        self.settled = None;
        let mut cursor = FolderCursor::default();
        for Change { path, .. } in reverted {
            if self.log.row(path).is_some() {
                let node = self.observe(path, MAX_SAVED_FILE_BYTES, &mut cursor)?;
                self.log.note_after(path, node.clone())?;
                self.log.settle_unlogged(path, node);
            }
        }
        self.commit()
    }

    /// Notes the result of every write, since the run has ended. Returns the changes that may concern the guard.
    ///
    /// Where the run overwrote somebody else's edit, `before` is that edit.
    pub fn settle(&mut self, on_progress: Watcher<'_>) -> Result<Vec<Change>, SnapshotError> {
        let rows = self.final_rows(on_progress)?;
        let suspects = self.suspects_among(&rows);
        self.settled = Some(rows);
        // The guard may take its time, and must be able to open a record of its own.
        if !suspects.is_empty() {
            self.commit()?;
        }
        Ok(suspects)
    }

    /// Closes the record, and returns its changes. A record with no changes is deleted.
    pub fn close(&mut self, on_progress: Watcher<'_>) -> Result<Vec<Change>, SnapshotError> {
        let changes = self.write_rows(on_progress)?;
        self.commit()?;
        remove_log(&self.log.path);
        Ok(changes)
    }

    /// Closes the record, and in the same step opens one for the job that the run has left. Returns the run's changes.
    pub fn hand_over_to_job(
        &mut self,
        keep: Retention,
        on_progress: Watcher<'_>,
    ) -> Result<Vec<Change>, SnapshotError> {
        let changes = self.write_rows(on_progress)?;
        let purpose = Purpose {
            kind: Kind::Job,
            is_watched: !self.record.is_scanned,
            session: self.record.session.as_deref(),
            outside: if self.is_watched { &self.record.outside } else { &[] },
            ..Purpose::default()
        };
        let start = self.settled_at.cast_signed();
        self.record = self.store.insert_record(&format!("{}-job", self.record.id), &purpose, start, keep)?;
        self.commit()?;
        self.allowed_unsaved.clear();

        // The job may still be writing these, and then the journal will not hear of them again.
        let mut carried = Vec::new();
        for path in std::mem::take(&mut self.last_written) {
            carried.extend(self.log.row(&path).map(|row| row.change.clone()));
        }
        self.log.start_afresh_at(self.settled_at);
        for Change { path, after, .. } in carried {
            self.log.note_before(&path, after)?;
        }
        Ok(changes)
    }

    /// Writes the record's rows and closes it, in a transaction that is left open.
    fn write_rows(&mut self, on_progress: Watcher<'_>) -> Result<Vec<Change>, SnapshotError> {
        let rows = match self.settled.take() {
            Some(rows) => rows,
            None => self.final_rows(on_progress)?,
        };
        self.begin_transaction()?;
        // A scan that came after this record had closed would put its changes down to an unwatched run.
        if !self.record.is_scanned && self.store.has_unwatched_run()? {
            self.sync(on_progress)?;
        }
        self.store.close_record(&self.record, &rows)?;
        tracing::debug!(id = self.record.id, changes = rows.len(), "closed a record");
        Ok(rows.into_iter().map(|row| row.change).collect())
    }

    /// Returns the latest change of each row that may concern the guard. A guarded folder comes with all that is in it.
    fn suspects_among(&self, rows: &[Row]) -> Vec<Change> {
        let Some(project) = self.project() else { return Vec::new() };
        let mut suspects = Vec::new();
        let mut replaced_folder: Option<&Path> = None;
        for row in rows {
            let Change { path, after, .. } = &row.change;
            if self.accepted.get(path).is_some_and(|accepted| are_alike(accepted, after)) {
                continue;
            }
            let is_inside = replaced_folder.is_some_and(|folder| path.starts_with(folder));
            let is_plain = after.as_ref().is_none_or(|node| node.is_file() || node.is_folder());
            match project.guarded(path) {
                _ if is_inside => {}
                None => continue,
                Some(Guarded::OnTheWay) if is_plain => continue,
                Some(_) => replaced_folder = Some(path),
            }
            suspects.push(Change {
                before: row.displaced.clone().unwrap_or_else(|| row.change.before.clone()),
                ..row.change.clone()
            });
        }
        suspects
    }

    fn sync(&mut self, on_progress: Watcher<'_>) -> Result<(), SnapshotError> {
        let added_bytes = self.store.sync(on_progress)?.added_bytes;
        self.store.added_bytes = self.store.added_bytes.saturating_add(added_bytes);
        Ok(())
    }

    fn area_of(&mut self, path: &Path) -> Result<Area, SnapshotError> {
        self.areas.of(path, &self.store, &self.record)
    }

    /// Takes the store's write lock, unless this recorder has it already. Most writes of a run need none.
    fn begin_transaction(&self) -> Result<(), SnapshotError> {
        if self.store.connection.is_autocommit() {
            self.store.connection.execute_batch("BEGIN IMMEDIATE")?;
        }
        Ok(())
    }

    /// Commits what has been stored since [`Self::begin_transaction`], if anything has.
    pub(crate) fn commit(&self) -> Result<(), SnapshotError> {
        if !self.store.connection.is_autocommit() {
            self.store.connection.execute_batch("COMMIT")?;
        }
        Ok(())
    }
}

/// A progress callback that never stops a scan.
pub(crate) fn unstoppable(_: crate::Progress) -> ControlFlow<()> {
    ControlFlow::Continue(())
}

fn open_log(path: &Path) -> Result<File, SnapshotError> {
    File::options().read(true).append(true).create(true).mode(0o600).open(path).map_err(file_error(path))
}

/// Removes a closed record's log. A failure is ignored, because the next collection removes it.
fn remove_log(path: &Path) {
    let _ = std::fs::remove_file(path);
}
