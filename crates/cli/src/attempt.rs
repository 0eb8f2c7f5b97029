//! The loop of trying, being held and trying again that `run`, `shell` and `wrap` share.

use std::path::Path;
use std::time::Duration;

use aforge_core::{Decision, Ending};
use aforge_engine::{
    Engine, MayBeHeld, ProjectContext, Refusal, Reply, Request, Retried, RunOptions, Waited, retry_while_held,
};
use aforge_integrations::Notifier;
use aforge_sandbox::{JobDaemon, Side, Streams};
use aforge_vault::{Ticket, TicketStatus};

use crate::error::CliError;
use crate::report::report;
use crate::terminal::{BAD, CAUTION, counted, progress_bar, tell, tell_styled};
use crate::{explain, team};

/// A command from the command line, which may take several tries if it is held.
pub(crate) struct Attempt<'a> {
    pub cwd: &'a Path,
    /// Makes the request. It is called for each try, since the files and the policy may have changed.
    pub build: &'a dyn Fn(&ProjectContext) -> Request,
    pub streams: Streams,
    pub timeout: Option<Duration>,
    /// The label of the workers to run it on.
    pub on: Option<&'a str>,
}

pub(crate) struct Ended {
    pub status: u8,
    pub has_run: bool,
    pub run_with_changes: Option<String>,
}

/// One try: the context that it was made in, and how it ended unless it was refused.
struct Try {
    context: ProjectContext,
    result: Result<Ended, Refusal>,
}

/// Tells the person of a hold that has a ticket, and waits for an answer if there can be one.
type OnHold<'a> = &'a mut dyn FnMut(&ProjectContext, &Refusal) -> Result<Waited, CliError>;

impl MayBeHeld for Try {
    fn holding_tickets(&self) -> Vec<String> {
        self.result.holding_tickets()
    }
}

impl Ended {
    pub(crate) fn ran(status: u8) -> Self {
        Self { status, has_run: true, run_with_changes: None }
    }
}

impl Attempt<'_> {
    pub(crate) fn carry_out(&self, engine: &Engine, on_hold: OnHold<'_>) -> Result<Ended, CliError> {
        let sender = self.on.map(|_| team::Sender::new(engine)).transpose()?;
        let mut is_first_hold = true;
        let Retried { result: Try { context, result }, waited } = retry_while_held(
            || {
                let context = engine.context(self.cwd)?;
                let result = self.try_once(engine, &context, sender.as_ref())?;
                Ok::<_, CliError>(Try { context, result })
            },
            |held| {
                let Err(refusal) = &held.result else { return Ok(Waited::Unanswered) };
                if std::mem::take(&mut is_first_hold) && is_already_answered(engine, refusal)? {
                    return Ok(Waited::Answered);
                }
                if let Err(error) = Notifier::new(engine, false) {
                    tell(CAUTION, "note", &format!("no channel was told: {error}"));
                }
                on_hold(&held.context, refusal)
            },
        )?;
        let refusal = match result {
            Ok(ended) => return Ok(ended),
            Err(refusal) => refusal,
        };
        if waited.is_none() {
            tell_styled(&format!("aforge: {}", refused(&context, &refusal, false)));
        }
        let decision = if waited == Some(Waited::Expired) { Decision::Deny } else { refusal.ruling.decision };
        Ok(Ended { status: explain::exit_status(decision), has_run: false, run_with_changes: None })
    }

    fn try_once(
        &self,
        engine: &Engine,
        context: &ProjectContext,
        sender: Option<&team::Sender>,
    ) -> Result<Result<Ended, Refusal>, CliError> {
        let request = (self.build)(context);
        if let Some((label, sender)) = self.on.zip(sender) {
            let order = engine.order_for(context, request, label, self.timeout)?;
            return Ok(sender.send(engine, context, &order, label)?.map(Ended::ran));
        }
        let neighbour = engine.neighbour_for(context, &request)?;
        let context = neighbour.as_ref().unwrap_or(context);
        let progress = progress_bar();
        let options = RunOptions {
            streams: self.streams,
            timeout: self.timeout,
            on_progress: &progress,
            on_hold: tell_of_hold,
            ..RunOptions::default()
        };
        if self.streams == Streams::Inherited && context.may_detach(request.action()) {
            // A hold must be found before the process splits, since only this side can wait for a person.
            if let Some(refusal) = engine.preflight(context, &request)? {
                return Ok(Err(refusal));
            }
            return with_job_daemon(engine, context, request, RunOptions { streams: Streams::Detachable, ..options })
                .map(Ok);
        }
        let completed = match engine.execute(context, request, &options)? {
            Reply::Completed(completed) => completed,
            Reply::Refused(refusal) => return Ok(Err(refusal)),
        };
        report(context, &completed.run, &completed.judgement, &completed.report);
        let outcome = &completed.report.outcome;
        let run_with_changes = (!outcome.changes_in_words().is_empty()).then(|| completed.run.clone());
        Ok(Ok(Ended { run_with_changes, ..Ended::ran(outcome.exit) }))
    }
}

