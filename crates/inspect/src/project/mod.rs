//! The folder that commands may change, and what its git repository says about the files in it.

mod git_config;
mod git_index;
mod guarded;
mod later_code;
mod reading;
mod reftable;
mod regenerable;

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use aforge_core::Place;
use rustix::fs::Access;

pub(crate) use git_config::{GitConfig, is_harmless_git_setting};
pub use git_config::{addresses_in, is_harmless_git_config_change, remotes_in};
use git_index::GitIndex;
pub use git_index::stage_the_same;
pub use guarded::Guarded;
pub use reading::bytes_up_to;
pub use regenerable::SMALL_FOLDER_ENTRIES;

use crate::hazards::matches_any;
use crate::real_path;

/// The mirror leaves out any file larger than this, so only the write journal can save one.
pub const MAX_SAVED_FILE_BYTES: u64 = 2 << 30;
const LOCK_FILES: &str = "Cargo.lock package-lock.json pnpm-lock.yaml yarn.lock uv.lock poetry.lock Gemfile.lock";
/// Counting stops here, so that judging the deletion of a huge tree stays quick.
const MAX_FILES_COUNTED: u64 = 200_000;
const MAX_WORK_TREES: usize = 200;

#[derive(Debug)]
pub struct Project {
    pub root: PathBuf,
    /// The repository's own files: `.git`, or for a linked work tree or a submodule, a folder elsewhere.
    pub git: Option<GitFolders>,
    index: OnceLock<Option<GitIndex>>,
    config: OnceLock<GitConfig>,
    later_code: OnceLock<later_code::LaterCode>,
    ignore_rules: regenerable::IgnoreRules,
}

#[derive(Debug, Clone)]
pub struct GitFolders {
    /// Holds this work tree's `HEAD` and index.
    pub own: PathBuf,
    /// Holds the objects, the config and the hooks.
    pub common: PathBuf,
}

impl Project {
    /// The enclosing git work tree, or else `cwd` itself, if it is fit to be a project.
    pub(crate) fn around(cwd: &Path, is_fit: impl Fn(&Path) -> bool) -> Option<Self> {
        let work_tree = cwd.ancestors().find(|folder| folder.join(".git").exists()).filter(|root| is_fit(root));
        work_tree.or_else(|| is_fit(cwd).then_some(cwd)).map(Self::at)
    }

    pub fn at(root: &Path) -> Self {
        Self {
            root: root.to_owned(),
            git: GitFolders::of(root),
            index: OnceLock::new(),
            config: OnceLock::new(),
            later_code: OnceLock::new(),
            ignore_rules: regenerable::IgnoreRules::default(),
        }
    }

    /// The folders that make up the project: its root, and its repository if that lies elsewhere.
    pub fn folders(&self) -> Vec<&Path> {
        let elsewhere = self.git.iter().map(|git| git.common.as_path()).filter(|git| !git.starts_with(&self.root));
        [self.root.as_path()].into_iter().chain(elsewhere).collect()
    }

    /// Returns the repository's other work trees. A command can write the list of them, so each must point back.
    pub fn other_work_trees(&self) -> Vec<PathBuf> {
        let Some(git) = &self.git else { return Vec::new() };
        let listed = git.common.join("worktrees").read_dir().into_iter().flatten().flatten().take(MAX_WORK_TREES);
        let pointers = listed.filter_map(|entry| {
            Some(real_path(&entry.path().join(reading::text(&entry.path().join("gitdir"))?.trim())))
        });
        let mut trees: Vec<PathBuf> =
            pointers.chain([git.common.clone()]).filter_map(|pointer| Some(pointer.parent()?.to_owned())).collect();
        trees.retain(|tree| *tree != self.root && GitFolders::of(tree).is_some_and(|other| other.common == git.common));
        trees
    }

    pub(crate) fn place(&self, path: &Path) -> Option<Place> {
        let folders = self.folders();
        folders.iter().any(|folder| path.starts_with(folder)).then(|| match path {
            _ if folders.contains(&path) || path == self.root.join(".git") => Place::Repository,
            _ if self.guarded(path).is_some_and(|guarded| guarded != Guarded::OnTheWay) => Place::Guarded,
            _ if self.is_in_regenerable(path) => Place::Regenerable,
            _ => Place::Project,
        })
    }

    /// What destroying `path` would cost: how many files, and whether they can all be saved.
    ///
    /// `has_journal` says whether the command's writes will be watched.
    pub(crate) fn weigh(&self, path: &Path, has_journal: fn() -> bool) -> (Place, Option<u64>) {
        let (mut place, mut files, mut waiting) = (Place::Project, 0, vec![path.to_owned()]);
        let user = rustix::process::geteuid().as_raw();
        while let Some(path) = waiting.pop().filter(|_| files < MAX_FILES_COUNTED) {
            let Ok(metadata) = path.symlink_metadata() else { continue };
            let mine = std::os::unix::fs::MetadataExt::uid(&metadata) == user;
            let unreadable = !mine && !metadata.is_symlink() && rustix::fs::access(&path, Access::READ_OK).is_err();
            let is_too_big =
                || metadata.len() > MAX_SAVED_FILE_BYTES || (metadata.is_dir() && self.is_left_out_of_mirror(&path));
            if unreadable || (is_too_big() && !has_journal()) {
                place = Place::Unsaved;
            } else if place == Place::Project && self.guarded(&path) == Some(Guarded::Settings) {
                place = Place::Guarded;
            }
            if !metadata.is_dir() {
                files += 1;
            } else if !self.is_regenerable(&path) {
                waiting.extend(std::fs::read_dir(&path).into_iter().flatten().flatten().map(|entry| entry.path()));
            }
        }
        (place, Some(files))
    }

