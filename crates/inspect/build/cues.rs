//! Works out, for each pattern of a sign of injection, the words without which it cannot match.
//!
//! Compiling all the patterns takes several times as long as the rest of a hook, and most texts need none of them.

use std::cmp::Reverse;
use std::error::Error;
use std::fmt::Write;

use regex_syntax::hir::literal::Extractor;
use regex_syntax::hir::{Hir, HirKind};

use crate::signs::{SIGNS, WORDS};

const MAX_WORDS_IN_CUE: usize = 200;

/// Returns the source of a table in which each row has a sign's index, one of its patterns, that pattern's cues, and the
/// length of its longest match.
pub(crate) fn patterns() -> Result<String, Box<dyn Error>> {
    let mut rows = String::new();
    for (sign, (.., forms)) in SIGNS.iter().enumerate() {
        for branch in forms.iter().flat_map(|form| branches(form)) {
            let pattern = WORDS.iter().fold(branch.to_owned(), |pattern, (name, words)| pattern.replace(name, words));
            // Words are ASCII, since Unicode's classes would make the patterns many times larger.
            let pattern = pattern.replace(r"\b", r"(?-u:\b)").replace(r"\w", "[a-z0-9_]").replace(r"\d", "[0-9]");
            let parsed = regex_syntax::parse(&pattern)?;
            let max_len = parsed.properties().maximum_len();
            writeln!(rows, "({sign}, {pattern:?}, {:?}, {max_len:?}),", cues_of(&parsed))?;
        }
    }
    Ok(format!("&[{rows}]"))
}

/// Splits a pattern at each `|` that is outside its brackets.
fn branches(form: &str) -> impl Iterator<Item = &str> {
    let (mut depth, mut is_escaped, mut is_in_class) = (0, false, false);
    form.split(move |c| {
        match c {
            _ if is_escaped => is_escaped = false,
            '\\' => is_escaped = true,
            '[' | ']' => is_in_class = c == '[',
            _ if is_in_class => {}
            '(' => depth += 1,
            ')' => depth -= 1,
            '|' => return depth == 0,
            _ => {}
        }
        false
    })
}

/// A match holds one word of every cue. A tab parts two words, and a carriage return two cues. The rarest cue comes first.
fn cues_of(pattern: &Hir) -> String {
    let parts = if let HirKind::Concat(parts) = pattern.kind() { parts } else { std::slice::from_ref(pattern) };
    let mut cues: Vec<(usize, String)> = Vec::new();
    for start in 0..parts.len() {
        let rest = Hir::concat(parts.iter().skip(start).cloned().collect());
        let beginnings = Extractor::new().limit_total(MAX_WORDS_IN_CUE).extract(&rest);
        let (Some(words), Some(shortest @ 2..)) = (beginnings.literals(), beginnings.min_literal_len()) else {
            continue;
        };
        // A long word may have been cut in the middle of a character.
        let words: Vec<&str> =
            words.iter().map(|word| word.as_bytes().utf8_chunks().next().map_or("", |chunk| chunk.valid())).collect();
        cues.push((shortest, words.join("\t")));
    }
    cues.sort_by_key(|(shortest, _)| Reverse(*shortest));
    cues.into_iter().map(|(_, words)| words).collect::<Vec<_>>().join("\r")
}
