//! Line editing for `aforge shell`: history, commands of several lines, and completion of paths.

use std::borrow::Cow;
use std::io;
use std::path::{Path, PathBuf};

use aforge_core::shell_quote;
use aforge_forge::{Folders, is_unfinished};
use reedline::{
    ColumnarMenu, Completer, CompletionResult, Emacs, FileBackedHistory, KeyCode, KeyModifiers, MenuBuilder, Prompt,
    PromptEditMode, PromptHistorySearch, Reedline, ReedlineEvent, ReedlineMenu, Signal, Span, Suggestion,
    ValidationResult, Validator, default_emacs_keybindings,
};

use crate::terminal::plain;

const HISTORY_LENGTH: usize = 1000;
const MENU: &str = "paths";

pub(super) struct Editor {
    lines: Reedline,
    home: PathBuf,
}

struct FolderPrompt(String);
struct Bash;

impl Editor {
    pub(super) fn new(folders: &Folders) -> io::Result<Self> {
        let history = FileBackedHistory::with_file(HISTORY_LENGTH, folders.state.join("shell-history"))
            .map_err(io::Error::other)?;
        let mut keys = default_emacs_keybindings();
        let completes = ReedlineEvent::UntilFound(vec![ReedlineEvent::Menu(MENU.to_owned()), ReedlineEvent::MenuNext]);
        keys.add_binding(KeyModifiers::NONE, KeyCode::Tab, completes);
        let lines = Reedline::create()
            .with_history(Box::new(history))
            .with_history_exclusion_prefix(Some(" ".to_owned()))
            .with_validator(Box::new(Bash))
            .with_completer(Box::new(Bash))
            .with_quick_completions(true)
            .with_menu(ReedlineMenu::EngineCompleter(Box::new(ColumnarMenu::default().with_name(MENU))))
            .with_edit_mode(Box::new(Emacs::new(keys)))
            .with_ansi_colors(std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty()));
        Ok(Self { lines, home: folders.home.clone() })
    }

    /// `None` at the end of input.
    pub(super) fn read(&mut self, last_status: u8) -> io::Result<Option<String>> {
        let cwd = std::env::current_dir().unwrap_or_default();
        let folder = cwd.strip_prefix(&self.home).map_or(cwd.clone(), |rest| Path::new("~").join(rest));
        let status = if last_status == 0 { String::new() } else { format!(" [{last_status}]") };
        Ok(
            match self.lines.read_line(&FolderPrompt(format!("aforge {}{status}", plain(&folder.to_string_lossy()))))? {
                Signal::Success(line) => Some(line),
                Signal::CtrlD => None,
                _ => Some(String::new()),
            },
        )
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

impl Prompt for FolderPrompt {
    fn render_prompt_left(&self) -> Cow<'_, str> {
        self.0.as_str().into()
    }

    fn render_prompt_right(&self) -> Cow<'_, str> {
        "".into()
    }

    fn render_prompt_indicator(&self, _: PromptEditMode) -> Cow<'_, str> {
        " $ ".into()
    }

    fn render_prompt_multiline_indicator(&self) -> Cow<'_, str> {
        "> ".into()
    }

    fn render_prompt_history_search_indicator(&self, search: PromptHistorySearch) -> Cow<'_, str> {
        format!(" (search: {}) ", search.term).into()
    }
}
