//! Stores the checkpoints of databases, and what each record did to them. Taking and restoring one is not done here.
//!
//! A checkpoint is a file in the folder of kept files. The latest of each database is kept like the mirror, so that a
//! run which finds the database unchanged need not take another.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use aforge_inspect::ServerKind;
use rusqlite::OptionalExtension;
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use crate::record::decode_column;
use crate::store::Durability;
use crate::{Kind, Record, SnapshotError, Store, file_error};

/// A database server on this machine. The types in this file are stored, so their order must not change.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Server {
    pub kind: ServerKind,
    /// This is `localhost:PORT`, or the path of a socket.
    pub service: String,
}

/// One database.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Database {
    Sqlite(PathBuf),
    Served { server: Server, name: String },
}

/// A summary of one table or view, from which a diff is made.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Table {
    pub rows: u64,
    /// This is a digest of its columns, constraints, indexes and triggers.
    pub schema: [u8; 16],
    /// This is a digest of its rows, where one is cheap to make.
    pub contents: [u8; 16],
}

/// What a database held at one moment.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Contents {
    /// Two states with the same digest are the same.
    pub digest: [u8; 32],
    pub tables: BTreeMap<String, Table>,
}

/// A saved state of a database.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Checkpoint {
    /// This names a file in the folder of kept files.
    file: String,
    pub contents: Contents,
}

/// What is known of a database at one moment.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum DatabaseState {
    Absent,
    Saved(Checkpoint),
    /// The run was killed, or left the database in a state that could not be saved.
    Unknown,
}

/// What one record, or one session, did to a database.
#[derive(Debug, Clone)]
pub struct DatabaseChange {
    pub database: Database,
    pub before: DatabaseState,
    pub after: DatabaseState,
    /// Whether some of the change may be somebody else's.
    pub is_shared: bool,
}

/// The newest checkpoint of a database.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Latest {
    /// For as long as the database still shows one of these, nothing has been written to it.
    pub marks: Vec<String>,
    /// A dump with this digest shows the same state. After a restore it may differ from the checkpoint's own.
    pub digest: [u8; 32],
    pub checkpoint: Checkpoint,
}

impl fmt::Display for Database {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sqlite(path) => write!(f, "{}", path.display()),
            Self::Served { server, name } => write!(f, "{name} at {}", server.service),
        }
    }
}

impl DatabaseState {
    /// Returns the checkpoint, if there is one.
    pub fn checkpoint(&self) -> Option<&Checkpoint> {
        if let Self::Saved(checkpoint) = self { Some(checkpoint) } else { None }
    }

    /// Says whether both states are known, and are the same.
    pub fn is_same_as(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Absent, Self::Absent) => true,
            (Self::Saved(one), Self::Saved(other)) => one.contents.digest == other.contents.digest,
            _ => false,
        }
    }
}

impl DatabaseChange {
    /// Says whether the database is known to have ended as it began.
    pub fn is_empty(&self) -> bool {
        self.before.is_same_as(&self.after)
    }

    fn from_row(row: &rusqlite::Row<'_>) -> Result<Self, SnapshotError> {
        Ok(Self {
            database: decode_column(row, 0)?,
            before: decode_column(row, 1)?,
            after: decode_column(row, 2)?,
            is_shared: row.get(3)?,
        })
    }
}

impl Store {
    /// Makes the file in which a checkpoint is written. It goes when it is dropped, unless it has been kept.
    pub fn new_checkpoint_file(&self) -> Result<NamedTempFile, SnapshotError> {
        let mut builder = tempfile::Builder::new();
        builder.prefix("database-").rand_bytes(16).suffix(".partial");
        let folder = &self.kept.folder;
        self.kept.create_folder().and_then(|()| builder.tempfile_in(folder)).map_err(file_error(folder))
    }

    /// Returns the file that holds a checkpoint. A collection may have removed it.
    pub fn checkpoint_path(&self, checkpoint: &Checkpoint) -> PathBuf {
        self.kept.folder.join(&checkpoint.file)
    }

    /// Returns the newest checkpoint of `database`, if one is still kept.
    pub fn latest_checkpoint(&self, database: &Database) -> Result<Option<Latest>, SnapshotError> {
        let mut query = self.connection.prepare_cached("SELECT latest FROM latest_checkpoints WHERE database = ?1")?;
        let found =
            query.query_and_then([encode(database)?], |row| decode_column::<Latest>(row, 0))?.next().transpose()?;
        Ok(found.filter(|latest| self.checkpoint_path(&latest.checkpoint).exists()))
    }

