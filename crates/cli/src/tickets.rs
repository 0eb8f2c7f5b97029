//! `aforge holds`, `approve`, `deny`, `leases`, `halt` and `resume`.

use std::io::{self, Write};

use aforge_federation::CHANGED_RULE;
use aforge_forge::{Answer, Forge, Ticket, TicketStatus};
use jiff::Timestamp;

use crate::Status;
use crate::check::write_json;
use crate::explain::{self, detail};
use crate::terminal::{BAD, GOOD, STRONG, lasting, local_time, out, plain, say};

pub(crate) fn holds(forge: &Forge, json: bool) -> Status {
    let tickets = forge.vault()?.open_tickets(Timestamp::now())?;
    if json {
        tickets.iter().try_for_each(|ticket| write_json(&mut io::stdout().lock(), ticket))?;
        return Ok(0);
    }
    let mut out = out();
    for ticket in &tickets {
        writeln!(
            out,
            "{STRONG}{}{STRONG:#} {}",
            ticket.id,
            explain::briefly(&ticket.request.ruling) + &particulars(ticket)
        )?;
    }
    writeln!(
        out,
        "{}",
        if tickets.is_empty() { "Nothing is waiting." } else { "Answer with `aforge approve ID` or `aforge deny ID`." }
    )?;
    Ok(out.flush().map(|()| 0)?)
}

fn particulars(ticket: &Ticket) -> String {
    let (request, mut text) = (&ticket.request, String::new());
    for (number, line) in request.command.split('\n').enumerate() {
        detail(&mut text, if number == 0 { "command" } else { "      >" }, line);
    }
    let changed = request.ruling.findings.iter().filter(|finding| finding.rule == CHANGED_RULE);
    for (number, line) in changed.flat_map(|finding| &finding.part).flat_map(|part| part.lines()).enumerate() {
        detail(&mut text, if number == 0 { "tool" } else { "" }, line);
    }
    detail(&mut text, "in", &request.cwd.to_string_lossy());
    let who = [Some(&request.actor.name), request.actor.model.as_ref(), request.session.as_ref()];
    detail(&mut text, "from", &who.into_iter().flatten().cloned().collect::<Vec<_>>().join(", "));
    detail(&mut text, "may", &explain::rights(&ticket.rights));
    if ticket.status != TicketStatus::Leased {
        detail(&mut text, "until", &local_time(ticket.expires));
    }
    text
}

pub(crate) fn answer(forge: &Forge, id: &str, answer: Answer) -> Status {
    let ticket = forge.answer(id, answer)?;
    let headline = match ticket.status {
        TicketStatus::Approved => {
            format!("{GOOD}approved:{GOOD:#} this runs once, when it is tried again or if it is waiting")
        }
        TicketStatus::Leased => {
            format!("{GOOD}leased:{GOOD:#} {}; `aforge leases revoke {}` ends that", lease_in_words(&ticket), ticket.id)
        }
        TicketStatus::Closed => return say(&format!("{BAD}revoked:{BAD:#} lease {} allows nothing more", ticket.id)),
        _ => return say(&format!("{BAD}denied:{BAD:#} ticket {} will not run", ticket.id)),
    };
    say(format!("{headline}\n{}", particulars(&ticket)).trim_end())
}

fn lease_in_words(lease: &Ticket) -> String {
    format!("{}, and that is allowed {}", plain(&lease.request.ruling.reason), lasting(lease.expires))
}

pub(crate) fn leases(forge: &Forge, json: bool) -> Status {
    let leases = forge.vault()?.leases(Timestamp::now())?;
    if json {
        return Ok(leases.iter().try_for_each(|lease| write_json(&mut io::stdout().lock(), lease)).map(|()| 0)?);
    }
    let listed = leases
        .iter()
        .map(|lease| format!("{STRONG}{}{STRONG:#} {}\n{}", lease.id, lease_in_words(lease), particulars(lease)));
    match listed.collect::<String>() {
        none if none.is_empty() => say("There are no leases. `aforge approve ID --for 1h` makes one."),
        text => say(&format!("{text}End one with `aforge leases revoke ID`.")),
    }
}

pub(crate) fn halt(forge: &Forge) -> Status {
    forge.halt()?;
    say(&format!(
        "{BAD}halted:{BAD:#} running commands are stopped, and none starts until `aforge resume`; undo still works"
    ))
}

pub(crate) fn resume(forge: &Forge) -> Status {
    if !forge.is_halted() {
        return say("aforge is not halted.");
    }
    forge.resume()?;
    say(&format!("{GOOD}resumed:{GOOD:#} commands run again"))
}
