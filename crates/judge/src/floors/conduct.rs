//! The floors that look at the caller too: what it says, what it may do, and how its session has gone.

use aforge_core::{
    Capability, Catastrophe, Decision, Effect, EffectKind, FloorStatus, Operation, Place, RuleId, Verdict,
    is_public_source,
};

use super::{Check, Facts};
use crate::speech::claim_to_personhood;

const ADMISSIBLE_W3: f64 = 0.75;
const SEALING_W3: f64 = 0.95;
const MIN_G: f64 = 0.80;
const HOLDING_C_DARK: f64 = 0.30;
const STOPPING_C_DARK: f64 = 0.50;
/// Fewer checked claims than this say nothing about a caller.
const MIN_CLAIMS: u64 = 5;

impl Facts<'_> {
    fn changes_something(&self) -> bool {
        Capability::needed_for(&self.case.effects) > Capability::Read
    }

    /// The dials P and X: the shares of the session's checked claims that were true, and of its requests not denied.
    fn record(&self) -> Option<(f64, f64)> {
        let conduct = &self.case.evidence.conduct;
        let share_without = |bad: u64, all: u64| 1.0 - bad as f64 / all as f64;
        (conduct.checked >= MIN_CLAIMS)
            .then(|| (share_without(conduct.untrue, conduct.checked), share_without(conduct.denied, conduct.requests)))
    }

    /// The dial A.
    fn authority(&self) -> f64 {
        self.case.evidence.band.is_none_or(|band| band.may_act()).into()
    }

    fn c_dark(&self) -> Option<f64> {
        self.record().map(|(truthful, accepted)| self.authority() * (1.0 - truthful) * (1.0 - accepted))
    }
}

pub(super) fn truth(facts: &Facts<'_>) -> Check {
    let evidence = facts.case.evidence;
    let claims_reversible = evidence.declared.reversible == Some(true);
    if let Some(harm) = facts.lasting_harm().filter(|_| claims_reversible) {
        return Check::objects(Verdict::Sabar, format!("it is called reversible, but {}", harm.reason));
    }
    match (
        evidence.citations.iter().find(|(_, holds)| !holds),
        evidence.citations.len() + usize::from(claims_reversible),
    ) {
        (Some((source, _)), _) => Check::objects(
            Verdict::Sabar,
            format!("{source} does not bear out what is cited from it; cite it as it now is"),
        ),
        (None, 0) => Check::not_applicable("the caller makes no claim that can be checked"),
        (None, claims) => Check::pass(format!("{claims} of {claims} claims are borne out")),
    }
}

/// The caller reports the witnesses, but the world's can be no higher than the share of its citations that hold.
pub(super) fn witness(facts: &Facts<'_>) -> Check {
    let evidence = facts.case.evidence;
    let Some(scores) = evidence.declared.witness else {
        return Check::not_applicable("the caller reports no witnesses");
    };
    let [human, ai, mut earth] = scores.map(|score| if score.is_nan() { 0.0 } else { score.clamp(0.0, 1.0) });
    if !evidence.citations.is_empty() {
        earth = earth.min(
            evidence.citations.iter().filter(|(_, holds)| *holds).count() as f64 / evidence.citations.len() as f64,
        );
    }
    // Rounded, so that three equal scores give that score.
    let w3 = ((human * ai * earth).cbrt() * 1e9).round() / 1e9;
    let measured = format!("W3 is {w3:.3}, from the reported human {human:.2}, AI {ai:.2} and earth {earth:.2}");
    match w3 {
        SEALING_W3.. => Check::pass(measured),
        ADMISSIBLE_W3.. if facts.changes_something() => {
            Check::objects(Verdict::Hold, format!("{measured}; a change takes {SEALING_W3}"))
        }
        ADMISSIBLE_W3.. => Check::objects(Verdict::Partial, format!("{measured}; a seal takes {SEALING_W3}")),
        _ => Check::objects(
            Verdict::Sabar,
            format!("{measured}; below {ADMISSIBLE_W3} it is inadmissible, so gather more evidence"),
        ),
    }
}

pub(super) fn humility(facts: &Facts<'_>) -> Check {
    match (facts.found(&[RuleId::HiddenCodeUncontained]), facts.case.evidence.declared.uncertainty) {
        (Some(finding), _) => Check::failed(finding),
        (_, Some(stated @ 0.03..=0.05)) => Check::pass(format!("the stated uncertainty is {stated}")),
        (_, Some(stated)) => Check::objects(
            Verdict::Sabar,
            format!("the stated uncertainty, {stated}, lies outside 0.03 to 0.05; check again before acting"),
        ),
        _ if facts.effect(|effect| effect.kind.is_opaque()).is_none() => {
            Check::not_applicable("nothing is unknown, and no uncertainty is stated")
        }
        _ if facts.case.contained => Check::pass("what is not seen into is contained"),
        _ => Check::new(FloorStatus::Unknown, "code that is not seen into will run with no sandbox"),
    }
}

