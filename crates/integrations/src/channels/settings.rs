//! Which channels there are. A variable comes before the user's settings.

use std::path::PathBuf;

use aforge_engine::{host_of, read_text, variable};
use base64::prelude::{BASE64_STANDARD, Engine as _};

use super::a2a::Agent;
use super::telegram::{Bot, Chat};
use super::webhook::Webhook;
use super::{Channel, Notifier};
use crate::{Engine, EngineError};

const TELEGRAM_API: &str = "https://api.telegram.org";
const MIN_SECRET_LEN: usize = 16;

fn checked(what: &str, url: Option<String>) -> Result<Option<String>, EngineError> {
    match url.map(|url| url.trim().to_owned()) {
        Some(url) if host_of(&url).is_none() => Err(EngineError::Channel(format!(
            "{what} must begin with https:// or http://; mend its variable, or [channels] in your aforge.toml"
        ))),
        url => Ok(url),
    }
}

/// In the form of Standard Webhooks. Unless one is given, it is made on first use.
pub fn webhook_secret(engine: &Engine) -> Result<String, EngineError> {
    engine.folders.create()?;
    let own = || Ok(aforge_vault::own_key(&engine.folders.state.join("webhook.key"))?.to_bytes());
    let own = || own().map(|secret| format!("whsec_{}", BASE64_STANDARD.encode(secret)));
    match variable("AFORGE_WEBHOOK_SECRET") {
        Some(secret) if secret.starts_with("whsec_") => Ok(secret),
        Some(text) => Ok(format!("whsec_{}", BASE64_STANDARD.encode(text))),
        None => own(),
    }
}

impl Notifier {
    /// A person's own application may use `TELEGRAM_BOT_TOKEN`, so that counts only where they have asked for a notifier.
    pub fn new(engine: &Engine, is_asked_for: bool) -> Result<Self, EngineError> {
        let given = engine.oversight()?.channels;
        let secret_in = |file: Option<PathBuf>| {
            file.map(|file| read_text(&engine.folders.settings.join(file)).map(|text| text.trim().to_owned()))
                .transpose()
        };
        let mut channels: Vec<Box<dyn Channel>> = Vec::new();

        let url = variable("AFORGE_WEBHOOK_URL").or(variable("HUMAN_ESCALATION_WEBHOOK_URL")).or(given.webhook_url);
        if let Some(url) = checked("the webhook's address", url)? {
            let key = BASE64_STANDARD.decode(webhook_secret(engine)?.replacen("whsec_", "", 1));
            let problem = "AFORGE_WEBHOOK_SECRET must be 16 bytes or more, as text or as whsec_ and base64";
            let key =
                key.ok().filter(|key| key.len() >= MIN_SECRET_LEN).ok_or(EngineError::Channel(problem.to_owned()))?;
            channels.push(Box::new(Webhook { url, key }));
        }
        if let Some(url) = checked("channels.a2a_url", given.a2a_url)? {
            channels.push(Box::new(Agent { url, token: secret_in(given.a2a_token_file)? }));
        }

        let upstreams =
            variable("TELEGRAM_BOT_TOKEN").zip(variable("TELEGRAM_CHAT_ID")).filter(|_| is_asked_for).unzip();
        let own_token = variable("AFORGE_TELEGRAM_BOT_TOKEN").or(secret_in(given.telegram_token_file)?);
        let (is_borrowed, token) = (own_token.is_none(), own_token.or(upstreams.0));
        let chats =
            match variable("AFORGE_TELEGRAM_CHAT_ID").or(upstreams.1.filter(|_| given.telegram_chats.is_empty())) {
                Some(list) => list.split([',', ' ']).filter(|id| !id.is_empty()).map(str::parse).collect(),
                None => Ok(given.telegram_chats),
            };
        let api = checked("Telegram's address", variable("AFORGE_TELEGRAM_URL").or(given.telegram_url))?;
        let bot = match (token, chats) {
            (None, Ok(chats)) if chats.is_empty() => None,
            (Some(token), Ok(chats))
                if !chats.is_empty() && token.chars().all(|c| c.is_ascii_alphanumeric() || ":_-".contains(c)) =>
            {
                Some(Bot {
                    url: format!("{}/bot{token}", api.as_deref().unwrap_or(TELEGRAM_API).trim_end_matches('/')),
                    chats,
                    is_borrowed,
                })
            }
            _ => {
                return Err(EngineError::Channel(
                    "Telegram needs a bot's token, and the numbers of the chats to ask in".to_owned(),
                ));
            }
        };
        for (bot, id) in bot.iter().flat_map(|bot| bot.chats.iter().map(move |id| (bot.clone(), *id))) {
            channels.push(Box::new(Chat { bot, id }));
        }
        Ok(Self { engine: engine.clone(), channels, bot })
    }
}
