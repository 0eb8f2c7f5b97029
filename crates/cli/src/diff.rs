//! `aforge diff`: a run's changes as a unified diff.

use std::io::{self, IsTerminal, Write};

use aforge_engine::{DatabaseDiff, PastRun, ProjectContext};
use aforge_snapshot::{Change, Node, Store};
use anstyle::{AnsiColor, Style};

use crate::error::{CliError, Status};
use crate::terminal::{FAINT, STRONG, counted, out, plain};

const MAX_TEXT_BYTES: u64 = 8 << 20;

pub(crate) fn show(past: &PastRun, only_paths: bool) -> Status {
    let changes = past.store.changes(&past.record)?;
    // Into a pipe or a file, contents go byte for byte but for their secrets, so that `patch` can apply them.
    let mut out: Box<dyn Write> = if io::stdout().is_terminal() || only_paths {
        Box::new(out())
    } else {
        Box::new(io::BufWriter::new(io::stdout().lock()))
    };
    if only_paths {
        write_paths(&mut out, &past.context, &changes)?;
    } else {
        let secrets = if io::stdout().is_terminal() { None } else { Some(past.secrets_in(&changes)?) };
        for change in Change::real_among(&changes).filter(|change| !change.is_in_git()) {
            let mut text = Vec::new();
            write_change(&mut text, &past.store, change, &plain(&past.context.relative(&change.path)))?;
            let text = String::from_utf8_lossy(&text);
            out.write_all(secrets.as_ref().map_or_else(|| text.to_string(), |secrets| secrets.mask(&text)).as_bytes())?;
        }
        write_git_count(&mut out, &changes, Style::new())?;
    }
    for database in past.database_diffs()? {
        write_database(&mut out, &database, !only_paths)?;
    }
    Ok(out.flush().map(|()| 0)?)
}

pub(crate) fn write_database(out: &mut impl Write, database: &DatabaseDiff, shows_tables: bool) -> io::Result<()> {
    writeln!(out, "{} the database {}", database.word, plain(&database.name))?;
    database.tables.iter().filter(|_| shows_tables).try_for_each(|table| writeln!(out, "  {}", plain(table)))
}

pub(crate) fn write_paths(out: &mut impl Write, context: &ProjectContext, changes: &[Change]) -> io::Result<()> {
    for change in Change::real_among(changes).filter(|change| !change.is_in_git()) {
        let node = change.after.as_ref().or(change.before.as_ref());
        let is_folder = node.is_some_and(|node| node.is_folder() || *node == Node::Omitted);
        let word = change.word();
        writeln!(out, "{word} {}{}", plain(&context.relative(&change.path)), if is_folder { "/" } else { "" })?;
    }
    write_git_count(out, changes, FAINT)
}

fn write_git_count(out: &mut impl Write, changes: &[Change], style: Style) -> io::Result<()> {
    match changes.iter().filter(|change| change.is_in_git()).count() {
        0 => Ok(()),
        count => writeln!(out, "{style}and {} in .git{style:#}", counted(count, "path")),
    }
}

pub(crate) fn write_change(out: &mut impl Write, store: &Store, change: &Change, path: &str) -> Result<(), CliError> {
    let strong = styled(STRONG);
    writeln!(out, "{strong}{path}: {}{strong:#}", change.in_words())?;
    let name = |side: &str, node: &Option<Node>| {
        node.as_ref().map_or_else(|| "/dev/null".to_owned(), |_| format!("{side}/{}", path.trim_start_matches('/')))
    };
    Ok(match store.hunks(change, MAX_TEXT_BYTES)? {
        None => writeln!(out, "(binary, or too large to show)"),
        Some(hunks) if hunks.is_empty() => Ok(()),
        Some(hunks) => {
            write_unified(out, &format!("--- {}\n+++ {}\n{hunks}", name("a", &change.before), name("b", &change.after)))
        }
    }?)
}

fn styled(style: Style) -> Style {
    if io::stdout().is_terminal() { style } else { Style::new() }
}

pub(crate) fn write_unified(out: &mut impl Write, unified: &str) -> io::Result<()> {
    let is_terminal = io::stdout().is_terminal();
    unified.split_terminator('\n').try_for_each(|line| match (is_terminal, colour_of(line)) {
        (true, style) => writeln!(out, "{style}{}{style:#}", plain(line)),
        (false, _) => writeln!(out, "{line}"),
    })
}

pub(crate) fn colour_of(line: &str) -> Style {
    let marks = [('+', AnsiColor::Green), ('-', AnsiColor::Red), ('@', AnsiColor::Cyan)];
    marks.into_iter().find(|(mark, _)| line.starts_with(*mark)).map_or(Style::new(), |(_, colour)| colour.on_default())
}

/// Shows each project's part of a run or a session, oldest first.
pub(crate) fn show_all(parts: &[PastRun], only_paths: bool) -> Status {
    for past in parts.iter().rev() {
        let elsewhere = crate::undo::elsewhere(past);
        if !elsewhere.is_empty() {
            writeln!(io::stdout().lock(), "The changes{elsewhere}:")?;
        }
        show(past, only_paths)?;
    }
    Ok(0)
}
