//! Listens, and serves each connection until told to stop.

mod calls;
pub(crate) mod cockpit;
mod describing;
mod events;
mod guard;
mod oversight;
mod routes;
mod status;
mod witness;

use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::{GracefulShutdown, Watcher};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::Semaphore;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_util::sync::CancellationToken;
use tower_service::Service;

pub(crate) use self::events::MAX_STREAMS;
pub(crate) use self::status::Readiness;
pub use self::witness::serve_witness;
use crate::{ApiError, Server};

const MAX_CONNECTIONS: usize = 512;
/// For a handshake, for a request's headers, for its body, and for the last calls at shutdown.
const TIMEOUT: Duration = Duration::from_secs(30);

pub struct Listening {
    pub address: SocketAddr,
    /// The certificate chain and its key, as PEM.
    pub tls: Option<(PathBuf, PathBuf)>,
    /// Names besides loopback's by which clients may address this server.
    pub names: Vec<String>,
    /// Requests a second, for each key.
    pub rate: NonZeroU32,
}

pub(crate) async fn serve(
    server: Arc<Server>,
    listening: &Listening,
    on_ready: impl FnOnce(&str),
) -> Result<(), ApiError> {
    let (address, tls) = (listening.address, listening.tls.as_ref().map(acceptor).transpose()?);
    if !address.ip().is_loopback() && (tls.is_none() || !server.keys.exist()?) {
        let needs = "--tls-cert and --tls-key, and a key from `aforge actors add`";
        return Err(ApiError::Invalid(format!("other machines can reach {address}, so serving there takes {needs}")));
    }
    let (listener, router) = (Listener::bind(address, tls).await?, routes::router(&server, listening));
    if server.role.has_forge() {
        server.resume_tasks().await?;
    }
    let url = listener.url()?;
    let named = listening.names.first().filter(|_| !address.ip().is_loopback());
    let reached_at = named.map_or(Ok(url.replace("0.0.0.0", "127.0.0.1").replace("[::]", "[::1]")), |name| {
        listener.socket.local_addr().map(|address| format!("https://{name}:{}", address.port()))
    })?;
    let _offer = crate::http::cockpit::sign_in::offer_cockpit(&server.tools.engine, &reached_at)?;
    on_ready(&url);
    let drift = tokio::spawn(crate::drift::watch(server.clone()));
    let last_calls = async {
        // If the vault does not answer, the server's report just grows old.
        let _ = tokio::time::timeout(Duration::from_secs(1), drift).await;
        server.tasks.running.close();
        server.tasks.running.wait().await
    };
    listener.serve(router, &server.tools.closing, last_calls).await
}

struct Listener {
    socket: TcpListener,
    tls: Option<TlsAcceptor>,
    terminate: Signal,
    interrupt: Signal,
}

impl Listener {
    async fn bind(address: SocketAddr, tls: Option<TlsAcceptor>) -> Result<Self, ApiError> {
        let cannot =
            |error| ApiError::Invalid(format!("cannot listen on {address}: {error}; choose another with --port"));
        let (terminate, interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        Ok(Self { socket: TcpListener::bind(address).await.map_err(cannot)?, tls, terminate, interrupt })
    }

    fn url(&self) -> Result<String, ApiError> {
        Ok(format!("http{}://{}", if self.tls.is_some() { "s" } else { "" }, self.socket.local_addr()?))
    }

    /// Until SIGINT or SIGTERM. It then cancels `closing`, and waits a while for the requests and for `last_calls`.
    async fn serve(self, router: Router, closing: &CancellationToken, last_calls: impl Future) -> Result<(), ApiError> {
        let Self { socket: listener, tls, mut terminate, mut interrupt } = self;
        let (shutdown, places) = (GracefulShutdown::new(), Arc::new(Semaphore::new(MAX_CONNECTIONS)));
        loop {
            let next = async { Some((places.clone().acquire_owned().await.ok()?, listener.accept().await.ok()?)) };
            let accepted = tokio::select! {
                accepted = next => accepted,
                _ = terminate.recv() => break,
                _ = interrupt.recv() => break,
            };
            let Some((place, (stream, peer))) = accepted else {
                // Most likely there are no descriptors left, until some connection ends.
                tokio::time::sleep(Duration::from_millis(50)).await;
                continue;
            };
            let (router, tls, watcher) = (router.clone(), tls.clone(), shutdown.watcher());
            tokio::spawn(async move {
                let (_place, ends) = (place, [peer, stream.set_nodelay(true).and_then(|()| stream.local_addr())?]);
                match tls {
                    Some(tls) => {
                        converse(tokio::time::timeout(TIMEOUT, tls.accept(stream)).await??, ends, router, watcher).await
                    }
                    None => converse(stream, ends, router, watcher).await,
                }
            });
        }
        drop(listener);
        closing.cancel();
        tokio::select! {
            _ = async { tokio::join!(shutdown.shutdown(), last_calls) } => Ok(()),
            _ = interrupt.recv() => Err(ApiError::Internal("stopped with calls still under way".to_owned())),
            () = tokio::time::sleep(TIMEOUT) => Err(ApiError::Internal("calls were still under way after 30 seconds, and were stopped".to_owned())),
        }
    }
}

async fn converse(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    ends: [SocketAddr; 2],
    router: Router,
    watcher: Watcher,
) -> std::io::Result<()> {
    let service = hyper::service::service_fn(move |mut request: hyper::Request<hyper::body::Incoming>| {
        request.extensions_mut().insert(ends);
        router.clone().call(request)
    });
    let mut builder = hyper::server::conn::http1::Builder::new();
    let connection =
        builder.timer(TokioTimer::new()).header_read_timeout(TIMEOUT).serve_connection(TokioIo::new(stream), service);
    watcher.watch(connection).await.map_err(std::io::Error::other)
}

#[expect(deprecated, reason = "ring has no post-quantum exchange, but builds in a fraction of the other's time")]
fn acceptor((certificate, key): &(PathBuf, PathBuf)) -> Result<TlsAcceptor, ApiError> {
    let load = || -> Result<_, Box<dyn std::error::Error>> {
        let chain = CertificateDer::pem_file_iter(certificate)?.collect::<Result<_, _>>()?;
        Ok(ServerConfig::builder_with_provider(ring::default_provider().into())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, PrivateKeyDer::from_pem_file(key)?)?)
    };
    let cannot = |error| {
        ApiError::Invalid(format!(
            "cannot use {} with {}: {error}; give a certificate and its key, as PEM",
            certificate.display(),
            key.display()
        ))
    };
    Ok(Arc::new(load().map_err(cannot)?).into())
}
