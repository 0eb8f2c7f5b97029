//! Canonical JSON, and the digests that bind grants and tickets to it.

use std::fmt;

use serde::{Deserialize, Serialize, Serializer};
use serde_json::Value;
use serde_json::value::RawValue;

#[derive(Debug, thiserror::Error)]
#[error("could not encode a record as JSON: {0}")]
pub struct EncodeError(#[from] serde_json::Error);

/// RFC 8785: the same value always gives the same bytes.
pub fn canonical_json(value: &impl Serialize) -> Result<String, EncodeError> {
    canonical_text(&serde_json::to_value(value)?)
}

pub fn canonical_text(value: &Value) -> Result<String, EncodeError> {
    Ok(serde_json::to_string(&Canonical(value))?)
}

/// serde_json writes all but keys' order and some numbers canonically, and several times faster than the canonicalizer.
struct Canonical<'a>(&'a Value);

impl Serialize for Canonical<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Value::Array(items) => serializer.collect_seq(items.iter().map(Canonical)),
            Value::Object(fields) => {
                let mut sorted: Vec<_> = fields.iter().map(|(key, value)| (key, Canonical(value))).collect();
                sorted.sort_unstable_by(|(a, _), (b, _)| a.encode_utf16().cmp(b.encode_utf16()));
                serializer.collect_map(sorted)
            }
            Value::Number(number) if number.as_i64().is_none_or(|whole| whole.unsigned_abs() > 1 << 53) => {
                let text = serde_json_canonicalizer::to_string(number).and_then(RawValue::from_string);
                text.map_err(serde::ser::Error::custom)?.serialize(serializer)
            }
            plain => plain.serialize(serializer),
        }
    }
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

#[cfg(test)]
mod tests {
    #[test]
    fn canonical_json_is_what_the_canonicalizer_writes() {
        let text: String = ('\0'..='\u{a0}').chain(['\u{2028}', '😀']).collect();
        let numbers =
            serde_json::json!([0, -1, 1.0, -0.0, 1e21, 1e-7, 0.1, 1u64 << 53, (1u64 << 53) + 1, u64::MAX, i64::MIN]);
        let value =
            serde_json::json!({"b": [{"z": null, "": true}], "😀": numbers, "\u{ff61}": text, "\n": {}, "a": []});
        assert_eq!(super::canonical_json(&value).unwrap(), serde_json_canonicalizer::to_string(&value).unwrap());
    }
}
