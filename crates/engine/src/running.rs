//! The second half of the pipeline: an authorized action runs, and its outcome and its taint are recorded.
//!
//! Every intent gets an outcome. If an [`Authorized`] or a [`Running`] is dropped, even by a panic, the outcome says
//! that it was abandoned. Only a process that is killed can leave an intent without one.

use std::cell::Cell;
use std::time::{Duration, Instant};

use aforge_core::{Ending, Event, Fate, Grant, Network, Operation, Outcome, Output, Ruling, Tokens};
use aforge_judge::{Content, Judgement};
use aforge_sandbox::Streams;
use aforge_snapshot::Retention;
use aforge_vault::{Durability, Vault, VaultError};

use crate::executor::{Executor, Given, OpenWork};
use crate::gate::GatePass;
use crate::transcripts::Printed;
use crate::{Engine, EngineError, LiveJob, Principal, ProjectContext, RunOptions, RunReport};

/// How long an outcome waits for a database or a server that is down.
const RESTART_TIMEOUT: Duration = Duration::from_secs(30);
const RETRY_INTERVAL: Duration = Duration::from_millis(300);
const ABANDONED: &str = "it was abandoned before its outcome was known, and may have taken effect";

/// An action that has passed the gate, and whose intent is recorded. It owns the action, so what runs is what was
/// checked, and it cannot be copied, so the action runs once.
#[must_use]
pub struct Authorized {
    pass: GatePass,
    intent: Intent,
    grant: Option<Grant>,
}

/// An action whose snapshot is taken, and which its entrance is now carrying out.
#[must_use]
pub struct Running {
    work: OpenWork,
    intent: Intent,
}

/// How the work that an entrance did for a [`Running`] action came out.
pub struct WorkResult {
    /// How it ended.
    pub ending: Ending,
    /// The size and the digest of its result, for the receipt.
    pub output: Option<Output>,
    /// The tokens that a call to a model used.
    pub tokens: Option<Tokens>,
    /// The text that the caller is about to be given, if there is any.
    pub shown: Option<Shown>,
}

/// Text that an action gives to its caller.
pub struct Shown {
    /// Where the text came from, in words for a later ruling.
    pub source: String,
    /// The text, which is scanned for orders to a model.
    pub text: String,
    /// What a federated server's text counts as. For any other action, its effects say that.
    pub content: Vec<Content>,
}

/// An action whose outcome is recorded, and whose caller's session is marked with what it showed.
pub struct Completed {
    /// The id of the intent's receipt, which names the run.
    pub run: String,
    /// The ruling, with the rights that the action had.
    pub judgement: Judgement,
    /// The outcome, the captured output, and any job that was left running.
    pub report: RunReport,
    /// The signs that the output holds orders for a model. They are looked for only where aforge sees the output.
    pub injection_signs: Vec<&'static str>,
}

/// A recorded intent, with all that is needed to complete it.
struct Intent {
    pending: PendingOutcome,
    principal: Principal,
    judgement: Judgement,
}

/// An outcome that the ledger is owed. Dropping this unpaid records that the action was abandoned.
struct PendingOutcome {
    engine: Engine,
    run: String,
    is_owed: bool,
}

impl Authorized {
    /// Takes on the duty to record an outcome for the intent that the gate has just recorded.
    pub(crate) fn new(
        engine: &Engine,
        pass: GatePass,
        principal: Principal,
        judgement: Judgement,
        grant: Option<Grant>,
    ) -> Result<Self, EngineError> {
        let pending = PendingOutcome { engine: engine.clone(), run: pass.run().to_owned(), is_owed: true };
        engine.note_ruling(&principal, &judgement.ruling, judgement.stop_cause.as_deref())?;
        Ok(Self { pass, intent: Intent { pending, principal, judgement }, grant })
    }

    /// Returns the id of the intent's receipt, which names the run.
    pub fn run(&self) -> &str {
        self.pass.run()
    }

    /// Returns the judge's ruling. It is a hold if a person approved the action.
    pub fn ruling(&self) -> &Ruling {
        &self.intent.judgement.ruling
    }

    pub(crate) fn judgement(&self) -> &Judgement {
        &self.intent.judgement
    }

    /// Says whether the action may change files, so that beginning it takes a snapshot.
    pub fn needs_snapshot(&self) -> bool {
        self.pass.needs_snapshot()
    }

    /// Says whether the vault must be synced before the result is given out. Any other intent is on the disk before
    /// the action has an effect.
    pub fn awaits_sync(&self) -> bool {
        self.pass.awaits_sync()
    }

