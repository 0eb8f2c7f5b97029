//! Asks a person about what the guard has put back, and applies it again if they approve.

use std::path::Path;

use aforge_core::{Ending, Finding, Operation, Preview, RuleId, Verdict};
use aforge_sandbox::Streams;
use aforge_snapshot::{Change, Store};
use aforge_vault::{Ticket, TicketStatus};

use crate::previews::file_previews;
use crate::{Engine, EngineError, Principal, ProjectContext, Reply, Request, RunOptions};

const MAX_TEXT_BYTES: u64 = 1 << 20;
const MAX_DIFFS: usize = 50;

impl Engine {
    /// Opens a ticket that shows `planted`, which the guard's record `id` has put back. Returns the ticket's id.
    ///
    /// There is none if the policy asks nobody.
    pub(crate) fn ask_about_reversal(
        &self,
        context: &ProjectContext,
        store: &Store,
        id: &str,
        planted: &[Change],
    ) -> Result<Option<String>, EngineError> {
        let mut diffs = Vec::new();
        for change in planted.iter().filter(|change| !change.is_only_folder()) {
            let hunks = if diffs.len() < MAX_DIFFS { store.hunks(change, MAX_TEXT_BYTES)? } else { None };
            diffs.push((change.clone(), hunks));
        }
        let summary = "approving this makes these changes again".to_owned();
        let preview = Preview { summary, files: file_previews(context, &diffs), ..Preview::default() };
        let context = self.context_of_store(store.root())?;
        let refusal = self.preflight(&context, &self.request_to_keep(&context, id, preview)?)?;
        Ok(refusal.as_ref().and_then(|refusal| refusal.holding_ticket()).map(|ticket| ticket.id.clone()))
    }

    /// If `ticket` is the guard's and has just been approved, applies the change that it shows.
    ///
    /// Nothing is done on a machine that does not have the project, where `aforge undo` can still apply it.
    pub(crate) fn apply_if_kept(&self, ticket: &Ticket) -> Result<(), EngineError> {
        let is_approved = matches!(ticket.status, TicketStatus::Approved | TicketStatus::Leased);
        let root: &Path = &ticket.request.cwd;
        if !is_approved || !ticket.request.ruling.has(&RuleId::GuardReverted) || !self.snapshots.has(root) {
            return Ok(());
        }
        let id = ticket.request.command.rsplit(' ').next().unwrap_or_default();
        let context = self.context_of_store(root)?;
        let request = self.request_to_keep(&context, id, ticket.preview.clone())?;
        let options = RunOptions { streams: Streams::Captured, ..RunOptions::default() };
        let cause = match self.execute(&context, request, &options)? {
            Reply::Refused(refusal) => refusal.ruling.reason,
            Reply::Completed(completed) => match completed.report.outcome.ending {
                Ending::Exited(0) => return Ok(()),
                Ending::Failed(cause) => cause,
                _ => "some of its files have changed since".to_owned(),
            },
        };
        Err(EngineError::NotApplied { id: id.to_owned(), cause })
    }

    /// Keeping a change is undoing the guard's reversal of it.
    fn request_to_keep(&self, context: &ProjectContext, id: &str, preview: Preview) -> Result<Request, EngineError> {
        let command = self.command_of(id.split('-').next().unwrap_or_default())?;
        let command = aforge_core::start_of(command.lines().next().unwrap_or_default(), 200);
        let reason =
            format!("`{command}` changed files that make code run later, outside the sandbox, so they were put back");
        let operation = Operation::Undo { run: id.to_owned(), force: false, paths: Vec::new() };
        let mut request = Request::new(Principal::guard(), context, operation);
        request.preview = Some(preview.into());
        Ok(request.objecting([Finding::new(Verdict::Hold, RuleId::GuardReverted, reason)]))
    }
}
