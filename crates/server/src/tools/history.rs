//! The `diff`, `undo` and `ticket_status` tools.

use std::time::Duration;

use aforge_core::Operation;
use aforge_engine::PastRun;
use aforge_snapshot::Change;
use aforge_vault::{Ticket, TicketStatus};
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::call::Call;
use crate::{ApiError, reply};

const MAX_DIFF_LEN: usize = 256 << 10;
const MAX_PATHS: usize = 1000;
const MAX_WAIT: u32 = 50;

#[derive(Deserialize, JsonSchema)]
pub(crate) struct RunArguments {
    /// With none, the last run that changed the project.
    run_id: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
pub(crate) struct TicketArguments {
    #[serde(alias = "id")]
    ticket_id: String,
    /// How long to wait for an answer, up to 50.
    wait_seconds: Option<u32>,
}

fn past_run(call: &Call, arguments: &RunArguments) -> Result<PastRun, ApiError> {
    call.caller.needs_to_act().and(call.needs_good_standing())?;
    let past = call.server.engine.past_run(arguments.run_id.as_deref(), &call.context.cwd)?;
    let run = past.record.id.split('-').next().unwrap_or_default();
    let intent = call.server.engine.vault()?.receipt(run)?;
    let is_theirs = intent
        .as_ref()
        .and_then(|intent| intent.event.request())
        .is_some_and(|request| call.caller.sees(&request.actor.name));
    match is_theirs && past.context.project() == call.context.project() {
        true => Ok(past),
        false => Err(ApiError::Forbidden(format!(
            "run {run} is not one of yours in this project; give the run_id of one that is"
        ))),
    }
}

pub(crate) fn diff(call: &mut Call, arguments: RunArguments) -> Result<Value, ApiError> {
    let past = past_run(call, &arguments)?;
    let (changes, mut paths, mut diff, mut is_cut) =
        (past.store.changes(&past.record)?, Vec::new(), String::new(), false);
    for change in Change::real_among(&changes).filter(|change| !change.is_in_git()) {
        let path = change.path.strip_prefix(&past.context.cwd).unwrap_or(&change.path).to_string_lossy();
        is_cut |= paths.len() == MAX_PATHS || diff.len() > MAX_DIFF_LEN;
        if paths.len() < MAX_PATHS {
            paths.push(json!({"path": path, "change": change.word()}));
        }
        if is_cut || past.context.is_secret(&change.path) || past.context.hides(&change.path) {
            continue;
        }
        if let Some(hunks) = past.store.hunks(change, MAX_DIFF_LEN as u64)?.filter(|hunks| !hunks.is_empty()) {
            diff += &format!("--- a/{path}\n+++ b/{path}\n{hunks}");
        }
    }
    call.screened(json!({"run_id": past.record.id, "paths": paths, "diff": diff, "truncated": is_cut}), "a diff", &diff)
}

pub(crate) fn undo(call: &mut Call, arguments: RunArguments) -> Result<Value, ApiError> {
    let past = past_run(call, &arguments)?;
    let (plan, run) = (past.store.plan_undo(&past.record)?, past.record.id.clone());
    if past.touches_guarded(&plan) {
        return Err(ApiError::Forbidden(format!(
            "that would change guarded files, or files outside the project; a person can run `aforge undo {run}`"
        )));
    } else if let Some(path) = plan.conflicts.first() {
        return Err(ApiError::Conflict(format!(
            "{} has changed again since, or may be the work of another run; a person can run `aforge undo {run} --force`",
            path.display()
        )));
    }
    let unnamed: Vec<String> = past.unnamed_among(&plan).into_iter().take(100).collect();
    call.context = past.context;
    call.perform(call.action(Operation::Undo { run: run.clone(), force: false }), |_, passed| {
        Ok(reply::merged(
            passed.reply,
            json!({"undone": run, "changes": passed.ran.outcome.changes, "unnamed_paths": unnamed}),
        ))
    })
}

pub(crate) fn ticket_status(call: &mut Call, arguments: TicketArguments) -> Result<Value, ApiError> {
    let timeout = Duration::from_secs(arguments.wait_seconds.unwrap_or(0).min(MAX_WAIT).into());
    call.server.engine.wait_for(&ticket_named(call, &arguments.ticket_id)?, timeout)?;
    let ticket = ticket_named(call, &arguments.ticket_id)?;
    let (command, reason) = (&ticket.request.command, &ticket.request.ruling.reason);
    Ok(
        json!({"ticket_id": ticket.id, "status": status_of(&ticket), "command": command, "reason": reason, "expires": ticket.expires}),
    )
}

pub(crate) fn ticket_named(call: &Call, id: &str) -> Result<Ticket, ApiError> {
    call.caller.needs(!call.caller.is_anonymous(), "tickets take a key")?;
    let ticket = call.server.engine.vault()?.ticket(&id.trim().to_lowercase())?;
    ticket
        .filter(|ticket| call.caller.sees(&ticket.request.actor.name))
        .ok_or(ApiError::NotFound("you have no ticket with that id".to_owned()))
}

pub(crate) fn status_of(ticket: &Ticket) -> &'static str {
    match ticket.status {
        TicketStatus::Denied => "REJECTED",
        TicketStatus::Closed => "CLOSED",
        TicketStatus::Expired => "EXPIRED",
        _ if ticket.expires <= Timestamp::now() => "EXPIRED",
        TicketStatus::Open => "PENDING",
        TicketStatus::Approved | TicketStatus::Leased => "APPROVED",
    }
}
