//! The four layers between a ruling and a run: catastrophe, model capability, the judge's grant, approval.
//!
//! All four always run, and every result goes into the receipt. The grant and the ticket are spent in the same
//! transaction that stores the intent, so an action is either recorded and cleared once, or not at all.

mod approval;
mod cards;

use std::path::PathBuf;

use aforge_core::{
    Action, Capability, Claims, Decision, Effect, EffectKind, Event, Finding, Grant, Layer, LayerResult, LayerStatus,
    Operation, Preview, Reach, Request, Rights, Ruling, Tier, Verdict,
};
use aforge_inspect::{Catalog, Site};
use aforge_vault::{Durability, Share, Ticket, TicketStatus, Vault, VaultError, Writer};
use ed25519_dalek::VerifyingKey;
use jiff::{SignedDuration, Timestamp};

pub use self::approval::LEASE_RULE;
use self::approval::{approval_layer, standing_ticket};
use self::cards::Cards;
pub use self::cards::{DEGRADED_RULE, RATE_RULE};
use crate::Halt;

pub struct Gate<'a> {
    pub judge: VerifyingKey,
    pub site: &'a Site,
    pub tools: &'a Catalog,
    pub models: &'a Cards,
    pub halt: &'a Halt,
    pub tier: Tier,
    pub ticket_lifetime: SignedDuration,
}

pub struct Proposal {
    pub action: Action,
    /// Kept for the record. The gate believes only the grant.
    pub ruling: Ruling,
    pub grant: Option<Grant>,
    /// As things now stand. It goes on a new ticket, and an older ticket counts only if its own agrees.
    pub preview: Preview,
    /// For a step, the run that began its plan.
    pub plan: Option<String>,
}

#[must_use]
pub enum Passage {
    Cleared(Cleared),
    Refused(Refusal),
}

/// An action that has passed the gate and whose intent is recorded. It owns the action, so what runs is what was
/// checked.
#[must_use]
pub struct Cleared {
    run: String,
    action: Box<Action>,
    project: Option<PathBuf>,
    rights: Box<Rights>,
    tier: Tier,
    awaits_sync: bool,
    /// It names what the snapshot takes in outside the project.
    preview: Box<Preview>,
}

/// A held command that has passed the first three layers, and may be tried where all that it writes is thrown away.
#[must_use]
pub struct Trial(pub(crate) Cleared);

#[derive(Debug)]
pub struct Refusal {
    pub ruling: Ruling,
    pub ticket: Option<Box<Ticket>>,
    pub receipt: String,
}

/// What all four layers have passed.
struct Admitted<'a> {
    claims: &'a Claims,
    grant: &'a Grant,
    request: Request,
    gate: Vec<LayerResult>,
    ticket: Option<Ticket>,
    share: Option<Share>,
}

/// The layers' results so far, and the findings of those that failed.
#[derive(Default)]
struct Inspection {
    results: Vec<LayerResult>,
    objections: Vec<Finding>,
}

impl Inspection {
    fn note(&mut self, layer: Layer, status: LayerStatus, evidence: impl Into<String>) {
        self.results.push(LayerResult { layer, status, evidence: evidence.into() });
    }

    fn fail(&mut self, layer: Layer, objection: Finding) {
        self.note(layer, LayerStatus::Fail, aforge_core::mask_secrets(&objection.reason));
        self.objections.push(objection);
    }
}

