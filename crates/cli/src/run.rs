//! `aforge run`.

use aforge_engine::{Engine, EngineError, TimedWait, Waited};
use aforge_integrations::Agent;
use aforge_sandbox::Streams;

use crate::arguments::proposed::Run;
use crate::attempt::{Attempt, refused};
use crate::check;
use crate::error::{CliError, Status};
use crate::terminal::{BAD, CAUTION, tell, tell_styled};

pub(crate) fn run(engine: &Engine, arguments: &Run) -> Status {
    let proposed = &arguments.proposed;
    proposed.refuse_forgotten_flag()?;
    if arguments.dry_run {
        return check::check_one(engine, proposed, false, false);
    }
    if arguments.check_hook
        && let Ok(agent) = proposed.actor.parse::<Agent>()
        && let Some(command) =
            agent.command_to_update(&engine.folders.home, engine.context(&proposed.folder.cwd)?.project())
    {
        tell(CAUTION, "note", &crate::hook::update_notice(&command));
    }
    let attempt = Attempt {
        cwd: &proposed.folder.cwd,
        build: &|context| proposed.request(proposed.principal(), context, proposed.operation()),
        streams: Streams::Inherited,
        timeout: arguments.timeout,
        on: arguments.on.as_deref(),
    };
    let mut wait = arguments.wait.map(|timeout| TimedWait::new(engine, timeout));
    let ended = attempt.carry_out(engine, &mut |context, refusal| {
        tell_styled(&format!("aforge: {}", refused(context, refusal, wait.is_some())));
        let Some(wait) = &mut wait else { return Ok(Waited::Unanswered) };
        let waited = wait.wait(refusal, &|| false)?;
        match waited {
            Waited::Unanswered if engine.is_halted() => tell(CAUTION, "held", "a person ran `aforge halt`"),
            Waited::Unanswered => {
                tell(CAUTION, "held", "nobody answered in time; run the same command again once it is approved")
            }
            Waited::Expired => tell(BAD, "denied", "the ticket expired with no answer; nothing has run"),
            Waited::Answered => {}
        }
        Ok(waited)
    });
    match (ended, proposed.actor.parse::<Agent>()) {
        (Err(CliError::Engine(error @ (EngineError::State { .. } | EngineError::Vault(_)))), Ok(agent)) => {
            Err(CliError::Other(format!(
                "{error}. If {agent}'s own sandbox is the cause, a person can turn it off, or run `aforge install {agent} --exempt`"
            )))
        }
        (ended, _) => Ok(ended?.status),
    }
}
