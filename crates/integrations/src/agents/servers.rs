//! The MCP servers in an agent's own settings, and copying them into aforge's.

use std::io::Write;
use std::path::{Path, PathBuf};

use aforge_engine::{ProjectContext, read_text};
use aforge_inspect::real_path;
use aforge_judge::{Policy, ServerSettings, Source};
use serde_json::{Map, Value, json};

use super::{Agent, Level, read_settings, texts};
use crate::{Engine, EngineError};

/// Where one settings file or another keeps its servers.
const SECTIONS: [&str; 4] = ["mcpServers", "mcp_servers", "mcp", "servers"];

pub struct FoundServer {
    pub name: String,
    pub file: PathBuf,
    /// Its entry for `aforge.toml`, or why it is left out.
    pub entry: Result<Map<String, Value>, String>,
}

impl Agent {
    /// Those that override others come first.
    pub fn server_files(self, context: &ProjectContext) -> Vec<PathBuf> {
        let (home, project) = (context.home(), context.project());
        let in_project = |name: &str| project.map(|root| root.join(name));
        let general = [project.map(Level::Project), Some(Level::User)]
            .into_iter()
            .flatten()
            .flat_map(|level| self.settings_files(level, home));
        let own = self.folder(Level::User, home);
        let files: Vec<PathBuf> = match self {
            Self::Claude => in_project(".mcp.json")
                .into_iter()
                .chain([own.join(".claude.json"), home.join(".claude.json")])
                .collect(),
            Self::Copilot => in_project(".mcp.json")
                .into_iter()
                .chain(in_project(".github/mcp.json"))
                .chain([own.join("mcp-config.json")])
                .collect(),
            Self::Cursor => in_project(".cursor/mcp.json").into_iter().chain([own.join("mcp.json")]).collect(),
            Self::Factory => in_project(".factory/mcp.json").into_iter().chain([own.join("mcp.json")]).collect(),
            Self::Cline => vec![own.join("data/settings/cline_mcp_settings.json")],
            Self::Codex | Self::Gemini | Self::Opencode => general.collect(),
        };
        files.into_iter().filter(|file| file.is_file()).collect()
    }

    /// Returns the names of the servers in the agent's settings, and of the one that Copilot brings with it.
    pub(super) fn server_names(self, context: &ProjectContext) -> Vec<String> {
        let files = self.server_files(context);
        let servers = files.iter().filter_map(|file| servers_in(file, context).ok()).flatten().map(|(name, _)| name);
        servers.chain((self == Self::Copilot).then(|| "github-mcp-server".to_owned())).collect()
    }

    /// Whether the agent's server of this name is aforge itself, and no other server's tools could pass for its.
    pub fn is_aforge(self, server: &str, context: &ProjectContext) -> bool {
        let files: Result<Vec<_>, _> =
            self.server_files(context).iter().map(|file| servers_in(file, context)).collect();
        let alike: Vec<_> =
            files.unwrap_or_default().into_iter().flatten().filter(|(name, _)| name.starts_with(server)).collect();
        !alike.is_empty() && alike.iter().all(|(_, server)| runs_aforge(server))
    }
}

fn servers_in(file: &Path, context: &ProjectContext) -> Result<Vec<(String, Value)>, EngineError> {
    let settings = read_settings(file)?;
    let of_project = context.project().and_then(|root| settings.get("projects")?.get(root.to_str()?));
    let sections =
        of_project.into_iter().chain([&settings]).flat_map(|level| SECTIONS.map(|section| level.get(section)));
    let servers = sections.filter_map(|section| section?.as_object()).flatten();
    let is_server =
        |server: &Value| ["command", "url", "httpUrl"].iter().any(|key| texts(server.get(key)).next().is_some());
    Ok(servers.filter(|(_, server)| is_server(server)).map(|(name, server)| (name.clone(), server.clone())).collect())
}

fn words_of_command(server: &Value) -> Vec<&str> {
    let program: Vec<&str> = texts(server.get("command")).collect();
    if program.is_empty() { program } else { program.into_iter().chain(texts(server.get("args"))).collect() }
}

fn runs_aforge(server: &Value) -> bool {
    let is_this = |program: &str| {
        program == "aforge" || std::env::current_exe().is_ok_and(|own| own == real_path(Path::new(program)))
    };
    matches!(words_of_command(server)[..], [program, "mcp", ..] if is_this(program))
}

/// Each agent has its own way to name a variable.
fn with_our_variables(text: &str) -> String {
    let is_bare = text.strip_prefix('$').is_some_and(|name| {
        !name.is_empty() && name.chars().all(|c| c.is_ascii_uppercase() || c.is_ascii_digit() || c == '_')
    });
    match text.strip_prefix('$') {
        Some(name) if is_bare => format!("${{{name}}}"),
        _ => text.replace("${env:", "${").replace("{env:", "${").replace("${workspaceFolder}", "."),
    }
}

