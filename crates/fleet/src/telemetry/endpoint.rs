//! Posts JSON to a sink, and tells from the answer whether to try again.

use std::time::Duration;

use aforge_core::start_of;
use aforge_engine::{client_trusting, host_of, retry_after};
use serde_json::Value;

use crate::FleetError;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
const MIN_KEY_LEN: usize = 6;
const MAX_ANSWER_BYTES: u64 = 1 << 20;

pub(super) struct Endpoint {
    pub url: String,
    headers: Vec<(String, String)>,
    client: ureq::Agent,
}

/// Why a sink has not taken a batch.
pub(super) struct Unsent {
    pub cause: String,
    pub kind: UnsentKind,
}

#[derive(Clone, Copy)]
pub(super) enum UnsentKind {
    /// It did not arrive, and may later. The sink may have said how long to wait.
    Passing(Option<Duration>),
    /// It may have arrived.
    Unknown,
    /// The sink will never take it.
    Refused,
    /// The sink took all but so many.
    Partly(i64),
}

impl Endpoint {
    /// `authorities` is PEM, and replaces the system's.
    pub(super) fn new(
        variable: &str,
        (base, path): (&str, &str),
        headers: Vec<(String, String)>,
        authorities: Option<&str>,
    ) -> Result<Self, FleetError> {
        let url = format!("{}{path}", base.trim_end_matches('/').trim_end_matches(path));
        host_of(&url).ok_or(FleetError::Invalid(format!("{variable} must begin with https:// or http://")))?;
        Ok(Self { client: client_trusting(&url, REQUEST_TIMEOUT, authorities), url, headers })
    }

    /// Returns the answer's JSON. The statuses that may pass are those that OTLP's specification lists.
    pub(super) fn post(&self, body: &Value) -> Result<Value, Unsent> {
        let request = self.headers.iter().fold(self.client.post(&self.url), |it, (name, value)| it.header(name, value));
        let mut response = request.content_type("application/json").send(body.to_string()).map_err(unsent)?;
        let answer = response.body_mut().with_config().limit(MAX_ANSWER_BYTES).read_to_string().unwrap_or_default();
        let kind = match response.status().as_u16() {
            200..300 => return Ok(serde_json::from_str(&answer).unwrap_or_default()),
            429 | 502 | 503 => UnsentKind::Passing(retry_after(response.headers())),
            504 => UnsentKind::Unknown,
            _ => UnsentKind::Refused,
        };
        let said = match response.headers().get("location").and_then(|to| to.to_str().ok()) {
            Some(to) => format!("aforge follows no redirect, so give {to} as the address"),
            None => answer,
        };
        // A complaint may quote the key.
        let keys = self.headers.iter().filter_map(|(_, value)| value.rsplit(' ').next());
        let said = keys.filter(|key| key.len() >= MIN_KEY_LEN).fold(said, |said, key| said.replace(key, "[masked]"));
        Err(Unsent { cause: format!("it answered {}: {}", response.status(), start_of(said.trim(), 400)), kind })
    }
}

fn unsent(error: ureq::Error) -> Unsent {
    let was_unreached = match &error {
        ureq::Error::Io(error) => error.kind() == std::io::ErrorKind::ConnectionRefused,
        other => matches!(other, ureq::Error::HostNotFound | ureq::Error::ConnectionFailed),
    };
    Unsent {
        cause: error.to_string(),
        kind: if was_unreached { UnsentKind::Passing(None) } else { UnsentKind::Unknown },
    }
}
