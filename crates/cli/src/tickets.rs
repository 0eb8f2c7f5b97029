//! `aforge holds`, `approve`, `deny`, `leases`, `halt` and `resume`.

use std::collections::HashSet;
use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use aforge_core::{Preview, RuleId};
use aforge_engine::{Engine, Waited, Well, lasting, local_time, person};
use aforge_integrations::{TicketView, acknowledgement};
use aforge_vault::{Answer, Ticket, TicketStatus};
use jiff::Timestamp;

use crate::channels;
use crate::diff::colour_of;
use crate::error::{CliError, Status};
use crate::explain::detail;
use crate::output::write_json;
use crate::terminal::{BAD, CAUTION, FAINT, GOOD, STRONG, discard_typed_ahead, has_input, out, plain, say, tell};

pub(crate) const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// After a ticket has been answered elsewhere, what is typed for this long is taken to have been meant for that one.
const SECOND_THOUGHTS: Duration = Duration::from_millis(1500);

/// An agent sees no preview, and nothing of the person's own data.
pub(crate) fn holds(engine: &Engine, json: bool, is_agent: bool) -> Status {
    let (mut tickets, well) = (engine.open_tickets()?, engine.well().ok().flatten().filter(|_| !is_agent));
    for ticket in tickets.iter_mut().filter(|_| is_agent) {
        ticket.preview = Preview::none("it is shown only to a person");
    }
    tickets.iter().try_for_each(|ticket| show(engine, ticket, well.as_ref(), json))?;
    match (json, tickets.is_empty()) {
        (true, _) => Ok(0),
        (_, true) => say("Nothing is waiting."),
        (_, false) => say("Answer with `aforge approve ID` or `aforge deny ID`."),
    }
}

fn show(engine: &Engine, ticket: &Ticket, well: Option<&Well>, json: bool) -> Result<(), CliError> {
    #[derive(serde::Serialize)]
    struct Beside<'a> {
        #[serde(flatten)]
        ticket: &'a Ticket,
        #[serde(skip_serializing_if = "Option::is_none")]
        well: Option<&'a Well>,
    }
    match json {
        true => Ok(write_json(&mut io::stdout().lock(), &Beside { ticket, well })?),
        false => say(shown(engine, ticket, well).trim_end()).map(drop),
    }
}

pub(crate) fn shown(engine: &Engine, ticket: &Ticket, well: Option<&Well>) -> String {
    let (card, verdict) = (TicketView::of(ticket, &engine.folders.home, well), ticket.request.ruling.verdict);
    let mut text = format!(
        "{STRONG}{}{STRONG:#} {CAUTION}held:{CAUTION:#} it waits for a person {FAINT}({verdict}){FAINT:#}\n",
        card.id
    );
    card.lines().for_each(|(label, line)| detail(&mut text, label, line));
    for (label, line) in &card.details {
        let (label, style) =
            if *label == "diff" { ("      |", colour_of(line)) } else { (*label, anstyle::Style::new()) };
        text += &format!("  {FAINT}{label:<8}{FAINT:#}{style}{line}{style:#}\n");
    }
    detail(&mut text, "until", &local_time(ticket.expires));
    text
}

/// Shows each ticket as it comes, and on a terminal asks about it.
pub(crate) fn watch(engine: &Engine, json: bool) -> Status {
    let (mut seen, asks) = (HashSet::new(), !json && io::stdin().is_terminal() && io::stdout().is_terminal());
    channels::start(engine)?;
    tell(GOOD, "watching", "each ticket is shown here as it comes; Ctrl-C ends this");
    loop {
        let open = engine.open_tickets()?;
        seen.retain(|id| open.iter().any(|ticket| ticket.id == *id));
        let Some(ticket) = open.into_iter().find(|ticket| seen.insert(ticket.id.clone())) else {
            std::thread::sleep(POLL_INTERVAL);
            continue;
        };
        show(engine, &ticket, engine.well().ok().flatten().as_ref(), json)?;
        if asks && !ask(engine, &ticket)? {
            return Ok(0);
        }
    }
}

