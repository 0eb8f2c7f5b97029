//! What the name of a tool or of a business action says that it does.

use aforge_core::EffectKind;

use crate::programs::{DEPLOYS, DESTROYS, READS};
use crate::text::among;

const REMOVES: &str = "remove rm del reset prune clear flush kill uninstall rollback cancel archive";
const SENDS: &str = "send email mail sms post reply forward tweet share invite message";
const CHANGES: &str =
    "update edit mark set put patch write modify replace rename move merge close approve apply execute exec
    run migrate rebase pause suspend restart stop scale upgrade import restore transfer refund charge pay payment payout grant push";
const ADDS: &str = "create add insert comment append new";
/// After one of these, as in `get_last_update`, the rest is what is read. Other words that read are nouns too, as in `status_update`.
const ONLY_VERBS: &str = "get read show describe view";
const FINAL_VERBS: &str = "update replace write edit set create add insert send";
/// These are also nouns, or come before a change, so they count only where no other verb does.
const MAY_READ: &str =
    "fetch find count echo ping compute calculate estimate analyze analyse retrieve select tree exists health convert";

/// A destructive verb counts anywhere in the name. After a verb that reads, others are taken as nouns.
pub fn kind_by_name(words: &[String]) -> Option<EffectKind> {
    let worst_first = [
        (REMOVES, EffectKind::Destroy),
        (DEPLOYS, EffectKind::Deploy),
        (SENDS, EffectKind::Send),
        (CHANGES, EffectKind::Change),
        (ADDS, EffectKind::Push),
    ];
    let says = |list: &str| words.iter().any(|word| among(word, list));
    let worst = worst_first.iter().find(|(list, _)| says(list)).map(|(_, kind)| *kind);
    let first_verb =
        words.iter().find(|word| among(word, READS) || worst_first.iter().any(|(list, _)| among(word, list)));
    match first_verb {
        _ if says(DESTROYS) || says("remove") => Some(EffectKind::Destroy),
        _ if matches!(words, [first, second, ..] if first == "top" && second == "up") => Some(EffectKind::Change),
        _ if says("and or then") && worst.is_some() => worst,
        Some(verb) if !among(verb, ONLY_VERBS) && words.last().is_some_and(|last| among(last, FINAL_VERBS)) => worst,
        Some(verb) if among(verb, READS) || (verb == "close" && says("browser page tab")) => Some(EffectKind::Fetch),
        _ => worst.or(says(MAY_READ).then_some(EffectKind::Fetch)),
    }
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
