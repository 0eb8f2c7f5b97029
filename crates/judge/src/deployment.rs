//! `[deploy]`. It loosens nothing: it only says which plan `aforge deploy` makes, and each step of that is judged.

use serde::Deserialize;

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Deployment {
    /// The folder to release, from the project's root.
    pub source: Option<String>,
    /// `FOLDER` or `HOST:FOLDER`.
    pub to: Option<String>,
    /// A systemd unit.
    pub restart: Option<String>,
    /// Caddy's settings, on the machine that is deployed to.
    pub caddy: Option<String>,
    pub caddy_admin: Option<String>,
    pub health: Option<String>,
    pub health_tries: Option<std::num::NonZeroU32>,
    pub image: Option<String>,
    pub build: Option<bool>,
    pub audit: Option<bool>,
}
