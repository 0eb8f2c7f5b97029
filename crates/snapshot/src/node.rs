//! What is at a path, and how it changed.
//!
//! [`Access`], [`ObservedFile`] and [`Node`] are stored, so the order of their fields and variants is part of the store's format.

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

/// A file's extended attributes, as names and values, sorted by name.
pub(crate) type Attributes = Vec<(Vec<u8>, Vec<u8>)>;
/// Tells one inode from every other, whatever its name.
pub(crate) type Identity = [u8; 16];

/// A regular file as it was just before a write, or just after.
///
/// Its bytes are in the store under `content`, or in the folder of kept files under its identity, or in both.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ObservedFile {
    pub(crate) access: Access,
    pub(crate) size: u64,
    /// The modification time, as seconds and nanoseconds since the Unix epoch.
    pub(crate) modified: (i64, u32),
    pub(crate) identity: Identity,
    pub(crate) has_other_names: bool,
    pub(crate) attributes: Attributes,
    /// This is `None` if the file was not read.
    pub(crate) content: Option<Hash>,
    /// A source file is restored with a new time, so that build tools notice. Any other keeps its own.
    pub(crate) is_source: bool,
}

/// What was found at one path.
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
    /// A regular file that was looked at by itself, and not as part of a scan.
    ObservedFile(Box<ObservedFile>),
    /// A folder that was looked at by itself, with its extended attributes.
    ObservedFolder(Access, Attributes),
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
        matches!(self, Self::Folder(_) | Self::ObservedFolder(..))
    }

    /// Returns whether this is a regular file that was saved or observed.
    pub fn is_file(&self) -> bool {
        matches!(self, Self::File { .. } | Self::ObservedFile(_))
    }

    /// Returns the size of a file in bytes. Any other node has none.
    pub fn size(&self) -> u64 {
        match self {
            Self::File { size, .. } | Self::Unsaved { size, .. } => *size,
            Self::ObservedFile(file) => file.size,
            _ => 0,
        }
    }

    /// Returns the mode and the owner. A symlink has none that matter.
    pub(crate) fn access(&self) -> Option<Access> {
        match self {
            Self::File { access, .. } | Self::Folder(access) | Self::Special(access) => Some(*access),
            Self::ObservedFolder(access, _) => Some(*access),
            Self::ObservedFile(file) => Some(file.access),
            Self::Link(_) | Self::Omitted | Self::Unsaved { .. } => None,
        }
    }

    /// Returns the extended attributes, if they were looked at.
    pub(crate) fn attributes(&self) -> Option<&Attributes> {
        match self {
            Self::ObservedFile(file) => Some(&file.attributes),
            Self::ObservedFolder(_, attributes) => Some(attributes),
            _ => None,
        }
    }

    /// Returns the hash and the size of a file that was read.
    pub(crate) fn content(&self) -> Option<(Hash, u64)> {
        match self {
            Self::File { content, size, .. } => Some((*content, *size)),
            Self::ObservedFile(file) => Some((file.content?, file.size)),
            _ => None,
        }
    }

    /// Returns the details of a file that was observed.
    pub(crate) fn observed_file(&self) -> Option<&ObservedFile> {
        match self {
            Self::ObservedFile(file) => Some(file),
            _ => None,
        }
    }

    /// Returns the node as a scan would have given it, so that the two can be compared.
    pub(crate) fn as_scanned(&self) -> Self {
        match (self, self.content()) {
            (Self::ObservedFile(file), Some((content, size))) => Self::File { access: file.access, size, content },
            (Self::ObservedFolder(access, _), _) => Self::Folder(*access),
            _ => self.clone(),
        }
    }

    /// Returns whether two files have the same bytes. If one was not read, its size and its time stand for them.
    pub(crate) fn has_bytes_of(&self, other: &Self) -> bool {
        if let (Some(own), Some(others)) = (self.content(), other.content()) {
            return own == others;
        }
        let stamp = |node: &Self| match node {
            Self::ObservedFile(file) => Some((file.size, file.modified)),
            Self::Unsaved { size, modified } => Some((*size, *modified)),
            _ => None,
        };
        stamp(self).is_some() && stamp(self) == stamp(other)
    }

    /// Returns whether nothing that is known of both nodes tells them apart, other than which inode each is.
    fn is_like(&self, other: &Self) -> bool {
        if self == other {
            return true;
        }
        if matches!(self, Self::Unsaved { .. }) || matches!(other, Self::Unsaved { .. }) {
            return self.has_bytes_of(other);
        }
        if let (Some(own), Some(others)) = (self.attributes(), other.attributes())
            && own != others
        {
            return false;
        }
        self.access() == other.access() && ((self.is_folder() && other.is_folder()) || self.has_bytes_of(other))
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

    /// Returns whether the path ended as it began.
    pub fn is_empty(&self) -> bool {
        are_same(&self.before, &self.after)
    }

    /// Returns whether the path held a folder, or nothing, both before and after.
    pub fn is_only_folder(&self) -> bool {
        [&self.before, &self.after].into_iter().flatten().all(|node| node.is_folder() || *node == Node::Omitted)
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
            !change.is_empty()
        })
    }

    /// Returns the paths of the files that are gone only because they were moved to another of the changed paths.
    pub fn moved_among(changes: &[Self]) -> std::collections::HashSet<&Path> {
        let arrived: std::collections::HashMap<Identity, &Node> =
            changes.iter().filter_map(|change| identity_of(&change.after).zip(change.after.as_ref())).collect();
        let has_arrived = |change: &&Self| {
            let there = identity_of(&change.before).and_then(|identity| arrived.get(&identity));
            there.zip(change.before.as_ref()).is_some_and(|(there, before)| there.has_bytes_of(before))
        };
        changes.iter().filter(|change| change.after.is_none()).filter(has_arrived).map(|it| it.path.as_path()).collect()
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

/// Returns whether two states of a path are alike, though a file may have been replaced by a copy of itself.
pub fn are_alike(one: &Option<Node>, other: &Option<Node>) -> bool {
    match (one, other) {
        (Some(one), Some(other)) => one.is_like(other),
        _ => one.is_none() && other.is_none(),
    }
}

/// Returns whether two states of a path are certainly the same. A file that was not read must also be the same inode.
pub(crate) fn are_same(one: &Option<Node>, other: &Option<Node>) -> bool {
    if let (Some(Node::ObservedFile(one)), Some(Node::ObservedFile(other))) = (one, other)
        && (one.content.is_none() || other.content.is_none())
        && one.identity != other.identity
    {
        return false;
    }
    are_alike(one, other)
}

/// Returns the identity of a file that was observed.
pub(crate) fn identity_of(node: &Option<Node>) -> Option<Identity> {
    Some(node.as_ref()?.observed_file()?.identity)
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
        Some(Node::ObservedFile(file)) => format!("file {:o}", file.access.mode),
        Some(Node::Folder(access) | Node::ObservedFolder(access, _)) => format!("folder {:o}", access.mode),
        Some(Node::Link(_)) => "symlink".to_owned(),
        Some(Node::Special(_)) => "pipe or socket".to_owned(),
        Some(Node::Omitted) => "large build output".to_owned(),
        Some(Node::Unsaved { .. }) => "too big or unreadable".to_owned(),
    }
}
