//! Gives a command its tools' settings with a stand-in for each token, so that no setting is lost with the token.

use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use aforge_core::{Effect, Secret, Secrets, may_be_secret, secrets_in};
use aforge_inspect::{HostEnv, real_path, settings_text};
use aforge_sandbox::{Substitute, kept_file};
use base64::prelude::{BASE64_STANDARD, Engine as _};

use super::registries::{hosts_in, is_registry_file};

pub(super) const FOLDER: &str = "settings-copies";
/// npm keeps the value of this setting in base64, and sends it decoded.
const ENCODED_SETTING: &str = "_password";
/// Cargo keeps its tokens in this file, and their registries' addresses in another.
const CARGO_TOKENS: &str = "credentials.toml";

/// A file of settings that holds tokens.
pub(super) struct SettingsWithTokens {
    file: PathBuf,
    /// The tool knows the file by this path from the home, which may be a symlink.
    listed: String,
    redirect: String,
    /// This is the file's text with the stand-ins in it.
    text: String,
    pub secrets: Vec<Secret>,
}

/// Returns those of the tools' settings that hold tokens.
pub(super) fn with_tokens(host_env: &HostEnv) -> Vec<SettingsWithTokens> {
    let mut all = Vec::new();
    for listed in &host_env.settings_files {
        let path = host_env.home.join(&listed.path);
        let Some(text) = settings_text(&path) else { continue };
        let file = real_path(&path);
        // The hosts in a file that commands can write count for nothing, and the project's files are theirs to read.
        if host_env.project.as_ref().is_some_and(|project| file.starts_with(&project.root)) {
            continue;
        }
        let is_for_registry = is_registry_file(&listed.path);
        let (listed, redirect) = (listed.path.clone(), listed.redirect.clone());
        let mut settings = SettingsWithTokens { file, listed, redirect, text, secrets: Vec::new() };
        settings.replace_tokens(is_for_registry, &host_env.home);
        if !settings.secrets.is_empty() {
            all.push(settings);
        }
    }
    all
}

/// Gives a variable the registry for which the user's `.npmrc` names it, as in `//host/:_authToken=${NAME}`.
pub(super) fn add_hosts_of_variables(host_env: &HostEnv, variables: &mut [Secret]) {
    if variables.is_empty() {
        return;
    }
    let text = settings_text(&host_env.home.join(".npmrc")).unwrap_or_default();
    for (address, value) in text.lines().filter_map(|line| line.trim().strip_prefix("//")?.split_once('=')) {
        for secret in variables.iter_mut().filter(|secret| value.contains(&format!("${{{}}}", secret.name))) {
            secret.hosts.extend(address.split('/').next().map(str::to_ascii_lowercase));
            secret.is_for_registry = true;
        }
    }
}

impl SettingsWithTokens {
    fn replace_tokens(&mut self, is_for_registry: bool, home: &Path) {
        let mut replacements: Vec<(Range<usize>, String)> = Vec::new();
        for assignment in secrets_in(&self.text, false) {
            let written = self.text.get(assignment.range.clone()).unwrap_or_default();
            let is_reference = written.starts_with(['$', '{']) || written.starts_with("/");
            if is_reference && !may_be_secret(written) || written.starts_with('$') {
                continue;
            }
            if assignment.host.is_none() && !is_for_registry && !may_be_secret(written) {
                continue;
            }
            let is_encoded = assignment.name == ENCODED_SETTING;
            let decoded = BASE64_STANDARD.decode(written).ok().and_then(|bytes| String::from_utf8(bytes).ok());
            let mut value = decoded.filter(|_| is_encoded).unwrap_or_else(|| written.to_owned());
            if self.text.get(assignment.range.end..).is_some_and(|rest| rest.starts_with('@')) {
                value = percent_encoding::percent_decode_str(&value).decode_utf8_lossy().into_owned();
            }
            let mut secret = self.secret(&assignment.name, &value);
            secret.is_for_registry |= is_for_registry;
            match assignment.host {
                Some(host) => secret.hosts.push(host),
                None if self.file.ends_with(CARGO_TOKENS) => {
                    let before = self.text.get(..assignment.range.start).unwrap_or_default();
                    secret.hosts.extend(cargo_registry(before, home));
                }
                None if is_for_registry => secret.hosts.extend(hosts_in(&self.text)),
                None => {}
            }
            let stand_in = if is_encoded { BASE64_STANDARD.encode(secret.stand_in()) } else { secret.stand_in() };
            replacements.push((assignment.range, stand_in));
            self.secrets.push(secret);
        }
        for (range, host) in logins_in_headers(&self.text) {
            replacements.retain(|(other, _)| other.end <= range.start || range.end <= other.start);
            let mut secret = self.secret("extraHeader", self.text.get(range.clone()).unwrap_or_default());
            secret.hosts.extend(host);
            replacements.push((range, secret.stand_in()));
            self.secrets.push(secret);
        }
        for found in Secrets::default().find(self.text.as_bytes()) {
            if replacements.iter().all(|(range, _)| !range.contains(&found.range.start)) {
                let before = self.text.get(..found.range.start).unwrap_or_default();
                let start = before.trim_end_matches(|c: char| c.is_ascii_alphanumeric() || "_-".contains(c)).len();
                let secret = self.secret("token", self.text.get(start..found.range.end).unwrap_or_default());
                replacements.push((start..found.range.end, secret.stand_in()));
                self.secrets.push(secret);
            }
        }
        replacements.sort_by_key(|(range, _)| std::cmp::Reverse(range.start));
        let mut limit = self.text.len();
        for (range, stand_in) in replacements {
            self.text.replace_range(range.start..range.end.min(limit), &stand_in);
            limit = range.start;
        }
    }

