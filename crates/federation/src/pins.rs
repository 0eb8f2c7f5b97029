//! A tool's definition is pinned when it is first seen. One that changes, or that gives orders, waits for a person.

use std::collections::BTreeMap;

use aforge_core::{Digest, Event, Finding, Hints, RuleId, Verdict, canonical_json};
use aforge_engine::EngineError;
use aforge_judge::{ServerSettings, ToolRule};
use aforge_vault::{Durability, Vault, VaultError};
use rmcp::model::Tool;
use serde_json::{Map, Value};

use crate::offers::{Offered, listed_name, signs_in};
use crate::{Federation, FederationError};

const MAX_DEFINITION_LEN: usize = 256 << 10;

#[derive(Clone, PartialEq)]
pub struct PinMismatch {
    pub why: String,
    /// The lines of the definition that have gone, with `-`, and come, with `+`.
    pub difference: String,
}

pub(crate) struct Pins<'a> {
    organ: &'a str,
    settings: &'a ServerSettings,
    /// Another command or address is another server, with pins of its own.
    key: String,
}

impl PinMismatch {
    fn new(why: String, pinned: Option<&Tool>, current: &Tool) -> Self {
        let lines = |tool: Option<&Tool>| tool.map(|tool| format!("{:#}\n", sorted(tool))).unwrap_or_default();
        let (old, new) = (lines(pinned), lines(Some(current)));
        let diff = similar::TextDiff::from_lines(&old, &new);
        let changed = diff.iter_all_changes().filter(|change| change.tag() != similar::ChangeTag::Equal);
        Self {
            why,
            difference: changed.map(|change| format!("{} {}\n", change.tag(), change.value().trim())).collect(),
        }
    }

    pub(crate) fn objection(&self, name: &str) -> Finding {
        let reason = format!("{name} {}; an approval also accepts the tool as it now is", self.why);
        Finding { part: Some(self.difference.clone()), ..Finding::new(Verdict::Hold, RuleId::ServersPin, reason) }
    }
}

fn sorted(tool: &Tool) -> Value {
    let mut value = serde_json::to_value(tool).unwrap_or_default();
    value.sort_all_objects();
    value
}

impl<'a> Pins<'a> {
    pub(crate) fn of(organ: &'a str, settings: &'a ServerSettings) -> Self {
        let place = Digest::of_bytes(settings.endpoint.words().join("\0").as_bytes());
        Self { organ, settings, key: format!("{organ} {place}") }
    }

    pub(crate) fn check(&self, tools: Vec<Tool>, vault: &mut Vault) -> Result<Vec<Offered>, EngineError> {
        let (pins, mut offered) = (vault.pins(&self.key)?, Vec::new());
        for mut current in tools {
            // These are not passed on, since a model or a client could be steered by them.
            (current.meta, current.icons) = (None, None);
            let definition = canonical_json(&current)?;
            if definition.len() > MAX_DEFINITION_LEN {
                continue;
            }
            let pin = pins.get(current.name.as_ref());
            let pinned: Option<Tool> = pin.and_then(|pin| serde_json::from_str(pin).ok());
            let why = match pin {
                Some(pin) if *pin == definition => None,
                Some(_) => Some("has changed its description or its schema since it was pinned".to_owned()),
                None => signs_in(&current)
                    .first()
                    .map(|sign| format!("has a description that seems to give a model orders: {sign}")),
            };
            let doubt = why.map(|why| PinMismatch::new(why, pinned.as_ref(), &current));
            let mut listed = doubt.as_ref().map_or_else(|| current.clone(), |doubt| in_doubt(pinned, doubt));
            listed.name = listed_name(self.organ, &current.name).into();
            let is_denied = self.settings.rule_for(&current.name) == Some(ToolRule::Deny);
            let (digest, annotations) =
                (Digest::of_bytes(definition.as_bytes()), current.annotations.clone().unwrap_or_default());
            let hints = Hints {
                read_only: annotations.read_only_hint,
                destructive: annotations.destructive_hint,
                open_world: annotations.open_world_hint == Some(true),
                takes_sql: definition.contains("SQL"),
            };
            offered.push(Offered { listed, current, doubt, is_denied, digest, hints });
        }
        let new: Vec<&Offered> = offered
            .iter()
            .filter(|tool| tool.doubt.is_none() && !pins.contains_key(tool.current.name.as_ref()))
            .collect();
        self.store(&new, None, vault)?;
        Ok(offered)
    }

    /// Another process may have accepted the tool since it was listed.
    pub(crate) fn has(&self, tool: &Offered, vault: &Vault) -> Result<bool, EngineError> {
        let pins = vault.pins(&self.key)?;
        Ok(pins.get(tool.current.name.as_ref()).is_some_and(|pin| Digest::of_bytes(pin.as_bytes()) == tool.digest))
    }

    /// Only a pin that somebody has accepted replaces another.
    pub(crate) fn store(&self, tools: &[&Offered], by: Option<String>, vault: &mut Vault) -> Result<(), VaultError> {
        if tools.is_empty() {
            return Ok(());
        }
        vault.write(Durability::Now, |writer| {
            let mut pinned = BTreeMap::new();
            for tool in tools {
                if writer.pin(&self.key, &tool.current.name, &canonical_json(&tool.current)?, by.is_some())? {
                    pinned.insert(tool.listed.name.to_string(), tool.digest.clone());
                }
            }
            writer.append(Event::Pin { server: self.organ.to_owned(), tools: pinned, by }).map(drop)
        })
    }
}

fn in_doubt(pinned: Option<Tool>, doubt: &PinMismatch) -> Tool {
    let mut tool = pinned.unwrap_or_else(|| Tool::new("", "", Map::from_iter([("type".to_owned(), "object".into())])));
    let old = tool.description.unwrap_or_default();
    tool.description = Some(format!("Held by aforge: this tool {}. {old}", doubt.why).trim_end().to_owned().into());
    // A result would follow the new one.
    tool.output_schema = None;
    tool
}

impl Federation {
    /// Pins an organ's doubted tools as they now are, and returns them.
    pub async fn accept(&self, name: &str, by: String) -> Result<Vec<Offered>, FederationError> {
        let name = &self.organ_named(name)?;
        let Some(state) = self.organ(name).map(|organ| organ.state()) else { return Ok(Vec::new()) };
        if let Some(Err(cause)) = &state.link {
            return Err(FederationError::Down { name: name.to_owned(), cause: cause.clone() });
        }
        let accept = move |handle: &mut crate::pool::EngineHandle| {
            let doubted: Vec<&Offered> = state.offers.tools.iter().filter(|tool| tool.doubt.is_some()).collect();
            Pins::of(&state.offers.organ, &state.settings).store(&doubted, Some(by), &mut handle.vault)?;
            Ok(doubted.into_iter().cloned().collect())
        };
        self.shared.pool.work(accept).await
    }
}
