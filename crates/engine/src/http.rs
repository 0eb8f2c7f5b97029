//! The client for the addresses that the user's own settings name.

use std::time::Duration;

use aforge_core::is_loopback;
use ureq::config::ConfigBuilder;
use ureq::http::Uri;
use ureq::tls::{PemItem, RootCerts, TlsConfig};
use ureq::typestate::AgentScope;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

/// Call this before any client is made. Every TLS library in the binary then uses the one provider.
#[expect(deprecated, reason = "ring has no post-quantum exchange, but builds in a fraction of the other's time")]
pub fn choose_tls_provider() {
    // It fails only if it has been done already.
    let _ = tokio_rustls::rustls::crypto::ring::default_provider().install_default();
}

/// It follows no redirect, since it may carry a token.
pub(crate) fn configuration(timeout: Duration) -> ConfigBuilder<AgentScope> {
    choose_tls_provider();
    ureq::Agent::config_builder().timeout_global(Some(timeout)).max_redirects(0).http_status_as_error(false)
}

/// Uses the environment's proxy, except for this machine.
pub fn client_for(url: &str, timeout: Duration) -> ureq::Agent {
    let is_local = host_of(url).is_some_and(|host| is_loopback(&host));
    configuration(timeout).proxy(ureq::Proxy::try_from_env().filter(|_| !is_local)).build().into()
}

/// With its port. `None` unless the address is one of HTTP.
pub fn host_of(url: &str) -> Option<String> {
    let uri = url.parse::<Uri>().ok().filter(|uri| matches!(uri.scheme_str(), Some("http" | "https")))?;
    Some(format!("{}{}", uri.host()?, uri.port().map(|port| format!(":{port}")).unwrap_or_default()))
}

/// It uses no proxy. `authorities`, as PEM, stand in for the public ones.
pub(crate) fn client_with_token(timeout: Duration, authorities: Option<&str>) -> ureq::Agent {
    let certificates = |pem: &str| {
        let items = ureq::tls::parse_pem(pem.as_bytes()).flatten();
        items.filter_map(|item| if let PemItem::Certificate(it) = item { Some(it) } else { None }).into()
    };
    let tls = TlsConfig::builder().root_certs(authorities.map_or(RootCerts::WebPki, certificates)).build();
    configuration(timeout).timeout_connect(Some(CONNECT_TIMEOUT)).proxy(None).tls_config(tls).build().into()
}
