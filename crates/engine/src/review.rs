//! Tries a policy on its own examples and on the past, and learns rules from what a person keeps approving.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::{Path, PathBuf};

use aforge_core::{
    Action, Actor, Decision, Effect, EffectKind, Event, Evidence, Operation, Place, Receipt, RecordedRequest, RuleId,
    Ruling,
};
use aforge_judge::Source;
use aforge_vault::VaultError;

use crate::{Engine, EngineError, PERSON, ProjectContext, read_text};

pub struct ExampleResult {
    pub command: String,
    pub expected: String,
    pub found: String,
    pub reason: String,
}

/// A past decision that would now be different.
pub struct Replayed {
    pub receipt: String,
    pub command: String,
    pub then: Decision,
    pub now: Ruling,
}

pub struct Suggestion {
    /// Such as `commands.allow`.
    pub setting: &'static str,
    pub value: String,
    pub approvals: usize,
}

impl Engine {
    /// The policy on the disk as it would be once trusted, with `candidate` laid over it or in place of its namesake.
    pub fn trial_context(&self, cwd: &Path, candidate: Option<&Path>) -> Result<ProjectContext, EngineError> {
        let here = self.context(cwd)?;
        let base = here.project().unwrap_or(&here.cwd).to_owned();
        let source = |path: &Path| {
            Ok::<_, EngineError>(Source {
                text: read_text(path)?,
                path: aforge_inspect::real_path(&std::path::absolute(path).map_err(EngineError::read(path))?),
                base,
                trusted: true,
            })
        };
        let candidate = candidate.map(source).transpose()?;
        self.context_with(here.cwd, |files| {
            files.set_trusted(true);
            files.rules.retain(|source| candidate.as_ref().is_none_or(|candidate| candidate.path != source.path));
            files.rules.extend(candidate);
        })
    }

    /// Decides again each recorded action of the project context's project. Returns how many there were, and those that differ.
    pub fn replay(&self, context: &ProjectContext) -> Result<(usize, Vec<Replayed>), EngineError> {
        let (contained, mut count, mut changed) = (self.sandbox.contains()?, 0, Vec::new());
        self.each_receipt(|Receipt { id, event, .. }| {
            let (Event::Intent { request, .. } | Event::Refusal { request, .. }) = event else { return };
            let judged: Vec<_> =
                request.ruling.findings.iter().filter(|finding| !finding.rule.is_circumstantial()).collect();
            if request.project.as_deref() != context.project()
                || judged.iter().any(|finding| finding.rule == RuleId::PolicyError || finding.rule.is_about_servers())
            {
                return;
            }
            count += 1;
            let then = judged.iter().map(|finding| finding.verdict.decision()).max().unwrap_or(Decision::Allow);
            let (action, effects) = as_it_was(context, &request);
            let now = context.judge(&action, effects, contained, &Evidence::of_local_user()).ruling;
            if now.decision != then {
                changed.push(Replayed { receipt: id, command: request.command, then, now });
            }
        })?;
        Ok((count, changed))
    }

    /// Rules for what was approved at least `least` times in this project, never denied, and is still held.
    pub fn suggest(&self, context: &ProjectContext, least: usize) -> Result<Vec<Suggestion>, EngineError> {
        let (mut rules_of_ticket, mut approvals, mut denied) = (HashMap::new(), BTreeMap::new(), HashSet::new());
        let contained = self.sandbox.contains()?;
        self.each_receipt(|receipt| match receipt.event {
            Event::Refusal { request, ticket: Some(ticket), .. } if request.project.as_deref() == context.project() => {
                rules_of_ticket.entry(ticket).or_insert_with(|| {
                    let (action, effects) = as_it_was(context, &request);
                    narrowest_rules(&context.judge(&action, effects, contained, &Evidence::of_local_user()).ruling)
                });
            }
            Event::Approve { ticket, .. } => {
                rules_of_ticket
                    .get(&ticket)
                    .into_iter()
                    .flatten()
                    .for_each(|rule| *approvals.entry(rule.clone()).or_insert(0) += 1);
            }
            Event::Deny { ticket, .. } => denied.extend(rules_of_ticket.get(&ticket).into_iter().flatten().cloned()),
            _ => {}
        })?;
        let earned = approvals.into_iter().filter(|(rule, approvals)| *approvals >= least && !denied.contains(rule));
        Ok(earned.map(|((setting, value), approvals)| Suggestion { setting, value, approvals }).collect())
    }

