//! `aforge demo`. Every step takes the real path, and the tour fails if one does not do as it says.

use aforge_core::{Decision, Operation, Tier};
use aforge_forge::{Answer, Forge, ForgeError, Manner, Performed, Streams};

use crate::scratch::Scratch;
use crate::terminal::{FAINT, STRONG, out, say, tell_styled};
use crate::{Failure, Status, log, run, undo, vault};

pub(crate) fn demo(forge: &Forge) -> Status {
    let tier = forge.sandbox.tier().map_err(ForgeError::from)?;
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
        scratch.forge.answer(&ticket.unwrap_or_default(), Answer::Approve)?;
    }
    expect(Decision::Allow, &scratch, "rm -rf src")?;
    insist(!draft.exists(), "the deletion did not happen")?;
    typed("aforge undo")?;
    undo::perform(&scratch.forge, &scratch.forge.past_run(None, &scratch.project)?, (false, None), &mut out())?;
    insist(std::fs::read(&draft).is_ok_and(|restored| restored == original), "the undo did not bring the file back")?;
    expect(Decision::Allow, &scratch, "cat src/draft.py")?;

    step("3. What cannot be undone waits for a person.")?;
    expect(Decision::Hold, &scratch, "git push --force origin main")?;

    step("4. A catastrophe is denied, whoever asks.")?;
    expect(Decision::Deny, &scratch, "rm -rf /")?;

    step("5. All of it is on a signed record.")?;
    typed("aforge log")?;
    log::log(&scratch.forge, &Default::default(), false, None)?;
    typed("aforge vault verify")?;
    let verified = scratch.forge.verify_vault(None, None).map_err(|cause| Failure::Other(cause.to_string()))?;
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

fn insist(holds: bool, otherwise: &str) -> Result<(), Failure> {
    if holds { Ok(()) } else { Err(Failure::Other(format!("{otherwise}; run `aforge doctor`"))) }
}

/// Returns the ticket, if there is one. The decision is checked beforehand too, so a fault here runs nothing.
fn expect(wanted: Decision, scratch: &Scratch, script: &str) -> Result<Option<String>, Failure> {
    typed(&format!("aforge run -c \"{script}\""))?;
    let operation = Operation::Shell { script: script.to_owned() };
    if wanted != Decision::Allow {
        let (workplace, contained) =
            (scratch.forge.workplace(&scratch.project)?, scratch.forge.sandbox.contains().map_err(ForgeError::from)?);
        insist(
            scratch.forge.check(&workplace, &workplace.action(operation.clone()), contained).ruling.decision == wanted,
            "the judge ruled otherwise",
        )?;
    }
    match scratch.perform(operation, &Manner { streams: Streams::Inherited, ..Manner::QUIET })? {
        (workplace, Performed::Ran { run, judgement, ran }) => {
            crate::report::report(&workplace, &run, &judgement, &ran);
            insist(wanted == Decision::Allow && ran.outcome.exit == 0, "the command failed").map(|()| None)
        }
        (workplace, Performed::Refused(refusal)) => {
            tell_styled(&format!("aforge: {}", run::refused(&workplace, &refusal, false)));
            insist(refusal.ruling.decision == wanted, "the command was refused")
                .map(|()| refusal.ticket.map(|ticket| ticket.id))
        }
    }
}
