//! The sessions that were flagged or stopped, so that restarting the server does not clear them.

use aforge_core::SessionState;
use jiff::Timestamp;

use crate::{Database, Vault, VaultError, Writer, cells};

impl Writer<'_> {
    /// Returns the state that is stored for a session now that no other process can change it.
    pub fn marked_session(&self, id: &str, now: Timestamp) -> Result<Option<SessionState>, VaultError> {
        marked_session(self.database, id, now)
    }

    /// Stores a session's state until `until`, in place of any earlier state, and deletes the marks that have expired.
    pub fn mark_session(
        &self,
        identity: &str,
        state: &SessionState,
        now: Timestamp,
        until: Timestamp,
    ) -> Result<(), VaultError> {
        let delete = "DELETE FROM marked_sessions WHERE expires < ?1 OR id = ?2";
        self.database.execute(delete, cells![now.as_second(), identity])?;
        let json = serde_json::to_string(state)?;
        self.database.insert("marked_sessions", "", cells![identity, &json, until.as_second()])
    }
}

impl Vault {
    /// Returns the state that was stored for a session, unless it has expired.
    pub fn marked_session(&self, id: &str, now: Timestamp) -> Result<Option<SessionState>, VaultError> {
        marked_session(&self.database, id, now)
    }
}

fn marked_session(database: &Database, id: &str, now: Timestamp) -> Result<Option<SessionState>, VaultError> {
    let sql = "SELECT conduct FROM marked_sessions WHERE id = ?1 AND expires >= ?2";
    database.row(sql, cells![id, now.as_second()], |row| row.json(0))
}
