//! Writes a review for the terminal.

use std::io::{self, Write};

use aforge_core::{Span, start_of};

use super::{MAX_ITEMS, Whole, fate_of, last_words_of, why_unshown, work_of};
use crate::diff::colour_of;
use crate::terminal::{FAINT, STRONG, plain};

const MAX_PROMPT_LEN: usize = 100;

pub(super) fn write(out: &mut impl Write, whole: &Whole) -> io::Result<()> {
    let review = &whole.review;
    writeln!(out, "{STRONG}Session {}{STRONG:#}\n{}\n{}", plain(&review.session.id), whole.headline(), whole.totals())?;
    for section in review.sections() {
        writeln!(out, "\n{STRONG}{}{STRONG:#}", section.title)?;
        section.items.iter().take(MAX_ITEMS).try_for_each(|item| writeln!(out, "  {item}"))?;
        write_rest(out, section.items.len())?;
    }
    if !review.failures.is_empty() {
        writeln!(out, "\n{STRONG}Failed{STRONG:#}")?;
    }
    for failure in review.failures.iter().rev().take(MAX_ITEMS).rev() {
        writeln!(out, "  `{}` ({})", failure.command, fate_of(failure))?;
        last_words_of(failure).iter().try_for_each(|line| writeln!(out, "    {FAINT}| {line}{FAINT:#}"))?;
    }
    write_rest(out, review.failures.len())?;
    if whole.prompted_turns().next().is_some() {
        writeln!(out, "\n{STRONG}Turns{STRONG:#}")?;
    }
    for (turn, prompt) in whole.prompted_turns() {
        let prompt = start_of(&prompt.replace('\n', " "), MAX_PROMPT_LEN);
        writeln!(out, "  {}. {prompt} {FAINT}({}){FAINT:#}", turn.number, work_of(turn))?;
    }
    if whole.files.is_empty() && whole.databases.is_empty() {
        return writeln!(out, "\nIt has no changes left to show or to undo.");
    }
    let flags = plain(&Span::whole(&review.session.id).flags());
    writeln!(out, "\n{STRONG}Diff{STRONG:#} {FAINT}(`aforge undo {flags}` takes it back){FAINT:#}")?;
    whole.databases.iter().try_for_each(|line| writeln!(out, "{line}"))?;
    for file in &whole.files {
        writeln!(out, "{STRONG}{}: {}{STRONG:#}", file.path, file.detail)?;
        let Some(diff) = &file.diff else {
            writeln!(out, "({})", why_unshown(file))?;
            continue;
        };
        for (line, style) in diff.lines().map(|line| (line, colour_of(line))) {
            writeln!(out, "{style}{line}{style:#}")?;
        }
    }
    Ok(())
}

fn write_rest(out: &mut impl Write, count: usize) -> io::Result<()> {
    if count <= MAX_ITEMS {
        return Ok(());
    }
    writeln!(out, "  and {} more, which `--format json` lists", count - MAX_ITEMS)
}
