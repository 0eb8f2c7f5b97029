//! What each agent sends to its hook, and how it wants to be answered.

use std::path::{Path, PathBuf};

use aforge_core::{Digest, FileEdit, Operation, ToolStep};
use serde_json::{Value, json};

use super::edits::{edit_in, edits_in_patch};
use super::{Agent, texts};

const PATH_KEYS: [&str; 7] = ["file_path", "filePath", "notebook_path", "dir_path", "path", "paths", "include"];
const PATCH_KEYS: [&str; 4] = ["command", "patchText", "patch", "input"];
/// OpenCode's own tools whose names look like those of an MCP server's.
const OPENCODE_TOOLS: [&str; 2] = ["plan_enter", "plan_exit"];

pub struct AgentCall {
    agent: Agent,
    tool: String,
    pub arguments: Value,
    pub cwd: PathBuf,
    pub session: Option<String>,
}

pub enum Intent {
    Shell(String),
    Tool(Operation),
    /// The tool touches neither the machine nor the network: a list of tasks, a question, a sub-agent.
    Nothing,
}

pub enum Reply {
    NoOpinion,
    Run(String),
    Deny(String),
}

impl Agent {
    /// Copilot and aforge's plugin for OpenCode take the same answers.
    pub fn reply(self, reply: Reply, call: Option<&AgentCall>) -> Option<Value> {
        let with_command = |command: String| {
            // A rewrite replaces all the arguments.
            let mut arguments = call.and_then(|call| call.arguments.as_object().cloned()).unwrap_or_default();
            arguments.insert("command".to_owned(), command.into());
            arguments
        };
        Some(match (self, reply) {
            (_, Reply::NoOpinion) => return None,
            (Self::Claude | Self::Codex, Reply::Run(command)) => json!({"hookSpecificOutput":
                {"hookEventName": "PreToolUse", "permissionDecision": "allow", "updatedInput": with_command(command)}}),
            (Self::Claude | Self::Codex, Reply::Deny(reason)) => json!({"hookSpecificOutput":
                {"hookEventName": "PreToolUse", "permissionDecision": "deny", "permissionDecisionReason": reason}}),
            (Self::Gemini, Reply::Run(command)) => {
                json!({"hookSpecificOutput": {"hookEventName": "BeforeTool", "tool_input": with_command(command)}})
            }
            (Self::Gemini, Reply::Deny(reason)) => json!({"decision": "deny", "reason": reason}),
            (_, Reply::Run(command)) => json!({"permissionDecision": "allow", "modifiedArgs": with_command(command)}),
            (_, Reply::Deny(reason)) => json!({"permissionDecision": "deny", "permissionDecisionReason": reason}),
        })
    }

    /// The names of the fields for the tool, its arguments, the folder and the session.
    fn fields(self) -> [&'static str; 4] {
        match self {
            Self::Claude | Self::Codex | Self::Gemini => ["tool_name", "tool_input", "cwd", "session_id"],
            Self::Copilot => ["toolName", "toolArgs", "cwd", "sessionId"],
            Self::Opencode => ["tool", "args", "directory", "sessionID"],
        }
    }

    /// What the agent would send for a shell command.
    pub fn sample_call(self, command: &str, cwd: &str, session: &str) -> Value {
        let values = [json!("bash"), json!({"command": command}), json!(cwd), json!(session)];
        self.fields().into_iter().zip(values).collect()
    }
}

impl AgentCall {
    pub fn parse(agent: Agent, payload: &[u8]) -> Result<Self, String> {
        let payload: Value =
            serde_json::from_slice(payload).map_err(|error| format!("the call is not JSON: {error}"))?;
        let [tool, arguments, cwd, session] = agent.fields();
        let text = |key: &str| {
            payload.get(key).and_then(Value::as_str).map(str::to_owned).ok_or(format!("the call has no `{key}`"))
        };
        let arguments = match payload.get(arguments).cloned().unwrap_or_default() {
            Value::String(text) => serde_json::from_str(&text).unwrap_or_else(|_| json!({"input": text})),
            arguments => arguments,
        };
        let mut call =
            Self { agent, tool: text(tool)?, arguments, cwd: text(cwd)?.into(), session: text(session).ok() };
        if call.arguments.get("command").is_some() && call.server_tool().is_none() {
            let folder = call.texts(&["workdir", "dir_path"]).next().unwrap_or_default().to_owned();
            call.cwd.push(folder);
        }
        Ok(call)
    }

    fn texts<'a>(&'a self, keys: &'a [&str]) -> impl Iterator<Item = &'a str> {
        keys.iter().flat_map(|key| texts(self.arguments.get(key))).filter(|text| !text.is_empty())
    }

