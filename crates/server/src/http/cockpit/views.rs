//! What the cockpit shows. None of it reads more of the ledger as that grows.

use std::collections::HashMap;

use aforge_core::{Ending, Event, plain, start_of};
use aforge_engine::{Filter, Line, Tally, moment};
use aforge_inspect::real_path;
use aforge_integrations::TicketView;
use aforge_tools::{Call, parse};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::ApiError;
use crate::http::routes::Asked;

const MAX_TICKETS: usize = 100;
const PAGE: usize = 50;
/// One request looks at no more than this many receipts, and says where the next can go on.
const SEARCHED: usize = 20_000;
const CHARTED: u64 = 500;
const MAX_TEXT_LEN: usize = 2000;

#[derive(Deserialize, JsonSchema)]
pub(in crate::http) struct Known {
    /// The `stamp` of the last answer. If nothing has changed since, that is all that comes back.
    stamp: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
pub(in crate::http) struct Wanted {
    /// The `older` of the last page.
    before: Option<String>,
    since: Option<String>,
    until: Option<String>,
    actor: Option<String>,
    session: Option<String>,
    verdict: Option<String>,
    path: Option<String>,
    /// Text that the command or its reason has, in any case.
    text: Option<String>,
}

pub(in crate::http) fn overview(call: &Call, asked: Asked) -> Result<Value, ApiError> {
    let engine = &call.tools.engine;
    let (well, halted) = (engine.well().ok().flatten(), engine.is_halted());
    let stamp =
        format!("{}-{halted}-{}", engine.vault()?.size()?, well.as_ref().map(ToString::to_string).unwrap_or_default());
    if parse::<Known>(&asked.input)?.stamp.as_ref() == Some(&stamp) {
        return Ok(json!({"stamp": stamp}));
    }
    let open = engine.open_tickets()?;
    let cards: Vec<TicketView> = open
        .iter()
        .take(MAX_TICKETS)
        .map(|ticket| TicketView::of(ticket, &engine.folders.home, well.as_ref()))
        .collect();
    Ok(
        json!({"stamp": stamp, "you": plain(&call.caller.approver("in the cockpit").1), "halted": halted, "waiting": open.len(), "tickets": cards}),
    )
}

pub(in crate::http) fn timeline(call: &Call, asked: Asked) -> Result<Value, ApiError> {
    let (wanted, vault) = (parse::<Wanted>(&asked.input)?, call.tools.engine.vault()?);
    let given = |text: Option<String>| text.filter(|text| !text.trim().is_empty());
    let wrong = |name: &'static str| move |cause| ApiError::Invalid(format!("for `{name}`, {cause}"));
    let filter = Filter {
        since: given(wanted.since).map(|text| moment(&text, false)).transpose().map_err(wrong("since"))?,
        until: given(wanted.until).map(|text| moment(&text, true)).transpose().map_err(wrong("until"))?,
        text: given(wanted.text),
        actor: given(wanted.actor),
        session: given(wanted.session),
        verdicts: given(wanted.verdict)
            .map_or(Ok(Vec::new()), |names| Filter::verdicts_named(&names))
            .map_err(wrong("verdict"))?,
        path: given(wanted.path).map(|path| match path.trim().strip_prefix("~/") {
            Some(rest) => real_path(&call.context.home().join(rest)),
            None => real_path(&call.context.cwd.join(path.trim())),
        }),
    };
    let end =
        given(wanted.before).map_or(Ok(i64::MAX), |text| text.parse()).map_err(|_| wrong("before")("give a number"))?;
    let (mut rows, mut searched, mut last) = (Vec::new(), 0, 0);
    vault.each_before(end, |position, receipt| {
        // An ending is shown with its run.
        if receipt.event.outcome().is_none() && filter.admits(&vault, &receipt)? {
            let has_run = matches!(receipt.event, Event::Intent { .. });
            // The second, if there is one, is that of the job which the run left.
            let endings = if has_run { vault.receipts_about(&receipt.id, 2)? } else { Vec::new() };
            let [ending, job] = [0, 1].map(|place| endings.get(place).map(Line::of));
            let is_delegated = endings.iter().any(|it| it.event.outcome().is_some_and(|(_, outcome)| outcome.ending == Ending::Delegated));
            let request = receipt.event.request();
            let is_agents_edit = is_delegated && request.is_some_and(|it| it.tool.is_some() && it.ruling.effects.iter().any(|effect| effect.kind.changes_files()));
            let project = request.and_then(|it| it.project.as_ref()?.file_name()).map(|name| plain(&name.to_string_lossy()));
            let line = Line::of(&receipt);
            let [text, reason] = [&line.text, &line.reason].map(|text| start_of(text, MAX_TEXT_LEN));
            rows.push(json!({"line": Line { text, reason, ..line }, "ending": ending, "job": job, "is_agents_edit": is_agents_edit, "project": project}));
        }
        (searched, last) = (searched + 1, position);
        Ok(rows.len() < PAGE && searched < SEARCHED)
    })?;
    Ok(json!({"rows": rows, "older": (last > 0).then(|| last.to_string())}))
}

pub(in crate::http) fn charts(call: &Call, _: Asked) -> Result<Value, ApiError> {
    let (mut tally, mut runs, mut answered, mut waits) = (Tally::default(), Vec::new(), HashMap::new(), HashMap::new());
    call.tools.engine.vault()?.each_before(i64::MAX, |_, receipt| {
        tally.add(&receipt.event);
        match receipt.event {
            Event::Outcome { outcome, .. } if outcome.ending != Ending::Delegated => runs.push(outcome.milliseconds),
            Event::Approve { ticket, .. } | Event::Deny { ticket, .. } => _ = answered.insert(ticket, receipt.time),
            // The oldest refusal comes last, and it is the one that raised the ticket.
            Event::Refusal { ticket: Some(ticket), .. } if let Some(time) = answered.get(&ticket) => {
                waits.insert(ticket, time.as_millisecond() - receipt.time.as_millisecond());
            }
            _ => {}
        }
        Ok(tally.receipts < CHARTED)
    })?;
    Ok(
        json!({"receipts": tally.receipts, "verdicts": tally.verdicts, "run_ms": runs, "answer_ms": waits.into_values().collect::<Vec<_>>()}),
    )
}
