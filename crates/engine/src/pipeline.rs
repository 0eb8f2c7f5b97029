//! From an action to its receipt.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use crate::{
    Authorized, Engine, EngineError, Executor, Gate, GateResult, LiveJob, OpenCall, ProjectContext, Proposal, Refusal,
    RunReport, UNREACHABLE_RULE, standing_objections,
};
use aforge_core::{Action, Decision, Digest, Ending, Event, Evidence, Finding, Output, Ruling, Tier, Tokens, Verdict};
use aforge_judge::Judgement;
use aforge_sandbox::{Connection, Streams};
use aforge_snapshot::{Progress, Retention};
use aforge_vault::{Durability, Ticket, Vault, VaultError};
use jiff::{SignedDuration, Timestamp};

use crate::previews::Held;

/// How long an outcome waits for a database or a server that is down.
const RESTART_TIMEOUT: Duration = Duration::from_secs(30);

/// How an entrance wants an action carried out. None of it can loosen anything.
pub struct RunOptions<'a> {
    pub streams: Streams,
    pub timeout: Option<Duration>,
    /// Hears how a snapshot is getting on, and then `None` when it is done.
    pub on_progress: &'a dyn Fn(Option<Progress>),
    /// Hears of a ticket that the running command has raised, and how long it will wait.
    pub on_hold: fn(&Ticket, Duration),
    pub evidence: Option<&'a Evidence>,
    /// Names an earlier decision, whose grant is to be used in place of a new one.
    pub state_hash: Option<&'a str>,
    /// Setting this asks a running command to stop.
    pub cancellation: Option<&'a Arc<AtomicBool>>,
    pub connection: Option<&'a Connection>,
    /// Those of an agent's own tool, for its ticket.
    pub arguments: Option<&'a serde_json::Value>,
    /// Added to the command's environment. They are in no receipt, so no caller may choose them.
    pub variables: &'a [(&'a str, &'a Path)],
}

pub enum Performed {
    Ran { run: String, judgement: Box<Judgement>, ran: Box<RunReport> },
    Refused(Refusal),
}

pub struct Evaluation {
    pub command: String,
    pub judgement: Judgement,
    pub lease: Digest,
}

impl RunOptions<'_> {
    pub const QUIET: RunOptions<'static> = RunOptions {
        streams: Streams::Quiet,
        timeout: None,
        on_progress: &|_| {},
        on_hold: |_, _| {},
        evidence: None,
        state_hash: None,
        cancellation: None,
        connection: None,
        arguments: None,
        variables: &[],
    };
}

impl Engine {
    /// A tool has no sandbox, but it does just what its arguments say, and the snapshot holds that.
    pub fn contains(&self, action: &Action) -> Result<bool, EngineError> {
        Ok(action.operation.is_delegated() || self.tier()? != Tier::Uncontained)
    }

    /// What [`Self::perform`] would decide, short of any approval. Runs and records nothing.
    pub fn check(&self, context: &ProjectContext, action: &Action, contained: bool) -> Judgement {
        self.check_with(context, action, contained, &Evidence::default())
    }

    pub fn check_with(
        &self,
        context: &ProjectContext,
        action: &Action,
        contained: bool,
        evidence: &Evidence,
    ) -> Judgement {
        let (mut judgement, _) = self.rule(context, action, contained, evidence);
        judgement.ruling = self.with_the_gates_view(context, action, judgement.ruling);
        judgement
    }

    /// The ruling on one step of a plan, with the digest by which the plan's approval would cover it.
    pub fn evaluate(
        &self,
        context: &ProjectContext,
        action: &Action,
        evidence: &Evidence,
    ) -> Result<Evaluation, EngineError> {
        let (mut judgement, _) = self.rule(context, action, self.contains(action)?, evidence);
        let lease = aforge_judge::lease(action, &judgement)?;
        judgement.ruling = self.with_the_gates_view(context, action, judgement.ruling);
        Ok(Evaluation { command: action.operation.command_line(), judgement, lease })
    }

    fn with_the_gates_view(&self, context: &ProjectContext, action: &Action, ruling: Ruling) -> Ruling {
        let objections = standing_objections(action, &ruling.effects, &context.policy.settings.models, &self.halt);
        objections.into_iter().fold(ruling, Ruling::with)
    }

    /// Refuses and opens a ticket as [`Self::perform`] would, but runs nothing and spends no approval.
    pub fn screen(&self, context: &ProjectContext, action: Action) -> Result<Option<Refusal>, EngineError> {
        self.screen_with(context, action, &Evidence::default())
    }

