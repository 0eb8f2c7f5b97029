//! `aforge log`.

use std::io::Write;

use aforge_core::{Ending, Event, Outcome, Receipt, Request};
use aforge_forge::{Forge, VaultError};
use jiff::tz::TimeZone;

use crate::explain::word_for;
use crate::report::changes_in_words;
use crate::terminal::{FAINT, GOOD, STRONG, counted, lasting, out, plain, some_of, style_of};
use crate::{Failure, Status, vault};

const DEFAULT_LENGTH: u32 = 50;
const COMMAND_WIDTH: usize = 100;
/// Enough of an id to give to `undo --session`.
const SESSION_WIDTH: usize = 18;

pub(crate) fn log(forge: &Forge, json: bool, last: Option<u32>) -> Status {
    if json {
        return vault::export(forge, last);
    }
    let (mut out, zone, mut is_empty) = (out(), TimeZone::system(), true);
    forge.vault()?.each_entry(last.or(Some(DEFAULT_LENGTH)), |entry| {
        let receipt: Receipt = serde_json::from_slice(entry).map_err(VaultError::from)?;
        let time = receipt.time.to_zoned_datetime(zone.clone());
        is_empty = false;
        Ok::<_, Failure>(writeln!(
            out,
            "{} {FAINT}{}{FAINT:#} {}",
            receipt.id,
            time.strftime("%F %T"),
            described(&receipt.event)
        )?)
    })?;
    if is_empty {
        writeln!(out, "Nothing is recorded yet. Try `aforge run -c ls`.")?;
    }
    Ok(out.flush().map(|()| 0)?)
}

fn described(event: &Event) -> String {
    let control =
        |word: &str, what: &str, by: &str| format!("{STRONG}{word:<8}{STRONG:#} {}by {}", plain(what), plain(by));
    let ticket_of = |ticket: &Option<String>| ticket.as_ref().map(|id| format!(", ticket {id}")).unwrap_or_default();
    match event {
        Event::Intent { request, tier, ticket, .. } => {
            format!(
                "{GOOD}{:<8}{GOOD:#} {} {FAINT}({}, {tier}{}){FAINT:#}",
                "ran",
                command_of(request),
                request.ruling.verdict,
                ticket_of(ticket)
            )
        }
        Event::Refusal { request, ticket, .. } => {
            let (style, word) = (style_of(request.ruling.decision), word_for(request.ruling.decision));
            format!(
                "{style}{word:<8}{style:#} {} {FAINT}({}{}){FAINT:#}",
                command_of(request),
                request.ruling.verdict,
                ticket_of(ticket)
            )
        }
        Event::Decision { request, ticket, .. } => {
            let style = style_of(request.ruling.decision);
            format!(
                "{style}{:<8}{style:#} {} {FAINT}({}{}){FAINT:#}",
                "judged",
                command_of(request),
                request.ruling.verdict,
                ticket_of(ticket)
            )
        }
        Event::Seal { actor, summary, .. } => {
            control("sealed", &format!("{} ", summary.chars().take(COMMAND_WIDTH).collect::<String>()), &actor.name)
        }
        Event::Actor { name, band: Some(band), by } => control("added", &format!("actor {name} ({band}) "), by),
        Event::Actor { name, band: None, by } => control("removed", &format!("actor {name} "), by),
        Event::Outcome { run, outcome } => {
            format!("{FAINT}{:<8} {run}: {}{FAINT:#}", "ended", plain(&ending_of(outcome)))
        }
        Event::JobEnded { run, outcome } => {
            format!("{FAINT}{:<8} {run}-job: {}{FAINT:#}", "ended", plain(&ending_of(outcome)))
        }
        Event::Approve { ticket, by, until: None } => control("approved", &format!("ticket {ticket} "), by),
        Event::Approve { ticket, by, until: Some(until) } => {
            control("leased", &format!("ticket {ticket} {} ", lasting(*until)), by)
        }
        Event::Revoke { ticket, by } => control("revoked", &format!("lease {ticket} "), by),
        Event::Deny { ticket, by } => control("denied", &format!("ticket {ticket} "), by),
        Event::Pin { server, tools, by } => control(
            "pinned",
            &format!("{} of {server} ", counted(tools.len(), "tool")),
            by.as_deref().unwrap_or("first sight"),
        ),
        Event::Halt { by } => control("halted", "", by),
        Event::Resume { by } => control("resumed", "", by),
        Event::Trust { project, policy, by } => {
            control(if policy.is_some() { "trusted" } else { "untrusted" }, &format!("{} ", project.display()), by)
        }
    }
}

fn command_of(request: &Request) -> String {
    let start: String = request.command.chars().take(COMMAND_WIDTH).collect();
    let command = plain(&start) + if start.len() < request.command.len() { "…" } else { "" };
    let session =
        request.session.iter().map(|session| format!(" {}", session.chars().take(SESSION_WIDTH).collect::<String>()));
    match format!("{}{}", request.actor.name, session.collect::<String>()) {
        caller if caller == "cli" => command,
        caller => format!("{FAINT}[{}]{FAINT:#} {command}", plain(&caller)),
    }
}

fn ending_of(outcome: &Outcome) -> String {
    let ending = match &outcome.ending {
        Ending::Exited(status) => format!("exit {status}"),
        Ending::Signalled(signal) => format!("signal {signal}"),
        Ending::TimedOut => "timed out".to_owned(),
        Ending::Halted => "halted".to_owned(),
        Ending::MemoryLimit | Ending::ProcessLimit | Ending::OutputLimit => "over a limit".to_owned(),
        Ending::Delegated => return "left to the caller".to_owned(),
        Ending::Failed(cause) => format!("failed: {cause}"),
    };
    let parts =
        [ending, format!("{} ms", outcome.milliseconds), changes_in_words(outcome.changes), some_of(&outcome.hosts)];
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(", ")
}
