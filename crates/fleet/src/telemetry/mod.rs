//! Metrics, traces, events, a mirror and a log, all read from the ledger after the fact.
//!
//! So they cover every entrance, and no sink can slow or fail an action. What a sink cannot take is dropped and counted.

mod endpoint;
mod events;
mod log;
mod metrics;
mod mirror;
mod traces;

use std::sync::Arc;
use std::time::Duration;

use aforge_core::{Digest, Event, Outcome, Receipt, RecordedRequest, mask_secrets};
use aforge_engine::Engine;
use aforge_vault::{Vault, VaultError};
use jiff::Timestamp;
use serde_json::Value;

use self::endpoint::{Endpoint, Unsent, UnsentKind};
use self::metrics::Metrics;
use crate::FleetError;

const POLL_INTERVAL: Duration = Duration::from_millis(200);
const SENT_TOGETHER: i64 = 256;
/// A sink that is further behind than this skips ahead.
const MAX_BACKLOG_LEN: i64 = 50_000;
/// The seconds between tries, unless the sink names a longer wait.
const PAUSES_BETWEEN_TRIES: [u64; 4] = [1, 2, 4, 8];
const MAX_PAUSE: Duration = Duration::from_secs(300);

pub struct Telemetry {
    engine: Engine,
    metrics: Arc<Metrics>,
}

trait Sink: Send {
    fn name(&self) -> &'static str;
    /// Servers with the same address share the work. Only a digest of it is stored.
    fn address(&self) -> &str;
    fn items(&self, vault: &Vault, receipt: &Receipt) -> Result<Vec<Value>, VaultError>;
    fn send(&self, items: &[Value]) -> Result<(), Unsent>;

    /// Whether a batch that may have arrived can be sent again. A span or an event has an id that marks the copy.
    fn takes_copies(&self) -> bool {
        true
    }
}

/// An action that has come to its end: it ran, was refused, or was only judged.
struct Finished {
    id: String,
    request: RecordedRequest,
    began: Timestamp,
    ended: Timestamp,
    outcome: Option<Outcome>,
}

impl Telemetry {
    pub fn new(engine: &Engine) -> Self {
        Self { engine: engine.clone(), metrics: Arc::default() }
    }

    /// Counts from now on, and starts a thread for each sink that is named. Returns their names.
    ///
    /// `tell` hears why a sink fails, each time that the cause is a new one.
    pub fn start(&self, logs: bool, tell: fn(&str)) -> Result<Vec<&'static str>, FleetError> {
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
                let mut last_cause = None;
                let mut report = |cause: Option<&str>| {
                    if let Some(cause) = cause.filter(|cause| last_cause.as_deref() != Some(*cause)) {
                        tell(&mask_secrets(&format!("the sink {name} failed: {cause}")));
                    }
                    last_cause = cause.map(str::to_owned);
                };
                loop {
                    if !feed(sink.as_ref(), &key, &mut vault, &metrics, &mut report).unwrap_or(false) {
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
fn feed(
    sink: &dyn Sink,
    key: &str,
    vault: &mut Vault,
    metrics: &Metrics,
    report: &mut dyn FnMut(Option<&str>),
) -> Result<bool, VaultError> {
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
    let (sent, dropped) = match read {
        Some(Err(error)) => {
            report(Some(&error.to_string()));
            (0, length)
        }
        _ if items.is_empty() => (0, 0),
        _ => {
            let dropped = deliver(sink, &items, report).clamp(0, receipts);
            (receipts - dropped, dropped)
        }
    };
    metrics.note_sink(sink.name(), sent.unsigned_abs(), (dropped + skipped).unsigned_abs());
    Ok(length == SENT_TOGETHER)
}

/// Returns how many items were lost. `report` hears the cause of each failure, and `None` for a success.
fn deliver(sink: &dyn Sink, items: &[Value], report: &mut dyn FnMut(Option<&str>)) -> i64 {
    let mut pauses = PAUSES_BETWEEN_TRIES.into_iter().map(Duration::from_secs);
    loop {
        let unsent = sink.send(items).err();
        report(unsent.as_ref().map(|unsent| unsent.cause.as_str()));
        let asked = match unsent.map(|unsent| unsent.kind) {
            None => return 0,
            Some(UnsentKind::Partly(rejected)) => return rejected,
            Some(UnsentKind::Passing(asked)) => asked,
            Some(UnsentKind::Unknown) if sink.takes_copies() => None,
            Some(UnsentKind::Unknown | UnsentKind::Refused) => return i64::MAX,
        };
        let Some(pause) = pauses.next() else { return i64::MAX };
        // The fraction of this second keeps several servers from coming back together.
        let jitter = Duration::from_millis(Timestamp::now().subsec_millisecond().unsigned_abs().into()) / 4;
        std::thread::sleep(pause.max(asked.unwrap_or_default().min(MAX_PAUSE)) + jitter);
    }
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
