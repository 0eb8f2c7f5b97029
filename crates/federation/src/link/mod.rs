//! A live connection to one organ. It ends for good at the first sign of trouble, and nothing is ever sent twice.

mod advice;
mod agent;
mod bounds;
mod http;
mod mcp;
mod stdio;

use std::sync::atomic::{AtomicU16, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use aforge_core::{Callee, Ending, Reach, mask_secrets};
use aforge_engine::{DelegatedScope, Engine, Running, secrets_of};
use aforge_inspect::injection_signs;
use aforge_judge::{Endpoint, ServerSettings};
use rmcp::model::{Prompt, Resource, ResourceTemplate, ServerResult, Tool};
use serde_json::{Map, Value};
use tokio::sync::watch;
use tokio::time::sleep;

use self::agent::Agent;
use self::http::Web;
use self::mcp::{Opening, Session};
use crate::organ::RefreshSignal;
use crate::{CallControl, Login, Shared, input};

const HALT_POLL: Duration = Duration::from_millis(200);
const MAX_CAUSE_LEN: usize = 400;

#[derive(Clone, Default, PartialEq)]
pub(crate) struct Listing {
    pub tools: Vec<Tool>,
    pub prompts: Vec<Prompt>,
    pub resources: Vec<Resource>,
    pub templates: Vec<ResourceTemplate>,
}

#[derive(Clone, Copy)]
pub(crate) enum Method {
    Tool,
    Prompt,
    Resource,
}

pub(crate) struct Outgoing {
    pub method: Method,
    pub name: String,
    pub arguments: Map<String, Value>,
    pub authority: DelegatedScope,
    pub timeout: Duration,
}

/// Each is worded to follow the organ's name.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Failure {
    #[error("answered with an error: {0}")]
    Refused(String),
    #[error("gave no result: {0}. The call is not repeated, since it may have had an effect")]
    Broken(String),
    #[error("gave no result in {} seconds, and was told to stop. The call may have had an effect; `timeout_seconds` sets the limit", .0.as_secs())]
    TimedOut(Duration),
    #[error("was told to stop, since the call was cancelled")]
    Cancelled,
    #[error("was told to stop, since aforge is halted")]
    Halted,
}

/// Why a link has ended, once it has. The first cause stands.
#[derive(Clone, Default)]
struct Fate {
    cause: watch::Sender<Option<String>>,
    http_status: Arc<AtomicU16>,
    /// Those that the organ was given.
    secrets: Arc<Mutex<Vec<String>>>,
}

pub(crate) struct Link {
    pub callee: Callee,
    pub is_signed_in: bool,
    peer: Peer,
    fate: Fate,
    process: Option<stdio::Process>,
}

enum Peer {
    Mcp(Session),
    Agent(Agent),
}

impl Failure {
    pub(crate) fn ending(&self) -> Ending {
        match self {
            Self::Refused(_) => Ending::Exited(1),
            Self::Broken(cause) => Ending::Failed(cause.clone()),
            Self::TimedOut(_) => Ending::TimedOut,
            Self::Cancelled => Ending::Signalled(15),
            Self::Halted => Ending::Halted,
        }
    }
}

impl Fate {
    /// Returns the cause that stands.
    fn end(&self, cause: &str) -> String {
        self.cause
            .send_if_modified(|known| known.is_none() && known.replace(fit_to_show(&self.redacted(cause))).is_none());
        self.cause.borrow().clone().unwrap_or_default()
    }

    fn secrets(&self) -> MutexGuard<'_, Vec<String>> {
        self.secrets.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn redacted(&self, text: &str) -> String {
        self.secrets().iter().fold(text.to_owned(), |text, secret| text.replace(secret, input::MASK))
    }

    async fn ended(&self) -> String {
        self.cause.subscribe().wait_for(Option::is_some).await.ok().and_then(|cause| cause.clone()).unwrap_or_default()
    }

    /// A cause that is already known says more than the error that it leads to.
    async fn or<T>(&self, work: impl Future<Output = Result<T, String>>) -> Result<T, String> {
        tokio::select! {
            biased;
            cause = self.ended() => Err(cause),
            result = work => result.map_err(|cause| self.end(&cause)),
        }
    }
}

/// A cause may quote the server, and goes to a model, a terminal and the vault.
fn fit_to_show(cause: &str) -> String {
    let words = mask_secrets(&input::masked(cause, false)).split_whitespace().collect::<Vec<_>>().join(" ");
    let short: String = words.chars().take(MAX_CAUSE_LEN).collect();
    if injection_signs(&short).is_empty() {
        short
    } else {
        "it failed, with words that seem to give a model orders".to_owned()
    }
}

impl Link {
    /// Some older servers on stdio die of any opening but `initialize`. Over HTTP none does, and the newer way is quicker.
    pub(crate) async fn open(
        name: &str,
        settings: &Arc<ServerSettings>,
        shared: &Arc<Shared>,
        refresh: RefreshSignal,
    ) -> Result<Self, String> {
        let [first, second] = match settings.endpoint {
            Endpoint::Command(_) => [Opening::Initialize, Opening::Discover],
            _ => [Opening::Discover, Opening::Initialize],
        };
        match Self::open_by(first, name, settings, shared, refresh.clone()).await {
            Err((_, true)) => Self::open_by(second, name, settings, shared, refresh).await,
            opened => opened,
        }
        .map_err(|(cause, _)| cause)
    }

