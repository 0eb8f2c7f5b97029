//! Notes from a vault of format 3 or less. They are read once, and move to the memory.

use jiff::Timestamp;

use crate::{Vault, VaultError};

pub struct Note {
    pub actor: String,
    pub id: String,
    pub content: String,
    pub time: Timestamp,
}

impl Vault {
    /// The notes go from here once `keep` has stored them.
    pub fn move_notes<E: From<VaultError>>(&self, keep: impl FnOnce(Vec<Note>) -> Result<(), E>) -> Result<(), E> {
        let read = || -> rusqlite::Result<Vec<Note>> {
            let mut query = self.connection.prepare("SELECT actor, id, content, time FROM notes ORDER BY rowid")?;
            let notes = query.query_map([], |row| {
                let time = Timestamp::from_second(row.get(3)?).unwrap_or_default();
                Ok(Note { actor: row.get(0)?, id: row.get(1)?, content: row.get(2)?, time })
            })?;
            notes.collect()
        };
        let notes = read().map_err(VaultError::from)?;
        if !notes.is_empty() {
            keep(notes)?;
            self.connection.execute_batch("PRAGMA secure_delete = ON; DELETE FROM notes").map_err(VaultError::from)?;
        }
        Ok(())
    }
}
