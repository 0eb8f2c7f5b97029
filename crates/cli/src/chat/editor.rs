//! Line editing for `aforge chat`.

use std::io;

use aforge_agent::{Records, Spent};
use aforge_core::Profile;
use reedline::{
    Completer, CompletionResult, FileBackedHistory, History, HistoryItem, Reedline, Signal, Span, Suggestion,
    ValidationResult, Validator,
};

use super::command_list::COMMANDS;
use crate::editing::{Label, line_editor};
use crate::scoreboard::cost_in_words;
use crate::terminal::say;

pub(super) struct Editor(Reedline);

struct Talk;

impl Editor {
    /// The editor's own history is not put on the disk, since it holds what was typed unmasked.
    pub(super) fn new(earlier: Vec<String>) -> io::Result<Self> {
        let mut history = FileBackedHistory::new(Records::HISTORY_LENGTH.into()).map_err(io::Error::other)?;
        for line in earlier {
            history.save(HistoryItem::from_command_line(line)).map_err(io::Error::other)?;
        }
        Ok(Self(line_editor(history, Talk, Talk).use_bracketed_paste(true)))
    }

    /// `None` if the person is leaving.
    pub(super) fn read(&mut self, profile: Profile, spent: &Spent) -> io::Result<Option<String>> {
        let cost = if spent.cost > 0.0 { format!(" {}", cost_in_words(spent)) } else { String::new() };
        Ok(self.line(format!("{profile}{cost}"), " > ")?.map(|line| line.replace("\\\n", "\n")))
    }

    /// `None` if they are dropped.
    pub(super) fn read_lines(&mut self) -> Result<Option<String>, crate::error::CliError> {
        say("A lone . sends the lines, and /cancel drops them.")?;
        let mut lines = Vec::new();
        while let Some(line) = self.line(String::new(), "| ")?.filter(|line| line.trim() != "/cancel") {
            if line.trim() == "." {
                return Ok(Some(lines.join("\n")).filter(|text| !text.trim().is_empty()));
            }
            lines.push(line);
        }
        Ok(None)
    }

    fn line(&mut self, text: String, mark: &'static str) -> io::Result<Option<String>> {
        let label = Label { text, mark };
        loop {
            match self.0.read_line(&label)? {
                Signal::Success(line) => return Ok(Some(line)),
                Signal::CtrlC(typed) if !typed.is_empty() => {}
                _ => return Ok(None),
            }
        }
    }
}

impl Validator for Talk {
    fn validate(&self, line: &str) -> ValidationResult {
        if line.ends_with('\\') { ValidationResult::Incomplete } else { ValidationResult::Complete }
    }
}

impl Completer for Talk {
    fn complete(&mut self, line: &str, end: usize) -> CompletionResult {
        let names =
            COMMANDS.iter().map(|(name, ..)| *name).filter(|name| line.starts_with('/') && name.starts_with(line));
        let suggest = |name: &str| Suggestion {
            value: name.to_owned(),
            span: Span::new(0, end),
            append_whitespace: true,
            ..Suggestion::default()
        };
        CompletionResult::fresh(names.map(suggest).collect::<Vec<_>>())
    }
}
