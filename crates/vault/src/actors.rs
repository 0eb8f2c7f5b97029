//! The API keys of servers that share a ledger.
//!
//! The keys are read from the ledger's signed entries, so no write to a table makes one.

use std::collections::BTreeMap;

use aforge_core::{Band, Digest, Event};
use serde::{Deserialize, Serialize};

use crate::ledger::{ACTORS, linked_to};
use crate::{Vault, VaultError, cells};

/// A caller who has been given an API key.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct KnownActor {
    pub name: String,
    pub band: Band,
    /// The digest of the API key. The key itself is not stored.
    pub key: Digest,
}

impl Vault {
    /// Returns who made the key that `actor` has now, as the ledger names them.
    pub fn maker_of_key(&self, actor: &str) -> Result<Option<String>, VaultError> {
        let entries = linked_to(&self.database, ACTORS, u32::MAX)?;
        Ok(entries.into_iter().rev().find_map(|entry| match entry.receipt.event {
            Event::Actor { name, by, .. } if name == actor => Some(by),
            _ => None,
        }))
    }

    /// Returns a value that changes whenever [`Self::actors`] does: the number of ledger keys that are known here, and
    /// the position of the last entry about an actor.
    pub fn actors_version(&self) -> Result<(usize, i64), VaultError> {
        let last = "SELECT coalesce(max(seq), -1) FROM links WHERE about = ?1";
        Ok((self.key.key_history().len(), self.database.number(last, cells![ACTORS])?))
    }

    /// Returns the actors whose API keys are in force.
    ///
    /// An entry may be signed by a ledger key that has yet to be copied here. Until then it can only withdraw an API
    /// key.
    pub fn actors(&self) -> Result<Vec<KnownActor>, VaultError> {
        let mut actors = BTreeMap::new();
        for entry in linked_to(&self.database, ACTORS, u32::MAX)? {
            let fields: serde_json::Value = serde_json::from_str(&entry.text)?;
            if fields.get("seq") != Some(&entry.seq.into()) {
                tracing::debug!(seq = entry.seq, "ignored an entry about an actor that is out of place");
                continue;
            }
            let is_signed = entry.is_signed_by(&self.key);
            let Event::Actor { name, band, key, .. } = entry.receipt.event else {
                continue;
            };
            if !is_signed {
                tracing::debug!(seq = entry.seq, "an entry about an actor is not signed by a key that is known here");
                actors.remove(&name);
                continue;
            }
            if let Some(band) = band
                && let Some(key) = key
            {
                actors.insert(name.clone(), KnownActor { name, band, key });
            } else {
                actors.remove(&name);
            }
        }
        Ok(actors.into_values().collect())
    }
}
