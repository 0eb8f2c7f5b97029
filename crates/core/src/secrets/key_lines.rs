//! Finds lines from the middle of a private key. They look like any other base64, so they are told by their values.

use std::collections::HashSet;
use std::ops::{Range, RangeInclusive};
use std::sync::LazyLock;

use super::Secrets;
use super::keys::{MAX_LABELLED_LINE_LEN, has_both_cases, is_base64};

/// A line has 64 characters in PEM, and 70 in OpenSSH's format. A diff may put a `+` before it, and another after it.
const LINE_LENS: RangeInclusive<usize> = 64..=72;
/// A line is known by at most this many characters at its end.
const ENDING_LEN: usize = 48;
/// A key's last line is short. With fewer characters than this, it could be a word.
const MIN_LAST_LINE_LEN: usize = 8;
const MAX_OTHER_LINES: usize = 200_000;

/// The lines of some files that look like a key's, each by its ending.
#[derive(Default)]
pub struct KeyLines {
    of_keys: HashSet<Vec<u8>>,
    others: HashSet<Vec<u8>>,
}

/// Holds lines that are fetched only when text could have one, since that is slow and rare.
pub(super) type LazyKeyLines = LazyLock<KeyLines, Box<dyn FnOnce() -> KeyLines + Send>>;

impl KeyLines {
    /// Takes in the contents of one file.
    pub fn add(&mut self, contents: &[u8]) {
        self.of_keys.extend(lines_of_keys(contents).iter().map(|line| ending_of(line.as_bytes()).to_vec()));
        let runs = runs_like_lines(contents).into_iter().take(MAX_OTHER_LINES.saturating_sub(self.others.len()));
        self.others.extend(runs.filter_map(|run| Some(ending_of(contents.get(run)?).to_vec())));
    }

    /// Returns the place of a key's last line, if that follows the line which ends at `end`.
    fn last_line_after(&self, bytes: &[u8], end: usize) -> Option<Range<usize>> {
        let near = bytes.get(end..bytes.len().min(end + MAX_LABELLED_LINE_LEN))?;
        let mut start = end;
        for run in near.split(|byte| !is_base64(byte)) {
            let is_known = |run: &[u8]| self.of_keys.contains(ending_of(run));
            // The first byte may be a diff's `+`.
            if run.len() >= MIN_LAST_LINE_LEN && (is_known(run) || run.get(1..).is_some_and(is_known)) {
                return Some(start..start + run.len());
            }
            start += run.len() + 1;
        }
        None
    }
}

/// Returns each line of the private keys in `contents`.
pub fn lines_of_keys(contents: &[u8]) -> Vec<String> {
    let mut lines = Vec::new();
    if memchr::memmem::find(contents, b"PRIVATE KEY").is_none() {
        return lines;
    }
    for found in Secrets::default().find(contents).iter().filter(|found| found.is_key()) {
        let key = String::from_utf8_lossy(contents.get(found.range.clone()).unwrap_or_default());
        let key = key.replace("\\n", "\n").replace("\\r", "\n");
        let runs = key.split(|c: char| !u8::try_from(c).is_ok_and(|byte| is_base64(&byte)));
        lines.extend(runs.filter(|run| run.len() >= MIN_LAST_LINE_LEN).map(str::to_owned));
    }
    lines
}

/// Returns where the lines of keys are in `bytes`, apart from those that `is_found` already.
///
/// A line next to a known one counts too, because a diff shows an earlier version of it there. With `is_history`, the
/// bytes may come from a file that is gone, so lines count unless they are known to be something else.
pub(super) fn find(
    known: &LazyKeyLines,
    bytes: &[u8],
    is_history: bool,
    is_found: impl Fn(&Range<usize>) -> bool,
) -> Vec<Range<usize>> {
    let mut runs = runs_like_lines(bytes);
    runs.retain(|run| !is_found(run));
    let are_neighbours = |one: &Range<usize>, next: &Range<usize>| {
        let between = bytes.get(one.end..next.start).unwrap_or_default();
        between.len() < MAX_LABELLED_LINE_LEN && memchr::memchr_iter(b'\n', between).count() <= 1
    };
    let mut found = Vec::new();
    for block in runs.chunk_by(are_neighbours).filter(|block| !is_labelled_public(bytes, block)) {
        let has_one_of = |endings: &HashSet<Vec<u8>>| {
            block.iter().any(|run| endings.contains(ending_of(bytes.get(run.clone()).unwrap_or_default())))
        };
        if has_one_of(&known.of_keys) || (is_history && block.len() > 1 && !has_one_of(&known.others)) {
            found.extend(block.iter().map(without_marks));
            found.extend(block.last().and_then(|last| known.last_line_after(bytes, last.end)));
        }
    }
    found
}

/// Leaves out what a diff has put around a line.
fn without_marks(run: &Range<usize>) -> Range<usize> {
    match run.len() {
        65 | 71 => run.start + 1..run.end,
        66 | 72 => run.start + 1..run.end - 1,
        _ => run.clone(),
    }
}

fn ending_of(line: &[u8]) -> &[u8] {
    let end = line.iter().rposition(|byte| *byte != b'+').map_or(0, |last| last + 1);
    line.get(end.saturating_sub(ENDING_LEN)..end).unwrap_or_default()
}

/// Says whether the line before a block begins a certificate, a public key or the like.
fn is_labelled_public(bytes: &[u8], block: &[Range<usize>]) -> bool {
    let start = block.first().map_or(0, |first| first.start);
    let before = bytes.get(start.saturating_sub(MAX_LABELLED_LINE_LEN)..start).unwrap_or_default();
    let line = String::from_utf8_lossy(before.rsplit(|byte| *byte == b'\n').nth(1).unwrap_or_default());
    line.contains("-----BEGIN ") && !line.contains("PRIVATE KEY")
}

/// Returns each run of base64 that is as long as a key's line. It is enough to look at one place in every such length.
fn runs_like_lines(bytes: &[u8]) -> Vec<Range<usize>> {
    let (mut runs, mut at) = (Vec::new(), 0);
    while let Some((before, after)) = bytes.split_at_checked(at) {
        let end = at + after.iter().take_while(|byte| is_base64(byte)).count();
        let run = at - before.iter().rev().take_while(|byte| is_base64(byte)).count()..end;
        if LINE_LENS.contains(&run.len()) && has_both_cases(bytes, &run) {
            runs.push(run);
        }
        at = end + LINE_LENS.start();
    }
    runs
}
