//! One row for each thing that happened: a run together with its ending, a hold, or an answer.

use std::path::Path;

use aforge_core::{EffectKind, Event, Outcome, Place, Receipt, RecordedRequest, plain};
use aforge_vault::VaultError;
use serde::Serialize;

use super::{Line, Timeline};

/// One row of `aforge log`, or of the cockpit.
#[derive(Debug, Serialize)]
pub struct Row {
    /// The one word for what happened. For a run it says what that did, such as `deleted` or `pushed`.
    pub word: &'static str,
    pub line: Line,
    /// How the run ended, if it has.
    pub ending: Option<Line>,
    /// How the job that it left ended.
    pub job: Option<Line>,
    /// The name of the project's folder.
    pub project: Option<String>,
    /// The team's member on whose machine it happened.
    pub member: Option<String>,
    /// Whether the run has been undone. There is no answer if no snapshot holds a change of it.
    pub is_undone: Option<bool>,
    /// The same, of its job.
    pub is_job_undone: Option<bool>,
    /// The end of what it printed. Only a review fills this in.
    pub output: Option<String>,
}

impl Row {
    /// Says whether a receipt has a row of its own. An ending is in its run's row, and a preview in its ticket's.
    pub fn is_made_of(receipt: &Receipt) -> bool {
        receipt.event.outcome().is_none() && !Self::is_preview(receipt)
    }

    /// Says whether aforge itself ran this, to show a person what a held action would do.
    pub fn is_preview(receipt: &Receipt) -> bool {
        matches!(receipt.event, Event::Trial { .. }) || receipt.event.request().is_some_and(|it| it.is_for_preview)
    }
}

impl Timeline<'_> {
    /// Returns a run's ending, and then that of the job which it left.
    pub(crate) fn endings_of(&self, receipt: &Receipt) -> Result<Vec<Receipt>, VaultError> {
        if !matches!(receipt.event, Event::Intent { .. }) {
            return Ok(Vec::new());
        }
        let mut endings = self.vault.receipts_about(&receipt.id, 4)?;
        endings.retain(|ending| ending.event.outcome().is_some());
        Ok(endings)
    }

    /// Makes the row of a receipt.
    pub fn row(&self, receipt: &Receipt) -> Result<Row, VaultError> {
        let (line, endings) = (Line::of(receipt), self.endings_of(receipt)?);
        let project = receipt.event.request().and_then(|request| request.project.as_deref());
        let is_undone = |id: &str| self.in_store(project.unwrap_or(Path::new("/")), |store| store.is_undone(id))?;
        let word = match &receipt.event {
            Event::Intent { request, .. } => {
                word_for(request, &Vec::from_iter(endings.iter().filter_map(|it| Some(it.event.outcome()?.1))))
            }
            _ => line.event,
        };
        Ok(Row {
            word,
            ending: endings.first().map(Line::of),
            job: endings.get(1).map(Line::of),
            project: project.and_then(Path::file_name).map(|name| plain(&name.to_string_lossy())),
            member: receipt.member.as_deref().filter(|_| self.vault.team().is_none()).map(plain),
            is_undone: endings.first().and_then(|_| is_undone(&receipt.id)),
            is_job_undone: endings.get(1).and_then(|_| is_undone(&format!("{}-job", receipt.id))),
            output: None,
            line,
        })
    }
}

/// Returns the word for the weightiest thing that a run did.
fn word_for(request: &RecordedRequest, outcomes: &[&Outcome]) -> &'static str {
    let does = |is_wanted: fn(EffectKind) -> bool| {
        request.ruling.effects.iter().any(|effect| is_wanted(effect.kind) && effect.place != Place::Scratch)
    };
    let is_delegated = outcomes.iter().any(|outcome| outcome.ending == aforge_core::Ending::Delegated);
    if does(|kind| kind == EffectKind::Restore) {
        return "undid";
    }
    // Git deletes files of its own as it goes, and those are in no list of paths.
    let is_in_git_too = |outcome: &Outcome| {
        outcome.changes.created + outcome.changes.modified + outcome.changes.deleted > outcome.paths.len() as u64
    };
    let names_deletion = does(|kind| kind == EffectKind::Delete);
    let has_deleted = |outcome: &&Outcome| {
        let is_mostly_deletion = outcome.changes.deleted > outcome.changes.created + outcome.changes.modified;
        outcome.changes.deleted > 0
            && !outcome.paths.is_empty()
            && (names_deletion || is_mostly_deletion || !is_in_git_too(outcome))
    };
    if outcomes.iter().any(has_deleted) || (is_delegated && names_deletion) {
        return "deleted";
    }
    if outcomes.first().is_some_and(|outcome| outcome.exit != 0) {
        return "failed";
    }
    let is_git = request.ruling.effects.iter().any(|effect| effect.program == "git");
    if does(|kind| kind.is_outward() && !matches!(kind, EffectKind::Fetch | EffectKind::Connect)) {
        return if is_git { "pushed" } else { "sent" };
    }
    let has_changed = outcomes.iter().any(|outcome| !outcome.changes_in_words().is_empty());
    if has_changed || (is_delegated && does(EffectKind::changes_files)) { "changed" } else { "ran" }
}
