//! Brace expansion and wildcards.

use std::path::Path;

use glob::{MatchOptions, Pattern};

use crate::text::{UNKNOWN, is_known, known_prefix};
use crate::walk::Walk;

/// A brace or a wildcard yields this many words at most. One partly unknown word stands for the rest.
const MAX_WORDS: usize = 512;

/// Marks the next character of a pattern as quoted. Like NUL, it has no business in a command.
pub(super) const QUOTE: char = '\u{2}';

pub(super) fn quote(text: &str, pattern: &mut String) {
    for c in text.chars() {
        if matches!(c, '*' | '?' | '[' | ']' | '{' | '}' | ',' | '~' | QUOTE) {
            pattern.push(QUOTE);
        }
        pattern.push(c);
    }
}

/// Each character of a pattern, its offset, and whether it is live rather than quoted.
fn characters(pattern: &str) -> impl Iterator<Item = (usize, char, bool)> {
    let mut chars = pattern.char_indices();
    std::iter::from_fn(move || match chars.next()? {
        (_, QUOTE) => chars.next().map(|(at, c)| (at, c, false)),
        (at, c) => Some((at, c, true)),
    })
}

pub(super) fn unquote(pattern: &str) -> String {
    characters(pattern).map(|(_, c, _)| c).collect()
}

fn has_wildcard(pattern: &str) -> bool {
    characters(pattern).any(|(_, c, live)| live && matches!(c, '*' | '?' | '['))
}

/// An unclosed bracket makes no pattern, and then only the same text matches.
pub(super) fn compile(pattern: &str) -> Option<Pattern> {
    let mut syntax = String::new();
    for (_, c, live) in characters(pattern) {
        match c {
            '*' if live && syntax.ends_with('*') => {}
            '^' if live && syntax.ends_with('[') => syntax.push('!'),
            _ if live => syntax.push(c),
            _ => syntax.push_str(&Pattern::escape(c.encode_utf8(&mut [0; 4]))),
        }
    }
    Pattern::new(&syntax).ok()
}

pub(crate) fn wildcard_matches(pattern: &str, text: &str) -> bool {
    pattern == text || (has_wildcard(pattern) && compile(pattern).is_some_and(|pattern| pattern.matches(text)))
}

/// The first innermost brace group that expands: what is before it, its alternatives, and what is after.
fn first_group(pattern: &str) -> Option<(&str, Vec<String>, &str)> {
    let mut open: Vec<(usize, Vec<usize>)> = Vec::new();
    for (at, c, _) in characters(pattern).filter(|(_, _, live)| *live) {
        match (c, open.last_mut()) {
            ('{', _) => open.push((at, Vec::new())),
            (',', Some((_, commas))) => commas.push(at),
            ('}', Some(_)) => {
                let (start, commas) = open.pop()?;
                let edges: Vec<usize> = [start].into_iter().chain(commas).chain([at]).collect();
                let parts = edges.iter().zip(edges.iter().skip(1)).filter_map(|(from, to)| pattern.get(from + 1..*to));
                let alternatives = match parts.collect::<Vec<_>>().as_slice() {
                    [only] => sequence(only),
                    several => Some(several.iter().map(|&part| part.to_owned()).collect()),
                };
                if let Some(alternatives) = alternatives {
                    return Some((pattern.get(..start)?, alternatives, pattern.get(at + 1..)?));
                }
            }
            _ => {}
        }
    }
    None
}

/// A long run of numbers is told by its two ends and an unknown middle.
fn sequence(range: &str) -> Option<Vec<String>> {
    let (first, last) = Some(range).filter(|range| range.len() < 48)?.split_once("..")?;
    match (first.parse::<i32>(), last.parse::<i32>(), first.parse::<char>(), last.parse::<char>()) {
        (Ok(from), Ok(to), ..) if from.abs_diff(to) < 32 && (first == "0" || !first.starts_with('0')) => {
            Some((from.min(to)..=from.max(to)).map(|number| number.to_string()).collect())
        }
        (Ok(_), ..) => Some(vec![first.to_owned(), format!("1{UNKNOWN}"), last.to_owned()]),
        (_, _, Ok(from @ 'A'..='z'), Ok(to @ 'A'..='z')) => {
            Some((from.min(to)..=from.max(to)).map(String::from).collect())
        }
        _ => None,
    }
}

impl Walk<'_> {
    pub(super) fn expand_braces(&mut self, pattern: String) -> Vec<String> {
        let (mut done, mut waiting) = (Vec::new(), vec![pattern]);
        while let Some(pattern) = waiting.pop() {
            match first_group(&pattern) {
                None => done.push(pattern),
                Some((before, alternatives, after))
                    if done.len() < MAX_WORDS && self.spend_bytes(pattern.len().saturating_mul(alternatives.len())) =>
                {
                    waiting.extend(alternatives.iter().rev().map(|middle| format!("{before}{middle}{after}")));
                }
                Some((before, ..)) => done.push(format!("{}{UNKNOWN}", before.split('{').next().unwrap_or_default())),
            }
        }
        done
    }

    /// The files that a pattern matches now. As in bash, a pattern that matches nothing stays as it is.
    pub(crate) fn expand_wildcards(&mut self, pattern: &str) -> Vec<String> {
        let literal = unquote(pattern);
        if !self.scope.is_local() || !is_known(pattern) || !has_wildcard(pattern) {
            return vec![literal];
        }
        let mut found = vec![String::new()];
        let components: Vec<&str> = pattern.split('/').collect();
        for (position, component) in components.iter().enumerate() {
            let separator = if position + 1 < components.len() { "/" } else { "" };
            found = match compile(component).filter(|_| has_wildcard(component)) {
                Some(matcher) => found.iter().flat_map(|folder| self.matches_in(folder, &matcher, separator)).collect(),
                None => found.iter().map(|folder| format!("{folder}{}{separator}", unquote(component))).collect(),
            };
            if found.len() > MAX_WORDS {
                let stem = literal.split(['*', '?', '[']).next().unwrap_or_default();
                found.truncate(MAX_WORDS);
                found.push(format!("{}{stem}{UNKNOWN}", if stem.is_empty() { "./" } else { "" }));
            }
        }
        found.retain(|path| !is_known(path) || self.exists(path));
        if found.is_empty() { vec![literal] } else { found }
    }

    fn matches_in(&mut self, folder: &str, matcher: &Pattern, separator: &str) -> Vec<String> {
        if known_prefix(folder) != folder {
            return vec![folder.to_owned()];
        }
        let options = MatchOptions { require_literal_leading_dot: true, ..MatchOptions::new() };
        let mut names = Vec::new();
        for real in self.resolve(&format!("{folder}."), true) {
            let entries = std::fs::read_dir(Path::new(&real)).into_iter().flatten().flatten();
            let listed: Vec<String> = entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
            if !self.spend(1 + listed.len() / 64) {
                break;
            }
            names.extend(listed.into_iter().filter(|name| matcher.matches_with(name, options)));
            if matcher.as_str() == "*" {
                self.swept.insert(real);
            }
        }
        names.sort();
        names.iter().map(|name| format!("{folder}{name}{separator}")).collect()
    }
}
