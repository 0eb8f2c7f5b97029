//! What Prometheus scrapes. Names with `arifos_` are upstream's.

use std::collections::{HashMap, HashSet};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use aforge_core::{Decision, Event, FloorStatus, Receipt, RecordedRequest, Verdict};
use aforge_engine::{Engine, EngineError};
use aforge_vault::{Vault, VaultError};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::{Metric, Registry};
use strum::VariantArray;

use super::MAX_BACKLOG_LEN;

/// Past this many values of one label, the rest count as `other`.
const MAX_VALUES: usize = 32;
const MAX_VALUE_LEN: usize = 48;
const WORK_SECONDS: [f64; 12] = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 15.0, 60.0];
const ANSWER_SECONDS: [f64; 9] = [1.0, 5.0, 15.0, 60.0, 300.0, 900.0, 3600.0, 14_400.0, 86_400.0];

type Labels = Vec<(&'static str, String)>;
type Counters = Family<Labels, Counter>;
type Histograms = Family<Labels, Histogram, fn() -> Histogram>;

pub(super) struct Metrics {
    registry: Registry,
    /// The position of the next receipt to count.
    next: Mutex<Option<i64>>,
    values: Mutex<HashMap<&'static str, HashSet<String>>>,
    verdicts: Counters,
    floors: [Counters; 2],
    sabar: Counters,
    void: Counters,
    escalations: Counters,
    decisions: Counters,
    answer_time: Histograms,
    stage_time: Histograms,
    runs: Counters,
    changes: Counters,
    tokens: Counters,
    requests: Counters,
    request_time: Histogram,
    sent: Counters,
    dropped: Counters,
    open_tickets: Gauge,
    entries: Gauge,
    halted: Gauge,
    vault_up: Gauge,
}

fn registered<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
    registry.register(name, help, metric.clone());
    metric
}

impl Default for Metrics {
    fn default() -> Self {
        let mut registry = Registry::default();
        let all = &mut registry;
        let counters = |all: &mut Registry, name, help| registered(all, name, help, Counters::default());
        let gauge = |all: &mut Registry, name, help| registered(all, name, help, Gauge::default());
        let open_tickets = gauge(all, "arifos_hold_queue_depth", "Tickets that wait for a person");
        let metrics = Self {
            next: Mutex::default(),
            values: Mutex::default(),
            verdicts: counters(all, "arifos_verdicts", "Actions that ran, were refused or were only judged"),
            floors: ["arifos_floor_violation", "arifos_floor_violations"]
                .map(|name| counters(all, name, "Floors that failed")),
            sabar: counters(all, "arifos_sabar_events", "Actions that their caller must mend"),
            void: counters(all, "arifos_void_events", "Denials"),
            escalations: counters(all, "arifos_human_escalation", "Tickets that were raised"),
            decisions: counters(all, "arifos_human_decision", "Tickets that were answered, expired or were withdrawn"),
            answer_time: registered(
                all,
                "arifos_human_escalation_latency_seconds",
                "From a ticket to its answer",
                Histograms::new_with_constructor(|| Histogram::new(ANSWER_SECONDS)),
            ),
            stage_time: registered(
                all,
                "arifos_metabolic_stage_duration_seconds",
                "How long actions ran",
                Histograms::new_with_constructor(|| Histogram::new(WORK_SECONDS)),
            ),
            runs: counters(all, "aforge_runs", "Runs that ended"),
            changes: counters(all, "aforge_file_changes", "Files that runs changed"),
            tokens: counters(all, "aforge_model_tokens", "Tokens to and from models"),
            requests: counters(all, "arifos_requests", "HTTP requests to this server"),
            request_time: registered(
                all,
                "arifos_metabolic_loop_seconds",
                "How long they took",
                Histogram::new(WORK_SECONDS),
            ),
            sent: counters(all, "aforge_telemetry_sent", "Receipts that this server told a sink of"),
            dropped: counters(all, "aforge_telemetry_dropped", "Receipts that a sink never heard of"),
            open_tickets: registered(all, "arifos_hold_open_total", "Tickets that wait for a person", open_tickets),
            entries: gauge(all, "arifos_vault_entries_total", "Receipts on the ledger"),
            halted: gauge(all, "aforge_halted", "Whether a person has halted aforge"),
            vault_up: gauge(all, "aforge_vault_up", "Whether the vault could be read for this scrape"),
            registry,
        };
        // A counter that first appears at 1 shows no increase.
        Verdict::VARIANTS
            .iter()
            .for_each(|verdict| metrics.add(&metrics.verdicts, &[("verdict", &verdict.to_string())], 0));
        metrics.note_sink("metrics", 0, 0);
        metrics
    }
}

