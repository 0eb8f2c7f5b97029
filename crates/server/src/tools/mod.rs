//! The governed tools for ordinary MCP clients. Each is judged and carried out in one call.

pub(crate) mod code;
pub(crate) mod files;
pub(crate) mod finding;
pub(crate) mod history;
pub(crate) mod shell;
mod walk;
