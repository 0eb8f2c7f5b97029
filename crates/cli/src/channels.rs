//! `aforge channels`, and what a long-lived aforge does for the channels and the witnesses.

use std::time::Duration;

use aforge_forge::{Courier, Forge, ForgeError, KnownWitness};
use clap::Subcommand;

use crate::check::write_json;
use crate::terminal::{BAD, CAUTION, GOOD, counted, plain, say, tell};
use crate::{Failure, Status};

const WITNESSING_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Subcommand)]
pub(crate) enum Action {
    /// Print the secret with which a receiver checks the webhook's signatures
    Secret,
}

pub(crate) fn channels(forge: &Forge, action: Option<&Action>, json: bool) -> Status {
    if action.is_some() {
        return say(&forge.webhook_secret()?);
    }
    let states = Courier::new(forge, true)?.states()?;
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
pub(crate) fn start(forge: &Forge) -> Result<(), Failure> {
    start_quietly(forge, true)
        .map(|names| names.iter().for_each(|name| tell(GOOD, "asking", &format!("tickets also go to {name}"))))
}

pub(crate) fn start_quietly(forge: &Forge, is_asked_for: bool) -> Result<Vec<String>, Failure> {
    let (courier, witnesses) =
        match Courier::new(forge, is_asked_for).and_then(|courier| Ok((courier, forge.witnesses()?))) {
            // Every action says what is wrong with the policy, and it can be mended without a restart.
            Err(ForgeError::Policy(_)) => return Ok(Vec::new()),
            started => started?,
        };
    let names = courier.names();
    courier.start()?;
    for witness in witnesses {
        let forge = forge.clone();
        std::thread::Builder::new().spawn(move || keep_witnessed(&forge, &witness))?;
    }
    Ok(names)
}

fn keep_witnessed(forge: &Forge, witness: &KnownWitness) {
    let mut cosigned = None;
    loop {
        let mut offer = || {
            let mut vault = forge.vault()?;
            let mut head = vault.checkpoint(None)?;
            let note = head.to_string();
            if cosigned.as_ref() != Some(&note) {
                match witness.cosign(&mut vault, &mut head) {
                    Ok(()) => cosigned = Some(note),
                    Err(refusal) if refusal.shows_tampering() => tell(BAD, "alarm", &refusal.to_string()),
                    Err(refusal) => tell(CAUTION, "not witnessed", &refusal.to_string()),
                }
            }
            Ok::<_, Failure>(())
        };
        offer().unwrap_or_else(|failure| tell(CAUTION, "not witnessed", &failure.to_string()));
        std::thread::sleep(WITNESSING_INTERVAL);
    }
}
