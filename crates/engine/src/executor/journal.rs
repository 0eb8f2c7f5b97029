//! Takes each write of a running command to its record, and asks a person about what cannot be saved.

use std::collections::HashMap;
use std::fs::File;
use std::io::Write as _;
use std::time::{Duration, Instant};

use aforge_databases::Watch;
use aforge_sandbox::{ConnectAnswer, Journal, Signals, Write, WriteAnswer, WriteKind};
use aforge_snapshot::{Kind, Purpose, Recorder, SnapshotError};

use super::databases::{approved_ports, follows_databases};
use super::servers::WatchedServer;
use super::{Executor, RunReport};
use crate::gate::GatePass;
use crate::mid_run::RunningCommand;
use crate::secrets::DeniedEdits;

/// A job's guarded files are looked at once it has left them alone for this long, so that git can finish a checkout.
const GUARD_DELAY: Duration = Duration::from_millis(300);
/// They are looked at no later than this, however busy the job is.
const LONGEST_GUARD_DELAY: Duration = Duration::from_secs(2);
/// After this many refusals nobody is asked again, since a full disk would raise a ticket for every file.
const MAX_REFUSALS: usize = 3;

/// The record of a command or of its job.
pub(super) struct Recording {
    /// A command that cannot write the project gets its record only when it first destroys something elsewhere.
    pub recorder: Option<Recorder>,
    id: String,
    kind: Kind,
    session: Option<String>,
    pub command: Option<RunningCommand>,
    /// A server's own record lasts across all the calls to it, so no database is saved in that.
    pub follows_databases: bool,
    pub databases: Watch,
    /// A person has allowed the command to use the database servers on these ports, saved or not.
    pub approved_ports: Vec<u16>,
    /// Each service that the command was last refused has the time and the reason.
    pub refused_services: HashMap<String, (Instant, String)>,
    pub denied_edits: DeniedEdits,
}

/// The journal of one command, or of the job that it left.
pub(super) struct RunJournal<'a> {
    executor: &'a Executor<'a>,
    recording: &'a mut Recording,
    signals: &'a Signals,
    report: &'a mut RunReport,
    /// If the command is a server, its writes during a call belong to that call.
    server: Option<WatchedServer>,
    /// A job can last all day, so it is guarded as it runs, and this is its log.
    job_log: Option<&'a File>,
    /// When the job first and last wrote a guarded file, since the guard last looked.
    guarded_writes: Option<(Instant, Instant)>,
    last_guarded: Instant,
}

impl Recording {
    /// Describes the record of an action that has passed the gate, without opening it.
    pub(super) fn of(pass: &GatePass, command: Option<RunningCommand>) -> Self {
        Self {
            recorder: None,
            id: pass.run().to_owned(),
            kind: Kind::Run,
            session: pass.action().session.clone(),
            command,
            follows_databases: follows_databases(pass),
            databases: Watch::new(pass.effects()),
            approved_ports: approved_ports(pass),
            refused_services: HashMap::new(),
            denied_edits: DeniedEdits::default(),
        }
    }

    /// Returns the recorder, and opens the record if there is none yet.
    pub(super) fn open(&mut self, executor: &Executor<'_>) -> Result<(&mut Recorder, &mut Watch), SnapshotError> {
        let Self { recorder, id, kind, session, databases, .. } = self;
        let recorder = match recorder {
            Some(recorder) => recorder,
            None => {
                let purpose =
                    Purpose { kind: *kind, is_watched: true, session: session.as_deref(), ..Purpose::default() };
                let store = executor.snapshots.open(executor.store_root())?;
                recorder.insert(store.begin(id, &purpose, executor.retention, &executor.watcher())?)
            }
        };
        Ok((recorder, databases))
    }

    /// Goes on with the record of the job that the command left.
    pub(super) fn into_job(self) -> Self {
        Self { id: format!("{}-job", self.id), kind: Kind::Job, ..self }
    }
}

impl<'a> RunJournal<'a> {
    /// Makes the journal of a command.
    pub(super) fn new(
        executor: &'a Executor<'a>,
        recording: &'a mut Recording,
        signals: &'a Signals,
        report: &'a mut RunReport,
        server: Option<WatchedServer>,
    ) -> Self {
        let last_guarded = Instant::now();
        Self { executor, recording, signals, report, server, job_log: None, guarded_writes: None, last_guarded }
    }

    /// Makes this the journal of a job, which is told in `log` of what the guard puts back.
    pub(super) fn guarding(mut self, log: &'a File) -> Self {
        self.job_log = Some(log);
        self
    }

    /// Has `work` use the recorder that writes go to now, and opens the command's own if there is none.
    fn with_recorder<T>(
        &mut self,
        work: impl FnOnce(&mut Recorder) -> Result<T, SnapshotError>,
    ) -> Result<T, SnapshotError> {
        if let Some(call) = self.server.as_ref().and_then(WatchedServer::latest_call) {
            return work(&mut call.lock());
        }
        work(self.recording.open(self.executor)?.0)
    }

