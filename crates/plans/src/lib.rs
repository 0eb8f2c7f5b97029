//! Plans: judged whole before they start, approved once, resumable, and rolled back if they fail.
//!
//! A plan has no gate of its own. Each step takes the one path when its turn comes, and shows the gate which run began
//! its plan. Building, auditing and deploying are plans too.

mod admission;
mod attempt;
mod error;
mod findings;
mod host;
mod manifest;
mod order;
mod plan_context;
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
pub use error::PlanError;
pub use findings::{Audit, Scanned};
pub use host::{Attempt, Host, StepOptions, StepResult};
pub use manifest::Plan;
pub use plan_context::{Judged, check, reversibility_of};
pub use provenance::builder_key;
pub use recipes::{Kind, audit_plan, build_plan, deploy_plan};
pub use record::{Record, Stage, Status, StepState};
pub use runner::Runner;
pub use store::Store;
