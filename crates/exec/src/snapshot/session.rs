//! All the runs of one session in a project, taken as one record.

use std::collections::BTreeMap;
use std::path::PathBuf;

use aforge_core::Operation;

use super::store::UNDOABLE;
use super::{Change, Record, SnapshotError, Store};

impl Store {
    /// The session whose id is or begins with `prefix`. If that is empty, the one that last changed files.
    pub(super) fn session(&self, prefix: &str) -> Result<Record, SnapshotError> {
        let sql = format!(
            "SELECT session FROM records WHERE {UNDOABLE} AND session IS NOT NULL GROUP BY session ORDER BY max(seq)"
        );
        let mut ids =
            self.connection.prepare(&sql)?.query_map([], |row| row.get(0))?.collect::<Result<Vec<String>, _>>()?;
        let is_exact = ids.iter().any(|id| id == prefix);
        ids.retain(|id| if is_exact { id == prefix } else { id.starts_with(prefix) });
        let id = ids.pop().ok_or_else(|| SnapshotError::NoSession(prefix.to_owned()))?;
        if !ids.is_empty() && !prefix.is_empty() {
            return Err(SnapshotError::AmbiguousSession(prefix.to_owned()));
        }
        let parts = self.records(&format!("{UNDOABLE} AND session = ?1"), [&id])?;
        let last_in_git = parts.iter().filter(|part| part.git_state.is_some()).max_by_key(|part| part.closed);
        let mut whole = last_in_git.or(parts.last()).cloned().ok_or_else(|| SnapshotError::NoSession(id.clone()))?;
        (whole.id, whole.is_shared) = (format!("{}{id}", Operation::SESSION), parts.iter().any(|part| part.is_shared));
        whole.parts = parts;
        Ok(whole)
    }

    /// Each path from its first state to its last, and the paths that somebody else changed in between.
    pub(super) fn joined_changes(&self, parts: &[Record]) -> Result<(Vec<Change>, Vec<PathBuf>), SnapshotError> {
        let (mut joined, mut touched_by_others) = (BTreeMap::<PathBuf, (Change, &Record)>::new(), Vec::new());
        for part in parts {
            for change in self.changes(part)? {
                let Some((so_far, last)) = joined.get_mut(&change.path) else {
                    joined.insert(change.path.clone(), (change, part));
                    continue;
                };
                // Any `git status` rewrites the index, and runs that overlap share their changes.
                let is_expected =
                    (change.is_in_git() && change.path.ends_with("index")) || last.is_shared || part.is_shared;
                if so_far.after != change.before && !is_expected {
                    touched_by_others.push(change.path);
                }
                if part.closed > last.closed {
                    (so_far.after, *last) = (change.after, part);
                }
            }
        }
        let changes = joined.into_values().map(|(change, _)| change).filter(|change| change.before != change.after);
        Ok((changes.collect(), touched_by_others))
    }
}
