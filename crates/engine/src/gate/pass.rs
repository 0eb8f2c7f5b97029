//! The proof that an action has passed the gate. Only the gate can construct it.

use std::path::PathBuf;

use aforge_core::{Action, Claims, Decision, Effect, EffectKind, Preview, Rights, Tier};
use aforge_vault::Unsynced;

use super::Proposal;

/// An action that has passed the gate and whose intent is recorded. It owns the action, so what runs is what was
/// checked.
#[must_use]
pub(crate) struct GatePass {
    run: String,
    action: Box<Action>,
    project: Option<PathBuf>,
    rights: Box<Rights>,
    tier: Tier,
    awaits_sync: bool,
    /// A command's intent reaches the disk while its sandbox is set up, and before the sandbox is told what to run.
    unsynced: Option<Unsynced>,
    /// The paths in the project that its effects name as changing.
    named: Vec<PathBuf>,
    /// The package caches and the repositories on this disk that it may write. Undo must leave those alone.
    unrecorded: Vec<PathBuf>,
    /// Whether it both fetches from a git remote and pushes to one.
    fetches_and_pushes: bool,
    /// Whether the judge held it, so that a person has answered for it.
    was_held: bool,
    effects: Vec<Effect>,
    /// The preview names what the snapshot takes in outside the project.
    preview: Box<Preview>,
}

/// A held command that has passed the first three layers, and may be tried where all that it writes is thrown away.
#[must_use]
pub(crate) struct PreviewPermit(pub(crate) GatePass);

impl GatePass {
    /// Creates the pass for a proposal whose intent is recorded as `run`.
    pub(super) fn new(run: String, proposal: &Proposal, claims: &Claims, tier: Tier) -> Self {
        let mut named = Vec::new();
        for effect in &proposal.ruling.effects {
            if !effect.kind.changes_files() || !effect.place.is_in_project() {
                continue;
            }
            let path = PathBuf::from(effect.known_folder().unwrap_or(&effect.target));
            if Some(&path) != claims.project.as_ref() {
                named.push(path);
            }
        }
        let effects = &proposal.ruling.effects;
        let unrecorded =
            effects.iter().filter(|effect| effect.kind == EffectKind::UseCache || effect.kind.is_outward());
        let fetches = |words: &[String]| words.iter().any(|word| word == "pull" || word == "fetch");
        Self {
            unrecorded: unrecorded
                .map(|effect| PathBuf::from(&effect.target))
                .filter(|path| path.is_absolute())
                .collect(),
            fetches_and_pushes: effects.iter().any(|effect| effect.kind == EffectKind::Push)
                && effects.iter().any(|effect| effect.program == "git" && effect.callers().take(1).any(fetches)),
            run,
            action: proposal.action.clone().into(),
            project: claims.project.clone(),
            rights: claims.rights.clone().into(),
            tier,
            awaits_sync: false,
            unsynced: None,
            named,
            was_held: proposal.ruling.decision == Decision::Hold,
            effects: effects.clone(),
            preview: proposal.preview.clone().into(),
        }
    }

    /// Notes how an intent that was written without a sync is to reach the disk.
    pub(super) fn with_deferred_sync(self, awaits_sync: bool, unsynced: Option<Unsynced>) -> Self {
        Self { awaits_sync, unsynced, ..self }
    }

    /// Returns the id of the intent receipt, which names the run.
    pub(crate) fn run(&self) -> &str {
        &self.run
    }

    /// Returns whether the vault must be synced before the result is given out. Any other intent is on the disk before
    /// it has an effect.
    pub(crate) fn awaits_sync(&self) -> bool {
        self.awaits_sync
    }

    /// Returns whether the action may change files that a snapshot can restore.
    pub(crate) fn needs_snapshot(&self) -> bool {
        self.rights.write_project || !self.preview.outside.is_empty()
    }

    /// Returns the handle that syncs a command's intent, which must be done before the command starts.
    pub(crate) fn unsynced(&self) -> Option<&Unsynced> {
        self.unsynced.as_ref()
    }

    /// Says whether a person has answered for the action.
    pub(crate) fn was_held(&self) -> bool {
        self.was_held
    }

    /// Returns the paths in the project that the action's effects name as changing.
    pub(crate) fn named(&self) -> &[PathBuf] {
        &self.named
    }

    /// Returns the folders whose changes are no part of the run's record.
    pub(crate) fn unrecorded(&self) -> &[PathBuf] {
        &self.unrecorded
    }

    /// Returns whether the action both fetches from a git remote and pushes to one.
    pub(crate) fn fetches_and_pushes(&self) -> bool {
        self.fetches_and_pushes
    }

    /// Returns the preview with which the action passed.
    pub(crate) fn preview(&self) -> &Preview {
        &self.preview
    }

    /// Returns what the action was found to do.
    pub(crate) fn effects(&self) -> &[Effect] {
        &self.effects
    }

    /// Returns the action that was checked.
    pub(crate) fn action(&self) -> &Action {
        &self.action
    }

    /// Returns the root of the project for which the grant was given.
    pub(crate) fn project(&self) -> Option<&PathBuf> {
        self.project.as_ref()
    }

    /// Returns the rights that the judge granted.
    pub(crate) fn rights(&self) -> &Rights {
        &self.rights
    }

    /// Returns the kind of sandbox that the receipt records for the run.
    pub(crate) fn tier(&self) -> Tier {
        self.tier
    }
}
