//! The real binary, on real sandboxes, in throw-away homes.

#![allow(clippy::unwrap_used, clippy::indexing_slicing, clippy::panic, reason = "a test fails by panicking")]

mod checking;
mod containment;
mod holds;
mod machine;
mod policy;
mod running;
mod undoing;
mod vault;
