//! Why a plan cannot be taken up. A plan that is held, denied or fails has a record instead.

use aforge_core::EncodeError;
use aforge_engine::EngineError;
use aforge_snapshot::SnapshotError;
use aforge_vault::VaultError;

#[derive(Debug, thiserror::Error)]
pub enum PlanError {
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Conflict(String),
    #[error("{0}")]
    Host(String),
    #[error("the plan's state cannot be kept: {0}; check that the disk has room")]
    Disk(#[from] std::io::Error),
    #[error("a plan's record cannot be read: {0}")]
    Unreadable(#[from] serde_json::Error),
    #[error(transparent)]
    Engine(#[from] EngineError),
    #[error(transparent)]
    Vault(#[from] VaultError),
    #[error(transparent)]
    Snapshot(#[from] SnapshotError),
    #[error(transparent)]
    Encode(#[from] EncodeError),
}
