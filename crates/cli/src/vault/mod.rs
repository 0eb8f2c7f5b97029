//! `aforge vault`.

mod database;
mod import;
pub(crate) mod verify;

use std::io::{BufWriter, IsTerminal, Write};
use std::path::{Path, PathBuf};

use aforge_core::plain_json;
use aforge_engine::{Engine, EngineError, KnownWitness, person, read_text};
use aforge_vault::Head;
use clap::{ArgGroup, Args, Subcommand};

use crate::error::{CliError, Status};
use crate::terminal::{CAUTION, GOOD, say, tell};

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Check the vault, an export of it, or a proof. Exits 1 if it is broken
    Verify(verify::Arguments),
    /// Print every entry, one JSON object a line
    Export,
    /// Print a signed note of the ledger's size and root, cosigned by your witnesses. Keep it somewhere else
    Checkpoint {
        /// Ask this witness too
        #[arg(long, value_name = "URL")]
        witness: Vec<String>,
    },
    /// Write one small file that proves a receipt, or that the ledger extends an earlier checkpoint
    Prove(Prove),
    /// Print the public key that signs the ledger
    Key,
    /// Replace the ledger's key. Old proofs and checkpoints stay good
    Rotate,
    /// Verify one of upstream's VAULT999 files, and take it into the ledger. Exits 1 if it has breaks
    Import(import::Arguments),
    /// Make or upgrade the tables in the PostgreSQL that AFORGE_DATABASE_URL names. Run it as that database's owner
    Setup {
        /// Let this role use them, but neither change nor remove a receipt
        #[arg(long)]
        role: Option<String>,
    },
    /// Move this machine's vault and plans to that database. Old proofs and checkpoints stay good
    Migrate,
}

#[derive(Args)]
#[command(group = ArgGroup::new("what").required(true).multiple(true))]
pub(crate) struct Prove {
    /// A receipt's id, or the start of it
    #[arg(group = "what")]
    id: Option<String>,
    /// Also prove that nothing this earlier checkpoint covers has changed
    #[arg(long, value_name = "FILE", group = "what")]
    since: Option<PathBuf>,
    /// Prove against this checkpoint, in place of a new one
    #[arg(long, value_name = "FILE")]
    checkpoint: Option<PathBuf>,
    /// [default: standard output, or on a terminal ID.proof.json]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
}

pub(crate) fn vault(engine: &Engine, command: &Command) -> Status {
    if engine.membership().is_some() && !matches!(command, Command::Verify(_)) {
        return Err(aforge_vault::VaultError::OnTheServer.into());
    }
    let left_behind = engine.has_lost_its_vault().then(|| engine.unshared());
    if left_behind.is_some() {
        tell(CAUTION, "note", &format!("{}, or see only what vault.db had then", aforge_vault::VaultError::Moved));
    }
    let engine = left_behind.as_ref().unwrap_or(engine);
    match command {
        Command::Setup { role } => database::set_up(engine, role.as_deref()),
        Command::Migrate => database::migrate(engine),
        Command::Export => export(engine),
        Command::Key => say(engine.vault()?.public_key()),
        Command::Verify(arguments) => verify::verify(engine, arguments),
        Command::Import(arguments) => import::import(engine, arguments),
        Command::Prove(arguments) => prove(engine, arguments),
        Command::Rotate => {
            let key = engine.vault()?.rotate(&person())?;
            tell(GOOD, "rotated", "the old secret key is erased; give this public key to your witnesses and auditors");
            say(&key)
        }
        Command::Checkpoint { witness } => {
            let verified = engine
                .verify_vault(None, None)
                .map_err(|cause| CliError::Other(format!("no checkpoint was made: {cause}")))?;
            let (mut vault, mut witnesses) = (engine.vault()?, engine.witnesses()?);
            witnesses.retain(|known| !witness.contains(&known.url));
            witnesses.extend(witness.iter().map(|url| KnownWitness { url: url.clone(), key: None }));
            let mut head = vault.checkpoint(Some(&verified))?;
            let is_whole = cosign(&witnesses, &mut vault, &mut head)?;
            say(head.to_string().trim_end()).map(|_| (!is_whole).into())
        }
    }
}

/// Says whether all of them did. One that shows tampering is a failure.
fn cosign(witnesses: &[KnownWitness], vault: &mut aforge_vault::Vault, head: &mut Head) -> Result<bool, CliError> {
    witnesses.iter().try_fold(true, |is_whole, witness| match witness.cosign(vault, head) {
        Ok(()) => Ok(is_whole),
        Err(refusal) if refusal.shows_tampering() => Err(CliError::Other(refusal.to_string())),
        Err(refusal) => {
            tell(CAUTION, "not witnessed", &refusal.to_string());
            Ok(false)
        }
    })
}

/// Into a pipe or a file, each line goes byte for byte as the tree has it.
fn export(engine: &Engine) -> Status {
    let (is_terminal, mut out) =
        (std::io::stdout().is_terminal(), BufWriter::with_capacity(64 << 10, std::io::stdout().lock()));
    engine.vault()?.each_entry(0, |entry| {
        let shown = is_terminal.then(|| plain_json(String::from_utf8_lossy(entry).into_owned()));
        Ok::<_, CliError>(
            out.write_all(shown.as_ref().map_or(entry, String::as_bytes)).and_then(|()| out.write_all(b"\n"))?,
        )
    })?;
    Ok(out.flush().map(|()| 0)?)
}

fn read_checkpoint(file: &Path) -> Result<Head, CliError> {
    Head::parse(&read_text(file)?).map_err(|cause| CliError::Other(format!("in {}, {cause}", file.display())))
}

fn prove(engine: &Engine, arguments: &Prove) -> Status {
    let [since, given] =
        [&arguments.since, &arguments.checkpoint].map(|file| file.as_deref().map(read_checkpoint).transpose());
    let (since, mut vault) = (since?, engine.vault()?);
    let head = match given? {
        Some(head) => head,
        None => {
            let mut head = vault.checkpoint(None)?;
            cosign(&engine.witnesses()?, &mut vault, &mut head).map(|_| head)?
        }
    };
    let id = arguments.id.as_ref().map(|id| id.trim().to_lowercase());
    let proof =
        vault.prove(id.as_deref(), &head, since.as_ref()).map_err(|cause| CliError::Other(cause.to_string()))?;
    let text = plain_json(serde_json::to_string_pretty(&proof).map_err(std::io::Error::from)?) + "\n";
    let named = || PathBuf::from(format!("{}.proof.json", proof.receipt.as_deref().unwrap_or("consistency")));
    let Some(file) =
        arguments.output.clone().or(std::io::stdout().is_terminal().then(named)).filter(|file| file != "-")
    else {
        return Ok(std::io::stdout().write_all(text.as_bytes()).map(|()| 0)?);
    };
    std::fs::write(&file, text).map_err(|source| EngineError::Write { path: file.clone(), source })?;
    let file = aforge_core::shell_quote(file.as_os_str().as_encoded_bytes());
    tell(GOOD, "proved", &format!("anyone can check it with `aforge vault verify {file} --key {}`", proof.key));
    Ok(0)
}
