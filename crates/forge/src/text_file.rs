//! Reads the small files that people write.

use std::io::{Error, ErrorKind};
use std::path::Path;

use crate::ForgeError;

const LARGEST_FILE: u64 = 1 << 20;

pub fn read_text(path: &Path) -> Result<String, ForgeError> {
    let read = || match path.metadata()? {
        file if !file.is_file() => Err(Error::other("it is not a regular file")),
        file if file.len() > LARGEST_FILE => Err(Error::other("it is larger than the limit of 1 MiB")),
        _ => std::fs::read_to_string(path),
    };
    match read() {
        Ok(text) if !text.contains('\0') => {
            Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
        }
        Err(error) if error.kind() != ErrorKind::InvalidData => Err(error),
        _ => Err(Error::other("it is not UTF-8 text; save it again as UTF-8")),
    }
    .map_err(ForgeError::read(path))
}
