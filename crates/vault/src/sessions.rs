//! The sessions that were flagged or stopped, so that restarting the server does not clear them.

use aforge_core::SessionState;
use jiff::Timestamp;

use crate::{Vault, VaultError, Writer, cells};

impl Writer<'_> {
    pub fn mark_session(
        &self,
        id: &str,
        conduct: &SessionState,
        (now, expires): (Timestamp, Timestamp),
    ) -> Result<(), VaultError> {
        self.database
            .execute("DELETE FROM marked_sessions WHERE expires < ?1 OR id = ?2", cells![now.as_second(), id])?;
        self.database.insert("marked_sessions", "", cells![id, &serde_json::to_string(conduct)?, expires.as_second()])
    }
}

impl Vault {
    pub fn marked_session(&self, id: &str, now: Timestamp) -> Result<Option<SessionState>, VaultError> {
        let sql = "SELECT conduct FROM marked_sessions WHERE id = ?1 AND expires >= ?2";
        self.database.row(sql, cells![id, now.as_second()], |row| row.json(0))
    }
}
