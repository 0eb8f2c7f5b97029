//! The `shell` tool.

use std::sync::atomic::Ordering;
use std::time::Duration;

use aforge_core::{Action, Asks, Operation, Order, Outcome, Output};
use aforge_fleet::{Bus, Sent};
use aforge_judge::Content;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::call::{Call, Passed};
use crate::{ApiError, reply};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Deserialize, JsonSchema)]
pub(crate) struct ShellArguments {
    /// It starts in the server's folder, with no input. End a server's command with `&` to keep it running.
    command: String,
    /// 600 unless given.
    timeout_seconds: Option<u32>,
    /// Paths outside the project that the command needs to read. Each ask is judged.
    #[serde(default)]
    allow_read: Vec<String>,
    #[serde(default)]
    allow_write: Vec<String>,
    /// HOST or HOST:PORT.
    #[serde(default)]
    allow_host: Vec<String>,
    /// The label of the workers to run it on, in place of this machine.
    on: Option<String>,
}

pub(crate) fn shell(call: &mut Call, arguments: ShellArguments) -> Result<Value, ApiError> {
    call.caller.needs_to_act()?;
    if arguments.command.trim().is_empty() {
        return Err(ApiError::missing("command"));
    }
    call.timeout = arguments.timeout_seconds.map(|seconds| Duration::from_secs(seconds.into()));
    let asks = Asks {
        read: arguments.allow_read,
        write: arguments.allow_write,
        hosts: arguments.allow_host,
        variables: Vec::new(),
    };
    let action = Action { asks, ..call.action(Operation::Shell { script: arguments.command }) };
    match arguments.on.filter(|label| !label.is_empty()) {
        Some(label) => send(call, action, &Order::label(&label).map_err(|why| ApiError::Invalid(why.to_owned()))?),
        None => run(call, action),
    }
}

fn send(call: &Call, command: Action, label: &str) -> Result<Value, ApiError> {
    let (Call { server, caller, context, .. }, timeout) = (call, call.timeout.or(Some(DEFAULT_TIMEOUT)));
    let (engine, source) = (&server.engine, format!("the output of `{}`", command.operation.command_line()));
    let order = engine.order_for(context, command, (label, timeout), call.evidence.clone());
    let is_cancelled = || call.cancellation.load(Ordering::Relaxed) || server.closing.is_cancelled();
    match aforge_fleet::send((engine, &Bus::open(engine, false)?), context, order, (&is_cancelled, &|| {}))? {
        Sent::Refused(refusal) => server.note_ruling(caller, &refusal.ruling).map(|()| reply::refused(&refusal)),
        Sent::Cancelled => Err(ApiError::Conflict("it was cancelled before any worker began it".to_owned())),
        Sent::Done(done) => {
            let intent = engine.vault()?.receipt(&done.run)?;
            let ruling = intent.as_ref().and_then(|intent| intent.event.request()).map(|request| &request.ruling);
            server.note_reading(caller, &done.worker, &[Content::Private])?;
            ruling.map_or(Ok(()), |ruling| server.note_effects(caller, &ruling.effects, false))?;
            let passed = ruling.map_or(json!({"run_id": done.run}), |ruling| reply::passed(&done.run, ruling));
            let passed = reply::merged(passed, json!({"worker": done.worker}));
            with_output(call, (passed, &source), &done.outcome, (&done.output, &done.stderr))
        }
    }
}

pub(crate) fn run(call: &mut Call, action: Action) -> Result<Value, ApiError> {
    let source = format!("the output of `{}`", action.operation.command_line());
    call.timeout.get_or_insert(DEFAULT_TIMEOUT);
    call.perform(action, |call, Passed { reply, ran }| {
        with_output(call, (reply, &source), &ran.outcome, (&ran.heard.output, &ran.heard.stderr))
    })
}

fn with_output(
    call: &Call,
    (reply, source): (Value, &str),
    outcome: &Outcome,
    (output, stderr): (&str, &str),
) -> Result<Value, ApiError> {
    let is_cut = |stream: &Option<Output>, kept: &str| stream.as_ref().is_some_and(|all| all.bytes > kept.len() as u64);
    let result = json!({
        "exit_code": outcome.exit,
        "ending": outcome.ending,
        "stdout": output,
        "stderr": stderr,
        "truncated": is_cut(&outcome.stdout, output) || is_cut(&outcome.stderr, stderr),
        "changes": outcome.changes,
        "reverted": outcome.reverted,
        "refused_connections": outcome.refused_connections,
        "left_a_job": outcome.detached,
    });
    call.screened(reply::merged(reply, result), source, &format!("{output}\n\n{stderr}"))
}
