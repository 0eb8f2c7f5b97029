//! Language models: a call to one, the card that governs one, and the profiles that an agent works under.

use std::num::NonZeroU32;

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, VariantArray};

use crate::{Capability, Digest, EffectKind, wildcard};

/// One request to the model that the action's actor names.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ModelCall {
    pub host: String,
    /// Covers all that is sent.
    pub input: Digest,
    /// The words that ask for something new, if there are any. The judge reads them, and no receipt keeps them.
    pub said: Option<String>,
}

/// Each includes those before it.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Display, EnumString, VariantArray,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum Profile {
    /// Reads, and runs only commands that are known to read.
    Explore,
    /// Also runs code, with the project read-only.
    Audit,
    /// Also changes the project. A change elsewhere waits for a person, whatever the policy allows.
    Forge,
    General,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, Display, EnumString, VariantArray)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case", ascii_case_insensitive)]
pub enum Provider {
    /// Any endpoint that speaks OpenAI's chat completions.
    #[strum(to_string = "openai", serialize = "openai_responses")]
    Openai,
    Anthropic,
    Gemini,
    #[serde(alias = "open_router")]
    Openrouter,
    Minimax,
    SeaLion,
    Ollama,
}

/// A model's governance card. The default one is for a model that the person has only named.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ModelCard {
    pub capability: Capability,
    /// Patterns for the tools that it may call. Without any list, it may call all.
    pub tools: Option<Vec<String>>,
    /// The kinds of effect that always wait for a person.
    pub ask_before: Vec<EffectKind>,
    pub calls_per_minute: Option<NonZeroU32>,
    pub degraded: bool,
    /// A pattern for the name that its server must give in every reply.
    pub identity: Option<String>,
    pub provider: Option<Provider>,
    pub url: Option<String>,
    /// The provider's name for it, where that is not the card's.
    pub id: Option<String>,
    pub key_variable: Option<String>,
    pub fallback: Option<String>,
    /// In dollars for a million tokens.
    pub input_price: Option<f64>,
    pub output_price: Option<f64>,
    pub context_tokens: Option<NonZeroU32>,
    pub output_tokens: Option<NonZeroU32>,
}

impl Default for ModelCard {
    fn default() -> Self {
        Self {
            capability: Capability::Outward,
            tools: None,
            ask_before: Vec::new(),
            calls_per_minute: None,
            degraded: false,
            identity: None,
            provider: None,
            url: None,
            id: None,
            key_variable: None,
            fallback: None,
            input_price: None,
            output_price: None,
            context_tokens: None,
            output_tokens: None,
        }
    }
}

impl ModelCard {
    pub fn grants(&self, tool: &str) -> bool {
        self.tools.as_ref().is_none_or(|granted| granted.iter().any(|pattern| wildcard(pattern, tool)))
    }
}
