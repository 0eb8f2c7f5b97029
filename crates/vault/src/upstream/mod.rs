//! Verifies one of upstream's vault files, and takes its lines into the ledger as they are, breaks included.

mod formats;
mod python_json;

use std::collections::BTreeSet;

use aforge_core::{Event, Foreign, mask_secrets, start_of};
use serde::Serialize;
use sha2::{Digest, Sha256};

pub use self::formats::Format;
use self::formats::{Chain, LineReport};
use self::python_json::{Fields, Json};
use crate::{Cell, Database, Durability, Vault, VaultError};

const MAX_LISTED: usize = 1000;
const SUMMARY_LENGTH: usize = 300;
/// This much is stored with one sync, and no other writer waits longer than that takes.
const BATCH_BYTES: usize = 1 << 20;
const LOOKUP_BATCH_SIZE: usize = 100;

/// What verifying and importing one file found.
#[derive(Debug, Default, Serialize)]
pub struct ImportReport {
    pub format: String,
    pub records: u64,
    /// The number of records that the ledger did not have yet.
    pub taken_in: u64,
    pub broken: u64,
    /// The first thousand breaks, each with its line's number.
    pub breaks: Vec<(u64, String)>,
    /// The number of lines that have no hash.
    pub unlinked: u64,
    /// The number of times that the chain starts again after a line with no hash.
    pub restarts: u64,
    /// The fields that no hash covers, in the lines that have a hash.
    pub unprotected: BTreeSet<String>,
    pub has_unchecked_signatures: bool,
}

/// Verifies and imports one file: pass each line to [`Importer::feed`] in order, and then call [`Importer::finish`].
pub struct Importer<'a> {
    format: Format,
    chain: Chain,
    /// Without a vault, the file is only verified.
    vault: Option<&'a mut Vault>,
    pending: Vec<Foreign>,
    pending_bytes: usize,
    /// The ledger's size before this import, since a file can repeat a line of its own.
    size_before: Option<i64>,
    file: Sha256,
    report: ImportReport,
}

/// Returns the SHA-256 hash of `bytes`, in hexadecimal.
pub(crate) fn sha256(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(Sha256::digest(bytes))
}

impl Format {
    /// Returns the format of the file that `line` is from, if the line shows that.
    pub fn of_line(line: &[u8]) -> Option<Self> {
        let (_, fields) = fields_of(line).ok()?;
        Self::of(&fields)
    }
}

fn fields_of(line: &[u8]) -> Result<(&str, Fields), String> {
    let text = std::str::from_utf8(line).map_err(|_| "it is not UTF-8 text".to_owned())?;
    match Json::parse(text)? {
        Json::Object(fields) => Ok((text, fields)),
        _ => Err("it is not a JSON object".to_owned()),
    }
}

impl<'a> Importer<'a> {
    /// Starts on a file of the given format. Without `vault`, the file is only verified. Without `hmac_key`, HMAC
    /// signatures are not checked.
    pub fn new(format: Format, hmac_key: Option<Vec<u8>>, vault: Option<&'a mut Vault>) -> Self {
        Self {
            format,
            chain: Chain::new(hmac_key),
            vault,
            pending: Vec::new(),
            pending_bytes: 0,
            size_before: None,
            file: Sha256::new(),
            report: ImportReport { format: format.to_string(), ..ImportReport::default() },
        }
    }

    /// Checks one line, which comes without its line ending, and queues it for the ledger. A break goes in the report
    /// and is not an error.
    pub fn feed(&mut self, number: u64, line: &[u8]) -> Result<(), VaultError> {
        self.file.update([line, b"\n"].concat());
        let mut fields = Fields::new();
        let found = match fields_of(line) {
            Ok((text, parsed)) => {
                let is_schema_header = parsed.contains_key("_schema") && Format::of(&parsed).is_none();
                if is_schema_header {
                    return Ok(());
                }
                fields = parsed;
                self.chain.check(self.format, text, &fields)
            }
            Err(cause) => LineReport { breaks: vec![format!("it cannot be read: {cause}")], ..LineReport::default() },
        };
        let uncovered = fields.keys().filter(|name| !found.covers(name));
        let unprotected: Vec<String> = uncovered.take(50).map(|name| start_of(name, 50)).collect();
        self.add_to_report(number, &fields, &found, &unprotected);
        if self.vault.is_none() {
            return Ok(());
        }

        self.pending_bytes += line.len();
        self.pending.push(Foreign {
            format: self.format.to_string(),
            line: number,
            sha256: sha256(line),
            record: mask_secrets(&String::from_utf8_lossy(line)),
            at: self.first_text(&fields, "timestamp ts"),
            actor: self.first_text(&fields, "actor_id actor approved_by profileName"),
            session: self.first_text(&fields, "session_id sessionId session"),
            verdict: self.first_text(&fields, "verdict decision"),
            summary: self.first_text(&fields, "summary intent_summary task action tool_name tool"),
            breaks: found.breaks,
            unprotected,
        });
        if self.pending_bytes > BATCH_BYTES {
            self.store(None)?;
        }
        Ok(())
    }

