//! The canonical text of a line, which is what the tree hashes.
//!
//! A line has one meaning or is refused. With a repeated key, a person could read one value while the hash covers
//! another. Fractions are refused too: no entry has one, and several texts round to the same double.

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;

use serde::Deserialize;
use serde::de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};

/// Above this, JSON's numbers are not exact.
const MAX_NUMBER: u64 = 1 << 53;

/// Rewrites a line of JSON in its canonical form. The buffers are kept from one line to the next.
#[derive(Default)]
pub(crate) struct Canonical {
    pub text: Vec<u8>,
    /// The fields of the outermost object, and while a line is read, of each object that is open.
    fields: Vec<Field>,
    depth: usize,
}

struct Field {
    /// The range from the opening quote of the field's name to the end of its value.
    whole: Range<usize>,
    /// The offset at which the field's value begins.
    value: usize,
}

/// A field that has been copied out of the text, to be put back in order.
struct DetachedField {
    name: String,
    text: Vec<u8>,
    /// The offset within `text` at which the value begins.
    value_offset: usize,
}

#[derive(Deserialize)]
struct Name<'a>(#[serde(borrow)] Cow<'a, str>);

impl Canonical {
    /// Replaces the text with the canonical form of `line`.
    pub(crate) fn read(&mut self, line: &[u8]) -> serde_json::Result<()> {
        self.depth = 0;
        self.text.clear();
        self.fields.clear();
        let mut input = serde_json::Deserializer::from_str(std::str::from_utf8(line).map_err(Error::custom)?);
        self.deserialize(&mut input)?;
        input.end()
    }

    /// Returns the value of one of the outermost object's fields. `name` comes with its quotes and its colon.
    pub(crate) fn field(&self, name: &str) -> Option<&[u8]> {
        let field = self.fields.iter().rfind(|field| self.part(field.whole.start..field.value) == name.as_bytes())?;
        Some(self.part(field.value..field.whole.end))
    }

    fn part(&self, range: Range<usize>) -> &[u8] {
        self.text.get(range).unwrap_or_default()
    }

    fn write_plain(&mut self, text: &str) {
        self.text.push(b'"');
        self.text.extend_from_slice(text.as_bytes());
        self.text.push(b'"');
    }

    fn write<E: Error>(&mut self, value: impl serde::Serialize) -> Result<(), E> {
        serde_json::to_writer(&mut self.text, &value).map_err(E::custom)
    }

    /// Puts the fields from `first` on in order. An export has them in order already, unless a tool has rewritten it.
    fn sort<E: Error>(&mut self, first: usize) -> Result<(), E> {
        let fields = self.fields.split_off(first);
        let start = fields.first().map_or(self.text.len(), |field| field.whole.start);
        let mut detached = Vec::new();
        for field in fields {
            let quoted_name = self.part(field.whole.start..field.value - 1);
            detached.push(DetachedField {
                name: serde_json::from_slice(quoted_name).map_err(E::custom)?,
                text: self.part(field.whole.clone()).to_vec(),
                value_offset: field.value - field.whole.start,
            });
        }
        detached.sort_by(|a, b| a.name.encode_utf16().cmp(b.name.encode_utf16()));
        for [field, next] in detached.array_windows() {
            if field.name == next.name {
                return Err(E::custom(format!("the key {:?} appears twice", field.name)));
            }
        }
        self.text.truncate(start);
        for field in detached {
            let start = self.text.len();
            self.fields.push(Field { whole: start..start + field.text.len(), value: start + field.value_offset });
            self.text.extend(field.text);
            self.text.push(b',');
        }
        Ok(())
    }

    /// Each item is followed by a comma, and the last one's gives way to the bracket.
    fn close(&mut self, bracket: u8) {
        self.text.pop_if(|last| *last == b',');
        self.text.push(bracket);
        self.depth -= 1;
    }

    fn open(&mut self, bracket: u8) {
        self.text.push(bracket);
        self.depth += 1;
    }
}

impl<'de> DeserializeSeed<'de> for &mut Canonical {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for &mut Canonical {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON with only whole, unsigned numbers")
    }

    fn visit_unit<E: Error>(self) -> Result<(), E> {
        self.write(())
    }

    fn visit_bool<E: Error>(self, value: bool) -> Result<(), E> {
        self.write(value)
    }

    fn visit_u64<E: Error>(self, value: u64) -> Result<(), E> {
        if value <= MAX_NUMBER {
            return self.write(value);
        }
        let rounded = aforge_core::canonical_json(&value).map_err(E::custom)?;
        self.text.extend_from_slice(rounded.as_bytes());
        Ok(())
    }

    /// A string is borrowed only if it has no escapes, and then it needs none.
    fn visit_borrowed_str<E: Error>(self, value: &'de str) -> Result<(), E> {
        self.write_plain(value);
        Ok(())
    }

    fn visit_str<E: Error>(self, value: &str) -> Result<(), E> {
        self.write(value)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut access: A) -> Result<(), A::Error> {
        self.open(b'[');
        while access.next_element_seed(&mut *self)?.is_some() {
            self.text.push(b',');
        }
        self.close(b']');
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut access: A) -> Result<(), A::Error> {
        let first = self.fields.len();
        let mut last_name = None;
        let mut is_in_order = true;
        self.open(b'{');
        while let Some(Name(name)) = access.next_key()? {
            let start = self.text.len();
            match &name {
                Cow::Borrowed(name) => self.write_plain(name),
                Cow::Owned(name) => self.write(name)?,
            }
            self.text.push(b':');
            let value = self.text.len();
            access.next_value_seed(&mut *self)?;
            self.fields.push(Field { whole: start..self.text.len(), value });
            self.text.push(b',');
            // Beyond ASCII, the order of bytes is not that of UTF-16.
            is_in_order &= name.is_ascii() && last_name.as_ref().is_none_or(|last| *last < name);
            last_name = Some(name);
        }
        if !is_in_order {
            self.sort(first)?;
        }
        self.close(b'}');
        if self.depth > 0 {
            self.fields.truncate(first);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_spelling_of_a_value_gives_its_canonical_text() {
        let spellings = [
            r#"{ "b" : [ {"z":null, "":true}, [], {}, ",", 9007199254740993 ], "\ud83d\ude00": 1, "｡": "\u0041\/\u001F\u007f" }"#,
            r#"{"a\n":{"b":1,"a":{"d":"é","c":"\""}},"a":"x"}"#,
        ];
        let mut canonical = Canonical::default();
        for line in spellings {
            canonical.read(line.as_bytes()).unwrap();
            let expected =
                aforge_core::canonical_json(&serde_json::from_str::<serde_json::Value>(line).unwrap()).unwrap();
            assert_eq!(String::from_utf8_lossy(&canonical.text), expected);
        }
        assert_eq!((canonical.field("\"a\":"), canonical.field("\"b\":")), (Some(&b"\"x\""[..]), None));
        for refused in [r#"{"a":1,"a":1}"#, r#"{"x":{"a":1,"\u0061":2}}"#, "[1.0]", "[-1]", "{} {}"] {
            assert!(canonical.read(refused.as_bytes()).is_err(), "{refused}");
        }
    }
}
