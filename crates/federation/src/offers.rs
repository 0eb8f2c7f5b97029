//! What an organ offers, under names that cannot clash with another's, and with nothing in it that gives a model orders.

use std::collections::HashSet;

use aforge_core::{Digest, Hints};
use aforge_engine::EngineError;
use aforge_inspect::injection_signs;
use aforge_judge::ServerSettings;
use aforge_vault::Vault;
use rmcp::model::{Prompt, Resource, ResourceTemplate, Tool};
use serde::Serialize;
use serde_json::Value;

use crate::input::into_texts;
use crate::link::Listing;
use crate::pins::{PinMismatch, Pins};

/// What model providers allow in a tool's name.
const MAX_NAME_LEN: usize = 64;

#[derive(Default, PartialEq)]
pub struct Offers {
    pub organ: String,
    pub tools: Vec<Offered>,
    /// Each with the server's own name for it.
    pub prompts: Vec<(String, Prompt)>,
    pub resources: Vec<Resource>,
    pub templates: Vec<ResourceTemplate>,
}

#[derive(Clone, PartialEq)]
pub struct Offered {
    /// What clients see. While there is a doubt, it has none of the server's new words.
    pub listed: Tool,
    /// As the server now defines it.
    pub current: Tool,
    pub doubt: Option<PinMismatch>,
    /// Whether the settings deny it, so that it is not listed.
    pub is_denied: bool,
    pub(crate) digest: Digest,
    pub(crate) hints: Hints,
}

impl Offers {
    pub(crate) fn vetted(
        organ: &str,
        settings: &ServerSettings,
        listing: Listing,
        vault: &mut Vault,
    ) -> Result<Self, EngineError> {
        let Listing { mut tools, mut prompts, mut resources, mut templates } = listing;
        let mut names = HashSet::new();
        // An aforge that is named as its own organ would otherwise list ever longer names.
        tools.retain(|tool| names.insert(tool.name.clone()) && !tool.name.starts_with(&format!("{organ}__")));
        prompts.retain(is_clean);
        resources.retain(is_clean);
        templates.retain(is_clean);
        let renamed = |mut prompt: Prompt| {
            let name = listed_name(organ, &prompt.name);
            (std::mem::replace(&mut prompt.name, name), prompt)
        };
        let tools = Pins::of(organ, settings).check(tools, vault)?;
        Ok(Self {
            organ: organ.to_owned(),
            tools,
            prompts: prompts.into_iter().map(renamed).collect(),
            resources,
            templates,
        })
    }

    pub fn listed_tools(&self) -> impl Iterator<Item = &Offered> {
        self.tools.iter().filter(|tool| !tool.is_denied)
    }
}

pub(crate) fn signs_in(item: &impl Serialize) -> Vec<&'static str> {
    injection_signs(&into_texts(serde_json::to_value(item).unwrap_or(Value::Null)))
}

fn is_clean(item: &impl Serialize) -> bool {
    signs_in(item).is_empty()
}

/// A name that has to be changed ends in part of its digest, so that it stays apart from every other.
pub(crate) fn listed_name(organ: &str, own: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_".contains(c);
    let name = format!("{organ}__{own}");
    if name.len() <= MAX_NAME_LEN && name.chars().all(is_plain) {
        return name;
    }
    let plain: String = name.chars().map(|c| if is_plain(c) { c } else { '_' }).take(MAX_NAME_LEN - 9).collect();
    format!("{plain}_{:.8}", Digest::of_bytes(own.as_bytes()).as_str())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_that_must_be_changed_stay_apart() {
        let long = "x".repeat(100);
        let own = ["a_b", "a.b", "a/b", "ä_b", &long, &format!("{long}y")];
        let names: HashSet<String> = own.iter().map(|own| listed_name("files", own)).collect();
        assert!(names.len() == own.len() && names.contains("files__a_b"));
        assert!(
            names.iter().all(|name| name.len() <= 64 && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_'))
        );
    }
}
