//! The only way out of a sandbox for HTTP: one proxy for each run, in aforge's own process.
//!
//! A host that may be sent to gets a tunnel. For one that may only be read from, or that gets a token, the proxy
//! answers TLS itself, with an authority that lasts for the run, and looks at each request.

mod access;
mod authority;
mod serve;
mod temporary_hosts;
mod token;
mod upstream;

use std::ffi::OsString;
use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use aforge_core::{Network, Rights, is_loopback};
use tokio::sync::Notify;

use self::access::Access;
pub use self::access::{EgressAuthorizer, EgressRequest};
use self::authority::Authority;
pub use self::temporary_hosts::TemporaryHosts;
pub(crate) use self::upstream::Range;
pub use self::upstream::permitted_addresses;

const NOT_PROXIED: &str = "localhost,.localhost,127.0.0.1,::1,0.0.0.0";

pub struct Proxy {
    pub port: u16,
    shared: Arc<Shared>,
    stop: Arc<Notify>,
}

struct Shared {
    access: Access,
    authority: Authority,
}

impl Proxy {
    /// The certificates that the command must trust are put in a folder under `scratch`.
    pub fn start(
        rights: &Rights,
        scratch: &Path,
        egress_authorizer: Option<EgressAuthorizer>,
        temporary_hosts: TemporaryHosts,
    ) -> io::Result<Self> {
        let authority = Authority::new(scratch)?;
        let shared = Arc::new(Shared { access: Access::new(rights, egress_authorizer, temporary_hosts), authority });
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        listener.set_nonblocking(true)?;
        let proxy = Self { port: listener.local_addr()?.port(), shared: Arc::clone(&shared), stop: Arc::default() };
        let (runtime, stop) =
            (tokio::runtime::Builder::new_current_thread().enable_all().build()?, Arc::clone(&proxy.stop));
        std::thread::Builder::new().spawn(move || {
            runtime.spawn(serve::accept(listener, shared));
            runtime.block_on(stop.notified());
            runtime.shutdown_background();
        })?;
        Ok(proxy)
    }

    /// What tells the command's tools to use the proxy, and to trust it.
    pub(crate) fn variables(&self, network: &Network) -> Vec<(OsString, OsString)> {
        let (address, port) = (format!("http://127.0.0.1:{}", self.port), self.port);
        let lends_locally = network.credentials.iter().any(|credential| is_loopback(&credential.host));
        let spared = if lends_locally { "" } else { NOT_PROXIED };
        let proxies = ["http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"].map(|name| (name, address.clone()));
        let others = [("no_proxy", spared), ("NO_PROXY", spared), ("NODE_USE_ENV_PROXY", "1")];
        let java = ["MAVEN_OPTS", "GRADLE_OPTS"].map(|name| {
            let own = std::env::var(name).unwrap_or_default();
            (name, format!("{own} -Dhttps.proxyHost=127.0.0.1 -Dhttps.proxyPort={port}"))
        });
        let texts = proxies.into_iter().chain(others.map(|(name, value)| (name, value.to_owned()))).chain(java);
        let trust = self.shared.authority.variables();
        texts.map(|(name, value)| (name.into(), value.into())).chain(trust).collect()
    }

    /// The hosts reached since this was last called, and those refused, each with the reason.
    pub(crate) fn take_history(&self) -> (Vec<String>, Vec<(String, String)>) {
        self.shared.access.take_history()
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.shared.access.has_ended.store(true, Ordering::Relaxed);
        self.shared.authority.remove_files();
        self.stop.notify_one();
    }
}
