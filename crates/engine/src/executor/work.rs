//! Work that is done outside the sandbox: by one of aforge's own tools, by a server, or by a hooked agent.

use std::path::{Path, PathBuf};
use std::time::Instant;

use aforge_core::{Action, Effect, EffectKind, Ending, FileEdit, Operation, Outcome, ToolStep, is_loopback};
use aforge_inspect::real_path;
use aforge_sandbox::{CapturedOutput, permitted_addresses};
use aforge_snapshot::{IntendedEdit, Kind, Purpose, Recorder, SnapshotError, Store, files_written_by};

use super::servers::{SharedRecorder, WatchedServer};
use super::{ExecError, Executor, RunReport, missing_on_way_to, purpose_of};
use crate::gate::GatePass;

/// Work that has passed the gate and whose snapshot is taken, so that it may be done.
#[must_use]
pub(crate) struct OpenWork {
    pub pass: GatePass,
    record: Option<WorkRecord>,
    report: RunReport,
    started: Instant,
}

/// The open record of some work, and the server whose journal fills it, if there is one.
struct WorkRecord {
    recorder: SharedRecorder,
    server: Option<WatchedServer>,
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
        if let Some(WorkRecord { recorder, server }) = record {
            if let Some(server) = server {
                server.end_call(&recorder);
            }
            let mut recorder = recorder.lock();
            match self.close(&mut recorder, false, &mut report) {
                Ok(changes) => report.note_changes(&changes),
                Err(error) => report.note_failure(Err(ExecError::Afterwards(error))),
            }
            self.collect_if_due(recorder.store());
        }
        report
    }

    /// Makes ready for what the caller will do itself. The record stays open until the edit has been made.
    pub(super) fn delegate(&self, pass: &GatePass, report: &mut RunReport) -> Result<(), ExecError> {
        report.outcome = Outcome::new(Ending::Delegated);
        let Operation::Tool { steps, input, .. } = &pass.action().operation else {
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
        self.refuse_masked_edits(&pass.action().cwd)?;
        let cwd = &pass.action().cwd;
        let mut edits = Vec::new();
        for (path, edit) in self.edits {
            let mut edit = edit.clone();
            if let FileEdit::Patch { source: Some(source), .. } = &mut edit {
                *source = cwd.join(&*source).to_string_lossy().into_owned();
            }
            let path = cwd.join(path);
            let path = if edit == FileEdit::Delete { link_itself(&path) } else { real_path(&path) };
            edits.push(IntendedEdit { path, edit });
        }
        self.context.remember_secrets_removed_by(&edits);
        let is_call = steps.iter().any(|step| matches!(step, ToolStep::Call(_)));
        let recorder =
            if is_call { self.snapshot_for_call(pass, report)? } else { self.open_tool_record(pass, report)? };
        let Some(recorder) = recorder else { return Ok(()) };
        Ok(recorder.leave_for_edit(input, &edits)?)
    }

    /// A tool that aforge knows only by its name may write anywhere, so the project is compared before and after it.
    fn snapshot_for_call(&self, pass: &GatePass, report: &mut RunReport) -> Result<Option<Recorder>, SnapshotError> {
        let may_write = |effect: &Effect| {
            effect.kind.changes_files() || (effect.kind.is_outward() && effect.kind != EffectKind::Fetch)
        };
        if self.host_env.project.is_none() || !pass.effects().iter().any(may_write) {
            return Ok(None);
        }
        let store = self.recovered_store(None, report)?;
        store.begin(pass.run(), &purpose_of(pass), self.retention, &self.watcher()).map(Some)
    }

    /// Saves the files that a tool names, since it does just what its arguments say.
    fn open_tool_record(&self, pass: &GatePass, report: &mut RunReport) -> Result<Option<Recorder>, SnapshotError> {
        let mut paths = paths_changed_by_tool(pass.action());
        // As with a command, what is new in scratch space is no part of any record.
        let is_old_scratch = |path: &PathBuf| self.context.is_scratch(path) && path.symlink_metadata().is_ok();
        paths.retain(|path| pass.needs_snapshot() || is_old_scratch(path));
        if paths.is_empty() {
            return Ok(None);
        }
        let purpose = Purpose { kind: Kind::Tool, is_watched: true, ..purpose_of(pass) };
        let store = self.recovered_store(None, report)?;
        let mut recorder = store.begin(pass.run(), &purpose, self.retention, &self.watcher())?;
        if let Err(error) = recorder.expect_writes(&paths) {
            recorder.close(&self.watcher())?;
            return Err(error);
        }
        Ok(Some(recorder))
    }

    fn open_record(&self, pass: &GatePass, report: &mut RunReport) -> Result<Option<WorkRecord>, SnapshotError> {
        let operation = &pass.action().operation;
        if matches!(operation, Operation::Tool { .. }) {
            let recorder = self.open_tool_record(pass, report)?;
            if let Some(recorder) = &recorder {
                recorder.store().unsynced().sync()?;
            }
            return Ok(recorder.map(|recorder| WorkRecord { recorder: SharedRecorder::new(recorder), server: None }));
        }
        if self.host_env.project.is_none() || !pass.needs_snapshot() {
            return Ok(None);
        }
        let server = match operation {
            Operation::Call(call) => self.engine.watched_servers.named(&call.server),
            _ => None,
        };
        let purpose = Purpose { is_watched: server.is_some(), ..purpose_of(pass) };
        let store = self.recovered_store(None, report)?;
        let recorder = SharedRecorder::new(store.begin(pass.run(), &purpose, self.retention, &self.watcher())?);
        if let Some(server) = &server {
            // The journal will not hear again of a file that the server has open already.
            let mut open = files_written_by(&server.processes());
            open.retain(|path| path.starts_with(self.store_root()));
            recorder.lock().expect_writes(&open)?;
            server.begin_call(&recorder)?;
        }
        recorder.lock().store().unsynced().sync()?;
        Ok(Some(WorkRecord { recorder, server }))
    }

    /// Forgets old snapshots if that is due. What cannot be collected now is collected later.
    pub(super) fn collect_if_due(&self, store: &Store) {
        if let Err(error) = self.snapshots.collect_if_due(store) {
            tracing::debug!(%error, "old snapshots could not be collected");
        }
    }
}

/// Returns the files that a tool will change, and the missing folders on the way to them.
///
/// A symlink is either followed or removed, so both of its ends are among them.
fn paths_changed_by_tool(action: &Action) -> Vec<PathBuf> {
    let Operation::Tool { steps, .. } = &action.operation else {
        return Vec::new();
    };
    let mut paths = Vec::new();
    for step in steps {
        if let ToolStep::Write(path) | ToolStep::Edit(path) | ToolStep::Delete(path) = step {
            let path = action.cwd.join(path);
            paths.extend(missing_on_way_to(&real_path(&path)));
            paths.extend([link_itself(&path), real_path(&path)]);
        }
    }
    paths.sort();
    paths.dedup();
    paths
}

/// Returns the real path of a name, without following a symlink that has that name.
fn link_itself(path: &Path) -> PathBuf {
    match (path.parent(), path.file_name()) {
        (Some(folder), Some(name)) => real_path(folder).join(name),
        _ => real_path(path),
    }
}
