//! The ways in which programs commonly write a value: as it is, escaped, in a URL, in base64 and in hex.

use base64::prelude::{BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE_NO_PAD, Engine as _};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::names::MIN_VALUE_LEN;

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
/// A longer value is looked for piece by piece, so that little output ever has to wait.
const MAX_PIECE_LEN: usize = 512;
const MIN_START_LEN: usize = 12;

/// One way to write a secret.
#[derive(PartialEq, Eq)]
pub(super) struct Spelling {
    pub bytes: Vec<u8>,
    /// Whether an encoder may have broken it into lines.
    pub may_wrap: bool,
    /// This much of its start is enough to count, since output is often cut short.
    pub min_len: usize,
}

/// Returns the spellings of `value`. A value of several lines is also printed one line at a time, as by `grep`.
pub(super) fn spellings_of(value: &str) -> Vec<Spelling> {
    let mut spellings = Vec::new();
    let lines = value.lines().flat_map(|line| line.split("\\n")).map(str::trim);
    for mut line in lines.filter(|line| !line.starts_with("-----")) {
        while line.len() >= MIN_VALUE_LEN {
            let cut = if line.len() < MAX_PIECE_LEN * 2 { line.len() } else { line.floor_char_boundary(MAX_PIECE_LEN) };
            let (piece, rest) = line.split_at(cut);
            add_spellings(piece, &mut spellings);
            line = rest;
        }
    }
    spellings
}

fn add_spellings(piece: &str, spellings: &mut Vec<Spelling>) {
    let mut add = |text: String, may_wrap: bool| {
        // The start of a value that is made of words could be anything's.
        let start_len = (text.len() / 2 + 1).max(MIN_START_LEN);
        let is_start_enough = text == piece && text.get(..start_len).is_some_and(looks_random);
        let min_len = if is_start_enough { start_len } else { text.len() };
        let spelling = Spelling { bytes: text.into_bytes(), may_wrap, min_len };
        if spelling.bytes.len() >= MIN_VALUE_LEN && !spellings.contains(&spelling) {
            spellings.push(spelling);
        }
    };
    add(piece.to_owned(), false);
    let quoted = piece.replace('\\', "\\\\").replace('"', "\\\"");
    // The JSON of Python, of PHP and of Go each escapes more than it must.
    let in_ascii = with_unicode_escapes(&quoted, |c| !c.is_ascii());
    add(in_ascii.replace('/', "\\/"), false);
    add(in_ascii, false);
    add(with_unicode_escapes(&quoted, |c| "<>&".contains(c)), false);
    add(quoted, false);
    let in_url = utf8_percent_encode(piece, RESERVED).to_string();
    add(in_url.replace("%20", "+"), false);
    add(in_url.replace("%2F", "/"), false);
    add(with_lower_case_escapes(&in_url), false);
    add(in_url, false);
    add(hex::encode(piece), true);
    add(hex::encode_upper(piece), true);
    // In longer data a value can start at any of three places in a group. Characters that it shares are left out.
    for (offset, shared) in [(0, 0), (1, 2), (2, 3)] {
        let padded = [vec![0; offset].as_slice(), piece.as_bytes()].concat();
        for encoder in [BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE_NO_PAD] {
            add(encoder.encode(&padded).get(shared..padded.len() * 4 / 3).unwrap_or_default().to_owned(), true);
        }
    }
}

fn looks_random(text: &str) -> bool {
    text.as_bytes().array_windows().filter(|[a, b]| a.is_ascii_digit() && b.is_ascii_alphabetic()).count() >= 2
}

fn with_unicode_escapes(text: &str, is_escaped: impl Fn(char) -> bool) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        if is_escaped(c) {
            escaped.extend(c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
        } else {
            escaped.push(c);
        }
    }
    escaped
}

fn with_lower_case_escapes(encoded: &str) -> String {
    let mut since_percent = usize::MAX;
    let lowered = encoded.chars().map(|c| {
        since_percent = if c == '%' { 0 } else { since_percent.saturating_add(1) };
        if since_percent <= 2 { c.to_ascii_lowercase() } else { c }
    });
    lowered.collect()
}
