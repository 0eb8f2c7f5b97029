//! `aforge undo` and `aforge gc`.

use std::io::Write;
use std::path::{Path, PathBuf};

use aforge_core::{Actor, Decision, Ending, Span};
use aforge_databases::WholePlan;
use aforge_engine::{
    Completed, Engine, EngineError, PastRun, Principal, ProjectContext, Reply, Request, RunOptions, Whose,
};
use aforge_inspect::real_path;
use aforge_snapshot::{Left, Selection};
use indicatif::HumanBytes;

use crate::arguments::common::{self, Undo};
use crate::attempt::refused;
use crate::diff::{write_database, write_paths};
use crate::error::{CliError, Status};
use crate::explain;
use crate::report::report_files;
use crate::terminal::{BAD, CAUTION, GOOD, counted, out, plain, progress_bar, tell, tell_styled};

/// Says how much of a run to undo, and for whom.
#[derive(Default)]
pub(crate) struct Undoing<'a> {
    pub selection: Selection<'a>,
    /// The agent that asks, and its session. With none, the person asks.
    pub agent: Option<(&'a str, Option<&'a str>)>,
}

/// Returns the session or the turn that the arguments name, unless they name a run.
fn span_named(engine: &Engine, run: &common::PastRun, whose: Whose<'_>) -> Result<Option<Span>, EngineError> {
    let session = run.session.as_deref().unwrap_or_default();
    match run.turn {
        Some(None) => engine.last_turn(session, &run.folder.cwd, whose).map(Some),
        Some(turn) => Ok(Some(Span { session: session.to_owned(), turn })),
        None => Ok(run.session.as_deref().map(Span::whole)),
    }
}

/// Opens a span, or else a run, and tells of anything that bears on it.
fn open(engine: &Engine, run: &common::PastRun, span: Option<&Span>, whose: Whose<'_>) -> Result<PastRun, CliError> {
    let past = match span {
        Some(span) => engine.past_span(span, &run.folder.cwd, whose)?,
        None => engine.past_run(run.id.as_deref(), &run.folder.cwd, whose)?,
    };
    report_files(&past.context, &past.recovered);
    for job in past.store.jobs_beside(&past.record)? {
        let note = if job.is_open {
            format!(
                "this left a job that is still running; once that has ended, `aforge undo {}` takes back its changes",
                job.id
            )
        } else {
            format!(
                "this left a job; `aforge diff {0}` shows what that changed, and `aforge undo {0}` takes it back",
                job.id
            )
        };
        tell(CAUTION, "note", &note);
    }
    Ok(past)
}

pub(crate) fn undo(engine: &Engine, arguments: &Undo) -> Status {
    let agent = arguments.as_agent.as_deref().map(|actor| (actor, arguments.agent_session.as_deref()));
    let whose = agent.map_or(Whose::Anyones, |(actor, session)| Whose::Own { actor, session });
    let parts = match find_parts(engine, &arguments.run, whose, arguments.paths.is_empty()) {
        Err(CliError::Engine(error @ EngineError::NotOwnRun)) => return deny(&error.to_string()),
        parts => parts?,
    };
    let mut status = 0;
    for past in &parts {
        status = status.max(undo_part(engine, past, arguments)?);
    }
    Ok(status)
}

/// Opens what the arguments name, newest first. With `is_everywhere`, that is one part for each tree of a session.
pub(crate) fn find_parts(
    engine: &Engine,
    run: &common::PastRun,
    whose: Whose<'_>,
    is_everywhere: bool,
) -> Result<Vec<PastRun>, CliError> {
    let named = span_named(engine, run, whose)?;
    let found = open(engine, run, named.as_ref(), whose);
    let span = match &found {
        Ok(past) => Span::parse(&past.record.id),
        Err(_) => named.filter(|span| !span.session.is_empty() || matches!(whose, Whose::Own { .. })),
    };
    let mut parts = Vec::new();
    if let Some(span) = span.filter(|_| is_everywhere) {
        for root in engine.other_trees_of(&span.session, &run.folder.cwd, whose)? {
            match engine.past_span(&span, &root, whose) {
                Ok(past) => parts.push(past),
                Err(error) if has_no_part(&error) => {}
                Err(error) => return Err(error.into()),
            }
        }
    }
    match found {
        Ok(past) => parts.insert(0, past),
        Err(CliError::Engine(error)) if error.means_no_changes() && !parts.is_empty() => {}
        Err(error) => return Err(error),
    }
    // A nested repository and the project around it can both have changed one file.
    parts.sort_by_key(|past| std::cmp::Reverse(past.record.opened));
    Ok(parts)
}

/// Returns words that name a part's project, unless that is where the person is.
pub(crate) fn elsewhere(past: &PastRun) -> String {
    let root = past.store.root();
    if Span::parse(&past.record.id).is_none() || std::env::current_dir().is_ok_and(|cwd| cwd.starts_with(root)) {
        return String::new();
    }
    format!(" in {}", plain(&root.to_string_lossy()))
}

/// Says whether an error means only that the session has nothing to undo in one tree.
fn has_no_part(error: &EngineError) -> bool {
    error.means_no_changes() || matches!(error, EngineError::NotOwnRun)
}

