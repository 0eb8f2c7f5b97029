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
        let cell = |column| match row.get_ref(column) {
            Ok(ValueRef::Integer(number)) => Cell::Integer(number),
            Ok(ValueRef::Text(bytes)) => str::from_utf8(bytes).map_or(Cell::Bytes(bytes), Cell::from),
            Ok(ValueRef::Blob(bytes)) => Cell::Bytes(bytes),
            _ => Cell::Text(None),
        };
        if !visit(Row(&(0..columns).map(cell).collect::<Vec<_>>()))? {
            break;
        }
    }
    Ok(())
}

pub(super) fn write<T, E: From<VaultError>>(
    connection: &Connection,
    durability: Durability,
    changes: impl FnOnce() -> Result<T, E>,
) -> Result<T, E> {
    let level = if durability == Durability::Now { "FULL" } else { "NORMAL" };
    connection.pragma_update(None, "synchronous", level).map_err(VaultError::from)?;
    let transaction =
        Transaction::new_unchecked(connection, TransactionBehavior::Immediate).map_err(VaultError::from)?;
    let result = changes()?;
    Ok(transaction.commit().map(|()| result).map_err(VaultError::from)?)
}

/// Commits that are in a write-ahead log, and may not yet be on the disk.
pub struct Unsynced(PathBuf);

impl Unsynced {
    pub fn of(connection: &Connection) -> Self {
        Self(format!("{}-wal", connection.path().unwrap_or_default()).into())
    }

    pub fn sync(&self) -> Result<(), VaultError> {
        // SQLite keeps no lock on this file, so closing it here releases none.
        std::fs::File::open(&self.0).and_then(|log| log.sync_data()).map_err(VaultError::Sync)
    }
}

/// Brings it up to the last of `formats`.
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
    connection.busy_timeout(LOCK_TIMEOUT)?;
    // Folding the log into the database costs several syncs, which no single command should pay.
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    let stored_version =
        |connection: &Connection| connection.pragma_query_value(None, "user_version", |row| row.get(0));
    let found: u32 = stored_version(&connection)?;
    // Not only a new file can lack the log: so does a copy by `VACUUM INTO`.
    let has_log = connection.pragma_query_value(None, "journal_mode", |row| Ok(row.get::<_, String>(0)? == "wal"))?;
    if !has_log && found as usize <= formats.len() && !connection.is_readonly(MAIN_DB)? {
        use_write_ahead_log(&connection)?;
    }
    if (found as usize) < formats.len() {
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
        connection.busy_timeout(LOCK_TIMEOUT)?;
    }
    Ok((connection, found))
}

/// SQLite's busy handler does not cover a change of journal mode, and first runs can race for it.
fn use_write_ahead_log(connection: &Connection) -> rusqlite::Result<()> {
    let started = std::time::Instant::now();
    loop {
        // The change commits after its row is returned, and only `pragma` reads on far enough to see that fail.
        let switch = |()| connection.pragma(None, "journal_mode", "WAL", |_| Ok(()));
        match connection.pragma_update(None, "auto_vacuum", "INCREMENTAL").and_then(switch) {
            Err(error)
                if error.sqlite_error_code() == Some(ErrorCode::DatabaseBusy) && started.elapsed() < LOCK_TIMEOUT =>
            {
                std::thread::sleep(LOCK_RETRY);
            }
            result => return result,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_database_that_lacks_its_log_gets_one_and_keeps_its_rows() {
        let (folder, formats) = (tempfile::tempdir().unwrap(), ["CREATE TABLE rows (n); INSERT INTO rows VALUES (1)"]);
        let path = folder.path().join("any.db");
        open_database(&path, &formats).unwrap().pragma(None, "journal_mode", "DELETE", |_| Ok(())).unwrap();
        assert!(!path.with_extension("db-wal").exists());

        let connection = open_database(&path, &formats).unwrap();
        connection.execute_batch("INSERT INTO rows VALUES (2)").unwrap();
        Unsynced::of(&connection).sync().unwrap();
        assert_eq!(connection.query_row("SELECT sum(n) FROM rows", [], |row| row.get(0)), Ok(3));
    }
}
