//! Reads an agent's own rules for shell commands. They are read for each command, so there is no copy to go stale.

use std::path::{Path, PathBuf};

use aforge_core::Decision;
use aforge_engine::{files_in, read_text};
use aforge_judge::AgentRule;
use jsonc_parser::cst::CstRootNode;
use serde_json::Value;

use super::{Agent, Level, levels, read_settings, texts};
use crate::EngineError;

/// One rule of Codex's can stand for every combination of its choices.
const MAX_COMBINATIONS: usize = 1024;

impl Agent {
    /// A project's files can only tighten.
    pub fn rules(self, home: &Path, project: Option<&Path>) -> Result<Vec<AgentRule>, EngineError> {
        let mut rules = Vec::new();
        for level in levels(project) {
            let mut found = Vec::new();
            for file in self.rule_files(level, home)? {
                found.extend(match self {
                    Self::Claude => of_claude(&read_settings(&file)?),
                    Self::Codex => of_codex(&read_text(&file)?),
                    Self::Gemini => of_gemini(&read_settings(&file)?),
                    Self::Opencode => of_opencode(&file)?,
                    Self::Copilot => Vec::new(),
                });
            }
            rules.extend(
                found
                    .into_iter()
                    .filter(|rule| rule.decision != Decision::Allow || !matches!(level, Level::Project(_))),
            );
        }
        // To ask about everything is the prompting that aforge replaces, and a rule about aforge is its exemption.
        rules.retain(|rule| {
            rule.decision == Decision::Deny || (rule.pattern != "*" && !rule.pattern.contains("aforge"))
        });
        if self != Self::Opencode {
            rules.sort_by_key(|rule| rule.decision);
        }
        Ok(rules)
    }

    /// Returns the folders that the agent has been told of besides its project. A project's own files can name none.
    pub fn further_folders(self, home: &Path) -> Vec<PathBuf> {
        let key = match self {
            Self::Claude => "/permissions/additionalDirectories",
            Self::Gemini => "/context/includeDirectories",
            _ => return Vec::new(),
        };
        let mut folders = Vec::new();
        // Settings that cannot be read hold the command when its rules are asked for.
        for settings in
            levels(None).flat_map(|level| self.settings_files(level, home)).filter_map(|file| read_settings(&file).ok())
        {
            let named = texts(settings.pointer(key))
                .map(|folder| folder.strip_prefix("~/").map_or_else(|| folder.into(), |rest| home.join(rest)));
            folders.extend(named.filter(|folder| folder.is_absolute()));
        }
        folders
    }

    fn rule_files(self, level: Level<'_>, home: &Path) -> Result<Vec<PathBuf>, EngineError> {
        let (folder, mut settings) = (self.folder(level, home), self.settings_files(level, home));
        settings.retain(|file| file.exists());
        match self {
            Self::Codex => files_in(&folder.join("rules"), "rules"),
            Self::Gemini => Ok([settings, files_in(&folder.join("policies"), "toml")?].concat()),
            _ => Ok(settings),
        }
    }
}

fn rule(pattern: &str, decision: Decision) -> AgentRule {
    AgentRule { pattern: pattern.split_whitespace().collect::<Vec<_>>().join(" "), decision }
}

fn decision_named(word: &str) -> Option<Decision> {
    match word {
        "allow" => Some(Decision::Allow),
        "ask" | "ask_user" | "prompt" => Some(Decision::Hold),
        "deny" | "forbidden" => Some(Decision::Deny),
        _ => None,
    }
}

/// What stands in the brackets of `Tool(…)`.
fn within<'a>(text: &'a str, tool: &str) -> Option<&'a str> {
    text.trim().strip_prefix(tool)?.strip_prefix('(')?.strip_suffix(')')
}

fn of_claude(settings: &Value) -> Vec<AgentRule> {
    let mut rules = Vec::new();
    for (key, decision) in [("allow", Decision::Allow), ("ask", Decision::Hold), ("deny", Decision::Deny)] {
        let patterns = texts(settings.pointer(&format!("/permissions/{key}"))).filter_map(|text| within(text, "Bash"));
        rules.extend(patterns.map(|text| {
            rule(&text.strip_suffix(":*").map_or(text.to_owned(), |start| format!("{start} *")), decision)
        }));
    }
    rules
}

fn of_gemini(settings: &Value) -> Vec<AgentRule> {
    let mut rules = Vec::new();
    for (key, decision) in [("/tools/allowed", Decision::Allow), ("/tools/exclude", Decision::Deny)] {
        let starts = texts(settings.pointer(key))
            .filter_map(|text| within(text, "run_shell_command").or(within(text, "ShellTool")));
        rules.extend(starts.map(|start| rule(&format!("{start} *"), decision)));
    }
    for policy in settings.get("rule").and_then(Value::as_array).into_iter().flatten() {
        let decision = texts(policy.get("decision")).find_map(decision_named);
        rules.extend(
            texts(policy.get("commandPrefix")).filter_map(|start| Some(rule(&format!("{start} *"), decision?))),
        );
    }
    rules
}

/// The order of the keys decides, so they are taken from the syntax tree.
fn of_opencode(file: &Path) -> Result<Vec<AgentRule>, EngineError> {
    let root = CstRootNode::parse(&read_text(file)?, &Default::default()).map_err(EngineError::agent_settings(file))?;
    let patterns = root.object_value().and_then(|settings| settings.object_value("permission")?.object_value("bash"));
    let rules = patterns.iter().flat_map(|patterns| patterns.properties()).filter_map(|property| {
        Some(rule(&property.decoded_name()?, decision_named(property.value()?.to_serde_value()?.as_str()?)?))
    });
    Ok(rules.collect())
}

/// The file is Starlark. Calls of `prefix_rule` whose arguments are written out are taken from it.
fn of_codex(text: &str) -> Vec<AgentRule> {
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
        let (Some(Value::Array(words)), Some(decision)) = (argument("pattern", &[']']), decision) else { continue };
        let starts = words.iter().fold(vec![String::new()], |starts, word| {
            let longer =
                starts.iter().flat_map(|start| texts(Some(word)).map(move |choice| format!("{start} {choice}")));
            longer.take(MAX_COMBINATIONS).collect()
        });
        rules.extend(starts.iter().map(|start| rule(&format!("{start} *"), decision)));
    }
    rules
}
