//! The settings that close an agent's ways of running code with no hook, and how to take them out again.

use jsonc_parser::cst::CstObject;
use serde_json::{Value, json};

use super::Agent;
use super::settings_edits::{as_input, edit_object, put_in_list};

/// Claude Code runs the shell lines in a skill or a slash command as it loads that.
pub(super) const NO_SKILL_SHELL: &str = "disableSkillShellExecution";
const EXCLUDED_VARIABLES: &str = "excludedEnvVars";
/// A list of the user's takes the place of this one.
const EXCLUDED_BY_DEFAULT: [&str; 2] = ["DEBUG", "DEBUG_MODE"];
/// Gemini CLI gives the variables in a project's `.env` to its hooks and its servers. These would choose what they run.
const RISKY_VARIABLES: &str = "
    AFORGE_HOME AFORGE_SANDBOX AFORGE_DATABASE_URL XDG_CONFIG_HOME XDG_STATE_HOME XDG_CACHE_HOME XDG_DATA_HOME
    BASH_ENV ENV SHELLOPTS BASHOPTS PS4 ZDOTDIR LD_PRELOAD LD_AUDIT LD_LIBRARY_PATH GCONV_PATH
    NODE_OPTIONS NODE_PATH PYTHONPATH PYTHONHOME PYTHONWARNINGS PERL5OPT PERL5LIB RUBYOPT RUBYLIB JAVA_TOOL_OPTIONS
    GIT_DIR GIT_EXEC_PATH GIT_CONFIG_GLOBAL GIT_CONFIG_SYSTEM GIT_CONFIG_COUNT GIT_CONFIG_PARAMETERS GIT_SSH GIT_SSH_COMMAND
    GIT_ASKPASS GIT_EXTERNAL_DIFF SSH_ASKPASS EDITOR VISUAL BROWSER
    GEMINI_CLI_HOME GEMINI_CLI_SYSTEM_SETTINGS_PATH GEMINI_CLI_SYSTEM_DEFAULTS_PATH GEMINI_SANDBOX GEMINI_SANDBOX_PROXY_COMMAND";

impl Agent {
    pub(super) fn close_other_ways(self, settings: &CstObject) -> Option<()> {
        match self {
            Self::Claude => set(settings, NO_SKILL_SHELL, Some(&Value::Bool(true))),
            Self::Gemini => edit_object(settings, "advanced", |advanced| {
                let defaults = EXCLUDED_BY_DEFAULT.iter().filter(|_| advanced.get(EXCLUDED_VARIABLES).is_none());
                let wanted: Vec<Value> =
                    defaults.copied().chain(RISKY_VARIABLES.split_whitespace()).map(Value::from).collect();
                let list = advanced.array_value_or_create(EXCLUDED_VARIABLES)?;
                let listed: Vec<Value> = list.elements().iter().filter_map(|item| item.to_serde_value()).collect();
                wanted.iter().filter(|name| !listed.contains(name)).for_each(|name| _ = list.append(as_input(name)));
                Some(())
            })?,
            _ => {}
        }
        Some(())
    }

    /// Leaves those settings as they were in `original`, before aforge was installed.
    pub(super) fn reopen_other_ways(self, settings: &CstObject, original: &Value) -> Option<()> {
        match self {
            Self::Claude => set(settings, NO_SKILL_SHELL, original.get(NO_SKILL_SHELL)),
            Self::Gemini => edit_object(settings, "advanced", |advanced| {
                let before = original.get("advanced").and_then(|it| it.get(EXCLUDED_VARIABLES)?.as_array());
                let is_added = |name: &Value| {
                    RISKY_VARIABLES.split_whitespace().any(|risky| name == risky)
                        && !before.is_some_and(|it| it.contains(name))
                };
                put_in_list(advanced, EXCLUDED_VARIABLES, None, is_added)?;
                let left = advanced.get(EXCLUDED_VARIABLES).and_then(|list| list.value()?.to_serde_value());
                if before.is_none() && left == Some(json!(EXCLUDED_BY_DEFAULT)) {
                    set(advanced, EXCLUDED_VARIABLES, None);
                }
                Some(())
            })?,
            _ => {}
        }
        Some(())
    }
}

fn set(settings: &CstObject, key: &str, value: Option<&Value>) {
    match (settings.get(key), value.map(as_input)) {
        (Some(property), Some(value)) => property.set_value(value),
        (Some(property), None) => property.remove(),
        (None, Some(value)) => _ = settings.append(key, value),
        (None, None) => {}
    }
}
