//! One try at one command, tool call or agent task.

use std::io::Read;
use std::thread::JoinHandle;
use std::time::Instant;

use aforge_core::{Decision, Ending, Outcome, mask_secrets, some_of};
use aforge_engine::{ApprovalRef, Completed, LiveJob, ProjectContext, Refusal, Reply, Request, RunOptions};
use aforge_fleet::{Bus, FleetError, SendControl, Sent};
use aforge_sandbox::{Connection, SecretEnv, Streams};
use jiff::Timestamp;

use crate::manifest::{Part, Report, Step};
use crate::plan_context::{Inputs, filled};
use crate::{Attempt, PlanError, Runner, STACK_BYTES, StepOptions, StepResult, StepState, sarif};

/// It travels in a variable, and Linux takes none over 128 KiB.
const MAX_OUTPUT_LEN: usize = 64 << 10;
const MAX_REPORT_LEN: u64 = 64 << 20;
const PRINTED_KEPT: usize = 2000;

/// One thread's share of a plan. The jobs that its steps leave end when this does.
pub(crate) struct StepRunner<'a> {
    runner: &'a Runner,
    jobs: Vec<(String, JoinHandle<()>)>,
}

impl<'a> StepRunner<'a> {
    pub(crate) fn new(runner: &'a Runner) -> Self {
        Self { runner, jobs: Vec::new() }
    }

    /// What `settle` changes is stored together with what was printed.
    pub(crate) fn attempt(
        &mut self,
        step: &Step,
        part: Part,
        settle: impl FnOnce(&mut StepState, &StepResult),
    ) -> Result<StepResult, PlanError> {
        let (runner, started) = (self.runner, Instant::now());
        let mut attempt = self.carry_out(step, part)?;
        let has_run = part == Part::Run && attempt.fate == StepResult::Done;
        let output = if has_run { self.output_of(step, &attempt.output)? } else { Ok(None) };
        output.as_ref().err().into_iter().for_each(|cause| attempt.fate = StepResult::Failed(cause.clone()));
        let printed = match step.prints.filter(|_| part == Part::Run) {
            Some(_) if attempt.fate == StepResult::Done => String::new(),
            Some(_) => attempt.stderr.trim_end().to_owned(),
            None => [attempt.output.trim_end(), attempt.stderr.trim_end()].join("\n"),
        };
        runner.change_step(step.place, |state| {
            state.runs.extend(attempt.run);
            state.ran = has_run.then(Timestamp::now).or(state.ran);
            state.has_timed_out = attempt.fate == StepResult::TimedOut;
            state.conversation = attempt.conversation;
            state.milliseconds += u64::try_from(started.elapsed().as_millis()).unwrap_or_default();
            state.output = output.ok().flatten().or(state.output.take());
            (state.exit, state.printed) = (attempt.exit, end_of(&mask_secrets(printed.trim_matches('\n'))));
            state.cause = if let StepResult::Held { reason, .. } = &attempt.fate { Some(reason.clone()) } else { None };
            state.is_held = state.cause.is_some();
            settle(state, &attempt.fate);
        })?;
        Ok(attempt.fate)
    }

    /// What is kept of a step's output for later ones, or why that cannot be used.
    fn output_of(&self, step: &Step, output: &str) -> Result<Result<Option<String>, String>, PlanError> {
        Ok(match step.prints {
            Some(Report::Sarif) => sarif::read(output).map(|found| Some(serde_json::json!(found).to_string())),
            Some(Report::Digests) => self.runner.attest(step, output)?.map(|()| None),
            None if !step.is_output_named => Ok(None),
            None if output.len() > MAX_OUTPUT_LEN || output.contains('\0') => {
                Err("a later step uses its output, which must be text of up to 64 KiB; pass it in a file".to_owned())
            }
            None if aforge_core::has_mask(output.as_bytes()) => {
                Err("a later step uses its output, which has a secret in it and was masked; pass it in a file"
                    .to_owned())
            }
            None => Ok(Some(output.trim_end_matches('\n').to_owned())),
        })
    }

