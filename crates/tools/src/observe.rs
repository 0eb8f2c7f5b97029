//! `arif_observe`.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::finding::{self, SearchArguments};
use crate::{Call, ToolAnswer, ToolError, ToolReply, files, parse, text_of, web};

const DEFAULT_RESULTS: usize = 10;

#[derive(Deserialize, JsonSchema)]
pub(crate) struct ObserveArguments {
    mode: Option<Mode>,
    /// The text to search for, the quote to verify, or the text whose entropy to measure.
    #[serde(alias = "claim", alias = "input", alias = "prompt", alias = "inputs")]
    #[schemars(with = "Option<String>")]
    query: Option<Value>,
    url: Option<String>,
    /// Names fetched evidence.
    sha256: Option<String>,
    /// Where to search: project, web or both.
    #[serde(default)]
    layers: Vec<String>,
    result_limit: Option<usize>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Mode {
    #[default]
    #[serde(alias = "hybrid_discovery")]
    Search,
    Web,
    #[serde(alias = "ingest")]
    Fetch,
    Archive,
    #[serde(alias = "reality_check")]
    Verify,
    Vitals,
    Time,
    #[serde(rename = "entropy_dS")]
    Entropy,
    #[serde(other)]
    #[schemars(skip)]
    Other,
}

pub(crate) fn observe(call: &mut Call, arguments: ObserveArguments) -> Result<ToolReply, ToolError> {
    let query =
        arguments.query.map(text_of).filter(|query| !query.is_empty()).ok_or_else(|| ToolError::missing("query"));
    let limit = arguments.result_limit.unwrap_or(DEFAULT_RESULTS);
    let result = match arguments.mode.unwrap_or_default() {
        Mode::Search if arguments.layers == ["web"] => web::search(call, &query?, limit)?,
        Mode::Web => web::search(call, &query?, limit)?,
        Mode::Search => search(
            call,
            &query?,
            limit,
            arguments.layers.is_empty() || arguments.layers.iter().any(|layer| layer == "web"),
        )?,
        Mode::Fetch => match arguments.url {
            Some(path) if !path.contains("://") => files::read(call, parse(&json!({"path": path}))?)?,
            url => web::fetch(call, url)?,
        },
        Mode::Archive => web::archive(call, arguments.sha256.or(arguments.url))?,
        // With no evidence named, the claim is looked for in the project.
        Mode::Verify if arguments.sha256.is_none() && arguments.url.is_none() && query.is_ok() => {
            search(call, &query?, limit, false)?
        }
        Mode::Verify => web::verify(call, arguments.sha256.or(arguments.url), query.ok())?,
        Mode::Vitals => ToolAnswer::unjudged(vitals(call)?).into(),
        Mode::Time => ToolAnswer::unjudged(json!({"utc": jiff::Timestamp::now()})).into(),
        Mode::Entropy => ToolAnswer::unjudged(json!({"shannon_entropy_bits": bits_per_character(&query?)})).into(),
        Mode::Other => {
            return Ok(ToolReply::Unavailable(
                "arif_observe has the modes search, web, fetch, archive, verify, vitals, time and entropy_dS"
                    .to_owned(),
            ));
        }
    };
    let ToolReply::Answered(answer) = result else { return Ok(result) };
    // Clients of arifOS look for the whole of a verb's answer under `result`.
    let nested = ToolAnswer::unjudged(json!({"result": answer.to_json()}));
    Ok(ToolAnswer { run: answer.run, ..nested }.into())
}

fn search(call: &mut Call, query: &str, limit: usize, wants_web: bool) -> Result<ToolReply, ToolError> {
    let arguments = SearchArguments {
        pattern: regex::escape(query),
        path: None,
        glob: None,
        ignore_case: true,
        limit: Some(limit),
    };
    // The web comes first, since a session that has read the project may no longer send.
    let has_web = wants_web && web::searxng(call).is_some() && !call.caller.is_anonymous();
    let web = has_web.then(|| match web::search(call, query, limit) {
        Ok(reply) => reply.to_json(),
        Err(error) => json!({"error": error.to_string()}),
    });
    let scope =
        if has_web { "the project's files and the web" } else { "the project's files; the web is not searched" };
    let mut reply = finding::search(call, arguments)?;
    if let ToolReply::Answered(answer) = &mut reply {
        answer.fields.insert("scope".to_owned(), scope.into());
        answer.fields.insert("web".to_owned(), web.into());
    }
    Ok(reply)
}

fn bits_per_character(text: &str) -> f64 {
    let (mut counts, length) = (BTreeMap::new(), text.chars().count() as f64);
    text.chars().for_each(|character| *counts.entry(character).or_insert(0.0) += 1.0);
    counts.values().map(|count| count / length * f64::log2(length / count)).sum()
}

fn vitals(call: &Call) -> Result<Value, ToolError> {
    let (memory, load) = (std::fs::read_to_string("/proc/meminfo")?, std::fs::read_to_string("/proc/loadavg")?);
    let first_number = |text: &str| text.split_ascii_whitespace().next()?.parse::<f64>().ok();
    let kib = |name: &str| first_number(memory.split_once(name)?.1);
    let (disk, cores) =
        (rustix::fs::statvfs(&call.context.cwd).map_err(std::io::Error::from)?, std::thread::available_parallelism()?);
    let percent = |part: f64, whole: f64| (part / whole * 1000.0).round() / 10.0;
    Ok(json!({
        "vitality": call.session_state()?.vitality.score(),
        "cpu": first_number(&load).map(|load| percent(load, cores.get() as f64)),
        "mem": kib("MemAvailable:").zip(kib("MemTotal:")).map(|(free, all)| percent(all - free, all)),
        "mem_available_mb": kib("MemAvailable:").map(|free| (free / 1024.0).round()),
        "disk_pct": percent(disk.f_blocks.saturating_sub(disk.f_bfree) as f64, disk.f_blocks as f64),
        "disk_free_gb": (disk.f_bavail as f64 * disk.f_frsize as f64 / 1e8).round() / 10.0,
    }))
}
