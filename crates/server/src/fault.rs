//! Why a call has no answer. A refusal by the judge is an answer.

use aforge_agent::AgentError;
use aforge_core::EncodeError;
use aforge_fleet::FleetError;
use aforge_forge::{ForgeError, SnapshotError, TicketError, VaultError};
use aforge_plans::PlanError;

#[derive(Debug, Clone, thiserror::Error)]
pub enum Fault {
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
    #[error("the request is over the limit of 4 MiB, or did not arrive whole within 30 seconds")]
    TooLarge,
    #[error("too many requests; wait a second, or raise --rate")]
    TooFast,
    #[error("{0}")]
    Unavailable(String),
    #[error("{0}")]
    Internal(String),
}

impl Fault {
    /// The HTTP status, and the error's type.
    pub(crate) fn class(&self) -> (u16, &'static str) {
        match self {
            Self::Invalid(_) => (400, "invalid_request"),
            Self::Unauthorized(_) => (401, "unauthorized"),
            Self::Forbidden(_) => (403, "forbidden"),
            Self::NotFound(_) => (404, "not_found"),
            Self::Conflict(_) => (409, "conflict"),
            Self::TooLarge => (413, "too_large"),
            Self::TooFast => (429, "rate_limited"),
            Self::Unavailable(_) => (503, "unavailable"),
            Self::Internal(_) => (500, "internal_error"),
        }
    }

    pub(crate) fn missing(argument: &str) -> Self {
        Self::Invalid(format!("`{argument}` is missing or empty"))
    }
}

impl From<ForgeError> for Fault {
    fn from(error: ForgeError) -> Self {
        match error {
            ForgeError::Snapshot(error) => error.into(),
            ForgeError::Ticket(error) => error.into(),
            ForgeError::NoSuchRun(_) | ForgeError::NothingToUndo => Self::NotFound(error.to_string()),
            ForgeError::AmbiguousRun(_) | ForgeError::Folder { .. } => Self::Invalid(error.to_string()),
            ForgeError::NoSuchJob(_) => Self::Conflict("it is not running as a job of its own".to_owned()),
            ForgeError::Vault(error) => error.into(),
            ForgeError::HaltUnrecorded(ref cause) | ForgeError::StillHalted(ref cause) if matches!(&**cause, ForgeError::Vault(cause) if cause.is_passing()) => {
                Self::Unavailable(error.to_string())
            }
            ForgeError::Reconfigured(_) => Self::Unavailable(error.to_string()),
            _ => Self::Internal(error.to_string()),
        }
    }
}

impl From<AgentError> for Fault {
    fn from(error: AgentError) -> Self {
        match error {
            AgentError::Invalid(why) => Self::Invalid(why),
            AgentError::NotFound(why) => Self::NotFound(why),
            AgentError::Forbidden(why) => Self::Forbidden(why),
            AgentError::Unavailable(why) => Self::Unavailable(why),
            AgentError::Forge(error) => error.into(),
            _ => Self::Internal(error.to_string()),
        }
    }
}

impl From<PlanError> for Fault {
    fn from(error: PlanError) -> Self {
        match error {
            PlanError::Invalid(why) => Self::Invalid(why),
            PlanError::NotFound(why) => Self::NotFound(why),
            PlanError::Conflict(why) => Self::Conflict(why),
            PlanError::Forge(error) => error.into(),
            _ => Self::Internal(error.to_string()),
        }
    }
}

impl From<TicketError> for Fault {
    fn from(error: TicketError) -> Self {
        match error {
            TicketError::Missing(_) | TicketError::Ambiguous(_) => Self::NotFound(error.to_string()),
            TicketError::Expired { .. } | TicketError::Answered { .. } | TicketError::SameApprover { .. } => {
                Self::Conflict(error.to_string())
            }
            TicketError::OwnTicket(_) => Self::Forbidden(error.to_string()),
            TicketError::Vault(error) => error.into(),
        }
    }
}

impl From<SnapshotError> for Fault {
    fn from(error: SnapshotError) -> Self {
        match error {
            SnapshotError::Missing(_) => Self::NotFound(error.to_string()),
            SnapshotError::Running(_) => Self::Conflict(error.to_string()),
            _ => Self::Internal(error.to_string()),
        }
    }
}

impl From<VaultError> for Fault {
    fn from(error: VaultError) -> Self {
        match error {
            VaultError::NotAMembers(_) => Self::Forbidden(error.to_string()),
            _ if error.is_passing() => Self::Unavailable(error.to_string()),
            _ => Self::Internal(error.to_string()),
        }
    }
}

impl From<FleetError> for Fault {
    fn from(error: FleetError) -> Self {
        match error {
            FleetError::Forge(error) => error.into(),
            FleetError::Vault(error) => error.into(),
            FleetError::NoBus | FleetError::Invalid(_) | FleetError::NoWorker(_) => Self::Invalid(error.to_string()),
            FleetError::Bus(_) => Self::Unavailable(error.to_string()),
            FleetError::Lost { .. } | FleetError::Failed { .. } => Self::Conflict(error.to_string()),
        }
    }
}

macro_rules! internal {
    ($($error:ty),*) => {$(
        impl From<$error> for Fault {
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