    fn carry_out(&mut self, step: &Step, part: Part) -> Result<Attempt, PlanError> {
        let (runner, plan_context) = (self.runner, &self.runner.plan_context);
        let (inputs, begun_by, conversation) = {
            let record = &runner.journal().record;
            let conversation = record.steps.get(step.place).and_then(|state| state.conversation.clone());
            (plan_context.inputs(step, part, &record.steps), record.begun_by.clone(), conversation)
        };
        if let Some((name, _)) = inputs.iter().find(|(_, value)| value.is_none()) {
            return Ok(StepResult::Failed(format!("it uses ${name}, and that output is lost")).into());
        }
        let terms = StepOptions {
            session: plan_context.session(part),
            begun_by,
            timeout: step.time_limit(),
            stop: &runner.stop,
        };
        match (part, &step.tool, step.findings) {
            (Part::Run, Some(tool), _) => {
                return Ok(plan_context.host.call_tool(tool, filled(step.tool_arguments(), &inputs), &terms));
            }
            (Part::Run, _, Some(on_severe)) => return runner.merge_findings(step, on_severe),
            (Part::Run, ..) if let Some(id) = conversation => return Ok(plan_context.host.resume_agent(&id, &terms)),
            _ => {}
        }
        let (context, data) = (plan_context.context()?, step.agent.as_ref().map(|_| as_data(&inputs)));
        let mut request = plan_context.request_for(&context, step, part, inputs)?;
        request.approval = terms.begun_by.clone().map(ApprovalRef::Plan);
        if step.on.is_some() {
            return Ok(self.send(&context, &request, &terms));
        }
        let is_report = step.prints.is_some() && part == Part::Run;
        let started = self.execute(&context, request, &terms, is_report)?;
        Ok(match step.agent.as_ref().zip(data).filter(|_| part == Part::Run && started.fate == StepResult::Done) {
            Some((task, data)) => {
                Attempt { run: started.run, ..plan_context.host.run_agent(task, &data, step.profile, &terms) }
            }
            None => started,
        })
    }

    fn execute(
        &mut self,
        context: &ProjectContext,
        request: Request,
        terms: &StepOptions<'_>,
        is_report: bool,
    ) -> Result<Attempt, PlanError> {
        let engine = &self.runner.plan_context.engine;
        let options = RunOptions {
            streams: Streams::Captured,
            timeout: terms.timeout,
            cancellation: Some(&self.runner.cancellation),
            ..RunOptions::default()
        };
        let (reply, whole_output) = if is_report {
            with_whole_output(|connection| {
                let mut reply =
                    engine.execute(context, request, &RunOptions { connection: Some(connection), ..options })?;
                // A job would keep the report open, so it ends here.
                if let Reply::Completed(completed) = &mut reply
                    && let Some(job) = completed.report.job.take()
                {
                    StepRunner::new(self.runner).keep(&completed.run, job)?;
                }
                Ok::<_, PlanError>(reply)
            })?
        } else {
            (engine.execute(context, request, &options).map_err(Into::into), String::new())
        };
        let Completed { run, mut report, .. } = match reply? {
            Reply::Completed(completed) => *completed,
            Reply::Refused(refusal) => return Ok(StepResult::of_refusal(&refusal).into()),
        };
        if let Some(job) = report.job.take() {
            self.keep(&run, job)?;
        }
        Ok(Attempt {
            fate: fate_of(&report.outcome, terms.stop.is_cancelled()),
            run: Some(run),
            exit: Some(report.outcome.exit),
            output: if is_report { whole_output } else { report.captured.stdout.clone() },
            stderr: report.captured.stderr.clone(),
            conversation: None,
        })
    }

