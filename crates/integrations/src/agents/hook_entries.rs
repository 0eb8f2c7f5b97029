//! What aforge puts into each agent's settings.

use std::path::Path;

use aforge_core::shell_quote;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::{Agent, Launcher};

/// Long, because an agent lets a call through when its hook times out. The hook has a shorter deadline of its own.
const TIMEOUT_SECONDS: u32 = 3600;

/// The moments at which an agent runs aforge's hook.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Moment {
    /// A call is about to be carried out.
    Before,
    /// A call has returned, or failed.
    After,
    /// The results of some calls are about to go to the model.
    Batch,
    /// The user has sent a prompt.
    Prompt,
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
        self.withholding_line(&launcher.line(["hook", &self.to_string(), "--after"]))
    }

    /// A turn goes on even if its prompt cannot be kept.
    fn line_for(self, launcher: &Launcher, moment: Moment) -> String {
        let line = |flag: &str| launcher.line(["hook", &self.to_string(), flag]);
        match moment {
            Moment::Before => self.hook_line(launcher),
            Moment::After => self.after_line(launcher),
            Moment::Batch => self.withholding_line(&line("--batch")),
            Moment::Prompt => format!("{} || true # aforge", line("--prompt")),
        }
    }

    fn withholding_line(self, line: &str) -> String {
        let withheld = shell_quote(self.withholding("aforge failed").to_string().as_bytes());
        format!("{line} || echo {withheld} # aforge")
    }

    /// Returns the agent's name for each event that is hooked.
    pub(super) fn events(self) -> &'static [(&'static str, Moment)] {
        use Moment::{After, Batch, Before, Prompt};
        match self {
            Self::Claude => &[
                ("PreToolUse", Before),
                ("PostToolUse", After),
                ("PostToolUseFailure", After),
                ("PostToolBatch", Batch),
                ("UserPromptSubmit", Prompt),
            ],
            Self::Gemini => &[("BeforeTool", Before), ("AfterTool", After), ("BeforeAgent", Prompt)],
            Self::Copilot => &[
                ("preToolUse", Before),
                ("postToolUse", After),
                ("postToolUseFailure", After),
                ("userPromptSubmitted", Prompt),
            ],
            Self::Cursor => &[
                ("preToolUse", Before),
                ("postToolUse", After),
                ("postToolUseFailure", After),
                ("beforeSubmitPrompt", Prompt),
            ],
            _ => &[("PreToolUse", Before), ("PostToolUse", After), ("UserPromptSubmit", Prompt)],
        }
    }

    /// Returns the entry for one event. There is no matcher, so that a tool added later is seen too.
    pub(super) fn entry(self, launcher: &Launcher, moment: Moment) -> Value {
        let line = self.line_for(launcher, moment);
        let is_before = moment == Moment::Before;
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
        let places = [("\"PROMPT\"", Moment::Prompt), ("\"AFTER\"", Moment::After), ("\"BEFORE\"", Moment::Before)];
        places.into_iter().fold(source.to_owned(), |source, (place, moment)| {
            source.replacen(place, &Value::from(self.line_for(launcher, moment)).to_string(), 1)
        })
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
    for ((event, _), name) in Agent::Codex.events().iter().zip(["pre_tool_use", "post_tool_use", "user_prompt_submit"])
    {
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
