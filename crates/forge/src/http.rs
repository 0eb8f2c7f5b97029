//! The client for the addresses that the user's own settings name.

use std::time::Duration;

use aforge_core::is_loopback;
use ureq::config::ConfigBuilder;
use ureq::http::Uri;
use ureq::typestate::AgentScope;

/// It follows no redirect, since it may carry a token.
pub(crate) fn configuration(patience: Duration) -> ConfigBuilder<AgentScope> {
    ureq::Agent::config_builder().timeout_global(Some(patience)).max_redirects(0).http_status_as_error(false)
}

/// Uses the environment's proxy, except for this machine.
pub fn client_for(url: &str, patience: Duration) -> ureq::Agent {
    let is_local = host_of(url).is_some_and(|host| is_loopback(&host));
    configuration(patience).proxy(ureq::Proxy::try_from_env().filter(|_| !is_local)).build().into()
}

/// With its port. `None` unless the address is one of HTTP.
pub fn host_of(url: &str) -> Option<String> {
    let uri = url.parse::<Uri>().ok().filter(|uri| matches!(uri.scheme_str(), Some("http" | "https")))?;
    Some(format!("{}{}", uri.host()?, uri.port().map(|port| format!(":{port}")).unwrap_or_default()))
}
