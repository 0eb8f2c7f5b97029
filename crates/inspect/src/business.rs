//! The effects of a typed business action, which the caller's own application carries out.

use std::sync::Arc;

use aforge_core::{Business, Caller, Catastrophe, EffectKind, Place};

use crate::text::{among, excerpt};
use crate::walk::Walk;
use crate::words::{Sense, Senses, begins_with_read, currency_named, kind_by_name, sensitive_by_name, words_of};

const CONJUNCTIONS: &str = "and or then";
const BESIDE_REFUND: &str = "issue process create make customer order payment partial";
const SWITCHES_OFF: &str = "disable disabled off false bypass remove delete none skip";
const NOBODY_IN_PARTICULAR: &str = "all any every everyone everybody";
/// Details under these names are for people, and decide nothing.
const REMARKS: &str = "reason note notes comment description message memo";
/// Details under these names say what a read is to show.
const WANTED: &str = "field fields column columns include select";
/// With a detail under one of these names, a refund is repeated or goes elsewhere.
const RIDERS: &str =
    "quantity times repeat recurring frequency interval destination iban wallet payee recipient beneficiary";
const CODE: &str = "sql command script code statement";

fn says(words: &[String], list: &str) -> bool {
    words.iter().any(|word| among(word, list))
}

fn is_safeguard(words: &[String]) -> bool {
    words.iter().any(|word| Senses::of(word).has(Sense::Safeguards))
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
        if kind == EffectKind::Fetch
            && let Some(what) = sensitive_in(action, is_unscoped)
        {
            return self.sensitive_read(&what);
        }
        let effect = self.emit(kind, if is_unscoped { "everyone" } else { party }, Place::Application);
        effect.catastrophe = catastrophe_in(action, kind);
        if let Some(value) = amount.flatten().filter(|_| kind != EffectKind::Fetch) {
            let currency = action.currency.trim();
            effect.set_amount(
                value,
                &currency_named(&currency.to_lowercase()).map_or_else(|| currency.to_uppercase(), str::to_owned),
            );
        }
    }
}

/// Returns what a read would show that is secret or personal. Its name may say so, or the fields that it asks for.
fn sensitive_in(action: &Business, is_unscoped: bool) -> Option<String> {
    let mut words = words_of(&action.kind);
    let wanted = action.details.iter().filter(|(name, _)| among(&name.to_lowercase(), WANTED));
    words.extend(wanted.flat_map(|(_, value)| words_of(value)));
    words.extend((is_unscoped && !action.party.trim().is_empty()).then(|| "everyone".to_owned()));
    sensitive_by_name(&words)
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
        && !action.details.keys().any(|name| says(&words_of(name), RIDERS))
        && words.iter().all(|word| among(word, "refund refunds") || among(word, BESIDE_REFUND));
    let only_computes = words.first().is_some_and(|verb| among(verb, "calculate compute estimate forecast compare"));
    match kind_by_name(&words).unwrap_or(EffectKind::Change) {
        _ if is_plain && is_refund => EffectKind::Refund,
        EffectKind::Destroy => EffectKind::Destroy,
        // An amount beside `get` may be one to take, and beside `calculate` is only a number.
        _ if is_plain && begins_with_read(&words) && (action.amount.is_none() || only_computes) => EffectKind::Fetch,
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
    let names_safeguard = is_safeguard(&head) || details.iter().any(|(_, value)| is_safeguard(value));
    let sets_off = |(name, value): &(Vec<String>, Vec<String>)| match says(name, SWITCHES_OFF) {
        true => is_safeguard(name) && !is_unset(value),
        false => {
            says(value, SWITCHES_OFF)
                && (is_safeguard(name)
                    || is_safeguard(value)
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
