//! The `shell` tool.

use std::time::Duration;

use aforge_core::{Action, Asks, Operation};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::call::{Call, Passed};
use crate::{Fault, reply};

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
}

pub(crate) fn shell(call: &mut Call, arguments: ShellArguments) -> Result<Value, Fault> {
    call.caller.needs_to_act()?;
    if arguments.command.trim().is_empty() {
        return Err(Fault::missing("command"));
    }
    call.timeout = arguments.timeout_seconds.map(|seconds| Duration::from_secs(seconds.into()));
    let asks = Asks {
        read: arguments.allow_read,
        write: arguments.allow_write,
        hosts: arguments.allow_host,
        variables: Vec::new(),
    };
    run(call, Action { asks, ..call.action(Operation::Shell { script: arguments.command }) })
}

pub(crate) fn run(call: &mut Call, action: Action) -> Result<Value, Fault> {
    let source = format!("the output of `{}`", action.operation.command_line());
    call.timeout.get_or_insert(DEFAULT_TIMEOUT);
    call.perform(action, |call, Passed { reply, ran }| {
        let (outcome, heard) = (ran.outcome, ran.heard);
        let is_cut = |stream: &Option<aforge_core::Output>, kept: &str| {
            stream.as_ref().is_some_and(|all| all.bytes > kept.len() as u64)
        };
        let result = json!({
            "exit_code": outcome.exit,
            "ending": outcome.ending,
            "stdout": heard.output,
            "stderr": heard.complaints,
            "truncated": is_cut(&outcome.stdout, &heard.output) || is_cut(&outcome.stderr, &heard.complaints),
            "changes": outcome.changes,
            "reverted": outcome.reverted,
            "refused_connections": outcome.refused_connections,
            "left_a_job": outcome.detached,
        });
        call.screened(reply::merged(reply, result), &source, &format!("{}\n\n{}", heard.output, heard.complaints))
    })
}
