//! Finds the lines of a private key, from the line that begins it or from the one that ends it.
//!
//! The end matters because `tail`, and the context in a diff, show a key without its beginning.

use std::ops::Range;

use super::shapes::Fit;

pub(super) const KEY_START: &str = "-----BEGIN ";
pub(super) const KEY_END: &str = "-----END ";
const KEY_LABEL_ENDS: [&str; 2] = ["PRIVATE KEY-----", "PRIVATE KEY BLOCK-----"];
/// Source code has these between the lines of a key.
const QUOTING: &[u8] = b"\"',";
const MAX_KEY_LEN: usize = 16 * 1024;
const MIN_KEY_LINE_LEN: usize = 40;
pub(super) const MAX_LABELLED_LINE_LEN: usize = 400;
/// An RSA key of 4,096 bits has fifty lines.
const MAX_LINES_BEFORE_END: usize = 64;
/// An unfinished line that ends in this much base64 may become a key's.
const MIN_CUT_LINE_LEN: usize = 12;

/// `rest` follows `-----BEGIN `, and is at `offset`. A key's lines may be parted by `\n` spelt out, as in JSON.
pub(super) fn fit_from_start(rest: &[u8], offset: usize, is_last: bool) -> Fit {
    let undecided = || if is_last { Fit::No } else { Fit::Undecided };
    let rest = rest.get(..MAX_KEY_LEN).unwrap_or(rest);
    let label_len = rest.iter().take(64).take_while(|byte| byte.is_ascii_uppercase() || b" -".contains(byte)).count();
    if label_len == rest.len() {
        return undecided();
    }
    let label = String::from_utf8_lossy(rest.get(..label_len).unwrap_or_default());
    let Some(mut position) = KEY_LABEL_ENDS.iter().find_map(|end| Some(label.find(end)? + end.len())) else {
        return Fit::No;
    };
    let mut body: Option<Range<usize>> = None;
    let mut has_labels = false;
    loop {
        match rest.get(position..).unwrap_or_default() {
            [] | [b'\\'] if !is_last && rest.len() < MAX_KEY_LEN => return Fit::Undecided,
            [b'\\', b'n' | b'r', ..] => position += 2,
            [byte, ..] if byte.is_ascii_whitespace() || QUOTING.contains(byte) => position += 1,
            [b'+' | b'.', next, ..] if next.is_ascii_whitespace() => position += 1,
            line => {
                let length = line.iter().take_while(|byte| is_base64(byte)).count();
                if length < MIN_KEY_LINE_LEN {
                    let end = memchr::memchr(b'\n', line);
                    if end.is_none() && !is_last && line.len() < MAX_LABELLED_LINE_LEN {
                        return Fit::Undecided;
                    }
                    let whole_line = line.get(..end.unwrap_or(line.len())).unwrap_or_default();
                    if let Some(label_len) = label_len_in(whole_line, has_labels) {
                        position += label_len;
                        has_labels = true;
                        continue;
                    }
                }
                if length == line.len() && !is_last && rest.len() < MAX_KEY_LEN {
                    return Fit::Undecided;
                }
                if length == 0 || (body.is_none() && length < MIN_KEY_LINE_LEN) {
                    break;
                }
                body = Some(body.map_or(position, |body| body.start)..position + length);
                position += length;
                if length < MIN_KEY_LINE_LEN {
                    break;
                }
            }
        }
    }
    body.map_or(Fit::No, |body| Fit::Whole(offset + body.start..offset + body.end))
}

pub(super) fn is_base64(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || b"+/=".contains(byte)
}

/// Returns the length of what `grep -n`, `cat -n` or a diff has put before a line of a key. After a line that had such a
/// label, the key's short last line counts too.
fn label_len_in(line: &[u8], follows_label: bool) -> Option<usize> {
    let line = without_quoting(line);
    let key_len = line.iter().rev().take_while(|byte| is_base64(byte)).count();
    let is_key = key_len >= MIN_KEY_LINE_LEN || (follows_label && key_len > 0);
    (is_key && key_len < line.len() && line.len() < MAX_LABELLED_LINE_LEN).then_some(line.len() - key_len)
}

