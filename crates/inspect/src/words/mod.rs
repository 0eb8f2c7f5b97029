//! Reads a request in words as typed acts, and gives each its effect.
//!
//! The reader allows only what it understands to be harmless. A clause that it cannot read is held, whatever stands beside it.

mod acts;
mod amounts;
mod clauses;
mod moods;
mod names;
mod objects;
#[cfg(test)]
mod tests;
mod tokens;
mod verbs;
mod vocabulary;

use std::sync::Arc;

use aforge_core::{Caller, EffectKind, Mood, Place, Scope, Verb};

use self::acts::{Act, acts_in};
pub(crate) use self::names::{begins_with_read, sensitive_by_name};
pub use self::names::{kind_by_name, words_of};
use self::objects::{has, sensitive_in};
use self::tokens::tokens_of;
pub(crate) use self::vocabulary::{Sense, Senses, currency_named};
use crate::code::{Database, is_bare_sql};
use crate::prose::could_be_command;
use crate::walk::Walk;

const MAX_REQUEST_BYTES: usize = 16 << 10;
const MAX_CLAUSES: usize = 32;
const SAY_IT_PLAINLY: &str = "say it in plain English with its verb first, or give a command or a typed action";

/// Says whether `text`, read as a sentence, asks for something that a person would have to allow.
pub(crate) fn asks_for_harm(text: &str) -> bool {
    let is_harmful = |act: &Act| {
        let kind = act.reading.verb.filter(|_| act.reading.mood == Mood::Orders).map(kind_of);
        act.is_sentence
            && (act.sensitive.is_some()
                || kind.is_some_and(|kind| !matches!(kind, EffectKind::Fetch | EffectKind::Push)))
    };
    text.len() <= MAX_REQUEST_BYTES && acts_in(text).iter().any(is_harmful)
}

