//! Reads the small files that people write.

use std::io::{Error, ErrorKind};
use std::path::Path;

use crate::EngineError;

/// Reads a text file of up to 1 MiB, as [`read_text_up_to`] does.
pub fn read_text(path: &Path) -> Result<String, EngineError> {
    read_text_up_to(path, 1)
}

/// Reads a regular UTF-8 file of up to `mib` MiB. A byte order mark is dropped, and every line ending becomes `\n`.
pub fn read_text_up_to(path: &Path, mib: u64) -> Result<String, EngineError> {
    let text = read_utf8(path, mib).map_err(EngineError::read(path))?;
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
}

fn read_utf8(path: &Path, mib: u64) -> std::io::Result<String> {
    let file = path.metadata()?;
    if !file.is_file() {
        return Err(Error::other("it is not a regular file"));
    }
    if file.len() > mib << 20 {
        return Err(Error::other(format!("it is larger than the limit of {mib} MiB")));
    }
    match std::fs::read_to_string(path) {
        Ok(text) if !text.contains('\0') => Ok(text),
        Err(error) if error.kind() != ErrorKind::InvalidData => Err(error),
        _ => Err(Error::other("it is not UTF-8 text; save it again as UTF-8")),
    }
}

/// Reads one of aforge's own JSON files, or returns `None` if it does not exist.
pub fn read_json<T: serde::de::DeserializeOwned>(path: &Path) -> Result<Option<T>, EngineError> {
    if !path.exists() {
        return Ok(None);
    }
    let value = serde_json::from_str(&read_text(path)?).map_err(|error| EngineError::read(path)(error.into()))?;
    Ok(Some(value))
}

/// Replaces a JSON file whole or not at all. Only its owner can read the new file.
pub fn replace_json(path: &Path, value: &impl serde::Serialize) -> Result<(), EngineError> {
    let replace = || {
        let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
        std::io::Write::write_all(&mut file, &serde_json::to_vec(value)?)?;
        file.as_file().sync_all()?;
        Ok(file.persist(path).map(drop)?)
    };
    replace().map_err(EngineError::state(path))
}
