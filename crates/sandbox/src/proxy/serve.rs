//! Serves the command's requests: tunnels what may be tunnelled, and checks and passes on the rest.

use std::convert::Infallible;
use std::io::{self, BufRead};
use std::sync::Arc;

use aforge_core::{host_matches, is_loopback, split_port};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::{Bytes, Incoming};
use hyper::client::conn::http1::SendRequest;
use hyper::header::{ACCEPT_ENCODING, CONTENT_ENCODING, HOST, HeaderValue, PROXY_AUTHORIZATION};
use hyper::{Method, Request, Response, StatusCode, Uri};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::sync::Mutex;

use super::Shared;
use super::access::Want;
use super::outbound::SpooledBody;
use super::reads::only_reads;
use super::token::{RedactingBody, Redaction, Token};
use super::upstream::{self, Duplex, Route, UpstreamError};

/// `/proc/net/tcp` shows an established connection with this state.
const ESTABLISHED: &str = "01";
const TLS_HANDSHAKE: u8 = 0x16;
const TUNNEL_BUFFER: usize = 64 * 1024;
/// These headers are not passed on. The first six describe one connection, and the rest would make a server take a read
/// for something else.
const DROPPED_HEADERS: [&str; 9] = [
    "connection",
    "proxy-connection",
    "proxy-authorization",
    "keep-alive",
    "upgrade",
    "te",
    "x-http-method",
    "x-http-method-override",
    "x-method-override",
];

type ProxyResponse = Response<UnsyncBoxBody<Bytes, hyper::Error>>;

#[derive(Clone, PartialEq, Eq)]
struct Origin {
    /// The host is in lower case, and has its port.
    host: String,
    is_secure: bool,
}

/// Holds one connection from the command, and the last connection made on its behalf.
struct Client {
    shared: Arc<Shared>,
    /// This is set inside a `CONNECT`, where every request goes to the host that the `CONNECT` named.
    origin: Option<Origin>,
    upstream: Mutex<Option<Upstream>>,
}

struct Upstream {
    origin: Origin,
    sender: SendRequest<SpooledBody>,
    is_private: bool,
    route: Route,
}

/// Accepts this user's connections and serves each on a task of its own, until the runtime is shut down.
pub(super) async fn accept(listener: std::net::TcpListener, shared: Arc<Shared>) -> io::Result<()> {
    let listener = tokio::net::TcpListener::from_std(listener)?;
    let own_port = listener.local_addr()?.port();
    loop {
        let (stream, peer) = match listener.accept().await {
            Ok(accepted) => accepted,
            Err(error) => {
                // Most likely there are no descriptors to spare until some connection ends.
                tracing::debug!(%error, "the proxy could not accept a connection");
                tokio::time::sleep(std::time::Duration::from_millis(50)).await;
                continue;
            }
        };
        if !is_from_this_user(peer.port(), own_port) {
            tracing::debug!(%peer, "the proxy dropped a connection that it could not trace to this user");
            continue;
        }
        if stream.set_nodelay(true).is_ok() {
            serve(Box::new(stream), Arc::clone(&shared), None);
        }
    }
}

/// Any user of this machine can connect to a loopback port, and must not get this user's tokens.
pub(crate) fn is_from_this_user(peer_port: u16, own_port: u16) -> bool {
    let user = rustix::process::geteuid().as_raw().to_string();
    let from = format!("0100007F:{peer_port:04X}");
    let to = format!("0100007F:{own_port:04X}");
    for table in ["/proc/net/tcp", "/proc/net/tcp6"] {
        let Ok(table) = std::fs::File::open(table) else {
            continue;
        };
        for line in io::BufReader::new(table).lines().map_while(Result::ok) {
            let columns: Vec<&str> = line.split_ascii_whitespace().collect();
            let [_, local, remote, ESTABLISHED, _, _, _, owner, ..] = columns[..] else {
                continue;
            };
            if local.ends_with(&from) && remote.ends_with(&to) && owner == user {
                return true;
            }
        }
    }
    false
}

