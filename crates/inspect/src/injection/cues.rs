//! Rules a pattern out by the words that it needs, which the build has worked out.

const GRAM_LEN: usize = 4;
const HASH_BITS: u32 = 18;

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

    /// Says whether the text has a word of every cue. A tab parts two words, and a carriage return two cues.
    pub(super) fn has_all(&self, cues: &str) -> bool {
        cues.split('\r').all(|cue| cue.split('\t').any(|word| self.has(word)))
    }

    fn has(&self, word: &str) -> bool {
        places(word).all(|(index, bit)| self.grams.get(index).is_some_and(|bits| bits & bit != 0))
            && self.text.contains(word)
    }
}
