//! Puts MCP servers and A2A agents behind the gate. Each is an organ, with a task that keeps it connected.
//!
//! Nothing that an organ sends is believed: its replies are bounded, its tools pinned, and its text screened. A request
//! reaches one only through [`Federation::call`], which sends it once.

mod call;
mod client;
mod governing;
mod input;
mod link;
mod login;
mod offers;
mod organ;
mod pins;
mod pool;
mod probe;
mod resources;
mod routing;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use aforge_engine::{Engine, EngineError};
use aforge_judge::ServerSettings;
use futures_util::future::join_all;
use tokio::sync::watch;
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub use crate::call::{Answered, CallControl, Called, FederatedRequest, Progress};
pub use crate::client::{http_client, root_cause};
pub use crate::login::{Login, Registration};
pub use crate::offers::{Offered, Offers};
use crate::organ::FederatedServer;
pub use crate::pins::PinMismatch;
use crate::pool::EnginePool;
pub use crate::probe::{Probe, ServerReport};
pub use crate::routing::{Route, rank};

/// Many clients list the tools only once, so for this long after the start a listing waits for the slowest organ.
const FIRST_LISTING_TIMEOUT: Duration = Duration::from_secs(5);
const LISTING_TIMEOUT: Duration = Duration::from_millis(500);
const CLOSING_TIMEOUT: Duration = Duration::from_secs(4);

#[derive(Debug, thiserror::Error)]
pub enum FederationError {
    #[error("{0}")]
    NotFound(String),
    #[error("{name} is down: {cause}. Nothing was sent, and aforge keeps trying to reach it")]
    Down { name: String, cause: String },
    #[error("{0}")]
    Refused(String),
    #[error(transparent)]
    Engine(#[from] EngineError),
    #[error("a call was lost: {0}")]
    Lost(#[from] tokio::task::JoinError),
}

pub struct Federation {
    organs: Vec<Arc<FederatedServer>>,
    shared: Arc<Shared>,
    started: Instant,
}

/// What every organ's task needs.
struct Shared {
    pool: EnginePool,
    /// Marked whenever what is offered changes.
    changes: watch::Sender<()>,
    closing: CancellationToken,
    /// The work that still owes the vault a receipt.
    work: TaskTracker,
}

impl Federation {
    /// Connects to nothing until [`Self::start`].
    pub fn new(engine: &Engine, cwd: &Path, servers: BTreeMap<String, ServerSettings>) -> Self {
        let (changes, closing, work) = Default::default();
        let shared = Arc::new(Shared { pool: EnginePool::new(engine, cwd), changes, closing, work });
        let organs =
            servers.into_iter().map(|(name, settings)| Arc::new(FederatedServer::new(name, settings))).collect();
        Self { organs, shared, started: Instant::now() }
    }

    /// Discovers every organ at once, in the background.
    pub fn start(&self) {
        for organ in &self.organs {
            self.shared.work.spawn(organ.clone().tend(self.shared.clone()));
        }
    }

    /// Stops the servers that were started, and waits for their receipts.
    pub async fn close(&self) {
        self.shared.closing.cancel();
        self.shared.work.close();
        // A sandbox that is still there ends with this process.
        let _ = timeout(CLOSING_TIMEOUT, self.shared.work.wait()).await;
    }

    pub fn changes(&self) -> watch::Receiver<()> {
        self.shared.changes.subscribe()
    }

    /// What each organ offered when it was last heard from.
    pub async fn known_offers(&self) -> Vec<Arc<Offers>> {
        self.discover(FIRST_LISTING_TIMEOUT.saturating_sub(self.started.elapsed())).await;
        self.organs.iter().map(|organ| organ.state().offers.clone()).collect()
    }

    /// Asks every organ again, and waits only briefly for a slow one.
    pub async fn fresh_offers(&self) -> Vec<Arc<Offers>> {
        let started = self.organs.iter().filter(|organ| !organ.state().is_starting());
        join_all(started.map(|organ| timeout(LISTING_TIMEOUT, organ.look_again()))).await;
        self.known_offers().await
    }

    /// Waits until every organ is up or has failed once, or for `patience`.
    pub async fn discover(&self, timeout: Duration) {
        join_all(self.organs.iter().map(|organ| tokio::time::timeout(timeout, organ.settled()))).await;
    }

    /// The organ's name as the settings have it, from that name in any case.
    pub fn organ_named(&self, name: &str) -> Result<String, FederationError> {
        let found = self.organ(name).or(self.organs.iter().find(|organ| organ.name.eq_ignore_ascii_case(name.trim())));
        let unknown =
            || FederationError::NotFound(format!("there is no server {name:.100}; `aforge federation` lists them"));
        found.map(|organ| organ.name.clone()).ok_or_else(unknown)
    }

    fn organ(&self, name: &str) -> Option<&Arc<FederatedServer>> {
        self.organs.iter().find(|organ| organ.name == name)
    }
}
