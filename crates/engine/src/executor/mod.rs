//! Carries out an authorized action: snapshot, run, guard, and count what changed.

mod background;
mod brokering;
mod code;
mod confinement;
mod databases;
mod explanations;
mod journal;
mod masks;
mod records;
mod servers;
mod trial;
mod undo;
mod work;

use aforge_sandbox::{
    CapturedOutput, Connection, EgressAuthorizer, Halt, Jobs, JournalScope, Layout, NoJournal, SandboxError,
    ServiceAuthorizer, Signals, Streams, can_journal,
};
use aforge_snapshot::{Change, Left, Node, Progress, Purpose, Recorder, Retention, SnapshotError, Snapshots};
use std::cell::Cell;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use aforge_core::{Ending, FileEdit, Operation, Outcome, Preview, Tier};
use aforge_inspect::{HostEnv, Project};

pub use self::background::LiveJob;
use self::journal::{Recording, RunJournal};
pub use self::masks::lost_value;
pub(crate) use self::servers::WatchedServers;
pub(crate) use self::trial::PreviewResult;
pub(crate) use self::work::OpenWork;
use crate::guard::Checkouts;
use crate::mid_run::RunningCommand;
use crate::{Engine, GatePass, ProjectContext};

const MAX_PATHS_RECORDED: usize = 100;

/// All that is needed to carry out an authorized action in one project.
pub(crate) struct Executor<'a> {
    pub engine: &'a Engine,
    pub context: &'a ProjectContext,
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
    /// This raises a ticket for a local port or socket while the command runs. The command that is started takes it.
    pub service_authorizer: Cell<Option<ServiceAuthorizer>>,
    /// This asks a person about a file that cannot be saved. Without it, such a file may not be destroyed.
    pub running_command: Option<RunningCommand>,
    /// What an agent's own tool says that it will do to each file.
    pub edits: &'a [(String, FileEdit)],
    /// Setting this asks the command to stop.
    pub cancellation: Option<&'a Arc<AtomicBool>>,
    pub connection: Option<&'a Connection>,
    /// The variables that aforge itself adds to the command's environment.
    pub variables: &'a [(&'a str, &'a Path)],
    pub given: Given,
}

/// What a person has given a command besides its own grant. Each was an action of its own.
#[derive(Default)]
pub(crate) struct Given {
    pub variables: Vec<String>,
    pub opened: crate::openings::Opened,
}

/// What the guard put back after a run.
pub struct Reversal {
    /// Undoing this record makes the change again.
    pub record: String,
    /// Approving this ticket does too.
    pub ticket: Option<String>,
}

/// The outcome of a run, and what else the person should be told about it.
pub struct RunReport {
    /// The outcome as the ledger records it.
    pub outcome: Outcome,
    /// Files that were found to be beyond the snapshot, or that changed while they were.
    pub unsaved: Vec<PathBuf>,
    /// Large caches and build folders that the run deleted, and that were not saved.
    pub omitted: Vec<PathBuf>,
    /// What the guard put back.
    pub reversals: Vec<Reversal>,
    /// The policy files that a checkout changed. Their earlier rules stay in force beside the new.
    pub superseded_policies: Vec<PathBuf>,
    /// The reasons why writes and connections were refused: what they would have destroyed could not be saved.
    pub refused_writes: Vec<String>,
    /// A sentence for each port, socket or path that the sandbox refused, with its ticket.
    pub refusals: Vec<String>,
    /// The files that a failed command named, and that the sandbox had kept from it.
    pub hidden_files: Vec<PathBuf>,
    /// What else the caller should know, such as of masks and stand-ins, in whole sentences.
    pub notes: Vec<String>,
    /// The paths that an undo left as they were.
    pub left: Vec<Left>,
    /// Whether an undo left remote-tracking refs where the run had moved them.
    pub keeps_remote_refs: bool,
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
            reversals: Vec::new(),
            superseded_policies: Vec::new(),
            refused_writes: Vec::new(),
            refusals: Vec::new(),
            hidden_files: Vec::new(),
            notes: Vec::new(),
            left: Vec::new(),
            keeps_remote_refs: false,
            captured: CapturedOutput::default(),
            job: None,
        }
    }

    /// Says of each hidden file that the command named why it could not be read, and how to ask for it.
    pub fn hidden_file_notes(&self) -> impl Iterator<Item = String> {
        self.hidden_files.iter().map(|path| {
            let quoted = aforge_core::shell_quote(path.as_os_str().as_encoded_bytes());
            format!(
                "{} is kept from commands, as private or by a rule against reading it; ask with `aforge run --allow-read \
                 {quoted}`, or list a private one that holds no secret under paths.readable in aforge.toml; a rule \
                 in the agent's own settings can only be changed there",
                path.display()
            )
        })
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
    #[error(
        "the new text of {0} has a mask in place of a secret, which would destroy it; edit only the other lines, or write \
         the file with a shell command, after which aforge restores the value"
    )]
    Masked(String),
    #[error("nothing ran, since aforge refused {0}")]
    Database(String),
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

/// Describes the record of an action that has passed the gate.
fn purpose_of(pass: &GatePass) -> Purpose<'_> {
    Purpose {
        unguarded: &pass.rights().unguarded,
        named: pass.named(),
        outside: &pass.preview().outside,
        session: pass.action().session.as_deref(),
        ..Purpose::default()
    }
}