    fn send(&self, context: &ProjectContext, order: &Request, terms: &StepOptions<'_>) -> Attempt {
        let engine = &self.runner.plan_context.engine;
        let is_stopping = || terms.stop.is_cancelled();
        let control = SendControl { is_cancelled: &is_stopping, on_idle: &|| {} };
        match Bus::open(engine, false).and_then(|bus| aforge_fleet::send(engine, &bus, context, order, control)) {
            Ok(Sent::Refused(refusal)) => StepResult::of_refusal(&refusal).into(),
            Ok(Sent::Done(done)) => Attempt {
                run: Some(done.run),
                exit: Some(done.outcome.exit),
                output: done.stdout,
                stderr: done.stderr,
                ..fate_of(&done.outcome, is_stopping()).into()
            },
            Ok(Sent::Cancelled) => StepResult::Stopped.into(),
            Err(error @ (FleetError::NoBus | FleetError::NoWorker(_) | FleetError::Invalid(_))) => {
                StepResult::Failed(error.to_string()).into()
            }
            // It may have taken effect, so only a person has it run again.
            Err(error) => Attempt { stderr: error.to_string(), ..StepResult::Stopped.into() },
        }
    }

    fn keep(&mut self, run: &str, job: LiveJob) -> Result<(), PlanError> {
        let (engine, context, id) =
            (self.runner.plan_context.engine.clone(), self.runner.plan_context.context()?, run.to_owned());
        // If this fails, the next run closes the job's record.
        let keep = move || _ = engine.supervise_job(&context, &id, job, Streams::Captured);
        self.jobs.push((run.to_owned(), std::thread::Builder::new().stack_size(STACK_BYTES).spawn(keep)?));
        Ok(())
    }
}

impl Drop for StepRunner<'_> {
    fn drop(&mut self) {
        for (run, daemon) in self.jobs.drain(..) {
            // It may have ended by itself.
            let _ = self.runner.plan_context.engine.cancel(&run);
            let _ = daemon.join();
        }
    }
}

/// A report is too long for the part of the output that a run keeps.
fn with_whole_output<T>(perform: impl FnOnce(&Connection) -> T) -> Result<(T, String), PlanError> {
    let (connection, output, _) = Connection::new(SecretEnv::default())?;
    std::thread::scope(|scope| {
        let reading = scope.spawn(|| std::io::read_to_string(output.take(MAX_REPORT_LEN)));
        let performed = perform(&connection);
        drop(connection);
        Ok((performed, reading.join().ok().and_then(Result::ok).unwrap_or_default()))
    })
}

impl StepResult {
    /// Returns the result of a step that the gate refused.
    pub fn of_refusal(refusal: &Refusal) -> Self {
        let reason = mask_secrets(&refusal.ruling.reason);
        if refusal.ruling.decision == Decision::Deny {
            return Self::Failed(format!("it was denied: {reason}"));
        }
        Self::Held { reason, ticket: refusal.holding_ticket().map(|ticket| ticket.id.clone()) }
    }
}

fn fate_of(outcome: &Outcome, is_cancelled: bool) -> StepResult {
    let refused = &outcome.refused_connections;
    StepResult::Failed(match &outcome.ending {
        Ending::Exited(0) | Ending::Delegated => return StepResult::Done,
        Ending::TimedOut => return StepResult::TimedOut,
        ending if is_cancelled || *ending == Ending::Halted => return StepResult::Stopped,
        Ending::Failed(cause) => cause.clone(),
        Ending::MemoryLimit | Ending::ProcessLimit | Ending::OutputLimit => {
            "it went over a limit on memory, processes or output; `[limits]` in aforge.toml sets them".to_owned()
        }
        ending if refused.is_empty() => format!("it exited with {}", ending.exit_status()),
        _ => format!("it was refused a connection to {}; `allow_host` asks for one", some_of(refused)),
    })
}

fn as_data(inputs: &Inputs) -> String {
    let outputs = inputs.iter().filter(|(name, _)| name.starts_with("OUT_"));
    outputs.map(|(name, value)| format!("${name} is {}\n", serde_json::json!(value))).collect()
}

fn end_of(text: &str) -> String {
    match text.ceil_char_boundary(text.len().saturating_sub(PRINTED_KEPT)) {
        0 => text.to_owned(),
        start => format!("…{}", text.get(start..).unwrap_or_default()),
    }
}
