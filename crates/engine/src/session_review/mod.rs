//! Gathers what happened in one session from the ledger, the snapshots and the transcript.

mod files;

use std::collections::{HashMap, HashSet};

use aforge_core::{Decision, Event, Receipt, Span, plain, start_of};
use jiff::Timestamp;
use serde::Serialize;

use self::files::FileFacts;
pub use self::files::{BuiltFolder, ChangedFile};
use crate::lasting::Lasting;
use crate::{Engine, EngineError, Filter, PastRun, Row, SessionSummary, Timeline};

const MAX_COMMAND_LEN: usize = 160;

/// What happened in a session. Its texts are masked, and have nothing in them that could hide or reorder what is shown.
#[derive(Serialize)]
pub struct Review {
    pub session: SessionSummary,
    pub cannot_be_undone: Vec<String>,
    /// A folder stands for all that was in it.
    pub deleted: Vec<String>,
    /// These are the changes to files that a build, a hook, a shell or CI will run.
    pub runs_later: Vec<String>,
    pub commits: Vec<String>,
    pub pushes: Vec<String>,
    pub hosts: Vec<String>,
    /// Each hold is here once, with its answer, and so is each denial.
    pub holds: Vec<String>,
    /// The diff of each of these files also holds an edit that somebody else made during the session.
    pub edited_by_others: Vec<String>,
    pub failures: Vec<Failure>,
    pub turns: Vec<Turn>,
    /// These hold the changes that have not been undone, one for each project.
    #[serde(skip)]
    pub changes: Vec<PastRun>,
}

/// A run that did not end with status 0.
#[derive(Serialize)]
pub struct Failure {
    pub run: String,
    pub command: String,
    pub ending: String,
    pub output: Option<String>,
    /// The number of times that the same command failed. The other fields are of the last.
    pub times: u32,
    /// Whether the same command succeeded later.
    pub passed_later: bool,
}

/// One of the user's prompts, and what followed it.
#[derive(Serialize)]
pub struct Turn {
    /// Turn 0 is whatever came before the first prompt that is known.
    pub number: usize,
    pub prompt: Option<String>,
    pub time: Timestamp,
    pub rows: Vec<Row>,
}

/// A list in a review, under its heading.
#[derive(Serialize)]
pub struct Section {
    pub title: &'static str,
    pub items: Vec<String>,
}

impl Review {
    /// Returns the lists that are not empty, most important first. The failures and the diff follow them.
    pub fn sections(&self) -> Vec<Section> {
        let all = [
            ("Cannot be undone", self.cannot_be_undone.clone()),
            ("Deleted", self.deleted.clone()),
            ("Files that run later", self.runs_later.clone()),
            ("Commits and pushes", [self.commits.as_slice(), &self.pushes].concat()),
            ("Hosts", self.hosts.clone()),
            ("Held or denied", self.holds.clone()),
            ("Also edited by somebody else, as the diff shows", self.edited_by_others.clone()),
        ];
        all.into_iter().filter(|(_, items)| !items.is_empty()).map(|(title, items)| Section { title, items }).collect()
    }
}

/// A review while the session's receipts are read into it.
struct Reading<'a> {
    timeline: &'a Timeline<'a>,
    review: Review,
    lasting: Lasting,
    outputs: HashMap<String, String>,
    /// The tickets and the denied commands that have been told of.
    told: HashSet<String>,
}

