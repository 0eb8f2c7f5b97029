//! What a held action would really do, as far as that could be found out without doing it.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::Digest;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Preview {
    /// What was found, or why nothing could be.
    pub summary: String,
    pub files: Vec<FilePreview>,
    /// Those that a push would erase.
    pub commits: Vec<String>,
    /// Of an agent's own tool.
    pub arguments: Option<String>,
    /// The paths outside the project that the approved run's snapshot takes in.
    pub outside: Vec<PathBuf>,
    /// The paths that `state` covers.
    pub watched: Vec<PathBuf>,
    /// An approval counts only while this is as it was.
    pub state: Option<Digest>,
    /// Of what the throw-away run left outside the project.
    pub result: Option<Digest>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct FilePreview {
    pub path: String,
    pub change: String,
    /// A unified diff, with secrets masked.
    pub diff: String,
}

impl Preview {
    pub fn none(cause: impl std::fmt::Display) -> Self {
        Self { summary: format!("none: {cause}"), ..Self::default() }
    }

    pub fn is_none(&self) -> bool {
        self.summary.is_empty() || self.summary.starts_with("none:")
    }
}
