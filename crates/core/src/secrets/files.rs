//! Finds the secret values in a file of settings: `.env`, INI, TOML, YAML, JSON, XML, `.netrc` or a shell's start-up.

use std::ops::Range;

use super::names::{MIN_VALUE_LEN, in_capitals, inner_passwords, is_secret_variable, url_passwords};
use super::{may_be_secret, token_hosts};

/// Whatever looks random under a name with one of these words is still no secret.
const PUBLIC_WORDS: &str = "ID PUBLIC PUBLISHABLE HOST NAME USER USERNAME VERSION SHA COMMIT HASH BUCKET MODEL PATH DIR \
    FILE REGION IMAGE TAG URL URI ENDPOINT DOMAIN EMAIL ARN TYPE";
/// A name that ends in one of these says something about a secret, and does not hold it.
const ABOUT_ENDINGS: &str = "NAME HEADER TYPE METHOD MODE PROVIDER DOMAIN HOST REGION ALGORITHM PREFIX FILE PATH TTL \
    EXPIRY ISSUER AUDIENCE USER USERNAME EMAIL HELPER COMMAND";
const MIN_RANDOM_LEN: usize = 12;

/// A secret that a file gives to a name.
pub struct Assignment {
    /// The name as the file has it. It is empty for the password in a URL that stands alone.
    pub name: String,
    /// Where the value is in the file, without its quotes.
    pub range: Range<usize>,
    /// The host that the file ties it to, as in `//host/:_authToken=` or a URL.
    pub host: Option<String>,
}

/// Returns the secrets in `text`, in order. With `takes_random`, a value that looks random counts under most names.
pub fn secrets_in(text: &str, takes_random: bool) -> Vec<Assignment> {
    let mut found = Vec::new();
    let mut offset = if text.starts_with('\u{feff}') { '\u{feff}'.len_utf8() } else { 0 };
    let mut machine = None;
    while let Some(line) = text.get(offset..).and_then(|rest| rest.split_inclusive('\n').next()) {
        let mut end = offset + line.len();
        let assigned = assignment_in(text, offset..end);
        let mut passwords = url_passwords(line).peekable();
        if passwords.peek().is_some() {
            let name = assigned.as_ref().map_or("", |(name, _)| name);
            for (range, host) in passwords {
                let range = offset + range.start..offset + range.end;
                found.push(Assignment { name: name.to_owned(), range, host: Some(host.to_ascii_lowercase()) });
            }
        } else if let Some((name, range)) = assigned {
            end = end.max(range.end);
            if is_secret(name, text.get(range.clone()).unwrap_or_default(), takes_random) {
                let scoped = name.strip_prefix("//").and_then(|scoped| scoped.rsplit_once(':'));
                let host = scoped.and_then(|(address, _)| address.split('/').next()).map(str::to_ascii_lowercase);
                found.push(Assignment { name: scoped.map_or(name, |(_, name)| name).to_owned(), range, host });
            } else {
                for inner in inner_passwords(text.get(range.clone()).unwrap_or_default()) {
                    let range = range.start + inner.start..range.start + inner.end;
                    found.push(Assignment { name: name.to_owned(), range, host: None });
                }
            }
        } else {
            add_netrc_password(line, offset, &mut machine, &mut found);
        }
        offset = end;
    }
    found.retain(|assignment| {
        let value = text.get(assignment.range.clone()).unwrap_or_default();
        !value.is_empty() && !value.starts_with("${") && !value.starts_with("$(")
    });
    found
}

/// Reads `NAME=value`, `name: value`, `"name": "value"` or `<name>value</name>`. A quoted value may span lines.
fn assignment_in(text: &str, line: Range<usize>) -> Option<(&str, Range<usize>)> {
    let whole = text.get(line.clone())?;
    for tag in ["<password>", "<passphrase>", "<token>"] {
        if let Some(start) = whole.find(tag).map(|at| at + tag.len()) {
            let length = whole.get(start..)?.find('<')?;
            return Some((tag.trim_matches(['<', '>']), line.start + start..line.start + start + length));
        }
    }
    // A value that is commented out may still work.
    let unmarked = whole.trim_start_matches([' ', '\t', '#', ';', '{']);
    let rest = unmarked.strip_prefix("export ").unwrap_or(unmarked).trim_start();
    let separator = if rest.starts_with("//") { rest.find('=')? } else { rest.find(['=', ':'])? };
    let name = rest.get(..separator)?.trim().trim_matches(['"', '\'']);
    if name.is_empty() || name.contains(char::is_whitespace) {
        return None;
    }
    let value = rest.get(separator + 1..)?.trim_start_matches([' ', '\t']);
    let start = line.end - value.len();
    if let Some(quote) = value.chars().next().filter(|c| "\"'`".contains(*c))
        && let Some(length) = quoted_len(text.get(start + 1..)?, quote)
    {
        return Some((name, start + 1..start + 1 + length));
    }
    let bare = value.split(" #").next()?.trim_end();
    Some((name, start..start + bare.len()))
}

fn quoted_len(text: &str, quote: char) -> Option<usize> {
    let is_end = |(at, _): &(usize, &str)| quote == '\'' || !text.get(..*at).is_some_and(|inner| inner.ends_with('\\'));
    text.match_indices(quote).find(is_end).map(|(at, _)| at)
}

fn add_netrc_password(line: &str, offset: usize, machine: &mut Option<String>, found: &mut Vec<Assignment>) {
    let (mut previous, mut position) = ("", offset);
    for piece in line.split_inclusive(char::is_whitespace) {
        let word = piece.trim_end();
        if previous == "machine" && !word.is_empty() {
            *machine = Some(word.to_ascii_lowercase());
        } else if previous == "password" && machine.is_some() {
            let range = position..position + word.len();
            found.push(Assignment { name: previous.to_owned(), range, host: machine.clone() });
        }
        previous = if word.is_empty() { previous } else { word };
        position += piece.len();
    }
}

fn is_secret(name: &str, value: &str, takes_random: bool) -> bool {
    let name = in_capitals(name);
    if token_hosts(value).next().is_some() || value.contains("PRIVATE KEY-----") {
        return true;
    }
    if name.contains("PUBLIC_") || ABOUT_ENDINGS.split_whitespace().any(|word| name.rsplit('_').next() == Some(word)) {
        return false;
    }
    if value.contains("://") {
        return name.contains("WEBHOOK") || value.contains("://hooks.");
    }
    if is_secret_variable(&name) {
        return !matches!(value.to_ascii_lowercase().as_str(), "true" | "false" | "0" | "1");
    }
    let is_public = name.split('_').any(|word| PUBLIC_WORDS.split_whitespace().any(|public| public == word));
    takes_random && !is_public && value.len() >= MIN_VALUE_LEN && may_be_secret(value) && looks_random(value)
}

fn looks_random(value: &str) -> bool {
    let is_mixed = |run: &str| {
        run.len() >= MIN_RANDOM_LEN
            && run.chars().filter(char::is_ascii_digit).count() >= 2
            && run.contains(|c: char| c.is_ascii_alphabetic())
    };
    !value.contains(' ') && value.split(|c: char| !c.is_ascii_alphanumeric()).any(is_mixed)
}
