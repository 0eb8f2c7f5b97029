//! Turns a receipt into the terms by which the index finds it, and a filter into a query over those terms.
//!
//! A query may find too much, since the filter has the last word. It must never find too little.

use std::fmt::Write;
use std::path::{Path, PathBuf};

use aforge_core::{Digest, Outcome, Receipt};

use super::filter::{EventFields, names_in};
use super::{Filter, Line};

/// A session is found by the start of its id, so each of these lengths of it is a term.
const PREFIX_LENGTHS: [usize; 8] = [1, 2, 4, 8, 12, 16, 24, 32];
/// More of a text's trigrams would hardly narrow a search.
const MAX_TRIGRAMS_IN_QUERY: usize = 16;

fn term(kind: char, value: &[u8]) -> String {
    format!("{kind}{:.12}", Digest::of_bytes(value).as_str())
}

fn path_term(kind: char, path: &Path) -> String {
    term(kind, PathBuf::from_iter(path).as_os_str().as_encoded_bytes())
}

fn trigrams_of(texts: &[&str]) -> Vec<u32> {
    let mut trigrams = Vec::new();
    for text in texts {
        trigrams
            .extend(text.to_lowercase().as_bytes().array_windows().map(|&[a, b, c]| u32::from_be_bytes([0, a, b, c])));
    }
    trigrams.sort_unstable();
    trigrams.dedup();
    trigrams
}

/// Returns the terms of `receipt`, which belongs to `action`. `outcomes` are those of that action.
pub(super) fn terms_of(receipt: &Receipt, action: &Receipt, outcomes: &[&Outcome]) -> String {
    let mut terms: Vec<String> = names_in([receipt, action]).iter().map(|name| term('n', name.as_bytes())).collect();
    let [own, of_action] = [receipt, action].map(|receipt| EventFields::of(&receipt.event));
    terms.extend([own.verdict, of_action.verdict].iter().flatten().map(|it| term('v', it.to_string().as_bytes())));
    let session = of_action.session.unwrap_or_default().as_bytes();
    terms.extend(PREFIX_LENGTHS.iter().filter_map(|length| session.get(..*length)).map(|start| term('s', start)));

    if let Some(request) = action.event.request() {
        let effects = request.ruling.effects.iter().filter(|effect| effect.target.starts_with('/'));
        let destroyed = effects.clone().filter(|effect| effect.kind.destroys_files());
        terms.extend(destroyed.map(|effect| path_term('d', Path::new(&effect.target))));
        let changed = outcomes.iter().flat_map(|outcome| &outcome.paths);
        let named = effects.map(|effect| &effect.target).chain(changed).map(Path::new).chain([request.cwd.as_path()]);
        let mut paths: Vec<&Path> = named.flat_map(Path::ancestors).collect();
        paths.sort_unstable_by_key(|path| path.as_os_str());
        paths.dedup_by_key(|path| path.as_os_str());
        terms.extend(paths.into_iter().map(|path| path_term('p', path)));
    }
    let mut terms = terms.join(" ");
    let Line { text, reason, .. } = Line::of(action);
    for trigram in trigrams_of(&[&text, &reason]) {
        // Writing to a string cannot fail.
        let _ = write!(terms, " t{trigram:x}");
    }
    terms
}

/// Returns the query for all of a filter but its times, or `None` if that rules nothing out.
pub(super) fn query_for(filter: &Filter) -> Option<String> {
    let any_of = |terms: Vec<String>| format!("({})", terms.join(" OR "));
    let mut all = Vec::from_iter(filter.actor.iter().map(|name| term('n', name.trim().to_lowercase().as_bytes())));
    if !filter.verdicts.is_empty() {
        all.push(any_of(filter.verdicts.iter().map(|verdict| term('v', verdict.to_string().as_bytes())).collect()));
    }
    let session = filter.session.as_deref().unwrap_or_default().trim().as_bytes();
    all.extend(PREFIX_LENGTHS.iter().rev().find_map(|length| session.get(..*length)).map(|start| term('s', start)));
    if let Some(path) = &filter.path {
        all.push(any_of(path.ancestors().map(|folder| path_term('d', folder)).chain([path_term('p', path)]).collect()));
    }
    let trigrams = trigrams_of(&[filter.text.as_deref().unwrap_or_default().trim()]);
    let step = trigrams.len().div_ceil(MAX_TRIGRAMS_IN_QUERY).max(1);
    all.extend(trigrams.iter().step_by(step).map(|trigram| format!("t{trigram:x}")));
    (!all.is_empty()).then(|| all.join(" AND "))
}
