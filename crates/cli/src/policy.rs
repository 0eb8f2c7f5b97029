//! `aforge policy` and `aforge trust`.

use std::io::Write;

use aforge_engine::{Engine, ProjectContext};
use aforge_judge::SCHEMA;

use crate::arguments::common::{Candidate, Folder, Policy};
use crate::error::{CliError, Status};
use crate::explain::detail;
use crate::terminal::{BAD, FAINT, GOOD, counted, out, plain, say, some_of, style_of};

const MAX_LOOSENED_SHOWN: usize = 20;

pub(crate) fn policy(engine: &Engine, command: &Policy) -> Status {
    match command {
        Policy::Test(candidate) => test(&trial(engine, candidate)?),
        Policy::Replay(candidate) => replay(engine, &trial(engine, candidate)?),
        Policy::Suggest { folder, after } => suggest(engine, &sound(engine.context(&folder.cwd)?)?, *after),
        Policy::Schema => say(SCHEMA.trim_end()),
    }
}

fn trial(engine: &Engine, candidate: &Candidate) -> Result<ProjectContext, CliError> {
    sound(engine.trial_context(&candidate.folder.cwd, candidate.file.as_deref())?)
}

fn sound(mut context: ProjectContext) -> Result<ProjectContext, CliError> {
    context.config_error.take().map_or(Ok(context), |config_error| Err(CliError::Other(config_error)))
}

fn test(context: &ProjectContext) -> Status {
    let (results, mut text) = (context.try_examples(), String::new());
    let failures: Vec<_> = results.iter().filter(|result| result.expected != result.found).collect();
    for failure in &failures {
        text += &format!("{BAD}failed:{BAD:#} {}\n", plain(&failure.command));
        [("wanted", &failure.expected), ("got", &failure.found), ("because", &failure.reason)]
            .iter()
            .for_each(|(label, value)| detail(&mut text, label, value));
    }
    match (results.len(), failures.len()) {
        (0, _) => say(
            "The policy has no mistakes, and no examples. Add an [[example]] with `command` and `expect` to aforge.toml.",
        ),
        (all, 0) => say(&format!("{GOOD}passed:{GOOD:#} {}", counted(all, "example"))),
        (all, failed) => say(&format!("{text}{failed} of {} failed", counted(all, "example"))).map(|_| 1),
    }
}

fn replay(engine: &Engine, context: &ProjectContext) -> Status {
    let ((count, changed), mut out) = (engine.replay(context)?, out());
    for replayed in &changed {
        let (style, now) = (style_of(replayed.now.decision), replayed.now.decision.word());
        let mut text = format!(
            "{FAINT}{}{FAINT:#} {} -> {style}{now}{style:#}: {}\n",
            replayed.receipt,
            replayed.then.word(),
            plain(&replayed.command)
        );
        replayed.now.findings.first().into_iter().for_each(|finding| detail(&mut text, "because", &finding.reason));
        out.write_all(text.as_bytes())?;
    }
    writeln!(out, "{} of this project's {} would change.", changed.len(), counted(count, "past decision"))?;
    Ok(out.flush().map(|()| 0)?)
}

/// Prints TOML that can be pasted as it is.
fn suggest(engine: &Engine, context: &ProjectContext, after: usize) -> Status {
    let (suggestions, mut text) = (engine.suggest(context, after)?, String::new());
    for group in suggestions.chunk_by(|a, b| a.setting == b.setting) {
        let (table, key) = group.first().and_then(|first| first.setting.split_once('.')).unwrap_or_default();
        text += &format!("\n[{table}]\n{key} = [\n");
        for suggestion in group {
            text += &format!(
                "  {}, # approved {}\n",
                plain(&serde_json::Value::from(suggestion.value.as_str()).to_string()),
                counted(suggestion.approvals, "time")
            );
        }
        text += "]\n";
    }
    match suggestions.is_empty() {
        true => say(&format!(
            "# Nothing that is still held here has been approved {} and never denied.",
            counted(after, "time")
        )),
        false => say(&format!(
            "# Add these to aforge.toml. In a project's own file, they count after `aforge trust`.\n{}",
            text.trim_end()
        )),
    }
}

pub(crate) fn trust(engine: &Engine, folder: &Folder, revoke: bool, is_dry_run: bool) -> Status {
    let context = engine.context(&folder.cwd)?;
    let loosened = if revoke { String::new() } else { loosening(engine, &context)? };
    if is_dry_run {
        sound(context)?;
        return say(&format!("Nothing has been trusted.\n{}", loosened.trim_end()));
    }
    let files: Vec<String> = engine.trust(&context, !revoke)?.iter().map(|path| context.relative(path)).collect();
    if revoke {
        return say("This project's policy files can now only tighten the rules.");
    }
    if files.is_empty() {
        return Err(CliError::Other(
            "this project has no policy files to trust; write aforge.toml in its root first".to_owned(),
        ));
    }
    let mut text = format!("{GOOD}trusted:{GOOD:#} {}, until the next edit\n", plain(&some_of(&files)));
    for line in files
        .iter()
        .filter_map(|file| aforge_engine::read_text(&context.project()?.join(file)).ok())
        .collect::<String>()
        .lines()
    {
        detail(&mut text, "      >", line);
    }
    say((text + &loosened).trim_end())
}

/// Says which settings trust would bring into force, and which of the project's past actions it would let through.
fn loosening(engine: &Engine, context: &ProjectContext) -> Result<String, CliError> {
    let mut text = String::new();
    if !context.ignored_settings().is_empty() {
        detail(&mut text, "loosens", &context.ignored_settings().join(", "));
    }
    let loosened = engine.loosened_by_trust(context)?;
    for replayed in loosened.iter().rev().take(MAX_LOOSENED_SHOWN) {
        let change = format!("{} -> {}: {}", replayed.then.word(), replayed.now.decision.word(), replayed.command);
        detail(&mut text, "newly", &change);
    }
    match loosened.len().checked_sub(MAX_LOOSENED_SHOWN) {
        _ if loosened.is_empty() => {
            detail(&mut text, "replay", "it allows nothing that was held or denied here before")
        }
        Some(more @ 1..) => {
            detail(&mut text, "replay", &format!("and {more} more, which `aforge policy replay` lists"))
        }
        _ => {}
    }
    Ok(text)
}
