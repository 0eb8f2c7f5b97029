//! What a caller may ask of the federation and gets back, and which organ a request is for.

use std::sync::Arc;
use std::time::Duration;

use aforge_core::{Actor, Band, Evidence, FileChanges, Ruling, SessionState};
use aforge_engine::{Evaluation, Refusal};
use aforge_judge::Content;
use rmcp::model::ServerResult;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::governing::Addressed;
use crate::organ::FederatedServer;
use crate::{Federation, FederationError};

/// For an organ that is starting, or that has said that its tools have changed.
const SETTLING_TIMEOUT: Duration = Duration::from_secs(30);

pub enum Request {
    Tool { name: String, arguments: Value },
    Prompt { name: String, arguments: Value },
    Resource { uri: String },
}

pub struct Asker {
    pub actor: Actor,
    pub session: Option<String>,
    pub evidence: Evidence,
    /// How many agents have handed this work on.
    pub hops: u32,
}

/// Goes with work that is handed to an agent. An aforge that gets it gives the work no more than this.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Authority {
    pub band: Option<Band>,
    pub hops: u32,
    pub is_injected: bool,
    pub has_private: bool,
    pub has_untrusted: bool,
}

#[derive(Clone, Default)]
pub struct CallControl {
    pub progress: Option<mpsc::Sender<Progress>>,
    pub cancellation: CancellationToken,
}

pub struct Progress {
    pub done: f64,
    pub total: Option<f64>,
    pub message: Option<String>,
}

pub enum Called {
    Refused(Box<Refusal>),
    Answered(Box<Answered>),
}

pub struct Answered {
    pub run: String,
    pub organ: String,
    pub ruling: Ruling,
    /// The server's own result, or in words why there is none.
    pub reply: Result<ServerResult, String>,
    pub changes: FileChanges,
    pub injection_signs: Vec<&'static str>,
    pub gives: Vec<Content>,
    /// What the caller should hear besides.
    pub notices: Vec<String>,
}

impl Authority {
    pub(crate) fn passed_on(asker: &Asker) -> Self {
        let conduct = &asker.evidence.conduct;
        Self {
            band: asker.evidence.band,
            hops: asker.hops.saturating_add(1),
            is_injected: conduct.injected_by.is_some(),
            has_private: !conduct.private_from.is_empty(),
            has_untrusted: conduct.untrusted_from.is_some(),
        }
    }

    pub fn tighten(&self, conduct: &mut SessionState) {
        let source = |is_so: bool| is_so.then(|| "the session of the agent that sent this".to_owned());
        conduct.injected_by = conduct.injected_by.take().or(source(self.is_injected));
        conduct.untrusted_from = conduct.untrusted_from.take().or(source(self.has_untrusted));
        conduct.private_from.extend(source(self.has_private));
    }
}

impl Federation {
    /// Whether a name is an organ's to answer. A tool's own name will do while only one organ has it.
    pub fn has_tool(&self, name: &str) -> bool {
        self.organ_of_tool(name).is_some()
    }

    fn organ_of_tool(&self, name: &str) -> Option<&Arc<FederatedServer>> {
        name.split_once("__").and_then(|(organ, _)| self.organ(organ)).or_else(|| {
            let mut having = self
                .organs
                .iter()
                .filter(|organ| organ.state().offers.tools.iter().any(|tool| tool.current.name == name));
            having.next().filter(|_| having.next().is_none())
        })
    }

    /// The call goes on to its receipt even if this future is dropped.
    pub async fn call(&self, request: Request, asker: Asker, control: CallControl) -> Result<Called, FederationError> {
        let ((organ, name), shared) = (self.organ_for(&request)?, self.shared.clone());
        let work = async move {
            let _place = organ.calls.try_acquire().map_err(|_| {
                FederationError::Refused(format!("{} already has 64 calls under way; wait for one to end", organ.name))
            })?;
            addressed(&organ, request, name).await?.govern(&organ, &shared, asker, control).await
        };
        self.shared.work.spawn(work).await?
    }

    /// How the call would be judged. Nothing is sent or recorded.
    pub async fn evaluate(&self, request: Request, asker: Asker) -> Result<Evaluation, FederationError> {
        let (organ, name) = self.organ_for(&request)?;
        let addressed = addressed(&organ, request, name).await?;
        self.shared.pool.work(|handle| addressed.evaluate(handle, asker)).await
    }

    fn organ_for(&self, request: &Request) -> Result<(Arc<FederatedServer>, String), FederationError> {
        let found = match request {
            Request::Tool { name, .. } => self.organ_of_tool(name).map(|organ| (organ, name.as_str())),
            Request::Prompt { name, .. } => {
                name.split_once("__").and_then(|(organ, _)| Some((self.organ(organ)?, name.as_str())))
            }
            Request::Resource { uri } => self.organ_of_resource(uri),
        };
        found.map(|(organ, name)| (organ.clone(), name.to_owned())).ok_or_else(|| request.unknown())
    }
}

impl Request {
    fn unknown(&self) -> FederationError {
        let (what, name) = match self {
            Self::Tool { name, .. } => ("tool", name),
            Self::Prompt { name, .. } => ("prompt", name),
            Self::Resource { uri } => ("resource", uri),
        };
        FederationError::NotFound(format!("there is no {what} {name:.200}; list the {what}s to see them"))
    }
}

async fn addressed(organ: &FederatedServer, request: Request, name: String) -> Result<Addressed, FederationError> {
    let down = |cause: &str| FederationError::Down { name: organ.name.clone(), cause: cause.to_owned() };
    organ.look_if_stale().await;
    let is_settled = timeout(SETTLING_TIMEOUT, organ.settled()).await.is_ok();
    let (state, unknown) = (organ.state(), request.unknown());
    let link = state.link.clone().filter(|_| is_settled).ok_or_else(|| down("it has not yet listed its tools"))?;
    Addressed::new(request, name, state, link.map_err(|cause| down(&cause))?).ok_or(unknown)
}
