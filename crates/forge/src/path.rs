//! From an action to its receipt.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use aforge_core::{Action, Decision, Digest, Ending, Event, Evidence, Finding, Output, Ruling, Tier, Tokens, Verdict};
use aforge_exec::{
    Cleared, Connection, Executor, Gate, LiveJob, OpenCall, Passage, Progress, Proposal, Ran, Refusal, Retention,
    Streams, standing_objections,
};
use aforge_judge::Judgement;
use aforge_vault::{Durability, Ticket, Vault, VaultError};
use jiff::{SignedDuration, Timestamp};

use crate::previews::Held;
use crate::{Forge, ForgeError, UNREACHABLE_RULE, Workplace};

/// How long an outcome waits for a database or a server that is down.
const RESTART_TIMEOUT: Duration = Duration::from_secs(30);

/// How an entrance wants an action carried out. None of it can loosen anything.
pub struct Manner<'a> {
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
    Ran { run: String, judgement: Box<Judgement>, ran: Box<Ran> },
    Refused(Refusal),
}

pub struct Foreseen {
    pub command: String,
    pub judgement: Judgement,
    pub lease: Digest,
}

impl Manner<'_> {
    pub const QUIET: Manner<'static> = Manner {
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

impl Forge {
    /// A tool has no sandbox, but it does just what its arguments say, and the snapshot holds that.
    pub fn contains(&self, action: &Action) -> Result<bool, ForgeError> {
        Ok(action.operation.is_delegated() || self.tier()? != Tier::Uncontained)
    }

    /// What [`Self::perform`] would decide, short of any approval. Runs and records nothing.
    pub fn check(&self, workplace: &Workplace, action: &Action, contained: bool) -> Judgement {
        self.check_with(workplace, action, contained, &Evidence::default())
    }

    pub fn check_with(
        &self,
        workplace: &Workplace,
        action: &Action,
        contained: bool,
        evidence: &Evidence,
    ) -> Judgement {
        let (mut judgement, _) = self.rule(workplace, action, contained, evidence);
        judgement.ruling = self.with_the_gates_view(workplace, action, judgement.ruling);
        judgement
    }

    /// The ruling on one step of a plan, with the digest by which the plan's approval would cover it.
    pub fn foresee(&self, workplace: &Workplace, action: &Action, evidence: &Evidence) -> Result<Foreseen, ForgeError> {
        let (mut judgement, _) = self.rule(workplace, action, self.contains(action)?, evidence);
        let lease = aforge_judge::lease(action, &judgement)?;
        judgement.ruling = self.with_the_gates_view(workplace, action, judgement.ruling);
        Ok(Foreseen { command: action.operation.command_line(), judgement, lease })
    }

    fn with_the_gates_view(&self, workplace: &Workplace, action: &Action, ruling: Ruling) -> Ruling {
        let objections = standing_objections(action, &ruling.effects, &workplace.policy.settings.models, &self.halt);
        objections.into_iter().fold(ruling, Ruling::with)
    }

    /// Refuses and opens a ticket as [`Self::perform`] would, but runs nothing and spends no approval.
    pub fn screen(&self, workplace: &Workplace, action: Action) -> Result<Option<Refusal>, ForgeError> {
        self.screen_with(workplace, action, &Evidence::default())
    }

    pub fn screen_with(
        &self,
        workplace: &Workplace,
        action: Action,
        evidence: &Evidence,
    ) -> Result<Option<Refusal>, ForgeError> {
        let (mut vault, manner) = (self.vault_for(workplace)?, Manner { evidence: Some(evidence), ..Manner::QUIET });
        let (gate, proposal, _) = self.propose(&mut vault, workplace, action, &manner)?;
        let screened = vault.write(Durability::Now, |writer| gate.screen(writer, &proposal, Timestamp::now()));
        Ok(screened
            .or_else(|error| unrecorded(proposal.ruling, error).map(Err))?
            .err()
            .map(|refusal| self.announced(refusal)))
    }