impl Gate<'_> {
    pub fn clear(&self, vault: &mut Vault, proposal: Proposal, now: Timestamp) -> Result<Passage, VaultError> {
        let (looked, awaits_sync) = (self.look(&proposal), is_local_read(&proposal));
        vault
            .write(if awaits_sync { Durability::WithNextWrite } else { Durability::Now }, |writer| {
                self.pass(writer, &proposal, looked, now, |admitted| {
                    let Admitted { claims, grant, request, gate, ticket, share } = admitted;
                    writer.spend(&claims.nonce, claims.expires, now)?;
                    ticket.iter().try_for_each(|ticket| writer.use_approval(ticket))?;
                    share.iter().try_for_each(|share| writer.spend_share(share, now))?;
                    if let Some((model, _)) = cards::rate_limit(&proposal.action, self.models) {
                        writer.count_model_call(model, now)?;
                    }
                    let operation = &proposal.action.operation;
                    let is_sandboxed_server =
                        matches!(operation, Operation::Call(call) if !call.callee.folders.is_empty());
                    let tier = if claims.rights.uncontained || (operation.is_delegated() && !is_sandboxed_server) {
                        Tier::Uncontained
                    } else {
                        self.tier
                    };
                    let (grant, ticket) = (Box::new(grant.clone()), ticket.map(|ticket| ticket.id));
                    let plan = share.map(|share| share.plan);
                    let run = writer.append(Event::Intent { request, gate, grant, tier, ticket, plan })?.id;
                    Ok(Cleared { awaits_sync, ..Cleared::new(run, &proposal, claims, tier) })
                })
            })
            .map(|passage| passage.map_or_else(Passage::Refused, Passage::Cleared))
    }

    /// Spends nothing. `None` if a layer other than the fourth objects.
    pub fn clear_trial(
        &self,
        vault: &mut Vault,
        proposal: &Proposal,
        now: Timestamp,
    ) -> Result<Option<Trial>, VaultError> {
        let (mut inspection, ..) = self.look(proposal);
        vault.write(Durability::Now, |writer| {
            let claims = self.grant_layer(writer, proposal, now, &mut inspection)?;
            let Some(claims) = claims.filter(|_| inspection.objections.is_empty()) else { return Ok(None) };
            inspection.note(Layer::Approval, LayerStatus::NotApplicable, "all that it writes is thrown away");
            let request = Request::new(&proposal.action, claims.project.clone(), &proposal.ruling)?;
            let run = writer.append(Event::Trial { request, gate: inspection.results })?.id;
            Ok(Some(Trial(Cleared::new(run, proposal, claims, Tier::Bubblewrap))))
        })
    }

    /// The ticket that the fourth layer would look at.
    pub fn ticket_for(&self, vault: &Vault, proposal: &Proposal, now: Timestamp) -> Result<Option<Ticket>, VaultError> {
        let digest = proposal.action.digest()?;
        let claims = proposal.grant.as_ref().and_then(|grant| grant.verify(&self.judge, &digest, now).ok());
        claims.map_or(Ok(None), |claims| vault.live_ticket(claims, now))
    }

    /// Refuses, records and opens a ticket as [`Self::clear`] would. An action that would pass is left as it is, with
    /// its approval unspent, and that is returned.
    pub fn screen(
        &self,
        writer: &Writer<'_>,
        proposal: &Proposal,
        now: Timestamp,
    ) -> Result<Result<Option<Ticket>, Refusal>, VaultError> {
        self.pass(writer, proposal, self.look(proposal), now, |admitted| Ok(admitted.ticket))
    }

    /// The first two layers. Also says whether one stopped the action, and whether the second needs a person.
    fn look(&self, proposal: &Proposal) -> (Inspection, bool, bool) {
        let mut inspection = Inspection::default();
        // The gate looks for itself, so that a wrong or stale ruling cannot let a catastrophe through.
        let effects = aforge_inspect::inspect(&proposal.action, self.site, self.tools);
        self.catastrophe_layer(&proposal.action, &effects, &mut inspection);
        let model_needs_person = self.model_layer(&proposal.action, &effects, &mut inspection);
        let is_stopped = inspection.objections.iter().any(cards::is_final);
        (inspection, is_stopped, model_needs_person)
    }

    fn pass<T>(
        &self,
        writer: &Writer<'_>,
        proposal: &Proposal,
        (mut inspection, mut is_stopped, model_needs_person): (Inspection, bool, bool),
        now: Timestamp,
        admit: impl FnOnce(Admitted<'_>) -> Result<T, VaultError>,
    ) -> Result<Result<T, Refusal>, VaultError> {
        if let Some(objection) = cards::rate_objection(writer, &proposal.action, self.models, now)? {
            inspection.results.retain(|result| result.layer != Layer::ModelCapability);
            inspection.fail(Layer::ModelCapability, objection);
            is_stopped = true;
        }
        let claims = self.grant_layer(writer, proposal, now, &mut inspection)?.filter(|_| !is_stopped);
        let needs_person =
            claims.is_some_and(|claims| model_needs_person || claims.verdict.decision() == Decision::Hold);
        let asked = claims.filter(|_| needs_person);
        let share = asked.map(|claims| self.share_for(writer, proposal, claims, now)).transpose()?.flatten();
        let asked = asked.filter(|_| share.is_none());
        let ticket = asked.map(|claims| standing_ticket(writer, claims, proposal, now, &mut inspection));
        let ticket = ticket.transpose()?.flatten();
        let passes = approval_layer(claims.is_some(), needs_person, (ticket.as_ref(), share.as_ref()), &mut inspection);
        if let Some(denied) = ticket.as_ref().filter(|ticket| ticket.status == TicketStatus::Denied) {
            writer.close_ticket(denied)?;
        }

        // The judge's own refusal explains itself better than the gate's echo of it.
        let judge_refused = proposal.grant.is_none() && proposal.ruling.decision != Decision::Allow;
        let objections = inspection.objections.into_iter().filter(|_| !judge_refused);
        let ruling = objections.fold(proposal.ruling.clone(), Ruling::with);
        let project = self.site.project.as_ref().map(|project| project.root.clone());
        let (request, gate) = (Request::new(&proposal.action, project, &ruling)?, inspection.results);
        if let (true, Some(claims), Some(grant)) = (passes, claims, &proposal.grant) {
            return admit(Admitted { claims, grant, request, gate, ticket, share }).map(Ok);
        }
        let ticket = match (ticket, claims) {
            (None, Some(claims)) => {
                let lifetime = (now, now.saturating_add(self.ticket_lifetime).unwrap_or(now));
                Some(writer.open_ticket(claims, (request.clone(), proposal.preview.clone()), lifetime)?)
            }
            (ticket, _) => ticket,
        };
        let receipt = writer
            .append(Event::Refusal { request, gate, ticket: ticket.as_ref().map(|ticket| ticket.id.clone()) })?
            .id;
        Ok(Err(Refusal { ruling, ticket: ticket.map(Box::new), receipt }))
    }

    fn catastrophe_layer(&self, action: &Action, effects: &[Effect], inspection: &mut Inspection) {
        let catastrophe = effects.iter().find_map(|effect| {
            Some(Finding::new(
                Verdict::Void,
                "gate.catastrophe",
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

    /// Says whether the model reaches further than it may without a person.
    fn model_layer(&self, action: &Action, effects: &[Effect], inspection: &mut Inspection) -> bool {
        let objection = cards::objection(action, effects, self.models);
        let needs_person = objection.is_some();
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
        needs_person
    }

    fn grant_layer<'p>(
        &self,
        writer: &Writer<'_>,
        proposal: &'p Proposal,
        now: Timestamp,
        inspection: &mut Inspection,
    ) -> Result<Option<&'p Claims>, VaultError> {
        let digest = proposal.action.digest()?;
        let project = self.site.project.as_ref().map(|project| &project.root);
        let problem = match proposal.grant.as_ref().map(|grant| grant.verify(&self.judge, &digest, now)) {
            None => "the judge gave no grant".to_owned(),
            Some(Err(error)) => error.to_string(),
            Some(Ok(claims)) if claims.verdict == Verdict::Void => "the grant carries a denial".to_owned(),
            Some(Ok(claims)) if writer.is_spent(&claims.nonce)? => {
                "the grant has already been used; propose the action again".to_owned()
            }
            Some(Ok(claims)) if claims.project.as_ref() != project => {
                "the grant is for another project; propose the action again".to_owned()
            }
            Some(Ok(claims))
                if self.tier == Tier::Uncontained
                    && !claims.rights.uncontained
                    && !proposal.action.operation.is_delegated() =>
            {
                "the grant counts on a sandbox, and there is none; run `aforge doctor`".to_owned()
            }
            Some(Ok(claims)) => {
                inspection.note(
                    Layer::Grant,
                    LayerStatus::Pass,
                    format!("signed {} for this action, and unspent", claims.verdict),
                );
                return Ok(Some(claims));
            }
        };
        inspection.fail(Layer::Grant, Finding::new(Verdict::Void, "gate.grant", problem));
        Ok(None)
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
pub fn standing_objections(action: &Action, effects: &[Effect], models: &Cards, halt: &Halt) -> Vec<Finding> {
    halt_objection(action, halt).into_iter().chain(cards::objection(action, effects, models)).collect()
}

/// Undoing is what a person does after halting, so it stays possible.
fn halt_objection(action: &Action, halt: &Halt) -> Option<Finding> {
    (halt.is_on() && !matches!(action.operation, Operation::Undo { .. })).then(|| {
        Finding::new(
            Verdict::Hold,
            "gate.halt",
            "aforge is halted, and nothing runs until a person runs `aforge resume`",
        )
    })
}

impl Cleared {
    fn new(run: String, proposal: &Proposal, claims: &Claims, tier: Tier) -> Self {
        let (action, preview) = (proposal.action.clone().into(), proposal.preview.clone().into());
        let (project, rights) = (claims.project.clone(), claims.rights.clone().into());
        Self { run, action, project, rights, tier, awaits_sync: false, preview }
    }

    /// The id of the intent receipt, which names the run.
    pub fn run(&self) -> &str {
        &self.run
    }

    /// Whether the vault must be synced before the result is given out. Every other intent is on the disk already.
    pub fn awaits_sync(&self) -> bool {
        self.awaits_sync
    }

    pub fn needs_snapshot(&self) -> bool {
        self.rights.write_project || !self.preview.outside.is_empty()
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
