//! Which models may answer, in the order that they are tried.

use aforge_core::{Capability, ModelCard, Profile, Provider};
use aforge_engine::{Engine, ProjectContext};

use super::endpoint::Endpoint;
use super::{ModelRequest, Models};
use crate::{AgentError, variable};

const NO_MODEL: &str = "no model is named; give --model NAME or set AFORGE_MODEL, or set `model` under [chat] in your \
    own aforge.toml. OPENAI_BASE_URL says where it is, if it is not in a local Ollama";

/// What the person has said to this process. It comes before the settings.
#[derive(Clone, Default)]
pub struct Choice {
    pub model: Option<String>,
    pub provider: Option<Provider>,
    pub fallback: Option<String>,
    pub fallback_provider: Option<Provider>,
}

/// A host, or why the model cannot be used.
type ResolvedHost = Result<String, String>;

pub(super) struct Candidate {
    pub name: String,
    pub card: ModelCard,
    pub endpoint: Result<Endpoint, String>,
}

impl Choice {
    /// Fills the gaps from the environment, and returns a forge in which each model named has a card.
    pub fn register(mut self, engine: &Engine) -> Result<(Engine, Self), AgentError> {
        let provider = |name: &str| {
            let unknown = format!("{name} is not openai, anthropic, gemini, openrouter, minimax, sea_lion or ollama");
            variable(name).map(|word| word.replace('-', "_").parse().or(Err(AgentError::Invalid(unknown)))).transpose()
        };
        self.model = self.model.or_else(|| variable("AFORGE_MODEL")).or_else(|| variable("AGENT_WORKBENCH_MODEL"));
        self.fallback = self.fallback.or_else(|| variable("LLM_FALLBACK_MODEL"));
        self.provider = self.provider.or(provider("AGENT_WORKBENCH_PROVIDER")?);
        self.fallback_provider = self.fallback_provider.or(provider("LLM_FALLBACK_PROVIDER")?);
        Ok((engine.with_models(self.model.iter().chain(&self.fallback).cloned()), self))
    }
}

impl Candidate {
    /// A model with no known price comes after all others.
    fn dearness(&self) -> f64 {
        let price = self.endpoint.as_ref().ok().and_then(|endpoint| endpoint.price);
        price.map_or(f64::INFINITY, |price| price.0 + price.1)
    }

    fn is_capable_of(&self, question: &ModelRequest<'_>) -> bool {
        let changes = question.principal.actor.profile.is_some_and(|profile| profile > Profile::Explore);
        question.tools.is_empty()
            || (question.tools.iter().any(|tool| self.card.grants(&tool.name))
                && (!changes || self.card.capability >= Capability::Write))
    }
}

impl Models {
    pub fn lineup(&self, context: &ProjectContext) -> Result<Vec<(String, ResolvedHost)>, AgentError> {
        let candidates = self.candidates(context, None)?.into_iter();
        Ok(candidates.map(|candidate| (candidate.name, candidate.endpoint.map(|endpoint| endpoint.host))).collect())
    }

    pub(super) fn candidates(
        &self,
        context: &ProjectContext,
        question: Option<&ModelRequest<'_>>,
    ) -> Result<Vec<Candidate>, AgentError> {
        if let Some(config_error) = &context.config_error {
            return Err(AgentError::Invalid(format!("nothing is allowed until the policy is mended: {config_error}")));
        }
        let (choice, chat, cards) = (&self.choice, context.chat(), context.models());
        let candidate = |name: &str| {
            let is_fallback = choice.fallback.as_deref() == Some(name);
            let provider = choice.fallback_provider.filter(|_| is_fallback).or(choice.provider);
            let card = cards.get(name).cloned().unwrap_or_default();
            Candidate { name: name.to_owned(), endpoint: Endpoint::of(name, &card, provider), card }
        };
        let by_price = |one: &Candidate, other: &Candidate| one.dearness().total_cmp(&other.dearness());
        let named = question.and_then(|question| question.model).or(choice.model.as_deref()).or(chat.model.as_deref());
        let mut candidates: Vec<Candidate> = match named {
            Some(name) => {
                let chain = std::iter::successors(Some(name), |name| cards.get(*name)?.fallback.as_deref());
                chain.take(cards.len() + 1).map(candidate).collect()
            }
            None => {
                let located = cards.iter().filter(|(_, card)| card.provider.is_some() || card.url.is_some());
                let mut all: Vec<Candidate> = located.map(|(name, _)| candidate(name)).collect();
                all.sort_by(by_price);
                all.sort_by_key(|candidate| question.is_some_and(|question| !candidate.is_capable_of(question)));
                all
            }
        };
        candidates.extend(choice.fallback.as_deref().or(chat.fallback.as_deref()).map(candidate));
        let mut seen = std::collections::HashSet::new();
        candidates.retain(|candidate| seen.insert(candidate.name.clone()));
        if let Some(question) = question.filter(|question| question.budget.is_low()) {
            candidates.sort_by(by_price);
            candidates.sort_by_key(|candidate| !candidate.is_capable_of(question));
        }
        if candidates.is_empty() { Err(AgentError::Unavailable(NO_MODEL.to_owned())) } else { Ok(candidates) }
    }
}
