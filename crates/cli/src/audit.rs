//! `aforge report`: the receipts of a period or a session, with totals and the state of the ledger.

use std::io::{BufWriter, Write};

use aforge_core::{plain, plain_json};
use aforge_engine::{Engine, Filter, Line, Tally, Unverified, each_matching};
use askama::Template;
use clap::ValueEnum;
use jiff::Timestamp;
use serde::Serialize;

use crate::error::{CliError, Status};
use crate::log::Wanted;
use crate::terminal::{BAD, tell};

const COLUMNS: [&str; 15] = [
    "id",
    "time",
    "event",
    "text",
    "actor",
    "session",
    "verdict",
    "reason",
    "cwd",
    "tier",
    "ticket",
    "run",
    "exit",
    "milliseconds",
    "changes",
];

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum Format {
    Html,
    Csv,
    Json,
}

#[derive(Serialize, Template)]
#[template(path = "report.html")]
struct Summary {
    aforge_report: u32,
    generated: Timestamp,
    /// The filters that were given.
    scope: std::collections::BTreeMap<&'static str, String>,
    key: String,
    /// Of the whole ledger, if that is intact.
    checkpoint: Option<String>,
    broken: Option<String>,
    totals: Tally,
}

#[derive(Template)]
#[template(path = "report-row.html")]
struct Row<'a> {
    line: &'a Line,
}

pub(crate) fn report(engine: &Engine, wanted: &Wanted, format: Format) -> Status {
    let (filter, mut vault, mut totals) = (wanted.filter()?, engine.vault()?, Tally::default());
    each_matching(&vault, &filter, |receipt| {
        totals.add(&receipt.event);
        Ok::<_, CliError>(())
    })?;
    let (checkpoint, broken) = match engine.verify_vault(None, None) {
        Ok(verified) => (Some(vault.checkpoint(Some(&verified))?.to_string()), None),
        Err(Unverified::Broken(cause)) => (None, Some(plain(&cause.to_string()))),
        Err(failure) => return Err(CliError::Other(failure.to_string())),
    };
    let (key, mut left) = (vault.public_key().to_owned(), totals.receipts);
    let summary = Summary {
        aforge_report: 1,
        generated: Timestamp::now(),
        scope: scope_of(&filter),
        key,
        checkpoint,
        broken,
        totals,
    };

    let mut out = BufWriter::new(std::io::stdout().lock());
    let (start, end) = match format {
        Format::Html => (summary.to_string(), "</tbody></table>\n</body>\n</html>\n"),
        Format::Csv => (csv_row(COLUMNS)?, ""),
        Format::Json => {
            (json(&summary)?.strip_suffix('}').unwrap_or_default().to_owned() + ",\"receipts\":[\n", "]}\n")
        }
    };
    out.write_all(start.as_bytes())?;
    each_matching(&vault, &filter, |receipt| {
        // What has been recorded since the totals were counted is left out.
        let (Some(rest), line) = (left.checked_sub(1), Line::of(&receipt)) else { return Ok(()) };
        left = rest;
        let row = match format {
            Format::Html => Row { line: &line }.to_string() + "\n",
            Format::Csv => csv_row(cells_of(&line).map(|cell| defused(&cell)))?,
            Format::Json => json(&line)? + if left == 0 { "\n" } else { ",\n" },
        };
        Ok::<_, CliError>(out.write_all(row.as_bytes())?)
    })?;
    out.write_all(end.as_bytes()).and_then(|()| out.flush())?;
    summary
        .broken
        .iter()
        .for_each(|cause| tell(BAD, "broken", &format!("{cause}, so this report cannot be relied on")));
    Ok(summary.broken.is_some().into())
}

fn scope_of(filter: &Filter) -> std::collections::BTreeMap<&'static str, String> {
    let verdicts = filter.verdicts.iter().map(ToString::to_string).reduce(|all, next| format!("{all}, {next}"));
    let scope = [
        ("since", filter.since.map(|time| format!("{time:.0}"))),
        ("until", filter.until.map(|time| format!("{time:.0}"))),
        ("actor", filter.actor.clone()),
        ("session", filter.session.clone()),
        ("verdict", verdicts),
        ("text", filter.text.clone()),
        ("path", filter.path.as_ref().map(|path| path.display().to_string())),
    ];
    scope.into_iter().filter_map(|(name, value)| Some((name, plain(&value?)))).collect()
}

fn json(value: &impl Serialize) -> std::io::Result<String> {
    Ok(plain_json(serde_json::to_string(value)?))
}

fn cells_of(line: &Line) -> [String; 15] {
    let fields = serde_json::json!(line);
    COLUMNS.map(|name| match fields.get(name) {
        Some(serde_json::Value::String(text)) => text.clone(),
        other => other.filter(|value| !value.is_null()).map(ToString::to_string).unwrap_or_default(),
    })
}

fn csv_row(cells: [impl AsRef<[u8]>; 15]) -> std::io::Result<String> {
    let mut row = csv::WriterBuilder::new().quote_style(csv::QuoteStyle::Always).from_writer(Vec::new());
    row.write_record(cells)?;
    Ok(String::from_utf8_lossy(&row.into_inner().map_err(|error| error.into_error())?).into_owned())
}

/// Puts `'` before what a spreadsheet would take for a formula. Some split a row at `;` or a tab, so each part counts.
fn defused(cell: &str) -> String {
    let is_formula =
        |part: &str| part.trim_start_matches([' ', '"']).starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']);
    cell.split_inclusive([';', '\t']).flat_map(|part| [if is_formula(part) { "'" } else { "" }, part]).collect()
}