    /// A known tool whose arguments cannot be read is an error, and so is denied.
    pub fn intent(&self) -> Result<Intent, String> {
        let home = std::env::var("HOME").unwrap_or_default();
        let expanded = |path: &str| {
            path.strip_prefix('~')
                .filter(|rest| rest.is_empty() || rest.starts_with('/'))
                .map_or(path.to_owned(), |rest| format!("{home}{rest}"))
        };
        let paths = |keys: &[&str], step: fn(String) -> ToolStep| -> Vec<ToolStep> {
            self.texts(keys).map(expanded).map(step).collect()
        };
        let or_here = |steps: Vec<ToolStep>, step: fn(String) -> ToolStep| {
            if steps.is_empty() { vec![step(".".to_owned())] } else { steps }
        };
        let (mut name, folder_keys) = (self.tool.clone(), ["dir_path", "path", "paths"]);
        let steps = match self.tool.to_ascii_lowercase().as_str() {
            "write" | "write_file" | "create" => paths(&PATH_KEYS, ToolStep::Write),
            "edit" | "multiedit" | "notebookedit" | "replace" => paths(&PATH_KEYS, ToolStep::Edit),
            "apply_patch" | "patch" => self.texts(&PATCH_KEYS).flat_map(patch_steps).collect(),
            "read" | "read_file" | "read_many_files" | "view" | "view_image" => paths(&PATH_KEYS, ToolStep::Read),
            "grep" | "grep_search" | "search_file_content" | "rg" => {
                let patterns = self.texts(&["glob", "include"]).map(|pattern| ToolStep::Include(pattern.to_owned()));
                or_here(paths(&folder_keys, ToolStep::Read), ToolStep::Read).into_iter().chain(patterns).collect()
            }
            "glob" | "list" | "list_directory" | "ls" => or_here(paths(&folder_keys, ToolStep::List), ToolStep::List),
            "webfetch" | "web_fetch" => self.urls().map(ToolStep::Fetch).collect(),
            _ if let Some(tool) = self.server_tool() => {
                name = tool;
                vec![ToolStep::Call(self.arguments.to_string())]
            }
            "task" | "skill" | "slashcommand" => return Ok(Intent::Nothing),
            _ if let Some(command) = self.arguments.get("command").and_then(Value::as_str) => {
                return Ok(Intent::Shell(command.to_owned()));
            }
            "bash" | "monitor" | "run_shell_command" | "write_bash" => Vec::new(),
            _ => return Ok(Intent::Nothing),
        };
        if steps.is_empty() {
            return Err(format!("the call of {name} names no command, path or URL that aforge can read"));
        }
        let input = Digest::of_json(&self.arguments).map_err(|error| error.to_string())?;
        Ok(Intent::Tool(Operation::Tool { name, steps, input }))
    }

    /// Returns each file that the call will change, as the call names it, with what it says that it will do there.
    pub fn edits(&self, operation: &Operation) -> Vec<(String, FileEdit)> {
        let Operation::Tool { steps, .. } = operation else { return Vec::new() };
        if self.tool.to_ascii_lowercase().ends_with("patch") {
            return self.texts(&PATCH_KEYS).flat_map(edits_in_patch).collect();
        }
        steps.iter().filter_map(|step| Some((step.object().to_owned(), edit_in(&self.arguments, step)?))).collect()
    }

    /// Where a tool call is judged. From inside a submodule, an edit to the project around it belongs to that project.
    pub fn folder_for(&self, operation: &Operation) -> PathBuf {
        let Operation::Tool { steps, .. } = operation else { return self.cwd.clone() };
        let holds_all = |folder: &Path| steps.iter().all(|step| Path::new(step.object()).starts_with(folder));
        let mut repositories = self.cwd.ancestors().filter(|folder| folder.join(".git").exists());
        repositories
            .next()
            .filter(|own| !holds_all(own))
            .and_then(|_| repositories.find(|outer| holds_all(outer)))
            .unwrap_or(&self.cwd)
            .to_owned()
    }

    /// Gemini's fetch takes a prompt with the addresses somewhere in it.
    fn urls(&self) -> impl Iterator<Item = String> {
        let prompt = self.texts(&["prompt"]).filter(|_| self.arguments.get("url").is_none());
        let words = prompt
            .flat_map(str::split_whitespace)
            .filter_map(|word| word.get(word.to_ascii_lowercase().find("http")?..));
        self.texts(&["url"]).chain(words.filter(|word| word.contains("://"))).map(str::to_owned)
    }

    /// The same name under every agent, so that one policy serves them all.
    fn server_tool(&self) -> Option<String> {
        let (server, tool) = match self.agent {
            Agent::Claude | Agent::Codex => self.tool.strip_prefix("mcp__")?.split_once("__")?,
            Agent::Gemini => self.tool.strip_prefix("mcp_")?.split_once('_')?,
            Agent::Copilot => self.tool.split_once('-')?,
            Agent::Opencode => self.tool.split_once('_').filter(|_| !OPENCODE_TOOLS.contains(&self.tool.as_str()))?,
        };
        Some(format!("mcp__{server}__{tool}"))
    }
}

fn patch_steps(patch: &str) -> impl Iterator<Item = ToolStep> {
    patch.lines().filter_map(|line| {
        let (heading, path) = line.trim().strip_prefix("*** ")?.split_once(':')?;
        let step = match heading {
            "Add File" | "Move to" => ToolStep::Write,
            "Update File" => ToolStep::Edit,
            "Delete File" => ToolStep::Delete,
            _ => return None,
        };
        Some(step(path.trim().to_owned()))
    })
}