/// A webhook can answer a ticket in its reply to the notice.
fn is_already_answered(engine: &Engine, refusal: &Refusal) -> Result<bool, CliError> {
    let Some(raised) = refusal.holding_ticket() else { return Ok(false) };
    Ok(engine.vault()?.ticket(&raised.id)?.is_some_and(|now| now.status != raised.status))
}

/// Runs the command in a second process, which stays on if the command leaves a job.
fn with_job_daemon(
    engine: &Engine,
    context: &ProjectContext,
    request: Request,
    options: RunOptions<'_>,
) -> Result<Ended, CliError> {
    let daemon = match JobDaemon::split() {
        Ok(Side::Front(status)) => return Ok(Ended::ran(status)),
        Ok(Side::JobDaemon(daemon)) => daemon,
        Err(error) => {
            return Err(CliError::Other(format!("could not start the process that stays with the job: {error}")));
        }
    };
    let mut left = None;
    let status = match engine.execute(context, request, &options) {
        Ok(Reply::Completed(mut completed)) => {
            report(context, &completed.run, &completed.judgement, &completed.report);
            left = completed.report.job.take().map(|job| (completed.run.clone(), job));
            completed.report.outcome.exit
        }
        Ok(Reply::Refused(refusal)) => {
            tell_styled(&format!("aforge: {}", refused(context, &refusal, false)));
            explain::exit_status(refusal.ruling.decision)
        }
        Err(error) => {
            tell(BAD, "failed", &error.to_string());
            Ending::FAILURE_STATUS
        }
    };
    if daemon.release(status).is_ok()
        && let Some((run, job)) = left
        && engine.supervise_job(context, &run, job, Streams::Quiet).is_err()
    {
        std::process::exit(1)
    }
    std::process::exit(0)
}

fn tell_of_hold(ticket: &Ticket, timeout: Duration) {
    let (reason, wait) = (&ticket.request.ruling.reason, counted(timeout.as_secs(), "second"));
    tell(CAUTION, "held", &format!("{reason}; the command waits {wait} for `aforge approve {}`", ticket.id));
}

pub(crate) fn new_session(kind: &str) -> String {
    format!("{kind}-{:x}", jiff::Timestamp::now().as_microsecond())
}

pub(crate) fn refused(context: &ProjectContext, refusal: &Refusal, waits: bool) -> String {
    let mut text = explain::briefly(&refusal.ruling);
    let next = match (&refusal.ticket, refusal.ruling.decision) {
        (Some(ticket), Decision::Hold) => {
            let then = match waits {
                true => "this waits for the answer",
                false if ticket.gives_variables() => "then the project's code gets it from now on",
                false => "then the same command runs once",
            };
            format!("nothing has run; a person can run `aforge approve {}`, and {then}", ticket.id)
        }
        (None, Decision::Deny) => "nothing has run, and no approval can allow it".to_owned(),
        _ => "nothing has run".to_owned(),
    };
    if refusal.ruling.decision == Decision::Hold {
        explain::ignored_settings(context.ignored_settings())
            .into_iter()
            .for_each(|note| explain::detail(&mut text, "note", &note));
    }
    if refusal.ticket.as_ref().is_some_and(|ticket| ticket.needs_two && ticket.status == TicketStatus::Open) {
        explain::detail(&mut text, "needs", "two different approvers");
    }
    explain::detail(&mut text, "next", &next);
    text
}
