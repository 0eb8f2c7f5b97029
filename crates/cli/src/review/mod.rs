//! `aforge review`: what happened in one session, for the terminal, a pull request or a program.

mod markdown;
mod text;

use std::io::Write;

use aforge_engine::{ChangedFile, Engine, Failure, Review, Turn, local_time};
use clap::{Args, ValueEnum};
use serde::Serialize;

use crate::arguments::common::Folder;
use crate::error::{CliError, Status};
use crate::output::write_json;
use crate::sessions::{agent_of, length_of, project_of};
use crate::terminal::{counted, out, plain};

const MAX_TEXT_BYTES: u64 = 8 << 20;
/// The lists for people stop after this many items, and the JSON has them all.
const MAX_ITEMS: usize = 30;
const MAX_OUTPUT_LINES: usize = 5;

#[derive(Args)]
pub(crate) struct Arguments {
    /// A session's id from `aforge sessions`, or the start of it [default: the last session in this project]
    session: Option<String>,
    #[arg(long, default_value = "text", ignore_case = true)]
    format: Format,
    #[command(flatten)]
    folder: Folder,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Text,
    Markdown,
    Json,
}

/// A review together with its diff.
#[derive(Serialize)]
struct Whole {
    #[serde(flatten)]
    review: Review,
    files: Vec<ChangedFile>,
    /// There is a line for each database that changed, and one for each of its tables.
    databases: Vec<String>,
}

pub(crate) fn review(engine: &Engine, arguments: &Arguments) -> Status {
    let timeline = engine.timeline()?;
    let session = match arguments.session.as_deref().map(str::trim).filter(|id| !id.is_empty()) {
        Some(id) => timeline.session(id)?,
        None => timeline.last_session(engine.context(&arguments.folder.cwd)?.project())?,
    };
    let is_for_person = !matches!(arguments.format, Format::Json);
    let whole = Whole::of(engine.review_session(&timeline, session)?, is_for_person)?;
    let mut out = out();
    match arguments.format {
        Format::Text => text::write(&mut out, &whole)?,
        Format::Markdown => markdown::write(&mut out, &whole)?,
        Format::Json => write_json(&mut out, &whole)?,
    }
    Ok(out.flush().map(|()| 0)?)
}

impl Whole {
    /// With `folds`, a folder of build output in which files were only created stands for all of them.
    fn of(review: Review, folds: bool) -> Result<Self, CliError> {
        let (mut files, mut databases) = (Vec::new(), Vec::new());
        for past in &review.changes {
            let (mut changes, built) = past.changed_files_and_built_folders()?;
            // A folded file is not shown, but its secrets may be in one that is.
            let all = changes.iter().chain(built.iter().flat_map(|folder| &folder.changes));
            let secrets = past.secrets_in(&Vec::from_iter(all.cloned()))?;
            let (folded, unfolded): (Vec<_>, Vec<_>) =
                built.into_iter().partition(|folder| folds && folder.changes.iter().all(|it| it.before.is_none()));
            changes.extend(unfolded.into_iter().flat_map(|folder| folder.changes));
            let is_elsewhere = past.context.project() != review.session.project.as_deref();
            for change in &changes {
                let mut file = past.describe_change(change, &secrets, MAX_TEXT_BYTES)?;
                if is_elsewhere {
                    file.path = plain(&change.path.to_string_lossy());
                }
                files.push(file);
            }
            for folder in folded {
                let path =
                    if is_elsewhere { folder.path.display().to_string() } else { past.context.relative(&folder.path) };
                let detail = counted(folder.changes.len(), "new file");
                files.push(ChangedFile {
                    path: plain(&path) + "/",
                    word: "create",
                    detail,
                    diff: None,
                    unshown: Some("built"),
                });
            }
            for database in past.database_diffs()? {
                databases.push(plain(&format!("{} the database {}", database.word, database.name)));
                databases.extend(database.tables.iter().map(|table| plain(&format!("  {table}"))));
            }
        }
        Ok(Self { review, files, databases })
    }

    /// Says who worked where, and when.
    fn headline(&self) -> String {
        let session = &self.review.session;
        format!(
            "{} in {}, from {} for {}",
            agent_of(session),
            project_of(session),
            local_time(session.began),
            length_of(session)
        )
    }

    fn totals(&self) -> String {
        let session = &self.review.session;
        let mut totals = vec![counted(session.runs, "run")];
        totals.extend(session.files_changed.map(|count| format!("{} changed", counted(count, "file"))));
        totals.extend([
            counted(session.holds, "hold"),
            counted(session.denials, "denial"),
            counted(session.failures, "failure"),
        ]);
        totals.join(", ")
    }

    fn prompted_turns(&self) -> impl Iterator<Item = (&Turn, &str)> {
        self.review.turns.iter().filter_map(|turn| Some((turn, turn.prompt.as_deref()?)))
    }
}

/// Says how often a command failed, and how.
fn fate_of(failure: &Failure) -> String {
    let times = if failure.times > 1 { format!("{} times, last with ", failure.times) } else { String::new() };
    format!("{times}{}{}", failure.ending, if failure.passed_later { "; it passed later" } else { "" })
}

/// Returns the last lines that a failure printed, unless the command has passed since.
fn last_words_of(failure: &Failure) -> Vec<&str> {
    let output = failure.output.as_deref().filter(|_| !failure.passed_later).unwrap_or_default();
    let mut lines: Vec<&str> =
        output.lines().rev().filter(|line| !line.trim().is_empty()).take(MAX_OUTPUT_LINES).collect();
    lines.reverse();
    lines
}

fn work_of(turn: &Turn) -> String {
    let recorded: Vec<bool> = turn.rows.iter().filter_map(|row| row.is_undone).collect();
    let state = match recorded.iter().filter(|is_undone| **is_undone).count() {
        _ if recorded.is_empty() => "no changes",
        0 => "with changes",
        undone if undone == recorded.len() => "undone",
        _ => "partly undone",
    };
    format!("{}, {state}", counted(turn.rows.iter().filter(|row| row.line.event == "ran").count(), "run"))
}

fn why_unshown(file: &ChangedFile) -> &'static str {
    match file.unshown {
        Some("secret") => "it holds secrets, so it is not shown",
        Some("built") => "it is build output; `aforge diff --session` shows it",
        Some("large") => "it is too large to show",
        Some("unsaved") => "its contents were not saved",
        _ => "it is binary",
    }
}
