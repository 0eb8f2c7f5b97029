//! Coding agents' hooks and settings, and the channels that carry tickets to people.

mod agents;
mod channels;
mod desktop;
mod ticket_view;

use std::path::{Path, PathBuf};

use aforge_engine::{Engine, EngineError, Integrations};
use aforge_judge::AgentRule;
use aforge_vault::Ticket;

pub use crate::agents::{Agent, AgentCall, AgentPrompt, FileEdit, FoundServer, Installation, Intent, Launcher};
pub use crate::agents::{Level, Moment, Reply};
pub use crate::agents::{import_servers, install, installations, uninstall};
pub use crate::channels::{ChannelState, Notifier, acknowledgement, deliver_slowly, typed_answer, webhook_secret};
pub use crate::desktop::ask_on_desktop;
pub use crate::ticket_view::TicketView;

/// The coding agents and the three channels that aforge supports.
pub struct BuiltIn;

impl Integrations for BuiltIn {
    fn is_agent(&self, actor: &str) -> bool {
        actor.parse::<Agent>().is_ok()
    }

    fn agent_rules(&self, actor: &str, home: &Path, project: Option<&Path>) -> Result<Vec<AgentRule>, EngineError> {
        match actor.parse::<Agent>() {
            Ok(agent) => agent.rules(home, project),
            Err(_) => Ok(Vec::new()),
        }
    }

    fn further_folders(&self, actor: &str, home: &Path) -> Vec<PathBuf> {
        actor.parse::<Agent>().map(|agent| agent.further_folders(home)).unwrap_or_default()
    }

    fn masks_reads(&self, actor: &str, home: &Path, project: Option<&Path>) -> bool {
        actor.parse::<Agent>().is_ok_and(|agent| agent.masks_reads(home, project))
    }

    fn hook_files(&self, home: &Path, project: Option<&Path>) -> Vec<PathBuf> {
        agents::hook_files(home, project)
    }

    fn alert(&self, engine: &Engine, ticket: &Ticket) {
        desktop::alert(engine, ticket);
    }

    fn send_notices(&self, engine: &Engine) {
        channels::deliver_once(engine, false);
    }

    fn exchange_messages(&self, engine: &Engine) {
        channels::deliver_once(engine, true);
    }
}
