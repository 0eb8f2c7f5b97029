//! Writes a review for a pull request. Whatever an agent or a command wrote is in a code span or a fenced block, so it
//! can neither add markup nor mention anybody.

use std::io::{self, Write};

use super::{MAX_ITEMS, Whole, fate_of, last_words_of, why_unshown, work_of};
use crate::terminal::{counted, plain};

/// GitHub takes 65,536 characters in a pull request's description.
const MAX_DIFF_BYTES: usize = 40_000;
const MAX_PROMPT_LEN: usize = 300;

pub(super) fn write(out: &mut impl Write, whole: &Whole) -> io::Result<()> {
    let review = &whole.review;
    writeln!(
        out,
        "## Session {}\n\n{}\n\n{}.",
        span(&plain(&review.session.id)),
        span(&whole.headline()),
        whole.totals()
    )?;
    for section in review.sections() {
        writeln!(out, "\n### {}\n", section.title)?;
        section
            .items
            .iter()
            .take(MAX_ITEMS)
            .try_for_each(|item| writeln!(out, "- {}", span(&item.replace('`', "'"))))?;
        write_rest(out, section.items.len())?;
    }
    if !review.failures.is_empty() {
        writeln!(out, "\n### Failed\n")?;
    }
    for failure in review.failures.iter().rev().take(MAX_ITEMS).rev() {
        writeln!(out, "- {}: {}", span(&failure.command), span(&fate_of(failure)))?;
        let last_words = last_words_of(failure);
        if !last_words.is_empty() {
            block("text", &last_words.join("\n")).lines().try_for_each(|line| writeln!(out, "  {line}"))?;
        }
    }
    write_rest(out, review.failures.len())?;
    if whole.prompted_turns().next().is_some() {
        writeln!(out, "\n### Prompts\n")?;
    }
    for (turn, prompt) in whole.prompted_turns() {
        let prompt = aforge_core::start_of(&prompt.replace('\n', " "), MAX_PROMPT_LEN);
        writeln!(out, "{}. {} ({})", turn.number, span(&prompt), work_of(turn))?;
    }
    if !whole.databases.is_empty() {
        writeln!(out, "\n### Databases\n\n{}", block("text", &whole.databases.join("\n")))?;
    }
    if whole.files.is_empty() {
        return Ok(());
    }
    let (mut diff, mut left_out) = (String::new(), 0);
    for file in &whole.files {
        let hunks = file.diff.clone().unwrap_or_else(|| format!("({})\n", why_unshown(file)));
        let text = format!("=== {}: {}\n{hunks}", file.path, file.detail);
        if diff.len() + text.len() > MAX_DIFF_BYTES {
            left_out += 1;
        } else {
            diff.push_str(&text);
        }
    }
    writeln!(out, "\n<details><summary>Diff of {}</summary>\n", counted(whole.files.len(), "file"))?;
    writeln!(out, "{}\n", block("diff", diff.trim_end()))?;
    if left_out > 0 {
        writeln!(
            out,
            "There is no room here for {}. `aforge review` shows them all.\n",
            counted(left_out, "more file")
        )?;
    }
    writeln!(out, "</details>")
}

fn write_rest(out: &mut impl Write, count: usize) -> io::Result<()> {
    if count <= MAX_ITEMS {
        return Ok(());
    }
    writeln!(out, "- and {} more", count - MAX_ITEMS)
}

/// Returns more backticks in a row than `text` has anywhere, and at least `min`.
fn fence_for(text: &str, min: usize) -> String {
    "`".repeat(text.split(|c| c != '`').map(|run| run.len() + 1).max().unwrap_or(0).max(min))
}

fn span(text: &str) -> String {
    let (fence, padding) = (fence_for(text, 1), if text.contains('`') || text.is_empty() { " " } else { "" });
    format!("{fence}{padding}{text}{padding}{fence}")
}

fn block(language: &str, text: &str) -> String {
    let fence = fence_for(text, 3);
    format!("{fence}{language}\n{text}\n{fence}")
}
