//! The ledger as people read it: `log`, `report` and the cockpit.

mod filter;
mod index;
mod reading;
mod rows;
mod terms;

use aforge_core::{Ending, Event, FileChanges, Outcome, Receipt, RecordedRequest, Verdict, plain, some_of};
use aforge_vault::{Vault, VaultError};
use jiff::Timestamp;
use serde::Serialize;

pub use self::filter::{Filter, moment};
pub use self::index::SessionSummary;
pub use self::reading::Timeline;
pub use self::rows::Row;

/// One receipt as people read it. Its text has nothing in it that could hide or reorder what is shown, and a field that
/// does not apply is empty.
#[derive(Debug, Default, Serialize)]
pub struct Line {
    /// The receipt's id.
    pub id: String,
    /// The time at which the receipt was written.
    pub time: Timestamp,
    /// The kind of event, such as `ran`, `held` or `approved`.
    pub event: &'static str,
    /// The command, or what else happened.
    pub text: String,
    /// Who asked, or who answered.
    pub actor: String,
    /// The caller's session.
    pub session: String,
    /// The name of the verdict.
    pub verdict: String,
    /// The reason for the verdict, or the state of an imported record.
    pub reason: String,
    /// The place where the action was asked for.
    pub cwd: String,
    /// The sandbox tier at which the action ran.
    pub tier: String,
    /// The ticket that the receipt is about.
    pub ticket: String,
    /// The run that an outcome belongs to.
    pub run: String,
    /// The run's exit status.
    pub exit: Option<u8>,
    /// The time that the run took.
    pub milliseconds: Option<u64>,
    /// A summary of the files that the run changed.
    pub changes: String,
}

impl Line {
    /// Describes a receipt.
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
                let text = record.summary.clone().unwrap_or_default();
                let actor = record.actor.clone().unwrap_or_default();
                let session = record.session.clone().unwrap_or_default();
                let verdict = record.verdict.clone().unwrap_or_default();
                let at = record.at.clone().unwrap_or_default();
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
        let texts = [
            &mut line.text,
            &mut line.actor,
            &mut line.session,
            &mut line.verdict,
            &mut line.reason,
            &mut line.cwd,
            &mut line.id,
            &mut line.ticket,
            &mut line.run,
        ];
        for text in texts {
            *text = plain(text);
        }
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
        let changes = outcome.changes_in_words();
        let unlike = if outcome.unlike_preview { "unlike its preview" } else { "" };
        let parts = [&ending, &format!("{} ms", outcome.milliseconds), &changes, &some_of(&outcome.hosts), unlike];
        let text = parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(", ");
        let exit = Some(outcome.exit);
        let milliseconds = Some(outcome.milliseconds);
        Self { event: "ended", run, text, exit, milliseconds, changes, ..Self::default() }
    }
}

/// Formats a time in this machine's time zone, as in `2026-03-01 14:30:00`.
pub fn local_time(time: Timestamp) -> String {
    time.to_zoned_datetime(jiff::tz::TimeZone::system()).strftime("%F %T").to_string()
}

/// Says in words how long a lease lasts.
pub fn lasting(until: Timestamp) -> String {
    if until == Timestamp::MAX { "until it is revoked".to_owned() } else { format!("until {}", local_time(until)) }
}

/// The counts of events in a part of the ledger.
#[derive(Debug, Default, Serialize)]
pub struct Tally {
    /// The number of receipts of every kind.
    pub receipts: u64,
    /// The count of each verdict among the actions that ran, were refused or were only judged.
    pub verdicts: std::collections::BTreeMap<Verdict, u64>,
    /// The number of actions that passed the gate.
    pub runs: u64,
    /// The number of refusals with any verdict but VOID.
    pub holds: u64,
    /// The number of refusals with the verdict VOID.
    pub denials: u64,
    /// The number of approvals given to tickets.
    pub approvals: u64,
    /// The number of tickets that were denied, expired or withdrawn.
    pub rejections: u64,
    /// The numbers of files created, modified and deleted.
    pub changes: FileChanges,
}

impl Tally {
    /// Counts one receipt's event.
    pub fn add(&mut self, event: &Event) {
        self.receipts += 1;
        if let Some(request) = event.request()
            && !matches!(event, Event::Trial { .. })
        {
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

/// Calls `visit` with each receipt that the filter admits, oldest first. This reads the whole ledger, and no index.
pub fn each_matching<E: From<VaultError>>(
    vault: &Vault,
    filter: &Filter,
    mut visit: impl FnMut(Receipt) -> Result<(), E>,
) -> Result<(), E> {
    vault.each_entry(0, |entry| {
        let receipt: Receipt = serde_json::from_slice(entry).map_err(VaultError::from)?;
        if !filter.admits(vault, &receipt)? {
            return Ok(());
        }
        visit(receipt)
    })
}
