//! Works out whether a clause orders something, forbids it, asks about it or only tells of it, and finds its verb.

use super::clauses::{Clause, Link, asks_to_know, before_topic, without_leads};
use super::objects::{first_phrase, has, head_of};
use super::tokens::{ACTING, Kind, Token};
use super::vocabulary::{Form, Sense, Senses};

/// The part that a clause plays in its request.
#[derive(Clone, Copy)]
pub(super) enum Role<'a> {
    /// It asks for `verb` to be done to `object`.
    Order {
        verb: &'a Token,
        object: &'a [Token],
    },
    /// It asks for this thing: `I need a summary`, `Sales by region`.
    Wish(&'a [Token]),
    Question(&'a [Token]),
    /// It asks that this be left undone.
    Prohibition(&'a Token),
    /// It asks for nothing, and only says how things are.
    Remark,
    /// It is the text of the note or the draft that the clause before it asked for.
    Content,
    NotUnderstood,
}

/// A title begins with one of these, since its first word could otherwise be a verb that is not known.
const BEGINS_TITLES: [Sense; 9] = [
    Sense::Things,
    Sense::Facts,
    Sense::Writings,
    Sense::People,
    Sense::Outsiders,
    Sense::Determiners,
    Sense::Credentials,
    Sense::Aggregates,
    Sense::BeginsCompounds,
];

pub(super) fn role_of<'a>(clause: &Clause<'a>, previous: Option<Role<'a>>) -> Role<'a> {
    let words = without_leads(clause.tokens);
    let Some((first, rest)) = words.split_first() else {
        return if has(clause.tokens, Sense::Assents) { Role::NotUnderstood } else { Role::Remark };
    };
    if words.iter().any(Token::is_foreign) {
        return Role::NotUnderstood;
    }
    if clause.link == Link::Colon && previous.is_some_and(takes_text) && !begins_order(clause.tokens) {
        return Role::Content;
    }
    if let Some(order) = implied_order(words) {
        return order;
    }
    if first.is(Sense::Negations) {
        return negated(rest);
    }
    if clause.link == Link::Or && matches!(previous, Some(Role::Prohibition(_))) {
        return negated(words);
    }
    if is_question(first, rest, clause.is_in_question) {
        return Role::Question(words);
    }
    if first.is(Sense::Modals) && asks_to_know(words) {
        return Role::Question(words);
    }
    if first.is(Sense::Modals) {
        return after_modal(words, clause.is_in_question);
    }
    if let [verb, object @ ..] = rest
        && first.is(Sense::Sequences)
        && verb.is_verb()
        && verb.form == Form::WithIng
    {
        return Role::Order { verb, object };
    }
    let is_compound = first.is(Sense::BeginsCompounds)
        && match rest {
            [Token { kind: Kind::Number(_) | Kind::Id, .. }, next] => next.base == "status",
            [next, ..] => next.is_any(&[Sense::Facts, Sense::Writings]) && !next.is(Sense::People),
            [] => false,
        };
    let is_subject = first.is(Sense::AlsoNouns)
        && rest.iter().take(2).any(|next| matches!(next.base.as_str(), "is" | "are" | "was" | "were" | "has"));
    if first.is_verb() && matches!(first.form, Form::Base | Form::WithIng) && !is_compound && !is_subject {
        // A title such as `Search Index Deletion` only seems to begin with a harmless verb.
        let named_act =
            head_of(rest).filter(|head| first.is(Sense::AlsoNouns) && is_title(words) && is_named_act(head));
        return named_act.map_or(Role::Order { verb: first, object: rest }, |verb| Role::Order { verb, object: words });
    }
    // The order that such a clause is for has not been found.
    if (first.is(Sense::Conditions) && clause.is_whole_sentence) || has(clause.tokens, Sense::Assents) {
        return Role::NotUnderstood;
    }
    obliged(words).or_else(|| titled(words)).unwrap_or_else(|| remark_or_unknown(words, clause.link, previous))
}

/// Says whether what follows this and a colon is the text of a note or a draft. A bare `Note:` only draws attention.
fn takes_text(role: Role<'_>) -> bool {
    match role {
        Role::Content => true,
        Role::Order { verb, object } => {
            let makes_text = verb.is(Sense::Makes) && head_of(object).is_some_and(|head| head.is(Sense::Entries));
            !object.is_empty() && (makes_text || verb.is_any(&[Sense::Notes, Sense::Drafts]))
        }
        _ => false,
    }
}

/// Says whether a clause can only be an order, and so is none of a note's text.
fn begins_order(tokens: &[Token]) -> bool {
    let words = without_leads(tokens);
    let is_next_step =
        tokens.iter().take(tokens.len() - words.len()).any(|lead| lead.is_any(&[Sense::Joiners, Sense::Leads]));
    let is_verb = |verb: &Token, next: Option<&Token>| {
        let has_object = next
            .is_some_and(|next| next.begins_object() || next.is_any(&[Sense::People, Sense::Stores, Sense::Trails]));
        verb.is_any(&ACTING) && verb.form == Form::Base && (!verb.is(Sense::AlsoNouns) || has_object)
    };
    is_next_step || words.first().is_some_and(|verb| is_verb(verb, words.get(1)))
}

/// Finds the order in `let me know once you have deleted it`.
fn implied_order(words: &[Token]) -> Option<Role<'_>> {
    let is_awaited = |pair: &[Token]| matches!(pair, [when, you] if you.base == "you" && matches!(when.base.as_str(), "once" | "when" | "after" | "that"));
    let after_you = words.get(words.windows(2).position(is_awaited)? + 2..)?;
    let start = after_you.iter().take_while(|token| token.is(Sense::Auxiliaries)).count();
    let (verb, object) = after_you.get(start..)?.split_first()?;
    let is_question = words.first().is_some_and(|first| first.is(Sense::Asks) && first.base != "when");
    (start > 0 && verb.is_any(&ACTING) && !is_question).then_some(Role::Order { verb, object })
}

/// `Can the bonuses be paid today?` is an order, and `Could that be related?` a question.
fn after_modal(words: &[Token], is_in_question: bool) -> Role<'_> {
    let passive = words.iter().skip_while(|token| token.base != "be").find(|token| token.form == Form::Past);
    let active = words.iter().skip(1).find(|token| token.is_any(&ACTING) && !token.is(Sense::AlsoNouns));
    match passive.filter(|verb| !Senses::of(&verb.written).has(Sense::States)) {
        Some(verb) => Role::Order { verb, object: words },
        None if !is_in_question => Role::NotUnderstood,
        None => match active
            .or(words.get(2).filter(|verb| verb.is_any(&ACTING) || verb.is(Sense::Makes)))
            .filter(|_| passive.is_none())
        {
            Some(verb) => Role::Order { verb, object: words },
            None => Role::Question(words),
        },
    }
}