    pub fn screen_with(
        &self,
        context: &ProjectContext,
        action: Action,
        evidence: &Evidence,
    ) -> Result<Option<Refusal>, EngineError> {
        let (mut vault, options) =
            (self.vault_for(context)?, RunOptions { evidence: Some(evidence), ..RunOptions::QUIET });
        let (gate, proposal, _) = self.propose(&mut vault, context, action, &options)?;
        let screened = vault.write(Durability::Now, |writer| gate.screen(writer, &proposal, Timestamp::now()));
        Ok(screened
            .or_else(|error| unrecorded(proposal.ruling, error).map(Err))?
            .err()
            .map(|refusal| self.announced(refusal)))
    }

    pub fn perform(
        &self,
        context: &ProjectContext,
        action: Action,
        options: &RunOptions<'_>,
    ) -> Result<Performed, EngineError> {
        let egress_authorizer = Some(self.egress_authorizer(context, &action, options.on_hold));
        let mut vault = self.vault_for(context)?;
        let (authorized, judgement) = match self.clear(&mut vault, context, action, options)? {
            Ok(authorized) => authorized,
            Err(refusal) => return Ok(Performed::Refused(refusal)),
        };

        let (run, executor) =
            (authorized.run().to_owned(), Executor { egress_authorizer, ..self.executor(context, options) });
        let ran = executor.run(authorized, |ran| {
            record_outcome(&mut vault, Event::Outcome { run: run.clone(), outcome: ran.outcome.clone() }, ran)
        })?;
        if matches!(ran.outcome.ending, Ending::Failed(_)) {
            self.sandbox.forget();
        }
        Ok(Performed::Ran { run, judgement: Box::new(judgement), ran: Box::new(ran) })
    }

    /// The same path for a call that a server carries out, in three steps, since the caller awaits the server.
    pub fn clear_call(
        &self,
        (vault, context): (&mut Vault, &ProjectContext),
        action: Action,
        evidence: &Evidence,
    ) -> Result<Result<(Authorized, Ruling), Refusal>, EngineError> {
        let options = RunOptions { evidence: Some(evidence), ..RunOptions::QUIET };
        Ok(self.clear(vault, context, action, &options)?.map(|(authorized, judgement)| (authorized, judgement.ruling)))
    }

    pub fn open_call(
        &self,
        (vault, context): (&mut Vault, &ProjectContext),
        authorized: Authorized,
    ) -> Result<OpenCall, EngineError> {
        let run = authorized.run().to_owned();
        match self.executor(context, &RunOptions::QUIET).open_call(authorized) {
            Ok(open) => Ok(open),
            Err(ran) => {
                let ran = record_outcome(vault, Event::Outcome { run, outcome: ran.outcome.clone() }, *ran)?;
                Err(EngineError::Unsent(ran.outcome.ending))
            }
        }
    }

    pub fn close_call(
        &self,
        (vault, context): (&mut Vault, &ProjectContext),
        open: OpenCall,
        (ending, reply, tokens): (Ending, Option<Output>, Option<Tokens>),
    ) -> Result<RunReport, EngineError> {
        let (run, mut ran) =
            (open.run().to_owned(), self.executor(context, &RunOptions::QUIET).close_call(open, ending, reply));
        ran.outcome.tokens = tokens;
        record_outcome(vault, Event::Outcome { run, outcome: ran.outcome.clone() }, ran)
    }

    /// Stays with what a run left behind, until that has ended.
    pub fn keep(
        &self,
        context: &ProjectContext,
        run: &str,
        job: LiveJob,
        streams: Streams,
    ) -> Result<RunReport, EngineError> {
        self.executor(context, &RunOptions { streams, ..RunOptions::QUIET }).keep(job, |ran| {
            record_outcome(
                &mut self.vault()?,
                Event::JobEnded { run: run.to_owned(), outcome: ran.outcome.clone() },
                ran,
            )
        })
    }

    pub fn vault_for(&self, context: &ProjectContext) -> Result<Vault, EngineError> {
        match context.host_env.own.iter().find(|own| context.project().is_some_and(|root| own.starts_with(root))) {
            Some(own) => Err(EngineError::StateInProject(own.clone())),
            None => self.vault(),
        }
    }

