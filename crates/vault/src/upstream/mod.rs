//! Verifies one of upstream's vault files, and takes its lines into the ledger as they are, breaks included.

mod formats;
mod python_json;

use std::collections::BTreeSet;

use aforge_core::{Event, Foreign, mask_secrets, start_of};
use serde::Serialize;
use sha2::{Digest, Sha256};

pub use self::formats::Format;
use self::formats::{Chain, Found};
use self::python_json::{Fields, Json};
use crate::{Cell, Durability, Vault, VaultError};

const MAX_LISTED: usize = 1000;
const SUMMARY_LENGTH: usize = 300;
/// This much is stored with one sync, and no other writer waits longer than that takes.
const BATCH_BYTES: usize = 1 << 20;
const LOOKED_UP_TOGETHER: usize = 100;

#[derive(Debug, Default, Serialize)]
pub struct ImportReport {
    pub format: String,
    pub records: u64,
    /// Those that the ledger did not have yet.
    pub taken_in: u64,
    pub broken: u64,
    /// The first of the breaks, each with its line's number.
    pub breaks: Vec<(u64, String)>,
    /// Lines with no hash, and chains that start again after one.
    pub unlinked: u64,
    pub restarts: u64,
    /// Fields that no hash covers, in the lines that have one.
    pub unprotected: BTreeSet<String>,
    pub has_unchecked_signatures: bool,
}

pub struct Importer<'a> {
    format: Format,
    chain: Chain,
    /// With none, the file is only verified.
    vault: Option<&'a mut Vault>,
    waiting: Vec<Foreign>,
    waiting_bytes: usize,
    /// The ledger's size before this import, since a file can repeat a line of its own.
    began_at: Option<i64>,
    file: Sha256,
    report: ImportReport,
}

pub(crate) fn sha256(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(Sha256::digest(bytes))
}

impl Format {
    /// The format of the file that a line is from, if the line shows that.
    pub fn of_line(line: &[u8]) -> Option<Self> {
        Self::of(&fields_of(line).ok()?.1)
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
    pub fn new(format: Format, hmac_key: Option<Vec<u8>>, vault: Option<&'a mut Vault>) -> Self {
        let (mut chain, waiting, waiting_bytes, began_at, file): (Chain, _, _, _, _) = Default::default();
        chain.hmac_key = hmac_key;
        let report = ImportReport { format: format.to_string(), ..ImportReport::default() };
        Self { format, chain, vault, waiting, waiting_bytes, began_at, file, report }
    }

    /// `line` comes without its ending.
    pub fn feed(&mut self, number: u64, line: &[u8]) -> Result<(), VaultError> {
        self.file.update([line, b"\n"].concat());
        let (fields, found) = match fields_of(line) {
            Ok((_, fields)) if fields.contains_key("_schema") && Format::of(&fields).is_none() => return Ok(()),
            Ok((text, fields)) => {
                let found = self.chain.check(self.format, text, &fields);
                (fields, found)
            }
            Err(cause) => {
                (Fields::new(), Found { breaks: vec![format!("it cannot be read: {cause}")], ..Found::default() })
            }
        };
        let is_covered = |name: &&String| found.covered.as_ref().is_none_or(|all| all.split(' ').any(|of| of == *name));
        let unprotected: Vec<String> =
            fields.keys().filter(|name| !is_covered(name)).take(50).map(|name| start_of(name, 50)).collect();

        let report = &mut self.report;
        report.records += 1;
        report.broken += u64::from(!found.breaks.is_empty());
        report.unlinked += u64::from(found.is_unlinked);
        report.restarts += u64::from(found.restarts);
        report.has_unchecked_signatures |=
            self.format == Format::SealChain && self.chain.hmac_key.is_none() && fields.contains_key("signature");
        let room = MAX_LISTED.saturating_sub(report.breaks.len());
        report.breaks.extend(found.breaks.iter().take(room).map(|cause| (number, cause.clone())));
        if !found.is_unlinked && report.unprotected.len() < MAX_LISTED {
            report.unprotected.extend(unprotected.iter().cloned());
        }
        if self.vault.is_none() {
            return Ok(());
        }

        let payload =
            fields.get("payload").and_then(|payload| if let Json::Object(of) = payload { Some(of) } else { None });
        let said = |names: &str| {
            let places = payload.filter(|_| self.format == Format::Outcomes).into_iter().chain([&fields]);
            let texts = places.flat_map(|fields| names.split(' ').filter_map(|name| fields.get(name)?.text()));
            texts.into_iter().find(|text| !text.is_empty()).map(|text| start_of(&mask_secrets(text), SUMMARY_LENGTH))
        };
        self.waiting_bytes += line.len();
        self.waiting.push(Foreign {
            format: self.format.to_string(),
            line: number,
            sha256: sha256(line),
            record: mask_secrets(&String::from_utf8_lossy(line)),
            at: said("timestamp ts"),
            actor: said("actor_id actor approved_by profileName"),
            session: said("session_id sessionId session"),
            verdict: said("verdict decision"),
            summary: said("summary intent_summary task action tool_name tool"),
            breaks: found.breaks,
            unprotected,
        });
        if self.waiting_bytes > BATCH_BYTES { self.store(None) } else { Ok(()) }
    }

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

    /// Lines that an earlier import took in are passed over, so a file that has grown can be imported again.
    fn store(&mut self, closing: Option<Event>) -> Result<(), VaultError> {
        let Some(vault) = &mut self.vault else { return Ok(()) };
        self.waiting_bytes = 0;
        vault.write(Durability::Now, |writer| {
            let (began_at, mut known) = (*self.began_at.get_or_insert(writer.end.get().0), BTreeSet::new());
            for records in self.waiting.chunks(LOOKED_UP_TOGETHER) {
                let places: Vec<String> = (1..=records.len()).map(|place| format!("(?{place})")).collect();
                // For a long IN list, PostgreSQL would read every link of a table that is growing faster than its statistics.
                let first = "coalesce((SELECT min(seq) FROM links WHERE about = column1), -1)";
                let sql = format!("SELECT column1, {first} FROM (VALUES {}) AS wanted", places.join(", "));
                let hashes: Vec<Cell<'_>> = records.iter().map(|record| (&record.sha256).into()).collect();
                let links =
                    writer.database.rows(&sql, &hashes, |row| Ok((row.text(0)?.to_owned(), row.integer(1)?)))?;
                known.extend(links.into_iter().filter(|(_, seq)| (0..began_at).contains(seq)).map(|(hash, _)| hash));
            }
            for record in self.waiting.drain(..).filter(|record| !known.contains(&record.sha256)) {
                writer.append(Event::Imported(record.into()))?;
                self.report.taken_in += 1;
            }
            closing.into_iter().try_for_each(|event| writer.append(event).map(drop))
        })
    }
}
