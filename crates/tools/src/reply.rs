//! What a tool gives back. A transport turns this into JSON, and an agent or a plan reads it as it is.

use aforge_agent::{ToolOutput, ToolResult};
use aforge_core::{Decision, EffectKind, FileChanges, Ruling, Verdict};
use aforge_engine::{Completed, Refusal};
use serde_json::{Map, Value, json};

use crate::json::injection_warning;

/// These fields hold text that a model reads as it is, and not as JSON.
const TEXT_FIELDS: [&str; 2] = ["content", "diff"];

/// A tool's reply. A call that has none has a [`ToolError`](crate::ToolError).
#[must_use]
pub enum ToolReply {
    /// The tool did its work.
    Answered(Box<ToolAnswer>),
    /// The gate held or denied the call.
    Refused(Box<Refusal>),
    /// This release cannot do what was asked, for this reason.
    Unavailable(String),
}

/// The result of a tool's work.
pub struct ToolAnswer {
    /// The run, if the work was an action. Only then does the reply have a verdict.
    pub run: Option<JudgedRun>,
    /// How a command or a script ended, and what it printed.
    pub command: Option<CommandOutput>,
    /// Whether a federated tool answered with an error.
    pub is_error: bool,
    /// The signs that the result holds orders for a model.
    pub injection_signs: Vec<&'static str>,
    /// The rest of the result, which differs from tool to tool.
    pub fields: Map<String, Value>,
}

/// An action that the judge allowed, or that a person approved.
#[derive(Clone)]
pub struct JudgedRun {
    pub id: String,
    /// The verdict under which it ran. An approval turns a hold into SEAL.
    pub verdict: Verdict,
    pub changes: FileChanges,
    /// Whether it reads a secret, which a person or their policy has allowed.
    pub reads_secret: bool,
}

/// What a command or a script printed, and how it ended.
pub struct CommandOutput {
    pub exit_code: u8,
    pub stdout: String,
    pub stderr: String,
    /// Whether more was printed than is given here.
    pub is_truncated: bool,
}

impl JudgedRun {
    pub(crate) fn new(id: &str, ruling: &Ruling, changes: FileChanges) -> Self {
        let verdict = if ruling.decision == Decision::Allow { ruling.verdict } else { Verdict::Seal };
        let reads_secret = ruling.effects.iter().any(|effect| effect.kind == EffectKind::ReadSecret);
        Self { id: id.to_owned(), verdict, changes, reads_secret }
    }
}

impl ToolAnswer {
    /// Returns an answer that no judge has seen, such as the time.
    pub(crate) fn unjudged(fields: Value) -> Self {
        let fields = if let Value::Object(fields) = fields { fields } else { Map::new() };
        Self { run: None, command: None, is_error: false, injection_signs: Vec::new(), fields }
    }

    /// Returns the answer of an action that has completed.
    pub(crate) fn of(completed: &Completed, fields: Value) -> Self {
        Self {
            run: Some(JudgedRun::new(&completed.run, &completed.judgement.ruling, completed.report.outcome.changes)),
            injection_signs: completed.injection_signs.clone(),
            ..Self::unjudged(fields)
        }
    }

    /// Returns the result in the few words that a model needs: one line of facts, and then any text.
    pub(crate) fn in_words(&self) -> String {
        let mut facts = Map::new();
        let mut texts = Vec::new();
        if let Some(command) = &self.command {
            facts.insert("exit_code".to_owned(), command.exit_code.into());
            facts.insert("truncated".to_owned(), command.is_truncated.into());
            texts.push(command.stdout.clone());
            if !command.stderr.is_empty() {
                texts.push(format!("stderr:\n{}", command.stderr));
            }
        }
        let has_blocks = self.fields.get("content").is_some_and(Value::is_array);
        for (name, value) in &self.fields {
            match (name.as_str(), value) {
                (name, Value::String(text)) if TEXT_FIELDS.contains(&name) => texts.push(text.clone()),
                ("content", Value::Array(blocks)) => texts.extend(blocks.iter().map(block_in_words)),
                ("structuredContent", _) if has_blocks => {}
                ("ending", ending) if ending.get("exited").is_some() => {}
                ("changes", _) if !self.has_changes() => {}
                ("resultType" | "run_id", _) => {}
                _ => _ = facts.insert(name.clone(), value.clone()),
            }
        }
        facts.insert("injection".to_owned(), injection_warning(&self.injection_signs).into());
        // An empty list of matches or paths is itself the answer.
        facts.retain(|name, value| !is_blank(value) || name == "matches" || name == "paths");
        texts.insert(0, if facts.is_empty() { "ok".to_owned() } else { Value::Object(facts).to_string() });
        texts.retain(|text| !text.is_empty());
        texts.join("\n")
    }

    fn has_changes(&self) -> bool {
        self.run.as_ref().is_some_and(|run| run.changes != FileChanges::default())
    }
}

impl From<ToolAnswer> for ToolReply {
    fn from(answer: ToolAnswer) -> Self {
        Self::Answered(answer.into())
    }
}

impl From<Refusal> for ToolReply {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal.into())
    }
}

impl From<ToolReply> for ToolResult {
    fn from(reply: ToolReply) -> Self {
        let answer = match reply {
            ToolReply::Answered(answer) => answer,
            ToolReply::Refused(refusal) => return Self::Refused(refusal),
            ToolReply::Unavailable(why) => return Self::Failed(why),
        };
        Self::Done(ToolOutput {
            words: answer.in_words(),
            transcript: answer.command.as_ref().map(CommandOutput::transcript),
            is_error: answer.is_error,
            changing_run: answer.run.as_ref().filter(|_| answer.has_changes()).map(|run| run.id.clone()),
            is_approved_secret: answer.run.as_ref().is_some_and(|run| run.reads_secret),
            is_flagged: !answer.injection_signs.is_empty(),
        })
    }
}

impl CommandOutput {
    fn transcript(&self) -> String {
        let exit = if self.exit_code == 0 { String::new() } else { format!("exit status {}", self.exit_code) };
        [self.stdout.trim_end(), self.stderr.trim_end(), &exit].join("\n")
    }
}

fn is_blank(value: &Value) -> bool {
    value.is_null() || *value == false || *value == json!([])
}

fn block_in_words(block: &Value) -> String {
    let text = block.get("text").or(block.pointer("/resource/text")).or(block.get("uri")).and_then(Value::as_str);
    match text {
        Some(text) => text.to_owned(),
        None => format!("[{} left out]", block.get("type").and_then(Value::as_str).unwrap_or_default()),
    }
}