    pub fn perform(&self, workplace: &Workplace, action: Action, manner: &Manner<'_>) -> Result<Performed, ForgeError> {
        let referee = Some(self.referee(workplace, &action, manner.on_hold));
        let mut vault = self.vault_for(workplace)?;
        let (cleared, judgement) = match self.clear(&mut vault, workplace, action, manner)? {
            Ok(cleared) => cleared,
            Err(refusal) => return Ok(Performed::Refused(refusal)),
        };

        let (run, executor) = (cleared.run().to_owned(), Executor { referee, ..self.executor(workplace, manner) });
        let ran = executor.run(cleared, |ran| {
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
        (vault, workplace): (&mut Vault, &Workplace),
        action: Action,
        evidence: &Evidence,
    ) -> Result<Result<(Cleared, Ruling), Refusal>, ForgeError> {
        let manner = Manner { evidence: Some(evidence), ..Manner::QUIET };
        Ok(self.clear(vault, workplace, action, &manner)?.map(|(cleared, judgement)| (cleared, judgement.ruling)))
    }

    pub fn open_call(
        &self,
        (vault, workplace): (&mut Vault, &Workplace),
        cleared: Cleared,
    ) -> Result<OpenCall, ForgeError> {
        let run = cleared.run().to_owned();
        match self.executor(workplace, &Manner::QUIET).open_call(cleared) {
            Ok(open) => Ok(open),
            Err(ran) => {
                let ran = record_outcome(vault, Event::Outcome { run, outcome: ran.outcome.clone() }, *ran)?;
                Err(ForgeError::Unsent(ran.outcome.ending))
            }
        }
    }

    pub fn close_call(
        &self,
        (vault, workplace): (&mut Vault, &Workplace),
        open: OpenCall,
        (ending, reply, tokens): (Ending, Option<Output>, Option<Tokens>),
    ) -> Result<Ran, ForgeError> {
        let (run, mut ran) =
            (open.run().to_owned(), self.executor(workplace, &Manner::QUIET).close_call(open, ending, reply));
        ran.outcome.tokens = tokens;
        record_outcome(vault, Event::Outcome { run, outcome: ran.outcome.clone() }, ran)
    }

    /// Stays with what a run left behind, until that has ended.
    pub fn keep(&self, workplace: &Workplace, run: &str, job: LiveJob, streams: Streams) -> Result<Ran, ForgeError> {
        self.executor(workplace, &Manner { streams, ..Manner::QUIET }).keep(job, |ran| {
            record_outcome(
                &mut self.vault()?,
                Event::JobEnded { run: run.to_owned(), outcome: ran.outcome.clone() },
                ran,
            )
        })
    }

    pub fn vault_for(&self, workplace: &Workplace) -> Result<Vault, ForgeError> {
        match workplace.site.own.iter().find(|own| workplace.project().is_some_and(|root| own.starts_with(root))) {
            Some(own) => Err(ForgeError::StateInProject(own.clone())),
            None => self.vault(),
        }
    }

    fn clear(
        &self,
        vault: &mut Vault,
        workplace: &Workplace,
        action: Action,
        manner: &Manner<'_>,
    ) -> Result<Result<(Cleared, Judgement), Refusal>, ForgeError> {
        let (gate, proposal, judgement) = self.propose(vault, workplace, action, manner)?;
        let passage = gate.clear(vault, proposal, Timestamp::now());
        Ok(match passage.or_else(|error| unrecorded(judgement.ruling.clone(), error).map(Passage::Refused))? {
            Passage::Cleared(cleared) => Ok((cleared, judgement)),
            Passage::Refused(refusal) => Err(self.announced(refusal)),
        })
    }

    fn announced(&self, refusal: Refusal) -> Refusal {
        if refusal.ticket.is_some() {
            self.tell_channels(false);
        }
        refusal
    }

    /// Has the judge rule and sign, sets up the gate, and looks into what is held.
    fn propose<'a>(
        &'a self,
        vault: &mut Vault,
        workplace: &'a Workplace,
        action: Action,
        manner: &Manner<'_>,
    ) -> Result<(Gate<'a>, Proposal, Judgement), ForgeError> {
        let evidence = Evidence { is_attempt: true, ..manner.evidence.cloned().unwrap_or_default() };
        let is_contained = self.contains(&action)?;
        let (judgement, grant) = match manner.state_hash {
            None => self.rule_and_sign(workplace, &action, is_contained, &evidence)?,
            Some(hash) => match self.rule(workplace, &action, is_contained, &evidence).0 {
                denied if denied.ruling.decision == Decision::Deny => (denied, None),
                now => self.recall_grant(vault, workplace, &action, hash, now)?,
            },
        };
        let (gate, ruling) = (self.gate(workplace)?, judgement.ruling.clone());
        let mut proposal =
            Proposal { plan: evidence.plan, order: evidence.order, ..Proposal::new(action, ruling, grant) };
        let held = Held { forge: self, workplace, gate: &gate, proposal: &proposal, rights: &judgement.rights, manner };
        proposal.preview = held.preview(vault)?;
        Ok((gate, proposal, judgement))
    }

    pub(crate) fn gate<'a>(&'a self, workplace: &'a Workplace) -> Result<Gate<'a>, ForgeError> {
        let settings = &workplace.policy.settings;
        Ok(Gate {
            judge: self.judges_key(workplace)?,
            site: &workplace.site,
            tools: &workplace.tools,
            models: &settings.models,
            halt: &self.halt,
            tier: self.tier()?,
            ticket_lifetime: SignedDuration::from_secs(settings.ticket_seconds.into()),
        })
    }

    pub(crate) fn executor<'a>(&'a self, workplace: &'a Workplace, manner: &Manner<'a>) -> Executor<'a> {
        let settings = &workplace.policy.settings;
        Executor {
            site: &workplace.site,
            snapshots: &self.snapshots,
            retention: Retention { days: settings.snapshot_days, mib: settings.snapshot_mib },
            halt: &self.halt,
            streams: manner.streams,
            timeout: manner.timeout,
            on_progress: manner.on_progress,
            jobs: &self.jobs,
            referee: None,
            cancellation: manner.cancellation,
            connection: manner.connection,
            variables: manner.variables,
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
fn record_outcome(vault: &mut Vault, event: Event, ran: Ran) -> Result<Ran, ForgeError> {
    let (started, mut recorded) = (Instant::now(), vault.record_with(Durability::WithNextWrite, event.clone()));
    while recorded.as_ref().is_err_and(VaultError::is_passing) && started.elapsed() < RESTART_TIMEOUT {
        std::thread::sleep(RESTART_TIMEOUT / 100);
        recorded = vault.record_once(event.clone());
    }
    recorded.map_err(|source| ForgeError::Unrecorded { exit: ran.outcome.exit, source }).map(|_| ran)
}
