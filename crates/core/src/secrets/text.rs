//! Masks text that is kept or shown and never edited: receipts, previews, notices and diagnostics.
//!
//! Here a value is also masked by the name beside it. Masking never hides a substitution or a command of the shell, so
//! it cannot keep from an approver what a command does.

use std::path::PathBuf;
use std::sync::{LazyLock, PoisonError, RwLock};

use regex_lite::{Captures, Regex};

use super::names::in_capitals;
use super::{Secrets, is_secret_variable};

const MAX_PROJECTS_REMEMBERED: usize = 8;
const MAX_VALUES_FOLLOWED: usize = 32;
const MAX_WORD_LEN: usize = 24;
const MASK: &str = "${1}[masked]";

/// Each pattern's first group is kept, and the rest of its match is masked. The hints are lower-case text of which a
/// match must contain one; they spare most commands from compiling any pattern.
struct Shape {
    hints: &'static [&'static str],
    pattern: LazyLock<Option<Regex>>,
}

macro_rules! shape {
    ($hints:expr, $pattern:expr) => {
        Shape { hints: &$hints, pattern: LazyLock::new(|| Regex::new($pattern).ok()) }
    };
}

/// Text that will be used is masked by these few names, and by no others.
static CERTAIN_NAMES: [Shape; 2] = [
    shape!(
        ["secret", "token", "pass", "pwd", "key", "credential"],
        r#"(?i)((?:secret|token|pass(?:word|wd|phrase)?|_pwd|(?:api|access|private|secret)[_-]?key|credentials?)\\?["']?(?:=|:[ ]?)\\?["']?)[\w+/.,:=@%!#^*~-]{3,}"#
    ),
    shape!(
        ["--pass", "--token", "--secret", "-key"],
        r#"(--(?:password|passphrase|token|secret|api-key|access-key|secret-key)[ ]+["']?)[\w+@%!#^][\w+/.,:=@%!#^*~-]{2,}"#
    ),
];