    fn each_receipt(&self, mut visit: impl FnMut(Receipt)) -> Result<(), EngineError> {
        Ok(self
            .vault()?
            .each_entry(0, |entry| serde_json::from_slice(entry).map(&mut visit).map_err(VaultError::from))?)
    }
}

impl ProjectContext {
    /// Runs the examples in the settings, which name a decision, and those in the user's tool files, which name effects.
    pub fn try_examples(&self) -> Vec<ExampleResult> {
        let ruling_on = |command: &str| {
            let action = self.action(Operation::Shell { script: command.to_owned() }, Actor::named(PERSON));
            self.judge(&action, self.inspect(&action), true, &Evidence::of_local_user()).ruling
        };
        let decisions = self.policy.settings.examples.iter().map(|example| {
            let ruling = ruling_on(&example.command);
            ExampleResult {
                command: example.command.clone(),
                expected: example.expect.to_string(),
                found: ruling.decision.to_string(),
                reason: ruling.reason,
            }
        });
        let effects = self.tools.added_examples().map(|(command, expected)| {
            let (ruling, mut kinds) = (ruling_on(command), expected.split_whitespace().collect::<Vec<_>>());
            kinds.sort_unstable();
            ExampleResult {
                command: command.clone(),
                expected: kinds.join(" "),
                found: aforge_inspect::summary(&ruling.effects),
                reason: ruling.reason,
            }
        });
        decisions.chain(effects).collect()
    }
}

/// The recorded effects, since the files have changed since. Receipts do not keep each effect's command, so that is
/// taken from a fresh look.
fn as_it_was(context: &ProjectContext, request: &RecordedRequest) -> (Action, Vec<Effect>) {
    let operation = Operation::Shell { script: request.command.clone() };
    let action = Action { cwd: request.cwd.clone(), ..context.action(operation, request.actor.clone()) };
    let (fresh, mut effects) = (context.inspect(&action), request.ruling.effects.clone());
    for effect in &mut effects {
        let same_cause =
            || fresh.iter().filter(|other| (&other.part, &other.program) == (&effect.part, &effect.program));
        let same = same_cause()
            .find(|other| (other.kind, &other.target) == (effect.kind, &effect.target))
            .or(same_cause().next());
        effect.caller = same.and_then(|other| other.caller.clone());
    }
    (action, effects)
}

/// For each held effect, the exact command that causes it, or else the one path or host.
fn narrowest_rules(ruling: &Ruling) -> HashSet<(&'static str, String)> {
    // What the user's own policy holds, no other setting lifts.
    let held = ruling
        .findings
        .iter()
        .filter(|finding| finding.verdict.decision() == Decision::Hold && !finding.rule.to_string().contains('.'));
    let effects = held.filter_map(|finding| {
        ruling
            .effects
            .iter()
            .find(|effect| finding.effect == Some(effect.to_string()) && finding.part.as_ref() == Some(&effect.part))
    });
    let rule_for = |effect: &Effect| match (effect.callers().last(), effect.kind) {
        (Some(words), _) if words.iter().any(|word| word.is_empty() || word.contains(char::is_whitespace)) => None,
        (Some(words), _) => Some(("commands.allow", words.join(" "))),
        (None, EffectKind::Send | EffectKind::Connect) => Some(("network.hosts", effect.target.clone())),
        (None, kind) => {
            (kind.changes_files() && effect.place == Place::Outside && PathBuf::from(&effect.target).is_absolute())
                .then(|| ("paths.writable", effect.target.clone()))
        }
    };
    effects
        .filter_map(rule_for)
        .filter(|(_, value)| !value.contains(['*', '…']) && !value.contains("[masked]"))
        .collect()
}
