//! Whether the project's repositories have moved on.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::node::is_in_git;
use crate::scan::Listing;
use crate::{SnapshotError, Store};

impl Store {
    /// A digest of the refs, logs and settings of every repository. Objects and the index are left out: the first are
    /// only ever added to, and the second is rewritten by any `git status`.
    pub(crate) fn git_state(&self) -> Result<Vec<u8>, SnapshotError> {
        let mut query = self
            .connection
            .prepare("SELECT path, listing FROM folders WHERE instr(path, CAST('/.git' AS BLOB)) ORDER BY path")?;
        let (mut rows, mut hasher) = (query.query([])?, blake3::Hasher::new());
        while let Some(row) = rows.next()? {
            let folder: Vec<u8> = row.get(0)?;
            let path = Path::new(OsStr::from_bytes(&folder));
            if is_in_git(path) && !is_git_object(path) {
                let listing: Listing = postcard::from_bytes(&row.get::<_, Vec<u8>>(1)?)?;
                let nodes: Vec<_> = listing
                    .iter()
                    .filter(|(name, _)| *name != b"index")
                    .map(|(name, entry)| (name, &entry.node))
                    .collect();
                hasher.update(&postcard::to_stdvec(&(&folder, nodes))?);
            }
        }
        Ok(hasher.finalize().as_bytes().to_vec())
    }
}

pub(crate) fn is_git_object(path: &Path) -> bool {
    path.iter().skip_while(|name| *name != ".git").any(|name| name == "objects")
}
