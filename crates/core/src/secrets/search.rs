//! Finds known values and well-known shapes in bytes.
//!
//! Every run builds a search, so it must cost little to build as well as to use, and an automaton over some hundred
//! spellings would take longer than a short command. No spelling is shorter than eight bytes, so it is enough to look
//! at four bytes in every five, and to compare only where those four occur near the start of a spelling.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::colours::{Uncoloured, codes_in};
use super::key_lines::{self, KeyLines, LazyKeyLines};
use super::keys;
use super::shapes::{self, Fit, Shape};
use super::spellings::{Spelling, spellings_of};
use super::{MASK_START, Secret};

const GRAM_LEN: usize = 4;
const STRIDE: usize = 5;
/// This many places are put to the filter before any answer is looked at, since nearly all of them are no.
const BATCH: usize = 8;

/// Returns those values, known or of a known shape, that are committed upstream and so are no secret.
pub type PublicValues = Box<dyn Fn(&Secrets) -> HashSet<Vec<u8>> + Send + Sync>;

/// The secrets that are known in one place, ready to be searched for. Clones are cheap.
#[derive(Clone)]
pub struct Secrets {
    index: Arc<Index>,
    /// A person has approved showing these values.
    shown: Vec<String>,
    key_lines: Option<Arc<LazyKeyLines>>,
    /// Whether the text may show files as they once were.
    is_history: bool,
    finds_shapes: bool,
    spares_public: bool,
}

struct Index {
    secrets: Vec<Secret>,
    /// Each spelling comes with the position of its secret.
    spellings: Vec<(Spelling, usize)>,
    /// These are sorted by their bytes.
    grams: Vec<Gram>,
    filter: Filter,
    find_public: Option<PublicValues>,
    /// This is worked out when a secret is first found, since most output has none.
    public: OnceLock<HashSet<Vec<u8>>>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Gram {
    bytes: [u8; GRAM_LEN],
    spelling: usize,
    offset: usize,
}

/// A secret in some bytes.
pub struct Found<'a> {
    pub range: Range<usize>,
    /// It is recognised by the bytes from here on. For a token, they include the prefix that is not masked.
    pub(super) begins: usize,
    kind: Kind<'a>,
}

enum Kind<'a> {
    Known(&'a Secret),
    Shaped(&'static Shape),
}

/// The result of a search in bytes that may go on.
pub(super) struct Scan<'a> {
    /// These are in order, and do not overlap.
    pub found: Vec<Found<'a>>,
    /// From here on, the bytes could be the start of a secret.
    pub undecided: usize,
}

/// Says of four bytes that they are in no spelling, or that they may be.
struct Filter(Box<[u8; 1 << 16]>);

impl Filter {
    /// Returns the slot and the bits in it that stand for `gram`.
    fn place_of(gram: [u8; GRAM_LEN]) -> (usize, u8) {
        let [_, bits, low, high] = u32::from_le_bytes(gram).wrapping_mul(0x9e37_79b1).to_le_bytes();
        (u16::from_le_bytes([low, high]).into(), bits | 1)
    }

    fn add(&mut self, gram: [u8; GRAM_LEN]) {
        let (slot, bits) = Self::place_of(gram);
        if let Some(known) = self.0.get_mut(slot) {
            *known |= bits;
        }
    }

    fn may_have(&self, gram: Option<&[u8; GRAM_LEN]>) -> bool {
        gram.map(|gram| Self::place_of(*gram))
            .is_some_and(|(slot, bits)| self.0.get(slot).is_some_and(|known| known & bits == bits))
    }
}

impl Default for Secrets {
    /// Knows no value, and finds only shapes.
    fn default() -> Self {
        Self::new(Vec::new(), None)
    }
}

impl Secrets {
    /// Prepares the search. `find_public` is called at most once, when something is first found.
    pub fn new(secrets: Vec<Secret>, find_public: Option<PublicValues>) -> Self {
        let mut spellings = Vec::new();
        let mut seen = HashSet::new();
        for (position, secret) in secrets.iter().enumerate() {
            if super::may_be_secret(&secret.value) && seen.insert(&secret.value) {
                spellings.extend(spellings_of(&secret.value).into_iter().map(|spelling| (spelling, position)));
            }
        }
        let mut grams = Vec::new();
        let mut filter = Filter(Box::new([0; 1 << 16]));
        for (position, (spelling, _)) in spellings.iter().enumerate() {
            // A line break can fall among the first bytes, and then the later ones are still whole.
            let count = if spelling.may_wrap { STRIDE * 3 } else { STRIDE };
            for (offset, bytes) in spelling.bytes.array_windows().take(count).enumerate() {
                grams.push(Gram { bytes: *bytes, spelling: position, offset });
                filter.add(*bytes);
            }
        }
        grams.sort_unstable();
        let index = Index { secrets, spellings, grams, filter, find_public, public: OnceLock::new() };
        Self {
            index: index.into(),
            shown: Vec::new(),
            key_lines: None,
            is_history: false,
            finds_shapes: true,
            spares_public: true,
        }
    }

