//! The server's own policy files, as a member gets them.

use std::path::{Path, PathBuf};

use aforge_core::Digest;
use aforge_judge::Source;
use serde::{Deserialize, Serialize};

use crate::policy_files::PolicyFiles;

/// The settings that members are given. The rest concern the server's machine, and may hold its secrets.
const SHARED_SETTINGS: &str =
    "version preset commands paths network credentials agents git ceilings limits tickets snapshots models";

/// The policy that a server shares with its members, as the name and text of each file.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct TeamPolicy {
    rules: Vec<(String, String)>,
    tools: Vec<(String, String)>,
}

impl TeamPolicy {
    /// Takes the shared part of the server's policy files, which must have compiled.
    pub(super) fn of(files: &PolicyFiles) -> Self {
        let named = |source: &Source| {
            (source.path.file_name().unwrap_or_default().to_string_lossy().into_owned(), source.text.clone())
        };
        let mut rules: Vec<_> = files.rules.iter().map(named).collect();
        for (_, text) in rules.iter_mut().filter(|(name, _)| name.ends_with(".toml")) {
            let mut settings: toml::Table = text.parse().unwrap_or_default();
            settings.retain(|name, _| SHARED_SETTINGS.split(' ').any(|shared| shared == name));
            *text = settings.to_string();
        }
        Self { rules, tools: files.tools.iter().map(named).collect() }
    }

    /// Returns the digest by which a member tells the server which policy it has.
    pub(super) fn digest(&self) -> Digest {
        Digest::of_bytes(serde_json::json!(self).to_string().as_bytes())
    }

    /// Turns the policy into trusted files whose relative paths start at `base`.
    pub(crate) fn files(self, base: &Path) -> PolicyFiles {
        let sources = |files: Vec<(String, String)>| {
            let path = |name| PathBuf::from("the team's policy").join(name);
            files
                .into_iter()
                .map(|(name, text)| Source { path: path(name), text, base: base.into(), trusted: true })
                .collect()
        };
        PolicyFiles { rules: sources(self.rules), tools: sources(self.tools) }
    }
}