    /// Keeps `file` as the newest checkpoint, unless the newest shows the same state already. Returns the one that stands.
    pub fn keep_checkpoint(
        &self,
        database: &Database,
        marks: Vec<String>,
        file: NamedTempFile,
        contents: Contents,
    ) -> Result<Checkpoint, SnapshotError> {
        let digest = contents.digest;
        if let Some(Latest { checkpoint, .. }) = self.latest_checkpoint(database)?.filter(|it| it.digest == digest) {
            self.set_latest_checkpoint(database, &Latest { marks, digest, checkpoint: checkpoint.clone() })?;
            return Ok(checkpoint);
        }
        let path = file.path().with_extension("");
        let size = file.as_file().sync_all().and_then(|()| file.as_file().metadata()).map_err(file_error(&path))?.len();
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let checkpoint = Checkpoint { file: name, contents };
        // A collection must not see the file under its final name before it sees that the file is needed.
        let transaction = self.lock(Durability::Deferred)?;
        file.persist(&path).map_err(file_error(&path))?;
        std::fs::File::open(&self.kept.folder).and_then(|folder| folder.sync_all()).map_err(file_error(&path))?;
        self.set_latest_checkpoint(database, &Latest { marks, digest, checkpoint: checkpoint.clone() })?;
        transaction.commit()?;
        self.checkpoint_bytes.update(|bytes| bytes.saturating_add(size));
        Ok(checkpoint)
    }

    /// Notes which checkpoint shows the database as it is now.
    pub fn set_latest_checkpoint(&self, database: &Database, latest: &Latest) -> Result<(), SnapshotError> {
        let sql = "INSERT OR REPLACE INTO latest_checkpoints SELECT ?1, ?2, time FROM usage";
        self.connection.prepare_cached(sql)?.execute((encode(database)?, encode(latest)?))?;
        Ok(())
    }

    /// Returns the note that says how aforge last logged in to `server`. It holds no password.
    pub fn login_note(&self, server: &Server) -> Result<Option<Vec<u8>>, SnapshotError> {
        let mut query = self.connection.prepare_cached("SELECT note FROM database_logins WHERE server = ?1")?;
        Ok(query.query_row([encode(server)?], |row| row.get(0)).optional()?)
    }

    /// Stores the note for [`Self::login_note`].
    pub fn set_login_note(&self, server: &Server, note: &[u8]) -> Result<(), SnapshotError> {
        self.connection.execute("INSERT OR REPLACE INTO database_logins VALUES (?1, ?2)", (encode(server)?, note))?;
        Ok(())
    }

