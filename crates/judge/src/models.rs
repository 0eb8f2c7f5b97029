//! The settings for models: `[models]` and `[chat]`.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::path::PathBuf;

use aforge_core::{ModelCard, Profile};
use serde::Deserialize;
use toml::{Spanned, Value};

use crate::settings::{Layer, some_in_any_case};
use crate::{PolicyError, Settings};

pub(crate) type CardEntries = BTreeMap<Spanned<String>, Value>;

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Chat {
    pub model: Option<String>,
    pub fallback: Option<String>,
    #[serde(deserialize_with = "some_in_any_case")]
    pub profile: Option<Profile>,
    pub max_tokens: Option<NonZeroU32>,
    pub max_cost: Option<f64>,
    pub max_turns: Option<NonZeroU32>,
    pub window_messages: Option<NonZeroU32>,
    pub window_tokens: Option<NonZeroU32>,
    pub timeout_seconds: Option<NonZeroU32>,
    pub check_replies: Option<bool>,
    pub trust_project_text: Option<bool>,
    pub embedding_model: Option<PathBuf>,
    pub searxng_url: Option<String>,
}

impl Chat {
    fn over(self, under: Self) -> Self {
        macro_rules! merged {
            ($($field:ident)*) => { Self { $($field: self.$field.or(under.$field)),* } };
        }
        merged!(model fallback profile max_tokens max_cost max_turns window_messages window_tokens timeout_seconds
            check_replies trust_project_text embedding_model searxng_url)
    }
}

impl Settings {
    /// Gives a model that the person has named the default card, unless it has one.
    pub fn name_model(&mut self, model: &str) {
        self.models.entry(model.to_owned()).or_default();
    }

    /// A project that is not trusted can only lower a capability. Anything more could send its files, or a key, elsewhere.
    pub(crate) fn apply_models(
        &mut self,
        layer: &mut Layer<'_>,
        cards: CardEntries,
        chat: Option<Spanned<Chat>>,
    ) -> Result<(), PolicyError> {
        for (name, entry) in cards {
            let is_bare = entry.is_str();
            let card = card_of(entry).map_err(|problem| layer.error(&name, &format!("has a bad card: {problem}")))?;
            match self.models.get_mut(name.get_ref()) {
                Some(known) if is_bare && (card.capability <= known.capability || layer.may_loosen("models")) => {
                    known.capability = card.capability
                }
                _ if layer.may_loosen("models") => _ = self.models.insert(name.into_inner(), card),
                _ => {}
            }
        }
        if let Some(chat) = chat {
            let (at, mut chat) = (chat.span(), chat.into_inner());
            let spanned = |text: String| Spanned::new(at.clone(), text);
            if let Some(cost) = chat.max_cost.filter(|cost| !is_amount(*cost)) {
                return Err(layer.error(&spanned(cost.to_string()), "is no max_cost; give dollars, such as 0.5"));
            }
            let folder = chat.embedding_model.map(|folder| layer.path(&spanned(folder.to_string_lossy().into_owned())));
            chat.embedding_model = folder.transpose()?;
            if chat != Chat::default() && layer.may_loosen("[chat]") {
                self.chat = chat.over(std::mem::take(&mut self.chat));
            }
        }
        let fallbacks = self.models.values().map(|card| &card.fallback).chain([&self.chat.model, &self.chat.fallback]);
        fallbacks.flatten().cloned().collect::<Vec<_>>().iter().for_each(|model| self.name_model(model));
        Ok(())
    }
}

fn is_amount(dollars: f64) -> bool {
    dollars.is_finite() && dollars >= 0.0
}

fn card_of(entry: Value) -> Result<ModelCard, String> {
    let mut fields = match entry {
        Value::Table(fields) => fields,
        capability => [("capability".to_owned(), capability)].into_iter().collect(),
    };
    for name in ["capability", "provider"] {
        if let Some(Value::String(word)) = fields.get_mut(name) {
            *word = word.trim().to_lowercase().replace('-', "_");
        }
    }
    let card: ModelCard = fields.try_into().map_err(|error| {
        let hint = "; a name with a dot in it needs quotes, as in [models.\"gpt-4.1\"]";
        format!("{}{}", error.message().trim(), if error.message().contains("unknown field") { hint } else { "" })
    })?;
    match (card.input_price, card.output_price) {
        (Some(input), Some(output)) if is_amount(input) && is_amount(output) => Ok(card),
        (None, None) => Ok(card),
        _ => Err("give both input_price and output_price, in dollars for a million tokens".to_owned()),
    }
}
