//! One way to speak to SQLite and to PostgreSQL. Statements are written once, in the SQL that both read, with `?1`.

mod postgres;
mod sqlite;

use std::path::Path;

use self::postgres::Postgres;
pub use self::postgres::{DatabaseUrl, is_writing};
pub use self::sqlite::{Unsynced, open_database};
use crate::VaultError;

/// Far more than SQLite needs, and few enough for one statement of PostgreSQL's.
const ROWS_COPIED_TOGETHER: usize = 500;

pub struct Database(Backend);

enum Backend {
    Sqlite(rusqlite::Connection),
    Postgres(Postgres),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Durability {
    /// On the disk before the call returns.
    Now,
    /// Survives the process at once, and a power cut from the next durable write on. PostgreSQL always syncs.
    WithNextWrite,
}

#[derive(Debug, Clone, Copy)]
pub enum Cell<'a> {
    Integer(i64),
    /// Or null.
    Text(Option<&'a str>),
    Bytes(&'a [u8]),
}

pub struct Row<'a>(&'a [Cell<'a>]);

/// The cells for a statement's `?1`, `?2` and so on.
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
    pub fn integer(&self, column: usize) -> Result<i64, VaultError> {
        if let Some(Cell::Integer(number)) = self.0.get(column) { Ok(*number) } else { Err(VaultError::Malformed) }
    }

    pub fn text(&self, column: usize) -> Result<&'a str, VaultError> {
        if let Some(Cell::Text(Some(text))) = self.0.get(column) { Ok(text) } else { Err(VaultError::Malformed) }
    }

    pub fn json<T: serde::de::DeserializeOwned>(&self, column: usize) -> Result<T, VaultError> {
        Ok(serde_json::from_str(self.text(column)?)?)
    }

    pub(crate) fn bytes(&self, column: usize) -> Result<&'a [u8], VaultError> {
        if let Some(Cell::Bytes(bytes)) = self.0.get(column) { Ok(bytes) } else { self.text(column).map(str::as_bytes) }
    }
}

impl Database {
    /// The shared database if there is one. Otherwise the file, brought up to the last of `formats`.
    pub fn open(shared: Option<&DatabaseUrl>, file: &Path, formats: &[&str]) -> Result<Self, VaultError> {
        Ok(Self(match shared {
            Some(url) => Backend::Postgres(Postgres::new(url)),
            None => Backend::Sqlite(open_database(file, formats)?),
        }))
    }

    /// Goes on until `visit` says to stop. PostgreSQL sends every row first, so give a long result a limit.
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

    pub fn execute(&self, sql: &str, cells: &[Cell<'_>]) -> Result<(), VaultError> {
        self.each(sql, cells, |_| Ok(true))
    }

    pub fn rows<T>(
        &self,
        sql: &str,
        cells: &[Cell<'_>],
        read: impl Fn(Row<'_>) -> Result<T, VaultError>,
    ) -> Result<Vec<T>, VaultError> {
        let mut all = Vec::new();
        self.each(sql, cells, |row| read(row).map(|it| all.push(it)).map(|()| true)).map(|()| all)
    }

    pub fn row<T>(
        &self,
        sql: &str,
        cells: &[Cell<'_>],
        read: impl Fn(Row<'_>) -> Result<T, VaultError>,
    ) -> Result<Option<T>, VaultError> {
        Ok(self.rows(sql, cells, read)?.into_iter().next())
    }

    pub(crate) fn number(&self, sql: &str, cells: &[Cell<'_>]) -> Result<i64, VaultError> {
        self.row(sql, cells, |row| row.integer(0))?.ok_or(VaultError::Malformed)
    }

    /// Only in a transaction. PostgreSQL gets a table's rows as one statement, with the next query or the commit.
    pub fn insert(&self, table: &'static str, on_conflict: &'static str, cells: &[Cell<'_>]) -> Result<(), VaultError> {
        match &self.0 {
            Backend::Sqlite(_) => self.execute(&insertion(table, on_conflict, cells.len(), 1), cells),
            Backend::Postgres(postgres) => postgres.insert(table, on_conflict, cells),
        }
    }

    /// The changes are stored together or not at all. Writers take turns, in whichever process or on whichever machine.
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

    pub(crate) fn unsynced(&self) -> Option<Unsynced> {
        if let Backend::Sqlite(connection) = &self.0 { Some(Unsynced::of(connection)) } else { None }
    }

    /// From now on, what is deleted from a file is overwritten.
    pub fn leave_no_trace(&self) -> Result<(), VaultError> {
        if self.is_shared() { Ok(()) } else { self.execute("PRAGMA secure_delete = ON", &[]) }
    }

    pub(crate) fn is_shared(&self) -> bool {
        matches!(self.0, Backend::Postgres(_))
    }

    /// Only in a transaction of `other`'s. Rows that it has already are left as they are.
    pub fn copy_to(&self, other: &Self, tables: &[&'static str]) -> Result<(), VaultError> {
        tables.iter().try_for_each(|table| {
            self.each(&format!("SELECT * FROM {table}"), &[], |row| {
                other.insert(table, "ON CONFLICT DO NOTHING", row.0).map(|()| true)
            })
        })
    }
}

fn insertion(table: &str, on_conflict: &str, columns: usize, rows: usize) -> String {
    let row =
        |row: usize| (1..=columns).map(|column| format!("?{}", row * columns + column)).collect::<Vec<_>>().join(", ");
    format!("INSERT INTO {table} VALUES ({}) {on_conflict}", (0..rows).map(row).collect::<Vec<_>>().join("), ("))
}
