//! Carries out a cleared action: snapshot, run, guard, and count what changed.

mod background;
mod code;
mod records;
mod servers;
mod trial;

use aforge_sandbox::{
    CapturedOutput, Connection, EgressAuthorizer, Halt, JobEntry, Jobs, Layout, Proxy, SandboxError, SandboxSpec,
    Signals, Streams, Supervised, permitted_addresses, spare_scratch,
};
use aforge_snapshot::{Change, Kind, Node, OpenRecord, Progress, Purpose, Retention, SnapshotError, Snapshots, Store};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use aforge_core::{Ending, Operation, Outcome, Preview, Tier, ToolStep, is_loopback, mask_secrets};
use aforge_inspect::{HostEnv, Project, real_path};
use aforge_vault::Unsynced;

pub use self::background::LiveJob;
pub use self::servers::OpenCall;
pub(crate) use self::trial::PreviewResult;
use crate::Authorized;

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
    pub heard: CapturedOutput,
    /// What the command left running. It is stopped if this is dropped.
    pub job: Option<LiveJob>,
}

impl Default for RunReport {
    fn default() -> Self {
        let (unsaved, omitted, guard_records, heard, job) = Default::default();
        Self { outcome: Outcome::new(Ending::Exited(0)), unsaved, omitted, guard_records, heard, job }
    }
}

