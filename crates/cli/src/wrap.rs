//! `aforge wrap`: a whole agent as one run.
//!
//! What an agent needs in order to work is asked for like any other right. The person who typed the command has
//! asked for it, so it is approved in their name. Anything else that is held waits as usual.

use std::path::Path;

use aforge_core::{Actor, Decision, shell_quote};
use aforge_engine::{Engine, Principal, ProjectContext, Refusal, Request, Waited, Whose};
use aforge_sandbox::Streams;
use aforge_vault::Answer;

use crate::arguments::proposed::Wrap;
use crate::attempt::{Attempt, refused};
use crate::diff;
use crate::error::Status;
use crate::terminal::{GOOD, tell, tell_styled};

/// Each provider's key, the variable that moves it, and its usual hosts.
const PROVIDERS: [(&str, &str, &str); 5] = [
    ("ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL", "api.anthropic.com"),
    ("OPENAI_API_KEY", "OPENAI_BASE_URL", "api.openai.com"),
    ("GEMINI_API_KEY", "GOOGLE_GEMINI_BASE_URL", "generativelanguage.googleapis.com"),
    ("OPENROUTER_API_KEY", "OPENROUTER_API_BASE", "openrouter.ai"),
    ("DEEPSEEK_API_KEY", "DEEPSEEK_API_BASE", "api.deepseek.com"),
];
const STATE_FOLDERS: [&str; 5] = [".", ".config/", ".cache/", ".local/share/", ".local/state/"];

pub(crate) fn wrap(engine: &Engine, arguments: &Wrap) -> Status {
    let (proposed, session) = (arguments.proposed(), crate::attempt::new_session("wrap"));
    proposed.refuse_forgotten_flag()?;
    let program = proposed.argv.first().and_then(|program| Path::new(program).file_name()).unwrap_or_default();
    let build = |context: &ProjectContext| {
        let mut asks = proposed.asks();
        let set = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
        for (key, address, usual) in PROVIDERS {
            asks.variables.extend(set(key).map(|_| key.to_owned()));
            asks.hosts.extend(set(address).or(set(key).map(|_| usual.to_owned())));
        }
        let folders = STATE_FOLDERS.map(|start| context.home().join(format!("{start}{}", program.display())));
        let own = folders.iter().filter(|folder| folder.is_dir() && !context.hides(folder));
        asks.write.extend(own.map(|folder| folder.to_string_lossy().into_owned()));
        let principal = Principal::local(Actor::named("wrap"), Some(session.clone()));
        Request::new(principal, context, proposed.operation()).asking(asks)
    };
    let attempt =
        Attempt { on: None, cwd: &proposed.folder.cwd, build: &build, streams: Streams::Interactive, timeout: None };
    let ended = attempt.carry_out(engine, &mut |context, refusal| match &refusal.ticket {
        Some(ticket) if is_only_for_asks(refusal) => {
            tell(
                GOOD,
                "wrapping",
                &format!("{}, which may {}", shell_quote(program.as_encoded_bytes()), ticket.rights),
            );
            Ok(engine.answer(&ticket.id, Answer::Approve).map(|_| Waited::Answered)?)
        }
        _ => {
            tell_styled(&format!("aforge: {}", refused(context, refusal, false)));
            Ok(Waited::Unanswered)
        }
    })?;
    if let Some(run) = ended.run_with_changes {
        diff::show(&engine.past_run(Some(&run), &proposed.folder.cwd, Whose::Anyones)?, arguments.stat)?;
        tell(GOOD, "undoable", &format!("`aforge undo {run}` takes all of this back"));
    }
    Ok(ended.status)
}

fn is_only_for_asks(refusal: &Refusal) -> bool {
    let mut held = refusal.ruling.findings.iter().filter(|finding| finding.verdict.decision() != Decision::Allow);
    refusal.ruling.decision == Decision::Hold
        && held.all(|finding| finding.part.as_ref().is_some_and(|part| part.starts_with("--allow-")))
}
