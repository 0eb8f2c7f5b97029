//! The rules of Claude Code, and those of Cursor, which writes them in the same way.

use aforge_core::Decision;
use aforge_judge::{AgentRule, Subject};
use serde_json::Value;

use super::{Places, command_rule, host_rule, path_rule, within};
use crate::agents::texts;

const DECISIONS: [(&str, Decision); 3] =
    [("allow", Decision::Allow), ("ask", Decision::Hold), ("deny", Decision::Deny)];

pub(super) fn of_claude(settings: &Value, places: &Places<'_>) -> Vec<AgentRule> {
    let mut rules = in_permissions(settings, |pattern| match pattern.strip_prefix('/') {
        Some(absolute) if absolute.starts_with('/') => absolute.to_owned(),
        Some(rest) => places.beneath(places.of_settings, rest),
        None => places.as_in_gitignore(pattern),
    });
    if settings.pointer("/sandbox/enabled") == Some(&Value::Bool(false)) {
        return rules;
    }
    // aforge's sandbox takes the place of the one that these are for.
    let listed = |key: &str| texts(settings.pointer(key));
    let absolute = |path: &str| places.beneath(places.of_settings, path);
    for path in listed("/sandbox/filesystem/denyRead") {
        rules.extend(path_rule(path, Subject::Read, &absolute(path), Decision::Deny));
    }
    for path in listed("/sandbox/filesystem/denyWrite") {
        rules.extend(path_rule(path, Subject::Edit, &absolute(path), Decision::Deny));
    }
    rules.extend(listed("/sandbox/network/deniedDomains").map(|host| host_rule(host, host, Decision::Deny)));
    rules
}

pub(super) fn of_cursor(settings: &Value, places: &Places<'_>) -> Vec<AgentRule> {
    in_permissions(settings, |pattern| places.as_in_gitignore(pattern))
}

/// `absolute` turns a rule's pattern into one of absolute paths.
fn in_permissions(settings: &Value, absolute: impl Fn(&str) -> String) -> Vec<AgentRule> {
    let mut rules = Vec::new();
    for (key, decision) in DECISIONS {
        for text in texts(settings.pointer(&format!("/permissions/{key}"))) {
            if let Some(command) = within(text, "Bash") {
                let pattern =
                    command.strip_suffix(":*").map_or_else(|| command.to_owned(), |start| format!("{start} *"));
                rules.push(command_rule(&pattern, decision));
            } else if let Some(command) = within(text, "Shell") {
                rules.push(command_rule(
                    &format!("{} *", command.replacen(':', " ", 1).trim_end_matches(" *")),
                    decision,
                ));
            } else if decision == Decision::Allow {
                continue;
            } else if let Some(paths) = within(text, "Read") {
                rules.extend(path_rule(text, Subject::Read, &absolute(paths), decision));
            } else if let Some(paths) = within(text, "Edit").or(within(text, "Write")) {
                rules.extend(path_rule(text, Subject::Edit, &absolute(paths), decision));
            } else if let Some(host) = within(text, "WebFetch") {
                rules.push(host_rule(text, host.trim_start_matches("domain:"), decision));
            }
        }
    }
    rules
}
