//! The client for the addresses that the user's own settings name.

use std::time::Duration;

use aforge_core::is_loopback;
use aforge_vault::trusted_authorities;
use jiff::Timestamp;
use ureq::config::ConfigBuilder;
use ureq::http::{HeaderMap, Uri};
use ureq::tls::{Certificate, PemItem, RootCerts, TlsConfig};
use ureq::typestate::AgentScope;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

/// Makes every TLS library in the binary use the same provider. Call this before any client is made.
#[expect(deprecated, reason = "ring has no post-quantum exchange, but builds in a fraction of the other's time")]
pub fn choose_tls_provider() {
    // It fails only if it has been done already.
    let _ = tokio_rustls::rustls::crypto::ring::default_provider().install_default();
}

/// Returns the settings that all clients share. A client follows no redirect, since its request may carry a token.
///
/// If `authorities` holds PEM certificates, they replace the system's.
fn configuration(url: &str, timeout: Duration, authorities: Option<&str>) -> ConfigBuilder<AgentScope> {
    choose_tls_provider();
    let roots: RootCerts = match authorities {
        Some(pem) => {
            let items = ureq::tls::parse_pem(pem.as_bytes()).flatten();
            items.filter_map(|item| if let PemItem::Certificate(it) = item { Some(it) } else { None }).into()
        }
        // Reading the system's authorities takes longer than all the rest of connecting.
        None if url.starts_with("http://") => RootCerts::new_with_certs(&[]),
        None => trusted_authorities().iter().map(|authority| Certificate::from_der(authority)).into(),
    };
    let builder = ureq::Agent::config_builder().tls_config(TlsConfig::builder().root_certs(roots).build());
    builder.timeout_global(Some(timeout)).max_redirects(0).http_status_as_error(false)
}

/// Returns a client for `url`. The client uses the environment's proxy, unless `url` is on this machine.
pub fn client_for(url: &str, timeout: Duration) -> ureq::Agent {
    client_trusting(url, timeout, None)
}

/// As [`client_for`], with PEM certificates in place of the system's authorities.
pub fn client_trusting(url: &str, timeout: Duration, authorities: Option<&str>) -> ureq::Agent {
    let is_local = host_of(url).is_some_and(|host| is_loopback(&host));
    let proxy = if is_local { None } else { ureq::Proxy::try_from_env() };
    configuration(url, timeout, authorities).proxy(proxy).build().into()
}

/// Returns how long an answer asks its caller to wait, up to a day.
pub fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let given = headers.get("retry-after")?.to_str().ok()?.trim();
    let until = || jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(given).ok();
    let seconds = given.parse().ok().or_else(|| Some(until()?.duration_since(Timestamp::now()).as_secs_f64()))?;
    Duration::try_from_secs_f64(f64::clamp(seconds, 0.0, 86_400.0)).ok()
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

/// Returns a client for `url` that uses no proxy.
pub(crate) fn client_with_token(url: &str, timeout: Duration, authorities: Option<&str>) -> ureq::Agent {
    configuration(url, timeout, authorities).timeout_connect(Some(CONNECT_TIMEOUT)).proxy(None).build().into()
}
