//! Finds the calls that reach other people or spend money, though their verb only adds something or says nothing.

use aforge_core::{EffectKind, Reach, ServerCall};

use crate::arguments::{Text, amount_in};
use crate::servers::OPERATION_KEYS;
use crate::text::among;
use crate::words::{kind_by_name, words_of};

/// Whoever is listed under one of these keys is told of the call.
const PEOPLE_KEYS: &str =
    "participant participants attendee attendees recipient recipients invitee invitees guest guests
    cc bcc audience shareto sharewith";
/// So is whoever's mail address or telephone number is under one of these.
const CONTACT_KEYS: &str = "to email emails emailaddress emailaddresses phone phonenumber";
const PEOPLE: &str =
    "participant participants attendee attendees guest guests invitation invitations notify notification
    announce announcement broadcast rsvp meeting appointment";
const MEMBERS: &str = "user users member members membership collaborator collaborators permission permissions";
/// Whoever is added to one of these belongs to the workspace already.
const ROOMS: &str = "channel room chat thread conversation";
const SPENDS: &str =
    "book booking bookings reserve reservation reservations order orders buy purchase purchases sell trade
    bid subscribe subscription subscriptions donate donation withdraw withdrawal deposit invoice invoices payments
    hire rent rental renew";
/// These words spend money only beside one of [`SHOPPING`], since code has checkouts and transactions too.
const MAY_SPEND: &str = "checkout transaction transactions";
const SHOPPING: &str = "cart basket session schedule scheduled bank card";
const RUNS_LATER: &str = "trigger triggers webhook webhooks";

/// Returns the kind of effect that a call has beyond what `kind` says, with the reason in words.
pub(crate) fn lasting_consequence(
    call: &ServerCall,
    words: &[String],
    texts: &[Text<'_>],
    kind: Option<EffectKind>,
) -> Option<(EffectKind, &'static str)> {
    let names_a_read =
        |(key, text): &Text<'_>| among(key, OPERATION_KEYS) && kind_by_name(&words_of(text)) == Some(EffectKind::Fetch);
    let may_add = kind == Some(EffectKind::Push) || (kind.is_none() && !texts.iter().any(names_a_read));
    // The settings have the last word, and a confined server can reach nobody.
    if !may_add || call.declared.is_some() || call.callee.reach == Reach::Confined {
        return None;
    }
    let says = |list: &str| words.iter().any(|word| among(word, list));
    if says(SPENDS) || (says(MAY_SPEND) && says(SHOPPING)) || is_priced(call, words, texts) {
        return Some((EffectKind::Change, "books, orders or pays for something, which cannot be undone from here"));
    }
    let names_somebody = |(key, text): &Text<'_>| {
        let is_contact = text.contains('@') || text.starts_with('+');
        !text.trim().is_empty() && (among(key, PEOPLE_KEYS) || (among(key, CONTACT_KEYS) && is_contact))
    };
    if (says(PEOPLE) || texts.iter().any(names_somebody)) && !says("draft browser") {
        return Some((EffectKind::Send, "reaches other people, which cannot be undone from here"));
    }
    if kind.is_some() && says(MEMBERS) && !says(ROOMS) {
        return Some((EffectKind::Change, "gives somebody access, and what they then see cannot be taken back"));
    }
    says(RUNS_LATER).then_some((EffectKind::Change, "has something run elsewhere, where aforge does not see it"))
}

/// An amount is money unless it is how far to scroll or to zoom.
fn is_priced(call: &ServerCall, words: &[String], texts: &[Text<'_>]) -> bool {
    let is_of_a_screen = |word: &str| among(word, "scroll zoom computer browser mouse");
    (amount_in("", &call.arguments).is_some() || texts.iter().any(|(key, _)| key.contains("confirmcost")))
        && !words.iter().any(|word| is_of_a_screen(word))
        && !texts.iter().any(|(key, _)| key.ends_with("direction"))
}
