//! Plans, their steps and their rulings in words.

use std::io::{self, Write};

use aforge_core::Decision;
use aforge_engine::local_time;
use aforge_plans::{Audit, Judged, Record, Stage, Status, StepState};
use anstyle::Style;

use crate::explain::{self, detail};
use crate::output::write_json;
use crate::terminal::{BAD, CAUTION, FAINT, GOOD, STRONG, counted, out, plain, say, some_of, style_of, tell_styled};

const MAX_REASONS: usize = 8;

pub(super) fn exit_status(status: Status) -> u8 {
    match status {
        Status::Completed | Status::Running => 0,
        Status::Failed | Status::RolledBack => 1,
        Status::Held => explain::exit_status(Decision::Hold),
        Status::Denied => explain::exit_status(Decision::Deny),
        Status::Interrupted => 130,
    }
}

fn style_for(status: Status) -> Style {
    match status {
        Status::Completed | Status::Running => GOOD,
        Status::Held | Status::Interrupted => CAUTION,
        Status::Denied | Status::Failed | Status::RolledBack => BAD,
    }
}

pub(super) fn rulings(judged: &[Judged], json: bool) -> crate::error::Status {
    let worst = judged.iter().map(|judged| judged.decision).max().unwrap_or(Decision::Allow);
    if json {
        let verdict = judged.iter().map(|judged| judged.verdict).max();
        write_json(
            &mut io::stdout().lock(),
            &serde_json::json!({"decision": worst, "verdict": verdict, "steps": judged}),
        )?;
        return Ok(explain::exit_status(worst));
    }
    let mut text = String::new();
    for judged in judged {
        let (style, word) = (style_of(judged.decision), judged.decision.word());
        text += &format!(
            "{style}{word:<8}{style:#}{STRONG}{}{STRONG:#}: {} {FAINT}({}){FAINT:#}\n",
            judged.title(),
            plain(&judged.reason),
            judged.verdict
        );
    }
    let count = |is_wanted: fn(&&Judged) -> bool| judged.iter().filter(is_wanted).count();
    let (held, leased) = (count(|it| it.decision == Decision::Hold && !it.needs_lease), count(|it| it.needs_lease));
    let leases = if leased > 0 { format!(", and {}", counted(leased, "lease")) } else { String::new() };
    let summary = match worst {
        Decision::Deny => "No step would run, and no approval can allow it.".to_owned(),
        Decision::Hold if held == 0 => format!("It needs {}.", counted(leased, "lease")),
        Decision::Hold => format!("It needs one approval, for {}{leases}.", counted(held, "command")),
        Decision::Allow => "It needs no approval.".to_owned(),
    };
    say(&(text + &summary)).map(|_| explain::exit_status(worst))
}

pub(super) fn step_in_words(state: &StepState) -> String {
    let (style, word) = match (state.stage, &state.cause) {
        (Stage::Failed, _) if state.is_missing() => {
            return format!("{CAUTION}{:<13}{CAUTION:#}{}\n", "missing", state.name);
        }
        (Stage::Failed | Stage::RollbackFailed, _) => (BAD, "failed".to_owned()),
        (Stage::RolledBack, _) => (CAUTION, state.stage.to_string()),
        (_, Some(_)) if state.is_held => (CAUTION, "held".to_owned()),
        (_, Some(_)) => (CAUTION, "to retry".to_owned()),
        (Stage::Done, _) => (GOOD, state.stage.to_string()),
        (stage, _) => (FAINT, stage.to_string()),
    };
    let part = if state.stage == Stage::RollbackFailed { " (rollback)" } else { "" };
    let cause = state.cause.as_deref().map(|cause| format!(": {}", plain(cause))).unwrap_or_default();
    let time = if state.runs.is_empty() {
        String::new()
    } else {
        format!(" {FAINT}({:.1} s){FAINT:#}", state.milliseconds as f64 / 1e3)
    };
    let headline = format!("{style}{word:<13}{style:#}{}{part}{cause}{time}\n", state.name);
    state.printed.lines().fold(headline, |text, line| format!("{text}  {FAINT}|{FAINT:#} {}\n", plain(line)))
}

