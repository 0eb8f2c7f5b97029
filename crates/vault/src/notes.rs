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
        let notes = self.database.rows("SELECT actor, id, content, time FROM notes ORDER BY time", &[], |row| {
            let (actor, id, content) = (row.text(0)?.to_owned(), row.text(1)?.to_owned(), row.text(2)?.to_owned());
            Ok(Note { actor, id, content, time: Timestamp::from_second(row.integer(3)?).unwrap_or_default() })
        })?;
        if !notes.is_empty() {
            keep(notes)?;
            self.database.leave_no_trace().and_then(|()| self.database.execute("DELETE FROM notes", &[]))?;
        }
        Ok(())
    }
}
