//! Shows a reply as it streams. Each line is written at once as it is, and drawn again as Markdown when it ends.

use std::fmt::Write;
use std::ops::Range;

use anstyle::{AnsiColor, Effects, Style};
use pulldown_cmark::{Event, Options, Parser, Tag, TagEnd};
use unicode_width::UnicodeWidthStr;

use crate::diff::colour_of;
use crate::terminal::{FAINT, plain};

const CODE: Style = AnsiColor::Cyan.on_default();

#[derive(Default)]
pub(super) struct Markdown {
    line: String,
    /// The marks that opened the code block, and whether it is a diff.
    fence: Option<(String, bool)>,
}

impl Markdown {
    /// Returns what to write to a terminal of this size.
    pub(super) fn feed(&mut self, text: &str, (rows, columns): (usize, usize)) -> String {
        let mut shown = String::new();
        for piece in text.replace('\r', "").replace('\t', "    ").split_inclusive('\n') {
            let part = plain(piece.trim_end_matches('\n'));
            self.line += &part;
            shown += &part;
            if piece.ends_with('\n') {
                let line = std::mem::take(&mut self.line);
                let (drawn, above) = (self.drawn(&line), line.width().saturating_sub(1) / columns.max(1));
                // The cursor cannot go back past the top of the screen.
                if drawn != line && above + 1 < rows {
                    shown += &format!("\r{}\x1b[J{drawn}", "\x1b[A".repeat(above));
                }
                shown.push('\n');
            }
        }
        shown
    }

    fn drawn(&mut self, line: &str) -> String {
        let body = line.trim_start();
        let marks: String = body.chars().take_while(|mark| "`~".contains(*mark)).collect();
        match &self.fence {
            Some((opening, _)) if marks.starts_with(opening) && body.trim_end() == marks => self.fence = None,
            Some((_, is_diff)) => {
                let style = if *is_diff { colour_of(line) } else { CODE };
                return format!("{style}{line}{style:#}");
            }
            None if marks.len() >= 3 && !body.trim_start_matches('`').contains('`') => {
                self.fence = Some((marks, body.ends_with("diff") || body.ends_with("patch")))
            }
            None => return format!("{}{}", line.strip_suffix(body).unwrap_or_default(), prose(body)),
        }
        format!("{FAINT}{line}{FAINT:#}")
    }
}

fn prose(line: &str) -> String {
    let (mut drawn, mut styles, mut links) = (String::new(), vec![Style::new()], Vec::new());
    let mut shown_to = 0;
    for (event, range) in Parser::new_ext(line, Options::ENABLE_STRIKETHROUGH).into_offset_iter() {
        let style = styles.last().copied().unwrap_or_default();
        // An entity such as `&#27;` has only now become a character.
        let mut put = |style: Style, text: &str| _ = write!(drawn, "{style}{}{style:#}", plain(text));
        match event {
            _ if range.start < shown_to => {}
            Event::Start(Tag::Emphasis | Tag::Strong) if is_part_of_code(line, &range) => {
                put(style, line.get(range.clone()).unwrap_or_default());
                shown_to = range.end;
            }
            // A path or a pattern needs its backslashes.
            Event::Text(text) if is_escaped(line, range.start) => put(style, &format!("\\{text}")),
            Event::Start(tag) => {
                match &tag {
                    Tag::List(Some(number)) => put(style, &format!("{number}. ")),
                    Tag::List(None) => put(style, "• "),
                    Tag::BlockQuote(_) => put(FAINT, "│ "),
                    Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. } => links.push(dest_url.to_string()),
                    _ => {}
                }
                styles.push(style | effect_of(&tag));
            }
            Event::End(tag) => {
                styles.pop();
                if matches!(tag, TagEnd::Link | TagEnd::Image) {
                    put(FAINT, &format!(" ({})", links.pop().unwrap_or_default()));
                }
            }
            Event::Code(text) => put(CODE | style.get_effects(), &text),
            Event::Text(text) | Event::Html(text) | Event::InlineHtml(text) => put(style, &text),
            Event::Rule => put(FAINT, &"─".repeat(40)),
            _ => {}
        }
    }
    // A link's definition, or an empty heading, would otherwise vanish.
    if drawn.is_empty() { line.to_owned() } else { drawn }
}

/// As in `__init__.py`, `a*b*c` and `src/**/*.rs`.
fn is_part_of_code(line: &str, range: &Range<usize>) -> bool {
    let (before, after) = (line.get(..range.start).unwrap_or_default(), line.get(range.end..).unwrap_or_default());
    let joins = |next: char| next.is_alphanumeric() || "/\\_".contains(next);
    before.ends_with(joins)
        || after.trim_start_matches('.').starts_with(joins)
        || line.get(range.clone()).is_some_and(|span| span.starts_with('_') && !span.contains(' '))
}

fn is_escaped(line: &str, start: usize) -> bool {
    let before = line.get(..start).unwrap_or_default();
    (before.len() - before.trim_end_matches('\\').len()) % 2 == 1
}

fn effect_of(tag: &Tag<'_>) -> Effects {
    match tag {
        Tag::Heading { .. } => Effects::BOLD | Effects::UNDERLINE,
        Tag::Strong => Effects::BOLD,
        Tag::Emphasis => Effects::ITALIC,
        Tag::Strikethrough => Effects::STRIKETHROUGH,
        Tag::Link { .. } => Effects::UNDERLINE,
        _ => Effects::new(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn code_that_is_not_in_backticks_keeps_its_marks() {
        let shown = |line| anstream::adapter::strip_str(&prose(line)).to_string();
        let code = ["pkg/__main__.py and __init__", "f(*args, **kwargs) or a*b*c", "src/**/*.rs and tests/**/*.py"];
        for line in code.into_iter().chain([r"C:\Users\_x", r"\.rs$", r"\\host\a"]) {
            assert_eq!(shown(line), line);
        }
        assert_eq!(shown("- **Done**: *all* of `it`, _and more_."), "• Done: all of it, and more.");
    }
}
