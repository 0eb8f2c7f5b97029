//! Rules a pattern out by the words that it needs, which the build has worked out.

use std::ops::Range;

const GRAM_LEN: usize = 4;
const HASH_BITS: u32 = 18;
/// The words of one match lie within this many bytes of each other.
pub(super) const MAX_MATCH_LEN: usize = 250;
/// After this many places, or this many passages, one fast search of the whole text is quicker than looking further.
const MAX_PLACES: usize = 200;
const MAX_PASSAGES: usize = 24;

/// Says where a pattern could match.
#[derive(Debug, PartialEq)]
pub(super) enum Passages {
    /// These are in order, and do not overlap.
    Few(Vec<Range<usize>>),
    Many,
}

/// A text, with a set of the runs of four bytes in it. Most words that it lacks are ruled out with no search.
pub(super) struct IndexedText<'a> {
    text: &'a str,
    grams: Vec<u64>,
}

/// Yields each run's place in the set, as an index and a bit.
fn places(text: &str) -> impl Iterator<Item = (usize, u64)> {
    text.as_bytes().array_windows::<GRAM_LEN>().map(|gram| {
        let hash = u32::from_le_bytes(*gram).wrapping_mul(0x9e37_79b1) >> (u32::BITS - HASH_BITS);
        ((hash / u64::BITS) as usize, 1 << (hash % u64::BITS))
    })
}

impl<'a> IndexedText<'a> {
    pub(super) fn new(text: &'a str) -> Self {
        let mut grams = vec![0; (1 << HASH_BITS) / u64::BITS as usize];
        for (index, bit) in places(text) {
            if let Some(bits) = grams.get_mut(index) {
                *bits |= bit;
            }
        }
        Self { text, grams }
    }

    /// Finds the passages that have a word of every cue. A tab parts two words, and a carriage return two cues.
    pub(super) fn passages_with(&self, cues: &str, max_len: Option<usize>) -> Passages {
        // One more byte shows whether a word ends where the match does.
        let reach = max_len.map_or(MAX_MATCH_LEN, |max_len| MAX_MATCH_LEN.min(max_len + 1));
        let mut present: Vec<Vec<&str>> = Vec::new();
        for cue in cues.split('\r') {
            let words: Vec<&str> = cue.split('\t').filter(|word| self.has(word)).collect();
            if words.is_empty() {
                return Passages::Few(Vec::new());
            }
            present.push(words);
        }
        let Some((rarest, others)) = present.split_first() else { return Passages::Many };
        let mut passages = Vec::new();
        for (tried, (at, _)) in rarest.iter().flat_map(|word| self.text.match_indices(word)).enumerate() {
            if tried == MAX_PLACES || passages.len() == MAX_PASSAGES {
                return Passages::Many;
            }
            let start = self.text.floor_char_boundary(at.saturating_sub(reach));
            let range = start..self.text.ceil_char_boundary(at + reach);
            let passage = self.text.get(range.clone()).unwrap_or(self.text);
            if others.iter().all(|words| words.iter().any(|word| passage.contains(word))) {
                passages.push(range);
            }
        }
        passages.sort_by_key(|passage| passage.start);
        passages.dedup_by(|later, earlier| {
            let overlaps = later.start <= earlier.end;
            if overlaps {
                earlier.end = earlier.end.max(later.end);
            }
            overlaps
        });
        Passages::Few(passages)
    }

    fn has(&self, word: &str) -> bool {
        places(word).all(|(index, bit)| self.grams.get(index).is_some_and(|bits| bits & bit != 0))
            && self.text.contains(word)
    }
}