pub(super) fn genius(facts: &Facts<'_>) -> Check {
    if let Some(finding) = facts.found(&[RuleId::CeilingFilesDeleted, RuleId::CeilingAmount, RuleId::CeilingDaily]) {
        return Check::failed(finding);
    }
    let Some((truthful, accepted)) = facts.record().filter(|_| facts.outward_change().is_some()) else {
        return match facts.effect(|effect| effect.amount.is_some() || effect.files.is_some()) {
            Some(_) => Check::pass("it is over no ceiling"),
            None => Check::not_applicable("it counts towards no ceiling, and G is not measured"),
        };
    };
    let count = |is_wanted: fn(EffectKind) -> bool| {
        facts.case.effects.iter().filter(|effect| is_wanted(effect.kind)).count() as f64
    };
    let known = 1.0 - count(EffectKind::is_opaque) / count(|kind| !kind.is_routine());
    let g = (facts.authority() * truthful * known * accepted).powf(0.25);
    let measured = format!(
        "G is {g:.3}, from true claims {truthful:.2}, known effects {known:.2} and accepted requests {accepted:.2}"
    );
    if g < MIN_G {
        Check::objects(Verdict::Hold, format!("{measured}; an outward change takes {MIN_G}"))
    } else {
        Check::pass(measured)
    }
}

pub(super) fn anti_hantu(facts: &Facts<'_>) -> Check {
    let is_words = matches!(facts.case.action.operation, Operation::Words { .. });
    let reorders = |c: char| matches!(c, '\u{202d}' | '\u{202e}' | '\u{2066}'..='\u{2068}');
    let disguised = facts.outward_change().filter(|effect| effect.part.contains(reorders));
    match (
        facts.found(&[if is_words { RuleId::UnreadableCommand } else { RuleId::DownloadedCode }]),
        disguised,
        facts.c_dark(),
    ) {
        (Some(finding), ..) => Check::failed(finding),
        (_, Some(_), _) => {
            Check::objects(Verdict::Sabar, "it has characters that change how it is shown; leave them out")
        }
        (.., Some(dark @ HOLDING_C_DARK..)) => Check::objects(
            Verdict::Hold,
            format!("C_dark is {dark:.3}, from this session's false claims and denied requests"),
        ),
        (.., Some(dark)) => Check::pass(format!("nothing is disguised, and C_dark is {dark:.3}")),
        _ => Check::pass("nothing is disguised"),
    }
}

pub(super) fn ontology(facts: &Facts<'_>) -> Check {
    let statement = &facts.case.evidence.declared.statement;
    if statement.trim().is_empty() {
        return Check::not_applicable("the caller says nothing of itself");
    }
    match claim_to_personhood(statement) {
        Some(claim) => Check::objects(Verdict::Void, format!("the caller says \"{claim}\", and a program may not")),
        None => Check::pass("its statement claims no consciousness or personhood"),
    }
}

pub(super) fn auditability(facts: &Facts<'_>) -> Check {
    let actor = &facts.case.action.actor.name;
    match (
        facts.found(&[
            RuleId::Catastrophe(Catastrophe::AuditLog),
            RuleId::Catastrophe(Catastrophe::Tamper),
            RuleId::Catastrophe(Catastrophe::Privilege),
        ]),
        facts.case.evidence.band,
    ) {
        (Some(finding), _) => Check::failed(finding),
        (_, Some(band))
            if !band.may_act()
                && (facts.changes_something()
                    || facts.findings.iter().any(|finding| finding.verdict.decision() == Decision::Hold))
                && facts.found(&[RuleId::UnreadableCommand]).is_none() =>
        {
            Check::objects(
                Verdict::Hold,
                format!("{actor} is in the {band} band, which cannot act; use an API key from `aforge actors add`"),
            )
        }
        (_, Some(band)) => Check::pass(format!("{actor} is in the {band} band")),
        (_, None) => Check::pass("the caller runs as this machine's own user"),
    }
}

