//! Replaces the ledger's key. The old key's last entry names the new one, so whoever knows either can check all.
//!
//! The new key waits in a file of its own until the ledger has taken it up, so a crash at any point loses neither.

use std::path::{Path, PathBuf};

use aforge_core::Event;

use crate::entry::LedgerKey;
use crate::{Durability, Vault, VaultError, key_file};

/// Returns the path at which a new key is kept until the ledger has taken it up.
pub(crate) fn pending_key_path(key_path: &Path) -> PathBuf {
    key_path.with_extension("next-key")
}

impl Vault {
    /// Replaces the ledger's key, erases the old secret key, and returns the new public key.
    pub fn rotate(&mut self, by: &str) -> Result<String, VaultError> {
        let pending_path = pending_key_path(&self.path);
        self.write(Durability::Now, |writer| {
            // The file exists only if an earlier rotation was cut short.
            if let Err(error) = std::fs::remove_file(&pending_path)
                && error.kind() != std::io::ErrorKind::NotFound
            {
                tracing::debug!(%error, "could not remove the key file of an unfinished rotation");
            }
            key_file::create(&pending_path, &writer.key.key_history())?;
            let next = LedgerKey::new(key_file::read(&pending_path)?);
            writer.append(Event::Retire { successor: next.public.clone(), by: by.to_owned() })?;
            writer.append_signed(Event::Rotate { predecessor: writer.key.public.clone(), by: by.to_owned() }, &next)
        })?;
        // Beginning a write moves the new key into place.
        self.write(Durability::WithNextWrite, |writer| Ok(writer.key.public.clone()))
    }
}

/// Loads the key that signed the last entry, and finishes its rotation if need be. Call this with the write lock.
pub(crate) fn key_in_use(key_path: &Path, last_entry: &[u8]) -> Result<LedgerKey, VaultError> {
    if let Some(key) = read_if_signer(key_path, last_entry) {
        tracing::debug!("reloaded the ledger's key after a rotation");
        return Ok(key);
    }
    let pending_path = pending_key_path(key_path);
    let Some(key) = read_if_signer(&pending_path, last_entry) else {
        return Err(VaultError::OtherKey(key_path.to_owned()));
    };
    key_file::replace(key_path, &pending_path)?;
    tracing::debug!("moved the ledger's new key into place");
    Ok(key)
}

/// Reads the key at `path`, if it can be read and `entry` names it as its signer.
fn read_if_signer(path: &Path, entry: &[u8]) -> Option<LedgerKey> {
    let key = match key_file::read(path) {
        Ok(file) => LedgerKey::new(file),
        Err(error) => {
            tracing::debug!(%error, "could not read a key file while looking for the ledger's signer");
            return None;
        }
    };
    key.is_named_in(entry).then_some(key)
}
