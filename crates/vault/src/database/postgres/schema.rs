//! The tables in PostgreSQL. They have a schema of their own, since some hosts publish `public`.

use super::BEGIN;
use super::connection::{Connection, Statement};
use crate::VaultError;

/// Each format's changes to the one before it. Columns are in the order that the SQLite files have.
const FORMATS: [&str; 1] = [include_str!("format-1.sql")];
const APPENDED: [&str; 2] = ["entries", "links"];
const OF_PLANS: [&str; 3] = ["plans", "manifests", "steps"];

fn tables() -> impl Iterator<Item = &'static str> {
    crate::store::TABLES.into_iter().chain(OF_PLANS)
}

/// A pooler does not keep a search path, so each table is named with its schema.
pub(super) fn qualified(sql: &str) -> String {
    let mut whole = String::with_capacity(sql.len() + 32);
    for piece in sql.split_inclusive([' ', '\n', ')']) {
        let word = piece.trim_end_matches([' ', '\n', ')']);
        whole += if tables().any(|table| table == word) { "aforge." } else { "" };
        whole += piece;
    }
    whole
}

fn stored_format(connection: &Connection) -> Result<usize, VaultError> {
    let number = |sql: &str| {
        let rows = connection.send(&[Statement::new(sql)])?;
        rows.first().and_then(|row| row.try_get::<_, i64>(0).ok()).ok_or(VaultError::Malformed)
    };
    let found = match number("SELECT count(to_regclass('aforge.formats'))")? {
        0 => 0,
        _ => number("SELECT count(*) FROM aforge.formats")?,
    };
    match usize::try_from(found) {
        Ok(found) if found <= FORMATS.len() => Ok(found),
        _ => Err(VaultError::Newer { path: "the database".into(), found: found.try_into().unwrap_or(u32::MAX) }),
    }
}

pub(super) fn bring_up_to_date(connection: &Connection) -> Result<(), VaultError> {
    if stored_format(connection)? == FORMATS.len() {
        return Ok(());
    }
    connection.batch(BEGIN)?;
    for (version, changes) in (1..).zip(FORMATS).skip(stored_format(connection)?) {
        let noted = format!("{changes}; INSERT INTO aforge.formats VALUES ({version})");
        connection.batch(&noted).map_err(|cause| VaultError::NotSetUp(Box::new(cause)))?;
    }
    connection.batch("COMMIT")
}

pub(super) fn grant(connection: &Connection, role: &str) -> Result<(), VaultError> {
    let (appended, changed): (Vec<_>, Vec<_>) = tables().partition(|table| APPENDED.contains(table));
    let [appended, changed] = [appended, changed].map(|tables| tables.join(", aforge."));
    let role = format!("\"{}\"", role.replace('"', "\"\""));
    connection.batch(&format!(
        "GRANT USAGE ON SCHEMA aforge TO {role}; GRANT SELECT ON aforge.formats TO {role};
        GRANT SELECT, INSERT ON aforge.{appended} TO {role}; GRANT SELECT, INSERT, UPDATE, DELETE ON aforge.{changed} TO {role};
        GRANT USAGE, UPDATE ON ALL SEQUENCES IN SCHEMA aforge TO {role}"
    ))
}
