//! Metrics, traces, events, a mirror and a log, all read from the ledger after the fact.
//!
//! So they cover every entrance, and no sink can slow or fail an action. What a sink cannot take is dropped and counted.

mod events;
mod log;
mod metrics;
mod mirror;
mod traces;

use std::sync::Arc;
use std::time::Duration;

use aforge_core::{Digest, Event, Outcome, Receipt, RecordedRequest};
use aforge_engine::{Engine, client_for, host_of};
use aforge_vault::{Vault, VaultError};
use jiff::Timestamp;
use serde_json::Value;

use self::metrics::Metrics;
use crate::FleetError;

const POLL_INTERVAL: Duration = Duration::from_millis(200);
const SENT_TOGETHER: i64 = 256;
/// A sink that is further behind than this skips ahead.
const MAX_BACKLOG_LEN: i64 = 50_000;
const PAUSES_BETWEEN_TRIES: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(3)];
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Telemetry {
    engine: Engine,
    metrics: Arc<Metrics>,
}

trait Sink: Send {
    fn name(&self) -> &'static str;
    /// Servers with the same address share the work. Only a digest of it is stored.
    fn address(&self) -> &str;
    fn items(&self, vault: &Vault, receipt: &Receipt) -> Result<Vec<Value>, VaultError>;
    fn send(&self, items: &[Value]) -> Result<(), String>;
}

/// An action that has come to its end: it ran, was refused, or was only judged.
struct Finished {
    id: String,
    request: RecordedRequest,
    began: Timestamp,
    ended: Timestamp,
    outcome: Option<Outcome>,
}

struct Endpoint {
    url: String,
    headers: Vec<(String, String)>,
    client: ureq::Agent,
}

impl Telemetry {
    pub fn new(engine: &Engine) -> Self {
        Self { engine: engine.clone(), metrics: Arc::default() }
    }

    /// Counts from now on, and starts a thread for each sink that is named. Returns their names.
    pub fn start(&self, logs: bool) -> Result<Vec<&'static str>, FleetError> {
        let engine = &self.engine;
        let mut sinks: Vec<Box<dyn Sink>> = Vec::new();
        sinks.extend(traces::Traces::named(engine)?.into_iter().map(|sink| Box::new(sink) as _));
        sinks.extend(mirror::Mirror::named(engine)?.map(|sink| Box::new(sink) as _));
        sinks.extend(events::Events::named(engine)?.map(|sink| Box::new(sink) as _));
        sinks.extend(logs.then(|| Box::new(log::Log) as _));
        // A member's receipts are told of by its team's server.
        sinks.retain(|_| engine.membership().is_none());
        let _ = self.metrics.catch_up(engine);
        let start = |sink: Box<dyn Sink>| {
            let (name, metrics, mut vault) = (sink.name(), self.metrics.clone(), engine.vault()?);
            let key = format!("{name}:{}", Digest::of_bytes(sink.address().as_bytes()));
            metrics.note_sink(name, 0, 0);
            // A new sink begins here, and not wherever its thread first looks.
            let _ = vault.claim(&key, 0, i64::MAX);
            let follow = move || {
                loop {
                    if !feed(sink.as_ref(), &key, &mut vault, &metrics).unwrap_or(false) {
                        std::thread::sleep(POLL_INTERVAL);
                    }
                }
            };
            std::thread::Builder::new()
                .spawn(follow)
                .map(|_| name)
                .map_err(|error| FleetError::Invalid(error.to_string()))
        };
        sinks.into_iter().map(start).collect()
    }

    pub fn note_request(&self, method: &str, status: u16, taken: Duration) {
        self.metrics.note_request(method, status, taken);
    }

    /// As OpenMetrics.
    pub fn scrape(&self) -> String {
        self.metrics.scrape(&self.engine)
    }
}

/// Says whether more is waiting.
fn feed(sink: &dyn Sink, key: &str, vault: &mut Vault, metrics: &Metrics) -> Result<bool, VaultError> {
    let ((stretch, skipped), mut items, mut receipts) =
        (vault.claim(key, SENT_TOGETHER, MAX_BACKLOG_LEN)?, Vec::new(), 0);
    let length = stretch.end - stretch.start;
    let read = (length > 0).then(|| {
        vault.each_between(stretch, |entry| {
            let more = sink.items(vault, &serde_json::from_slice(entry)?)?;
            receipts += i64::from(!more.is_empty());
            items.extend(more);
            Ok::<_, VaultError>(())
        })
    });
    let mut pauses = PAUSES_BETWEEN_TRIES.into_iter();
    let (sent, dropped) = loop {
        match read {
            Some(Err(_)) => break (0, length),
            _ if items.is_empty() || sink.send(&items).is_ok() => break (receipts, 0),
            _ if let Some(pause) = pauses.next() => std::thread::sleep(pause),
            _ => break (0, receipts),
        }
    };
    metrics.note_sink(sink.name(), sent.unsigned_abs(), (dropped + skipped).unsigned_abs());
    Ok(length == SENT_TOGETHER)
}

impl Finished {
    fn with(vault: &Vault, last: &Receipt) -> Result<Option<Self>, VaultError> {
        let (first, outcome) = match &last.event {
            Event::Outcome { run, outcome } => (vault.receipt(run)?, Some(outcome.clone())),
            Event::Refusal { .. } | Event::Decision { .. } => (Some(last.clone()), None),
            _ => (None, None),
        };
        Ok(first.and_then(|first| {
            let request = first.event.request()?.clone();
            Some(Self { id: first.id, request, began: first.time, ended: last.time, outcome })
        }))
    }

    fn tool(&self) -> &str {
        self.request.tool.as_deref().unwrap_or(if self.model_host().is_some() { "model" } else { "other" })
    }

    fn model_host(&self) -> Option<&str> {
        self.request.command.strip_prefix("ask-model ").filter(|_| self.request.tool.is_none())
    }
}

impl Endpoint {
    fn new(variable: &str, base: &str, path: &str, headers: Vec<(String, String)>) -> Result<Self, FleetError> {
        let url = format!("{}{path}", base.trim_end_matches('/').trim_end_matches(path));
        host_of(&url).ok_or(FleetError::Invalid(format!("{variable} must begin with https:// or http://")))?;
        Ok(Self { client: client_for(&url, REQUEST_TIMEOUT), url, headers })
    }

    fn post(&self, body: &Value) -> Result<(), String> {
        let request = self.headers.iter().fold(self.client.post(&self.url), |it, (name, value)| it.header(name, value));
        let status = request.send_json(body).map_err(|error| error.to_string())?.status();
        if status.is_success() { Ok(()) } else { Err(status.to_string()) }
    }
}
