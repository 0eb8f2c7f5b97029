//! The `diff`, `undo` and `ticket_status` tools.

use std::time::Duration;

use aforge_core::{Digest, Ending, Operation, Secrets, ToolStep};
use aforge_engine::{DatabaseDiff, EngineError, PastRun, Reply, Whose};
use aforge_snapshot::{Change, Selection};
use aforge_vault::{Ticket, TicketStatus};
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

use crate::call::Worked;
use crate::{Call, ToolAnswer, ToolError, ToolReply};

const MAX_DIFF_LEN: usize = 256 << 10;
const MAX_PATHS: usize = 1000;
const MAX_WAIT: u32 = 50;

#[derive(Deserialize, JsonSchema)]
pub(crate) struct RunArguments {
    /// With none, your last run that changed the project.
    run_id: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
pub(crate) struct TicketArguments {
    #[serde(alias = "id")]
    ticket_id: String,
    /// How long to wait for an answer, up to 50.
    wait_seconds: Option<u32>,
}

/// Says where a tool looks for the caller's last run, when it is given no id.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Reach {
    ThisSession,
    AnySession,
}

fn past_run(call: &Call, arguments: &RunArguments, reach: Reach) -> Result<PastRun, ToolError> {
    call.caller.needs_to_act()?;
    call.needs_good_standing()?;
    // With no id, the run that is meant is the caller's own last one, whoever has worked since.
    let own = Whose::Own { actor: &call.caller.name, session: call.caller.session.as_deref() };
    let whose = if arguments.run_id.is_some() { Whose::Anyones } else { own };
    let open = |whose: Whose<'_>| call.tools.engine.past_run(arguments.run_id.as_deref(), &call.context.cwd, whose);
    let past = match open(whose) {
        Err(EngineError::NothingToUndo) if reach == Reach::AnySession => open(Whose::Anyones)?,
        past => past?,
    };
    let run = past.record.id.split('-').next().unwrap_or_default();
    let intent = call.tools.engine.vault()?.receipt(run)?;
    let request = intent.as_ref().and_then(|intent| intent.event.request());
    let is_theirs = request.is_some_and(|request| call.caller.sees(&request.actor.name));
    match is_theirs && past.context.project() == call.context.project() {
        true => Ok(past),
        false => Err(ToolError::Forbidden(format!(
            "run {run} is not one of yours in this project; give the run_id of one that is"
        ))),
    }
}

/// A diff shows what is in files, so it is judged as a read of each file that it would show.
pub(crate) fn diff(call: &mut Call, arguments: RunArguments) -> Result<ToolReply, ToolError> {
    let past = past_run(call, &arguments, Reach::AnySession)?;
    let all = past.store.changes(&past.record)?;
    let changes: Vec<&Change> = Change::real_among(&all).filter(|change| !change.is_in_git()).collect();
    let mut steps = vec![ToolStep::List(past.context.cwd.to_string_lossy().into_owned())];
    for change in changes.iter().take(MAX_PATHS).filter(|change| shows_contents(&past, change)) {
        steps.push(ToolStep::Read(change.path.to_string_lossy().into_owned()));
    }
    let input = Digest::of_bytes(past.record.id.as_bytes());
    call.carry_out(call.request(Operation::Tool { name: "diff".to_owned(), steps, input }), |_, _| {
        unified_diff(&past, &changes, &past.secrets_in(&all)?)
    })
}

fn shows_contents(past: &PastRun, change: &Change) -> bool {
    !change.is_only_folder() && !past.context.is_secret(&change.path) && !past.context.hides(&change.path)
}