fn serve(stream: Box<dyn Duplex>, shared: Arc<Shared>, origin: Option<Origin>) {
    let client = Arc::new(Client { shared, origin, upstream: Mutex::default() });
    let service = hyper::service::service_fn(move |request| {
        let client = Arc::clone(&client);
        async move { Ok::<_, Infallible>(client.answer(request).await) }
    });
    let mut server = hyper::server::conn::http1::Builder::new();
    tokio::spawn(
        server
            .preserve_header_case(true)
            .auto_date_header(false)
            .serve_connection(TokioIo::new(stream), service)
            .with_upgrades(),
    );
}

fn text_response(status: StatusCode, text: String) -> ProxyResponse {
    let mut answer = Response::new(Full::from(text).map_err(|never| match never {}).boxed_unsync());
    *answer.status_mut() = status;
    answer
}

fn origin_of(url: &Uri) -> Option<Origin> {
    let name = url.host()?.trim_end_matches('.').to_ascii_lowercase();
    if name.is_empty() || name.len() >= 256 {
        return None;
    }
    if !name.chars().all(|c| c.is_ascii_alphanumeric() || "-._:[]".contains(c)) {
        return None;
    }
    let is_secure = url.scheme_str() == Some("https");
    let default_port = if is_secure { 443 } else { 80 };
    let port = url.port_u16().unwrap_or(default_port);
    Some(Origin { host: format!("{name}:{port}"), is_secure })
}

/// A client whose connection to a local registry was led here names it only in a header.
fn local_origin_of(request: &Request<Incoming>) -> Option<Origin> {
    let host = request.headers().get(HOST)?.to_str().ok().filter(|host| is_loopback(host))?;
    origin_of(&format!("http://{host}").parse().ok()?)
}

impl Client {
    async fn answer(&self, request: Request<Incoming>) -> ProxyResponse {
        // A name is looked up, and recorded, in lower case, in which the secret would no longer be known.
        if !self.shared.outbound.secrets.find(request.uri().host().unwrap_or_default().as_bytes()).is_empty() {
            let reason = "it has a secret in it";
            self.shared.access.note_refusal("a host's name", reason);
            return text_response(StatusCode::FORBIDDEN, format!("aforge refused a host's name: {reason}\n"));
        }
        let origin = self.origin.clone().or_else(|| origin_of(request.uri())).or_else(|| local_origin_of(&request));
        let Some(origin) = origin else {
            return text_response(
                StatusCode::BAD_REQUEST,
                "aforge: this is a proxy; ask it for a whole URL\n".to_owned(),
            );
        };
        let answered = if request.method() != Method::CONNECT {
            self.forward(request, &origin).await
        } else if self.origin.is_none() {
            self.connect(request, &origin.host).await
        } else {
            Err(UpstreamError::Failed("a tunnel cannot hold another".to_owned()))
        };
        match answered {
            Ok(answer) => answer,
            Err(UpstreamError::Refused(reason)) => {
                tracing::debug!(host = origin.host, "the proxy refused a host");
                self.shared.access.note_refusal(&origin.host, &reason);
                text_response(StatusCode::FORBIDDEN, format!("aforge refused {}: {reason}\n", origin.host))
            }
            Err(UpstreamError::Failed(cause)) => {
                tracing::debug!(host = origin.host, cause, "the proxy could not reach a host");
                text_response(StatusCode::BAD_GATEWAY, format!("aforge could not reach {}: {cause}\n", origin.host))
            }
        }
    }

    /// Answers a `CONNECT`. Nothing about a host is looked up until it is permitted, since a name can carry data too.
    async fn connect(&self, request: Request<Incoming>, host: &str) -> Result<ProxyResponse, UpstreamError> {
        let access = &self.shared.access;
        if access.may_tunnel(host, &self.shared.outbound) {
            let connection = upstream::connect(host, false, access.listed()).await?;
            access.note_contact(host);
            tokio::spawn(tunnel(request, connection.stream));
        } else {
            tokio::spawn(intercept_or_explain(request, Arc::clone(&self.shared), host.to_owned()));
        }
        Ok(text_response(StatusCode::OK, String::new()))
    }

