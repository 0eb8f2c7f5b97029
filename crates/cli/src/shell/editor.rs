//! Line editing for `aforge shell`: history, commands of several lines, and completion of paths.

use std::io;
use std::path::{Path, PathBuf};

use aforge_core::shell_quote;
use aforge_engine::Folders;
use aforge_inspect::is_unfinished;
use reedline::{
    Completer, CompletionResult, FileBackedHistory, Reedline, Signal, Span, Suggestion, ValidationResult, Validator,
};

use crate::editing::{Label, line_editor};
use crate::terminal::plain;

const HISTORY_LENGTH: usize = 1000;

pub(super) struct Editor {
    lines: Reedline,
    home: PathBuf,
}

struct Bash;

impl Editor {
    pub(super) fn new(folders: &Folders) -> io::Result<Self> {
        let history = FileBackedHistory::with_file(HISTORY_LENGTH, folders.state.join("shell-history"))
            .map_err(io::Error::other)?;
        let lines = line_editor(history, Bash, Bash);
        Ok(Self { lines, home: folders.home.clone() })
    }

    /// `None` at the end of input.
    pub(super) fn read(&mut self, last_status: u8) -> io::Result<Option<String>> {
        let cwd = std::env::current_dir().unwrap_or_default();
        let folder = cwd.strip_prefix(&self.home).map_or(cwd.clone(), |rest| Path::new("~").join(rest));
        let status = if last_status == 0 { String::new() } else { format!(" [{last_status}]") };
        let text = format!("aforge {}{status}", plain(&folder.to_string_lossy()));
        Ok(match self.lines.read_line(&Label { text, mark: " $ " })? {
            Signal::Success(line) => Some(line),
            Signal::CtrlD => None,
            _ => Some(String::new()),
        })
    }
}

impl Validator for Bash {
    fn validate(&self, line: &str) -> ValidationResult {
        if is_unfinished(line) { ValidationResult::Incomplete } else { ValidationResult::Complete }
    }
}

impl Completer for Bash {
    fn complete(&mut self, line: &str, end: usize) -> CompletionResult {
        let word = line.get(..end).unwrap_or_default().rsplit([' ', '\n', '=', '<', '>']).next().unwrap_or_default();
        let (folder, start) = word.split_at(word.rfind('/').map_or(0, |at| at + 1));
        let entries = std::fs::read_dir(Path::new(".").join(folder)).into_iter().flatten().flatten();
        let mut suggestions: Vec<Suggestion> = entries
            .filter_map(|entry| {
                let name = entry
                    .file_name()
                    .into_string()
                    .ok()
                    .filter(|name| name.starts_with(start) && plain(name) == *name)?;
                let is_folder = entry.path().is_dir();
                let value = format!("{folder}{}{}", shell_quote(name.as_bytes()), if is_folder { "/" } else { "" });
                Some(Suggestion {
                    value,
                    span: Span::new(end - word.len(), end),
                    append_whitespace: !is_folder,
                    ..Suggestion::default()
                })
            })
            .collect();
        suggestions.sort_by(|a, b| a.value.cmp(&b.value));
        CompletionResult::fresh(suggestions)
    }
}
