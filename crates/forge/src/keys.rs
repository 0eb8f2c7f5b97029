//! Signing keys, made on first use.

use std::io::{self, Write};
use std::path::Path;

use ed25519_dalek::{SecretKey, SigningKey};

use crate::ForgeError;

/// A key file is this line, and then the 32 bytes of an Ed25519 secret key.
const HEADER: &[u8] = b"aforge key v1\n";

pub(crate) fn load_or_create(path: &Path) -> Result<SigningKey, ForgeError> {
    if !path.exists() {
        create(path).map_err(ForgeError::state(path))?;
    }
    let bytes = std::fs::read(path).map_err(ForgeError::state(path))?;
    let secret = bytes.strip_prefix(HEADER).and_then(|secret| SecretKey::try_from(secret).ok());
    secret.map(|secret| SigningKey::from_bytes(&secret)).ok_or_else(|| ForgeError::Key(path.to_owned()))
}

/// When first runs race, one key wins and all of them use it.
fn create(path: &Path) -> io::Result<()> {
    let (folder, mut secret) = (path.parent().unwrap_or(path), SecretKey::default());
    getrandom::fill(&mut secret)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(&[HEADER, &secret].concat())?;
    file.as_file().sync_all()?;
    match file.persist_noclobber(path) {
        Err(lost) if lost.error.kind() != io::ErrorKind::AlreadyExists => Err(lost.error),
        _ => std::fs::File::open(folder)?.sync_all(),
    }
}
