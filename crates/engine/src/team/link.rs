//! A member's calls to the team's servers, each of which is tried in turn.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use aforge_core::{is_loopback, start_of};
use aforge_vault::VaultError;
use serde_json::{Value, json};

use super::{Membership, VERSION};
use crate::EngineError;
use crate::http::{client_with_token, host_of};

/// Within the time that an agent's hook has to decide.
const TIMEOUT: Duration = Duration::from_secs(6);
/// So that one action does not wait for a dead server at each of its steps.
const FAILURE_TTL: Duration = Duration::from_millis(300);
const MAX_ANSWER_BYTES: u64 = 64 << 20;

pub(super) struct Link {
    membership: Membership,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// With the process that it belongs to.
    client: Option<(u32, ureq::Agent)>,
    last_good: usize,
    failure: Option<(Instant, String)>,
}

enum Trouble {
    Unsent(String),
    Unanswered(String),
    Refused(String),
}

pub(super) fn checked(url: &str) -> Result<String, EngineError> {
    let url = url.trim().trim_end_matches('/');
    match host_of(url) {
        Some(host) if is_loopback(&host) || url.to_ascii_lowercase().starts_with("https:") => Ok(url.to_owned()),
        Some(_) => Err(EngineError::Join("a server on another machine needs an https:// address".to_owned())),
        None => Err(EngineError::Join("give the server's address, such as https://aforge.example.com:7071".to_owned())),
    }
}

impl Link {
    pub(super) fn new(membership: &Membership) -> Self {
        Self { membership: membership.clone(), state: Mutex::default() }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn client(&self) -> ureq::Agent {
        let (mut state, process) = (self.state(), std::process::id());
        // After a fork its connections are the parent's.
        std::mem::forget(state.client.take_if(|(owner, _)| *owner != process));
        let new = || (process, client_with_token(TIMEOUT, self.membership.authorities.as_deref()));
        state.client.get_or_insert_with(new).1.clone()
    }

    pub(super) fn call(&self, name: &str, body: &Value) -> Result<Value, VaultError> {
        let (first, urls) = match &*self.state() {
            State { failure: Some((time, cause)), .. } if time.elapsed() < FAILURE_TTL => {
                return Err(VaultError::TeamUnreachable(cause.clone()));
            }
            state => (state.last_good, &self.membership.urls),
        };
        let mut causes = Vec::new();
        for (place, url) in urls.iter().enumerate().cycle().skip(first).take(urls.len()) {
            match self.send(url, name, body) {
                Ok(answer) => {
                    self.state().last_good = place;
                    return Ok(answer);
                }
                Err(Trouble::Refused(why)) => return Err(VaultError::Team(why)),
                // A grant may have been spent there, and the next server would take a second try for a replay.
                Err(Trouble::Unanswered(cause)) if name == "gate" => {
                    causes.push(format!("{url}: {cause}"));
                    self.state().last_good = place + 1;
                    break;
                }
                Err(Trouble::Unsent(cause) | Trouble::Unanswered(cause)) => causes.push(format!("{url}: {cause}")),
            }
        }
        Err(VaultError::TeamUnreachable(self.state().failure.insert((Instant::now(), causes.join("; "))).1.clone()))
    }

    fn send(&self, url: &str, name: &str, body: &Value) -> Result<Value, Trouble> {
        let request = self.client().post(format!("{url}/team/{name}"));
        let request = request.header("authorization", format!("Bearer {}", self.membership.token));
        let mut answer = request.send_json(json!({"v": VERSION, "body": body})).map_err(|error| match error {
            ureq::Error::Io(error) if error.kind() == std::io::ErrorKind::ConnectionRefused => {
                Trouble::Unsent("nothing listens there".to_owned())
            }
            ureq::Error::HostNotFound | ureq::Error::Timeout(ureq::Timeout::Connect | ureq::Timeout::Resolve) => {
                Trouble::Unsent(error.to_string())
            }
            ureq::Error::Http(_) => {
                Trouble::Refused("that is no token; `aforge actors add NAME` there makes one".into())
            }
            error => Trouble::Unanswered(error.to_string()),
        })?;
        let mut fields: Value = answer.body_mut().with_config().limit(MAX_ANSWER_BYTES).read_json().unwrap_or_default();
        let message = fields.pointer("/error/message").and_then(Value::as_str).map(|message| start_of(message, 500));
        match (answer.status().as_u16(), fields.get_mut("answer"), message) {
            (200, Some(answer), _) => Ok(answer.take()),
            (429, ..) => Err(Trouble::Unsent("it has too many requests".to_owned())),
            (400..500, _, Some(why)) => Err(Trouble::Refused(why)),
            (status, _, why) => {
                Err(Trouble::Unanswered(why.unwrap_or(format!("it answered {status}, and not as aforge does"))))
            }
        }
    }
}
