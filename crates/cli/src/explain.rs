//! Rulings in plain words.

use std::fmt::Write;

use aforge_core::{Decision, Finding, Ruling, Verdict};

use crate::terminal::{FAINT, plain, some_of, style_of};

const MAX_FINDINGS_SHOWN: usize = 8;

pub(crate) fn exit_status(decision: Decision) -> u8 {
    match decision {
        Decision::Allow => 0,
        Decision::Hold => 75,
        Decision::Deny => 77,
    }
}

/// One labelled line beneath a headline.
pub(crate) fn detail(text: &mut String, label: &str, value: &str) {
    // Writing to a string cannot fail.
    let _ = writeln!(text, "  {FAINT}{label:<8}{FAINT:#}{}", plain(value));
}

/// The plain word, the cause and then the seal's name.
pub(crate) fn headline(ruling: &Ruling) -> String {
    let style = style_of(ruling.decision);
    format!(
        "{style}{}:{style:#} {} {FAINT}({}){FAINT:#}\n",
        ruling.decision.word(),
        plain(&ruling.reason),
        ruling.verdict
    )
}

/// The findings that made the decision.
fn deciding(ruling: &Ruling) -> Vec<&Finding> {
    ruling.findings.iter().filter(|finding| finding.verdict.decision() == ruling.decision).collect()
}

/// The headline, and each further cause and safer way.
pub(crate) fn briefly(ruling: &Ruling) -> String {
    let (mut text, findings) = (headline(ruling), deciding(ruling));
    let mut reasons: Vec<&str> = findings
        .iter()
        .map(|finding| finding.reason.as_str())
        .filter(|reason| !ruling.reason.starts_with(reason))
        .collect();
    reasons.dedup();
    reasons.iter().take(MAX_FINDINGS_SHOWN).for_each(|reason| detail(&mut text, "also", reason));
    if reasons.len() > MAX_FINDINGS_SHOWN {
        detail(&mut text, "also", &format!("{} more, which --json lists", reasons.len() - MAX_FINDINGS_SHOWN));
    }
    findings
        .iter()
        .find_map(|finding| finding.instead.as_ref())
        .into_iter()
        .for_each(|instead| detail(&mut text, "safer", instead));
    text
}

/// The same, with the part, the effect and the rule at fault.
pub(crate) fn in_full(ruling: &Ruling) -> String {
    let mut text = briefly(ruling);
    if let Some(worst) = ruling.findings.iter().find(|finding| finding.part.is_some()).or(ruling.findings.first()) {
        let rule = worst.rule.to_string();
        let lines = [("part", worst.part.as_ref()), ("effect", worst.effect.as_ref()), ("rule", Some(&rule))];
        lines
            .into_iter()
            .filter_map(|(label, value)| Some((label, value?)))
            .for_each(|(label, value)| detail(&mut text, label, value));
    }
    if ruling.findings.iter().any(|finding| finding.verdict == Verdict::Provisional)
        && ruling.decision == Decision::Allow
    {
        detail(&mut text, "undo", "`aforge undo` brings it back afterwards");
    }
    text
}

pub(crate) fn ignored_settings(ignored: &[String]) -> Option<String> {
    (!ignored.is_empty()).then(|| {
        format!(
            "this project's policy loosens {}, which counts only once a person runs `aforge trust`",
            some_of(ignored)
        )
    })
}
