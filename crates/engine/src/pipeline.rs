//! The first half of the pipeline: a request is evaluated by the judge, and then authorized or refused by the gate.
//!
//! [`Engine::execute`] takes a request all the way. An entrance that does the work itself calls [`Engine::authorize`],
//! [`Authorized::begin`] and [`Running::finish`](crate::Running::finish) in turn.

use aforge_core::{Action, Decision, Digest, EncodeError, Evidence, Fate, Finding, Grant, RuleId, Ruling, Verdict};
use aforge_judge::Judgement;
use aforge_vault::{Durability, Vault, VaultError};
use jiff::{SignedDuration, Timestamp};

use crate::executor::Given;
use crate::gate::{Gate, GateResult, Proposal, standing_objections};
use crate::judges::SignedRuling;
use crate::previews::Held;
use crate::{ApprovalRef, Authorized, Completed, Engine, EngineError, ProjectContext, Refusal, Request, RunOptions};

/// What would be decided about a request, short of any approval.
pub struct Evaluation {
    /// The action that was judged.
    pub action: Action,
    /// The judge's own ruling, with the rights that would follow.
    pub judgement: Judgement,
    /// The ruling with the gate's objections added, if the gate has any.
    at_gate: Option<Ruling>,
}

/// The gate's answer to a request.
#[must_use]
pub enum Admission {
    /// The intent is recorded, and the action may be carried out once.
    Allowed(Box<Authorized>),
    /// Nothing has run. If the refusal has a ticket, a person can approve the action.
    Held(Refusal),
    /// Nothing has run, and no approval can allow it.
    Denied(Refusal),
}

/// What became of a request that was taken all the way.
#[must_use]
pub enum Reply {
    /// The action was carried out, and its outcome is recorded. It may still have failed.
    Completed(Box<Completed>),
    /// The action was held or denied.
    Refused(Refusal),
}

/// A request on which the judge has ruled, ready for the gate.
struct Judged<'a> {
    gate: Gate<'a>,
    proposal: Proposal,
    judgement: Judgement,
}

impl Evaluation {
    /// Returns the ruling that the request would get, with a halt and the model's card taken into account.
    pub fn ruling(&self) -> &Ruling {
        self.at_gate.as_ref().unwrap_or(&self.judgement.ruling)
    }

    /// Returns the digest by which a lease, or a plan's approval, would cover the action.
    pub fn lease(&self) -> Result<Digest, EncodeError> {
        aforge_judge::lease(&self.action, &self.judgement)
    }
}

impl Admission {
    fn refused(refusal: Refusal) -> Self {
        if refusal.ruling.decision == Decision::Deny { Self::Denied(refusal) } else { Self::Held(refusal) }
    }

    /// Returns the authorization or the refusal, for a caller that treats a hold and a denial alike.
    #[expect(clippy::result_large_err, reason = "a refusal is an ordinary answer, and is made once for a request")]
    pub fn allowed(self) -> Result<Box<Authorized>, Refusal> {
        match self {
            Self::Allowed(authorized) => Ok(authorized),
            Self::Held(refusal) | Self::Denied(refusal) => Err(refusal),
        }
    }
}

impl Engine {
    /// Says what [`Self::authorize`] would decide, short of any approval. Nothing is run or recorded.
    pub fn evaluate(&self, context: &ProjectContext, request: Request) -> Result<Evaluation, EngineError> {
        let evidence = self.evidence_for(&request)?;
        let judgement = self.rule(context, &request.action, self.is_contained(&request)?, evidence).judgement;
        let mut at_gate = None;
        let standing = standing_objections(&request.action, &judgement.ruling.effects, context.models(), &self.halt);
        for objection in standing.into_iter().chain(self.objections_to_servers(context, &request, &judgement)?) {
            let so_far = at_gate.take().unwrap_or_else(|| judgement.ruling.clone());
            at_gate = Some(so_far.with(objection));
        }
        Ok(Evaluation { action: request.action, judgement, at_gate })
    }

