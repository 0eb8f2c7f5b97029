//! `aforge install` and `aforge uninstall`.

use std::io::Write;

use aforge_core::mask_secrets;
use aforge_engine::{Engine, EngineError, ProjectContext};
use aforge_integrations::{Agent, FileEdit, Level};

use crate::arguments::common::Placement;
use crate::diff::write_unified;
use crate::error::{CliError, Status};
use crate::terminal::{BAD, CAUTION, GOOD, STRONG, counted, out, plain, say, tell};

/// With no `exempts`, takes the hook out.
pub(crate) fn change(engine: &Engine, placement: &Placement, exempts: Option<bool>) -> Status {
    let here = engine.context(&placement.folder.cwd)?;
    let level = match (placement.project, placement.system) {
        (true, _) => Level::Project(here.project().ok_or(EngineError::NoProject)?),
        (_, true) => Level::System,
        _ => Level::User,
    };
    if let Some(agent) = placement.agent {
        if !agent.has_level(level) {
            return Err(CliError::Other(format!("{agent} has no settings for the whole machine; leave --system out")));
        }
        return change_one(engine, &here, agent, level, placement, exempts);
    }
    let is_meant = |agent: &&Agent| {
        agent.has_level(level)
            && (agent.is_hooked(level, here.home()) || (exempts.is_some() && agent.is_present(here.home())))
    };
    let found: Vec<Agent> = Agent::ALL.iter().filter(is_meant).copied().collect();
    match (found.is_empty(), exempts) {
        (true, Some(_)) => {
            return Err(CliError::Other(
                "no coding agent was found; name one, as in `aforge install claude`".to_owned(),
            ));
        }
        (true, None) => return say("There is no hook at this level; --project and --system name the others."),
        (false, _) => {}
    }
    let mut status = 0;
    for agent in found {
        // One agent's broken settings must not leave the others ungoverned.
        if let Err(error) = change_one(engine, &here, agent, level, placement, exempts) {
            tell(BAD, "failed", &format!("{agent}: {error}"));
            status = 1;
        }
    }
    Ok(status)
}

fn change_one(
    engine: &Engine,
    here: &ProjectContext,
    agent: Agent,
    level: Level<'_>,
    placement: &Placement,
    exempts: Option<bool>,
) -> Status {
    let mut out = out();
    let edits = match exempts {
        Some(exempts) => aforge_integrations::install(engine, agent, level, exempts, placement.dry_run)?,
        None => aforge_integrations::uninstall(engine, agent, level, placement.dry_run)?,
    };
    for FileEdit { path, before, after, .. } in &edits {
        let word = if before.is_none() { "new" } else { after.as_ref().map_or("removed", |_| "changed") };
        writeln!(out, "{STRONG}{word}: {}{STRONG:#}", plain(&path.to_string_lossy()))?;
        let [old, new] =
            [before, after].map(|text| mask_secrets(text.as_deref().unwrap_or_default()).replace('\r', ""));
        write_unified(&mut out, &similar::TextDiff::from_lines(&old, &new).unified_diff().to_string())?;
    }
    match (exempts.is_some(), edits.is_empty()) {
        _ if placement.dry_run => {
            writeln!(out, "That would change {}. Nothing was changed.", counted(edits.len(), "file"))?
        }
        (true, true) => writeln!(out, "{GOOD}installed:{GOOD:#} the hook for {agent} was already there")?,
        (true, false) => writeln!(
            out,
            "{GOOD}installed:{GOOD:#} {agent}'s calls go through aforge from its next start; `aforge doctor` proves it"
        )?,
        (false, true) => {
            writeln!(out, "There is no hook for {agent} at this level; --project and --system name the others.")?
        }
        (false, false) => writeln!(
            out,
            "{GOOD}uninstalled:{GOOD:#} aforge no longer sees {agent}'s calls, so turn its own prompts back on"
        )?,
    }
    if let Some(exempts) = exempts.filter(|_| !placement.dry_run) {
        let installed = aforge_integrations::installations(engine, here.project())?
            .into_iter()
            .filter(|installation| installation.agent == agent);
        let warnings = installed.flat_map(|installation| [installation.faults, installation.cautions].concat());
        for note in warnings.chain(notes(agent, exempts, agent.rules(here.home(), here.project())?.len())) {
            writeln!(out, "{CAUTION}note:{CAUTION:#} {}", plain(&note))?;
        }
    }
    Ok(out.flush().map(|()| 0)?)
}

fn notes(agent: Agent, exempts: bool, rules: usize) -> impl Iterator<Item = String> {
    let imported =
        (rules > 0).then(|| format!("aforge also applies {agent}'s {} to commands", counted(rules, "own rule")));
    let particular = match agent {
        Agent::Codex if !exempts => {
            Some("aforge cannot run inside Codex's own sandbox; turn that off, or install with --exempt")
        }
        Agent::Copilot => {
            Some("Copilot's --deny-tool and --allow-tool rules no longer see commands; put them in aforge.toml")
        }
        Agent::Claude => Some("the shell lines in skills and slash commands no longer run, since no hook sees them"),
        Agent::Cursor => Some("this hook follows Cursor's documentation, and has not been tested with Cursor itself"),
        Agent::Cline => Some("this governs Cline's CLI; its extension for VS Code is not tested"),
        _ => None,
    };
    imported.into_iter().chain(particular.map(str::to_owned))
}
