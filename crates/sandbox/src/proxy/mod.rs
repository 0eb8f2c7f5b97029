//! The proxy is the only way out of a sandbox for HTTP. Each run has its own, in aforge's process.
//!
//! A listed host gets a tunnel. For any other, and for one that gets a token, the proxy answers TLS itself, with an
//! authority that lasts for the run, and looks at each request.

mod access;
mod addresses;
mod authority;
mod forward;
mod git;
mod github;
mod java;
mod outbound;
mod reads;
mod serve;
mod temporary_hosts;
mod token;
mod upstream;

use std::ffi::OsString;
use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use aforge_core::{Network, Rights, is_loopback, split_port};
use tokio::sync::Notify;

use self::access::Access;
pub(crate) use self::access::HostHistory;
pub use self::access::{EgressAuthorizer, EgressRequest};
pub use self::addresses::permitted_addresses;
pub(crate) use self::addresses::{Range, resolve};
use self::authority::Authority;
pub use self::outbound::Outbound;
pub(crate) use self::serve::is_from_this_user;
pub use self::temporary_hosts::TemporaryHosts;

const NOT_PROXIED: &str = "localhost,.localhost,127.0.0.1,::1,0.0.0.0";

/// Runs one run's HTTP proxy on a thread of its own, until this value is dropped.
pub struct Proxy {
    /// The proxy listens on this port of 127.0.0.1.
    pub port: u16,
    shared: Arc<Shared>,
    stop: Arc<Notify>,
    /// Maven and Gradle trust the certificates in this file.
    java_store: Option<PathBuf>,
}

struct Shared {
    access: Access,
    authority: Authority,
    outbound: Outbound,
}

impl Proxy {
    /// Starts a proxy that allows the hosts in `rights`, and asks `egress_authorizer` about any other.
    ///
    /// The certificates that the command must trust are put in a folder under `scratch`.
    pub fn start(
        rights: &Rights,
        scratch: &Path,
        egress_authorizer: Option<EgressAuthorizer>,
        temporary_hosts: TemporaryHosts,
        outbound: Outbound,
    ) -> io::Result<Self> {
        let authority = Authority::new(scratch)?;
        let java_store = outbound.uses_java.then(|| authority.write_java_store()).transpose()?;
        let access = Access::new(rights, egress_authorizer, temporary_hosts, &outbound);
        let shared = Arc::new(Shared { access, authority, outbound });
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        listener.set_nonblocking(true)?;
        let port = listener.local_addr()?.port();
        let proxy = Self { port, shared: Arc::clone(&shared), stop: Arc::default(), java_store };
        // The gate is asked on this runtime's blocking threads.
        let mut builder = tokio::runtime::Builder::new_current_thread();
        let runtime = builder.enable_all().thread_stack_size(aforge_core::STACK_BYTES).build()?;
        let stop = Arc::clone(&proxy.stop);
        std::thread::Builder::new().spawn(move || {
            runtime.spawn(async move {
                if let Err(error) = serve::accept(listener, shared).await {
                    tracing::debug!(%error, "the proxy could not accept connections");
                }
            });
            runtime.block_on(stop.notified());
            runtime.shutdown_background();
        })?;
        Ok(proxy)
    }

    /// Returns the environment variables that tell the command's tools to use the proxy, and to trust it.
    pub(crate) fn variables(&self, network: &Network) -> Vec<(OsString, OsString)> {
        let port = self.port;
        let mut variables: Vec<(OsString, OsString)> = Vec::new();
        for name in ["http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"] {
            variables.push((name.into(), format!("http://127.0.0.1:{port}").into()));
        }
        // A request to this machine must pass through the proxy too if the proxy is to add a token to it.
        let has_local_token = network.credentials.iter().any(|credential| is_loopback(&credential.host));
        let not_proxied = if has_local_token { "" } else { NOT_PROXIED };
        variables.push(("no_proxy".into(), not_proxied.into()));
        variables.push(("NO_PROXY".into(), not_proxied.into()));
        variables.push(("YARN_HTTPS_PROXY".into(), format!("http://127.0.0.1:{port}").into()));
        variables.push(("NODE_USE_ENV_PROXY".into(), "1".into()));
        for name in ["MAVEN_OPTS", "GRADLE_OPTS"] {
            let own = std::env::var(name).unwrap_or_default();
            let mut options = format!("{own} -Dhttps.proxyHost=127.0.0.1 -Dhttps.proxyPort={port}");
            // Without this, Maven 3.9 ignores the two above.
            options.push_str(" -Daether.connector.http.useSystemProperties=true");
            if let Some(store) = &self.java_store {
                options.push_str(&format!(
                    " -Djavax.net.ssl.trustStore={} -Djavax.net.ssl.trustStorePassword=",
                    store.display()
                ));
            }
            variables.push((name.into(), options.into()));
        }
        variables.extend(self.shared.authority.variables());
        variables
    }

    /// Returns the ports of the servers on this machine that the command reaches only through the proxy.
    pub(crate) fn local_ports(&self) -> Vec<u16> {
        let outbound = &self.shared.outbound;
        let hosts = outbound.registries().chain(&outbound.local_reads);
        hosts.filter(|host| is_loopback(host)).filter_map(|host| split_port(host).1).collect()
    }

    /// Returns the hosts that were reached or refused since this was last called.
    pub(crate) fn take_history(&self) -> HostHistory {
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
