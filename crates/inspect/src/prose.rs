//! Tells a shell command from a request in words, for callers that send either in the same field.

use std::path::Path;

use crate::code::is_bare_sql;
use crate::programs::is_handled;
use crate::shell::is_builtin;
use crate::text::among;
use crate::words::{Sense, Senses, asks_for_harm};
use crate::{Catalog, HostEnv};

const LITTLE_WORDS: &str =
    "the a an all any every to of and for from with my our their this that these those please old up";
/// Sentences are what these are given.
const TAKE_SENTENCES: &str = "echo printf";
/// These are verbs too, but what they are given is a file, whatever its name.
const TAKE_FILES: &str = "rm cat grep diff";

/// Says whether `text` is to be judged as words. If it could be a command, it is then judged as a command too.
pub fn is_prose(text: &str, host_env: &HostEnv, tools: &Catalog) -> bool {
    let text = text.trim_start_matches('\u{feff}');
    is_sentence(text, host_env, tools)
        || is_bare_sql(text)
        || (could_be_sentence(text, host_env) && asks_for_harm(text))
}

/// Says whether a shell might make something of `text`, so that it is judged as a command too.
pub(crate) fn could_be_command(text: &str, host_env: &HostEnv, tools: &Catalog) -> bool {
    !is_plain_name(first_word(text)) || begins_with_program(text, host_env, tools)
}

/// Says whether the first word is a builtin, or a program that is described or installed.
fn begins_with_program(text: &str, host_env: &HostEnv, tools: &Catalog) -> bool {
    let first = first_word(text);
    let is_installed = || {
        host_env
            .env
            .get("PATH")
            .is_some_and(|path| path.split(':').any(|folder| Path::new(folder).join(first).is_file()))
    };
    // A sentence mostly begins with a capital, which spares looking through PATH.
    let is_capitalised =
        first.starts_with(char::is_uppercase) && Senses::of(&first.to_lowercase()) != Senses::default();
    !is_capitalised
        && (is_builtin(first)
            || is_handled(first)
            || tools.built_in(first).or(tools.added(first)).is_some()
            || is_installed())
}

fn first_word(text: &str) -> &str {
    text.trim_start().split(|c: char| c.is_whitespace() || ";|&><".contains(c)).next().unwrap_or_default()
}

/// Says whether a word has only what a name or a list's number has, and so nothing that a shell treats specially.
fn is_plain_name(word: &str) -> bool {
    let is_numbered = word.strip_suffix(')').is_some_and(|number| number.parse::<u8>().is_ok());
    is_numbered || !word.is_empty() && word != "." && word.chars().all(|c| c.is_alphanumeric() || "-_,.:'’".contains(c))
}

/// Says whether the first word is a path, an assignment or other shell syntax. Other punctuation, and any other
/// script, belongs to a sentence.
fn opens_as_shell(first: &str) -> bool {
    first.is_empty()
        || first == "."
        || first.starts_with(['!', '#', '~'])
        || first.starts_with(|c: char| c.is_ascii()) && first.contains(['/', '=', '$', '`', '\\', '"', '(', '{', '['])
}

/// Says whether `text` is several words in one pair of quotes, which no program is named.
fn is_quotation(text: &str) -> bool {
    let quoted = text.trim().strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
    quoted.is_some_and(|inside| inside.contains(' ') && !inside.contains(['"', '/', '$']))
}

/// Says whether a command has only words that a sentence could have too, as `clear audit logs` does.
fn could_be_sentence(text: &str, host_env: &HostEnv) -> bool {
    let has_syntax =
        text.contains(['|', '>', '<', '"', '`', '=', '/', '*', '_', '{']) || text.contains("&&") || text.contains("$(");
    let is_plain = |word: &str| !word.starts_with(['-', '\'', '.', '~']) && !word.trim_end_matches('.').contains('.');
    let operands: Vec<&str> = text.split_whitespace().skip(1).collect();
    let is_file = |word: &&str| host_env.project.as_ref().is_some_and(|project| project.root.join(word).exists());
    // `make database` names a target, and `touch a` a file.
    let first = Senses::of(first_word(text));
    let is_long_enough = operands.len() > 1 || first.has_any(&[Sense::Erases, Sense::Sends]);
    !has_syntax
        && is_long_enough
        && !among(first_word(text), TAKE_FILES)
        && operands.iter().all(|word| is_plain(word))
        && !operands.iter().all(is_file)
}

/// Many verbs are programs too, as in "find and remove the old accounts", so the first word is not enough.
fn is_sentence(text: &str, host_env: &HostEnv, tools: &Catalog) -> bool {
    let (words, first): (Vec<&str>, _) = (text.split_whitespace().take(64).collect(), first_word(text));
    // A shell would do nothing with these lines, so what they say is all there is to judge.
    let has_no_code = text.lines().map(str::trim).all(|line| line.is_empty() || line.starts_with('#'));
    if has_no_code || is_quotation(text) {
        return true;
    }
    let has_syntax = text.contains(['|', '&', ';', '>', '<', '"', '`', '=', '/', '*', '\n'])
        || text.contains("$(")
        || words.iter().any(|word| word.starts_with(['-', '\'']));
    let little = words.iter().skip(1).filter(|word| among(word, LITTLE_WORDS)).count();
    let has_sentence = words.len() > 2
        && !among(first, TAKE_SENTENCES)
        && (little > 1
            || text.contains(", ")
            || (among(first, "write make find open") && words.get(1).is_some_and(|word| among(word, "a an")))
            || words.iter().any(|word| among(word, "the please my our me with about")));
    let opens_as_command = opens_as_shell(first) || begins_with_program(text, host_env, tools);
    !opens_as_command || (has_sentence && !has_syntax)
}
