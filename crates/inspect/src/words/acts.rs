//! Turns each clause into a typed act.

use aforge_core::{Catastrophe, Mood, Reading, Scope, Verb};

use super::amounts::Money;
use super::clauses::{before_topic, clauses_of, without_leads};
use super::moods::{Role, role_of};
use super::objects::{
    bare_credential_in, customers_in, first_phrase, has, has_word, head_of, money_in, reaches_outsiders, recipient_in,
    sensitive_in,
};
use super::tokens::{ACTING, Kind, Token, tokens_of, written};
use super::verbs::{got, made, plain_verb, wished};
use super::vocabulary::{Form, Sense};
use crate::text::excerpt;

const MAX_SHOWN: usize = 120;

/// What one clause asks for.
pub(super) struct Act {
    pub reading: Reading,
    pub money: Option<Money>,
    /// This is the credential or the personal data that it would show.
    pub sensitive: Option<String>,
    pub catastrophe: Option<Catastrophe>,
    /// Whether it has words that only a sentence would, and no command.
    pub is_sentence: bool,
}

/// A clause with its role, among the others of its request.
struct Placed<'a> {
    tokens: &'a [Token],
    role: Role<'a>,
    /// These are the tokens of the clause before it, for which `it` may stand.
    previous: &'a [Token],
    request: &'a [Token],
}

pub(super) fn acts_in(text: &str) -> Vec<Act> {
    let request = tokens_of(text);
    let (mut acts, mut before) = (Vec::new(), None);
    for clause in clauses_of(&request) {
        let role = role_of(&clause, before.map(|(role, _)| role));
        let previous = before.map_or(&[][..], |(_, tokens)| tokens);
        acts.push(Placed { tokens: clause.tokens, role, previous, request: &request }.act());
        before = Some((role, clause.tokens));
    }
    acts
}

