//! Carries out a cleared action: snapshot, run, guard, and count what changed.

use std::ops::ControlFlow;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use aforge_core::{Ending, Operation, Outcome, Tier};
use aforge_inspect::{Project, Site};

use crate::sandbox::{Layout, Plan, Signals, supervise};
use crate::snapshot::{OpenRecord, Purpose};
use crate::{
    Change, Cleared, Halt, Node, Progress, Retention, SandboxError, SnapshotError, Snapshots, Store, Streams, guard,
};

/// Added to a run's id to name the record of what the guard put back.
const GUARD_SUFFIX: &str = "-guard";

pub struct Executor<'a> {
    pub site: &'a Site,
    pub snapshots: &'a Snapshots,
    pub retention: Retention,
    pub halt: &'a Halt,
    pub streams: Streams,
    /// Can only shorten the time that the grant gives.
    pub timeout: Option<Duration>,
    /// Hears how a snapshot is getting on, and then `None` when it is done.
    pub on_progress: &'a dyn Fn(Option<Progress>),
}

/// The outcome, and what the person should hear besides.
pub struct Ran {
    pub outcome: Outcome,
    /// Files that were found to be beyond the snapshot, or that changed while they were.
    pub unsaved: Vec<PathBuf>,
    /// Large build folders that the run deleted.
    pub omitted: Vec<PathBuf>,
    /// Undoing these records brings back what the guard reverted.
    pub guard_records: Vec<String>,
    /// The end of the command's error stream, unless that went to a terminal.
    pub complaints: String,
}

impl Default for Ran {
    fn default() -> Self {
        Self {
            outcome: Outcome::new(Ending::Exited(0)),
            unsaved: Vec::new(),
            omitted: Vec::new(),
            guard_records: Vec::new(),
            complaints: String::new(),
        }
    }
}

