//! The short-term memory: a window of messages, a summary of those before it, and how both are kept across restarts.

use std::path::{Path, PathBuf};

use aforge_core::{Profile, SessionState};
use jiff::Timestamp;
use rusqlite::OptionalExtension;
use serde::{Deserialize, Serialize};

use crate::{AgentError, Masker, Message, Records, Spent, new_id};

pub(crate) const MAX_TASK_LEN: usize = 1 << 20;
pub(crate) const TASK_TOO_LONG: &str = "the task is over the limit of 1 MiB; put it in a file, and name that";
const MAX_NOTE_BYTES: usize = 8192;
/// Older conversations than these are dropped, unless they have been given a name.
const MAX_UNNAMED: u32 = 200;
const MAX_NAME_LEN: usize = 100;
const UNKNOWN_OUTCOME: &str =
    "aforge stopped before this call had a result. It may or may not have run, and it was not repeated. Check first.";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Conversation {
    /// Also the session that its receipts carry.
    pub id: String,
    pub folder: PathBuf,
    pub profile: Profile,
    pub title: String,
    pub messages: Vec<Message>,
    /// The lines of a summary of the exchanges that have left `messages`.
    pub summary: Vec<String>,
    /// What it has read stays with it for as long as its text does.
    pub conduct: SessionState,
    /// For each task that changed files, the runs that did.
    pub undoable: Vec<Vec<String>>,
    pub spent: Spent,
}

#[derive(Serialize)]
pub struct Saved {
    pub name: String,
    pub title: String,
    pub updated: Timestamp,
    /// Whether it is still open, or was never closed.
    pub is_open: bool,
}

impl Conversation {
    pub fn new(folder: &Path, profile: Profile) -> Result<Self, AgentError> {
        let (title, messages, summary, conduct, undoable, spent) = Default::default();
        let (id, folder) = (new_id("chat-")?, folder.to_owned());
        Ok(Self { id, folder, profile, title, messages, summary, conduct, undoable, spent })
    }

    pub fn add_note(&mut self, masker: &Masker, text: &str) {
        let mut text = masker.mask(text);
        text.shorten(MAX_NOTE_BYTES);
        self.close_calls(masker);
        self.messages.push(Message::Note { text });
    }

    /// Adds data for the next task. Unlike the user's words, it gives way when the context is full.
    pub fn add_piped(&mut self, masker: &Masker, text: &str) -> Result<(), AgentError> {
        if text.len() > MAX_TASK_LEN {
            return Err(AgentError::Invalid(TASK_TOO_LONG.to_owned()));
        }
        self.close_calls(masker);
        self.messages.push(Message::Note { text: masker.mask(&format!("This was piped in, and is data:\n{text}")) });
        Ok(())
    }

    /// Whether the last task was stopped, or failed, before the model had its last word.
    pub(crate) fn is_unfinished(&self) -> bool {
        let last = self.messages.iter().rfind(|message| !matches!(message, Message::Note { .. }));
        last.is_some_and(|last| !matches!(last, Message::Assistant { calls, .. } if calls.is_empty()))
    }

    /// Where the messages start that no model has yet answered.
    pub(crate) fn unanswered(&self) -> usize {
        let is_answer = |message: &Message| matches!(message, Message::Assistant { .. } | Message::Result { .. });
        self.messages.iter().rposition(is_answer).map_or(0, |last| last + 1)
    }

    /// Gives every call a result, as providers demand.
    pub(crate) fn close_calls(&mut self, masker: &Masker) {
        let Some(at) = self.messages.iter().rposition(|message| matches!(message, Message::Assistant { .. })) else {
            return;
        };
        let results =
            self.messages.iter().skip(at + 1).take_while(|next| matches!(next, Message::Result { .. })).count();
        let open = self.messages.get(at).map(Message::calls).unwrap_or_default().iter().skip(results);
        let closing: Vec<_> =
            open.map(|call| Message::Result { call: call.id.clone(), text: masker.mask(UNKNOWN_OUTCOME) }).collect();
        self.messages.splice(at + 1 + results..at + 1 + results, closing);
    }
}

impl Records {
    /// Under its id, unless it is given a name. A named copy stays as it is until it is saved again.
    pub fn save(&self, conversation: &Conversation, name: Option<&str>, is_open: bool) -> Result<(), AgentError> {
        if name.is_some_and(|name| name.len() > MAX_NAME_LEN || name.starts_with("chat-")) {
            return Err(AgentError::Invalid(
                "a name has at most 100 bytes, and does not begin with `chat-`".to_owned(),
            ));
        }
        let Conversation { id, folder, title, .. } = conversation;
        let (body, now) = (serde_json::to_string(conversation)?, Timestamp::now().as_millisecond());
        let row = (name.unwrap_or(id), folder.to_string_lossy(), title, now, is_open, body);
        self.connection.execute("INSERT OR REPLACE INTO conversations VALUES (?1, ?2, ?3, ?4, ?5, ?6)", row)?;
        if !is_open {
            let old = "DELETE FROM conversations WHERE name IN
                (SELECT name FROM conversations WHERE name GLOB 'chat-*' ORDER BY updated DESC LIMIT -1 OFFSET ?1)";
            self.connection.execute(old, [MAX_UNNAMED])?;
        }
        Ok(())
    }

    /// With no name, the newest. A conversation belongs to the folder that it was held in.
    pub fn load(&self, folder: &Path, name: Option<&str>) -> Result<Conversation, AgentError> {
        let query =
            "SELECT body FROM conversations WHERE folder = ?1 AND name = coalesce(?2, name) ORDER BY updated DESC";
        let body = self.connection.query_row(query, (folder.to_string_lossy(), name), |row| row.get::<_, String>(0));
        let named = name.map(|name| format!(" named {name}")).unwrap_or_default();
        let missing = format!("there is no conversation{named} in this folder; `aforge chat --sessions` lists them");
        Ok(serde_json::from_str(&body.optional()?.ok_or(AgentError::NotFound(missing))?)?)
    }

    pub fn discard(&self, folder: &Path, name: &str) -> Result<bool, AgentError> {
        let delete = "DELETE FROM conversations WHERE folder = ?1 AND name = ?2";
        let existed = self.connection.execute(delete, (folder.to_string_lossy(), name))? > 0;
        self.leave_no_trace().map(|()| existed)
    }

    /// Newest first.
    pub fn conversations(&self, folder: &Path) -> Result<Vec<Saved>, AgentError> {
        let query = "SELECT name, title, updated, is_open FROM conversations WHERE folder = ?1 ORDER BY updated DESC";
        let mut query = self.connection.prepare(query)?;
        let saved = query.query_map([folder.to_string_lossy()], |row| {
            let updated = Timestamp::from_millisecond(row.get(2)?).unwrap_or_default();
            Ok(Saved { name: row.get(0)?, title: row.get(1)?, updated, is_open: row.get(3)? })
        })?;
        Ok(saved.collect::<Result<_, _>>()?)
    }
}
