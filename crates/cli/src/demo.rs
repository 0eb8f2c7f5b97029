//! `aforge demo`. Every step takes the real path, and the tour fails if one does not do as it says.

use aforge_core::{Decision, Operation, Tier};
use aforge_engine::{Engine, EngineError, Principal, Reply, Request, RunOptions, Whose};
use aforge_sandbox::Streams;
use aforge_vault::Answer;

use crate::error::{CliError, Status};
use crate::scratch::Scratch;
use crate::terminal::{FAINT, STRONG, out, say, tell_styled};
use crate::{attempt, diff, log, undo, vault};

const SAMPLE_ROWS: &str = "CREATE TABLE customer (name); INSERT INTO customer VALUES ('first'), ('second')";
const DATABASE_CLIENTS: [(&str, &str); 2] = [
    ("sqlite3", "sqlite3 dev.db 'DROP TABLE customer'"),
    ("python3", r#"python3 -c 'import sqlite3; sqlite3.connect("dev.db").execute("DROP TABLE customer")'"#),
];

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
    undo_last_run(&scratch)?;
    insist(std::fs::read(&draft).is_ok_and(|restored| restored == original), "the undo did not bring the file back")?;
    expect(Decision::Allow, &scratch, "cat src/draft.py")?;

    step("3. A development database is saved first, and the same undo restores it.")?;
    drop_a_table(&scratch, tier)?;

    step("4. What cannot be undone waits for a person.")?;
    expect(Decision::Hold, &scratch, "git push --force origin main")?;

    step("5. A catastrophe is denied, whoever asks.")?;
    expect(Decision::Deny, &scratch, "rm -rf /")?;

    step("6. All of it is on a signed record.")?;
    typed("aforge log")?;
    log::log(&scratch.engine, &Default::default(), false, None)?;
    typed("aforge vault verify")?;
    let verified = scratch.engine.verify_vault(None, None).map_err(|cause| CliError::Other(cause.to_string()))?;
    say(&vault::verify::intact(&verified, false, false))?;
    say(
        "Now try `aforge run -c 'COMMAND'` in a project of your own, and `aforge doctor` to see what this machine enforces.",
    )
}

fn drop_a_table(scratch: &Scratch, tier: Tier) -> Status {
    let is_installed = |program: &str| {
        std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).any(|folder| folder.join(program).exists())
    };
    let client = DATABASE_CLIENTS.iter().find(|(program, _)| is_installed(program));
    let Some((_, script)) = client.filter(|_| tier != Tier::Uncontained) else {
        return say("This step needs a sandbox, and sqlite3 or python3, so the tour leaves it out.");
    };
    let open = || rusqlite::Connection::open(scratch.project.join("dev.db"));
    let has_customers = || open().and_then(|it| it.query_row("SELECT name FROM customer", [], |_| Ok(()))).is_ok();
    open()
        .and_then(|database| database.execute_batch(SAMPLE_ROWS))
        .map_err(|error| CliError::Other(error.to_string()))?;

    expect(Decision::Allow, scratch, script)?;
    insist(!has_customers(), "the table was not dropped")?;
    typed("aforge diff")?;
    let past = scratch.engine.past_run(None, &scratch.project, Whose::Anyones)?;
    past.database_diffs()?.iter().try_for_each(|database| diff::write_database(&mut out(), database, true))?;
    undo_last_run(scratch)?;
    insist(has_customers(), "the undo did not bring the table back").map(|()| 0)
}

fn undo_last_run(scratch: &Scratch) -> Status {
    typed("aforge undo")?;
    let past = scratch.engine.past_run(None, &scratch.project, Whose::Anyones)?;
    undo::perform(&scratch.engine, &past, &undo::Undoing::default(), &mut out())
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
    typed(&format!("aforge run -c \"{}\"", script.replace('"', "\\\"")))?;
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
