//! The settings that say who is asked, where, and who watches the ledger. Only the user can give them.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Deserialize;

/// Files start at the folder of the user's settings, where no command can read them.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Channels {
    pub webhook_url: Option<String>,
    pub telegram_token_file: Option<PathBuf>,
    pub telegram_chats: Vec<i64>,
    pub telegram_url: Option<String>,
    pub a2a_url: Option<String>,
    pub a2a_token_file: Option<PathBuf>,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct WitnessEntry {
    pub url: String,
    pub key: String,
}

#[derive(Debug, Clone, Default)]
pub struct Oversight {
    pub channels: Channels,
    pub witnesses: Vec<WitnessEntry>,
    /// Each person's name, with all the ids that are theirs.
    pub approvers: BTreeMap<String, Vec<String>>,
}

impl Oversight {
    /// One person counts once, whichever channel they answer in.
    pub fn person_behind(&self, id: &str) -> String {
        let is_theirs = |ids: &Vec<String>| ids.iter().any(|listed| listed.trim().eq_ignore_ascii_case(id));
        let name = self.approvers.iter().find(|(_, ids)| is_theirs(ids));
        name.map_or_else(|| id.to_owned(), |(name, _)| format!("person:{name}"))
    }
}
