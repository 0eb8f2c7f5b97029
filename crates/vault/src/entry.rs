//! One line of the ledger: a receipt, its place in the chain, and a signature over both.

use aforge_core::{Receipt, canonical_text};
use base64::prelude::{BASE64_STANDARD, Engine};
use ed25519_dalek::{Signer, SigningKey};
use serde::Serialize;
use serde_json::Value;
use signed_note::{Note, Signature};
use tlog_tiles::{Checkpoint, Hash};

use crate::VaultError;

pub(crate) const ENTRY_VERSION: u64 = 1;
/// No checkpoint begins with this line, so an entry's signature cannot pass as a checkpoint's.
const PURPOSE: &str = "aforge entry v1\n";
const ED25519_ALGORITHM: u8 = 1;

/// The key that signs entries and checkpoints. It is not the judge's key.
pub struct LedgerKey {
    secret: SigningKey,
    origin: String,
    public: String,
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
    pub fn new(secret: SigningKey) -> Self {
        let verifying = secret.verifying_key();
        let fingerprint: String = verifying.as_bytes().iter().take(8).map(|byte| format!("{byte:02x}")).collect();
        let origin = format!("aforge/{fingerprint}");
        let public = signed_note::new_ed25519_verifier_key(&origin, &verifying);
        Self { secret, origin, public }
    }

    /// The verifier key, in the C2SP signed-note form.
    pub fn public(&self) -> &str {
        &self.public
    }

    pub(crate) fn seal(&self, seq: i64, prev: Hash, receipt: &Receipt) -> Result<String, VaultError> {
        let mut entry = serde_json::to_value(Unsigned {
            v: ENTRY_VERSION,
            seq,
            prev: prev.to_string(),
            signer: &self.public,
            receipt,
        })?;
        let signature = self.secret.sign(signed_text(&entry)?.as_bytes());
        if let Some(fields) = entry.as_object_mut() {
            fields.insert("signature".to_owned(), BASE64_STANDARD.encode(signature.to_bytes()).into());
        }
        Ok(canonical_text(&entry)?)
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

pub(crate) fn is_signed_by(entry: &Value, signer: &impl signed_note::Verifier) -> bool {
    let mut unsigned = entry.clone();
    let signature = unsigned.as_object_mut().and_then(|fields| fields.remove("signature"));
    let signature = signature.and_then(|text| BASE64_STANDARD.decode(text.as_str()?).ok());
    signature.zip(signed_text(&unsigned).ok()).is_some_and(|(bytes, text)| signer.verify(text.as_bytes(), &bytes))
}

fn signed_text(unsigned: &Value) -> Result<String, VaultError> {
    Ok(format!("{PURPOSE}{}", canonical_text(unsigned)?))
}
