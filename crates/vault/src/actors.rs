//! The API keys of servers that share a ledger. They are read from its signed entries, so no write to a table makes one.

use std::collections::BTreeMap;

use aforge_core::{Band, Digest, Event};
use serde::{Deserialize, Serialize};

use crate::ledger::{ACTORS, linked_to};
use crate::{Vault, VaultError, cells};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct KnownActor {
    pub name: String,
    pub band: Band,
    pub key: Digest,
}

impl Vault {
    /// Grows whenever [`Self::actors`] changes.
    pub fn actors_version(&self) -> Result<i64, VaultError> {
        self.database.number("SELECT coalesce(max(seq), -1) FROM links WHERE about = ?1", cells![ACTORS])
    }

    pub fn actors(&self) -> Result<Vec<KnownActor>, VaultError> {
        let mut actors = BTreeMap::new();
        for entry in linked_to(&self.database, ACTORS, u32::MAX)? {
            let is_in_place =
                serde_json::from_str::<serde_json::Value>(&entry.text)?.get("seq") == Some(&entry.seq.into());
            if let (true, Event::Actor { name, band, key, .. }) =
                (is_in_place && entry.is_signed_by(&self.key), entry.receipt.event)
            {
                actors.insert(name.clone(), band.zip(key).map(|(band, key)| KnownActor { name, band, key }));
            }
        }
        Ok(actors.into_values().flatten().collect())
    }
}
