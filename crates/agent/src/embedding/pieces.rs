//! BERT's uncased WordPiece tokenizer.

use std::collections::HashMap;

use unicode_general_category::get_general_category;
use unicode_normalization::UnicodeNormalization;

const MAX_WORD_LEN: usize = 100;

pub(super) struct Vocabulary {
    ids: HashMap<String, usize>,
    start: usize,
    end: usize,
    unknown: usize,
}

impl Vocabulary {
    pub(super) fn new(lines: &str, is_mpnet: bool) -> Result<Self, String> {
        let ids: HashMap<String, usize> = lines.lines().map(str::to_owned).zip(0..).collect();
        let id = |name: &str| ids.get(name).copied().ok_or(format!("vocab.txt has no {name}"));
        let (start, end) = if is_mpnet { ("<s>", "</s>") } else { ("[CLS]", "[SEP]") };
        Ok(Self { start: id(start)?, end: id(end)?, unknown: id("[UNK]")?, ids })
    }

    pub(super) fn encode(&self, text: &str, longest: usize) -> Vec<usize> {
        let mut spaced = String::new();
        for letter in text.nfd().flat_map(char::to_lowercase).take(longest * MAX_WORD_LEN) {
            let is_ideograph =
                matches!(letter, '\u{3400}'..='\u{9fff}' | '\u{f900}'..='\u{faff}' | '\u{20000}'..='\u{2fa1f}');
            match get_general_category(letter).abbreviation() {
                _ if letter.is_whitespace() => spaced.push(' '),
                "Mn" | "Cc" | "Cf" => {}
                kind if kind.starts_with('P') || letter.is_ascii_punctuation() || is_ideograph => {
                    spaced.extend([' ', letter, ' '])
                }
                _ => spaced.push(letter),
            }
        }
        let pieces = spaced.split_whitespace().flat_map(|word| self.pieces(word).unwrap_or(vec![self.unknown]));
        [self.start].into_iter().chain(pieces.take(longest.saturating_sub(2))).chain([self.end]).collect()
    }

    /// Takes the longest known piece each time.
    fn pieces(&self, word: &str) -> Option<Vec<usize>> {
        let (mut rest, mut pieces) = (Some(word).filter(|word| word.len() <= MAX_WORD_LEN)?, Vec::new());
        while !rest.is_empty() {
            let mark = if pieces.is_empty() { "" } else { "##" };
            let mut splits = (1..=rest.len()).rev().filter_map(|at| rest.split_at_checked(at));
            let (id, after) =
                splits.find_map(|(piece, after)| Some((*self.ids.get(&format!("{mark}{piece}"))?, after)))?;
            pieces.push(id);
            rest = after;
        }
        Some(pieces)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn words_lose_case_and_accents_and_split_into_the_longest_pieces() {
        let vocabulary = super::Vocabulary::new("[CLS]\n[SEP]\n[UNK]\ncafe\n##s\nca\n!\n中", false).unwrap();
        assert_eq!(vocabulary.encode("CAFÉS!中 cafex\u{200b}", 16), [0, 3, 4, 6, 7, 2, 1]);
        assert_eq!(vocabulary.encode("ca ca ca ca", 4), [0, 5, 5, 1]);
    }
}
