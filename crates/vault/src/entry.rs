//! One line of the ledger: a receipt, its place in the chain, and a signature over both.

use aforge_core::{Canonical, Receipt};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use ed25519_dalek::{Signer, SigningKey, VerifyingKey};
use serde::Serialize;
use serde_json::Value;
use signed_note::{Note, Signature, StandardVerifier, Verifier};
use tlog_tiles::{Checkpoint, Hash};

use crate::VaultError;
use crate::key_file::KeyFile;

/// The format of the entries that this release writes and reads.
pub(crate) const ENTRY_VERSION: u64 = 1;
/// No checkpoint begins with this line, so an entry's signature cannot pass as a checkpoint's.
const PURPOSE: &str = "aforge entry v1\n";
const ED25519_ALGORITHM: u8 = 1;

/// The key that signs entries and checkpoints. It is not the judge's key.
pub(crate) struct LedgerKey {
    secret: SigningKey,
    /// The ledger's name. It comes from the ledger's first key, so that it outlasts a rotation.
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
    /// Derives the ledger's name and its verifier key from the contents of a key file.
    pub(crate) fn new(file: KeyFile) -> Self {
        let KeyFile { secret, earlier } = file;
        let verifying = secret.verifying_key();
        let origin = format!("aforge/{}", fingerprint(earlier.first().unwrap_or(&verifying)));
        let public = signed_note::new_ed25519_verifier_key(&origin, &verifying);
        Self { secret, origin, public, earlier }
    }

    /// Returns every public key that the ledger has had, oldest first.
    pub(crate) fn key_history(&self) -> Vec<VerifyingKey> {
        self.earlier.iter().copied().chain([self.secret.verifying_key()]).collect()
    }

    /// Returns every public key that the ledger has had, as signed-note verifier keys, newest first.
    pub(crate) fn verifier_keys(&self) -> Vec<String> {
        self.key_history().iter().rev().map(|key| signed_note::new_ed25519_verifier_key(&self.origin, key)).collect()
    }

    /// Returns whether `entry` names this key as its signer. The signature is not checked.
    pub(crate) fn is_named_in(&self, entry: &[u8]) -> bool {
        memchr::memmem::rfind(entry, format!("\"signer\":\"{}\"", self.public).as_bytes()).is_some()
    }

    /// Returns the signed line for `receipt` at position `seq`, after the entry whose leaf hash is `prev`.
    pub(crate) fn sign_entry(&self, seq: i64, prev: Hash, receipt: &Receipt) -> Result<String, VaultError> {
        let unsigned = Unsigned { v: ENTRY_VERSION, seq, prev: prev.to_string(), signer: &self.public, receipt };
        let unsigned = Canonical::of(&unsigned)?;
        let signature = self.secret.sign(signed_text(&unsigned).as_bytes());
        Ok(unsigned.with("signature", &BASE64_STANDARD.encode(signature.to_bytes())))
    }

    /// Signs a C2SP checkpoint, which is a note that holds the origin, the size and the root hash.
    pub(crate) fn checkpoint(&self, size: u64, root: Hash) -> Result<String, VaultError> {
        let text = Checkpoint::new(&self.origin, size, root, "").map_err(sign_error)?.to_bytes();
        let typed_key = [&[ED25519_ALGORITHM], self.secret.verifying_key().as_bytes().as_slice()].concat();
        let id = signed_note::key_id(&self.origin, &typed_key);
        let signature =
            Signature::new(self.origin.clone(), id, self.secret.sign(&text).to_vec()).map_err(sign_error)?;
        let note = Note::new(&text, &[signature]).map_err(sign_error)?;
        String::from_utf8(note.to_bytes()).map_err(sign_error)
    }
}

fn sign_error(error: impl std::fmt::Display) -> VaultError {
    VaultError::Sign(error.to_string())
}

/// Returns the first eight bytes of a public key, in hexadecimal.
pub(crate) fn fingerprint(key: &VerifyingKey) -> String {
    hex::encode(key.as_bytes().first_chunk::<8>().unwrap_or(&[0; 8]))
}

/// Returns whether `entry` has a valid signature by the verifier key `signer`.
pub(crate) fn is_signed_by(entry: &Value, signer: &str) -> bool {
    let mut unsigned = entry.clone();
    let Some(fields) = unsigned.as_object_mut() else {
        return false;
    };
    let Some(Value::String(encoded)) = fields.remove("signature") else {
        return false;
    };
    let Ok(signature) = BASE64_STANDARD.decode(encoded) else {
        return false;
    };
    let Ok(verifier) = StandardVerifier::new(signer) else {
        return false;
    };
    let Ok(canonical) = Canonical::of(&unsigned) else {
        return false;
    };
    verifier.verify(signed_text(&canonical).as_bytes(), &signature)
}

fn signed_text(unsigned: &Canonical) -> String {
    [PURPOSE, unsigned.as_str()].concat()
}
