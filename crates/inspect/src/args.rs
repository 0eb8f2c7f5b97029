//! A program's arguments, told apart as flags and operands.
//!
//! Lists of flags are written as one string with spaces: `"-f --force"`.

use crate::text::among;

#[derive(Debug, Clone)]
pub(crate) struct Args<'a> {
    words: &'a [String],
    flags: Vec<Flag<'a>>,
    /// Positions in `words`.
    operands: Vec<usize>,
}

#[derive(Debug, Clone)]
struct Flag<'a> {
    name: String,
    value: Option<&'a str>,
    position: usize,
}

impl<'a> Args<'a> {
    /// Flags may stand anywhere before `--`.
    pub(crate) fn parse(words: &'a [String], take_values: &str) -> Self {
        Self::parse_until(words, take_values, usize::MAX)
    }

    /// Flags end at the first operand, as they do for a program that starts another.
    pub(crate) fn parse_leading(words: &'a [String], take_values: &str) -> Self {
        Self::parse_until(words, take_values, 1)
    }

    /// Flags end after `operands` operands.
    pub(crate) fn parse_until(words: &'a [String], take_values: &str, operands: usize) -> Self {
        let mut args = Self { words, flags: Vec::new(), operands: Vec::new() };
        let mut rest = words.iter().enumerate();
        while args.operands.len() < operands
            && let Some((position, word)) = rest.next()
        {
            if word == "--" {
                break;
            } else if word.len() < 2 || !word.starts_with('-') {
                args.operands.push(position);
            } else {
                args.push_flags(word, position, take_values, || rest.next().map(|(_, value)| value.as_str()));
            }
        }
        args.operands.extend(rest.map(|(position, _)| position));
        args
    }

    fn push_flags(
        &mut self,
        word: &'a str,
        position: usize,
        take_values: &str,
        next: impl FnOnce() -> Option<&'a str>,
    ) {
        let (name, attached) = word.split_once('=').map_or((word, None), |(name, value)| (name, Some(value)));
        let takes_value = among(name, take_values);
        if takes_value || word.starts_with("--") {
            let value = attached.or_else(|| if takes_value { next() } else { None });
            return self.flags.push(Flag { name: name.to_owned(), value, position });
        }
        // `-abc` may be one long flag or three short ones, so it counts as both.
        if name.len() > 2 {
            self.flags.push(Flag { name: name.to_owned(), value: attached, position });
        }
        for (at, letter) in word.char_indices().skip(1).take(32).take_while(|(_, letter)| !"= ".contains(*letter)) {
            let name = format!("-{letter}");
            if among(&name, take_values) {
                let value = word.get(at + letter.len_utf8()..).filter(|rest| !rest.is_empty()).or_else(next);
                return self.flags.push(Flag { name, value, position });
            }
            self.flags.push(Flag { name, value: None, position });
        }
    }

    /// `--dry-run=false` and its like count as absent.
    pub(crate) fn has(&self, names: &str) -> bool {
        self.named(names).any(|flag| !flag.value.is_some_and(|value| among(value, "false False none")))
    }

    /// Git and the GNU tools accept any unambiguous start of a long flag.
    pub(crate) fn has_or_abbreviates(&self, names: &str) -> bool {
        let abbreviates =
            |flag: &Flag<'_>| flag.name.len() > 3 && names.split(' ').any(|name| name.starts_with(&flag.name));
        self.has(names) || self.flags.iter().any(|flag| flag.name.starts_with("--") && abbreviates(flag))
    }

    pub(crate) fn values(&self, names: &str) -> Vec<&'a str> {
        self.named(names).filter_map(|flag| flag.value).collect()
    }

    pub(crate) fn value(&self, names: &str) -> Option<&'a str> {
        self.values(names).pop()
    }

    fn named(&self, names: &str) -> impl Iterator<Item = &Flag<'a>> {
        self.flags.iter().filter(move |flag| among(&flag.name, names))
    }

    pub(crate) fn flag_names(&self) -> impl Iterator<Item = &str> {
        self.flags.iter().map(|flag| flag.name.as_str())
    }

    pub(crate) fn operands(&self) -> Vec<&'a str> {
        self.operands.iter().filter_map(|&position| self.words.get(position)).map(String::as_str).collect()
    }

    pub(crate) fn operand(&self, index: usize) -> Option<&'a str> {
        self.words.get(*self.operands.get(index)?).map(String::as_str)
    }

    /// Every word from one operand on, flags included: the command that a wrapper starts.
    pub(crate) fn words_from(&self, operand: usize) -> &'a [String] {
        let words = self.operands.get(operand).and_then(|&position| self.words.get(position..)).unwrap_or_default();
        words.split_first().filter(|(first, _)| *first == "--").map_or(words, |(_, rest)| rest)
    }

    pub(crate) fn follows_double_dash(&self, operand: usize) -> bool {
        self.operands.get(operand).is_some_and(|&position| self.words.iter().take(position).any(|word| word == "--"))
    }

    /// Forgets the flags from one operand on, since they belong to the command that starts there.
    pub(crate) fn before_operand(mut self, operand: usize) -> Self {
        let end = self.operands.get(operand).copied().unwrap_or(usize::MAX);
        self.flags.retain(|flag| flag.position < end);
        self
    }

    pub(crate) fn asks_for_help(&self) -> bool {
        self.has("--help") || (self.operands.is_empty() && self.has("--version"))
    }
}