fn undo_part(engine: &Engine, past: &PastRun, arguments: &Undo) -> Status {
    let agent = arguments.as_agent.as_deref().map(|actor| (actor, arguments.agent_session.as_deref()));
    let paths: Vec<PathBuf> = arguments.paths.iter().map(|path| absolute(&arguments.run.folder.cwd, path)).collect();
    let selection = Selection { paths: &paths, force: arguments.force };
    if arguments.dry_run {
        return show_plan(engine, past, selection);
    }
    if agent.is_some() {
        // An agent can name any folder with `--cwd`, so only the one that it is really in counts.
        let neighbours = engine.neighbours_worked_in(".".as_ref()).unwrap_or_default();
        let is_neighbour = neighbours.iter().any(|root| past.context.project() == Some(root));
        let is_elsewhere = !is_neighbour
            && past.context.project() != engine.context(".".as_ref()).ok().as_ref().and_then(ProjectContext::project);
        if arguments.force || is_elsewhere || past.touches_guarded(&past.plan_undo(selection)?.files) {
            return deny("only a person can force an undo, or undo guarded files or another project's run");
        }
    }
    perform(engine, past, &Undoing { selection, agent }, &mut out())
}

fn deny(reason: &str) -> Status {
    tell(BAD, "not undone", reason);
    Ok(explain::exit_status(Decision::Deny))
}

/// Returns the path as a record has it. It may be gone, or be a symlink, which is meant itself.
fn absolute(cwd: &Path, path: &Path) -> PathBuf {
    let path = std::env::current_dir().unwrap_or_default().join(cwd).join(path);
    match (path.parent(), path.file_name()) {
        (Some(folder), Some(name)) => real_path(folder).join(name),
        _ => real_path(&path),
    }
}

fn first_line(past: &PastRun) -> String {
    plain(past.command.lines().next().unwrap_or_default())
}

fn show_plan(engine: &Engine, past: &PastRun, selection: Selection<'_>) -> Status {
    let WholePlan { files: plan, databases } = past.plan_undo(selection)?;
    let mut out = out();
    writeln!(out, "Undoing {} (`{}`) would make these changes{}:", past.record.id, first_line(past), elsewhere(past))?;
    write_paths(&mut out, &past.context, &plan.steps)?;
    for step in &databases {
        write_database(&mut out, &past.database_diff(&step.database, &step.present, &step.wanted), true)?;
    }
    for Left { path, reason } in &plan.left {
        let hint = if reason.yields_to_force() { ", so it takes --force" } else { "" };
        writeln!(
            out,
            "{CAUTION}leave{CAUTION:#} {}",
            plain(&format!("{}: {reason}{hint}", past.context.relative(path)))
        )?;
    }
    for sentence in engine.lasting_effects(past)? {
        writeln!(out, "{CAUTION}cannot take back:{CAUTION:#} {}", plain(&sentence))?;
    }
    Ok(out.flush().map(|()| 0)?)
}

/// Undoes what is clean, and names what is left. The status is 1 if anything is.
pub(crate) fn perform(engine: &Engine, past: &PastRun, undoing: &Undoing<'_>, out: &mut impl Write) -> Status {
    let Selection { paths, force } = undoing.selection;
    let principal = match undoing.agent {
        Some((actor, session)) => Principal::local(Actor::named(actor), session.map(str::to_owned)),
        None => Principal::person(),
    };
    // A mistaken path should be an error, and not a failed run in the ledger.
    if !paths.is_empty() || past.record.is_open {
        past.plan_undo(undoing.selection)?;
    }
    let request = Request::new(principal, &past.context, past.undoing(force, paths));
    let progress = progress_bar();
    let options = RunOptions { on_progress: &progress, ..RunOptions::default() };
    let Completed { run, report, .. } = match engine.execute(&past.context, request, &options)? {
        Reply::Completed(completed) => *completed,
        Reply::Refused(refusal) => {
            tell_styled(&format!("aforge: {}", refused(&past.context, &refusal, false)));
            return Ok(explain::exit_status(refusal.ruling.decision));
        }
    };
    report_files(&past.context, &report);
    if let Ending::Failed(cause) = &report.outcome.ending {
        let again = past.undoing(force, paths).command_line();
        return Err(CliError::Other(format!("{cause}; once that is mended, run `{again}` again to finish")));
    }

    let (command, changes) = (first_line(past), report.outcome.changes_in_words());
    let is_whole = report.outcome.exit == 0;
    if !changes.is_empty() {
        let word = if is_whole && paths.is_empty() { "undone" } else { "undone in part" };
        writeln!(
            out,
            "{GOOD}{word}:{GOOD:#} `{command}` ({changes}{}); `aforge undo {run}` takes this back",
            elsewhere(past)
        )?;
    } else if report.left.is_empty() {
        writeln!(out, "{GOOD}undone:{GOOD:#} the files were already as they were before `{command}`")?;
    }
    out.flush()?;
    for sentence in past.describe_left(&report.left) {
        tell(if is_whole { CAUTION } else { BAD }, "not undone", &sentence);
    }
    if report.left.iter().any(|left| left.reason.yields_to_force()) {
        let forced = past.undoing(true, paths).command_line();
        tell(CAUTION, "next", &format!("`{forced}` puts those back too, and can itself be undone"));
    }
    if report.keeps_remote_refs {
        tell(CAUTION, "kept", "the remote-tracking refs, since the remote is still as they say");
    }
    if paths.is_empty() {
        for sentence in engine.lasting_effects(past)? {
            tell(CAUTION, "cannot take back", &sentence);
        }
    }
    Ok(report.outcome.exit)
}

pub(crate) fn collect(engine: &Engine, days: Option<u32>, mib: Option<u32>) -> Status {
    let (collected, mut out) = (engine.collect(days, mib)?, out());
    let (freed, kept) = (HumanBytes(collected.freed_bytes), HumanBytes(collected.kept_bytes));
    writeln!(out, "Forgot {} and freed {freed}. Snapshots now take {kept}.", counted(collected.forgotten_runs, "run"))?;
    Ok(out.flush().map(|()| 0)?)
}