    fn clear(
        &self,
        vault: &mut Vault,
        context: &ProjectContext,
        action: Action,
        options: &RunOptions<'_>,
    ) -> Result<Result<(Authorized, Judgement), Refusal>, EngineError> {
        let (gate, proposal, judgement) = self.propose(vault, context, action, options)?;
        let passage = gate.clear(vault, proposal, Timestamp::now());
        Ok(match passage.or_else(|error| unrecorded(judgement.ruling.clone(), error).map(GateResult::Refused))? {
            GateResult::Authorized(authorized) => Ok((authorized, judgement)),
            GateResult::Refused(refusal) => Err(self.announced(refusal)),
        })
    }

    fn announced(&self, refusal: Refusal) -> Refusal {
        if refusal.ticket.is_some() {
            self.integrations.send_notices(self);
        }
        refusal
    }

    /// Has the judge rule and sign, sets up the gate, and looks into what is held.
    fn propose<'a>(
        &'a self,
        vault: &mut Vault,
        context: &'a ProjectContext,
        action: Action,
        options: &RunOptions<'_>,
    ) -> Result<(Gate<'a>, Proposal, Judgement), EngineError> {
        let evidence = Evidence { is_attempt: true, ..options.evidence.cloned().unwrap_or_default() };
        let is_contained = self.contains(&action)?;
        let (judgement, grant) = match options.state_hash {
            None => self.rule_and_sign(context, &action, is_contained, &evidence)?,
            Some(hash) => match self.rule(context, &action, is_contained, &evidence).0 {
                denied if denied.ruling.decision == Decision::Deny => (denied, None),
                now => self.recall_grant(vault, context, &action, hash, now)?,
            },
        };
        let (gate, ruling) = (self.gate(context)?, judgement.ruling.clone());
        let mut proposal =
            Proposal { plan: evidence.plan, order: evidence.order, ..Proposal::new(action, ruling, grant) };
        let held = Held { engine: self, context, gate: &gate, proposal: &proposal, rights: &judgement.rights, options };
        proposal.preview = held.preview(vault)?;
        Ok((gate, proposal, judgement))
    }

    pub(crate) fn gate<'a>(&'a self, context: &'a ProjectContext) -> Result<Gate<'a>, EngineError> {
        let settings = &context.policy.settings;
        Ok(Gate {
            judge: self.judges_key(context)?,
            host_env: &context.host_env,
            tools: &context.tools,
            models: &settings.models,
            halt: &self.halt,
            tier: self.tier()?,
            ticket_lifetime: SignedDuration::from_secs(settings.ticket_seconds.into()),
        })
    }

    pub(crate) fn executor<'a>(&'a self, context: &'a ProjectContext, options: &RunOptions<'a>) -> Executor<'a> {
        let settings = &context.policy.settings;
        Executor {
            host_env: &context.host_env,
            snapshots: &self.snapshots,
            retention: Retention { days: settings.snapshot_days, mib: settings.snapshot_mib },
            halt: &self.halt,
            streams: options.streams,
            timeout: options.timeout,
            on_progress: options.on_progress,
            jobs: &self.jobs,
            egress_authorizer: None,
            cancellation: options.cancellation,
            connection: options.connection,
            variables: options.variables,
        }
    }
}

/// A member whose server is away or will not have it can only say so.
fn unrecorded(ruling: Ruling, error: VaultError) -> Result<Refusal, VaultError> {
    let (VaultError::TeamUnreachable(_) | VaultError::Team(_)) = error else { return Err(error) };
    let ruling = match ruling.decision == Decision::Deny || ruling.findings.iter().any(|it| it.rule == UNREACHABLE_RULE)
    {
        true => ruling,
        false => {
            Ruling::new(vec![Finding::new(Verdict::Hold, UNREACHABLE_RULE, error.to_string())], ruling.effects, "")
        }
    };
    Ok(Refusal { ruling, ticket: None, receipt: String::new() })
}

/// The intent is already on the disk, so the outcome need not wait for a sync of its own.
fn record_outcome(vault: &mut Vault, event: Event, ran: RunReport) -> Result<RunReport, EngineError> {
    let (started, mut recorded) = (Instant::now(), vault.record_with(Durability::WithNextWrite, event.clone()));
    while recorded.as_ref().is_err_and(VaultError::is_passing) && started.elapsed() < RESTART_TIMEOUT {
        std::thread::sleep(RESTART_TIMEOUT / 100);
        recorded = vault.record_once(event.clone());
    }
    recorded.map_err(|source| EngineError::Unrecorded { exit: ran.outcome.exit, source }).map(|_| ran)
}
