//! Notes from a vault of format 3 or less. They are read once, and move to the memory.

use jiff::Timestamp;

use crate::{Vault, VaultError};

/// A note that an older release stored in the vault.
pub struct Note {
    pub actor: String,
    pub id: String,
    pub content: String,
    pub time: Timestamp,
}

impl Vault {
    /// Passes any old notes to `keep`, and erases them from the vault once `keep` has stored them.
    pub fn move_notes<E: From<VaultError>>(&self, keep: impl FnOnce(Vec<Note>) -> Result<(), E>) -> Result<(), E> {
        let notes = self.database.rows("SELECT actor, id, content, time FROM notes ORDER BY time", &[], |row| {
            Ok(Note {
                actor: row.text(0)?.to_owned(),
                id: row.text(1)?.to_owned(),
                content: row.text(2)?.to_owned(),
                time: Timestamp::from_second(row.integer(3)?).unwrap_or_default(),
            })
        })?;
        if notes.is_empty() {
            return Ok(());
        }
        keep(notes)?;
        self.database.leave_no_trace()?;
        self.database.execute("DELETE FROM notes", &[])?;
        Ok(())
    }
}
