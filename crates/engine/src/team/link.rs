//! A member's calls to the team's servers, each of which is tried in turn.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use aforge_core::{is_loopback, start_of};
use aforge_vault::VaultError;
use serde_json::{Value, json};

use super::{Membership, VERSION};
use crate::EngineError;
use crate::http::{client_with_token, host_of};

/// A call must end within the time that an agent's hook has to decide.
const TIMEOUT: Duration = Duration::from_secs(6);
/// A failure is remembered this long, so that one action does not wait for a dead server at each of its steps.
const FAILURE_TTL: Duration = Duration::from_millis(300);
const MAX_ANSWER_BYTES: u64 = 64 << 20;

/// A member's connection to its team's servers.
pub(super) struct Link {
    membership: Membership,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    client: Option<Client>,
    /// The index of the server to try first.
    last_good: usize,
    failure: Option<Failure>,
}

/// An HTTP client, with the id of the process that it belongs to.
struct Client {
    process: u32,
    agent: ureq::Agent,
}

/// The last time that no server could be reached.
struct Failure {
    at: Instant,
    cause: String,
}

enum SendError {
    /// The server did not act on the call, so another server may be tried.
    Unsent(String),
    /// The server may have acted on the call, but no answer came back.
    Unanswered(String),
    /// The call was rejected, and another server would reject it too.
    Refused(String),
}

/// Returns the address without a trailing slash, if a token may safely be sent to it.
pub(super) fn checked_url(url: &str) -> Result<String, EngineError> {
    let url = url.trim().trim_end_matches('/');
    let Some(host) = host_of(url) else {
        return Err(EngineError::Join("give the server's address, such as https://aforge.example.com:7071".to_owned()));
    };
    if !is_loopback(&host) && !url.to_ascii_lowercase().starts_with("https:") {
        return Err(EngineError::Join("a server on another machine needs an https:// address".to_owned()));
    }
    Ok(url.to_owned())
}

impl Link {
    pub(super) fn new(membership: &Membership) -> Self {
        Self { membership: membership.clone(), state: Mutex::default() }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn client(&self) -> ureq::Agent {
        let mut state = self.state();
        let process = std::process::id();
        // After a fork its connections are the parent's.
        std::mem::forget(state.client.take_if(|client| client.process != process));
        // One client serves all the addresses, and needs authorities if any of them has TLS.
        let strictest = self.membership.urls.iter().find(|url| !url.starts_with("http://"));
        let new = || Client {
            process,
            agent: client_with_token(
                strictest.map_or("http://", String::as_str),
                TIMEOUT,
                self.membership.authorities.as_deref(),
            ),
        };
        state.client.get_or_insert_with(new).agent.clone()
    }

    /// Sends a call to each server in turn, starting with the last one that answered.
    pub(super) fn call(&self, name: &str, body: &Value) -> Result<Value, VaultError> {
        let first = {
            let state = self.state();
            if let Some(failure) = &state.failure
                && failure.at.elapsed() < FAILURE_TTL
            {
                return Err(VaultError::TeamUnreachable(failure.cause.clone()));
            }
            state.last_good
        };
        let urls = &self.membership.urls;
        let mut causes = Vec::new();
        for (index, url) in urls.iter().enumerate().cycle().skip(first).take(urls.len()) {
            match self.send(url, name, body) {
                Ok(answer) => {
                    self.state().last_good = index;
                    return Ok(answer);
                }
                Err(SendError::Refused(why)) => return Err(VaultError::Team(why)),
                // A grant may have been spent there, and the next server would take a second try for a replay.
                Err(SendError::Unanswered(cause)) if name == "gate" => {
                    causes.push(format!("{url}: {cause}"));
                    self.state().last_good = index + 1;
                    break;
                }
                Err(SendError::Unsent(cause) | SendError::Unanswered(cause)) => causes.push(format!("{url}: {cause}")),
            }
        }
        tracing::debug!(call = name, attempts = causes.len(), "the team server is unreachable");
        let cause = causes.join("; ");
        self.state().failure = Some(Failure { at: Instant::now(), cause: cause.clone() });
        Err(VaultError::TeamUnreachable(cause))
    }

    fn send(&self, url: &str, name: &str, body: &Value) -> Result<Value, SendError> {
        let request = self.client().post(format!("{url}/team/{name}"));
        let request = request.header("authorization", format!("Bearer {}", self.membership.token));
        let mut answer = request.send_json(json!({"v": VERSION, "body": body})).map_err(|error| match error {
            ureq::Error::Io(error) if error.kind() == std::io::ErrorKind::ConnectionRefused => {
                SendError::Unsent("nothing listens there".to_owned())
            }
            ureq::Error::HostNotFound | ureq::Error::Timeout(ureq::Timeout::Connect | ureq::Timeout::Resolve) => {
                SendError::Unsent(error.to_string())
            }
            ureq::Error::Http(_) => {
                SendError::Refused("that is no token; `aforge actors add NAME` there makes one".into())
            }
            error => SendError::Unanswered(error.to_string()),
        })?;
        let mut fields: Value = answer.body_mut().with_config().limit(MAX_ANSWER_BYTES).read_json().unwrap_or_default();
        let message = fields.pointer("/error/message").and_then(Value::as_str).map(|message| start_of(message, 500));
        let status = answer.status().as_u16();
        if status == 200
            && let Some(answer) = fields.get_mut("answer")
        {
            return Ok(answer.take());
        }
        tracing::debug!(call = name, status, "a team server replied without an answer");
        if status == 429 {
            return Err(SendError::Unsent("it has too many requests".to_owned()));
        }
        let Some(message) = message else {
            return Err(SendError::Unanswered(format!("it answered {status}, and not as aforge does")));
        };
        if (400..500).contains(&status) {
            return Err(SendError::Refused(message));
        }
        Err(SendError::Unanswered(message))
    }
}
