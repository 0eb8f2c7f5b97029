//! Finds the secrets around a project, and works out what each action may see of them.

mod agent_rules;
mod former;
mod git;
mod keys;
mod read_rules;
mod registries;
mod settings;
mod surroundings;
mod survey;
mod variables;

use std::path::{Path, PathBuf};

use aforge_core::{
    Action, DATABASE_URL_VARIABLE, Effect, EffectKind, Secret, Secrets, TokenSource, is_secret_variable,
    remember_secrets, secrets_in, url_passwords,
};
use aforge_inspect::settings_text;

pub(crate) use self::agent_rules::DeniedEdits;
pub(crate) use self::git::is_upstream;
pub use self::registries::Registry;
use self::settings::SettingsWithTokens;
use crate::ProjectContext;

/// These hold credentials and nothing else that a command needs. Their values are masked when a tool is lent them.
const CREDENTIAL_FILES: [&str; 6] = [
    ".git-credentials",
    ".config/git/credentials",
    ".aws/credentials",
    ".pypirc",
    ".config/gh/hosts.yml",
    ".docker/config.json",
];
/// Each of a file's secrets costs every byte of output a little, so no more than this are taken from one file.
const MAX_SECRETS_IN_FILE: usize = 500;

/// What was found for one context. It is found afresh for each, so an edit to `.env` counts from the next command.
pub(crate) struct Discovered {
    secrets: Secrets,
    /// The tools' settings that hold tokens.
    settings: Vec<SettingsWithTokens>,
}

impl ProjectContext {
    /// Returns the known secrets. From the first call on, receipts and diagnostics mask them too.
    pub fn secrets(&self) -> &Secrets {
        &self.discovered().secrets
    }

    /// Returns what is masked in an action's output. That leaves out what a person, or their policy, let it read.
    pub fn secrets_masked_for(&self, effects: &[Effect]) -> Secrets {
        // A flag such as `--allow-env` lets unseen code use a secret, and does not ask for it to be shown.
        let is_understood = !effects.iter().any(|effect| effect.kind.is_opaque());
        let is_shown =
            |effect: &&Effect| effect.kind == EffectKind::ReadSecret && (is_understood || effect.program != "aforge");
        let reads: Vec<&str> = effects.iter().filter(is_shown).map(|effect| effect.target.as_str()).collect();
        if reads.is_empty() {
            let key_lines = keys::lines_read_by(effects);
            let secrets = match key_lines.is_empty() {
                true => self.secrets().clone(),
                false => self.search_for([self.secrets().known(), &key_lines].concat()),
            };
            return if effects.iter().any(|effect| effect.program == "git") { secrets.in_history() } else { secrets };
        }
        let is_read = |secret: &Secret, target: &str| {
            target.strip_prefix('$') == Some(&secret.name)
                || secret.file.as_ref().is_some_and(|file| file.starts_with(target))
        };
        self.secrets().except(|secret| reads.iter().any(|target| is_read(secret, target))).without_shapes()
    }

    /// Returns the known secrets together with those in other versions of files. Of `others`, only the keys count.
    pub fn secrets_with(&self, secret_files: &[String], others: &[String]) -> Secrets {
        let mut all = self.secrets().known().to_vec();
        all.extend(secret_files.iter().flat_map(|text| secrets_of_text(text, None)));
        all.extend(secret_files.iter().chain(others).flat_map(|text| keys::lines_in(text)));
        self.search_for(all)
    }

    fn search_for(&self, secrets: Vec<Secret>) -> Secrets {
        let roots: Vec<PathBuf> = self.roots_with_secrets().into_iter().map(Path::to_owned).collect();
        Secrets::new(secrets, git::public_values(&self.host_env)).with_key_lines(move || keys::lines_under(&roots))
    }

    fn roots_with_secrets(&self) -> Vec<&Path> {
        let mut roots: Vec<&Path> =
            self.project().into_iter().chain(self.main_tree()).chain(self.came_from.as_deref()).collect();
        roots.dedup();
        roots
    }

    /// Adds to `effects` what an agent's own tool would come upon, since no sandbox and no mask will stand in its way.
    pub(crate) fn add_unmasked_reads(&self, action: &Action, effects: &mut Vec<Effect>) {
        let further = surroundings::unmasked_reads(self, action, effects);
        effects.extend(further);
    }

