//! The SQLite file behind the vault, and its transactions.

use std::cell::Cell;
use std::path::{Path, PathBuf};
use std::time::Duration;

use aforge_core::EncodeError;
use jiff::Timestamp;
use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode, OptionalExtension, Transaction, TransactionBehavior};
use tlog_tiles::{EMPTY_HASH, Hash, record_hash};

use crate::entry::LedgerKey;
use crate::{key_file, rotation};

/// Each format's changes to the one before it.
const FORMATS: [&str; 4] = ["
    CREATE TABLE entries (seq INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, entry TEXT NOT NULL);
    CREATE TABLE spent_grants (nonce TEXT PRIMARY KEY, expires INTEGER NOT NULL) WITHOUT ROWID;
    CREATE TABLE tickets (
        id TEXT PRIMARY KEY, subject TEXT NOT NULL, status TEXT NOT NULL, expires INTEGER NOT NULL, ticket TEXT NOT NULL
    );
    CREATE INDEX tickets_by_subject ON tickets (subject);
    CREATE TABLE marked_sessions (id TEXT PRIMARY KEY, conduct TEXT NOT NULL, expires INTEGER NOT NULL) WITHOUT ROWID;
    CREATE TABLE notes (actor TEXT NOT NULL, id TEXT NOT NULL, content TEXT NOT NULL, time INTEGER NOT NULL, PRIMARY KEY (actor, id));", "
    CREATE TABLE pins (server TEXT NOT NULL, tool TEXT NOT NULL, definition TEXT NOT NULL, PRIMARY KEY (server, tool));
    CREATE TABLE tasks (
        id TEXT PRIMARY KEY, folder TEXT NOT NULL, actor TEXT NOT NULL, is_open INTEGER NOT NULL,
        updated INTEGER NOT NULL, task TEXT NOT NULL
    );
    CREATE INDEX tasks_by_time ON tasks (folder, updated);", "
    CREATE TABLE subtrees (place INTEGER PRIMARY KEY, hash BLOB NOT NULL);
    CREATE TABLE links (about TEXT NOT NULL, seq INTEGER NOT NULL, PRIMARY KEY (about, seq)) WITHOUT ROWID;
    INSERT OR IGNORE INTO links SELECT coalesce(entry ->> 'run', entry ->> 'ticket'), seq FROM entries
        WHERE CASE WHEN json_valid(entry) THEN entry ->> 'kind' NOT IN ('intent', 'decision') END;
    CREATE INDEX tickets_by_status ON tickets (status, expires);
    CREATE TABLE notices (seq INTEGER PRIMARY KEY AUTOINCREMENT, time INTEGER NOT NULL, ticket TEXT NOT NULL, notice TEXT NOT NULL);
    CREATE TABLE channels (id TEXT PRIMARY KEY, progress TEXT NOT NULL);", "
    CREATE TABLE model_calls (model TEXT NOT NULL, time INTEGER NOT NULL);"];
const LOCK_PATIENCE: Duration = Duration::from_secs(60);
const LOCK_RETRY: Duration = Duration::from_millis(2);
/// Each process that opens a database reads its whole write-ahead log, so the log is kept short.
const LONG_LOG_BYTES: u64 = 512 * 1024;

#[derive(Debug, thiserror::Error)]
pub enum VaultError {
    #[error("cannot use {path}: {source}; check that it is writable and that the disk has room")]
    Open { path: PathBuf, source: rusqlite::Error },
    #[error("{path} has format {found}, which is newer than this aforge reads; upgrade aforge")]
    Newer { path: PathBuf, found: u32 },
    #[error("the vault cannot be read or written: {0}; check that it is writable and that the disk has room")]
    Store(#[from] rusqlite::Error),
    #[error("the vault could not be synced to the disk: {0}; check the disk")]
    Sync(std::io::Error),
    #[error("the vault holds a record that cannot be read: {0}; run `aforge vault verify`")]
    Unreadable(#[from] serde_json::Error),
    #[error(transparent)]
    Encode(#[from] EncodeError),
    #[error("the system gave no random bytes for an id: {0}")]
    Random(#[from] getrandom::Error),
    #[error("could not sign with the vault's key: {0}")]
    Sign(String),
    #[error("the ledger's tree cannot be read ({0}); run `aforge vault verify`")]
    Tree(#[from] tlog_tiles::Error),
    #[error("cannot use the key {}: {source}; check that its folder is writable", path.display())]
    KeyFile { path: PathBuf, source: std::io::Error },
    #[error("{} is not a key that this aforge reads; restore it from a backup, or upgrade aforge", .0.display())]
    Key(PathBuf),
    #[error("{} did not sign the ledger's last entry; restore that key from a backup, or move vault.db* aside to start a new ledger", .0.display())]
    OtherKey(PathBuf),
}

impl VaultError {
    pub(crate) fn key_file(path: &Path) -> impl FnOnce(std::io::Error) -> Self {
        move |source| Self::KeyFile { path: path.to_owned(), source }
    }
}

pub struct Vault {
    pub(crate) connection: Connection,
    pub(crate) key: LedgerKey,
    pub(crate) key_path: PathBuf,
}

/// Changes that are stored together or not at all.
pub struct Writer<'a> {
    pub(crate) transaction: Transaction<'a>,
    pub(crate) key: &'a LedgerKey,
    /// One transaction's receipts have neighbouring ids, so that they dirty one page of the index and not one each.
    pub(crate) next_id: Cell<u64>,
    /// The next entry's position, and the hash of the last.
    pub(crate) end: Cell<(i64, Hash)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Durability {
    /// On the disk before the call returns.
    Now,
    /// Survives the process at once, and a power cut from the next durable write on.
    WithNextWrite,
}

impl Vault {
    /// Its key is beside it, with the extension `key`.
    pub fn open(path: &Path) -> Result<Self, VaultError> {
        let key_path = path.with_extension("key");
        let key = LedgerKey::new(key_file::read_or_create(&key_path)?);
        let mut vault = Self { connection: open_database(path, &FORMATS)?, key, key_path };
        if rotation::waiting_key(&vault.key_path).exists() {
            vault.write(Durability::WithNextWrite, |_| Ok::<_, VaultError>(()))?;
        }
        Ok(vault)
    }

    /// Puts on the disk whatever was written [`Durability::WithNextWrite`].
    pub fn sync(&self) -> Result<(), VaultError> {
        // SQLite keeps no lock on this file, so closing it here releases none.
        let log = format!("{}-wal", self.connection.path().unwrap_or_default());
        std::fs::File::open(log).and_then(|log| log.sync_data()).map_err(VaultError::Sync)
    }

    pub fn write<T, E: From<VaultError>>(
        &mut self,
        durability: Durability,
        changes: impl FnOnce(&Writer<'_>) -> Result<T, E>,
    ) -> Result<T, E> {
        let level = if durability == Durability::Now { "FULL" } else { "NORMAL" };
        self.connection.pragma_update(None, "synchronous", level).map_err(VaultError::from)?;
        let transaction =
            self.connection.transaction_with_behavior(TransactionBehavior::Immediate).map_err(VaultError::from)?;
        let end = match last_entry(&transaction).map_err(VaultError::from)? {
            Some((seq, entry)) => {
                if !self.key.is_named_in(&entry) {
                    self.key = rotation::key_in_use(&self.key_path, &entry)?;
                }
                (seq + 1, record_hash(&entry))
            }
            None => (0, EMPTY_HASH),
        };
        let writer = Writer { transaction, key: &self.key, next_id: new_number()?.into(), end: end.into() };
        let result = changes(&writer)?;
        writer.transaction.commit().map_err(VaultError::from)?;
        Ok(result)
    }
}

impl Writer<'_> {
    /// A write that changes nothing.
    pub fn try_the_disk(&self) -> Result<(), VaultError> {
        let trial = "INSERT INTO spent_grants VALUES ('trial', 0); DELETE FROM spent_grants WHERE nonce = 'trial'";
        Ok(self.transaction.execute_batch(trial)?)
    }

    pub fn is_spent(&self, nonce: &str) -> Result<bool, VaultError> {
        Ok(self.transaction.prepare_cached("SELECT 1 FROM spent_grants WHERE nonce = ?1")?.exists([nonce])?)
    }

    /// A nonce is remembered for a day past its grant's expiry, in case the clock steps back.
    pub fn spend(&self, nonce: &str, expires: Timestamp, now: Timestamp) -> Result<(), VaultError> {
        // This reads the whole table, so only one nonce in 256 does it.
        if nonce.ends_with("00") {
            self.transaction.execute("DELETE FROM spent_grants WHERE expires < ?1 - 86400", [now.as_second()])?;
        }
        self.transaction
            .prepare_cached("INSERT INTO spent_grants VALUES (?1, ?2)")?
            .execute((nonce, expires.as_second()))?;
        Ok(())
    }
}

fn last_entry(connection: &Connection) -> rusqlite::Result<Option<(i64, Vec<u8>)>> {
    let mut query = connection.prepare_cached("SELECT seq, entry FROM entries ORDER BY seq DESC LIMIT 1")?;
    query.query_row([], |row| Ok((row.get(0)?, row.get_ref(1)?.as_bytes()?.to_vec()))).optional()
}

/// Opens a database that many short-lived processes share, and brings it up to the last of `formats`.
pub fn open_database(path: &Path, formats: &[&str]) -> Result<Connection, VaultError> {
    let (connection, found) =
        connect(path, formats).map_err(|source| VaultError::Open { path: path.to_owned(), source })?;
    if found as usize > formats.len() {
        return Err(VaultError::Newer { path: path.to_owned(), found });
    }
    Ok(connection)
}

fn connect(path: &Path, formats: &[&str]) -> rusqlite::Result<(Connection, u32)> {
    let mut connection = Connection::open(path)?;
    connection.busy_timeout(LOCK_PATIENCE)?;
    // Folding the log into the database costs several syncs, which no single command should pay.
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    let stored_version =
        |connection: &Connection| connection.pragma_query_value(None, "user_version", |row| row.get(0));
    let found: u32 = stored_version(&connection)?;
    if (found as usize) < formats.len() {
        use_write_ahead_log(&connection)?;
        let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        for (version, changes) in (1..).zip(formats).skip(stored_version(&transaction)? as usize) {
            transaction.execute_batch(changes)?;
            transaction.pragma_update(None, "user_version", version)?;
        }
        transaction.commit()?;
    } else if std::fs::metadata(path.with_extension("db-wal")).is_ok_and(|log| log.len() > LONG_LOG_BYTES) {
        connection.busy_timeout(Duration::ZERO)?;
        // If another process is busy, or the file is read-only, a later one does it.
        let _ = connection.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)");
        connection.busy_timeout(LOCK_PATIENCE)?;
    }
    Ok((connection, found))
}

/// SQLite's busy handler does not cover a change of journal mode, and first runs can race for it.
fn use_write_ahead_log(connection: &Connection) -> rusqlite::Result<()> {
    let started = std::time::Instant::now();
    loop {
        match connection.execute_batch("PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL") {
            Err(error)
                if error.sqlite_error_code() == Some(ErrorCode::DatabaseBusy) && started.elapsed() < LOCK_PATIENCE =>
            {
                std::thread::sleep(LOCK_RETRY);
            }
            result => return result,
        }
    }
}

pub fn new_id() -> Result<String, VaultError> {
    new_number().map(as_id)
}

fn new_number() -> Result<u64, VaultError> {
    Ok(getrandom::u64()?)
}

pub(crate) fn as_id(number: u64) -> String {
    format!("{:014x}", number % (1 << 56))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_older_format_is_brought_up_to_date_and_a_newer_one_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("vault.db");
        open_database(&path, &FORMATS[..1])
            .unwrap()
            .execute_batch(
                r#"INSERT INTO notes VALUES ('a', 'b', 'kept', 0);
                INSERT INTO entries VALUES (0, 'x', 'not JSON'),
                    (1, 'y', '{"id":"y","time":"2026-01-01T00:00:00Z","kind":"approve","ticket":"t","by":"me"}')"#,
            )
            .unwrap();

        let vault = Vault::open(&path).unwrap();
        assert_eq!(vault.receipts_about("t", 9).unwrap()[0].id, "y");
        let mut notes = Vec::new();
        for _ in 0..2 {
            let keep = |moved: Vec<crate::Note>| {
                notes.extend(moved.into_iter().map(|note| note.content));
                Ok::<_, VaultError>(())
            };
            vault.move_notes(keep).unwrap();
        }
        assert_eq!((notes, vault.pins("any").unwrap().len()), (vec!["kept".to_owned()], 0));
        assert!(matches!(open_database(&path, &FORMATS[..1]), Err(VaultError::Newer { found: 4, .. })));
    }
}