    /// Refuses a request, records that and opens a ticket, exactly as [`Self::authorize`] would. A request that would
    /// pass gives `None`: nothing is recorded, and its approval is not spent.
    pub fn preflight(&self, context: &ProjectContext, request: &Request) -> Result<Option<Refusal>, EngineError> {
        let mut vault = self.vault_for(context)?;
        let Judged { gate, proposal, judgement } = self.judge(&mut vault, context, request, &RunOptions::default())?;
        if let Some(refusal) = self.preflight_servers(context, request, &judgement)? {
            return Ok(Some(refusal));
        }
        let refusal = match vault.write(Durability::Now, |writer| gate.preflight(writer, &proposal, Timestamp::now())) {
            Ok(Ok(_approval)) => return self.preflight_variables(&vault, context, request),
            Ok(Err(refusal)) => refusal,
            Err(error) => unrecorded_refusal(proposal.ruling, error)?,
        };
        self.note_refusal(request, &judgement, &refusal)?;
        Ok(Some(refusal))
    }

    /// Has the judge rule on a request and the gate check the grant. Either an intent or a refusal is recorded.
    pub fn authorize(
        &self,
        vault: &mut Vault,
        context: &ProjectContext,
        request: Request,
        options: &RunOptions<'_>,
    ) -> Result<Admission, EngineError> {
        let Judged { gate, proposal, judgement } = self.judge(vault, context, &request, options)?;
        if let Some(refusal) = self.preflight_servers(context, &request, &judgement)? {
            return Ok(Admission::refused(refusal));
        }
        let grant = proposal.grant.clone();
        let refusal = match gate.authorize(vault, proposal, Timestamp::now()) {
            Ok(GateResult::Passed(pass)) => {
                tracing::debug!(run = pass.run(), verdict = %judgement.ruling.verdict, tier = %pass.tier(), "authorized");
                let authorized = Authorized::new(self, pass, request.principal, judgement, grant)?;
                return Ok(Admission::Allowed(authorized.into()));
            }
            Ok(GateResult::Refused(refusal)) => refusal,
            Err(error) => unrecorded_refusal(judgement.ruling.clone(), error)?,
        };
        self.note_refusal(&request, &judgement, &refusal)?;
        Ok(Admission::refused(refusal))
    }

    /// Takes a request all the way: it is authorized, snapshotted, run in the sandbox, guarded and recorded.
    ///
    /// An action that its caller will carry out, such as a hooked agent's own edit, is recorded as delegated.
    pub fn execute(
        &self,
        context: &ProjectContext,
        request: Request,
        options: &RunOptions<'_>,
    ) -> Result<Reply, EngineError> {
        let mut vault = self.vault_for(context)?;
        self.note_visit(context)?;
        let variables = match self.give_variables(&vault, context, &request)? {
            Ok(variables) => variables,
            Err(refusal) => return Ok(Reply::Refused(refusal)),
        };
        let authorized = match self.authorize(&mut vault, context, request.clone(), options)?.allowed() {
            Ok(authorized) => authorized,
            Err(refusal) => return Ok(Reply::Refused(refusal)),
        };
        // An approval is used up only once the command is sure to run.
        let mut given = Given { variables, opened: self.openings_for(&vault, context, &request)? };
        self.open_servers(context, &request, authorized.judgement(), &mut given.opened)?;
        Ok(Reply::Completed(authorized.execute(&mut vault, context, options, given)?.into()))
    }

    /// Opens the vault, unless aforge's state lies inside the project, where a command could change it.
    pub fn vault_for(&self, context: &ProjectContext) -> Result<Vault, EngineError> {
        if let Some(root) = context.project()
            && let Some(own) = context.host_env.own.iter().find(|own| own.starts_with(root))
        {
            return Err(EngineError::StateInProject(own.clone()));
        }
        self.vault()
    }

    /// Says whether a sandbox and a snapshot will surround the action.
    pub(crate) fn is_contained(&self, request: &Request) -> Result<bool, EngineError> {
        // A tool has no sandbox, but it does just what its arguments say, and the snapshot holds that.
        if request.action.operation.is_delegated() {
            return Ok(true);
        }
        if request.acts_alone {
            return Ok(false);
        }
        Ok(self.sandbox.contains()?)
    }

