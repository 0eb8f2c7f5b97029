//! Takes a failed plan back. The rollbacks come before the files, since they may need what the plan has written.

use std::cmp::Reverse;

use crate::attempt::StepRunner;
use crate::manifest::Part;
use crate::runner::Holds;
use crate::{PlanError, Record, Runner, Stage, Status, StepResult, StepState};

impl Runner {
    pub(crate) fn roll_back(&self) -> Result<(), PlanError> {
        let unsettled = |state: &StepState| format!("step {} was interrupted, and may have taken effect", state.name);
        let record = self.record();
        if record.unsettled().next().is_some() {
            let reasons = record.failure.iter().cloned().chain(record.unsettled().map(unsettled));
            return self.end(Status::Interrupted, reasons.collect());
        }
        self.note_edits()?;
        if let Some(holds) = self.run_rollbacks()? {
            return self.pause(holds);
        }
        let (record, files) = (self.record(), self.restore_files()?);
        let is_whole = files.is_ok() && record.steps.iter().all(|state| state.stage != Stage::RollbackFailed);
        let left = self.left_behind(&record);
        self.journal().change(|record| (record.files, record.left) = (Some(files.unwrap_or_else(|why| why)), left))?;
        self.end(if is_whole { Status::RolledBack } else { Status::Failed }, record.failure.into_iter().collect())
    }

    /// Only of the steps whose own work succeeded, last first. Returns what keeps it from finishing.
    fn run_rollbacks(&self) -> Result<Option<Holds>, PlanError> {
        let (record, mut step_runner, mut holds) = (self.record(), StepRunner::new(self), Holds::default());
        let mut due: Vec<_> = self.plan_context.plan.steps().iter().zip(&record.steps).collect();
        due.retain(|(step, state)| {
            step.rollback.is_some()
                && state.ran.is_some()
                && !matches!(state.stage, Stage::RolledBack | Stage::RollbackFailed)
        });
        due.sort_by_key(|(step, state)| Reverse((state.ran, step.place)));
        for (step, before) in due {
            if self.is_stopping() {
                return Ok(Some(holds));
            }
            self.change_step(step.place, |state| (state.stage, state.cause) = (Stage::RollingBack, None))?;
            let fate = step_runner.attempt(step, Part::Rollback, |state, fate| match fate {
                StepResult::Done => state.stage = Stage::RolledBack,
                StepResult::Held { .. } => state.stage = before.stage,
                StepResult::Failed(cause) => (state.stage, state.cause) = (Stage::RollbackFailed, Some(cause.clone())),
                StepResult::TimedOut => {
                    (state.stage, state.cause) = (Stage::RollbackFailed, Some("it ran out of time".to_owned()))
                }
                StepResult::Stopped => {}
            })?;
            match fate {
                StepResult::Held { reason, ticket } => {
                    holds.add(step, &format!("its rollback is held: {reason}"), ticket)
                }
                StepResult::Stopped => {}
                _ => continue,
            }
            return Ok(Some(holds));
        }
        Ok(None)
    }

    fn left_behind(&self, record: &Record) -> Vec<String> {
        let left = record.steps.iter().filter_map(|state| {
            let what = match state.stage {
                Stage::RollbackFailed => format!("its rollback failed: {}", state.cause.as_deref().unwrap_or_default()),
                Stage::RolledBack => return None,
                _ if !state.is_irreversible => return None,
                _ if state.ran.is_some() => "it took effect, and has no rollback".to_owned(),
                Stage::Running => "it was interrupted, and may have taken effect".to_owned(),
                _ if !state.runs.is_empty() => "it failed, and may have taken effect in part".to_owned(),
                _ => return None,
            };
            Some(format!("step {}: {what}", state.name))
        });
        left.collect()
    }
}
