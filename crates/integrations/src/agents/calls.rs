//! What each agent sends to its hook, and how it wants to be answered before a call.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::Agent;
use super::json_text::count_values;
use super::results::CallResult;

const MAX_ARGUMENT_BYTES: usize = 8 << 20;
const MAX_ARGUMENT_VALUES: usize = 20_000;
const MAX_PAYLOAD_VALUES: usize = 500_000;

/// One call of a tool, before or after it is carried out.
pub struct AgentCall<'a> {
    pub agent: Agent,
    pub(super) tool: String,
    /// The MCP server and its own name for the tool, where the agent gives them.
    pub(super) server: Option<ServerTool>,
    pub(super) event: Option<String>,
    pub(super) arguments: Value,
    /// The bytes that the arguments took as they were sent.
    pub(super) arguments_len: usize,
    pub cwd: PathBuf,
    pub session: Option<String>,
    pub result: Option<CallResult<'a>>,
}

#[derive(Deserialize)]
pub(super) struct ServerTool {
    pub server_name: String,
    pub tool_name: String,
}

/// What the user has just asked an agent to do.
#[derive(Deserialize)]
pub struct AgentPrompt {
    #[serde(alias = "sessionId", alias = "sessionID")]
    session_id: Option<String>,
    /// Cursor's calls name their session by this, whatever else they have.
    conversation_id: Option<String>,
    #[serde(alias = "directory")]
    cwd: Option<PathBuf>,
    #[serde(default)]
    workspace_roots: Vec<PathBuf>,
    pub prompt: String,
}

impl AgentPrompt {
    pub fn session(&self) -> Option<&str> {
        self.conversation_id.as_deref().or(self.session_id.as_deref())
    }

    pub fn folder(&self) -> Option<&Path> {
        self.cwd.as_deref().or(self.workspace_roots.first().map(PathBuf::as_path))
    }
}

/// The hook's answer before a call.
pub enum Reply {
    NoOpinion,
    /// The agent is to run these in place of the call's commands.
    Run(Vec<String>),
    Deny(String),
}

/// The names of the fields in what an agent sends.
struct Fields {
    tool: &'static str,
    arguments: &'static str,
    cwd: &'static str,
    session: &'static str,
    result: &'static str,
}

impl Agent {
    /// Copilot and aforge's plugins for OpenCode and Cline take the same answers.
    pub fn reply(self, reply: Reply, call: Option<&AgentCall<'_>>) -> Option<Value> {
        let arguments = |commands: Vec<String>| {
            // A rewrite replaces all the arguments.
            let mut arguments = call.and_then(|call| call.arguments.as_object().cloned()).unwrap_or_default();
            if self == Self::Cline {
                arguments.insert("commands".to_owned(), commands.into());
            } else {
                arguments.insert("command".to_owned(), commands.concat().into());
            }
            arguments
        };
        Some(match (self, reply) {
            // To Cursor, a hook that says nothing has failed.
            (Self::Cursor, Reply::NoOpinion) => json!({"permission": "allow"}),
            (Self::Cursor, Reply::Run(commands)) => {
                json!({"permission": "allow", "updated_input": arguments(commands)})
            }
            (Self::Cursor, Reply::Deny(reason)) => {
                json!({"permission": "deny", "agent_message": reason, "user_message": reason})
            }
            (_, Reply::NoOpinion) => return None,
            (Self::Claude | Self::Codex | Self::Factory, Reply::Run(commands)) => json!({"hookSpecificOutput":
                {"hookEventName": "PreToolUse", "permissionDecision": "allow", "updatedInput": arguments(commands)}}),
            (Self::Claude | Self::Codex | Self::Factory, Reply::Deny(reason)) => json!({"hookSpecificOutput":
                {"hookEventName": "PreToolUse", "permissionDecision": "deny", "permissionDecisionReason": reason}}),
            (Self::Gemini, Reply::Run(commands)) => {
                json!({"hookSpecificOutput": {"hookEventName": "BeforeTool", "tool_input": arguments(commands)}})
            }
            (Self::Gemini, Reply::Deny(reason)) => json!({"decision": "deny", "reason": reason}),
            (_, Reply::Run(commands)) => json!({"permissionDecision": "allow", "modifiedArgs": arguments(commands)}),
            (_, Reply::Deny(reason)) => json!({"permissionDecision": "deny", "permissionDecisionReason": reason}),
        })
    }

    /// Says whether the agent shows its user the `systemMessage` of a hook's answer.
    pub fn shows_messages(self) -> bool {
        matches!(self, Self::Claude | Self::Codex | Self::Gemini | Self::Factory)
    }

    fn fields(self) -> Fields {
        let [tool, arguments, cwd, session, result] = match self {
            Self::Claude | Self::Codex | Self::Gemini | Self::Factory => {
                ["tool_name", "tool_input", "cwd", "session_id", "tool_response"]
            }
            Self::Copilot => ["toolName", "toolArgs", "cwd", "sessionId", "toolResult"],
            Self::Opencode | Self::Cline => ["tool", "args", "directory", "sessionID", "result"],
            Self::Cursor => ["tool_name", "tool_input", "cwd", "conversation_id", "tool_output"],
        };
        Fields { tool, arguments, cwd, session, result }
    }

    /// Returns what the agent would send for a call. With a result, that is what it would send afterwards.
    pub fn sample_call(self, tool: &str, arguments: &Value, cwd: &str, result: Option<&str>) -> Value {
        let fields = self.fields();
        json!({fields.tool: tool, fields.arguments: arguments, fields.cwd: cwd, fields.result: result})
    }
}

