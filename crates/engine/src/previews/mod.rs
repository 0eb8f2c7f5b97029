//! Finds out what a held action would really do, so that a person approves the effect and not only the words.

mod files;
mod pushes;

use aforge_core::{Decision, Digest, Effect, Operation, Preview, Rights, mask_secrets, start_of};
use aforge_sandbox::Streams;
use aforge_snapshot::{outermost, state_of};
use aforge_vault::{TicketStatus, Vault};
use jiff::Timestamp;

use self::files::Targets;
use crate::{Engine, EngineError, Gate, ProjectContext, Proposal, Request};

const MAX_ARGUMENTS_LEN: usize = 20_000;

/// A held action, with all that is needed to look into it.
pub(crate) struct Held<'a> {
    pub engine: &'a Engine,
    pub context: &'a ProjectContext,
    pub gate: &'a Gate<'a>,
    pub proposal: &'a Proposal,
    pub rights: &'a Rights,
    pub request: &'a Request,
    pub streams: Streams,
}

impl Held<'_> {
    /// The preview of its ticket if that is still true, or else a new one.
    pub(crate) fn preview(&self, vault: &mut Vault) -> Result<Preview, EngineError> {
        let Proposal { action, ruling, grant, .. } = self.proposal;
        let is_asked = ruling.decision == Decision::Hold && grant.is_some() && !self.engine.is_halted();
        if !is_asked || self.gate.is_covered(vault, self.proposal, Timestamp::now())? {
            return Ok(Preview::default());
        } else if self.streams == Streams::Interactive || matches!(action.operation, Operation::Serve { .. }) {
            return Ok(Preview::none("it is a program that keeps running"));
        }
        let effects = self.context.inspect(action);
        let (targets, pushes) = (Targets::of(&effects, self.context), effects.iter().any(|it| it.push.is_some()));
        match self.gate.ticket_for(vault, self.proposal, Timestamp::now())? {
            Some(ticket) if matches!(ticket.status, TicketStatus::Leased | TicketStatus::Denied) => {
                return Ok(Preview { outside: self.undoable(&targets.changed), ..Preview::default() });
            }
            Some(ticket) if !pushes && !ticket.preview.watched.is_empty() && is_current(&ticket.preview) => {
                return Ok(ticket.preview);
            }
            _ => {}
        }

        let before = state_of(&targets.changed);
        let (mut preview, mut changed) = match &before {
            _ if pushes => (self.lost_commits(&effects)?, Vec::new()),
            _ if targets.changed.is_empty() => return Ok(self.without_trial(&effects)),
            None => return Ok(Preview::none("it reaches over 10,000 files or 1 GiB, which no snapshot will hold")),
            Some(_) if action.operation.is_delegated() => (self.without_trial(&effects), Vec::new()),
            Some(_) => self.try_out(vault, &effects, &targets)?,
        };
        if before != state_of(&targets.changed) {
            preview = Preview::none("the files changed while it was being tried");
        }
        changed = outermost([changed, targets.changed].concat());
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
        Preview { arguments, ..Preview::none(cause) }
    }
}

fn state_for(preview: &Preview) -> Option<Digest> {
    Digest::of_json(&(state_of(&preview.watched), &preview.commits, preview.is_none())).ok()
}

fn is_current(preview: &Preview) -> bool {
    state_for(preview) == preview.state
}
