//! `aforge channels`, and what a long-lived aforge does for the channels and the witnesses.

use std::time::Duration;

use aforge_engine::{Engine, EngineError, KnownWitness};
use aforge_integrations::Notifier;
use clap::Subcommand;

use crate::error::{CliError, Status};
use crate::output::write_json;
use crate::terminal::{BAD, CAUTION, GOOD, counted, plain, say, tell};

const WITNESSING_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Subcommand)]
pub(crate) enum Action {
    /// Print the secret with which a receiver checks the webhook's signatures
    Secret,
    /// Send what is due, in the background
    #[command(hide = true)]
    Deliver,
}

pub(crate) fn channels(engine: &Engine, action: Option<&Action>, json: bool) -> Status {
    match action {
        Some(Action::Secret) => return say(&aforge_integrations::webhook_secret(engine)?),
        Some(Action::Deliver) => return Ok(aforge_integrations::deliver_slowly(engine).map(|()| 0)?),
        None => {}
    }
    let states = Notifier::new(engine, true)?.states()?;
    if states.is_empty() && !json {
        return say(
            "Tickets are shown only here and in the cockpit. AFORGE_WEBHOOK_URL, or [channels] in aforge.toml, adds more.",
        );
    }
    for state in &states {
        match (json, &state.error) {
            (true, _) => write_json(&mut std::io::stdout().lock(), state).map(|()| 0)?,
            (_, None) => {
                say(&format!("{GOOD}ok:{GOOD:#} {}, with {} to send", state.channel, counted(state.waiting, "notice")))?
            }
            (_, Some(error)) => say(&format!(
                "{BAD}failing:{BAD:#} {}, with {} to send: {}",
                state.channel,
                counted(state.waiting, "notice"),
                plain(error)
            ))?,
        };
    }
    Ok(states.iter().any(|state| state.error.is_some()).into())
}

/// Carries tickets to the channels, and checkpoints to the witnesses, until the process ends.
pub(crate) fn start(engine: &Engine) -> Result<(), CliError> {
    start_quietly(engine, true)
        .map(|names| names.iter().for_each(|name| tell(GOOD, "asking", &format!("tickets also go to {name}"))))
}

pub(crate) fn start_quietly(engine: &Engine, is_asked_for: bool) -> Result<Vec<String>, CliError> {
    let (notifier, witnesses) =
        match Notifier::new(engine, is_asked_for).and_then(|notifier| Ok((notifier, engine.witnesses()?))) {
            // Every action says what is wrong with the policy, and it can be mended without a restart.
            Err(EngineError::Policy(_)) => return Ok(Vec::new()),
            started => started?,
        };
    let names = notifier.names();
    notifier.start()?;
    for witness in witnesses {
        let engine = engine.clone();
        std::thread::Builder::new().spawn(move || keep_witnessed(&engine, &witness))?;
    }
    Ok(names)
}

fn keep_witnessed(engine: &Engine, witness: &KnownWitness) {
    let mut cosigned = None;
    loop {
        let mut offer = || {
            let mut vault = engine.vault()?;
            let mut head = vault.checkpoint(None)?;
            let note = head.to_string();
            if cosigned.as_ref() != Some(&note) {
                match witness.cosign(&mut vault, &mut head) {
                    Ok(()) => cosigned = Some(note),
                    Err(refusal) if refusal.shows_tampering() => tell(BAD, "alarm", &refusal.to_string()),
                    Err(refusal) => tell(CAUTION, "not witnessed", &refusal.to_string()),
                }
            }
            Ok::<_, CliError>(())
        };
        offer().unwrap_or_else(|failure| tell(CAUTION, "not witnessed", &failure.to_string()));
        std::thread::sleep(WITNESSING_INTERVAL);
    }
}
