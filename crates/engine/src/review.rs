//! Tries a policy on its own examples and on the past, and learns rules from what a person keeps approving.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;

use aforge_core::{
    Action, Actor, Decision, Effect, EffectKind, Event, Evidence, Operation, Place, Receipt, RecordedRequest, RuleId,
    Ruling,
};
use aforge_judge::Source;
use aforge_vault::VaultError;

use crate::{Engine, EngineError, PERSON, ProjectContext, read_text};

/// The result of trying one example from the settings or from a tool file.
pub struct ExampleResult {
    /// The example's command.
    pub command: String,
    /// The decision or the effects that the example expects.
    pub expected: String,
    /// The decision or the effects that the policy gives.
    pub found: String,
    /// The reason in the judge's ruling.
    pub reason: String,
}

/// A past decision that would now be different.
pub struct Replayed {
    /// The id of the receipt that records the decision.
    pub receipt: String,
    /// The command that was judged.
    pub command: String,
    /// The decision at the time.
    pub then: Decision,
    /// The ruling that the policy gives now.
    pub now: Ruling,
}

/// A setting that would allow something that the person keeps approving.
pub struct Suggestion {
    /// The name of the setting, such as `commands.allow`.
    pub setting: &'static str,
    /// The value to add to the setting.
    pub value: String,
    /// The number of times that the person approved what the setting allows.
    pub approvals: usize,
}

impl Engine {
    /// Returns a context with the policy on the disk as it would be once trusted. The file `candidate` is added to that
    /// policy, or replaces the file at the same path.
    pub fn trial_context(&self, cwd: &Path, candidate: Option<&Path>) -> Result<ProjectContext, EngineError> {
        let here = self.context(cwd)?;
        let mut added = None;
        if let Some(path) = candidate {
            let text = read_text(path)?;
            let absolute = std::path::absolute(path).map_err(EngineError::read(path))?;
            let base = here.project().unwrap_or(&here.cwd).to_owned();
            added = Some(Source { text, path: aforge_inspect::real_path(&absolute), base, trusted: true });
        }
        self.context_with(here.cwd, |files| {
            files.set_trusted(true);
            if let Some(added) = added {
                files.rules.retain(|source| source.path != added.path);
                files.rules.push(added);
            }
        })
    }

    /// Judges again each recorded action of the context's project. Returns how many there were, and those that differ.
    pub fn replay(&self, context: &ProjectContext) -> Result<(usize, Vec<Replayed>), EngineError> {
        let contained = self.sandbox.contains()?;
        let mut count = 0;
        let mut changed = Vec::new();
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
            let (action, effects) = recorded_action(context, &request);
            let now = context.judge(&action, effects, contained, &Evidence::of_local_user()).ruling;
            if now.decision != then {
                changed.push(Replayed { receipt: id, command: request.command, then, now });
            }
        })?;
        Ok((count, changed))
    }

    /// Returns the past actions that trusting the project's files would treat more leniently than the policy in force does,
    /// each with its decision under that policy.
    pub fn loosened_by_trust(&self, in_force: &ProjectContext) -> Result<Vec<Replayed>, EngineError> {
        let trusted = self.trial_context(&in_force.cwd, None)?;
        let contained = self.sandbox.contains()?;
        let (mut loosened, mut seen) = (Vec::new(), HashSet::new());
        self.each_receipt(|Receipt { id, event, .. }| {
            let (Event::Intent { request, .. } | Event::Refusal { request, .. } | Event::Decision { request, .. }) =
                event
            else {
                return;
            };
            let was_stopped = request.ruling.decision != Decision::Allow;
            if !was_stopped || request.project.as_deref() != in_force.project() || !seen.insert(request.command.clone())
            {
                return;
            }
            let (action, effects) = recorded_action(&trusted, &request);
            let [then, now] = [in_force, &trusted]
                .map(|context| context.judge(&action, effects.clone(), contained, &Evidence::of_local_user()).ruling);
            if now.decision < then.decision {
                loosened.push(Replayed { receipt: id, command: request.command, then: then.decision, now });
            }
        })?;
        Ok(loosened)
    }

    /// Suggests rules for what was approved at least `least` times in this project, never denied, and is still held.
    pub fn suggest(&self, context: &ProjectContext, least: usize) -> Result<Vec<Suggestion>, EngineError> {
        let mut rules_of_ticket = HashMap::new();
        let mut approvals = BTreeMap::new();
        let mut denied = HashSet::new();
        let contained = self.sandbox.contains()?;
        self.each_receipt(|receipt| match receipt.event {
            Event::Refusal { request, ticket: Some(ticket), .. } if request.project.as_deref() == context.project() => {
                rules_of_ticket.entry(ticket).or_insert_with(|| {
                    let (action, effects) = recorded_action(context, &request);
                    narrowest_rules(&context.judge(&action, effects, contained, &Evidence::of_local_user()).ruling)
                });
            }
            Event::Approve { ticket, .. } => {
                let Some(rules) = rules_of_ticket.get(&ticket) else { return };
                for rule in rules {
                    *approvals.entry(rule.clone()).or_insert(0) += 1;
                }
            }
            Event::Deny { ticket, .. } => {
                let Some(rules) = rules_of_ticket.get(&ticket) else { return };
                denied.extend(rules.iter().cloned());
            }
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
            let ruling = ruling_on(command);
            let mut kinds: Vec<_> = expected.split_whitespace().collect();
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

/// Rebuilds a recorded action with its recorded effects, because the files may have changed since. Receipts do not keep
/// each effect's command, so that is taken from a fresh inspection.
fn recorded_action(context: &ProjectContext, request: &RecordedRequest) -> (Action, Vec<Effect>) {
    let operation = Operation::Shell { script: request.command.clone() };
    let action = Action { cwd: request.cwd.clone(), ..context.action(operation, request.actor.clone()) };
    let fresh = context.inspect(&action);
    let mut effects = request.ruling.effects.clone();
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

/// Returns the narrowest setting and value that would allow each held effect.
fn narrowest_rules(ruling: &Ruling) -> HashSet<(&'static str, String)> {
    let mut rules = HashSet::new();
    for finding in &ruling.findings {
        // What the user's own policy holds, no other setting lifts.
        if finding.verdict.decision() != Decision::Hold || finding.rule.to_string().contains('.') {
            continue;
        }
        let is_held = |effect: &&Effect| {
            finding.effect == Some(effect.to_string()) && finding.part.as_ref() == Some(&effect.part)
        };
        let Some(effect) = ruling.effects.iter().find(is_held) else { continue };
        let Some((setting, value)) = rule_allowing(effect) else { continue };
        if !value.contains(['*', '…']) && !value.contains("[masked]") {
            rules.insert((setting, value));
        }
    }
    rules
}

/// Returns the setting and value that allow the exact command that causes an effect, or else its one host or path.
fn rule_allowing(effect: &Effect) -> Option<(&'static str, String)> {
    if let Some(words) = effect.callers().last() {
        if words.iter().any(|word| word.is_empty() || word.contains(char::is_whitespace)) {
            return None;
        }
        return Some(("commands.allow", words.join(" ")));
    }
    if matches!(effect.kind, EffectKind::Send | EffectKind::Connect) {
        return Some(("network.hosts", effect.target.clone()));
    }
    if effect.kind.changes_files() && effect.place == Place::Outside && Path::new(&effect.target).is_absolute() {
        return Some(("paths.writable", effect.target.clone()));
    }
    None
}