    /// Returns the grant that the gate spent.
    pub(crate) fn grant(&self) -> Option<&Grant> {
        self.grant.as_ref()
    }

    /// Takes the snapshot for work that the entrance will do itself. If that fails, the work must not be done, and
    /// the failure is recorded as the outcome.
    pub fn begin(self, vault: &mut Vault, context: &ProjectContext) -> Result<Running, EngineError> {
        let Self { pass, mut intent, .. } = self;
        let begun = intent.pending.engine.executor(context, &RunOptions::default()).begin_work(pass);
        match begun {
            Ok(work) => Ok(Running { work, intent }),
            Err(report) => {
                intent.pending.record(vault, &report.outcome)?;
                Err(EngineError::Unsent(report.outcome.ending))
            }
        }
    }

    /// Has the executor carry the action out, and records the outcome.
    pub(crate) fn execute(
        self,
        vault: &mut Vault,
        context: &ProjectContext,
        options: &RunOptions<'_>,
        given: Given,
    ) -> Result<Completed, EngineError> {
        let Self { pass, mut intent, .. } = self;
        let engine = intent.pending.engine.clone();
        let operation = pass.action().operation.clone();
        let mut executor = engine.executor(context, options);
        let command = engine.running_command(context, &intent.principal, &operation, options.on_hold);
        executor.egress_authorizer = Some(command.egress_authorizer(&operation));
        executor.running_command = Some(command);
        let used_up = given.opened.once.clone();
        executor.given = given;
        let is_command = matches!(operation, Operation::Shell { .. } | Operation::Program { .. });
        let authorizer =
            is_command.then(|| engine.service_authorizer(context, (&intent.principal, &operation), &used_up));
        executor.service_authorizer.set(authorizer);
        let mut report = executor.run(pass, |report| intent.pending.record(vault, &report.outcome).map(|()| report))?;
        if matches!(report.outcome.ending, Ending::Failed(_)) {
            // The tier that was remembered may no longer work.
            engine.sandbox.forget();
        }
        if is_command && let Some(session) = &intent.principal.session {
            let printed = Printed { output: &report.captured, effects: &intent.judgement.ruling.effects };
            engine.keep_output(context, session, &intent.pending.run, printed);
        }
        if is_command {
            let asked = engine.ask_about_refusals(
                context,
                (&intent.principal, &operation),
                &report.outcome,
                &report.captured,
                &used_up,
            );
            // The command has run, and its outcome must reach the caller whatever becomes of a ticket.
            report.refusals = asked.unwrap_or_else(|error| vec![format!("no ticket could be opened for it: {error}")]);
        }
        if operation.is_delegated() || options.streams != Streams::Captured {
            return intent.complete(context, &operation, report, None);
        }
        let mut reasons: Vec<String> =
            report.hidden_file_notes().chain(report.refused_writes.clone()).chain(report.refusals.clone()).collect();
        reasons.extend(report.captured.refused_hosts.iter().map(|(host, reason)| format!("{host}: {reason}")));
        for reason in reasons {
            report.captured.stderr.push_str(&format!("\naforge: refused: {reason}\n"));
        }
        for note in &report.notes {
            report.captured.stderr.push_str(&format!("\naforge: note: {note}\n"));
        }
        let text = format!("{}\n\n{}", report.captured.stdout, report.captured.stderr);
        let shown = Shown { source: output_of(&operation), text, content: Vec::new() };
        intent.complete(context, &operation, report, Some(shown))
    }
}

impl Running {
    /// Returns the id of the intent's receipt, which names the run.
    pub fn run(&self) -> &str {
        self.work.pass.run()
    }

    /// Returns what must be masked in the result of this work.
    pub fn secrets(&self, context: &ProjectContext) -> aforge_core::Secrets {
        context.secrets_masked_for(self.work.pass.effects())
    }

    /// Returns the hosts that the grant lets this work reach.
    pub fn network(&self) -> &Network {
        &self.work.pass.rights().network
    }

    /// Finds out what the work changed, records the outcome, and marks the caller's session with what it is shown.
    pub fn finish(
        self,
        vault: &mut Vault,
        context: &ProjectContext,
        result: WorkResult,
    ) -> Result<Completed, EngineError> {
        let Self { work, mut intent } = self;
        let operation = work.pass.action().operation.clone();
        let outcome = Outcome { stdout: result.output, tokens: result.tokens, ..Outcome::new(result.ending) };
        let report = intent.pending.engine.executor(context, &RunOptions::default()).finish_work(work, outcome);
        intent.pending.record(vault, &report.outcome)?;
        intent.complete(context, &operation, report, result.shown)
    }
}

