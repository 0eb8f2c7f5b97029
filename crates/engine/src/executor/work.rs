//! Work that is done outside the sandbox: by one of aforge's own tools, by a server, or by a hooked agent.

use std::path::{Path, PathBuf};
use std::time::Instant;

use aforge_core::{Action, Ending, Operation, Outcome, ToolStep, is_loopback};
use aforge_inspect::{Project, real_path};
use aforge_sandbox::{CapturedOutput, permitted_addresses};
use aforge_snapshot::{Change, Kind, OpenRecord, Purpose, SnapshotError, Store};

use super::{ExecError, Executor, RunReport};
use crate::gate::GatePass;

/// Work that has passed the gate and whose snapshot is taken, so that it may be done.
#[must_use]
pub(crate) struct OpenWork {
    pub pass: GatePass,
    record: Option<(Store, OpenRecord)>,
    report: RunReport,
    started: Instant,
}

impl Executor<'_> {
    /// Takes the snapshot. If there can be none, the work must not be done, and its outcome comes back instead.
    pub(crate) fn begin_work(&self, pass: GatePass) -> Result<OpenWork, Box<RunReport>> {
        let mut report = RunReport::unfinished();
        match self.open_record(&pass, &mut report) {
            Ok(record) => Ok(OpenWork { pass, record, report, started: Instant::now() }),
            Err(error) => {
                report.note_failure(Err(error.into()));
                Err(Box::new(report))
            }
        }
    }

    /// Closes the snapshot's record, and adds what changed to the outcome.
    pub(crate) fn finish_work(&self, work: OpenWork, outcome: Outcome) -> RunReport {
        let OpenWork { record, mut report, started, .. } = work;
        let milliseconds = started.elapsed().as_millis().try_into().unwrap_or(u64::MAX);
        report.set_outcome(Outcome { milliseconds, ..outcome }, CapturedOutput::default());
        if let Some(project) = &self.host_env.project
            && let Some((mut store, open)) = record
        {
            match self.close_work(&mut store, &open, project, &mut report) {
                Ok(changes) => report.note_changes(&changes),
                Err(error) => report.note_failure(Err(ExecError::Afterwards(error))),
            }
            self.collect_if_due(&store);
        }
        report
    }

    /// Makes ready for what the caller will do itself. The record stays open until the edit has been made.
    pub(super) fn delegate(&self, pass: &GatePass, report: &mut RunReport) -> Result<(), ExecError> {
        report.outcome = Outcome::new(Ending::Delegated);
        let Operation::Tool { steps, .. } = &pass.action().operation else {
            return Ok(());
        };
        if steps.iter().any(|step| matches!(step, ToolStep::Fetch(_))) {
            let network = &pass.rights().network;
            for host in network.read.iter().filter(|host| *host != "*" && !is_loopback(host)) {
                // If the name does not resolve, the agent finds that out for itself.
                if let Err(reason) = permitted_addresses(host, &network.open) {
                    return Err(ExecError::Address { host: host.clone(), reason });
                }
                report.outcome.hosts.push(host.clone());
            }
        }
        self.open_record(pass, report)?;
        Ok(())
    }

    fn open_record(
        &self,
        pass: &GatePass,
        report: &mut RunReport,
    ) -> Result<Option<(Store, OpenRecord)>, SnapshotError> {
        let Some(project) = &self.host_env.project else { return Ok(None) };
        if !pass.needs_snapshot() {
            return Ok(None);
        }
        let action = pass.action();
        let named = paths_named_by_tool(action);
        let mut purpose = Purpose {
            unguarded: &pass.rights().unguarded,
            outside: &pass.preview().outside,
            session: action.session.as_deref(),
            ..Purpose::default()
        };
        if matches!(action.operation, Operation::Tool { .. }) {
            purpose = Purpose { kind: Kind::Tool, scope: &named, named: &named, ..purpose };
        }
        let mut store = self.recovered_store(project, report)?;
        let open = store.begin(pass.run(), &purpose, self.retention, &self.watcher())?;
        // The guard must know where the hooks were before the work, and this remembers it.
        project.hooks_folder();
        Ok(Some((store, open)))
    }

    fn close_work(
        &self,
        store: &mut Store,
        open: &OpenRecord,
        project: &Project,
        report: &mut RunReport,
    ) -> Result<Vec<Change>, SnapshotError> {
        // A tool changes only the paths that it names, and the judge has ruled on those, so it needs no guard.
        if open.record.kind == Kind::Tool {
            return store.settle(&open.record, &self.watcher(), |_, _| true);
        }
        self.close(store, &open.record, project, report)
    }

    /// Forgets old snapshots if that is due. What cannot be collected now is collected later.
    pub(super) fn collect_if_due(&self, store: &Store) {
        if let Err(error) = self.snapshots.collect_if_due(store) {
            tracing::debug!(%error, "old snapshots could not be collected");
        }
    }
}

/// A symlink is either followed or removed, so both of its ends are named.
fn paths_named_by_tool(action: &Action) -> Vec<PathBuf> {
    let Operation::Tool { steps, .. } = &action.operation else {
        return Vec::new();
    };
    let link_itself = |path: &Path| Some(real_path(path.parent()?).join(path.file_name()?));
    let mut named = Vec::new();
    for step in steps {
        if matches!(step, ToolStep::Call(_) | ToolStep::Memory(_)) {
            continue;
        }
        let path = action.cwd.join(step.object());
        named.extend(link_itself(&path));
        named.push(real_path(&path));
    }
    named
}
