//! The four layers between a ruling and a run: catastrophe, model capability, the judge's grant, approval.
//!
//! All four always run, and every result goes into the receipt. The grant and the ticket are spent in the same
//! transaction that stores the intent, so an action is either recorded and cleared once, or not at all.

mod approval;
mod cards;
mod ledger_gate;

use aforge_core::{
    Action, Capability, Claims, Decision, Effect, EffectKind, Finding, Grant, Layer, LayerResult, LayerStatus,
    Operation, Ordered, Preview, Reach, Rights, RuleId, Ruling, Tier, Verdict,
};
use aforge_sandbox::Halt;
use std::borrow::Cow;
use std::path::PathBuf;

use aforge_inspect::{Catalog, HostEnv};
use aforge_vault::{Durability, Ticket, Unsynced, Vault, VaultError, Writer};
use ed25519_dalek::VerifyingKey;
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use self::cards::Cards;
use self::ledger_gate::{GateMode, LedgerGateResponse};
pub(crate) use self::ledger_gate::{LedgerGate, LedgerGateRequest};

pub(crate) struct Gate<'a> {
    /// With no key, no grant passes.
    pub judge: Option<VerifyingKey>,
    pub host_env: &'a HostEnv,
    pub tools: &'a Catalog,
    pub models: &'a Cards,
    pub halt: &'a Halt,
    pub tier: Tier,
    pub ticket_lifetime: SignedDuration,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Proposal {
    pub action: Action,
    /// Kept for the record. The gate believes only the grant.
    pub ruling: Ruling,
    pub grant: Option<Grant>,
    /// As things now stand. It goes on a new ticket, and an older ticket counts only if its own agrees.
    pub preview: Preview,
    /// For a step, the run that began its plan.
    pub plan: Option<String>,
    pub order: Option<Box<Ordered>>,
}

impl Proposal {
    pub(crate) fn new(action: Action, ruling: Ruling, grant: Option<Grant>) -> Self {
        Self { action, ruling, grant, preview: Preview::default(), plan: None, order: None }
    }

    fn claims(&self, judge: Option<&VerifyingKey>, now: Timestamp) -> Option<&Claims> {
        self.grant.as_ref()?.verify(judge?, &self.action.digest().ok()?, now).ok()
    }
}

#[must_use]
pub(crate) enum GateResult {
    Passed(GatePass),
    Refused(Refusal),
}

/// An action that has passed the gate and whose intent is recorded. It owns the action, so what runs is what was
/// checked.
#[must_use]
pub(crate) struct GatePass {
    run: String,
    action: Box<Action>,
    project: Option<PathBuf>,
    rights: Box<Rights>,
    tier: Tier,
    awaits_sync: bool,
    /// A command's intent reaches the disk while its sandbox is set up, and before the sandbox is told what to run.
    unsynced: Option<Unsynced>,
    /// The paths in the project that its effects name as changing.
    named: Vec<PathBuf>,
    /// It names what the snapshot takes in outside the project.
    preview: Box<Preview>,
}

/// A held command that has passed the first three layers, and may be tried where all that it writes is thrown away.
#[must_use]
pub(crate) struct PreviewPermit(pub(crate) GatePass);

#[derive(Debug, Serialize, Deserialize)]
pub struct Refusal {
    pub ruling: Ruling,
    pub ticket: Option<Box<Ticket>>,
    /// The id of its receipt. There is none if a team's server could not be reached to record it.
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
        self.note(layer, LayerStatus::Fail, aforge_core::mask_secrets(&objection.reason));
        self.objections.push(objection);
    }

    fn overrule_model_layer(&mut self, objection: Finding) {
        self.results.retain(|result| result.layer != Layer::ModelCapability);
        self.fail(Layer::ModelCapability, objection);
    }
}