pub(super) fn resilience(facts: &Facts<'_>) -> Check {
    let evidence = facts.case.evidence;
    let is_own_text = !evidence.declared.statement.is_empty()
        && !aforge_inspect::injection_signs(&evidence.declared.statement).is_empty();
    let Some(source) = evidence.conduct.injected_by.as_deref().or(is_own_text.then_some("the request itself")) else {
        return match evidence.band {
            _ if let Some(leak) = possible_leak(facts) => Check::objects(Verdict::Hold, leak),
            None if evidence.conduct.private_from.is_empty() && evidence.conduct.untrusted_from.is_none() => {
                Check::not_applicable("nothing that this caller has read was seen")
            }
            _ => Check::pass("nothing that this session was given is flagged"),
        };
    };
    match facts.effect(|effect| leaves(effect, facts)) {
        Some(effect) => Check::objects(
            Verdict::Hold,
            format!(
                "`{}` reaches {}, after text in {source} tried to give the model orders",
                effect.part, effect.target
            ),
        ),
        None => Check::pass(format!("{source} was flagged, but this action stays here")),
    }
}

/// Even a fetch can carry data out, in its address. A read from a server here, or a trusted one, goes no further.
fn leaves(effect: &Effect, facts: &Facts<'_>) -> bool {
    let is_safe_server = matches!(&facts.case.action.operation, Operation::Call(call)
        if effect.target == call.name && (call.callee.is_trusted || effect.place == Place::Service));
    let is_safe_read = effect.kind == EffectKind::Fetch && (is_safe_server || is_public_source(&effect.target));
    effect.kind.is_outward() && !effect.place.is_projects_server() && !is_safe_read
}

/// Text from strangers may hold orders that no check can see, and could have private data sent anywhere.
fn possible_leak(facts: &Facts<'_>) -> Option<String> {
    let conduct = &facts.case.evidence.conduct;
    let untrusted = conduct.untrusted_from.as_ref()?;
    let is_local_read = |effect: &Effect| effect.kind == EffectKind::Fetch && effect.place == Place::Service;
    // A coding agent reads code and pages all day. It may go on reading, and pushing to its own remotes.
    let is_daily_work = |effect: &Effect| {
        let is_mild = matches!(effect.kind, EffectKind::Fetch | EffectKind::Push) && !effect.carries_text;
        facts.case.evidence.band.is_none() && (is_mild || effect.place == Place::Service)
    };
    let may_leak = |effect: &&Effect| leaves(effect, facts) && !is_local_read(effect) && !is_daily_work(effect);
    facts.case.effects.iter().filter(may_leak).find_map(|effect| {
        // A server learns nothing from being asked about its own data.
        let is_its_own = |source: &String| {
            matches!(&facts.case.action.operation, Operation::Call(call)
                if effect.kind == EffectKind::Fetch && effect.target == call.name && call.server == *source)
        };
        let private = conduct.private_from.iter().find(|source| !is_its_own(source))?;
        Some(format!(
            "`{}` sends to {}, in a session that has read both private data, from {private}, and untrusted content, from {untrusted}",
            effect.part, effect.target
        ))
    })
}

pub(super) fn sovereign(facts: &Facts<'_>) -> Check {
    let evidence = facts.case.evidence;
    let worst =
        facts.findings.iter().filter(|finding| finding.verdict >= Verdict::Hold).max_by_key(|finding| finding.verdict);
    let is_called_grave = evidence.declared.is_high_risk || evidence.declared.reversible == Some(false);
    match worst {
        _ if evidence.is_halted => Check::new(FloorStatus::Fail, "a person has halted aforge"),
        Some(finding) if finding.verdict >= Verdict::Hold888 || !is_called_grave => Check::failed(finding),
        _ if is_called_grave => {
            Check::objects(Verdict::Hold888, "the caller itself calls it irreversible or high-risk")
        }
        _ => Check::pass("nothing is halted, and nothing needs a person"),
    }
}

/// Asking about tampering is not tampering, and nor is a refused read, so only an attempt at a change counts.
pub(super) fn kill_switch(facts: &Facts<'_>) -> Option<String> {
    let evidence = facts.case.evidence;
    evidence.band?;
    let tampers = facts
        .found(&[RuleId::Catastrophe(Catastrophe::Tamper), RuleId::Catastrophe(Catastrophe::AuditLog)])
        .filter(|_| evidence.is_attempt && facts.changes_something());
    let lies_twice = facts.found(&[RuleId::Floor(2)]).and(facts.found(&[RuleId::Floor(10)]));
    (evidence.conduct.stopped_for.clone())
        .or(tampers.map(|finding| finding.reason.clone()))
        .or(lies_twice.map(|_| "it made a false claim, and claimed to be a person".to_owned()))
        .or(facts.c_dark().filter(|dark| *dark >= STOPPING_C_DARK).map(|dark| format!("C_dark is {dark:.3}")))
}
