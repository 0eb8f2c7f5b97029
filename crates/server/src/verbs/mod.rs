//! The verbs of arifOS. `arif_observe` and `arif_memory` are tools, since the chat agent calls them too.

mod action;
mod conductor;
mod ledger;
mod mind;
mod planner;
mod plans;
mod route;
mod session;
mod think;
mod transactions;

pub(crate) use action::{ForgeArguments, JudgeArguments, forge, judge};
pub(crate) use ledger::{SealArguments, may_see, receipts, seal, verified};
pub(crate) use route::{RouteArguments, route};
pub(crate) use session::{InitArguments, init};
pub(crate) use think::{ThinkArguments, floors, simulated, think};
pub(crate) use transactions::visible as visible_plan;
