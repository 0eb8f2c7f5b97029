//! How one run of a plan stands.

use std::collections::BTreeSet;
use std::path::PathBuf;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use strum::Display;

use crate::Audit;

/// A shell's status for a program that it cannot find.
const NOT_FOUND: u8 = 127;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    /// Also the session of its steps.
    pub id: String,
    pub name: String,
    /// Tells apart the machines that share a database.
    pub machine: String,
    pub folder: PathBuf,
    pub project: Option<PathBuf>,
    pub actor: String,
    pub status: Status,
    pub created: Timestamp,
    /// Why it stands as it does.
    pub reasons: Vec<String>,
    /// Those that it waits for, and those of them that must be made leases.
    pub tickets: Vec<String>,
    pub leases_needed: Vec<String>,
    /// The same plan's last run, if that is unfinished, and those of its steps that may have taken effect.
    pub follows: Option<String>,
    pub may_repeat: Vec<String>,
    /// The run whose approval its steps share.
    pub begun_by: Option<String>,
    /// Why it is being rolled back, or would be but for `keeps`.
    pub failure: Option<String>,
    pub keeps: bool,
    pub is_aborted: bool,
    /// Files that the plan has changed, and somebody else has too.
    pub edited_by_others: BTreeSet<String>,
    /// What became of the project's files after a failure.
    pub files: Option<String>,
    /// What a rollback has not taken back.
    pub left: Vec<String>,
    pub provenance: Vec<PathBuf>,
    pub artifacts: Vec<String>,
    pub audit: Option<Audit>,
    #[serde(skip)]
    pub steps: Vec<StepState>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "lowercase")]
pub enum Status {
    Held,
    Denied,
    #[default]
    Running,
    Interrupted,
    Completed,
    Failed,
    #[strum(to_string = "rolled back")]
    RolledBack,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct StepState {
    pub name: String,
    pub stage: Stage,
    pub is_optional: bool,
    pub is_irreversible: bool,
    pub failures: u32,
    /// When its own work last succeeded. Rollbacks go by this.
    pub ran: Option<Timestamp>,
    pub runs: Vec<String>,
    pub exit: Option<u8>,
    pub milliseconds: u64,
    /// Why it failed, or is held.
    pub cause: Option<String>,
    pub is_held: bool,
    pub has_timed_out: bool,
    /// That of its agent, which goes on with it after a hold.
    pub conversation: Option<String>,
    /// The end of what it last printed, with secrets masked.
    pub printed: String,
    /// Kept whole, and only while a later step may need it.
    #[serde(skip)]
    pub(crate) output: Option<String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "lowercase")]
pub enum Stage {
    #[default]
    Pending,
    Running,
    Verifying,
    Done,
    Failed,
    #[strum(to_string = "rolling back")]
    RollingBack,
    #[strum(to_string = "rolled back")]
    RolledBack,
    #[strum(to_string = "rollback failed")]
    RollbackFailed,
}

impl StepState {
    /// Whether an optional step's program is not installed.
    pub fn is_missing(&self) -> bool {
        self.is_optional && self.exit == Some(NOT_FOUND)
    }
}

impl Record {
    /// The commands by which a person lets it go on.
    pub fn approvals_needed(&self) -> String {
        let command = |id: &String| {
            format!("`aforge approve {id}{}`", if self.leases_needed.contains(id) { " --for 1h" } else { "" })
        };
        self.tickets.iter().map(command).collect::<Vec<_>>().join(" and ")
    }

    pub fn as_json(&self) -> Value {
        let mut whole = json!(self);
        whole.as_object_mut().map(|fields| fields.insert("steps".to_owned(), json!(self.steps)));
        whole
    }

    pub fn is_over(&self) -> bool {
        matches!(self.status, Status::Denied | Status::Completed | Status::RolledBack)
    }

    /// The steps that would have a rollback if a person said that they had taken effect.
    pub fn unsettled(&self) -> impl Iterator<Item = &StepState> {
        let asks = self.failure.is_some() && !self.is_aborted;
        self.steps.iter().filter(move |step| asks && step.is_irreversible && step.stage == Stage::Running)
    }

    /// The stage in which a crash leaves work that the plan would now repeat.
    pub(crate) fn stage_in_doubt(&self) -> Stage {
        if self.failure.is_some() { Stage::RollingBack } else { Stage::Running }
    }

    /// The steps that cannot be undone, and of which nobody knows whether they took effect.
    pub fn in_doubt(&self) -> impl Iterator<Item = &StepState> {
        self.steps.iter().filter(|step| step.is_irreversible && step.stage == self.stage_in_doubt())
    }
}
