//! HTTP to an organ. It follows no redirect, since it carries the user's token, and reads nothing past the limits.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use aforge_core::is_loopback;
use aforge_engine::expand_variables;
use aforge_judge::ServerSettings;
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use reqwest::header::{ACCEPT, CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue};
use reqwest::{Client, Method, RequestBuilder, Response, StatusCode, Url};
use rmcp::model::{ClientJsonRpcMessage, ClientRequest, ErrorData, JsonRpcMessage, ServerJsonRpcMessage};
use rmcp::transport::auth::AuthorizationManager;
use rmcp::transport::common::client_side_sse::ExponentialBackoff;
use rmcp::transport::streamable_http_client::{
    StreamableHttpClient, StreamableHttpClientTransport, StreamableHttpClientTransportConfig, StreamableHttpError,
    StreamableHttpPostResponse,
};
use serde::de::DeserializeOwned;
use sse_stream::{Sse, SseStream};

use super::Fate;
use super::bounds::{ENDLESS, MAX_MESSAGE_BYTES, MAX_MESSAGES, TOO_LARGE, parsed};
use crate::client::{CONNECT_TIMEOUT, http_client, root_cause};

const SESSION_HEADER: &str = "mcp-session-id";
const EVENT_STREAM: &str = "text/event-stream";

type Events = BoxStream<'static, Result<Sse, sse_stream::Error>>;
type Failed = StreamableHttpError<io::Error>;

#[derive(Clone)]
pub(super) struct Web {
    pub url: Url,
    /// Gives the token of a server that the person has signed in to.
    pub login: Option<Arc<AuthorizationManager>>,
    client: Client,
    fate: Fate,
}

impl Web {
    pub(super) fn new(url: &str, settings: &ServerSettings, fate: &Fate) -> Result<Self, String> {
        let expanded = |text: &str| expand_variables(text).map_err(|error| error.to_string());
        let url = Url::parse(&expanded(url)?).ok().filter(|url| url.scheme().starts_with("http"));
        let url = url.ok_or("its address is not a URL that begins with http:// or https://")?;
        let mut headers = HeaderMap::new();
        for (name, value) in &settings.given {
            let header = name.parse::<HeaderName>().ok().zip(expanded(value)?.trim().parse::<HeaderValue>().ok());
            headers.extend([
                header.ok_or_else(|| format!("its header {name:?} has a character that HTTP does not allow"))?
            ]);
        }
        let client = http_client(&url).default_headers(headers).build().map_err(root_cause)?;
        Ok(Self { url, login: None, client, fate: fate.clone() })
    }

    pub(super) fn is_here(&self) -> bool {
        self.url.host_str().is_some_and(is_loopback)
    }

    pub(super) fn into_transport(self) -> StreamableHttpClientTransport<Self> {
        let mut config =
            StreamableHttpClientTransportConfig::with_uri(self.url.as_str()).reinit_on_expired_session(false);
        let mut resuming = ExponentialBackoff::default();
        resuming.max_times = Some(2);
        (config.retry_config, config.max_concurrent_requests) = (Arc::new(resuming), 128);
        StreamableHttpClientTransport::with_client(self, config)
    }

    pub(super) fn request(&self, method: Method, url: Url) -> RequestBuilder {
        self.client.request(method, url).header(ACCEPT, "application/json, text/event-stream")
    }

    pub(super) async fn send(&self, mut request: RequestBuilder) -> Result<Response, String> {
        if let Some(login) = &self.login {
            let token = login.get_access_token().await.map_err(crate::login::in_words)?;
            request = request.bearer_auth(&token);
            let mut secrets = self.fate.secrets();
            if !secrets.contains(&token) {
                secrets.push(token);
            }
        }
        let unreached = |error: reqwest::Error| {
            format!(
                "{}: {}",
                if error.is_connect() { "it cannot be reached" } else { "its connection broke" },
                root_cause(error)
            )
        };
        request.send().await.map_err(unreached)
    }

    pub(super) async fn json<T: DeserializeOwned>(&self, mut response: Response) -> Result<T, String> {
        self.fate.http_status.store(response.status().as_u16(), Ordering::Relaxed);
        let mut body = Vec::new();
        while let Some(chunk) =
            response.chunk().await.map_err(|error| format!("its reply broke off: {}", root_cause(error)))?
        {
            if body.len() + chunk.len() > MAX_MESSAGE_BYTES {
                return Err(TOO_LARGE.to_owned());
            }
            body.extend(chunk);
        }
        parsed(&body)
            .map_err(|cause| if response.status().is_success() { cause } else { status_in_words(response.status()) })
    }

