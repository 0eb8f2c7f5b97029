//! Project files that make code run later, outside the sandbox. `guarded.toml` lists them.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use serde::Deserialize;

use super::later_code::LaterCode;
use crate::Project;

pub(super) static LISTED: LazyLock<Listed> =
    LazyLock::new(|| toml::from_str(include_str!("../../guarded.toml")).unwrap_or_default());

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Listed {
    at_root: Vec<String>,
    anywhere: Vec<String>,
    hooks: Vec<String>,
    pub naming_scripts: Vec<String>,
    pub git_commands: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Guarded {
    /// aforge's policy, or an agent's or an editor's settings, at the root. Removing one can loosen something too.
    Settings,
    /// A hook, a script that one runs, or settings below the root. Removing one runs no code.
    Hook,
    GitConfig,
    /// A `.git` or `commondir` file, which sends git to another folder.
    GitPointer,
    /// Harmless as a file or folder. As a symlink it would move guarded files somewhere unguarded.
    OnTheWay,
}

impl Project {
    pub fn guarded(&self, path: &Path) -> Option<Guarded> {
        let elsewhere = self
            .git
            .as_ref()
            .and_then(|git| path.strip_prefix(&git.common).ok())
            .map(|rest| Path::new(".git").join(rest));
        let relative = elsewhere.as_deref().or_else(|| path.strip_prefix(&self.root).ok())?;
        let names: Vec<&str> = relative.iter().map(|name| name.to_str().unwrap_or_default()).collect();
        let LaterCode { hooks_folders, git_configs, scripts } = self.later_code();
        if git_configs.iter().any(|config| config == path) {
            return Some(Guarded::GitConfig);
        }
        if let Some(at) = names.iter().rposition(|name| name.eq_ignore_ascii_case(".git")) {
            return Some(within_git(names.get(at + 1..)?));
        }
        let listed =
            listed(&names).filter(|(depth, _)| !self.holds_packages(&names, *depth)).map(|(_, guarded)| guarded);
        if listed.is_some_and(|guarded| guarded != Guarded::OnTheWay) {
            return listed;
        }
        if hooks_folders.iter().chain(scripts).any(|code| path.starts_with(code) && *code != self.root) {
            return Some(Guarded::Hook);
        }
        let leads_there = |code: &PathBuf| code.starts_with(path) && !names.is_empty();
        listed.or(hooks_folders.iter().chain(scripts).chain(git_configs).any(leads_there).then_some(Guarded::OnTheWay))
    }

    /// For a listed file below the root, returns the file of the same name at the root.
    pub fn counterpart_at_root(&self, path: &Path) -> Option<PathBuf> {
        let names: Vec<&str> = path.strip_prefix(&self.root).ok()?.to_str()?.split('/').collect();
        let (depth, _) = listed(&names).filter(|(depth, _)| *depth > 0)?;
        Some(self.root.join(names.get(depth..)?.join("/")))
    }

    /// The usual guarded files, and the folders that hold others.
    pub fn guarded_paths(&self) -> Vec<PathBuf> {
        let in_git = self.git.iter().flat_map(|git| [git.common.join("config"), git.own.join("commondir")]);
        let listed = LISTED.at_root.iter().chain(&LISTED.anywhere).chain(&LISTED.hooks);
        let LaterCode { hooks_folders, git_configs, scripts } = self.later_code();
        let found = hooks_folders.iter().chain(git_configs).chain(scripts).filter(|path| **path != self.root);
        listed.map(|name| self.root.join(name)).chain(in_git).chain(found.cloned()).collect()
    }

    /// Where git looks for this repository's hooks.
    pub fn hooks_folder(&self) -> Option<&Path> {
        self.later_code().hooks_folders.last().map(PathBuf::as_path)
    }

    /// Says whether the folder that the first `depth` names lead to is among installed packages or build output.
    ///
    /// No agent is started there, and many packages come with their authors' settings.
    fn holds_packages(&self, names: &[&str], depth: usize) -> bool {
        let folders = names.get(..depth).unwrap_or_default();
        folders.contains(&"site-packages") || (depth > 0 && self.is_in_regenerable(&self.root.join(folders.join("/"))))
    }

    fn later_code(&self) -> &LaterCode {
        self.later_code.get_or_init(|| LaterCode::of(self))
    }
}

/// Finds a listed name among those of a path. Returns the depth at which it begins, and what it makes of the path.
fn listed(names: &[&str]) -> Option<(usize, Guarded)> {
    let mut on_the_way = None;
    for (depth, name) in names.iter().enumerate() {
        let settings = if depth == 0 { Guarded::Settings } else { Guarded::Hook };
        let at_root = if depth == 0 { LISTED.at_root.as_slice() } else { &[] };
        for (list, guarded) in [(at_root, settings), (&LISTED.anywhere, settings), (&LISTED.hooks, Guarded::Hook)] {
            // This is asked of every file that a run deletes, so most names must be ruled out by their first bytes.
            for rest in list.iter().filter_map(|entry| entry.strip_prefix(name)) {
                match (rest.strip_prefix('/'), names.get(depth + 1)) {
                    (None, _) if rest.is_empty() => return Some((depth, guarded)),
                    (Some(inner), Some(next)) if inner == *next => return Some((depth, guarded)),
                    (Some(_), None) => on_the_way = Some((depth, Guarded::OnTheWay)),
                    _ => {}
                }
            }
        }
    }
    on_the_way
}

/// Submodules and linked work trees keep a repository of their own under `modules` and `worktrees`.
fn within_git(names: &[&str]) -> Guarded {
    let is_ref = |at: usize| names.iter().take(at).any(|name| matches!(*name, "refs" | "logs")) && !in_module(names);
    match names {
        [] => Guarded::GitPointer,
        [.., name] if is_ref(names.len() - 1) || name.ends_with(".sample") => Guarded::OnTheWay,
        [.., "config" | "config.worktree"] => Guarded::GitConfig,
        [.., "commondir"] => Guarded::GitPointer,
        _ if names.contains(&"hooks") => Guarded::Hook,
        _ => Guarded::OnTheWay,
    }
}

/// A submodule may itself be called `refs`, so nothing under `modules` is taken for a branch.
fn in_module(names: &[&str]) -> bool {
    matches!(names.first(), Some(&("modules" | "worktrees")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_listed_name_is_guarded_at_its_depths_and_its_neighbours_are_not() {
        let project = Project::at(Path::new("/nonexistent"));
        let guarded = |path: &str| project.guarded(&project.root.join(path));
        assert_eq!(guarded("aforge.toml"), Some(Guarded::Settings));
        for name in LISTED.anywhere.iter().chain(&LISTED.hooks) {
            assert!(name.matches('/').count() < 2, "{name}");
            assert!(matches!(guarded(name), Some(Guarded::Settings | Guarded::Hook)), "{name}");
            assert_eq!(guarded(&format!("a/b/{name}/c")), Some(Guarded::Hook), "{name}");
            assert_eq!(guarded(&format!("node_modules/a/{name}")), None, "{name}");
        }
        assert_eq!(guarded("src/.claude"), Some(Guarded::OnTheWay));
        for free in ["src/aforge.toml", ".github/workflows/ci.yml", ".claude/notes.md", "opencode", "a/.hus"] {
            assert_eq!(guarded(free), None, "{free}");
        }
    }
}