impl Metrics {
    /// Callers choose the names of tools and rules, so the values of every label are limited in number and in form.
    fn labels(&self, wanted: &[(&'static str, &str)]) -> Labels {
        let mut values = self.values.lock().unwrap_or_else(PoisonError::into_inner);
        let bounded = |(name, value): &(&'static str, &str)| {
            let known = values.entry(name).or_default();
            let is_plain =
                value.len() <= MAX_VALUE_LEN && value.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
            let is_kept =
                known.contains(*value) || (is_plain && known.len() < MAX_VALUES && known.insert((*value).to_owned()));
            (*name, if is_kept { value } else { "other" }.to_owned())
        };
        wanted.iter().map(bounded).collect()
    }

    fn add(&self, counters: &Counters, labels: &[(&'static str, &str)], count: u64) {
        counters.get_or_create(&self.labels(labels)).inc_by(count);
    }

    pub(super) fn note_request(&self, method: &str, status: u16, taken: Duration) {
        let method = if ["GET", "POST"].contains(&method) { method } else { "other" };
        self.add(&self.requests, &[("method", method), ("status", &status.to_string())], 1);
        self.request_time.observe(taken.as_secs_f64());
    }

    pub(super) fn note_sink(&self, sink: &str, sent: u64, dropped: u64) {
        self.add(&self.sent, &[("sink", sink)], sent);
        self.add(&self.dropped, &[("sink", sink)], dropped);
    }

    pub(super) fn scrape(&self, engine: &Engine) -> String {
        self.vault_up.set(self.catch_up(engine).is_ok().into());
        self.halted.set(engine.is_halted().into());
        let mut text = String::new();
        // Writing to a string cannot fail.
        let _ = prometheus_client::encoding::text::encode(&mut text, &self.registry);
        text
    }

    pub(super) fn catch_up(&self, engine: &Engine) -> Result<(), EngineError> {
        let (vault, mut next) = (engine.vault()?, self.next.lock().unwrap_or_else(PoisonError::into_inner));
        let size = vault.size()?;
        // A member's receipts are counted by its team's server.
        next.take_if(|_| vault.team().is_some());
        let next = next.get_or_insert(size);
        let skipped = (size - *next - MAX_BACKLOG_LEN).max(0);
        self.note_sink("metrics", 0, skipped.unsigned_abs());
        *next += skipped;
        vault.each_between(*next..size, |entry| {
            *next += 1;
            self.note_sink("metrics", 1, 0);
            self.count(&vault, &serde_json::from_slice(entry)?)
        })?;
        self.entries.set(size);
        self.open_tickets.set(vault.open_tickets(jiff::Timestamp::now())?.len().try_into().unwrap_or(i64::MAX));
        Ok(())
    }

    fn count(&self, vault: &Vault, receipt: &Receipt) -> Result<(), VaultError> {
        let event = &receipt.event;
        event
            .request()
            .filter(|_| !matches!(event, Event::Trial { .. }))
            .into_iter()
            .for_each(|it| self.count_ruling(it));
        if let Some((_, outcome)) = event.outcome() {
            let ending = if outcome.ending.name() == "exited" && outcome.exit == 0 {
                "succeeded"
            } else {
                outcome.ending.name()
            };
            self.add(&self.runs, &[("ending", ending)], 1);
            let seconds = Duration::from_millis(outcome.milliseconds).as_secs_f64();
            self.stage_time.get_or_create(&self.labels(&[("stage", "777_FORGE")])).observe(seconds);
            let changes = outcome.changes;
            for (change, count) in
                [("created", changes.created), ("modified", changes.modified), ("deleted", changes.deleted)]
            {
                self.add(&self.changes, &[("change", change)], count);
            }
            for (direction, count) in outcome.tokens.iter().flat_map(|it| [("input", it.input), ("output", it.output)])
            {
                self.add(&self.tokens, &[("direction", direction)], count);
            }
        }
        let decision = match event {
            Event::Refusal { .. } => None,
            Event::Approve { .. } => Some("APPROVE"),
            Event::Deny { .. } => Some("REJECT"),
            _ => return Ok(()),
        };
        let raised =
            event.ticket().map(|ticket| vault.receipts_about(ticket, 1)).transpose()?.and_then(|mut it| it.pop());
        let Some((raised, request)) = raised.as_ref().and_then(|raised| Some((raised, raised.event.request()?))) else {
            return Ok(());
        };
        let risk = ("risk_level", if request.ruling.verdict == Verdict::Hold888 { "high" } else { "medium" });
        let domain = ("domain", tool_of(request));
        match decision {
            None => self.add(&self.escalations, &[risk, domain], (raised.id == receipt.id).into()),
            Some(decision) => {
                self.add(&self.decisions, &[("decision", decision), domain, risk], 1);
                let seconds = receipt.time.duration_since(raised.time).as_secs_f64();
                self.answer_time.get_or_create(&self.labels(&[domain])).observe(seconds);
            }
        }
        Ok(())
    }

    fn count_ruling(&self, request: &RecordedRequest) {
        let (ruling, tool) = (&request.ruling, ("tool", tool_of(request)));
        let cause = ruling.findings.first().map_or("unspecified".to_owned(), |worst| worst.rule.to_string());
        self.add(&self.verdicts, &[("verdict", &ruling.verdict.to_string())], 1);
        match ruling.verdict {
            Verdict::Sabar => self.add(&self.sabar, &[tool, ("cause", &cause)], 1),
            Verdict::Void => self.add(&self.void, &[("void_reason", &cause), tool], 1),
            _ => {}
        }
        let ([by_severity, by_tool], severity) =
            (&self.floors, if ruling.decision == Decision::Deny { "hard" } else { "soft" });
        for failed in ruling.floors.iter().filter(|result| result.status == FloorStatus::Fail) {
            self.add(by_severity, &[("floor", &failed.floor), ("severity", severity)], 1);
            self.add(by_tool, &[("floor", &failed.floor), tool], 1);
        }
    }
}

fn tool_of(request: &RecordedRequest) -> &str {
    request.tool.as_deref().unwrap_or("unspecified")
}
