//! Verifies this aforge's own ledger.

use aforge_vault::{Break, Head, VaultError, Verified, Verifier};

use crate::{Engine, EngineError};

/// A broken ledger is an answer, not a failure to answer.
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
    pub fn verify_vault(&self, key: Option<&str>, checkpoint: Option<Head>) -> Result<Verified, Unverified> {
        let vault = self.vault()?;
        vault.insist_on_own_ledger()?;
        let mut verifier = Verifier::new(key.or(Some(vault.public_key())), checkpoint);
        vault.each_entry(0, |entry| Ok::<_, Unverified>(verifier.feed(entry)?))?;
        Ok(verifier.finish()?)
    }
}
