//! Puts the project's files back as they were before a plan, unless that would take somebody else's edit with it.

use std::collections::{BTreeSet, HashSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use aforge_core::{Ending, Operation, some_of};
use aforge_engine::{Completed, EngineError, PastRun, Principal, Reply, Request, RunOptions};
use aforge_snapshot::SnapshotError;
use jiff::{SignedDuration, Timestamp};

use crate::manifest::Part;
use crate::{PlanError, Runner};

/// A plan's commands die with it, and its last sign of life is a moment older.
const DYING_TIME: SignedDuration = SignedDuration::from_millis(300);

impl Runner {
    fn changes_of(&self, part: Part) -> Result<Option<PastRun>, PlanError> {
        let Some(root) = self.record().project else { return Ok(None) };
        match self.plan_context.engine.past_session(&self.plan_context.session(part), &root) {
            Err(EngineError::NothingToUndo | EngineError::Snapshot(SnapshotError::NoSession)) => Ok(None),
            past => Ok(Some(past?)),
        }
    }

    /// A killed step's record stays open until aforge next looks, and so takes in whatever was edited meanwhile.
    pub(crate) fn note_edits_since(&self, death: Timestamp) -> Result<(), PlanError> {
        let is_later = |path: &Path| {
            let file = path.symlink_metadata().ok().filter(|file| !file.is_dir() && !path.ends_with(".git/index"));
            let changed = file.and_then(|file| Timestamp::new(file.ctime(), file.ctime_nsec() as i32).ok());
            changed.is_some_and(|changed| changed.duration_since(death) > DYING_TIME)
        };
        let Some(past) = self.changes_of(Part::Run)? else { return Ok(()) };
        let paths = past.store.changes(&past.record)?.into_iter().map(|change| change.path);
        let edited: Vec<String> =
            paths.filter(|path| is_later(path)).map(|path| past.context.relative(&path)).collect();
        self.journal().change(|record| record.edited_by_others.extend(edited))
    }

    /// Call this before any rollback, whose change to a file would hide another's.
    pub(crate) fn note_edits(&self) -> Result<BTreeSet<String>, PlanError> {
        let (mut by_rollbacks, mut edited) = (HashSet::new(), Vec::new());
        if let Some(past) = self.changes_of(Part::Rollback)? {
            by_rollbacks.extend(past.store.changes(&past.record)?.into_iter().map(|change| change.path));
            past.store.plan_undo(&past.record)?.conflicts.iter().for_each(|path| _ = by_rollbacks.remove(path));
        }
        if let Some(past) = self.changes_of(Part::Run)? {
            let conflicts = past.store.plan_undo(&past.record)?.conflicts;
            edited.extend(
                conflicts.iter().filter(|path| !by_rollbacks.contains(*path)).map(|path| past.context.relative(path)),
            );
        }
        self.journal().change(|record| record.edited_by_others.extend(edited))?;
        Ok(self.record().edited_by_others)
    }

    /// Says in words what was done, or why not.
    pub(crate) fn restore_files(&self) -> Result<Result<String, String>, PlanError> {
        let Some(past) = self.changes_of(Part::Run)? else { return Ok(Ok("no change of a step's is left".to_owned())) };
        let (edited, session) = (Vec::from_iter(self.note_edits()?), &self.plan_context.id);
        let by_hand = format!(
            "`aforge diff --session {session}` shows them, and `aforge undo --session {session} --force` restores them all"
        );
        if !edited.is_empty() {
            return Ok(Err(format!("not restored, since somebody else has changed {}; {by_hand}", some_of(&edited))));
        }
        // Any conflict that is left is with the plan's own rollbacks.
        let force = !past.store.plan_undo(&past.record)?.conflicts.is_empty();
        // aforge takes back the plan's own changes, so this must work even if the caller has been stopped meanwhile.
        let principal = Principal::local(self.plan_context.host.actor(), Some(session.clone()));
        let request = Request::new(principal, &past.context, Operation::Undo { run: past.record.id.clone(), force });
        Ok(match self.plan_context.engine.execute(&past.context, request, &RunOptions::default())? {
            Reply::Refused(refusal) => Err(format!("not restored: {}; {by_hand}", refusal.ruling.reason)),
            Reply::Completed(completed) => {
                let Completed { run, report, .. } = *completed;
                let lost = some_of(
                    &report.unsaved.iter().map(|path: &PathBuf| past.context.relative(path)).collect::<Vec<_>>(),
                );
                let except = if lost.is_empty() { lost } else { format!(", except {lost}, which no snapshot held") };
                match (&report.outcome.ending, report.outcome.changes.to_string()) {
                    (Ending::Failed(cause), _) => Err(format!("not restored: {cause}; {by_hand}")),
                    (_, none) if none.is_empty() => Ok(format!("as they were{except}")),
                    (_, changes) => Ok(format!("restored ({changes}){except}; `aforge undo {run}` takes that back")),
                }
            }
        })
    }
}
