//! The tables in PostgreSQL. They have a schema of their own, since some hosts publish `public`.

use super::BEGIN;
use super::connection::{Connection, Statement};
use crate::VaultError;

/// Each element is one format's changes to the format before it. Columns are in the order that the SQLite files have.
const FORMATS: [&str; 1] = [include_str!("format-1.sql")];
const APPEND_ONLY_TABLES: [&str; 2] = ["entries", "links"];
const PLAN_TABLES: [&str; 3] = ["plans", "manifests", "steps"];

fn tables() -> impl Iterator<Item = &'static str> {
    crate::store::TABLES.into_iter().chain(PLAN_TABLES)
}

/// Puts the schema before each table's name in `sql`, since a pooler does not keep a search path.
pub(super) fn qualified(sql: &str) -> String {
    let mut qualified = String::with_capacity(sql.len() + 32);
    for piece in sql.split_inclusive([' ', '\n', ')']) {
        let word = piece.trim_end_matches([' ', '\n', ')']);
        if tables().any(|table| table == word) {
            qualified.push_str("aforge.");
        }
        qualified.push_str(piece);
    }
    qualified
}

/// Returns the database's format, which is 0 if it has no tables yet. A format that is too new is an error.
fn stored_format(connection: &Connection) -> Result<usize, VaultError> {
    if query_number(connection, "SELECT count(to_regclass('aforge.formats'))")? == 0 {
        return Ok(0);
    }
    let found = query_number(connection, "SELECT count(*) FROM aforge.formats")?;
    if let Ok(format) = usize::try_from(found)
        && format <= FORMATS.len()
    {
        return Ok(format);
    }
    Err(VaultError::Newer { path: "the database".into(), found: found.try_into().unwrap_or(u32::MAX) })
}

fn query_number(connection: &Connection, sql: &str) -> Result<i64, VaultError> {
    let rows = connection.send(&[Statement::new(sql)])?;
    let row = rows.first().ok_or(VaultError::Malformed)?;
    row.try_get(0).map_err(|_| VaultError::Malformed)
}

/// Creates or migrates the tables, under the write lock. After an error, do not use the connection again.
pub(super) fn migrate(connection: &Connection) -> Result<(), VaultError> {
    if stored_format(connection)? == FORMATS.len() {
        return Ok(());
    }
    connection.batch(BEGIN)?;
    // Another process may have migrated the tables while this one waited for the lock.
    let applied = stored_format(connection)?;
    for (version, changes) in (1..).zip(FORMATS).skip(applied) {
        let migration = format!("{changes}; INSERT INTO aforge.formats VALUES ({version})");
        connection.batch(&migration).map_err(|cause| VaultError::NotSetUp(Box::new(cause)))?;
    }
    connection.batch("COMMIT")?;
    tracing::debug!(from = applied, to = FORMATS.len(), "migrated the PostgreSQL tables");
    Ok(())
}

/// Lets `role` use every table, but only read and append to those that hold the ledger.
pub(super) fn grant(connection: &Connection, role: &str) -> Result<(), VaultError> {
    let (appended, changed): (Vec<_>, Vec<_>) = tables().partition(|table| APPEND_ONLY_TABLES.contains(table));
    let appended = appended.join(", aforge.");
    let changed = changed.join(", aforge.");
    let role = format!("\"{}\"", role.replace('"', "\"\""));
    connection.batch(&format!(
        "GRANT USAGE ON SCHEMA aforge TO {role}; GRANT SELECT ON aforge.formats TO {role};
        GRANT SELECT, INSERT ON aforge.{appended} TO {role}; GRANT SELECT, INSERT, UPDATE, DELETE ON aforge.{changed} TO {role};
        GRANT USAGE, UPDATE ON ALL SEQUENCES IN SCHEMA aforge TO {role}"
    ))
}
