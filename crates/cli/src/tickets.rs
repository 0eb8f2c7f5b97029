//! `aforge holds`, `approve`, `deny`, `halt` and `resume`.

use std::io::{self, Write};

use aforge_forge::{Forge, Ticket};
use jiff::Timestamp;
use jiff::tz::TimeZone;

use crate::Status;
use crate::check::write_json;
use crate::explain::{self, detail};
use crate::terminal::{BAD, GOOD, STRONG, out, say};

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
    detail(&mut text, "in", &request.cwd.to_string_lossy());
    let who = [Some(&request.actor.name), request.actor.model.as_ref(), request.session.as_ref()];
    detail(&mut text, "from", &who.into_iter().flatten().cloned().collect::<Vec<_>>().join(", "));
    detail(&mut text, "may", &explain::rights(&ticket.rights));
    detail(&mut text, "until", &ticket.expires.to_zoned_datetime(TimeZone::system()).strftime("%F %T").to_string());
    text
}

pub(crate) fn answer(forge: &Forge, id: &str, approve: bool) -> Status {
    let (ticket, mut out) = (forge.answer(id, approve)?, out());
    match approve {
        true => write!(
            out,
            "{GOOD}approved:{GOOD:#} this command runs once, when it is tried again or if it is waiting\n{}",
            particulars(&ticket)
        )?,
        false => writeln!(out, "{BAD}denied:{BAD:#} ticket {} will not run", ticket.id)?,
    }
    Ok(out.flush().map(|()| 0)?)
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
