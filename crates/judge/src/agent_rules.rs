//! An agent's own rules for shell commands. Wrapping a command hides it from the agent, so they are applied here.

use aforge_core::{Action, Decision, Effect, EffectKind, Finding, Operation, RuleId, Verdict, wildcard};

/// Of the rules that match a command, the last decides.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct AgentRule {
    /// `*` matches any text, and a last ` *` matches nothing too.
    pub pattern: String,
    pub decision: Decision,
}

impl AgentRule {
    fn matches(&self, command: &str) -> bool {
        wildcard(&self.pattern, command) || self.pattern.strip_suffix(" *").is_some_and(|bare| wildcard(bare, command))
    }

    /// People write `git *` to be spared prompts, not to allow a force push. So a wildcard lifts only a change that
    /// its own fixed words describe.
    fn lifts(&self, effect: &Effect) -> bool {
        let fixed_words = self.pattern.split('*').next().unwrap_or_default().split_whitespace().count();
        let is_plain_change = matches!(effect.kind, EffectKind::Change | EffectKind::Deploy | EffectKind::Publish);
        !effect.kind.is_opaque() && (!self.pattern.contains('*') || (fixed_words > 1 && is_plain_change))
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

pub(crate) fn objection(rules: &[AgentRule], effect: &Effect, action: &Action) -> Option<Finding> {
    let is_tool = matches!(action.operation, Operation::Tool { .. } | Operation::Call(_));
    let words =
        effect.callers().next().filter(|_| effect.kind == EffectKind::Invoke && !rules.is_empty() && !is_tool)?;
    let spans_commands = |rule: &&AgentRule| {
        rule.pattern.contains(['|', '&', ';', '>']) && rule.matches(action.operation.command_line().trim())
    };
    let rule = [deciding(rules, &words.join(" ")), rules.iter().rfind(spans_commands)]
        .into_iter()
        .flatten()
        .max_by_key(|rule| rule.decision)?;
    let (verdict, word) = match rule.decision {
        Decision::Allow => return None,
        Decision::Hold => (Verdict::Hold, "ask about"),
        Decision::Deny => (Verdict::Void, "deny"),
    };
    let reason = format!("matches \"{}\", which {}'s own settings {word}", rule.pattern, action.actor.name);
    Some(Finding::new(verdict, RuleId::AgentRule, reason))
}
