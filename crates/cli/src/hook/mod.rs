//! `aforge hook AGENT`: answers an agent's question about one tool call, before or after it is carried out.
//!
//! Agents go ahead when a hook crashes, hangs or prints nonsense. So every failure here denies the call or withholds its
//! result, and a second thread keeps the deadline.

mod after;
mod before;

use std::io::{Read, Write};
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};

use aforge_core::{Actor, mask_secrets, start_of};
use aforge_engine::{Engine, Principal};
use aforge_integrations::{Agent, AgentCall, AgentPrompt, Moment, Reply};
use aforge_sandbox::exit_at_once;
use aforge_vault::{Ticket, TicketStatus};

pub(crate) use self::before::update_notice;
use crate::arguments::common::agent;
use crate::error::{CliError, Status};

/// Every agent blocks the call on this status.
pub(crate) const BLOCKING_STATUS: u8 = 2;
/// A result can hold an image or a whole PDF.
const MAX_PAYLOAD_MIB: u64 = 32;
/// With the default wait for a person, this stays under the shortest time-out that any agent has by default.
const DECIDING_TIME: Duration = Duration::from_secs(9);
const SNAPSHOT_TIME: Duration = Duration::from_secs(500);

#[derive(clap::Parser)]
pub(crate) struct HookArguments {
    #[arg(value_parser = agent)]
    agent: Agent,
    /// The call has been carried out
    #[arg(long, group = "moment")]
    after: bool,
    /// The results of several calls are about to go to the model
    #[arg(long, group = "moment")]
    batch: bool,
    /// The user has sent a prompt
    #[arg(long, group = "moment")]
    prompt: bool,
}

/// One call, and the clock that its answer must beat.
struct Hook<'a> {
    engine: &'a Engine,
    call: &'a AgentCall<'a>,
    clock: &'a Sender<Duration>,
}

pub(crate) fn hook(engine: &Engine, arguments: &HookArguments) -> Status {
    let &HookArguments { agent, after, batch, prompt } = arguments;
    let given = [(after, Moment::After), (batch, Moment::Batch), (prompt, Moment::Prompt)];
    let moment = given.into_iter().find(|(is_given, _)| *is_given).map_or(Moment::Before, |(_, moment)| moment);
    let (clock, extensions) = mpsc::channel();
    std::thread::Builder::new().spawn(move || {
        let mut deadline = Instant::now() + DECIDING_TIME;
        while let Ok(more) = extensions.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
            deadline += more;
        }
        exit_with(failure(agent, moment, "it could not decide in time; try again, or run `aforge doctor`"))
    })?;
    let answer = answer(engine, agent, moment, &clock);
    exit_with(answer.unwrap_or_else(|error| failure(agent, moment, &error.to_string())))
}

/// Prints the answer, which is JSON. With none, the hook has no opinion.
///
/// The output stays locked until the process has gone, so that only one thread ever answers.
fn exit_with(answer: Option<String>) -> ! {
    let mut out = std::io::stdout().lock();
    let written = answer.map_or(Ok(()), |answer| writeln!(out, "{}", aforge_core::plain_json(answer)));
    exit_at_once(if written.is_ok() { 0 } else { BLOCKING_STATUS })
}

fn answer(engine: &Engine, agent: Agent, moment: Moment, clock: &Sender<Duration>) -> Result<Option<String>, CliError> {
    let mut payload = Vec::new();
    let read = std::io::stdin().take((MAX_PAYLOAD_MIB << 20) + 1).read_to_end(&mut payload);
    if read.map_err(|error| CliError::Other(format!("the call could not be read: {error}")))? as u64
        > MAX_PAYLOAD_MIB << 20
    {
        return Err(CliError::Other(format!("the call is larger than the limit of {MAX_PAYLOAD_MIB} MiB")));
    }
    if moment == Moment::Prompt {
        return keep_prompt(engine, agent, &payload);
    }
    if moment == Moment::Batch {
        for call in &AgentCall::in_batch(&payload).map_err(CliError::Other)? {
            if let Some(stop) = (Hook { engine, call, clock }).stop_if_unmasked()? {
                return Ok(Some(stop));
            }
        }
        return Ok(None);
    }
    let call = AgentCall::parse(agent, &payload).map_err(CliError::Other)?;
    if moment == Moment::After {
        return Hook { engine, call: &call, clock }.look_at_result();
    }
    let call = call.without_result();
    drop(payload);
    // The call may be another agent's, which runs this one's hooks too.
    let answer = Hook { engine, call: &call, clock }.decide();
    Ok(answer.unwrap_or_else(|error| failure(call.agent, moment, &error.to_string())))
}

/// Most agents add whatever this hook prints to the prompt, and Cursor wants to be told to go on.
fn keep_prompt(engine: &Engine, agent: Agent, payload: &[u8]) -> Result<Option<String>, CliError> {
    let prompt: AgentPrompt = serde_json::from_slice(payload).map_err(|error| CliError::Other(error.to_string()))?;
    if let (Some(session), Some(folder)) = (prompt.session(), prompt.folder()) {
        engine.begin_turn(&engine.context(folder)?, session, &prompt.prompt)?;
    }
    Ok((agent == Agent::Cursor).then(|| r#"{"continue":true}"#.to_owned()))
}

fn failure(agent: Agent, moment: Moment, cause: &str) -> Option<String> {
    let denial = Reply::Deny(format!("aforge failed, so this call is refused and nothing has run: {cause}"));
    match moment {
        Moment::Before => agent.reply(denial, None).map(|answer| answer.to_string()),
        Moment::After | Moment::Batch => Some(agent.withholding(cause).to_string()),
        Moment::Prompt => {
            tracing::warn!(cause, "the prompt could not be kept");
            None
        }
    }
}

impl Hook<'_> {
    /// The agent cannot call itself something else.
    fn principal(&self) -> Principal {
        Principal::local(Actor::named(self.call.agent.to_string()), self.call.session.clone())
    }

    /// Tells of the tickets that were answered after the agent had stopped waiting. `scripts` are this call's commands.
    fn late_answers(&self, scripts: &[String]) -> Option<String> {
        let answered = self.engine.take_late_answers(&self.principal());
        let is_retried = |ticket: &Ticket| scripts.iter().any(|script| mask_secrets(script) == ticket.request.command);
        let mut sentences = Vec::new();
        for ticket in answered.iter().filter(|ticket| !is_retried(ticket)) {
            let (id, command) = (&ticket.id, start_of(&ticket.request.command, 200));
            sentences.push(match ticket.status {
                TicketStatus::Denied => format!("aforge: a person has denied ticket {id}, for `{command}`. Do without it."),
                _ => format!(
                    "aforge: a person has approved ticket {id}, for `{command}`. If you still need that, make exactly the same call again."
                ),
            });
        }
        (!sentences.is_empty()).then(|| sentences.join("\n"))
    }

    /// Moves the deadline.
    fn needs(&self, more: Duration) {
        // If nobody listens, the deadline has passed and the process is ending.
        let _ = self.clock.send(more);
    }
}
