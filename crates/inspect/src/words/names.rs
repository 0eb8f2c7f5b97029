//! What the name of a tool or of a business action says that it does.

use aforge_core::EffectKind;

use super::objects::sensitive_in;
use super::tokens::tokens_of;
use super::vocabulary::{Form, Sense, Senses};

/// The worst comes first.
const KINDS: [(Sense, EffectKind); 4] = [
    (Sense::Erases, EffectKind::Destroy),
    (Sense::Removes, EffectKind::Destroy),
    (Sense::Deploys, EffectKind::Deploy),
    (Sense::Sends, EffectKind::Send),
];

/// A destructive verb counts anywhere in the name. After a verb that reads, others are taken as nouns.
pub fn kind_by_name(words: &[String]) -> Option<EffectKind> {
    let senses: Vec<Senses> = words.iter().map(|word| Senses::of(word)).collect();
    let says = |sense: Sense| senses.iter().any(|word| word.has(sense));
    let acting = || senses.iter().filter(|word| word.has(Sense::InNames));
    let gravest = KINDS.iter().find(|(sense, _)| acting().any(|word| word.has(*sense))).map(|(_, kind)| *kind);
    let worst = gravest
        .or(says(Sense::InNames).then_some(EffectKind::Change))
        .or(says(Sense::AddsInNames).then_some(EffectKind::Push));
    let first_verb = words
        .iter()
        .zip(&senses)
        .find(|(_, word)| word.has_any(&[Sense::ReadsInNames, Sense::InNames, Sense::AddsInNames]));
    let has_word = |wanted: &[&str]| words.iter().any(|word| wanted.contains(&word.as_str()));
    match first_verb {
        _ if says(Sense::DestroysInNames) => Some(EffectKind::Destroy),
        _ if matches!(words, [first, second, ..] if first == "top" && second == "up") => Some(EffectKind::Change),
        _ if has_word(&["and", "or", "then"]) && worst.is_some() => worst,
        Some((_, verb))
            if !verb.has(Sense::OnlyVerbsInNames) && senses.last().is_some_and(|last| last.has(Sense::LastInNames)) =>
        {
            worst
        }
        Some((_, verb)) if verb.has(Sense::ReadsInNames) => Some(EffectKind::Fetch),
        Some((word, _)) if word == "close" && has_word(&["browser", "page", "tab"]) => Some(EffectKind::Fetch),
        _ => worst.or(says(Sense::MayReadInNames).then_some(EffectKind::Fetch)).or_else(|| kind_by_first_word(words)),
    }
}

/// Reads the name as a sentence, if it begins with a word that can only be a verb.
fn kind_by_first_word(words: &[String]) -> Option<EffectKind> {
    let tokens = tokens_of(&words.join(" "));
    let verb = tokens.first().filter(|first| !first.is(Sense::AlsoNouns) && first.form == Form::Base)?;
    if verb.is(Sense::Erases) {
        Some(EffectKind::Destroy)
    } else if verb.is_any(&[Sense::SwitchesOff, Sense::Grants]) {
        Some(EffectKind::Change)
    } else {
        begins_with_read(words).then_some(EffectKind::Fetch)
    }
}

/// Says whether the name begins with a verb that only reads or works something out, and joins no other to it.
pub(crate) fn begins_with_read(words: &[String]) -> bool {
    let tokens = tokens_of(&words.join(" "));
    let reads = tokens.first().is_some_and(|verb| {
        let is_verb = !verb.is(Sense::AlsoNouns) || verb.is_any(&[Sense::ReadsInNames, Sense::MayReadInNames]);
        verb.form == Form::Base && is_verb && verb.is_any(&[Sense::Reads, Sense::Explains]) && verb.base != "propose"
    });
    reads && !tokens.iter().any(|token| token.is(Sense::Joiners))
}

/// Returns the credentials or the personal data that a read of this name would show.
pub(crate) fn sensitive_by_name(words: &[String]) -> Option<String> {
    sensitive_in(&tokens_of(&words.join(" "))).map(|token| token.written.clone())
}

/// Splits `deleteRepo` or `delete_repo` into its words, in lower case.
pub fn words_of(name: &str) -> Vec<String> {
    let mut spaced = String::new();
    for (before, c) in std::iter::once(' ').chain(name.chars()).zip(name.chars()) {
        spaced.extend((before.is_lowercase() && c.is_uppercase()).then_some('_'));
        spaced.push(c.to_ascii_lowercase());
    }
    spaced.split(|c: char| !c.is_alphanumeric()).map(str::to_owned).collect()
}
