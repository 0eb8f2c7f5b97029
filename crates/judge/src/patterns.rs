//! How the lists in `aforge.toml` match commands.
//!
//! What loosens is read narrowly, and what tightens is read widely.

use aforge_core::wildcard;
use serde::Deserialize;

/// Stands for a word that is unknown or was cut off.
const UNKNOWN: char = '…';

/// Words in which `*` matches any text.
#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct CommandPattern {
    pub text: String,
}

impl TryFrom<String> for CommandPattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.split_whitespace().find(|word| ["&&", "||", "|", ";"].contains(word)) {
            _ if text.trim().is_empty() => {
                Err("a command pattern is empty; write one such as \"git push *\"".to_owned())
            }
            Some(operator) => {
                Err(format!("a pattern is one command, so it cannot contain `{operator}`; list each one"))
            }
            None => Ok(Self { text: text.split_whitespace().collect::<Vec<_>>().join(" ") }),
        }
    }
}

impl CommandPattern {
    /// Word for word. Only a last `*` stands for further words, or for unknown ones.
    pub(crate) fn matches_whole(&self, command: &[String]) -> bool {
        let (mut patterns, mut words) = (self.text.split(' ').peekable(), command.iter());
        while let Some(pattern) = patterns.next() {
            if pattern == "*" && patterns.peek().is_none() {
                return true;
            }
            if !words.next().is_some_and(|word| !word.contains(UNKNOWN) && wildcard(pattern, word)) {
                return false;
            }
        }
        words.next().is_none()
    }

    /// The program, wherever it lives, and then the other words in any order among any others.
    pub(crate) fn matches_within(&self, command: &[String]) -> bool {
        let mut patterns = self.text.split(' ');
        let base_name = |path: &'_ str| path.rsplit('/').next().unwrap_or_default().to_owned();
        let (Some(program), Some((first, words))) = (patterns.next(), command.split_first()) else { return false };
        let is_given = |pattern: &str, word: &str| {
            wildcard(pattern, word)
                || (word.starts_with('-') && word.split('=').next() == Some(pattern))
                || in_cluster(pattern, word)
        };
        // Some agents write `_` for the `-` in an MCP server's name.
        let name = |word: &str| if word.starts_with("mcp__") { word.replace('-', "_") } else { base_name(word) };
        wildcard(&name(program), &name(first))
            && patterns.all(|pattern| pattern == "*" || words.iter().any(|word| is_given(pattern, word)))
    }
}

/// Whether short flags such as `-rf` are all among those of `-fvr`.
fn in_cluster(pattern: &str, word: &str) -> bool {
    let letters = |text: &'_ str| {
        text.strip_prefix('-').filter(|rest| rest.chars().all(|c| c.is_ascii_alphabetic())).map(str::to_owned)
    };
    letters(pattern)
        .zip(letters(word))
        .is_some_and(|(wanted, given)| !wanted.is_empty() && wanted.chars().all(|c| given.contains(c)))
}
