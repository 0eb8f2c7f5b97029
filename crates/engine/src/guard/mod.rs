//! Finds the changes that would make code run later, outside the sandbox, and that nobody approved.
//!
//! The sandbox cannot stop these, because git must be able to write beside them. So they are put back afterwards.

mod checkouts;
pub(crate) mod commits;
mod tickets;

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use aforge_inspect::{Guarded, Project, bytes_up_to, is_harmless_git_config_change, real_path};

use aforge_snapshot::{Change, Node, Store, are_alike};

pub(crate) use self::checkouts::Checkouts;

const MAX_GIT_FILE_BYTES: u64 = 1 << 20;

/// Returns the changes that must be put back. `project` must have been surveyed before the run, so that it knows where
/// the hooks then were.
pub(crate) fn violations(store: &Store, changes: &[Change], project: &Project, unguarded: &[PathBuf]) -> Vec<Change> {
    let changed: HashSet<&Path> = changes.iter().map(|change| change.path.as_path()).collect();
    let mut violations = Vec::new();
    let mut last_violation: Option<&Path> = None;
    for change in changes {
        if unguarded.iter().any(|approved| change.path.starts_with(approved)) {
            continue;
        }
        // Putting back a folder that became a symlink means putting back what was in it.
        if last_violation.is_some_and(|folder| change.path.starts_with(folder)) {
            violations.push(change.clone());
            continue;
        }
        if is_violation(store, change, project, &changed) && !was_moved(change, changes, project) {
            last_violation = Some(&change.path);
            violations.push(change.clone());
        }
    }
    violations
}

fn is_violation(store: &Store, change: &Change, project: &Project, changed: &HashSet<&Path>) -> bool {
    let Some(guarded) = project.guarded(&change.path) else {
        return false;
    };
    if guarded == Guarded::Settings {
        return true;
    }
    // Less of git's machinery runs less code. A whole repository that goes is a loss like any other, and can be undone.
    let Some(after) = &change.after else {
        return guarded == Guarded::Hook && is_in_surviving_hooks_folder(&change.path, project);
    };
    if after.is_folder() {
        return false;
    }
    if matches!(after, Node::Link(_)) {
        return true;
    }
    let contents = |node: &Node| store.contents(node, MAX_GIT_FILE_BYTES).ok().flatten();
    match guarded {
        Guarded::Settings => true,
        // A work tree or a copy inside the project brings what the root has already.
        Guarded::Hook => {
            let counterpart =
                project.counterpart_at_root(&change.path).filter(|path| !changed.contains(path.as_path()));
            let at_root = counterpart.and_then(|path| bytes_up_to(&path, MAX_GIT_FILE_BYTES));
            at_root.is_none() || at_root != contents(after)
        }
        Guarded::OnTheWay => *after == Node::Omitted || (matches!(after, Node::Unsaved { .. }) && change.path.is_dir()),
        Guarded::GitConfig => {
            let Some(new) = contents(after) else { return true };
            let old = change.before.as_ref().and_then(contents).unwrap_or_default();
            !is_harmless_git_config_change(&change.path, &old, &new)
        }
        Guarded::GitPointer => {
            let Some(text) = contents(after) else { return true };
            !points_into_repository(&change.path, &text, project)
        }
    }
}

/// Says whether a guarded file below the root has only come along with its package, which the run has moved.
fn was_moved(change: &Change, changes: &[Change], project: &Project) -> bool {
    let Some(name) = project.counterpart_at_root(&change.path).filter(|_| !change.is_in_git()) else { return false };
    let is_source = |source: &Change| {
        source.after.is_none()
            && source.before.as_ref().is_some_and(Node::is_file)
            && are_alike(&source.before, &change.after)
            && project.guarded(&source.path) == Some(Guarded::Hook)
            && project.counterpart_at_root(&source.path).as_ref() == Some(&name)
    };
    change.before.is_none() && changes.iter().any(is_source)
}

/// Says whether a path is in the project's hooks folder, and the folder above that one still exists.
fn is_in_surviving_hooks_folder(path: &Path, project: &Project) -> bool {
    let Some(hooks) = project.hooks_folder() else { return false };
    path.starts_with(hooks) && hooks.parent().is_some_and(Path::exists)
}

/// Submodules and linked work trees point at a folder inside a `.git`, where the guard applies too.
fn points_into_repository(pointer: &Path, text: &[u8], project: &Project) -> bool {
    let Ok(text) = std::str::from_utf8(text) else { return false };
    let target = real_path(&pointer.with_file_name(text.trim_end_matches(['\r', '\n']).trim_start_matches("gitdir: ")));
    project.guarded(&target.join("config")) == Some(Guarded::GitConfig)
        && project.guarded(&target.join("hooks/any")) == Some(Guarded::Hook)
}
