//! A plan in one folder and for one caller: the actions that its steps are, and the rulings on them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use aforge_core::{Action, Decision, Digest, EffectKind, Evidence, Finding, Operation, Verdict, mask_secrets};
use aforge_engine::{Engine, Evaluation, LEASE_RULE, ProjectContext};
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
}

/// Runs and records nothing.
pub fn check(engine: &Engine, host: Box<dyn Host>, plan: Plan, folder: &Path) -> Result<Vec<Judged>, PlanError> {
    PlanContext { engine: engine.clone(), host, plan, id: new_plan_id()?, folder: folder.to_owned() }
        .judge(&[], |_, _| true)
}

pub(crate) fn new_plan_id() -> Result<String, PlanError> {
    Ok(format!("plan-{}", new_id()?))
}

impl Judged {
    pub fn title(&self) -> String {
        if self.part == Part::Run { self.step.clone() } else { format!("{} ({})", self.step, self.part) }
    }

    fn of(step: &Step, part: Part, Evaluation { command, judgement, lease }: Evaluation) -> Self {
        let is_held = judgement.ruling.decision != Decision::Allow && !judgement.is_policy_unavailable();
        let (ruling, rights) = (judgement.ruling, judgement.rights);
        let is_outward =
            ruling.effects.iter().any(|effect| effect.kind.is_outward() && effect.kind != EffectKind::Fetch);
        let is_command = part != Part::Run || step.run.is_some();
        let escapes_snapshot =
            (rights.uncontained && is_command) || !(rights.write.is_empty() && rights.replace.is_empty());
        let is_declared = part == Part::Run && (step.irreversible || step.agent.is_some() || step.on.is_some());
        Self {
            step: step.name.clone(),
            part,
            command: mask_secrets(&command),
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
            lease,
            findings: ruling.findings,
        }
    }
}

impl PlanContext {
    pub(crate) fn context(&self) -> Result<ProjectContext, PlanError> {
        Ok(self.engine.context_for(&self.folder, &self.host.actor().name)?)
    }

    /// A rollback's changes are kept apart, since they are not to be restored.
    pub(crate) fn session(&self, part: Part) -> String {
        if part == Part::Rollback { format!("rollback-{}", self.id) } else { self.id.clone() }
    }

    pub(crate) fn action(&self, context: &ProjectContext, operation: Operation) -> Action {
        Action { actor: self.host.actor(), session: Some(self.id.clone()), ..context.action(operation) }
    }

    pub(crate) fn evidence(&self, objections: impl IntoIterator<Item = Finding>) -> Result<Evidence, PlanError> {
        let mut evidence = self.host.evidence()?;
        evidence.objections.extend(objections);
        Ok(evidence)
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

    /// The action that a command is, or that starts an agent.
    pub(crate) fn proposal(
        &self,
        context: &ProjectContext,
        (step, part): (&Step, Part),
        inputs: Inputs,
    ) -> Result<(Action, Evidence), PlanError> {
        let text = step.text(part).unwrap_or_default();
        if part == Part::Run && step.agent.is_some() {
            let profile = step.profile.map(|profile| format!(" ({profile})")).unwrap_or_default();
            let (digest, text) = (Digest::of_bytes(text.as_bytes()), format!("agent{profile}: {text}"));
            let why = "starts aforge's own agent, which has your models and your memories";
            let objection = self.host.evidence()?.band.map(|_| Finding::new(Verdict::Hold, "plan.agent", why));
            return Ok((
                self.action(context, Operation::Plan { text, digest, covers: Vec::new() }),
                self.evidence(objection)?,
            ));
        }
        let objection = (step.lease && part == Part::Run).then(|| {
            Finding::new(Verdict::Hold888, LEASE_RULE, "this step takes a lease, which `aforge approve --for` gives")
        });
        let action = self.action(context, Operation::Shell { script: text });
        let action = Action { session: Some(self.session(part)), asks: step.asks(), inputs, ..action };
        Ok(match step.label() {
            Some(label) => self.engine.order_for(context, action, (&label, step.time_limit()), self.evidence(None)?),
            None => (action, self.evidence(objection)?),
        })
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
                    None => {
                        let (action, evidence) = self.proposal(&context, (step, part), inputs)?;
                        self.engine.evaluate(&context, &action, &evidence)?
                    }
                };
                all.push(Judged::of(step, part, evaluation));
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
