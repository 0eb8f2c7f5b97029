//! Reads the small files that people write.

use std::io::{Error, ErrorKind};
use std::path::Path;

use crate::EngineError;

pub fn read_text(path: &Path) -> Result<String, EngineError> {
    read_text_up_to(path, 1)
}

pub fn read_text_up_to(path: &Path, mib: u64) -> Result<String, EngineError> {
    let read = || match path.metadata()? {
        file if !file.is_file() => Err(Error::other("it is not a regular file")),
        file if file.len() > mib << 20 => Err(Error::other(format!("it is larger than the limit of {mib} MiB"))),
        _ => std::fs::read_to_string(path),
    };
    match read() {
        Ok(text) if !text.contains('\0') => {
            Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
        }
        Err(error) if error.kind() != ErrorKind::InvalidData => Err(error),
        _ => Err(Error::other("it is not UTF-8 text; save it again as UTF-8")),
    }
    .map_err(EngineError::read(path))
}

/// For aforge's own files. `None` if there is none.
pub(crate) fn read_json<T: serde::de::DeserializeOwned>(path: &Path) -> Result<Option<T>, EngineError> {
    let parse = || serde_json::from_str(&read_text(path)?).map_err(|error| EngineError::read(path)(error.into()));
    path.exists().then(parse).transpose()
}

/// Whole or not at all, and only its owner can read it.
pub(crate) fn replace_json(path: &Path, value: &impl serde::Serialize) -> Result<(), EngineError> {
    let replace = || {
        let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
        std::io::Write::write_all(&mut file, &serde_json::to_vec(value)?)?;
        file.as_file().sync_all()?;
        Ok(file.persist(path).map(drop)?)
    };
    replace().map_err(EngineError::state(path))
}
