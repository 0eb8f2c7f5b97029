//! What each profile lets an agent do. It is part of the signed action, so no prompt can change it.

use aforge_core::{Capability, Effect, EffectKind, Finding, Operation, Place, Profile, Rights, RuleId, Verdict};

use crate::PolicyInput;

pub(crate) fn objection(case: &PolicyInput<'_>, effect: &Effect) -> Option<Finding> {
    let (profile, kind) = (case.action.actor.profile?, effect.kind);
    let needed = Capability::needed_for(std::slice::from_ref(effect));
    // Only a sandbox around this very action can keep unseen code from writing.
    let is_caged =
        case.contained && matches!(case.action.operation, Operation::Shell { .. } | Operation::Program { .. });
    let (verdict, why) = match profile {
        _ if matches!(kind, EffectKind::Unparsed | EffectKind::Connect) => return None,
        Profile::Explore | Profile::Audit if kind == EffectKind::Signal => (Verdict::Void, "stops a process"),
        Profile::Explore if kind.is_opaque() => (Verdict::Void, "runs code"),
        Profile::Explore if kind.changes_files() => (Verdict::Void, "makes a change"),
        Profile::Audit if kind.is_opaque() && is_caged => return None,
        Profile::Explore | Profile::Audit if needed > Capability::Read => (Verdict::Void, "makes a change"),
        Profile::Forge if needed == Capability::Outward && effect.place != Place::Scratch => {
            (Verdict::Hold, "makes a change beyond the project")
        }
        _ => return None,
    };
    Some(Finding::new(verdict, RuleId::ProfileLimit, format!("{why}, and the {profile} profile does not allow that")))
}

/// Takes from a grant whatever could change the user's files or send anything.
pub(crate) fn narrow(rights: &mut Rights, case: &PolicyInput<'_>) {
    if case.action.actor.profile.is_some_and(|profile| profile < Profile::Forge)
        && !case.action.operation.is_delegated()
    {
        (rights.write_project, rights.detach) = (false, false);
        (rights.write, rights.replace, rights.unguarded, rights.caches) = Default::default();
        if !rights.transparent {
            (rights.network, rights.sockets) = Default::default();
        }
    }
}
