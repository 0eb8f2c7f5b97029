//! `aforge undo` and `aforge gc`.

use std::io::Write;
use std::path::PathBuf;

use aforge_core::{Actor, Decision, Ending, Operation};
use aforge_engine::{Completed, Engine, PERSON, PastRun, Principal, ProjectContext, Reply, Request, RunOptions};
use indicatif::HumanBytes;

use crate::arguments::common::{self, Undo};
use crate::attempt::refused;
use crate::diff::write_paths;
use crate::error::{CliError, Status};
use crate::explain;
use crate::report::report_files;
use crate::terminal::{BAD, CAUTION, GOOD, counted, out, plain, progress_bar, some_of, tell, tell_styled};

pub(crate) fn find(engine: &Engine, run: &common::PastRun) -> Result<PastRun, CliError> {
    let past = match &run.session {
        Some(session) => engine.past_session(session, &run.folder.cwd)?,
        None => engine.past_run(run.id.as_deref(), &run.folder.cwd)?,
    };
    report_files(&past.context, &past.recovered);
    if past.record.is_shared {
        tell(
            CAUTION,
            "note",
            "other runs were under way at the same time, and their changes in that time are in its record",
        );
    }
    for job in past.store.jobs_of(&past.record)? {
        tell(
            CAUTION,
            "note",
            &format!("this left a job; once that has ended, `aforge diff {job}` shows what else changed in its life"),
        );
    }
    Ok(past)
}

pub(crate) fn undo(engine: &Engine, arguments: &Undo) -> Status {
    let past = find(engine, &arguments.run)?;
    let plan = past.store.plan_undo(&past.record)?;
    let (command, mut out) = (plain(past.command.lines().next().unwrap_or_default()), out());
    let conflicts: Vec<String> = plan.conflicts.iter().map(|path| past.context.relative(path)).collect();
    let listed = |paths: &[PathBuf]| some_of(&paths.iter().map(|path| past.context.relative(path)).collect::<Vec<_>>());
    if arguments.dry_run {
        writeln!(out, "Undoing {} (`{command}`) would make these changes:", past.record.id)?;
        write_paths(&mut out, &past.context, &plan.steps)?;
        plan.conflicts.iter().zip(&conflicts).try_for_each(|(path, shown)| {
            let why = if plan.disputed.binary_search(path).is_ok() { "perhaps another run's" } else { "edited since" };
            writeln!(out, "{CAUTION}{why}, so it takes --force:{CAUTION:#} {}", plain(shown))
        })?;
        plan.lost.iter().try_for_each(|path| {
            writeln!(out, "{CAUTION}not in the snapshot:{CAUTION:#} {}", plain(&past.context.relative(path)))
        })?;
        return Ok(out.flush().map(|()| 0)?);
    }
    let is_elsewhere =
        past.context.project() != engine.context(".".as_ref()).ok().as_ref().and_then(ProjectContext::project);
    if arguments.as_agent.is_some() && (arguments.force || is_elsewhere || past.touches_guarded(&plan)) {
        tell(BAD, "not undone", "only a person can force an undo, or undo guarded files or another project's run");
        return Ok(explain::exit_status(Decision::Deny));
    }
    if !conflicts.is_empty() && !arguments.force {
        let next = format!("`{}` overwrites that, and can itself be undone", operation(&past, true).command_line());
        let why = match plan.disputed.is_empty() {
            true => format!("{} changed again after `{command}`", some_of(&conflicts)),
            false => format!("{} may be the work of another run that overlapped `{command}`", listed(&plan.disputed)),
        };
        tell(BAD, "not undone", &format!("{why}; {next}"));
        return Ok(1);
    }
    let status = perform(engine, &past, arguments.force, arguments.as_agent.as_deref(), &mut out)?;
    if status == 0 && !plan.others.is_empty() {
        tell(CAUTION, "left", &format!("{}, which another run changed at the same time", listed(&plan.others)));
    }
    let unnamed = past.unnamed_among(&plan);
    if status == 0 && !unnamed.is_empty() {
        tell(
            CAUTION,
            "put back",
            &format!("{}, which it did not name; an edit of yours while it ran would be among them", some_of(&unnamed)),
        );
    }
    Ok(status)
}

fn operation(past: &PastRun, force: bool) -> Operation {
    Operation::Undo { run: past.record.id.clone(), force }
}

pub(crate) fn perform(
    engine: &Engine,
    past: &PastRun,
    force: bool,
    agent: Option<&str>,
    out: &mut impl Write,
) -> Status {
    let principal = Principal::local(Actor::named(agent.unwrap_or(PERSON)), None);
    let request = Request::new(principal, &past.context, operation(past, force));
    let progress = progress_bar();
    let options = RunOptions { on_progress: &progress, ..RunOptions::default() };
    let Completed { run, report: ran, .. } = match engine.execute(&past.context, request, &options)? {
        Reply::Completed(completed) => *completed,
        Reply::Refused(refusal) => {
            tell_styled(&format!("aforge: {}", refused(&past.context, &refusal, false)));
            return Ok(explain::exit_status(refusal.ruling.decision));
        }
    };
    report_files(&past.context, &ran);
    if let Ending::Failed(cause) = &ran.outcome.ending {
        return Err(CliError::Other(format!(
            "{cause}; once that is mended, run `{}` again to finish",
            operation(past, force).command_line()
        )));
    }
    let command = plain(past.command.lines().next().unwrap_or_default());
    match ran.outcome.changes.to_string().as_str() {
        "" => writeln!(out, "{GOOD}undone:{GOOD:#} the files were already as they were before `{command}`")?,
        changes => writeln!(out, "{GOOD}undone:{GOOD:#} `{command}` ({changes}); `aforge undo {run}` takes this back")?,
    }
    Ok(out.flush().map(|()| 0)?)
}

pub(crate) fn collect(engine: &Engine, days: Option<u32>, mib: Option<u32>) -> Status {
    let (collected, mut out) = (engine.collect(days, mib)?, out());
    let (freed, kept) = (HumanBytes(collected.freed_bytes), HumanBytes(collected.kept_bytes));
    writeln!(out, "Forgot {} and freed {freed}. Snapshots now take {kept}.", counted(collected.forgotten_runs, "run"))?;
    Ok(out.flush().map(|()| 0)?)
}
