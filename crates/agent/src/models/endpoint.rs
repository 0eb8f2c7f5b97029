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
    /// The card's, or else what is usual for the provider.
    pub context_tokens: u32,
    /// Whether its cache keeps only what a request marks.
    pub wants_cache_marks: bool,
}

const OLLAMA_PORT: u16 = 11434;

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
        Provider::Gemini => (
            AdapterKind::Gemini,
            "https://generativelanguage.googleapis.com/v1beta",
            &["GEMINI_BASE_URL", "GOOGLE_GEMINI_BASE_URL"],
            "GEMINI_API_KEY",
        ),
        Provider::Openrouter => {
            (AdapterKind::OpenAI, "https://openrouter.ai/api/v1", &["OPENROUTER_BASE_URL"], "OPENROUTER_API_KEY")
        }
        Provider::Ollama => {
            (AdapterKind::Ollama, "http://localhost:11434", &["OLLAMA_BASE_URL", "OLLAMA_URL"], "OLLAMA_API_KEY")
        }
    }
}

/// A model that holds less says so with an error, and the request is then made smaller.
fn usual_context(provider: Provider) -> u32 {
    match provider {
        // Ollama sets memory aside for all of it.
        Provider::Ollama => variable("OLLAMA_CONTEXT_LENGTH").and_then(|text| text.parse().ok()).unwrap_or(32_768),
        Provider::Anthropic | Provider::Minimax | Provider::Gemini => 200_000,
        Provider::Openai | Provider::Openrouter | Provider::SeaLion => 128_000,
    }
}

/// Reads `OLLAMA_HOST` as Ollama's own client does. The server reads it too, so it may name every address.
fn ollama_address(host: &str) -> Option<String> {
    let host = host.trim().trim_matches(['"', '\'']);
    let has_scheme = host.contains("://");
    let name = if host.starts_with(':') { "127.0.0.1" } else { "" };
    // A scheme with no default port keeps whichever port is given.
    let mut url = Url::parse(&if has_scheme { host.to_owned() } else { format!("bare://{name}{host}") }).ok()?;
    if matches!(url.host_str(), Some("0.0.0.0" | "[::]")) {
        url.set_host(Some("127.0.0.1")).ok()?;
    }
    if !has_scheme && url.port().is_none() {
        url.set_port(Some(OLLAMA_PORT)).ok()?;
    }
    Some(url.as_str().replacen("bare://", "http://", 1))
}

/// With nothing set up, it is Ollama, so that no prompt leaves the machine on a guess.
fn likely_provider(id: &str) -> Provider {
    let has_address = |provider| conventions(provider).2.iter().any(|name| variable(name).is_some());
    let is_set_up = |provider: &Provider| has_address(*provider) || variable(conventions(*provider).3).is_some();
    let id = id.to_lowercase();
    let makers = [
        ("claude", Provider::Anthropic),
        ("minimax", Provider::Minimax),
        ("sea-lion", Provider::SeaLion),
        ("gemini-", Provider::Gemini),
    ];
    // OpenRouter's names are `maker/model`. Ollama's may be too, but then have a tag or a host.
    let is_routed = id.split('/').count() == 2 && (!id.contains(':') || id.ends_with(":free"));
    let maker = makers.into_iter().find(|(word, _)| id.contains(word)).map(|(_, maker)| maker);
    let is_openais =
        ["gpt-", "chatgpt", "o1", "o3", "o4"].iter().any(|start| id.starts_with(start)) && !id.contains(':');
    match maker {
        Some(Provider::SeaLion) if is_set_up(&Provider::SeaLion) => Provider::SeaLion,
        _ if is_routed && is_set_up(&Provider::Openrouter) && !has_address(Provider::Openai) => Provider::Openrouter,
        Some(Provider::Gemini) if has_address(Provider::Openai) => Provider::Openai,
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
        let provider = provider.unwrap_or_else(|| likely_provider(&id));
        let (adapter, usual, url_variables, key_variable) = conventions(provider);
        let own = card.url.as_deref().map(expand_variables).transpose().map_err(|error| error.to_string())?;
        let given = own.or_else(|| url_variables.iter().find_map(|name| variable(name)));
        let ollamas = || variable("OLLAMA_HOST").map(|host| ollama_address(&host).unwrap_or(host));
        let given = given.or_else(|| ollamas().filter(|_| provider == Provider::Ollama));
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
        // Gemini also speaks OpenAI's protocol, under a path of its own.
        let adapter =
            if provider == Provider::Gemini && path.ends_with("/openai") { AdapterKind::OpenAI } else { adapter };
        let lacks_version = if adapter == AdapterKind::OpenAI { path.is_empty() } else { !path.ends_with("/v1") };
        url.set_path(&match adapter {
            AdapterKind::Ollama => format!("{}/", path.trim_end_matches("/v1")),
            AdapterKind::Gemini if path.is_empty() => "/v1beta/".to_owned(),
            AdapterKind::Gemini => format!("{path}/"),
            _ => format!("{path}{}/", if lacks_version { "/v1" } else { "" }),
        });
        let price = price_of(card).or(is_loopback(&host).then(Price::default));
        let context_tokens = card.context_tokens.map_or_else(|| usual_context(provider), |tokens| tokens.get());
        let wants_cache_marks = matches!(provider, Provider::Anthropic | Provider::Minimax)
            || (provider == Provider::Openrouter && id.starts_with("anthropic/"));
        Ok(Self { adapter, url, host, key, id, price, context_tokens, wants_cache_marks })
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

#[cfg(test)]
mod tests {
    #[test]
    fn ollama_host_is_read_as_ollama_reads_it() {
        for (given, address) in [
            ("0.0.0.0", "http://127.0.0.1:11434"),
            (":1234", "http://127.0.0.1:1234"),
            ("box:80", "http://box:80"),
            ("\"https://box/ollama\"", "https://box/ollama"),
        ] {
            assert_eq!(super::ollama_address(given).unwrap(), address);
        }
    }
}
