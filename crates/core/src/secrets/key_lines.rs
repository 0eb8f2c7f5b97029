//! Finds lines from the middle of a private key. They look like any other base64, so they are told by their values.

use std::collections::HashSet;
use std::ops::{Range, RangeInclusive};
use std::sync::LazyLock;

use super::keys::{MAX_LABELLED_LINE_LEN, has_both_cases, is_base64};

/// A line has 64 characters in PEM, and 70 in OpenSSH's format. A diff may put a `+` before it, and another after it.
const LINE_LENS: RangeInclusive<usize> = 64..=72;
/// A line is known by this many characters at its end.
const ENDING_LEN: usize = 48;

type Endings = HashSet<Vec<u8>>;

/// The lines of the keys in some place. They are fetched only when text could hold one, since that is slow and rare.
pub(super) struct KeyLines(LazyLock<Endings, Box<dyn FnOnce() -> Endings + Send>>);

impl KeyLines {
    pub(super) fn new(fetch: impl FnOnce() -> Vec<String> + Send + 'static) -> Self {
        let endings = move || fetch().iter().filter_map(|line| Some(ending_of(line.as_bytes())?.to_vec())).collect();
        Self(LazyLock::new(Box::new(endings)))
    }

    /// Returns where the lines are in `bytes`, apart from those that `is_found` already.
    ///
    /// A line next to a known one counts too, because a diff shows an earlier version of it there.
    pub(super) fn find(&self, bytes: &[u8], is_found: impl Fn(&Range<usize>) -> bool) -> Vec<Range<usize>> {
        let mut runs = runs_like_lines(bytes);
        runs.retain(|run| !is_found(run));
        let is_known = |run: &Range<usize>| {
            bytes.get(run.clone()).and_then(ending_of).is_some_and(|ending| self.0.contains(ending))
        };
        let are_neighbours = |one: &Range<usize>, next: &Range<usize>| {
            let between = bytes.get(one.end..next.start).unwrap_or_default();
            between.len() < MAX_LABELLED_LINE_LEN && memchr::memchr_iter(b'\n', between).count() <= 1
        };
        let blocks = runs.chunk_by(are_neighbours);
        let blocks = blocks.filter(|block| !is_certificate(bytes, block) && block.iter().any(is_known));
        let without_mark = |run: &Range<usize>| match run.len() {
            65 | 71 => run.start + 1..run.end,
            66 | 72 => run.start + 1..run.end - 1,
            _ => run.clone(),
        };
        blocks.flatten().map(without_mark).collect()
    }
}

fn ending_of(line: &[u8]) -> Option<&[u8]> {
    let end = line.iter().rposition(|byte| *byte != b'+')? + 1;
    line.get(end.checked_sub(ENDING_LEN)?..end)
}

/// A certificate is the usual text of this look, and is not worth fetching the keys for.
fn is_certificate(bytes: &[u8], block: &[Range<usize>]) -> bool {
    let before = block.first().and_then(|first| bytes.get(..first.start)).unwrap_or_default();
    before.trim_ascii_end().ends_with(b"-----BEGIN CERTIFICATE-----")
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