    fn add_to_report(&mut self, number: u64, fields: &Fields, found: &LineReport, unprotected: &[String]) {
        let report = &mut self.report;
        report.records += 1;
        report.broken += u64::from(!found.breaks.is_empty());
        report.unlinked += u64::from(found.is_unlinked);
        report.restarts += u64::from(found.restarts);
        if self.format == Format::SealChain && self.chain.hmac_key.is_none() && fields.contains_key("signature") {
            report.has_unchecked_signatures = true;
        }
        let room = MAX_LISTED.saturating_sub(report.breaks.len());
        for cause in found.breaks.iter().take(room) {
            report.breaks.push((number, cause.clone()));
        }
        if !found.is_unlinked && report.unprotected.len() < MAX_LISTED {
            report.unprotected.extend(unprotected.iter().cloned());
        }
    }

    /// Returns the first of the named fields that has any text, shortened and with secrets masked. A line of
    /// [`Format::Outcomes`] is searched in its payload first.
    fn first_text(&self, fields: &Fields, names: &str) -> Option<String> {
        if self.format == Format::Outcomes
            && let Some(Json::Object(payload)) = fields.get("payload")
            && let Some(text) = first_text_in(payload, names)
        {
            return Some(text);
        }
        first_text_in(fields, names)
    }

    /// Stores the remaining lines and a receipt for the import of `file` by `by`, and returns the report.
    pub fn finish(mut self, file: &str, by: &str) -> Result<ImportReport, VaultError> {
        self.store(Some(Event::Import {
            file: file.to_owned(),
            sha256: hex::encode(self.file.clone().finalize()),
            format: self.format.to_string(),
            records: self.report.records,
            breaks: self.report.broken,
            by: by.to_owned(),
        }))?;
        Ok(self.report)
    }

    /// Appends the pending lines, and then `closing`. Lines that an earlier import took in are passed over, so a file
    /// that has grown can be imported again.
    fn store(&mut self, closing: Option<Event>) -> Result<(), VaultError> {
        let Some(vault) = &mut self.vault else {
            return Ok(());
        };
        self.pending_bytes = 0;
        vault.write(Durability::Now, |writer| {
            let size_before = *self.size_before.get_or_insert(writer.end.get().next_seq);
            let known = already_imported(writer.database, &self.pending, size_before)?;
            for record in self.pending.drain(..) {
                if known.contains(&record.sha256) {
                    continue;
                }
                writer.append(Event::Imported(record.into()))?;
                self.report.taken_in += 1;
            }
            if let Some(event) = closing {
                writer.append(event)?;
            }
            Ok(())
        })
    }
}

fn first_text_in(fields: &Fields, names: &str) -> Option<String> {
    for name in names.split(' ') {
        if let Some(text) = fields.get(name).and_then(Json::text)
            && !text.is_empty()
        {
            return Some(start_of(&mask_secrets(text), SUMMARY_LENGTH));
        }
    }
    None
}

/// Returns the hashes of the records that are among the ledger's first `size_before` entries.
fn already_imported(
    database: &Database,
    records: &[Foreign],
    size_before: i64,
) -> Result<BTreeSet<String>, VaultError> {
    let mut known = BTreeSet::new();
    for batch in records.chunks(LOOKUP_BATCH_SIZE) {
        let parameters: Vec<String> = (1..=batch.len()).map(|number| format!("(?{number})")).collect();
        // For a long IN list, PostgreSQL would read every link of a table that is growing faster than its statistics.
        let first = "coalesce((SELECT min(seq) FROM links WHERE about = column1), -1)";
        let sql = format!("SELECT column1, {first} FROM (VALUES {}) AS wanted", parameters.join(", "));
        let hashes: Vec<Cell<'_>> = batch.iter().map(|record| Cell::from(&record.sha256)).collect();
        let links = database.rows(&sql, &hashes, |row| Ok((row.text(0)?.to_owned(), row.integer(1)?)))?;
        for (hash, seq) in links {
            if (0..size_before).contains(&seq) {
                known.insert(hash);
            }
        }
    }
    Ok(known)
}
