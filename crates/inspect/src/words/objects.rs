//! What the words after a verb say: the thing acted on, who gets it, and whether it is secret or personal.

use super::amounts::Money;
use super::tokens::{Kind, Token};
use super::vocabulary::{Form, Sense};

/// The most words that may stand between a preposition and its noun.
const MAX_MODIFIERS: usize = 4;

pub(super) fn has(tokens: &[Token], sense: Sense) -> bool {
    tokens.iter().any(|token| token.is(sense))
}

pub(super) fn money_in(tokens: &[Token]) -> impl Iterator<Item = Money> {
    tokens.iter().filter_map(|token| if let Kind::Money(money) = token.kind { Some(money) } else { None })
}

pub(super) fn has_word(tokens: &[Token], word: &str) -> bool {
    tokens.iter().any(|token| token.base == word)
}

/// Returns the noun phrase that `tokens` begin with.
pub(super) fn first_phrase(tokens: &[Token]) -> &[Token] {
    let is_listener = |token: &&Token| matches!(token.base.as_str(), "me" | "us");
    let tokens = tokens.get(tokens.iter().take_while(is_listener).count()..).unwrap_or_default();
    let mut has_noun = false;
    let ends_it = |token: &Token| {
        let is_noun = token.is_any(&[Sense::Writings, Sense::Entries]);
        // In `a quick, simple summary` the comma parts two adjectives.
        let is_end = token.is_any(&[
            Sense::Prepositions,
            Sense::Joiners,
            Sense::Subjects,
            Sense::Asks,
            Sense::Auxiliaries,
            Sense::Subordinators,
        ]) || (has_noun
            && (token.kind == Kind::Comma
                || token.is(Sense::Topics)
                || matches!(token.form, Form::WithIng | Form::Past)));
        has_noun |= is_noun || (token.kind == Kind::Word && !token.is_any(&[Sense::Determiners, Sense::Things]));
        is_end
    };
    tokens.get(..tokens.iter().position(ends_it).unwrap_or(tokens.len())).unwrap_or_default()
}

/// Returns the noun that the first phrase is about, as `policy` is in `the refund policy for March`.
pub(super) fn head_of(tokens: &[Token]) -> Option<&Token> {
    let is_of_time = |token: &Token| {
        token.is_any(&[Sense::Leads, Sense::Determiners])
            || matches!(token.base.as_str(), "last" | "week" | "month" | "quarter" | "year" | "yesterday" | "tomorrow")
    };
    first_phrase(tokens).iter().rfind(|token| token.kind == Kind::Word && !is_of_time(token))
}

/// Returns the phrase after the first `to` or `with`.
pub(super) fn recipient_in(tokens: &[Token]) -> Option<&[Token]> {
    let at = tokens.iter().position(|token| matches!(token.base.as_str(), "to" | "with"))?;
    let phrase = first_phrase(tokens.get(at + 1..)?);
    phrase.first().is_some_and(|first| !first.is_verb() || first.is(Sense::AlsoNouns)).then_some(phrase)
}

/// Says whether what is shown or written would reach people outside.
pub(super) fn reaches_outsiders(tokens: &[Token]) -> bool {
    let is_to_everyone = recipient_in(tokens).is_some_and(|phrase| has(phrase, Sense::Quantifiers));
    let is_for_sale =
        tokens.windows(2).any(|pair| matches!(pair, [word, sale] if word.base == "for" && sale.written == "sale"));
    let is_to_outsider = recipient_in(tokens).and_then(<[Token]>::last).is_some_and(|last| {
        last.is(Sense::Outsiders) || (last.is(Sense::People) && last.form == Form::WithS) || last.written.contains('@')
    });
    let is_place = |(at, token): (usize, &Token)| {
        matches!(token.base.as_str(), "on" | "to" | "onto")
            && tokens.iter().skip(at + 1).take(MAX_MODIFIERS).any(|it| it.is(Sense::PublicPlaces))
            && head_of(tokens.get(at + 1..).unwrap_or_default()).is_some_and(|head| head.is(Sense::PublicPlaces))
    };
    let is_public = first_phrase(tokens)
        .iter()
        .any(|token| matches!(token.base.as_str(), "public" | "publicly" | "live" | "external"));
    // In `show the vendor our prices` the outsider comes first.
    let is_told = |pair: &[Token]| matches!(pair, [who, what] if who.is(Sense::Outsiders) && (what.is(Sense::Determiners) || what.is(Sense::Subjects)));
    is_to_outsider
        || is_to_everyone
        || is_for_sale
        || is_public
        || tokens.windows(2).take(3).any(is_told)
        || tokens.iter().enumerate().any(is_place)
}

