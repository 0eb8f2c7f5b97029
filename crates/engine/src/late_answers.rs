//! Remembers which tickets a hooked agent has stopped waiting for, so that it can be told when one is answered.
//!
//! Each is an empty file, because every call must look, and most must not pay for opening the vault. A file that is
//! lost only means that the agent is not told.

use std::path::PathBuf;
use std::time::Duration;

use aforge_core::Digest;
use aforge_vault::{Ticket, TicketStatus};
use jiff::Timestamp;

use crate::{Engine, Principal};

const FOLDER: &str = "awaited-v1";
const MAX_AGE: Duration = Duration::from_secs(7 * 86_400);

impl Engine {
    /// Notes that a hooked session has been held by this ticket.
    pub(crate) fn note_awaited(&self, principal: &Principal, ticket: &Ticket) {
        let Some(prefix) = self.prefix_of(principal) else { return };
        for (path, _) in self.awaited() {
            if path
                .metadata()
                .and_then(|file| file.modified())
                .is_ok_and(|time| time.elapsed().is_ok_and(|age| age > MAX_AGE))
            {
                let _ = std::fs::remove_file(path);
            }
        }
        let folder = self.folders.state.join(FOLDER);
        let noted =
            std::fs::create_dir_all(&folder).and_then(|()| std::fs::write(folder.join(prefix + &ticket.id), ""));
        if let Err(error) = noted {
            tracing::debug!(%error, "the agent will not be told of a late answer");
        }
    }

    /// Notes that the answer to a ticket has reached its caller.
    pub(crate) fn forget_awaited(&self, ticket: &str) {
        for (path, _) in self.awaited().filter(|(_, name)| name.ends_with(ticket)) {
            let _ = std::fs::remove_file(path);
        }
    }

    /// Returns the session's tickets that a person has approved or denied since it was held. Each is returned once.
    pub fn take_late_answers(&self, principal: &Principal) -> Vec<Ticket> {
        let Some(prefix) = self.prefix_of(principal) else { return Vec::new() };
        let mut answered = Vec::new();
        let mut vault = None;
        for (path, name) in self.awaited() {
            let Some(id) = name.strip_prefix(&prefix) else { continue };
            let Ok(vault) = vault.get_or_insert_with(|| self.vault()) else { break };
            let Ok(ticket) = vault.ticket(id) else { break };
            let live =
                ticket.filter(|ticket| ticket.expires > Timestamp::now() && ticket.status != TicketStatus::Closed);
            if live.as_ref().is_some_and(|ticket| ticket.status == TicketStatus::Open) {
                continue;
            }
            // Of two calls at once, only one removes the file.
            if std::fs::remove_file(path).is_ok() {
                answered.extend(live);
            }
        }
        answered
    }

    fn prefix_of(&self, principal: &Principal) -> Option<String> {
        let session = principal.session.as_ref().filter(|_| self.integrations.is_agent(&principal.actor.name))?;
        Some(format!("{:.16}-", Digest::of_bytes(session.as_bytes()).as_str()))
    }

    fn awaited(&self) -> impl Iterator<Item = (PathBuf, String)> {
        let entries = std::fs::read_dir(self.folders.state.join(FOLDER)).into_iter().flatten().flatten();
        entries.map(|entry| (entry.path(), entry.file_name().to_string_lossy().into_owned()))
    }
}
