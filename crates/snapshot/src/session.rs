//! Presents all the runs of one session in a project as one record.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use aforge_core::Operation;

use crate::git::is_git_index;
use crate::record::UNDOABLE;
use crate::{Change, Record, SnapshotError, Store, outermost};

/// The combined effect of several records.
pub(crate) struct MergedChanges {
    /// Each change goes from a path's first state to its last. They are sorted by path.
    pub changes: Vec<Change>,
    /// The paths that somebody else changed between two of the records.
    pub changed_by_others: Vec<PathBuf>,
}

/// A change, with what is known of the record that left the path in its `after` state.
struct TimedChange {
    change: Change,
    closed: Option<i64>,
    is_shared: bool,
}

impl Store {
    /// Returns one record for the session whose id is `prefix` or begins with it.
    ///
    /// An empty prefix selects the session that last changed files.
    pub(crate) fn session(&self, prefix: &str) -> Result<Record, SnapshotError> {
        let id = self.session_id(prefix)?;
        let parts = self.records(&format!("{UNDOABLE} AND session = ?1"), [&id])?;
        // The session takes its git state from the last run that changed a repository.
        let last_in_git = parts.iter().filter(|part| part.git_state.is_some()).max_by_key(|part| part.closed);
        let Some(template) = last_in_git.or(parts.last()) else { return Err(SnapshotError::NoSession) };
        let mut whole = template.clone();
        whole.id = format!("{}{id}", Operation::SESSION);
        whole.is_shared = parts.iter().any(|part| part.is_shared);
        whole.outside = outermost(parts.iter().flat_map(|part| part.outside.clone()).collect());
        whole.parts = parts;
        Ok(whole)
    }

    fn session_id(&self, prefix: &str) -> Result<String, SnapshotError> {
        let sql = format!(
            "SELECT session FROM records WHERE {UNDOABLE} AND session IS NOT NULL GROUP BY session ORDER BY max(seq)"
        );
        let mut query = self.connection.prepare(&sql)?;
        let mut ids = query.query_map([], |row| row.get(0))?.collect::<Result<Vec<String>, _>>()?;
        if ids.iter().any(|id| id == prefix) {
            return Ok(prefix.to_owned());
        }
        ids.retain(|id| id.starts_with(prefix));
        if ids.len() > 1 && !prefix.is_empty() {
            return Err(SnapshotError::AmbiguousSession(prefix.to_owned()));
        }
        ids.pop().ok_or(SnapshotError::NoSession)
    }

    /// Returns the record ids of the jobs that a run or a session left behind, whether or not they are still running.
    ///
    /// A job that has been undone is left out.
    pub fn jobs_of(&self, record: &Record) -> Result<Vec<String>, SnapshotError> {
        let mut ids = Vec::new();
        for run in record.with_parts() {
            for job in self.records("id = ?1 || '-job' AND NOT undone", [&run.id])? {
                ids.push(job.id);
            }
        }
        Ok(ids)
    }

    /// Combines the changes of several records, which must be given oldest first.
    pub(crate) fn merge_changes(&self, parts: &[Record]) -> Result<MergedChanges, SnapshotError> {
        let mut merged: BTreeMap<PathBuf, TimedChange> = BTreeMap::new();
        let mut changed_by_others = Vec::new();
        for part in parts {
            for next in self.changes_continued_by_job(part)? {
                let Some(so_far) = merged.get_mut(&next.change.path) else {
                    merged.insert(next.change.path.clone(), next);
                    continue;
                };
                // Any `git status` rewrites the index, and runs that overlap share their changes.
                let is_gap_expected = is_git_index(&next.change.path) || so_far.is_shared || next.is_shared;
                if so_far.change.after != next.change.before && !is_gap_expected {
                    changed_by_others.push(next.change.path);
                }
                if next.closed > so_far.closed {
                    so_far.change.after = next.change.after;
                    so_far.closed = next.closed;
                    so_far.is_shared = next.is_shared;
                }
            }
        }
        let changes = merged.into_values().map(|timed| timed.change).filter(|change| change.before != change.after);
        Ok(MergedChanges { changes: changes.collect(), changed_by_others })
    }

    /// Returns a run's changes, each extended by what the run's finished job went on to do to the same path.
    ///
    /// A job goes on writing files such as its log. Its other changes cannot be told from the person's own, so they
    /// are left out.
    fn changes_continued_by_job(&self, run: &Record) -> Result<Vec<TimedChange>, SnapshotError> {
        let mut changes = Vec::new();
        for change in self.changes(run)? {
            changes.push(TimedChange { change, closed: run.closed, is_shared: run.is_shared });
        }
        let Some(job) = self.records("id = ?1 || '-job' AND NOT open AND NOT undone", [&run.id])?.pop() else {
            return Ok(changes);
        };
        let job_changes = self.changes(&job)?;
        for timed in &mut changes {
            if let Some(continued) = find_change(&job_changes, &timed.change.path) {
                timed.change.after = continued.after.clone();
                timed.closed = job.closed;
                timed.is_shared = true;
            }
        }
        Ok(changes)
    }
}

fn find_change<'a>(sorted: &'a [Change], path: &Path) -> Option<&'a Change> {
    let index = sorted.binary_search_by(|change| change.path.as_path().cmp(path)).ok()?;
    sorted.get(index)
}
