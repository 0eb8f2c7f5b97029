//! JSON as Python writes it, which is what upstream hashed. Numbers keep the text that they had.

use std::collections::BTreeMap;
use std::fmt::Write;

use serde_json::value::RawValue;

const MAX_DEPTH: usize = 64;

/// The fields of a JSON object, sorted by name.
pub(super) type Fields = BTreeMap<String, Json>;

/// A JSON value that can be written again exactly as Python's `json.dumps` wrote it.
#[derive(Debug, Clone, PartialEq)]
pub(super) enum Json {
    /// A number, `true`, `false` or `null`.
    Literal(String),
    Text(String),
    List(Vec<Json>),
    Object(Fields),
}

impl Json {
    /// Returns JSON's `null`.
    pub(super) fn null() -> Self {
        Self::Literal("null".to_owned())
    }

    /// Parses JSON text. The error is a message for the import's report.
    pub(super) fn parse(text: &str) -> Result<Self, String> {
        Self::read(serde_json::from_str(text).map_err(|error| error.to_string())?, 0)
    }

    fn read(raw: &RawValue, depth: usize) -> Result<Self, String> {
        if depth > MAX_DEPTH {
            return Err(format!("it is nested deeper than the limit of {MAX_DEPTH}"));
        }
        let text = raw.get();
        let describe = |error: serde_json::Error| error.to_string();
        match text.chars().next() {
            Some('"') => serde_json::from_str(text).map(Self::Text).map_err(describe),
            Some('[') => {
                let raw_items: Vec<&RawValue> = serde_json::from_str(text).map_err(describe)?;
                let mut items = Vec::new();
                for item in raw_items {
                    items.push(Self::read(item, depth + 1)?);
                }
                Ok(Self::List(items))
            }
            Some('{') => {
                let raw_fields: BTreeMap<String, &RawValue> = serde_json::from_str(text).map_err(describe)?;
                let mut fields = Fields::new();
                for (name, value) in raw_fields {
                    fields.insert(name, Self::read(value, depth + 1)?);
                }
                Ok(Self::Object(fields))
            }
            _ => Ok(Self::Literal(text.to_owned())),
        }
    }

    /// Returns the text of a string, a number or a boolean.
    pub(super) fn text(&self) -> Option<&str> {
        match self {
            Self::Literal(text) if text == "null" => None,
            Self::Literal(text) | Self::Text(text) => Some(text),
            _ => None,
        }
    }

    /// Writes the value with sorted keys and only ASCII characters. `gap` follows each comma and colon.
    pub(super) fn dumps(&self, gap: &str) -> String {
        let comma = format!(",{gap}");
        match self {
            Self::Literal(text) => text.clone(),
            Self::Text(text) => quoted(text),
            Self::List(items) => {
                format!("[{}]", items.iter().map(|item| item.dumps(gap)).collect::<Vec<_>>().join(&comma))
            }
            Self::Object(fields) => {
                let fields = fields.iter().map(|(name, value)| format!("{}:{gap}{}", quoted(name), value.dumps(gap)));
                format!("{{{}}}", fields.collect::<Vec<_>>().join(&comma))
            }
        }
    }
}

fn quoted(text: &str) -> String {
    let mut ascii = String::new();
    for unit in serde_json::Value::from(text).to_string().encode_utf16() {
        if let Ok(byte) = u8::try_from(unit)
            && byte < 0x7f
        {
            ascii.push(byte.into());
        } else {
            // Writing to a string cannot fail.
            let _ = write!(ascii, "\\u{unit:04x}");
        }
    }
    ascii
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_written_as_python_writes_it() {
        let value = Json::parse("{\"é\": [1.0, 1e-07, null], \"a\": \"/😀\u{7f}\\n\\u001F\", \"B\": {}}").unwrap();
        assert_eq!(value.dumps(""), r#"{"B":{},"a":"/\ud83d\ude00\u007f\n\u001f","\u00e9":[1.0,1e-07,null]}"#);
        assert!(value.dumps(" ").starts_with(r#"{"B": {}, "a": "#));
        assert!(Json::parse(&("[".repeat(70) + &"]".repeat(70))).unwrap_err().contains("limit"));
    }
}
