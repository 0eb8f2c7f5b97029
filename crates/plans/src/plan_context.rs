//! A plan in one folder and for one caller: the actions that its steps are, and the rulings on them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use aforge_core::{Decision, Digest, EffectKind, Finding, Operation, Reversibility, RuleId, Verdict, mask_secrets};
use aforge_engine::{Engine, Evaluation, Principal, ProjectContext, Request};
use aforge_vault::new_id;
use serde::Serialize;
use serde_json::Value;

use crate::manifest::{Part, Step};
use crate::{Host, Plan, PlanError, StepState};

pub(crate) struct PlanContext {
    pub engine: Engine,
    pub host: Box<dyn Host>,
    pub plan: Plan,
    pub id: String,
    pub folder: PathBuf,
}

/// Earlier steps' outputs, by variable. One has no value until its step has run.
pub(crate) type Inputs = BTreeMap<String, Option<String>>;

/// The ruling on one command of a step.
#[derive(Serialize)]
pub struct Judged {
    pub step: String,
    pub part: Part,
    pub command: String,
    pub decision: Decision,
    pub verdict: Verdict,
    pub reason: String,
    pub rights: String,
    pub needs_lease: bool,
    pub is_irreversible: bool,
    #[serde(skip)]
    pub(crate) place: usize,
    #[serde(skip)]
    pub(crate) lease: Digest,
    #[serde(skip)]
    pub(crate) findings: Vec<Finding>,
    #[serde(skip)]
    reversibility: Reversibility,
}

/// Runs and records nothing.
pub fn check(engine: &Engine, host: Box<dyn Host>, plan: Plan, folder: &Path) -> Result<Vec<Judged>, PlanError> {
    PlanContext { engine: engine.clone(), host, plan, id: new_plan_id()?, folder: folder.to_owned() }
        .judge(&[], |_, _| true)
}

/// Returns the share of a plan's changes that undo or a rollback covers, or `None` if it changes nothing.
pub fn reversibility_of(steps: &[Judged]) -> Option<f64> {
    let changes = steps.iter().map(|step| step.reversibility.changes).sum();
    let covered = steps.iter().map(|step| step.reversibility.covered).sum();
    (changes > 0).then(|| Reversibility { changes, covered }.score())
}

pub(crate) fn new_plan_id() -> Result<String, PlanError> {
    Ok(format!("plan-{}", new_id()?))
}

impl Judged {
    pub fn title(&self) -> String {
        if self.part == Part::Run { self.step.clone() } else { format!("{} ({})", self.step, self.part) }
    }

    /// Returns the findings that hold or deny the step, each with the step's name.
    ///
    /// They keep their rules, so that a step which needs two approvers makes its plan need them.
    pub fn objections(&self) -> impl Iterator<Item = Finding> {
        let decides =
            |finding: &&Finding| self.decision != Decision::Allow && finding.verdict.decision() == self.decision;
        self.findings.iter().filter(decides).map(|finding| Finding {
            instead: finding.instead.clone(),
            ..Finding::new(finding.verdict, finding.rule.clone(), format!("step {}: {}", self.title(), finding.reason))
        })
    }

    fn of(step: &Step, part: Part, evaluation: &Evaluation) -> Result<Self, PlanError> {
        let ruling = evaluation.ruling();
        let rights = &evaluation.judgement.rights;
        let is_held = ruling.decision != Decision::Allow && !evaluation.judgement.is_policy_unavailable();
        let is_outward =
            ruling.effects.iter().any(|effect| effect.kind.is_outward() && effect.kind != EffectKind::Fetch);
        let is_command = part != Part::Run || step.run.is_some();
        let escapes_snapshot =
            (rights.uncontained && is_command) || !(rights.write.is_empty() && rights.replace.is_empty());
        let is_declared = part == Part::Run && (step.irreversible || step.agent.is_some() || step.on.is_some());
        let mut reversibility = ruling.reversibility.filter(|_| part != Part::Rollback).unwrap_or_default();
        if part == Part::Run && step.rollback.is_some() {
            reversibility.covered = reversibility.changes;
        } else if is_declared {
            reversibility = Reversibility { changes: reversibility.changes.max(1), covered: 0 };
        }
        Ok(Self {
            step: step.name.clone(),
            part,
            command: mask_secrets(&evaluation.action.operation.command_line()),
            decision: ruling.decision,
            verdict: ruling.verdict,
            reason: mask_secrets(&ruling.reason),
            rights: if step.agent.is_some() && part == Part::Run {
                "each of its calls is judged by itself".to_owned()
            } else if step.on.is_some() {
                "it is judged again on its worker".to_owned()
            } else {
                rights.to_string()
            },
            needs_lease: step.lease && part == Part::Run,
            is_irreversible: is_declared || is_outward || escapes_snapshot || is_held,
            place: step.place,
            lease: evaluation.lease()?,
            findings: ruling.findings.clone(),
            reversibility,
        })
    }
}

