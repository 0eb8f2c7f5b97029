//! Files that a build or an install makes again, so that losing them costs only time.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use ignore::gitignore::{Gitignore, GitignoreBuilder};

use crate::Project;
use crate::text::among;

/// A folder of build output is saved like any other while it is within this limit and [`SMALL_FOLDER_BYTES`].
pub const SMALL_FOLDER_ENTRIES: usize = 2000;
const SMALL_FOLDER_BYTES: u64 = 32 << 20;
/// Only tools make folders with these names.
const ALWAYS: &str =
    "node_modules __pycache__ .pytest_cache .mypy_cache .ruff_cache .tox .nox .hypothesis .gradle .next
    .nuxt .svelte-kit .turbo .parcel-cache .angular .nyc_output .dart_tool .zig-cache .eggs htmlcov";
/// People also keep their own work under these names, so they count only if git ignores them or a tool marked them.
const IF_IGNORED: &str = "target build _build dist out coverage .cache .venv venv obj vendor Pods";
const MARKERS: [&str; 3] = ["CACHEDIR.TAG", "pyvenv.cfg", "CMakeCache.txt"];
const FILE_ENDINGS: [&str; 10] =
    [".pyc", ".pyo", ".o", ".class", ".tsbuildinfo", ".egg-info", ".DS_Store", ".eslintcache", ".coverage", ".profraw"];

/// Each folder's `.gitignore`, compiled when first needed.
#[derive(Debug, Default)]
pub(super) struct IgnoreRules(Mutex<HashMap<PathBuf, Gitignore>>);

impl Project {
    pub fn is_named_like_build_output(folder: &Path) -> bool {
        folder
            .file_name()
            .and_then(|name| name.to_str())
            .is_some_and(|name| among(name, ALWAYS) || among(name, IF_IGNORED))
    }

    /// Whether only a tool would make a folder of this name.
    pub fn is_named_like_tool_output(folder: &Path) -> bool {
        folder.file_name().and_then(|name| name.to_str()).is_some_and(|name| among(name, ALWAYS))
    }

    /// Whether a folder of build output is small enough for the mirror to hold it like any other.
    pub fn is_small(folder: &Path) -> bool {
        let mut pending = vec![folder.to_owned()];
        let mut entries = 0;
        let mut bytes: u64 = 0;
        while let Some(folder) = pending.pop() {
            for entry in std::fs::read_dir(folder).into_iter().flatten().flatten() {
                let Ok(metadata) = entry.metadata() else { continue };
                entries += 1;
                bytes = bytes.saturating_add(metadata.len());
                if entries > SMALL_FOLDER_ENTRIES || bytes > SMALL_FOLDER_BYTES {
                    return false;
                }
                if metadata.is_dir() {
                    pending.push(entry.path());
                }
            }
        }
        true
    }

    /// Whether `folder` is too large for the mirror, and may hold somebody's own work, since no tool has marked it.
    pub(super) fn is_left_out_of_mirror(&self, folder: &Path) -> bool {
        let is_tools =
            Self::is_named_like_tool_output(folder) || MARKERS.iter().any(|marker| folder.join(marker).exists());
        !is_tools && self.is_regenerable(folder) && !Self::is_small(folder)
    }

    /// Whether `path` lies in a folder for which [`Self::is_left_out_of_mirror`] is true.
    pub(crate) fn is_beyond_mirror(&self, path: &Path) -> bool {
        path.ancestors().take_while(|path| *path != self.root).any(|path| self.is_left_out_of_mirror(path))
    }

    /// Whether `path` itself is build output with no tracked file in it.
    pub fn is_regenerable(&self, path: &Path) -> bool {
        let name = path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
        let is_marked = || MARKERS.iter().any(|marker| path.join(marker).exists());
        let by_name = among(name, ALWAYS) || FILE_ENDINGS.iter().any(|ending| name.ends_with(ending));
        (by_name || among(name, IF_IGNORED))
            && path
                .strip_prefix(&self.root)
                .is_ok_and(|relative| relative.iter().all(|name| name != ".git") && path != self.root)
            && (by_name || is_marked() || self.ignores_folder(path))
            && !self.tracks(path)
            && !self.is_tracked_by_inner_repository(path)
    }

    /// A submodule has an index of its own, of which the project's says nothing.
    fn is_tracked_by_inner_repository(&self, path: &Path) -> bool {
        let mut folders = path.ancestors().skip(1).take_while(|folder| *folder != self.root);
        folders.find(|folder| folder.join(".git").exists()).is_some_and(|root| Self::at(root).tracks(path))
    }

    pub fn is_in_regenerable(&self, path: &Path) -> bool {
        path.ancestors().take_while(|path| *path != self.root).any(|path| self.is_regenerable(path))
    }

    fn ignores_folder(&self, path: &Path) -> bool {
        let mut compiled = self.ignore_rules.0.lock().unwrap_or_else(PoisonError::into_inner);
        let folders = path.ancestors().skip(1).take_while(|folder| folder.starts_with(&self.root));
        let mut answers = folders.map(|folder| {
            let rules = compiled.entry(folder.to_owned()).or_insert_with(|| rules_in(folder));
            let answer = rules.matched_path_or_any_parents(path, true);
            (!answer.is_none()).then(|| answer.is_ignore())
        });
        answers.find_map(|answer| answer).unwrap_or(false)
    }
}

/// Only the lines that could name a build folder are compiled: a stock `.gitignore` has hundreds of others.
fn rules_in(folder: &Path) -> Gitignore {
    let text = super::reading::text(&folder.join(".gitignore")).unwrap_or_default();
    let mut builder = GitignoreBuilder::new(folder);
    for line in text.trim_start_matches('\u{feff}').lines() {
        if line.starts_with('!') || IF_IGNORED.split(' ').any(|name| line.contains(name)) {
            // Git skips a line that it cannot read, too.
            let _ = builder.add_line(None, line);
        }
    }
    builder.build().unwrap_or_else(|_| Gitignore::empty())
}
