//! What is at a path, and how it changed. These types are stored, so their shape is part of the store's format.

use std::path::{Path, PathBuf};

use aforge_core::FileChanges;
use serde::{Deserialize, Serialize};

pub(crate) type Hash = [u8; 32];

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Access {
    pub mode: u32,
    pub(crate) owner: (u32, u32),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Node {
    File {
        access: Access,
        size: u64,
        content: Hash,
    },
    Folder(Access),
    Link(Vec<u8>),
    /// A named pipe or a socket. Its mode includes its type.
    Special(Access),
    /// A large regenerable folder, which is not looked into.
    Omitted,
    /// Too big, too deep or unreadable. The size and the time show whether it changed.
    Unsaved {
        size: u64,
        modified: (i64, u32),
    },
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Change {
    pub path: PathBuf,
    pub before: Option<Node>,
    pub after: Option<Node>,
}

impl Node {
    pub(crate) fn new_folder() -> Self {
        Self::Folder(Access {
            mode: 0o755,
            owner: (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw()),
        })
    }

    pub fn is_folder(&self) -> bool {
        matches!(self, Self::Folder(_))
    }

    pub(crate) fn is_saved(&self) -> bool {
        !matches!(self, Self::Omitted | Self::Unsaved { .. })
    }
}

impl Change {
    /// What was there and what is, such as `file 644 -> file 755`.
    pub fn in_words(&self) -> String {
        match [&self.before, &self.after].map(|node| described(node.as_ref())) {
            [before, after] if before == after => "changed".to_owned(),
            [before, after] => format!("{before} -> {after}"),
        }
    }

    pub fn word(&self) -> &'static str {
        match (&self.before, &self.after) {
            (None, _) => "create",
            (_, None) => "delete",
            _ => "change",
        }
    }

    /// Whether the path is among a repository's own files.
    pub fn is_in_git(&self) -> bool {
        is_in_git(&self.path)
    }

    /// Leaves out what only seems to have come or gone, because its folder started or stopped being looked into.
    pub fn real_among(changes: &[Self]) -> impl Iterator<Item = &Self> {
        let mut covered: Option<&Path> = None;
        changes.iter().filter(move |change| {
            let is_covered = covered.is_some_and(|folder| change.path.starts_with(folder));
            if !is_covered && [&change.before, &change.after].into_iter().flatten().any(|node| !node.is_saved()) {
                covered = change
                    .after
                    .as_ref()
                    .filter(|after| after.is_folder() || **after == Node::Omitted)
                    .map(|_| change.path.as_path());
            }
            !is_covered && change.before != change.after
        })
    }

    pub fn count(changes: &[Self]) -> FileChanges {
        Self::real_among(changes).fold(FileChanges::default(), |mut counts, change| {
            match (&change.before, &change.after) {
                (None, _) => counts.created += 1,
                (_, None) => counts.deleted += 1,
                _ => counts.modified += 1,
            }
            counts
        })
    }
}

fn described(node: Option<&Node>) -> String {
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

pub(crate) fn is_in_git(path: &Path) -> bool {
    path.iter().any(|name| name == ".git")
}
