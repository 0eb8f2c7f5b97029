//! RFC 8785: the same value always gives the same bytes.
//!
//! serde_json writes all but the order of keys and some numbers canonically. So it does the writing, and each object's
//! members are put in order as it ends, which is several times quicker than building a value first.

use std::cell::RefCell;
use std::cmp::Ordering;
use std::io::{self, Write};
use std::ops::Range;

use serde::Serialize;
use serde_json::ser::Formatter;

/// A double holds every whole number up to this.
const MAX_EXACT: u64 = 1 << 53;

#[derive(Debug, thiserror::Error)]
#[error("could not encode a record as JSON: {0}")]
pub struct EncodeError(#[from] serde_json::Error);

/// A value's canonical text.
pub struct Canonical {
    text: String,
    /// If it is an object, where each member begins.
    starts: Vec<usize>,
}

#[derive(Default)]
struct Draft {
    bytes: Vec<u8>,
    /// Of the objects that are open, outermost first.
    members: Vec<Member>,
    /// For each of those objects, the place of its first member among them.
    objects: Vec<usize>,
    spare: Vec<u8>,
    last_starts: Vec<usize>,
}

struct Member {
    whole: Range<usize>,
    key_end: usize,
}

/// It is both the writer and the formatter.
#[derive(Clone, Copy)]
struct Shared<'a>(&'a RefCell<Draft>);

pub fn canonical_json(value: &impl Serialize) -> Result<String, EncodeError> {
    Ok(Canonical::of(value)?.text)
}

impl Canonical {
    pub fn of(value: &impl Serialize) -> Result<Self, EncodeError> {
        let draft = RefCell::new(Draft { bytes: Vec::with_capacity(1024), ..Draft::default() });
        value.serialize(&mut serde_json::Serializer::with_formatter(Shared(&draft), Shared(&draft)))?;
        let Draft { bytes, last_starts: starts, .. } = draft.into_inner();
        Ok(Self { text: String::from_utf8(bytes).map_err(<serde_json::Error as serde::ser::Error>::custom)?, starts })
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// The same object, which must have members, with one more whose name and value are plain ASCII text.
    pub fn with(mut self, name: &str, value: &str) -> String {
        let member = format!("\"{name}\":\"{value}\"");
        match self.starts.iter().find(|start| self.text.get(**start..) > Some(&member)) {
            Some(start) => self.text.insert_str(*start, &(member + ",")),
            None => self.text.insert_str(self.text.len().saturating_sub(1), &format!(",{member}")),
        }
        self.text
    }
}

/// By their UTF-16 code units. Each is as it was written, with its quotes.
fn compare_keys(one: &[u8], other: &[u8]) -> Ordering {
    let units =
        |key: &[u8]| serde_json::from_slice::<String>(key).unwrap_or_default().encode_utf16().collect::<Vec<_>>();
    let is_plain = |byte: &u8| byte.is_ascii() && *byte != b'\\';
    // A quote that follows no backslash ends its key, which then comes first.
    let rank = |byte: &u8| (*byte != b'"', *byte);
    match one.iter().zip(other).find(|(mine, theirs)| mine != theirs || !is_plain(mine)) {
        Some((mine, theirs)) if is_plain(mine) && is_plain(theirs) => rank(mine).cmp(&rank(theirs)),
        _ => units(one).cmp(&units(other)),
    }
}

impl Draft {
    /// Of two members with one key, the later stays.
    fn end_object(&mut self) {
        let Self { bytes, members, objects, spare, last_starts } = self;
        let first = objects.pop().unwrap_or_default();
        let own = members.get_mut(first..).unwrap_or_default();
        let start = own.first().map_or(bytes.len(), |member| member.whole.start);
        let key = |member: &Member| bytes.get(member.whole.start..member.key_end).unwrap_or_default();
        own.sort_by(|one, other| compare_keys(key(one), key(other)));
        spare.clear();
        last_starts.clear();
        let mut sorted = own.iter().peekable();
        while let Some(member) = sorted.next() {
            if sorted.peek().is_none_or(|next| key(next) != key(member)) {
                last_starts.push(start + spare.len());
                spare.extend_from_slice(bytes.get(member.whole.clone()).unwrap_or_default());
                spare.push(b',');
            }
        }
        spare.pop();
        members.truncate(first);
        bytes.truncate(start);
        bytes.extend_from_slice(spare);
        bytes.push(b'}');
    }
}

impl Shared<'_> {
    fn mark(self, change: impl FnOnce(&mut Member, usize)) -> io::Result<()> {
        let Draft { bytes, members, .. } = &mut *self.0.borrow_mut();
        members.last_mut().map(|member| change(member, bytes.len())).ok_or(io::ErrorKind::InvalidData.into())
    }