/// Yields `path` and the folders above it, for as long as they do not exist.
fn missing_on_way_to(path: &Path) -> impl Iterator<Item = PathBuf> {
    path.ancestors().take_while(|path| path.symlink_metadata().is_err()).map(Path::to_owned)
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
        match operation {
            Operation::Undo { run, force, paths } => self.undo(pass, run, *force, paths, report),
            Operation::Serve { argv, .. } => self.command(pass, argv.clone(), signals, report),
            Operation::Code { language, source } => {
                // Isolated code has no files.
                let (mut supervised, _) = self.start(pass, code::argv(*language, source)?, None, None)?;
                let (outcome, captured) = supervised.watch(signals, self.halt, &mut NoJournal)?;
                report.set_outcome(outcome, captured);
                Ok(())
            }
            command => self.command(pass, argv_of(command), signals, report),
        }
    }

    fn command(
        &self,
        pass: &GatePass,
        argv: Vec<String>,
        signals: &Signals,
        report: &mut RunReport,
    ) -> Result<(), ExecError> {
        let scope = self.journal_scope(pass);
        let mut recording = Recording::of(pass, self.running_command.clone());
        recording.denied_edits = self.context.edits_denied_to_agent(&pass.action().actor, pass.effects());
        // A server is snapshotted for each call to it.
        let is_server = matches!(pass.action().operation, Operation::Serve { .. });
        if !is_server && self.may_change_project(pass) {
            recording.recorder = Some(self.snapshot(pass, scope.is_some(), signals, report)?);
        }
        // A failure here is returned only after the record is closed.
        let saved = self.save_named_databases(pass, &mut recording, signals);
        let started = saved.and_then(|()| self.start(pass, argv, scope.clone(), recording.recorder.as_ref())).and_then(
            |(mut supervised, layout)| {
                let server = scope
                    .and_then(|_| self.engine.watched_servers.add(&pass.action().operation, &supervised.entry.job));
                let mut journal = RunJournal::new(self, &mut recording, signals, report, server);
                let (outcome, captured) = supervised.watch(signals, self.halt, &mut journal)?;
                drop(journal);
                report.set_outcome(outcome, captured);
                self.explain_concealment(pass, &layout, report);
                Ok(supervised)
            },
        );

        let finished = self.finish_databases(&mut recording, report);
        if let Some(recorder) = &mut recording.recorder {
            let changes = self.close(recorder, report.outcome.detached, report).map_err(ExecError::Afterwards)?;
            if report.outcome.detached {
                recording.databases.hand_over_to_job(recorder).map_err(ExecError::Afterwards)?;
            }
            report.note_changes(&changes);
            let Preview { outside, result, .. } = pass.preview();
            report.outcome.unlike_preview =
                result.as_ref().is_some_and(|shown| *shown != Change::result_of(&changes, outside));
            report.note_losses(changes);
            self.collect_if_due(recorder.store());
        }
        finished.map_err(ExecError::Afterwards)?;
        let supervised = started?;
        if report.outcome.detached {
            report.job = Some(LiveJob::new(supervised, recording.into_job())?);
        }
        Ok(())
    }

    fn may_change_project(&self, pass: &GatePass) -> bool {
        self.host_env.project.is_some()
            && (pass.needs_snapshot() || Layout::cannot_freeze_project(self.host_env, pass.tier()))
    }

    /// Returns the places in which the command's writes are to be watched, or `None` if they cannot be.
    fn journal_scope(&self, pass: &GatePass) -> Option<JournalScope> {
        if pass.tier() == Tier::Uncontained || !can_journal() {
            return None;
        }
        let mut tracked = pass.preview().outside.clone();
        if self.may_change_project(pass) {
            tracked.extend(self.host_env.project.iter().flat_map(Project::folders).map(Path::to_owned));
        }
        // A cache or a remote that lies in the project is the project's all the same.
        let is_elsewhere = |path: &&PathBuf| !tracked.iter().any(|root| path.starts_with(root));
        let cache = self.host_env.run_cache();
        let ignored = pass.unrecorded().iter().chain([&cache]).filter(is_elsewhere).cloned().collect();
        let restricted = self.context.edits_denied_to_agent(&pass.action().actor, pass.effects()).places();
        Some(JournalScope { tracked, ignored, restricted })
    }

    /// Opens the run's record. If its writes cannot be watched, the whole project is saved first.
    fn snapshot(
        &self,
        pass: &GatePass,
        is_watched: bool,
        signals: &Signals,
        report: &mut RunReport,
    ) -> Result<Recorder, ExecError> {
        let store = self.recovered_store(None, report)?;
        let stoppable = |progress: Progress| {
            (self.on_progress)(Some(progress));
            let is_interrupted = progress.files.is_multiple_of(64) && signals.next().is_some();
            if is_interrupted { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        let purpose = Purpose { is_watched, ..purpose_of(pass) };
        let mut recorder = store.begin(pass.run(), &purpose, self.retention, &stoppable)?;
        (self.on_progress)(None);
        if !is_watched && recorder.has_new_unsaved {
            report.unsaved.extend(recorder.unsaved.iter().cloned());
        }
        if is_watched {
            // The sandbox makes a granted path that is missing before the command starts.
            let rights = pass.rights();
            let granted = rights.write.iter().chain(&rights.caches).filter(|path| recorder.record().is_outside(path));
            let missing: Vec<PathBuf> = granted.flat_map(|path| missing_on_way_to(path)).collect();
            recorder.expect_writes(&missing)?;
        }
        if pass.fetches_and_pushes()
            && let Some(checkouts) = Checkouts::of(self.engine, self.context, &recorder)?
        {
            checkouts.note_remotes()?;
        }
        Ok(recorder)
    }
}
