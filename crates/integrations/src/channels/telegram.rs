//! Telegram's Bot API: a message with buttons for each ticket, and answers from the listed chats only.
//!
//! No message has a parse mode, and all text is one preformatted block, so nothing in a command is markup or a link.

use std::time::Duration;

use aforge_core::start_of;
use aforge_vault::{Answer, TicketStatus};
use serde_json::{Value, json};

use super::{Channel, Post, Sent, Timeouts, Undelivered, post_json, typed_answer};

/// Telegram takes 4,096 UTF-16 units, and this leaves room for the closing lines.
const MAX_MESSAGE_LEN: usize = 3800;

#[derive(Clone)]
pub(super) struct Bot {
    /// With the token in it.
    pub url: String,
    pub chats: Vec<i64>,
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

fn literal(chat: i64, text: &str) -> Value {
    let entities = json!([{"type": "pre", "offset": 0, "length": units(text)}]);
    json!({"chat_id": chat, "text": text, "entities": entities, "link_preview_options": {"is_disabled": true}})
}

impl Bot {
    pub(super) fn address(&self) -> String {
        format!("telegram {}", self.url)
    }

    fn call(&self, method: &str, parameters: &Value, timeout: Duration) -> Result<Value, Undelivered> {
        match post_json(&format!("{}/{method}", self.url), &[], &parameters.to_string(), timeout) {
            Ok(reply) => Ok(reply.get("result").cloned().ok_or("its answer is not the Bot API's".to_owned())?),
            Err((failure, reply)) => {
                let said = reply.get("description").and_then(Value::as_str);
                Err(Undelivered {
                    cause: said.map_or(failure.cause, |said| format!("it answered: {}", start_of(said, 200))),
                    retry_after: reply
                        .pointer("/parameters/retry_after")
                        .and_then(Value::as_i64)
                        .or(failure.retry_after),
                    is_rejected: failure.is_rejected,
                })
            }
        }
    }

    /// `take` gives the words to reply with. Updates are confirmed only afterwards, so a crash loses no answer.
    pub(super) fn take_answers(
        &self,
        timeout: Timeouts,
        mut take: impl FnMut(Answer, &str, (&str, String)) -> Result<String, String>,
    ) -> Result<(), Undelivered> {
        let wanted = json!({"timeout": timeout.answers, "allowed_updates": ["message", "callback_query"]});
        let updates = self.call("getUpdates", &wanted, timeout.request + Duration::from_secs(timeout.answers))?;
        let updates = updates.as_array().map(Vec::as_slice).unwrap_or_default();
        for update in updates {
            let (press, message) = (update.get("callback_query"), update.get("message"));
            let chat = press
                .and_then(|press| press.get("message"))
                .or(message)
                .and_then(|it| it.pointer("/chat/id")?.as_i64());
            let text = press.and_then(|press| press.get("data")).or(message.and_then(|message| message.get("text")));
            // A forwarded message is someone else's words, and a bot or a group's own name is nobody's.
            let is_relayed = message.is_some_and(|it| it.get("forward_origin").or(it.get("sender_chat")).is_some());
            let from = press
                .or(message)
                .and_then(|it| it.get("from"))
                .filter(|from| from.get("is_bot") == Some(&false.into()));
            let (Some(chat), Some((answer, ticket)), Some(user), false) = (
                chat.filter(|chat| self.chats.contains(chat)),
                text.and_then(|text| typed_answer(text.as_str()?)),
                from.and_then(|from| from.get("id")?.as_i64()),
                is_relayed,
            ) else {
                continue;
            };
            let name = from.and_then(|from| from.get("first_name")?.as_str()).unwrap_or_default();
            let reply = take(
                answer,
                &ticket,
                (&format!("telegram:{user}"), format!("{} (Telegram {user})", start_of(name, 40))),
            )?;
            let reply = start_of(&aforge_core::plain(&reply), 190);
            // The answer is recorded, and the ticket's own message will show it.
            let _ = match press {
                Some(press) => self.call(
                    "answerCallbackQuery",
                    &json!({"callback_query_id": press.get("id"), "text": reply}),
                    timeout.request,
                ),
                None => self.call("sendMessage", &literal(chat, &reply), timeout.request),
            };
        }
        let last = updates.iter().filter_map(|update| update.get("update_id")?.as_i64()).max();
        let confirm = |last: i64| json!({"offset": last.saturating_add(1), "limit": 1, "timeout": 0});
        last.map_or(Ok(()), |last| self.call("getUpdates", &confirm(last), timeout.request).map(drop))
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
