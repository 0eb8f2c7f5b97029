//! One project's store: its database, its write lock, and the sync that keeps its mirror up to date.

use std::cell::Cell;
use std::path::{Path, PathBuf};
use std::time::Duration;

use aforge_inspect::Project;
use aforge_vault::Unsynced;
use rusqlite::{Connection, Transaction, TransactionBehavior};

use crate::kept::Kept;
use crate::scan::{Extent, Scan};
use crate::{Change, Node, SnapshotError, Watcher, file_error};

/// The schema migrations. Each entry turns the format before it into the next.
const FORMATS: [&str; 5] = ["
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
    CREATE TABLE watched (one INTEGER PRIMARY KEY, state BLOB NOT NULL);", "
    ALTER TABLE records ADD scanned INTEGER NOT NULL DEFAULT 1;
    ALTER TABLE records ADD opened INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE records ADD log_start INTEGER;
    ALTER TABLE records ADD intended BLOB;
    ALTER TABLE records DROP scope;
    UPDATE records SET opened = time * 1000000;
    ALTER TABLE changes ADD displaced BLOB;
    ALTER TABLE changes ADD touched INTEGER NOT NULL DEFAULT 0;
    CREATE TABLE clock (
        one INTEGER PRIMARY KEY, time INTEGER NOT NULL, wall INTEGER NOT NULL, boot TEXT NOT NULL, uptime INTEGER NOT NULL
    );
    INSERT INTO clock SELECT 1, time, time, '', 0 FROM usage;
    CREATE TABLE trusted_commits (id TEXT PRIMARY KEY) WITHOUT ROWID;", "
    CREATE TABLE database_changes (
        seq INTEGER PRIMARY KEY, record INTEGER NOT NULL, database BLOB NOT NULL, before BLOB NOT NULL, after BLOB NOT NULL,
        began INTEGER NOT NULL DEFAULT 0, writing INTEGER NOT NULL, shared INTEGER NOT NULL, UNIQUE (record, database)
    );
    CREATE INDEX databases_being_written ON database_changes (database) WHERE writing;
    CREATE TABLE latest_checkpoints (database BLOB PRIMARY KEY, latest BLOB NOT NULL, time INTEGER NOT NULL);
    CREATE TABLE database_logins (server BLOB PRIMARY KEY, note BLOB NOT NULL);
    DROP TABLE watched;"];
/// The wait for the write lock is long, because another run may be taking the project's first snapshot.
const LOCK_TIMEOUT: Duration = Duration::from_secs(3600);

/// The database that holds one project's mirror, its records, and the file contents that they refer to.
pub struct Store {
    pub(crate) connection: Connection,
    /// The path of the database.
    pub(crate) file: PathBuf,
    pub(crate) root: PathBuf,
    pub(crate) kept: Kept,
    /// The compressed bytes that this process has added. A large addition triggers a collection.
    pub(crate) added_bytes: u64,
    /// The same, of the checkpoints of databases.
    pub(crate) checkpoint_bytes: Cell<u64>,
}

/// Says when a transaction's commit reaches the disk.
#[derive(Clone, Copy)]
pub(crate) enum Durability {
    /// The commit returns once it is on the disk.
    Immediate,
    /// The commit survives a crash of this process. It survives a power cut only once the log has been flushed.
    Deferred,
}

/// What a sync found, apart from the changes that it added to the open records.
#[derive(Default)]
pub(crate) struct SyncSummary {
    /// The paths whose contents could not be saved.
    pub unsaved: Vec<PathBuf>,
    /// Whether any of those paths was saved, or absent, at the sync before.
    pub has_new_unsaved: bool,
    /// The compressed size of the contents that were new to the store.
    pub added_bytes: u64,
}

impl Store {
    /// Opens or creates the database at `file`, as the store of the project at `root`.
    pub fn open(file: &Path, root: &Path) -> Result<Self, SnapshotError> {
        if let Some(folder) = file.parent()
            && !folder.is_dir()
        {
            std::fs::create_dir_all(folder).map_err(file_error(folder))?;
        }
        let connection = aforge_vault::open_database(file, &FORMATS)?;
        connection.busy_timeout(LOCK_TIMEOUT)?;
        let kept = Kept::beside(file);
        Ok(Self {
            connection,
            file: file.to_owned(),
            root: root.to_owned(),
            kept,
            added_bytes: 0,
            checkpoint_bytes: Cell::new(0),
        })
    }

    /// Opens the same store again, for a second record that is open beside the first.
    pub fn reopen(&self) -> Result<Self, SnapshotError> {
        Self::open(&self.file, &self.root)
    }

    /// Returns the project as it is now. The store whose root is `/` has none, and serves runs outside any project.
    pub(crate) fn project(&self) -> Option<Project> {
        self.root.parent().map(|_| Project::at(&self.root))
    }

    /// Fails if the store cannot be written, or is damaged. This reads all of it.
    pub fn check(&self) -> Result<(), SnapshotError> {
        self.lock(Durability::Deferred)?.commit()?;
        match self.connection.pragma_query_value(None, "quick_check", |row| row.get::<_, String>(0))? {
            verdict if verdict == "ok" => Ok(()),
            damage => Err(SnapshotError::Damaged(damage)),
        }
    }

    /// Returns the root folder of the project.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Returns a handle that flushes to the disk whatever this store has committed without flushing.
    pub fn unsynced(&self) -> Unsynced {
        Unsynced::of(&self.connection)
    }

    /// Starts a write transaction. Other writers wait until it is committed or dropped.
    pub(crate) fn lock(&self, durability: Durability) -> Result<Transaction<'_>, SnapshotError> {
        let synchronous = match durability {
            Durability::Immediate => "FULL",
            Durability::Deferred => "NORMAL",
        };
        self.connection.pragma_update(None, "synchronous", synchronous)?;
        Ok(Transaction::new_unchecked(&self.connection, TransactionBehavior::Immediate)?)
    }

    /// Brings the mirror up to date, and adds each difference to the open records whose runs are not watched.
    ///
    /// The caller must hold the transaction from [`Self::lock`].
    pub(crate) fn sync(&self, on_progress: Watcher<'_>) -> Result<SyncSummary, SnapshotError> {
        let Some(project) = self.project() else { return Ok(SyncSummary::default()) };
        let open_records = self.records("open", [])?;
        let mut has_new_unsaved = false;
        let mut on_change = |change: Change| {
            let was_unsaved = matches!(change.before, Some(Node::Unsaved { .. }));
            let is_unsaved = matches!(change.after, Some(Node::Unsaved { .. }));
            if is_unsaved && !was_unsaved {
                has_new_unsaved = true;
            }
            self.add_to_unwatched(&change, &open_records)
        };

        let scan = Scan::run(&self.connection, &project, Extent::Project, on_progress, &mut on_change)?;
        Ok(SyncSummary { unsaved: scan.unsaved, has_new_unsaved, added_bytes: scan.added_bytes })
    }
}
