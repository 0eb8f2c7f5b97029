//! Reads from an agent's call what it means to do.

use std::path::{Path, PathBuf};

use aforge_core::{Digest, FileEdit, MAX_COMMAND_BYTES, Operation, ToolStep};
use aforge_engine::ProjectContext;
use serde_json::Value;

use super::edits::{edit_by_server, edit_in, edits_in_patch};
use super::tools::{Tool, ToolKind, of_server};
use super::{AgentCall, texts};

const PATH_KEYS: [&str; 8] =
    ["file_path", "filePath", "notebook_path", "dir_path", "path", "paths", "include", "files"];
const FOLDER_KEYS: [&str; 6] = ["dir_path", "directory_path", "folder", "path", "paths", "file_path"];
const PATTERN_KEYS: [&str; 4] = ["glob", "glob_pattern", "include", "include_pattern"];
const PATCH_KEYS: [&str; 4] = ["command", "patchText", "patch", "input"];
const WORKING_FOLDER_KEYS: [&str; 3] = ["workdir", "dir_path", "working_directory"];
/// A tool that starts other work gives that the files under these keys.
const ATTACHMENT_KEYS: [&str; 2] = ["scriptPath", "image_paths"];

pub enum Intent {
    /// The commands start in this folder.
    Shell {
        scripts: Vec<String>,
        folder: PathBuf,
    },
    Tool(Operation),
    /// The tool touches neither the machine nor the network: a list of tasks, or a question.
    Nothing,
}

impl Intent {
    /// Returns the commands that the call would run.
    pub fn scripts(&self) -> &[String] {
        if let Self::Shell { scripts, .. } = self { scripts } else { &[] }
    }
}