impl PlanContext {
    pub(crate) fn context(&self) -> Result<ProjectContext, PlanError> {
        Ok(self.engine.context(&self.folder)?)
    }

    /// A rollback's changes are kept apart, since they are not to be restored.
    pub(crate) fn session(&self, part: Part) -> String {
        if part == Part::Rollback { format!("rollback-{}", self.id) } else { self.id.clone() }
    }

    /// Makes a request in the plan's own session.
    pub(crate) fn request(&self, context: &ProjectContext, operation: Operation) -> Result<Request, PlanError> {
        let principal = Principal { session: Some(self.id.clone()), ..self.host.principal()? };
        Ok(Request::new(principal, context, operation))
    }

    pub(crate) fn inputs(&self, step: &Step, part: Part, states: &[StepState]) -> Inputs {
        let output = |place: usize| {
            let state = states.get(place)?;
            state
                .output
                .clone()
                .or((state.is_optional && state.stage == crate::Stage::Failed && state.ran.is_none()).then(String::new))
        };
        let text = step.text(part).unwrap_or_default();
        let outputs = self.plan.outputs_in(&text).map(|(name, place)| (name.to_owned(), output(place)));
        outputs.chain([("PLAN_ID".to_owned(), Some(self.id.clone()))]).collect()
    }

    /// Makes the request for one command of a step, or for starting a step's agent.
    pub(crate) fn request_for(
        &self,
        context: &ProjectContext,
        step: &Step,
        part: Part,
        inputs: Inputs,
    ) -> Result<Request, PlanError> {
        let text = step.text(part).unwrap_or_default();
        if part == Part::Run && step.agent.is_some() {
            let profile = step.profile.map(|profile| format!(" ({profile})")).unwrap_or_default();
            let digest = Digest::of_bytes(text.as_bytes());
            let operation = Operation::Plan { text: format!("agent{profile}: {text}"), digest, covers: Vec::new() };
            let mut request = self.request(context, operation)?;
            if request.principal().band().is_some() {
                let why = "starts aforge's own agent, which has your models and your memories";
                request.objections.push(Finding::new(Verdict::Hold, RuleId::PlanAgent, why));
            }
            return Ok(request);
        }
        let principal = Principal { session: Some(self.session(part)), ..self.host.principal()? };
        let mut request =
            Request::new(principal, context, Operation::Shell { script: text }).asking(step.asks()).with_inputs(inputs);
        if let Some(label) = step.label() {
            return Ok(self.engine.order_for(context, request, &label, step.time_limit())?);
        }
        if step.lease && part == Part::Run {
            let why = "this step takes a lease, which `aforge approve --for` gives";
            request.objections.push(Finding::new(Verdict::Hold888, RuleId::PlanLease, why));
        }
        Ok(request)
    }

    pub(crate) fn judge(
        &self,
        states: &[StepState],
        is_wanted: impl Fn(&Step, Part) -> bool,
    ) -> Result<Vec<Judged>, PlanError> {
        let (context, mut all) = (self.context()?, Vec::new());
        for step in self.plan.steps() {
            for (part, _) in step.parts().filter(|(part, _)| is_wanted(step, *part)) {
                let inputs = self.inputs(step, part, states);
                let evaluation = match step.tool.as_ref().filter(|_| part == Part::Run) {
                    Some(tool) => self
                        .host
                        .evaluate_tool(tool, &filled(step.tool_arguments(), &inputs))
                        .map_err(|error| PlanError::Invalid(format!("step {} cannot be judged: {error}", step.name)))?,
                    None => self.engine.evaluate(&context, self.request_for(&context, step, part, inputs)?)?,
                };
                all.push(Judged::of(step, part, &evaluation)?);
            }
        }
        Ok(all)
    }
}

/// Puts values in place of `$NAME` and `${NAME}` in each string. A value adds no field, and is not looked into again.
pub(crate) fn filled(arguments: Value, inputs: &Inputs) -> Value {
    let fill = |rest: &str| {
        let (name, after) = match rest.strip_prefix('{') {
            Some(braced) => braced.split_once('}')?,
            None => rest.split_at(rest.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(rest.len())),
        };
        Some(format!("{}{after}", inputs.get(name)?.as_ref()?))
    };
    match arguments {
        Value::String(text) => {
            let mut pieces = text.split('$');
            let first = pieces.next().unwrap_or_default().to_owned();
            pieces.fold(first, |text, rest| text + &fill(rest).unwrap_or_else(|| format!("${rest}"))).into()
        }
        Value::Array(items) => items.into_iter().map(|item| filled(item, inputs)).collect(),
        Value::Object(fields) => fields.into_iter().map(|(name, value)| (name, filled(value, inputs))).collect(),
        other => other,
    }
}
