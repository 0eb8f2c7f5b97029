//! An agent's own rules. Wrapping a command hides it from the agent, so they are applied here.

use std::path::Path;

use aforge_core::{Decision, Effect, EffectKind, Finding, Operation, RuleId, Verdict, host_matches, wildcard};
use glob::{MatchOptions, Pattern};

use crate::PolicyInput;

/// Of the rules that match a command, a path or a host, the last decides.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct AgentRule {
    pub subject: Subject,
    pub decision: Decision,
    /// The rule as the agent's settings have it.
    pub text: String,
}

/// What a rule is about.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Subject {
    /// `*` matches any text, and a last ` *` matches nothing too.
    Command(String),
    /// This regular expression is looked for in a shell call's arguments, as Gemini CLI writes them.
    Arguments(String),
    Read(PathPattern),
    Edit(PathPattern),
    /// `*` matches any text.
    Host(String),
}

/// Absolute paths. A pattern that matches a folder covers all that is in it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PathPattern {
    pub glob: Pattern,
    /// Whether `*` matches a slash too.
    pub spans_folders: bool,
}

impl PathPattern {
    pub fn covers(&self, path: &Path) -> bool {
        let options = MatchOptions { require_literal_separator: !self.spans_folders, ..MatchOptions::new() };
        path.ancestors().any(|path| self.glob.matches_path_with(path, options))
    }

    /// Returns the path that it names or, if it has a wildcard, the folder before that.
    pub fn fixed_start(&self) -> &Path {
        let text = self.glob.as_str();
        match text.split_once(['*', '?', '[']) {
            Some((start, _)) => Path::new(start.rsplit_once('/').map_or(start, |(folder, _)| folder)),
            None => Path::new(text),
        }
    }
}

impl AgentRule {
    /// Says whether the rule is about this command.
    pub fn matches(&self, command: &str) -> bool {
        match &self.subject {
            Subject::Command(pattern) => {
                wildcard(pattern, command) || pattern.strip_suffix(" *").is_some_and(|bare| wildcard(bare, command))
            }
            Subject::Arguments(expression) => {
                let arguments = format!("{{\0\"command\":{}\0}}", serde_json::Value::from(command));
                regex_lite::Regex::new(expression).is_ok_and(|expression| expression.is_match(&arguments))
            }
            _ => false,
        }
    }

    pub fn read_paths(&self) -> Option<&PathPattern> {
        if let Subject::Read(paths) = &self.subject { Some(paths) } else { None }
    }

    pub fn edited_paths(&self) -> Option<&PathPattern> {
        if let Subject::Edit(paths) = &self.subject { Some(paths) } else { None }
    }

    /// People write `git *` to be spared prompts, not to allow a force push. So a wildcard lifts only a change that
    /// its own fixed words describe.
    fn lifts(&self, effect: &Effect) -> bool {
        let Subject::Command(pattern) = &self.subject else { return false };
        let fixed_words = pattern.split('*').next().unwrap_or_default().split_whitespace().count();
        let is_plain_change = matches!(effect.kind, EffectKind::Change | EffectKind::Deploy | EffectKind::Publish);
        !effect.kind.is_opaque() && (!pattern.contains('*') || (fixed_words > 1 && is_plain_change))
    }

    /// Says whether the rule is about the file or the host on which an effect lands.
    fn covers(&self, effect: &Effect) -> bool {
        let path = Path::new(&effect.target);
        match &self.subject {
            Subject::Read(paths) => {
                matches!(effect.kind, EffectKind::Read | EffectKind::ReadSecret) && paths.covers(path)
            }
            // Git keeps its own folder, and a checkout is no edit.
            Subject::Edit(_) if effect.program == "git" => false,
            Subject::Edit(paths) => {
                let start = paths.fixed_start();
                let takes_folder = effect.kind == EffectKind::Delete && start.starts_with(path) && start.exists();
                effect.kind.changes_files() && (paths.covers(path) || takes_folder)
            }
            // A rule against fetching from a code host is meant to make the agent use git and gh.
            Subject::Host(pattern) => {
                effect.kind.is_outward()
                    && !["git", "gh"].contains(&effect.program.as_str())
                    && host_matches(pattern, &effect.target)
            }
            Subject::Command(_) | Subject::Arguments(_) => false,
        }
    }
}

fn deciding<'a>(rules: &'a [AgentRule], command: &str) -> Option<&'a AgentRule> {
    rules.iter().rfind(|rule| rule.matches(command))
}

pub(crate) fn allows(rules: &[AgentRule], effect: &Effect) -> bool {
    let Some(words) = effect.callers().next().filter(|_| !rules.is_empty()) else { return false };
    let command = words.join(" ");
    !command.contains('…')
        && deciding(rules, &command).is_some_and(|rule| rule.decision == Decision::Allow && rule.lifts(effect))
}

/// An agent applies its rules to its own tools by itself.
pub(crate) fn objection(case: &PolicyInput<'_>, effect: &Effect) -> Option<Finding> {
    if case.agent_rules.is_empty() || matches!(case.action.operation, Operation::Tool { .. } | Operation::Call(_)) {
        return None;
    }
    let rule =
        if effect.kind == EffectKind::Invoke { rule_on_command(case, effect) } else { rule_on_target(case, effect) }?;
    let (verdict, word) = match rule.decision {
        Decision::Allow => return None,
        Decision::Hold => (Verdict::Hold, "ask about"),
        Decision::Deny => (Verdict::Void, "deny"),
    };
    let reason = format!("matches \"{}\", which {}'s own settings {word}", rule.text, case.action.actor.name);
    Some(Finding::new(verdict, RuleId::AgentRule, reason))
}

fn rule_on_command<'a>(case: &PolicyInput<'a>, effect: &Effect) -> Option<&'a AgentRule> {
    let spans_commands = |rule: &&AgentRule| {
        rule.text.contains(['|', '&', ';', '>']) && rule.matches(case.action.operation.command_line().trim())
    };
    let rules = case.agent_rules;
    let found = [deciding(rules, &effect.callers().next()?.join(" ")), rules.iter().rfind(spans_commands)];
    found.into_iter().flatten().max_by_key(|rule| rule.decision)
}

/// What a script or a build tool does with files is left to the sandbox, which lets it have those that it cannot do without.
fn rule_on_target<'a>(case: &PolicyInput<'a>, effect: &Effect) -> Option<&'a AgentRule> {
    let rule = case.agent_rules.iter().rfind(|rule| rule.covers(effect))?;
    let runs_code = || case.effects.iter().any(|other| other.kind.is_opaque() && other.part == effect.part);
    let is_left_to_sandbox = case.contained && !effect.kind.is_outward() && (effect.origin.is_some() || runs_code());
    (!is_left_to_sandbox).then_some(rule)
}
