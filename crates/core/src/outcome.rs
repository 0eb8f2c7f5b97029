//! How an action ended, and what it changed.

use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

use crate::Digest;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outcome {
    pub ending: Ending,
    /// The status that `aforge run` exits with.
    pub exit: u8,
    pub milliseconds: u64,
    /// Absent where the stream went straight to a terminal, or stderr shared stdout's destination.
    pub stdout: Option<Output>,
    pub stderr: Option<Output>,
    pub changes: FileChanges,
    /// The first of the paths that changed, apart from git's own.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub paths: Vec<String>,
    /// The databases that changed, and of which a checkpoint holds the earlier state.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub databases: Vec<String>,
    /// Outside the project, it did other than its throw-away run had.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unlike_preview: bool,
    /// Guarded files that the command changed without approval, and that were put back.
    pub reverted: Vec<String>,
    pub refused_connections: Vec<String>,
    /// The hosts contacted, by name through the proxy and otherwise by address.
    pub hosts: Vec<String>,
    /// Processes that were still running when the command ended, and were stopped.
    pub strays: u32,
    /// Whether such processes go on as a background job instead.
    pub detached: bool,
    /// Of a call to a model.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tokens: Option<Tokens>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tokens {
    pub input: u64,
    pub output: u64,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Ending {
    Exited(u8),
    Signalled(u8),
    TimedOut,
    Halted,
    MemoryLimit,
    ProcessLimit,
    OutputLimit,
    /// The caller carries the action out itself.
    Delegated,
    /// aforge could not start the action or see it through.
    Failed(String),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Output {
    pub bytes: u64,
    pub digest: Digest,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileChanges {
    pub created: u64,
    pub modified: u64,
    pub deleted: u64,
}

impl Output {
    pub fn of_json(value: &serde_json::Value) -> Self {
        let mut hasher = blake3::Hasher::new();
        // Neither a value nor a hasher can fail.
        let _ = serde_json::to_writer(&mut hasher, value);
        Self { bytes: hasher.count(), digest: hasher.finalize().into() }
    }
}

impl std::fmt::Display for FileChanges {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let counts = [(self.created, "created"), (self.modified, "changed"), (self.deleted, "deleted")];
        let parts = counts.iter().filter(|(count, _)| *count > 0).map(|(count, what)| format!("{count} {what}"));
        f.write_str(&parts.collect::<Vec<_>>().join(", "))
    }
}

impl Ending {
    pub const FAILURE_STATUS: u8 = 125;

    pub fn name(&self) -> &'static str {
        self.into()
    }

    /// A command that aforge killed reports SIGKILL, as a shell would show it.
    pub fn exit_status(&self) -> u8 {
        match self {
            Self::Exited(status) => *status,
            Self::Signalled(signal) => signal.saturating_add(128),
            Self::Delegated => 0,
            Self::TimedOut => 124,
            Self::Halted | Self::MemoryLimit | Self::ProcessLimit | Self::OutputLimit => 137,
            Self::Failed(_) => Self::FAILURE_STATUS,
        }
    }
}

impl Outcome {
    pub fn new(ending: Ending) -> Self {
        Self {
            exit: ending.exit_status(),
            ending,
            milliseconds: 0,
            stdout: None,
            stderr: None,
            changes: FileChanges::default(),
            paths: Vec::new(),
            databases: Vec::new(),
            unlike_preview: false,
            reverted: Vec::new(),
            refused_connections: Vec::new(),
            hosts: Vec::new(),
            strays: 0,
            detached: false,
            tokens: None,
        }
    }

    /// Says how many files and which databases changed. The text is empty if nothing did.
    pub fn changes_in_words(&self) -> String {
        let mut parts = vec![self.changes.to_string()];
        parts.retain(|files| !files.is_empty());
        if !self.databases.is_empty() {
            parts.push(format!("the database {}", crate::some_of(&self.databases)));
        }
        parts.join(", and ")
    }
}
