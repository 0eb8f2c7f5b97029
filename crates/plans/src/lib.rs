//! Plans: judged whole before they start, approved once, resumable, and rolled back if they fail.
//!
//! A plan has no gate of its own. Each step takes the one path when its turn comes, and shows the gate which run began
//! its plan. Building, auditing and deploying are plans too.

mod admission;
mod attempt;
mod course;
mod error;
mod findings;
mod host;
mod manifest;
mod order;
mod provenance;
mod recipes;
mod record;
mod restoring;
mod rollback;
mod runner;
mod sarif;
mod store;
mod turns;

use aforge_core::STACK_BYTES;
pub use course::{Judged, check};
pub use error::PlanError;
pub use findings::{Audit, Scanned};
pub use host::{Attempt, Fate, Host, Terms};
pub use manifest::Plan;
pub use provenance::builder_key;
pub use recipes::{Kind, audit_plan, build_plan, deploy_plan};
pub use record::{Record, Stage, Status, StepState};
pub use runner::Runner;
pub use store::Store;
