//! The `[databases]` table of `aforge.toml`.

use std::num::NonZeroU32;
use std::path::Path;

use aforge_inspect::{DatabaseAddress, ServerAddress};
use serde::Deserialize;
use toml::Spanned;

use crate::settings::Layer;
use crate::{PolicyError, Settings};

/// What the settings say of development databases.
#[derive(Debug, Clone)]
pub struct DatabaseSettings {
    /// These count as the project's, beside those that its own files name.
    pub named: Vec<ServerAddress>,
    /// Commands use these servers with no checkpoint, and nobody is asked about that.
    pub unsaved: Vec<String>,
    /// No checkpoint is taken of a larger database.
    pub max_mib: u32,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct DatabaseTable {
    urls: Vec<Spanned<String>>,
    unsaved: Vec<Spanned<String>>,
    max_mib: Option<NonZeroU32>,
}

impl Default for DatabaseSettings {
    fn default() -> Self {
        Self { named: Vec::new(), unsaved: Vec::new(), max_mib: 2048 }
    }
}

impl Settings {
    /// To name a database opens its server, as listing that under `network.hosts` does.
    pub(crate) fn apply_databases(&mut self, layer: &mut Layer<'_>, table: DatabaseTable) -> Result<(), PolicyError> {
        let mut named = Vec::new();
        for url in &table.urls {
            match DatabaseAddress::parse(url.get_ref(), Path::new("/")) {
                Some(DatabaseAddress::Server(server)) if server.service().is_some() && server.name.is_some() => {
                    named.push(server);
                }
                // The URL is not repeated, since it may hold a password.
                _ => {
                    let problem = "this is no database on this machine; write one such as \
                                   \"postgres://app@localhost:5432/shop\" or \"mysql://app@localhost/shop\"";
                    return Err(layer.error_at(url, problem));
                }
            }
        }
        let hosts = named.iter().map(|server| format!("localhost:{}", server.port)).collect();
        layer.add_loosening("databases.urls", &mut self.hosts, hosts);
        layer.add_loosening("databases.urls", &mut self.databases.named, named);
        let unsaved = table.unsaved.iter().map(|host| layer.host(host)).collect::<Result<_, _>>()?;
        layer.add_loosening("databases.unsaved", &mut self.databases.unsaved, unsaved);
        if let Some(max_mib) = table.max_mib.filter(|_| layer.may_loosen("databases.max_mib")) {
            self.databases.max_mib = max_mib.get();
        }
        Ok(())
    }
}
