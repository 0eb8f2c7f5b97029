//! A call to a federated server or agent, with what aforge knows of the one that will carry it out.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Digest, EffectKind};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ServerCall {
    pub server: String,
    /// As the server names it.
    pub tool: String,
    /// As callers, policies and receipts name it.
    pub name: String,
    /// What the server will get, but with long contents cut short.
    pub arguments: Value,
    /// Covers the whole arguments, and the tool's description and schema.
    pub input: Digest,
    /// What the settings, or aforge itself, say that the tool does.
    pub declared: Option<EffectKind>,
    pub hints: Hints,
    pub callee: Callee,
}

/// What a server says of its own tool.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hints {
    pub read_only: Option<bool>,
    pub destructive: Option<bool>,
    pub open_world: bool,
    pub takes_sql: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Callee {
    pub reach: Reach,
    /// Where its relative paths may start. Empty unless aforge started it.
    pub folders: Vec<String>,
    pub writes_project: bool,
    /// Whether its hints may loosen a ruling.
    pub is_trusted: bool,
    /// Whether it takes a message, and decides for itself what to do.
    pub is_agent: bool,
}

/// How far a server's own acts can go, nearest first.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reach {
    /// It is in a sandbox, from which it can send nothing, and change nothing that lasts but the project.
    Confined,
    Machine,
    Remote,
    /// An agent's own server, which aforge sees only through a hook.
    #[default]
    Unknown,
}
