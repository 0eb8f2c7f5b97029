//! Where a model is, from its card and the environment.

use aforge_core::{ModelCard, Provider, is_loopback};
use aforge_engine::{expand_variables, host_of};
use genai::adapter::AdapterKind;
use reqwest::Url;

use crate::budget::Price;
use crate::variable;

pub(super) struct Endpoint {
    pub adapter: AdapterKind,
    /// Ends in a slash.
    pub url: Url,
    pub host: String,
    pub key: Option<String>,
    pub id: String,
    pub price: Option<Price>,
}

/// The protocol, the usual address, the variables that give another, and the variable of the key.
fn conventions(provider: Provider) -> (AdapterKind, &'static str, &'static [&'static str], &'static str) {
    match provider {
        Provider::Openai => (AdapterKind::OpenAI, "https://api.openai.com/v1", &["OPENAI_BASE_URL"], "OPENAI_API_KEY"),
        Provider::Anthropic => {
            (AdapterKind::Anthropic, "https://api.anthropic.com/v1", &["ANTHROPIC_BASE_URL"], "ANTHROPIC_API_KEY")
        }
        Provider::Minimax => {
            (AdapterKind::MiniMax, "https://api.minimax.io/anthropic/v1", &["MINIMAX_BASE_URL"], "MINIMAX_API_KEY")
        }
        Provider::SeaLion => {
            (AdapterKind::OpenAI, "https://api.sea-lion.ai/v1", &["SEA_LION_BASE_URL"], "SEA_LION_API_KEY")
        }
        Provider::Ollama => {
            (AdapterKind::Ollama, "http://localhost:11434", &["OLLAMA_BASE_URL", "OLLAMA_URL"], "OLLAMA_API_KEY")
        }
    }
}

/// With nothing set up, it is Ollama, so that no prompt leaves the machine on a guess.
fn likely_provider(id: &str) -> Provider {
    let has_address = |provider| conventions(provider).2.iter().any(|name| variable(name).is_some());
    let is_set_up = |provider: &Provider| has_address(*provider) || variable(conventions(*provider).3).is_some();
    let id = id.to_lowercase();
    let makers = [("claude", Provider::Anthropic), ("minimax", Provider::Minimax), ("sea-lion", Provider::SeaLion)];
    let maker = makers.into_iter().find(|(word, _)| id.contains(word)).map(|(_, maker)| maker);
    let is_openais =
        ["gpt-", "chatgpt", "o1", "o3", "o4"].iter().any(|start| id.starts_with(start)) && !id.contains(':');
    match maker {
        Some(maker) if is_set_up(&maker) => maker,
        _ if has_address(Provider::Openai) || is_openais => Provider::Openai,
        Some(Provider::Anthropic) => Provider::Anthropic,
        _ => Provider::Ollama,
    }
}

impl Endpoint {
    /// A provider's key goes only to that provider's address, and never to one that a card names.
    pub(super) fn of(name: &str, card: &ModelCard, chosen: Option<Provider>) -> Result<Self, String> {
        let id = card.id.clone().unwrap_or(name.to_owned());
        let provider = card.provider.or(chosen).or(card.url.as_ref().map(|_| Provider::Openai));
        let (adapter, usual, url_variables, key_variable) =
            conventions(provider.unwrap_or_else(|| likely_provider(&id)));
        let own = card.url.as_deref().map(expand_variables).transpose().map_err(|error| error.to_string())?;
        let given = own.or_else(|| url_variables.iter().find_map(|name| variable(name)));
        let key_variable = card.key_variable.as_deref().or(card.url.is_none().then_some(key_variable));
        let key = key_variable.and_then(variable);
        let needs_key = card.key_variable.is_some() || (given.is_none() && adapter != AdapterKind::Ollama);
        if key.is_none() && needs_key {
            return Err(format!("it needs a key; set {}", key_variable.unwrap_or_default()));
        }

        let base = given.as_deref().unwrap_or(usual).trim().trim_end_matches('/');
        let base = base.trim_end_matches("/chat/completions");
        let bad_url = || "its address is not a URL that begins with http:// or https://".to_owned();
        let (host, mut url) = host_of(base).zip(Url::parse(base).ok()).ok_or_else(bad_url)?;
        let path = url.path().trim_end_matches('/');
        let lacks_version = if adapter == AdapterKind::OpenAI { path.is_empty() } else { !path.ends_with("/v1") };
        url.set_path(&match adapter {
            AdapterKind::Ollama => format!("{}/", path.trim_end_matches("/v1")),
            _ => format!("{path}{}/", if lacks_version { "/v1" } else { "" }),
        });
        let price = price_of(card).or(is_loopback(&host).then(Price::default));
        Ok(Self { adapter, url, host, key, id, price })
    }
}

fn price_of(card: &ModelCard) -> Option<Price> {
    let upstreams = |side| {
        let price = variable(&format!("AGENT_WORKBENCH_{side}_COST_PER_MILLION_TOKENS"))?.parse::<f64>().ok();
        price.filter(|price| price.is_finite() && *price >= 0.0)
    };
    let (input, output) =
        card.input_price.zip(card.output_price).or_else(|| upstreams("INPUT").zip(upstreams("OUTPUT")))?;
    Some(Price(input / 1e6, output / 1e6))
}