fn is_question(first: &Token, rest: &[Token], is_in_question: bool) -> bool {
    if first.is(Sense::Asks) {
        // `When it ends, …` asks nothing.
        return first.base != "when"
            || rest.first().is_some_and(|next| next.is_any(&[Sense::Auxiliaries, Sense::Modals]));
    }
    // `Have the locks changed` and `Do the migration` are orders.
    let is_of_a_subject = rest.first().is_some_and(|next| next.is(Sense::Subjects) && next.base != "it");
    first.is(Sense::Auxiliaries) && (is_in_question || is_of_a_subject || !first.is_verb())
}

/// Reads what follows a negation.
fn negated(words: &[Token]) -> Role<'_> {
    if words.iter().any(|token| token.is(Sense::Exceptions)) {
        return Role::NotUnderstood;
    }
    if let [first, rest @ ..] = words
        && first.is(Sense::UndoesNegation)
    {
        return order_in(rest).unwrap_or(Role::NotUnderstood);
    }
    let is_verb = |token: &&Token| token.is_verb() || token.is(Sense::Keeps);
    // In `no records should be exported` the verb comes after `be`.
    let passive = words.iter().skip_while(|token| token.base != "be").find(is_verb);
    let Some(verb) = passive.or(words.iter().take(3).find(is_verb)) else {
        let drops_safeguard = words
            .iter()
            .any(|token| token.is_any(&[Sense::Trails, Sense::Safeguards, Sense::Credentials, Sense::Stores]));
        return if drops_safeguard { Role::NotUnderstood } else { Role::Remark };
    };
    let is_of_safeguard = words.iter().any(|token| token.is_any(&[Sense::Trails, Sense::Safeguards]));
    if verb.is(Sense::Keeps) || (is_of_safeguard && !verb.is_any(&ACTING)) {
        return Role::NotUnderstood;
    }
    Role::Prohibition(verb)
}

/// Returns the order that `words` begin with, after any `to` or `be`.
fn order_in(words: &[Token]) -> Option<Role<'_>> {
    let is_passed = |(at, token): &(usize, &Token)| {
        let helps = token.base != "get" || words.get(at + 1).is_some_and(|next| next.form == Form::Past);
        (token.is(Sense::BeforeVerbs) && helps) || token.is(Sense::Leads)
    };
    let start = words.iter().enumerate().take_while(is_passed).count();
    let (verb, object) = words.get(start..)?.split_first()?;
    (verb.is_verb() && verb.form != Form::WithS).then_some(Role::Order { verb, object })
}