impl RunReport {
    fn take_in(&mut self, (outcome, heard): (Outcome, CapturedOutput)) {
        (self.outcome, self.heard) =
            (Outcome { reverted: std::mem::take(&mut self.outcome.reverted), ..outcome }, heard);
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
    pub(crate) fn run<T>(&self, authorized: Authorized, record: impl FnOnce(RunReport) -> T) -> T {
        let (mut ran, mut signals) = (RunReport::default(), None);
        let result = match &authorized.action().operation {
            Operation::Connect { .. }
            | Operation::Call(_)
            | Operation::Ask(_)
            | Operation::Business(_)
            | Operation::Plan { .. }
            | Operation::Order(_)
            | Operation::Words { .. } => self.delegate(&authorized, &[], &mut ran),
            Operation::Tool { steps, .. } => self.delegate(&authorized, steps, &mut ran),
            operation => Signals::hold(self.streams).map_err(ExecError::from).and_then(|held| {
                let signals = signals.insert(held);
                match operation {
                    Operation::Undo { run, force } => self.undo(&authorized, run, *force, &mut ran),
                    Operation::Serve { argv, .. } => {
                        self.start(&authorized, argv.clone(), None).and_then(|mut server| {
                            ran.take_in(server.watch(signals, self.halt, &mut || {})?);
                            Ok(())
                        })
                    }
                    Operation::Code { language, source } => {
                        let mut script = self.start(&authorized, code::argv(*language, source)?, None)?;
                        ran.take_in(script.watch(signals, self.halt, &mut || {})?);
                        Ok(())
                    }
                    _ => self.command(&authorized, argv_of(operation), signals, &mut ran),
                }
            }),
        };
        (self.on_progress)(None);
        ran.note_failure(result);
        record(ran)
    }

    /// Makes ready for what the caller will do itself. The record stays open until the edit has been made.
    fn delegate(&self, authorized: &Authorized, steps: &[ToolStep], ran: &mut RunReport) -> Result<(), ExecError> {
        let (action, rights) = (authorized.action(), authorized.rights());
        ran.outcome = Outcome::new(Ending::Delegated);
        if steps.iter().any(|step| matches!(step, ToolStep::Fetch(_))) {
            for host in rights.network.read.iter().filter(|host| *host != "*" && !is_loopback(host)) {
                // If the name does not resolve, the agent finds that out for itself.
                let _ = permitted_addresses(host, &rights.network.open)
                    .map_err(|reason| ExecError::Address { host: host.clone(), reason })?;
                ran.outcome.hosts.push(host.clone());
            }
        }
        let Some(project) = self.host_env.project.as_ref().filter(|_| authorized.needs_snapshot()) else {
            return Ok(());
        };
        let named =
            steps.iter().filter(|step| !matches!(step, ToolStep::Call(_))).map(|step| action.cwd.join(step.object()));
        // A symlink is either followed or removed.
        let link_itself = |path: &Path| Some(real_path(path.parent()?).join(path.file_name()?));
        let scope: Vec<PathBuf> =
            named.flat_map(|path| link_itself(&path).into_iter().chain([real_path(&path)])).collect();
        let purpose = Purpose {
            kind: Kind::Tool,
            unguarded: &rights.unguarded,
            scope: &scope,
            named: &scope,
            outside: &authorized.preview().outside,
            session: action.session.as_deref(),
            undoes: None,
        };
        self.recovered_store(project, ran)?.begin(authorized.run(), &purpose, self.retention, &self.watcher())?;
        Ok(())
    }

    fn command(
        &self,
        authorized: &Authorized,
        argv: Vec<String>,
        signals: &Signals,
        ran: &mut RunReport,
    ) -> Result<(), ExecError> {
        let may_change = authorized.needs_snapshot() || Layout::cannot_freeze_project(self.host_env, authorized.tier());
        let project = self.host_env.project.as_ref().filter(|_| may_change);
        let snapshot = project.map(|project| self.snapshot(authorized, project, signals, ran)).transpose()?;
        let started = self.start(authorized, argv, snapshot.as_ref()).and_then(|mut supervised| {
            ran.take_in(supervised.watch(signals, self.halt, &mut || {})?);
            Ok(supervised)
        });

        let mut job_record = None;
        if let Some(Snapshot { project, mut store, open, for_job }) = snapshot {
            let changes = self.close(&mut store, &open.record, project, ran).map_err(ExecError::Afterwards)?;
            ran.note_changes(&changes);
            let Preview { outside, result, .. } = authorized.preview();
            ran.outcome.unlike_preview =
                result.as_ref().is_some_and(|shown| *shown != Change::result_of(&changes, outside));
            let was_omitted = |change: &&Change| change.before == Some(Node::Omitted) && change.after.is_none();
            ran.omitted = changes.iter().filter(was_omitted).map(|change| change.path.clone()).collect();
            let unsaved = changes.into_iter().filter(|change| matches!(change.before, Some(Node::Unsaved { .. })));
            ran.unsaved.extend(unsaved.map(|change| change.path));
            // What cannot be collected now is collected later, and `aforge gc` says why.
            let _ = self.snapshots.collect_if_due(&store);
            match for_job {
                Some(open) if ran.outcome.detached => job_record = Some((store, open)),
                unneeded => unneeded.into_iter().try_for_each(|open| store.discard(open))?,
            }
        }
        let supervised = started?;
        ran.job = ran.outcome.detached.then(|| LiveJob::new(supervised, job_record)).transpose()?;
        Ok(())
    }

    fn snapshot<'p>(
        &self,
        authorized: &Authorized,
        project: &'p Project,
        signals: &Signals,
        ran: &mut RunReport,
    ) -> Result<Snapshot<'p>, ExecError> {
        let (mut store, rights) = (self.recovered_store(project, ran)?, authorized.rights());
        let stoppable = |progress: Progress| {
            (self.on_progress)(Some(progress));
            let is_interrupted = progress.files.is_multiple_of(64) && signals.next().is_some();
            if is_interrupted { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        let purpose = Purpose {
            unguarded: &rights.unguarded,
            named: authorized.named(),
            outside: &authorized.preview().outside,
            session: authorized.action().session.as_deref(),
            ..Purpose::default()
        };
        let open = store.begin(authorized.run(), &purpose, self.retention, &stoppable)?;
        // Opened from the start, so that nothing a job does can fall between two records.
        let for_job = (rights.detach && self.streams.may_leave_job()).then(|| {
            let purpose =
                Purpose { kind: Kind::Job, session: authorized.action().session.as_deref(), ..Purpose::default() };
            store.begin(&format!("{}-job", authorized.run()), &purpose, self.retention, &self.watcher())
        });
        (self.on_progress)(None);
        ran.unsaved.extend(open.unsaved.iter().filter(|_| open.has_new_unsaved).cloned());
        project.hooks_folder();
        Ok(Snapshot { project, store, open, for_job: for_job.transpose()? })
    }

    fn start(
        &self,
        authorized: &Authorized,
        argv: Vec<String>,
        snapshot: Option<&Snapshot<'_>>,
    ) -> Result<Supervised, ExecError> {
        let unsaved = snapshot.map(|snapshot| snapshot.open.unsaved.as_slice()).unwrap_or_default();
        let (action, rights, tier) = (authorized.action(), authorized.rights(), authorized.tier());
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
        let mut spec = SandboxSpec::new(
            (argv, action.cwd.clone()),
            rights,
            (tier, layout),
            proxy.as_ref(),
            (self.streams, self.timeout),
        );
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
        let mut entry = JobEntry::new(self.jobs, authorized.run(), authorized.project().cloned(), command, tier);
        entry.cancellation = self.cancellation.cloned();
        let stored = snapshot.map(|snapshot| snapshot.store.unsynced());
        let sync = || {
            authorized.unsynced().into_iter().chain(&stored).try_for_each(Unsynced::sync).map_err(std::io::Error::other)
        };
        Ok(Supervised::start(&spec, (self.streams, self.connection), proxy, rights.network.clone(), entry, sync)?)
    }
}
