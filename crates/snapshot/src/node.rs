//! What is at a path, and how it changed.
//!
//! [`Access`] and [`Node`] are stored, so the order of their fields and variants is part of the store's format.

use std::path::{Path, PathBuf};

use aforge_core::FileChanges;
use serde::{Deserialize, Serialize};

use crate::git::is_in_git;

/// A BLAKE3 hash, which names a chunk or a file's contents.
pub(crate) type Hash = [u8; 32];

/// The permissions and the owner of a file or folder.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Access {
    /// The permission bits. In [`Node::Special`], the bits of the file's type are included too.
    pub mode: u32,
    /// The user id and the group id.
    pub(crate) owner: (u32, u32),
}

/// What a snapshot found at one path.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Node {
    /// A regular file, whose bytes are stored under the hash `content`.
    File { access: Access, size: u64, content: Hash },
    /// A folder, whose entries are nodes of their own.
    Folder(Access),
    /// A symlink, with the bytes of its target.
    Link(Vec<u8>),
    /// A named pipe or a socket. Its mode includes its type.
    Special(Access),
    /// A large folder of build output, which can be regenerated and so is not scanned.
    Omitted,
    /// An entry that is too big, too deep or unreadable. Its size and its time show whether it changed.
    Unsaved {
        size: u64,
        /// The modification time, as seconds and nanoseconds since the Unix epoch.
        modified: (i64, u32),
    },
}

/// What was at a path before and after a run. `None` means that nothing was there.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Change {
    pub path: PathBuf,
    pub before: Option<Node>,
    pub after: Option<Node>,
}

impl Node {
    /// Returns a folder with mode 755 that belongs to the current user.
    pub(crate) fn new_folder() -> Self {
        let user = rustix::process::geteuid().as_raw();
        let group = rustix::process::getegid().as_raw();
        Self::Folder(Access { mode: 0o755, owner: (user, group) })
    }

    /// Returns whether this is a folder that was scanned. An omitted folder does not count.
    pub fn is_folder(&self) -> bool {
        matches!(self, Self::Folder(_))
    }

    /// Returns whether the store holds enough to restore this node.
    pub(crate) fn is_saved(&self) -> bool {
        !matches!(self, Self::Omitted | Self::Unsaved { .. })
    }
}

impl Change {
    /// Describes what was at the path and what is there now, such as `file 644 -> file 755`.
    pub fn in_words(&self) -> String {
        let before = describe(self.before.as_ref());
        let after = describe(self.after.as_ref());
        if before == after {
            return "changed".to_owned();
        }
        format!("{before} -> {after}")
    }

    /// Returns the verb for this change: `create`, `delete` or `change`.
    pub fn word(&self) -> &'static str {
        if self.before.is_none() {
            return "create";
        }
        if self.after.is_none() {
            return "delete";
        }
        "change"
    }

    /// Returns whether the path is among a git repository's own files.
    pub fn is_in_git(&self) -> bool {
        is_in_git(&self.path)
    }

    /// Yields the changes that really happened. `changes` must be sorted by path.
    ///
    /// A path that ended as it began is left out. So is a path that only seems to have come or gone, because its
    /// folder started or stopped being scanned.
    pub fn real_among(changes: &[Self]) -> impl Iterator<Item = &Self> {
        let mut skipped_folder: Option<&Path> = None;
        changes.iter().filter(move |change| {
            if skipped_folder.is_some_and(|folder| change.path.starts_with(folder)) {
                return false;
            }
            if is_not_saved(&change.before) || is_not_saved(&change.after) {
                skipped_folder = match change.after {
                    Some(Node::Folder(_) | Node::Omitted) => Some(change.path.as_path()),
                    _ => None,
                };
            }
            change.before != change.after
        })
    }

    /// Counts the paths that were created, modified and deleted, among those that [`Self::real_among`] yields.
    pub fn count(changes: &[Self]) -> FileChanges {
        let mut counts = FileChanges::default();
        for change in Self::real_among(changes) {
            if change.before.is_none() {
                counts.created += 1;
            } else if change.after.is_none() {
                counts.deleted += 1;
            } else {
                counts.modified += 1;
            }
        }
        counts
    }
}

/// Returns whether there is a node, and it is a folder that was scanned.
pub(crate) fn is_folder(node: &Option<Node>) -> bool {
    node.as_ref().is_some_and(Node::is_folder)
}

/// Returns whether there is a node, and the store cannot restore it.
pub(crate) fn is_not_saved(node: &Option<Node>) -> bool {
    node.as_ref().is_some_and(|node| !node.is_saved())
}

fn describe(node: Option<&Node>) -> String {
    match node {
        None => "nothing".to_owned(),
        Some(Node::File { access, .. }) => format!("file {:o}", access.mode),
        Some(Node::Folder(access)) => format!("folder {:o}", access.mode),
        Some(Node::Link(_)) => "symlink".to_owned(),
        Some(Node::Special(_)) => "pipe or socket".to_owned(),
        Some(Node::Omitted) => "large build output".to_owned(),
        Some(Node::Unsaved { .. }) => "too big or unreadable".to_owned(),
    }
}
