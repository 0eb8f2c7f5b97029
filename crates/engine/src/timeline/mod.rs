//! The ledger as people read it: `log`, `report` and the cockpit.

mod filter;

use aforge_core::{Ending, Event, FileChanges, Outcome, Receipt, RecordedRequest, Verdict, plain, some_of};
use aforge_vault::{Vault, VaultError};
use jiff::Timestamp;
use serde::Serialize;

pub use self::filter::{Filter, moment};

/// One receipt. Its text has nothing in it that could hide or reorder what is shown.
#[derive(Debug, Default, Serialize)]
pub struct Line {
    pub id: String,
    pub time: Timestamp,
    /// Such as `ran`, `held` or `approved`.
    pub event: &'static str,
    /// The command, or what else happened.
    pub text: String,
    /// Who asked, or who answered.
    pub actor: String,
    pub session: String,
    pub verdict: String,
    pub reason: String,
    pub cwd: String,
    pub tier: String,
    pub ticket: String,
    /// For an ending, its run.
    pub run: String,
    pub exit: Option<u8>,
    pub milliseconds: Option<u64>,
    pub changes: String,
}

impl Line {
    pub fn of(receipt: &Receipt) -> Self {
        let control = |event, text: String, by: &str| Self { event, text, actor: by.to_owned(), ..Self::default() };
        let line = match &receipt.event {
            Event::Intent { request, tier, .. } => Self { tier: tier.to_string(), ..Self::asked("ran", request) },
            Event::Refusal { request, .. } => Self::asked(request.ruling.decision.word(), request),
            Event::Decision { request, .. } => Self::asked("judged", request),
            Event::Trial { request, .. } => Self::asked("tried", request),
            Event::Outcome { run, outcome } => Self::ended(run.clone(), outcome),
            Event::JobEnded { run, outcome } => Self::ended(format!("{run}-job"), outcome),
            Event::Seal { actor, session, summary, .. } => {
                Self { session: session.clone().unwrap_or_default(), ..control("sealed", summary.clone(), &actor.name) }
            }
            Event::Actor { name, band: Some(band), by, .. } => control("added", format!("actor {name} ({band})"), by),
            Event::Actor { name, band: None, by, .. } => control("removed", format!("actor {name}"), by),
            Event::Approve { ticket, by, until: None, .. } => control("approved", format!("ticket {ticket}"), by),
            Event::Approve { ticket, by, until: Some(until), .. } => {
                control("leased", format!("ticket {ticket} {}", lasting(*until)), by)
            }
            Event::Revoke { ticket, by } => control("revoked", format!("lease {ticket}"), by),
            Event::Deny { ticket, by } => control("denied", format!("ticket {ticket}"), by),
            Event::Pin { server, tools, by } => {
                let text = format!("{} tool{} of {server}", tools.len(), if tools.len() == 1 { "" } else { "s" });
                control("pinned", text, by.as_deref().unwrap_or("first sight"))
            }
            Event::Halt { by } => control("halted", String::new(), by),
            Event::Resume { by } => control("resumed", String::new(), by),
            Event::Trust { project, policy, by } => {
                control(if policy.is_some() { "trusted" } else { "untrusted" }, project.display().to_string(), by)
            }
            Event::Retire { by, .. } => control("retired", "the ledger's key".to_owned(), by),
            Event::Rotate { by, .. } => control("adopted", "a new key for the ledger".to_owned(), by),
            Event::Import { file, records, breaks, by, .. } => {
                control("imported", format!("{file}: {records} records, {breaks} broken"), by)
            }
            Event::Imported(record) => {
                let [text, actor, session, verdict, at] =
                    [&record.summary, &record.actor, &record.session, &record.verdict, &record.at]
                        .map(|it| it.clone().unwrap_or_default());
                let state = match (record.breaks.as_slice(), record.unprotected.as_slice()) {
                    ([], []) => "intact".to_owned(),
                    ([], fields) => format!("no hash covers {}", fields.join(", ")),
                    (breaks, _) => format!("broken: {}", breaks.join("; ")),
                };
                let reason = format!("line {} of a {} vault, from {at}; {state}", record.line, record.format);
                Self { session, verdict, reason, ..control("upstream", text, &actor) }
            }
        };
        let ticket = receipt.event.ticket().unwrap_or_default().to_owned();
        let mut line = Self { id: receipt.id.clone(), time: receipt.time, ticket, ..line };
        [&mut line.text, &mut line.actor, &mut line.session, &mut line.verdict, &mut line.reason, &mut line.cwd]
            .into_iter()
            .chain([&mut line.id, &mut line.ticket, &mut line.run])
            .for_each(|text| *text = plain(text));
        line
    }

