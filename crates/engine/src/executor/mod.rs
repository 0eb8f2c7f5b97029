//! Carries out a cleared action: snapshot, run, guard, and count what changed.

mod background;
mod code;
mod records;
mod trial;
mod work;

use aforge_sandbox::{
    CapturedOutput, Connection, EgressAuthorizer, Halt, JobEntry, Jobs, Layout, Proxy, SandboxError, SandboxSpec,
    Signals, SpecInput, StartInput, Streams, Supervised, spare_scratch,
};
use aforge_snapshot::{Change, Kind, Node, OpenRecord, Progress, Purpose, Retention, SnapshotError, Snapshots, Store};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use aforge_core::{Ending, Operation, Outcome, Preview, Tier, mask_secrets};
use aforge_inspect::{HostEnv, Project};
use aforge_vault::Unsynced;

pub use self::background::LiveJob;
pub(crate) use self::trial::PreviewResult;
pub(crate) use self::work::OpenWork;
use crate::GatePass;

const MAX_PATHS_RECORDED: usize = 100;

pub(crate) struct Executor<'a> {
    pub host_env: &'a HostEnv,
    pub snapshots: &'a Snapshots,
    pub retention: Retention,
    pub halt: &'a Halt,
    pub jobs: &'a Jobs,
    pub streams: Streams,
    /// Can only shorten the time that the grant gives.
    pub timeout: Option<Duration>,
    /// Hears how a snapshot is getting on, and then `None` when it is done.
    pub on_progress: &'a dyn Fn(Option<Progress>),
    /// Without one, a host that the grant does not name is refused.
    pub egress_authorizer: Option<EgressAuthorizer>,
    /// Setting this asks the command to stop.
    pub cancellation: Option<&'a Arc<AtomicBool>>,
    pub connection: Option<&'a Connection>,
    /// Added to the command's environment by aforge itself.
    pub variables: &'a [(&'a str, &'a Path)],
}

/// The outcome, and what the person should hear besides.
pub struct RunReport {
    pub outcome: Outcome,
    /// Files that were found to be beyond the snapshot, or that changed while they were.
    pub unsaved: Vec<PathBuf>,
    /// Large build folders that the run deleted.
    pub omitted: Vec<PathBuf>,
    /// Undoing these records brings back what the guard reverted.
    pub guard_records: Vec<String>,
    pub captured: CapturedOutput,
    /// What the command left running. It is stopped if this is dropped.
    pub job: Option<LiveJob>,
}

impl RunReport {
    /// Returns the report of work that has not ended. It counts as a failure until something says otherwise.
    pub(crate) fn unfinished() -> Self {
        Self {
            outcome: Outcome::new(Ending::Failed("it did not come to an end".to_owned())),
            unsaved: Vec::new(),
            omitted: Vec::new(),
            guard_records: Vec::new(),
            captured: CapturedOutput::default(),
            job: None,
        }
    }

    fn take_in(&mut self, (outcome, captured): (Outcome, CapturedOutput)) {
        (self.outcome, self.captured) =
            (Outcome { reverted: std::mem::take(&mut self.outcome.reverted), ..outcome }, captured);
    }

    fn note_changes(&mut self, changes: &[Change]) {
        let named = Change::real_among(changes).filter(|change| !change.is_in_git()).take(MAX_PATHS_RECORDED);
        self.outcome.paths = named.map(|change| change.path.to_string_lossy().into_owned()).collect();
        self.outcome.changes = Change::count(changes);
    }

    fn note_failure(&mut self, result: Result<(), ExecError>) {
        if let Err(failure) = result {
            (self.outcome.ending, self.outcome.exit) = (Ending::Failed(failure.to_string()), Ending::FAILURE_STATUS);
            (self.job, self.outcome.detached) = (None, false);
        }
    }
}

