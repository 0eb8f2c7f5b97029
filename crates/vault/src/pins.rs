//! The definition of each federated tool, as it was first seen or last accepted.

use std::collections::HashMap;

use crate::{Vault, VaultError, Writer};

impl Writer<'_> {
    /// Without `replaces`, a pin that another process has just made stands. Says whether this one was stored.
    pub fn pin(&self, server: &str, tool: &str, definition: &str, replaces: bool) -> Result<bool, VaultError> {
        let sql = format!("INSERT OR {} INTO pins VALUES (?1, ?2, ?3)", if replaces { "REPLACE" } else { "IGNORE" });
        Ok(self.transaction.prepare_cached(&sql)?.execute((server, tool, definition))? > 0)
    }
}

impl Vault {
    pub fn pins(&self, server: &str) -> Result<HashMap<String, String>, VaultError> {
        let mut query = self.connection.prepare_cached("SELECT tool, definition FROM pins WHERE server = ?1")?;
        Ok(query.query_map([server], |row| Ok((row.get(0)?, row.get(1)?)))?.collect::<Result<_, _>>()?)
    }
}
