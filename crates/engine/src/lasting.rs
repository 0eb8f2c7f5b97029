//! Names what a run or a session did that no undo can take back.

use std::collections::BTreeSet;

use aforge_core::{Effect, EffectKind, Event, Operation, Place, Receipt, some_of, split_port, start_of};
use aforge_snapshot::Database;
use aforge_vault::Vault;

use crate::{Engine, EngineError, PastRun};

/// A session's runs are looked for among all the receipts since its first record, and this many before that.
const RECEIPTS_SEARCHED: u32 = 5000;
const MAX_OUTCOMES: u32 = 4;

impl Engine {
    /// Returns a sentence for each push, request and other lasting effect of the run or the session, oldest first.
    pub fn lasting_effects(&self, past: &PastRun) -> Result<Vec<String>, EngineError> {
        let vault = self.vault()?;
        let mut sentences = Vec::new();
        let mut hosts = BTreeSet::new();
        let mut saved = Vec::new();
        for change in past.store.database_changes(&past.record)? {
            if let Database::Served { server, .. } = change.database {
                saved.push(server.service);
            }
        }
        // A database that a run has made is dropped again.
        let is_saved = |effect: &Effect| {
            let is_there = |service: &String| split_port(service).1 == split_port(&effect.target).1;
            effect.kind == EffectKind::Push && effect.place == Place::Service && saved.iter().any(is_there)
        };
        for intent in intents_of(&vault, past)? {
            let Some(request) = intent.event.request() else { continue };
            for sentence in request.ruling.effects.iter().filter(|effect| !is_saved(effect)).filter_map(describe) {
                if !sentences.contains(&sentence) {
                    sentences.push(sentence);
                }
            }
            for ending in vault.receipts_about(&intent.id, MAX_OUTCOMES)? {
                hosts.extend(ending.event.outcome().into_iter().flat_map(|(_, outcome)| outcome.hosts.clone()));
            }
        }
        hosts.retain(|host| !saved.contains(host));
        if !hosts.is_empty() {
            sentences.push(format!("requests went to {}", some_of(&Vec::from_iter(hosts))));
        }
        Ok(sentences)
    }
}

/// Returns the intents of the record's runs. For a session, those that changed no file are among them.
fn intents_of(vault: &Vault, past: &PastRun) -> Result<Vec<Receipt>, EngineError> {
    let first = past.record.run_ids().first().and_then(|id| id.split('-').next()).unwrap_or_default();
    if !past.record.id.starts_with(Operation::SESSION) {
        return Ok(Vec::from_iter(vault.receipt(first)?.filter(|_| !past.record.id.contains("-guard"))));
    }
    let mut intents = Vec::new();
    let mut left_to_search = None;
    vault.each_before(vault.size()?, |_, receipt| {
        left_to_search =
            if receipt.id == first { Some(RECEIPTS_SEARCHED) } else { left_to_search.map(|left: u32| left - 1) };
        if matches!(&receipt.event, Event::Intent { request, .. } if request.session == past.record.session) {
            intents.push(receipt);
        }
        Ok(left_to_search != Some(0))
    })?;
    intents.reverse();
    Ok(intents)
}

fn describe(effect: &Effect) -> Option<String> {
    let verb = match effect.kind {
        _ if effect.place == Place::Scratch && !effect.kind.is_outward() => return None,
        _ if effect.place == Place::Database => return None,
        EffectKind::Push if effect.target == effect.program => "may have added something through",
        EffectKind::Push => "pushed to the remote",
        EffectKind::Send => "sent data to",
        EffectKind::Change | EffectKind::Refund => "changed something at",
        EffectKind::Destroy => "destroyed something at",
        EffectKind::Publish | EffectKind::Deploy => "released to",
        EffectKind::Administer | EffectKind::Elevate => "changed this machine through",
        kind if kind.changes_files() && effect.place == Place::Remote => "changed, on another machine,",
        _ => return None,
    };
    Some(format!("`{}` {verb} {}", start_of(&effect.part, 100), effect.target))
}