fn ending_in_words(record: &Record, waits: bool) -> String {
    let (style, id) = (style_for(record.status), &record.id);
    let mut text = format!("{style}{}:{style:#} {} {FAINT}({id}){FAINT:#}\n", record.status, plain(&record.name));
    record.reasons.iter().take(MAX_REASONS).for_each(|reason| detail(&mut text, "why", reason));
    if record.reasons.len() > MAX_REASONS {
        detail(&mut text, "why", &format!("{} more, which --json lists", record.reasons.len() - MAX_REASONS));
    }
    record.audit.iter().for_each(|audit| add_audit(&mut text, audit));
    Some(some_of(&record.artifacts))
        .filter(|names| !names.is_empty())
        .inspect(|names| detail(&mut text, "made", names));
    record.provenance.iter().for_each(|path| detail(&mut text, "signed", &path.to_string_lossy()));
    record.files.iter().for_each(|files| detail(&mut text, "files", files));
    record.left.iter().for_each(|left| detail(&mut text, "left", left));
    for earlier in record.follows.iter().filter(|_| record.begun_by.is_none()) {
        detail(
            &mut text,
            "note",
            &format!("this starts afresh; `aforge plan resume {earlier}` goes on with its unfinished run instead"),
        );
    }
    let resume = format!("`aforge plan resume {id}`");
    let abort = format!("`aforge plan resume {id} --abort` rolls it back");
    let next = match record.status {
        Status::Held if waits => {
            format!("a person can run {}, and this waits for the answer", record.approvals_needed())
        }
        Status::Held if record.tickets.is_empty() => format!("mend that, and then run {resume}"),
        Status::Held if record.begun_by.is_none() => {
            format!(
                "nothing has run; a person can run {}, and then the same command runs the plan",
                record.approvals_needed()
            )
        }
        Status::Held => format!("a person can run {}, and then {resume} goes on", record.approvals_needed()),
        Status::Denied => "nothing has run".to_owned(),
        Status::Interrupted if record.unsettled().next().is_some() => format!("if it did not, {abort}"),
        Status::Interrupted => format!("{resume} goes on, and {abort}"),
        Status::Failed if record.keeps => format!("all is left as it is; {resume} tries again, and {abort}"),
        Status::Failed => format!("the rollback is not complete; {resume} tries the rest of it again"),
        Status::Running | Status::Completed | Status::RolledBack => return text,
    };
    detail(&mut text, "next", &next);
    for state in record.in_doubt().chain(record.unsettled()).filter(|_| record.status != Status::Failed) {
        let name = aforge_core::shell_quote(state.name.as_bytes());
        detail(
            &mut text,
            "or",
            &format!("if {name} did take effect, a person can run `aforge plan resume {id} --done {name}`"),
        );
    }
    text
}

fn add_audit(text: &mut String, audit: &Audit) {
    audit.findings.iter().for_each(|found| detail(text, "found", &found.to_string()));
    let named = |status: &str| -> Vec<&str> {
        audit.scanners.iter().filter(|scanned| scanned.status == status).map(|scanned| scanned.name.as_str()).collect()
    };
    let summary = match named("ran").join(", ") {
        none if none.is_empty() => "no scanner ran, so nothing is known".to_owned(),
        ran => format!("{}, of which {} HIGH or CRITICAL, from {ran}", counted(audit.total, "finding"), audit.severe),
    };
    detail(text, "audit", &summary);
    Some(named("missing").join(", ")).filter(|names| !names.is_empty()).inspect(|names| detail(text, "missing", names));
    for scanned in audit.scanners.iter().filter(|scanned| scanned.status == "failed") {
        detail(text, "failed", &format!("{}: {}", scanned.name, scanned.problem.as_deref().unwrap_or_default()));
    }
    detail(text, "sarif", &audit.sarif.to_string_lossy());
    audit.ticket.iter().for_each(|ticket| detail(text, "raised", &format!("ticket {ticket} (HOLD_888)")));
}

pub(super) fn tell_ending(record: &Record, waits: bool) {
    tell_styled(&format!("aforge: {}", ending_in_words(record, waits)));
}

pub(super) fn status(record: &Record, json: bool) -> crate::error::Status {
    if json {
        return Ok(write_json(&mut io::stdout().lock(), &record.as_json()).map(|()| 0)?);
    }
    let steps: String = record.steps.iter().map(step_in_words).collect();
    say((steps + &ending_in_words(record, false)).trim_end())
}

pub(super) fn list(records: &[Record], json: bool) -> crate::error::Status {
    if json {
        return Ok(records
            .iter()
            .rev()
            .try_for_each(|record| write_json(&mut io::stdout().lock(), record))
            .map(|()| 0)?);
    }
    let mut out = out();
    for Record { id, status, name, actor, created, .. } in records.iter().rev() {
        let (style, time) = (style_for(*status), local_time(*created));
        writeln!(
            out,
            "{STRONG}{id}{STRONG:#} {time} {style}{status:<12}{style:#}{} {FAINT}({}){FAINT:#}",
            plain(name),
            plain(actor)
        )?;
    }
    out.flush().map(|()| drop(out))?;
    say(if records.is_empty() { "No plan has run here." } else { "`aforge plan status ID` shows one plan's steps." })
}