    /// Checks one request, sends it to its host, and returns the host's response.
    async fn forward(&self, request: Request<Incoming>, origin: &Origin) -> Result<ProxyResponse, UpstreamError> {
        let access = &self.shared.access;
        let outbound = &self.shared.outbound;
        let sends = !only_reads(&request, outbound.registries().any(|registry| host_matches(registry, &origin.host)));
        let mut request = outbound.spool(request).await?;
        // The approval of a secret opens its host too, so the person is asked once.
        for name in outbound.needing_approval(&mut request, &origin.host, sends)? {
            access.permit(&origin.host, Want::Secret(name)).await.map_err(UpstreamError::Refused)?;
        }
        access
            .permit(&origin.host, if sends { Want::Send } else { Want::Read })
            .await
            .map_err(UpstreamError::Refused)?;

        let mut slot = self.upstream.lock().await;
        let upstream = match reusable(slot.take(), origin).await {
            Some(upstream) => upstream,
            None => self.open(origin).await?,
        };
        let upstream = slot.insert(upstream);
        access.note_contact(&origin.host);

        rewrite_request(&mut request, origin, &upstream.route)?;
        let mut spellings = self.swap_stand_ins(&mut request, origin, upstream.is_private)?;
        if let Some(token) = self.token_for(origin, upstream.is_private) {
            token.add_to(request.headers_mut());
            spellings.extend(token.spellings);
        }
        if spellings.is_empty() {
            return Ok(upstream.sender.send_request(request).await?.map(BodyExt::boxed_unsync));
        }
        // A compressed answer could not be searched.
        request.headers_mut().insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        redact_response(upstream.sender.send_request(request).await?, Redaction(spellings))
    }

    /// Puts real values in the place of the request's stand-ins, and returns their spellings.
    fn swap_stand_ins(
        &self,
        request: &mut Request<SpooledBody>,
        origin: &Origin,
        is_private: bool,
    ) -> Result<Vec<Vec<u8>>, UpstreamError> {
        let outbound = &self.shared.outbound;
        if !outbound.has_stand_in(request) {
            return Ok(Vec::new());
        }
        if !origin.is_secure && !is_private {
            return Err(UpstreamError::Refused(
                "its secret would cross the internet unencrypted; use https".to_owned(),
            ));
        }
        if outbound.is_served_by_job(&origin.host) {
            return Err(UpstreamError::Refused(
                "a governed command listens there, and would get the secret".to_owned(),
            ));
        }
        Ok(outbound.swap(request)?)
    }

    /// Loads the token that requests to `origin` get. If there is one and it cannot be added, the reason is recorded.
    fn token_for(&self, origin: &Origin, is_private: bool) -> Option<Token> {
        let access = &self.shared.access;
        let credential = access.credential_for(&origin.host)?;
        if !origin.is_secure && !is_private {
            tracing::debug!(host = origin.host, "the proxy added no token to an unencrypted request");
            let reason = "its token was not added, since the request would cross the internet unencrypted";
            access.note_refusal(&origin.host, reason);
            return None;
        }
        match Token::load(&credential) {
            Ok(token) => Some(token),
            Err(reason) => {
                tracing::debug!(host = origin.host, "the proxy could not load a host's token");
                access.note_refusal(&origin.host, &reason);
                None
            }
        }
    }

    async fn open(&self, origin: &Origin) -> Result<Upstream, UpstreamError> {
        let mut link = upstream::connect(&origin.host, !origin.is_secure, self.shared.access.listed()).await?;
        if origin.is_secure {
            let connector = self.shared.authority.connector()?;
            let name = split_port(&origin.host).0.to_owned().try_into().map_err(io::Error::other)?;
            link.stream = Box::new(connector.connect(name, link.stream).await?);
        }
        let mut client = hyper::client::conn::http1::Builder::new();
        let (sender, connection) = client.preserve_header_case(true).handshake(TokioIo::new(link.stream)).await?;
        tokio::spawn(connection);
        Ok(Upstream { origin: origin.clone(), sender, is_private: link.is_private, route: link.route })
    }
}

