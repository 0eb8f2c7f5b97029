//! Finds the package registries that the user's settings and the project's files name.

use std::path::PathBuf;

use aforge_core::{host_matches, is_loopback, is_public_source};
use aforge_inspect::{real_path, settings_text};

use crate::ProjectContext;

/// A file of settings whose path has one of these in it is a package manager's.
const REGISTRY_SIGNS: [&str; 10] = ["npm", "yarn", "bunfig", "pip", "uv", "pdm", ".m2", "cargo", "conda", "go/env"];
const REGISTRY_VARIABLES: [&str; 8] = [
    "PIP_INDEX_URL",
    "PIP_EXTRA_INDEX_URL",
    "UV_INDEX_URL",
    "UV_EXTRA_INDEX_URL",
    "UV_DEFAULT_INDEX",
    "UV_INDEX",
    "NPM_CONFIG_REGISTRY",
    "GOPROXY",
];
const PROJECT_FILES: &str = ".npmrc .yarnrc .yarnrc.yml bunfig.toml requirements.txt pyproject.toml uv.toml Pipfile \
    .cargo/config.toml pom.xml build.gradle build.gradle.kts settings.gradle settings.gradle.kts";
/// A project's files have other addresses too. A line with one of these words gives a registry's.
const LINE_SIGNS: [&str; 4] = ["registry", "index", "/simple", "maven"];
/// Addresses at these hosts only name a kind of XML.
const SCHEMA_HOSTS: [&str; 2] = ["maven.apache.org", "www.w3.org"];

/// A package registry that is not one of the public ones.
pub struct Registry {
    /// This is the scheme and the host.
    pub origin: String,
    /// The project's file that names it, unless the user's own settings do.
    pub file: Option<PathBuf>,
    /// Whether a command may read from it without a ticket.
    pub is_open: bool,
}

pub(super) fn is_registry_file(path: &str) -> bool {
    REGISTRY_SIGNS.iter().any(|sign| path.contains(sign))
}

pub(super) fn is_registry_variable(name: &str) -> bool {
    REGISTRY_VARIABLES.iter().any(|known| name.eq_ignore_ascii_case(known))
}

/// Yields the host of each address in a file.
pub(super) fn hosts_in(text: &str) -> impl Iterator<Item = String> {
    origins_in(text).map(|origin| host_of(&origin).to_owned())
}

fn origins_in(text: &str) -> impl Iterator<Item = String> {
    text.match_indices("://").filter_map(|(at, separator)| {
        let (before, rest) = (text.get(..at)?, text.get(at + separator.len()..)?);
        let authority = rest.split(['/', '"', '\'', '<', ' ', '\r', '\n']).next()?;
        let host = authority.rsplit('@').next()?.split([',', '|']).next()?.to_ascii_lowercase();
        let scheme = if before.ends_with("http") { "http" } else { "https" };
        let is_host = !host.is_empty() && !host.contains(['*', '$']) && !SCHEMA_HOSTS.contains(&host.as_str());
        is_host.then(|| format!("{scheme}://{host}"))
    })
}

fn host_of(origin: &str) -> &str {
    origin.rsplit('/').next().unwrap_or(origin)
}

fn is_comment(line: &str) -> bool {
    line.trim_start().starts_with(['#', ';'])
}

impl ProjectContext {
    /// Returns the hosts of the registries on other machines that the user's own settings and variables name.
    pub(crate) fn named_registries(&self) -> Vec<String> {
        self.users_origins().iter().map(|origin| host_of(origin).to_owned()).collect()
    }

    fn users_origins(&self) -> Vec<String> {
        let variables = self.host_env.env.iter().filter(|(name, _)| is_registry_variable(name));
        let mut texts: Vec<String> = variables.map(|(_, value)| value.clone()).collect();
        for listed in self.host_env.settings_files.iter().filter(|listed| is_registry_file(&listed.path)) {
            let file = self.home().join(&listed.path);
            // The hosts in a file that commands can write count for nothing.
            texts.extend(settings_text(&file).filter(|_| !self.includes(&real_path(&file))));
        }
        let lines = texts.iter().flat_map(|text| text.lines()).filter(|line| !is_comment(line));
        let is_private = |origin: &String| !is_loopback(host_of(origin)) && !is_public_source(host_of(origin));
        lines.flat_map(origins_in).filter(is_private).collect()
    }

    /// Returns each private registry that the user's settings or the files at the project's root name.
    pub fn private_registries(&self) -> Vec<Registry> {
        let mut open = self.named_registries();
        open.extend(self.policy.settings.hosts.iter().cloned());
        let logins = self.secrets().known().iter().chain(self.secrets_in_settings());
        open.extend(logins.filter(|secret| secret.is_for_registry).flat_map(|secret| secret.hosts.clone()));

        let mut named: Vec<(String, Option<PathBuf>)> = self.users_origins().into_iter().map(|it| (it, None)).collect();
        for file in PROJECT_FILES.split_whitespace().filter_map(|name| Some(self.project()?.join(name))) {
            let text = settings_text(&file).unwrap_or_default();
            let in_xml = text.split("<repository>").skip(1).filter_map(|rest| rest.split("</repository>").next());
            let names_registry = |line: &&str| LINE_SIGNS.iter().any(|sign| line.to_ascii_lowercase().contains(sign));
            let parts = text.lines().filter(|line| !is_comment(line)).filter(names_registry).chain(in_xml);
            named.extend(parts.flat_map(origins_in).map(|origin| (origin, Some(file.clone()))));
        }

        let mut registries: Vec<Registry> = Vec::new();
        for (origin, file) in named {
            let host = host_of(&origin);
            if !is_public_source(host) && registries.iter().all(|known| known.origin != origin) {
                let is_open = self.policy.settings.is_network_open || open.iter().any(|it| host_matches(it, host));
                registries.push(Registry { origin, file, is_open });
            }
        }
        registries
    }
}
