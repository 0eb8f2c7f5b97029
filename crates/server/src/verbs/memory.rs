//! `arif_memory`: an actor's own notes, recalled by the words in them.

use aforge_core::mask_secrets;
use aforge_forge::{Durability, Note};
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::call::Call;
use crate::callers::random_id;
use crate::proposal::text_of;
use crate::{Fault, reply};

const LONGEST_NOTE: usize = 64 << 10;
const MOST_RECALLED: usize = 20;

#[derive(Deserialize, JsonSchema)]
pub(crate) struct MemoryArguments {
    mode: Option<Mode>,
    /// Words that a note must all hold. With none, the newest notes are recalled.
    query: Option<String>,
    #[serde(alias = "key")]
    memory_id: Option<String>,
    #[serde(alias = "new_content", alias = "value")]
    #[schemars(with = "Option<String>")]
    content: Option<Value>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Mode {
    #[default]
    #[serde(alias = "list", alias = "search", alias = "context")]
    Recall,
    #[serde(alias = "get")]
    Inspect,
    #[serde(alias = "store", alias = "set", alias = "revise")]
    Remember,
    #[serde(alias = "delete")]
    Forget,
    #[serde(other)]
    #[schemars(skip)]
    Other,
}

pub(crate) fn memory(call: &mut Call, arguments: MemoryArguments) -> Result<Value, Fault> {
    let id = arguments.memory_id.filter(|id| !id.is_empty());
    let (id, content) = match arguments.mode.unwrap_or_default() {
        Mode::Other => {
            return Ok(reply::unavailable(
                "arif_memory has the modes recall, inspect, remember and forget; this release has no tiers",
            ));
        }
        Mode::Inspect => {
            return id.ok_or(Fault::missing("memory_id")).and_then(|id| recall(call, |note| note.memory_id == id));
        }
        Mode::Recall => {
            let query = arguments.query.unwrap_or_default().to_lowercase();
            return recall(call, |note| {
                let text = format!("{} {}", note.memory_id, note.content).to_lowercase();
                query.split_whitespace().take(100).all(|word| text.contains(word))
            });
        }
        Mode::Forget => (id.ok_or(Fault::missing("memory_id"))?, None),
        Mode::Remember => {
            let content = arguments.content.map(text_of).or(arguments.query).filter(|content| !content.is_empty());
            (id.map_or_else(|| random_id("mem-"), Ok)?, Some(mask_secrets(&content.ok_or(Fault::missing("content"))?)))
        }
    };
    call.caller.needs_to_act().and(call.needs_good_standing())?;
    if id.len() + content.as_ref().map_or(0, String::len) > LONGEST_NOTE {
        return Err(Fault::Invalid("the note is over the limit of 64 KiB; split it".to_owned()));
    }
    let mut vault = call.server.forge.vault()?;
    let existed = vault.write(Durability::Now, |writer| {
        writer.set_note(&call.caller.name, &id, content.as_deref(), Timestamp::now())
    })?;
    Ok(json!({"result": {"memory_id": id, "existed": existed}}))
}

fn recall(call: &Call, is_wanted: impl Fn(&Note) -> bool) -> Result<Value, Fault> {
    let mut notes = Vec::new();
    call.server.forge.vault()?.each_note(&call.caller.name, |note| {
        notes.extend(Some(note).filter(|note| notes.len() < MOST_RECALLED && is_wanted(note)));
    })?;
    let text = notes.iter().map(|note| note.content.as_str()).collect::<Vec<_>>().join("\n\n");
    let result = json!({"count": notes.len(), "found": !notes.is_empty(), "results": notes, "matched_by": "words"});
    call.screened(json!({"result": result}), "a recalled note", &text)
}