/// Returns the last connection, if it leads to `origin` and can take another request.
async fn reusable(last: Option<Upstream>, origin: &Origin) -> Option<Upstream> {
    let mut upstream = last?;
    if upstream.origin != *origin {
        return None;
    }
    if upstream.sender.ready().await.is_err() {
        return None;
    }
    Some(upstream)
}

/// Addresses a request to the host that was checked and no other, so that a shared front end cannot be led elsewhere.
fn rewrite_request(request: &mut Request<SpooledBody>, origin: &Origin, route: &Route) -> io::Result<()> {
    let default_port = if origin.is_secure { ":443" } else { ":80" };
    let host = origin.host.strip_suffix(default_port).unwrap_or(&origin.host);
    let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
    let target = match route {
        Route::Direct => path.to_owned(),
        Route::UsersProxy { .. } => format!("http://{host}{path}"),
    };
    *request.uri_mut() = target.parse().map_err(io::Error::other)?;
    let headers = request.headers_mut();
    for name in DROPPED_HEADERS {
        headers.remove(name);
    }
    headers.insert(HOST, host.parse().map_err(io::Error::other)?);
    if let Route::UsersProxy { login: Some(login) } = route {
        headers.insert(PROXY_AUTHORIZATION, login.clone());
    }
    Ok(())
}

/// Removes the secrets that its request carried from the headers and the body of a response.
fn redact_response(response: Response<Incoming>, redaction: Redaction) -> Result<ProxyResponse, UpstreamError> {
    let (mut head, body) = response.into_parts();
    if head.headers.get(CONTENT_ENCODING).is_some_and(|encoding| encoding != "identity") {
        return Err(UpstreamError::Failed(
            "its answer is compressed, and so cannot be searched for the token".to_owned(),
        ));
    }
    redaction.redact_headers(&mut head.headers);
    head.extensions.clear();
    Ok(Response::from_parts(head, RedactingBody::new(body, redaction).boxed_unsync()))
}

/// Copies bytes both ways between the command and the host, without looking at them.
async fn tunnel(request: Request<Incoming>, mut host: Box<dyn Duplex>) -> io::Result<()> {
    let upgraded = hyper::upgrade::on(request).await.map_err(io::Error::other)?;
    let mut command = TokioIo::new(upgraded);
    tokio::io::copy_bidirectional_with_sizes(&mut command, &mut host, TUNNEL_BUFFER, TUNNEL_BUFFER).await?;
    Ok(())
}

/// Intercepts a `CONNECT`. If the program rejects the proxy's certificate, the user is told how to get a tunnel.
async fn intercept_or_explain(request: Request<Incoming>, shared: Arc<Shared>, host: String) {
    let Err(error) = intercept(request, &shared, &host).await else {
        return;
    };
    tracing::debug!(host, %error, "the proxy could not intercept a connection");
    if error.kind() == io::ErrorKind::InvalidData {
        let reason = format!(
            "the program does not trust aforge's proxy; ask for a tunnel with `aforge run --allow-host {host}`"
        );
        shared.access.note_refusal(&host, &reason);
    }
}

/// Serves what comes through a `CONNECT` as requests. Some clients send plain HTTP that way.
async fn intercept(request: Request<Incoming>, shared: &Arc<Shared>, host: &str) -> io::Result<()> {
    let upgraded = hyper::upgrade::on(request).await.map_err(io::Error::other)?;
    let mut command = BufReader::new(TokioIo::new(upgraded));
    let is_secure = command.fill_buf().await?.first() == Some(&TLS_HANDSHAKE);
    let stream: Box<dyn Duplex> = if is_secure {
        let acceptor = shared.authority.acceptor(split_port(host).0)?;
        Box::new(acceptor.accept(command).await?)
    } else {
        Box::new(command)
    };
    serve(stream, Arc::clone(shared), Some(Origin { host: host.to_owned(), is_secure }));
    Ok(())
}