impl Engine {
    /// Reviews a session. It may still be going on.
    pub fn review_session(&self, timeline: &Timeline<'_>, session: SessionSummary) -> Result<Review, EngineError> {
        let (mut lasting, mut facts, mut changes) = (Lasting::default(), FileFacts::default(), Vec::new());
        for root in session.projects() {
            let past = match self.span_in_store(&Span::whole(&session.id), root, false) {
                Err(error) if error.means_no_changes() => continue,
                past => past?,
            };
            // An id that is the start of another's is not that session.
            if past.record.session.as_ref() == Some(&session.id) {
                lasting.spare_databases_of(&past)?;
                facts.add(&past, session.project.as_ref() != Some(root))?;
                changes.push(past);
            }
        }
        let transcript = self.snapshots.transcript(&session.id);
        let mut turns = vec![Turn { number: 0, prompt: None, time: session.began, rows: Vec::new() }];
        for (number, prompt) in (1..).zip(transcript.prompts()) {
            turns.push(Turn { number, prompt: Some(plain_lines(&prompt.text)), time: prompt.time, rows: Vec::new() });
        }
        let outputs = transcript.0.iter().filter_map(|it| Some((it.run.clone()?, plain_lines(&it.text)))).collect();
        let filter = Filter { session: Some(session.id.clone()), ..Filter::default() };
        let review = Review {
            session,
            cannot_be_undone: facts.unsaved,
            deleted: facts.deleted,
            runs_later: facts.runs_later,
            commits: facts.commits,
            pushes: Vec::new(),
            hosts: Vec::new(),
            holds: Vec::new(),
            edited_by_others: facts.shared,
            failures: Vec::new(),
            turns,
            changes,
        };
        let mut reading = Reading { timeline, review, lasting, outputs, told: HashSet::new() };
        timeline.each_oldest(&filter, 0, |receipt, _| reading.add(&receipt, transcript.turn_at(receipt.time)))?;

        let Reading { mut review, lasting, .. } = reading;
        review.cannot_be_undone.splice(..0, lasting.sentences);
        review.pushes = lasting.pushes;
        review.hosts = Vec::from_iter(lasting.hosts);
        review.turns.retain(|turn| turn.prompt.is_some() || !turn.rows.is_empty());
        let home = format!("{}/", self.folders.home.display());
        let Review { cannot_be_undone, deleted, runs_later, commits, pushes, hosts, holds, edited_by_others, .. } =
            &mut review;
        for text in [cannot_be_undone, deleted, runs_later, commits, pushes, hosts, holds, edited_by_others]
            .into_iter()
            .flatten()
        {
            *text = plain(format!(" {text}").replace(&format!(" {home}"), " ~/").trim_start());
        }
        Ok(review)
    }
}

impl Reading<'_> {
    fn add(&mut self, receipt: &Receipt, turn: usize) -> Result<(), EngineError> {
        let request = receipt.event.request();
        if !Row::is_made_of(receipt) || request.is_some_and(|it| it.session.as_ref() != Some(&self.review.session.id)) {
            return Ok(());
        }
        let mut row = self.timeline.row(receipt)?;
        row.output = self.outputs.remove(&receipt.id);
        let command = start_of(&row.line.text, MAX_COMMAND_LEN);
        match &receipt.event {
            Event::Intent { .. } => {
                let endings = self.timeline.endings_of(receipt)?;
                self.lasting.add(receipt, &endings);
                let reverted = endings.iter().filter_map(|it| it.event.outcome()).flat_map(|(_, it)| &it.reverted);
                self.review.runs_later.extend(reverted.map(|path| format!("{path}, which aforge put back")));
                self.note_ending(&row, command);
            }
            Event::Refusal { request, ticket, .. }
                if self.told.insert(ticket.clone().unwrap_or_else(|| command.clone())) =>
            {
                let answer = match ticket {
                    Some(ticket) => self.answer_to(ticket)?,
                    None if request.ruling.decision == Decision::Deny => "denied".to_owned(),
                    None => "held".to_owned(),
                };
                let names_command = request.ruling.reason.contains(command.trim_end_matches('…'));
                let command = if names_command { String::new() } else { format!("`{command}`: ") };
                self.review.holds.push(format!("{command}{} ({answer})", start_of(&request.ruling.reason, 400)));
            }
            _ => {}
        }
        if let Some(turn) = self.review.turns.get_mut(turn) {
            turn.rows.push(row);
        }
        Ok(())
    }

    fn note_ending(&mut self, row: &Row, command: String) {
        let Some(ending) = &row.ending else { return };
        let failures = &mut self.review.failures;
        let earlier = failures.iter().position(|failure| failure.command == command);
        if ending.exit.is_none_or(|exit| exit == 0) {
            if let Some(failure) = earlier.and_then(|place| failures.get_mut(place)) {
                failure.passed_later = true;
            }
            return;
        }
        let times = earlier.map_or(0, |place| failures.remove(place).times) + 1;
        let (run, output) = (row.line.id.clone(), row.output.clone());
        failures.push(Failure { run, command, ending: ending.text.clone(), output, times, passed_later: false });
    }

    fn answer_to(&self, id: &str) -> Result<String, EngineError> {
        let receipts = self.timeline.vault.receipts_about(id, 1000)?;
        Ok(match receipts.iter().rev().map(|receipt| &receipt.event).find(|event| event.by().is_some()) {
            Some(Event::Approve { by, .. }) => format!("approved by {by}"),
            Some(Event::Revoke { by, .. }) => format!("approved, and withdrawn by {by}"),
            Some(Event::Deny { by, .. }) => format!("denied by {by}"),
            _ if self.timeline.vault.ticket(id)?.is_some_and(|ticket| ticket.expires > Timestamp::now()) => {
                format!("still waits as ticket {id}")
            }
            _ => "denied by its expiry".to_owned(),
        })
    }
}

/// Makes each line safe to show, and keeps the line breaks.
fn plain_lines(text: &str) -> String {
    text.lines().map(plain).collect::<Vec<_>>().join("\n")
}
