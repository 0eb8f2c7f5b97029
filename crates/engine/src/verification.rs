//! Verifies this aforge's own ledger.

use aforge_vault::{Break, Head, VaultError, Verified, Verifier};

use crate::{Engine, EngineError};

/// The reason that a ledger was not verified: either it is broken, or it could not be checked.
#[derive(Debug, thiserror::Error)]
pub enum Unverified {
    #[error(transparent)]
    Broken(#[from] Break),
    #[error(transparent)]
    Engine(#[from] EngineError),
    #[error(transparent)]
    Vault(#[from] VaultError),
}

impl Engine {
    /// Checks every entry of the ledger against `key`, or the vault's own key, and against `checkpoint` if one is
    /// given.
    pub fn verify_vault(&self, key: Option<&str>, checkpoint: Option<Head>) -> Result<Verified, Unverified> {
        let vault = self.vault()?;
        vault.insist_on_own_ledger()?;
        let mut verifier = Verifier::new(key.or(Some(vault.public_key())), checkpoint);
        vault.each_entry(0, |entry| Ok::<_, Unverified>(verifier.feed(entry)?))?;
        let verified = verifier.finish()?;
        vault.check_length()?;
        Ok(verified)
    }
}
