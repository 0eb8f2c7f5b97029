//! The real binary, on real sandboxes, in throw-away homes.

#![allow(
    clippy::unwrap_used,
    clippy::indexing_slicing,
    clippy::string_slice,
    clippy::panic,
    reason = "a test fails by panicking"
)]

mod a2a;
mod agent_gaps;
mod agent_rules;
mod agents;
mod alerts;
mod approvers;
mod bridging;
mod broker;
mod browser;
mod channels;
mod chat_terminal;
mod chatting;
mod checking;
mod checkpoints;
mod cockpit;
mod code_mode;
mod compatibility;
mod conducting;
mod containment;
mod database;
mod entrances;
mod evidence;
mod fleet;
mod guarding;
mod health;
mod holds;
mod hook_results;
mod hook_tools;
mod hooks;
mod importing;
mod installing;
mod interactive;
mod interleaving;
mod jobs;
mod journal;
mod long_tasks;
mod machine;
mod manual;
mod nats;
mod neighbours;
mod network;
mod peers;
mod plans;
mod plans_served;
mod policy;
mod previews;
mod providers;
mod refusals;
mod releasing;
mod remembering;
mod reporting;
mod running;
mod saving;
mod scripted;
mod secrets;
mod served;
mod serving;
mod sessions;
mod set_ups;
mod state;
mod team;
mod telemetry;
mod thinking;
mod tool_calls;
mod tools;
mod undoing;
mod vault;
mod words;
mod workers;
mod world;
