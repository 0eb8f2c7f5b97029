//! Remembers the values that runs have taken out of a project's secret files.
//!
//! Such a value is seldom gone: it is in a copy under another name, in a stash or on another branch. The snapshots hold
//! each of these values already, and `gc --days 0` erases both.

use std::path::Path;
use std::time::Duration;

use aforge_core::Secret;
use aforge_inspect::{HostEnv, settings_text};
use aforge_snapshot::{Change, IntendedEdit, Node, SnapshotError, Store};

use super::{secrets_of_contents, survey};
use crate::ProjectContext;
use crate::notes::{note_path, store_note};

pub(super) const FOLDER: &str = "former-secrets";
const MAX_VALUES: usize = 500;
const MAX_FILE_BYTES: u64 = 1 << 20;
const LIFETIME: Duration = Duration::from_secs(30 * 86_400);

/// Holds names and values, newest first.
type Note = Vec<(String, String)>;

/// Returns the secrets that the files under `root` once held.
pub(super) fn of_project(root: &Path, host_env: &HostEnv) -> Vec<Secret> {
    let note = note_path(FOLDER, root, host_env).and_then(|path| read(&path)).unwrap_or_default();
    note.iter().map(|(name, value)| Secret::new(name, value, None)).collect()
}

fn read(path: &Path) -> Option<Note> {
    let changed = path.metadata().and_then(|status| status.modified()).ok()?;
    if changed.elapsed().is_ok_and(|age| age > LIFETIME) {
        // If this fails, the next command tries again.
        let _ = std::fs::remove_file(path);
        return None;
    }
    postcard::from_bytes(&std::fs::read(path).ok()?).ok()
}

impl ProjectContext {
    /// Remembers each secret that `changes` have taken out of its file, so that it is still masked and held back.
    pub(crate) fn remember_removed_secrets(&self, store: &Store, changes: &[Change]) -> Result<(), SnapshotError> {
        let text_of =
            |node: &Option<Node>| store.lossy_text(node.as_ref().filter(|node| node.is_file()), MAX_FILE_BYTES);
        let mut removed = Note::new();
        for change in changes.iter().filter(|change| change.before.is_some() && self.lists_secrets_of(&change.path)) {
            removed.extend(removed_from(&change.path, &text_of(&change.before)?, &text_of(&change.after)?));
        }
        self.add_to_note(removed);
        Ok(())
    }

    /// Does the same for the edits that an agent's own tool is about to make.
    pub(crate) fn remember_secrets_removed_by(&self, edits: &[IntendedEdit]) {
        let mut removed = Note::new();
        for IntendedEdit { path, edit } in edits.iter().filter(|it| self.lists_secrets_of(&it.path)) {
            let old = settings_text(path).unwrap_or_default();
            let new = edit.applied_to(|_| Some(old.replace("\r\n", "\n"))).unwrap_or_default();
            removed.extend(removed_from(path, &old, &new));
        }
        self.add_to_note(removed);
    }

    fn lists_secrets_of(&self, path: &Path) -> bool {
        self.project().is_some_and(|root| survey::is_listed(root, path))
    }

    fn add_to_note(&self, mut removed: Note) {
        if !removed.is_empty()
            && let Some(path) = self.project().and_then(|root| note_path(FOLDER, root, &self.host_env))
        {
            let mut earlier = read(&path).unwrap_or_default();
            earlier.retain(|entry| !removed.contains(entry));
            removed.extend(earlier);
            removed.truncate(MAX_VALUES);
            store_note(&path, &removed);
        }
    }
}

/// Returns the secrets that the `old` text of `file` has, and its `new` text lacks.
fn removed_from(file: &Path, old: &str, new: &str) -> Note {
    let kept = secrets_of_contents(new, file);
    let mut removed = secrets_of_contents(old, file);
    removed.retain(|secret| kept.iter().all(|other| other.value != secret.value));
    removed.into_iter().map(|secret| (secret.name, secret.value)).collect()
}
