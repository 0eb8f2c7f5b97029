//! `aforge install` and `aforge uninstall`.

use std::io::Write;

use aforge_core::mask_secrets;
use aforge_engine::{Engine, EngineError};
use aforge_integrations::{Agent, FileEdit, Level};

use crate::arguments::common::Placement;
use crate::diff::write_unified;
use crate::error::Status;
use crate::terminal::{CAUTION, GOOD, STRONG, counted, out, plain};

/// With no `exempts`, takes the hook out.
pub(crate) fn change(engine: &Engine, placement: &Placement, exempts: Option<bool>) -> Status {
    let (agent, here, mut out) = (placement.agent, engine.context(&placement.folder.cwd)?, out());
    let level = match (placement.project, placement.system) {
        (true, _) => Level::Project(here.project().ok_or(EngineError::NoProject)?),
        (_, true) => Level::System,
        _ => Level::User,
    };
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
        (rules > 0).then(|| format!("aforge also applies {agent}'s {} for commands", counted(rules, "own rule")));
    let particular = match agent {
        Agent::Codex if !exempts => {
            Some("aforge cannot run inside Codex's own sandbox; turn that off, or install with --exempt")
        }
        Agent::Copilot => {
            Some("Copilot's --deny-tool and --allow-tool rules no longer see commands; put them in aforge.toml")
        }
        _ => None,
    };
    imported.into_iter().chain(particular.map(str::to_owned))
}
