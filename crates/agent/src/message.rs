//! What a conversation is made of. Text that a model did not write can enter one only as [`Masked`].

use std::ops::Deref;

use aforge_core::{Secrets, mask_certain_secrets};
use aforge_engine::ProjectContext;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// No provider's tokenizer is here, so a count made before a call is an estimate.
pub(crate) const BYTES_PER_TOKEN: usize = 4;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Masked(String);

pub struct Masker {
    known: Secrets,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "role", rename_all = "snake_case")]
pub enum Message {
    User {
        text: Masked,
    },
    /// From aforge: what was recalled, or what the person did between two tasks.
    Note {
        text: Masked,
    },
    Assistant {
        model: String,
        text: String,
        thoughts: Vec<Thought>,
        calls: Vec<ToolCall>,
    },
    Result {
        call: String,
        text: Masked,
    },
}

/// Some providers want these back, unchanged and in order, with the results of the calls that they led to.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Thought {
    Text(String),
    Signature(String),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ToolCall {
    pub id: String,
    pub name: String,
    pub arguments: Value,
}

#[derive(Debug, Clone, Serialize)]
pub struct ToolSpec {
    pub name: String,
    pub description: String,
    pub schema: Value,
    /// Whether it is of any use under a profile that changes nothing.
    #[serde(skip)]
    pub can_read: bool,
}

impl Masker {
    pub fn new(context: &ProjectContext) -> Self {
        Self { known: context.secrets().clone() }
    }

    pub fn mask(&self, text: &str) -> Masked {
        self.mask_as(text, false)
    }

    /// A file may be edited by its text, so it loses only what is surely a secret.
    pub(crate) fn mask_as(&self, text: &str, is_file: bool) -> Masked {
        let text = self.known.mask(text);
        Masked(if is_file { text } else { mask_certain_secrets(&text, false) })
    }

    /// Takes in what a person has approved reading. The pipeline has masked every other secret in it.
    pub(crate) fn approved(text: &str) -> Masked {
        Masked(text.to_owned())
    }
}

impl Deref for Masked {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl Masked {
    /// Keeps the start and the end.
    pub(crate) fn shorten(&mut self, max_bytes: usize) {
        const MARK_BYTES: usize = 64;
        if self.len() > max_bytes.max(2 * MARK_BYTES) {
            let half = max_bytes.saturating_sub(MARK_BYTES) / 2;
            let (start, end) = (self.floor_char_boundary(half), self.ceil_char_boundary(self.len() - half));
            self.0.replace_range(start..end, &format!("\n[{} bytes left out; ask for a smaller part]\n", end - start));
        }
    }
}

pub(crate) fn tokens_in(bytes: usize) -> u64 {
    bytes.div_ceil(BYTES_PER_TOKEN) as u64
}

impl Message {
    pub fn text(&self) -> &str {
        match self {
            Self::User { text } | Self::Note { text } | Self::Result { text, .. } => text,
            Self::Assistant { text, .. } => text,
        }
    }

    pub fn calls(&self) -> &[ToolCall] {
        if let Self::Assistant { calls, .. } = self { calls } else { &[] }
    }

    pub(crate) fn tokens(&self) -> u64 {
        const FRAMING_BYTES: usize = 16;
        let calls = self.calls().iter().map(|call| call.name.len() + call.arguments.to_string().len());
        tokens_in(FRAMING_BYTES + self.text().len() + calls.sum::<usize>())
    }
}

impl ToolCall {
    /// The argument that says most about it, or else all of them.
    pub fn object(&self) -> String {
        let named =
            ["command", "pattern", "path", "url", "query"].iter().find_map(|name| self.arguments.get(name)?.as_str());
        named.map_or_else(|| self.arguments.to_string(), str::to_owned)
    }
}

#[cfg(test)]
impl From<&str> for Masked {
    fn from(text: &str) -> Self {
        Self(text.to_owned())
    }
}
