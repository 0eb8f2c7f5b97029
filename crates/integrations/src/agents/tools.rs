//! Tells from a tool's name whether it is one of the agent's own, of what kind, or which MCP server it belongs to.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use aforge_core::EffectKind;
use aforge_inspect::{kind_by_name, words_of};
use serde::Deserialize;

use super::Agent;

/// The table for the tools that several agents share.
const ANY: &str = "any";

static TOOLS: LazyLock<BTreeMap<String, BTreeMap<ToolKind, String>>> =
    LazyLock::new(|| toml::from_str(include_str!("tools.toml")).unwrap_or_default());

/// `tools.toml` says what each kind means.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum ToolKind {
    Shell,
    Write,
    Edit,
    Patch,
    Delete,
    Read,
    Search,
    List,
    Fetch,
    Judged,
    Noted,
    Quiet,
}

pub(super) enum Tool {
    Own(ToolKind),
    /// This is its name under every agent, so that one policy serves them all.
    OfServer(String),
}

fn kind_in(table: &str, tool: &str) -> Option<ToolKind> {
    let lists = |names: &String| names.split_ascii_whitespace().any(|name| name.eq_ignore_ascii_case(tool));
    TOOLS.get(table)?.iter().find(|(_, names)| lists(names)).map(|(kind, _)| *kind)
}

/// Agents replace whatever a tool's name may not hold.
fn plain_name(server: &str) -> String {
    server.replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "_")
}

pub(super) fn of_server(server: &str, tool: &str) -> Tool {
    Tool::OfServer(format!("mcp__{}__{tool}", plain_name(server)))
}

impl Agent {
    /// Says whether aforge has been told what this tool of the agent's own does.
    pub fn knows_tool(self, tool: &str) -> bool {
        kind_in(&self.to_string(), tool).or_else(|| kind_in(ANY, tool)).is_some()
    }

    /// `servers` gives the names of the servers in the agent's settings.
    pub(super) fn tool_named(self, name: &str, servers: impl FnOnce() -> Vec<String>) -> Tool {
        if let Some(kind) = kind_in(&self.to_string(), name).or_else(|| kind_in(ANY, name)) {
            return Tool::Own(kind);
        }
        let (prefix, separator) = match self {
            Self::Claude | Self::Codex => ("mcp__", "__"),
            Self::Gemini => ("mcp_", "_"),
            Self::Copilot => ("", "-"),
            Self::Opencode => ("", "_"),
            Self::Cursor => ("MCP:", ":"),
            Self::Factory => ("", "___"),
            Self::Cline => ("", "__"),
        };
        let Some(rest) = name.strip_prefix(prefix) else { return Tool::Own(ToolKind::Judged) };
        let at_separator = |(at, _): (usize, &str)| Some((rest.get(..at)?, rest.get(at + separator.len()..)?));
        let mut splits: Vec<(&str, &str)> = rest.match_indices(separator).filter_map(at_separator).collect();
        if separator.len() > 1 {
            splits.truncate(1);
        } else if splits.len() > 1 {
            let known: Vec<String> = servers().iter().map(|server| plain_name(server)).collect();
            let is_known = |(server, _): &(&str, &str)| known.contains(&plain_name(server));
            if splits.iter().any(is_known) {
                splits.retain(is_known);
            }
        } else if self == Self::Cursor && splits.is_empty() {
            // Cursor names only the tool.
            return match servers().as_slice() {
                [only] => of_server(only, rest),
                _ => of_server("cursor", rest),
            };
        }
        // Where the name can still be read in several ways, the worst reading counts, and of those the first.
        match splits.into_iter().min_by_key(|(_, tool)| mildness(tool)) {
            Some((server, tool)) => of_server(server, tool),
            None => Tool::Own(ToolKind::Judged),
        }
    }
}

fn mildness(tool: &str) -> u8 {
    match kind_by_name(&words_of(tool)) {
        Some(EffectKind::Destroy) => 0,
        Some(EffectKind::Fetch | EffectKind::Push) | None => 2,
        Some(_) => 1,
    }
}
