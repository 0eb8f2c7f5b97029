//! Finds a model that will answer: the cheapest capable one, or the one named, and then its fallbacks.

mod capacity;
mod endpoint;
mod failures;
mod frames;
mod ollama;
mod routing;
mod sending;
mod wire;

use aforge_engine::{Engine, Principal, ProjectContext, Refusal};
use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use self::capacity::Capacity;
use self::routing::Candidate;
pub use self::routing::Choice;
use self::sending::Sending;
use crate::{AgentError, AgentEvent, Budget, Message, Observer, ToolSpec};

const MAX_REPLY_LEN: usize = 8 << 20;
/// The seconds between tries. Only a busy model with no fallback gets more than the first two.
const RETRY_WAITS: [u64; 7] = [1, 2, 4, 8, 15, 30, 60];
const USUAL_RETRIES: usize = 2;
/// The longest wait for a model while another could answer, and while none could.
const SHORT_WAIT: Duration = Duration::from_secs(10);
const LONG_WAIT: Duration = Duration::from_secs(120);
/// For this long after it has failed, a model is tried last.
const FAILURE_COOLDOWN: Duration = Duration::from_secs(30);

pub struct Models {
    engine: Engine,
    choice: Choice,
    runtime: Handle,
    clients: Mutex<HashMap<reqwest::Url, reqwest::Client>>,
    capacities: Mutex<HashMap<String, Capacity>>,
    cooldowns: Mutex<HashMap<String, Cooldown>>,
}

#[derive(Clone, Copy)]
struct Cooldown {
    until: Instant,
    /// Whether its provider asked for it, so that it must be waited out.
    is_demanded: bool,
}

#[derive(Clone, Copy)]
pub struct ModelRequest<'a> {
    pub principal: &'a Principal,
    pub system: &'a str,
    pub messages: &'a [Message],
    /// Whether the caller wants [`Stop::TooLong`] for messages that do not fit. Otherwise the next model is tried.
    pub can_shrink: bool,
    pub tools: &'a [ToolSpec],
    /// In place of the person's choice. It gets no default card.
    pub model: Option<&'a str>,
    pub budget: &'a Budget,
    pub stop: &'a CancellationToken,
    pub observer: &'a dyn Observer,
    pub worker: usize,
}

pub struct Reply {
    pub model: String,
    pub message: Message,
    /// Whether it ran into the model's own limit on output.
    pub is_cut: bool,
}

/// Why there is no reply.
#[derive(Debug, thiserror::Error)]
pub enum Stop {
    #[error("{}", .0.ruling.reason)]
    Refused(Box<Refusal>),
    #[error("the check after the call withheld it: {0}")]
    Withheld(String),
    #[error("the model declined to answer ({0}); ask in other words, or ask another model")]
    Declined(String),
    #[error(
        "the model has room for only about {room} tokens of conversation; start a new one, or use a larger context"
    )]
    TooLong { room: u64 },
    /// The request is too long for every model, and cannot be made shorter.
    #[error("{0}")]
    Overflow(String),
    #[error("{0}")]
    OverBudget(String),
    #[error("it was interrupted")]
    Interrupted,
    #[error("aforge is halted, and nothing runs until a person runs `aforge resume`")]
    Halted,
    #[error(transparent)]
    Failed(#[from] AgentError),
}

/// Why one model gave no reply.
#[derive(Debug, thiserror::Error)]
enum ModelError {
    #[error("{cause}")]
    Transient { cause: String, after: Option<Duration> },
    #[error("{0}")]
    Busy(String),
    #[error("{0}; shorten the request, start a new conversation, or use a model with a larger context")]
    Overflow(String),
    #[error("{0}")]
    Down(String),
    #[error("{0}")]
    Unusable(String),
    #[error("{0}")]
    OverBudget(String),
    #[error("its card marks it as degraded")]
    Degraded(Box<Refusal>),
    /// No other model would fare better.
    #[error(transparent)]
    Stop(Stop),
}

impl ModelError {
    fn passing(cause: String) -> Self {
        Self::Transient { cause, after: None }
    }
}

impl From<AgentError> for ModelError {
    fn from(error: AgentError) -> Self {
        Self::Stop(error.into())
    }
}

impl ModelRequest<'_> {
    fn tell(&self, news: AgentEvent<'_>) {
        self.observer.on_event(self.worker, news);
    }

    /// Every request that no model has yet answered, so that none gets past the judge in a later call.
    fn said(&self) -> Option<String> {
        crate::prompt::requests_in(self.messages)
    }
}

impl Models {
    /// `forge` must be the one that [`Choice::register`] returned.
    pub fn new(engine: &Engine, choice: Choice, runtime: Handle) -> Self {
        let (clients, capacities, cooldowns) = Default::default();
        Self { engine: engine.clone(), choice, runtime, clients, capacities, cooldowns }
    }

