//! Takes answers from Telegram, where a bot has one queue of updates for everyone who has its token.
//!
//! Confirming an update removes it, and all before it, for every reader. So an update that is meant for another reader
//! is left in the queue, and this machine remembers which of the later ones it has already dealt with.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::time::Duration;

use aforge_core::start_of;
use aforge_vault::Answer;
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::telegram::{Bot, literal};
use super::{Timeouts, Undelivered, typed_answer};

const DEALT_WITH: &str = "done";
/// An update that nobody takes is dropped after as long as a ticket lasts by default, or once the queue is this long.
/// Telegram gives only the first hundred.
const LEFT_FOR: SignedDuration = SignedDuration::from_hours(1);
const MAX_QUEUE_LEN: usize = 80;

/// For each update that is still in the queue, [`DEALT_WITH`] or the time when it was first left there.
pub(super) type Seen = BTreeMap<String, String>;

/// What a person in a listed chat has said about a ticket.
pub(super) struct Said {
    pub answer: Answer,
    pub ticket: String,
    pub approver: String,
    pub name: String,
    chat: i64,
    press: Option<Value>,
}

impl Bot {
    /// `take` gives the words to reply with, or `None` for a ticket that is not this machine's. Updates are confirmed
    /// only afterwards, so a crash loses no answer.
    pub(super) fn take_answers(
        &self,
        timeout: Timeouts,
        seen: &mut Seen,
        mut take: impl FnMut(&Said) -> Result<Option<String>, String>,
    ) -> Result<(), Undelivered> {
        // Telegram remembers which kinds were asked for, so those of the user's own bot are not changed.
        let wanted = if self.is_borrowed {
            json!({"timeout": timeout.answers})
        } else {
            json!({"timeout": timeout.answers, "allowed_updates": ["message", "callback_query"]})
        };
        let updates = self.call("getUpdates", &wanted, timeout.request + Duration::from_secs(timeout.answers))?;
        let updates = updates.as_array().map(Vec::as_slice).unwrap_or_default();
        let updates: Vec<(i64, &Value)> =
            updates.iter().filter_map(|update| Some((update.get("update_id")?.as_i64()?, update))).collect();
        seen.retain(|known, _| updates.iter().any(|(id, _)| id.to_string() == *known));
        for (id, update) in &updates {
            if let Entry::Vacant(entry) = seen.entry(id.to_string()) {
                let is_dealt_with = self.deal_with(update, timeout.request, &mut take)?;
                entry.insert(if is_dealt_with { DEALT_WITH.to_owned() } else { Timestamp::now().to_string() });
            }
        }
        let excess = updates.len().saturating_sub(MAX_QUEUE_LEN);
        let is_awaited = |id: i64| {
            let left = seen.get(&id.to_string()).and_then(|state| state.parse::<Timestamp>().ok());
            left.is_some_and(|left| Timestamp::now().duration_since(left) < LEFT_FOR)
        };
        let finished = updates.iter().enumerate().take_while(|(place, (id, _))| *place < excess || !is_awaited(*id));
        if let Some((_, (last, _))) = finished.last() {
            self.call(
                "getUpdates",
                &json!({"offset": last.saturating_add(1), "limit": 1, "timeout": 0}),
                timeout.request,
            )?;
            seen.retain(|known, _| known.parse().is_ok_and(|id: i64| id > *last));
        }
        Ok(())
    }

    /// Returns false if the update is for another reader.
    fn deal_with(
        &self,
        update: &Value,
        timeout: Duration,
        take: &mut impl FnMut(&Said) -> Result<Option<String>, String>,
    ) -> Result<bool, Undelivered> {
        let Some(said) = said_in(update) else { return Ok(!self.is_borrowed) };
        if !self.chats.contains(&said.chat) {
            return Ok(false);
        }
        let taken = take(&said)?;
        let unknown =
            || format!("This machine has no ticket {}. Any other that shares the bot can take it.", said.ticket);
        let reply = start_of(&aforge_core::plain(&taken.clone().unwrap_or_else(unknown)), 190);
        // The answer is recorded, and the ticket's own message will show it.
        let _ = match &said.press {
            // A press can be answered only once.
            Some(_) if taken.is_none() => return Ok(false),
            Some(press) => {
                self.call("answerCallbackQuery", &json!({"callback_query_id": press, "text": reply}), timeout)
            }
            None => self.call("sendMessage", &literal(said.chat, &reply), timeout),
        };
        Ok(taken.is_some())
    }
}

fn said_in(update: &Value) -> Option<Said> {
    let (press, message) = (update.get("callback_query"), update.get("message"));
    // A forwarded message is someone else's words, and a bot or a group's own name is nobody's.
    if message.is_some_and(|it| it.get("forward_origin").or(it.get("sender_chat")).is_some()) {
        return None;
    }
    let chat = press.and_then(|press| press.get("message")).or(message)?.pointer("/chat/id")?.as_i64()?;
    let text = press.and_then(|press| press.get("data")).or(message.and_then(|message| message.get("text")))?;
    let from = press.or(message)?.get("from").filter(|from| from.get("is_bot") == Some(&false.into()))?;
    let ((answer, ticket), user) = (typed_answer(text.as_str()?)?, from.get("id")?.as_i64()?);
    let name = start_of(from.get("first_name").and_then(Value::as_str).unwrap_or_default(), 40);
    let (approver, name) = (format!("telegram:{user}"), format!("{name} (Telegram {user})"));
    Some(Said { answer, ticket, approver, name, chat, press: press.and_then(|press| press.get("id")).cloned() })
}