#[derive(Debug, thiserror::Error)]
enum ExecError {
    #[error("{0}")]
    Sandbox(#[from] SandboxError),
    #[error("{0}")]
    Snapshot(#[from] SnapshotError),
    #[error("the command ran, but what it changed could not be recorded: {0}")]
    Afterwards(SnapshotError),
    #[error("there is no project here, so there is nothing to undo")]
    NoProject,
    #[error("code mode cannot run here: {0}")]
    NoCodeMode(String),
    #[error("it changes over 10,000 files or 1 GiB")]
    TooLarge,
    #[error("{host} is refused: {reason}")]
    Address { host: String, reason: String },
}

impl From<std::io::Error> for ExecError {
    fn from(error: std::io::Error) -> Self {
        Self::Sandbox(error.into())
    }
}

/// A project's store, with the record of a run and, if that may leave a job, of the job.
struct Snapshot<'a> {
    project: &'a Project,
    store: Store,
    open: OpenRecord,
    for_job: Option<OpenRecord>,
}

fn argv_of(operation: &Operation) -> Vec<String> {
    match operation {
        Operation::Program { argv } => argv.clone(),
        _ => ["bash", "--norc", "-c", "--", &operation.command_line()].map(str::to_owned).into(),
    }
}

impl Executor<'_> {
    /// Calls `record` while signals are still held back, so that no Ctrl-C falls between the run and its receipt.
    pub(crate) fn run<T>(&self, pass: GatePass, record: impl FnOnce(RunReport) -> T) -> T {
        let (mut report, mut signals) = (RunReport::unfinished(), None);
        let result = self.carry_out(&pass, &mut signals, &mut report);
        (self.on_progress)(None);
        report.note_failure(result);
        record(report)
    }

    fn carry_out(
        &self,
        pass: &GatePass,
        signals: &mut Option<Signals>,
        report: &mut RunReport,
    ) -> Result<(), ExecError> {
        let operation = &pass.action().operation;
        if operation.is_delegated() {
            return self.delegate(pass, report);
        }
        let signals = signals.insert(Signals::hold(self.streams)?);
        let argv = match operation {
            Operation::Undo { run, force } => return self.undo(pass, run, *force, report),
            Operation::Serve { argv, .. } => argv.clone(),
            Operation::Code { language, source } => code::argv(*language, source)?,
            command => return self.command(pass, argv_of(command), signals, report),
        };
        // A server is snapshotted for each call to it, and isolated code has no files.
        let mut supervised = self.start(pass, argv, None)?;
        report.take_in(supervised.watch(signals, self.halt, &mut || {})?);
        Ok(())
    }

    fn command(
        &self,
        pass: &GatePass,
        argv: Vec<String>,
        signals: &Signals,
        report: &mut RunReport,
    ) -> Result<(), ExecError> {
        let may_change = pass.needs_snapshot() || Layout::cannot_freeze_project(self.host_env, pass.tier());
        let project = self.host_env.project.as_ref().filter(|_| may_change);
        let snapshot = project.map(|project| self.snapshot(pass, project, signals, report)).transpose()?;
        let started = self.start(pass, argv, snapshot.as_ref()).and_then(|mut supervised| {
            report.take_in(supervised.watch(signals, self.halt, &mut || {})?);
            Ok(supervised)
        });

        let mut job_record = None;
        if let Some(Snapshot { project, mut store, open, for_job }) = snapshot {
            let changes = self.close(&mut store, &open.record, project, report).map_err(ExecError::Afterwards)?;
            report.note_changes(&changes);
            let Preview { outside, result, .. } = pass.preview();
            report.outcome.unlike_preview =
                result.as_ref().is_some_and(|shown| *shown != Change::result_of(&changes, outside));
            let was_omitted = |change: &&Change| change.before == Some(Node::Omitted) && change.after.is_none();
            report.omitted = changes.iter().filter(was_omitted).map(|change| change.path.clone()).collect();
            let unsaved = changes.into_iter().filter(|change| matches!(change.before, Some(Node::Unsaved { .. })));
            report.unsaved.extend(unsaved.map(|change| change.path));
            self.collect_if_due(&store);
            match for_job {
                Some(open) if report.outcome.detached => job_record = Some((store, open)),
                unneeded => unneeded.into_iter().try_for_each(|open| store.discard(open))?,
            }
        }
        let supervised = started?;
        report.job = report.outcome.detached.then(|| LiveJob::new(supervised, job_record)).transpose()?;
        Ok(())
    }

