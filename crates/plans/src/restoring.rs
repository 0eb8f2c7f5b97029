//! Puts back what a plan's steps changed in the project, and leaves any file that somebody else has changed too.
//!
//! What a step did outside the project is left to its rollback.

use std::collections::{BTreeSet, HashSet};
use std::path::PathBuf;

use aforge_core::{Ending, some_of};
use aforge_engine::{Completed, PastRun, Principal, Reply, Request, RunOptions, Whose};
use aforge_snapshot::{Reason, Selection, SnapshotError};

use crate::manifest::Part;
use crate::{PlanError, Runner};

/// Returns the project's paths that somebody has changed since, or may have.
fn contested_paths(past: &PastRun) -> Result<Vec<PathBuf>, SnapshotError> {
    let left = past.plan_undo(Selection { paths: &past.changed_folders()?, force: false })?.files.left;
    let contested = left.into_iter().filter(|left| left.reason.yields_to_force() || left.reason == Reason::History);
    Ok(contested.map(|left| left.path).collect())
}

impl Runner {
    fn changes_of(&self, part: Part) -> Result<Option<PastRun>, PlanError> {
        let Some(root) = self.record().project else { return Ok(None) };
        let span = aforge_core::Span::whole(&self.plan_context.session(part));
        match self.plan_context.engine.past_span(&span, &root, Whose::Anyones) {
            Err(error) if error.means_no_changes() => Ok(None),
            past => {
                let past = past?;
                Ok(if past.changed_folders()?.is_empty() { None } else { Some(past) })
            }
        }
    }

    /// Notes the steps' files that somebody else has changed. Call this before any rollback, whose change to a file
    /// would hide another's.
    pub(crate) fn note_edits(&self) -> Result<BTreeSet<String>, PlanError> {
        let mut by_rollbacks = HashSet::new();
        if let Some(past) = self.changes_of(Part::Rollback)? {
            for change in past.store.changes(&past.record)? {
                by_rollbacks.extend(change.path.ancestors().filter(|path| path.ends_with(".git")).map(PathBuf::from));
                by_rollbacks.insert(change.path);
            }
            for change in past.store.database_changes(&past.record)? {
                by_rollbacks.insert(change.database.to_string().into());
            }
            for path in contested_paths(&past)? {
                by_rollbacks.remove(&path);
            }
        }
        let mut edited = Vec::new();
        if let Some(past) = self.changes_of(Part::Run)? {
            let by_others = contested_paths(&past)?.into_iter().filter(|path| !by_rollbacks.contains(path));
            edited.extend(by_others.map(|path| past.context.relative(&path)));
        }
        self.journal().change(|record| record.edited_by_others.extend(edited))?;
        Ok(self.record().edited_by_others)
    }

    /// Says in words what was done, or what could not be.
    pub(crate) fn restore_files(&self) -> Result<Result<String, String>, PlanError> {
        let Some(past) = self.changes_of(Part::Run)? else { return Ok(Ok("no change of a step's is left".to_owned())) };
        let edited = Vec::from_iter(self.note_edits()?);
        let session = &self.plan_context.id;
        let by_hand = format!(
            "`aforge diff --session {session}` shows them, and `aforge undo --session {session} --force` restores them all"
        );
        // If nobody else has changed a file, any conflict is with the plan's own rollbacks.
        let force = edited.is_empty() && !contested_paths(&past)?.is_empty();
        // aforge takes back the plan's own changes, so this must work even if the caller has been stopped meanwhile.
        let principal = Principal::local(self.plan_context.host.actor(), Some(session.clone()));
        let request = Request::new(principal, &past.context, past.undoing(force, &past.changed_folders()?));
        let Completed { run, report, .. } =
            match self.plan_context.engine.execute(&past.context, request, &RunOptions::default())? {
                Reply::Completed(completed) => *completed,
                Reply::Refused(refusal) => {
                    return Ok(Err(format!("not restored: {}; {by_hand}", refusal.ruling.reason)));
                }
            };
        if let Ending::Failed(cause) = &report.outcome.ending {
            return Ok(Err(format!("not restored: {cause}; {by_hand}")));
        }
        let changes = report.outcome.changes_in_words();
        let (done, way_back) = if changes.is_empty() {
            ("as they were".to_owned(), String::new())
        } else {
            (format!("restored ({changes})"), format!("; `aforge undo {run}` takes that back"))
        };
        if !edited.is_empty() {
            return Ok(Err(format!("{done}, except that somebody else has changed {}; {by_hand}", some_of(&edited))));
        }
        if report.left.is_empty() {
            return Ok(Ok(format!("{done}{way_back}")));
        }
        let words = format!("{done}, except {}{way_back}", past.describe_left(&report.left).join("; and "));
        // A rollback that committed has left the history as the plan wanted it.
        let falls_short = report.left.iter().any(|left| left.reason.is_failure() && left.reason != Reason::History);
        Ok(if falls_short { Err(words) } else { Ok(words) })
    }
}
