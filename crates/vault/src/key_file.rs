//! Signing keys on the disk, made on first use.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use ed25519_dalek::{SigningKey, VerifyingKey};

use crate::VaultError;

/// After this line come the 32 bytes of an Ed25519 secret key, and then the public keys that it has replaced.
const HEADER: &[u8] = b"aforge key v1\n";

pub fn own_key(path: &Path) -> Result<SigningKey, VaultError> {
    Ok(read_or_create(path)?.0)
}

pub(crate) fn read_or_create(path: &Path) -> Result<(SigningKey, Vec<VerifyingKey>), VaultError> {
    if !path.exists() {
        create(path, &[])?;
    }
    read(path)
}

pub(crate) fn read(path: &Path) -> Result<(SigningKey, Vec<VerifyingKey>), VaultError> {
    let bytes = std::fs::read(path).map_err(VaultError::key_file(path))?;
    let parsed = match bytes.strip_prefix(HEADER).map(<[u8]>::as_chunks) {
        Some(([secret, earlier @ ..], [])) => {
            let earlier: Option<_> = earlier.iter().map(|key| VerifyingKey::from_bytes(key).ok()).collect();
            earlier.map(|earlier| (SigningKey::from_bytes(secret), earlier))
        }
        _ => None,
    };
    parsed.ok_or_else(|| VaultError::Key(path.to_owned()))
}

/// When first runs race, one key wins and all of them use it.
pub(crate) fn create(path: &Path, earlier: &[VerifyingKey]) -> Result<(), VaultError> {
    let mut secret = [0; 32];
    getrandom::fill(&mut secret)?;
    let write = || {
        let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
        file.write_all(&[HEADER, &secret].concat())?;
        earlier.iter().try_for_each(|key| file.write_all(key.as_bytes()))?;
        file.as_file().sync_all()?;
        match file.persist_noclobber(path) {
            Err(lost) if lost.error.kind() != io::ErrorKind::AlreadyExists => Err(lost.error),
            _ => sync_folder_of(path),
        }
    };
    write().map_err(VaultError::key_file(path))
}

pub(crate) fn replace(path: &Path, with: &Path) -> Result<(), VaultError> {
    std::fs::rename(with, path).and_then(|()| sync_folder_of(path)).map_err(VaultError::key_file(path))
}

fn sync_folder_of(path: &Path) -> io::Result<()> {
    File::open(path.parent().unwrap_or(path))?.sync_all()
}
