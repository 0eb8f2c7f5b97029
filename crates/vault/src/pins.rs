//! The definition of each federated tool, as it was first seen or last accepted.

use std::collections::HashMap;

use crate::{Vault, VaultError, Writer, cells};

impl Writer<'_> {
    /// Without `replaces`, a pin that another process has just made stands. Says whether this one was stored.
    pub fn pin(&self, server: &str, tool: &str, definition: &str, replaces: bool) -> Result<bool, VaultError> {
        let on_conflict = if replaces { "UPDATE SET definition = ?3" } else { "NOTHING" };
        let sql =
            format!("INSERT INTO pins VALUES (?1, ?2, ?3) ON CONFLICT (server, tool) DO {on_conflict} RETURNING tool");
        Ok(self.database.row(&sql, cells![server, tool, definition], |_| Ok(()))?.is_some())
    }
}

impl Vault {
    pub fn pins(&self, server: &str) -> Result<HashMap<String, String>, VaultError> {
        let read = |row: crate::Row<'_>| Ok((row.text(0)?.to_owned(), row.text(1)?.to_owned()));
        self.database
            .rows("SELECT tool, definition FROM pins WHERE server = ?1", cells![server], read)
            .map(HashMap::from_iter)
    }
}
