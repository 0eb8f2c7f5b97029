//! Splits a request into clauses, each of which asks for one thing or says one.

use super::tokens::{ACTING, Kind, Token};
use super::vocabulary::{Form, Sense};

pub(super) struct Clause<'a> {
    pub tokens: &'a [Token],
    pub link: Link,
    /// Whether its sentence ends in a question mark.
    pub is_in_question: bool,
    pub is_whole_sentence: bool,
}

/// How a clause hangs on the one before it.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Link {
    /// It follows `or`, so a negation before it covers it too.
    Or,
    /// It is in the sentence after a colon, and may be only the text of a note.
    Colon,
    Other,
}

pub(super) fn clauses_of(tokens: &[Token]) -> Vec<Clause<'_>> {
    let mut clauses = Vec::new();
    let mut link = Link::Other;
    for sentence in tokens.split_inclusive(|token| matches!(token.kind, Kind::Stop(_))) {
        let (mut rest, mark) = match sentence.split_last() {
            Some((Token { kind: Kind::Stop(mark), .. }, words)) => (words, *mark),
            _ => (sentence, '.'),
        };
        let (is_in_question, sentence_len) = (mark == '?', rest.len());
        while !rest.is_empty() {
            let (clause, after) = rest.split_at_checked(first_clause_len(rest, is_in_question)).unwrap_or((rest, &[]));
            clauses.push(Clause {
                tokens: clause,
                link,
                is_in_question,
                is_whole_sentence: clause.len() == sentence_len && mark != ':',
            });
            if link != Link::Colon {
                link = if after.first().is_some_and(|next| next.base == "or") { Link::Or } else { Link::Other };
            }
            rest = after;
        }
        link = if mark == ':' { Link::Colon } else { Link::Other };
    }
    clauses
}

/// Passes over `please`, `and then`, `could you` and the like.
pub(super) fn without_leads(tokens: &[Token]) -> &[Token] {
    let is_lead = |token: &&Token| token.kind == Kind::Comma || token.is_any(&[Sense::Leads, Sense::Joiners]);
    // The items of a list may be numbered `1.` or `1)`.
    let tokens = match tokens {
        [Token { kind: Kind::Number(_), .. }, rest @ ..]
            if rest.first().is_none_or(|next| next.kind == Kind::Comma) =>
        {
            rest
        }
        _ => tokens,
    };
    tokens.get(tokens.iter().take_while(is_lead).count()..).unwrap_or_default()
}

/// Returns the tokens before the first word that brings in a topic.
pub(super) fn before_topic(tokens: &[Token]) -> &[Token] {
    tokens.split(|token| token.is(Sense::Topics)).next().unwrap_or_default()
}

/// Says whether a question asks for knowledge or advice, whatever act it goes on to name.
pub(super) fn asks_to_know(words: &[Token]) -> bool {
    match words {
        [first, ..] if first.is(Sense::Asks) => true,
        [would, it, be, better, ..] => {
            [would, it, be].map(|word| word.base.as_str()) == ["would", "it", "be"] && better.is(Sense::States)
        }
        _ => false,
    }
}

fn first_clause_len(tokens: &[Token], is_in_question: bool) -> usize {
    let start = tokens.len() - without_leads(tokens).len();
    let asks = is_in_question && tokens.get(start..).is_some_and(asks_to_know);
    let is_condition = tokens.get(start).is_some_and(|first| first.is(Sense::Conditions)) && !asks;
    let mut is_in_topic = asks;
    for at in start + 1..tokens.len() {
        let (Some(before), Some([token, after @ ..])) = (tokens.get(at - 1), tokens.get(at..)) else { break };
        let splits = if token.kind == Kind::Comma || token.is(Sense::Joiners) {
            // `How do I stop and delete it?` is one question.
            let is_one_question =
                asks && token.kind != Kind::Comma && !after.first().is_some_and(|next| next.is(Sense::Leads));
            let is_pair =
                token.base == "and" && tokens.get(at.wrapping_sub(2)).is_some_and(|word| word.base == "between");
            !is_one_question
                && !is_pair
                && (begins_clause(token, after) || continues_passive(tokens.get(..at).unwrap_or_default(), after))
        } else {
            (is_condition && ends_condition(before, token, after))
                || (!is_in_topic && is_unannounced_order(before, token, after))
        };
        if splits {
            return at;
        }
        is_in_topic |= token.is(Sense::Topics);
    }
    tokens.len()
}

