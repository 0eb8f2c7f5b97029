//! `aforge diff`: a run's changes as a unified diff.

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use aforge_forge::{Change, Node, PastRun, Store, Workplace};
use anstyle::{AnsiColor, Style};
use similar::TextDiff;

use crate::report::relative;
use crate::terminal::{FAINT, STRONG, counted, out, plain};
use crate::{Failure, Status};

const LARGEST_TEXT: u64 = 8 << 20;
/// After this long a correct but longer diff is taken.
const PATIENCE: Duration = Duration::from_secs(2);

pub(crate) fn show(past: &PastRun, only_paths: bool) -> Status {
    let changes = past.store.changes(&past.record)?;
    // Into a pipe or a file, contents go byte for byte, so that `patch` can apply them.
    let mut out: Box<dyn Write> = if io::stdout().is_terminal() || only_paths {
        Box::new(out())
    } else {
        Box::new(io::BufWriter::new(io::stdout().lock()))
    };
    if only_paths {
        write_paths(&mut out, &past.workplace, &changes)?;
    } else {
        for change in Change::real_among(&changes).filter(|change| !change.is_in_git()) {
            write_change(&mut out, &past.store, change, &plain(&relative(&past.workplace, &change.path)))?;
        }
        write_git_count(&mut out, &changes, Style::new())?;
    }
    Ok(out.flush().map(|()| 0)?)
}

pub(crate) fn write_paths(out: &mut impl Write, workplace: &Workplace, changes: &[Change]) -> io::Result<()> {
    for change in Change::real_among(changes).filter(|change| !change.is_in_git()) {
        let is_folder =
            matches!(change.after.as_ref().or(change.before.as_ref()), Some(Node::Folder(_) | Node::Omitted));
        let word = change.word();
        writeln!(out, "{word} {}{}", plain(&relative(workplace, &change.path)), if is_folder { "/" } else { "" })?;
    }
    write_git_count(out, changes, FAINT)
}

fn write_git_count(out: &mut impl Write, changes: &[Change], style: Style) -> io::Result<()> {
    match changes.iter().filter(|change| change.is_in_git()).count() {
        0 => Ok(()),
        count => writeln!(out, "{style}and {} in .git{style:#}", counted(count, "path")),
    }
}

fn write_change(out: &mut impl Write, store: &Store, change: &Change, path: &str) -> Result<(), Failure> {
    let (before, after, strong) = (described(change.before.as_ref()), described(change.after.as_ref()), styled(STRONG));
    writeln!(
        out,
        "{strong}{path}: {}{strong:#}",
        if before == after { "changed".to_owned() } else { format!("{before} -> {after}") }
    )?;
    let Some([old, new]) = store.texts(change, LARGEST_TEXT)? else {
        return Ok(writeln!(out, "(binary, or too large to show)")?);
    };
    let name = |side: &str, node: &Option<Node>| {
        node.as_ref().map_or_else(|| "/dev/null".to_owned(), |_| format!("{side}/{path}"))
    };
    Ok(write_unified(out, &old, &new, Some([name("a", &change.before), name("b", &change.after)]))?)
}

fn styled(style: Style) -> Style {
    if io::stdout().is_terminal() { style } else { Style::new() }
}

pub(crate) fn write_unified(out: &mut impl Write, old: &str, new: &str, names: Option<[String; 2]>) -> io::Result<()> {
    let (diff, is_terminal) =
        (TextDiff::configure().timeout(PATIENCE).diff_lines(old, new), io::stdout().is_terminal());
    let mut unified = diff.unified_diff();
    names.iter().for_each(|[old, new]| _ = unified.header(old, new));
    let unified = unified.to_string();
    for line in unified.split_terminator('\n') {
        let colour = [('+', AnsiColor::Green), ('-', AnsiColor::Red), ('@', AnsiColor::Cyan)]
            .into_iter()
            .find(|(mark, _)| line.starts_with(*mark));
        let style = colour.filter(|_| is_terminal).map_or(Style::new(), |(_, colour)| colour.on_default());
        writeln!(out, "{style}{}{style:#}", if is_terminal { plain(line) } else { line.to_owned() })?;
    }
    Ok(())
}

fn described(node: Option<&Node>) -> String {
    match node {
        None => "nothing".to_owned(),
        Some(Node::File { access, .. }) => format!("file {:o}", access.mode),
        Some(Node::Folder(access)) => format!("folder {:o}", access.mode),
        Some(Node::Link(_)) => "symlink".to_owned(),
        Some(Node::Special(_)) => "pipe or socket".to_owned(),
        Some(Node::Omitted) => "large build output".to_owned(),
        Some(Node::Unsaved { .. }) => "too big or unreadable".to_owned(),
    }
}
