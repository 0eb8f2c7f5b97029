//! Searches a request's body or a pushed file for secrets, in constant memory.

use std::io::{self, Read};

use aforge_core::{Found, Secrets};

const BLOCK_LEN: u64 = 1 << 20;
/// No secret is longer than this, so each lies whole in one block or the next.
const OVERLAP: usize = 32 * 1024;

/// Calls `visit` with each secret in `source`, and the number of the line on which it begins.
pub(crate) fn each_secret(
    secrets: &Secrets,
    mut source: impl Read,
    mut visit: impl FnMut(&Found<'_>, usize),
) -> io::Result<()> {
    let count_lines = |bytes: Option<&[u8]>| memchr::memchr_iter(b'\n', bytes.unwrap_or_default()).count();
    let mut block = Vec::new();
    let mut line = 1;
    loop {
        let is_last = (source.by_ref().take(BLOCK_LEN).read_to_end(&mut block)? as u64) < BLOCK_LEN;
        let settled = if is_last { block.len() } else { block.len() - OVERLAP };
        let mut counted = 0;
        for found in secrets.find(&block).iter().filter(|found| found.range.start < settled + OVERLAP / 2) {
            visit(found, line + count_lines(block.get(counted..found.range.start)));
            if found.range.start < settled {
                line += count_lines(block.get(counted..found.range.start));
                counted = found.range.start;
            }
        }
        if is_last {
            return Ok(());
        }
        line += count_lines(block.get(counted..settled));
        block.drain(..settled);
    }
}
