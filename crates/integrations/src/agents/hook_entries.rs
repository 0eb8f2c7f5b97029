//! What aforge puts into each agent's settings.

use std::path::Path;

use aforge_core::shell_quote;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::{Agent, Launcher};

/// Long, because an agent lets a call through when its hook times out. The hook has a shorter deadline of its own.
const TIMEOUT_SECONDS: u32 = 3600;

/// An agent's names for the moments around a tool call.
pub(super) struct Events {
    pub before: &'static str,
    pub after: &'static str,
    /// With none, `after` comes for a call that failed too, or nothing does.
    pub after_failure: Option<&'static str>,
}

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

    /// If the hook is missing or killed, the shell gives the answer that withholds the result.
    pub fn after_line(self, launcher: &Launcher) -> String {
        let withheld = shell_quote(self.withholding("aforge failed").to_string().as_bytes());
        format!("{} || echo {withheld} # aforge", launcher.line(["hook", &self.to_string(), "--after"]))
    }

    pub(super) fn events(self) -> Events {
        let (before, after, after_failure) = match self {
            Self::Claude => ("PreToolUse", "PostToolUse", Some("PostToolUseFailure")),
            Self::Gemini => ("BeforeTool", "AfterTool", None),
            Self::Copilot | Self::Cursor => ("preToolUse", "postToolUse", Some("postToolUseFailure")),
            _ => ("PreToolUse", "PostToolUse", None),
        };
        Events { before, after, after_failure }
    }

    /// Returns the entry for one event. There is no matcher, so that a tool added later is seen too.
    pub(super) fn entry(self, launcher: &Launcher, is_before: bool) -> Value {
        let line = if is_before { self.hook_line(launcher) } else { self.after_line(launcher) };
        match self {
            Self::Copilot => json!({"type": "command", "bash": line, "timeoutSec": TIMEOUT_SECONDS}),
            Self::Cursor => json!({"command": line, "timeout": TIMEOUT_SECONDS, "failClosed": is_before}),
            Self::Gemini => json!({"hooks": [{"type": "command", "command": line, "timeout": TIMEOUT_SECONDS * 1000}]}),
            Self::Claude if is_before => {
                json!({"hooks": [{"type": "command", "command": line, "timeout": TIMEOUT_SECONDS, "onFailure": "block"}]})
            }
            _ => json!({"hooks": [{"type": "command", "command": line, "timeout": TIMEOUT_SECONDS}]}),
        }
    }

    /// Returns the source of the plugin that is the hook of OpenCode or of Cline.
    pub(super) fn plugin(self, launcher: &Launcher) -> String {
        let source = if self == Self::Cline { include_str!("cline.js") } else { include_str!("opencode.js") };
        let [before, after] =
            [self.hook_line(launcher), self.after_line(launcher)].map(|line| Value::from(line).to_string());
        source.replacen("\"AFTER\"", &after, 1).replacen("\"BEFORE\"", &before, 1)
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

/// Codex skips a hook unless its settings hold that hook's hash, under a key that names its place.
pub(super) fn codex_trust(file: &Path, settings: &Value) -> Vec<(String, String)> {
    let mut trusted = Vec::new();
    let events = Agent::Codex.events();
    for (event, name) in [(events.before, "pre_tool_use"), (events.after, "post_tool_use")] {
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
