//! The gate, the snapshot and the sandbox.
//!
//! This crate holds only the judge's public key. [`Gate::clear`] is the only maker of a [`Cleared`], and
//! [`Executor::run`] the only taker of one, so nothing runs without a grant and a receipt.

mod browser;
mod detaching;
mod executor;
mod gate;
mod guard;
mod halt;
mod jobs;
mod keeper;
mod proxy;
mod sandbox;
mod snapshot;
#[expect(unsafe_code, reason = "process set-up and seccomp calls that have no safe wrapper")]
mod sys;

pub use browser::show_in_browser;
pub use detaching::Detached;
pub use executor::{Connection, Executor, Given, LiveJob, OpenCall, Ran, Tried};
pub use gate::{
    Cleared, Crossing, DEGRADED_RULE, Gate, LEASE_RULE, Passage, Proposal, RATE_RULE, Refusal, TAKEN_RULE, Trial,
    Turnstile, standing_objections,
};
pub use halt::Halt;
pub use jobs::{Job, Jobs, Listed};
pub use keeper::{Keeper, Side};
pub use proxy::{HostQuestion, HostReferee, Loans};
pub use sandbox::{Heard, Sandbox, SandboxError, Streams, SUPERVISOR_ARGUMENT, warden_main};
pub use snapshot::{
    Change, Collected, Node, Progress, Record, Retention, SnapshotError, Snapshots, Store, UndoPlan, WATCHER_ARGUMENT,
    outermost, state_of, watcher_main,
};
pub use sys::exit_at_once;
