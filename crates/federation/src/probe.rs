//! Each organ's state, asked for afresh, and one colour for them all.

use std::collections::BTreeMap;
use std::time::Duration;

use aforge_core::{Reach, wildcard};
use aforge_judge::Endpoint;
use futures_util::future::join_all;
use serde::Serialize;
use serde_json::Value;
use tokio::time::timeout;

use crate::Federation;
use crate::organ::FederatedServer;

const TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Serialize)]
pub struct Probe {
    pub organs: BTreeMap<String, ServerReport>,
    pub summary: Summary,
    /// Some of upstream's clients look for these at the top.
    #[serde(flatten)]
    again: Summary,
}

#[derive(Clone, Copy, Serialize)]
pub struct Summary {
    pub up: usize,
    pub total: usize,
    pub verdict: &'static str,
}

#[derive(Serialize)]
pub struct ServerReport {
    pub status: &'static str,
    pub transport: &'static str,
    /// Without the path, which may hold a token.
    url: Option<String>,
    http_status: Option<u16>,
    pub latency_ms: Option<f64>,
    pub tools: usize,
    pub held_tools: Vec<String>,
    /// The names under its `tools` that match no tool.
    pub idle_rules: Vec<String>,
    pub reach: Option<Reach>,
    /// The paths that its sandbox lets it write.
    pub writes: Vec<String>,
    /// The name and version that it gives itself.
    sample: Value,
    pub error: Option<String>,
}

impl Federation {
    pub async fn probe(&self) -> Probe {
        let organs: BTreeMap<_, _> =
            join_all(self.organs.iter().map(|organ| report(organ))).await.into_iter().collect();
        let (up, total) = (organs.values().filter(|organ| organ.error.is_none()).count(), organs.len());
        let verdict = match total - up {
            0 => "GREEN",
            1 => "YELLOW",
            _ => "RED",
        };
        let summary = Summary { up, total, verdict };
        Probe { organs, summary, again: summary }
    }
}

async fn report(organ: &FederatedServer) -> (String, ServerReport) {
    let has_answered = timeout(TIMEOUT, organ.look_again()).await.is_ok();
    let state = organ.state();
    let (link, error) = match &state.link {
        None => (None, Some("it is still starting".to_owned())),
        Some(Err(cause)) => (None, Some(cause.clone())),
        Some(Ok(link)) => {
            (Some(link), (!has_answered).then(|| format!("it gave no answer in {} seconds", TIMEOUT.as_secs())))
        }
    };
    let (transport, url) = match &state.settings.endpoint {
        Endpoint::Command(_) => ("stdio", None),
        Endpoint::Mcp(url) => ("http", Some(url)),
        Endpoint::Agent(url) => ("a2a", Some(url)),
    };
    let held = state.offers.listed_tools().filter(|tool| tool.doubt.is_some());
    let is_idle = |pattern: &&String| {
        link.is_some() && !state.offers.tools.iter().any(|tool| wildcard(pattern, &tool.current.name))
    };
    let report = ServerReport {
        status: if error.is_none() { "up" } else { "down" },
        transport,
        url: url.and_then(|url| reqwest::Url::parse(url).ok()).map(|url| url.origin().ascii_serialization()),
        http_status: link.and_then(|link| link.http_status()),
        latency_ms: state.latency.filter(|_| has_answered).map(|latency| (latency.as_secs_f64() * 1e4).round() / 10.0),
        tools: state.offers.listed_tools().count(),
        held_tools: held.map(|tool| tool.listed.name.to_string()).collect(),
        idle_rules: state.settings.patterns().filter(is_idle).cloned().collect(),
        reach: link.map(|link| link.callee.reach),
        writes: link.map(|link| link.writes()).unwrap_or_default(),
        sample: link.map(|link| link.identity()).unwrap_or_default(),
        error,
    };
    (organ.name.clone(), report)
}