    /// Each event's data is checked to be a `T`. With `has_result`, the stream must not go on for ever.
    pub(super) fn events<T: DeserializeOwned>(&self, response: Response, has_result: bool) -> Events {
        self.fate.http_status.store(response.status().as_u16(), Ordering::Relaxed);
        let (pending, fate) = (Arc::new(AtomicUsize::new(0)), self.fate.clone());
        let (counted, fails) = (pending.clone(), move |cause: &str| io::Error::other(fate.end(cause)));
        let too_large = fails.clone();
        let bytes = response.bytes_stream().map_err(io::Error::other).map(move |chunk| {
            let length = chunk.as_ref().map_or(0, |chunk| chunk.len());
            if counted.fetch_add(length, Ordering::Relaxed) > MAX_MESSAGE_BYTES {
                Err(too_large(TOO_LARGE))
            } else {
                chunk
            }
        });
        let checked = move |(count, event): (usize, Result<Sse, _>)| {
            pending.store(0, Ordering::Relaxed);
            let event = event?;
            let data = event
                .data
                .as_ref()
                .filter(|data| !data.trim().is_empty() && event.event.as_ref().is_none_or(|kind| kind == "message"));
            let config_error = data.and_then(|data| parsed::<T>(data.as_bytes()).err());
            match config_error.as_deref().or((has_result && count > MAX_MESSAGES).then_some(ENDLESS)) {
                Some(cause) => Err(sse_stream::Error::Body(fails(cause).into())),
                None => Ok(event),
            }
        };
        SseStream::from_bytes_stream(bytes).enumerate().map(checked).boxed()
    }

    fn in_session(
        &self,
        method: Method,
        session: Option<Arc<str>>,
        headers: HashMap<HeaderName, HeaderValue>,
    ) -> RequestBuilder {
        let request = self.request(method, self.url.clone()).headers(headers.into_iter().collect());
        session.iter().fold(request, |request, session| request.header(SESSION_HEADER, session.as_ref()))
    }
}

pub(super) fn is_event_stream(response: &Response) -> bool {
    let kind = response.headers().get(CONTENT_TYPE).and_then(|kind| kind.to_str().ok());
    response.status().is_success() && kind.is_some_and(|kind| kind.to_ascii_lowercase().starts_with(EVENT_STREAM))
}

pub(super) fn status_in_words(status: StatusCode) -> String {
    let advice = match status.as_u16() {
        401 | 403 => "; sign in with `aforge federation login` and its name, or give its token under `headers`",
        _ if status.is_redirection() => "; aforge follows no redirect, so give the address that it leads to",
        404 | 405 => "; check its address",
        _ => "",
    };
    format!("it answered HTTP {status}{advice}")
}

impl StreamableHttpClient for Web {
    type Error = io::Error;

    async fn post_message(
        &self,
        _: Arc<str>,
        message: ClientJsonRpcMessage,
        session: Option<Arc<str>>,
        _: Option<String>,
        headers: HashMap<HeaderName, HeaderValue>,
    ) -> Result<StreamableHttpPostResponse, Failed> {
        let (broken, had_session) = (|cause: String| io::Error::other(self.fate.end(&cause)), session.is_some());
        let response =
            self.send(self.in_session(Method::POST, session, headers).json(&message)).await.map_err(broken)?;
        let JsonRpcMessage::Request(request) = message else { return Ok(StreamableHttpPostResponse::Accepted) };
        let session = response.headers().get(SESSION_HEADER).and_then(|id| id.to_str().ok()).map(str::to_owned);
        let status = response.status();
        if had_session && status == StatusCode::NOT_FOUND {
            return Err(broken("it has forgotten its session with aforge".to_owned()).into());
        } else if is_event_stream(&response) {
            return Ok(StreamableHttpPostResponse::Sse(
                self.events::<ServerJsonRpcMessage>(
                    response,
                    !matches!(request.request, ClientRequest::SubscriptionsListenRequest(_)),
                ),
                session,
            ));
        }
        // The reply to this request is in this body or nowhere, so one that names no request, or another, is not waited out.
        let reply = match self.json::<ServerJsonRpcMessage>(response).await {
            Ok(JsonRpcMessage::Response(reply)) if reply.id == request.id => JsonRpcMessage::Response(reply),
            Ok(JsonRpcMessage::Error(reply)) => JsonRpcMessage::error(reply.error, Some(request.id)),
            _ if !status.is_success() => {
                JsonRpcMessage::error(ErrorData::internal_error(status_in_words(status), None), Some(request.id))
            }
            Ok(_) => return Err(broken("it sent something other than the reply to the request".to_owned()).into()),
            Err(cause) => return Err(broken(cause).into()),
        };
        Ok(StreamableHttpPostResponse::Json(reply, session))
    }

    async fn delete_session(
        &self,
        _: Arc<str>,
        session: Arc<str>,
        _: Option<String>,
        headers: HashMap<HeaderName, HeaderValue>,
    ) -> Result<(), Failed> {
        let request = self.in_session(Method::DELETE, Some(session), headers).timeout(CONNECT_TIMEOUT);
        Ok(self.send(request).await.map(drop).map_err(io::Error::other)?)
    }

    async fn get_stream(
        &self,
        _: Arc<str>,
        session: Option<Arc<str>>,
        last_event: Option<String>,
        _: Option<String>,
        headers: HashMap<HeaderName, HeaderValue>,
    ) -> Result<Events, Failed> {
        let request = last_event
            .iter()
            .fold(self.in_session(Method::GET, session, headers), |request, id| request.header("last-event-id", id));
        let response = self.send(request).await.map_err(|cause| io::Error::other(self.fate.end(&cause)))?;
        if !is_event_stream(&response) {
            return Err(StreamableHttpError::ServerDoesNotSupportSse);
        }
        Ok(self.events::<ServerJsonRpcMessage>(response, last_event.is_some()))
    }
}
