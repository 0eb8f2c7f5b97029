//! Webhooks, signed as Standard Webhooks has it.

use aforge_engine::host_of;
use aforge_vault::{Answer, News};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use hmac::{Hmac, Mac};
use jiff::Timestamp;
use serde_json::Value;
use sha2::Sha256;

use super::{Channel, Post, Sent, Undelivered, post_json};

pub(super) struct Webhook {
    pub url: String,
    pub key: Vec<u8>,
}

impl Webhook {
    fn mac(&self, text: &str) -> Result<Hmac<Sha256>, String> {
        Hmac::new_from_slice(&self.key)
            .map(|mac: Hmac<Sha256>| mac.chain_update(text))
            .map_err(|error| error.to_string())
    }

    /// Upstream lets the reply carry the decision. Here that counts only if it is signed.
    fn answer_in(&self, reply: &Value, ticket: &str) -> Option<(Answer, String, String)> {
        let [decision, person, signature] = ["decision", "humanId", "signature"].map(|name| reply.get(name)?.as_str());
        let (decision, person) = (decision?, person.filter(|person| (1..=64).contains(&person.len()))?);
        let signature = BASE64_STANDARD.decode(signature?.strip_prefix("v1,")?).ok()?;
        self.mac(&format!("{ticket}.{decision}.{person}")).ok()?.verify_slice(&signature).ok()?;
        let (_, answer) =
            [("APPROVE", Answer::Approve), ("REJECT", Answer::Deny)].into_iter().find(|(word, _)| *word == decision)?;
        Some((answer, format!("webhook:{person}"), format!("{person} (by webhook)")))
    }
}

impl Channel for Webhook {
    fn name(&self) -> String {
        format!("the webhook at {}", host_of(&self.url).unwrap_or_default())
    }

    fn address(&self) -> String {
        format!("webhook {}", self.url)
    }

    fn send(&self, post: &Post<'_>) -> Result<Sent, Undelivered> {
        let (body, time) = (post.fields().to_string(), Timestamp::now().as_second().to_string());
        let signature = self.mac(&format!("{}.{time}.{body}", post.id))?.finalize().into_bytes();
        let signature = format!("v1,{}", BASE64_STANDARD.encode(signature));
        let headers =
            [("webhook-id", post.id.as_str()), ("webhook-timestamp", &time), ("webhook-signature", &signature)];
        let reply = post_json(&self.url, &headers, &body, post.timeout).map_err(|(failure, _)| failure)?;
        let is_asking = matches!(post.notice.news, News::Held | News::HalfApproved);
        let answer = self.answer_in(&reply, &post.ticket.id).filter(|_| is_asking);
        let problem = (is_asking && answer.is_none() && reply.get("decision").is_some()).then(|| {
            "its last decision was not taken; that needs APPROVE or REJECT, a humanId and a true signature".into()
        });
        Ok(Sent { message: None, answer, problem })
    }
}
