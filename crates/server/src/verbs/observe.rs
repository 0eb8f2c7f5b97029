//! `arif_observe`.

use std::collections::BTreeMap;
use std::time::Duration;

use aforge_core::Operation;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::call::Call;
use crate::proposal::text_of;
use crate::tools::finding::{self, SearchArguments};
use crate::tools::shell;
use crate::{Fault, reply};

const FETCH_PATIENCE: Duration = Duration::from_secs(30);

#[derive(Deserialize, JsonSchema)]
pub(crate) struct ObserveArguments {
    mode: Option<Mode>,
    /// The text to find in the project, or whose entropy to measure.
    #[serde(alias = "claim", alias = "input", alias = "prompt", alias = "inputs")]
    #[schemars(with = "Option<String>")]
    query: Option<Value>,
    url: Option<String>,
    result_limit: Option<usize>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Mode {
    #[default]
    Search,
    #[serde(alias = "ingest")]
    Fetch,
    Vitals,
    Time,
    #[serde(rename = "entropy_dS")]
    Entropy,
    #[serde(other)]
    #[schemars(skip)]
    Other,
}

pub(crate) fn observe(call: &mut Call, arguments: ObserveArguments) -> Result<Value, Fault> {
    let query = arguments.query.map(text_of).filter(|query| !query.is_empty()).ok_or_else(|| Fault::missing("query"));
    let result = match arguments.mode.unwrap_or_default() {
        Mode::Search => {
            let (pattern, limit) = (regex::escape(&query?), arguments.result_limit.or(Some(10)));
            let found =
                finding::search(call, SearchArguments { pattern, path: None, glob: None, ignore_case: true, limit })?;
            reply::merged(found, json!({"scope": "the project's files; the web is not searched"}))
        }
        Mode::Fetch => {
            call.caller.needs(!call.caller.is_anonymous(), "a fetch runs a program, which takes a key")?;
            let url = arguments.url.filter(|url| url.starts_with("https://") || url.starts_with("http://"));
            let url = url.ok_or(Fault::Invalid("`url` must begin with https:// or http://".to_owned()))?;
            call.timeout = Some(FETCH_PATIENCE);
            shell::run(
                call,
                call.action(Operation::Program { argv: vec!["curl".to_owned(), "-fsSLg".to_owned(), url] }),
            )?
        }
        Mode::Vitals => vitals(call)?,
        Mode::Time => json!({"utc": jiff::Timestamp::now()}),
        Mode::Entropy => json!({"shannon_entropy_bits": bits_per_character(&query?)}),
        Mode::Other => {
            return Ok(reply::unavailable("arif_observe has the modes search, fetch, vitals, time and entropy_dS"));
        }
    };
    Ok(if reply::is_refusal(&result) { result } else { json!({"result": result}) })
}

fn bits_per_character(text: &str) -> f64 {
    let (mut counts, length) = (BTreeMap::new(), text.chars().count() as f64);
    text.chars().for_each(|character| *counts.entry(character).or_insert(0.0) += 1.0);
    counts.values().map(|count| count / length * f64::log2(length / count)).sum()
}

fn vitals(call: &Call) -> Result<Value, Fault> {
    let (memory, load) = (std::fs::read_to_string("/proc/meminfo")?, std::fs::read_to_string("/proc/loadavg")?);
    let first_number = |text: &str| text.split_ascii_whitespace().next()?.parse::<f64>().ok();
    let kib = |name: &str| first_number(memory.split_once(name)?.1);
    let (disk, cores) = (
        rustix::fs::statvfs(&call.workplace.cwd).map_err(std::io::Error::from)?,
        std::thread::available_parallelism()?,
    );
    let percent = |part: f64, whole: f64| (part / whole * 1000.0).round() / 10.0;
    Ok(json!({
        "cpu": first_number(&load).map(|load| percent(load, cores.get() as f64)),
        "mem": kib("MemAvailable:").zip(kib("MemTotal:")).map(|(free, all)| percent(all - free, all)),
        "mem_available_mb": kib("MemAvailable:").map(|free| (free / 1024.0).round()),
        "disk_pct": percent(disk.f_blocks.saturating_sub(disk.f_bfree) as f64, disk.f_blocks as f64),
        "disk_free_gb": (disk.f_bavail as f64 * disk.f_frsize as f64 / 1e8).round() / 10.0,
    }))
}
