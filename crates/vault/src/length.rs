//! Keeps the ledger's length in a file beside it, so that a ledger which has lost its newest entries shows.
//!
//! That happens when `vault.db` is copied or restored without its log. Only entries that are on the disk are counted, so a
//! power cut raises no alarm. Whoever can write both files can hide a cut, which only a checkpoint elsewhere shows.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crate::{Vault, VaultError};

/// The file that holds the length, or that holds the length which the ledger had before it was found to be shorter.
const LENGTH_EXTENSION: &str = "length";
const LOSS_EXTENSION: &str = "lost";

/// A length that may be noted once the ledger has been synced.
pub(crate) struct Length {
    pub vault: PathBuf,
    pub entries: i64,
}

impl Length {
    /// A length that is not noted, or is overwritten by an older one, only makes the check weaker.
    pub(crate) fn note(&self) {
        let file =
            File::options().write(true).create(true).truncate(false).open(self.vault.with_extension(LENGTH_EXTENSION));
        let _ = file.and_then(|file| file.write_all_at(format!("{:20}\n", self.entries).as_bytes(), 0));
    }
}

fn number_in(path: &Path) -> Option<i64> {
    std::fs::read_to_string(path).ok()?.trim().parse().ok()
}

/// Sets the noted length aside if the ledger is shorter, so that new entries do not hide the loss. Call this with the
/// write lock.
pub(crate) fn remember_any_loss(vault: &Path, entries: i64) {
    let noted = vault.with_extension(LENGTH_EXTENSION);
    if number_in(&noted).is_some_and(|noted| noted > entries) {
        // If this fails, the next write tries again.
        let _ = std::fs::rename(noted, vault.with_extension(LOSS_EXTENSION));
    }
}

/// Returns the loss that has been found in the ledger at `vault`, if any has. This does not open the ledger.
pub fn known_loss(vault: &Path) -> Option<VaultError> {
    let note = vault.with_extension(LOSS_EXTENSION);
    Some(VaultError::Shortened { had: number_in(&note)?, note })
}

impl Vault {
    /// Fails if the ledger has ever been found shorter than it was.
    pub fn check_length(&self) -> Result<(), VaultError> {
        if self.database.is_shared() {
            return Ok(());
        }
        if let Some(loss) = known_loss(&self.path) {
            return Err(loss);
        }
        let length = self.path.with_extension(LENGTH_EXTENSION);
        match number_in(&length) {
            Some(had) if had > self.size()? => Err(VaultError::Shortened { had, note: length }),
            _ => Ok(()),
        }
    }
}
