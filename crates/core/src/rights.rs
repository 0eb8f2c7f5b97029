//! What a grant lets an action do. The sandbox gives nothing that is not listed here.

mod words;

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use strum::Display;

use crate::{Digest, Effect, EffectKind, Place};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Rights {
    /// Whether the project is writable, and so must be snapshotted.
    pub write_project: bool,
    /// Paths outside the project that may be changed, with all beneath them.
    pub write: Vec<PathBuf>,
    /// Paths outside the project that may be made, replaced or removed, which takes rights on their folder.
    pub replace: Vec<PathBuf>,
    /// Writable folders that are made if they are missing.
    pub caches: Vec<PathBuf>,
    /// Guarded or unsaved project paths that a person allowed to change.
    pub unguarded: Vec<PathBuf>,
    /// Hidden paths that may be read.
    pub reveal: Vec<PathBuf>,
    pub sockets: Vec<PathBuf>,
    pub network: Network,
    #[serde(skip_serializing_if = "GitRights::is_empty")]
    pub git: GitRights,
    /// Secret variables that stay in the environment.
    pub variables: Vec<String>,
    /// Variables that hold a token which only the proxy may use.
    pub concealed: Vec<String>,
    /// Whether processes that outlive the command go on as a background job.
    pub detach: bool,
    pub signal_jobs: bool,
    /// Whether this machine's processes and sockets are visible.
    pub observe: bool,
    /// Whether every program in the command is one whose effects are known.
    pub transparent: bool,
    /// Runs with no sandbox: there is none, or a person approved what no sandbox can give.
    pub uncontained: bool,
    pub limits: Limits,
    /// Sees only the system's own files, and can open no socket and start no process.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub isolated: bool,
    /// For a plan, the held steps that its approval lets run.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub steps: Vec<ApprovedStep>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ApprovedStep {
    /// As in that step's own grant.
    pub lease: Digest,
    pub times: u32,
}

/// What the broker will do for the command, with logins and keys that stay outside the sandbox.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct GitRights {
    pub fetches: bool,
    pub pushes: bool,
    /// Whether it signs commits and tags.
    pub signs: bool,
    pub github: Option<GitHubAccess>,
}

/// What may be done at GitHub's API with the user's token. Each level includes the one before it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum GitHubAccess {
    Read,
    /// Issues and pull requests may be opened, edited and commented on.
    Add,
}

impl GitRights {
    /// Says whether the broker will do nothing.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

/// With nothing here there is no network.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Network {
    /// Whether package registries and code hosts may be read from, and other hosts asked for while the command runs.
    pub sources: bool,
    /// Hosts that may be read from through the proxy. `*` is any with a public address.
    pub read: Vec<String>,
    /// Hosts that may be pushed to as well.
    pub push: Vec<String>,
    /// Hosts that may be sent anything, and whose address may be private. One with a port needs no proxy.
    pub open: Vec<String>,
    /// Ports on this machine.
    pub local: Vec<String>,
    /// The hosts of tools that do not speak HTTP, or whose real addresses are not known. Any makes the proxy optional.
    pub direct: Vec<String>,
    pub credentials: Vec<Credential>,
}

/// A token that the proxy adds to requests for one host. Only where to find it is recorded.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Credential {
    pub host: String,
    pub source: TokenSource,
    /// The header that carries the bare token. By default it is `Authorization`, as a bearer token.
    pub header: Option<String>,
    /// Makes the token the password of this user, in basic authentication.
    pub user: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TokenSource {
    Variable(String),
    File(PathBuf),
}

impl Network {
    pub fn uses_proxy(&self) -> bool {
        self.sources
            || !(self.read.is_empty() && self.push.is_empty() && self.open.is_empty() && self.credentials.is_empty())
    }
}

impl Credential {
    pub fn variable(&self) -> Option<&String> {
        match &self.source {
            TokenSource::Variable(name) => Some(name),
            TokenSource::File(_) => None,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    pub seconds: u32,
    pub memory_mib: u32,
    pub processes: u32,
    pub output_mib: u32,
}

impl Default for Limits {
    fn default() -> Self {
        Self { seconds: 24 * 3600, memory_mib: 16 * 1024, processes: 2048, output_mib: 4096 }
    }
}

/// How far a model may reach without a person. Each level includes those before it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Capability {
    Read,
    Write,
    Outward,
}

impl Capability {
    pub fn needed_for(effects: &[Effect]) -> Self {
        let needed = |effect: &Effect| match effect.kind {
            EffectKind::Fetch => Self::Read,
            EffectKind::Elevate | EffectKind::Administer => Self::Outward,
            EffectKind::Restore | EffectKind::Discard => Self::Write,
            _ if effect.place == Place::Database => Self::Write,
            kind if kind.is_outward() => Self::Outward,
            kind if kind.is_opaque() || (kind.changes_files() && effect.place != Place::Scratch) => Self::Write,
            _ => Self::Read,
        };
        effects.iter().map(needed).max().unwrap_or(Self::Read)
    }
}
