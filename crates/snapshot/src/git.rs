//! Tells the parts of a git repository apart.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use aforge_inspect::stage_the_same;

use crate::{Node, SnapshotError, Store};

/// This is the size of an index with over two million files.
pub(crate) const MAX_INDEX_BYTES: u64 = 256 << 20;

/// What a file inside `.git` is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum GitPart {
    /// It is in the object store, to which git only adds.
    Object,
    /// It lists what is staged. Any `git status` may rewrite it.
    Index,
    /// It is a remote-tracking ref, or the log of one.
    RemoteRef,
    /// It is `HEAD`, a local ref, or a log of one.
    History,
    /// It is the config, a hook, or another setting.
    Settings,
    /// It is anything else, such as the last commit message or the state of a rebase.
    Other,
}

impl GitPart {
    /// Returns what the path is for, or `None` if it is not in a repository's own folder.
    pub fn of(path: &Path) -> Option<Self> {
        if !is_in_git(path) {
            return None;
        }
        let all: Vec<&str> =
            path.iter().skip_while(|name| *name != ".git").map(|name| name.to_str().unwrap_or_default()).collect();
        let mut names = all.get(1..).unwrap_or_default();
        // A submodule or a linked work tree has a repository of its own, under a name that may have slashes in it.
        while let ["modules" | "worktrees", _, rest @ ..] = names {
            let start = rest.iter().position(|name| Self::of_names(&[name]) != Self::Other || *name == "modules");
            names = rest.get(start.unwrap_or(rest.len())..).unwrap_or_default();
        }
        Some(Self::of_names(names))
    }

    fn of_names(names: &[&str]) -> Self {
        match names {
            ["objects" | "lfs", ..] => Self::Object,
            ["index"] => Self::Index,
            ["refs", "remotes", ..] | ["logs", "refs", "remotes", ..] => Self::RemoteRef,
            ["HEAD" | "packed-refs"] | ["refs" | "logs" | "reftable", ..] => Self::History,
            ["config" | "config.worktree"] | ["hooks" | "info", ..] => Self::Settings,
            _ => Self::Other,
        }
    }
}

impl Store {
    /// Returns whether two saved indexes stage the same files, so that one is only the other refreshed.
    pub(crate) fn is_same_index(&self, one: &Option<Node>, other: &Option<Node>) -> Result<bool, SnapshotError> {
        let (Some(one), Some(other)) = (one, other) else { return Ok(false) };
        match (self.contents(one, MAX_INDEX_BYTES)?, self.contents(other, MAX_INDEX_BYTES)?) {
            (Some(one), Some(other)) => Ok(stage_the_same(&one, &other)),
            _ => Ok(false),
        }
    }

    /// Returns the commits that aforge has found to be trusted, and that no ref may show to be so any more.
    pub fn trusted_commits(&self) -> Result<Vec<String>, SnapshotError> {
        let mut query = self.connection.prepare("SELECT id FROM trusted_commits")?;
        Ok(query.query_map([], |row| row.get(0))?.collect::<Result<_, _>>()?)
    }

    /// Remembers that a commit is trusted.
    pub fn trust_commit(&self, id: &str) -> Result<(), SnapshotError> {
        self.connection.execute("INSERT OR IGNORE INTO trusted_commits VALUES (?1)", [id])?;
        Ok(())
    }
}

/// Returns whether the path is named `.git`, or is inside a folder of that name.
pub(crate) fn is_in_git(path: &Path) -> bool {
    path.as_os_str().as_bytes().split(|byte| *byte == b'/').any(|name| name == b".git")
}

/// Returns the outermost folder named `.git` that holds `path`.
pub(crate) fn repository_of(path: &Path) -> Option<&Path> {
    path.ancestors().filter(|folder| folder.ends_with(".git")).last()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_branch_or_a_submodule_may_have_the_name_of_one_of_gits_own_files() {
        for (path, part) in [
            ("/p/.git/refs/heads/objects/index", GitPart::History),
            ("/p/.git/refs/heads/remotes/x", GitPart::History),
            ("/p/.git/logs/refs/remotes/origin/main", GitPart::RemoteRef),
            ("/p/.git/modules/objects/index", GitPart::Index),
            ("/p/.git/modules/libs/a/objects/ab/cd", GitPart::Object),
            ("/p/.git/worktrees/refs/HEAD", GitPart::History),
            ("/p/.git/COMMIT_EDITMSG", GitPart::Other),
        ] {
            assert_eq!(GitPart::of(Path::new(path)), Some(part), "{path}");
        }
        assert_eq!(GitPart::of(Path::new("/p/src/index")), None);
    }
}
