//! Finds the installed hooks, and whatever would make an agent skip one.

use std::path::{Path, PathBuf};

use serde_json::Value;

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
const SWITCHES: [(Agent, &str, bool); 6] = [
    (Agent::Claude, "/disableAllHooks", true),
    (Agent::Claude, "/allowManagedHooksOnly", true),
    (Agent::Codex, "/features/hooks", false),
    (Agent::Codex, "/allow_managed_hooks_only", true),
    (Agent::Gemini, "/hooksConfig/enabled", false),
    (Agent::Copilot, "/disableAllHooks", true),
];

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
        let flag = match level {
            Level::User => "",
            Level::Project(_) => " --project",
            Level::System => " --system",
        };
        let stale =
            agent.edits(level, home, Some(launcher), false)?.into_iter().filter(|edit| edit.before != edit.after);
        self.faults.extend(stale.map(|edit| {
            format!("{} is not as this aforge would write it; run `aforge install {agent}{flag}`", edit.path.display())
        }));

        for owner in levels(project) {
            for file in agent.settings_files(owner, home) {
                let settings = read_settings(&file)?;
                if level != Level::System || owner == Level::System {
                    self.look_for_switches(&settings, &file, level == Level::System);
                }
                if texts(settings.pointer("/hooksConfig/disabled")).any(|name| name.contains("aforge")) {
                    self.faults
                        .push(format!("`hooksConfig.disabled` in {} names the hook; remove it there", file.display()));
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
        if agent == Agent::Opencode {
            self.cautions.push("`opencode --pure` runs with no plugins, and so with no gate".to_owned());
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
