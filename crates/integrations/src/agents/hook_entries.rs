//! What aforge puts into each agent's settings.

use std::path::Path;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::{Agent, Launcher};

/// Long, because an agent lets a call through when its hook times out. The hook has a shorter deadline of its own.
const TIMEOUT_SECONDS: u32 = 3600;

/// Whether a file, or an entry in one, holds aforge's hook.
pub(super) fn is_ours(agent: Agent, text: &str) -> bool {
    text.contains(&format!(" hook {agent}")) && text.contains("aforge")
}

impl Agent {
    /// Most agents run the call if their hook is missing or killed, and block it only on status 2.
    pub fn hook_line(self, launcher: &Launcher) -> String {
        format!(
            "{} || {{ echo aforge failed, so this call is refused >&2; exit 2; }}",
            launcher.line(["hook", &self.to_string()])
        )
    }

    fn after_line(self, launcher: &Launcher) -> String {
        format!("{} || true # aforge", launcher.line(["hook", &self.to_string(), "--after"]))
    }

    /// The events before and after a tool call.
    pub(super) fn events(self) -> [&'static str; 2] {
        match self {
            Self::Gemini => ["BeforeTool", "AfterTool"],
            Self::Copilot => ["preToolUse", "postToolUse"],
            _ => ["PreToolUse", "PostToolUse"],
        }
    }

    /// One entry for each event. There is no matcher, so that a tool added later is seen too.
    pub(super) fn entries(self, launcher: &Launcher) -> [Value; 2] {
        let entry = |line: String, blocks: bool| match self {
            Self::Copilot => json!({"type": "command", "bash": line, "timeoutSec": TIMEOUT_SECONDS}),
            Self::Gemini => json!({"hooks": [{"type": "command", "command": line, "timeout": TIMEOUT_SECONDS * 1000}]}),
            Self::Claude if blocks => {
                json!({"hooks": [{"type": "command", "command": line, "timeout": TIMEOUT_SECONDS, "onFailure": "block"}]})
            }
            _ => json!({"hooks": [{"type": "command", "command": line, "timeout": TIMEOUT_SECONDS}]}),
        };
        [entry(self.hook_line(launcher), true), entry(self.after_line(launcher), false)]
    }
}

/// A project can disable any of Gemini's hooks by name, even the machine's. A name already in `settings` is kept.
pub(super) fn unguessable_name(settings: &str) -> Option<String> {
    let is_name = |text: &&str| {
        text.strip_prefix("aforge-").is_some_and(|rest| rest.len() == 16 && u64::from_str_radix(rest, 16).is_ok())
    };
    settings
        .split('"')
        .find(is_name)
        .map(str::to_owned)
        .or_else(|| Some(format!("aforge-{:016x}", getrandom::u64().ok()?)))
}

pub(super) fn opencode_plugin(launcher: &Launcher) -> String {
    let [before, after] = [Agent::Opencode.hook_line(launcher), Agent::Opencode.after_line(launcher)].map(Value::from);
    include_str!("opencode.js").replacen("\"AFTER\"", &after.to_string(), 1).replacen(
        "\"BEFORE\"",
        &before.to_string(),
        1,
    )
}

/// Codex skips a hook unless its settings hold that hook's hash, under a key that names its place.
pub(super) fn codex_trust(file: &Path, settings: &Value) -> Vec<(String, String)> {
    let mut trusted = Vec::new();
    for (event, name) in Agent::Codex.events().into_iter().zip(["pre_tool_use", "post_tool_use"]) {
        let groups = settings.pointer(&format!("/hooks/{event}")).and_then(Value::as_array).into_iter().flatten();
        for (index, group) in groups.enumerate().filter(|(_, group)| is_ours(Agent::Codex, &group.to_string())) {
            let [command, timeout] = ["command", "timeout"].map(|key| group.pointer(&format!("/hooks/0/{key}")));
            let hook = json!({"event_name": name, "hooks": [{"async": false, "command": command, "timeout": timeout, "type": "command"}]});
            let hash = Sha256::digest(aforge_core::canonical_json(&hook).unwrap_or_default());
            trusted.push((format!("{}:{name}:{index}:0", file.display()), format!("sha256:{hash:x}")));
        }
    }
    trusted
}
