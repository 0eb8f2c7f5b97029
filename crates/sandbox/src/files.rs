//! Small files that are made for a command or a helper to read.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use aforge_core::Digest;
use rustix::fs::MemfdFlags;

/// Returns a file that is only in memory, and is ready to be read from its start.
pub(crate) fn in_memory(contents: &[u8], flags: MemfdFlags) -> io::Result<File> {
    let mut file = File::from(rustix::fs::memfd_create("aforge", flags)?);
    file.write_all(contents)?;
    file.rewind()?;
    Ok(file)
}

/// Returns the folder in `parent` for one version of some files, so that no run has them changed under it.
pub(crate) fn folder_for_version(parent: &Path, version: &str) -> PathBuf {
    parent.join(Digest::of_bytes(version.as_bytes()).as_str().get(..16).unwrap_or_default())
}

/// Returns a file beneath `parent` that has this name and text, and writes it unless it is there already.
pub fn kept_file(parent: &Path, name: &Path, text: &str, mode: u32) -> io::Result<PathBuf> {
    let folder = folder_for_version(parent, text);
    let file = folder.join(name);
    if !file.is_file() {
        std::fs::create_dir_all(&folder)?;
        let draft = tempfile::NamedTempFile::new_in(&folder)?.into_temp_path();
        std::fs::write(&draft, text)?;
        std::fs::set_permissions(&draft, PermissionsExt::from_mode(mode))?;
        draft.persist(&file)?;
    }
    Ok(file)
}
