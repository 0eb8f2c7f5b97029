//! Why a call has no answer. A refusal by the judge is an answer.

use aforge_agent::AgentError;
use aforge_core::EncodeError;
use aforge_engine::EngineError;
use aforge_federation::FederationError;
use aforge_fleet::FleetError;
use aforge_plans::PlanError;
use aforge_snapshot::SnapshotError;
use aforge_vault::{TicketError, VaultError};

/// Each variant is a case that a transport reports differently, with a message that says what to do next.
#[derive(Debug, Clone, thiserror::Error)]
pub enum ToolError {
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Unauthorized(String),
    #[error("{0}")]
    Forbidden(String),
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Conflict(String),
    #[error("{0}")]
    Unavailable(String),
    #[error("{0}")]
    Internal(String),
}

impl ToolError {
    /// Returns the error for an argument that must be given.
    pub fn missing(argument: &str) -> Self {
        Self::Invalid(format!("`{argument}` is missing or empty"))
    }
}

impl From<EngineError> for ToolError {
    fn from(error: EngineError) -> Self {
        match error {
            EngineError::Snapshot(error) => error.into(),
            EngineError::Ticket(error) => error.into(),
            EngineError::NoSuchRun(_)
            | EngineError::NoSuchSession(_)
            | EngineError::NoSessionHere
            | EngineError::NothingToUndo => Self::NotFound(error.to_string()),
            EngineError::AmbiguousRun(_) | EngineError::Folder { .. } => Self::Invalid(error.to_string()),
            EngineError::NoSuchJob(_) => Self::Conflict("it is not running as a job of its own".to_owned()),
            EngineError::Vault(error) => error.into(),
            EngineError::HaltUnrecorded(ref cause) | EngineError::StillHalted(ref cause) if matches!(&**cause, EngineError::Vault(cause) if cause.is_passing()) => {
                Self::Unavailable(error.to_string())
            }
            EngineError::Unsent(_) => Self::Conflict(error.to_string()),
            EngineError::Reconfigured(_) => Self::Unavailable(error.to_string()),
            _ => Self::Internal(error.to_string()),
        }
    }
}

impl From<AgentError> for ToolError {
    fn from(error: AgentError) -> Self {
        match error {
            AgentError::Invalid(why) => Self::Invalid(why),
            AgentError::NotFound(why) => Self::NotFound(why),
            AgentError::Forbidden(why) => Self::Forbidden(why),
            AgentError::Unavailable(why) => Self::Unavailable(why),
            AgentError::Engine(error) => error.into(),
            _ => Self::Internal(error.to_string()),
        }
    }
}

impl From<PlanError> for ToolError {
    fn from(error: PlanError) -> Self {
        match error {
            PlanError::Invalid(why) => Self::Invalid(why),
            PlanError::NotFound(why) => Self::NotFound(why),
            PlanError::Conflict(why) => Self::Conflict(why),
            PlanError::Engine(error) => error.into(),
            _ => Self::Internal(error.to_string()),
        }
    }
}

impl From<TicketError> for ToolError {
    fn from(error: TicketError) -> Self {
        match error {
            TicketError::Missing(_) | TicketError::Ambiguous(_) => Self::NotFound(error.to_string()),
            TicketError::Expired { .. }
            | TicketError::Answered { .. }
            | TicketError::SameApprover { .. }
            | TicketError::KeyOfSameUser { .. } => Self::Conflict(error.to_string()),
            TicketError::OwnTicket(_) => Self::Forbidden(error.to_string()),
            TicketError::Vault(error) => error.into(),
        }
    }
}

impl From<SnapshotError> for ToolError {
    fn from(error: SnapshotError) -> Self {
        match error {
            SnapshotError::Missing(_) => Self::NotFound(error.to_string()),
            SnapshotError::Running(_) => Self::Conflict(error.to_string()),
            _ => Self::Internal(error.to_string()),
        }
    }
}

impl From<VaultError> for ToolError {
    fn from(error: VaultError) -> Self {
        match error {
            VaultError::NotAMembers(_) => Self::Forbidden(error.to_string()),
            _ if error.is_passing() => Self::Unavailable(error.to_string()),
            _ => Self::Internal(error.to_string()),
        }
    }
}

impl From<FleetError> for ToolError {
    fn from(error: FleetError) -> Self {
        match error {
            FleetError::Engine(error) => error.into(),
            FleetError::Vault(error) => error.into(),
            FleetError::NoBus | FleetError::Invalid(_) | FleetError::NoWorker(_) => Self::Invalid(error.to_string()),
            FleetError::Bus(_) => Self::Unavailable(error.to_string()),
            FleetError::Lost { .. } | FleetError::Failed { .. } => Self::Conflict(error.to_string()),
        }
    }
}

impl From<FederationError> for ToolError {
    fn from(error: FederationError) -> Self {
        match error {
            FederationError::NotFound(why) => Self::NotFound(why),
            FederationError::Down { .. } | FederationError::Refused(_) => Self::Unavailable(error.to_string()),
            FederationError::Engine(error) => error.into(),
            FederationError::Lost(_) => Self::Internal(error.to_string()),
        }
    }
}

macro_rules! internal {
    ($($error:ty),*) => {$(
        impl From<$error> for ToolError {
            fn from(error: $error) -> Self {
                Self::Internal(error.to_string())
            }
        }
    )*};
}

internal!(
    EncodeError,
    std::io::Error,
    getrandom::Error,
    tokio::sync::oneshot::error::RecvError,
    tokio::task::JoinError
);
