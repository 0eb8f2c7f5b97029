//! The settings that say who is asked, where, and who watches the ledger. Only the user can give them.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Deserialize;
use toml::Spanned;

use crate::PolicyError;
use crate::settings::Layer;

/// Files start at the folder of the user's settings, where no command can read them.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Channels {
    /// Whether a hold rings the terminal. It does unless this is false.
    pub bell: Option<bool>,
    /// Whether a hold is shown on the desktop. It is unless this is false.
    pub desktop: Option<bool>,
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

impl Layer<'_> {
    /// An id that nobody can have would let one person count as two.
    pub(crate) fn approvers(
        &self,
        people: BTreeMap<String, Vec<Spanned<String>>>,
    ) -> Result<BTreeMap<String, Vec<String>>, PolicyError> {
        let is_id = |id: &&Spanned<String>| match id.get_ref().trim().to_lowercase().split_once(':') {
            Some(("uid" | "telegram", number)) => number.parse::<u64>().is_ok_and(|it| it.to_string() == number),
            Some(("actor" | "webhook", name)) => !name.is_empty() && name.trim() == name,
            _ => id.get_ref().trim().eq_ignore_ascii_case("operator"),
        };
        if let Some(id) = people.values().flatten().find(|id| !is_id(id)) {
            let forms = "uid:NUMBER, telegram:NUMBER, actor:NAME, webhook:NAME or operator";
            return Err(self.error(id, &format!("is no approver's id; write {forms}")));
        }
        Ok(people.into_iter().map(|(name, ids)| (name, ids.into_iter().map(Spanned::into_inner).collect())).collect())
    }
}
