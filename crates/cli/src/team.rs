//! `aforge join`, `leave` and `worker`, and `aforge run --on`.

use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use aforge_core::{Ending, Order};
use aforge_engine::{Engine, EngineError, ProjectContext, Refusal, Request, read_text};
use aforge_fleet::{Bus, Done, SendControl, Sent, Worker};
use clap::Args;

use crate::arguments::common::Folder;
use crate::error::{CliError, Status};
use crate::terminal::{BAD, CAUTION, GOOD, plain, say, tell};

const INTERRUPTED_STATUS: u8 = 130;

#[derive(Args)]
pub(crate) struct Join {
    /// The addresses of the team's servers. With none, this shows the team that was joined
    #[arg(value_name = "URL")]
    urls: Vec<String>,
    /// From `aforge actors add NAME` on a server; - reads it from standard input
    #[arg(long, value_name = "KEY", env = "AFORGE_TOKEN", hide_env_values = true)]
    token: Option<String>,
    /// The authority that signed the servers' certificates, as PEM, if it is not a public one
    #[arg(long, value_name = "FILE")]
    ca: Option<PathBuf>,
}

#[derive(Args)]
pub(crate) struct Work {
    #[command(flatten)]
    folder: Folder,
    /// Take the orders with this label. It can be given more than once
    #[arg(long, required = true, value_delimiter = ',', value_parser = Order::label)]
    label: Vec<String>,
    /// How many to carry out at once
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=64))]
    parallel: u8,
}

pub(crate) fn join(engine: &Engine, Join { urls, token, ca }: Join) -> Status {
    if urls.is_empty() {
        return say(&standing(engine)?.ok_or(EngineError::NoTeam)?);
    }
    let missing = "give the key from `aforge actors add NAME` on the server, with --token or in AFORGE_TOKEN";
    let token = match token.ok_or(CliError::Other(missing.to_owned()))? {
        token if token == "-" => std::io::stdin().lines().next().transpose()?.unwrap_or_default(),
        token => token,
    };
    let member =
        engine.join(urls, token.trim_start_matches('\u{feff}'), ca.map(|file| read_text(&file)).transpose()?)?;
    let rest =
        "Its judge, policy, queue and ledger now apply here. The sandbox and the snapshots stay on this machine.";
    say(&format!("{}\n{rest}", standing(&member)?.unwrap_or_default()))
}

/// `None` outside a team.
pub(crate) fn standing(engine: &Engine) -> Result<Option<String>, EngineError> {
    Ok(engine.membership().zip(engine.band_in_team()?).map(|(member, band)| {
        format!(
            "{GOOD}joined:{GOOD:#} {}, as {} in the {band} band",
            plain(&member.urls.join(", ")),
            plain(&member.name)
        )
    }))
}

pub(crate) fn leave(engine: &Engine) -> Status {
    engine.membership().ok_or(EngineError::NoTeam)?;
    if !engine.leave()? {
        tell(CAUTION, "note", "the team's server could not record this");
    }
    say(&format!("{GOOD}left:{GOOD:#} this machine has its own judge, queue and ledger again"))
}

pub(crate) fn work(engine: &Engine, Work { folder, label: mut labels, parallel }: Work) -> Status {
    labels.sort();
    labels.dedup();
    let tell =
        |word: &str, text: &str| tell(if ["working", "ran"].contains(&word) { GOOD } else { CAUTION }, word, text);
    Worker { engine, folder: engine.context(&folder.cwd)?.cwd, labels, places: parallel, tell: &tell }.work()?;
    Ok(0)
}

pub(crate) struct Sender {
    bus: Bus,
    phase: Arc<Phase>,
}

#[derive(Default)]
struct Phase {
    is_sending: AtomicBool,
    is_cancelled: AtomicBool,
}

impl Sender {
    /// A first signal cancels the order that is out. Any other ends this process.
    pub(crate) fn new(engine: &Engine) -> Result<Self, CliError> {
        let sender = Self { bus: Bus::open(engine, false)?, phase: Arc::default() };
        let phase = sender.phase.clone();
        sender.bus.on_signal(move || {
            if phase.is_cancelled.swap(true, Ordering::Relaxed) || !phase.is_sending.load(Ordering::Relaxed) {
                std::process::exit(INTERRUPTED_STATUS.into());
            }
        })?;
        Ok(sender)
    }

    /// Sends an order, and returns the command's exit status unless it is refused.
    pub(crate) fn send(
        &self,
        engine: &Engine,
        context: &ProjectContext,
        order: &Request,
        label: &str,
    ) -> Result<Result<u8, Refusal>, CliError> {
        let control = SendControl {
            is_cancelled: &|| self.phase.is_cancelled.load(Ordering::Relaxed),
            on_idle: &|| tell(CAUTION, "waiting", &format!("no worker with the label {label} is free yet")),
        };
        self.phase.is_sending.store(true, Ordering::Relaxed);
        let sent = aforge_fleet::send(engine, &self.bus, context, order, control);
        self.phase.is_sending.store(false, Ordering::Relaxed);
        match sent? {
            Sent::Refused(refusal) => Ok(Err(refusal)),
            Sent::Cancelled => {
                tell(CAUTION, "cancelled", "no worker had begun it");
                Ok(Ok(INTERRUPTED_STATUS))
            }
            Sent::Done(done) => show(&done).map(Ok),
        }
    }
}

fn show(Done { worker, run, outcome, stdout: output, stderr, .. }: &Done) -> Status {
    std::io::stdout().write_all(output.as_bytes()).and_then(|()| std::io::stdout().flush())?;
    std::io::stderr().write_all(stderr.as_bytes())?;
    let printed: u64 = [&outcome.stdout, &outcome.stderr].into_iter().flatten().map(|stream| stream.bytes).sum();
    if printed > (output.len() + stderr.len()) as u64 {
        tell(CAUTION, "note", &format!("it printed {printed} bytes, and only the end of them has come back"));
    }
    match &outcome.ending {
        Ending::Exited(_) | Ending::Signalled(_) => {}
        Ending::Failed(cause) => tell(BAD, "failed", &format!("on {worker}: {cause}")),
        Ending::Halted => tell(BAD, "stopped", "a person ran `aforge halt`"),
        ending => tell(BAD, "stopped", &format!("on {worker}: {}", ending.name().replace('_', " "))),
    }
    if outcome.changes.deleted + outcome.changes.modified > 0 {
        tell(
            CAUTION,
            "undoable",
            &format!("{} on {worker}; `aforge undo {run}` there puts that back", outcome.changes),
        );
    }
    Ok(outcome.exit)
}
