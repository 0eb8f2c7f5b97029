//! Chooses receipts by time, actor, session, verdict and path. An ending or an answer goes with the action that it is of.

use std::path::{Path, PathBuf};

use aforge_core::{Decision, Event, Receipt, Verdict};
use aforge_vault::{Vault, VaultError};
use jiff::civil::{Date, DateTime};
use jiff::tz::TimeZone;
use jiff::{Span, Timestamp, ZonedDateTime};

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Filter {
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
    pub actor: Option<String>,
    /// The start of an id is enough.
    pub session: Option<String>,
    /// With none, any.
    pub verdicts: Vec<Verdict>,
    /// Absolute.
    pub path: Option<PathBuf>,
}

/// A time as people give it. A date alone is the start of that day, or with `is_end` its last moment.
pub fn moment(text: &str, is_end: bool) -> Result<Timestamp, &'static str> {
    let (text, today) = (text.trim().to_lowercase(), ZonedDateTime::now().date());
    let of_day = |date: Date| {
        let start = date.to_zoned_datetime(TimeZone::system()).ok()?;
        Some(if is_end { start.end_of_day().ok()? } else { start }.timestamp())
    };
    let found = match text.as_str() {
        "today" => of_day(today),
        "yesterday" => today.yesterday().ok().and_then(of_day),
        _ if let Ok(time) = text.parse::<Timestamp>() => Some(time),
        _ if let Ok(span) = text.parse::<Span>() => {
            ZonedDateTime::now().checked_sub(span.abs()).ok().map(|then| then.timestamp())
        }
        _ if !text.contains([':', 't']) => text.parse().ok().and_then(of_day),
        _ => text
            .parse::<DateTime>()
            .and_then(|time| time.to_zoned_datetime(TimeZone::system()))
            .ok()
            .map(|time| time.timestamp()),
    };
    found
        .ok_or("give a date such as 2026-03-01, a time such as \"2026-03-01 14:30\", or how long ago, such as 2h or 7d")
}

impl Filter {
    /// A verdict's name, or `allow`, `hold` or `deny` for all that lead to that. Several are joined by commas.
    pub fn verdicts_named(names: &str) -> Result<Vec<Verdict>, &'static str> {
        use Verdict::{Hold, Hold888, Partial, Provisional, Sabar, Seal, Void};
        let all = [Seal, Provisional, Partial, Sabar, Hold, Hold888, Void];
        let named = |name: &str| {
            let (name, as_decision) = (name.trim().replace("888_HOLD", "HOLD_888"), |decision: Decision| {
                [decision.to_string(), decision.word().to_owned()]
            });
            // HOLD is a verdict too, and in capitals means only that.
            let is_meant = |verdict: &Verdict| {
                name.eq_ignore_ascii_case(&verdict.to_string())
                    || (name != "HOLD" && as_decision(verdict.decision()).contains(&name.to_lowercase()))
            };
            Some(all.into_iter().filter(is_meant).collect::<Vec<_>>()).filter(|found| !found.is_empty())
        };
        let found: Option<Vec<_>> = names.split(',').map(named).collect();
        found.map(|found| found.concat()).ok_or("give allow, hold or deny, or a verdict such as SEAL, HOLD_888 or VOID")
    }

    pub fn admits(&self, vault: &Vault, receipt: &Receipt) -> Result<bool, VaultError> {
        // An imported line is from when it says that it is.
        let stated = if let Event::Imported(record) = &receipt.event { record.at.as_deref() } else { None };
        let time = stated.and_then(|time| time.parse().ok()).unwrap_or(receipt.time);
        if self.since.is_some_and(|since| time < since) || self.until.is_some_and(|until| time > until) {
            return Ok(false);
        } else if (&self.actor, &self.session, &self.path, self.verdicts.len()) == (&None, &None, &None, 0) {
            return Ok(true);
        }
        let parent = match (receipt.event.outcome(), receipt.event.ticket()) {
            (Some((run, _)), _) => vault.receipt(run)?,
            (_, Some(ticket)) if receipt.event.request().is_none() => vault.receipts_about(ticket, 1)?.pop(),
            _ => None,
        };
        let action = parent.as_ref().unwrap_or(receipt);
        let [own, of_action] = [receipt, action].map(|receipt| Said::by(&receipt.event));
        let is_actor =
            |wanted: &String| [own.actor, of_action.actor].into_iter().flatten().any(|name| names(name, wanted));
        Ok(self.actor.as_ref().is_none_or(is_actor)
            && self
                .session
                .as_ref()
                .is_none_or(|wanted| of_action.session.is_some_and(|id| id.starts_with(wanted.trim())))
            && (self.verdicts.is_empty() || of_action.verdict.is_some_and(|verdict| self.verdicts.contains(&verdict)))
            && self.path.as_ref().map_or(Ok(true), |path| touches(vault, action, path))?)
    }

    /// The position from which the ledger has `count` such receipts.
    pub fn start_of_last(&self, vault: &Vault, count: u32) -> Result<i64, VaultError> {
        let (mut first, mut found) = (vault.size()?, 0);
        if (*self == Self::default() && vault.team().is_none()) || count == 0 {
            return Ok(first - i64::from(count));
        }
        vault.each_before(first, |position, receipt| {
            (first, found) = (position, found + u32::from(self.admits(vault, &receipt)?));
            Ok(found < count)
        })?;
        Ok(first)
    }
}

