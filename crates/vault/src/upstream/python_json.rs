//! JSON as Python writes it, which is what upstream hashed. Numbers keep the text that they had.

use std::collections::BTreeMap;
use std::fmt::Write;

use serde_json::value::RawValue;

const DEEPEST: usize = 64;

pub(super) type Fields = BTreeMap<String, Json>;

#[derive(Debug, Clone, PartialEq)]
pub(super) enum Json {
    /// A number, `true`, `false` or `null`.
    Literal(String),
    Text(String),
    List(Vec<Json>),
    Object(Fields),
}

impl Json {
    pub(super) fn null() -> Self {
        Self::Literal("null".to_owned())
    }

    pub(super) fn parse(text: &str) -> Result<Self, String> {
        Self::read(serde_json::from_str(text).map_err(|error| error.to_string())?, 0)
    }

    fn read(raw: &RawValue, depth: usize) -> Result<Self, String> {
        let (text, failed) = (raw.get(), |error: serde_json::Error| error.to_string());
        match text.chars().next() {
            _ if depth > DEEPEST => Err(format!("it is nested deeper than the limit of {DEEPEST}")),
            Some('"') => serde_json::from_str(text).map(Self::Text).map_err(failed),
            Some('[') => {
                let items: Vec<&RawValue> = serde_json::from_str(text).map_err(failed)?;
                items.into_iter().map(|item| Self::read(item, depth + 1)).collect::<Result<_, _>>().map(Self::List)
            }
            Some('{') => {
                let fields: BTreeMap<String, &RawValue> = serde_json::from_str(text).map_err(failed)?;
                let fields = fields.into_iter().map(|(name, value)| Ok((name, Self::read(value, depth + 1)?)));
                fields.collect::<Result<_, _>>().map(Self::Object)
            }
            _ => Ok(Self::Literal(text.to_owned())),
        }
    }

    /// A string's or a literal's text.
    pub(super) fn text(&self) -> Option<&str> {
        match self {
            Self::Literal(text) if text == "null" => None,
            Self::Literal(text) | Self::Text(text) => Some(text),
            _ => None,
        }
    }

    /// With sorted keys, and only ASCII. `gap` follows each comma and colon.
    pub(super) fn dumped(&self, gap: &str) -> String {
        let comma = format!(",{gap}");
        match self {
            Self::Literal(text) => text.clone(),
            Self::Text(text) => quoted(text),
            Self::List(items) => {
                format!("[{}]", items.iter().map(|item| item.dumped(gap)).collect::<Vec<_>>().join(&comma))
            }
            Self::Object(fields) => {
                let fields = fields.iter().map(|(name, value)| format!("{}:{gap}{}", quoted(name), value.dumped(gap)));
                format!("{{{}}}", fields.collect::<Vec<_>>().join(&comma))
            }
        }
    }
}

fn quoted(text: &str) -> String {
    serde_json::Value::from(text).to_string().encode_utf16().fold(String::new(), |mut ascii, unit| {
        match u8::try_from(unit) {
            Ok(byte) if byte < 0x7f => ascii.push(byte.into()),
            // Writing to a string cannot fail.
            _ => _ = write!(ascii, "\\u{unit:04x}"),
        }
        ascii
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_written_as_python_writes_it() {
        let value = Json::parse("{\"é\": [1.0, 1e-07, null], \"a\": \"/😀\u{7f}\\n\\u001F\", \"B\": {}}").unwrap();
        assert_eq!(value.dumped(""), r#"{"B":{},"a":"/\ud83d\ude00\u007f\n\u001f","\u00e9":[1.0,1e-07,null]}"#);
        assert!(value.dumped(" ").starts_with(r#"{"B": {}, "a": "#));
        assert!(Json::parse(&("[".repeat(70) + &"]".repeat(70))).unwrap_err().contains("limit"));
    }
}
