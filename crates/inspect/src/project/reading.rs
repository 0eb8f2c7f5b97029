//! Reads a repository's files. A command may have made any of them a pipe that never ends, or a huge sparse file.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use rustix::fs::{Mode, OFlags};

const MAX_TEXT_BYTES: u64 = 32 << 20;

/// Returns the bytes of a plain file of at most `max` bytes.
pub fn bytes_up_to(path: &Path, max: u64) -> Option<Vec<u8>> {
    let size = path.metadata().ok().filter(|file| file.is_file() && file.len() <= max)?.len();
    // A job could swap the file meanwhile.
    let file = rustix::fs::open(path, OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC, Mode::empty()).ok()?;
    let mut bytes = Vec::with_capacity(size.try_into().ok()?);
    File::from(file).take(max).read_to_end(&mut bytes).ok().map(|_| bytes)
}

pub(super) fn text(path: &Path) -> Option<String> {
    String::from_utf8(bytes_up_to(path, MAX_TEXT_BYTES)?).ok()
}
