//! What the cockpit shows. None of it reads more of the ledger as that grows.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use aforge_core::{Event, plain, start_of};
use aforge_engine::{Filter, Row, moment};
use aforge_inspect::real_path;
use aforge_integrations::TicketView;
use aforge_tools::{Call, parse};
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::ApiError;
use crate::http::routes::Asked;

const MAX_TICKETS: usize = 100;
const PAGE: usize = 50;
const CHARTED: usize = 500;
const MAX_TEXT_LEN: usize = 2000;
const MAX_WAIT: Duration = Duration::from_secs(3);
const POLL_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Deserialize, JsonSchema)]
pub(in crate::http) struct Known {
    /// The `stamp` of the last answer. If nothing has changed since, that is all that comes back.
    stamp: Option<String>,
    /// With any value, the answer waits a few seconds for a change. A browser slows the timers of a hidden page.
    wait: Option<String>,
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
    let (known, started, vault) = (parse::<Known>(&asked.input)?, Instant::now(), engine.vault()?);
    let well = engine.well().ok().flatten();
    let (stamp, halted) = loop {
        if known.wait.is_some() {
            std::thread::sleep(POLL_INTERVAL);
        }
        let halted = engine.is_halted();
        let stamp =
            format!("{}-{halted}-{}", vault.size()?, well.as_ref().map(ToString::to_string).unwrap_or_default());
        if known.stamp.as_ref() != Some(&stamp) {
            break (stamp, halted);
        }
        if known.wait.is_none() || started.elapsed() >= MAX_WAIT {
            return Ok(json!({"stamp": stamp}));
        }
    };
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

/// Lists the approvals that last.
pub(in crate::http) fn leases(call: &Call, _: Asked) -> Result<Value, ApiError> {
    let engine = &call.tools.engine;
    let leases = engine.vault()?.leases(Timestamp::now())?;
    let cards = leases.iter().map(|lease| {
        let by: Vec<String> = lease.approvals.iter().map(|approval| plain(&approval.by)).collect();
        let until = (lease.expires != Timestamp::MAX).then_some(lease.expires);
        json!({"card": TicketView::of(lease, &engine.folders.home, None), "by": by.join(" and "), "until": until})
    });
    Ok(json!({"leases": Vec::from_iter(cards)}))
}

fn given(text: &Option<String>) -> Option<String> {
    text.clone().filter(|text| !text.trim().is_empty())
}

impl Wanted {
    fn filter(&self, call: &Call) -> Result<Filter, ApiError> {
        let wrong = |name: &'static str| move |cause| ApiError::Invalid(format!("for `{name}`, {cause}"));
        let verdicts = given(&self.verdict).map_or(Ok(Vec::new()), |names| Filter::verdicts_named(&names));
        Ok(Filter {
            since: given(&self.since).map(|text| moment(&text, false)).transpose().map_err(wrong("since"))?,
            until: given(&self.until).map(|text| moment(&text, true)).transpose().map_err(wrong("until"))?,
            text: given(&self.text),
            actor: given(&self.actor),
            session: given(&self.session),
            verdicts: verdicts.map_err(wrong("verdict"))?,
            path: given(&self.path).map(|path| match path.trim().strip_prefix("~/") {
                Some(rest) => real_path(&call.context.home().join(rest)),
                None => real_path(&call.context.cwd.join(path.trim())),
            }),
        })
    }
}

/// Reads the `older` of an earlier page.
pub(super) fn position_in(before: &Option<String>) -> Result<i64, ApiError> {
    let position = given(before).map_or(Ok(i64::MAX), |text| text.parse());
    position.map_err(|_| ApiError::Invalid("for `before`, give a number".to_owned()))
}

/// Cuts a row's texts to what a page can show.
pub(super) fn shorten(row: &mut Row) {
    row.line.text = start_of(&row.line.text, MAX_TEXT_LEN);
    row.line.reason = start_of(&row.line.reason, MAX_TEXT_LEN);
}

pub(in crate::http) fn timeline(call: &Call, asked: Asked) -> Result<Value, ApiError> {
    let (wanted, timeline) = (parse::<Wanted>(&asked.input)?, call.tools.engine.timeline()?);
    let (mut rows, mut last, mut older) = (Vec::new(), 0, None);
    timeline.each_newest(&wanted.filter(call)?, position_in(&wanted.before)?, |position, receipt| {
        if !Row::is_made_of(&receipt) {
            return Ok(true);
        }
        if rows.len() == PAGE {
            older = Some(last.to_string());
            return Ok(false);
        }
        last = position;
        rows.push(timeline.row(&receipt)?);
        Ok(true)
    })?;
    rows.iter_mut().for_each(shorten);
    Ok(json!({"rows": rows, "older": older}))
}

/// Counts the newest rows that the filter admits, by the words that the list has for them.
pub(in crate::http) fn charts(call: &Call, asked: Asked) -> Result<Value, ApiError> {
    let (wanted, timeline) = (parse::<Wanted>(&asked.input)?, call.tools.engine.timeline()?);
    let (mut count, mut words, mut runs) = (0, BTreeMap::<&str, u32>::new(), Vec::new());
    let (mut answered, mut waits) = (HashMap::new(), HashMap::new());
    timeline.each_newest(&wanted.filter(call)?, i64::MAX, |_, receipt| {
        if !Row::is_made_of(&receipt) {
            return Ok(true);
        }
        let row = timeline.row(&receipt)?;
        *words.entry(row.word).or_default() += 1;
        runs.extend(row.ending.and_then(|ending| ending.milliseconds));
        match receipt.event {
            Event::Approve { ticket, .. } | Event::Deny { ticket, .. } => _ = answered.insert(ticket, receipt.time),
            // The oldest refusal comes last, and it is the one that raised the ticket.
            Event::Refusal { ticket: Some(ticket), .. } if let Some(time) = answered.get(&ticket) => {
                waits.insert(ticket, time.as_millisecond() - receipt.time.as_millisecond());
            }
            _ => {}
        }
        count += 1;
        Ok(count < CHARTED)
    })?;
    let waits = Vec::from_iter(waits.into_values());
    Ok(json!({"rows": count, "is_all": count < CHARTED, "words": words, "run_ms": runs, "answer_ms": waits}))
}
