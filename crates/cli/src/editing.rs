//! The line editor that `aforge shell` and `aforge chat` share.

use std::borrow::Cow;

use reedline::{
    ColumnarMenu, Completer, Emacs, FileBackedHistory, KeyCode, KeyModifiers, MenuBuilder, Prompt, PromptEditMode,
    PromptHistorySearch, Reedline, ReedlineEvent, ReedlineMenu, Validator, default_emacs_keybindings,
};

const MENU: &str = "completions";

pub(crate) struct Label {
    pub text: String,
    pub mark: &'static str,
}

pub(crate) fn line_editor(
    history: FileBackedHistory,
    validator: impl Validator + 'static,
    completer: impl Completer + Send + 'static,
) -> Reedline {
    let mut keys = default_emacs_keybindings();
    let completes = ReedlineEvent::UntilFound(vec![ReedlineEvent::Menu(MENU.to_owned()), ReedlineEvent::MenuNext]);
    keys.add_binding(KeyModifiers::NONE, KeyCode::Tab, completes);
    Reedline::create()
        .with_history(Box::new(history))
        .with_history_exclusion_prefix(Some(" ".to_owned()))
        .with_validator(Box::new(validator))
        .with_completer(Box::new(completer))
        .with_quick_completions(true)
        .with_menu(ReedlineMenu::EngineCompleter(Box::new(ColumnarMenu::default().with_name(MENU))))
        .with_edit_mode(Box::new(Emacs::new(keys)))
        .with_ansi_colors(std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty()))
}

impl Prompt for Label {
    fn render_prompt_left(&self) -> Cow<'_, str> {
        self.text.as_str().into()
    }

    fn render_prompt_right(&self) -> Cow<'_, str> {
        "".into()
    }

    fn render_prompt_indicator(&self, _: PromptEditMode) -> Cow<'_, str> {
        self.mark.into()
    }

    fn render_prompt_multiline_indicator(&self) -> Cow<'_, str> {
        "> ".into()
    }

    fn render_prompt_history_search_indicator(&self, search: PromptHistorySearch) -> Cow<'_, str> {
        format!(" (search: {}) ", search.term).into()
    }
}
