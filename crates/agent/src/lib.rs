//! Model providers, the agent loop, and memory.
//!
//! A model is reached only through [`Models::ask`], which takes each request down the one path. Tools are the
//! [`Host`]'s, and take the same path. Everything here blocks, on a thread beside a running Tokio runtime.

mod asking;
mod budget;
mod conversation;
mod embedding;
mod error;
mod events;
mod evidence;
mod memory;
mod message;
mod models;
mod prompt;
mod records;
mod results;
mod scoreboard;
mod window;
mod work;
mod workers;

use aforge_engine::variable;
pub use budget::{Budget, Spent};
pub use conversation::{Conversation, Saved};
pub use embedding::{EMBEDDER_IN_WORDS, download_embedder, embedder_folder, was_embedder_wanted};
pub use error::AgentError;
pub use events::{AgentEvent, Nobody, Observer};
pub use evidence::Fetched;
pub use memory::{Amendment, Entry, Memory, MemoryOwner, NewEntry, Recalled, Tier};
pub use message::{Masked, Masker, Message, ToolCall, ToolSpec};
pub use models::{Choice, ModelRequest, Models, Reply, Stop};
pub use records::Records;
pub use results::{ToolOutput, ToolResult};
pub use scoreboard::{Outcome, Run};
pub use window::Window;
pub use work::{Agent, Host, Limits};

/// Returns a random id that begins with `prefix`.
pub fn new_id(prefix: &str) -> Result<String, AgentError> {
    Ok(format!("{prefix}{:012x}", getrandom::u64()? >> 16))
}
