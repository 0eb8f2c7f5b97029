//! One run of a plan, from its admission to its end.

use std::fs::File;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use aforge_core::{Digest, mask_secrets};
use aforge_engine::{Engine, MayBeHeld, TimedWait, Waited, retry_while_held};
use aforge_sandbox::Listed;
use jiff::Timestamp;
use tokio_util::sync::CancellationToken;

use crate::plan_context::{PlanContext, new_plan_id};
use crate::store::Journal;
use crate::{Host, Plan, PlanError, Record, Stage, Status, StepState, Store};

pub(crate) const TICK: Duration = Duration::from_millis(50);

pub struct Runner {
    pub(crate) plan_context: PlanContext,
    journal: Mutex<Journal>,
    /// Hears each change to a step.
    pub listener: Box<dyn Fn(&StepState) + Send + Sync>,
    /// Interrupts the plan, which can then be resumed.
    pub stop: CancellationToken,
    listed: Mutex<Option<Listed>>,
    /// Follows `stop`, for the sandboxes.
    pub(crate) cancellation: Arc<AtomicBool>,
    /// This keeps out any other plan that names the same lock.
    _lock: Option<File>,
}

/// What keeps a plan from going on.
#[derive(Default)]
pub(crate) struct Holds {
    pub reasons: Vec<String>,
    pub tickets: Vec<String>,
    pub leases_needed: Vec<String>,
}

impl Runner {
    /// A plan that was held before it began keeps its id, on which its ticket may depend.
    pub fn new(engine: &Engine, host: Box<dyn Host>, plan: Plan, folder: &Path) -> Result<Self, PlanError> {
        let (store, context, digest) = (Store::open(engine)?, engine.context(folder)?, plan.digest()?);
        let lock = store.lock_for(&plan)?;
        let record = Record {
            id: new_plan_id()?,
            name: mask_secrets(&plan.name()),
            folder: context.cwd.clone(),
            project: context.project().map(Path::to_owned),
            actor: host.actor().name,
            created: Timestamp::now(),
            steps: plan
                .steps()
                .iter()
                .map(|step| StepState { name: step.name.clone(), is_optional: step.optional, ..StepState::default() })
                .collect(),
            ..Record::default()
        };
        let journal = match store.last_like(&digest, &record)?.filter(|last| !last.is_over()) {
            Some(Record { id, status: Status::Held, begun_by: None, .. }) => store.take(&id)?,
            Some(last) if last.begun_by.is_some() => {
                let may_repeat = last.in_doubt().chain(last.unsettled()).map(|state| state.name.clone()).collect();
                store.add(&plan, &digest, Record { follows: Some(last.id), may_repeat, ..record })?
            }
            _ => store.add(&plan, &digest, record)?,
        };
        Self::with(engine, host, plan, journal, lock)
    }

    /// The plan is as it was when it began, whatever has become of its file.
    pub fn open(engine: &Engine, host: Box<dyn Host>, id: &str) -> Result<Self, PlanError> {
        let store = Store::open(engine)?;
        let plan = store.plan_of(id)?;
        let (lock, journal) = (store.lock_for(&plan)?, store.take(id)?);
        Self::with(engine, host, plan, journal, lock)
    }

    fn with(
        engine: &Engine,
        host: Box<dyn Host>,
        plan: Plan,
        journal: Journal,
        lock: Option<File>,
    ) -> Result<Self, PlanError> {
        let Record { id, folder, status, .. } = journal.record.clone();
        if journal.record.is_over() {
            return Err(PlanError::Conflict(format!("{id} is {status}, so there is nothing to resume")));
        }
        let (plan_context, journal) =
            (PlanContext { engine: engine.clone(), host, plan, id, folder }, Mutex::new(journal));
        let (stop, listed, cancellation) = Default::default();
        Ok(Self { plan_context, journal, listener: Box::new(|_| {}), stop, listed, cancellation, _lock: lock })
    }

    pub(crate) fn journal(&self) -> MutexGuard<'_, Journal> {
        self.journal.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn record(&self) -> Record {
        self.journal().record.clone()
    }

    /// Puts it among the jobs for its next run, so that it can be cancelled from elsewhere.
    pub fn list(&mut self) -> Result<(), PlanError> {
        let Record { id, project, name, .. } = self.record();
        self.listed = Some(self.plan_context.engine.jobs.add(&id, project.as_deref(), &format!("plan {name}"))?).into();
        Ok(())
    }

    /// Whether a failure leaves things as they are.
    pub fn keep(&self, keeps: bool) -> Result<(), PlanError> {
        self.journal().change(|record| record.keeps = keeps)
    }

    /// Makes the next run a rollback.
    pub fn abort(&self) -> Result<(), PlanError> {
        self.journal().change(|record| {
            (record.keeps, record.is_aborted) = (false, true);
            record.failure.get_or_insert_with(|| "it was aborted".to_owned());
        })
    }

