//! Applies the Cedar rules against reading to files that no command names, such as those that `grep -r` comes upon.

use std::path::Path;

use aforge_core::{Actor, Decision, Effect, EffectKind, Place, wildcard};
use cedar_policy::{ActionConstraint, Effect as Polarity};
use serde_json::Value;

use crate::Policy;
use crate::cedar::CedarRequest;

/// The rules that forbid one actor to read something.
pub struct ReadRules<'a> {
    policy: &'a Policy,
    actor: &'a Actor,
    project: Option<&'a Path>,
    /// A forbidden file's absolute path matches one of these. Asking Cedar about every file would take too long.
    patterns: Vec<String>,
}

impl Policy {
    /// Returns the rules against reading, or `None` if there are none.
    pub fn read_rules<'a>(&'a self, actor: &'a Actor, project: Option<&'a Path>) -> Option<ReadRules<'a>> {
        let root = project.map(|root| format!("{}/", root.display())).unwrap_or_default();
        let mut patterns = Vec::new();
        for policy in self.added.iter().flat_map(|(rules, _)| rules.policies.policies()) {
            let covers_reading = match policy.action_constraint() {
                ActionConstraint::Any => true,
                ActionConstraint::Eq(action) => action.id().unescaped() == "read",
                ActionConstraint::In(actions) => actions.iter().any(|action| action.id().unescaped() == "read"),
            };
            if policy.effect() == Polarity::Forbid && covers_reading {
                patterns.extend(patterns_of_policy(&policy.to_json().unwrap_or_default(), &root));
            }
        }
        if patterns.is_empty() {
            return None;
        }
        Some(ReadRules { policy: self, actor, project, patterns })
    }
}

impl ReadRules<'_> {
    /// Yields the text with which each forbidden path begins.
    pub fn prefixes(&self) -> impl Iterator<Item = &str> {
        self.patterns.iter().filter_map(|pattern| pattern.split('*').next())
    }

    /// Says, without asking Cedar, whether a rule could forbid reading `path`.
    pub fn may_forbid(&self, path: &Path) -> bool {
        let path = path.to_string_lossy();
        self.patterns.iter().any(|pattern| wildcard(pattern, &path))
    }

    /// Says whether reading `path` would be held or denied.
    pub fn forbids(&self, path: &Path) -> bool {
        if !self.may_forbid(path) {
            return false;
        }
        let is_in_project = self.project.is_some_and(|root| path.starts_with(root));
        let place = if is_in_project { Place::Project } else { Place::Outside };
        let effect = &Effect::new(EffectKind::Read, path.to_string_lossy(), place);
        let strict = self.policy.settings.strict;
        let question = CedarRequest { effect, actor: self.actor, project: self.project, contained: true, strict };
        let mut findings = self.policy.added.iter().flat_map(|(rules, _)| rules.ask(&question).findings);
        findings.any(|finding| finding.verdict.decision() != Decision::Allow)
    }
}

/// `policy` is in Cedar's JSON form. A rule whose conditions do not narrow it to some paths may cover the whole project,
/// unless it is about some program or command, which no file is.
fn patterns_of_policy(policy: &Value, root: &str) -> Vec<String> {
    if let Some(name) = policy.pointer("/resource/entity/id").and_then(Value::as_str) {
        return vec![name.to_owned()];
    }
    let conditions = policy.get("conditions").and_then(Value::as_array).into_iter().flatten();
    let mut required = conditions.filter(|condition| condition.get("kind").is_some_and(|kind| kind == "when"));
    required.find_map(|condition| patterns_of(condition.get("body")?, root)).unwrap_or_else(|| vec![format!("{root}*")])
}

/// Returns patterns of which a path must match one for `condition` to hold, or `None` if it could hold for any.
fn patterns_of(condition: &Value, root: &str) -> Option<Vec<String>> {
    let (operator, operands) = condition.as_object()?.iter().next()?;
    let side = |name: &str| patterns_of(operands.get(name)?, root);
    let text = match operator.as_str() {
        "&&" => return side("left").or_else(|| side("right")),
        "||" => return Some([side("left")?, side("right")?].concat()),
        "==" => operands.pointer("/right/Value")?.as_str()?.to_owned(),
        "like" => {
            let pieces = operands.get("pattern")?.as_array()?.iter();
            pieces.map(|piece| piece.get("Literal").and_then(Value::as_str).unwrap_or("*")).collect()
        }
        _ => return None,
    };
    let attribute = operands.pointer("/left/.")?;
    match (attribute.pointer("/left/Var")?.as_str()?, attribute.get("attr")?.as_str()?) {
        ("resource", "path") => Some(vec![format!("{root}{text}")]),
        ("resource", "name") => Some(vec![text]),
        ("context", "program" | "command") if !wildcard(&text, "") => Some(Vec::new()),
        _ => None,
    }
}
