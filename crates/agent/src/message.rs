//! What a conversation is made of. Text that a model did not write can enter one only as [`Masked`].

use std::borrow::Cow;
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
    /// A block in the provider's own form, such as thinking that it has encrypted.
    Block(Value),
    OfCall {
        call: String,
        signature: String,
    },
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
    pub(crate) fn shorten(&mut self, max_bytes: usize) {
        if let Cow::Owned(shorter) = shortened(&self.0, max_bytes) {
            self.0 = shorter;
        }
    }
}

/// Keeps the start and the end of a text that is too long.
pub(crate) fn shortened(text: &str, max_bytes: usize) -> Cow<'_, str> {
    const MARK_BYTES: usize = 64;
    if text.len() <= max_bytes.max(2 * MARK_BYTES) {
        return text.into();
    }
    let half = max_bytes.saturating_sub(MARK_BYTES) / 2;
    let (start, end) = (text.floor_char_boundary(half), text.ceil_char_boundary(text.len() - half));
    let mut shorter = text.to_owned();
    shorter.replace_range(start..end, &format!("\n[{} bytes left out; ask for a smaller part]\n", end - start));
    shorter.into()
}

fn shorten_texts(value: &mut Value, max_bytes: usize) {
    match value {
        Value::String(text) => *text = shortened(text, max_bytes).into_owned(),
        Value::Array(items) => items.iter_mut().for_each(|item| shorten_texts(item, max_bytes)),
        Value::Object(fields) => fields.values_mut().for_each(|field| shorten_texts(field, max_bytes)),
        _ => {}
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

    /// Whether it is the user's or aforge's. A model gets both in the user's role.
    pub(crate) fn is_said_to_model(&self) -> bool {
        matches!(self, Self::User { .. } | Self::Note { .. })
    }

    /// Shortens its text, and each text among the arguments of its calls, which have been carried out already.
    pub(crate) fn shorten(&mut self, max_bytes: usize) {
        match self {
            Self::User { text } | Self::Note { text } | Self::Result { text, .. } => text.shorten(max_bytes),
            Self::Assistant { text, calls, .. } => {
                *text = shortened(text, max_bytes).into_owned();
                calls.iter_mut().for_each(|call| shorten_texts(&mut call.arguments, max_bytes));
            }
        }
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
