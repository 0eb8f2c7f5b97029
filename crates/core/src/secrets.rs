//! Recognises secrets by their shape or by the name beside them.
//!
//! A masked value never contains shell syntax, so masking cannot hide from an approver what a command does.

use std::sync::LazyLock;

use regex_lite::{Captures, Regex};

const MAX_VALUES_FOLLOWED: usize = 32;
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

static SHAPES: [Shape; 8] = [
    shape!(
        ["secret", "token", "pass", "pwd", "key", "credential"],
        r#"(?i)((?:secret|token|pass(?:word|wd|phrase)?|_pwd|(?:api|access|private|secret)[_-]?key|credentials?)\\?["']?(?:=|:[ ]?)\\?["']?)[\w+/.,:=@%!#^*~-]{3,}"#
    ),
    shape!(
        ["--pass", "--token", "--secret", "-key"],
        r#"(--(?:password|passphrase|token|secret|api-key|access-key|secret-key)[ ]+["']?)[\w+@%!#^][\w+/.,:=@%!#^*~-]{2,}"#
    ),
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
            "eyj"
        ],
        r"\b(gh[pousr]_|github_pat_|glpat-|sk-|[sr]k_live_|xox[abprs]-|AKIA|ASIA|AIza|npm_|pypi-|hf_|afk_|eyJ)[A-Za-z0-9][\w.-]{15,}"
    ),
    shape!(["private key-----"], r"(-----BEGIN [A-Z ]*PRIVATE KEY-----)(?:(?:\s|\\n)*[A-Za-z0-9+/=]{16,})+"),
];

pub fn mask_secrets(text: &str) -> String {
    likely_patterns(text)
        .fold(text.to_owned(), |text, pattern| pattern.replace_all(&text, format!("{MASK}${{at}}")).into_owned())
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
    likely_patterns(text).fold(text.to_owned(), |text, pattern| {
        pattern.replace_all(&text, |found: &Captures<'_>| masked(&text, found)).into_owned()
    })
}

/// Whether a variable's value is worth looking for in other text. A short one, a word or a path would turn up by chance.
pub fn may_be_secret(value: &str) -> bool {
    value.len() >= 8 && !value.starts_with('/') && !value.chars().all(|c| c.is_ascii_lowercase())
}

/// Masks text that comes from `command`, where a secret may stand without the name that gave it away.
pub(crate) fn masker_for(command: &str) -> impl Fn(&str) -> String {
    let matches = likely_patterns(command).flat_map(|pattern| pattern.captures_iter(command));
    let values = matches
        .filter_map(|found| Some(found.get(0)?.as_str().strip_prefix(found.get(1)?.as_str())?.trim_end_matches('@')));
    // A value that looks like a word or a path may be one that an approver needs to see.
    let is_opaque = |value: &&str| {
        value.len() >= 8 && value.contains(|c: char| c.is_ascii_digit()) && !value.starts_with(['/', '~', '.', '-'])
    };
    let values: Vec<&str> = values.filter(is_opaque).take(MAX_VALUES_FOLLOWED).collect();
    move |text| values.iter().fold(mask_secrets(text), |text, value| text.replace(value, "[masked]"))
}

fn likely_patterns(text: &str) -> impl Iterator<Item = &'static Regex> + use<> {
    let lower = text.to_ascii_lowercase();
    SHAPES
        .iter()
        .filter(move |shape| shape.hints.iter().any(|hint| lower.contains(hint)))
        .filter_map(|shape| shape.pattern.as_ref())
}

/// Whether a variable's name says that it holds a secret, or the way to one.
pub fn is_secret_variable(name: &str) -> bool {
    const WORDS: [&str; 10] =
        ["SECRET", "SECRETS", "PASS", "PASSPHRASE", "CREDENTIAL", "CREDENTIALS", "KEY", "AUTH", "PAT", "COOKIE"];
    const ENDINGS: [&str; 6] = ["WEBHOOK", "TOKEN", "PASSWORD", "PASSWD", "APIKEY", "SECRET"];
    const NAMES: [&str; 7] = [
        "AFORGE_DATABASE_URL",
        "AFORGE_NATS_URL",
        "AFORGE_OTLP_HEADERS",
        "MYSQL_PWD",
        "DBUS_SESSION_BUS_ADDRESS",
        "GPG_AGENT_INFO",
        "BW_SESSION",
    ];
    let name = name.to_ascii_uppercase();
    // Git reads a numbered list of settings from the first of these, and fails if one is missing.
    if name.starts_with("GIT_CONFIG_KEY_")
        || ["CACHE_KEY", "PUBLIC_KEY", "SORT_KEY"].iter().any(|ending| name.ends_with(ending))
    {
        return false;
    }
    NAMES.contains(&name.as_str())
        || name.split('_').any(|word| WORDS.contains(&word) || ENDINGS.iter().any(|ending| word.ends_with(ending)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_pattern_compiles() {
        assert!(SHAPES.iter().all(|shape| shape.pattern.is_some()));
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
