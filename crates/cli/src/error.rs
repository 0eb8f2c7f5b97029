//! The ways in which a command can fail.

use aforge_engine::EngineError;
use aforge_snapshot::SnapshotError;
use aforge_vault::VaultError;

#[derive(Debug, thiserror::Error)]
pub(crate) enum CliError {
    #[error(transparent)]
    Engine(#[from] EngineError),
    #[error(transparent)]
    Vault(#[from] VaultError),
    #[error(transparent)]
    Snapshot(#[from] SnapshotError),
    #[error(transparent)]
    Server(#[from] aforge_server::ApiError),
    #[error(transparent)]
    Tool(#[from] aforge_tools::ToolError),
    #[error(transparent)]
    Agent(#[from] aforge_agent::AgentError),
    #[error(transparent)]
    Plan(#[from] aforge_plans::PlanError),
    #[error(transparent)]
    Fleet(#[from] aforge_fleet::FleetError),
    #[error("could not write: {0}")]
    Output(#[from] std::io::Error),
    #[error("{0}")]
    Other(String),
}

/// A command's exit status, or why it has none.
pub(crate) type Status = Result<u8, CliError>;
