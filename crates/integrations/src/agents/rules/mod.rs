//! Reads an agent's own rules for commands, files and hosts. They are read for each command, so no copy can go stale.

mod claude;
mod codex;

use std::path::{Path, PathBuf};

use aforge_core::Decision;
use aforge_engine::{files_in, read_text};
use aforge_inspect::real_path;
use aforge_judge::{AgentRule, PathPattern, Subject};
use glob::Pattern;
use jsonc_parser::cst::CstRootNode;
use serde_json::Value;

use super::{Agent, Level, levels, read_settings, texts};
use crate::EngineError;

/// The folders at which the paths in one file of rules start.
struct Places<'a> {
    home: &'a Path,
    project: &'a Path,
    /// This is the project for its own settings, and otherwise the folder of the file.
    of_settings: &'a Path,
}

impl Agent {
    /// A project's files can only tighten.
    pub fn rules(self, home: &Path, project: Option<&Path>) -> Result<Vec<AgentRule>, EngineError> {
        let mut rules: Vec<AgentRule> = Vec::new();
        for level in levels(project) {
            let folder = self.folder(level, home);
            let of_settings = if let Level::Project(root) = level { root } else { &folder };
            let places = Places { home, project: project.unwrap_or(home), of_settings };
            let below = rules.len();
            for file in self.rule_files(level, home)? {
                let mut found = self.rules_in(&file, &places)?;
                // To allow a path only makes an exception to an earlier rule of the agent's.
                let lifts =
                    |rule: &AgentRule| rule.decision == Decision::Allow && matches!(rule.subject, Subject::Command(_));
                found.retain(|rule| !lifts(rule) || !matches!(level, Level::Project(_)));
                rules.extend(found);
            }
            if self == Self::Claude && level == Level::System && self.allows_only_managed_rules(home)? {
                let managed = rules.split_off(below);
                rules.retain(|rule| rule.decision != Decision::Allow);
                rules.extend(managed);
            }
        }
        rules.retain(|rule| applies(rule, project.unwrap_or(home)));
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
        let (folder, mut files) = (self.folder(level, home), self.settings_files(level, home));
        files.retain(|file| file.exists());
        match self {
            Self::Codex => files.extend(files_in(&folder.join("rules"), "rules")?),
            Self::Gemini => files.extend(files_in(&folder.join("policies"), "toml")?),
            _ => {}
        }
        Ok(files)
    }

    fn rules_in(self, file: &Path, places: &Places<'_>) -> Result<Vec<AgentRule>, EngineError> {
        Ok(match self {
            Self::Claude => claude::of_claude(&read_settings(file)?, places),
            Self::Cursor => claude::of_cursor(&read_settings(file)?, places),
            Self::Codex if file.extension().is_some_and(|ending| ending == "rules") => {
                codex::in_starlark(&read_text(file)?)
            }
            Self::Codex => codex::in_settings(&read_settings(file)?, places),
            Self::Gemini => of_gemini(&read_settings(file)?),
            Self::Opencode => of_opencode(file, places)?,
            Self::Copilot => of_copilot(&read_settings(file)?),
            Self::Factory => of_factory(&read_settings(file)?),
            Self::Cline => Vec::new(),
        })
    }

