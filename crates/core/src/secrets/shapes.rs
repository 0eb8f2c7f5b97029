//! Tokens and private keys that can be told by their shape alone.

use std::ops::Range;
use std::sync::LazyLock;

use aho_corasick::{AhoCorasick, AhoCorasickKind, MatchKind};

use super::keys::{KEY_END, KEY_START, fit_from_end, fit_from_start};
use super::names::GITHUB;

const MAX_BODY_LEN: usize = 255;
/// An Ed25519 key is one line, which begins like this. Git can show that line alone, in the heading of a hunk.
const ED25519_START: &str = "MC4CAQAwBQYDK2VwBCIEI";
/// Manuals show tokens with one of these in them.
const EXAMPLE_SIGNS: [&str; 4] = ["EXAMPLE", "example", "xxxxxxxx", "XXXXXXXX"];

/// One kind of token. A mask keeps its prefix, which says what was there.
pub(super) struct Shape {
    pub prefix: &'static str,
    /// The characters of its body, besides letters and digits.
    others: &'static str,
    min_len: usize,
    max_len: usize,
    /// The hosts that it logs in to. With none, it stands in ordinary requests, as in a signed address.
    pub hosts: &'static str,
}

const fn shape(prefix: &'static str, others: &'static str, lengths: [usize; 2], hosts: &'static str) -> Shape {
    Shape { prefix, others, min_len: lengths[0], max_len: lengths[1], hosts }
}

const STRIPE: &str = "api.stripe.com files.stripe.com";
const SHAPES: [Shape; 26] = [
    shape("ghp_", "", [30, MAX_BODY_LEN], GITHUB),
    shape("gho_", "", [30, MAX_BODY_LEN], GITHUB),
    shape("ghu_", "", [30, MAX_BODY_LEN], GITHUB),
    shape("ghs_", "", [30, MAX_BODY_LEN], GITHUB),
    shape("ghr_", "", [30, MAX_BODY_LEN], GITHUB),
    shape("github_pat_", "_", [40, MAX_BODY_LEN], GITHUB),
    shape("glpat-", "_-", [20, MAX_BODY_LEN], "gitlab.com"),
    shape("sk-ant-", "_-", [32, MAX_BODY_LEN], "api.anthropic.com"),
    shape("sk-proj-", "_-", [32, MAX_BODY_LEN], "api.openai.com"),
    shape("sk-or-v1-", "", [32, MAX_BODY_LEN], "openrouter.ai"),
    shape("sk-", "", [32, 64], "api.openai.com api.deepseek.com"),
    shape("sk_live_", "", [20, MAX_BODY_LEN], STRIPE),
    shape("rk_live_", "", [20, MAX_BODY_LEN], STRIPE),
    shape("xoxb-", "-", [24, MAX_BODY_LEN], "slack.com"),
    shape("xoxp-", "-", [24, MAX_BODY_LEN], "slack.com"),
    shape("npm_", "", [36, 36], "registry.npmjs.org registry.yarnpkg.com"),
    shape("pypi-AgE", "_-", [50, MAX_BODY_LEN], "upload.pypi.org test.pypi.org"),
    shape("hf_", "", [34, 40], "huggingface.co router.huggingface.co"),
    shape("dop_v1_", "", [64, 64], "api.digitalocean.com"),
    shape("afk_", "", [32, MAX_BODY_LEN], ""),
    shape("AKIA", "", [16, 16], ""),
    shape("ASIA", "", [16, 16], ""),
    shape("AIza", "_-", [35, 35], ""),
    // No service is ever sent a private key.
    shape(ED25519_START, "+/", [43, 43], "."),
    shape(KEY_START, "", [0, 0], "."),
    shape(KEY_END, "", [0, 0], "."),
];

static PREFIXES: LazyLock<Option<AhoCorasick>> = LazyLock::new(|| {
    let mut builder = AhoCorasick::builder();
    builder.match_kind(MatchKind::LeftmostLongest).kind(Some(AhoCorasickKind::NoncontiguousNFA));
    builder.build(shape_markers()).ok()
});

/// How far some bytes are a secret.
pub(super) enum Fit {
    No,
    /// The bytes end before that can be told.
    Undecided,
    /// These of the bytes are to be masked.
    Whole(Range<usize>),
}

