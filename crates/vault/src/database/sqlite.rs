//! A SQLite file that many short-lived processes share.

use std::path::{Path, PathBuf};
use std::time::Duration;

use rusqlite::config::DbConfig;
use rusqlite::types::ValueRef;
use rusqlite::{Connection, ErrorCode, MAIN_DB, ToSql, Transaction, TransactionBehavior};

use super::{Cell, Durability, Row};
use crate::VaultError;

const LOCK_TIMEOUT: Duration = Duration::from_secs(60);
const LOCK_RETRY: Duration = Duration::from_millis(2);
/// Each process that opens a database reads its whole write-ahead log, so the log is kept short.
const LONG_LOG_BYTES: u64 = 512 * 1024;

fn bindable<'a>(cell: &'a Cell<'_>) -> &'a dyn ToSql {
    match cell {
        Cell::Integer(number) => number,
        Cell::Text(text) => text,
        Cell::Bytes(bytes) => bytes,
    }
}

/// Runs a query and calls `visit` with each row, until `visit` returns `false`.
pub(super) fn each<E: From<VaultError>>(
    connection: &Connection,
    sql: &str,
    cells: &[Cell<'_>],
    visit: &mut dyn FnMut(Row<'_>) -> Result<bool, E>,
) -> Result<(), E> {
    let mut statement = connection.prepare_cached(sql).map_err(VaultError::from)?;
    let columns = statement.column_count();
    let mut rows = statement.query(rusqlite::params_from_iter(cells.iter().map(bindable))).map_err(VaultError::from)?;
    while let Some(row) = rows.next().map_err(VaultError::from)? {
        let row_cells: Vec<Cell<'_>> = (0..columns).map(|column| read_cell(row, column)).collect();
        if !visit(Row(&row_cells))? {
            break;
        }
    }
    Ok(())
}

fn read_cell<'a>(row: &'a rusqlite::Row<'_>, column: usize) -> Cell<'a> {
    match row.get_ref(column) {
        Ok(ValueRef::Integer(number)) => Cell::Integer(number),
        Ok(ValueRef::Text(bytes)) => match str::from_utf8(bytes) {
            Ok(text) => Cell::from(text),
            Err(_) => Cell::Bytes(bytes),
        },
        Ok(ValueRef::Blob(bytes)) => Cell::Bytes(bytes),
        _ => Cell::Text(None),
    }
}

/// Runs `changes` in a transaction that holds the file's write lock.
pub(super) fn write<T, E: From<VaultError>>(
    connection: &Connection,
    durability: Durability,
    changes: impl FnOnce() -> Result<T, E>,
) -> Result<T, E> {
    let level = match durability {
        Durability::Now => "FULL",
        Durability::WithNextWrite => "NORMAL",
    };
    connection.pragma_update(None, "synchronous", level).map_err(VaultError::from)?;
    // Dropping the transaction rolls it back, so an error or a panic in `changes` stores nothing.
    let transaction = match Transaction::new_unchecked(connection, TransactionBehavior::Immediate) {
        Ok(transaction) => transaction,
        Err(error) => {
            tracing::debug!(path = connection.path(), %error, "could not take SQLite's write lock");
            return Err(VaultError::from(error).into());
        }
    };
    let result = changes()?;
    transaction.commit().map_err(VaultError::from)?;
    Ok(result)
}

/// A handle on a write-ahead log, whose commits may not yet be on the disk.
pub struct Unsynced {
    log: PathBuf,
    /// For the ledger, its length when this handle was made.
    pub(crate) length: Option<crate::length::Length>,
}

impl Unsynced {
    /// Returns the handle for the write-ahead log of `connection`.
    pub fn of(connection: &Connection) -> Self {
        Self { log: format!("{}-wal", connection.path().unwrap_or_default()).into(), length: None }
    }

    /// Puts every commit that is in the log on the disk.
    pub fn sync(&self) -> Result<(), VaultError> {
        // SQLite keeps no lock on this file, so closing it here releases none.
        let log = std::fs::File::open(&self.log).map_err(VaultError::Sync)?;
        log.sync_data().map_err(VaultError::Sync)?;
        self.length.iter().for_each(crate::length::Length::note);
        Ok(())
    }
}

/// Opens or creates a SQLite file, and migrates it to the last of `formats`.
///
/// Each of `formats` is the SQL that changes the format before it. A file with a newer format is refused.
pub fn open_database(path: &Path, formats: &[&str]) -> Result<Connection, VaultError> {
    let (connection, found) =
        connect(path, formats).map_err(|source| VaultError::Open { path: path.to_owned(), source })?;
    if found as usize > formats.len() {
        return Err(VaultError::Newer { path: path.to_owned(), found });
    }
    tracing::debug!(path = %path.display(), format = formats.len(), "opened a SQLite database");
    Ok(connection)
}

/// Returns the connection, and the format that the file had before any migration.
fn connect(path: &Path, formats: &[&str]) -> rusqlite::Result<(Connection, u32)> {
    let mut connection = Connection::open(path)?;
    connection.busy_timeout(LOCK_TIMEOUT)?;
    // Folding the log into the database costs several syncs, which no single command should pay.
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    let found = stored_format(&connection)?;
    // Not only a new file can lack the log: so does a copy by `VACUUM INTO`.
    let journal_mode: String = connection.pragma_query_value(None, "journal_mode", |row| row.get(0))?;
    if journal_mode != "wal" && found as usize <= formats.len() && !connection.is_readonly(MAIN_DB)? {
        use_write_ahead_log(&connection)?;
    }
    if (found as usize) < formats.len() {
        migrate(&mut connection, formats)?;
        tracing::debug!(path = %path.display(), from = found, to = formats.len(), "migrated a SQLite database");
    } else if has_long_log(path) {
        truncate_log(&connection)?;
    }
    Ok((connection, found))
}

fn stored_format(connection: &Connection) -> rusqlite::Result<u32> {
    connection.pragma_query_value(None, "user_version", |row| row.get(0))
}

fn migrate(connection: &mut Connection, formats: &[&str]) -> rusqlite::Result<()> {
    let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
    // Another process may have migrated the file while this one waited for the lock.
    let applied = stored_format(&transaction)? as usize;
    for (version, changes) in (1..).zip(formats).skip(applied) {
        transaction.execute_batch(changes)?;
        transaction.pragma_update(None, "user_version", version)?;
    }
    transaction.commit()
}

fn has_long_log(path: &Path) -> bool {
    std::fs::metadata(path.with_extension("db-wal")).is_ok_and(|log| log.len() > LONG_LOG_BYTES)
}

/// Folds the write-ahead log into the database. If another process is busy, or the file is read-only, a later process
/// does it.
fn truncate_log(connection: &Connection) -> rusqlite::Result<()> {
    connection.busy_timeout(Duration::ZERO)?;
    if let Err(error) = connection.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)") {
        tracing::debug!(path = connection.path(), %error, "could not shorten the write-ahead log");
    }
    connection.busy_timeout(LOCK_TIMEOUT)
}

