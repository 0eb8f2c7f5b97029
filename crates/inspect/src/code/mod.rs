//! Other languages that commands carry: SQL, Python and JavaScript.

mod calls;
mod scan;
mod sql;
mod tree;

pub use scan::forbidden_in;
pub(crate) use sql::{Database, holds_sql, is_bare_sql, looks_like_sql, switches_database};
