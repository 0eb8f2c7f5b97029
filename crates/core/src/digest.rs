//! Canonical JSON, and the digests that bind grants and tickets to it.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Debug, thiserror::Error)]
#[error("could not encode a record as JSON: {0}")]
pub struct EncodeError(#[from] serde_json::Error);

/// RFC 8785: the same value always gives the same bytes.
pub fn canonical_json(value: &impl Serialize) -> Result<String, EncodeError> {
    Ok(serde_json_canonicalizer::to_string(value)?)
}

/// A BLAKE3 hash in hexadecimal.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Digest(String);

impl Digest {
    pub fn of_bytes(bytes: &[u8]) -> Self {
        blake3::hash(bytes).into()
    }

    pub fn of_json(value: &impl Serialize) -> Result<Self, EncodeError> {
        Ok(Self::of_bytes(canonical_json(value)?.as_bytes()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl From<blake3::Hash> for Digest {
    fn from(hash: blake3::Hash) -> Self {
        Self(hash.to_hex().to_string())
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