    /// Notes that the run of an open record is about to use these databases. It survives a power cut once
    /// [`Self::unsynced`] is flushed.
    ///
    /// Only a run that `may_write` has changes of its own, and it shares them with any other such run that overlaps it.
    pub fn begin_database_changes(
        &self,
        record: &Record,
        states: &BTreeMap<Database, DatabaseState>,
        may_write: bool,
    ) -> Result<(), SnapshotError> {
        let transaction = self.lock(Durability::Deferred)?;
        let overlap = "UPDATE database_changes SET shared = 1 WHERE database = ?1 AND writing AND record != ?2";
        let insert = "INSERT OR IGNORE INTO database_changes (record, database, before, after, writing, shared, began)
                      VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7)";
        let now = jiff::Timestamp::now().as_microsecond();
        let unknown = encode(&DatabaseState::Unknown)?;
        for (database, state) in states {
            let key = encode(database)?;
            let is_shared = !may_write || self.connection.prepare_cached(overlap)?.execute((&key, record.seq))? > 0;
            self.connection.prepare_cached(insert)?.execute((
                record.seq,
                key,
                encode(state)?,
                &unknown,
                may_write,
                is_shared,
                now,
            ))?;
        }
        Ok(transaction.commit()?)
    }

    /// Notes the state in which the run of an open record has left a database.
    pub fn end_database_change(&self, record: &Record, change: &DatabaseChange) -> Result<(), SnapshotError> {
        let key = encode(&change.database)?;
        // To open an SQLite database may change its files, and undo must be able to tell that it changed nothing else.
        if change.is_empty() && !matches!(change.database, Database::Sqlite(_)) {
            let sql = "DELETE FROM database_changes WHERE record = ?1 AND database = ?2";
            self.connection.prepare_cached(sql)?.execute((record.seq, key))?;
            return Ok(());
        }
        let sql = "INSERT INTO database_changes (record, database, before, after, writing, shared) VALUES (?1, ?2, ?3, ?4, 0, ?5)
                   ON CONFLICT DO UPDATE SET after = ?4, writing = 0, shared = shared OR ?5";
        let row = (record.seq, key, encode(&change.before)?, encode(&change.after)?, change.is_shared);
        self.connection.prepare_cached(sql)?.execute(row)?;
        Ok(())
    }

    /// Returns what a record or a session did to each database that it used.
    pub fn database_changes(&self, record: &Record) -> Result<Vec<DatabaseChange>, SnapshotError> {
        if record.parts.is_empty() {
            let sql = "SELECT database, before, after, shared FROM database_changes WHERE record = ?1 ORDER BY seq";
            return self
                .connection
                .prepare_cached(sql)?
                .query_and_then([record.seq], DatabaseChange::from_row)?
                .collect();
        }
        let mut by_database: BTreeMap<Database, Vec<(Kind, DatabaseChange)>> = BTreeMap::new();
        for part in &record.parts {
            for change in self.database_changes(part)? {
                by_database.entry(change.database.clone()).or_default().push((part.kind, change));
            }
        }
        Ok(by_database.into_values().filter_map(merge).collect())
    }

    /// Returns the databases that the running jobs have used, each with its state when they first did.
    ///
    /// With `since`, only those count that a job first used after that record was opened.
    pub fn databases_of_jobs(&self, since: Option<&Record>) -> Result<Vec<DatabaseChange>, SnapshotError> {
        let sql = "SELECT database, before, after, database_changes.shared FROM records
                   JOIN database_changes ON record = records.seq WHERE open AND kind = 'job' AND began >= ?1";
        let since = since.map_or(0, |record| record.opened);
        self.connection.prepare_cached(sql)?.query_and_then([since], DatabaseChange::from_row)?.collect()
    }

    /// Returns the paths that the running jobs have written.
    pub fn paths_written_by_jobs(&self) -> Result<Vec<PathBuf>, SnapshotError> {
        let mut paths = Vec::new();
        for job in self.records("open AND kind = 'job'", [])? {
            paths.extend(self.logged_rows(&job)?.into_iter().map(|row| row.change.path));
        }
        Ok(paths)
    }

    /// Forgets the newest checkpoints that were last needed before `cutoff`, and returns the files of the others.
    pub(crate) fn latest_checkpoint_files(&self, cutoff: i64) -> Result<Vec<PathBuf>, SnapshotError> {
        self.connection.execute("DELETE FROM latest_checkpoints WHERE time <= ?1", [cutoff])?;
        let mut query = self.connection.prepare("SELECT latest FROM latest_checkpoints")?;
        query
            .query_and_then([], |row| Ok(self.checkpoint_path(&decode_column::<Latest>(row, 0)?.checkpoint)))?
            .collect()
    }

    /// Gives each SQLite database the path that `moved` makes of its own.
    pub(crate) fn move_databases(&self, moved: impl Fn(&Path) -> PathBuf) -> Result<(), SnapshotError> {
        let mut query = self.connection.prepare("SELECT DISTINCT database FROM database_changes")?;
        for database in query.query_and_then([], |row| decode_column(row, 0))?.collect::<Result<Vec<Database>, _>>()? {
            if let Database::Sqlite(path) = &database {
                let keys = [encode(&database)?, encode(&Database::Sqlite(moved(path)))?];
                self.connection.execute("UPDATE database_changes SET database = ?2 WHERE database = ?1", keys)?;
            }
        }
        Ok(())
    }
}

/// Combines what a session's runs and jobs did to one database, oldest first.
fn merge(mut parts: Vec<(Kind, DatabaseChange)>) -> Option<DatabaseChange> {
    if parts.iter().any(|(_, change)| !change.is_empty()) {
        parts.retain(|(_, change)| !change.is_empty());
    }
    // A job's change spans those of the runs beside it. If it begins and ends in states of theirs, it adds nothing.
    let of_runs = parts.iter().filter(|(kind, _)| *kind != Kind::Job);
    let states: Vec<DatabaseState> = of_runs.flat_map(|(_, it)| [it.before.clone(), it.after.clone()]).collect();
    let is_known = |state: &DatabaseState| states.iter().any(|known| known.is_same_as(state));
    parts.retain(|(kind, change)| *kind != Kind::Job || !is_known(&change.before) || !is_known(&change.after));

    let mut changes = parts.into_iter().map(|(_, change)| change);
    let mut whole = changes.next()?;
    for later in changes {
        let follows = later.before.is_same_as(&whole.after) || later.before.is_same_as(&whole.before);
        whole.is_shared |= later.is_shared || !follows;
        whole.after = later.after;
    }
    Some(whole)
}

fn encode(value: &impl Serialize) -> Result<Vec<u8>, SnapshotError> {
    Ok(postcard::to_stdvec(value)?)
}