    /// A number that is a key is text, and stays whole.
    fn write_whole(&mut self, size: u64, number: impl std::fmt::Display, as_double: f64) -> io::Result<()> {
        let is_key = || self.0.borrow().members.last().is_some_and(|member| member.key_end == 0);
        if size <= MAX_EXACT || is_key() { write!(self, "{number}") } else { self.write_double(as_double) }
    }

    fn write_double(&mut self, number: f64) -> io::Result<()> {
        self.write_all(serde_json_canonicalizer::to_string(&number)?.as_bytes())
    }
}

impl Write for Shared<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.borrow_mut().bytes.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Formatter for Shared<'_> {
    fn begin_object<W: ?Sized + Write>(&mut self, _: &mut W) -> io::Result<()> {
        let Draft { bytes, members, objects, .. } = &mut *self.0.borrow_mut();
        objects.push(members.len());
        bytes.write_all(b"{")
    }

    fn begin_object_key<W: ?Sized + Write>(&mut self, _: &mut W, _: bool) -> io::Result<()> {
        let Draft { bytes, members, .. } = &mut *self.0.borrow_mut();
        members.push(Member { whole: bytes.len()..bytes.len(), key_end: 0 });
        Ok(())
    }

    fn end_object_key<W: ?Sized + Write>(&mut self, _: &mut W) -> io::Result<()> {
        self.mark(|member, here| member.key_end = here)
    }

    fn end_object_value<W: ?Sized + Write>(&mut self, _: &mut W) -> io::Result<()> {
        self.mark(|member, here| member.whole.end = here)
    }

    fn end_object<W: ?Sized + Write>(&mut self, _: &mut W) -> io::Result<()> {
        self.0.borrow_mut().end_object();
        Ok(())
    }

    fn write_u64<W: ?Sized + Write>(&mut self, _: &mut W, number: u64) -> io::Result<()> {
        self.write_whole(number, number, number as f64)
    }

    fn write_i64<W: ?Sized + Write>(&mut self, _: &mut W, number: i64) -> io::Result<()> {
        self.write_whole(number.unsigned_abs(), number, number as f64)
    }

    fn write_f32<W: ?Sized + Write>(&mut self, _: &mut W, number: f32) -> io::Result<()> {
        self.write_double(number.into())
    }

    fn write_f64<W: ?Sized + Write>(&mut self, _: &mut W, number: f64) -> io::Result<()> {
        self.write_double(number)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{Canonical, canonical_json};

    #[test]
    fn canonical_json_is_what_the_canonicalizer_writes() {
        let text: String = ('\0'..='\u{a0}').chain(['\u{2028}', '😀']).collect();
        let numbers = json!([0, -1, 1.0, -0.0, 1e21, 1e-7, 0.1, 1u64 << 53, (1u64 << 53) + 1, u64::MAX, i64::MIN]);
        let value = json!({"b": [{"z": null, "": true}], "😀": numbers, "\u{ff61}": text, "\n": {}, "a!": 1, "a ": 2, "a": [], "a\"": 3, "a\\": 4, "a#": 5, "aé": 6});
        assert_eq!(canonical_json(&value).unwrap(), serde_json_canonicalizer::to_string(&value).unwrap());
    }

    #[test]
    fn a_member_that_is_added_takes_its_place() {
        let mut value = json!({"t": {"y": 1, "a": 2}, "b": [{"z": 3}], "signer": 4});
        for name in ["a", "c", "signature", "z"] {
            let added = Canonical::of(&value).unwrap().with(name, "text");
            value.as_object_mut().unwrap().insert(name.to_owned(), "text".into());
            assert_eq!(added, serde_json_canonicalizer::to_string(&value).unwrap());
        }
    }
}
