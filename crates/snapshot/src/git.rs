//! Tells the parts of a git repository apart, and detects whether a repository has moved on since a run.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use aforge_inspect::stage_the_same;

use crate::disk::FolderCursor;
use crate::mirror::Listing;
use crate::{Node, Record, SnapshotError, Store};

/// This is the size of an index with over two million files.
pub(crate) const MAX_INDEX_BYTES: u64 = 256 << 20;
/// A file's times come from a clock that lags the real one by up to this many microseconds.
const FILE_CLOCK_LAG: i64 = 10_000;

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
    /// Returns a digest of the refs, logs and settings of every repository in the mirror.
    ///
    /// Objects are left out because they are only ever added to, and the index because any `git status` rewrites it.
    pub(crate) fn git_state(&self) -> Result<Vec<u8>, SnapshotError> {
        let mut hasher = blake3::Hasher::new();
        for (folder, listing) in self.git_listings()? {
            let mut nodes = Vec::new();
            for (name, entry) in &listing {
                if name != b"index" {
                    nodes.push((name, &entry.node));
                }
            }
            hasher.update(&postcard::to_stdvec(&(folder.as_os_str().as_bytes(), nodes))?);
        }
        Ok(hasher.finalize().as_bytes().to_vec())
    }

    /// Returns whether anybody but the record's run has changed a repository since it began. The mirror must be synced.
    ///
    /// `own` are the paths that the run changed.
    pub(crate) fn git_has_moved_on(&self, record: &Record, own: &HashSet<&Path>) -> Result<bool, SnapshotError> {
        if record.git_state.as_ref().is_some_and(|at_close| self.git_state().is_ok_and(|now| now != *at_close)) {
            return Ok(true);
        }
        // The digest was taken when the run ended, so it does not show what somebody else did while it ran.
        let during_run = record.opened.saturating_sub(FILE_CLOCK_LAG)..=record.closed.unwrap_or(i64::MAX);
        let mut cursor = FolderCursor::default();
        for (folder, listing) in self.git_listings()? {
            for (name, entry) in listing {
                let path = folder.join(OsStr::from_bytes(&name));
                let suspect_times = match GitPart::of(&path) {
                    Some(GitPart::History | GitPart::RemoteRef) => during_run.clone(),
                    // The digest leaves out the indexes, and that of another work tree may stage the same file.
                    Some(GitPart::Index) => *during_run.start()..=i64::MAX,
                    _ => continue,
                };
                if entry.node.is_file()
                    && !own.contains(path.as_path())
                    && cursor.find(&path)?.is_some_and(|found| suspect_times.contains(&found.changed()))
                {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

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

    /// Returns the mirror's listings of every repository, without their objects.
    fn git_listings(&self) -> Result<Vec<(PathBuf, Listing)>, SnapshotError> {
        let sql = "SELECT path, listing FROM folders WHERE instr(path, CAST('/.git' AS BLOB)) ORDER BY path";
        let mut query = self.connection.prepare(sql)?;
        let mut rows = query.query([])?;
        let mut listings = Vec::new();
        while let Some(row) = rows.next()? {
            let folder = PathBuf::from(OsStr::from_bytes(&row.get::<_, Vec<u8>>(0)?));
            if GitPart::of(&folder).is_some_and(|part| part != GitPart::Object) {
                listings.push((folder, postcard::from_bytes(&row.get::<_, Vec<u8>>(1)?)?));
            }
        }
        Ok(listings)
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
