//! One project's store: keeps its mirror up to date, and opens and closes records.

use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use aforge_core::Operation;
use aforge_inspect::Project;
use aforge_vault::Unsynced;
use jiff::Timestamp;
use rusqlite::{Connection, Transaction, TransactionBehavior};

use crate::scan::{Extent, Scan};
use crate::{Change, Kind, Node, OpenRecord, Purpose, Record, Retention, SnapshotError, Watcher, at, outermost};

/// Each format's changes to the one before it.
const FORMATS: [&str; 3] = ["
    CREATE TABLE chunks (id INTEGER PRIMARY KEY, hash BLOB NOT NULL UNIQUE, data BLOB NOT NULL);
    CREATE TABLE folders (path BLOB NOT NULL UNIQUE, listing BLOB NOT NULL);
    CREATE TABLE records (
        seq INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, time INTEGER NOT NULL, open INTEGER NOT NULL,
        kind TEXT NOT NULL, undoes TEXT, undone INTEGER NOT NULL DEFAULT 0, shared INTEGER NOT NULL DEFAULT 0,
        unguarded BLOB NOT NULL, scope BLOB NOT NULL, session TEXT, git_state BLOB, closed INTEGER
    );
    CREATE INDEX open_records ON records (seq) WHERE open;
    CREATE TABLE changes (
        record INTEGER NOT NULL, path BLOB NOT NULL, before BLOB NOT NULL, after BLOB NOT NULL, PRIMARY KEY (record, path)
    ) WITHOUT ROWID;
    CREATE TABLE usage (one INTEGER PRIMARY KEY, time INTEGER NOT NULL, days INTEGER NOT NULL, mib INTEGER NOT NULL);", "
    ALTER TABLE records ADD outside BLOB NOT NULL DEFAULT x'00';", "
    ALTER TABLE records ADD named BLOB NOT NULL DEFAULT x'00';
    ALTER TABLE changes ADD claim INTEGER NOT NULL DEFAULT 0;
    CREATE TABLE watched (one INTEGER PRIMARY KEY, state BLOB NOT NULL);"];
/// A path that has had two claims is disputed.
pub(crate) const ADD_CHANGE: &str = "INSERT INTO changes VALUES (?1, ?2, ?3, ?4, ?5) ON CONFLICT DO UPDATE SET after = ?4, claim = iif(claim = ?5, ?5, 1)";
/// Another run may be taking the project's first snapshot.
const LOCK_TIMEOUT: Duration = Duration::from_secs(3600);

pub struct Store {
    pub(crate) connection: Connection,
    pub(crate) file: PathBuf,
    pub(crate) root: PathBuf,
    /// What this process has added, so that it knows when to collect.
    pub(crate) added_bytes: u64,
    /// Whether a large project gets a watcher.
    pub(crate) starts_watcher: bool,
}

impl Store {
    pub fn open(file: &Path, root: &Path) -> Result<Self, SnapshotError> {
        if let Some(folder) = file.parent().filter(|folder| !folder.is_dir()) {
            std::fs::create_dir_all(folder).map_err(at(folder))?;
        }
        let connection = aforge_vault::open_database(file, &FORMATS)?;
        connection.busy_timeout(LOCK_TIMEOUT)?;
        Ok(Self { connection, file: file.to_owned(), root: root.to_owned(), added_bytes: 0, starts_watcher: false })
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub(crate) fn lock(&self, is_durable: bool) -> Result<Transaction<'_>, SnapshotError> {
        self.connection.pragma_update(None, "synchronous", if is_durable { "FULL" } else { "NORMAL" })?;
        Ok(Transaction::new_unchecked(&self.connection, TransactionBehavior::Immediate)?)
    }

    /// Brings the mirror up to date. Returns the files that it cannot hold, whether any is new, and the bytes added.
    pub(crate) fn sync(&self, watcher: Watcher<'_>) -> Result<(Vec<PathBuf>, bool, u64), SnapshotError> {
        let (open, mut has_new_unsaved) = (self.records("open", [])?, false);
        let mut add = self.connection.prepare_cached(ADD_CHANGE)?;
        let mut on_change = |change: Change| {
            has_new_unsaved |= matches!(change.after, Some(Node::Unsaved { .. }))
                && !matches!(change.before, Some(Node::Unsaved { .. }));
            open.iter().filter(|record| record.holds(&change.path, &open)).try_for_each(|record| {
                let (before, after) = (postcard::to_stdvec(&change.before)?, postcard::to_stdvec(&change.after)?);
                let claim = record.claim_to(&change.path, &open) as u8;
                Ok(add.execute((record.seq, change.path.as_os_str().as_bytes(), before, after, claim)).map(drop)?)
            })
        };
        let project = Project::at(&self.root);
        let report = self.report(&project)?;
        let extent = report.changed.as_ref().map_or(Extent::Project, Extent::Changed);
        let Scan { unsaved, saver, entries, .. } =
            Scan::run(&self.connection, (&project, extent), watcher, &mut on_change)?;
        let added = saver.added_bytes;
        drop(saver);
        self.note_scan(report, &unsaved, entries)?;
        Ok((unsaved, has_new_unsaved, added))
    }

    pub fn unsynced(&self) -> Unsynced {
        Unsynced::of(&self.connection)
    }

    /// When this returns, the project as it now is can be brought back. So it can after a power cut, but for a command
    /// that takes [`Self::unsynced`] too.
    pub fn begin(
        &mut self,
        id: &str,
        purpose: &Purpose<'_>,
        keep: Retention,
        watcher: Watcher<'_>,
    ) -> Result<OpenRecord, SnapshotError> {
        let path = self.lock_file(id);
        let lock = File::create(&path).and_then(|file| file.lock().map(|()| file)).map_err(at(&path))?;
        let transaction = self.lock(!matches!(purpose.kind, Kind::Run | Kind::Job))?;
        let (unsaved, has_new_unsaved, added) = self.sync(watcher).inspect_err(|_| _ = std::fs::remove_file(&path))?;
        let Purpose { kind, unguarded, scope, named, outside, session, undoes } = *purpose;
        let (outside, named) = (postcard::to_stdvec(outside)?, postcard::to_stdvec(&outermost(named.to_vec()))?);
        let (unguarded, scope, now) =
            (postcard::to_stdvec(unguarded)?, postcard::to_stdvec(scope)?, Timestamp::now().as_second());
        if kind == Kind::Tool {
            // An earlier try at the same edit, which came to nothing.
            let is_empty = "NOT EXISTS (SELECT 1 FROM changes WHERE record = seq)";
            transaction.execute(
                &format!("DELETE FROM records WHERE open AND kind = 'tool' AND scope = ?1 AND {is_empty}"),
                [&scope],
            )?;
        }
        let is_shared = matches!(kind, Kind::Run | Kind::Tool)
            && transaction.execute("UPDATE records SET shared = 1 WHERE open AND kind = 'run'", [])? > 0
            && kind == Kind::Run;
        transaction.execute(
            "INSERT INTO records (id, time, open, kind, undoes, shared, unguarded, scope, session, outside, named)
             VALUES (?1, ?2, 1, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10)",
            (
                id,
                now,
                <&str>::from(kind),
                undoes,
                is_shared || kind == Kind::Job,
                unguarded,
                scope,
                session,
                outside,
                named,
            ),
        )?;
        transaction.execute("INSERT OR REPLACE INTO usage VALUES (1, ?1, ?2, ?3)", (now, keep.days, keep.mib))?;
        let record = self.find(id)?;
        self.look_outside(&record, true)?;
        transaction.commit()?;
        self.added_bytes += added;
        if kind == Kind::Tool {
            std::fs::remove_file(&path).map_err(at(&path))?;
        }
        Ok(OpenRecord { record, _lock: lock, unsaved, has_new_unsaved })
    }

    /// Syncs, and returns what the record holds so far. If `closes` accepts that, the record is closed.
    pub fn settle(
        &mut self,
        record: &Record,
        watcher: Watcher<'_>,
        closes: impl FnOnce(&Self, &[Change]) -> bool,
    ) -> Result<Vec<Change>, SnapshotError> {
        let transaction = self.lock(false)?;
        let (.., added) = self.sync(watcher)?;
        self.look_outside(record, false)?;
        let mut changes = self.changes(record)?;
        changes.retain(|change| change.before != change.after);
        let is_closed = closes(self, &changes);
        // Until then, these rows are all that says how a path outside the project was.
        if is_closed {
            transaction.execute("DELETE FROM changes WHERE record = ?1 AND before = after", [record.seq])?;
        }
        if is_closed && changes.is_empty() {
            transaction.execute("DELETE FROM records WHERE seq = ?1", [record.seq])?;
        } else if is_closed {
            let git_state = changes.iter().any(Change::is_in_git).then(|| self.git_state()).transpose()?;
            let row = (record.seq, git_state, Timestamp::now().as_microsecond());
            transaction.execute("UPDATE records SET open = 0, git_state = ?2, closed = ?3 WHERE seq = ?1", row)?;
        }
        transaction.commit()?;
        self.added_bytes += added;
        if is_closed {
            // A lock file that stays behind is only litter.
            let _ = std::fs::remove_file(self.lock_file(&record.id));
        }
        Ok(changes)
    }

    /// Forgets a record that turned out not to be needed.
    pub fn discard(&self, open: OpenRecord) -> Result<(), SnapshotError> {
        let (transaction, lock_file) = (self.lock(false)?, self.lock_file(&open.record.id));
        transaction.execute("DELETE FROM changes WHERE record = ?1", [open.record.seq])?;
        transaction.execute("DELETE FROM records WHERE seq = ?1", [open.record.seq])?;
        transaction.commit()?;
        std::fs::remove_file(&lock_file).map_err(at(&lock_file))
    }

    pub fn open_tool_records(&self) -> Result<Vec<Record>, SnapshotError> {
        self.records("open AND kind = 'tool'", [])
    }

    /// Takes over a record whose process was killed before it could close it.
    pub fn adopt_abandoned(&self) -> Result<Option<OpenRecord>, SnapshotError> {
        let adopt = |record: Record| {
            let lock = File::create(self.lock_file(&record.id)).ok().filter(|file| file.try_lock().is_ok())?;
            // Its owner may have closed it a moment ago.
            let record = self.find(&record.id).ok().filter(|record| record.is_open)?;
            Some(OpenRecord { record, _lock: lock, unsaved: Vec::new(), has_new_unsaved: false })
        };
        Ok(self.records("open AND kind != 'tool'", [])?.into_iter().find_map(adopt))
    }

    fn lock_file(&self, id: &str) -> PathBuf {
        self.file.with_file_name(format!("{id}.running"))
    }

    /// Undoing an undo brings back the run that it undid, and so on down the chain.
    pub fn mark_undone(&self, id: &str) -> Result<(), SnapshotError> {
        let sql = "WITH RECURSIVE chain(id, undone) AS (
                SELECT ?1, 1 UNION SELECT records.undoes, NOT chain.undone FROM records JOIN chain USING (id)
            ) UPDATE records SET undone = chain.undone FROM chain
            WHERE chain.id = records.id OR (chain.id = ?2 || records.session AND NOT records.open AND records.kind != 'job')";
        Ok(self.connection.execute(sql, [id, Operation::SESSION]).map(drop)?)
    }
}
