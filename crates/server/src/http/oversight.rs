//! The routes for a person: tickets and the ledger.

use aforge_core::{Event, Receipt, Verdict};
use aforge_integrations::acknowledgement;
use aforge_tools::history::{status_of, ticket_named};
use aforge_tools::{Call, parse};
use aforge_vault::{Answer, Ticket};
use jiff::{SignedDuration, Timestamp};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::routes::Asked;
use crate::{ApiError, verbs};

const DEFAULT_LIMIT: u16 = 100;
const MAX_LISTED: u16 = 1000;

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct Filter {
    status: Option<String>,
    session_id: Option<String>,
    verdict: Option<String>,
    #[schemars(with = "Option<String>")]
    since: Option<Timestamp>,
    #[schemars(with = "Option<String>")]
    until: Option<Timestamp>,
    limit: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct Choice {
    /// Unless the path has it.
    #[serde(alias = "holdId")]
    ticket_id: Option<String>,
    #[serde(alias = "verdict")]
    decision: Word,
    /// How long an approval lasts. It is for one run unless this says otherwise.
    #[serde(default)]
    lasts: Length,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "UPPERCASE")]
enum Word {
    #[serde(alias = "APPROVED")]
    Approve,
    #[serde(alias = "REJECTED")]
    Reject,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Length {
    #[default]
    Once,
    Hour,
    Always,
}

impl Filter {
    fn limit(&self) -> Result<usize, ApiError> {
        let limit = self
            .limit
            .as_ref()
            .map_or(Ok(DEFAULT_LIMIT), |limit| limit.parse())
            .ok()
            .filter(|limit| *limit <= MAX_LISTED);
        limit.map(usize::from).ok_or(ApiError::Invalid(format!("`limit` is a number up to {MAX_LISTED}")))
    }

    fn admits(&self, time: Timestamp, session: Option<&String>, verdict: Option<Verdict>) -> bool {
        self.since.is_none_or(|since| time >= since)
            && self.until.is_none_or(|until| time <= until)
            && self.session_id.as_ref().is_none_or(|wanted| session == Some(wanted))
            && self
                .verdict
                .as_ref()
                .is_none_or(|wanted| verdict.is_some_and(|verdict| wanted.eq_ignore_ascii_case(&verdict.to_string())))
    }
}

fn described(ticket: &Ticket) -> Value {
    let (request, ruling) = (&ticket.request, &ticket.request.ruling);
    json!({
        "ticketId": ticket.id,
        "sessionId": request.session,
        "actorId": request.actor.name,
        "status": status_of(ticket),
        "verdict": ruling.verdict,
        "floorsTriggered": ruling.floors.iter().filter(|floor| floor.status == aforge_core::FloorStatus::Fail).map(|floor| &floor.floor).collect::<Vec<_>>(),
        "prompt": request.command,
        "planSummary": ruling.reason,
        "preview": ticket.preview,
        "approvals": ticket.approvals,
        "createdAt": ticket.created,
        "expiresAt": ticket.expires,
    })
}

pub(super) fn tickets(call: &Call, asked: Asked) -> Result<Value, ApiError> {
    let (filter, all): (Filter, _) =
        (parse(&asked.input)?, call.tools.engine.vault()?.tickets(10 * u32::from(MAX_LISTED))?);
    let is_wanted = |ticket: &&Ticket| {
        filter.status.as_ref().is_none_or(|status| status.eq_ignore_ascii_case(status_of(ticket)))
            && filter.admits(ticket.created, ticket.request.session.as_ref(), Some(ticket.request.ruling.verdict))
    };
    let tickets: Vec<Value> = all.iter().filter(is_wanted).take(filter.limit()?).map(described).collect();
    Ok(json!({"count": tickets.len(), "tickets": tickets}))
}

pub(super) fn pending(call: &Call, _: Asked) -> Result<Value, ApiError> {
    let tickets: Vec<Value> = call.tools.engine.open_tickets()?.iter().map(described).collect();
    Ok(json!({"count": tickets.len(), "tickets": tickets}))
}

pub(super) fn ticket(call: &Call, asked: Asked) -> Result<Value, ApiError> {
    Ok(json!({"ticket": described(&ticket_named(call, &asked.id)?)}))
}

pub(super) fn decide(call: &Call, asked: Asked) -> Result<Value, ApiError> {
    let choice: Choice = parse(&asked.input)?;
    let id = Some(asked.id).filter(|id| !id.is_empty()).or(choice.ticket_id).ok_or(ApiError::missing("ticketId"))?;
    let answer = match (choice.decision, choice.lasts) {
        (Word::Reject, _) => Answer::Deny,
        (Word::Approve, Length::Once) => Answer::Approve,
        (Word::Approve, Length::Hour) => Answer::LeaseUntil(Timestamp::now() + SignedDuration::from_hours(1)),
        (Word::Approve, Length::Always) => Answer::LeaseUntil(Timestamp::MAX),
    };
    let (approver, name) = call.caller.approver("over HTTP");
    let ticket = call.tools.engine.answer_as(&ticket_named(call, &id)?.id, answer, (&approver, name))?;
    Ok(json!({"ticket": described(&ticket), "message": acknowledgement(&ticket)}))
}

pub(super) fn records(call: &Call, asked: Asked) -> Result<Value, ApiError> {
    let filter: Filter = parse(&asked.input)?;
    let is_wanted = |receipt: &Receipt| match (&receipt.event, receipt.event.request()) {
        (Event::Seal { session, .. }, _) => filter.admits(receipt.time, session.as_ref(), None),
        (_, request) => filter.admits(
            receipt.time,
            request.and_then(|request| request.session.as_ref()),
            request.map(|request| request.ruling.verdict),
        ),
    };
    let records = verbs::receipts(call, filter.limit()?, is_wanted)?;
    Ok(json!({"count": records.len(), "records": records}))
}

pub(super) fn record(call: &Call, asked: Asked) -> Result<Value, ApiError> {
    let found = call.tools.engine.vault()?.receipt(&asked.id)?;
    Ok(json!({"record": found.ok_or(ApiError::NotFound("there is no receipt with that id".to_owned()))?}))
}

pub(super) fn verify(call: &Call, _: Asked) -> Result<Value, ApiError> {
    verbs::verified(call)
}

pub(super) fn checkpoint(call: &Call, _: Asked) -> Result<Value, ApiError> {
    let verified = call
        .tools
        .engine
        .verify_vault(None, None)
        .map_err(|cause| ApiError::Conflict(format!("no checkpoint was made: {cause}")))?;
    Ok(
        json!({"valid": true, "rowCount": verified.entries(), "checkpoint": call.tools.engine.vault()?.checkpoint(Some(&verified))?.to_string()}),
    )
}
