//! One line of the ledger: a receipt, its place in the chain, and a signature over both.

use aforge_core::{Canonical, Receipt};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use ed25519_dalek::{Signer, SigningKey, VerifyingKey};
use serde::Serialize;
use serde_json::Value;
use signed_note::{Note, Signature, StandardVerifier, Verifier};
use tlog_tiles::{Checkpoint, Hash};

use crate::VaultError;

pub(crate) const ENTRY_VERSION: u64 = 1;
/// No checkpoint begins with this line, so an entry's signature cannot pass as a checkpoint's.
const PURPOSE: &str = "aforge entry v1\n";
const ED25519_ALGORITHM: u8 = 1;

/// The key that signs entries and checkpoints. It is not the judge's key.
pub(crate) struct LedgerKey {
    secret: SigningKey,
    /// Named after the ledger's first key, so that it outlasts a rotation.
    origin: String,
    /// The verifier key, in the C2SP signed-note form.
    pub public: String,
    earlier: Vec<VerifyingKey>,
}

#[derive(Serialize)]
struct Unsigned<'a> {
    v: u64,
    seq: i64,
    /// The RFC 6962 leaf hash of the whole entry before this one, signature included.
    prev: String,
    signer: &'a str,
    #[serde(flatten)]
    receipt: &'a Receipt,
}

impl LedgerKey {
    pub(crate) fn new((secret, earlier): (SigningKey, Vec<VerifyingKey>)) -> Self {
        let verifying = secret.verifying_key();
        let origin = format!("aforge/{}", fingerprint(earlier.first().unwrap_or(&verifying)));
        let public = signed_note::new_ed25519_verifier_key(&origin, &verifying);
        Self { secret, origin, public, earlier }
    }

    /// Every key that the ledger has had, oldest first.
    pub(crate) fn lineage(&self) -> Vec<VerifyingKey> {
        self.earlier.iter().copied().chain([self.secret.verifying_key()]).collect()
    }

    /// The same as verifier keys, newest first.
    pub(crate) fn publics(&self) -> Vec<String> {
        self.lineage().iter().rev().map(|key| signed_note::new_ed25519_verifier_key(&self.origin, key)).collect()
    }

    pub(crate) fn is_named_in(&self, entry: &[u8]) -> bool {
        memchr::memmem::rfind(entry, format!("\"signer\":\"{}\"", self.public).as_bytes()).is_some()
    }

    pub(crate) fn seal(&self, seq: i64, prev: Hash, receipt: &Receipt) -> Result<String, VaultError> {
        let unsigned = Unsigned { v: ENTRY_VERSION, seq, prev: prev.to_string(), signer: &self.public, receipt };
        let unsigned = Canonical::of(&unsigned)?;
        let signature = self.secret.sign(signed_text(&unsigned).as_bytes());
        Ok(unsigned.with("signature", &BASE64_STANDARD.encode(signature.to_bytes())))
    }

    /// A C2SP checkpoint: the origin, the size and the root hash, as a signed note.
    pub(crate) fn checkpoint(&self, size: u64, root: Hash) -> Result<String, VaultError> {
        let failed = |error: &dyn std::fmt::Display| VaultError::Sign(error.to_string());
        let text = Checkpoint::new(&self.origin, size, root, "").map_err(|error| failed(&error))?.to_bytes();
        let typed_key = [&[ED25519_ALGORITHM], self.secret.verifying_key().as_bytes().as_slice()].concat();
        let id = signed_note::key_id(&self.origin, &typed_key);
        let signature = Signature::new(self.origin.clone(), id, self.secret.sign(&text).to_vec())
            .map_err(|error| failed(&error))?;
        let note = Note::new(&text, &[signature]).map_err(|error| failed(&error))?;
        String::from_utf8(note.to_bytes()).map_err(|error| failed(&error))
    }
}

pub(crate) fn fingerprint(key: &VerifyingKey) -> String {
    hex::encode(key.as_bytes().first_chunk::<8>().unwrap_or(&[0; 8]))
}

pub(crate) fn is_signed_by(entry: &Value, signer: &str) -> bool {
    let check = || {
        let mut unsigned = entry.clone();
        let signature = BASE64_STANDARD.decode(unsigned.as_object_mut()?.remove("signature")?.as_str()?).ok()?;
        Some(
            StandardVerifier::new(signer)
                .ok()?
                .verify(signed_text(&Canonical::of(&unsigned).ok()?).as_bytes(), &signature),
        )
    };
    check() == Some(true)
}

fn signed_text(unsigned: &Canonical) -> String {
    [PURPOSE, unsigned.as_str()].concat()
}
