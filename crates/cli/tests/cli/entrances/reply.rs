//! What a caller is told, read from each of the forms that the entrances give it in.

use serde_json::Value;

use crate::machine::Done;

/// What the caller is told became of its action.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Status {
    Done,
    Failed,
    Held,
    Denied,
}

pub(super) struct Reply {
    pub status: Status,
    /// This is `None` where the entrance does not pass on the action's own verdict.
    pub verdict: Option<String>,
    /// The reply as it came, for the message about a miss.
    pub text: String,
}

impl Reply {
    pub(super) fn of_exit(done: &Done) -> Self {
        let status = match done.status {
            0 => Status::Done,
            75 => Status::Held,
            77 => Status::Denied,
            _ => Status::Failed,
        };
        Self { status, verdict: None, text: format!("{done:?}") }
    }

    pub(super) fn of_tool(answer: &Value) -> Self {
        let status = match answer["status"].as_str() {
            Some("held") => Status::Held,
            Some("denied") => Status::Denied,
            Some("failed" | "unavailable") => Status::Failed,
            _ if answer["exit_code"].as_f64().is_some_and(|exit| exit != 0.0) => Status::Failed,
            _ => Status::Done,
        };
        Self { status, verdict: answer["verdict"].as_str().map(str::to_owned), text: answer.to_string() }
    }

    pub(super) fn of_mcp(result: &Value) -> Self {
        if let Some(answer) = result.get("structuredContent") {
            return Self::of_tool(answer);
        }
        assert_eq!(result["isError"], true, "{result}");
        Self { status: Status::Failed, verdict: None, text: result.to_string() }
    }

    /// Reads the answer that a script printed, or else the reason that the script did not run.
    pub(super) fn of_script(result: &Value) -> Self {
        match serde_json::from_str(result["stdout"].as_str().unwrap_or_default()) {
            Ok(answer) => Self::of_tool(&answer),
            Err(_) => Self::of_tool(result),
        }
    }

    /// Reads what a model is told. That begins with a plain word, or with a line of JSON.
    pub(super) fn of_words(text: &str) -> Self {
        let words = [("held", Status::Held), ("denied", Status::Denied), ("failed", Status::Failed)];
        let status = match words.into_iter().find(|(word, _)| text.starts_with(word)) {
            Some((_, status)) => status,
            None => Self::of_tool(&serde_json::from_str(text.lines().next().unwrap()).unwrap_or_default()).status,
        };
        Self { status, verdict: None, text: text.to_owned() }
    }
}