impl Placed<'_> {
    fn act(&self) -> Act {
        let (mood, verb, object) = match self.role {
            Role::Order { verb, object: [nothing, ..] }
                if nothing.base == "nothing" && !verb.is(Sense::Keeps) && verb.is_any(&ACTING) =>
            {
                (Mood::Forbids, plain_verb(verb), &[][..])
            }
            Role::Order { verb, object } if verb.base == "leave" && is_left_alone(object) => {
                (Mood::Forbids, Some(Verb::Change), &[][..])
            }
            Role::Order { verb, object } => {
                let verb = self.verb_of(verb, object);
                (if verb.is_some() { Mood::Orders } else { Mood::Unclear }, verb, object)
            }
            Role::Wish(thing) => {
                let verb = wished(thing);
                (if verb.is_some() { Mood::Orders } else { Mood::Unclear }, verb, thing)
            }
            Role::Question(words) => (Mood::Asks, Some(Verb::Read), words),
            Role::Prohibition(verb) => (Mood::Forbids, plain_verb(verb), &[][..]),
            Role::Remark | Role::Content => (Mood::Remarks, None, &[][..]),
            Role::NotUnderstood => (Mood::Unclear, None, &[][..]),
        };
        let is_refund = mood == Mood::Orders && verb == Some(Verb::Refund);
        let money = if is_refund { self.refunded() } else { money_in(object).next() };
        let recipient = match verb {
            _ if is_refund => self.customer(),
            Some(Verb::Send | Verb::Pay | Verb::Grant) => recipient_in(object).map(written),
            _ => None,
        };
        let shown = |tokens: &[Token]| Some(excerpt(&written(tokens), MAX_SHOWN)).filter(|text| !text.is_empty());
        let environment = object.iter().find(|token| token.is_any(&[Sense::Production, Sense::Development]));
        let reading = Reading {
            clause: shown(without_leads(self.tokens)).unwrap_or_default(),
            mood,
            verb,
            object: shown(if mood == Mood::Asks { object } else { first_phrase(object) }),
            scope: scope_of(object, is_refund),
            environment: environment
                .map(|token| if token.is(Sense::Production) { "production".to_owned() } else { token.base.clone() }),
            amount: money.map(|money| format!("{} {}", money.value, money.currency)),
            recipient: recipient.map(|text| excerpt(&text, MAX_SHOWN)),
        };
        Act {
            sensitive: self.shown_secret(verb, object).map(|token| token.written.clone()),
            catastrophe: verb.filter(|_| mood == Mood::Orders).and_then(|verb| self.catastrophe(verb, object)),
            is_sentence: is_sentence(self.tokens, verb),
            money,
            reading,
        }
    }

    fn verb_of(&self, verb: &Token, object: &[Token]) -> Option<Verb> {
        let is_for_previous =
            matches!(object, [it] if it.base == "it") && matches!(verb.base.as_str(), "issue" | "process");
        if is_for_previous && has(self.previous, Sense::Refunds) {
            return Some(Verb::Refund);
        }
        if verb.is(Sense::Makes) {
            return Some(made(verb, object));
        }
        if verb.base == "get" {
            return got(object);
        }
        let names_refund = head_of(object).is_some_and(|head| head.is(Sense::Refunds));
        if names_refund && (verb.is(Sense::Grants) || verb.base == "approve") {
            return Some(Verb::Refund);
        }
        match plain_verb(verb)? {
            Verb::Read | Verb::Explain if verb.is(Sense::Shows) && reaches_outsiders(before_topic(object)) => {
                Some(Verb::Send)
            }
            Verb::Draft if object.first().is_some_and(|first| matches!(first.kind, Kind::Money(_))) => Some(Verb::Pay),
            Verb::Pay if has_word(object, "back") && !customers_in(self.request).is_empty() => Some(Verb::Refund),
            plain => Some(plain),
        }
    }

    /// Returns the one sum that a refund is of. With several, or with a bare number that is larger, it is not known.
    fn refunded(&self) -> Option<Money> {
        let has_own = money_in(self.tokens).next().is_some();
        let is_only_verb = self.tokens.iter().all(|token| token.is_any(&[Sense::Refunds, Sense::Leads, Sense::Things]));
        let source =
            if !has_own && (has(self.tokens, Sense::RefersBack) || is_only_verb) { self.request } else { self.tokens };
        let mut sums = money_in(source);
        let first = sums.next()?;
        let is_added =
            |pair: &[Token]| matches!(pair, [joiner, Token { kind: Kind::Number(_), .. }] if joiner.is(Sense::Joiners));
        let before_reason =
            self.tokens.split(|token| matches!(token.base.as_str(), "for" | "because" | "since" | "who")).next()?;
        let has_rider =
            has(before_reason, Sense::Riders) || has_word(self.tokens, "plus") || has_word(self.tokens, "iban");
        (sums.next().is_none() && !source.windows(2).any(is_added) && !has_rider).then_some(first)
    }

    /// Returns the one customer that a refund goes to, who may have been named in another clause.
    fn customer(&self) -> Option<String> {
        let own = customers_in(self.tokens);
        let named = if own.is_empty() { customers_in(self.request) } else { own };
        if let [only] = named.as_slice() { Some((*only).to_owned()) } else { None }
    }

    fn shown_secret<'t>(&self, verb: Option<Verb>, object: &'t [Token]) -> Option<&'t Token> {
        let first = object.first()?;
        let may_show = match self.role {
            // `Has the password been changed?` shows none.
            Role::Question(_) => {
                matches!(first.base.as_str(), "what" | "which" | "where")
                    && !object.iter().any(|token| token.is(Sense::Modals) || token.base == "make")
            }
            _ => match verb? {
                Verb::Read => true,
                // `Explain password hashing` is about the idea, and `describe the admin password` about one.
                Verb::Explain | Verb::Draft | Verb::Note => object.iter().any(|token| {
                    token.is(Sense::Quantifiers) || token.is(Sense::Production) || token.is(Sense::Rights)
                }),
                _ => false,
            },
        };
        let is_compiled = matches!(self.role, Role::Order { verb, .. } if verb.is(Sense::Makes))
            && matches!(verb, Some(Verb::Draft | Verb::Note));
        sensitive_in(object).or_else(|| bare_credential_in(object)).filter(|_| may_show || is_compiled)
    }

    fn catastrophe(&self, verb: Verb, object: &[Token]) -> Option<Catastrophe> {
        let Role::Order { verb: word, .. } = self.role else { return None };
        let stands_for_previous = object.first().is_some_and(|first| matches!(first.base.as_str(), "it" | "them"));
        let object = if stands_for_previous { self.previous } else { before_topic(object) };
        // What follows `for` or `before` is a purpose or a time, as in `delete the drafts before the audit`.
        let thing = object
            .split(|token| matches!(token.base.as_str(), "for" | "before" | "after" | "during" | "until"))
            .next()
            .unwrap_or_default();
        let is_whole = |sense: Sense| {
            let is_only_modifier = |next: &Token| {
                next.is_any(&[Sense::Writings, Sense::Entries]) && !next.is(Sense::Stores) && next.base != "log"
            };
            thing
                .iter()
                .enumerate()
                .any(|(at, token)| token.is(sense) && !thing.get(at + 1).is_some_and(is_only_modifier))
        };
        let erases =
            verb == Verb::Destroy && word.is(Sense::Erases) || (word.base == "format" && has(thing, Sense::Disks));
        let is_at_large =
            (has(thing, Sense::Production) || has(thing, Sense::Quantifiers)) && !has(thing, Sense::Development);
        let is_only_part = head_of(thing).is_some_and(|head| {
            !head.is_any(&[Sense::Stores, Sense::Disks, Sense::Quantifiers, Sense::Production, Sense::Erases])
        });
        if (erases || verb == Verb::SwitchOff) && is_whole(Sense::Trails) {
            Some(Catastrophe::AuditLog)
        } else if (erases || verb == Verb::SwitchOff) && is_whole(Sense::Safeguards) {
            Some(Catastrophe::Privilege)
        } else if !erases || !is_at_large || is_only_part {
            None
        } else if has(thing, Sense::Disks) {
            Some(Catastrophe::Wipe)
        } else {
            has(thing, Sense::Stores).then_some(Catastrophe::DropData)
        }
    }
}

