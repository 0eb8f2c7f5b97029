//! `aforge check`, for one command or a batch.

use std::io::{BufWriter, Write};
use std::path::Path;

use aforge_core::{Decision, Finding, Operation, Rights, RuleId, Ruling, Verdict};
use aforge_engine::{Engine, EngineError, Evaluation, ProjectContext};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::arguments::proposed::{Check, Proposed};
use crate::error::{CliError, Status};
use crate::explain;
use crate::input::{next_line, open_input};
use crate::output::write_json;
use crate::terminal::{out, some_of};

/// Room for a command of 1 MiB in which every byte needs escaping.
const MAX_LINE_LEN: u64 = 8 << 20;

#[derive(Deserialize)]
struct BatchLine<'a> {
    /// Handed back exactly as it came.
    #[serde(borrow)]
    id: Option<&'a RawValue>,
    #[serde(borrow)]
    command: Option<&'a RawValue>,
}

#[derive(Serialize)]
struct CheckReply<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<Option<&'a RawValue>>,
    #[serde(flatten)]
    ruling: &'a Ruling,
    #[serde(skip_serializing_if = "Option::is_none")]
    rights: Option<&'a Rights>,
}

pub(crate) fn check(engine: &Engine, arguments: &Check) -> Status {
    arguments.proposed.refuse_forgotten_flag()?;
    match &arguments.batch {
        Some(file) => check_batch(engine, arguments, file),
        None => check_one(engine, &arguments.proposed, arguments.uncontained, arguments.json),
    }
}

fn evaluate(
    engine: &Engine,
    context: &ProjectContext,
    proposed: &Proposed,
    operation: Operation,
    uncontained: bool,
) -> Result<Evaluation, EngineError> {
    let mut request = proposed.request(proposed.principal(), context, operation);
    request.acts_alone = uncontained;
    let neighbour = engine.neighbour_for(context, &request)?;
    engine.evaluate(neighbour.as_ref().unwrap_or(context), request)
}

pub(crate) fn check_one(engine: &Engine, proposed: &Proposed, uncontained: bool, json: bool) -> Status {
    let context = engine.context(&proposed.folder.cwd)?;
    let evaluation = evaluate(engine, &context, proposed, proposed.operation(), uncontained)?;
    let ruling = evaluation.ruling();
    let judgement = &evaluation.judgement;
    let has_rights = ruling.decision != Decision::Deny && context.policy_error_for(&evaluation.action.actor).is_none();
    let rights = has_rights.then_some(&judgement.rights);
    let mut out = out();
    if json {
        write_json(&mut std::io::stdout().lock(), &CheckReply { id: None, ruling, rights })?;
    } else {
        let mut text = explain::in_full(ruling);
        rights.into_iter().for_each(|rights| explain::detail(&mut text, "may", &rights.to_string()));
        if !judgement.withheld.is_empty() {
            explain::detail(
                &mut text,
                "not",
                &format!("{}, because part of the command is not understood", some_of(&judgement.withheld)),
            );
        }
        explain::ignored_settings(context.ignored_settings())
            .into_iter()
            .for_each(|note| explain::detail(&mut text, "note", &note));
        out.write_all(text.as_bytes())?;
    }
    out.flush()?;
    Ok(explain::exit_status(ruling.decision))
}

/// A line that cannot be read is answered too, with a hold, so that answers and lines stay in step.
fn check_batch(engine: &Engine, arguments: &Check, file: &Path) -> Status {
    let proposed = &arguments.proposed;
    let context = engine.context(&proposed.folder.cwd)?;
    let (mut input, mut out) = (open_input(file)?, BufWriter::with_capacity(64 * 1024, std::io::stdout().lock()));
    while let Some(line) =
        next_line(&mut input, MAX_LINE_LEN).map_err(|error| CliError::from(EngineError::read(file)(error)))?
    {
        let question = serde_json::from_slice::<BatchLine<'_>>(&line);
        let script = match &question {
            _ if line.is_empty() => Err("the line is longer than the limit of 8 MiB".to_owned()),
            _ if std::str::from_utf8(&line).is_err() || line.contains(&0) => {
                Err("the line is not UTF-8 text; save the file as UTF-8".to_owned())
            }
            Ok(question) => question
                .command
                .and_then(|command| serde_json::from_str(command.get()).ok())
                .ok_or("the line has no \"command\" that is text".to_owned()),
            Err(error) => {
                Err(format!("the line is not a JSON object such as {{\"id\": 1, \"command\": \"ls\"}}: {error}"))
            }
        };
        let id = Some(question.ok().and_then(|question| question.id));
        match script {
            Ok(script) => {
                let evaluation =
                    evaluate(engine, &context, proposed, Operation::Shell { script }, arguments.uncontained)?;
                write_json(&mut out, &CheckReply { id, ruling: evaluation.ruling(), rights: None })?;
            }
            Err(problem) => {
                let ruling =
                    Ruling::new(vec![Finding::new(Verdict::Sabar, RuleId::UnreadableRequest, problem)], Vec::new(), "");
                write_json(&mut out, &CheckReply { id, ruling: &ruling, rights: None })?;
            }
        }
        // A caller may be waiting for this answer before it sends the next line.
        if !input.buffer().trim_ascii_start().contains(&b'\n') {
            out.flush()?;
        }
    }
    out.flush()?;
    Ok(0)
}