fn unified_diff(past: &PastRun, changes: &[&Change], secrets: &Secrets) -> Result<Worked, ToolError> {
    let mut paths = Vec::new();
    let mut diff = String::new();
    let mut is_cut = changes.len() > MAX_PATHS;
    for change in changes.iter().take(MAX_PATHS) {
        let path = change.path.strip_prefix(&past.context.cwd).unwrap_or(&change.path).to_string_lossy();
        paths.push(json!({"path": path, "change": change.word()}));
        if diff.len() > MAX_DIFF_LEN {
            is_cut = true;
            continue;
        }
        if shows_contents(past, change)
            && let Some(hunks) = past.store.hunks(change, MAX_DIFF_LEN as u64)?
            && !hunks.is_empty()
        {
            diff += &format!("--- a/{path}\n+++ b/{path}\n{}", secrets.mask(&hunks));
        }
    }
    let describe = |it: DatabaseDiff| json!({"name": it.name, "change": it.word, "tables": it.tables});
    let databases: Vec<_> = past.database_diffs()?.into_iter().map(describe).collect();
    let fields =
        json!({"run_id": past.record.id, "paths": paths, "databases": databases, "diff": diff, "truncated": is_cut});
    Ok(Worked::showing(fields, "a diff", diff))
}

pub(crate) fn undo(call: &mut Call, arguments: RunArguments) -> Result<ToolReply, ToolError> {
    let past = past_run(call, &arguments, Reach::ThisSession)?;
    let (plan, run) = (past.store.plan_undo(&past.record, Selection::default())?, past.record.id.clone());
    if past.touches_guarded(&plan) {
        return Err(ToolError::Forbidden(format!(
            "that would change guarded files, or files outside the project; a person can run `aforge undo {run}`"
        )));
    }
    call.context = call.tools.engine.context_of_store(past.store.root())?;
    let completed = match call.execute(call.request(past.undoing(false, &[])), None)? {
        Reply::Completed(completed) => completed,
        Reply::Refused(refusal) => return Ok(refusal.into()),
    };
    let (left, changes) = (past.describe_left(&completed.report.left), completed.report.outcome.changes);
    if completed.report.outcome.ending == Ending::Exited(1) {
        return Err(ToolError::Conflict(format!(
            "the rest is undone, but not {}; a person can run `aforge undo {run} --force`",
            left.join("; nor ")
        )));
    }
    let lasting = call.tools.engine.lasting_effects(&past)?;
    let fields = json!({"undone": run, "changes": changes, "databases": completed.report.outcome.databases, "left": left, "lasting_effects": lasting});
    Ok(ToolAnswer::of(&completed, fields).into())
}

pub(crate) fn ticket_status(call: &mut Call, arguments: TicketArguments) -> Result<ToolReply, ToolError> {
    let timeout = Duration::from_secs(arguments.wait_seconds.unwrap_or(0).min(MAX_WAIT).into());
    call.tools.engine.wait_for(&ticket_named(call, &arguments.ticket_id)?, timeout)?;
    let ticket = ticket_named(call, &arguments.ticket_id)?;
    let (command, reason) = (&ticket.request.command, &ticket.request.ruling.reason);
    let fields = json!({"ticket_id": ticket.id, "status": status_of(&ticket), "command": command, "reason": reason, "expires": ticket.expires});
    Ok(ToolAnswer::unjudged(fields).into())
}

/// Finds a ticket that the caller may see.
pub fn ticket_named(call: &Call, id: &str) -> Result<Ticket, ToolError> {
    call.caller.needs(!call.caller.is_anonymous(), "tickets take a key")?;
    let ticket = call.tools.engine.vault()?.ticket(&id.trim().to_lowercase())?;
    ticket
        .filter(|ticket| call.caller.sees(&ticket.request.actor.name))
        .ok_or(ToolError::NotFound("you have no ticket with that id".to_owned()))
}

/// Returns a ticket's status in upstream's words.
pub fn status_of(ticket: &Ticket) -> &'static str {
    match ticket.status {
        TicketStatus::Denied => "REJECTED",
        TicketStatus::Closed => "CLOSED",
        TicketStatus::Expired => "EXPIRED",
        _ if ticket.expires <= Timestamp::now() => "EXPIRED",
        TicketStatus::Open => "PENDING",
        TicketStatus::Approved | TicketStatus::Leased => "APPROVED",
    }
}
