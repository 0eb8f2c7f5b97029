//! The gate, the snapshot and the sandbox.
//!
//! This crate holds only the judge's public key. [`Gate::clear`] is the only maker of a [`Authorized`], and
//! [`Executor::run`] the only taker of one, so nothing runs without a grant and a receipt.

mod browser;
mod daemon;
mod detaching;
mod executor;
mod gate;
mod guard;
mod halt;
mod jobs;
mod proxy;
mod sandbox;
mod snapshot;
#[expect(unsafe_code, reason = "process set-up and seccomp calls that have no safe wrapper")]
mod sys;

pub use browser::show_in_browser;
pub use daemon::{JobDaemon, Side};
pub use detaching::Detached;
pub use executor::{Connection, Executor, LiveJob, OpenCall, PreviewResult, RunReport, SecretEnv};
pub use gate::{
    Authorized, DEGRADED_RULE, Gate, GateResult, LEASE_RULE, LedgerGate, LedgerGateRequest, PreviewPermit, Proposal,
    RATE_RULE, Refusal, TAKEN_RULE, standing_objections,
};
pub use halt::Halt;
pub use jobs::{Job, Jobs, Listed};
pub use proxy::{EgressAuthorizer, EgressRequest, TemporaryHosts};
pub use sandbox::{CapturedOutput, SUPERVISOR_ARGUMENT, Sandbox, SandboxError, Streams, supervisor_main};
pub use snapshot::{
    Change, Collected, Node, Progress, Record, Retention, SnapshotError, Snapshots, Store, UndoPlan, WATCHER_ARGUMENT,
    outermost, state_of, watcher_main,
};
pub use sys::exit_at_once;
