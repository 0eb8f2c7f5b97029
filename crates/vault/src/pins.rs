//! The definition of each federated tool, as it was first seen or last accepted.

use std::collections::HashMap;

use crate::{Vault, VaultError, Writer, cells};

impl Writer<'_> {
    /// Stores a tool's definition, and returns whether it was stored. Unless `replaces` is set, an existing pin stands,
    /// such as one that another process has just made.
    pub fn pin(&self, server: &str, tool: &str, definition: &str, replaces: bool) -> Result<bool, VaultError> {
        let on_conflict = if replaces { "UPDATE SET definition = ?3" } else { "NOTHING" };
        let sql =
            format!("INSERT INTO pins VALUES (?1, ?2, ?3) ON CONFLICT (server, tool) DO {on_conflict} RETURNING tool");
        Ok(self.database.row(&sql, cells![server, tool, definition], |_| Ok(()))?.is_some())
    }
}

impl Vault {
    /// Returns the pinned definition of each of a server's tools, by the tool's name.
    pub fn pins(&self, server: &str) -> Result<HashMap<String, String>, VaultError> {
        let sql = "SELECT tool, definition FROM pins WHERE server = ?1";
        let pins =
            self.database.rows(sql, cells![server], |row| Ok((row.text(0)?.to_owned(), row.text(1)?.to_owned())))?;
        Ok(HashMap::from_iter(pins))
    }
}