impl Gate<'_> {
    pub(crate) fn authorize(
        &self,
        vault: &mut Vault,
        proposal: Proposal,
        now: Timestamp,
    ) -> Result<GateResult, VaultError> {
        let awaits_sync = is_local_read(&proposal);
        let is_command = matches!(proposal.action.operation, Operation::Shell { .. } | Operation::Program { .. });
        let unsynced = vault.unsynced().filter(|_| is_command && proposal.ruling.decision == Decision::Allow);
        let durability = if awaits_sync || unsynced.is_some() { Durability::WithNextWrite } else { Durability::Now };
        match self.cross(vault, durability, &proposal, GateMode::Run, now)? {
            LedgerGateResponse::Recorded { run, tier, claims } => Ok(GateResult::Passed(GatePass {
                awaits_sync,
                unsynced,
                ..GatePass::new(run, &proposal, &claims, tier)
            })),
            LedgerGateResponse::Refused(refusal) => {
                unsynced.iter().try_for_each(Unsynced::sync).map(|()| GateResult::Refused(refusal))
            }
            _ => Err(VaultError::Malformed),
        }
    }

    /// Spends nothing. `None` if a layer other than the fourth objects.
    pub(crate) fn authorize_preview(
        &self,
        vault: &mut Vault,
        proposal: &Proposal,
        now: Timestamp,
    ) -> Result<Option<PreviewPermit>, VaultError> {
        Ok(match self.cross(vault, Durability::Now, proposal, GateMode::Trial, now)? {
            LedgerGateResponse::Recorded { run, tier, claims } => {
                Some(PreviewPermit(GatePass::new(run, proposal, &claims, tier)))
            }
            _ => None,
        })
    }

    /// Whether its plan's approval would let it run, so that nobody needs a preview.
    pub(crate) fn is_covered(
        &self,
        vault: &mut Vault,
        proposal: &Proposal,
        now: Timestamp,
    ) -> Result<bool, VaultError> {
        let crossed = proposal
            .plan
            .as_ref()
            .map(|_| self.cross(vault, Durability::WithNextWrite, proposal, GateMode::Share, now));
        Ok(matches!(crossed.transpose()?, Some(LedgerGateResponse::WouldPass(_))))
    }

    /// The ticket that the fourth layer would look at.
    pub(crate) fn ticket_for(
        &self,
        vault: &Vault,
        proposal: &Proposal,
        now: Timestamp,
    ) -> Result<Option<Ticket>, VaultError> {
        proposal.claims(self.judge.as_ref(), now).map_or(Ok(None), |claims| vault.live_ticket(claims, now))
    }

    /// Refuses, records and opens a ticket as [`Self::authorize`] would. An action that would pass is left as it is, with
    /// its approval unspent, and that is returned.
    pub(crate) fn preflight(
        &self,
        writer: &Writer<'_>,
        proposal: &Proposal,
        now: Timestamp,
    ) -> Result<Result<Option<Ticket>, Refusal>, VaultError> {
        let crossing = self.approach(proposal, GateMode::Screen);
        let crossed = match writer.team {
            Some(team) => team.call("gate", &crossing)?,
            None => self.ledger_gate().cross(writer, &crossing, now)?,
        };
        match crossed {
            LedgerGateResponse::WouldPass(ticket) => Ok(Ok(ticket.map(|ticket| *ticket))),
            LedgerGateResponse::Refused(refusal) => Ok(Err(refusal)),
            _ => Err(VaultError::Malformed),
        }
    }

    fn cross(
        &self,
        vault: &mut Vault,
        durability: Durability,
        proposal: &Proposal,
        aim: GateMode,
        now: Timestamp,
    ) -> Result<LedgerGateResponse, VaultError> {
        let crossing = self.approach(proposal, aim);
        let Some(team) = vault.team() else {
            return vault.write(durability, |writer| self.ledger_gate().cross(writer, &crossing, now));
        };
        match team.call("gate", &crossing)? {
            // The server is believed about the ledger, and not about what this machine can see for itself.
            LedgerGateResponse::Recorded { claims, tier, .. }
                if proposal.claims(self.judge.as_ref(), Timestamp::MIN) != Some(&claims)
                    || tier != crossing.tier_for(&claims)
                    || crossing.inspection.objections.iter().any(cards::is_final) =>
            {
                Err(VaultError::Team("it let through what the judge did not grant".to_owned()))
            }
            crossed => Ok(crossed),
        }
    }

    fn ledger_gate(&self) -> LedgerGate<'_> {
        LedgerGate { judge: self.judge, models: self.models, ticket_lifetime: self.ticket_lifetime }
    }

    /// The first two layers, which need this machine's files and no ledger.
    fn approach<'p>(&self, proposal: &'p Proposal, aim: GateMode) -> LedgerGateRequest<'p> {
        let mut inspection = LayerResults::default();
        if aim != GateMode::Share {
            // The gate looks for itself, so that a wrong or stale ruling cannot let a catastrophe through.
            let effects = aforge_inspect::inspect(&proposal.action, self.host_env, self.tools);
            self.catastrophe_layer(&proposal.action, &effects, &mut inspection);
            self.model_layer(&proposal.action, &effects, &mut inspection);
        }
        let project = self.host_env.project.as_ref().map(|project| project.root.clone());
        LedgerGateRequest { proposal: Cow::Borrowed(proposal), aim, inspection, project, tier: self.tier }
    }

    fn catastrophe_layer(&self, action: &Action, effects: &[Effect], inspection: &mut LayerResults) {
        let catastrophe = effects.iter().find_map(|effect| {
            Some(Finding::new(
                Verdict::Void,
                RuleId::GateCatastrophe,
                format!("`{}` {}", effect.part, effect.catastrophe?.consequence()),
            ))
        });
        match catastrophe.or_else(|| halt_objection(action, self.halt)) {
            Some(objection) => inspection.fail(Layer::Catastrophe, objection),
            None => {
                inspection.note(Layer::Catastrophe, LayerStatus::Pass, format!("none among {} effects", effects.len()))
            }
        }
    }

    fn model_layer(&self, action: &Action, effects: &[Effect], inspection: &mut LayerResults) {
        let objection = cards::objection(action, effects, self.models);
        inspection.model_needs_person = objection.is_some();
        match (objection, &action.actor.model) {
            (Some(objection), _) => inspection.fail(Layer::ModelCapability, objection),
            (None, Some(model)) => {
                let evidence = format!("{model} has the {} capability", Capability::needed_for(effects));
                inspection.note(Layer::ModelCapability, LayerStatus::Pass, evidence);
            }
            (None, None) => {
                inspection.note(Layer::ModelCapability, LayerStatus::NotApplicable, "the caller named no model")
            }
        }
    }
}

