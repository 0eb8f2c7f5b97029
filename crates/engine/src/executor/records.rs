//! Closes a project's records: puts back what the guard objects to, and carries out an undo.

use std::ops::ControlFlow;
use std::time::Instant;

use aforge_core::{Ending, Outcome};
use aforge_inspect::Project;
use aforge_sandbox::CapturedOutput;
use aforge_snapshot::{Change, Kind, Node, Progress, Purpose, Record, SnapshotError, Store};
use jiff::Timestamp;

use super::{ExecError, Executor, RunReport};
use crate::{GatePass, guard};

/// An agent may ask its own user before it makes an edit that aforge has allowed.
const TOOL_TIMEOUT_SECONDS: i64 = 15 * 60;
const MAX_REVERTED_RECORDED: usize = 100;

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

impl Executor<'_> {
    /// Opens a project's store, finishes the work of any run that was killed in it, and records agents' edits.
    pub(crate) fn recovered_store(&self, project: &Project, report: &mut RunReport) -> Result<Store, SnapshotError> {
        let mut store = self.snapshots.open(&project.root)?;
        for edit in store.open_tool_records()? {
            let is_overdue = Timestamp::now().as_second() - edit.began > TOOL_TIMEOUT_SECONDS;
            store.settle(&edit, &self.watcher(), |_, changes| is_overdue || !changes.is_empty())?;
        }
        while let Some(abandoned) = store.adopt_abandoned()? {
            tracing::debug!(record = abandoned.record.id, "recovering the record of a run that was killed");
            self.close(&mut store, &abandoned.record, project, report)?;
        }
        Ok(store)
    }

    /// Puts back the record's violations, closes it, and returns its changes. The record is closed even if the guard
    /// fails.
    pub(super) fn close(
        &self,
        store: &mut Store,
        record: &Record,
        project: &Project,
        report: &mut RunReport,
    ) -> Result<Vec<Change>, SnapshotError> {
        let guarded = self.guard(store, record, project, true, report);
        if let Ok(Some(changes)) = guarded {
            return Ok(changes);
        }
        let changes = store.settle(record, &self.watcher(), |_, _| true)?;
        guarded?;
        Ok(changes)
    }

    /// Puts back the record's violations. If there are none, returns its changes, and with `closes` closes it.
    pub(super) fn guard(
        &self,
        store: &mut Store,
        record: &Record,
        project: &Project,
        closes: bool,
        report: &mut RunReport,
    ) -> Result<Option<Vec<Change>>, SnapshotError> {
        let mut violations = Vec::new();
        let changes = store.settle(record, &self.watcher(), |store, changes| {
            if record.kind != Kind::Reversal {
                violations = guard::violations(store, changes, project, &record.unguarded);
                violations.retain(|violation| !record.is_outside(&violation.path));
            }
            closes && violations.is_empty()
        })?;
        if violations.is_empty() {
            return Ok(Some(changes));
        }
        // The reversal has a record of its own, since the change may have been the person's, made during the run.
        let id = unused_guard_id(store, &record.id);
        let purpose = Purpose { kind: Kind::Reversal, undoes: None, outside: &[], ..Purpose::default() };
        let reverted =
            self.reverse(store, &id, &purpose, |store| Ok(store.plan_reversal(&violations, &[], false)?.steps))?;
        for change in reverted {
            let is_folder = change.before.iter().chain(&change.after).all(Node::is_folder);
            if is_folder {
                continue;
            }
            tracing::debug!(record = id, path = ?change.path, "the guard put a file back");
            if report.outcome.reverted.len() < MAX_REVERTED_RECORDED {
                report.outcome.reverted.push(change.path.to_string_lossy().into_owned());
            }
        }
        report.guard_records.push(id);
        Ok(None)
    }

    /// Undoes a run. Unless `force` is set, the undo fails if it conflicts with a later change.
    pub(super) fn undo(
        &self,
        pass: &GatePass,
        run: &str,
        force: bool,
        report: &mut RunReport,
    ) -> Result<(), ExecError> {
        let started = Instant::now();
        let Some(project) = &self.host_env.project else {
            return Err(ExecError::NoProject);
        };
        if pass.project() != Some(&project.root) {
            return Err(ExecError::NoProject);
        }
        let mut store = self.recovered_store(project, report)?;
        let outside = store.find(run)?.outside;
        let purpose = Purpose { kind: Kind::Reversal, undoes: Some(run), outside: &outside, ..Purpose::default() };
        let changes = self.reverse(&mut store, pass.run(), &purpose, |store| {
            let plan = store.plan_undo(&store.find(run)?)?;
            report.unsaved = plan.lost;
            if !force && !plan.conflicts.is_empty() {
                return Err(SnapshotError::Conflicts(plan.conflicts.len()));
            }
            Ok(plan.steps)
        })?;
        store.mark_undone(run)?;
        report.set_outcome(Outcome::new(Ending::Exited(0)), CapturedOutput::default());
        report.note_changes(&changes);
        report.outcome.milliseconds = started.elapsed().as_millis().try_into().unwrap_or(u64::MAX);
        Ok(())
    }

    /// Takes some steps inside a record of their own, so that they can be undone in turn.
    fn reverse(
        &self,
        store: &mut Store,
        id: &str,
        purpose: &Purpose<'_>,
        steps: impl FnOnce(&Store) -> Result<Vec<Change>, SnapshotError>,
    ) -> Result<Vec<Change>, SnapshotError> {
        let open = store.begin(id, purpose, self.retention, &self.watcher())?;
        let restored = steps(store).and_then(|steps| store.restore(&steps));
        // The record is closed even if the steps failed.
        let changes = store.settle(&open.record, &self.watcher(), |_, _| true);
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
