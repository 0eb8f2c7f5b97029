//! `aforge undo` and `aforge gc`.

use std::io::Write;

use aforge_core::{Ending, Operation};
use aforge_forge::{Forge, Manner, PastRun, Performed};
use indicatif::HumanBytes;

use crate::arguments::{self, Undo};
use crate::diff::write_paths;
use crate::run::{changes_in_words, refused, relative, report_files};
use crate::terminal::{BAD, CAUTION, GOOD, counted, out, plain, progress_bar, some_of, tell, tell_styled};
use crate::{Failure, Status, explain};

pub(crate) fn find(forge: &Forge, run: &arguments::PastRun) -> Result<PastRun, Failure> {
    let past = forge.past_run(run.id.as_deref(), &run.folder.cwd)?;
    report_files(&past.workplace, &past.recovered);
    if past.record.is_shared {
        tell(
            CAUTION,
            "note",
            "other runs were under way at the same time, and their changes in that time are part of this one's",
        );
    }
    Ok(past)
}

pub(crate) fn undo(forge: &Forge, arguments: &Undo) -> Status {
    let past = find(forge, &arguments.run)?;
    let plan = past.store.plan_undo(&past.record)?;
    let (command, mut out) = (plain(past.command.lines().next().unwrap_or_default()), out());
    let conflicts: Vec<String> = plan.conflicts.iter().map(|path| relative(&past.workplace, path)).collect();
    if arguments.dry_run {
        writeln!(out, "Undoing {} (`{command}`) would make these changes:", past.record.id)?;
        write_paths(&mut out, &past.workplace, &plan.steps)?;
        conflicts.iter().try_for_each(|path| {
            writeln!(out, "{CAUTION}edited since, so it takes --force:{CAUTION:#} {}", plain(path))
        })?;
        plan.lost.iter().try_for_each(|path| {
            writeln!(out, "{CAUTION}not in the snapshot:{CAUTION:#} {}", plain(&relative(&past.workplace, path)))
        })?;
        return Ok(out.flush().map(|()| 0)?);
    }
    if !conflicts.is_empty() && !arguments.force {
        let next = format!("`aforge undo {} --force` overwrites that, and can itself be undone", past.record.id);
        tell(BAD, "not undone", &format!("{} changed again after `{command}`; {next}", some_of(&conflicts)));
        return Ok(1);
    }
    perform(forge, &past, arguments.force, &mut out)
}

pub(crate) fn perform(forge: &Forge, past: &PastRun, force: bool, out: &mut impl Write) -> Status {
    let (action, progress) =
        (past.workplace.action(Operation::Undo { run: past.record.id.clone(), force }), progress_bar());
    let (run, ran) =
        match forge.perform(&past.workplace, action, &Manner { on_progress: &progress, ..Manner::QUIET })? {
            Performed::Ran { run, ran, .. } => (run, ran),
            Performed::Refused(refusal) => {
                tell_styled(&format!("aforge: {}", refused(&past.workplace, &refusal, false)));
                return Ok(explain::exit_status(refusal.ruling.decision));
            }
        };
    report_files(&past.workplace, &ran);
    if let Ending::Failed(cause) = &ran.outcome.ending {
        return Err(Failure::Other(format!(
            "{cause}; once that is mended, run `aforge undo {}` again to finish",
            past.record.id
        )));
    }
    let command = plain(past.command.lines().next().unwrap_or_default());
    match changes_in_words(ran.outcome.changes).as_str() {
        "" => writeln!(out, "{GOOD}undone:{GOOD:#} the files were already as they were before `{command}`")?,
        changes => writeln!(out, "{GOOD}undone:{GOOD:#} `{command}` ({changes}); `aforge undo {run}` takes this back")?,
    }
    Ok(out.flush().map(|()| 0)?)
}

pub(crate) fn collect(forge: &Forge, days: Option<u32>, mib: Option<u32>) -> Status {
    let (collected, mut out) = (forge.collect(days, mib)?, out());
    let (freed, kept) = (HumanBytes(collected.freed_bytes), HumanBytes(collected.kept_bytes));
    writeln!(out, "Forgot {} and freed {freed}. Snapshots now take {kept}.", counted(collected.forgotten_runs, "run"))?;
    Ok(out.flush().map(|()| 0)?)
}
