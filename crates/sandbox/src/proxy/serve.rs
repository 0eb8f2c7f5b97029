//! Serves the command's requests: tunnels what may be tunnelled, and checks and passes on the rest.

use std::convert::Infallible;
use std::io::{self, BufRead};
use std::sync::Arc;

use aforge_core::{is_loopback, split_port};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::{Bytes, Incoming};
use hyper::header::HOST;
use hyper::{Method, Request, Response, StatusCode, Uri};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::sync::Mutex;

use super::Shared;
use super::forward::Upstream;
use super::outbound;
use super::upstream::{self, Duplex, UpstreamError};

/// `/proc/net/tcp` shows an established connection with this state.
const ESTABLISHED: &str = "01";
const TLS_HANDSHAKE: u8 = 0x16;
const TUNNEL_BUFFER: usize = 64 * 1024;
pub(super) type ProxyResponse = Response<UnsyncBoxBody<Bytes, hyper::Error>>;

#[derive(Clone, PartialEq, Eq)]
pub(super) struct Origin {
    /// The host is in lower case, and has its port.
    pub host: String,
    pub is_secure: bool,
}

/// Holds one connection from the command, and the last connection made on its behalf.
pub(super) struct Client {
    pub shared: Arc<Shared>,
    /// This is set inside a `CONNECT`, where every request goes to the host that the `CONNECT` named.
    origin: Option<Origin>,
    pub upstream: Mutex<Option<Upstream>>,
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
        // Through a tunnel the broker could not log in for git.
        let is_git = outbound::is_from_git(&request);
        let is_for_broker = is_git && self.shared.outbound.door.as_ref().is_some_and(|door| door.serves_unnamed_git());
        if !is_for_broker && access.may_tunnel(host, &self.shared.outbound) {
            let connection = upstream::connect(host, false, access).await?;
            access.note_contact(host);
            tokio::spawn(tunnel(request, connection.stream));
        } else {
            tokio::spawn(intercept_or_explain(request, Arc::clone(&self.shared), host.to_owned()));
        }
        Ok(text_response(StatusCode::OK, String::new()))
    }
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
