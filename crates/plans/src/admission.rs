//! Judges what is left of a plan as a whole, and has that pass the gate as one action.

use aforge_core::{ApprovedStep, Decision, Finding, Operation, RuleId, Verdict, mask_secrets, start_of};
use aforge_engine::{Refusal, Reply, RunOptions};

use crate::manifest::{Part, Step};
use crate::runner::Holds;
use crate::{Judged, PlanError, Record, Runner, Stage, Status};

/// Of a step that needs no approval. One that does is shown whole.
const COMMAND_SHOWN: usize = 200;
const HALTED: &str = "aforge is halted, and nothing runs until a person runs `aforge resume`";

#[derive(PartialEq)]
enum Purpose {
    Begin,
    Ask,
}

impl Runner {
    /// Says whether the plan may go on. If not, its record says why.
    pub fn admit(&self) -> Result<bool, PlanError> {
        self.pass_gate(Purpose::Begin)
    }

    /// Opens the tickets that [`Self::admit`] would, and says whether the plan would pass. No approval is used up.
    pub fn preflight(&self) -> Result<bool, PlanError> {
        self.pass_gate(Purpose::Ask)
    }

    fn pass_gate(&self, purpose: Purpose) -> Result<bool, PlanError> {
        if self.plan_context.engine.is_halted() {
            return self.end(Status::Held, vec![HALTED.to_owned()]).map(|()| false);
        }
        self.journal().change(try_failures_again)?;
        let (plan_context, record) = (&self.plan_context, self.record());
        let judged = plan_context.judge(&record.steps, |step, part| is_to_come(&record, step, part))?;
        self.journal().change(|record| {
            for judged in judged.iter().filter(|judged| judged.is_irreversible && judged.part != Part::Verify) {
                record.steps.get_mut(judged.place).into_iter().for_each(|state| state.is_irreversible = true);
            }
        })?;
        let record = self.record();
        let is_begun = record.begun_by.is_some() || record.failure.is_some();
        if is_begun && purpose == Purpose::Begin && record.in_doubt().next().is_none() {
            return self.go_on(record.begun_by).map(|()| true);
        }

        let (context, mut refusals) = (plan_context.context()?, Vec::new());
        let is_denied = judged.iter().any(|judged| judged.decision == Decision::Deny);
        let leased = judged.iter().filter(|judged| judged.needs_lease && !is_denied);
        for step in leased.filter_map(|judged| plan_context.plan.steps().get(judged.place)) {
            let inputs = plan_context.inputs(step, Part::Run, &record.steps);
            let request = plan_context.request_for(&context, step, Part::Run, inputs)?;
            if let Some(refusal) = plan_context.engine.preflight(&context, &request)? {
                refusals.push((Some(step), refusal));
            }
        }
        let request = plan_context.request(&context, self.as_operation(&record, &judged)?)?;
        let deciding = judged.iter().filter(|judged| is_covered(judged) || judged.decision == Decision::Deny);
        let request = request.objecting(doubts(&record)).objecting(deciding.flat_map(Judged::objections));
        if !refusals.is_empty() || purpose == Purpose::Ask {
            // The plan's own approval must last until the leases are given, so it is not spent yet.
            if let Some(refusal) = plan_context.engine.preflight(&context, &request)? {
                refusals.push((None, refusal));
            }
            if refusals.is_empty() {
                return self.end(Status::Held, vec!["it has been judged, and has not begun".to_owned()]).map(|()| true);
            }
            return self.refuse(refusals, is_begun).map(|()| false);
        }
        match plan_context.engine.execute(&context, request, &RunOptions::default())? {
            Reply::Completed(completed) => self.go_on(Some(completed.run)).map(|()| true),
            Reply::Refused(refusal) => self.refuse(vec![(None, refusal)], is_begun).map(|()| false),
        }
    }

    fn go_on(&self, begun_by: Option<String>) -> Result<(), PlanError> {
        self.journal().change(|record| {
            let (doubtful, before) = match record.stage_in_doubt() {
                Stage::Running => (Stage::Running, Stage::Pending),
                stage => (stage, Stage::Done),
            };
            record.steps.iter_mut().filter(|state| state.stage == doubtful).for_each(|state| state.stage = before);
            record.begun_by = begun_by;
        })?;
        self.end(Status::Running, Vec::new())
    }

