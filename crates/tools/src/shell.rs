//! The `shell` tool.

use std::sync::atomic::Ordering;
use std::time::Duration;

use aforge_core::{Asks, Operation, Order, Outcome, Output};
use aforge_engine::{Reply, Request, RunReport};
use aforge_fleet::{Bus, SendControl, Sent};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::json::merged;
use crate::{Call, CommandOutput, JudgedRun, ToolAnswer, ToolError, ToolReply};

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

pub(crate) fn shell(call: &mut Call, arguments: ShellArguments) -> Result<ToolReply, ToolError> {
    call.caller.needs_to_act()?;
    if arguments.command.trim().is_empty() {
        return Err(ToolError::missing("command"));
    }
    call.timeout = arguments.timeout_seconds.map(|seconds| Duration::from_secs(seconds.into()));
    let asks = Asks {
        read: arguments.allow_read,
        write: arguments.allow_write,
        hosts: arguments.allow_host,
        variables: Vec::new(),
    };
    let request = call.request(Operation::Shell { script: arguments.command }).asking(asks);
    match arguments.on.filter(|label| !label.is_empty()) {
        Some(label) => send(call, request, &Order::label(&label).map_err(|why| ToolError::Invalid(why.to_owned()))?),
        None => run(call, request),
    }
}

/// Runs a command on this machine, and replies with what it printed and changed.
pub fn run(call: &mut Call, request: Request) -> Result<ToolReply, ToolError> {
    call.timeout.get_or_insert(DEFAULT_TIMEOUT);
    let completed = match call.execute(request, None)? {
        Reply::Completed(completed) => completed,
        Reply::Refused(refusal) => return Ok(refusal.into()),
    };
    let RunReport { outcome, captured, .. } = &completed.report;
    let command = command_output(outcome, captured.stdout.clone(), captured.stderr.clone());
    Ok(ToolAnswer { command: Some(command), ..ToolAnswer::of(&completed, facts_of(outcome)) }.into())
}

fn send(call: &Call, command: Request, label: &str) -> Result<ToolReply, ToolError> {
    let engine = &call.tools.engine;
    let order = engine.order_for(&call.context, command, label, call.timeout.or(Some(DEFAULT_TIMEOUT)))?;
    let is_cancelled = || call.cancellation.load(Ordering::Relaxed) || call.tools.closing.is_cancelled();
    let control = SendControl { is_cancelled: &is_cancelled, on_idle: &|| {} };
    let done = match aforge_fleet::send(engine, &Bus::open(engine, false)?, &call.context, &order, control)? {
        Sent::Done(done) => *done,
        Sent::Refused(refusal) => return Ok(refusal.into()),
        Sent::Cancelled => return Err(ToolError::Conflict("it was cancelled before any worker began it".to_owned())),
    };
    let answer = ToolAnswer {
        run: Some(JudgedRun::new(&done.run, &done.ruling, done.outcome.changes)),
        command: Some(command_output(&done.outcome, done.stdout, done.stderr)),
        injection_signs: done.injection_signs,
        ..ToolAnswer::unjudged(merged(facts_of(&done.outcome), json!({"worker": done.worker})))
    };
    Ok(answer.into())
}

fn command_output(outcome: &Outcome, stdout: String, stderr: String) -> CommandOutput {
    let is_cut = |stream: &Option<Output>, kept: &str| stream.as_ref().is_some_and(|all| all.bytes > kept.len() as u64);
    let is_truncated = is_cut(&outcome.stdout, &stdout) || is_cut(&outcome.stderr, &stderr);
    CommandOutput { exit_code: outcome.exit, stdout, stderr, is_truncated }
}

fn facts_of(outcome: &Outcome) -> Value {
    json!({
        "ending": outcome.ending,
        "changes": outcome.changes,
        "databases": outcome.databases,
        "reverted": outcome.reverted,
        "refused_connections": outcome.refused_connections,
        "left_a_job": outcome.detached,
    })
}