impl WorkResult {
    /// Returns the result of work that gives its caller no text.
    pub fn silent(ending: Ending) -> Self {
        Self { ending, output: None, tokens: None, shown: None }
    }
}

impl Intent {
    /// Marks the caller's session. This is the only place that makes a [`Completed`].
    fn complete(
        self,
        context: &ProjectContext,
        operation: &Operation,
        report: RunReport,
        shown: Option<Shown>,
    ) -> Result<Completed, EngineError> {
        let engine = &self.pending.engine;
        let fate = if report.outcome.exit == 0 { Fate::Succeeded } else { Fate::Failed };
        engine.note_fate(&self.principal, operation, &self.judgement.ruling, fate)?;
        match (operation, &shown) {
            (Operation::Call(call), Some(shown)) => {
                engine.note_reading(&self.principal, &call.server, &shown.content)?
            }
            _ => engine.note_effects(context, &self.principal, &self.judgement.ruling.effects)?,
        }
        let injection_signs = match &shown {
            Some(shown) => engine.scan_for_injection(&self.principal, &shown.source, &shown.text)?,
            None => Vec::new(),
        };
        Ok(Completed { run: self.pending.run.clone(), judgement: self.judgement, report, injection_signs })
    }
}

impl PendingOutcome {
    fn record(&mut self, vault: &mut Vault, outcome: &Outcome) -> Result<(), EngineError> {
        // The real outcome is known, so even if it cannot be recorded, "abandoned" would be untrue.
        self.is_owed = false;
        tracing::debug!(run = self.run, ending = outcome.ending.name(), exit = outcome.exit, "completed");
        record_outcome(vault, Event::Outcome { run: self.run.clone(), outcome: outcome.clone() }, outcome.exit)
    }
}

impl Drop for PendingOutcome {
    fn drop(&mut self) {
        if !self.is_owed {
            return;
        }
        tracing::warn!(run = self.run, "an action was abandoned");
        let event =
            Event::Outcome { run: self.run.clone(), outcome: Outcome::new(Ending::Failed(ABANDONED.to_owned())) };
        if let Err(error) = self.engine.vault().and_then(|mut vault| Ok(vault.record(event)?)) {
            tracing::error!(run = self.run, %error, "an abandoned action could not be recorded");
        }
    }
}

impl Engine {
    /// Stays with the job that a run left behind until that has ended, and records how it ended.
    pub fn supervise_job(
        &self,
        context: &ProjectContext,
        run: &str,
        job: LiveJob,
        streams: Streams,
    ) -> Result<(), EngineError> {
        self.executor(context, &RunOptions { streams, ..RunOptions::default() }).keep(job, |report| {
            let exit = report.outcome.exit;
            record_outcome(&mut self.vault()?, Event::JobEnded { run: run.to_owned(), outcome: report.outcome }, exit)
        })
    }

    /// Sets up the executor with this context's settings.
    pub(crate) fn executor<'a>(&'a self, context: &'a ProjectContext, options: &RunOptions<'a>) -> Executor<'a> {
        let settings = &context.policy.settings;
        Executor {
            engine: self,
            context,
            edits: options.edits,
            running_command: None,
            host_env: &context.host_env,
            snapshots: &self.snapshots,
            retention: Retention { days: settings.snapshot_days, mib: settings.snapshot_mib },
            halt: &self.halt,
            streams: options.streams,
            timeout: options.timeout,
            on_progress: options.on_progress,
            jobs: &self.jobs,
            egress_authorizer: None,
            service_authorizer: Cell::default(),
            cancellation: options.cancellation,
            connection: options.connection,
            variables: options.variables,
            given: Given::default(),
        }
    }
}

/// Names a command's output as the source of what a caller has read.
pub(crate) fn output_of(operation: &Operation) -> String {
    match operation {
        Operation::Code { .. } => "the output of a script".to_owned(),
        Operation::Order(order) => format!("the output of `{}`", order.script),
        command => format!("the output of `{}`", command.command_line()),
    }
}

/// The intent is already on the disk, so the outcome need not wait for a sync of its own.
fn record_outcome(vault: &mut Vault, event: Event, exit: u8) -> Result<(), EngineError> {
    let started = Instant::now();
    let mut recorded = vault.record_with(Durability::WithNextWrite, event.clone());
    while recorded.as_ref().is_err_and(VaultError::is_passing) && started.elapsed() < RESTART_TIMEOUT {
        std::thread::sleep(RETRY_INTERVAL);
        recorded = vault.record_once(event.clone());
    }
    match recorded {
        Ok(_) => Ok(()),
        Err(source) => Err(EngineError::Unrecorded { exit, source }),
    }
}
