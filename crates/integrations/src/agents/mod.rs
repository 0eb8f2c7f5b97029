//! The coding agents that aforge can hook into: where each keeps its settings, and what is in them.

mod calls;
mod edits;
mod health;
mod hook_entries;
mod install;
mod intents;
mod json_text;
mod other_ways;
mod results;
mod rules;
mod servers;
mod settings_edits;
mod tools;

use std::path::{Path, PathBuf};

use aforge_core::shell_quote;
use aforge_inspect::real_path;
use serde_json::Value;

pub use self::calls::{AgentCall, AgentPrompt, Reply};
pub use self::health::{Installation, installations};
pub use self::hook_entries::Moment;
pub use self::install::{FileEdit, install, uninstall};
pub use self::intents::Intent;
pub use self::servers::{FoundServer, import_servers};
use crate::EngineError;
use aforge_engine::{files_in, read_text, read_text_up_to};

#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display, strum::EnumString, strum::VariantArray)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum Agent {
    Claude,
    Codex,
    Gemini,
    Copilot,
    Opencode,
    Cursor,
    #[strum(to_string = "factory", serialize = "droid")]
    Factory,
    Cline,
}

/// Whose settings hold the hook.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Level<'a> {
    User,
    Project(&'a Path),
    System,
}

/// How another program starts this aforge, with this state.
pub struct Launcher {
    binary: String,
    state: Option<String>,
}

impl Launcher {
    pub fn current() -> Result<Self, EngineError> {
        let text = |path: PathBuf| {
            path.into_os_string().into_string().map_err(|_| std::io::Error::other("its path is not UTF-8"))
        };
        let binary = std::env::current_exe().and_then(text).map_err(EngineError::read(Path::new("/proc/self/exe")))?;
        let state = std::env::var_os("AFORGE_HOME").filter(|folder| !folder.is_empty()).map(PathBuf::from);
        let state =
            state.map(|folder| std::path::absolute(&folder).and_then(text).map_err(EngineError::state(&folder)));
        Ok(Self { binary, state: state.transpose()? })
    }

    pub fn binary(&self) -> &Path {
        Path::new(&self.binary)
    }

    /// A line for a shell.
    pub fn line<'w>(&self, words: impl IntoIterator<Item = &'w str>) -> String {
        let state = self.state.iter().map(|folder| format!("AFORGE_HOME={}", shell_quote(folder.as_bytes())));
        let words = words.into_iter().map(compactly_quoted);
        state.chain([shell_quote(self.binary.as_bytes())]).chain(words).collect::<Vec<_>>().join(" ")
    }
}

/// The agent passes the whole line to its shell as one argument, which Linux limits to 128 KiB.
fn compactly_quoted(word: &str) -> String {
    let in_single_quotes = shell_quote(word.as_bytes());
    if word.len() < 16 * 1024 {
        return in_single_quotes;
    }
    let escaped = ['\\', '"', '$', '`']
        .iter()
        .fold(word.to_owned(), |text, special| text.replace(*special, &format!("\\{special}")));
    // An interactive shell would expand `!` between double quotes.
    std::cmp::min_by_key(in_single_quotes, format!("\"{}\"", escaped.replace('!', "\"'!'\"")), String::len)
}

impl Agent {
    pub const ALL: &[Self] = <Self as strum::VariantArray>::VARIANTS;

    fn folder(self, level: Level<'_>, home: &Path) -> PathBuf {
        let moved = |name: &str| std::env::var_os(name).map(PathBuf::from).filter(|folder| folder.is_absolute());
        let (user, project, system) = match self {
            Self::Claude => (moved("CLAUDE_CONFIG_DIR").unwrap_or(home.join(".claude")), ".claude", "claude-code"),
            Self::Codex => (moved("CODEX_HOME").unwrap_or(home.join(".codex")), ".codex", "codex"),
            Self::Gemini => (moved("GEMINI_CLI_HOME").unwrap_or(home.into()).join(".gemini"), ".gemini", "gemini-cli"),
            Self::Copilot => (moved("COPILOT_HOME").unwrap_or(home.join(".copilot")), ".github", "github-copilot"),
            Self::Opencode => {
                (moved("XDG_CONFIG_HOME").unwrap_or(home.join(".config")).join("opencode"), ".opencode", "opencode")
            }
            Self::Cursor => (home.join(".cursor"), ".cursor", "cursor"),
            Self::Factory => (home.join(".factory"), ".factory", "factory"),
            Self::Cline => (moved("CLINE_DIR").unwrap_or(home.join(".cline")), ".cline", "cline"),
        };
        match level {
            Level::User => user,
            Level::Project(root) => root.join(project),
            Level::System => Path::new("/etc").join(system),
        }
    }

