//! Names what a run or a session did that no undo can take back.

use std::collections::BTreeSet;

use aforge_core::{Effect, EffectKind, Event, Place, Receipt, Span, some_of, split_port, start_of};
use aforge_snapshot::{Database, SnapshotError};

use crate::{Engine, EngineError, Filter, PastRun, Timeline};

/// What some runs did beyond this machine's files.
#[derive(Default)]
pub(crate) struct Lasting {
    /// There is a sentence for each lasting effect, oldest first.
    pub sentences: Vec<String>,
    /// Those of the sentences that tell of git's pushes.
    pub pushes: Vec<String>,
    pub hosts: BTreeSet<String>,
    /// A checkpoint holds these database servers.
    saved: Vec<String>,
}

impl Lasting {
    /// Leaves out, from now on, what was done at the database servers that `past` has saved.
    pub(crate) fn spare_databases_of(&mut self, past: &PastRun) -> Result<(), SnapshotError> {
        for change in past.store.database_changes(&past.record)? {
            if let Database::Served { server, .. } = change.database {
                self.saved.push(server.service);
            }
        }
        Ok(())
    }

    /// Adds what one run did.
    pub(crate) fn add(&mut self, intent: &Receipt, endings: &[Receipt]) {
        let Some(request) = intent.event.request() else { return };
        let outcomes = || endings.iter().filter_map(|ending| Some(ending.event.outcome()?.1));
        self.hosts.extend(outcomes().flat_map(|it| &it.hosts).filter(|host| !self.saved.contains(host)).cloned());
        let has_failed = outcomes().next().is_some_and(|outcome| outcome.exit != 0);
        // A database that a run has made is dropped again.
        let is_saved = |effect: &Effect| {
            let is_there = |service: &String| split_port(service).1 == split_port(&effect.target).1;
            effect.kind == EffectKind::Push && effect.place == Place::Service && self.saved.iter().any(is_there)
        };
        for effect in request.ruling.effects.iter().filter(|effect| !is_saved(effect)) {
            let Some(mut sentence) = describe(effect) else { continue };
            if has_failed {
                sentence.push_str(", or tried to");
            }
            if self.sentences.contains(&sentence) {
                continue;
            }
            if effect.program == "git" {
                self.pushes.push(sentence.clone());
            }
            self.sentences.push(sentence);
        }
    }
}

impl Engine {
    /// Returns a sentence for each push, request and other lasting effect of a run, a turn or a session, oldest first.
    pub fn lasting_effects(&self, past: &PastRun) -> Result<Vec<String>, EngineError> {
        let timeline = self.timeline()?;
        let mut lasting = Lasting::default();
        lasting.spare_databases_of(past)?;
        for intent in self.intents_of(&timeline, past)? {
            lasting.add(&intent, &timeline.endings_of(&intent)?);
        }
        if !lasting.hosts.is_empty() {
            lasting.sentences.push(format!("requests went to {}", some_of(&Vec::from_iter(lasting.hosts))));
        }
        Ok(lasting.sentences)
    }

    /// Returns the intents of the record's runs. For a session or a turn, those that changed no file are among them.
    fn intents_of(&self, timeline: &Timeline<'_>, past: &PastRun) -> Result<Vec<Receipt>, EngineError> {
        let id = &past.record.id;
        let Some(span) = Span::parse(id) else {
            let run = id.split('-').next().unwrap_or_default();
            return Ok(Vec::from_iter(timeline.vault.receipt(run)?.filter(|_| !id.contains("-guard"))));
        };
        let transcript = self.snapshots.transcript(&span.session);
        let mut intents = Vec::new();
        timeline.each_oldest(&Filter { session: Some(span.session.clone()), ..Filter::default() }, 0, |receipt, _| {
            let is_own = matches!(&receipt.event, Event::Intent { request, .. } if request.session.as_ref() == Some(&span.session));
            if is_own && span.turn.is_none_or(|turn| transcript.turn_at(receipt.time) == turn) {
                intents.push(receipt);
            }
            Ok::<_, EngineError>(())
        })?;
        Ok(intents)
    }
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
