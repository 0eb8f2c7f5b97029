//! What a grant lets an action do. The sandbox gives nothing that is not listed here.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use strum::Display;

use crate::{Effect, EffectKind, Place};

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
    /// Empty means no network.
    pub hosts: Vec<String>,
    /// Secret variables that stay in the environment.
    pub variables: Vec<String>,
    /// Whether this machine's processes and sockets are visible.
    pub observe: bool,
    /// Whether every program in the command is one whose effects are known.
    pub transparent: bool,
    /// Runs with no sandbox: there is none, or a person approved what no sandbox can give.
    pub uncontained: bool,
    pub limits: Limits,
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
            EffectKind::Restore => Self::Write,
            kind if kind.is_outward() => Self::Outward,
            kind if kind.is_opaque() || (kind.changes_files() && effect.place != Place::Scratch) => Self::Write,
            _ => Self::Read,
        };
        effects.iter().map(needed).max().unwrap_or(Self::Read)
    }
}
