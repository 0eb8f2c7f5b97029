//! Finds the installed hooks, and whatever would make an agent skip one.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::install::Wanted;
use super::other_ways::NO_SKILL_SHELL;
use super::{Agent, Launcher, Level, levels, read_settings, texts};
use crate::{Engine, EngineError};

pub struct Installation {
    pub agent: Agent,
    pub file: PathBuf,
    /// Each of these switches the hook off, or keeps it from working.
    pub faults: Vec<String>,
    pub cautions: Vec<String>,
}

/// Each setting, with the value that switches hooks off.
const SWITCHES: [(Agent, &str, bool); 9] = [
    (Agent::Claude, "/disableAllHooks", true),
    (Agent::Claude, "/allowManagedHooksOnly", true),
    (Agent::Codex, "/features/hooks", false),
    (Agent::Codex, "/allow_managed_hooks_only", true),
    (Agent::Gemini, "/hooksConfig/enabled", false),
    (Agent::Copilot, "/disableAllHooks", true),
    (Agent::Factory, "/hooksDisabled", true),
    (Agent::Factory, "/hooks/hooksDisabled", true),
    (Agent::Factory, "/allowManagedHooksOnly", true),
];
/// Only a person can start an agent so, since one that a command starts is inside the sandbox.
const FLAGS_THAT_SKIP: [(Agent, &str); 3] = [
    (
        Agent::Claude,
        "`claude --bare` and `--safe-mode` skip your hooks, and so can `--settings` and `--setting-sources`",
    ),
    (Agent::Codex, "`codex --disable hooks` and `codex exec --ignore-user-config` skip your hooks"),
    (Agent::Opencode, "`opencode --pure` runs with no plugins, and so with no gate"),
];

impl Agent {
    /// Returns the command that brings this agent's hook up to date, if it is not as this aforge would write it.
    pub fn command_to_update(self, home: &Path, project: Option<&Path>) -> Option<String> {
        let is_stale = |level: &Level<'_>| self.stale_files(*level, home).is_ok_and(|files| !files.is_empty());
        levels(project)
            .filter(|level| self.is_hooked(*level, home))
            .find(is_stale)
            .map(|level| self.install_command(level))
    }

    /// Says whether a hook that is up to date will mask what the agent reads.
    pub(crate) fn masks_reads(self, home: &Path, project: Option<&Path>) -> bool {
        let is_current =
            |level| self.is_hooked(level, home) && self.stale_files(level, home).is_ok_and(|it| it.is_empty());
        self.replaces_reads() && levels(project).any(is_current)
    }

    fn stale_files(self, level: Level<'_>, home: &Path) -> Result<Vec<PathBuf>, EngineError> {
        let edits = self.edits(level, home, Wanted::Hooked { launcher: &Launcher::current()?, exempts: false })?;
        Ok(edits.into_iter().filter(|edit| edit.before != edit.after).map(|edit| edit.path).collect())
    }

    fn install_command(self, level: Level<'_>) -> String {
        match level {
            Level::User => format!("aforge install {self}"),
            Level::Project(_) => format!("aforge install {self} --project"),
            Level::System => format!("aforge install {self} --system"),
        }
    }
}

pub fn installations(engine: &Engine, project: Option<&Path>) -> Result<Vec<Installation>, EngineError> {
    let (home, launcher, mut found) = (&engine.folders.home, Launcher::current()?, Vec::new());
    for &agent in Agent::ALL {
        for level in levels(project).filter(|level| agent.is_hooked(*level, home)) {
            let mut installation =
                Installation { agent, file: agent.hook_file(level, home), faults: Vec::new(), cautions: Vec::new() };
            if let Err(error) = installation.examine(level, home, project, &launcher) {
                installation.faults.push(error.to_string());
            }
            found.push(installation);
        }
    }
    Ok(found)
}

