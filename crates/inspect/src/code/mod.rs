//! Other languages that commands carry: SQL, Python and JavaScript.

mod calls;
mod sql;
mod tree;

pub(crate) use sql::{Database, holds_sql, looks_like_sql};
pub(crate) use tree::Language;