    /// An error also says whether the server answered, and refused this way of opening.
    async fn open_by(
        opening: Opening,
        name: &str,
        settings: &Arc<ServerSettings>,
        shared: &Arc<Shared>,
        refresh: RefreshSignal,
    ) -> Result<Self, (String, bool)> {
        let (fate, plainly) =
            (Fate { secrets: Mutex::new(secrets_of(settings)).into(), ..Fate::default() }, |cause: String| {
                (cause, false)
            });
        let at = |web: &Web| Callee {
            reach: if web.is_here() { Reach::Machine } else { Reach::Remote },
            ..Callee::default()
        };
        let (mut process, mut is_signed_in) = (None, false);
        let (peer, callee) = match &settings.endpoint {
            Endpoint::Agent(url) => {
                let web = Web::new(url, settings, &fate).map_err(plainly)?;
                let callee = Callee { is_agent: true, ..at(&web) };
                (Peer::Agent(Agent::new(web)), callee)
            }
            Endpoint::Mcp(url) => {
                let mut web = Web::new(url, settings, &fate).map_err(plainly)?;
                let login = Login::of(&shared.pool.engine, settings).map_err(plainly)?;
                if login.exists() {
                    (web.login, is_signed_in) = (Some(login.resume().await.map_err(plainly)?.into()), true);
                }
                let callee = at(&web);
                (Peer::Mcp(Session::open(web.into_transport(), opening, &fate, refresh).await?), callee)
            }
            Endpoint::Command(argv) => {
                let (started, lines) =
                    stdio::Process::start(name, argv, settings, shared, &fate).await.map_err(plainly)?;
                let advised = |(cause, was_refused): (String, bool)| match advice::for_error(
                    name,
                    &cause,
                    &started.launch.request.action().asks.write,
                ) {
                    Some(advice) => (format!("{cause} {advice}"), was_refused),
                    None => (cause, was_refused),
                };
                let session = Session::open(lines, opening, &fate, refresh).await.map_err(advised)?;
                let callee =
                    started.connection.granted.get().map(|granted| started.launch.callee(granted)).unwrap_or_default();
                process = Some(started);
                (Peer::Mcp(session), callee)
            }
        };
        Ok(Self { callee, is_signed_in, peer, fate, process })
    }

    /// `known` is what was last listed, of which only what may have changed is asked for again.
    pub(crate) async fn list(&self, known: Option<&Listing>) -> Result<Listing, String> {
        tokio::select! {
            biased;
            cause = self.ended() => Err(cause),
            listing = async {
                match &self.peer {
                    Peer::Mcp(session) => session.list(known).await,
                    Peer::Agent(agent) => agent.list().await,
                }
            } => listing,
        }
    }

    /// Takes the open call, so that only what has passed the gate can be sent.
    pub(crate) async fn send(
        &self,
        open: &mut Running,
        outgoing: Outgoing,
        control: CallControl,
        engine: &Engine,
    ) -> Result<ServerResult, Failure> {
        let _temporary_grant =
            self.process.as_ref().map(|process| process.connection.temporary_hosts.lend(open.network()));
        let timeout = outgoing.timeout;
        let halted = async {
            while {
                sleep(HALT_POLL).await;
                !engine.was_seen_halted()
            } {}
        };
        let stopped = async {
            tokio::select! {
                biased;
                () = control.cancellation.cancelled() => Failure::Cancelled,
                () = halted => Failure::Halted,
                cause = self.fate.ended() => Failure::Broken(cause),
                () = sleep(timeout) => Failure::TimedOut(timeout),
            }
        };
        let progress = control.progress.as_ref();
        let reply = match &self.peer {
            _ if control.cancellation.is_cancelled() => Err(Failure::Cancelled),
            Peer::Mcp(session) => session.send(outgoing, progress, stopped).await,
            Peer::Agent(agent) => agent.send(outgoing, progress, stopped).await,
        };
        reply.map_err(|failure| match failure {
            Failure::Broken(cause) => Failure::Broken(
                self.fate.cause.borrow().clone().unwrap_or_else(|| fit_to_show(&self.fate.redacted(&cause))),
            ),
            Failure::Refused(cause) => Failure::Refused(self.fate.redacted(&cause)),
            other => other,
        })
    }

    /// Takes out of a result the secrets that the organ was given. Says whether there were any.
    pub(crate) fn redact(&self, result: &mut Value) -> bool {
        let mut has_any = false;
        input::each_text("", result, &mut |_, text| {
            if self.fate.secrets().iter().any(|secret| text.contains(secret)) {
                (*text, has_any) = (self.fate.redacted(text), true);
            }
        });
        has_any
    }

    /// For an error that the sandbox may have caused.
    pub(crate) fn advice(&self, organ: &str, error: &str) -> Option<String> {
        advice::for_error(organ, error, &self.writes()).filter(|_| self.process.is_some())
    }

    /// Returns the cause that stands.
    pub(crate) fn end(&self, cause: &str) -> String {
        self.fate.end(cause)
    }

    pub(crate) async fn ended(&self) -> String {
        self.fate.ended().await
    }

    pub(crate) fn writes(&self) -> Vec<String> {
        self.process.iter().flat_map(|process| process.launch.request.action().asks.write.clone()).collect()
    }

    pub(crate) fn http_status(&self) -> Option<u16> {
        Some(self.fate.http_status.load(Ordering::Relaxed)).filter(|status| *status > 0)
    }

    pub(crate) fn identity(&self) -> Value {
        let (name, version) = match &self.peer {
            Peer::Mcp(session) => session.identity(),
            Peer::Agent(agent) => agent.identity(),
        }
        .unwrap_or_default();
        serde_json::json!({"name": fit_to_show(&name), "version": fit_to_show(&version)})
    }
}
