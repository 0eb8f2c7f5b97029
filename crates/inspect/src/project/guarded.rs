//! Project files that make code run later, outside the sandbox.

use std::path::{Path, PathBuf};

use crate::{Project, real_path};

/// Relative to the project's root. A folder covers all that is in it.
const SETTINGS: [&str; 21] = [
    "aforge.toml",
    ".aforge",
    ".claude/settings.json",
    ".claude/settings.local.json",
    ".claude/hooks",
    ".claude/agents",
    ".claude/commands",
    ".claude/skills",
    ".mcp.json",
    ".codex",
    ".gemini/settings.json",
    ".gemini/commands",
    ".gemini/policies",
    ".github/hooks",
    ".github/copilot",
    ".cursor/hooks.json",
    ".cursor/mcp.json",
    "opencode.json",
    "opencode.jsonc",
    ".opencode",
    ".vscode/tasks.json",
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Guarded {
    /// aforge's policy, or an agent's or an editor's settings.
    Settings,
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
        if let Some(at) = names.iter().rposition(|name| name.eq_ignore_ascii_case(".git")) {
            return Some(within_git(names.get(at + 1..)?));
        }
        // Comparing text first is much quicker than comparing paths, and this is asked of every file that a run deletes.
        let candidates =
            || SETTINGS.iter().filter(|settings| names.first().is_some_and(|top| settings.starts_with(top)));
        if candidates().any(|settings| relative.starts_with(settings)) {
            return Some(Guarded::Settings);
        }
        if self.hooks_folder().is_some_and(|hooks| path.starts_with(hooks) && hooks != self.root) {
            return Some(Guarded::Hook);
        }
        let leads_there = candidates().any(|settings| Path::new(settings).starts_with(relative));
        leads_there.then_some(Guarded::OnTheWay)
    }

    /// The usual guarded files, and the folders that hold others.
    pub fn guarded_paths(&self) -> Vec<PathBuf> {
        let in_git = self.git.iter().flat_map(|git| [git.common.join("config"), git.own.join("commondir")]);
        let hooks = self.hooks_folder().map(Path::to_owned);
        SETTINGS.iter().map(|settings| self.root.join(settings)).chain(in_git).chain(hooks).collect()
    }

    /// Where git looks for this repository's hooks.
    pub fn hooks_folder(&self) -> Option<&Path> {
        let find = || {
            let named = self.config().get("core.hookspath").map(|folder| real_path(&self.root.join(folder)));
            named.or_else(|| Some(self.git.as_ref()?.common.join("hooks")))
        };
        self.hooks.get_or_init(find).as_deref()
    }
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