    pub fn ask(&self, context: &ProjectContext, question: &ModelRequest<'_>) -> Result<Reply, Stop> {
        let mut candidates = self.candidates(context, Some(question))?;
        candidates.sort_by_key(|candidate| self.cooldown_of(&candidate.name).is_some());
        let (mut causes, mut is_all_over_budget, mut left) = (Vec::new(), true, candidates.iter().peekable());
        let mut is_all_overflow = true;
        while let Some(candidate) = left.next() {
            let model_error = match self.persist(context, question, candidate, left.peek().is_some()) {
                Ok(reply) => return Ok(reply),
                Err(ModelError::Stop(stop)) => return Err(stop),
                Err(ModelError::Degraded(refusal)) if candidates.len() == 1 => return Err(Stop::Refused(refusal)),
                Err(model_error) => model_error,
            };
            let (name, host) = (&candidate.name, candidate.endpoint.as_ref().map(|endpoint| endpoint.host.as_str()));
            let cause = format!("{name}{}: {model_error}", host.map(|host| format!(" at {host}")).unwrap_or_default());
            left.peek().inspect(|next| question.tell(AgentEvent::Notice(format!("{cause}; {} takes over", next.name))));
            is_all_over_budget &= matches!(model_error, ModelError::OverBudget(_));
            is_all_overflow &= matches!(model_error, ModelError::Overflow(_));
            causes.push(cause);
        }
        let causes = causes.join("; ");
        Err(if is_all_over_budget {
            Stop::OverBudget(causes)
        } else if is_all_overflow {
            Stop::Overflow(causes)
        } else {
            AgentError::Unavailable(format!("no model answered: {causes}")).into()
        })
    }

    fn persist(
        &self,
        context: &ProjectContext,
        question: &ModelRequest<'_>,
        Candidate { name, card, endpoint }: &Candidate,
        has_fallback: bool,
    ) -> Result<Reply, ModelError> {
        let endpoint = endpoint.as_ref().map_err(|why| ModelError::Unusable(why.clone()))?;
        let (mut retries, longest) =
            (RETRY_WAITS.into_iter().enumerate(), if has_fallback { SHORT_WAIT } else { LONG_WAIT });
        if let Some(rest) = self.cooldown_of(name).filter(|rest| rest.is_demanded) {
            let wait = rest.until.saturating_duration_since(Instant::now());
            if wait > longest {
                return Err(ModelError::Unusable(format!("it takes no call for {} more seconds", wait.as_secs())));
            }
            self.pause(question, wait, &format!("{name} has asked for a wait"))?;
        }
        loop {
            let sent = Sending { models: self, context, question, model: name, card, endpoint }.send();
            let (cause, after, max_retries) = match &sent {
                Ok(_) | Err(ModelError::Stop(_) | ModelError::OverBudget(_) | ModelError::Overflow(_)) => return sent,
                Err(ModelError::Transient { cause, after }) => (cause.as_str(), *after, USUAL_RETRIES),
                Err(ModelError::Busy(cause)) if has_fallback => (cause.as_str(), None, USUAL_RETRIES),
                Err(ModelError::Busy(cause)) => (cause.as_str(), None, RETRY_WAITS.len()),
                Err(ModelError::Down(cause)) if !has_fallback => (cause.as_str(), None, USUAL_RETRIES),
                Err(_) => ("", None, 0),
            };
            let usual =
                retries.next().filter(|(retry, _)| *retry < max_retries).map(|(_, wait)| Duration::from_secs(wait));
            let wait = usual.map(|usual| after.unwrap_or(usual)).filter(|wait| *wait <= longest);
            if after.is_some() || wait.is_none() {
                let rest = Cooldown {
                    until: Instant::now() + after.unwrap_or(FAILURE_COOLDOWN),
                    is_demanded: after.is_some(),
                };
                self.cooldowns.lock().unwrap_or_else(PoisonError::into_inner).insert(name.clone(), rest);
            }
            match wait {
                Some(wait) => self.pause(question, wait, &format!("{name}: {cause}"))?,
                None => return sent,
            }
        }
    }

    fn cooldown_of(&self, model: &str) -> Option<Cooldown> {
        let cooldowns = self.cooldowns.lock().unwrap_or_else(PoisonError::into_inner);
        cooldowns.get(model).copied().filter(|rest| rest.until > Instant::now())
    }

    fn pause(&self, question: &ModelRequest<'_>, wait: Duration, cause: &str) -> Result<(), ModelError> {
        question.tell(AgentEvent::Notice(format!("{cause}; trying again in {:.0} s", wait.as_secs_f64())));
        let slept = self.runtime.block_on(question.stop.run_until_cancelled(async { tokio::time::sleep(wait).await }));
        slept.ok_or(ModelError::Stop(Stop::Interrupted))
    }
}
