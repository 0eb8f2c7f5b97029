//! Which names hold secrets, which values are worth looking for, and which service each well-known name belongs to.

use std::ops::Range;

use crate::wildcard;

/// A shorter value would turn up in other text by chance.
pub(super) const MIN_VALUE_LEN: usize = 8;
/// Up to this length, letters of one case are taken for a word.
const MAX_WORD_LEN: usize = 11;
const COMMON_VALUES: &str = "administrator elasticsearch mysecretpassword password123 changeme123 12345678 placeholder";

const SECRET_WORDS: [&str; 11] =
    ["SECRET", "SECRETS", "PASS", "PASSPHRASE", "CREDENTIAL", "CREDENTIALS", "KEY", "AUTH", "PAT", "COOKIE", "SALT"];
const SECRET_ENDINGS: [&str; 9] =
    ["WEBHOOK", "TOKEN", "PASSWORD", "PASSWD", "APIKEY", "SECRET", "SECRETKEY", "ACCESSKEY", "PRIVATEKEY"];
const SECRET_NAMES: [&str; 6] = [
    "AFORGE_DATABASE_URL",
    "AFORGE_NATS_URL",
    "AFORGE_OTLP_HEADERS",
    "DBUS_SESSION_BUS_ADDRESS",
    "GPG_AGENT_INFO",
    "BW_SESSION",
];
const PUBLIC_ENDINGS: [&str; 10] = [
    "PARTITION_KEY",
    "PRIMARY_KEY",
    "ROUTING_KEY",
    "PROJECT_KEY",
    "CACHE_KEY",
    "PUBLIC_KEY",
    "SORT_KEY",
    "PUBLISHABLE_KEY",
    "SIGNINGKEY",
    "OLD_PWD",
];

/// A remote service whose credentials have well-known names.
pub struct Service {
    /// Patterns of the variables' names, with spaces between.
    names: &'static str,
    /// Patterns of its hosts, with spaces between.
    pub hosts: &'static str,
    /// Whether it is a package registry.
    pub is_registry: bool,
}

const fn service(names: &'static str, hosts: &'static str) -> Service {
    Service { names, hosts, is_registry: false }
}

const fn registry(names: &'static str, hosts: &'static str) -> Service {
    Service { names, hosts, is_registry: true }
}

pub(super) const GITHUB: &str = "github.com api.github.com uploads.github.com codeload.github.com raw.githubusercontent.com *.pkg.github.com ghcr.io";

/// A domain under which strangers can have hosts of their own is never listed whole.
const SERVICES: [Service; 24] = [
    registry("NPM_TOKEN NPM_AUTH_TOKEN NODE_AUTH_TOKEN YARN_NPM_AUTH_TOKEN", "registry.npmjs.org registry.yarnpkg.com"),
    registry("CARGO_REGISTRY_TOKEN", "crates.io"),
    registry("HF_TOKEN HUGGING_FACE_HUB_TOKEN HUGGINGFACE_*", "huggingface.co router.huggingface.co"),
    registry("PYPI_* TWINE_PASSWORD UV_PUBLISH_* POETRY_PYPI_TOKEN_*", "upload.pypi.org test.pypi.org"),
    service("GH_TOKEN GH_PAT GITHUB_TOKEN GITHUB_PAT GITHUB_PERSONAL_ACCESS_TOKEN GITHUB_API_TOKEN", GITHUB),
    service("GITLAB_TOKEN GL_TOKEN GITLAB_PRIVATE_TOKEN", "gitlab.com"),
    service("ANTHROPIC_* CLAUDE_CODE_OAUTH_TOKEN", "api.anthropic.com"),
    service("OPENAI_*", "api.openai.com"),
    service("GEMINI_API_KEY GOOGLE_API_KEY", "generativelanguage.googleapis.com maps.googleapis.com"),
    service("OPENROUTER_*", "openrouter.ai"),
    service("DEEPSEEK_*", "api.deepseek.com"),
    service("GROQ_*", "api.groq.com"),
    service("MISTRAL_*", "api.mistral.ai"),
    service("STRIPE_SECRET_KEY STRIPE_API_KEY STRIPE_KEY", "api.stripe.com files.stripe.com"),
    service("SLACK_*TOKEN", "slack.com"),
    service("SLACK_WEBHOOK*", "hooks.slack.com"),
    service("SENDGRID_*", "api.sendgrid.com"),
    service("SENTRY_AUTH_TOKEN", "sentry.io"),
    service("VERCEL_TOKEN", "api.vercel.com"),
    service("NETLIFY_AUTH_TOKEN", "api.netlify.com"),
    service("CLOUDFLARE_API_* CF_API_*", "api.cloudflare.com"),
    service("DIGITALOCEAN_*", "api.digitalocean.com"),
    service("FLY_API_TOKEN FLY_ACCESS_TOKEN", "api.fly.io api.machines.dev"),
    service("HEROKU_API_KEY", "api.heroku.com"),
];

