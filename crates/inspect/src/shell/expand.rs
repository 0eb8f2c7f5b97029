//! Turns words into arguments: tildes, variables, substitutions, splitting, braces and wildcards.
//!
//! Bash expands braces first. Here they are expanded after variables, with every value quoted against them, which
//! gives the same words and runs each substitution once.

use super::patterns::{QUOTE, quote, unquote};
use super::syntax::{List, Piece};
use crate::files::Made;
use crate::text::{SOME_NAME, UNKNOWN};
use crate::walk::Walk;

/// Patterns being built from one word. The last is still open, if `open` says so.
#[derive(Default)]
struct Fields {
    patterns: Vec<String>,
    open: bool,
}

impl Fields {
    fn write(&mut self, write: impl FnOnce(&mut String)) {
        if !std::mem::replace(&mut self.open, true) {
            self.patterns.push(String::new());
        }
        if let Some(pattern) = self.patterns.last_mut() {
            write(pattern);
        }
    }

    fn push_quoted(&mut self, text: &str) {
        self.write(|pattern| quote(text, pattern));
    }

    /// The result of an unquoted expansion is split, and its wildcards stay live.
    fn push_split(&mut self, text: &str, separators: &str) {
        for c in text.chars() {
            match c {
                _ if separators.contains(c) => self.open = false,
                '{' | '}' | ',' | '~' | QUOTE => self.write(|pattern| pattern.extend([QUOTE, c])),
                _ => self.write(|pattern| pattern.push(c)),
            }
        }
    }
}

impl Walk<'_> {
    pub(super) fn expand_words(&mut self, words: &[Vec<Piece>]) -> Vec<String> {
        let mut arguments = Vec::new();
        for word in words {
            let mut fields = Fields::default();
            self.expand_pieces(word, false, &mut fields);
            for pattern in fields.patterns {
                for pattern in self.expand_braces(pattern) {
                    let pattern = self.expand_tilde(pattern);
                    arguments.extend(self.expand_wildcards(&pattern));
                }
            }
        }
        arguments
    }

    /// Expands a word where bash does no splitting or matching: an assignment, a here-document.
    pub(super) fn expand_to_text(&mut self, word: &[Piece]) -> String {
        let pattern = self.expand_to_pattern(word);
        unquote(&self.expand_tilde(pattern))
    }

    pub(super) fn expand_to_pattern(&mut self, word: &[Piece]) -> String {
        let mut fields = Fields::default();
        self.expand_pieces(word, true, &mut fields);
        fields.patterns.join(" ")
    }

    fn expand_pieces(&mut self, pieces: &[Piece], quoted: bool, fields: &mut Fields) {
        for piece in pieces {
            let values = match piece {
                Piece::Bare(text) => {
                    fields.write(|pattern| pattern.push_str(&text.replace(QUOTE, "\u{2}\u{2}")));
                    continue;
                }
                Piece::Literal(text) => {
                    fields.push_quoted(text);
                    continue;
                }
                Piece::DoubleQuoted(inner) => {
                    if inner.is_empty() {
                        fields.push_quoted("");
                    }
                    self.expand_pieces(inner, true, fields);
                    continue;
                }
                Piece::Parameter(parameter) => self.parameter_values(parameter),
                Piece::Substitution(list) => vec![self.subshell(list, None).trim_end_matches('\n').to_owned()],
                Piece::Process(list) => vec![self.process_substitution(list)],
                Piece::Arithmetic(inner) => vec![self.arithmetic(inner)],
                Piece::Array(items) => vec![self.expand_words(items).join(" ")],
            };
            let separators = self.scope.variables.get("IFS").and_then(|ifs| ifs.values.first().cloned());
            for (position, value) in values.iter().enumerate() {
                fields.open &= position == 0;
                match self.spend_bytes(value.len()) {
                    true if quoted => fields.push_quoted(value),
                    true => fields.push_split(value, separators.as_deref().unwrap_or(" \t\n")),
                    false => fields.push_quoted(UNKNOWN),
                }
            }
        }
    }

    fn process_substitution(&mut self, list: &List) -> String {
        let output = self.subshell(list, Some(UNKNOWN));
        let path = format!("/dev/fd/{}", 63 + self.made.len());
        self.made.insert(path.clone(), Made::Text(output));
        path
    }

    /// Numbers are not followed, but a name that the expression may assign no longer holds what it did.
    fn arithmetic(&mut self, expression: &[Piece]) -> String {
        let text = self.expand_to_text(expression);
        if text.contains("++") || text.contains("--") || text.contains('=') {
            let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
            for name in words.filter(|word| word.starts_with(|c: char| !c.is_ascii_digit())) {
                self.assign(name, vec![SOME_NAME.to_owned()], false);
            }
        }
        SOME_NAME.to_owned()
    }

    /// Also after the `=` of a word that looks like an assignment, such as `of=~/disk`.
    fn expand_tilde(&mut self, pattern: String) -> String {
        let name = super::syntax::leading_name(&pattern);
        let head = if pattern.get(name.len()..=name.len()) == Some("=") { name.len() + 1 } else { 0 };
        let Some((head, Some(tail))) =
            pattern.split_at_checked(head).map(|(head, tail)| (head, tail.strip_prefix('~')))
        else {
            return pattern;
        };
        let (user, path) = tail.split_at(tail.find('/').unwrap_or(tail.len()));
        let folder = match user {
            "" => self.variable("HOME").unwrap_or_else(|| self.home()),
            "+" => self.scope.folder().to_owned(),
            "-" => self.variable("OLDPWD").unwrap_or_else(|| UNKNOWN.to_owned()),
            "root" => "/root".to_owned(),
            _ if self.variable("USER").as_deref() == Some(user) => self.home(),
            _ if user.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c)) => format!("/home/{user}"),
            _ => return pattern,
        };
        let mut expanded = head.to_owned();
        quote(&folder, &mut expanded);
        expanded + path
    }
}
