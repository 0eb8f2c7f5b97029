//! Closes a project's records: puts back what the guard objects to, and carries out an undo.

use std::ops::ControlFlow;
use std::path::PathBuf;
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

impl Executor<'_> {
    /// Opens a project's store, finishes the work of any run that was killed in it, and takes in agents' edits.
    pub(crate) fn recovered_store(&self, project: &Project, report: &mut RunReport) -> Result<Store, SnapshotError> {
        let mut store = self.snapshots.open(&project.root)?;
        for edit in store.open_tool_records()? {
            let is_overdue = Timestamp::now().as_second() - edit.began > TOOL_TIMEOUT_SECONDS;
            store.settle(&edit, &self.watcher(), |_, changes| is_overdue || !changes.is_empty())?;
        }
        while let Some(abandoned) = store.adopt_abandoned()? {
            self.close(&mut store, &abandoned.record, project, report)?;
        }
        Ok(store)
    }

    pub(super) fn close(
        &self,
        store: &mut Store,
        record: &Record,
        project: &Project,
        report: &mut RunReport,
    ) -> Result<Vec<Change>, SnapshotError> {
        match self.guard(store, record, project, true, report) {
            Ok(Some(changes)) => Ok(changes),
            guarded => store.settle(record, &self.watcher(), |_, _| true).and_then(|changes| guarded.map(|_| changes)),
        }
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
        let mut ids = (1..)
            .map(|count| format!("{}-guard{}", record.id, if count > 1 { count.to_string() } else { String::new() }));
        let id = ids.find(|id| store.find(id).is_err()).unwrap_or_default();
        let reverted =
            self.reverse(store, &id, (None, &[]), |store| Ok(store.plan_reversal(&violations, &[], false)?.steps))?;
        let named = reverted
            .into_iter()
            .filter(|change| ![&change.before, &change.after].into_iter().flatten().all(Node::is_folder));
        let room = 100_usize.saturating_sub(report.outcome.reverted.len());
        report.outcome.reverted.extend(named.take(room).map(|change| change.path.to_string_lossy().into_owned()));
        report.guard_records.push(id);
        Ok(None)
    }

    pub(super) fn undo(
        &self,
        pass: &GatePass,
        run: &str,
        force: bool,
        report: &mut RunReport,
    ) -> Result<(), ExecError> {
        let started = Instant::now();
        let project = self
            .host_env
            .project
            .as_ref()
            .filter(|project| Some(&project.root) == pass.project())
            .ok_or(ExecError::NoProject)?;
        let mut store = self.recovered_store(project, report)?;
        let outside = store.find(run)?.outside;
        let changes = self.reverse(&mut store, pass.run(), (Some(run), &outside), |store| {
            let spec = store.plan_undo(&store.find(run)?)?;
            report.unsaved = spec.lost;
            if force || spec.conflicts.is_empty() {
                Ok(spec.steps)
            } else {
                Err(SnapshotError::Conflicts(spec.conflicts.len()))
            }
        })?;
        store.mark_undone(run)?;
        report.take_in((Outcome::new(Ending::Exited(0)), CapturedOutput::default()));
        report.note_changes(&changes);
        report.outcome.milliseconds = started.elapsed().as_millis().try_into().unwrap_or(u64::MAX);
        Ok(())
    }

    /// Takes some steps inside a record of their own, so that they can be undone in turn.
    fn reverse(
        &self,
        store: &mut Store,
        id: &str,
        (undoes, outside): (Option<&str>, &[PathBuf]),
        steps: impl FnOnce(&Store) -> Result<Vec<Change>, SnapshotError>,
    ) -> Result<Vec<Change>, SnapshotError> {
        let open = store.begin(
            id,
            &Purpose { kind: Kind::Reversal, undoes, outside, ..Purpose::default() },
            self.retention,
            &self.watcher(),
        )?;
        let restored = steps(store).and_then(|steps| store.restore(&steps));
        let changes = store.settle(&open.record, &self.watcher(), |_, _| true);
        restored.and(changes)
    }

    pub(super) fn watcher(&self) -> impl Fn(Progress) -> ControlFlow<()> {
        |progress| {
            (self.on_progress)(Some(progress));
            ControlFlow::Continue(())
        }
    }
}