    /// A person has found that a step which was interrupted did take effect.
    pub fn take_as_done(&self, name: &str) -> Result<(), PlanError> {
        let record = self.record();
        let place = self.plan_context.plan.place_of(name).filter(|place| {
            record.steps.get(*place).is_some_and(|state| matches!(state.stage, Stage::Running | Stage::RollingBack))
        });
        let unfit =
            || format!("{name:.80} is not a step that was interrupted; `aforge plan status {}` shows them", record.id);
        let step = place
            .and_then(|place| self.plan_context.plan.steps().get(place))
            .ok_or_else(|| PlanError::Invalid(unfit()))?;
        self.seal(
            "plan-step",
            &Digest::of_json(&(&record.id, &step.name))?,
            &format!("step {} is taken as done", step.name),
        )?;
        self.change_step(step.place, |state| match state.stage {
            Stage::Running => (state.stage, state.ran) = (Stage::Verifying, Some(Timestamp::now())),
            _ => state.stage = Stage::RolledBack,
        })
        .map(drop)
    }

    /// Waits for up to `timeout` in all for people to answer, and tells `on_hold` each time that it does.
    pub fn run(&self, timeout: Duration, on_hold: &dyn Fn(&Record)) -> Result<Record, PlanError> {
        let (_working, ended) = mpsc::channel::<()>();
        let mut listed = self.listed.lock().unwrap_or_else(PoisonError::into_inner).take();
        std::thread::scope(|scope| {
            let _working = _working;
            scope.spawn(move || {
                while ended.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
                    if listed.as_mut().is_some_and(|listed| listed.is_cancelled()) {
                        self.stop.cancel();
                    }
                    self.cancellation.store(self.stop.is_cancelled(), Ordering::Relaxed);
                }
            });
            let attempt = || {
                if self.admit()? {
                    self.carry_out()?;
                }
                Ok::<_, PlanError>(self.record())
            };
            let mut wait = TimedWait::new(&self.plan_context.engine, timeout);
            let retried = retry_while_held(attempt, |held| {
                if wait.remaining().is_zero() {
                    return Ok(Waited::Unanswered);
                }
                on_hold(held);
                Ok(wait.wait(held, &|| self.stop.is_cancelled())?)
            })?;
            Ok(retried.result)
        })
    }

    fn carry_out(&self) -> Result<(), PlanError> {
        if self.record().failure.is_none() {
            let holds = self.take_turns()?;
            let is_unfinished = |state: &StepState| !matches!(state.stage, Stage::Done | Stage::Failed);
            match self.record() {
                Record { failure: Some(_), .. } => {}
                record if record.steps.iter().any(is_unfinished) => return self.pause(holds),
                _ => return self.end(Status::Completed, Vec::new()),
            }
        }
        let Record { keeps, failure, .. } = self.record();
        if keeps { self.end(Status::Failed, failure.into_iter().collect()) } else { self.roll_back() }
    }

    pub(crate) fn is_stopping(&self) -> bool {
        self.stop.is_cancelled() || self.plan_context.engine.is_halted()
    }

    pub(crate) fn pause(&self, holds: Holds) -> Result<(), PlanError> {
        if holds.reasons.is_empty() {
            let cause = if self.stop.is_cancelled() { "it was cancelled" } else { "a person ran `aforge halt`" };
            return self.end(Status::Interrupted, vec![cause.to_owned()]);
        }
        self.journal().change(|record| {
            (record.status, record.reasons) = (Status::Held, holds.reasons);
            (record.tickets, record.leases_needed) = (holds.tickets, holds.leases_needed);
        })
    }

    pub(crate) fn end(&self, status: Status, reasons: Vec<String>) -> Result<(), PlanError> {
        self.journal().change(|record| {
            (record.status, record.reasons, record.tickets, record.leases_needed) =
                (status, reasons, Vec::new(), Vec::new())
        })
    }

    pub(crate) fn change_step(
        &self,
        place: usize,
        change: impl FnOnce(&mut StepState),
    ) -> Result<StepState, PlanError> {
        let state = self.journal().change_step(place, change)?;
        (self.listener)(&state);
        Ok(state)
    }

    /// Puts something of the plan's own on the ledger.
    pub(crate) fn seal(&self, purpose: &str, payload: &Digest, summary: &str) -> Result<(), PlanError> {
        let (actor, session) = (self.plan_context.host.actor(), Some(self.plan_context.id.clone()));
        let (purpose, payload, summary) = (purpose.to_owned(), payload.clone(), mask_secrets(summary));
        let event = aforge_core::Event::Seal { actor, session, purpose, payload, summary, decision: None };
        Ok(self.plan_context.engine.vault()?.record(event).map(drop)?)
    }
}

impl MayBeHeld for Record {
    fn holding_tickets(&self) -> Vec<String> {
        if self.status == Status::Held { self.tickets.clone() } else { Vec::new() }
    }
}
