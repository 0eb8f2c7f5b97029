//! One way to speak to SQLite and to PostgreSQL. Statements are written once, in the SQL that both read, with `?1`.

mod postgres;
mod sqlite;

use std::path::Path;

use self::postgres::Postgres;
pub use self::postgres::{DatabaseUrl, is_writing};
pub use self::sqlite::{Unsynced, open_database};
use crate::VaultError;

/// PostgreSQL gets queued rows once a table has this many, which is few enough for one statement.
const MAX_BATCH_ROWS: usize = 500;

/// A SQLite file or a shared PostgreSQL database, behind one blocking interface.
pub struct Database(Backend);

enum Backend {
    Sqlite(rusqlite::Connection),
    Postgres(Postgres),
}

/// How soon a write must be safe from a power cut.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Durability {
    /// The write is on the disk before the call returns.
    Now,
    /// The write survives the process at once, and a power cut from the next durable write on. PostgreSQL always syncs.
    WithNextWrite,
}

/// One value in a statement's parameters or in a row of its result.
#[derive(Debug, Clone, Copy)]
pub enum Cell<'a> {
    Integer(i64),
    /// `None` stands for SQL's `NULL`.
    Text(Option<&'a str>),
    Bytes(&'a [u8]),
}

/// One row of a result. Reading a column that is missing or has another type gives [`VaultError::Malformed`].
pub struct Row<'a>(&'a [Cell<'a>]);

/// Builds the parameters for a statement's `?1`, `?2` and so on.
#[macro_export]
macro_rules! cells {
    ($($value:expr),* $(,)?) => { &[$($crate::Cell::from($value)),*] };
}

impl From<i64> for Cell<'_> {
    fn from(number: i64) -> Self {
        Self::Integer(number)
    }
}

impl<'a, T: AsRef<str> + ?Sized> From<&'a T> for Cell<'a> {
    fn from(text: &'a T) -> Self {
        Self::Text(Some(text.as_ref()))
    }
}

impl<'a> From<Option<&'a str>> for Cell<'a> {
    fn from(text: Option<&'a str>) -> Self {
        Self::Text(text)
    }
}

impl<'a> Row<'a> {
    /// Reads a column as an integer. Columns are numbered from 0.
    pub fn integer(&self, column: usize) -> Result<i64, VaultError> {
        match self.0.get(column) {
            Some(Cell::Integer(number)) => Ok(*number),
            _ => Err(VaultError::Malformed),
        }
    }

    /// Reads a column as text that is not null.
    pub fn text(&self, column: usize) -> Result<&'a str, VaultError> {
        match self.0.get(column) {
            Some(Cell::Text(Some(text))) => Ok(text),
            _ => Err(VaultError::Malformed),
        }
    }

    /// Parses a text column as JSON.
    pub fn json<T: serde::de::DeserializeOwned>(&self, column: usize) -> Result<T, VaultError> {
        Ok(serde_json::from_str(self.text(column)?)?)
    }

    /// Reads the bytes of a blob or text column.
    pub(crate) fn bytes(&self, column: usize) -> Result<&'a [u8], VaultError> {
        match self.0.get(column) {
            Some(Cell::Bytes(bytes)) => Ok(bytes),
            _ => Ok(self.text(column)?.as_bytes()),
        }
    }
}

impl Database {
    /// Opens the shared database if there is one. Otherwise opens `file`, and migrates it to the last of `formats`.
    pub fn open(shared: Option<&DatabaseUrl>, file: &Path, formats: &[&str]) -> Result<Self, VaultError> {
        let backend = match shared {
            Some(url) => Backend::Postgres(Postgres::new(url)),
            None => Backend::Sqlite(open_database(file, formats)?),
        };
        Ok(Self(backend))
    }

