//! The four layers between a ruling and a run: catastrophe, model capability, the judge's grant, approval.
//!
//! All four always run, and every result goes into the receipt. The grant and the ticket are spent in the same
//! transaction that stores the intent, so an action is either recorded and cleared once, or not at all.

mod approval;
mod cards;
mod grant;
mod ledger_gate;
mod pass;

use std::borrow::Cow;

use aforge_core::{
    Action, Capability, Claims, Decision, Effect, EffectKind, Finding, Grant, Layer, LayerResult, LayerStatus,
    Operation, Ordered, Preview, Reach, RuleId, Ruling, Tier, Verdict,
};
use aforge_inspect::{Catalog, HostEnv};
use aforge_sandbox::Halt;
use aforge_vault::{Durability, Ticket, Vault, VaultError, Writer};
use ed25519_dalek::VerifyingKey;
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use self::cards::Cards;
use self::ledger_gate::{GateMode, LedgerGateResponse};
pub(crate) use self::ledger_gate::{LedgerGate, LedgerGateRequest};
pub(crate) use self::pass::{GatePass, PreviewPermit};

/// The gate of the machine that would run an action. It runs the first two layers itself, and leaves the last two to
/// the [`LedgerGate`].
pub(crate) struct Gate<'a> {
    /// The judge's public key. With no key, no grant passes.
    pub judge: Option<VerifyingKey>,
    /// The machine and project against which the gate inspects an action.
    pub host_env: &'a HostEnv,
    /// The descriptions of the programs whose effects are known.
    pub tools: &'a Catalog,
    /// The governance card of each model.
    pub models: &'a Cards,
    /// The kill switch.
    pub halt: &'a Halt,
    /// The kind of sandbox that this machine provides.
    pub tier: Tier,
    /// How long a new ticket stays valid.
    pub ticket_lifetime: SignedDuration,
}

/// An action with the judge's answer to it, as it is presented to the gate.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Proposal {
    /// The action that would run.
    pub action: Action,
    /// The judge's ruling, which is kept for the record. The gate believes only the grant.
    pub ruling: Ruling,
    /// The judge's signed grant, if it gave one.
    pub grant: Option<Grant>,
    /// What the action would do as things now stand. The preview goes on a new ticket, and an older ticket counts only
    /// if its own preview agrees.
    pub preview: Preview,
    /// The run that began the plan, if the action is a step of one.
    pub plan: Option<String>,
    /// The remote job that the action carries out, if a worker proposes it.
    pub order: Option<Box<Ordered>>,
}

impl Proposal {
    /// Creates a proposal with no preview, plan or remote job.
    pub(crate) fn new(action: Action, ruling: Ruling, grant: Option<Grant>) -> Self {
        Self { action, ruling, grant, preview: Preview::default(), plan: None, order: None }
    }

    /// Returns the grant's claims, if the judge signed them for this action and they have not expired.
    fn claims(&self, judge: Option<&VerifyingKey>, now: Timestamp) -> Option<&Claims> {
        let grant = self.grant.as_ref()?;
        let judge = judge?;
        let digest = self.action.digest().ok()?;
        grant.verify(judge, &digest, now).ok()
    }
}

/// The gate's answer to a proposal.
#[must_use]
pub(crate) enum GateResult {
    /// All four layers passed, and the intent is recorded.
    Passed(GatePass),
    /// A layer failed, and the refusal is recorded.
    Refused(Refusal),
}

/// An action that was held or denied, and so has not run.
#[derive(Debug, Serialize, Deserialize)]
pub struct Refusal {
    /// The ruling, which says why the action was refused.
    pub ruling: Ruling,
    /// The ticket that belongs to the action, if a person has been asked about it.
    pub ticket: Option<Box<Ticket>>,
    /// The id of the refusal's receipt. There is none if a team's server could not be reached to record it.
    pub receipt: Option<String>,
}

/// The layers' results so far, and the findings of those that failed.
#[derive(Clone, Default, Serialize, Deserialize)]
struct LayerResults {
    results: Vec<LayerResult>,
    objections: Vec<Finding>,
    /// Whether the model reaches further than it may by itself.
    model_needs_person: bool,
}

impl LayerResults {
    fn note(&mut self, layer: Layer, status: LayerStatus, evidence: impl Into<String>) {
        self.results.push(LayerResult { layer, status, evidence: evidence.into() });
    }

    fn fail(&mut self, layer: Layer, objection: Finding) {
        tracing::debug!(?layer, rule = ?objection.rule, "a gate layer failed");
        self.note(layer, LayerStatus::Fail, aforge_core::mask_secrets(&objection.reason));
        self.objections.push(objection);
    }

