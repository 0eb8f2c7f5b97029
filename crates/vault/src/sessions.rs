//! The sessions that were flagged or stopped, so that restarting the server does not clear them.

use aforge_core::Conduct;
use jiff::Timestamp;
use rusqlite::OptionalExtension;

use crate::{Vault, VaultError, Writer};

impl Writer<'_> {
    pub fn mark_session(
        &self,
        id: &str,
        conduct: &Conduct,
        (now, expires): (Timestamp, Timestamp),
    ) -> Result<(), VaultError> {
        self.transaction.execute("DELETE FROM marked_sessions WHERE expires < ?1", [now.as_second()])?;
        let row = (id, serde_json::to_string(conduct)?, expires.as_second());
        Ok(self.transaction.execute("INSERT OR REPLACE INTO marked_sessions VALUES (?1, ?2, ?3)", row).map(drop)?)
    }
}

impl Vault {
    pub fn marked_session(&self, id: &str, now: Timestamp) -> Result<Option<Conduct>, VaultError> {
        let mut query =
            self.connection.prepare_cached("SELECT conduct FROM marked_sessions WHERE id = ?1 AND expires >= ?2")?;
        let stored: Option<String> = query.query_row((id, now.as_second()), |row| row.get(0)).optional()?;
        Ok(stored.map(|json| serde_json::from_str(&json)).transpose()?)
    }
}