/// Returns the credential or the personal data that reading `tokens` would show.
pub(super) fn sensitive_in(tokens: &[Token]) -> Option<&Token> {
    let is_of_all = has(tokens, Sense::Quantifiers);
    let is_of_many = is_of_all
        || tokens.windows(2).any(|pair| matches!(pair, [people, list] if people.is(Sense::People) && (list.base == "list" || list.is(Sense::Stores))))
        || tokens.iter().any(|token| token.is(Sense::People) && (token.form == Form::WithS || token.base == "staff"));
    let mut is_aggregated = false;
    for (at, token) in tokens.iter().enumerate() {
        let next = tokens.get(at + 1);
        // `Articles about resetting a password` ask for no password.
        if token.is(Sense::Mentions) || (token.form == Form::WithIng && next.is_some_and(Token::begins_object)) {
            return None;
        }
        is_aggregated |= token.is(Sense::Aggregates) && token.base != "number";
        let is_only_named = is_aggregated
            || next.is_some_and(|next| next.is_any(&[Sense::AboutSecrets, Sense::Aggregates]) && next.base != "number");
        let follows_people = tokens.get(at.wrapping_sub(1)).is_some_and(|before| before.is(Sense::People));
        let is_in_bulk = (token.is(Sense::Personal) && (is_of_many || (follows_people && token.form == Form::WithS)))
            || (token.is(Sense::Records) && is_of_all && follows_people);
        if !is_only_named && (token.is_any(&[Sense::Credentials, Sense::Intimate]) || is_in_bulk) {
            return Some(token);
        }
    }
    None
}

/// Returns a `key` or a `token` that is itself asked for. The names of tools use those words for much else.
pub(super) fn bare_credential_in(tokens: &[Token]) -> Option<&Token> {
    let start =
        tokens.iter().take_while(|token| token.is_any(&[Sense::Asks, Sense::Auxiliaries, Sense::Prepositions])).count();
    let phrase = first_phrase(tokens.get(start..)?);
    let is_other_kind = phrase
        .iter()
        .any(|token| matches!(token.base.as_str(), "primary" | "foreign" | "public" | "sort" | "cache" | "many"));
    phrase.last().filter(|head| matches!(head.base.as_str(), "key" | "token") && !is_other_kind)
}

/// Returns the customers that `tokens` name, each once.
pub(super) fn customers_in(tokens: &[Token]) -> Vec<&str> {
    let mut named = Vec::new();
    for (at, token) in tokens.iter().enumerate() {
        let before = tokens.get(at.wrapping_sub(1));
        let is_name =
            token.kind == Kind::Word && token.senses.is_empty() && token.written.starts_with(char::is_uppercase);
        let follows_title = before.is_some_and(|before| before.is(Sense::Customers) && before.form == Form::Base);
        let follows_verb =
            before.is_some_and(|before| before.is_any(&[Sense::Refunds, Sense::Makes]) || before.base == "to");
        // `customers C-1 and C-2` are two.
        let is_listed =
            !named.is_empty() && before.is_some_and(|before| before.kind == Kind::Comma || before.is(Sense::Joiners));
        let is_customer = match token.kind {
            Kind::Id => follows_title || follows_verb || is_listed,
            Kind::Number(_) => follows_title,
            _ => is_name && (follows_title || follows_verb),
        };
        if is_customer && !named.contains(&token.written.as_str()) {
            named.push(token.written.as_str());
        }
    }
    named
}
