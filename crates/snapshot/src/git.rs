//! Detects whether the project's git repositories have changed since a record was closed.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::mirror::Listing;
use crate::{SnapshotError, Store};

impl Store {
    /// Returns a digest of the refs, logs and settings of every repository in the mirror.
    ///
    /// Objects are left out because they are only ever added to, and the index because any `git status` rewrites it.
    pub(crate) fn git_state(&self) -> Result<Vec<u8>, SnapshotError> {
        let mut query = self
            .connection
            .prepare("SELECT path, listing FROM folders WHERE instr(path, CAST('/.git' AS BLOB)) ORDER BY path")?;
        let mut rows = query.query([])?;
        let mut hasher = blake3::Hasher::new();
        while let Some(row) = rows.next()? {
            let folder: Vec<u8> = row.get(0)?;
            let path = Path::new(OsStr::from_bytes(&folder));
            if !is_in_git(path) || is_git_object(path) {
                continue;
            }
            let listing: Listing = postcard::from_bytes(&row.get::<_, Vec<u8>>(1)?)?;
            let mut nodes = Vec::new();
            for (name, entry) in &listing {
                if name != b"index" {
                    nodes.push((name, &entry.node));
                }
            }
            hasher.update(&postcard::to_stdvec(&(&folder, nodes))?);
        }
        Ok(hasher.finalize().as_bytes().to_vec())
    }
}

/// Returns whether the path is named `.git`, or is inside a folder of that name.
pub(crate) fn is_in_git(path: &Path) -> bool {
    path.iter().any(|name| name == ".git")
}

/// Returns whether the path is at or beneath a folder named `objects` inside `.git`.
pub(crate) fn is_git_object(path: &Path) -> bool {
    path.iter().skip_while(|name| *name != ".git").any(|name| name == "objects")
}

/// Returns whether the path is named `index` and is inside `.git`. Any `git status` rewrites that file.
pub(crate) fn is_git_index(path: &Path) -> bool {
    is_in_git(path) && path.ends_with("index")
}
