//! All the runs of one session in a project, taken as one record.

use std::collections::BTreeMap;
use std::path::PathBuf;

use aforge_core::Operation;

use crate::record::UNDOABLE;
use crate::{Change, Record, SnapshotError, Store};

impl Store {
    /// The session whose id is or begins with `prefix`. If that is empty, the one that last changed files.
    pub(crate) fn session(&self, prefix: &str) -> Result<Record, SnapshotError> {
        let sql = format!(
            "SELECT session FROM records WHERE {UNDOABLE} AND session IS NOT NULL GROUP BY session ORDER BY max(seq)"
        );
        let mut ids =
            self.connection.prepare(&sql)?.query_map([], |row| row.get(0))?.collect::<Result<Vec<String>, _>>()?;
        let is_exact = ids.iter().any(|id| id == prefix);
        ids.retain(|id| if is_exact { id == prefix } else { id.starts_with(prefix) });
        let id = ids.pop().ok_or(SnapshotError::NoSession)?;
        if !ids.is_empty() && !prefix.is_empty() {
            return Err(SnapshotError::AmbiguousSession(prefix.to_owned()));
        }
        let parts = self.records(&format!("{UNDOABLE} AND session = ?1"), [&id])?;
        let last_in_git = parts.iter().filter(|part| part.git_state.is_some()).max_by_key(|part| part.closed);
        let mut whole = last_in_git.or(parts.last()).cloned().ok_or(SnapshotError::NoSession)?;
        (whole.id, whole.is_shared) = (format!("{}{id}", Operation::SESSION), parts.iter().any(|part| part.is_shared));
        whole.outside = super::outermost(parts.iter().flat_map(|part| part.outside.clone()).collect());
        whole.parts = parts;
        Ok(whole)
    }

    fn job_of(&self, run: &Record) -> Result<Option<Record>, SnapshotError> {
        Ok(self.records("id = ?1 || '-job' AND NOT open AND NOT undone", [&run.id])?.pop())
    }

    /// The ids of the records of jobs that a run or a session left, running or not.
    pub fn jobs_of(&self, record: &Record) -> Result<Vec<String>, SnapshotError> {
        let jobs =
            record.parts.iter().chain([record]).map(|run| self.records("id = ?1 || '-job' AND NOT undone", [&run.id]));
        Ok(jobs.collect::<Result<Vec<_>, _>>()?.into_iter().flatten().map(|job| job.id).collect())
    }

    /// Each path from its first state to its last, and the paths that somebody else changed in between.
    pub(crate) fn joined_changes(&self, parts: &[Record]) -> Result<(Vec<Change>, Vec<PathBuf>), SnapshotError> {
        let (mut joined, mut touched_by_others) = (BTreeMap::<PathBuf, (Change, Option<i64>, bool)>::new(), Vec::new());
        for part in parts {
            let (changes, job) = (self.changes(part)?, self.job_of(part)?);
            let later = job.as_ref().map(|job| self.changes(job)).transpose()?.unwrap_or_default();
            for mut change in changes {
                // A job goes on with files such as its log. Its other changes cannot be told from the person's own.
                let continued =
                    later.binary_search_by(|other| other.path.cmp(&change.path)).ok().and_then(|at| later.get(at));
                let closed = continued.and(job.as_ref()).unwrap_or(part).closed;
                change.after = continued.map_or(change.after, |continued| continued.after.clone());
                let is_shared = part.is_shared || continued.is_some();
                let Some((so_far, last_closed, was_shared)) = joined.get_mut(&change.path) else {
                    joined.insert(change.path.clone(), (change, closed, is_shared));
                    continue;
                };
                // Any `git status` rewrites the index, and runs that overlap share their changes.
                let is_expected = (change.is_in_git() && change.path.ends_with("index")) || *was_shared || is_shared;
                if so_far.after != change.before && !is_expected {
                    touched_by_others.push(change.path);
                }
                if closed > *last_closed {
                    (so_far.after, *last_closed, *was_shared) = (change.after, closed, is_shared);
                }
            }
        }
        let changes = joined.into_values().map(|(change, ..)| change).filter(|change| change.before != change.after);
        Ok((changes.collect(), touched_by_others))
    }
}
