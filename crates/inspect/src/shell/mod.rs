//! Bash: its syntax, and a walk that follows what a script would do without running it.

mod builtins;
mod expand;
mod literal;
mod parameters;
mod parser;
mod patterns;
mod scope;
mod syntax;
mod walk;
mod words;

pub(crate) use builtins::is_builtin;
pub use literal::{is_unfinished, literal_words};
pub(crate) use patterns::wildcard_matches;
pub(crate) use scope::{ExecutionHost, Scope, Variable};

pub(crate) const MAX_NESTING: usize = 64;