impl Installation {
    fn examine(
        &mut self,
        level: Level<'_>,
        home: &Path,
        project: Option<&Path>,
        launcher: &Launcher,
    ) -> Result<(), EngineError> {
        let agent = self.agent;
        for file in agent.stale_files(level, home)? {
            let command = agent.install_command(level);
            self.faults.push(format!("{} is not as this aforge would write it; run `{command}`", file.display()));
        }

        for owner in levels(project) {
            for file in agent.settings_files(owner, home) {
                let settings = read_settings(&file)?;
                if level != Level::System || owner == Level::System {
                    self.look_for_switches(&settings, &file, level == Level::System);
                }
                for (pointer, key) in
                    [("/hooksConfig/disabled", "hooksConfig.disabled"), ("/disabledPlugins", "disabledPlugins")]
                {
                    if texts(settings.pointer(pointer)).any(|name| name.contains("aforge")) {
                        self.faults.push(format!("`{key}` in {} names the hook; remove it there", file.display()));
                    }
                }
            }
        }
        let users = |name: &str| read_settings(&agent.folder(Level::User, home).join(name));
        let is_trusted = match (agent, level) {
            (Agent::Codex, Level::Project(root)) => {
                let trust = users("config.toml")?
                    .get("projects")
                    .and_then(|projects| projects.get(root.to_str()?)?.get("trust_level").cloned());
                trust.is_some_and(|trust| trust == "trusted")
            }
            (Agent::Copilot, Level::Project(root)) => {
                texts(users("config.json")?.get("trustedFolders")).any(|folder| root.starts_with(folder))
            }
            _ => true,
        };
        self.faults.extend(
            (!is_trusted)
                .then(|| format!("{agent} skips a project's hooks until you trust the folder in {agent} itself")),
        );
        self.cautions
            .extend(FLAGS_THAT_SKIP.iter().filter(|(owner, _)| *owner == agent).map(|(_, text)| (*text).to_owned()));
        if matches!(agent, Agent::Codex | Agent::Copilot) {
            self.cautions.push(format!(
                "{agent} lets no hook mask the error of a failed MCP call; `aforge mcp import` puts its servers behind aforge, which does"
            ));
        }
        if project.is_some_and(|root| launcher.binary().starts_with(root)) || launcher.binary().starts_with("/tmp") {
            self.cautions
                .push(format!("commands can replace {}; install aforge outside the project and /tmp", launcher.binary));
        }
        Ok(())
    }

    fn look_for_switches(&mut self, settings: &Value, file: &Path, is_managed: bool) {
        let (agent, file) = (self.agent, file.display());
        let is_set = |key: &str, value: bool| settings.pointer(key) == Some(&Value::Bool(value));
        let applying = SWITCHES
            .iter()
            .filter(|(owner, key, _)| *owner == agent && !(is_managed && key.to_lowercase().contains("managed")));
        for (_, key, value) in applying.filter(|(_, key, value)| is_set(key, *value)) {
            let key = key.trim_start_matches('/').replace('/', ".");
            self.faults.push(format!(
                "`{key}` is {value} in {file}, which switches the hook off; remove it, or install with --system"
            ));
        }
        if settings.pointer("/hooks/state").and_then(Value::as_object).is_some_and(|states| {
            states.iter().any(|(key, state)| {
                key.starts_with(&format!("{}:pre_", self.file.display()))
                    && state.get("enabled") == Some(&Value::Bool(false))
            })
        }) {
            self.faults.push(format!("{file} disables a hook from this file; enable it with /hooks in Codex"));
        }
        if agent == Agent::Claude && settings.get(NO_SKILL_SHELL) == Some(&Value::Bool(false)) {
            self.faults.push(format!(
                "`{NO_SKILL_SHELL}` is false in {file}, so a skill runs commands with no hook; remove it"
            ));
        }
        let is_on = |key: &&str| settings.get(key).is_some_and(|value| *value != Value::Bool(false));
        for key in ["formatter", "lsp"].into_iter().filter(is_on).filter(|_| agent == Agent::Opencode) {
            self.cautions
                .push(format!("{file} turns on `{key}`, which runs the project's own tools with no hook; turn it off"));
        }
        let is_exempt = texts(settings.pointer("/sandbox/excludedCommands")).any(|command| command.contains("aforge"));
        if is_set("/sandbox/enabled", true) && !is_exempt {
            self.cautions.push(format!(
                "{file} turns on {agent}'s own sandbox, where aforge cannot run; run `aforge install {agent} --exempt`"
            ));
        }
        if is_set("/security/toolSandboxing", true) {
            self.cautions
                .push(format!("{file} turns on `security.toolSandboxing`, where aforge cannot run; turn it off"));
        }
    }
}