    fn refuse(&self, refusals: Vec<(Option<&Step>, Refusal)>, is_begun: bool) -> Result<(), PlanError> {
        let worst = refusals.iter().map(|(_, refusal)| refusal.ruling.decision).max();
        let mut holds = Holds::default();
        for (step, Refusal { ruling, ticket, .. }) in
            refusals.into_iter().filter(|(_, it)| Some(it.ruling.decision) == worst)
        {
            let title = step.map(|step| format!("step {}: ", step.name)).unwrap_or_default();
            let deciding = ruling.findings.iter().filter(|finding| finding.verdict.decision() == ruling.decision);
            holds.reasons.extend(deciding.map(|finding| mask_secrets(&format!("{title}{}", finding.reason))));
            holds.leases_needed.extend(ticket.iter().filter(|_| step.is_some()).map(|ticket| ticket.id.clone()));
            holds.tickets.extend(ticket.map(|ticket| ticket.id));
        }
        holds.reasons.dedup();
        match worst {
            Some(Decision::Deny) => {
                self.end(if is_begun { Status::Interrupted } else { Status::Denied }, holds.reasons)
            }
            _ => self.pause(holds),
        }
    }

    fn as_operation(&self, record: &Record, judged: &[Judged]) -> Result<Operation, PlanError> {
        let digest = self.plan_context.plan.digest()?;
        let (mut lines, mut covers) = (vec![format!("plan {} ({:.16})", record.name, digest.as_str())], Vec::new());
        // With these, no earlier approval or lease fits.
        let since = record.begun_by.as_deref().unwrap_or_default();
        lines.extend(record.in_doubt().map(|state| format!("again: {}, interrupted after run {since}", state.name)));
        lines.extend(
            record
                .may_repeat
                .iter()
                .map(|name| format!("again: {name}, interrupted in {}", record.follows.as_deref().unwrap_or_default())),
        );
        let (held, others): (Vec<_>, Vec<_>) = judged.iter().partition(|judged| is_covered(judged));
        for judged in held {
            let retries = self.plan_context.plan.steps().get(judged.place).map_or(0, |step| step.retry);
            let times = if judged.part == Part::Rollback { 1 } else { retries + 1 };
            let often = if times > 1 { format!(", up to {times} times") } else { String::new() };
            lines.push(format!("held{often}: {}: {}", judged.title(), indented(&judged.command)));
            lines.push(format!("  rights: {}", indented(&judged.rights)));
            covers.push(ApprovedStep { lease: judged.lease.clone(), times });
        }
        let briefly = |judged: &Judged| indented(&start_of(&judged.command, COMMAND_SHOWN));
        lines.extend(others.into_iter().map(|judged| format!("also: {}: {}", judged.title(), briefly(judged))));
        Ok(Operation::Plan { text: lines.join("\n"), digest, covers })
    }
}

/// So that no line of a command can pass for one of aforge's own.
fn indented(text: &str) -> String {
    text.trim().replace('\n', "\n    | ")
}

fn is_covered(judged: &Judged) -> bool {
    judged.decision == Decision::Hold && !judged.needs_lease
}

/// Resuming a plan that failed and was kept tries the steps that failed. Otherwise it tries the rollbacks that did.
fn try_failures_again(record: &mut Record) {
    if record.keeps && record.failure.take().is_some() {
        for state in record.steps.iter_mut().filter(|state| state.stage == Stage::Failed) {
            state.failures = 0;
            state.stage = match (state.is_irreversible, state.ran) {
                (true, Some(_)) => Stage::Verifying,
                (true, None) if state.has_timed_out => Stage::Running,
                _ => Stage::Pending,
            };
        }
    } else {
        record
            .steps
            .iter_mut()
            .filter(|state| state.stage == Stage::RollbackFailed)
            .for_each(|state| state.stage = Stage::Done);
    }
}

fn is_to_come(record: &Record, step: &Step, part: Part) -> bool {
    let Some(state) = record.steps.get(step.place) else { return false };
    match part {
        Part::Rollback if record.failure.is_some() => state.ran.is_some() && state.stage != Stage::RolledBack,
        Part::Rollback => true,
        _ if record.failure.is_some() => false,
        Part::Run => matches!(state.stage, Stage::Pending | Stage::Running),
        Part::Verify => !matches!(state.stage, Stage::Done | Stage::Failed),
    }
}

fn doubts(record: &Record) -> impl Iterator<Item = Finding> {
    let earlier = record.may_repeat.iter().filter(|_| record.begun_by.is_none()).map(|name| {
        let plan = record.follows.as_deref().unwrap_or_default();
        let reason = format!("step {name} was interrupted in {plan} and may have taken effect, and this runs it again");
        Finding::new(Verdict::Hold888, RuleId::PlanOutcomeUnknown, reason)
    });
    let own = record.in_doubt().map(|state| {
        let what = if state.stage == Stage::RollingBack { "the rollback of step" } else { "step" };
        let reason =
            format!("{what} {} was interrupted and may have taken effect, and an approval runs it again", state.name);
        Finding::new(Verdict::Hold888, RuleId::PlanOutcomeUnknown, reason)
    });
    earlier.chain(own)
}
