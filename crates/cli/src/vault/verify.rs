//! `aforge vault verify`.

use std::io::{BufRead, Read};
use std::path::{Path, PathBuf};

use aforge_engine::{Engine, EngineError, Line, Unverified, local_time, read_text};
use aforge_vault::{Break, Head, Proof, Verified, Verifier, WitnessKey, ledger_key};
use clap::Args;

use crate::error::{CliError, Status};
use crate::explain::detail;
use crate::input::{next_line, open_input};
use crate::terminal::{BAD, GOOD, counted, plain, say};

/// A command of 1 MiB, escaped, with its effects and its grant.
const MAX_ENTRY_LEN: u64 = 64 << 20;
const KEY_ON_TRUST: &str = "the file names its own signer; give --key to insist on one that you know";

#[derive(Args)]
pub(crate) struct Arguments {
    /// An export or a proof, or - for standard input
    file: Option<PathBuf>,
    /// Also check that nothing this checkpoint covers was cut or rewritten
    #[arg(long, value_name = "FILE")]
    checkpoint: Option<PathBuf>,
    /// A public key that the ledger must have had, from `aforge vault key`
    #[arg(long, value_parser = ledger_key)]
    key: Option<String>,
    /// A witness that must have cosigned the checkpoint, from `aforge witness key`
    #[arg(long, value_name = "KEY")]
    witness: Vec<WitnessKey>,
}

pub(super) fn verify(engine: &Engine, arguments: &Arguments) -> Status {
    match check(engine, arguments) {
        Ok(text) => say(text.trim_end()),
        Err(Unverified::Broken(cause)) => say(&format!("{BAD}broken:{BAD:#} {}", plain(&cause.to_string()))).map(|_| 1),
        Err(failure) => Err(CliError::Other(failure.to_string())),
    }
}

fn check(engine: &Engine, arguments: &Arguments) -> Result<String, Unverified> {
    let checkpoint =
        arguments.checkpoint.as_deref().map(read_text).transpose()?.map(|note| Head::parse(&note)).transpose()?;
    let key = arguments.key.as_deref();
    let verified = match &arguments.file {
        None => engine.verify_vault(key, checkpoint.clone())?,
        Some(file) => {
            let mut input = open_input(file)?;
            if Proof::begins(input.fill_buf().map_err(EngineError::read(file))?) {
                return check_proof((input, file), arguments, checkpoint.as_ref());
            }
            let mut verifier = Verifier::new(key, checkpoint.clone());
            while let Some(line) = next_line(&mut input, MAX_ENTRY_LEN).map_err(EngineError::read(file))? {
                verifier.feed(&line)?;
            }
            verifier.finish()?
        }
    };
    if verified.entries() == 0 && arguments.file.is_some() && key.is_some() && checkpoint.is_none() {
        return Err(Break::Empty.into());
    }
    let is_on_trust = arguments.file.is_some() && key.is_none() && checkpoint.is_none();
    Ok(intact(&verified, checkpoint.is_some(), is_on_trust) + &witnessed(checkpoint.as_ref(), &arguments.witness)?)
}

fn check_proof(
    (input, file): (impl Read, &Path),
    arguments: &Arguments,
    known: Option<&Head>,
) -> Result<String, Unverified> {
    let proof = Proof::parse(&std::io::read_to_string(input.take(MAX_ENTRY_LEN)).map_err(EngineError::read(file))?)?;
    let proven = proof.check(arguments.key.as_ref().unwrap_or(&proof.key))?;
    if known.is_some_and(|known| {
        ![Some(&proven.head), proven.since.as_ref()].into_iter().flatten().any(|own| own.is_of_same_tree(known))
    }) {
        return Err(Break::Proof("it is not about that checkpoint; ask for one made with --since".to_owned()).into());
    }
    let (ledger, size) = (plain(&proven.head.origin), counted(proven.head.size, "receipt"));
    let mut text = match &proof.receipt {
        Some(id) => format!("{GOOD}proved:{GOOD:#} {} is in the ledger {ledger}, of {size}\n", plain(id)),
        None => format!("{GOOD}proved:{GOOD:#} the ledger {ledger} had {size}\n"),
    };
    for line in proven.receipts.iter().map(Line::of) {
        let who = if line.actor.is_empty() { String::new() } else { format!(", by {}", line.actor) };
        detail(
            &mut text,
            line.event,
            &format!("{}{} at {}{who}", if line.event.len() > 7 { " " } else { "" }, line.text, local_time(line.time)),
        );
    }
    if proven.grants > 0 {
        detail(&mut text, "grant", "the judge signed it for just that action, and it has the approvals that it needs");
    }
    if let Some(since) = &proven.since {
        detail(
            &mut text,
            "extends",
            &format!("the checkpoint of {}, none of which has changed", counted(since.size, "receipt")),
        );
    }
    text += &witnessed(Some(&proven.head), &arguments.witness)?;
    if arguments.key.is_none() {
        detail(&mut text, "note", KEY_ON_TRUST);
    }
    Ok(text)
}

fn witnessed(head: Option<&Head>, witnesses: &[WitnessKey]) -> Result<String, Break> {
    witnesses.iter().try_fold(String::new(), |mut text, witness| {
        let time =
            head.ok_or(Break::NothingToCosign)?.cosigned_by(witness).ok_or(Break::Unwitnessed(witness.name.clone()))?;
        detail(&mut text, "witness", &format!("{} cosigned the checkpoint at {}", witness.name, local_time(time)));
        Ok(text)
    })
}

pub(crate) fn intact(verified: &Verified, has_checkpoint: bool, key_is_on_trust: bool) -> String {
    let entries =
        if verified.entries() == 1 { "1 entry".to_owned() } else { format!("{} entries", verified.entries()) };
    let covered = if has_checkpoint { ", and all that the checkpoint covers is here" } else { "" };
    let mut text = format!("{GOOD}intact:{GOOD:#} {entries}{covered}\n");
    detail(&mut text, "root", &verified.root());
    verified
        .signers()
        .iter()
        .enumerate()
        .for_each(|(number, key)| detail(&mut text, if number == 0 { "signer" } else { "then" }, key));
    if key_is_on_trust {
        detail(&mut text, "note", KEY_ON_TRUST);
    }
    if !has_checkpoint {
        detail(&mut text, "note", "entries cut from the end show only against an earlier --checkpoint");
    }
    text
}
