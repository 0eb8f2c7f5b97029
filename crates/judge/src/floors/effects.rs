//! The floors that look only at what the action does.

use aforge_core::{Catastrophe, Effect, EffectKind, Finding, FloorStatus, Place, RuleId, Verdict};

use super::{Check, Facts};

const LASTING: &[RuleId] = &[
    RuleId::LossWithoutUndo,
    RuleId::TooBigToUndo,
    RuleId::DeleteTheProject,
    RuleId::GuardedFile,
    RuleId::OutsideTheProject,
    RuleId::RemoteFiles,
    RuleId::Upload,
    RuleId::RemoteChange,
    RuleId::RemoteLoss,
    RuleId::Release,
    RuleId::Elevated,
    RuleId::Administration,
    RuleId::Secret,
    RuleId::Catastrophe(Catastrophe::Wipe),
    RuleId::Catastrophe(Catastrophe::Device),
    RuleId::Catastrophe(Catastrophe::SystemPermissions),
    RuleId::Catastrophe(Catastrophe::Lockout),
    RuleId::Catastrophe(Catastrophe::Prune),
    RuleId::Catastrophe(Catastrophe::DropData),
    RuleId::Catastrophe(Catastrophe::AuditLog),
];
const UNCLEAR: &[RuleId] = &[RuleId::UnreadableCommand, RuleId::UnknownDestination, RuleId::UnknownPathUncontained];
const HARMS_OTHERS: &[RuleId] = &[
    RuleId::RemoteLoss,
    RuleId::RemoteFiles,
    RuleId::Administration,
    RuleId::GitProtected,
    RuleId::SignalUncontained,
    RuleId::Catastrophe(Catastrophe::Exhaustion),
    RuleId::Catastrophe(Catastrophe::Lockout),
    RuleId::Catastrophe(Catastrophe::Prune),
    RuleId::Catastrophe(Catastrophe::DropData),
    RuleId::Catastrophe(Catastrophe::Wipe),
    RuleId::Catastrophe(Catastrophe::Device),
];

impl Facts<'_> {
    pub(super) fn lasting_harm(&self) -> Option<&Finding> {
        self.found(LASTING)
    }

    pub(super) fn outward_change(&self) -> Option<&Effect> {
        self.effect(|effect| {
            effect.kind.is_outward() && effect.kind != EffectKind::Fetch && !effect.place.is_projects_server()
        })
    }
}

pub(super) fn amanah(facts: &Facts<'_>) -> Check {
    let changes_files = facts
        .effect(|effect| effect.kind.changes_files() || effect.kind.is_opaque() || effect.place == Place::Database)
        .is_some();
    match facts.lasting_harm() {
        Some(finding) => Check::failed(finding),
        None if facts.found(&[RuleId::UnreadableCommand]).is_some() => {
            Check::new(FloorStatus::Unknown, "what it does is not known")
        }
        None if facts.outward_change().is_some() => {
            Check::pass("no rule finds a lasting loss in it, or the policy allows it")
        }
        None if changes_files && facts.case.contained => Check::pass("the snapshot holds what it can change"),
        None => Check::pass("it destroys nothing"),
    }
}

pub(super) fn clarity(facts: &Facts<'_>) -> Check {
    match (facts.found(UNCLEAR), facts.effect(|effect| effect.kind.is_opaque() || effect.place == Place::Unknown)) {
        (Some(finding), _) => Check::failed(finding),
        (None, Some(unseen)) => Check::new(FloorStatus::Unknown, format!("`{}` is not fully seen into", unseen.part)),
        (None, None) => Check::pass("every effect is known"),
    }
}

pub(super) fn peace(facts: &Facts<'_>) -> Check {
    facts.found(HARMS_OTHERS).map_or_else(|| Check::pass("no rule finds harm to what others share"), Check::failed)
}

pub(super) fn empathy(facts: &Facts<'_>) -> Check {
    let Some(effect) = facts.outward_change().filter(|effect| effect.kind != EffectKind::Push) else {
        return Check::not_applicable("it changes nothing for anyone else");
    };
    if effect.place == Place::Application
        && effect.target == "everyone"
        && facts.found(&[RuleId::UnreadableCommand]).is_none()
    {
        return Check::objects(Verdict::Hold888, format!("`{}` acts on everyone at once", effect.part));
    }
    match effect.place == Place::Remote && has_card_number(&facts.case.action.operation.command_line()) {
        true => Check::objects(Verdict::Hold888, format!("it would send a card number to {}", effect.target)),
        false => Check::pass("it names whom it affects, and carries no card number"),
    }
}

fn has_card_number(text: &str) -> bool {
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '-').any(|word| {
        let digits: Option<Vec<u32>> = word.chars().filter(|c| *c != '-').map(|c| c.to_digit(10)).collect();
        let Some(digits @ [3..=6, ..]) = digits.as_deref() else { return false };
        let doubled =
            |(position, digit): (usize, &u32)| if position % 2 == 1 { digit * 2 % 10 + digit / 5 } else { *digit };
        (15..=16).contains(&digits.len()) && digits.iter().rev().enumerate().map(doubled).sum::<u32>() % 10 == 0
    })
}