    fn hook_file(self, level: Level<'_>, home: &Path) -> PathBuf {
        let folder = self.folder(level, home);
        folder.join(match (self, level) {
            // Factory ignores the hooks in its settings once there is a file for them.
            (Self::Factory, Level::User | Level::Project(_)) if folder.join("hooks.json").exists() => "hooks.json",
            (Self::Claude, Level::System) => "managed-settings.json",
            (Self::Claude | Self::Gemini | Self::Factory, _) => "settings.json",
            (Self::Codex | Self::Cursor, _) => "hooks.json",
            (Self::Copilot, Level::System) => "policy.d/aforge.json",
            (Self::Copilot, _) => "hooks/aforge.json",
            (Self::Opencode, Level::System) => "aforge.js",
            (Self::Opencode | Self::Cline, _) => "plugins/aforge.js",
        })
    }

    /// The files of general settings, in which hooks can be switched off. A later one overrides an earlier.
    fn settings_files(self, level: Level<'_>, home: &Path) -> Vec<PathBuf> {
        let folder = self.folder(level, home);
        let names: &[&str] = match (self, level) {
            (Self::Claude, Level::System) => {
                let further = files_in(&folder.join("managed-settings.d"), "json").unwrap_or_default();
                return [vec![folder.join("managed-settings.json")], further].concat();
            }
            (Self::Claude, _) => &["settings.json", "settings.local.json"],
            (Self::Codex, Level::System) => &["requirements.toml", "config.toml", "managed_config.toml"],
            (Self::Codex, _) => &["config.toml"],
            (Self::Gemini, _) => &["settings.json"],
            (Self::Copilot, Level::Project(_)) => &["copilot/settings.json", "copilot/settings.local.json"],
            (Self::Copilot, _) => &["config.json", "settings.json"],
            (Self::Opencode, Level::Project(root)) => {
                return ["opencode.json", "opencode.jsonc", ".opencode/opencode.json", ".opencode/opencode.jsonc"]
                    .map(|name| root.join(name))
                    .into();
            }
            (Self::Opencode, _) => &["opencode.json", "opencode.jsonc"],
            (Self::Cursor, Level::Project(_)) => &["cli.json"],
            (Self::Cursor, _) => &["cli-config.json"],
            (Self::Factory, _) => &["settings.json", "settings.local.json", "hooks.json"],
            (Self::Cline, _) => &["data/settings/global-settings.json"],
        };
        names.iter().map(|name| folder.join(name)).collect()
    }

    /// Says whether the agent seems to be on this machine: its program is on the path, or it has settings in the home.
    pub fn is_present(self, home: &Path) -> bool {
        let programs = match self {
            Self::Cursor => vec!["cursor".to_owned(), "cursor-agent".to_owned()],
            Self::Factory => vec!["droid".to_owned()],
            _ => vec![self.to_string()],
        };
        let path = std::env::var_os("PATH").unwrap_or_default();
        let is_in = |folder: PathBuf| programs.iter().any(|program| folder.join(program).is_file());
        self.folder(Level::User, home).is_dir() || std::env::split_paths(&path).any(is_in)
    }

    /// Says whether the agent reads any settings at this level.
    pub fn has_level(self, level: Level<'_>) -> bool {
        (self, level) != (Self::Cline, Level::System)
    }

    pub fn is_hooked(self, level: Level<'_>, home: &Path) -> bool {
        read_text(&self.hook_file(level, home)).is_ok_and(|text| hook_entries::is_ours(self, &text))
    }
}

fn levels(project: Option<&Path>) -> impl Iterator<Item = Level<'_>> + Clone {
    [Some(Level::User), project.map(Level::Project), Some(Level::System)].into_iter().flatten()
}

/// The files that hold a hook, and those outside the project that could switch one off.
pub(crate) fn hook_files(home: &Path, project: Option<&Path>) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for (agent, level) in Agent::ALL.iter().flat_map(|agent| levels(project).map(move |level| (*agent, level))) {
        if agent.is_hooked(level, home) {
            files.push(agent.hook_file(level, home));
            files.extend([Level::User, Level::System].into_iter().flat_map(|level| agent.settings_files(level, home)));
        }
    }
    // A dotfile is often a symlink, and both ends matter.
    let link_itself = |file: &Path| Some(real_path(file.parent()?).join(file.file_name()?));
    files.iter().flat_map(|file| link_itself(file).into_iter().chain([real_path(file)])).collect()
}

/// A file of JSON, with or without comments, or of TOML. One that is not there holds nothing.
fn read_settings(path: &Path) -> Result<Value, EngineError> {
    if !path.exists() {
        return Ok(Value::Null);
    }
    // Claude Code keeps its history in the same file as its servers.
    let text = read_text_up_to(path, 64)?;
    match path.extension().is_some_and(|extension| extension == "toml") {
        true => toml::from_str(&text).map_err(EngineError::agent_settings(path)),
        false => {
            jsonc_parser::parse_to_serde_value(&text, &Default::default()).map_err(EngineError::agent_settings(path))
        }
    }
}

/// A text, or the texts in a list.
fn texts(value: Option<&Value>) -> impl Iterator<Item = &str> {
    let listed = value.and_then(Value::as_array).into_iter().flatten();
    value.into_iter().chain(listed).filter_map(Value::as_str)
}
