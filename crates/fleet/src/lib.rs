//! Workers that take orders from NATS JetStream, and telemetry.
//!
//! NATS only carries things. An order counts because the ledger has it, and what a worker did is read from the ledger.

mod bus;
mod queue;
mod sending;
mod telemetry;
mod worker;

use aforge_engine::EngineError;
use aforge_vault::VaultError;

pub use self::bus::Bus;
pub use self::sending::{Done, SendControl, Sent, send};
pub use self::telemetry::Telemetry;
pub use self::worker::Worker;

#[derive(Debug, thiserror::Error)]
pub enum FleetError {
    #[error("workers are reached through NATS; set AFORGE_NATS_URL, such as nats://localhost:4222")]
    NoBus,
    #[error("{0}")]
    Invalid(String),
    #[error("NATS cannot be used ({0}); check AFORGE_NATS_URL, and that JetStream is on")]
    Bus(String),
    #[error("no worker has had the label {0}; start one with `aforge worker --label {0}`")]
    NoWorker(String),
    #[error("{worker} took it as run {run} and fell silent, so it may have taken effect; it is not run again")]
    Lost { worker: String, run: String },
    #[error("{worker} could not see it through: {cause}")]
    Failed { worker: String, cause: String },
    #[error(transparent)]
    Engine(#[from] EngineError),
    #[error(transparent)]
    Vault(#[from] VaultError),
}

impl FleetError {
    fn bus(cause: impl ToString) -> Self {
        Self::Bus(cause.to_string())
    }
}
