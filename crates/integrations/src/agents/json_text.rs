//! Goes through JSON as text. A tree of small values can take a hundred times the memory that its text does.

use std::borrow::Cow;
use std::ops::Range;

use serde::Deserializer;
use serde::de::Visitor;

/// One string in some JSON that is a value, and not a key.
pub(super) struct JsonString<'a> {
    /// Where it stands, with its quotes.
    pub range: Range<usize>,
    /// The key that came last before it, as it is written.
    pub key: &'a str,
    pub text: Cow<'a, str>,
}

/// Yields the range of each string, with its quotes.
fn literals(json: &str) -> impl Iterator<Item = Range<usize>> {
    let mut position = 0;
    std::iter::from_fn(move || {
        let start = position + json.get(position..)?.find('"')?;
        position = start + 1;
        loop {
            let inside = json.get(position..)?.split('"').next()?;
            position += inside.len() + 1;
            if (inside.len() - inside.trim_end_matches('\\').len()).is_multiple_of(2) {
                return Some(start..position);
            }
        }
    })
}

/// Returns about how many values there are.
pub(super) fn count_values(json: &str) -> usize {
    let (mut count, mut position) = (0, 0);
    for literal in literals(json).chain(std::iter::once(json.len()..json.len())) {
        count += json.get(position..literal.start).unwrap_or_default().matches([',', '[', '{']).count();
        position = literal.end;
    }
    count
}

pub(super) fn strings(json: &str) -> impl Iterator<Item = JsonString<'_>> {
    let mut key = "";
    literals(json).filter_map(move |range| {
        let literal = json.get(range.clone())?;
        if json.get(range.end..)?.trim_start().starts_with(':') {
            key = literal.trim_matches('"');
            return None;
        }
        let text = serde_json::Deserializer::from_str(literal).deserialize_bytes(Lossy).ok()?;
        Some(JsonString { range, key, text })
    })
}

/// Reads a string even if JavaScript has cut it between the halves of a character.
struct Lossy;

impl<'de> Visitor<'de> for Lossy {
    type Value = Cow<'de, str>;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a string")
    }

    fn visit_borrowed_bytes<E>(self, bytes: &'de [u8]) -> Result<Self::Value, E> {
        Ok(String::from_utf8_lossy(bytes))
    }

    fn visit_bytes<E>(self, bytes: &[u8]) -> Result<Self::Value, E> {
        Ok(String::from_utf8_lossy(bytes).into_owned().into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn strings_are_found_whatever_they_hold() {
        let json = r#"{"a\"" : ["x\\", "\"[,{\\\"", 1], "b": {"c": "half \ud83d"}, "d": ""}"#;
        let found: Vec<(&str, String)> = strings(json).map(|it| (it.key, it.text.replace('\u{fffd}', ""))).collect();
        let wanted = [("a\\", "x\\"), ("a\\", "\"[,{\\\""), ("c", "half "), ("d", "")];
        assert_eq!(found, wanted.map(|(key, text)| (key, text.to_owned())));
        assert_eq!(count_values(json), 7);
    }
}