    /// Returns whether a layer has raised an objection that no approval can lift.
    fn has_final_objection(&self) -> bool {
        self.objections.iter().any(cards::is_final)
    }

    fn overrule_model_layer(&mut self, objection: Finding) {
        self.results.retain(|result| result.layer != Layer::ModelCapability);
        self.fail(Layer::ModelCapability, objection);
    }
}

impl Gate<'_> {
    /// Runs the four layers and records an intent or a refusal. A pass spends the grant and any approval.
    pub(crate) fn authorize(
        &self,
        vault: &mut Vault,
        proposal: Proposal,
        now: Timestamp,
    ) -> Result<GateResult, VaultError> {
        let awaits_sync = is_local_read(&proposal);
        let is_command = matches!(proposal.action.operation, Operation::Shell { .. } | Operation::Program { .. });
        let is_allowed_command = is_command && proposal.ruling.decision == Decision::Allow;
        let syncs_later = is_allowed_command && vault.unsynced().is_some();
        let durability = if awaits_sync || syncs_later { Durability::WithNextWrite } else { Durability::Now };
        let response = self.submit(vault, durability, &proposal, GateMode::Run, now)?;
        let unsynced = if syncs_later { vault.unsynced() } else { None };
        match response {
            LedgerGateResponse::Recorded { run, tier, claims } => {
                let pass = GatePass::new(run, &proposal, &claims, tier);
                Ok(GateResult::Passed(pass.with_deferred_sync(awaits_sync, unsynced)))
            }
            LedgerGateResponse::Refused(refusal) => {
                if let Some(unsynced) = unsynced {
                    unsynced.sync()?;
                }
                Ok(GateResult::Refused(refusal))
            }
            _ => Err(VaultError::Malformed),
        }
    }

    /// Records and permits a throw-away run, without spending anything. Returns `None` if a layer other than the
    /// approval layer objects.
    pub(crate) fn authorize_preview(
        &self,
        vault: &mut Vault,
        proposal: &Proposal,
        now: Timestamp,
    ) -> Result<Option<PreviewPermit>, VaultError> {
        let response = self.submit(vault, Durability::Now, proposal, GateMode::Preview, now)?;
        let LedgerGateResponse::Recorded { run, tier, claims } = response else {
            return Ok(None);
        };
        Ok(Some(PreviewPermit(GatePass::new(run, proposal, &claims, tier))))
    }

    /// Returns whether a plan's approval would let the action run, so that nobody needs a preview.
    pub(crate) fn is_covered(
        &self,
        vault: &mut Vault,
        proposal: &Proposal,
        now: Timestamp,
    ) -> Result<bool, VaultError> {
        if proposal.plan.is_none() {
            return Ok(false);
        }
        let response = self.submit(vault, Durability::WithNextWrite, proposal, GateMode::PlanCoverage, now)?;
        Ok(matches!(response, LedgerGateResponse::WouldPass(_)))
    }

    /// Returns the ticket that the approval layer would look at.
    pub(crate) fn ticket_for(
        &self,
        vault: &Vault,
        proposal: &Proposal,
        now: Timestamp,
    ) -> Result<Option<Ticket>, VaultError> {
        let Some(claims) = proposal.claims(self.judge.as_ref(), now) else {
            return Ok(None);
        };
        vault.live_ticket(claims, now)
    }

    /// Refuses, records and opens a ticket as [`Self::authorize`] would. If the action would pass, nothing is spent,
    /// and the ticket that approves it, if any, is returned.
    pub(crate) fn preflight(
        &self,
        writer: &Writer<'_>,
        proposal: &Proposal,
        now: Timestamp,
    ) -> Result<Result<Option<Ticket>, Refusal>, VaultError> {
        let request = self.check_locally(proposal, GateMode::Preflight);
        let response = match writer.team {
            Some(team) => team.call("gate", &request)?,
            None => self.ledger_gate().decide(writer, &request, now)?,
        };
        match response {
            LedgerGateResponse::WouldPass(ticket) => Ok(Ok(ticket.map(|ticket| *ticket))),
            LedgerGateResponse::Refused(refusal) => Ok(Err(refusal)),
            _ => Err(VaultError::Malformed),
        }
    }

    /// Runs the first two layers here, and the last two where the ledger is.
    fn submit(
        &self,
        vault: &mut Vault,
        durability: Durability,
        proposal: &Proposal,
        mode: GateMode,
        now: Timestamp,
    ) -> Result<LedgerGateResponse, VaultError> {
        let request = self.check_locally(proposal, mode);
        let Some(team) = vault.team() else {
            return vault.write(durability, |writer| self.ledger_gate().decide(writer, &request, now));
        };
        let response = team.call("gate", &request)?;
        if let LedgerGateResponse::Recorded { claims, tier, .. } = &response {
            // The server is believed about the ledger, and not about what this machine can see for itself.
            let is_granted = proposal.claims(self.judge.as_ref(), Timestamp::MIN) == Some(claims);
            let is_expected_tier = *tier == request.tier_for(claims);
            let is_stopped = request.layers.has_final_objection();
            if !is_granted || !is_expected_tier || is_stopped {
                tracing::debug!(is_granted, is_expected_tier, is_stopped, "the team server's pass was rejected");
                return Err(VaultError::Team("it let through what the judge did not grant".to_owned()));
            }
        }
        Ok(response)
    }

    fn ledger_gate(&self) -> LedgerGate<'_> {
        LedgerGate { judge: self.judge, models: self.models, ticket_lifetime: self.ticket_lifetime }
    }

    /// Runs the first two layers, which need this machine's files and no ledger.
    fn check_locally<'p>(&self, proposal: &'p Proposal, mode: GateMode) -> LedgerGateRequest<'p> {
        let mut layers = LayerResults::default();
        if mode != GateMode::PlanCoverage {
            // The gate looks for itself, so that a wrong or stale ruling cannot let a catastrophe through.
            let effects = aforge_inspect::inspect(&proposal.action, self.host_env, self.tools);
            self.catastrophe_layer(&proposal.action, &effects, &mut layers);
            self.model_layer(&proposal.action, &effects, &mut layers);
        }
        let project = self.host_env.project.as_ref().map(|project| project.root.clone());
        LedgerGateRequest { proposal: Cow::Borrowed(proposal), mode, layers, project, tier: self.tier }
    }

    fn catastrophe_layer(&self, action: &Action, effects: &[Effect], layers: &mut LayerResults) {
        for effect in effects {
            if let Some(catastrophe) = effect.standing_catastrophe(self.tier != Tier::Uncontained) {
                let reason = format!("`{}` {}", effect.part, catastrophe.consequence());
                layers.fail(Layer::Catastrophe, Finding::new(Verdict::Void, RuleId::GateCatastrophe, reason));
                return;
            }
        }
        if let Some(objection) = halt_objection(action, self.halt) {
            layers.fail(Layer::Catastrophe, objection);
            return;
        }
        layers.note(Layer::Catastrophe, LayerStatus::Pass, format!("none among {} effects", effects.len()));
    }

    fn model_layer(&self, action: &Action, effects: &[Effect], layers: &mut LayerResults) {
        if let Some(objection) = cards::objection(action, effects, self.models) {
            layers.model_needs_person = true;
            layers.fail(Layer::ModelCapability, objection);
            return;
        }
        let Some(model) = &action.actor.model else {
            layers.note(Layer::ModelCapability, LayerStatus::NotApplicable, "the caller named no model");
            return;
        };
        let evidence = format!("{model} has the {} capability", Capability::needed_for(effects));
        layers.note(Layer::ModelCapability, LayerStatus::Pass, evidence);
    }
}

