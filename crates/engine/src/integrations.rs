//! What the engine needs to know about other programs: the coding agents, and the channels that reach a person.

use std::path::{Path, PathBuf};

use aforge_judge::AgentRule;
use aforge_vault::Ticket;

use crate::{Engine, EngineError};

/// The engine's view of coding agents and channels. Every engine is made with one, so no entrance can leave it out.
pub trait Integrations: Send + Sync {
    /// Returns whether `actor` names a coding agent.
    fn is_agent(&self, actor: &str) -> bool;

    /// Returns the rules in the settings of the coding agent that `actor` names. Any other actor has none.
    fn agent_rules(&self, actor: &str, home: &Path, project: Option<&Path>) -> Result<Vec<AgentRule>, EngineError>;

    /// Returns the folders besides the project in which the user's own settings let the coding agent `actor` work.
    fn further_folders(&self, actor: &str, home: &Path) -> Vec<PathBuf>;

    /// Says whether the coding agent `actor` has a hook that masks the results of its own reads and searches.
    fn masks_reads(&self, actor: &str, home: &Path, project: Option<&Path>) -> bool;

    /// Returns the files that hold aforge's hooks, or that could switch one off. No command may change them.
    fn hook_files(&self, home: &Path, project: Option<&Path>) -> Vec<PathBuf>;

    /// Draws the attention of the person at this machine to a ticket that waits.
    fn alert(&self, engine: &Engine, ticket: &Ticket);

    /// Sends the notices that are waiting in the vault's outbox.
    fn send_notices(&self, engine: &Engine);

    /// Sends the waiting notices, and then collects any answers that people have given in a channel.
    fn exchange_messages(&self, engine: &Engine);
}
