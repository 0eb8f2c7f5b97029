//! Finds the changes that would make code run later, outside the sandbox, and that nobody approved.
//!
//! The sandbox cannot stop these, because git must be able to write beside them. So they are put back afterwards.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use aforge_inspect::{Guarded, Project, is_harmless_git_config_change, real_path};

use aforge_snapshot::{Change, Node, Store};

const MAX_GIT_FILE_BYTES: u64 = 1 << 20;

/// `project` must have been looked at before the run, so that it knows where the hooks then were.
pub(crate) fn violations(store: &Store, changes: &[Change], project: &Project, unguarded: &[PathBuf]) -> Vec<Change> {
    let mut offending_folder: Option<&Path> = None;
    let unapproved = changes.iter().filter(|change| !unguarded.iter().any(|free| change.path.starts_with(free)));
    let violations = unapproved.filter(|change| {
        // Putting back a folder that became a symlink means putting back what was in it.
        let is_inside = offending_folder.is_some_and(|folder| change.path.starts_with(folder));
        let offends = is_inside || is_violation(store, change, project);
        if offends && !is_inside {
            offending_folder = Some(&change.path);
        }
        offends
    });
    violations.cloned().collect()
}

/// Changes whenever one of the usual guarded files does. It is far cheaper than a scan.
pub(crate) fn fingerprint(project: &Project) -> Vec<(u64, i64, i64)> {
    let paths = project.guarded_paths();
    let within = paths.iter().flat_map(std::fs::read_dir).flatten().flatten().take(1024).map(|entry| entry.path());
    let files = paths.iter().cloned().chain(within).filter_map(|path| path.symlink_metadata().ok());
    files.map(|file| (file.ino(), file.ctime(), file.ctime_nsec())).collect()
}

fn is_violation(store: &Store, change: &Change, project: &Project) -> bool {
    let bytes = |node: &Option<Node>| store.contents(node.as_ref()?, MAX_GIT_FILE_BYTES).ok()?;
    // Less of git's machinery runs less code. A whole repository that goes is a loss like any other, and can be undone.
    match (project.guarded(&change.path), &change.after) {
        (None, _) => false,
        (Some(Guarded::Settings), _) => true,
        (Some(Guarded::Hook), None) => project
            .hooks_folder()
            .is_some_and(|hooks| change.path.starts_with(hooks) && hooks.parent().is_some_and(Path::exists)),
        (Some(_), None | Some(Node::Folder(_))) => false,
        (Some(Guarded::Hook), _) | (Some(_), Some(Node::Link(_))) => true,
        (Some(Guarded::OnTheWay), after) => {
            after == &Some(Node::Omitted) || (matches!(after, Some(Node::Unsaved { .. })) && change.path.is_dir())
        }
        (Some(Guarded::GitConfig), _) => bytes(&change.after).is_none_or(|after| {
            !is_harmless_git_config_change(&change.path, &bytes(&change.before).unwrap_or_default(), &after)
        }),
        (Some(Guarded::GitPointer), _) => {
            bytes(&change.after).is_none_or(|text| !points_into_repository(&change.path, &text, project))
        }
    }
}

/// Submodules and linked work trees point at a folder inside a `.git`, where the guard applies too.
fn points_into_repository(pointer: &Path, text: &[u8], project: &Project) -> bool {
    let Ok(text) = std::str::from_utf8(text) else { return false };
    let target = real_path(&pointer.with_file_name(text.trim_end_matches(['\r', '\n']).trim_start_matches("gitdir: ")));
    project.guarded(&target.join("config")) == Some(Guarded::GitConfig)
        && project.guarded(&target.join("hooks/any")) == Some(Guarded::Hook)
}