/// Leaves out what closes a line that is a string in source code, such as `\n" +` or `",`.
fn without_quoting(line: &[u8]) -> &[u8] {
    let line = line.trim_ascii_end();
    let open = line.strip_suffix(b"+").or(line.strip_suffix(b",")).unwrap_or(line).trim_ascii_end();
    let Some(inner) = open.strip_suffix(b"\"").or(open.strip_suffix(b"'")) else { return line };
    inner.strip_suffix(b"\\n").unwrap_or(inner)
}

/// Looks at the lines before the `-----END ` that is at `at`.
pub(super) fn fit_from_end(bytes: &[u8], at: usize, is_last: bool) -> Fit {
    let rest = bytes.get(at + KEY_END.len()..).unwrap_or_default();
    let label_len = rest.iter().take(64).take_while(|byte| byte.is_ascii_uppercase() || b" -".contains(byte)).count();
    let label = String::from_utf8_lossy(rest.get(..label_len).unwrap_or_default());
    if !KEY_LABEL_ENDS.iter().any(|end| label.contains(end)) {
        return if label_len == rest.len() && !is_last { Fit::Undecided } else { Fit::No };
    }
    key_lines_before(bytes, at).map_or(Fit::No, Fit::Whole)
}

/// Returns where the last lines of `bytes` begin, if they could turn out to be those before a key's end.
pub(super) fn cut_key(bytes: &[u8]) -> Option<usize> {
    let last = base64_ending(bytes, bytes.len());
    let is_cut = last.len() >= MIN_CUT_LINE_LEN && has_both_cases(bytes, &last);
    key_lines_before(bytes, bytes.len()).map(|lines| lines.start).or(is_cut.then_some(last.start))
}

/// Returns the key's lines that come just before the line in which `at` lies. Only the last of them may be short.
fn key_lines_before(bytes: &[u8], at: usize) -> Option<Range<usize>> {
    let mut line_end = line_break_before(bytes, at)?;
    let end = base64_ending(bytes, line_end).end;
    let mut start = None;
    for number in 0..MAX_LINES_BEFORE_END {
        let run = base64_ending(bytes, line_end);
        if run.len() >= MIN_KEY_LINE_LEN && has_both_cases(bytes, &run) {
            start = Some(run.start);
        } else if number > 0 || run.is_empty() {
            break;
        }
        let Some(earlier) = line_break_before(bytes, run.start) else { break };
        line_end = earlier;
    }
    Some(start?..end)
}

fn line_break_before(bytes: &[u8], at: usize) -> Option<usize> {
    let from = at.saturating_sub(MAX_LABELLED_LINE_LEN);
    Some(from + memchr::memrchr(b'\n', bytes.get(from..at)?)?)
}

/// Returns the run of base64 with which the line that ends at `end` ends.
fn base64_ending(bytes: &[u8], end: usize) -> Range<usize> {
    let line = bytes.get(..end).unwrap_or_default();
    let line = line.strip_suffix(b"\r").unwrap_or(line);
    let length = line.iter().rev().take(MAX_LABELLED_LINE_LEN).take_while(|byte| is_base64(byte)).count();
    line.len() - length..line.len()
}

/// A commit's id or a checksum has letters of one case.
pub(super) fn has_both_cases(bytes: &[u8], run: &Range<usize>) -> bool {
    let run = bytes.get(run.clone()).unwrap_or_default();
    run.iter().any(u8::is_ascii_lowercase) && run.iter().any(u8::is_ascii_uppercase)
}

/// Yields each whole line of a key in `found`, without whatever a diff or a search has put before it.
pub(super) fn whole_lines(found: &[u8]) -> impl Iterator<Item = &[u8]> {
    let runs = found.split(|byte| !is_base64(byte)).filter(|run| run.len() >= MIN_KEY_LINE_LEN);
    // The first byte may be a diff's `+`, or the `n` of a line break that is spelt out.
    runs.filter_map(|run| run.get(1..))
}
