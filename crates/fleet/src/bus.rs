//! A connection to NATS, for threads that may block. It reconnects by itself.

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use aforge_core::is_loopback;
use aforge_engine::{Engine, choose_tls_provider, variable};
use async_nats::{Client, ConnectOptions, Event, ServerAddr};
use percent_encoding::percent_decode_str;
use tokio::runtime::{Builder, Handle};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;

use crate::FleetError;

pub(crate) const TIMEOUT: Duration = Duration::from_secs(3);
const MAX_RECONNECT_DELAY_MS: u64 = 1000;

pub struct Bus {
    pub(crate) client: Client,
    pub(crate) runtime: Handle,
    /// The last error that came apart from any request, such as a refused password.
    complaint: Arc<Mutex<Option<String>>>,
    /// Dropping this ends the thread that carries the traffic.
    _open: oneshot::Sender<()>,
}

impl Bus {
    pub fn address(engine: &Engine) -> Option<String> {
        engine.variable("AFORGE_NATS_URL", &["NATS_URL"])
    }

    /// With `is_patient`, it does not fail if NATS is down now.
    pub fn open(engine: &Engine, can_wait: bool) -> Result<Self, FleetError> {
        let unusable = |_| FleetError::Invalid("AFORGE_NATS_URL is no address, such as nats://localhost:4222".into());
        let address = Self::address(engine).ok_or(FleetError::NoBus)?;
        let servers: Vec<ServerAddr> =
            address.split(',').map(|it| it.trim().parse()).collect::<Result<_, _>>().map_err(unusable)?;
        let driver = Builder::new_current_thread().enable_all().build().map_err(FleetError::bus)?;
        let (runtime, (_open, closed)) = (driver.handle().clone(), oneshot::channel());
        std::thread::Builder::new().spawn(move || driver.block_on(closed)).map_err(FleetError::bus)?;
        let complaint = Arc::<Mutex<Option<String>>>::default();
        let noted = complaint.clone();
        let note = move |event| {
            let mut noted = noted.lock().unwrap_or_else(PoisonError::into_inner);
            match event {
                Event::ServerError(error) => *noted = Some(error.to_string()),
                Event::ClientError(error) => *noted = Some(error.to_string()),
                Event::Connected => *noted = None,
                _ => {}
            }
            std::future::ready(())
        };
        let client = runtime.block_on(async {
            let options = options(&servers).await?.event_callback(note);
            let options = if can_wait { options.retry_on_initial_connect() } else { options };
            options.connect(servers).await.map_err(FleetError::bus)
        })?;
        Ok(Self { client, runtime, complaint, _open })
    }

    pub(crate) fn take_complaint(&self) -> Option<String> {
        self.complaint.lock().unwrap_or_else(PoisonError::into_inner).take()
    }

    pub(crate) fn wait<T, E: ToString>(&self, work: impl Future<Output = Result<T, E>>) -> Result<T, FleetError> {
        let answer = self.runtime.block_on(async { tokio::time::timeout(2 * TIMEOUT, work).await });
        let answer = answer.map_or(Err("it did not answer".to_owned()), |it| it.map_err(|error| error.to_string()));
        // A request to a server that has refused this client only times out.
        answer.map_err(|cause| FleetError::bus(self.take_complaint().unwrap_or(cause)))
    }

    /// From now on SIGINT and SIGTERM call `hear`, and do not end the process.
    pub fn on_signal(&self, hear: impl Fn() + Send + 'static) -> Result<(), FleetError> {
        let _inside = self.runtime.enter();
        let listen = |kind| signal(kind).map_err(FleetError::bus);
        let (mut interrupt, mut terminate) = (listen(SignalKind::interrupt())?, listen(SignalKind::terminate())?);
        self.runtime.spawn(async move {
            while tokio::select! { heard = interrupt.recv() => heard, heard = terminate.recv() => heard }.is_some() {
                hear();
            }
        });
        Ok(())
    }
}

/// Orders and their output are not secret from NATS, so another machine takes TLS unless the person says otherwise.
async fn options(servers: &[ServerAddr]) -> Result<ConnectOptions, FleetError> {
    choose_tls_provider();
    let is_here =
        |server: &ServerAddr| server.host().parse().map_or(is_loopback(server.host()), |it: IpAddr| it.is_loopback());
    let may_be_plain =
        servers.iter().all(is_here) || variable("AFORGE_NATS_TLS").is_some_and(|it| it.eq_ignore_ascii_case("off"));
    let mut options = ConnectOptions::new()
        .name("aforge")
        .require_tls(!may_be_plain)
        .connection_timeout(TIMEOUT)
        .ping_interval(TIMEOUT)
        .reconnect_delay_callback(|tries| {
            Duration::from_millis((100 * (tries as u64).saturating_sub(1)).min(MAX_RECONNECT_DELAY_MS))
        });
    let decoded = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    options = match servers.first().map(|server| (server.username(), server.password())) {
        Some((Some(user), Some(password))) => options.user_and_password(decoded(user), decoded(password)),
        Some((Some(token), None)) => options.token(decoded(token)),
        _ => options,
    };
    if let Some(file) = variable("AFORGE_NATS_CA") {
        options = options.add_root_certificates(PathBuf::from(file));
    }
    match variable("AFORGE_NATS_CREDENTIALS") {
        Some(file) => options
            .credentials_file(&file)
            .await
            .map_err(|error| FleetError::Invalid(format!("cannot read {file}: {error}"))),
        None => Ok(options),
    }
}
