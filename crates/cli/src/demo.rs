//! `aforge demo`. Every step takes the real path, and the tour fails if one does not do as it says.

use aforge_core::{Decision, Operation, Tier};
use aforge_engine::{Engine, EngineError, Principal, Reply, Request, RunOptions, Whose};
use aforge_sandbox::Streams;
use aforge_vault::Answer;

use crate::error::{CliError, Status};
use crate::scratch::Scratch;
use crate::terminal::{FAINT, STRONG, out, say, tell_styled};
use crate::{attempt, log, undo, vault};

pub(crate) fn demo(engine: &Engine) -> Status {
    let tier = engine.sandbox.tier().map_err(EngineError::from)?;
    let scratch = Scratch::new(tier)?;
    let draft = scratch.project.join("src/draft.py");
    let original = std::fs::read(&draft)?;
    say(&format!("A tour in a scratch project, with a vault of its own. The sandbox here is: {tier}."))?;

    step("1. Ordinary work just runs.")?;
    expect(Decision::Allow, &scratch, "ls src && echo 'More.' >> README.md")?;

    step("2. A deletion runs too, because it can be undone.")?;
    if tier == Tier::Uncontained {
        say("With no sandbox on this machine a person is asked first, so the tour approves it.")?;
        let ticket = expect(Decision::Hold, &scratch, "rm -rf src")?;
        scratch.engine.answer(&ticket.unwrap_or_default(), Answer::Approve)?;
    }
    expect(Decision::Allow, &scratch, "rm -rf src")?;
    insist(!draft.exists(), "the deletion did not happen")?;
    typed("aforge undo")?;
    undo::perform(
        &scratch.engine,
        &scratch.engine.past_run(None, &scratch.project, Whose::Anyones)?,
        &undo::Undoing::default(),
        &mut out(),
    )?;
    insist(std::fs::read(&draft).is_ok_and(|restored| restored == original), "the undo did not bring the file back")?;
    expect(Decision::Allow, &scratch, "cat src/draft.py")?;

    step("3. What cannot be undone waits for a person.")?;
    expect(Decision::Hold, &scratch, "git push --force origin main")?;

    step("4. A catastrophe is denied, whoever asks.")?;
    expect(Decision::Deny, &scratch, "rm -rf /")?;

    step("5. All of it is on a signed record.")?;
    typed("aforge log")?;
    log::log(&scratch.engine, &Default::default(), false, None)?;
    typed("aforge vault verify")?;
    let verified = scratch.engine.verify_vault(None, None).map_err(|cause| CliError::Other(cause.to_string()))?;
    say(&vault::verify::intact(&verified, false, false))?;
    say(
        "Now try `aforge run -c 'COMMAND'` in a project of your own, and `aforge doctor` to see what this machine enforces.",
    )
}

fn step(title: &str) -> Status {
    say(&format!("\n{STRONG}{title}{STRONG:#}"))
}

fn typed(command: &str) -> Status {
    say(&format!("{FAINT}${FAINT:#} {command}"))
}

fn insist(holds: bool, otherwise: &str) -> Result<(), CliError> {
    if holds { Ok(()) } else { Err(CliError::Other(format!("{otherwise}; run `aforge doctor`"))) }
}

/// Returns the ticket, if there is one. The decision is checked beforehand too, so a fault here runs nothing.
fn expect(wanted: Decision, scratch: &Scratch, script: &str) -> Result<Option<String>, CliError> {
    typed(&format!("aforge run -c \"{script}\""))?;
    let operation = Operation::Shell { script: script.to_owned() };
    if wanted != Decision::Allow {
        let context = scratch.engine.context(&scratch.project)?;
        let evaluation =
            scratch.engine.evaluate(&context, Request::new(Principal::person(), &context, operation.clone()))?;
        insist(evaluation.ruling().decision == wanted, "the judge ruled otherwise")?;
    }
    match scratch.execute(operation, &RunOptions { streams: Streams::Inherited, ..RunOptions::default() })? {
        (context, Reply::Completed(completed)) => {
            crate::report::report(&context, &completed.run, &completed.judgement, &completed.report);
            insist(wanted == Decision::Allow && completed.report.outcome.exit == 0, "the command failed").map(|()| None)
        }
        (context, Reply::Refused(refusal)) => {
            tell_styled(&format!("aforge: {}", attempt::refused(&context, &refusal, false)));
            insist(refusal.ruling.decision == wanted, "the command was refused")
                .map(|()| refusal.ticket.map(|ticket| ticket.id))
        }
    }
}
