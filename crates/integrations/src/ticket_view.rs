//! A ticket as every channel shows it. Each string is one line, with nothing in it that could hide or reorder text.

use std::path::Path;

use aforge_core::{Decision, RuleId, plain};
use aforge_engine::{Well, is_only_for_once};
use aforge_vault::{Ticket, TicketStatus};
use jiff::Timestamp;
use serde::Serialize;

const MAX_REASONS: usize = 8;

#[derive(Serialize)]
pub struct TicketView {
    pub id: String,
    pub verdict: String,
    pub command: Vec<String>,
    /// Worst first.
    pub why: Vec<String>,
    /// Each with its label.
    pub facts: Vec<(&'static str, String)>,
    pub preview: String,
    /// Labelled `commit`, `file`, `diff` or `input`.
    pub details: Vec<(&'static str, String)>,
    pub expires: Timestamp,
    /// Whether it can be approved for a time, and not only for one run.
    pub can_last: bool,
}

impl TicketView {
    pub fn of(ticket: &Ticket, home: &Path, well: Option<&Well>) -> Self {
        let home = format!(" {}/", home.display());
        let short = |text: &str| plain(format!(" {text}").replace(&home, " ~/").trim_start());
        let (request, preview) = (&ticket.request, &ticket.preview);
        let held = || request.ruling.findings.iter().filter(|finding| finding.verdict.decision() == Decision::Hold);
        let mut why: Vec<String> = held().map(|finding| plain(&finding.reason)).collect();
        why.dedup();
        if why.len() > MAX_REASONS {
            let more = why.drain(MAX_REASONS..).count();
            why.push(format!("{more} more, which `aforge holds --json` lists"));
        }

        let who = [Some(&request.actor.name), request.actor.model.as_ref(), request.session.as_ref()];
        let approved: Vec<&str> = ticket.approvals.iter().map(|approval| approval.by.as_str()).collect();
        let needs = match approved.as_slice() {
            [] => "two different approvers".to_owned(),
            names => format!("two different approvers; approved by {}", names.join(" and ")),
        };
        let is_undoable = !preview.outside.is_empty() && ticket.status != TicketStatus::Leased;
        let outside: Vec<String> = preview.outside.iter().map(|path| path.display().to_string()).collect();
        let facts = [
            ("safer", held().find_map(|finding| finding.instead.clone())),
            ("in", Some(request.place())),
            ("from", Some(who.into_iter().flatten().cloned().collect::<Vec<_>>().join(", "))),
            ("may", Some(ticket.rights.to_string())),
            ("undo", is_undoable.then(|| format!("a snapshot will hold {}", aforge_core::some_of(&outside)))),
            ("needs", ticket.needs_two.then_some(needs)),
            ("well", well.map(Well::to_string)),
        ];
        let changed = held().filter(|finding| finding.rule == RuleId::ServersPin).flat_map(|finding| &finding.part);
        let facts = facts.into_iter().filter_map(|(label, text)| Some((label, short(&text?))));
        let facts = facts.chain(changed.flat_map(|part| labelled("tool", part)));

        let files = preview.files.iter().flat_map(|file| {
            [("file", short(&format!("{}: {}", file.path, file.change)))]
                .into_iter()
                .chain(labelled("diff", &file.diff))
        });
        let commits = preview.commits.iter().map(|commit| ("commit", plain(commit)));
        let arguments = preview.arguments.iter().flat_map(|arguments| labelled("input", arguments));
        Self {
            id: ticket.id.clone(),
            verdict: request.ruling.verdict.to_string(),
            command: request.command.split('\n').map(plain).collect(),
            why,
            facts: facts.collect(),
            preview: plain(if preview.summary.is_empty() { "none" } else { &preview.summary }),
            details: commits.chain(files).chain(arguments).collect(),
            expires: ticket.expires,
            can_last: !is_only_for_once(ticket) && !request.ruling.has(&RuleId::GuardReverted),
        }
    }

    /// All but the details. Every line has a label, so no line of a command can pass for one of aforge's own.
    pub fn lines(&self) -> impl Iterator<Item = (&'static str, &str)> {
        fn first_and_rest<'a>(
            [first, rest]: [&'static str; 2],
            lines: &'a [String],
        ) -> impl Iterator<Item = (&'static str, &'a str)> {
            lines.iter().enumerate().map(move |(number, line)| (if number == 0 { first } else { rest }, line.as_str()))
        }
        (first_and_rest(["command", "      >"], &self.command).chain(first_and_rest(["why", "also"], &self.why)))
            .chain(self.facts.iter().map(|(label, text)| (*label, text.as_str())))
            .chain([("preview", self.preview.as_str())])
    }

    /// The same as plain text, and then the details.
    pub(crate) fn text(&self) -> (String, String) {
        let line = |(label, text): (&str, &str)| format!("{label:<8}{text}\n");
        (self.lines().map(line).collect(), self.details.iter().map(|(label, text)| line((label, text))).collect())
    }
}

fn labelled<'a>(label: &'static str, text: &'a str) -> impl Iterator<Item = (&'static str, String)> + 'a {
    text.split_terminator('\n').map(move |line| (label, plain(line)))
}