    /// Gathers what the judge must know of the request and of its principal's session.
    pub(crate) fn evidence_for(&self, request: &Request) -> Result<Evidence, EngineError> {
        Ok(Evidence {
            band: request.principal.band(),
            conduct: self.session_state(&request.principal)?,
            declared: request.declared.clone(),
            citations: request.citations.clone(),
            objections: request.objections.clone(),
            is_halted: self.is_halted(),
            is_attempt: false,
        })
    }

    /// Sets up the gate with the judge's public key and this context's settings.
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

    /// Has the judge rule and sign, and makes the preview that a person would need if the action is held.
    fn judge<'a>(
        &'a self,
        vault: &mut Vault,
        context: &'a ProjectContext,
        request: &Request,
        options: &RunOptions<'_>,
    ) -> Result<Judged<'a>, EngineError> {
        // A receipt masks the values that have been found by then.
        context.secrets();
        let SignedRuling { judgement, grant } = self.ruling_for_attempt(vault, context, request)?;
        let gate = self.gate(context)?;
        let mut proposal = proposal_for(request, &judgement, grant);
        let held = Held {
            engine: self,
            context,
            gate: &gate,
            request,
            proposal: &proposal,
            rights: &judgement.rights,
            streams: options.streams,
        };
        proposal.preview = held.preview(vault)?;
        Ok(Judged { gate, proposal, judgement })
    }

    fn ruling_for_attempt(
        &self,
        vault: &Vault,
        context: &ProjectContext,
        request: &Request,
    ) -> Result<SignedRuling, EngineError> {
        let evidence = Evidence { is_attempt: true, ..self.evidence_for(request)? };
        let is_contained = self.is_contained(request)?;
        let Some(ApprovalRef::Decision(state_hash)) = &request.approval else {
            return self.rule_and_sign(context, &request.action, is_contained, evidence);
        };
        let judgement = self.rule(context, &request.action, is_contained, evidence).judgement;
        if judgement.ruling.decision == Decision::Deny {
            return Ok(SignedRuling { judgement, grant: None });
        }
        self.recall_grant(vault, context, &request.action, state_hash, judgement)
    }

    fn note_refusal(&self, request: &Request, judgement: &Judgement, refusal: &Refusal) -> Result<(), EngineError> {
        // A reason quotes the command, so only the rule is logged.
        let rule = refusal.ruling.findings.first().map(|worst| worst.rule.to_string());
        tracing::debug!(receipt = refusal.receipt, verdict = %refusal.ruling.verdict, rule, "refused");
        if let Some(ticket) = refusal.holding_ticket() {
            self.note_awaited(&request.principal, ticket);
            self.integrations.alert(self, ticket);
        }
        if refusal.ticket.is_some() {
            self.integrations.send_notices(self);
        }
        if refusal.ruling.decision == Decision::Deny {
            self.note_fate(&request.principal, &request.action.operation, &refusal.ruling, Fate::Denied)?;
        }
        self.note_ruling(&request.principal, &refusal.ruling, judgement.stop_cause.as_deref())
    }
}

/// Puts a ruled request into the form that the gate checks.
pub(crate) fn proposal_for(request: &Request, judgement: &Judgement, grant: Option<Grant>) -> Proposal {
    let mut proposal = Proposal::new(request.action.clone(), judgement.ruling.clone(), grant);
    match &request.approval {
        Some(ApprovalRef::Plan(run)) => proposal.plan = Some(run.clone()),
        Some(ApprovalRef::Order(ordered)) => proposal.order = Some(ordered.clone()),
        Some(ApprovalRef::Decision(_)) | None => {}
    }
    proposal
}

/// Returns a hold that is not recorded, if the team's server is unreachable or rejects this machine.
fn unrecorded_refusal(ruling: Ruling, error: VaultError) -> Result<Refusal, VaultError> {
    if !matches!(error, VaultError::TeamUnreachable(_) | VaultError::Team(_)) {
        return Err(error);
    }
    if ruling.decision == Decision::Deny || ruling.has(&RuleId::JudgeUnreachable) {
        return Ok(Refusal { ruling, ticket: None, receipt: None });
    }
    let finding = Finding::new(Verdict::Hold, RuleId::JudgeUnreachable, error.to_string());
    Ok(Refusal { ruling: Ruling::new(vec![finding], ruling.effects, ""), ticket: None, receipt: None })
}
