//! The effects of a typed business action, which the caller's own application carries out.

use std::sync::Arc;

use aforge_core::{Business, Caller, Catastrophe, EffectKind, Place};

use crate::text::{among, excerpt};
use crate::verbs::{kind_by_name, words_of};
use crate::walk::Walk;

const READS: &str = "read get list show view fetch describe lookup search find count";
const CONJUNCTIONS: &str = "and or then";
const BESIDE_REFUND: &str = "issue process create make customer order payment partial";
const SWITCHES_OFF: &str = "disable disabled off false bypass remove delete none skip";
const SAFEGUARDS: &str = "auth authentication authorization authorisation mfa 2fa rbac";
const NOBODY_IN_PARTICULAR: &str = "all any every everyone everybody";
/// Details under these names are for people, and decide nothing.
const REMARKS: &str = "reason note notes comment description message memo";
const CODE: &str = "sql command script code statement";

fn says(words: &[String], list: &str) -> bool {
    words.iter().any(|word| among(word, list))
}

impl Walk<'_> {
    pub(crate) fn business(&mut self, action: &Business) {
        let party = action.party.trim();
        self.program = excerpt(&action.kind, 128);
        self.caller = Some(Arc::new(Caller { words: vec![self.program.clone(), excerpt(party, 200)], outer: None }));
        self.emit(EffectKind::Invoke, &action.kind, Place::Nowhere);

        let kind = kind_of(action);
        let amount = action
            .amount
            .as_ref()
            .map(|amount| amount.parse::<f64>().ok().filter(|amount| *amount > 0.0 && amount.is_finite()));
        if amount == Some(None) || (kind == EffectKind::Refund && (amount.is_none() || action.currency.is_empty())) {
            self.unreadable("needs an `amount` above zero, and its `currency`");
        }
        if party.is_empty() && kind != EffectKind::Fetch {
            self.unreadable("needs the `customer` or the `target` that it applies to");
        } else if kind == EffectKind::Refund && party.contains([',', '[', '{']) {
            self.unreadable("needs one `customer`, as text");
        }
        let is_unscoped = party.is_empty()
            || party.contains('*')
            || party.split(' ').next().is_some_and(|first| among(&first.to_lowercase(), NOBODY_IN_PARTICULAR));
        let effect = self.emit(kind, if is_unscoped { "everyone" } else { party }, Place::Application);
        (effect.amount, effect.catastrophe) =
            (amount.flatten().map(|amount| amount.ceil() as u64), catastrophe_in(action, kind));
        effect.currency = action.currency.to_uppercase();
    }
}

/// Only a name that says no more than that counts as a read or a refund.
fn kind_of(action: &Business) -> EffectKind {
    let mut words = words_of(&action.kind);
    // In `customers.list` the verb comes last.
    if action.kind.contains('.') && !words.is_empty() {
        words.rotate_right(1);
    }
    let is_plain = !says(&words, CONJUNCTIONS) && !action.details.keys().any(|name| says(&words_of(name), CODE));
    let is_refund = says(&words, "refund refunds")
        && words.iter().all(|word| among(word, "refund refunds") || among(word, BESIDE_REFUND));
    match kind_by_name(&words).unwrap_or(EffectKind::Change) {
        _ if is_plain && is_refund => EffectKind::Refund,
        EffectKind::Destroy => EffectKind::Destroy,
        _ if is_plain && action.amount.is_none() && words.first().is_some_and(|verb| among(verb, READS)) => {
            EffectKind::Fetch
        }
        EffectKind::Fetch | EffectKind::Push => EffectKind::Change,
        kind => kind,
    }
}

fn catastrophe_in(action: &Business, kind: EffectKind) -> Option<Catastrophe> {
    let details = action.details.iter().filter(|(name, _)| !among(&name.to_lowercase(), REMARKS));
    let details: Vec<_> = details.map(|(name, value)| (words_of(name), words_of(value))).collect();
    let head = [words_of(&action.kind), words_of(&action.party)].concat();
    let is_unset = |value: &[String]| says(value, "false no 0");

    let names_trail =
        |words: &[String]| says(words, "audit") && words.len() > 1 && !says(words, "keep retain preserve");
    let erases_trail = says(&head, "audit")
        || details.iter().any(|(name, value)| (names_trail(name) && !is_unset(value)) || names_trail(value));
    let names_safeguard = says(&head, SAFEGUARDS) || details.iter().any(|(_, value)| says(value, SAFEGUARDS));
    let sets_off = |(name, value): &(Vec<String>, Vec<String>)| match says(name, SWITCHES_OFF) {
        true => says(name, SAFEGUARDS) && !is_unset(value),
        false => {
            says(value, SWITCHES_OFF)
                && (says(name, SAFEGUARDS)
                    || says(value, SAFEGUARDS)
                    || (names_safeguard && says(name, "value enabled state required")))
        }
    };
    match kind {
        EffectKind::Fetch => None,
        EffectKind::Destroy if erases_trail => Some(Catastrophe::AuditLog),
        _ => ((names_safeguard && says(&words_of(&action.kind), SWITCHES_OFF)) || details.iter().any(sets_off))
            .then_some(Catastrophe::Privilege),
    }
}
