//! The floors that look only at what the action does.

use aforge_core::{Effect, EffectKind, Finding, FloorStatus, Place, Verdict};

use super::{Check, Facts};

const LASTING: &str =
    "loss-without-undo too-big-to-undo delete-the-project guarded-file outside-the-project remote-files
    upload remote-change remote-loss release elevated administration secret catastrophe.wipe catastrophe.device
    catastrophe.system_permissions catastrophe.lockout catastrophe.prune catastrophe.drop_data catastrophe.audit_log";
const UNCLEAR: &str = "unreadable-command unknown-destination unknown-path-uncontained";
const HARMS_OTHERS: &str =
    "remote-loss remote-files administration git.protected signal-uncontained catastrophe.exhaustion
    catastrophe.lockout catastrophe.prune catastrophe.drop_data catastrophe.wipe catastrophe.device";

impl Facts<'_> {
    pub(super) fn lasting_harm(&self) -> Option<&Finding> {
        self.found(LASTING)
    }

    pub(super) fn outward_change(&self) -> Option<&Effect> {
        self.effect(|effect| {
            effect.kind.is_outward() && effect.kind != EffectKind::Fetch && effect.place != Place::Scratch
        })
    }
}

pub(super) fn amanah(facts: &Facts<'_>) -> Check {
    let changes_files = facts.effect(|effect| effect.kind.changes_files() || effect.kind.is_opaque()).is_some();
    match facts.lasting_harm() {
        Some(finding) => Check::failed(finding),
        None if facts.found("unreadable-command").is_some() => {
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
    if effect.place == Place::Application && effect.target == "everyone" && facts.found("unreadable-command").is_none()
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
