//! Small files in aforge's state that are kept for each project, and that can be done without.

use std::path::{Path, PathBuf};

use aforge_core::Digest;
use aforge_inspect::HostEnv;
use serde::Serialize;

/// Returns the path of the note about `root` in a folder of aforge's state.
pub(crate) fn note_path(folder: &str, root: &Path, host_env: &HostEnv) -> Option<PathBuf> {
    let name = Digest::of_bytes(root.as_os_str().as_encoded_bytes());
    Some(host_env.own.first()?.join(folder).join(name.as_str().get(..32)?))
}

/// Stores a note that can be worked out again, so a failure only costs time. No state is made where there is none.
pub(crate) fn store_note(path: &Path, note: &impl Serialize) {
    let store = || {
        let folder = path.parent()?;
        if !folder.is_dir() {
            std::fs::create_dir(folder).ok()?;
        }
        let draft = tempfile::NamedTempFile::new_in(folder).ok()?;
        std::fs::write(&draft, postcard::to_stdvec(note).ok()?).ok()?;
        draft.persist(path).ok()
    };
    if store().is_none() {
        tracing::debug!(?path, "could not store a note");
    }
}