static SHAPES: [Shape; 6] = [
    shape!(["bearer ", "basic ", "token "], r"(?i)((?:authorization:[ ]?(?:basic|token)|bearer)[ ]+)[\w+/.=~-]{6,}"),
    shape!(["://"], r"(://[\w.%+-]*:)[\w.%+=!*,~^-]+(?P<at>@)"),
    shape!(["curl "], r#"([ ](?:-u|--user)[ =]?["']?[\w.@+-]+:)[\w+/.,=@%!#^*~-]+"#),
    shape!(
        ["mysql", "mariadb", "sshpass"],
        r#"((?:(?:mysql|mariadb)\w*[ ](?:[\w.=@ -]*[ ])?-p|sshpass -p[ ]?)["']?)[\w+.,=@%!#^*~-]+"#
    ),
    shape!(
        [
            "ghp_",
            "gho_",
            "ghu_",
            "ghs_",
            "ghr_",
            "github_pat_",
            "glpat-",
            "sk-",
            "k_live_",
            "xox",
            "akia",
            "asia",
            "aiza",
            "npm_",
            "pypi-",
            "hf_",
            "afk_",
            "dop_v1_",
            "eyj"
        ],
        r"\b(gh[pousr]_|github_pat_|glpat-|sk-|[sr]k_live_|xox[abprs]-|AKIA|ASIA|AIza|npm_|pypi-|hf_|afk_|dop_v1_|eyJ)[A-Za-z0-9][\w.-]{15,}"
    ),
    shape!(["private key-----"], r"(-----BEGIN [A-Z ]*PRIVATE KEY-----)(?:(?:\s|\\n)*[A-Za-z0-9+/=]{16,})+"),
];

/// The secrets of the projects that this process has worked in. They are kept here, and not handed down, so that no
/// caller of [`mask_secrets`] can forget them.
static REMEMBERED: RwLock<Vec<(Option<PathBuf>, Secrets)>> = RwLock::new(Vec::new());

/// Has [`mask_secrets`] mask these values from now on, in place of those that the project had before.
pub fn remember_secrets(project: Option<PathBuf>, secrets: &Secrets) {
    let mut remembered = REMEMBERED.write().unwrap_or_else(PoisonError::into_inner);
    remembered.retain(|(other, _)| *other != project);
    remembered.insert(0, (project, secrets.without_shapes().with_public()));
    remembered.truncate(MAX_PROJECTS_REMEMBERED);
}

/// Masks only the values that were given to [`remember_secrets`].
pub fn mask_known_values(text: &str) -> String {
    let remembered = REMEMBERED.read().unwrap_or_else(PoisonError::into_inner);
    let knowing = remembered.iter().filter(|(_, secrets)| !secrets.known().is_empty());
    knowing.fold(text.to_owned(), |text, (_, secrets)| secrets.mask(&text))
}

/// Masks known values, whatever has a secret's shape, and whatever stands beside a secret's name.
pub fn mask_secrets(text: &str) -> String {
    let mut text = mask_known_values(text);
    for range in named_values(&text).into_iter().rev() {
        text.replace_range(range, "[masked]");
    }
    likely_patterns(&text).fold(text, |text, pattern| pattern.replace_all(&text, format!("{MASK}${{at}}")).into_owned())
}

/// Returns the place of each value that follows a secret's name, as in `NAME=value`, `name: "value"` or `--name value`.
fn named_values(text: &str) -> Vec<std::ops::Range<usize>> {
    let is_in_name = |c: char| c.is_ascii_alphanumeric() || "_-".contains(c);
    let mut values = Vec::new();
    let mut position = 0;
    while let Some(start) = text.get(position..).and_then(|rest| Some(position + rest.find(is_in_name)?)) {
        let rest = text.get(start..).unwrap_or_default();
        let name = rest.split(|c| !is_in_name(c)).next().unwrap_or_default();
        position = start + name.len();
        let is_in_mask = text.get(..start).is_some_and(|before| before.ends_with("[masked:"));
        if !is_in_mask
            && (name.starts_with("--") || may_lead_to_value(text.as_bytes().get(position..).unwrap_or_default()))
            && is_secret_variable(name)
            && let Some(value) = value_after(text, position, name)
        {
            position = value.end;
            values.push(value);
        }
    }
    values
}

/// Most words of a receipt are followed by another plain word, and telling that is much quicker than reading a name.
fn may_lead_to_value(rest: &[u8]) -> bool {
    let next_word = rest.trim_ascii_start().iter().take(MAX_WORD_LEN + 1).take_while(|byte| **byte != b' ');
    next_word.enumerate().any(|(at, byte)| at == MAX_WORD_LEN || byte.is_ascii_digit() || b"=:\"']".contains(byte))
}

/// Returns the place of the value that follows `name`, which ends at `end`.
fn value_after(text: &str, end: usize, name: &str) -> Option<std::ops::Range<usize>> {
    let after_name = text.get(end..)?.trim_start_matches(['\\', '"', '\'', ']']);
    let after_space = after_name.trim_start_matches([' ', '\t']);
    let separator = [":=", "=>", "=", ":"].into_iter().find(|sign| after_space.starts_with(sign));
    let after_separator = after_space.get(separator.map_or(0, str::len)..)?;
    let is_assignment = separator == Some("=") && after_space.len() == after_name.len();
    let value = if is_assignment { after_separator } else { after_separator.trim_start_matches([' ', '\t']) };
    let start = text.len() - value.len();
    let unescaped = value.strip_prefix('\\').unwrap_or(value);
    let quote = unescaped.chars().next().filter(|c| "\"'".contains(*c));
    let start = quote.map_or(start, |_| text.len() - unescaped.len() + 1);
    let inner = text.get(start..)?;
    let is_bare = |c: char| c.is_alphanumeric() || "_+/.,:=@%!#^*~-".contains(c);
    let mut length = inner.find(|c| !is_bare(c)).unwrap_or(inner.len());
    if let Some(quote) = quote
        && let Some(whole) = quoted_value(text, start, quote)
    {
        length = whole;
    }
    let value = inner.get(..length)?;
    let is_opaque = length >= 8 && value.contains(|c: char| c.is_ascii_digit()) && !value.contains(['/', '.']);
    // `key` and `auth` alone are everyday words, and so is any name with only a space after it, unless it is a flag.
    let is_everyday = ["KEY", "AUTH", "PAT", "PASS"].contains(&in_capitals(name).trim_matches('_'))
        && name.contains(|c: char| c.is_ascii_lowercase());
    let is_flag_value = name.starts_with("--") && !value.starts_with(['-', '/', '.', '~']);
    let is_likely = match separator {
        _ if is_everyday => is_opaque && (separator.is_some() || is_flag_value),
        Some(_) => true,
        None => after_space.len() < after_name.len() && (is_flag_value || is_opaque),
    };
    (is_likely && length >= 3 && !value.starts_with("[masked") && !value.starts_with("//"))
        .then_some(start..start + length)
}

/// Returns the length of the quoted value at `start`, unless it could be a command that only seems to be quoted.
fn quoted_value(text: &str, start: usize, quote: char) -> Option<usize> {
    let value = text.get(start..)?.split_once(quote)?.0.trim_end_matches('\\');
    let line = text.get(..start)?.rsplit('\n').next()?;
    let opens_quote = !line.matches(quote).count().is_multiple_of(2);
    let has_command = value.contains(['\n', '`']) || value.contains("$(");
    let could_be_commands = value.contains(' ') && value.contains([';', '|', '&', '>']);
    let is_variable = quote == '"' && value.starts_with('$');
    (opens_quote && !has_command && !could_be_commands && !is_variable).then_some(value.len())
}

/// For text that goes on to be used, where masking `token: uint256` or `token=self.token` would spoil it. In a file's
/// contents, only a token or a key with a shape of its own is masked.
pub fn mask_certain_secrets(text: &str, is_file: bool) -> String {
    const PREFIXES: [&str; 7] = ["AKIA", "AIza", "ghp_", "gho_", "ghs_", "github_pat_", "glpat-"];
    const CODE: [&str; 9] = ["0x", "uint", "int", "float", "base", "utf", "sha", "token", "/"];
    const PLACE_MARKERS: [&str; 6] = ["page", "next", "cursor", "continuation", "sync", "resume"];
    let masked = |text: &str, found: &Captures<'_>| {
        let group = |index| found.get(index).map_or("", |group| group.as_str());
        let (whole, kept, at) = (group(0), group(1), group(2));
        let value = whole.strip_prefix(kept).unwrap_or_default().trim_end_matches([',', '.', ':']);
        let is_named = kept.ends_with(['=', ':', ' ', '"', '\'']) || kept.ends_with("-p");
        let before =
            text.get(..found.get(0).map_or(0, |whole| whole.start())).unwrap_or_default().trim_end_matches(['_', '-']);
        let word_before =
            before.rsplit(|c: char| !c.is_ascii_alphabetic()).next().unwrap_or_default().to_ascii_lowercase();
        let is_other = PLACE_MARKERS.iter().any(|marker| word_before.ends_with(marker))
            || CODE.iter().any(|start| value.to_ascii_lowercase().starts_with(start))
            || (value.contains(['.', ':']) && value.len() < 40);
        let is_opaque = value.len() >= 6 && value.contains(|c: char| c.is_ascii_digit());
        let is_secret = match is_named {
            true => !is_file && (!at.is_empty() || (is_opaque && !is_other)),
            false => is_opaque || kept.starts_with("-----") || PREFIXES.contains(&kept),
        };
        let after = whole.get(kept.len() + value.len()..).unwrap_or_default();
        if is_secret { format!("{kept}[masked]{at}{after}") } else { whole.to_owned() }
    };
    likely_among(&CERTAIN_NAMES, text).chain(likely_patterns(text)).fold(text.to_owned(), |text, pattern| {
        pattern.replace_all(&text, |found: &Captures<'_>| masked(&text, found)).into_owned()
    })
}

/// Masks text that comes from `command`, where a secret may stand without the name that gave it away.
pub(crate) fn masker_for(command: &str) -> impl Fn(&str) -> String {
    let matches = likely_patterns(command).flat_map(|pattern| pattern.captures_iter(command));
    let values = matches
        .filter_map(|found| Some(found.get(0)?.as_str().strip_prefix(found.get(1)?.as_str())?.trim_end_matches('@')));
    let values = values.chain(named_values(command).into_iter().filter_map(|range| command.get(range)));
    // A value that looks like a word or a path may be one that an approver needs to see.
    let is_opaque = |value: &&str| {
        value.len() >= 8 && value.contains(|c: char| c.is_ascii_digit()) && !value.starts_with(['/', '~', '.', '-'])
    };
    let values: Vec<&str> = values.filter(is_opaque).take(MAX_VALUES_FOLLOWED).collect();
    move |text| values.iter().fold(mask_secrets(text), |text, value| text.replace(value, "[masked]"))
}

fn likely_patterns(text: &str) -> impl Iterator<Item = &'static Regex> + use<> {
    likely_among(&SHAPES, text)
}

