//! Chooses receipts by time, actor, session, verdict, path and text. An ending or an answer goes with the action that it is of.

use std::path::{Path, PathBuf};

use aforge_core::{Event, Receipt, Verdict};
use aforge_vault::{Vault, VaultError};
use jiff::civil::{Date, DateTime};
use jiff::tz::TimeZone;
use jiff::{Span, Timestamp, ZonedDateTime};

use super::Line;

/// The conditions that a receipt must meet. The default admits every receipt.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Filter {
    /// The earliest time that is admitted.
    pub since: Option<Timestamp>,
    /// The latest time that is admitted.
    pub until: Option<Timestamp>,
    /// The name of whoever asked or answered, of the team's member on whose machine that was, or an approver's id.
    pub actor: Option<String>,
    /// The id of a session, or the start of one.
    pub session: Option<String>,
    /// The verdicts that are admitted. An empty list admits any.
    pub verdicts: Vec<Verdict>,
    /// An absolute path that the action must have touched.
    pub path: Option<PathBuf>,
    /// Text that the action's command or its reason must have, in any case.
    pub text: Option<String>,
}

/// Parses a time as people give it. A date alone means the start of that day, or with `is_end` its last moment.
pub fn moment(text: &str, is_end: bool) -> Result<Timestamp, &'static str> {
    let text = text.trim().to_lowercase();
    let today = ZonedDateTime::now().date();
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
    /// Parses a list of verdicts, joined by commas. `allow`, `hold` and `deny` stand for every verdict that leads to
    /// that decision.
    pub fn verdicts_named(names: &str) -> Result<Vec<Verdict>, &'static str> {
        use Verdict::{Hold, Hold888, Partial, Provisional, Sabar, Seal, Void};
        let all = [Seal, Provisional, Partial, Sabar, Hold, Hold888, Void];
        let mut verdicts = Vec::new();
        for name in names.split(',') {
            let name = name.trim().replace("888_HOLD", "HOLD_888");
            let found: Vec<_> = all.into_iter().filter(|verdict| names_verdict(&name, *verdict)).collect();
            if found.is_empty() {
                return Err("give allow, hold or deny, or a verdict such as SEAL, HOLD_888 or VOID");
            }
            verdicts.extend(found);
        }
        Ok(verdicts)
    }

    /// Says whether a receipt meets the conditions. An outcome or an answer is matched by the action that it belongs
    /// to.
    pub fn admits(&self, vault: &Vault, receipt: &Receipt) -> Result<bool, VaultError> {
        let time = time_of(receipt);
        if self.since.is_some_and(|since| time < since) || self.until.is_some_and(|until| time > until) {
            return Ok(false);
        }
        if self.actor.is_none()
            && self.session.is_none()
            && self.path.is_none()
            && self.text.is_none()
            && self.verdicts.is_empty()
        {
            return Ok(true);
        }
        let parent = action_behind(vault, receipt)?;
        let action = parent.as_ref().unwrap_or(receipt);
        let own = EventFields::of(&receipt.event);
        let of_action = EventFields::of(&action.event);
        if let Some(wanted) = &self.actor
            && !names_in([receipt, action]).contains(&wanted.trim().to_lowercase())
        {
            return Ok(false);
        }
        if let Some(wanted) = &self.session
            && !of_action.session.is_some_and(|id| id.starts_with(wanted.trim()))
        {
            return Ok(false);
        }
        let mut verdicts = [own.verdict, of_action.verdict].into_iter().flatten();
        if !self.verdicts.is_empty() && !verdicts.any(|verdict| self.verdicts.contains(&verdict)) {
            return Ok(false);
        }
        if let Some(wanted) = &self.text {
            let Line { text, reason, .. } = Line::of(action);
            if ![text, reason].iter().any(|said| said.to_lowercase().contains(&wanted.trim().to_lowercase())) {
                return Ok(false);
            }
        }
        match &self.path {
            Some(path) => touches(vault, action, path),
            None => Ok(true),
        }
    }
}

/// An imported line is from when it says that it is.
pub(super) fn time_of(receipt: &Receipt) -> Timestamp {
    let stated = if let Event::Imported(record) = &receipt.event { record.at.as_deref() } else { None };
    stated.and_then(|time| time.parse().ok()).unwrap_or(receipt.time)
}

/// Returns the action that an outcome or an answer belongs to.
pub(super) fn action_behind(vault: &Vault, receipt: &Receipt) -> Result<Option<Receipt>, VaultError> {
    match (receipt.event.outcome(), receipt.event.ticket()) {
        (Some((run, _)), _) => vault.receipt(run),
        (_, Some(ticket)) if receipt.event.request().is_none() => Ok(vault.receipts_about(ticket, 1)?.pop()),
        _ => Ok(None),
    }
}

/// Says whether `name` is the name of this verdict, or of the decision that it leads to.
fn names_verdict(name: &str, verdict: Verdict) -> bool {
    if name.eq_ignore_ascii_case(&verdict.to_string()) {
        return true;
    }
    // HOLD is a verdict too, and in capitals means only that.
    if name == "HOLD" {
        return false;
    }
    let name = name.to_lowercase();
    let decision = verdict.decision();
    name == decision.to_string() || name == decision.word()
}

/// The parts of an event that a filter can match.
#[derive(Default)]
pub(super) struct EventFields<'a> {
    actor: Option<&'a str>,
    pub session: Option<&'a str>,
    pub verdict: Option<Verdict>,
}

impl<'a> EventFields<'a> {
    pub(super) fn of(event: &'a Event) -> Self {
        if let Some(request) = event.request() {
            return Self {
                actor: Some(&request.actor.name),
                session: request.session.as_deref(),
                verdict: Some(request.ruling.verdict),
            };
        }
        match event {
            Event::Seal { actor, session, .. } => {
                Self { actor: Some(&actor.name), session: session.as_deref(), verdict: None }
            }
            Event::Imported(record) => Self {
                actor: record.actor.as_deref(),
                session: record.session.as_deref(),
                verdict: record.verdict.as_ref().and_then(|verdict| verdict.parse().ok()),
            },
            // A person's denial is as final as the judge's.
            Event::Deny { by, .. } => Self { actor: Some(by), session: None, verdict: Some(Verdict::Void) },
            _ => Self { actor: event.by(), ..Self::default() },
        }
    }
}

/// Returns, in lower case, each name by which these receipts are found.
///
/// A person is recorded with where they answered, as in `ana (uid 1000)`. An approver's id finds them too.
pub(super) fn names_in(receipts: [&Receipt; 2]) -> Vec<String> {
    let mut names = Vec::new();
    for receipt in receipts {
        let machine = receipt.event.request().and_then(|request| request.machine.as_ref());
        names.extend(receipt.member.iter().chain(machine).map(|member| member.to_lowercase()));
        let Some(recorded) = EventFields::of(&receipt.event).actor.map(str::to_lowercase) else { continue };
        let (name, place) = recorded.split_once(" (").unwrap_or((&recorded, ""));
        names.extend([name.to_owned(), format!("actor:{name}")]);
        if place == "by webhook)" {
            names.push(format!("webhook:{name}"));
        }
        let ids = recorded.split(['(', ')', ',']).filter_map(|part| part.split_once(' '));
        names.extend(ids.map(|(kind, number)| format!("{kind}:{number}")));
        names.push(recorded);
    }
    names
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