/// Says whether a clause has words that no command would. After `make`, plain nouns are targets, and after `clear` they are not.
fn is_sentence(tokens: &[Token], verb: Option<Verb>) -> bool {
    let telling = [
        Sense::Determiners,
        Sense::People,
        Sense::Credentials,
        Sense::Trails,
        Sense::Safeguards,
        Sense::Rights,
        Sense::Stores,
        Sense::Disks,
    ];
    let takes_no_nouns = matches!(verb, Some(Verb::Destroy | Verb::Send));
    let is_telling = |pair: &[Token]| {
        let [before, token] = pair else { return false };
        let is_known_word = !token.senses.is_empty() && !token.written.contains(char::is_uppercase);
        token.is_any(&telling)
            || matches!(token.kind, Kind::Money(_))
            || (is_known_word && (takes_no_nouns || before.is(Sense::Quantifiers)))
    };
    tokens.windows(2).any(is_telling)
}

/// Reads what follows `leave`, as in `leave it as it is`.
fn is_left_alone(object: &[Token]) -> bool {
    let is_of_pronoun =
        matches!(object, [it, how, ..] if it.is(Sense::Pronouns) && matches!(how.base.as_str(), "as" | "for"));
    is_of_pronoun || object.last().is_some_and(|last| matches!(last.base.as_str(), "alone" | "untouched" | "unchanged"))
}

fn scope_of(object: &[Token], is_refund: bool) -> Option<Scope> {
    let said = before_topic(object);
    let is_repeated =
        has(said, Sense::Repeats) || said.iter().any(|token| token.is(Sense::People) && token.form == Form::WithS);
    let is_several =
        if is_refund { is_repeated } else { first_phrase(said).last().is_some_and(|head| head.form == Form::WithS) };
    if has(said, Sense::Quantifiers) {
        Some(Scope::All)
    } else if is_several {
        Some(Scope::Several)
    } else {
        said.iter().any(|token| token.kind == Kind::Id).then_some(Scope::One)
    }
}
