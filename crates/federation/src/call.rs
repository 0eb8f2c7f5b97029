//! What a caller may ask of the federation and gets back, and which organ a request is for.

use std::sync::Arc;
use std::time::Duration;

use aforge_core::{FileChanges, Ruling};
use aforge_engine::{Evaluation, Principal, Refusal};
use rmcp::model::ServerResult;
use serde_json::Value;
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::governing::Addressed;
use crate::organ::FederatedServer;
use crate::{Federation, FederationError};

/// For an organ that is starting, or that has said that its tools have changed.
const SETTLING_TIMEOUT: Duration = Duration::from_secs(30);

pub enum FederatedRequest {
    Tool { name: String, arguments: Value },
    Prompt { name: String, arguments: Value },
    Resource { uri: String },
}

#[derive(Clone, Default)]
pub struct CallControl {
    pub progress: Option<mpsc::Sender<Progress>>,
    pub cancellation: CancellationToken,
    /// If the call is a step of a plan, this is the run that began the plan.
    pub plan: Option<String>,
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
    /// What the caller should hear besides.
    pub notices: Vec<String>,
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
    pub async fn call(
        &self,
        request: FederatedRequest,
        principal: Principal,
        control: CallControl,
    ) -> Result<Called, FederationError> {
        let ((organ, name), shared) = (self.organ_for(&request)?, self.shared.clone());
        let work = async move {
            let _place = organ.calls.try_acquire().map_err(|_| {
                FederationError::Refused(format!("{} already has 64 calls under way; wait for one to end", organ.name))
            })?;
            addressed(&organ, request, name).await?.govern(&organ, &shared, principal, control).await
        };
        self.shared.work.spawn(work).await?
    }

    /// How the call would be judged. Nothing is sent or recorded.
    pub async fn evaluate(
        &self,
        request: FederatedRequest,
        principal: Principal,
    ) -> Result<Evaluation, FederationError> {
        let (organ, name) = self.organ_for(&request)?;
        let addressed = addressed(&organ, request, name).await?;
        self.shared.pool.work(|handle| addressed.evaluate(handle, principal)).await
    }

    fn organ_for(&self, request: &FederatedRequest) -> Result<(Arc<FederatedServer>, String), FederationError> {
        let found = match request {
            FederatedRequest::Tool { name, .. } => self.organ_of_tool(name).map(|organ| (organ, name.as_str())),
            FederatedRequest::Prompt { name, .. } => {
                name.split_once("__").and_then(|(organ, _)| Some((self.organ(organ)?, name.as_str())))
            }
            FederatedRequest::Resource { uri } => self.organ_of_resource(uri),
        };
        found.map(|(organ, name)| (organ.clone(), name.to_owned())).ok_or_else(|| request.unknown())
    }
}

impl FederatedRequest {
    fn unknown(&self) -> FederationError {
        let (what, name) = match self {
            Self::Tool { name, .. } => ("tool", name),
            Self::Prompt { name, .. } => ("prompt", name),
            Self::Resource { uri } => ("resource", uri),
        };
        FederationError::NotFound(format!("there is no {what} {name:.200}; list the {what}s to see them"))
    }
}

async fn addressed(
    organ: &FederatedServer,
    request: FederatedRequest,
    name: String,
) -> Result<Addressed, FederationError> {
    let down = |cause: &str| FederationError::Down { name: organ.name.clone(), cause: cause.to_owned() };
    organ.look_if_stale().await;
    let is_settled = timeout(SETTLING_TIMEOUT, organ.settled()).await.is_ok();
    let (state, unknown) = (organ.state(), request.unknown());
    let link = state.link.clone().filter(|_| is_settled).ok_or_else(|| down("it has not yet listed its tools"))?;
    Addressed::new(request, name, state, link.map_err(|cause| down(&cause))?).ok_or(unknown)
}
