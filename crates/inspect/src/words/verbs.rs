//! Says which kind of act a verb names. One such as `make` or `get` says little by itself, and is read by its object.

use aforge_core::Verb;

use super::clauses::before_topic;
use super::objects::{first_phrase, has, has_word, head_of, money_in, reaches_outsiders};
use super::tokens::{ACTING, Kind, Token};
use super::vocabulary::{Form, Sense};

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

pub(super) fn plain_verb(word: &Token) -> Option<Verb> {
    VERBS.iter().find(|(sense, _)| word.is(*sense)).map(|(_, verb)| *verb)
}

/// Reads a verb such as `make` or `give` by its object.
pub(super) fn made(verb: &Token, object: &[Token]) -> Verb {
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
    let is_made_into = |(at, token): (usize, &Token)| {
        matches!(token.base.as_str(), "into" | "as")
            && head_of(said.get(at + 1..).unwrap_or_default())
                .is_some_and(|head| head.is(Sense::Writings) && !is_stored(head, said))
    };
    let reshapes = matches!(
        verb.base.as_str(),
        "turn" | "convert" | "put" | "compile" | "assemble" | "gather" | "format" | "save" | "rewrite"
    );
    if (reshapes && said.iter().enumerate().any(is_made_into))
        || (has(said, Sense::Styles) && has(phrase, Sense::Writings))
    {
        return Verb::Draft;
    }
    let is_sum = verb.base == "add"
        && [object.first(), object.last()].iter().all(|end| end.is_some_and(|end| matches!(end.kind, Kind::Number(_))));
    let is_conversion = verb.base == "convert"
        && object.first().is_some_and(|first| matches!(first.kind, Kind::Money(_) | Kind::Number(_)));
    let is_check = matches!(verb.base.as_str(), "confirm" | "recall")
        && object.iter().any(|token| token.is_any(&[Sense::Topics, Sense::Auxiliaries]));
    if (is_conversion && !has_word(object, "our") && !has_word(object, "from"))
        || is_check
        || (is_sum && !has(object, Sense::People) && !has(object, Sense::Things))
    {
        return Verb::Read;
    }
    let opens_file =
        verb.base == "open" && phrase.last().is_some_and(|last| last.kind == Kind::Id && last.written.contains('.'));
    if opens_file {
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
pub(super) fn got(object: &[Token]) -> Option<Verb> {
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
pub(super) fn wished(thing: &[Token]) -> Option<Verb> {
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