/// Yields the text with which each kind of token or key begins.
pub fn shape_markers() -> impl Iterator<Item = &'static str> {
    SHAPES.iter().map(|shape| shape.prefix)
}

/// Returns the shape of a private key.
pub(super) fn of_key() -> Option<&'static Shape> {
    SHAPES.iter().find(|shape| shape.prefix == KEY_START)
}

/// Yields the hosts that `value` logs in to, if it is a token of a well-known shape.
pub fn token_hosts(value: &str) -> impl Iterator<Item = &'static str> {
    let is_whole = |shape: &&Shape| {
        value.starts_with(shape.prefix) && matches!(shape.fit(value.as_bytes(), 0, true), Fit::Whole(_))
    };
    SHAPES.iter().find(is_whole).into_iter().flat_map(|shape| shape.hosts.split_whitespace())
}

/// Yields each place where a token could begin, with its kind.
pub(super) fn candidates(bytes: &[u8]) -> Vec<(usize, &'static Shape)> {
    // Most texts are a receipt's few words, and are searched sooner than the automaton is built.
    if bytes.len() < 2048 {
        let shape_at = |at: usize| Some((at, SHAPES.iter().find(|shape| shape.begins(bytes, at))?));
        return (0..bytes.len()).filter_map(shape_at).collect();
    }
    let found = PREFIXES.iter().flat_map(|prefixes| prefixes.find_iter(bytes));
    found.filter_map(|found| Some((found.start(), SHAPES.get(found.pattern().as_usize())?))).collect()
}

/// Returns where a prefix begins that the end of `bytes` cuts short.
pub(super) fn cut_prefix(bytes: &[u8]) -> Option<usize> {
    (bytes.len().saturating_sub(ED25519_START.len())..bytes.len()).find(|at| {
        let tail = bytes.get(*at..).unwrap_or_default();
        SHAPES.iter().any(|shape| shape.prefix.as_bytes().starts_with(tail) && shape.may_begin_at(bytes, *at))
    })
}

impl Shape {
    /// Says whether this is the shape of a private key.
    pub(super) fn is_key(&self) -> bool {
        [KEY_START, KEY_END, ED25519_START].contains(&self.prefix)
    }

    fn begins(&self, bytes: &[u8], at: usize) -> bool {
        bytes.get(at) == self.prefix.as_bytes().first()
            && bytes.get(at..).is_some_and(|rest| rest.starts_with(self.prefix.as_bytes()))
    }

    /// A prefix that is also the end of a word, or of some base64, counts only at the start of one.
    fn may_begin_at(&self, bytes: &[u8], at: usize) -> bool {
        let is_ambiguous = ["sk-", "hf_", "AKIA", "ASIA", "AIza"].contains(&self.prefix);
        match bytes.get(..at).unwrap_or_default() {
            [.., b'\\', b'n'] => true,
            [.., before] => !is_ambiguous || !(before.is_ascii_alphanumeric() || b"+/".contains(before)),
            [] => true,
        }
    }

    /// Looks at the token whose prefix is at `at`. With `is_last`, no more bytes will follow.
    pub(super) fn fit(&self, bytes: &[u8], at: usize, is_last: bool) -> Fit {
        let start = at + self.prefix.len();
        let rest = bytes.get(start..).unwrap_or_default();
        if self.prefix == KEY_START {
            return fit_from_start(rest, start, is_last);
        }
        if self.prefix == KEY_END {
            return fit_from_end(bytes, at, is_last);
        }
        if !self.may_begin_at(bytes, at) {
            return Fit::No;
        }
        let is_in_body = |byte: &&u8| byte.is_ascii_alphanumeric() || self.others.as_bytes().contains(byte);
        let length = rest.iter().take(self.max_len + 1).take_while(is_in_body).count();
        if length == rest.len() && length <= self.max_len && !is_last {
            return Fit::Undecided;
        }
        let body = String::from_utf8_lossy(rest.get(..length).unwrap_or_default());
        let is_in_capitals = self.min_len == 16;
        if !(self.min_len..=self.max_len).contains(&length)
            || (is_in_capitals && body.contains(|c: char| c.is_ascii_lowercase()))
            || body.chars().all(|c| c.is_ascii_lowercase() || "_-".contains(c))
            || EXAMPLE_SIGNS.iter().any(|sign| body.contains(sign))
        {
            return Fit::No;
        }
        Fit::Whole(start..start + length)
    }
}
