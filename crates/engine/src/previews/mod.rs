//! Finds out what a held action would really do, so that a person approves the effect and not only the words.

mod files;
mod pushes;

use aforge_core::{Decision, Digest, Effect, Operation, Preview, Rights, mask_secrets, start_of};
use aforge_sandbox::Streams;
use aforge_snapshot::{outermost, state_of};
use aforge_vault::{TicketStatus, Vault};
use jiff::Timestamp;

pub(crate) use self::files::file_previews;
use self::files::{Observed, Targets};
use crate::{Engine, EngineError, Gate, ProjectContext, Proposal, Request};

const MAX_ARGUMENTS_LEN: usize = 20_000;

/// A held action, with all that is needed to look into it.
pub(crate) struct Held<'a> {
    /// The engine that runs whatever the preview needs.
    pub engine: &'a Engine,
    /// The project and policy under which the action was judged.
    pub context: &'a ProjectContext,
    /// The gate that must permit a throw-away run.
    pub gate: &'a Gate<'a>,
    /// The action and the judge's answer to it.
    pub proposal: &'a Proposal,
    /// The rights that the action would have once approved.
    pub rights: &'a Rights,
    /// The request as the caller made it.
    pub request: &'a Request,
    /// How the real run's input and output would be connected.
    pub streams: Streams,
}

impl Held<'_> {
    /// Returns the preview on the action's ticket if that is still true, or else makes a new one.
    pub(crate) fn preview(&self, vault: &mut Vault) -> Result<Preview, EngineError> {
        if let Some(known) = &self.request.preview {
            return Ok(Preview::clone(known));
        }
        let Proposal { action, ruling, grant, .. } = self.proposal;
        let needs_person = ruling.decision == Decision::Hold && grant.is_some() && !self.engine.is_halted();
        if !needs_person || self.gate.is_covered(vault, self.proposal, Timestamp::now())? {
            return Ok(Preview::default());
        }
        if self.streams == Streams::Interactive || matches!(action.operation, Operation::Serve { .. }) {
            return Ok(no_preview("it is a program that keeps running"));
        }
        let effects = self.context.inspect(action);
        let targets = Targets::of(&effects, self.context);
        let pushes = effects.iter().any(|effect| effect.push.is_some());
        if let Some(ticket) = self.gate.ticket_for(vault, self.proposal, Timestamp::now())? {
            if matches!(ticket.status, TicketStatus::Leased | TicketStatus::Denied) {
                return Ok(Preview { outside: self.undoable(&targets.changed), ..Preview::default() });
            }
            if !pushes && !ticket.preview.watched.is_empty() && is_current(&ticket.preview) {
                return Ok(ticket.preview);
            }
        }

        let before = state_of(&targets.changed);
        if !pushes && targets.changed.is_empty() {
            return Ok(self.without_trial(&effects));
        }
        if !pushes && before.is_none() {
            return Ok(no_preview("it reaches over 10,000 files or 1 GiB, which no snapshot will hold"));
        }
        let Observed { mut preview, changed } = if pushes {
            Observed::without_changes(self.lost_commits(&effects)?)
        } else if action.operation.is_delegated() {
            Observed::without_changes(self.without_trial(&effects))
        } else {
            self.try_out(vault, &effects, &targets)?
        };
        if before != state_of(&targets.changed) {
            preview = no_preview("the files changed while it was being tried");
        }
        let changed = outermost([changed, targets.changed].concat());
        let with_sources = outermost([changed.as_slice(), &targets.read].concat());
        preview.outside = self.undoable(&changed);
        preview.watched =
            [with_sources, changed].into_iter().find(|paths| state_of(paths).is_some()).unwrap_or_default();
        preview.state = state_for(&preview);
        Ok(preview)
    }

    fn without_trial(&self, effects: &[Effect]) -> Preview {
        let operation = &self.proposal.action.operation;
        let cause = match operation {
            Operation::Tool { .. } => "the agent's own tool will carry it out",
            Operation::Plan { .. } => "a plan's steps depend on each other, so none is tried first",
            Operation::Call(_) => "a server will carry it out",
            Operation::Business(_) => "the caller's own application will carry it out",
            _ if self.rights.uncontained => "it would run with no sandbox, so it cannot be tried first",
            _ if effects.iter().any(|effect| effect.kind.is_outward()) => {
                "what another machine does cannot be tried first"
            }
            _ => "it changes no guarded file, and nothing outside the project",
        };
        let arguments = self.request.arguments.as_ref().map(|arguments| {
            start_of(&mask_secrets(&serde_json::to_string_pretty(arguments).unwrap_or_default()), MAX_ARGUMENTS_LEN)
        });
        Preview { arguments, ..no_preview(cause) }
    }
}

/// Returns an empty preview that says why. The cause is logged, so it must be fixed text that quotes nothing.
fn no_preview(cause: &'static str) -> Preview {
    tracing::debug!(cause, "there is no preview");
    Preview::none(cause)
}

fn state_for(preview: &Preview) -> Option<Digest> {
    Digest::of_json(&(state_of(&preview.watched), &preview.commits, preview.is_none())).ok()
}

fn is_current(preview: &Preview) -> bool {
    state_for(preview) == preview.state
}
