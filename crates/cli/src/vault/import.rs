//! `aforge vault import`.

use std::io::{BufRead, Read};
use std::path::{Path, PathBuf};

use aforge_engine::{Engine, EngineError, person, read_text};
use aforge_vault::{Format, ImportReport, Importer};
use clap::Args;

use crate::error::{CliError, Status};
use crate::explain::detail;
use crate::input::open_input;
use crate::output::write_json;
use crate::terminal::{BAD, CAUTION, GOOD, counted, plain, say};

const MAX_LINE_LEN: u64 = 8 << 20;
const BREAKS_SHOWN: usize = 20;
const FORMATS: &str = "seal-chain, receipts, outcomes, kernel, reality-ledger or a-forge";

#[derive(Args)]
pub(crate) struct Arguments {
    #[arg(required = true)]
    files: Vec<PathBuf>,
    /// seal-chain, receipts, outcomes, kernel, reality-ledger or a-forge [default: what the lines show]
    #[arg(long, value_parser = |name: &str| name.replace('_', "-").parse::<Format>().or(Err(format!("give {FORMATS}"))))]
    format: Option<Format>,
    /// Holds the key of a seal chain's signatures. ARIFOS_VAULT_HMAC_KEY can give the key itself
    #[arg(long, value_name = "FILE", env = "ARIFOS_VAULT_HMAC_KEY_FILE")]
    hmac_key_file: Option<PathBuf>,
    /// Only verify
    #[arg(long)]
    dry_run: bool,
    /// One JSON object for each file
    #[arg(long)]
    json: bool,
}

pub(super) fn import(engine: &Engine, arguments: &Arguments) -> Status {
    let key =
        arguments.hmac_key_file.as_deref().map(read_text).transpose()?.or(std::env::var("ARIFOS_VAULT_HMAC_KEY").ok());
    let key = key.map(|key| key.trim().as_bytes().to_vec()).filter(|key| !key.is_empty());
    // Every file is read through before any is taken in, since the ledger cannot forget.
    let formats =
        arguments.files.iter().map(|file| format_of(file, arguments.format)).collect::<Result<Vec<_>, _>>()?;
    let (mut vault, mut status) = ((!arguments.dry_run).then(|| engine.vault()).transpose()?, 0);
    for (file, format) in arguments.files.iter().zip(formats) {
        let mut importer = Importer::new(format, key.clone(), vault.as_mut());
        each_line(file, |number, line| Ok(importer.feed(number, line)?))?;
        let report = importer.finish(&std::path::absolute(file)?.to_string_lossy(), &person())?;
        status |= u8::from(report.broken > 0);
        match arguments.json {
            true => write_json(&mut std::io::stdout().lock(), &report)?,
            false => _ = say(described(file, format, &report, arguments.dry_run).trim_end())?,
        }
    }
    Ok(status)
}

fn format_of(file: &Path, given: Option<Format>) -> Result<Format, CliError> {
    let (mut found, name) = (None, file.display());
    if !file.metadata().map_err(EngineError::read(file))?.is_file() {
        return Err(CliError::Other(format!("{name} is not a file; name each of the vault's .jsonl files")));
    }
    each_line(file, |_, line| {
        if found.is_none() || given.is_some_and(|given| found != Some(given)) {
            found = Format::of_line(line).filter(|shown| found.is_none() || given == Some(*shown)).or(found);
        }
        Ok(())
    })?;
    if let Some((given, found)) = given.zip(found).filter(|(given, found)| given != found) {
        return Err(CliError::Other(format!("{name} is in the {found} format, and not {given}; leave out --format")));
    }
    given.or(found).ok_or_else(|| {
        CliError::Other(format!(
            "no line of {name} is UTF-8 JSON in one of upstream's formats; if it is one, give --format as {FORMATS}"
        ))
    })
}

/// Each line that is not blank, with its number and without its ends.
fn each_line(file: &Path, mut visit: impl FnMut(u64, &[u8]) -> Result<(), CliError>) -> Result<(), CliError> {
    let (mut input, mut line) = (open_input(file)?, Vec::new());
    for number in 1.. {
        line.clear();
        match (&mut input).take(MAX_LINE_LEN + 1).read_until(b'\n', &mut line).map_err(EngineError::read(file))? as u64
        {
            0 => break,
            length if length > MAX_LINE_LEN => {
                return Err(CliError::Other(format!("line {number} of {} is over the limit of 8 MiB", file.display())));
            }
            _ => {}
        }
        let text = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line).trim_ascii();
        if !text.is_empty() {
            visit(number, text)?;
        }
    }
    Ok(())
}

fn described(file: &Path, format: Format, report: &ImportReport, is_dry: bool) -> String {
    let has_hashes = report.unlinked < report.records;
    let (style, word) = match report.broken {
        0 if has_hashes => (GOOD, "intact"),
        0 => (CAUTION, "unprotected"),
        _ => (BAD, "broken"),
    };
    let (name, records) = (plain(&file.to_string_lossy()), counted(report.records, "record"));
    let mut text = format!(
        "{style}{word}:{style:#} {name} has {records} in the {format} format, {} with a break\n",
        report.broken
    );
    for (line, cause) in report.breaks.iter().take(BREAKS_SHOWN) {
        detail(&mut text, "break", &format!("line {line}: {cause}"));
    }
    let fields = report.unprotected.iter().cloned().reduce(|all, next| format!("{all}, {next}"));
    let notes = [
        ("break", (report.breaks.len() > BREAKS_SHOWN).then(|| "and more, which --json lists".to_owned())),
        (
            "loose",
            (report.unlinked > 0).then(|| {
                format!(
                    "{} with no hash, and {} after such a line",
                    counted(report.unlinked, "line"),
                    counted(report.restarts, "restart")
                )
            }),
        ),
        (
            "fields",
            has_hashes.then(|| {
                fields.map_or("each is covered by its line's hash".to_owned(), |names| {
                    format!("never protected: {names}")
                })
            }),
        ),
        ("note", Some(format!("{}; nothing shows a cut tail", format.weakness()))),
        (
            "note",
            report.has_unchecked_signatures.then(|| "the signatures were not checked; give --hmac-key-file".to_owned()),
        ),
        (
            "taken",
            (!is_dry).then(|| {
                format!("{} into the ledger; it had the other {}", report.taken_in, report.records - report.taken_in)
            }),
        ),
    ];
    notes.iter().for_each(|(label, note)| note.iter().for_each(|note| detail(&mut text, label, note)));
    text
}