/// A read from a server on this machine has no effect until its result is given out, so its intent can be
/// synced meanwhile.
fn is_local_read(proposal: &Proposal) -> bool {
    let Operation::Call(call) = &proposal.action.operation else {
        return false;
    };
    let is_local = call.callee.reach <= Reach::Machine && !call.hints.open_world;
    let only_reads = |effect: &Effect| {
        matches!(effect.kind, EffectKind::Invoke | EffectKind::Read | EffectKind::Fetch) && !effect.web
    };
    is_local && proposal.ruling.verdict == Verdict::Seal && proposal.ruling.effects.iter().all(only_reads)
}

/// Returns what the gate would add to the judge's ruling, for a caller that only asks.
pub(crate) fn standing_objections(action: &Action, effects: &[Effect], models: &Cards, halt: &Halt) -> Vec<Finding> {
    halt_objection(action, halt).into_iter().chain(cards::objection(action, effects, models)).collect()
}

/// Objects to any action during a halt, except an undo, which is what a person does after halting.
fn halt_objection(action: &Action, halt: &Halt) -> Option<Finding> {
    if !halt.is_on() || matches!(action.operation, Operation::Undo { .. }) {
        return None;
    }
    let reason = "aforge is halted, and nothing runs until a person runs `aforge resume`";
    Some(Finding::new(Verdict::Hold, RuleId::GateHalt, reason))
}

#[cfg(test)]
mod tests;