    /// Returns a search that also finds single lines of private keys. `fetch` lists them, and is called at most once.
    #[must_use]
    pub fn with_key_lines(self, fetch: impl FnOnce() -> KeyLines + Send + 'static) -> Self {
        Self { key_lines: Some(LazyKeyLines::new(Box::new(fetch)).into()), ..self }
    }

    /// Returns a search for text that may show files as they once were, and so keys that are no longer in any.
    #[must_use]
    pub fn in_history(self) -> Self {
        Self { is_history: true, ..self }
    }

    /// Returns every known secret, including those that are too short to be searched for.
    pub fn known(&self) -> &[Secret] {
        &self.index.secrets
    }

    /// Returns a search that passes over the secrets for which `is_shown` is true.
    #[must_use]
    pub fn except(&self, is_shown: impl Fn(&Secret) -> bool) -> Self {
        let mut narrowed = self.clone();
        narrowed.shown.extend(self.known().iter().filter(|secret| is_shown(secret)).map(|secret| secret.value.clone()));
        narrowed
    }

    /// Returns a search that finds only known values.
    #[must_use]
    pub fn without_shapes(&self) -> Self {
        Self { finds_shapes: false, ..self.clone() }
    }

    /// Returns a search that finds what is committed upstream too, and so never has to ask git.
    #[must_use]
    pub fn with_public(&self) -> Self {
        Self { spares_public: false, ..self.clone() }
    }

