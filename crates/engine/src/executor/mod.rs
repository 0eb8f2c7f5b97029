//! Carries out an authorized action: snapshot, run, guard, and count what changed.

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

/// All that is needed to carry out an authorized action in one project.
pub(crate) struct Executor<'a> {
    pub host_env: &'a HostEnv,
    pub snapshots: &'a Snapshots,
    pub retention: Retention,
    pub halt: &'a Halt,
    pub jobs: &'a Jobs,
    pub streams: Streams,
    /// The caller's timeout, which can only shorten the time that the grant gives.
    pub timeout: Option<Duration>,
    /// This is called with a snapshot's progress, and with `None` when the snapshot is done.
    pub on_progress: &'a dyn Fn(Option<Progress>),
    /// This rules on a host that the grant does not name. Without it, such a host is refused.
    pub egress_authorizer: Option<EgressAuthorizer>,
    /// Setting this asks the command to stop.
    pub cancellation: Option<&'a Arc<AtomicBool>>,
    pub connection: Option<&'a Connection>,
    /// The variables that aforge itself adds to the command's environment.
    pub variables: &'a [(&'a str, &'a Path)],
}

/// The outcome of a run, and what else the person should be told about it.
pub struct RunReport {
    /// The outcome as the ledger records it.
    pub outcome: Outcome,
    /// Files that were found to be beyond the snapshot, or that changed while they were.
    pub unsaved: Vec<PathBuf>,
    /// Large build folders that the run deleted.
    pub omitted: Vec<PathBuf>,
    /// Undoing these records brings back what the guard reverted.
    pub guard_records: Vec<String>,
    /// The command's output, if it was captured.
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

    /// Stores how the work ended, keeping the list of files that the guard has already put back.
    fn set_outcome(&mut self, outcome: Outcome, captured: CapturedOutput) {
        let reverted = std::mem::take(&mut self.outcome.reverted);
        self.outcome = Outcome { reverted, ..outcome };
        self.captured = captured;
    }

    fn note_changes(&mut self, changes: &[Change]) {
        let named = Change::real_among(changes).filter(|change| !change.is_in_git()).take(MAX_PATHS_RECORDED);
        self.outcome.paths = named.map(|change| change.path.to_string_lossy().into_owned()).collect();
        self.outcome.changes = Change::count(changes);
    }

    /// If `result` is an error, makes that the outcome and stops any job that the run left.
    fn note_failure(&mut self, result: Result<(), ExecError>) {
        if let Err(failure) = result {
            self.outcome.ending = Ending::Failed(failure.to_string());
            self.outcome.exit = Ending::FAILURE_STATUS;
            self.job = None;
            self.outcome.detached = false;
        }
    }

    /// Lists the paths that a run changed or deleted and that the snapshot cannot bring back.
    fn note_losses(&mut self, changes: Vec<Change>) {
        self.omitted.clear();
        for change in changes {
            if change.before == Some(Node::Omitted) && change.after.is_none() {
                self.omitted.push(change.path);
            } else if matches!(change.before, Some(Node::Unsaved { .. })) {
                self.unsaved.push(change.path);
            }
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
    /// Carries out the action. Calls `record` while signals are still held back, so that no Ctrl-C falls between the
    /// run and its receipt.
    pub(crate) fn run<T>(&self, pass: GatePass, record: impl FnOnce(RunReport) -> T) -> T {
        let mut report = RunReport::unfinished();
        let mut signals = None;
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
        let (outcome, captured) = supervised.watch(signals, self.halt, &mut || {})?;
        report.set_outcome(outcome, captured);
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
        let mut snapshot = None;
        if may_change && let Some(project) = &self.host_env.project {
            snapshot = Some(self.snapshot(pass, project, signals, report)?);
        }
        // A failure here is returned only after the snapshot's record is closed.
        let started = self.start(pass, argv, snapshot.as_ref()).and_then(|mut supervised| {
            let (outcome, captured) = supervised.watch(signals, self.halt, &mut || {})?;
            report.set_outcome(outcome, captured);
            Ok(supervised)
        });

        let mut job_record = None;
        if let Some(Snapshot { project, mut store, open, for_job }) = snapshot {
            let changes = self.close(&mut store, &open.record, project, report).map_err(ExecError::Afterwards)?;
            report.note_changes(&changes);
            let Preview { outside, result, .. } = pass.preview();
            report.outcome.unlike_preview =
                result.as_ref().is_some_and(|shown| *shown != Change::result_of(&changes, outside));
            report.note_losses(changes);
            self.collect_if_due(&store);
            if let Some(for_job) = for_job {
                if report.outcome.detached {
                    job_record = Some((store, for_job));
                } else {
                    store.discard(for_job)?;
                }
            }
        }
        let supervised = started?;
        if report.outcome.detached {
            report.job = Some(LiveJob::new(supervised, job_record)?);
        }
        Ok(())
    }

    fn snapshot<'p>(
        &self,
        pass: &GatePass,
        project: &'p Project,
        signals: &Signals,
        report: &mut RunReport,
    ) -> Result<Snapshot<'p>, ExecError> {
        let mut store = self.recovered_store(project, report)?;
        let rights = pass.rights();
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
        // The job's record is opened from the start, so that nothing a job does can fall between two records.
        let mut for_job = None;
        if rights.detach && self.streams.may_leave_job() {
            let purpose = Purpose { kind: Kind::Job, session: pass.action().session.as_deref(), ..Purpose::default() };
            for_job = Some(store.begin(&format!("{}-job", pass.run()), &purpose, self.retention, &self.watcher()));
        }
        (self.on_progress)(None);
        if open.has_new_unsaved {
            report.unsaved.extend(open.unsaved.iter().cloned());
        }
        // The guard must know where the hooks were before the run, and this remembers it.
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
        let action = pass.action();
        let rights = pass.rights();
        let tier = pass.tier();
        let mut layout = Layout::default();
        let mut proxy = None;
        if tier != Tier::Uncontained && !rights.isolated {
            layout = Layout::of(rights, self.host_env, tier, unsaved)?;
            if self.connection.is_some() && tier == Tier::Bubblewrap {
                layout.freeze_guarded_files(self.host_env);
            }
            if rights.network.uses_proxy()
                && let Some(scratch) = self.host_env.scratch.first()
            {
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
                if let Some(real) = connection.given.secret_words.get(word) {
                    word.clone_from(real);
                }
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