    /// Asks a person about a write whose file cannot be saved. An error says why it may not go ahead.
    fn ask_about(&mut self, error: &SnapshotError) -> Result<(), String> {
        let (SnapshotError::CannotSave { path, .. }, Some(command)) = (error, &self.recording.command) else {
            return Err(error.to_string());
        };
        if self.report.refused_writes.len() >= MAX_REFUSALS {
            return Err(error.to_string());
        }
        let is_cancelled = || self.signals.is_pending();
        command.authorize_loss(path, &is_cancelled).map_err(|refused| format!("{error}; {refused}"))?;
        let allowed = self.with_recorder(|recorder| {
            recorder.allow_unsaved(path);
            Ok(())
        });
        allowed.map_err(|error| error.to_string())
    }

    fn tell_of_refusal(&mut self, reason: String) {
        if self.report.refused_writes.len() >= MAX_REFUSALS {
            return;
        }
        if let Some(mut log) = self.job_log {
            // With no log there is nobody to tell.
            let _ = writeln!(log, "aforge: refused: {reason}");
        }
        self.report.refused_writes.push(reason);
    }

    fn guard_job_if_due(&mut self, mut log: &File) {
        let Some(recorder) = &mut self.recording.recorder else { return };
        let now = Instant::now();
        // Without the journal there is no telling when a guarded file was written.
        let is_unsure = !recorder.is_complete() && self.last_guarded.elapsed() > LONGEST_GUARD_DELAY;
        if recorder.take_new_guarded() {
            self.guarded_writes = Some((self.guarded_writes.map_or(now, |(first, _)| first), now));
        }
        let is_due =
            |(first, last): (Instant, Instant)| last.elapsed() > GUARD_DELAY || first.elapsed() > LONGEST_GUARD_DELAY;
        if !is_unsure && !self.guarded_writes.is_some_and(is_due) {
            return;
        }
        self.guarded_writes = None;
        let guarded =
            recorder.suspects_so_far().and_then(|suspects| self.executor.guard(recorder, &suspects, self.report));
        if let Err(error) = guarded {
            tracing::warn!(%error, "a job's guarded files could not be checked, and will be when it ends");
        }
        for reversal in self.report.reversals.drain(..) {
            // The job's receipt names the files too.
            let _ =
                writeln!(log, "aforge: put back: a guarded file changed; a person can keep the change with {reversal}");
        }
        self.last_guarded = Instant::now();
    }
}

impl Journal for RunJournal<'_> {
    fn before(&mut self, write: &Write) -> WriteAnswer {
        let (denied, moves) = (&self.recording.denied_edits, matches!(write.kind, WriteKind::Rename { .. }));
        let mut paths = [write.path()].into_iter().chain(write.destination());
        if let Some(reason) = paths.find_map(|path| denied.objection(self.executor.context, path, moves)) {
            self.tell_of_refusal(reason);
            return WriteAnswer::Refuse;
        }
        if let Err(error) = self.executor.before_database_write(self.recording, write) {
            tracing::debug!(%error, "a database is saved only as the files that it is");
        }
        loop {
            let error = match self.with_recorder(|recorder| recorder.before(write)) {
                Ok(answer) => return answer,
                Err(error) => error,
            };
            let Err(reason) = self.ask_about(&error) else { continue };
            tracing::debug!(path = ?write.path(), %error, "refused a write");
            self.tell_of_refusal(reason);
            return WriteAnswer::Refuse;
        }
    }

    fn before_connection(&mut self, service: &str) -> ConnectAnswer {
        self.executor.before_connection(self.recording, service, self.signals).unwrap_or_else(|reason| {
            if !self.report.refused_writes.contains(&reason) {
                self.tell_of_refusal(reason);
            }
            ConnectAnswer::Refuse
        })
    }

    fn checkpoint(&mut self, processes: &[i32]) -> bool {
        let calls = self.server.as_ref().map(WatchedServer::calls).unwrap_or_default();
        let of_calls = calls.iter().map(|call| call.lock().checkpoint(processes));
        let own = self.recording.recorder.iter_mut().map(|recorder| recorder.checkpoint(processes));
        let mut has_open_files = false;
        for result in of_calls.chain(own) {
            // What is not noted now is noted when the record is closed.
            has_open_files |= result.unwrap_or(false);
        }
        has_open_files
    }

    fn lose_track(&mut self) -> bool {
        if let Some(server) = &self.server {
            return server.lose_track().is_ok();
        }
        self.recording.recorder.as_mut().is_none_or(|recorder| recorder.lose_track().is_ok())
    }

    fn tick(&mut self) {
        if let Some(recorder) = &mut self.recording.recorder {
            recorder.heartbeat();
        }
        if let Some(log) = self.job_log {
            self.guard_job_if_due(log);
        }
    }
}