#[derive(Default)]
struct Said<'a> {
    actor: Option<&'a str>,
    session: Option<&'a str>,
    verdict: Option<Verdict>,
}

impl<'a> Said<'a> {
    fn by(event: &'a Event) -> Self {
        match event {
            _ if let Some(request) = event.request() => Self {
                actor: Some(&request.actor.name),
                session: request.session.as_deref(),
                verdict: Some(request.ruling.verdict),
            },
            Event::Seal { actor, session, .. } => {
                Self { actor: Some(&actor.name), session: session.as_deref(), verdict: None }
            }
            Event::Imported(record) => Self {
                actor: record.actor.as_deref(),
                session: record.session.as_deref(),
                verdict: record.verdict.as_ref().and_then(|verdict| verdict.parse().ok()),
            },
            _ => Self { actor: event.by(), ..Self::default() },
        }
    }
}

/// A person is recorded with where they answered, as in `ana (uid 1000)`. An approver's id finds them too.
fn names(recorded: &str, wanted: &str) -> bool {
    let (recorded, wanted) = (recorded.to_lowercase(), wanted.trim().to_lowercase());
    let (name, place) = recorded.split_once(" (").unwrap_or((&recorded, ""));
    let is_id = match wanted.split_once(':') {
        Some(("actor", actor)) => name == actor,
        Some(("webhook", person)) => name == person && place == "by webhook)",
        Some((kind, number)) => recorded.split(['(', ')', ',']).any(|part| part == format!("{kind} {number}")),
        None => false,
    };
    is_id || wanted == name || wanted == recorded
}

/// Whether the action started in the path, named something in it, destroyed a folder above it, or was seen to change it.
fn touches(vault: &Vault, action: &Receipt, path: &Path) -> Result<bool, VaultError> {
    let Some(request) = action.event.request() else { return Ok(false) };
    let is_named = request.ruling.effects.iter().any(|effect| {
        let target = Path::new(&effect.target);
        target.starts_with(path) || (effect.kind.destroys_files() && target.is_absolute() && path.starts_with(target))
    });
    let has_changed = |ending: &Receipt| {
        ending
            .event
            .outcome()
            .is_some_and(|(_, outcome)| outcome.paths.iter().any(|it| Path::new(it).starts_with(path)))
    };
    Ok(is_named || request.cwd.starts_with(path) || vault.receipts_about(&action.id, 2)?.iter().any(has_changed))
}