    /// Runs a query and calls `visit` with each row, until `visit` returns `false`.
    ///
    /// PostgreSQL sends every row before the first is visited, so give a long result a limit.
    pub fn each<E: From<VaultError>>(
        &self,
        sql: &str,
        cells: &[Cell<'_>],
        mut visit: impl FnMut(Row<'_>) -> Result<bool, E>,
    ) -> Result<(), E> {
        match &self.0 {
            Backend::Sqlite(connection) => sqlite::each(connection, sql, cells, &mut visit),
            Backend::Postgres(postgres) => postgres.each(sql, cells, &mut visit),
        }
    }

    /// Runs a statement and ignores any rows that it returns.
    pub fn execute(&self, sql: &str, cells: &[Cell<'_>]) -> Result<(), VaultError> {
        self.each(sql, cells, |_| Ok(true))
    }

    /// Runs a query and converts each row with `read`.
    pub fn rows<T>(
        &self,
        sql: &str,
        cells: &[Cell<'_>],
        read: impl Fn(Row<'_>) -> Result<T, VaultError>,
    ) -> Result<Vec<T>, VaultError> {
        let mut values = Vec::new();
        self.each(sql, cells, |row| {
            values.push(read(row)?);
            Ok::<_, VaultError>(true)
        })?;
        Ok(values)
    }

    /// Runs a query to its end and returns its first row, converted with `read`.
    pub fn row<T>(
        &self,
        sql: &str,
        cells: &[Cell<'_>],
        read: impl Fn(Row<'_>) -> Result<T, VaultError>,
    ) -> Result<Option<T>, VaultError> {
        Ok(self.rows(sql, cells, read)?.into_iter().next())
    }

    /// Runs a query that must return a row, and returns the integer in its first column.
    pub(crate) fn number(&self, sql: &str, cells: &[Cell<'_>]) -> Result<i64, VaultError> {
        self.row(sql, cells, |row| row.integer(0))?.ok_or(VaultError::Malformed)
    }

    /// Inserts one row. Call this only inside [`Self::write`].
    ///
    /// PostgreSQL gets a table's rows as one statement, with the next query or the commit, so an error may come only
    /// then.
    pub fn insert(&self, table: &'static str, on_conflict: &'static str, cells: &[Cell<'_>]) -> Result<(), VaultError> {
        match &self.0 {
            Backend::Sqlite(_) => self.execute(&insert_sql(table, on_conflict, cells.len(), 1), cells),
            Backend::Postgres(postgres) => postgres.insert(table, on_conflict, cells),
        }
    }

    /// Runs `changes` in a transaction, which is rolled back if `changes` fails or panics.
    ///
    /// Writers take turns, in whichever process or on whichever machine they are.
    pub fn write<T, E: From<VaultError>>(
        &self,
        durability: Durability,
        changes: impl FnOnce() -> Result<T, E>,
    ) -> Result<T, E> {
        match &self.0 {
            Backend::Sqlite(connection) => sqlite::write(connection, durability, changes),
            Backend::Postgres(postgres) => postgres.write(changes),
        }
    }

    /// Returns a handle that syncs SQLite's write-ahead log, or `None` for PostgreSQL, which syncs every commit.
    pub(crate) fn unsynced(&self) -> Option<Unsynced> {
        match &self.0 {
            Backend::Sqlite(connection) => Some(Unsynced::of(connection)),
            Backend::Postgres(_) => None,
        }
    }

    /// Makes SQLite overwrite whatever this connection deletes from now on. With PostgreSQL this does nothing.
    pub fn leave_no_trace(&self) -> Result<(), VaultError> {
        if self.is_shared() {
            return Ok(());
        }
        self.execute("PRAGMA secure_delete = ON", &[])
    }

    /// Returns whether this is PostgreSQL, which several machines may share.
    pub(crate) fn is_shared(&self) -> bool {
        matches!(self.0, Backend::Postgres(_))
    }

    /// Copies every row of `tables` into `other`, leaving alone the rows that `other` already has. Call this only
    /// inside a transaction on `other`.
    pub fn copy_to(&self, other: &Self, tables: &[&'static str]) -> Result<(), VaultError> {
        for table in tables {
            self.each(&format!("SELECT * FROM {table}"), &[], |row| {
                other.insert(table, "ON CONFLICT DO NOTHING", row.0)?;
                Ok::<_, VaultError>(true)
            })?;
        }
        Ok(())
    }
}

/// Builds an `INSERT` with numbered parameters for `rows` rows of `columns` values each.
fn insert_sql(table: &str, on_conflict: &str, columns: usize, rows: usize) -> String {
    let mut row_lists = Vec::with_capacity(rows);
    for row in 0..rows {
        let parameters: Vec<String> = (1..=columns).map(|column| format!("?{}", row * columns + column)).collect();
        row_lists.push(parameters.join(", "));
    }
    format!("INSERT INTO {table} VALUES ({}) {on_conflict}", row_lists.join("), ("))
}