    fn discovered(&self) -> &Discovered {
        self.discovered.get_or_init(|| {
            let settings = settings::with_tokens(&self.host_env);
            let mut all = self.secrets_in_environment();
            settings::add_hosts_of_variables(&self.host_env, &mut all);
            all.extend(settings.iter().flat_map(|file| file.secrets.iter().cloned()));
            for file in self.roots_with_secrets().into_iter().flat_map(|root| survey::of_project(root, &self.host_env))
            {
                all.extend(secrets_of_file(&file));
            }
            all.extend(self.secrets_in_credentials());
            for secret in
                self.roots_with_secrets().into_iter().flat_map(|root| former::of_project(root, &self.host_env))
            {
                if all.iter().all(|known| known.value != secret.value) {
                    all.push(secret);
                }
            }
            tracing::debug!(count = all.len(), "found the secrets");
            let secrets = self.search_for(all);
            remember_secrets(self.project().map(Path::to_owned), &secrets);
            Discovered { secrets, settings }
        })
    }

    fn secrets_in_environment(&self) -> Vec<Secret> {
        let mut secrets = Vec::new();
        for (name, value) in &self.host_env.env {
            for (range, host) in url_passwords(value) {
                let password = Secret::new(name, value.get(range).unwrap_or_default(), None);
                let is_for_registry = registries::is_registry_variable(name);
                secrets.push(Secret { hosts: vec![host.to_ascii_lowercase()], is_for_registry, ..password });
            }
            let is_secret = is_secret_variable(name) || self.host_env.concealed.contains(name);
            if is_secret && name != DATABASE_URL_VARIABLE && variables::holds_secret(name, value) {
                secrets.push(Secret::new(name, value, None));
            }
        }
        secrets
    }

    fn secrets_in_credentials(&self) -> Vec<Secret> {
        let mut secrets = Vec::new();
        for file in CREDENTIAL_FILES {
            secrets.extend(secrets_of_file(&self.home().join(file)));
        }
        // A remote's address can have a password in it.
        let git = self.host_env.project.as_ref().and_then(|project| project.git.as_ref());
        let config = git.and_then(|git| settings_text(&git.common.join("config"))).unwrap_or_default();
        for (range, _) in url_passwords(&config) {
            secrets.push(Secret::new("password", config.get(range).unwrap_or_default(), None));
        }
        for credential in &self.policy.settings.credentials {
            if let TokenSource::File(file) = &credential.source
                && let Some(text) = settings_text(file)
            {
                secrets.push(Secret::new(
                    &credential.host,
                    text.trim_start_matches('\u{feff}').trim(),
                    Some(file.clone()),
                ));
            }
        }
        secrets
    }
}

fn secrets_of_file(file: &Path) -> Vec<Secret> {
    let Some(text) = settings_text(file) else { return Vec::new() };
    secrets_of_contents(&text, &aforge_inspect::real_path(file))
}

fn secrets_of_contents(text: &str, file: &Path) -> Vec<Secret> {
    // A key file holds one value, with no name.
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    let is_one_value = text.trim_start().starts_with("-----BEGIN") && text.contains("PRIVATE KEY");
    if is_one_value || (name.ends_with(".key") && !text.trim().contains(char::is_whitespace)) {
        return vec![Secret::new(&name, text.trim(), Some(file.to_owned()))];
    }
    secrets_of_text(text, Some(file))
}

/// A command can write the project's files, so the hosts that they name count for nothing.
fn secrets_of_text(text: &str, file: Option<&Path>) -> Vec<Secret> {
    let mut secrets = Vec::new();
    for assignment in secrets_in(text, true).into_iter().take(MAX_SECRETS_IN_FILE) {
        let value = text.get(assignment.range).unwrap_or_default();
        let name = if assignment.name.is_empty() { "password" } else { &assignment.name };
        secrets.push(Secret::new(name, value, file.map(Path::to_owned)));
        // A program that loads the file may unescape the value.
        let unescaped = value.replace("\\\"", "\"").replace("\\$", "$").replace("\\\\", "\\");
        if unescaped != value {
            secrets.push(Secret::new(name, &unescaped, file.map(Path::to_owned)));
        }
    }
    secrets
}