    fn allows_only_managed_rules(self, home: &Path) -> Result<bool, EngineError> {
        for file in self.settings_files(Level::System, home) {
            if read_settings(&file)?.get("allowManagedPermissionRulesOnly") == Some(&Value::Bool(true)) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

impl Places<'_> {
    /// Returns a pattern of absolute paths for one that starts at `base`, unless it starts at `~` or at `/`.
    fn beneath(&self, base: &Path, pattern: &str) -> String {
        let in_home = ["~/", "$HOME/"].iter().find_map(|home| pattern.strip_prefix(home));
        let (base, rest) = match in_home {
            Some(rest) => (self.home, rest),
            None if pattern.starts_with('/') => return format!("/{}", pattern.trim_start_matches('/')),
            None => (base, pattern.trim_start_matches("./")),
        };
        format!("{}/{rest}", Pattern::escape(&base.to_string_lossy()))
    }

    /// A name with no folder before it matches at any depth of the project.
    fn as_in_gitignore(&self, pattern: &str) -> String {
        let is_bare =
            !without_contents(pattern).contains('/') && !pattern.starts_with(['~', '/']) && !pattern.starts_with("./");
        self.beneath(self.project, &if is_bare { format!("**/{pattern}") } else { pattern.to_owned() })
    }
}

/// To ask about everything is the prompting that aforge replaces, and a rule about aforge is its exemption. A rule about
/// every file or host only switches one of the agent's own tools off.
fn applies(rule: &AgentRule, project: &Path) -> bool {
    match &rule.subject {
        Subject::Command(pattern) => rule.decision == Decision::Deny || (pattern != "*" && !pattern.contains("aforge")),
        Subject::Arguments(_) => rule.decision != Decision::Allow && !rule.matches("x"),
        Subject::Read(paths) | Subject::Edit(paths) => !paths.covers(&project.join("…")),
        Subject::Host(pattern) => pattern != "*",
    }
}

fn command_rule(pattern: &str, decision: Decision) -> AgentRule {
    let text = pattern.split_whitespace().collect::<Vec<_>>().join(" ");
    AgentRule { subject: Subject::Command(text.clone()), decision, text }
}

/// `host` may be a whole address.
fn host_rule(text: &str, host: &str, decision: Decision) -> AgentRule {
    let host = host.split_once("://").map_or(host, |(_, rest)| rest).trim().trim_end_matches('*').trim_end_matches('/');
    let pattern = if host.is_empty() { "*".to_owned() } else { host.to_ascii_lowercase() };
    AgentRule { subject: Subject::Host(pattern), decision, text: text.to_owned() }
}

/// A rule about all that is in a folder is one about the folder.
fn without_contents(pattern: &str) -> &str {
    pattern.trim_end_matches("/**/*").trim_end_matches("/**").trim_end_matches("/*").trim_end_matches('/')
}

/// `pattern` is of absolute paths. Where its fixed start is a symlink, the rule is about where that leads.
fn path_rule(text: &str, subject: fn(PathPattern) -> Subject, pattern: &str, decision: Decision) -> Option<AgentRule> {
    let parts = without_contents(pattern).split('/');
    let parts: Vec<String> =
        parts.map(|part| if part == "**" { part.to_owned() } else { part.replace("**", "*") }).collect();
    let fixed = parts.iter().take_while(|part| !part.contains(['*', '?', '['])).count();
    let (start, rest) = parts.split_at_checked(fixed)?;
    let start = real_path(Path::new(&format!("{}/", start.join("/"))));
    let whole = [Pattern::escape(start.to_str()?.trim_end_matches('/'))].into_iter().chain(rest.iter().cloned());
    let whole = whole.collect::<Vec<_>>().join("/");
    // A bracket that opens no set stands for itself.
    let glob = Pattern::new(&whole).or_else(|_| Pattern::new(&whole.replace('[', "[[]"))).ok()?;
    Some(AgentRule { subject: subject(PathPattern { glob, spans_folders: false }), decision, text: text.to_owned() })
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
    text.trim().strip_prefix(tool)?.strip_prefix('(')?.strip_suffix(')').map(str::trim)
}

fn entries(table: Option<&Value>) -> impl Iterator<Item = (&str, &Value)> {
    table.and_then(Value::as_object).into_iter().flatten().map(|(key, value)| (key.as_str(), value))
}

fn of_gemini(settings: &Value) -> Vec<AgentRule> {
    let mut rules = Vec::new();
    for (key, decision) in [("/tools/allowed", Decision::Allow), ("/tools/exclude", Decision::Deny)] {
        let starts = texts(settings.pointer(key))
            .filter_map(|text| within(text, "run_shell_command").or(within(text, "ShellTool")));
        rules.extend(starts.map(|start| command_rule(&format!("{start} *"), decision)));
    }
    for policy in settings.get("rule").and_then(Value::as_array).into_iter().flatten() {
        let Some(decision) = texts(policy.get("decision")).find_map(decision_named) else { continue };
        rules.extend(texts(policy.get("commandPrefix")).map(|start| command_rule(&format!("{start} *"), decision)));
        let of_command = texts(policy.get("commandRegex"))
            .map(|text| (text, format!("\"command\":\"(?:{})", text.trim_start_matches('^'))));
        let is_for_shell = texts(policy.get("toolName")).any(|tool| tool == "run_shell_command" || tool == "*");
        let of_arguments =
            texts(policy.get("argsPattern")).filter(|_| is_for_shell).map(|text| (text, text.to_owned()));
        for (text, expression) in of_command.chain(of_arguments) {
            rules.push(AgentRule { subject: Subject::Arguments(expression), decision, text: text.to_owned() });
        }
    }
    rules
}

/// The order of the keys decides, so they are taken from the syntax tree. In its patterns `*` matches a slash too.
fn of_opencode(file: &Path, places: &Places<'_>) -> Result<Vec<AgentRule>, EngineError> {
    let root = CstRootNode::parse(&read_text(file)?, &Default::default()).map_err(EngineError::agent_settings(file))?;
    let permissions = root.object_value().and_then(|settings| settings.object_value("permission"));
    let rules_for = |tool: &str| -> Vec<(String, Decision)> {
        let patterns = permissions.iter().filter_map(|all| all.object_value(tool)).flat_map(|it| it.properties());
        patterns
            .filter_map(|it| Some((it.decoded_name()?, decision_named(it.value()?.to_serde_value()?.as_str()?)?)))
            .collect()
    };
    let mut rules: Vec<AgentRule> =
        rules_for("bash").iter().map(|(text, decision)| command_rule(text, *decision)).collect();
    rules.extend(rules_for("webfetch").iter().map(|(text, decision)| host_rule(text, text, *decision)));
    let read: fn(PathPattern) -> Subject = |paths| Subject::Read(PathPattern { spans_folders: true, ..paths });
    let edit: fn(PathPattern) -> Subject = |paths| Subject::Edit(PathPattern { spans_folders: true, ..paths });
    for (tool, subject) in [("external_directory", read), ("external_directory", edit), ("read", read), ("edit", edit)]
    {
        for (text, decision) in rules_for(tool) {
            rules.extend(path_rule(&text, subject, &places.beneath(places.project, &text), decision));
        }
    }
    Ok(rules)
}

fn of_copilot(settings: &Value) -> Vec<AgentRule> {
    let denied = texts(settings.get("deniedUrls")).chain(texts(settings.get("denied_urls")));
    denied.map(|url| host_rule(url, url, Decision::Deny)).collect()
}

fn of_factory(settings: &Value) -> Vec<AgentRule> {
    let lists = [("commandDenylist", Decision::Hold), ("commandBlocklist", Decision::Deny)];
    let of_list =
        |(key, decision)| texts(settings.get(key)).map(move |start| command_rule(&format!("{start} *"), decision));
    lists.into_iter().flat_map(of_list).collect()
}
