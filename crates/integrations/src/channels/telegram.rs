//! Telegram's Bot API: a message with buttons for each ticket, and answers from the listed chats only.
//!
//! No message has a parse mode, and all text is one preformatted block, so nothing in a command is markup or a link.

use std::time::Duration;

use aforge_core::start_of;
use aforge_vault::TicketStatus;
use serde_json::{Value, json};

use super::{Channel, Post, Sent, Undelivered, post_json};

/// Telegram takes 4,096 UTF-16 units, and this leaves room for the closing lines.
const MAX_MESSAGE_LEN: usize = 3800;

#[derive(Clone)]
pub(super) struct Bot {
    /// With the token in it.
    pub url: String,
    pub chats: Vec<i64>,
    /// Whether the user's own application may be reading this bot too.
    pub is_borrowed: bool,
}

pub(super) struct Chat {
    pub bot: Bot,
    pub id: i64,
}

fn units(text: &str) -> usize {
    text.encode_utf16().count()
}

fn fitted(text: &str, room: usize) -> String {
    let mut used = 0;
    text.chars()
        .take_while(|c| {
            used += c.len_utf16();
            used <= room
        })
        .collect()
}

pub(super) fn literal(chat: i64, text: &str) -> Value {
    let entities = json!([{"type": "pre", "offset": 0, "length": units(text)}]);
    json!({"chat_id": chat, "text": text, "entities": entities, "link_preview_options": {"is_disabled": true}})
}

impl Bot {
    pub(super) fn address(&self) -> String {
        format!("telegram {}", self.url)
    }

    pub(super) fn call(&self, method: &str, parameters: &Value, timeout: Duration) -> Result<Value, Undelivered> {
        match post_json(&format!("{}/{method}", self.url), &[], &parameters.to_string(), timeout) {
            Ok(reply) => Ok(reply.get("result").cloned().ok_or("its answer is not the Bot API's".to_owned())?),
            Err((failure, reply)) => {
                let parameter = |name: &str| reply.get("parameters")?.get(name)?.as_i64();
                if let Some(chat) = parameter("migrate_to_chat_id") {
                    return Err(format!(
                        "the group has become a supergroup; list {chat} as its chat in place of the old number"
                    )
                    .into());
                }
                let said = reply.get("description").and_then(Value::as_str);
                // Another reader's request has ended this one, and the two take turns.
                let is_conflict = reply.get("error_code") == Some(&409.into());
                Err(Undelivered {
                    cause: said.map_or(failure.cause, |said| format!("it answered: {}", start_of(said, 200))),
                    retry_after: parameter("retry_after").or(failure.retry_after).or(is_conflict.then_some(2)),
                    ..failure
                })
            }
        }
    }
}

impl Channel for Chat {
    fn name(&self) -> String {
        format!("Telegram chat {}", self.id)
    }

    fn address(&self) -> String {
        format!("{} {}", self.bot.address(), self.id)
    }

    fn send(&self, post: &Post<'_>) -> Result<Sent, Undelivered> {
        let ((summary, details), id) = (post.card.text(), &post.ticket.id);
        let summary = format!("{}\n{summary}", post.headline());
        let (whole, is_open) = (format!("{summary}{details}"), post.ticket.status == TicketStatus::Open);
        let mut text = fitted(&whole, MAX_MESSAGE_LEN).trim_end().to_owned();
        if units(&whole) > MAX_MESSAGE_LEN {
            text += "\n… cut here; `aforge holds` and the cockpit show the rest";
        }
        let button =
            |label: &str| json!({"text": label, "callback_data": format!("888 {} {id}", label.to_lowercase())});
        // One tap must not approve a command whose end was not shown.
        let buttons = match is_open {
            true if units(&summary) > MAX_MESSAGE_LEN => json!([[button("Deny")]]),
            true => json!([[button("Approve"), button("Deny")]]),
            false => json!([]),
        };
        let mut message = literal(self.id, &text);
        let earlier = post.earlier.and_then(|earlier| earlier.parse::<i64>().ok());
        if let Some(fields) = message.as_object_mut() {
            fields.insert("reply_markup".to_owned(), json!({"inline_keyboard": buttons}));
            fields.extend(earlier.map(|earlier| ("message_id".to_owned(), earlier.into())));
        }
        let sent = self.bot.call(earlier.map_or("sendMessage", |_| "editMessageText"), &message, post.timeout)?;
        Ok(Sent { message: sent.get("message_id").map(Value::to_string), ..Sent::default() })
    }
}