/// SQLite's busy handler does not cover a change of journal mode, and first runs can race for it.
fn use_write_ahead_log(connection: &Connection) -> rusqlite::Result<()> {
    let started = std::time::Instant::now();
    loop {
        let Err(error) = switch_journal_mode(connection) else {
            return Ok(());
        };
        let is_busy = error.sqlite_error_code() == Some(ErrorCode::DatabaseBusy);
        if !is_busy || started.elapsed() >= LOCK_TIMEOUT {
            tracing::debug!(path = connection.path(), %error, "could not switch to a write-ahead log");
            return Err(error);
        }
        std::thread::sleep(LOCK_RETRY);
    }
}

fn switch_journal_mode(connection: &Connection) -> rusqlite::Result<()> {
    connection.pragma_update(None, "auto_vacuum", "INCREMENTAL")?;
    // The change commits after its row is returned, and only `pragma` reads on far enough to see that fail.
    connection.pragma(None, "journal_mode", "WAL", |_| Ok(()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_database_that_lacks_its_log_gets_one_and_keeps_its_rows() {
        let folder = tempfile::tempdir().unwrap();
        let formats = ["CREATE TABLE rows (n); INSERT INTO rows VALUES (1)"];
        let path = folder.path().join("any.db");
        open_database(&path, &formats).unwrap().pragma(None, "journal_mode", "DELETE", |_| Ok(())).unwrap();
        assert!(!path.with_extension("db-wal").exists());

        let connection = open_database(&path, &formats).unwrap();
        connection.execute_batch("INSERT INTO rows VALUES (2)").unwrap();
        Unsynced::of(&connection).sync().unwrap();
        assert_eq!(connection.query_row("SELECT sum(n) FROM rows", [], |row| row.get(0)), Ok(3));
    }
}