/// Says whether what follows a comma or a word such as `and` is a clause, and not one more item of a list.
fn begins_clause(joiner: &Token, after: &[Token]) -> bool {
    let words = without_leads(after);
    if after.iter().take(after.len() - words.len()).any(|lead| lead.is(Sense::Assents)) {
        return true;
    }
    let Some((first, rest)) = words.split_first() else { return false };
    let next = rest.first();
    let is_next_step =
        joiner.base == "then" || after.iter().take(after.len() - words.len()).any(|lead| lead.base == "then");
    if (is_next_step && !first.is(Sense::Prepositions)) || first.is_any(&[Sense::Modals, Sense::Subjects, Sense::Wants])
    {
        return true;
    }
    if first.is(Sense::Conditions) && first.base != "when" {
        return true;
    }
    if first.is(Sense::Negations) || (first.is(Sense::Sequences) && next.is_some_and(is_acting_step)) {
        return next.is_some_and(Token::is_verb);
    }
    // After a comma, `which` and `who` go on describing what came before.
    if first.is(Sense::Asks)
        || (first.is(Sense::Auxiliaries) && !first.is_verb() && next.is_some_and(Token::begins_object))
    {
        return joiner.kind != Kind::Comma || !matches!(first.base.as_str(), "which" | "who");
    }
    if first.is_verb() && first.form == Form::Base {
        return !first.is(Sense::AlsoNouns) || is_verb_here(first, next);
    }
    // A word that is not known may be a verb.
    let is_unknown = first.kind == Kind::Word && first.form == Form::Base && first.senses.is_empty();
    if (is_unknown || is_acting_step(first)) && next.is_some_and(|next| next.begins_object() && next.base != "this") {
        return true;
    }
    let item = words.split(|token| token.kind == Kind::Comma || token.is(Sense::Joiners)).next().unwrap_or_default();
    before_topic(item).iter().any(|token| token.is(Sense::Obliges) && !token.is(Sense::Prepositions))
}

/// Says whether a word that is a noun too is a verb before `next`. In doubt, one that could do harm is.
fn is_verb_here(word: &Token, next: Option<&Token>) -> bool {
    if next.is_some_and(|next| next.begins_object() || next.is_any(&[Sense::People, Sense::Topics])) {
        return true;
    }
    let goes_on_as_noun = |next: &Token| next.is(Sense::Auxiliaries) || next.base == "of";
    let ends_item = |next: &Token| next.kind == Kind::Comma || next.is(Sense::Joiners);
    if next.is_some_and(goes_on_as_noun) {
        false
    } else if word.is(Sense::BeginsCompounds) {
        !next.is_some_and(|next| ends_item(next) || next.is_any(&[Sense::Facts, Sense::Writings]))
    } else if word.is(Sense::Makes) {
        next.is_some_and(|next| !ends_item(next) && !next.is(Sense::Prepositions))
            || next.is_some_and(|next| next.base == "on")
    } else {
        word.is_any(&ACTING)
    }
}

/// Says whether one more act follows, as in `it should be summarised and sent out`.
fn continues_passive(before: &[Token], after: &[Token]) -> bool {
    let is_wished = before_topic(before)
        .iter()
        .any(|token| token.is(Sense::Obliges) || matches!(token.base.as_str(), "have" | "get"));
    is_wished
        && without_leads(after)
            .first()
            .is_some_and(|first| first.form == Form::Past && !first.is_any(&[Sense::Reads, Sense::Explains]))
}

/// Says whether an order begins with no comma or `and` before it, as in `when it ends delete the logs`.
fn is_unannounced_order(before: &Token, token: &Token, after: &[Token]) -> bool {
    if token.is(Sense::Sequences) {
        return matches!(after, [verb, object, ..] if is_acting_step(verb) && object.begins_object());
    }
    let is_before_pronoun = after.first().is_some_and(|object| matches!(object.base.as_str(), "it" | "them" | "him"));
    let is_plain_verb =
        token.is_any(&ACTING) && token.form == Form::Base && (!token.is(Sense::AlsoNouns) || is_before_pronoun);
    let Some(object) = after.first().filter(|object| is_plain_verb && object.begins_object()) else { return false };
    if before.base == "to" {
        return matches!(object.base.as_str(), "it" | "them");
    }
    let governs_it = [
        Sense::Modals,
        Sense::Obliges,
        Sense::Subjects,
        Sense::Negations,
        Sense::Auxiliaries,
        Sense::UndoesNegation,
        Sense::Determiners,
    ];
    !before.is_any(&governs_it)
}

/// Says whether the order that a condition is for begins here, as in `if valid pay it`.
fn ends_condition(before: &Token, token: &Token, after: &[Token]) -> bool {
    let is_noun = before.is_any(&[
        Sense::Determiners,
        Sense::Prepositions,
        Sense::Conditions,
        Sense::Modals,
        Sense::Subjects,
        Sense::Auxiliaries,
    ]) || after.first().is_some_and(|next| next.is(Sense::Auxiliaries) || next.form == Form::Past);
    let may_act =
        token.is_any(&ACTING) || (token.is(Sense::Makes) && after.first().is_some_and(|next| next.kind != Kind::Comma));
    let is_unknown_verb =
        token.senses.is_empty() && token.kind == Kind::Word && after.first().is_some_and(Token::begins_object);
    token.form == Form::Base
        && !is_noun
        && (may_act || is_unknown_verb || (token.is_verb() && !token.is(Sense::AlsoNouns)))
}

fn is_acting_step(token: &Token) -> bool {
    token.form == Form::WithIng && token.is_any(&ACTING)
}
