//! Signing keys on the disk, made on first use.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use ed25519_dalek::{SigningKey, VerifyingKey};

use crate::VaultError;

/// After this line come the 32 bytes of an Ed25519 secret key, and then the public keys that it has replaced.
const HEADER: &[u8] = b"aforge key v1\n";

/// The contents of a key file.
pub(crate) struct KeyFile {
    pub secret: SigningKey,
    /// The public keys that this key has replaced, oldest first.
    pub earlier: Vec<VerifyingKey>,
}

/// Reads the signing key at `path`, after generating one if there is no such file.
pub fn own_key(path: &Path) -> Result<SigningKey, VaultError> {
    Ok(read_or_create(path)?.secret)
}

/// Reads the key file at `path`, after generating one if there is no such file.
pub(crate) fn read_or_create(path: &Path) -> Result<KeyFile, VaultError> {
    if !path.exists() {
        create(path, &[])?;
    }
    read(path)
}

/// Reads the key file at `path`, which must exist.
pub(crate) fn read(path: &Path) -> Result<KeyFile, VaultError> {
    let bytes = std::fs::read(path).map_err(VaultError::key_file(path))?;
    parse(&bytes).ok_or_else(|| VaultError::Key(path.to_owned()))
}

fn parse(bytes: &[u8]) -> Option<KeyFile> {
    let (keys, remainder) = bytes.strip_prefix(HEADER)?.as_chunks();
    if !remainder.is_empty() {
        return None;
    }
    let (secret, public_keys) = keys.split_first()?;
    let mut earlier = Vec::new();
    for key in public_keys {
        earlier.push(VerifyingKey::from_bytes(key).ok()?);
    }
    Some(KeyFile { secret: SigningKey::from_bytes(secret), earlier })
}

/// Generates a key at `path`, unless a file is already there. When first runs race, one key wins and all of them use
/// it.
pub(crate) fn create(path: &Path, earlier: &[VerifyingKey]) -> Result<(), VaultError> {
    let mut secret = [0; 32];
    getrandom::fill(&mut secret)?;
    write_new(path, &secret, earlier).map_err(VaultError::key_file(path))
}

fn write_new(path: &Path, secret: &[u8], earlier: &[VerifyingKey]) -> io::Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    file.write_all(&[HEADER, secret].concat())?;
    for key in earlier {
        file.write_all(key.as_bytes())?;
    }
    file.as_file().sync_all()?;
    if let Err(failure) = file.persist_noclobber(path)
        && failure.error.kind() != io::ErrorKind::AlreadyExists
    {
        return Err(failure.error);
    }
    sync_folder_of(path)
}

/// Renames the key file `with` to `path`, and syncs the folder.
pub(crate) fn replace(path: &Path, with: &Path) -> Result<(), VaultError> {
    std::fs::rename(with, path).map_err(VaultError::key_file(path))?;
    sync_folder_of(path).map_err(VaultError::key_file(path))
}

fn sync_folder_of(path: &Path) -> io::Result<()> {
    File::open(path.parent().unwrap_or(path))?.sync_all()
}
