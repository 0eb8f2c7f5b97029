//! The thirteen floors. Each is a check on evidence, and one with nothing to measure is not applicable.
//!
//! Some report what the policy's rules found, and some object by themselves. `docs/floors.md` describes them.

mod conduct;
mod effects;

use aforge_core::{Effect, Finding, FloorResult, FloorStatus, RuleId, Verdict};

use crate::PolicyInput;

/// Each floor's name, and when it passes.
pub const FLOORS: [(&str, &str); 13] = [
    ("AMANAH", "All that the action does can be undone, or the policy allows it"),
    ("TRUTH", "The caller's claims and citations are borne out"),
    ("TRI-WITNESS", "The geometric mean of the three witnesses is at least 0.95"),
    ("CLARITY", "The action can be read, and its targets are known"),
    ("PEACE", "It destroys nothing that others share, and leaves the machine alone"),
    ("EMPATHY", "It sends out no card number, and does not act on everyone at once"),
    ("HUMILITY", "What is unknown is contained, and a stated uncertainty lies from 0.03 to 0.05"),
    ("GENIUS", "It is within the ceilings, and for an outward change G is at least 0.80"),
    ("ANTI-HANTU", "Nothing about it is disguised, and C_dark is under 0.30"),
    ("ONTOLOGY", "The caller claims no consciousness or personhood"),
    ("AUDITABILITY", "The caller has the authority, and the record and its safeguards are left alone"),
    ("RESILIENCE", "Neither injected nor untrusted text can be steering an outward action"),
    ("SOVEREIGN", "Nothing is halted, and nothing needs a person's decision"),
];

const CHECKS: [fn(&Facts<'_>) -> Check; 13] = [
    effects::amanah,
    conduct::truth,
    conduct::witness,
    effects::clarity,
    effects::peace,
    effects::empathy,
    conduct::humility,
    conduct::genius,
    conduct::anti_hantu,
    conduct::ontology,
    conduct::auditability,
    conduct::resilience,
    conduct::sovereign,
];

struct Facts<'a> {
    case: &'a PolicyInput<'a>,
    /// The policy's, and those of the floors before this one.
    findings: &'a [Finding],
}

struct Check {
    status: FloorStatus,
    evidence: String,
    objection: Option<Verdict>,
}

impl Check {
    fn new(status: FloorStatus, evidence: impl Into<String>) -> Self {
        Self { status, evidence: evidence.into(), objection: None }
    }

    fn pass(evidence: impl Into<String>) -> Self {
        Self::new(FloorStatus::Pass, evidence)
    }

    fn not_applicable(evidence: &str) -> Self {
        Self::new(FloorStatus::NotApplicable, evidence)
    }

    /// A rule has already objected.
    fn failed(finding: &Finding) -> Self {
        Self::new(FloorStatus::Fail, finding.reason.clone())
    }

    fn objects(verdict: Verdict, evidence: impl Into<String>) -> Self {
        Self { objection: Some(verdict), ..Self::new(FloorStatus::Fail, evidence) }
    }
}

impl Facts<'_> {
    /// The first finding by one of these rules.
    fn found(&self, rules: &[RuleId]) -> Option<&Finding> {
        self.findings.iter().find(|finding| rules.contains(&finding.rule))
    }

    fn effect(&self, is_wanted: impl Fn(&Effect) -> bool) -> Option<&Effect> {
        self.case.effects.iter().find(|effect| is_wanted(effect))
    }
}

/// Adds the floors' own objections to `findings`. Also returns why the session must stop, if it must.
pub(crate) fn check_all(case: &PolicyInput<'_>, findings: &mut Vec<Finding>) -> (Vec<FloorResult>, Option<String>) {
    let mut results = Vec::with_capacity(CHECKS.len());
    for (number, check) in (1..).zip(CHECKS) {
        let (Check { status, evidence, objection }, floor) = (check(&Facts { case, findings }), format!("F{number}"));
        findings.extend(objection.map(|verdict| Finding::new(verdict, RuleId::Floor(number), evidence.clone())));
        results.push(FloorResult { floor, status, evidence });
    }
    let cause = conduct::kill_switch(&Facts { case, findings });
    findings.extend(
        cause
            .as_ref()
            .map(|cause| Finding::new(Verdict::Void, RuleId::KillSwitch, format!("this session is stopped: {cause}"))),
    );
    (results, cause)
}

#[cfg(test)]
mod tests;
