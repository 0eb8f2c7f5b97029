//! The client for the addresses that the user's own settings name.

use std::time::Duration;

use aforge_core::is_loopback;
use ureq::config::ConfigBuilder;
use ureq::http::Uri;
use ureq::tls::{PemItem, RootCerts, TlsConfig};
use ureq::typestate::AgentScope;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

/// Makes every TLS library in the binary use the same provider. Call this before any client is made.
#[expect(deprecated, reason = "ring has no post-quantum exchange, but builds in a fraction of the other's time")]
pub fn choose_tls_provider() {
    // It fails only if it has been done already.
    let _ = tokio_rustls::rustls::crypto::ring::default_provider().install_default();
}

/// Returns the settings that all clients share. A client follows no redirect, since its request may carry a token.
pub(crate) fn configuration(timeout: Duration) -> ConfigBuilder<AgentScope> {
    choose_tls_provider();
    ureq::Agent::config_builder().timeout_global(Some(timeout)).max_redirects(0).http_status_as_error(false)
}

/// Returns a client for `url`. The client uses the environment's proxy, unless `url` is on this machine.
pub fn client_for(url: &str, timeout: Duration) -> ureq::Agent {
    let is_local = host_of(url).is_some_and(|host| is_loopback(&host));
    let proxy = if is_local { None } else { ureq::Proxy::try_from_env() };
    configuration(timeout).proxy(proxy).build().into()
}

/// Returns the host of an HTTP or HTTPS address, with its port if it names one. Any other text gives `None`.
pub fn host_of(url: &str) -> Option<String> {
    let uri = url.parse::<Uri>().ok()?;
    if !matches!(uri.scheme_str(), Some("http" | "https")) {
        return None;
    }
    let host = uri.host()?;
    match uri.port() {
        Some(port) => Some(format!("{host}:{port}")),
        None => Some(host.to_owned()),
    }
}

/// Returns a client that uses no proxy. If `authorities` holds PEM certificates, they replace the public ones.
pub(crate) fn client_with_token(timeout: Duration, authorities: Option<&str>) -> ureq::Agent {
    let certificates = |pem: &str| {
        let items = ureq::tls::parse_pem(pem.as_bytes()).flatten();
        items.filter_map(|item| if let PemItem::Certificate(it) = item { Some(it) } else { None }).into()
    };
    let tls = TlsConfig::builder().root_certs(authorities.map_or(RootCerts::WebPki, certificates)).build();
    configuration(timeout).timeout_connect(Some(CONNECT_TIMEOUT)).proxy(None).tls_config(tls).build().into()
}
