//! The eight verbs of arifOS.

mod action;
mod ledger;
mod memory;
mod mind;
mod observe;
mod plans;
mod route;
mod session;
mod think;
mod transactions;
mod web;

pub(crate) use action::{ForgeArguments, JudgeArguments, forge, judge};
pub(crate) use ledger::{SealArguments, receipts, seal, verified};
pub(crate) use memory::{MemoryArguments, memory};
pub(crate) use observe::{ObserveArguments, observe};
pub(crate) use route::{RouteArguments, route};
pub(crate) use session::{InitArguments, init};
pub(crate) use think::{ThinkArguments, floors, think};
pub(crate) use transactions::{MAX_IN_BACKGROUND, visible as visible_plan};
