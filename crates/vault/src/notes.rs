//! What each actor has asked to have remembered. No actor sees another's.

use jiff::Timestamp;
use serde::Serialize;

use crate::{Vault, VaultError, Writer};

#[derive(Debug, Serialize)]
pub struct Note {
    pub memory_id: String,
    pub content: String,
    pub time: Timestamp,
}

impl Writer<'_> {
    /// With no content, forgets the note. Says whether there was one before.
    pub fn set_note(&self, actor: &str, id: &str, content: Option<&str>, now: Timestamp) -> Result<bool, VaultError> {
        let existed = self.transaction.execute("DELETE FROM notes WHERE actor = ?1 AND id = ?2", (actor, id))? > 0;
        if let Some(content) = content {
            self.transaction
                .execute("INSERT INTO notes VALUES (?1, ?2, ?3, ?4)", (actor, id, content, now.as_second()))?;
        }
        Ok(existed)
    }
}

impl Vault {
    /// Calls `visit` with each of an actor's notes, newest first.
    pub fn each_note(&self, actor: &str, mut visit: impl FnMut(Note)) -> Result<(), VaultError> {
        let mut query =
            self.connection.prepare("SELECT id, content, time FROM notes WHERE actor = ?1 ORDER BY rowid DESC")?;
        let notes = query.query_map([actor], |row| {
            Ok(Note {
                memory_id: row.get(0)?,
                content: row.get(1)?,
                time: Timestamp::from_second(row.get(2)?).unwrap_or_default(),
            })
        })?;
        Ok(notes.into_iter().try_for_each(|note| note.map(&mut visit))?)
    }
}