/// Says whether the person is still there.
fn ask(engine: &Engine, ticket: &Ticket) -> Result<bool, CliError> {
    loop {
        discard_typed_ahead();
        let mut prompt = out();
        write!(prompt, "{STRONG}Approve, deny or skip? [a/d/s]{STRONG:#} ").and_then(|()| prompt.flush())?;
        drop(prompt);
        while !has_input(POLL_INTERVAL) {
            if engine.wait_for(ticket, Duration::ZERO)? != Waited::Unanswered {
                say(&format!("\nTicket {} no longer waits.", ticket.id))?;
                std::thread::sleep(SECOND_THOUGHTS);
                return Ok(true);
            }
        }
        let mut typed = String::new();
        if io::stdin().read_line(&mut typed)? == 0 {
            return Ok(false);
        }
        let answer = match typed.trim().to_lowercase().as_str() {
            "a" | "approve" | "y" | "yes" => Answer::Approve,
            "d" | "deny" | "n" | "no" => Answer::Deny,
            "s" | "skip" => return Ok(true),
            _ => continue,
        };
        let reply =
            engine.answer(&ticket.id, answer).map_or_else(|error| error.to_string(), |ticket| acknowledgement(&ticket));
        return say(&format!("{}\n", plain(&reply))).map(|_| true);
    }
}

fn particulars(engine: &Engine, ticket: &Ticket) -> String {
    let (card, mut text) = (TicketView::of(ticket, &engine.folders.home, None), String::new());
    let wanted = card.lines().filter(|(label, _)| !["why", "also", "safer", "preview"].contains(label));
    wanted.for_each(|(label, line)| detail(&mut text, label, line));
    if ticket.status != TicketStatus::Leased {
        detail(&mut text, "until", &local_time(ticket.expires));
    }
    text
}

pub(crate) fn answer(engine: &Engine, id: &str, answer: Answer) -> Status {
    let ticket = engine.answer(id, answer)?;
    let headline = match ticket.status {
        TicketStatus::Approved if ticket.request.ruling.has(&RuleId::GuardReverted) => {
            return say(&format!("{GOOD}approved:{GOOD:#} the change that was put back is made again"));
        }
        TicketStatus::Approved => {
            format!("{GOOD}approved:{GOOD:#} this runs once, when it is tried again or if it is waiting")
        }
        TicketStatus::Open => format!("{CAUTION}approved once:{CAUTION:#} it still needs a second, different person"),
        TicketStatus::Leased => {
            format!("{GOOD}leased:{GOOD:#} {}; `aforge leases revoke {}` ends that", lease_in_words(&ticket), ticket.id)
        }
        TicketStatus::Closed => return say(&format!("{BAD}revoked:{BAD:#} lease {} allows nothing more", ticket.id)),
        _ => return say(&format!("{BAD}denied:{BAD:#} ticket {} will not run", ticket.id)),
    };
    say(format!("{headline}\n{}", particulars(engine, &ticket)).trim_end())
}

fn lease_in_words(lease: &Ticket) -> String {
    format!("{}, and that is allowed {}", plain(&lease.request.ruling.reason), lasting(lease.expires))
}

pub(crate) fn leases(engine: &Engine, json: bool) -> Status {
    let leases = engine.vault()?.leases(Timestamp::now())?;
    if json {
        return Ok(leases.iter().try_for_each(|lease| write_json(&mut io::stdout().lock(), lease)).map(|()| 0)?);
    }
    let listed = leases.iter().map(|lease| {
        format!("{STRONG}{}{STRONG:#} {}\n{}", lease.id, lease_in_words(lease), particulars(engine, lease))
    });
    match listed.collect::<String>() {
        none if none.is_empty() => say("There are no leases. `aforge approve ID --for 1h` makes one."),
        text => say(&format!("{text}End one with `aforge leases revoke ID`.")),
    }
}

pub(crate) fn halt(engine: &Engine, is_for_team: bool) -> Status {
    let (place, flag) = match (is_for_team && engine.database.is_none(), engine.membership()) {
        (true, _) => engine.halt_team(true).map(|()| (" on every machine", " --team"))?,
        (_, member) => engine.halt(person()).map(|()| (member.map_or("", |_| " on this machine"), ""))?,
    };
    let until = format!("none starts until `aforge resume{flag}`; undo still works");
    say(&format!("{BAD}halted:{BAD:#} running commands are stopped{place}, and {until}"))
}

pub(crate) fn resume(engine: &Engine, is_for_team: bool) -> Status {
    if !engine.is_halted() {
        return say("aforge is not halted.");
    } else if is_for_team && engine.database.is_none() {
        engine.halt_team(false)?;
    } else {
        engine.resume(person())?;
        if engine.is_team_halted() {
            return Err(CliError::Other(
                "the whole team is halted; an approver can run `aforge resume --team`".to_owned(),
            ));
        }
    }
    say(&format!("{GOOD}resumed:{GOOD:#} commands run again"))
}