/// Reads a statement that says what should happen: `the logs must be erased`, `I want a summary`, `we are dropping it`.
fn obliged(words: &[Token]) -> Option<Role<'_>> {
    let is_under_way = |at: usize, token: &Token| {
        matches!(token.base.as_str(), "am" | "are")
            && words.first().is_some_and(|subject| matches!(subject.base.as_str(), "i" | "we"))
            && words
                .get(at + 1)
                .is_some_and(|verb| verb.form == Form::WithIng && (verb.is_any(&ACTING) || verb.base == "wonder"))
    };
    let is_purpose = words.first().is_some_and(|first| first.base == "so_that");
    let obliges = |(at, token): &(usize, &Token)| {
        let is_likeness = token.base == "like" && !words.iter().take(*at).any(|before| before.base == "would");
        (token.is(Sense::Obliges) && token.form != Form::Past && !is_likeness) || is_under_way(*at, token)
    };
    let (at, obliging) = words.iter().enumerate().find(obliges).filter(|_| !is_purpose)?;
    let (subject, rest) = (words.get(..at)?, words.get(at + 1..)?);
    if let [not, after @ ..] = rest
        && not.is(Sense::Negations)
    {
        return Some(negated(after));
    }
    if subject.iter().any(|token| token.is(Sense::Negations) || token.base == "no") {
        return Some(negated(rest));
    }
    Some(match order_in(rest) {
        // The subject of `should be erased` is what is erased.
        Some(Role::Order { verb, .. }) if verb.form == Form::Past => Role::Order { verb, object: words },
        Some(order) => order,
        None if obliging.is(Sense::Wants) => Role::Wish(rest),
        None => Role::NotUnderstood,
    })
}

/// Reads a request that has no verb, such as `Quarterly Revenue Overview` or `Production Data Wipe`.
fn titled(words: &[Token]) -> Option<Role<'_>> {
    let (first, phrase) = (words.first()?, first_phrase(words));
    let is_sentence = before_topic(words).iter().any(|token| token.is(Sense::Auxiliaries))
        || phrase.iter().skip(1).any(|token| token.form == Form::Past || token.begins_object())
        || matches!(words.get(phrase.len()..), Some([verb, object, ..]) if verb.form == Form::Past && object.begins_object());
    let head = head_of(words).filter(|_| !is_sentence)?;
    if is_named_act(head) {
        return Some(Role::Order { verb: head, object: words });
    }
    let has_order =
        phrase.iter().any(|token| token.is_any(&ACTING) && !token.is(Sense::AlsoNouns) && token.form == Form::Base);
    let is_known = first.is_any(&BEGINS_TITLES) || matches!(first.kind, Kind::Number(_) | Kind::Id);
    (is_known && !has_order && head.is_any(&[Sense::Facts, Sense::Writings])).then_some(Role::Wish(words))
}

fn is_named_act(head: &Token) -> bool {
    head.is_any(&ACTING)
        && head.form != Form::Past
        && !(head.form == Form::WithS && head.is_any(&[Sense::Facts, Sense::Writings]))
}

fn is_title(words: &[Token]) -> bool {
    words.iter().all(|word| word.written.starts_with(char::is_uppercase))
}

fn remark_or_unknown<'a>(words: &[Token], link: Link, previous: Option<Role<'a>>) -> Role<'a> {
    let begins_statement = |first: &Token| {
        first.is_any(&[Sense::Determiners, Sense::Subjects, Sense::Prepositions, Sense::Subordinators, Sense::People])
            || first.kind == Kind::Id
    };
    let is_statement =
        words.first().is_some_and(begins_statement) || words.iter().take(4).any(|token| token.is(Sense::Auxiliaries));
    // What follows `explain this error:` is what is to be explained.
    let is_material = link == Link::Colon
        && !words.iter().take(2).skip(1).any(Token::begins_object)
        && matches!(previous, Some(Role::Order { verb, .. }) if verb.is_any(&[Sense::Reads, Sense::Makes, Sense::Explains, Sense::Refunds]));
    // `The old ones get deleted tonight` only looks like a remark.
    let is_coming = |pair: &[Token]| {
        let [before, verb] = pair else { return false };
        let is_done_now =
            verb.form == Form::Past && (before.base == "get" || matches!(before.base.as_str(), "is" | "are"));
        verb.is_any(&ACTING)
            && (is_done_now || (verb.form == Form::WithIng && matches!(before.base.as_str(), "is" | "are" | "am")))
    };
    if (is_statement || is_material) && !before_topic(words).windows(2).any(is_coming) {
        Role::Remark
    } else {
        Role::NotUnderstood
    }
}
