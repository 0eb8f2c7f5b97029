//! Rules a pattern out by the words that it needs, which the build has worked out.

const GRAM_LEN: usize = 4;
const HASH_BITS: u32 = 18;
/// The words of one match lie within this many bytes of each other.
const MAX_MATCH_LEN: usize = 250;
/// After this many passages, compiling the pattern is quicker than looking further.
const MAX_PASSAGES: usize = 200;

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

    /// Says whether one passage has a word of every cue. A tab parts two words, and a carriage return two cues.
    pub(super) fn has_all(&self, cues: &str) -> bool {
        let mut present: Vec<Vec<&str>> = Vec::new();
        for cue in cues.split('\r') {
            let words: Vec<&str> = cue.split('\t').filter(|word| self.has(word)).collect();
            if words.is_empty() {
                return false;
            }
            present.push(words);
        }
        let Some((rarest, others)) = present.split_first() else { return true };
        let has_others_near = |at: usize| {
            let start = self.text.floor_char_boundary(at.saturating_sub(MAX_MATCH_LEN));
            let passage = self.text.get(start..self.text.ceil_char_boundary(at + MAX_MATCH_LEN)).unwrap_or(self.text);
            others.iter().all(|words| words.iter().any(|word| passage.contains(word)))
        };
        let places = rarest.iter().flat_map(|word| self.text.match_indices(word));
        places.enumerate().any(|(tried, (at, _))| tried == MAX_PASSAGES || has_others_near(at))
    }

    fn has(&self, word: &str) -> bool {
        places(word).all(|(index, bit)| self.grams.get(index).is_some_and(|bits| bits & bit != 0))
            && self.text.contains(word)
    }
}
