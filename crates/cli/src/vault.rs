//! `aforge vault`.

use std::io::{BufWriter, Write};
use std::path::Path;

use aforge_forge::{Forge, ForgeError, Unverified, Verified, Verifier, read_text};

use crate::arguments::Vault;
use crate::check::{next_line, open_input};
use crate::terminal::{BAD, GOOD, plain, say};
use crate::{Failure, Status, explain};

/// A command of 1 MiB, escaped, with its effects and its grant.
const LONGEST_ENTRY: u64 = 64 << 20;

pub(crate) fn vault(forge: &Forge, command: &Vault) -> Status {
    match command {
        Vault::Export => export(forge, None),
        Vault::Key => say(forge.vault()?.public_key()),
        Vault::Checkpoint => {
            let verified = forge
                .verify_vault(None, None)
                .map_err(|cause| Failure::Other(format!("no checkpoint was made: {cause}")))?;
            say(forge.vault()?.checkpoint(&verified)?.trim_end())
        }
        Vault::Verify { file, checkpoint, key } => {
            let (note, key) = (checkpoint.as_deref().map(read_text).transpose()?, key.as_deref().map(str::trim));
            let verified = match file {
                Some(file) => verify_export(file, key, note.as_deref()),
                None => forge.verify_vault(key, note.as_deref()),
            };
            match verified {
                Ok(verified) => {
                    say(intact(&verified, note.is_some(), file.is_some() && key.is_none() && note.is_none()).trim_end())
                }
                Err(Unverified::Broken(cause)) => {
                    say(&format!("{BAD}broken:{BAD:#} {}", plain(&cause.to_string()))).map(|_| 1)
                }
                Err(failure) => Err(Failure::Other(failure.to_string())),
            }
        }
    }
}

pub(crate) fn export(forge: &Forge, last: Option<u32>) -> Status {
    let mut out = BufWriter::new(std::io::stdout().lock());
    forge
        .vault()?
        .each_entry(last, |entry| Ok::<_, Failure>(out.write_all(entry).and_then(|()| out.write_all(b"\n"))?))?;
    Ok(out.flush().map(|()| 0)?)
}

fn verify_export(file: &Path, key: Option<&str>, checkpoint: Option<&str>) -> Result<Verified, Unverified> {
    let (mut input, mut verifier) = (open_input(file)?, Verifier::new(key, checkpoint)?);
    while let Some(line) = next_line(&mut input, LONGEST_ENTRY).map_err(ForgeError::read(file))? {
        verifier.feed(&line)?;
    }
    Ok(verifier.finish()?)
}

pub(crate) fn intact(verified: &Verified, has_checkpoint: bool, key_is_on_trust: bool) -> String {
    let entries =
        if verified.entries() == 1 { "1 entry".to_owned() } else { format!("{} entries", verified.entries()) };
    let mut text = format!(
        "{GOOD}intact:{GOOD:#} {entries}{}\n",
        if has_checkpoint { ", and all that the checkpoint covers is here" } else { "" }
    );
    explain::detail(&mut text, "root", &verified.root());
    verified.signer().into_iter().for_each(|key| explain::detail(&mut text, "signer", key));
    if key_is_on_trust {
        explain::detail(&mut text, "note", "the file names its own signer; give --key to insist on one that you know");
    }
    if !has_checkpoint {
        explain::detail(&mut text, "note", "entries cut from the end show only against an earlier --checkpoint");
    }
    text
}