    /// Returns the secrets in `bytes`, in order.
    pub fn find(&self, bytes: &[u8]) -> Vec<Found<'_>> {
        self.scan(bytes, true).found
    }

    /// Returns `text` with a mask in place of each secret.
    pub fn mask(&self, text: &str) -> String {
        let mut masked = Vec::with_capacity(text.len());
        write_masked(text.as_bytes(), 0..text.len(), &self.find(text.as_bytes()), &mut masked);
        String::from_utf8_lossy(&masked).into_owned()
    }

    /// Masks every text in `value`. Returns whether any had a secret in it.
    pub fn mask_json(&self, value: &mut serde_json::Value) -> bool {
        let mask_each = |has_any: bool, value: &mut serde_json::Value| self.mask_json(value) | has_any;
        match value {
            serde_json::Value::String(text) if !self.find(text.as_bytes()).is_empty() => {
                *text = self.mask(text);
                true
            }
            serde_json::Value::Array(items) => items.iter_mut().fold(false, mask_each),
            serde_json::Value::Object(fields) => fields.values_mut().fold(false, mask_each),
            _ => false,
        }
    }

    /// Searches `bytes`. Unless `is_last`, more may follow them.
    pub(super) fn scan(&self, bytes: &[u8], is_last: bool) -> Scan<'_> {
        let Some(plain) = Uncoloured::of(bytes) else { return self.scan_plain(bytes, is_last) };
        let mut scan = self.scan_plain(&plain.bytes, is_last);
        for found in &mut scan.found {
            found.begins = plain.original(found.begins);
            found.range = plain.original(found.range.start)..plain.original(found.range.end.saturating_sub(1)) + 1;
        }
        scan.undecided = plain.original(scan.undecided).min(plain.cut_code.filter(|_| !is_last).unwrap_or(bytes.len()));
        scan
    }

    fn scan_plain(&self, bytes: &[u8], is_last: bool) -> Scan<'_> {
        let mut scan = Scan { found: self.find_known(bytes), undecided: bytes.len() };
        if !is_last {
            scan.undecided = self.cut_spelling(bytes).unwrap_or(bytes.len());
        }
        if self.finds_shapes {
            add_shapes(bytes, is_last, &mut scan);
            self.add_key_lines(bytes, &mut scan.found);
        }
        scan.found.retain(|found| !self.is_public(found, bytes));
        // A known value has a name, so it is preferred to the shape that it also has.
        scan.found.sort_by_key(|found| (found.range.start, std::cmp::Reverse(found.range.end)));
        scan.found.dedup_by(|later, earlier| {
            let overlaps = later.range.start < earlier.range.end;
            if overlaps {
                earlier.range.end = earlier.range.end.max(later.range.end);
                earlier.begins = earlier.begins.min(later.begins);
            }
            overlaps
        });
        scan
    }

    fn add_key_lines(&self, bytes: &[u8], found: &mut Vec<Found<'_>>) {
        let (Some(known), Some(shape)) = (&self.key_lines, shapes::of_key()) else { return };
        found.sort_by_key(|found| found.range.start);
        let is_found = |line: &Range<usize>| {
            let begun = found.partition_point(|found| found.range.start < line.end);
            begun.checked_sub(1).and_then(|last| found.get(last)).is_some_and(|found| found.range.end >= line.end)
        };
        let lines = key_lines::find(known, bytes, self.is_history, is_found);
        found.extend(lines.into_iter().map(|range| Found { begins: range.start, range, kind: Kind::Shaped(shape) }));
    }

    fn is_public(&self, found: &Found<'_>, bytes: &[u8]) -> bool {
        let Some(find_public) = self.index.find_public.as_ref().filter(|_| self.spares_public) else {
            return false;
        };
        let everything = Self {
            index: self.index.clone(),
            shown: Vec::new(),
            key_lines: None,
            is_history: false,
            finds_shapes: true,
            spares_public: false,
        };
        let public = self.index.public.get_or_init(|| find_public(&everything));
        if public.contains(&found.value_in(bytes)) {
            return true;
        }
        if !found.is_key() {
            return false;
        }
        // A diff shows only some lines of a key.
        let is_in_public = |line: &[u8]| public.iter().any(|value| memchr::memmem::find(value, line).is_some());
        let mut lines = keys::whole_lines(bytes.get(found.range.clone()).unwrap_or_default()).peekable();
        lines.peek().is_some() && lines.all(is_in_public)
    }

    fn find_known(&self, bytes: &[u8]) -> Vec<Found<'_>> {
        let Index { secrets, spellings, grams, filter, .. } = &*self.index;
        let mut found = Vec::new();
        if grams.is_empty() {
            return found;
        }
        let (batches, _) = bytes.as_chunks::<{ STRIDE * BATCH }>();
        let is_doubtful = |batch: &[u8; STRIDE * BATCH]| {
            batch.as_chunks::<STRIDE>().0.iter().fold(false, |any, place| any | filter.may_have(place.first_chunk()))
        };
        // What follows the last whole batch is always looked at.
        let doubtful = batches.iter().enumerate().filter(|(_, batch)| is_doubtful(batch)).map(|(number, _)| number);
        for step in doubtful.chain([batches.len()]).flat_map(|number| number * BATCH..(number + 1) * BATCH) {
            let gram = bytes.get(step * STRIDE..).and_then(<[u8]>::first_chunk);
            let Some(gram) = gram.filter(|_| filter.may_have(gram)) else { continue };
            let first = grams.partition_point(|known| known.bytes < *gram);
            for candidate in grams.iter().skip(first).take_while(|known| known.bytes == *gram) {
                if let Some((spelling, position)) = spellings.get(candidate.spelling)
                    && let Some(range) = spelling.around(bytes, step * STRIDE, candidate.offset)
                    && let Some(secret) = secrets.get(*position)
                    && !self.shown.contains(&secret.value)
                {
                    found.push(Found { begins: range.start, range, kind: Kind::Known(secret) });
                }
            }
        }
        found
    }

    /// Returns where the first spelling begins that the end of `bytes` cuts short.
    fn cut_spelling(&self, bytes: &[u8]) -> Option<usize> {
        self.index.spellings.iter().filter_map(|(spelling, _)| spelling.cut_short_in(bytes)).min()
    }
}

fn add_shapes(bytes: &[u8], is_last: bool, scan: &mut Scan<'_>) {
    for (at, shape) in shapes::candidates(bytes) {
        match shape.fit(bytes, at, is_last) {
            Fit::No => {}
            Fit::Undecided => scan.undecided = scan.undecided.min(at),
            Fit::Whole(range) => {
                scan.found.push(Found { begins: at.min(range.start), range, kind: Kind::Shaped(shape) })
            }
        }
    }
    if !is_last {
        let cut = shapes::cut_prefix(bytes).into_iter().chain(keys::cut_key(bytes));
        scan.undecided = cut.fold(scan.undecided, usize::min);
    }
}

