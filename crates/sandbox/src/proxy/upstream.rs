//! Makes the proxy's own connections: to an address that was checked, or through the user's own proxy.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use aforge_core::is_loopback;
use http_body_util::Empty;
use hyper::body::Bytes;
use hyper::header::{HOST, HeaderValue, PROXY_AUTHORIZATION};
use hyper::{Request, Uri};
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;

use super::access::{Access, Want};
use super::addresses::{Range, ResolveError, resolve};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// Stands for any stream that can be both read and written, with or without TLS.
pub(super) trait Duplex: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Duplex for T {}

/// Says who reads the requests that are written to a connection.
pub(super) enum Route {
    /// The host itself reads them, though perhaps through a tunnel.
    Direct,
    /// The user's own proxy reads them, and needs whole URLs and perhaps a login.
    UsersProxy { login: Option<HeaderValue> },
}

/// Says why a request did not reach its host.
pub(super) enum UpstreamError {
    /// The run may not reach the host, for this reason.
    Refused(String),
    /// The host is permitted, but the connection or the exchange failed.
    Failed(String),
}

/// Holds an open connection that leads to a host.
pub(super) struct UpstreamConnection {
    pub stream: Box<dyn Duplex>,
    /// This is set if the connection is direct, and one of the host's addresses is not public.
    pub is_private: bool,
    pub route: Route,
}

impl From<io::Error> for UpstreamError {
    fn from(error: io::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

impl From<hyper::Error> for UpstreamError {
    fn from(error: hyper::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

/// Connects to `host`, through the user's own proxy if the environment names one.
///
/// With `is_plain`, the connection may be one that carries plain HTTP requests only. A person is asked about a host that
/// turns out to be on a private network.
pub(super) async fn connect(host: &str, is_plain: bool, access: &Access) -> Result<UpstreamConnection, UpstreamError> {
    let look_up = || {
        let (name, listed) = (host.to_owned(), access.listed());
        tokio::task::spawn_blocking(move || resolve(&name, &listed))
    };
    let mut resolved = look_up().await.map_err(io::Error::other)?;
    if let Err(ResolveError::Private(ip)) = resolved {
        let refused = |reason| UpstreamError::Refused(format!("it leads to the private address {ip}, and {reason}"));
        access.permit(host, Want::PrivateAddress).await.map_err(refused)?;
        resolved = look_up().await.map_err(io::Error::other)?;
    }
    // Behind a proxy, names often do not resolve at all, so a failed look-up counts only for a direct connection.
    let found = match resolved {
        Ok(addresses) => Ok(addresses),
        Err(ResolveError::Lookup(error)) => Err(error),
        Err(ResolveError::Refused(reason)) => return Err(UpstreamError::Refused(reason)),
        Err(ResolveError::Private(ip)) => {
            return Err(UpstreamError::Refused(format!("it leads to the private address {ip}")));
        }
    };
    let is_only_direct =
        |to: &SocketAddr| Range::of(to.ip()) == Range::ThisMachine && (access.is_only_direct)(to.port());
    if found.iter().flatten().any(is_only_direct) {
        return Err(UpstreamError::Refused("it is a database server; connect to it without the proxy".to_owned()));
    }
    let is_private = match &found {
        Ok(addresses) => addresses.iter().any(|address| Range::of(address.ip()) != Range::Public),
        Err(_) => false,
    };
    let scheme = if is_plain { "http" } else { "https" };
    let url: Uri = format!("{scheme}://{host}").parse().map_err(io::Error::other)?;
    if let Some(proxy) = Matcher::from_env().intercept(&url)
        && !is_loopback(host)
    {
        return connect_through(&proxy, host, is_plain).await;
    }
    let stream = first_to_answer(found?).await?;
    Ok(UpstreamConnection { stream: Box::new(stream), is_private, route: Route::Direct })
}

/// Connects to the user's own proxy, and unless `is_plain`, asks it for a tunnel to `host`.
async fn connect_through(proxy: &Intercept, host: &str, is_plain: bool) -> Result<UpstreamConnection, UpstreamError> {
    let address = format!("{}:{}", proxy.uri().host().unwrap_or_default(), proxy.uri().port_u16().unwrap_or(80));
    let addresses = tokio::net::lookup_host(address).await?.collect();
    let stream = first_to_answer(addresses).await?;
    if is_plain {
        let route = Route::UsersProxy { login: proxy.basic_auth().cloned() };
        return Ok(UpstreamConnection { stream: Box::new(stream), is_private: false, route });
    }
    let mut request =
        Request::connect(host).header(HOST, host).body(Empty::<Bytes>::new()).map_err(io::Error::other)?;
    if let Some(login) = proxy.basic_auth() {
        request.headers_mut().insert(PROXY_AUTHORIZATION, login.clone());
    }
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection.with_upgrades());
    let response = sender.send_request(request).await?;
    if !response.status().is_success() {
        return Err(UpstreamError::Failed(format!("your own proxy answered {}", response.status())));
    }
    let tunnel = TokioIo::new(hyper::upgrade::on(response).await?);
    Ok(UpstreamConnection { stream: Box::new(tunnel), is_private: false, route: Route::Direct })
}

/// Tries the addresses in order. If none answers, the last error is returned.
async fn first_to_answer(addresses: Vec<SocketAddr>) -> io::Result<TcpStream> {
    let mut failure = io::ErrorKind::AddrNotAvailable.into();
    for address in addresses {
        match connect_with_timeout(address).await {
            Ok(stream) => {
                stream.set_nodelay(true)?;
                return Ok(stream);
            }
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

async fn connect_with_timeout(address: SocketAddr) -> io::Result<TcpStream> {
    tokio::time::timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await?
}
