//! The result of a call, as an agent shows it to its hook, and the answer that puts another in its place.

use aforge_core::Secrets;
use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::json_text::strings;
use super::{Agent, AgentCall};

/// A longer string with no space in it is an image or the like.
const MAX_WORD_LEN: usize = 64 << 10;
const WITHHELD: &str = "aforge could not look for secrets in this call's result, so it is withheld";

/// What a call returned, as JSON.
#[derive(Clone, Copy)]
pub struct CallResult<'a> {
    pub(super) json: &'a str,
    /// Few agents let a hook replace what a failed call said.
    pub(super) is_failure: bool,
}

/// The fields of an answer that may hold a whole result, and so stay text.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Answer<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    hook_event_name: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    additional_context: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    updated_tool_output: Option<&'a RawValue>,
    #[serde(skip_serializing_if = "Option::is_none")]
    modified_result: Option<&'a RawValue>,
}

impl CallResult<'_> {
    /// Returns the text in it that a model would read.
    pub fn text(self) -> String {
        let mut text = String::new();
        for string in strings(self.json).filter(|string| string.key != "type") {
            if string.text.len() <= MAX_WORD_LEN || string.text.contains(' ') {
                text.push_str(if text.is_empty() { "" } else { "\n" });
                text.push_str(&string.text);
            }
        }
        text
    }

    /// Returns the same JSON with a mask in place of each secret, or `None` if it has none.
    pub fn masked(self, secrets: &Secrets) -> Option<String> {
        let (mut masked, mut position) = (String::new(), 0);
        for string in strings(self.json).filter(|string| !secrets.find(string.text.as_bytes()).is_empty()) {
            masked.push_str(self.json.get(position..string.range.start)?);
            masked.push_str(&Value::from(secrets.mask(&string.text)).to_string());
            position = string.range.end;
        }
        (position > 0).then(|| masked + self.json.get(position..).unwrap_or_default())
    }
}

impl Agent {
    /// Says whether the agent lets a hook replace the result of a read or a search.
    pub fn replaces_reads(self) -> bool {
        !matches!(self, Self::Cursor | Self::Factory)
    }

    /// Returns the answer that ends the turn before the model is sent the error of `tool`, which holds `secret`.
    pub fn stop_for_secret(self, tool: &str, secret: &str) -> Value {
        let reason = format!(
            "aforge stopped this turn: the error from {tool} holds {secret}, and Claude Code lets no hook mask an error. \
             The model has not seen it, and your next prompt would send it, so use /rewind or /clear first."
        );
        json!({"continue": false, "stopReason": reason})
    }

    /// Returns the answer that keeps a result from the model, when it could not be looked at.
    pub fn withholding(self, cause: &str) -> Value {
        let reason = format!("{WITHHELD}: {cause}");
        match self {
            // Claude Code ignores a result that is not in its tool's own form.
            Self::Claude => json!({"continue": false, "stopReason": reason}),
            Self::Codex => json!({"decision": "block", "reason": reason}),
            Self::Gemini => json!({"decision": "deny", "reason": reason}),
            Self::Copilot => json!({"modifiedResult": {"resultType": "success", "textResultForLlm": reason}}),
            Self::Opencode | Self::Cline => json!({"withheld": reason}),
            Self::Cursor | Self::Factory => json!({}),
        }
    }
}

impl AgentCall<'_> {
    /// Returns the answer that gives the model `masked` in place of the result, and `warning` beside it.
    pub fn reply_to_result(&self, masked: Option<String>, warning: Option<&str>) -> serde_json::Result<Option<String>> {
        let is_failure = self.result.is_some_and(|result| result.is_failure);
        let is_replaceable = self.agent == Agent::Opencode || !(is_failure || self.agent == Agent::Factory);
        let masked = masked.filter(|_| is_replaceable).map(RawValue::from_string).transpose()?;
        let masked = masked.as_deref();
        if masked.is_none() && warning.is_none() {
            return Ok(None);
        }
        let answer = match (self.agent, masked) {
            (Agent::Codex | Agent::Gemini, Some(masked)) => {
                let text = CallResult { json: masked.get(), is_failure: false }.text();
                let reason =
                    format!("The call was carried out. This is its result, with secrets masked by aforge:\n{text}");
                let decision = if self.agent == Agent::Codex { "block" } else { "deny" };
                json!({"decision": decision, "reason": reason + warning.unwrap_or_default()}).to_string()
            }
            (Agent::Claude | Agent::Codex | Agent::Gemini | Agent::Factory, _) => {
                let hook_event_name = self.event.as_deref().or(self.agent.events().get(1).map(|(after, _)| *after));
                let inner = Answer {
                    hook_event_name,
                    additional_context: warning,
                    updated_tool_output: masked,
                    ..Answer::default()
                };
                format!(r#"{{"hookSpecificOutput":{}}}"#, serde_json::to_string(&inner)?)
            }
            (Agent::Copilot | Agent::Opencode | Agent::Cline, _) => serde_json::to_string(&Answer {
                additional_context: warning,
                modified_result: masked,
                ..Answer::default()
            })?,
            (Agent::Cursor, _) => {
                // Cursor sends the result as a string of JSON, and takes an object back.
                let inner: Option<String> = masked.and_then(|masked| serde_json::from_str(masked.get()).ok());
                let object = inner.as_deref().and_then(|inner| serde_json::from_str::<&RawValue>(inner).ok());
                let output = object.or(masked).map(|output| format!(r#","updated_mcp_tool_output":{output}"#));
                format!(
                    r#"{{"additional_context":{}{}}}"#,
                    json!(warning.unwrap_or_default()),
                    output.unwrap_or_default()
                )
            }
        };
        Ok(Some(answer))
    }
}
