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
    /// Changes whenever [`Self::actors`] does: the number of ledger keys known here, and the last entry about an actor.
    pub fn actors_version(&self) -> Result<(usize, i64), VaultError> {
        let last = "SELECT coalesce(max(seq), -1) FROM links WHERE about = ?1";
        Ok((self.key.lineage().len(), self.database.number(last, cells![ACTORS])?))
    }

    /// An entry may be signed by a key that has yet to be copied here. Until then it can only take away.
    pub fn actors(&self) -> Result<Vec<KnownActor>, VaultError> {
        let mut actors = BTreeMap::new();
        for entry in linked_to(&self.database, ACTORS, u32::MAX)? {
            let is_in_place =
                serde_json::from_str::<serde_json::Value>(&entry.text)?.get("seq") == Some(&entry.seq.into());
            let is_signed = entry.is_signed_by(&self.key);
            if let (true, Event::Actor { name, band, key, .. }) = (is_in_place, entry.receipt.event) {
                let granted = band.zip(key).filter(|_| is_signed);
                actors.insert(name.clone(), granted.map(|(band, key)| KnownActor { name, band, key }));
            }
        }
        Ok(actors.into_values().flatten().collect())
    }
}
