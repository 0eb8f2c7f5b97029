//! The real binary, on real sandboxes, in throw-away homes.

#![allow(clippy::unwrap_used, clippy::indexing_slicing, clippy::panic, reason = "a test fails by panicking")]

mod a2a;
mod agents;
mod bridging;
mod checking;
mod containment;
mod holds;
mod hooks;
mod installing;
mod interactive;
mod jobs;
mod machine;
mod network;
mod peers;
mod policy;
mod running;
mod served;
mod serving;
mod tool_calls;
mod tools;
mod undoing;
mod vault;
mod world;
