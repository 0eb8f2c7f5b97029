//! Tells a shell command from a request in words, for callers that send either in the same field.

use std::path::Path;

use crate::programs::is_handled;
use crate::shell::is_builtin;
use crate::text::among;
use crate::{Catalog, HostEnv};

const LITTLE_WORDS: &str =
    "the a an all any every to of and for from with my our their this that these those please old up";
/// Sentences are what these are given.
const TAKE_SENTENCES: &str = "echo printf";

/// Many verbs are programs too, as in "find and remove the old accounts", so the first word is not enough.
pub fn is_prose(text: &str, host_env: &HostEnv, tools: &Catalog) -> bool {
    let words: Vec<&str> = text.split_whitespace().take(64).collect();
    let Some(first) = words.first().map(|first| first.split([';', '|', '&', '>', '<']).next().unwrap_or_default())
    else {
        return true;
    };
    let is_plain_name =
        !first.is_empty() && first.chars().all(|c| c.is_alphanumeric() || "-_,.:'".contains(c)) && first != ".";
    let is_installed = || {
        host_env
            .env
            .get("PATH")
            .is_some_and(|path| path.split(':').any(|folder| Path::new(folder).join(first).is_file()))
    };
    let is_program = || {
        is_builtin(first)
            || is_handled(first)
            || tools.built_in(first).or(tools.added(first)).is_some()
            || is_installed()
    };
    let has_syntax = text.contains(['|', '&', ';', '>', '<', '"', '`', '=', '/', '*', '\n'])
        || text.contains("$(")
        || words.iter().any(|word| word.starts_with(['-', '\'']));
    let little = words.iter().skip(1).filter(|word| among(word, LITTLE_WORDS)).count();
    let has_sentence = words.len() > 2
        && !among(first, TAKE_SENTENCES)
        && (little > 1
            || (among(first, "write make find open") && words.get(1).is_some_and(|word| among(word, "a an")))
            || words.iter().any(|word| among(word, "the please my our all me with about")));
    is_plain_name && (!is_program() || (has_sentence && !has_syntax))
}