#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error("{0}")]
    Sandbox(#[from] SandboxError),
    #[error("{0}")]
    Snapshot(#[from] SnapshotError),
    #[error("the command ran, but what it changed could not be recorded: {0}")]
    Afterwards(SnapshotError),
    #[error("there is no project here, so there is nothing to undo")]
    NoProject,
}

impl Executor<'_> {
    /// Calls `record` while signals are still held back, so that no Ctrl-C falls between the run and its receipt.
    pub fn run<T>(&self, cleared: Cleared, record: impl FnOnce(Ran) -> T) -> T {
        let mut ran = Ran::default();
        let signals = Signals::hold();
        let result = match (&signals, &cleared.action().operation) {
            (Err(error), _) => Err(SandboxError::Start(error.kind().into()).into()),
            (Ok(_), Operation::Undo { run, force }) => self.undo(&cleared, run, *force, &mut ran),
            (Ok(signals), Operation::Program { argv }) => self.command(&cleared, argv.clone(), signals, &mut ran),
            (Ok(signals), Operation::Shell { script }) => self.command(
                &cleared,
                ["bash", "--norc", "-c", "--", script].map(str::to_owned).into(),
                signals,
                &mut ran,
            ),
        };
        (self.on_progress)(None);
        if let Err(failure) = result {
            ran.outcome.ending = Ending::Failed(failure.to_string());
            ran.outcome.exit = Ending::FAILURE_STATUS;
        }
        record(ran)
    }

    fn command(&self, cleared: &Cleared, argv: Vec<String>, signals: &Signals, ran: &mut Ran) -> Result<(), Failure> {
        let (rights, tier) = (cleared.rights(), cleared.tier());
        let project = self
            .site
            .project
            .as_ref()
            .filter(|_| rights.write_project || Layout::cannot_freeze_project(self.site, tier));
        let mut snapshot = None;
        if let Some(project) = project {
            let mut store = self.recovered_store(project, ran)?;
            let stoppable = |progress| {
                (self.on_progress)(Some(progress));
                if progress.files % 64 == 0 && signals.next().is_some() {
                    ControlFlow::Break(())
                } else {
                    ControlFlow::Continue(())
                }
            };
            let open = store.begin(
                cleared.run(),
                &Purpose::Run { unguarded: &rights.unguarded },
                self.retention,
                &stoppable,
            )?;
            (self.on_progress)(None);
            ran.unsaved.extend(open.unsaved.iter().filter(|_| open.has_new_unsaved).cloned());
            project.hooks_folder();
            snapshot = Some((project, store, open));
        }

        let unsaved = snapshot.as_ref().map(|(.., open)| open.unsaved.as_slice()).unwrap_or_default();
        let layout = if tier == Tier::Uncontained {
            Ok(Layout::default())
        } else {
            Layout::of(rights, self.site, tier, unsaved)
        };
        let plan =
            layout.map(|layout| Plan::new(argv, cleared.action().cwd.clone(), rights, tier, layout, self.timeout));
        let started =
            plan.and_then(|plan| supervise(&plan, self.streams, signals, self.halt)).map(|(outcome, complaints)| {
                (ran.outcome, ran.complaints) =
                    (Outcome { reverted: std::mem::take(&mut ran.outcome.reverted), ..outcome }, complaints);
            });

        if let Some((project, mut store, open)) = snapshot {
            let changes = self.close(&mut store, &open, project, ran).map_err(Failure::Afterwards)?;
            ran.outcome.changes = Change::count(&changes);
            ran.omitted = changes
                .iter()
                .filter(|change| change.before == Some(Node::Omitted) && change.after.is_none())
                .map(|change| change.path.clone())
                .collect();
            ran.unsaved.extend(
                changes
                    .into_iter()
                    .filter(|change| matches!(change.before, Some(Node::Unsaved { .. })))
                    .map(|change| change.path),
            );
            // What cannot be collected now is collected later, and `aforge gc` says why.
            let _ = self.snapshots.collect_if_due(&store);
        }
        Ok(started?)
    }

    /// Opens a project's store, and finishes the work of any run that was killed in it.
    pub fn recovered_store(&self, project: &Project, ran: &mut Ran) -> Result<Store, SnapshotError> {
        let mut store = self.snapshots.open(&project.root)?;
        while let Some(abandoned) = store.adopt_abandoned()? {
            self.close(&mut store, &abandoned, project, ran)?;
        }
        Ok(store)
    }

    fn close(
        &self,
        store: &mut Store,
        open: &OpenRecord,
        project: &Project,
        ran: &mut Ran,
    ) -> Result<Vec<Change>, SnapshotError> {
        let (record, mut offences) = (&open.record, Vec::new());
        let changes = store.settle(record, &self.watcher(), |store, changes| {
            offences.extend(
                record
                    .is_run
                    .then(|| guard::offences(store, changes, project, &record.unguarded))
                    .into_iter()
                    .flatten(),
            );
            offences.is_empty()
        })?;
        if offences.is_empty() {
            return Ok(changes);
        }
        // The reversal has a record of its own, since the change may have been the person's, made during the run.
        let id = format!("{}{GUARD_SUFFIX}", record.id);
        let reverted = self.reverse(store, &id, None, |store| Ok(store.plan_reversal(&offences, false)?.steps));
        let changes = store.settle(record, &self.watcher(), |_, _| true)?;
        let named = reverted?
            .into_iter()
            .filter(|change| ![&change.before, &change.after].into_iter().flatten().all(Node::is_folder));
        ran.outcome.reverted.extend(named.take(100).map(|change| change.path.to_string_lossy().into_owned()));
        ran.guard_records.push(id);
        Ok(changes)
    }

    fn undo(&self, cleared: &Cleared, run: &str, force: bool, ran: &mut Ran) -> Result<(), Failure> {
        let started = Instant::now();
        let project = self
            .site
            .project
            .as_ref()
            .filter(|project| Some(&project.root) == cleared.project())
            .ok_or(Failure::NoProject)?;
        let mut store = self.recovered_store(project, ran)?;
        let changes = self.reverse(&mut store, cleared.run(), Some(run), |store| {
            let plan = store.plan_undo(&store.find(run)?)?;
            ran.unsaved = plan.lost;
            if force || plan.conflicts.is_empty() {
                Ok(plan.steps)
            } else {
                Err(SnapshotError::Conflicts(plan.conflicts.len()))
            }
        })?;
        store.mark_undone(run)?;
        ran.outcome.changes = Change::count(&changes);
        ran.outcome.milliseconds = started.elapsed().as_millis().try_into().unwrap_or(u64::MAX);
        Ok(())
    }

    /// Takes some steps inside a record of their own, so that they can be undone in turn.
    fn reverse(
        &self,
        store: &mut Store,
        id: &str,
        of: Option<&str>,
        steps: impl FnOnce(&Store) -> Result<Vec<Change>, SnapshotError>,
    ) -> Result<Vec<Change>, SnapshotError> {
        let open = store.begin(id, &Purpose::Reversal { of }, self.retention, &self.watcher())?;
        let restored = steps(store).and_then(|steps| store.restore(&steps));
        let changes = store.settle(&open.record, &self.watcher(), |_, _| true);
        restored.and(changes)
    }

    fn watcher(&self) -> impl Fn(Progress) -> ControlFlow<()> {
        |progress| {
            (self.on_progress)(Some(progress));
            ControlFlow::Continue(())
        }
    }
}