/// Appends the part `within` of `bytes` to `out`, with a mask for each of `found` that reaches into that part.
pub(super) fn write_masked(bytes: &[u8], within: Range<usize>, found: &[Found<'_>], out: &mut Vec<u8>) {
    let mut position = within.start;
    for found in found.iter().filter(|found| found.range.end > within.start && found.range.start < within.end) {
        out.extend_from_slice(bytes.get(position..found.range.start).unwrap_or_default());
        out.extend_from_slice(found.mask().as_bytes());
        // A colour that ends within the secret must still end.
        let hidden = bytes.get(found.range.clone()).unwrap_or_default();
        out.extend(codes_in(hidden).filter_map(|code| hidden.get(code)).flatten());
        position = found.range.end;
    }
    out.extend_from_slice(bytes.get(position..within.end).unwrap_or_default());
}

impl Spelling {
    fn is_kept(&self, byte: u8) -> bool {
        !(self.may_wrap && matches!(byte, b'\n' | b'\r'))
    }

    /// Returns the place of this spelling in `bytes`, if its byte at `offset` is the one at `at`.
    fn around(&self, bytes: &[u8], at: usize, offset: usize) -> Option<Range<usize>> {
        let (head, tail) = self.bytes.split_at_checked(offset)?;
        let (before, after) = bytes.split_at_checked(at)?;
        let mut range = at..at;
        let mut forwards = after.iter().enumerate().filter(|(_, byte)| self.is_kept(**byte));
        let mut length = offset;
        for wanted in tail {
            let Some((place, _)) = forwards.next().filter(|(_, byte)| *byte == wanted) else { break };
            range.end = at + place + 1;
            length += 1;
        }
        if length < self.min_len {
            return None;
        }
        let mut backwards = before.iter().enumerate().rev().filter(|(_, byte)| self.is_kept(**byte));
        for wanted in head.iter().rev() {
            range.start = backwards.next().filter(|(_, byte)| *byte == wanted)?.0;
        }
        Some(range)
    }

    /// Returns where this spelling begins, if `bytes` end in the middle of it.
    fn cut_short_in(&self, bytes: &[u8]) -> Option<usize> {
        let window = bytes.len().saturating_sub(self.bytes.len() + self.bytes.len() / 16 + 2);
        let starts = memchr::memchr_iter(*self.bytes.first()?, bytes.get(window..)?);
        starts.map(|start| window + start).find(|start| {
            let tail = bytes.get(*start..).unwrap_or_default();
            let mut wanted = self.bytes.iter();
            let is_start = tail.iter().filter(|byte| self.is_kept(**byte)).all(|byte| wanted.next() == Some(byte));
            // A whole line that only ends like the start of a spelling must not be kept waiting.
            let is_chance = tail.len() < 2 * GRAM_LEN && tail.ends_with(b"\n");
            is_start && wanted.next().is_some() && !is_chance
        })
    }
}

impl Found<'_> {
    /// Returns the secret, if it was found by its value and not by its shape.
    pub fn known(&self) -> Option<&Secret> {
        match self.kind {
            Kind::Known(secret) => Some(secret),
            Kind::Shaped(_) => None,
        }
    }

    /// Says whether it was found by the shape of a private key.
    pub(super) fn is_key(&self) -> bool {
        matches!(self.kind, Kind::Shaped(shape) if shape.is_key())
    }

    /// Names the secret for a person.
    pub fn name(&self) -> String {
        match self.kind {
            Kind::Known(secret) => secret.name.clone(),
            Kind::Shaped(shape) if shape.is_key() => "a private key".to_owned(),
            Kind::Shaped(shape) => format!("a {}… token", shape.prefix),
        }
    }

    /// Says whether a request may carry the secret to `host`, because that is its own service or it is no login.
    pub fn may_go_to(&self, host: &str) -> bool {
        match self.kind {
            Kind::Known(secret) => secret.belongs_to(host),
            Kind::Shaped(shape) => {
                shape.hosts.is_empty() || shape.hosts.split(' ').any(|own| crate::host_matches(own, host))
            }
        }
    }

    /// Returns what identifies the secret, whatever its spelling in `bytes`, where it was found.
    pub fn value_in(&self, bytes: &[u8]) -> Vec<u8> {
        match self.kind {
            Kind::Known(secret) => secret.value.clone().into_bytes(),
            Kind::Shaped(_) => {
                let found = bytes.get(self.range.clone()).unwrap_or_default();
                found.iter().copied().filter(|byte| !byte.is_ascii_whitespace()).collect()
            }
        }
    }

    /// Returns the text that takes the secret's place.
    pub(super) fn mask(&self) -> String {
        match self.kind {
            Kind::Known(secret) => format!("{MASK_START}:{}]", secret.name),
            Kind::Shaped(_) => format!("{MASK_START}]"),
        }
    }
}