    fn snapshot<'p>(
        &self,
        pass: &GatePass,
        project: &'p Project,
        signals: &Signals,
        report: &mut RunReport,
    ) -> Result<Snapshot<'p>, ExecError> {
        let (mut store, rights) = (self.recovered_store(project, report)?, pass.rights());
        let stoppable = |progress: Progress| {
            (self.on_progress)(Some(progress));
            let is_interrupted = progress.files.is_multiple_of(64) && signals.next().is_some();
            if is_interrupted { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        let purpose = Purpose {
            unguarded: &rights.unguarded,
            named: pass.named(),
            outside: &pass.preview().outside,
            session: pass.action().session.as_deref(),
            ..Purpose::default()
        };
        let open = store.begin(pass.run(), &purpose, self.retention, &stoppable)?;
        // Opened from the start, so that nothing a job does can fall between two records.
        let for_job = (rights.detach && self.streams.may_leave_job()).then(|| {
            let purpose = Purpose { kind: Kind::Job, session: pass.action().session.as_deref(), ..Purpose::default() };
            store.begin(&format!("{}-job", pass.run()), &purpose, self.retention, &self.watcher())
        });
        (self.on_progress)(None);
        report.unsaved.extend(open.unsaved.iter().filter(|_| open.has_new_unsaved).cloned());
        project.hooks_folder();
        Ok(Snapshot { project, store, open, for_job: for_job.transpose()? })
    }

    fn start(
        &self,
        pass: &GatePass,
        argv: Vec<String>,
        snapshot: Option<&Snapshot<'_>>,
    ) -> Result<Supervised, ExecError> {
        let unsaved = snapshot.map(|snapshot| snapshot.open.unsaved.as_slice()).unwrap_or_default();
        let (action, rights, tier) = (pass.action(), pass.rights(), pass.tier());
        let (mut layout, mut proxy) = (Layout::default(), None);
        if tier != Tier::Uncontained && !rights.isolated {
            layout = Layout::of(rights, self.host_env, tier, unsaved)?;
            if self.connection.is_some() && tier == Tier::Bubblewrap {
                layout.freeze_guarded_files(self.host_env);
            }
            if let Some(scratch) = self.host_env.scratch.first().filter(|_| rights.network.uses_proxy()) {
                let temporary_hosts =
                    self.connection.map(|connection| connection.temporary_hosts.clone()).unwrap_or_default();
                proxy = Some(Proxy::start(
                    rights,
                    &spare_scratch(scratch)?,
                    self.egress_authorizer.clone(),
                    temporary_hosts,
                )?);
            }
        }
        let mut spec = SandboxSpec::new(SpecInput {
            argv,
            cwd: action.cwd.clone(),
            rights,
            tier,
            layout,
            proxy: proxy.as_ref(),
            streams: self.streams,
            timeout: self.timeout,
        });
        spec.env.extend(self.variables.iter().map(|(name, value)| (name.into(), value.into())));
        let inputs =
            action.inputs.iter().map(|(name, value)| (name.into(), value.as_deref().unwrap_or_default().into()));
        spec.env.extend(inputs);
        if let Some(connection) = self.connection {
            spec.env.extend(connection.given.variables.iter().map(|(name, value)| (name.into(), value.into())));
            for word in spec.argv.iter_mut().skip(1) {
                connection.given.secret_words.get(word).inspect(|real| word.clone_from(real));
            }
            connection.granted.get_or_init(|| (rights.clone(), tier));
        }
        let command = mask_secrets(&action.operation.command_line().chars().take(1000).collect::<String>());
        let mut entry = JobEntry::new(self.jobs, pass.run(), pass.project().cloned(), command, tier);
        entry.cancellation = self.cancellation.cloned();
        let stored = snapshot.map(|snapshot| snapshot.store.unsynced());
        let sync =
            || pass.unsynced().into_iter().chain(&stored).try_for_each(Unsynced::sync).map_err(std::io::Error::other);
        let input = StartInput {
            spec: &spec,
            streams: self.streams,
            connection: self.connection,
            proxy,
            network: rights.network.clone(),
            entry,
        };
        Ok(Supervised::start(input, sync)?)
    }
}