/// Returns the service that a variable of this name logs in to, if it is a well-known one.
pub fn service_of_variable(name: &str) -> Option<&'static Service> {
    SERVICES.iter().find(|service| service.names.split(' ').any(|pattern| wildcard(pattern, name)))
}

/// Says whether a name is that of a secret, or of the way to one. It may be spelt `API_KEY`, `apiKey` or `api-key`.
pub fn is_secret_variable(name: &str) -> bool {
    let name = in_capitals(name);
    // Git reads a numbered list of settings from the first of these, and fails if one is missing.
    if name.starts_with("GIT_CONFIG_KEY_") || PUBLIC_ENDINGS.iter().any(|ending| name.ends_with(ending)) {
        return false;
    }
    if SECRET_NAMES.contains(&name.as_str()) || name.ends_with("_PWD") {
        return true;
    }
    name.split('_')
        .map(|word| word.trim_end_matches(|c: char| c.is_ascii_digit()))
        .any(|word| SECRET_WORDS.contains(&word) || SECRET_ENDINGS.iter().any(|ending| word.ends_with(ending)))
}

/// Spells a name in capitals, with an underscore between its words.
pub(super) fn in_capitals(name: &str) -> String {
    let mut spelt = String::with_capacity(name.len());
    let mut previous = '_';
    for c in name.chars() {
        if c.is_ascii_uppercase() && previous.is_ascii_lowercase() {
            spelt.push('_');
        }
        spelt.push(if c.is_ascii_alphanumeric() { c.to_ascii_uppercase() } else { '_' });
        previous = c;
    }
    spelt
}

/// Says whether a value is worth looking for in other text. A short one, a word, a name or a path would turn up by chance.
pub fn may_be_secret(value: &str) -> bool {
    if value.len() < MIN_VALUE_LEN || is_path(value) || value.starts_with(['<', '[']) || value.contains("${") {
        return false;
    }
    let is_word = value.len() <= MAX_WORD_LEN
        && value.starts_with(|c: char| c.is_ascii_alphabetic())
        && value.chars().skip(1).all(|c| c.is_ascii_lowercase());
    let is_identifier = value.contains('_') && value.chars().all(|c| c.is_ascii_lowercase() || c == '_');
    !is_word && !is_identifier && !COMMON_VALUES.split(' ').any(|common| value.eq_ignore_ascii_case(common))
}

/// A key in base64 can begin with a slash too, but has capitals and digits and no dot.
fn is_path(value: &str) -> bool {
    let is_like_base64 = value.len() >= 20
        && value.chars().filter(char::is_ascii_uppercase).count() * 5 > value.len()
        && !value.contains(['.', '_', '-']);
    (value.starts_with('/') && !is_like_base64) || ["./", "../", "~/"].iter().any(|start| value.starts_with(start))
}

/// Yields the place of the password in each URL of `text`, with that URL's host.
pub fn url_passwords(text: &str) -> impl Iterator<Item = (Range<usize>, &str)> {
    text.match_indices("://").filter_map(|(at, marker)| {
        let start = at + marker.len();
        let authority = text.get(start..)?.split(|c: char| c.is_whitespace() || "/\"'<>`".contains(c)).next()?;
        let (login, host) = authority.rsplit_once('@')?;
        // A login with no password is a token if it is too long to be a name.
        let skipped = login.find(':').map(|colon| colon + 1).or((login.len() >= 20).then_some(0))?;
        Some((start + skipped..start + login.len(), host))
    })
}

/// Yields the place of each password inside a connection string: `a=b;Password=…`, `?password=…` or `user:…@tcp(host)`.
pub(super) fn inner_passwords(text: &str) -> impl Iterator<Item = Range<usize>> {
    let named = text.match_indices('=').filter_map(|(at, _)| {
        let (before, name) = text.get(..at)?.rsplit_once([';', '?', '&', ' '])?;
        let length = text.get(at + 1..)?.split(|c: char| c.is_whitespace() || ";&\"'".contains(c)).next()?.len();
        let name = name.to_ascii_lowercase();
        let is_password = ["pwd", "password", "secret", "token", "key"].iter().any(|ending| name.ends_with(ending));
        (is_password && before.contains(['=', ':'])).then_some(at + 1..at + 1 + length)
    });
    let of_go = text.find("@tcp(").and_then(|end| Some(text.get(..end)?.find(':')? + 1..end));
    named.chain(of_go)
}
