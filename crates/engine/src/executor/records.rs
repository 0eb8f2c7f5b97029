//! Closes a project's records, and first puts back what the guard objects to.

use std::ops::ControlFlow;
use std::path::Path;

use aforge_core::Digest;
use aforge_snapshot::{Change, Kind, Progress, Purpose, Recorder, SnapshotError, Store};

use super::{Executor, Reversal, RunReport};
use crate::guard::{self, Checkouts};
use crate::policy_files::PolicyFiles;

const MAX_REVERTED_RECORDED: usize = 100;
const MAX_POLICY_BYTES: u64 = 1 << 20;

/// Returns the first of `RUN-guard`, `RUN-guard2` and so on that names no record.
fn unused_guard_id(store: &Store, run: &str) -> String {
    let mut id = format!("{run}-guard");
    let mut count = 1;
    while store.find(&id).is_ok() {
        count += 1;
        id = format!("{run}-guard{count}");
    }
    id
}

impl std::fmt::Display for Reversal {
    /// Writes the command with which a person keeps the change.
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.ticket {
            Some(ticket) => write!(f, "`aforge approve {ticket}` or `aforge undo {}`", self.record),
            None => write!(f, "`aforge undo {}`", self.record),
        }
    }
}

impl Executor<'_> {
    /// Returns the root of the store that this context's records go in. Runs outside any project share the one at `/`.
    pub(super) fn store_root(&self) -> &Path {
        self.context.project().unwrap_or(Path::new("/"))
    }

    /// Opens the store, finishes the work of any run that was killed in it, and records agents' edits.
    ///
    /// `reported` names a call that an agent has just said that it carried out.
    pub(crate) fn recovered_store(
        &self,
        reported: Option<&Digest>,
        report: &mut RunReport,
    ) -> Result<Store, SnapshotError> {
        let store = self.snapshots.open(self.store_root())?;
        store.take_in_edits(reported)?;
        while let Some(mut abandoned) = store.adopt_abandoned()? {
            tracing::debug!(record = abandoned.record().id, "recovering the record of a run that was killed");
            self.close(&mut abandoned, false, report)?;
        }
        Ok(store)
    }

    /// Puts back the record's violations, closes it, and returns its changes. The record is closed even if the guard
    /// fails. With `leaves_job`, the recorder goes on with the job's record.
    pub(super) fn close(
        &self,
        recorder: &mut Recorder,
        leaves_job: bool,
        report: &mut RunReport,
    ) -> Result<Vec<Change>, SnapshotError> {
        let suspects = recorder.settle(&self.watcher())?;
        let guarded = self.guard(recorder, &suspects, report).and_then(|()| self.restore_masked(recorder, report));
        let changes = if leaves_job {
            recorder.hand_over_to_job(self.retention, &self.watcher())?
        } else {
            recorder.close(&self.watcher())?
        };
        if !changes.is_empty() {
            recorder.store().unsynced().sync()?;
        }
        self.context.remember_removed_secrets(recorder.store(), &changes)?;
        guarded.map(|()| changes)
    }

    /// Puts back those of the `suspects` that would make code run later, and that neither a person nor a trusted commit
    /// answers for.
    pub(super) fn guard(
        &self,
        recorder: &mut Recorder,
        suspects: &[Change],
        report: &mut RunReport,
    ) -> Result<(), SnapshotError> {
        let record = recorder.record();
        // A tool changes only the paths that it names, and the judge has ruled on those.
        let Some(project) = recorder.project().filter(|_| matches!(record.kind, Kind::Run | Kind::Job)) else {
            return Ok(());
        };
        let mut violations = guard::violations(recorder.store(), suspects, project, &record.unguarded);
        violations.retain(|violation| !record.is_outside(&violation.path) && !violation.is_empty());
        // Asking a remote runs git, which a planted setting could mislead. So a run that plants one gets no credit.
        let (in_git, mut others): (Vec<Change>, Vec<Change>) = violations.into_iter().partition(Change::is_in_git);
        if !others.is_empty() && in_git.is_empty() {
            self.drop_checkouts(recorder, &mut others, report)?;
        }
        let mut violations = [in_git, others].concat();
        if violations.is_empty() {
            return Ok(());
        }
        violations.sort_by(|a, b| a.path.cmp(&b.path));

        let store = recorder.store();
        let id = unused_guard_id(store, &recorder.record().id);
        let purpose = Purpose { kind: Kind::Reversal, is_watched: true, ..Purpose::default() };
        let plan = store.plan_reversal(&violations)?;
        let reverted = self.reverse(store.reopen()?, &id, &purpose, |reversal| reversal.restore(&plan))?;
        recorder.note_reverted(&reverted)?;
        if reverted.is_empty() {
            return Ok(());
        }
        let mut planted = Vec::new();
        for Change { path, before, after } in reverted.into_iter().filter(|change| !change.is_only_folder()) {
            tracing::debug!(record = id, ?path, "the guard put a file back");
            if report.outcome.reverted.len() < MAX_REVERTED_RECORDED {
                report.outcome.reverted.push(path.to_string_lossy().into_owned());
            }
            planted.push(Change { path, before: after, after: before });
        }
        let asked = if planted.is_empty() {
            Ok(None)
        } else {
            self.engine.ask_about_reversal(self.context, recorder.store(), &id, &planted)
        };
        // With no ticket, undoing the guard's record still keeps the change.
        let ticket =
            asked.inspect_err(|error| tracing::warn!(%error, "could not open the guard's ticket")).ok().flatten();
        report.reversals.push(Reversal { record: id, ticket });
        Ok(())
    }

    /// Takes out of `violations` what git checked out from a trusted commit.
    fn drop_checkouts(
        &self,
        recorder: &mut Recorder,
        violations: &mut Vec<Change>,
        report: &mut RunReport,
    ) -> Result<(), SnapshotError> {
        let Some(checkouts) = Checkouts::of(self.engine, self.context, recorder)? else { return Ok(()) };
        for change in checkouts.excusable(violations)? {
            let store = recorder.store();
            // A checkout never loosens aforge's own policy, so the rules that it replaces stay in force.
            let earlier =
                change.before.as_ref().map(|node| store.contents(node, MAX_POLICY_BYTES)).transpose()?.flatten();
            if let Some(text) = earlier.filter(|_| self.context.config_error.is_none()) {
                match PolicyFiles::keep_in_force(store.root(), &self.engine.folders, &change.path, &text) {
                    Ok(true) => report.superseded_policies.push(change.path.clone()),
                    Ok(false) => {}
                    Err(_) => continue,
                }
            }
            violations.retain(|violation| violation.path != change.path);
            recorder.accept(change);
        }
        Ok(())
    }

    /// Has `restore` work inside a record of its own, so that it can be undone in turn. Returns what changed.
    pub(super) fn reverse(
        &self,
        store: Store,
        id: &str,
        purpose: &Purpose<'_>,
        restore: impl FnOnce(&mut Recorder) -> Result<(), SnapshotError>,
    ) -> Result<Vec<Change>, SnapshotError> {
        let mut recorder = store.begin(id, purpose, self.retention, &self.watcher())?;
        let restored = restore(&mut recorder);
        // The record is closed even if the steps failed.
        let changes = recorder.close(&self.watcher());
        restored?;
        changes
    }

    /// Returns a callback that reports a scan's progress and never interrupts it.
    pub(super) fn watcher(&self) -> impl Fn(Progress) -> ControlFlow<()> {
        |progress| {
            (self.on_progress)(Some(progress));
            ControlFlow::Continue(())
        }
    }
}
