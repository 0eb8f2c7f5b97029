//! Reads lines from a file or from standard input.

use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use aforge_engine::EngineError;

pub(crate) fn open_input(file: &Path) -> Result<BufReader<Box<dyn Read>>, EngineError> {
    let input: Box<dyn Read> = if file == "-" {
        Box::new(std::io::stdin())
    } else {
        Box::new(std::fs::File::open(file).map_err(EngineError::read(file))?)
    };
    Ok(BufReader::with_capacity(64 * 1024, input))
}

/// The next line that is not blank, without its ends, or `None` after the last. A line past `longest` comes back empty.
pub(crate) fn next_line(input: &mut impl BufRead, longest: u64) -> std::io::Result<Option<Vec<u8>>> {
    let mut line = Vec::new();
    while input.take(longest + 1).read_until(b'\n', &mut line)? > 0 {
        if line.len() as u64 > longest && !line.ends_with(b"\n") {
            return input.skip_until(b'\n').map(|_| Some(Vec::new()));
        }
        match line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line).trim_ascii() {
            [] => line.clear(),
            text => return Ok(Some(text.to_vec())),
        }
    }
    Ok(None)
}