fn likely_among(shapes: &'static [Shape], text: &str) -> impl Iterator<Item = &'static Regex> + use<> {
    let lower = text.to_ascii_lowercase();
    // Most hints have a byte that the text lacks, and that is quicker to tell than to search for them.
    let bits_of = |text: &str| text.bytes().fold(0_u128, |bits, byte| bits | 1 << (byte & 0x7f));
    let present = bits_of(&lower);
    let is_in_text = move |hint: &&str| bits_of(hint) & !present == 0 && lower.contains(hint);
    shapes.iter().filter(move |shape| shape.hints.iter().any(&is_in_text)).filter_map(|shape| shape.pattern.as_ref())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_pattern_compiles() {
        assert!(SHAPES.iter().chain(&CERTAIN_NAMES).all(|shape| shape.pattern.is_some()));
    }

    #[test]
    fn secrets_are_masked_and_the_rest_is_kept() {
        let token = format!("ghp_{}", "a1".repeat(18));
        for (text, masked) in [
            ("API_KEY=abc123 make", "API_KEY=[masked] make"),
            ("PGPASSWORD='hunter2' psql", "PGPASSWORD='[masked]' psql"),
            ("login --password hunter2 -v", "login --password [masked] -v"),
            ("curl -H 'Authorization: Bearer abc.def.ghi' x", "curl -H 'Authorization: Bearer [masked]' x"),
            ("curl -u sam:hunter2 x", "curl -u sam:[masked] x"),
            ("psql postgres://app:hunter2@db/app", "psql postgres://app:[masked]@db/app"),
            ("mysql -u root -phunter2 shop", "mysql -u root -p[masked] shop"),
            (r#"{"password": "hunter2"}"#, r#"{"password": "[masked]"}"#),
            (&format!("echo {token}"), "echo ghp_[masked]"),
            ("TOKEN=$(rm -rf src) make", "TOKEN=$(rm -rf src) make"),
            ("TOKEN=abc;rm -rf src", "TOKEN=[masked];rm -rf src"),
            ("SECRET_KEY_BASE=abc123 GH_PAT=abc123 x", "SECRET_KEY_BASE=[masked] GH_PAT=[masked] x"),
            ("DB_PASSWORD_PROD='a$b&c' x", "DB_PASSWORD_PROD='[masked]' x"),
            (r#"echo 'const apiKey = "two words";'"#, r#"echo 'const apiKey = "[masked]";'"#),
            ("set aws_secret_access_key abcd1234efgh", "set aws_secret_access_key [masked]"),
            ("echo 'TOKEN='; rm -r src; echo ''", "echo 'TOKEN='; rm -r src; echo ''"),
            (r#"TOKEN="$(rm -r src)" make"#, r#"TOKEN="$(rm -r src)" make"#),
            ("TOKEN= rm -r src", "TOKEN= rm -r src"),
            ("sorted(a, key=len)", "sorted(a, key=len)"),
            ("grep -n token src/lexer.rs", "grep -n token src/lexer.rs"),
            ("curl http://localhost:8080/a", "curl http://localhost:8080/a"),
        ] {
            assert_eq!(mask_secrets(text), masked);
        }
    }

    #[test]
    fn text_that_will_be_used_loses_only_what_is_surely_secret() {
        for code in [
            "def f(password: str, token=self.token2)",
            "secret: Option<u8>",
            "sk-learn-is-a-library-name",
            "password = x",
            "f(secret: Uint8Array, token: uint256, token=token_v2)",
            "/list?pageToken=CgkI12345",
        ] {
            assert_eq!(mask_certain_secrets(code, false), code);
        }
        for (text, masked) in [
            ("password=hunter2, and more", "password=[masked], and more"),
            ("postgres://app:words@db/app", "postgres://app:[masked]@db/app"),
            (&format!("AKIA{}", "Q".repeat(16)), "AKIA[masked]"),
            (&format!("key sk-{}", "a1".repeat(12)), "key sk-[masked]"),
        ] {
            assert_eq!(mask_certain_secrets(text, false), masked);
            assert_eq!(mask_certain_secrets(text, true) == text, text.starts_with('p'));
        }
    }

    #[test]
    fn a_secret_stays_masked_where_it_is_expanded() {
        assert_eq!(masker_for("export A_TOKEN=second98765; echo $A_TOKEN")("echo second98765"), "echo [masked]");
        assert_eq!(masker_for("TOKEN=/home/a1b2; rm -r $TOKEN")("rm -r /home/a1b2"), "rm -r /home/a1b2");
    }

    #[test]
    fn secret_variables_are_known_by_name() {
        for name in ["GITHUB_TOKEN", "AWS_SECRET_ACCESS_KEY", "PGPASSWORD", "SSH_AUTH_SOCK", "npm_config__authToken"] {
            assert!(is_secret_variable(name), "{name}");
        }
        for name in ["PATH", "PWD", "GIT_AUTHOR_NAME", "KEYBOARD", "TOKENIZERS_PARALLELISM", "GIT_CONFIG_KEY_0"] {
            assert!(!is_secret_variable(name), "{name}");
        }
    }
}
