//! Takes the steps in order, several at once, each with its retries and its check.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, PoisonError, mpsc};
use std::time::{Duration, Instant};

use crate::attempt::StepRunner;
use crate::manifest::{Part, Step};
use crate::order::Order;
use crate::runner::{Holds, TICK};
use crate::{PlanError, Runner, STACK_BYTES, Stage, StepResult};

/// Before a retry, a second for each failure so far, up to this.
const MAX_PAUSE_SECONDS: u32 = 5;

impl Runner {
    /// After a failure nothing more starts, but what is running may end, since stopping it would leave it in doubt.
    pub(crate) fn take_turns(&self) -> Result<Holds, PlanError> {
        let (steps, at_once) = (self.plan_context.plan.steps(), self.plan_context.plan.at_once());
        let ((turns, waiting), (endings, ended)) = (mpsc::channel::<&Step>(), mpsc::channel());
        let waiting = Mutex::new(waiting);
        let next_turn = || waiting.lock().unwrap_or_else(PoisonError::into_inner).recv().ok();
        std::thread::scope(|scope| {
            let turns = turns;
            for endings in std::iter::repeat_n(endings, at_once) {
                // A sandbox ends with the thread that started it, so these last for as long as the plan does.
                std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, move || {
                    let mut step_runner = StepRunner::new(self);
                    while let Some(step) = next_turn() {
                        // The scheduler waits for every step that it has handed out, so a panic must be answered too.
                        let result = catch_unwind(AssertUnwindSafe(|| self.take_turn(step, &mut step_runner)));
                        let _ = endings.send((step, result.unwrap_or(Ok(StepResult::Stopped))));
                    }
                })?;
            }
            let (mut order, mut holds, mut busy, mut is_closed, mut error) =
                (Order::new(steps), Holds::default(), 0, false, None);
            loop {
                while busy < at_once
                    && !is_closed
                    && !self.is_stopping()
                    && let Some(step) = order.next_ready().and_then(|place| steps.get(place))
                {
                    busy += usize::from(turns.send(step).is_ok());
                }
                let Some((step, fate)) = (busy > 0).then(|| ended.recv().ok()).flatten() else {
                    return error.map_or(Ok(holds), Err);
                };
                busy -= 1;
                match fate {
                    Ok(StepResult::Done) => order.finish(step.place),
                    Ok(StepResult::Held { reason, ticket }) => holds.add(step, &reason, ticket),
                    Ok(_) => is_closed = true,
                    Err(failure) => (is_closed, error) = (true, Some(failure)),
                }
            }
        })
    }

    /// An optional step that fails counts as done.
    fn take_turn(&self, step: &Step, step_runner: &mut StepRunner<'_>) -> Result<StepResult, PlanError> {
        loop {
            let state = self.journal().record.steps.get(step.place).cloned().unwrap_or_default();
            let (part, fate) = match state.stage {
                Stage::Done => return Ok(StepResult::Done),
                Stage::Failed => return self.give_up(step, state.cause.unwrap_or_default()),
                _ if self.is_stopping() => return Ok(StepResult::Stopped),
                Stage::Verifying => (Part::Verify, self.verify(step, step_runner)?),
                _ => (Part::Run, self.do_work(step, step_runner)?),
            };
            let (cause, may_repeat) = match fate {
                StepResult::Done => continue,
                StepResult::Held { .. } | StepResult::Stopped => return Ok(fate),
                StepResult::Failed(cause) => (cause, part == Part::Verify || !self.has_taken_effect(step)),
                // It may have taken effect.
                StepResult::TimedOut => {
                    ("it ran out of time".to_owned(), part == Part::Verify || !state.is_irreversible)
                }
            };
            let cause = if part == Part::Verify { format!("its verify failed: {cause}") } else { cause };
            let retries = may_repeat && state.failures < step.retry;
            self.change_step(step.place, |state| {
                (state.failures, state.cause) = (state.failures + 1, Some(cause));
                state.stage = match part {
                    _ if !retries => Stage::Failed,
                    Part::Verify if state.is_irreversible => Stage::Verifying,
                    _ => Stage::Pending,
                };
            })?;
            let pause = Duration::from_secs((state.failures + 1).min(MAX_PAUSE_SECONDS).into());
            let since = Instant::now();
            while retries && since.elapsed() < pause && !self.is_stopping() {
                std::thread::sleep(TICK);
            }
        }
    }

    fn has_taken_effect(&self, step: &Step) -> bool {
        self.journal().record.steps.get(step.place).is_some_and(|state| state.is_irreversible && state.ran.is_some())
    }

    fn do_work(&self, step: &Step, step_runner: &mut StepRunner<'_>) -> Result<StepResult, PlanError> {
        self.change_step(step.place, |state| {
            (state.stage, state.cause, state.printed) = (Stage::Running, None, String::new())
        })?;
        step_runner.attempt(step, Part::Run, |state, fate| match fate {
            StepResult::Done => state.stage = if step.verify.is_some() { Stage::Verifying } else { Stage::Done },
            StepResult::Held { .. } => state.stage = Stage::Pending,
            _ => {}
        })
    }

    fn verify(&self, step: &Step, step_runner: &mut StepRunner<'_>) -> Result<StepResult, PlanError> {
        if step.verify.is_none() {
            return self.change_step(step.place, |state| state.stage = Stage::Done).map(|_| StepResult::Done);
        }
        step_runner.attempt(step, Part::Verify, |state, fate| {
            if *fate == StepResult::Done {
                state.stage = Stage::Done;
            }
        })
    }

    fn give_up(&self, step: &Step, cause: String) -> Result<StepResult, PlanError> {
        if step.optional {
            return Ok(StepResult::Done);
        }
        self.journal()
            .change(|record| _ = record.failure.get_or_insert(format!("step {} failed: {cause}", step.name)))?;
        Ok(StepResult::Failed(cause))
    }
}

impl Holds {
    pub(crate) fn add(&mut self, step: &Step, reason: &str, ticket: Option<String>) {
        self.reasons.push(format!("step {}: {reason}", step.name));
        self.leases_needed.extend(ticket.clone().filter(|_| step.lease));
        self.tickets.extend(ticket);
    }
}
