//! Finds the project's files that git's settings, or an agent's hooks, say to run or to read as further settings.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::guarded::LISTED;
use super::{GitConfig, reading};
use crate::{Project, real_path};

/// Git follows included files this deep.
const MAX_INCLUDE_DEPTH: usize = 10;
const MAX_GIT_CONFIGS: usize = 100;
const SCRIPT_ENDINGS: [&str; 10] = ["sh", "bash", "py", "js", "mjs", "cjs", "ts", "rb", "pl", "php"];

/// Each path is a real one.
#[derive(Debug, Default)]
pub(super) struct LaterCode {
    /// Git takes its hooks from the last of these. The others count under some condition, or if a setting is removed.
    pub hooks_folders: Vec<PathBuf>,
    /// The files that another of git's includes, whether or not they exist.
    pub git_configs: Vec<PathBuf>,
    pub scripts: Vec<PathBuf>,
}

struct Search<'a> {
    root: &'a Path,
    home: PathBuf,
    found: LaterCode,
}

impl LaterCode {
    pub(super) fn of(project: &Project) -> Self {
        let variable = |name: &str| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let home = variable("HOME").unwrap_or_default();
        let mut search = Search { root: &project.root, home: home.clone(), found: Self::default() };
        if let Some(git) = &project.git {
            search.found.hooks_folders.push(git.common.join("hooks"));
            let mut configs = vec![variable("GIT_CONFIG_SYSTEM").unwrap_or_else(|| "/etc/gitconfig".into())];
            match variable("GIT_CONFIG_GLOBAL") {
                Some(global) => configs.push(global),
                None => {
                    configs
                        .push(variable("XDG_CONFIG_HOME").unwrap_or_else(|| home.join(".config")).join("git/config"));
                    configs.push(home.join(".gitconfig"));
                }
            }
            for config in configs.into_iter().chain([git.common.join("config"), git.own.join("config.worktree")]) {
                search.read_git_config(&config, 0, false);
            }
        }
        for settings in LISTED.naming_scripts.iter().map(|name| project.root.join(name)) {
            let inside = settings.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
            for text in inside.chain([settings]).filter_map(|file| reading::text(&file)) {
                let settings =
                    jsonc_parser::parse_to_serde_value(text.trim_start_matches('\u{feff}'), &Default::default());
                search.add_hook_commands(&settings.unwrap_or_default());
            }
        }
        search.found
    }
}

impl Search<'_> {
    fn read_git_config(&mut self, file: &Path, depth: usize, is_conditional: bool) {
        for (key, value) in GitConfig::read(file).entries() {
            let is_include_if = key.starts_with("includeif.") && key.ends_with(".path");
            if key == "include.path" || is_include_if {
                let included = self.resolve(value, file.parent().unwrap_or(file));
                if depth < MAX_INCLUDE_DEPTH && self.found.git_configs.len() < MAX_GIT_CONFIGS {
                    self.found.git_configs.push(included.clone());
                    self.read_git_config(&included, depth + 1, is_conditional || is_include_if);
                }
            } else if key == "core.hookspath" {
                let (folder, known) = (self.resolve(value, self.root), self.found.hooks_folders.len());
                self.found.hooks_folders.insert(if is_conditional { 0 } else { known }, folder);
            } else if LISTED.git_commands.iter().any(|pattern| aforge_core::wildcard(pattern, key)) {
                self.add_scripts(value);
            }
        }
    }

    fn resolve(&self, path: &str, base: &Path) -> PathBuf {
        real_path(&path.strip_prefix("~/").map_or_else(|| base.join(path), |rest| self.home.join(rest)))
    }

    fn add_hook_commands(&mut self, settings: &Value) {
        match settings {
            Value::Array(items) => items.iter().for_each(|item| self.add_hook_commands(item)),
            Value::Object(fields) => {
                // A server in the project is what the developer is working on.
                for (key, field) in fields.iter().filter(|(key, _)| *key != "mcpServers") {
                    match field.as_str() {
                        Some(command) if key == "command" || key == "bash" => self.add_scripts(command),
                        _ => self.add_hook_commands(field),
                    }
                }
            }
            _ => {}
        }
    }

    /// Adds each word of a command that is one of the project's scripts. A variable before it stands for the root.
    fn add_scripts(&mut self, command: &str) {
        for word in command.replace(['"', '\''], "").split([' ', '\t', '\n', ';', '|', '&', '!']) {
            let is_from_root = word.starts_with('$') || word.contains(")/");
            let path = if is_from_root { word.split_once('/').map_or("", |(_, rest)| rest) } else { word };
            let has_ending = path.rsplit_once('.').is_some_and(|(_, ending)| SCRIPT_ENDINGS.contains(&ending));
            if !has_ending && !path.contains('/') {
                continue;
            }
            let script = self.resolve(path, self.root);
            let is_program = || script.is_file() && rustix::fs::access(&script, rustix::fs::Access::EXEC_OK).is_ok();
            let is_own = |inside: &Path| !inside.ancestors().any(Project::is_named_like_build_output);
            if script.strip_prefix(self.root).is_ok_and(is_own) && (has_ending || is_program()) {
                self.found.scripts.push(script);
            }
        }
    }
}