/// A read from a server on this machine has no effect until its result is given out, so its intent can be synced meanwhile.
fn is_local_read(Proposal { action, ruling, .. }: &Proposal) -> bool {
    let only_reads = |effect: &Effect| {
        matches!(effect.kind, EffectKind::Invoke | EffectKind::Read | EffectKind::Fetch) && !effect.web
    };
    matches!(&action.operation, Operation::Call(call) if call.callee.reach <= Reach::Machine && !call.hints.open_world)
        && ruling.verdict == Verdict::Seal
        && ruling.effects.iter().all(only_reads)
}

/// What the gate would add to the judge's ruling, for a caller that only asks.
pub(crate) fn standing_objections(action: &Action, effects: &[Effect], models: &Cards, halt: &Halt) -> Vec<Finding> {
    halt_objection(action, halt).into_iter().chain(cards::objection(action, effects, models)).collect()
}

/// Undoing is what a person does after halting, so it stays possible.
fn halt_objection(action: &Action, halt: &Halt) -> Option<Finding> {
    (halt.is_on() && !matches!(action.operation, Operation::Undo { .. })).then(|| {
        Finding::new(
            Verdict::Hold,
            RuleId::GateHalt,
            "aforge is halted, and nothing runs until a person runs `aforge resume`",
        )
    })
}

impl GatePass {
    fn new(run: String, proposal: &Proposal, claims: &Claims, tier: Tier) -> Self {
        let (action, preview) = (proposal.action.clone().into(), proposal.preview.clone().into());
        let (project, rights) = (claims.project.clone(), claims.rights.clone().into());
        let changing = proposal.ruling.effects.iter().filter(|it| it.kind.changes_files() && it.place.is_in_project());
        let paths = changing.map(|effect| PathBuf::from(effect.known_folder().unwrap_or(&effect.target)));
        let named = paths.filter(|path| Some(path) != project.as_ref()).collect();
        Self { run, action, project, rights, tier, awaits_sync: false, unsynced: None, named, preview }
    }

    /// The id of the intent receipt, which names the run.
    pub(crate) fn run(&self) -> &str {
        &self.run
    }

    /// Whether the vault must be synced before the result is given out. Any other intent is on the disk before it has an effect.
    pub(crate) fn awaits_sync(&self) -> bool {
        self.awaits_sync
    }

    pub(crate) fn needs_snapshot(&self) -> bool {
        self.rights.write_project || !self.preview.outside.is_empty()
    }

    pub(crate) fn unsynced(&self) -> Option<&Unsynced> {
        self.unsynced.as_ref()
    }

    pub(crate) fn named(&self) -> &[PathBuf] {
        &self.named
    }

    pub(crate) fn preview(&self) -> &Preview {
        &self.preview
    }

    pub(crate) fn action(&self) -> &Action {
        &self.action
    }

    pub(crate) fn project(&self) -> Option<&PathBuf> {
        self.project.as_ref()
    }

    pub(crate) fn rights(&self) -> &Rights {
        &self.rights
    }

    pub(crate) fn tier(&self) -> Tier {
        self.tier
    }
}

#[cfg(test)]
mod tests;
