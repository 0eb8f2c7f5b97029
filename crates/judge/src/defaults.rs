//! What the default rules answer, looked up. Parsing them with Cedar would take longer than all the rest of a decision.
//!
//! They look at only five facts, so every answer is listed. A test has Cedar answer each case, and rewrites the list.

use std::collections::BTreeMap;

use aforge_core::{EffectKind, Finding};
use serde::{Deserialize, Serialize};

use crate::cedar::{CedarRequest, policy_failure};

/// One line for each kind of effect: its name, a space and its [`DefaultResponses`].
const LISTED: &str = include_str!("../policy/default-answers.txt");

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct DefaultResponses {
    findings: Vec<Vec<Finding>>,
    /// For each place, which of those it is in each [`circumstance`].
    places: BTreeMap<String, Vec<usize>>,
}

fn circumstance(question: &CedarRequest<'_>) -> usize {
    [question.exists(), question.contained, question.strict].into_iter().fold(0, |bits, is| 2 * bits + usize::from(is))
}

impl DefaultResponses {
    pub(crate) fn about(kind: EffectKind) -> Self {
        let line = LISTED.lines().find_map(|line| line.strip_prefix(<&str>::from(kind))?.strip_prefix(' '));
        line.and_then(|line| serde_json::from_str(line).ok()).unwrap_or_default()
    }

    pub(crate) fn to(&self, question: &CedarRequest<'_>) -> Vec<Finding> {
        let place = self.places.get(<&str>::from(question.effect.place));
        let found = place.and_then(|answers| self.findings.get(*answers.get(circumstance(question))?));
        found.cloned().unwrap_or_else(|| vec![policy_failure("the default rules have no answer for it")])
    }
}

#[cfg(test)]
mod tests {
    use aforge_core::{Actor, Effect, Place};
    use strum::IntoEnumIterator;

    use super::*;
    use crate::Source;
    use crate::cedar::{DEFAULT_RULES, Rules};

    #[test]
    fn the_listed_answers_are_cedars() {
        let source =
            Source { path: "default.cedar".into(), text: DEFAULT_RULES.into(), base: "/".into(), trusted: true };
        let (rules, actor, mut listed) =
            (Rules::validated(&source, &mut { usize::MAX }).unwrap(), Actor::default(), String::new());
        for kind in EffectKind::iter().filter(|kind| !kind.is_routine()) {
            let mut answers = DefaultResponses::default();
            for (place, bits) in Place::iter().flat_map(|place| (0..8).map(move |bits| (place, bits))) {
                let effect = &Effect { files: Some(bits as u64 / 4), ..Effect::new(kind, "a", place) };
                let question = CedarRequest {
                    effect,
                    actor: &actor,
                    project: None,
                    contained: bits & 2 > 0,
                    strict: bits & 1 > 0,
                };
                assert_eq!(circumstance(&question), bits);
                let findings = rules.ask(&question).findings;
                let number =
                    answers.findings.iter().position(|known| *known == findings).unwrap_or(answers.findings.len());
                answers.findings.extend((number == answers.findings.len()).then_some(findings));
                answers.places.entry(place.to_string()).or_default().push(number);
            }
            listed += &format!("{kind} {}\n", serde_json::to_string(&answers).unwrap());
        }
        if std::env::var_os("AFORGE_BLESS").is_some() {
            return std::fs::write("policy/default-answers.txt", listed).unwrap();
        }
        assert!(listed == LISTED, "default.cedar has changed; run this test with AFORGE_BLESS=1");
    }
}