    /// Apart from what a build would write again.
    pub(crate) fn holds_only_tracked_files(&self) -> bool {
        let (mut waiting, mut count) = (vec![self.root.clone()], 0);
        while let Some(folder) = waiting.pop() {
            let Ok(entries) = std::fs::read_dir(folder) else { return false };
            for entry in entries.flatten().filter(|entry| entry.file_name() != ".git") {
                count += 1;
                let (path, name) = (entry.path(), entry.file_name());
                if self.is_regenerable(&path) || matches_any(LOCK_FILES, &name.to_string_lossy()) {
                    continue;
                }
                match entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    true => waiting.push(path),
                    false if count < MAX_FILES_COUNTED && self.index().is_some() && self.tracks(&path) => {}
                    false => return false,
                }
            }
        }
        true
    }

    /// Says whether `path` is one that tools keep and people do not edit: git's own, a lock file, or build output.
    pub fn is_kept_by_tools(&self, path: &Path) -> bool {
        let is_in_git = path.iter().any(|name| name == ".git");
        let is_lock_file = path.file_name().is_some_and(|name| matches_any(LOCK_FILES, &name.to_string_lossy()));
        is_in_git || is_lock_file || (path.starts_with(&self.root) && self.is_in_regenerable(path))
    }

    /// Returns the name of each remote.
    pub fn remotes(&self) -> Vec<&str> {
        self.config().remotes().map(|(name, _)| name).collect()
    }

    pub(crate) fn uses_lfs(&self) -> bool {
        self.git.as_ref().is_some_and(|git| git.common.join("lfs/objects").is_dir())
            || self.config().get("lfs.repositoryformatversion").is_some()
    }

    pub(crate) fn config(&self) -> &GitConfig {
        self.config.get_or_init(|| {
            self.git.as_ref().map(|git| GitConfig::read(&git.common.join("config"))).unwrap_or_default()
        })
    }

    /// `None` if there is an index that cannot be read, so that callers assume the worst.
    fn index(&self) -> Option<&GitIndex> {
        let read = || match &self.git {
            Some(git) => {
                GitIndex::read(&git.own.join("index"), self.config().get("extensions.objectformat") == Some("sha256"))
            }
            None => Some(GitIndex::default()),
        };
        self.index.get_or_init(read).as_ref()
    }

    /// Whether git tracks `path` or anything beneath it.
    pub fn tracks(&self, path: &Path) -> bool {
        path.strip_prefix(&self.root)
            .is_ok_and(|relative| self.index().is_none_or(|index| index.beneath(relative).next().is_some()))
    }

    /// Whether a tracked file at or beneath `path` may differ from what is staged.
    pub fn has_unstaged_edits(&self, path: &Path) -> bool {
        let known = path.strip_prefix(&self.root).ok().zip(self.index());
        known.is_none_or(|(relative, index)| index.beneath(relative).any(|entry| index.may_differ(entry, &self.root)))
    }

    pub(crate) fn has_branch(&self, name: &str) -> bool {
        let (Some(git), reference) = (&self.git, format!("refs/heads/{name}")) else { return false };
        let packed = || reading::text(&git.common.join("packed-refs"));
        // Only `HEAD` is read from a reftable, so any branch may be in it.
        git.common.join(&reference).is_file()
            || git.common.join("reftable").is_dir()
            || packed().is_some_and(|packed| packed.lines().any(|line| line.ends_with(&reference)))
    }

    pub(crate) fn branch(&self) -> Option<String> {
        let own = &self.git.as_ref()?.own;
        let head = match reading::text(&own.join("HEAD"))?.trim().strip_prefix("ref: ")? {
            "refs/heads/.invalid" => reftable::head_of(&own.join("reftable"))?,
            named => named.to_owned(),
        };
        head.strip_prefix("refs/heads/").map(str::to_owned)
    }
}

impl GitFolders {
    /// A `.git` file can name any folder, and the project's rights would follow it. So the folder must point back, or be a
    /// repository that lies in no work tree and is not bare, as `--separate-git-dir` makes.
    fn of(root: &Path) -> Option<Self> {
        let entry = root.join(".git");
        let metadata = entry.symlink_metadata().ok()?;
        if metadata.is_dir() {
            return Some(Self { own: entry.clone(), common: entry });
        }
        let follow = |folder: &Path, file: &str| {
            let text = reading::text(&folder.join(file))?;
            Some(real_path(&folder.join(text.trim().trim_start_matches("gitdir: "))))
        };
        let own = if entry.is_dir() { real_path(&entry) } else { follow(root, ".git")? };
        if let Some(common) = follow(&own, "commondir") {
            let is_linked = own.parent() == Some(&common.join("worktrees")) && follow(&own, "gitdir")? == entry;
            return is_linked.then_some(Self { own, common });
        }
        let config = GitConfig::read(&own.join("config"));
        let is_this_trees = match config.get("core.worktree") {
            Some(work_tree) => real_path(&own.join(work_tree)) == root,
            None => config.get("core.bare") == Some("false") && own.join("objects").is_dir() && !own.ends_with(".git"),
        };
        is_this_trees.then(|| Self { common: own.clone(), own })
    }
}
