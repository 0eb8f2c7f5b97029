//! The asynchronous HTTP client for the addresses that the user's own settings name.

use std::error::Error;
use std::time::Duration;

use aforge_core::is_loopback;
use reqwest::{Client, ClientBuilder, Url};

pub(crate) const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Shorter than servers keep a connection, so that no request is lost on one that they are closing.
const IDLE_CONNECTION_TTL: Duration = Duration::from_secs(3);

/// It follows no redirect, since it may carry a token, and sends nothing twice.
pub fn http_client(url: &Url) -> ClientBuilder {
    aforge_engine::choose_tls_provider();
    let mut builder = Client::builder().redirect(reqwest::redirect::Policy::none()).retry(reqwest::retry::never());
    if url.host_str().is_some_and(is_loopback) {
        builder = builder.no_proxy();
    }
    // Reading the system's authorities takes longer than all the rest of connecting.
    let authorities = if url.scheme() == "http" { &[] } else { aforge_vault::trusted_authorities() };
    builder =
        builder.tls_certs_only(authorities.iter().flat_map(|authority| reqwest::Certificate::from_der(authority)));
    let builder = builder.connect_timeout(CONNECT_TIMEOUT).pool_idle_timeout(IDLE_CONNECTION_TTL);
    builder.no_gzip().user_agent(concat!("aforge/", env!("CARGO_PKG_VERSION")))
}

/// The outer errors name the URL, which may hold a token.
pub fn root_cause(error: reqwest::Error) -> String {
    let error = error.without_url();
    std::iter::successors(Some(&error as &dyn Error), |error| (*error).source())
        .last()
        .map(ToString::to_string)
        .unwrap_or_default()
}