    /// Each secret of a file gets a name of its own, so that its stand-in is its own too.
    fn secret(&self, name: &str, value: &str) -> Secret {
        let name = if name.is_empty() { "password" } else { name };
        let mut secret = Secret::new(name, value, Some(self.file.clone()));
        if self.secrets.iter().any(|earlier| earlier.name == secret.name) {
            secret.name = format!("{}.{}", secret.name, self.secrets.len() + 1);
        }
        secret
    }

    /// Writes the copy under `state`, unless it is there already.
    pub(super) fn substitute(&self, state: &Path, effects: &[Effect]) -> io::Result<Substitute> {
        let name = Path::new(self.listed.rsplit('/').next().unwrap_or_default());
        let copy = kept_file(&state.join(FOLDER), name, &self.text, 0o600)?;
        let (name, prefix) = self.redirect.split_once('=').unwrap_or((&self.redirect, ""));
        let redirect = (!name.is_empty()).then(|| (name.into(), format!("{prefix}{}", copy.display()).into()));
        let is_in_path = |effect: &Effect| !effect.program.is_empty() && self.listed.contains(&effect.program);
        Ok(Substitute { file: self.file.clone(), copy, redirect, is_for_named_tool: effects.iter().any(is_in_path) })
    }
}

/// Returns the place of the login in each of git's `extraHeader` settings, with the host that its section names.
fn logins_in_headers(text: &str) -> Vec<(Range<usize>, Option<String>)> {
    let (mut logins, mut host, mut start) = (Vec::new(), None, 0);
    for line in text.split_inclusive('\n') {
        let setting = line.trim_start().to_ascii_lowercase();
        if setting.starts_with('[') {
            host = hosts_in(line).next();
        }
        let end = line.trim_end().trim_end_matches('"').len();
        if setting.starts_with("extraheader")
            && ["authorization", "token"].iter().any(|sign| setting.contains(sign))
            && let Some(space) = line.get(..end).and_then(|header| header.rfind([' ', ':']))
            && space + 1 < end
        {
            logins.push((start + space + 1..start + end, host.clone()));
        }
        start += line.len();
    }
    logins
}

/// Returns the host of the registry in whose section the text `before` a token ends.
fn cargo_registry(before: &str, home: &Path) -> Option<String> {
    let section = before.lines().rev().find_map(|line| line.trim().strip_prefix('[')?.split(']').next())?;
    let Some(name) = section.strip_prefix("registries.") else {
        return Some("crates.io".to_owned());
    };
    let settings: toml::Table = settings_text(&home.join(".cargo/config.toml"))?.parse().ok()?;
    let index = settings.get("registries")?.get(name.trim_matches(['"', '\'']))?.get("index")?;
    hosts_in(index.as_str()?).next()
}