    fn asked(event: &'static str, request: &RecordedRequest) -> Self {
        Self {
            event,
            text: request.command.clone(),
            actor: request.actor.name.clone(),
            session: request.session.clone().unwrap_or_default(),
            verdict: request.ruling.verdict.to_string(),
            reason: request.ruling.reason.clone(),
            cwd: request.place(),
            ..Self::default()
        }
    }

    fn ended(run: String, outcome: &Outcome) -> Self {
        let ending = match &outcome.ending {
            Ending::Exited(status) => format!("exit {status}"),
            Ending::Signalled(signal) => format!("signal {signal}"),
            Ending::TimedOut => "timed out".to_owned(),
            Ending::Halted => "halted".to_owned(),
            Ending::MemoryLimit | Ending::ProcessLimit | Ending::OutputLimit => "over a limit".to_owned(),
            Ending::Delegated => {
                return Self { event: "ended", run, text: "left to the caller".to_owned(), ..Self::default() };
            }
            Ending::Failed(cause) => format!("failed: {cause}"),
        };
        let (changes, unlike) =
            (outcome.changes.to_string(), if outcome.unlike_preview { "unlike its preview" } else { "" });
        let parts = [&ending, &format!("{} ms", outcome.milliseconds), &changes, &some_of(&outcome.hosts), unlike];
        let text = parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(", ");
        let (exit, milliseconds) = (Some(outcome.exit), Some(outcome.milliseconds));
        Self { event: "ended", run, text, exit, milliseconds, changes, ..Self::default() }
    }
}

pub fn local_time(time: Timestamp) -> String {
    time.to_zoned_datetime(jiff::tz::TimeZone::system()).strftime("%F %T").to_string()
}

/// How long a lease lasts.
pub fn lasting(until: Timestamp) -> String {
    if until == Timestamp::MAX { "until it is revoked".to_owned() } else { format!("until {}", local_time(until)) }
}

/// Counts over some of the ledger.
#[derive(Debug, Default, Serialize)]
pub struct Tally {
    pub receipts: u64,
    /// Of the actions that ran, were refused or were only judged.
    pub verdicts: std::collections::BTreeMap<Verdict, u64>,
    pub runs: u64,
    pub holds: u64,
    pub denials: u64,
    pub approvals: u64,
    /// Tickets that were denied, expired or withdrawn.
    pub rejections: u64,
    pub changes: FileChanges,
}

impl Tally {
    pub fn add(&mut self, event: &Event) {
        self.receipts += 1;
        if let Some(request) = event.request().filter(|_| !matches!(event, Event::Trial { .. })) {
            *self.verdicts.entry(request.ruling.verdict).or_default() += 1;
        }
        match event {
            Event::Intent { .. } => self.runs += 1,
            Event::Refusal { request, .. } if request.ruling.verdict == Verdict::Void => self.denials += 1,
            Event::Refusal { .. } => self.holds += 1,
            Event::Approve { .. } => self.approvals += 1,
            Event::Deny { .. } => self.rejections += 1,
            _ => {}
        }
        if let Some((_, Outcome { changes, .. })) = event.outcome() {
            self.changes.created += changes.created;
            self.changes.modified += changes.modified;
            self.changes.deleted += changes.deleted;
        }
    }
}

/// Calls `visit` with each receipt that the filter admits and its stored line, oldest first, from position `first` on.
pub fn each_matching<E: From<VaultError>>(
    vault: &Vault,
    (filter, first): (&Filter, i64),
    mut visit: impl FnMut(Receipt, &[u8]) -> Result<(), E>,
) -> Result<(), E> {
    vault.each_entry(first, |entry| {
        let receipt: Receipt = serde_json::from_slice(entry).map_err(VaultError::from)?;
        if filter.admits(vault, &receipt)? { visit(receipt, entry) } else { Ok(()) }
    })
}
