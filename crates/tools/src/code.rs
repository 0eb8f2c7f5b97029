//! Code mode: a script with no files, network or processes, whose only way out is a call of a governed tool.
//!
//! A call is a line on the script's output that begins with a random mark. Its answer is a line on the script's input.

use std::io::{self, BufRead, BufReader, PipeReader, PipeWriter, Read, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use aforge_core::{Ending, Language, Operation};
use aforge_engine::Reply;
use aforge_sandbox::{Connection, SecretEnv};
use serde_json::{Value, json};
use tokio::runtime::Handle;

use crate::catalog::WORKING_TOOLS;
use crate::{Call, Caller, CommandOutput, ToolAnswer, ToolError, ToolReply, Tools, random_id};

const MAX_OUTPUT_LEN: usize = 1 << 20;
const MAX_CALL_LEN: u64 = 4 << 20;
const OUT_OF_MEMORY: [&str; 6] =
    ["MemoryError", "out of memory", "allocation failed", "bad_alloc", "Fatal process OOM", "Cannot allocate memory"];
const SIGSEGV: u8 = 11;
const SIGSYS: u8 = 31;

/// aforge's end of a script's streams.
struct ToolCallBridge {
    tools: Arc<Tools>,
    runtime: Handle,
    caller: Caller,
    mark: String,
    cancellation: Arc<AtomicBool>,
}

#[derive(Default)]
struct Printed {
    text: String,
    is_over: bool,
    tool_calls: u64,
}

/// Runs a script in isolation. `language` is python unless it is given.
pub fn run(call: &mut Call, language: Option<&str>, source: String) -> Result<ToolReply, ToolError> {
    call.caller.needs_to_act()?;
    let language = language.map_or(Ok(Language::Python), |name| name.trim().parse());
    let language = language.or(Err(ToolError::Invalid("`language` is python or javascript".to_owned())))?;
    let mark = random_id(&random_id("\x1e")?)?;
    let mut caller = call.caller.clone();
    let stop = caller.control.cancellation.child_token();
    caller.control.cancellation = stop.clone();
    let given = SecretEnv { variables: vec![("AFORGE_CALL_MARK".to_owned(), mark.clone())], ..SecretEnv::default() };
    let (connection, output, input) = Connection::new(given)?;
    let bridge = ToolCallBridge {
        tools: call.tools.clone(),
        runtime: Handle::current(),
        caller,
        mark,
        cancellation: call.cancellation.clone(),
    };
    let listening =
        std::thread::Builder::new().stack_size(aforge_core::STACK_BYTES).spawn(move || bridge.listen(output, input))?;

    let reply = call.execute(call.request(Operation::Code { language, source }), Some(&connection));
    drop(connection);
    stop.cancel();
    let printed = listening.join().or(Err(ToolError::Internal("the script's output was lost".to_owned())))?;
    let completed = match reply? {
        Reply::Completed(completed) => completed,
        Reply::Refused(refusal) => return Ok(refusal.into()),
    };
    let stderr = &completed.report.captured.stderr;
    let ending = if printed.is_over { Ending::OutputLimit } else { completed.report.outcome.ending.clone() };
    let fields =
        json!({"stopped_for": stopped_for(&ending, stderr), "ending": ending, "tool_calls": printed.tool_calls});
    let mut answer = ToolAnswer::of(&completed, fields);
    // The script's output came through the bridge, so the engine has seen only its error stream.
    for sign in call.scan("the output of a script", &printed.text)? {
        if !answer.injection_signs.contains(&sign) {
            answer.injection_signs.push(sign);
        }
    }
    // Node's dump of its own stack says nothing of the script.
    let own_stderr = stderr.split("<--- Last few GCs --->").next().unwrap_or_default().trim_start_matches('\n');
    answer.command = Some(CommandOutput {
        exit_code: ending.exit_status(),
        stdout: printed.text,
        stderr: own_stderr.to_owned(),
        is_truncated: printed.is_over,
    });
    Ok(answer.into())
}

fn stopped_for(ending: &Ending, stderr: &str) -> Option<&'static str> {
    let says = |signs: &[&str]| signs.iter().any(|sign| stderr.contains(sign));
    Some(match ending {
        Ending::Exited(0) => return None,
        Ending::TimedOut => "it ran past its time limit, which is 30 seconds at most",
        Ending::Halted => "a person ran `aforge halt`",
        Ending::OutputLimit => "it printed over the limit of 1 MiB",
        Ending::Signalled(SIGSYS) => "it tried to start a process or to open a socket, and code mode allows neither",
        Ending::ProcessLimit => "it started too many threads",
        ending if *ending == Ending::MemoryLimit || says(&OUT_OF_MEMORY) => {
            "it went over its memory limit, which is 128 MiB at most"
        }
        Ending::Signalled(SIGSEGV) => {
            "the interpreter crashed, as Node can at its memory limit, which is 128 MiB at most"
        }
        _ if says(&["PermissionError", "EACCES", "EROFS", "Read-only file system"]) => {
            "it tried to open a file, and code mode has none; use the read or the write tool"
        }
        _ => return None,
    })
}

impl ToolCallBridge {
    /// Ends when the script does, or has it stopped for printing too much.
    fn listen(self, output: PipeReader, mut input: PipeWriter) -> Printed {
        let (mut output, mut printed, mut line) = (BufReader::new(output), Printed::default(), Vec::new());
        while output.by_ref().take(MAX_CALL_LEN).read_until(b'\n', &mut line).is_ok_and(|length| length > 0) {
            let text = String::from_utf8_lossy(&line);
            let (said, asked) = text.split_once(&self.mark).map_or((&*text, None), |(said, asked)| (said, Some(asked)));
            printed.text += said;
            if printed.text.len() > MAX_OUTPUT_LEN || line.len() as u64 == MAX_CALL_LEN {
                printed.text.truncate(printed.text.floor_char_boundary(MAX_OUTPUT_LEN));
                self.cancellation.store(true, Ordering::Relaxed);
                return Printed { is_over: true, ..printed };
            } else if let Some(asked) = asked.filter(|_| !self.caller.control.cancellation.is_cancelled()) {
                printed.tool_calls += 1;
                let answer =
                    self.answer(asked).unwrap_or_else(|fault| json!({"status": "failed", "error": fault.to_string()}));
                // A script that has gone needs no answer.
                let _: io::Result<()> = input.write_all(format!("{answer}\n").as_bytes());
            }
            line.clear();
        }
        printed
    }

    fn answer(&self, asked: &str) -> Result<Value, ToolError> {
        let (name, arguments): (String, Value) =
            serde_json::from_str(asked).or(Err(ToolError::Invalid("`tool` takes a name and an object".to_owned())))?;
        self.runtime.block_on(async {
            if !WORKING_TOOLS.contains(&name.as_str()) && !self.tools.discovers(&name).await {
                return Err(ToolError::NotFound(format!(
                    "code can call {} and federated tools, and not {name:.100}",
                    WORKING_TOOLS.join(", ")
                )));
            }
            Ok(self.tools.call(self.caller.clone(), &name, arguments).await?.to_json())
        })
    }
}
