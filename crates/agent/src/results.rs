//! A tool's result, as the agent loop and the person watching it need it.

use aforge_core::{Decision, mask_secrets};
use aforge_engine::{MayBeHeld, Refusal};

/// What came of one call of a tool.
pub enum ToolResult {
    /// The tool did its work, which may itself have failed.
    Done(ToolOutput),
    /// The gate held or denied the call.
    Refused(Box<Refusal>),
    /// The call could not be made, for this reason.
    Failed(String),
}

/// What a tool gave back.
pub struct ToolOutput {
    /// The result in the few words that a model needs.
    pub words: String,
    /// For a command, its output and any exit status but 0, for the person to see.
    pub transcript: Option<String>,
    /// Whether the tool reported an error of its own.
    pub is_error: bool,
    /// The id of the run, if it changed files.
    pub changing_run: Option<String>,
    /// Whether the result seems to hold orders for a model.
    pub is_flagged: bool,
    /// Whether it is a secret that a person approved reading.
    pub is_approved_secret: bool,
}

impl ToolOutput {
    /// Returns a result that is only words.
    pub fn of_words(words: String) -> Self {
        Self {
            words,
            transcript: None,
            is_error: false,
            changing_run: None,
            is_flagged: false,
            is_approved_secret: false,
        }
    }
}

impl ToolResult {
    /// Returns the result as a model is told it.
    pub fn in_words(&self) -> String {
        let refusal = match self {
            Self::Done(output) => return output.words.clone(),
            Self::Failed(cause) => return format!("failed: {cause}"),
            Self::Refused(refusal) => refusal,
        };
        let ruling = &refusal.ruling;
        let mut words = format!("{}: {}. It did not run.", ruling.decision.word(), mask_secrets(&ruling.reason));
        if let Some(ticket) = refusal.holding_ticket() {
            words += &format!(" A person can allow it with `aforge approve {}`.", ticket.id);
        }
        if let Some(safer) = ruling.findings.first().and_then(|worst| worst.instead.as_ref()) {
            words += &format!(" Safer: {safer}.");
        }
        words
    }

    /// Says whether the gate held the call.
    pub fn is_held(&self) -> bool {
        matches!(self, Self::Refused(refusal) if refusal.ruling.decision == Decision::Hold)
    }

    /// Returns the id of the run, if the call changed files.
    pub fn changing_run(&self) -> Option<&str> {
        match self {
            Self::Done(output) => output.changing_run.as_deref(),
            Self::Refused(_) | Self::Failed(_) => None,
        }
    }
}

impl MayBeHeld for ToolResult {
    fn holding_tickets(&self) -> Vec<String> {
        match self {
            Self::Refused(refusal) => refusal.holding_tickets(),
            Self::Done(_) | Self::Failed(_) => Vec::new(),
        }
    }
}