impl<'a> AgentCall<'a> {
    pub fn parse(agent: Agent, payload: &'a [u8]) -> Result<Self, String> {
        let payload = std::str::from_utf8(payload).map_err(|error| format!("the call is not JSON: {error}"))?;
        check_count(payload, MAX_PAYLOAD_VALUES)?;
        let payload: HashMap<String, &RawValue> =
            serde_json::from_str(payload).map_err(|error| format!("the call is not JSON: {error}"))?;
        // Cursor also runs the hooks in Claude Code's settings.
        let agent = if payload.contains_key("cursor_version") { Agent::Cursor } else { agent };
        let fields = agent.fields();
        let raw = |key: &str| payload.get(key).map(|value| value.get()).filter(|json| *json != "null");
        let text = |key: &str| serde_json::from_str::<String>(raw(key)?).ok().filter(|text| !text.is_empty());
        let lacks = |key: &str| format!("the call has no `{key}`");

        let tool = text(fields.tool).ok_or_else(|| lacks(fields.tool))?;
        let first_root = || serde_json::from_str::<Vec<String>>(raw("workspace_roots")?).ok()?.into_iter().next();
        let cwd = text(fields.cwd).or_else(first_root).ok_or_else(|| lacks(fields.cwd))?;
        let of_cursor = || {
            Some(ServerTool {
                server_name: text("mcp_server_name")?,
                tool_name: tool.trim_start_matches("MCP:").to_owned(),
            })
        };
        let failure = raw("error").or(raw("error_message")).map(|json| CallResult { json, is_failure: true });
        Ok(Self {
            agent,
            server: raw("mcp_context").and_then(|json| serde_json::from_str(json).ok()).or_else(of_cursor),
            tool,
            event: text("hook_event_name"),
            arguments: arguments_in(raw(fields.arguments).unwrap_or("null"))?,
            arguments_len: raw(fields.arguments).map_or(0, str::len),
            cwd: cwd.into(),
            session: text(fields.session),
            result: raw(fields.result).map(|json| result_in(agent, json)).or(failure),
        })
    }

    /// Returns the calls to MCP servers in one of Claude Code's batches. Its own tools' errors hold nothing that was read.
    pub fn in_batch(payload: &'a [u8]) -> Result<Vec<Self>, String> {
        #[derive(Deserialize)]
        struct Batch<'a> {
            cwd: PathBuf,
            session_id: Option<String>,
            #[serde(borrow)]
            tool_calls: Vec<Batched<'a>>,
        }
        #[derive(Deserialize)]
        struct Batched<'a> {
            tool_name: String,
            #[serde(borrow)]
            tool_input: &'a RawValue,
            #[serde(borrow)]
            tool_response: Option<&'a RawValue>,
        }
        let batch: Batch<'a> =
            serde_json::from_slice(payload).map_err(|error| format!("the batch cannot be read: {error}"))?;
        let mut calls = Vec::new();
        for call in batch.tool_calls.into_iter().filter(|call| call.tool_name.to_lowercase().contains("mcp")) {
            calls.push(Self {
                agent: Agent::Claude,
                tool: call.tool_name,
                server: None,
                event: None,
                arguments: arguments_in(call.tool_input.get())?,
                arguments_len: call.tool_input.get().len(),
                cwd: batch.cwd.clone(),
                session: batch.session_id.clone(),
                result: call.tool_response.map(|json| CallResult { json: json.get(), is_failure: true }),
            });
        }
        Ok(calls)
    }

    /// Returns the call in a form that no longer needs the payload.
    pub fn without_result(self) -> AgentCall<'static> {
        let Self { agent, tool, server, event, arguments, arguments_len, cwd, session, .. } = self;
        AgentCall { agent, tool, server, event, arguments, arguments_len, cwd, session, result: None }
    }
}

fn check_count(json: &str, max: usize) -> Result<(), String> {
    if count_values(json) > max {
        return Err(format!("the call has more than the limit of {max} values; make several smaller ones"));
    }
    Ok(())
}

/// Some agents send the arguments as a string, of JSON or of a patch.
fn arguments_in(json: &str) -> Result<Value, String> {
    if json.len() > MAX_ARGUMENT_BYTES {
        return Err("the call is larger than the limit of 8 MiB".to_owned());
    }
    check_count(json, MAX_ARGUMENT_VALUES)?;
    match serde_json::from_str(json).map_err(|error| format!("the call's arguments cannot be read: {error}"))? {
        Value::String(text)
            if serde_json::from_str::<&RawValue>(&text).is_ok() && text.trim_start().starts_with('{') =>
        {
            arguments_in(&text)
        }
        Value::String(text) => Ok(json!({"input": text})),
        arguments => Ok(arguments),
    }
}

/// Gemini sends what the model will get beside what the person will see.
fn result_in(agent: Agent, json: &str) -> CallResult<'_> {
    #[derive(Deserialize)]
    struct OfGemini<'a> {
        #[serde(borrow, rename = "llmContent")]
        for_model: &'a RawValue,
    }
    let for_model = (agent == Agent::Gemini).then(|| serde_json::from_str::<OfGemini<'_>>(json).ok()).flatten();
    CallResult { json: for_model.map_or(json, |inner| inner.for_model.get()), is_failure: false }
}
