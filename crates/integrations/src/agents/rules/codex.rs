//! The rules of Codex.

use aforge_core::Decision;
use aforge_judge::{AgentRule, Subject};
use serde_json::Value;

use super::{Places, command_rule, decision_named, entries, host_rule, path_rule};
use crate::agents::texts;

/// One rule can stand for every combination of its choices.
const MAX_COMBINATIONS: usize = 1024;
const MAX_EXTENDED_PROFILES: usize = 10;

/// The file is Starlark. Calls of `prefix_rule` whose arguments are written out are taken from it.
pub(super) fn in_starlark(text: &str) -> Vec<AgentRule> {
    let code: String =
        text.lines().filter(|line| !line.trim_start().starts_with('#')).flat_map(|line| [line, "\n"]).collect();
    let mut rules = Vec::new();
    for call in code.split("prefix_rule(").skip(1) {
        let argument = |name: &str, closer: &[char]| {
            let rest = call
                .match_indices(name)
                .find_map(|(at, _)| call.get(at + name.len()..)?.trim_start().strip_prefix('='))?;
            let mut candidates = rest.match_indices(closer).take(64).filter_map(|(at, _)| rest.get(..=at));
            candidates.find_map(|value| jsonc_parser::parse_to_serde_value::<Value>(value, &Default::default()).ok())
        };
        let decision =
            argument("decision", &['"', '\'']).map_or(Some(Decision::Allow), |word| decision_named(word.as_str()?));
        if let (Some(Value::Array(words)), Some(decision)) = (argument("pattern", &[']']), decision) {
            rules.extend(prefix_rules(&words, decision));
        }
    }
    rules
}

/// Reads an administrator's requirements, and the profile of permissions that the settings choose.
pub(super) fn in_settings(settings: &Value, places: &Places<'_>) -> Vec<AgentRule> {
    let mut rules = Vec::new();
    for rule in settings.pointer("/rules/prefix_rules").and_then(Value::as_array).into_iter().flatten() {
        if let (Some(Value::Array(words)), Some(decision)) =
            (rule.get("pattern"), texts(rule.get("decision")).find_map(decision_named))
        {
            rules.extend(prefix_rules(words, decision));
        }
    }
    let mut denied: Vec<&str> = texts(settings.pointer("/permissions/filesystem/deny_read")).collect();
    let is_denial = |(_, access): &(&str, &Value)| *access == "deny" || *access == "none";
    let profile_named = |name: Option<&Value>| settings.get("permissions")?.get(name?.as_str()?);
    let chosen = profile_named(settings.get("default_permissions"));
    for profile in std::iter::successors(chosen, |it| profile_named(it.get("extends"))).take(MAX_EXTENDED_PROFILES) {
        let paths = entries(profile.get("filesystem")).chain(entries(profile.pointer("/filesystem/:workspace_roots")));
        denied.extend(paths.filter(is_denial).map(|(path, _)| path).filter(|path| !path.starts_with(':')));
        let hosts = entries(profile.pointer("/network/domains")).filter(is_denial);
        rules.extend(hosts.map(|(host, _)| host_rule(host, host, Decision::Deny)));
    }
    for path in denied {
        let absolute = places.beneath(places.project, path);
        rules.extend(
            [Subject::Read, Subject::Edit].into_iter().filter_map(|it| path_rule(path, it, &absolute, Decision::Deny)),
        );
    }
    rules
}

/// Each word is a text or a list of choices, by itself or under `token` or `any_of`.
fn prefix_rules(words: &[Value], decision: Decision) -> Vec<AgentRule> {
    let starts = words.iter().fold(vec![String::new()], |starts, word| {
        let choices = word.get("token").or(word.get("any_of")).or(Some(word));
        let longer = starts.iter().flat_map(|start| texts(choices).map(move |choice| format!("{start} {choice}")));
        longer.take(MAX_COMBINATIONS).collect()
    });
    starts.iter().map(|start| command_rule(&format!("{start} *"), decision)).collect()
}