impl AgentCall<'_> {
    /// Yields the texts under these keys. From an object there, it takes the path or the address.
    fn texts<'a>(&'a self, keys: &'a [&str]) -> impl Iterator<Item = &'a str> {
        let values = keys.iter().filter_map(|key| self.arguments.get(key));
        let items = values.flat_map(|value| value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice));
        let inner = |item: &'a Value| item.as_str().or_else(|| item.get("path").or(item.get("url"))?.as_str());
        items.filter_map(inner).filter(|text| !text.is_empty())
    }

    /// A known tool whose arguments cannot be read is an error, and so is denied. `here` is the context of the call's folder.
    pub fn intent(&self, here: &ProjectContext) -> Result<Intent, String> {
        let paths = |keys: &[&str], step: fn(String) -> ToolStep| -> Vec<ToolStep> {
            let expanded = |path: &str| match Path::new(path).strip_prefix("~") {
                Ok(rest) => here.home().join(rest).to_string_lossy().into_owned(),
                Err(_) => path.to_owned(),
            };
            self.texts(keys).map(expanded).map(step).collect()
        };
        let folders = |step: fn(String) -> ToolStep| {
            Some(paths(&FOLDER_KEYS, step))
                .filter(|steps| !steps.is_empty())
                .unwrap_or_else(|| vec![step(".".to_owned())])
        };
        let (name, kind) = match self.identify(here) {
            Tool::Own(kind) => (self.tool.clone(), kind),
            Tool::OfServer(name) => (name, ToolKind::Judged),
        };
        let steps = match kind {
            ToolKind::Quiet => return Ok(Intent::Nothing),
            ToolKind::Shell if self.arguments_len > 2 * MAX_COMMAND_BYTES => {
                return Err("the command is longer than the limit of 1 MiB; put it in a script".to_owned());
            }
            ToolKind::Shell if let Some(scripts) = self.scripts() => {
                let folder = self.cwd.join(self.texts(&WORKING_FOLDER_KEYS).next().unwrap_or_default());
                return Ok(Intent::Shell { scripts, folder });
            }
            // Claude Code's Monitor can listen to a WebSocket instead.
            ToolKind::Shell => self.texts(&["ws"]).map(|url| ToolStep::Fetch(url.replacen("ws", "http", 1))).collect(),
            ToolKind::Write => paths(&PATH_KEYS, ToolStep::Write),
            ToolKind::Edit => paths(&PATH_KEYS, ToolStep::Edit),
            ToolKind::Delete => paths(&PATH_KEYS, ToolStep::Delete),
            ToolKind::Patch => self.texts(&PATCH_KEYS).flat_map(patch_steps).collect(),
            ToolKind::Read => paths(&PATH_KEYS, ToolStep::Read).into_iter().flat_map(read_or_search).collect(),
            ToolKind::Search => {
                let patterns = self.texts(&PATTERN_KEYS).map(|pattern| ToolStep::Include(pattern.to_owned()));
                folders(ToolStep::Read).into_iter().chain(patterns).collect()
            }
            ToolKind::List => folders(ToolStep::List),
            ToolKind::Fetch => self.urls().map(ToolStep::Fetch).collect(),
            ToolKind::Noted => paths(&ATTACHMENT_KEYS, ToolStep::Read),
            ToolKind::Judged if name == "ExitWorktree" => self.discarded_work_tree(here).into_iter().collect(),
            ToolKind::Judged => vec![ToolStep::Call(self.arguments_up_to_limit())],
        };
        if steps.is_empty() && !matches!(kind, ToolKind::Noted | ToolKind::Judged) {
            return Err(format!("the call of {name} names no command, path or URL that aforge can read"));
        }
        let input = Digest::of_json(&self.arguments).map_err(|error| error.to_string())?;
        Ok(Intent::Tool(Operation::Tool { name, steps, input }))
    }

    /// Returns the arguments for a person to read.
    pub fn arguments_to_show(&self) -> Value {
        if self.arguments_len > MAX_COMMAND_BYTES {
            self.arguments_up_to_limit().into()
        } else {
            self.arguments.clone()
        }
    }

    /// Returns the arguments as JSON. What is over inspection's limit is held unread, so only that much is kept of it.
    fn arguments_up_to_limit(&self) -> String {
        let mut json = self.arguments.to_string();
        json.truncate(json.ceil_char_boundary(MAX_COMMAND_BYTES));
        json.shrink_to_fit();
        json
    }

    fn identify(&self, here: &ProjectContext) -> Tool {
        if let Some(given) = &self.server {
            return of_server(&given.server_name, &given.tool_name);
        }
        let tool = self.agent.tool_named(&self.tool, || self.agent.server_names(here));
        let is_for_resources = self.tool.to_ascii_lowercase().replace('_', "").contains("mcpresource");
        match (tool, self.texts(&["server", "serverName"]).next()) {
            (Tool::Own(_), Some(server)) if is_for_resources => of_server(server, "read_resource"),
            (tool, _) => tool,
        }
    }

    /// Cline takes several commands in one call.
    fn scripts(&self) -> Option<Vec<String>> {
        let given = self.arguments.get(if self.agent == super::Agent::Cline { "commands" } else { "command" })?;
        let is_list = given.as_array().is_some_and(|items| items.iter().all(Value::is_string));
        let is_readable = given.is_string() || (is_list && self.agent == super::Agent::Cline);
        is_readable.then(|| texts(Some(given)).map(str::to_owned).collect())
    }

    /// Unless it is told to discard them, Claude Code refuses to remove a work tree with changes or commits of its own.
    fn discarded_work_tree(&self, here: &ProjectContext) -> Option<ToolStep> {
        let is_kept = self.texts(&["action"]).next() == Some("keep");
        let discards = self.arguments.get("discard_changes").is_some_and(|given| *given != Value::Bool(false));
        let root = here.project().unwrap_or(&here.cwd);
        (discards && !is_kept).then(|| ToolStep::Delete(root.to_string_lossy().into_owned()))
    }

    /// Returns each file that the call will change, as the call names it, with what it says that it will do there.
    pub fn edits(&self, operation: &Operation) -> Vec<(String, FileEdit)> {
        let Operation::Tool { name, steps, .. } = operation else { return Vec::new() };
        if !name.starts_with("mcp__") && name.to_ascii_lowercase().ends_with("patch") {
            return self.texts(&PATCH_KEYS).flat_map(edits_in_patch).collect();
        }
        if steps.iter().any(|step| matches!(step, ToolStep::Call(_))) {
            return Vec::from_iter(edit_by_server(&self.arguments));
        }
        steps
            .iter()
            .filter_map(|step| Some((step, edit_in(&self.arguments, step)?)))
            .map(|(step, edit)| (step.object().to_owned(), edit))
            .collect()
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
        self.texts(&["url", "requests"]).chain(words.filter(|word| word.contains("://"))).map(str::to_owned)
    }
}

/// A path with `*` in it stands for a search of the folder before that.
fn read_or_search(step: ToolStep) -> Vec<ToolStep> {
    let Some((start, _)) = step.object().split_once('*') else { return vec![step] };
    let folder = start.rsplit_once('/').map_or("", |(folder, _)| folder);
    let pattern = step.object().get(folder.len()..).unwrap_or_default().trim_start_matches('/').to_owned();
    let folder = if start.starts_with('/') { format!("{folder}/") } else { format!("./{folder}") };
    vec![ToolStep::Read(folder), ToolStep::Include(pattern), step]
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
