//! The verdict lattice. The worst finding wins, and nothing is averaged.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString};

use crate::{Effect, FloorResult, RuleId};

/// Ordered from best to worst, so `max` joins two verdicts.
#[derive(
    Debug,
    Clone,
    Copy,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    Display,
    EnumString,
    strum::VariantArray,
)]
#[serde(rename_all = "UPPERCASE")]
#[strum(serialize_all = "UPPERCASE")]
pub enum Verdict {
    Seal,
    Provisional,
    Partial,
    Sabar,
    Hold,
    #[serde(rename = "HOLD_888")]
    #[strum(serialize = "HOLD_888")]
    Hold888,
    Void,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Display, EnumString)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Decision {
    Allow,
    Hold,
    Deny,
}

impl Decision {
    pub fn word(self) -> &'static str {
        match self {
            Self::Allow => "allowed",
            Self::Hold => "held",
            Self::Deny => "denied",
        }
    }
}

impl Verdict {
    pub fn decision(self) -> Decision {
        match self {
            Self::Seal | Self::Provisional | Self::Partial => Decision::Allow,
            Self::Sabar | Self::Hold | Self::Hold888 => Decision::Hold,
            Self::Void => Decision::Deny,
        }
    }
}

/// One rule's objection to one effect, or its condition on it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub verdict: Verdict,
    pub rule: RuleId,
    pub reason: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub part: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub effect: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub instead: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ruling {
    pub decision: Decision,
    pub verdict: Verdict,
    pub reason: String,
    /// Worst first.
    pub findings: Vec<Finding>,
    pub effects: Vec<Effect>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub floors: Vec<FloorResult>,
    /// This is absent if the action changes nothing, or could not be read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reversibility: Option<Reversibility>,
}

/// How many of an action's effects change something, and how many of those undo or a rollback covers.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reversibility {
    pub changes: usize,
    pub covered: usize,
}

impl Reversibility {
    /// Counts the effects. Undo covers nothing unless a sandbox and a snapshot surround the action.
    pub fn of(effects: &[Effect], is_contained: bool) -> Option<Self> {
        use crate::{EffectKind, Place};
        let mut counted = Self::default();
        for Effect { kind, place, .. } in effects {
            let is_in_snapshot = matches!(
                place,
                Place::Project | Place::Regenerable | Place::Guarded | Place::Scratch | Place::Database
            );
            let is_covered = match kind {
                EffectKind::Unparsed => return None,
                EffectKind::Fetch | EffectKind::Connect => continue,
                EffectKind::Administer | EffectKind::Elevate => false,
                // The sandbox keeps what is not known to the project.
                _ if kind.is_opaque() || (kind.changes_files() && *place == Place::Unknown) => true,
                _ if kind.changes_files() || kind.is_outward() => is_in_snapshot,
                _ => continue,
            };
            counted.changes += 1;
            counted.covered += usize::from(is_covered && is_contained);
        }
        (counted.changes > 0).then_some(counted)
    }

    /// Returns the share of the changes that are covered, from 0 to 1.
    pub fn score(self) -> f64 {
        self.covered as f64 / self.changes.max(1) as f64
    }
}

impl Finding {
    /// A finding about the action as a whole.
    pub fn new(verdict: Verdict, rule: RuleId, reason: impl Into<String>) -> Self {
        Self { verdict, rule, reason: reason.into(), part: None, effect: None, instead: None }
    }
}

impl Ruling {
    /// `unremarkable` is the reason given when no rule had anything to say.
    pub fn new(mut findings: Vec<Finding>, effects: Vec<Effect>, unremarkable: &str) -> Self {
        findings.sort_by_key(|finding| std::cmp::Reverse(finding.verdict));
        let (verdict, reason) =
            findings.first().map_or((Verdict::Seal, unremarkable), |worst| (worst.verdict, worst.reason.as_str()));
        Self {
            decision: verdict.decision(),
            verdict,
            reason: reason.to_owned(),
            findings,
            effects,
            floors: Vec::new(),
            reversibility: None,
        }
    }

    /// Says whether any finding was made by this rule.
    pub fn has(&self, rule: &RuleId) -> bool {
        self.findings.iter().any(|finding| finding.rule == *rule)
    }

    /// Adds a finding made after the judge ruled. It can only make the verdict worse.
    #[must_use]
    pub fn with(mut self, finding: Finding) -> Self {
        self.findings.push(finding);
        Self {
            floors: self.floors,
            reversibility: self.reversibility,
            ..Self::new(self.findings, self.effects, &self.reason)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_worst_finding_wins_whatever_the_order() {
        let names = ["SEAL", "PROVISIONAL", "PARTIAL", "SABAR", "HOLD", "HOLD_888", "VOID"];
        let verdicts: Vec<Verdict> = names.iter().map(|name| name.parse().unwrap()).collect();
        for (i, &a) in verdicts.iter().enumerate() {
            for (j, &b) in verdicts.iter().enumerate() {
                let ruling = Ruling::new(vec![Finding::new(a, "a".into(), "")], vec![], "").with(Finding::new(
                    b,
                    "b".into(),
                    "",
                ));
                assert_eq!(serde_json::to_value(ruling.verdict).unwrap(), names[i.max(j)]);
            }
        }
    }
}
