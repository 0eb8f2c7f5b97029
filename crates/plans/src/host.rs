//! What a plan needs from the entrance that runs it: who is asking, the tools, and an agent.

use std::time::Duration;

use aforge_core::{Actor, Profile};
use aforge_engine::{Evaluation, Principal};
use serde_json::Value;
use tokio_util::sync::CancellationToken;

use crate::PlanError;

/// The entrance that runs a plan.
pub trait Host: Send + Sync {
    /// Returns the name under which the plan is recorded.
    fn actor(&self) -> Actor;

    /// Returns the principal for the next step. This fails if the key that started the plan has been withdrawn.
    fn principal(&self) -> Result<Principal, PlanError>;

    /// Says how a call of a tool would be judged.
    fn evaluate_tool(&self, name: &str, arguments: &Value) -> Result<Evaluation, PlanError>;

    fn call_tool(&self, name: &str, arguments: Value, terms: &StepOptions<'_>) -> Attempt;

    /// `data` is what earlier steps printed.
    fn run_agent(&self, task: &str, data: &str, profile: Option<Profile>, terms: &StepOptions<'_>) -> Attempt;

    fn resume_agent(&self, conversation: &str, terms: &StepOptions<'_>) -> Attempt;
}

pub struct StepOptions<'a> {
    pub session: String,
    /// The run that began the plan.
    pub begun_by: Option<String>,
    pub timeout: Option<Duration>,
    pub stop: &'a CancellationToken,
}

pub struct Attempt {
    pub fate: StepResult,
    pub run: Option<String>,
    pub exit: Option<u8>,
    pub output: String,
    pub stderr: String,
    /// That of an agent which is held.
    pub conversation: Option<String>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum StepResult {
    Done,
    /// Or denied.
    Failed(String),
    TimedOut,
    /// By a person, so that nobody knows how far it got.
    Stopped,
    Held {
        reason: String,
        ticket: Option<String>,
    },
}

impl From<StepResult> for Attempt {
    fn from(fate: StepResult) -> Self {
        Self { fate, run: None, exit: None, output: String::new(), stderr: String::new(), conversation: None }
    }
}