fn entry_of(server: &Value) -> Result<Map<String, Value>, String> {
    let first = |keys: &[&str]| keys.iter().find_map(|key| server.get(key));
    let as_text = |value: &Value| {
        Value::from(with_our_variables(&value.as_str().map_or_else(|| value.to_string(), str::to_owned)))
    };
    let table = |keys: &[&str]| -> Map<String, Value> {
        first(keys)
            .and_then(Value::as_object)
            .into_iter()
            .flatten()
            .map(|(name, value)| (name.clone(), as_text(value)))
            .collect()
    };
    let (mut env, mut headers) = (table(&["env", "environment"]), table(&["headers", "http_headers"]));
    env.extend(texts(server.get("env_vars")).map(|name| (name.to_owned(), format!("${{{name}}}").into())));
    headers.extend(
        table(&["env_http_headers"])
            .into_iter()
            .map(|(header, name)| (header, format!("${{{}}}", name.as_str().unwrap_or_default()).into())),
    );
    headers.extend(
        texts(server.get("bearer_token_env_var"))
            .map(|name| ("Authorization".to_owned(), format!("Bearer ${{{name}}}").into())),
    );

    // A tool that the agent was not to have stays out of its reach.
    let rules =
        |keys: &[&str], rule: &'static str| texts(first(keys)).map(move |tool| (tool.to_owned(), Value::from(rule)));
    let only = ["includeTools", "enabled_tools", "tools"];
    let mut tools: Map<String, Value> =
        first(&only).filter(|list| list.is_array()).map(|_| ("*".to_owned(), "deny".into())).into_iter().collect();
    tools.extend(rules(&only, "judge").chain(rules(&["excludeTools", "disabled_tools"], "deny")));
    tools.retain(|tool, rule| tool != "*" || rule == "deny");

    let words: Vec<String> = words_of_command(server).into_iter().map(with_our_variables).collect();
    let entry = match (words.split_first(), first(&["httpUrl", "url"])) {
        _ if server.get("enabled") == Some(&false.into()) || server.get("disabled") == Some(&true.into()) => {
            return Err("it is switched off".to_owned());
        }
        _ if runs_aforge(server) => return Err("it is aforge itself".to_owned()),
        _ if server.get("type") == Some(&"sse".into()) => {
            return Err("it uses the older SSE transport, which aforge does not speak".to_owned());
        }
        (Some((command, args)), _) => {
            json!({"command": command, "args": args, "cwd": server.get("cwd").map(as_text), "env": env, "tools": tools})
        }
        (None, url) => json!({"url": url.map(as_text), "headers": headers, "tools": tools}),
    };
    let is_set = |(_, value): &(&String, &Value)| ![Value::Null, json!([]), json!({})].contains(value);
    Ok(entry
        .as_object()
        .into_iter()
        .flatten()
        .filter(is_set)
        .map(|(key, value)| (key.clone(), value.clone()))
        .collect())
}

fn fit_name(name: &str) -> String {
    let words: Vec<&str> =
        name.split(|c: char| !c.is_ascii_alphanumeric() && c != '-').filter(|word| !word.is_empty()).collect();
    let fitted: String = words.join("_").chars().take(32).collect();
    if ServerSettings::is_name(name) { name.to_owned() } else { fitted.trim_end_matches('_').to_owned() }
}

/// Adds to the end of the user's settings, and changes nothing that is there, or in the agent's.
pub fn import_servers(
    engine: &Engine,
    files: &[PathBuf],
    context: &ProjectContext,
    is_trial: bool,
) -> Result<Vec<FoundServer>, EngineError> {
    let path = engine.settings_file();
    let compiled = |text: String| {
        Policy::new(&[Source { path: path.clone(), text, base: context.cwd.clone(), trusted: true }], context.home())
    };
    let before = if path.exists() { read_text(&path)? } else { String::new() };
    let (mut known, mut added, mut found) = (compiled(before.clone())?.settings.servers, String::new(), Vec::new());
    for file in files {
        for (name, server) in servers_in(file, context)? {
            let name = fit_name(&name);
            let entry = entry_of(&server).and_then(|entry| {
                let table = format!(
                    "\n{}",
                    toml::to_string(&json!({"servers": {&name: entry}})).map_err(|error| error.to_string())?
                );
                if known.contains_key(&name) {
                    return Err("a server of that name is already there".to_owned());
                }
                known = compiled(format!("{before}\n{added}{table}")).map_err(|error| error.problem)?.settings.servers;
                added += &table;
                Ok(entry)
            });
            found.push(FoundServer { name, file: file.clone(), entry });
        }
    }
    if !is_trial && !added.is_empty() {
        engine.folders.create()?;
        let mut options = std::fs::File::options();
        // It may now hold tokens.
        std::os::unix::fs::OpenOptionsExt::mode(options.create(true).append(true), 0o600);
        let gap = if before.is_empty() || before.ends_with('\n') { "" } else { "\n" };
        options
            .open(&path)
            .and_then(|mut file| file.write_all(format!("{gap}{added}").as_bytes()))
            .map_err(EngineError::write(&path))?;
    }
    Ok(found)
}
