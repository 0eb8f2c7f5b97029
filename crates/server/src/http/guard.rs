//! What every request passes first: its Host and Origin, its caller, and the limits on rate and size.

use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aforge_core::is_loopback;
use aforge_engine::SHARED_READING_TTL;
use aforge_tools::{Caller, ToolError};
use axum::Json;
use axum::body::{Body, to_bytes};
use axum::extract::{Request, State};
use axum::http::header::{ACCEPT, AUTHORIZATION, HOST, ORIGIN, RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::request::Parts;
use axum::http::uri::Authority;
use axum::http::{HeaderName, HeaderValue, Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use governor::{DefaultDirectRateLimiter, DefaultKeyedRateLimiter, Quota, RateLimiter};
use serde_json::json;

use super::routes::CARD_PATH;
use super::{Listening, TIMEOUT, cockpit};
use crate::{ApiError, Server};

pub(super) const MAX_BODY_BYTES: usize = 4 << 20;
/// For all callers without a good key together, so that they cannot crowd out the others.
const STRANGERS_RATE: NonZeroU32 = NonZeroU32::MIN.saturating_add(499);
const KEY_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct Guard {
    server: Arc<Server>,
    is_public: bool,
    names: Vec<String>,
    known: DefaultKeyedRateLimiter<String>,
    strangers: DefaultDirectRateLimiter,
    /// One request at a time asks the database about keys.
    asking: tokio::sync::Mutex<()>,
}

impl Guard {
    pub(super) fn new(server: &Arc<Server>, listening: &Listening) -> Arc<Self> {
        Arc::new(Self {
            server: server.clone(),
            is_public: !listening.address.ip().is_loopback(),
            names: listening.names.clone(),
            known: RateLimiter::keyed(Quota::per_second(listening.rate)),
            strangers: RateLimiter::direct(Quota::per_second(listening.rate.min(STRANGERS_RATE))),
            asking: tokio::sync::Mutex::default(),
        })
    }

    async fn admit(&self, request: &Parts) -> Result<Caller, ApiError> {
        let header = |name: HeaderName| request.headers.get(name).map(|value| value.to_str().unwrap_or("?"));
        let (host, ends) = (header(HOST).unwrap_or_default(), request.extensions.get::<[SocketAddr; 2]>().copied());
        if !host.parse().is_ok_and(|host: Authority| self.is_own_name(host.host(), ends)) {
            return Err(ApiError::Forbidden(
                "the Host header does not name this server; add its name with --name".to_owned(),
            ));
        } else if header(ORIGIN).is_some_and(|origin| {
            origin.split_once("://").is_none_or(|(_, host_env)| !host_env.eq_ignore_ascii_case(host))
        }) {
            return Err(ApiError::Forbidden("pages from another Origin may not call this server".to_owned()));
        }
        let caller = match header(AUTHORIZATION).map(|login| login.trim().split_once(' ')) {
            Some(Some((scheme, token))) if scheme.eq_ignore_ascii_case("bearer") => {
                self.bearer(token.trim(), request.uri.path()).await
            }
            Some(_) => Err(ApiError::Unauthorized("send the key as `Authorization: Bearer KEY`".to_owned())),
            None => Ok(Caller::anonymous()),
        };
        match caller.as_ref().ok().filter(|caller| !caller.is_anonymous()) {
            Some(caller) => self.known.check_key(&caller.name).map_err(|_| ApiError::TooFast)?,
            None => self.strangers.check().map_err(|_| ApiError::TooFast)?,
        }
        let caller = Caller { ends, ..caller? };
        // A name other than loopback's means that a proxy may be passing on strangers' requests.
        let is_exposed = self.is_public || !self.names.is_empty();
        // The page of tools has none of them in it, and asks for a key itself.
        let is_page = request.uri.path() == "/tools" && header(ACCEPT).is_some_and(|kinds| kinds.contains("text/html"));
        let is_open = is_page
            || ["/health", CARD_PATH].contains(&request.uri.path())
            || cockpit::is_front_door(request.uri.path());
        caller.needs(!is_exposed || !caller.is_anonymous() || is_open, "this server takes a key")?;
        Ok(caller)
    }

    /// A silent database holds up only the requests that need it.
    async fn bearer(&self, token: &str, path: &str) -> Result<Caller, ApiError> {
        let keys = &self.server.keys;
        if let Some(caller) = keys.at_hand(token, SHARED_READING_TTL) {
            return Ok(caller?);
        }
        let (server, owned) = (self.server.clone(), token.to_owned());
        let asking = async {
            let _turn = self.asking.lock().await;
            match keys.at_hand(token, SHARED_READING_TTL) {
                Some(caller) => caller,
                None => tokio::task::spawn_blocking(move || server.keys.bearer(&owned)).await?,
            }
        };
        let silent = || ToolError::Unavailable("the vault's database does not answer".to_owned());
        let caller = match tokio::time::timeout(KEY_TIMEOUT, asking).await.unwrap_or_else(|_| Err(silent())) {
            // The scrape is what reports that the database is down.
            Err(down @ ToolError::Unavailable(_)) if path == "/metrics" => {
                keys.at_hand(token, Duration::MAX).unwrap_or(Err(down))
            }
            caller => caller,
        };
        Ok(caller?)
    }

    fn is_own_name(&self, host: &str, ends: Option<[SocketAddr; 2]>) -> bool {
        let host = host.trim_matches(['[', ']']).to_lowercase();
        let is_own_address = |address: IpAddr| {
            address.is_loopback() || ends.is_some_and(|[_, ours]| ours.ip().to_canonical() == address)
        };
        host.parse().map_or_else(|_| is_loopback(&host), is_own_address)
            || self.names.iter().any(|name| name.eq_ignore_ascii_case(&host))
    }
}

pub(super) async fn pass(State(guard): State<Arc<Guard>>, request: Request, next: Next) -> Response {
    let (started, method) = (Instant::now(), request.method().clone());
    let response = answer(&guard, request, next).await.into_response();
    guard.server.telemetry.note_request(method.as_str(), response.status().as_u16(), started.elapsed());
    response
}

async fn answer(guard: &Guard, request: Request, next: Next) -> Result<Response, ApiError> {
    let (mut parts, body) = request.into_parts();
    let caller = guard.admit(&parts).await?;
    let body = tokio::time::timeout(TIMEOUT, to_bytes(body, MAX_BODY_BYTES))
        .await
        .ok()
        .and_then(Result::ok)
        .ok_or(ApiError::TooLarge)?;
    if parts.uri.path() == "/mcp" {
        guard.server.in_flight.cancel_if_asked(&caller, &body);
        // The protocol wants both kinds named, and plain `curl` names neither.
        let takes_json = |kinds: &HeaderValue| {
            kinds.to_str().is_ok_and(|kinds| kinds.contains("*/*") || kinds.contains("application/json"))
        };
        if parts.method == Method::POST && parts.headers.get(ACCEPT).is_none_or(takes_json) {
            parts.headers.insert(ACCEPT, HeaderValue::from_static("application/json, text/event-stream"));
        }
    }
    parts.extensions.insert(caller);
    Ok(next.run(Request::from_parts(parts, Body::from(body))).await)
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let (status, kind) = self.class();
        let body = Json(json!({"ok": false, "error": {"type": kind, "message": self.to_string()}}));
        let mut response =
            (StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR), body).into_response();
        response.headers_mut().extend(match self {
            Self::Unauthorized(_) => Some((WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))),
            Self::TooFast => Some((RETRY_AFTER, HeaderValue::from_static("1"))),
            _ => None,
        });
        response
    }
}
