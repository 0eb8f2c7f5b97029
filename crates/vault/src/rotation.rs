//! Replaces the ledger's key. The old key's last entry names the new one, so whoever knows either can check all.
//!
//! The new key waits in a file of its own until the ledger has taken it up, so a crash at any point loses neither.

use std::path::{Path, PathBuf};

use aforge_core::Event;

use crate::entry::LedgerKey;
use crate::{Durability, Vault, VaultError, key_file};

pub(crate) fn waiting_key(key_path: &Path) -> PathBuf {
    key_path.with_extension("next-key")
}

impl Vault {
    /// Returns the new public key. The old secret key is erased.
    pub fn rotate(&mut self, by: &str) -> Result<String, VaultError> {
        let waiting = waiting_key(&self.path);
        self.write(Durability::Now, |writer| {
            // It is there only if an earlier rotation was cut short.
            let _ = std::fs::remove_file(&waiting);
            key_file::create(&waiting, &writer.key.lineage())?;
            let (next, by) = (LedgerKey::new(key_file::read(&waiting)?), by.to_owned());
            writer.append(Event::Retire { successor: next.public.clone(), by: by.clone() })?;
            writer.append_signed(Event::Rotate { predecessor: writer.key.public.clone(), by }, &next)
        })?;
        self.write(Durability::WithNextWrite, |writer| Ok(writer.key.public.clone()))
    }
}

/// The key that signed the last entry, after another process has rotated. Call this with the vault locked.
pub(crate) fn key_in_use(key_path: &Path, last_entry: &[u8]) -> Result<LedgerKey, VaultError> {
    let named = |path: &Path| key_file::read(path).map(LedgerKey::new).ok().filter(|key| key.is_named_in(last_entry));
    let waiting = waiting_key(key_path);
    match (named(key_path), named(&waiting)) {
        (Some(key), _) => Ok(key),
        (_, Some(key)) => key_file::replace(key_path, &waiting).map(|()| key),
        _ => Err(VaultError::OtherKey(key_path.to_owned())),
    }
}
