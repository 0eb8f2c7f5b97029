//! `aforge run`, and the loop of trying, being held and trying again that `shell` and `wrap` share with it.

use std::path::Path;
use std::time::{Duration, Instant};

use aforge_core::{Action, Decision, Ending, FileChanges};
use aforge_engine::{Engine, EngineError, Performed, ProjectContext, Refusal, RunOptions, Waited};
use aforge_integrations::{Agent, Notifier};
use aforge_sandbox::{JobDaemon, Side, Streams};
use aforge_vault::{Ticket, TicketStatus};

use crate::arguments::Run;
use crate::report::report;
use crate::terminal::{BAD, CAUTION, counted, progress_bar, tell, tell_styled};
use crate::{CliError, Status, check, explain, team};

pub(crate) struct Attempt<'a> {
    pub cwd: &'a Path,
    pub actor: &'a str,
    pub build: &'a dyn Fn(&ProjectContext) -> Action,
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

/// Tells of a refusal, and says whether to try again.
type OnRefusal<'a> = &'a mut dyn FnMut(&ProjectContext, &Refusal) -> Result<bool, CliError>;

pub(crate) fn run(engine: &Engine, arguments: &Run) -> Status {
    let proposed = &arguments.proposed;
    proposed.refuse_forgotten_flag()?;
    if arguments.dry_run {
        return check::check_one(engine, proposed, false, false);
    }
    let build = |context: &ProjectContext| proposed.action(context, proposed.operation());
    let attempt = Attempt {
        cwd: &proposed.folder.cwd,
        actor: &proposed.actor,
        build: &build,
        streams: Streams::Inherited,
        timeout: arguments.timeout,
        on: arguments.on.as_deref(),
    };
    let (mut waited, mut began) = (None, None);
    let ended = attempt.carry_out(engine, &mut |context, refusal| {
        // A ticket that has gone stale is replaced, and the wait goes on for the new one.
        let spent = began.get_or_insert_with(Instant::now).elapsed();
        let timeout = arguments.wait.and_then(|wait| wait.checked_sub(spent).or(waited.is_none().then_some(wait)));
        tell_styled(&format!("aforge: {}", refused(context, refusal, timeout.is_some())));
        let waiting = refusal.ticket.as_ref().filter(|_| refusal.ruling.decision == Decision::Hold).zip(timeout);
        waited = waiting.map(|(ticket, timeout)| engine.wait_for(ticket, timeout)).transpose()?;
        match waited {
            Some(Waited::Unanswered) if engine.is_halted() => tell(CAUTION, "held", "a person ran `aforge halt`"),
            Some(Waited::Unanswered) => {
                tell(CAUTION, "held", "nobody answered in time; run the same command again once it is approved")
            }
            Some(Waited::Expired) => tell(BAD, "denied", "the ticket expired with no answer; nothing has run"),
            _ => {}
        }
        Ok(waited == Some(Waited::Answered))
    });
    match (ended, proposed.actor.parse::<Agent>()) {
        (Err(CliError::Engine(error @ (EngineError::State { .. } | EngineError::Vault(_)))), Ok(agent)) => {
            Err(CliError::Other(format!(
                "{error}. If {agent}'s own sandbox is the cause, a person can turn it off, or run `aforge install {agent} --exempt`"
            )))
        }
        (Ok(_), _) if waited == Some(Waited::Expired) => Ok(explain::exit_status(Decision::Deny)),
        (ended, _) => Ok(ended?.status),
    }
}

impl Attempt<'_> {
    pub(crate) fn carry_out(&self, engine: &Engine, on_refusal: OnRefusal<'_>) -> Result<Ended, CliError> {
        let progress = progress_bar();
        let options = RunOptions {
            streams: self.streams,
            timeout: self.timeout,
            on_progress: &progress,
            on_hold: tell_of_hold,
            ..RunOptions::QUIET
        };
        let (mut is_first, sender) = (true, self.on.map(|_| team::Sender::new(engine)).transpose()?);
        loop {
            // After a wait everything is looked at afresh, since the files and the policy may have changed.
            let context = engine.context_for(self.cwd, self.actor)?;
            let action = (self.build)(&context);
            let refusal = if let Some((label, sender)) = self.on.zip(sender.as_ref()) {
                match team::run_on((engine, sender), &context, action, (label, self.timeout))? {
                    Ok(status) => return Ok(Ended { status, has_run: true, run_with_changes: None }),
                    Err(refusal) => refusal,
                }
            } else if self.streams == Streams::Inherited && context.may_detach(&action) {
                match engine.screen(&context, action.clone())? {
                    Some(refusal) => refusal,
                    None => {
                        return with_job_daemon(
                            engine,
                            &context,
                            action,
                            RunOptions { streams: Streams::Detachable, ..options },
                        );
                    }
                }
            } else {
                match engine.perform(&context, action, &options)? {
                    Performed::Refused(refusal) => refusal,
                    Performed::Ran { run, judgement, ran } => {
                        report(&context, &run, &judgement, &ran);
                        let run_with_changes = (ran.outcome.changes != FileChanges::default()).then_some(run);
                        return Ok(Ended { status: ran.outcome.exit, has_run: true, run_with_changes });
                    }
                }
            };
            if let Some(raised) = refusal.ticket.as_ref().filter(|ticket| ticket.status == TicketStatus::Open) {
                // A webhook can answer in its reply.
                let is_answered = engine.vault()?.ticket(&raised.id)?.is_some_and(|now| now.status != raised.status);
                if std::mem::take(&mut is_first) && is_answered {
                    continue;
                }
                if let Err(error) = Notifier::new(engine, false) {
                    tell(CAUTION, "note", &format!("no channel was told: {error}"));
                }
            }
            if !on_refusal(&context, &refusal)? {
                let status = explain::exit_status(refusal.ruling.decision);
                return Ok(Ended { status, has_run: false, run_with_changes: None });
            }
        }
    }
}

/// Runs the command in a second process, which stays on if the command leaves a job.
fn with_job_daemon(
    engine: &Engine,
    context: &ProjectContext,
    action: Action,
    options: RunOptions<'_>,
) -> Result<Ended, CliError> {
    let daemon = match JobDaemon::split()
        .map_err(|error| CliError::Other(format!("could not start the job's keeper: {error}")))?
    {
        Side::Front(status) => return Ok(Ended { status, has_run: true, run_with_changes: None }),
        Side::JobDaemon(daemon) => daemon,
    };
    let (status, job) = match engine.perform(context, action, &options) {
        Ok(Performed::Ran { run, judgement, mut ran }) => {
            report(context, &run, &judgement, &ran);
            (ran.outcome.exit, ran.job.take().map(|job| (run, job)))
        }
        Ok(Performed::Refused(refusal)) => {
            tell_styled(&format!("aforge: {}", refused(context, &refusal, false)));
            (explain::exit_status(refusal.ruling.decision), None)
        }
        Err(error) => {
            tell(BAD, "failed", &error.to_string());
            (Ending::FAILURE_STATUS, None)
        }
    };
    let is_released = daemon.release(status).is_ok();
    let kept = job.filter(|_| is_released).map(|(run, job)| engine.keep(context, &run, job, Streams::Quiet));
    std::process::exit(matches!(kept, Some(Err(_))).into())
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
            let then = if waits { "this waits for the answer" } else { "then the same command runs once" };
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