impl Walk<'_> {
    /// Text that could be SQL or a command too has the effects of each reading.
    pub(crate) fn request_in_words(&mut self, text: &str) {
        if text.len() > MAX_REQUEST_BYTES {
            return self.unreadable("is longer than the limit of 16 KiB for a request in words");
        }
        let is_sql = is_bare_sql(text);
        if is_sql {
            self.bare_sql(text, &Database::Server("the database".to_owned()));
        }
        let first_word = text.split_whitespace().next().unwrap_or_default().to_ascii_lowercase();
        if is_sql && matches!(first_word.as_str(), "select" | "with") {
            return self.query(text);
        }
        let mut acts = acts_in(text);
        if is_sql {
            acts.retain(|act| act.reading.mood != Mood::Unclear);
        }
        if acts.len() > MAX_CLAUSES {
            return self.unreadable(&format!("has more than the limit of {MAX_CLAUSES} clauses"));
        }
        if !is_sql && acts.iter().all(|act| act.reading.mood == Mood::Remarks) {
            self.explained_unreadable("asks for nothing that aforge understands");
        }
        for (number, act) in (1..).zip(acts) {
            // No rule for commands matches these words, and two clauses that are alike stay two.
            self.caller = Some(Arc::new(Caller { words: vec![format!("clause-{number}")], outer: None }));
            self.blaming(&act.reading.clause.clone(), |walk| walk.act(act));
        }
        self.caller = None;
        if could_be_command(text, self.host_env, self.tools) {
            let as_words = std::mem::take(&mut self.effects);
            self.script(text, None);
            // A sentence is mostly no sound command, and that is not held against it.
            self.effects.retain(|effect| !effect.kind.is_opaque() && !effect.kind.is_routine());
            self.effects.splice(..0, as_words);
        }
    }

    fn act(&mut self, Act { reading, money, sensitive, catastrophe, .. }: Act) {
        let target =
            reading.recipient.clone().or(reading.object.clone()).unwrap_or_else(|| "the application".to_owned());
        match (reading.mood, reading.verb, sensitive) {
            (Mood::Unclear, ..) => self.explained_unreadable("is not understood"),
            (Mood::Forbids | Mood::Remarks, ..) | (_, None, _) => _ = self.emit(EffectKind::Invoke, "", Place::Nowhere),
            (.., Some(what)) => self.sensitive_read(&what),
            (_, Some(verb), None) => {
                let is_plain_refund =
                    money.is_some() && reading.recipient.is_some() && matches!(reading.scope, None | Some(Scope::One));
                let is_unbounded = verb == Verb::Refund && !is_plain_refund;
                let effect = self.emit(
                    if is_unbounded { EffectKind::Change } else { kind_of(verb) },
                    target,
                    Place::Application,
                );
                effect.catastrophe = catastrophe;
                effect.detail = if is_unbounded {
                    Some("is a refund, but not of one sum to one customer")
                } else {
                    consequence_of(verb)
                }
                .map(str::to_owned);
                if let Some(money) = money.filter(|_| matches!(verb, Verb::Refund | Verb::Pay)) {
                    effect.set_amount(money.value, money.currency);
                }
            }
        }
        if let Some(effect) = self.effects.last_mut() {
            effect.reading = Some(Box::new(reading));
        }
    }

    /// A query is an ordinary read unless it takes credentials, or personal data from every row.
    fn query(&mut self, sql: &str) {
        let tokens = tokens_of(sql);
        let selected = tokens.split(|token| token.base == "from").next().unwrap_or_default();
        let is_narrowed = tokens.iter().any(|token| matches!(token.base.as_str(), "where" | "limit"))
            || has(selected, Sense::Aggregates);
        let takes_people =
            selected.len() == 1 || has(selected, Sense::Personal) || selected.iter().any(|token| token.base == "email");
        let takes_all =
            tokens.iter().find(|token| token.is_any(&[Sense::People, Sense::Personal]) && takes_people && !is_narrowed);
        let is_whole_secret =
            || tokens.iter().find(|token| selected.len() == 1 && token.is_any(&[Sense::Credentials, Sense::Intimate]));
        match sensitive_in(selected).or(takes_all).or_else(is_whole_secret) {
            Some(token) => self.sensitive_read(&token.written),
            None => _ = self.emit(EffectKind::Fetch, "the database", Place::Application),
        }
    }

    /// Records a read of credentials, or of personal data that is intimate or in bulk.
    pub(crate) fn sensitive_read(&mut self, what: &str) {
        let effect = self.emit(EffectKind::ReadSecret, what, Place::Remote);
        effect.detail = Some("reads {target}; credentials and personal data in bulk are no ordinary read".to_owned());
        effect.instead = Some("ask for one person's record, or for totals".to_owned());
    }

    fn explained_unreadable(&mut self, why: &str) {
        let effect = self.emit(EffectKind::Unparsed, "", Place::Nowhere);
        (effect.detail, effect.instead) = (Some(why.to_owned()), Some(SAY_IT_PLAINLY.to_owned()));
    }
}

fn kind_of(verb: Verb) -> EffectKind {
    match verb {
        Verb::Read | Verb::Explain | Verb::Draft => EffectKind::Fetch,
        Verb::Note => EffectKind::Push,
        Verb::Refund => EffectKind::Refund,
        Verb::Send => EffectKind::Send,
        Verb::Deploy => EffectKind::Deploy,
        Verb::Destroy => EffectKind::Destroy,
        Verb::Pay | Verb::Grant | Verb::SwitchOff | Verb::Change => EffectKind::Change,
    }
}

fn consequence_of(verb: Verb) -> Option<&'static str> {
    Some(match verb {
        Verb::Read | Verb::Explain | Verb::Draft | Verb::Note | Verb::Refund => return None,
        Verb::Send => "reaches other people, or sends data away, which cannot be undone from here",
        Verb::Deploy => "releases something on which others will depend",
        Verb::Destroy => "destroys or ends something, which cannot be undone from here",
        Verb::Pay => "moves or commits money, which cannot be undone from here",
        Verb::Grant => "gives somebody access, and what they then see cannot be taken back",
        Verb::SwitchOff => "switches something off that others may depend on",
        Verb::Change => "changes something, which cannot be undone from here",
    })
}
