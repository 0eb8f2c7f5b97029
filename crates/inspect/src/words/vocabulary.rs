//! Looks words up in `vocabulary.toml`.

include!(concat!(env!("OUT_DIR"), "/vocabulary.rs"));

/// All the senses of one word.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Senses(u128);

/// How a word is inflected.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Form {
    Base,
    /// This is a plural, or a verb's third person.
    WithS,
    Past,
    WithIng,
}

/// Each ending, with what takes its place in the base form.
const ENDINGS: [(&str, &str, Form); 8] = [
    ("s", "", Form::WithS),
    ("es", "", Form::WithS),
    ("ies", "y", Form::WithS),
    ("ed", "e", Form::Past),
    ("ed", "", Form::Past),
    ("ied", "y", Form::Past),
    ("ing", "e", Form::WithIng),
    ("ing", "", Form::WithIng),
];
const MIN_STEM_LEN: usize = 2;

impl Senses {
    /// Returns the senses of a word or a phrase just as it is spelt.
    pub(crate) fn of(word: &str) -> Self {
        let spelling = |start: u32, end: u32| SPELLINGS.get(start as usize..end as usize).unwrap_or_default();
        let found = WORDS.binary_search_by(|(start, end, _)| spelling(*start, *end).cmp(word));
        Self(found.ok().and_then(|place| WORDS.get(place)).map_or(0, |(_, _, bits)| *bits))
    }

    pub(crate) fn has(self, sense: Sense) -> bool {
        self.0 & (1 << sense as u32) != 0
    }

    pub(crate) fn has_any(self, senses: &[Sense]) -> bool {
        senses.iter().any(|sense| self.has(*sense))
    }

    /// Says whether the word means nothing by itself, though it may begin a phrase.
    pub(super) fn is_empty(self) -> bool {
        self.0 & !(1 << Sense::BeginsPhrase as u32) == 0
    }
}

/// Returns the base form of `word` that the vocabulary has, or else the word itself.
pub(super) fn base_of(word: &str) -> (String, Senses, Form) {
    let own = Senses::of(word);
    // The names of tools have plurals such as `logs`, which mean more in a sentence.
    let is_only_in_names = own.0 & !(1 << Sense::ReadsInNames as u32) == 0;
    if !own.is_empty() && !is_only_in_names {
        return (word.to_owned(), own, Form::Base);
    }
    if let Some(base) = value_in(IRREGULAR, word) {
        return (base.to_owned(), Senses::of(base), Form::Past);
    }
    let mut form = Form::Base;
    for (ending, replacement, its_form) in ENDINGS {
        let Some(stem) = word.strip_suffix(ending).filter(|stem| stem.len() >= MIN_STEM_LEN) else { continue };
        form = its_form;
        // `dropped` and `running` double their last letter.
        let undoubled = match stem.as_bytes() {
            [.., before, last] if before == last => stem.get(..stem.len() - 1),
            _ => None,
        };
        for base in [format!("{stem}{replacement}")].into_iter().chain(undoubled.map(str::to_owned)) {
            let senses = Senses::of(&base);
            // `thing` is no form of `the`.
            let is_little =
                senses.has_any(&[Sense::Determiners, Sense::Subjects, Sense::Pronouns, Sense::Asks, Sense::Negations]);
            if senses != Senses::default() && !is_little {
                return (base, senses, form);
            }
        }
    }
    // To `reactivate` or to `unban` is to change something.
    let repeats_or_undoes = ["re", "un", "de"].iter().filter_map(|prefix| word.strip_prefix(prefix)).any(|verb| {
        verb.len() > MIN_STEM_LEN
            && Senses::of(verb).has_any(&[
                Sense::Changes,
                Sense::Removes,
                Sense::Deploys,
                Sense::Sends,
                Sense::SwitchesOff,
            ])
    });
    (word.to_owned(), if repeats_or_undoes { Senses(1 << Sense::Changes as u32) } else { own }, form)
}

/// Returns the code of the currency of this name or sign.
pub(crate) fn currency_named(word: &str) -> Option<&'static str> {
    value_in(CURRENCIES, word)
}

pub(super) fn number_named(word: &str) -> Option<f64> {
    value_in(NUMBERS, word).map(|number| number as f64)
}

fn value_in<T: Copy>(table: &[(&str, T)], word: &str) -> Option<T> {
    table.get(table.binary_search_by(|(listed, _)| (*listed).cmp(word)).ok()?).map(|(_, value)| *value)
}
