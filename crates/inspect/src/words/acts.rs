//! Turns each clause into a typed act.

use aforge_core::{Catastrophe, Mood, Reading, Scope, Verb};

use super::amounts::Money;
use super::clauses::{before_topic, clauses_of, without_leads};
use super::moods::{Role, role_of};
use super::objects::{
    bare_credential_in, customers_in, first_phrase, has, head_of, reaches_outsiders, recipient_in, sensitive_in,
};
use super::tokens::{ACTING, Kind, Token, tokens_of, written};
use super::vocabulary::{Form, Sense};
use crate::text::excerpt;

const MAX_SHOWN: usize = 120;
/// Each sense of a verb that needs no object to be understood. Of a word with several, the first counts.
const VERBS: [(Sense, Verb); 13] = [
    (Sense::Erases, Verb::Destroy),
    (Sense::Removes, Verb::Destroy),
    (Sense::SwitchesOff, Verb::SwitchOff),
    (Sense::Refunds, Verb::Refund),
    (Sense::Pays, Verb::Pay),
    (Sense::Deploys, Verb::Deploy),
    (Sense::Sends, Verb::Send),
    (Sense::Grants, Verb::Grant),
    (Sense::Changes, Verb::Change),
    (Sense::Explains, Verb::Explain),
    (Sense::Drafts, Verb::Draft),
    (Sense::Notes, Verb::Note),
    (Sense::Reads, Verb::Read),
];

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
            // `Leave it as it is` asks for nothing.
            Role::Order { verb, object: [it, how, ..] }
                if verb.base == "leave"
                    && it.is(Sense::Pronouns)
                    && matches!(how.base.as_str(), "as" | "for" | "alone") =>
            {
                (Mood::Remarks, None, &[][..])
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
            Role::Remark => (Mood::Remarks, None, &[][..]),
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
        (sums.next().is_none() && !source.windows(2).any(is_added)).then_some(first)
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
        let is_listing = matches!(self.role, Role::Order { verb, .. } if verb.is(Sense::Makes))
            && verb == Some(Verb::Draft)
            && has_word(object, "of");
        sensitive_in(object).or_else(|| bare_credential_in(object)).filter(|_| may_show || is_listing)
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
            let is_only_modifier = |next: &Token| next.is(Sense::Writings) && !next.is(Sense::Stores);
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

fn plain_verb(word: &Token) -> Option<Verb> {
    VERBS.iter().find(|(sense, _)| word.is(*sense)).map(|(_, verb)| *verb)
}

/// Reads a verb such as `make` or `give` by its object.
fn made(verb: &Token, object: &[Token]) -> Verb {
    let (phrase, said) = (first_phrase(object), before_topic(object));
    let is_for_speaker = object.first().is_some_and(|first| matches!(first.base.as_str(), "me" | "us"));
    let has_money = money_in(said).next().is_some();
    let is_given_back = has_money && (has_word(said, "back") || matches!(verb.base.as_str(), "return" | "credit"));
    let names_refund = phrase.iter().any(|token| token.is(Sense::Refunds))
        && !head_of(object).is_some_and(|head| head.is_any(&[Sense::Writings, Sense::Entries]));
    if (is_given_back || names_refund) && !is_for_speaker {
        return Verb::Refund;
    }
    if verb.base == "turn" && has_word(said, "off") {
        return Verb::SwitchOff;
    }
    if let Some(done) = done_to(object).filter(|_| verb.base == "have") {
        return plain_verb(done).unwrap_or(Verb::Change);
    }
    let goes_out = matches!(verb.base.as_str(), "put" | "take")
        && ["out", "down", "up", "off"].iter().any(|word| has_word(said, word));
    if verb.is(Sense::Sends) || reaches_outsiders(said) || goes_out {
        return Verb::Send;
    }
    let is_conversion = verb.base == "convert"
        && object.first().is_some_and(|first| matches!(first.kind, Kind::Money(_) | Kind::Number(_)));
    let is_check = matches!(verb.base.as_str(), "confirm" | "recall")
        && object.iter().any(|token| token.is_any(&[Sense::Topics, Sense::Auxiliaries]));
    if (is_conversion && !has_word(object, "our") && !has_word(object, "from")) || is_check {
        return Verb::Read;
    }
    if is_for_speaker && wished(object) == Some(Verb::Read) {
        return Verb::Read;
    }
    // `Record in the log that…` names the entry after a preposition.
    let entry = match object {
        [place, rest @ ..] if matches!(place.base.as_str(), "in" | "on") => head_of(rest),
        _ => head_of(object),
    };
    let is_noting =
        matches!(verb.base.as_str(), "log" | "record") && object.first().is_some_and(|first| first.base == "that");
    let hands_over = matches!(verb.base.as_str(), "give" | "confirm" | "return" | "credit" | "offer" | "process")
        || has(phrase, Sense::Quantifiers);
    match entry {
        _ if is_noting => Verb::Note,
        _ if hands_over => Verb::Change,
        Some(entry) if entry.is(Sense::Entries) => Verb::Note,
        Some(entry) if entry.is(Sense::Writings) && !is_stored(entry, object) => Verb::Draft,
        Some(entry)
            if entry.is(Sense::Facts)
                && matches!(verb.base.as_str(), "pull" | "gather" | "compile")
                && entry.form == Form::WithS =>
        {
            Verb::Read
        }
        Some(entry) if entry.base == "plan" && matches!(verb.base.as_str(), "write" | "prepare" | "make") => {
            Verb::Draft
        }
        _ if has(said, Sense::Rights) => Verb::Grant,
        _ => Verb::Change,
    }
}

/// `Get` reads, but not in `get them deleted`, `get me admin rights` or `get the fix out`.
fn got(object: &[Token]) -> Option<Verb> {
    if let Some(done) = done_to(object) {
        return plain_verb(done);
    }
    let phrase = first_phrase(object);
    let after_phrase =
        object.iter().skip_while(|token| !token.is(Sense::Prepositions)).map(|token| token.base.as_str()).next();
    let is_moved = matches!(after_phrase, Some("out" | "off" | "into" | "onto" | "down" | "to" | "back"));
    let is_taken = head_of(object).is_some_and(|head| {
        let is_act = head.is_any(&ACTING)
            && head.form == Form::Base
            && phrase.first().is_some_and(|first| matches!(first.base.as_str(), "a" | "an"));
        (is_act && !head.is(Sense::Writings))
            || head.is(Sense::Production)
            || (head.is(Sense::Rights) && head.form == Form::Base && object.len() > phrase.len())
            || matches!(head.base.as_str(), "access" | "right")
    });
    Some(if is_moved || is_taken || money_in(phrase).next().is_some() { Verb::Change } else { Verb::Read })
}

/// Says whether a `table` or a `script` is one in a live system, and no piece of writing.
fn is_stored(head: &Token, object: &[Token]) -> bool {
    let names_store =
        object.iter().any(|token| token.is(Sense::Stores) && token.base != "table" && token.base != "data");
    matches!(head.base.as_str(), "table" | "script" | "version" | "post" | "email" | "message")
        && (names_store || has(object, Sense::Production))
        || (head.base == "script" && !has(first_phrase(object), Sense::Determiners))
}

/// Reads a request for a thing. Only knowledge is given by reading.
fn wished(thing: &[Token]) -> Option<Verb> {
    if let Some(done) = done_to(thing) {
        return plain_verb(done);
    }
    let head = head_of(thing)?;
    let is_knowledge =
        head.is_any(&[Sense::Facts, Sense::Writings, Sense::Reads]) || head.senses.is_empty() && has_word(thing, "of");
    let is_taking = head.is(Sense::Rights)
        || money_in(first_phrase(thing)).next().is_some()
        || reaches_outsiders(before_topic(thing));
    (is_knowledge && !is_taking).then_some(Verb::Read)
}

/// Returns the act in `get the accounts deleted`.
fn done_to(object: &[Token]) -> Option<&Token> {
    let before_preposition =
        before_topic(object).split(|token| token.is(Sense::Prepositions)).next().unwrap_or_default();
    let is_done = |(at, token): &(usize, &Token)| {
        let is_adjective =
            before_preposition.get(at + 1).is_some_and(|next| next.form == Form::WithS || next.is(Sense::Things));
        *at > 0 && token.form == Form::Past && token.is_any(&ACTING) && !is_adjective
    };
    before_preposition.iter().enumerate().find(is_done).map(|(_, token)| token)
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

fn money_in(tokens: &[Token]) -> impl Iterator<Item = Money> {
    tokens.iter().filter_map(|token| if let Kind::Money(money) = token.kind { Some(money) } else { None })
}

fn has_word(tokens: &[Token], word: &str) -> bool {
    tokens.iter().any(|token| token.base == word)
}
