//! `arif_memory`.

use aforge_agent::{Amendment, Entry, NewEntry, Recalled, Tier};
use aforge_core::{Digest, Event, Operation, Profile, ToolStep};
use aforge_judge::Content;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::call::Worked;
use crate::{Call, Tool, ToolAnswer, ToolError, ToolReply, text_of};

const DEFAULT_RECALLED: u8 = 20;
const SEALS_SEARCHED: u32 = 1000;
const DEFAULT_TTL_SECONDS: u32 = 3600;

#[derive(Deserialize, JsonSchema)]
pub(crate) struct MemoryArguments {
    mode: Option<Mode>,
    /// What to recall. With none, the newest are recalled.
    query: Option<String>,
    #[serde(alias = "key")]
    memory_id: Option<String>,
    #[serde(alias = "new_content", alias = "value")]
    #[schemars(with = "Option<String>")]
    content: Option<Value>,
    /// ephemeral or working, which last 7 days unless pinned; canon; sacred; or quarantine.
    #[serde(alias = "to_tier")]
    tier: Option<String>,
    /// Seconds to keep it.
    ttl: Option<u32>,
    reason: Option<String>,
    confidence: Option<f64>,
    tags: Option<Vec<String>>,
    #[serde(alias = "limit")]
    result_limit: Option<u8>,
}

#[derive(Default, Clone, Copy, PartialEq, Deserialize, JsonSchema, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
enum Mode {
    #[default]
    #[serde(alias = "list", alias = "search", alias = "context")]
    Recall,
    #[serde(alias = "get")]
    Inspect,
    #[serde(alias = "store")]
    Remember,
    Set,
    #[serde(alias = "correct")]
    Revise,
    Pin,
    Unpin,
    Promote,
    Downgrade,
    #[serde(alias = "verify")]
    Attest,
    #[serde(alias = "delete")]
    Forget,
    #[serde(alias = "prune", alias = "metabolize")]
    Audit,
    #[serde(other)]
    #[schemars(skip)]
    Other,
}

/// What `arif_seal` put on the ledger, as it is recalled.
#[derive(Serialize)]
struct SealedEvent {
    entry_id: String,
    tier: &'static str,
    content: String,
    created: jiff::Timestamp,
}

enum MemoryChange {
    Store(NewEntry),
    Amend(Amendment),
    Forget,
}

/// A change to the memory is an action, with a ruling and receipts. Recalling is not.
pub(crate) fn memory(call: &mut Call, arguments: MemoryArguments) -> Result<ToolReply, ToolError> {
    let input = Digest::of_json(&(&arguments.memory_id, &arguments.content, &arguments.query, &arguments.tier))?;
    let MemoryArguments { mode, query, memory_id, content, tier, ttl, reason, confidence, tags, result_limit } =
        arguments;
    let unknown_tier = || ToolError::Invalid("`tier` is ephemeral, working, canon, sacred or quarantine".to_owned());
    let tier =
        tier.filter(|tier| !tier.is_empty()).map(|tier| tier.trim().parse().map_err(|_| unknown_tier())).transpose()?;
    let (given_id, (memory, owner)) = (memory_id.filter(|id| !id.is_empty()), call.memory()?);
    let mode = match mode {
        None if content.is_some() => {
            return Err(ToolError::Invalid("to store `content`, give the mode remember".into()));
        }
        None | Some(Mode::Recall) if given_id.is_some() => Mode::Inspect,
        mode => mode.unwrap_or_default(),
    };
    let id = || given_id.clone().ok_or(ToolError::missing("memory_id"));
    let content = content.map(text_of);
    let is_suspect = call.session_state()?.injected_by.is_some();
    let change = match mode {
        Mode::Other => {
            return Ok(ToolReply::Unavailable("arif_memory has no such mode; its schema lists them".to_owned()));
        }
        Mode::Audit => {
            return Ok(
                ToolAnswer::unjudged(json!({"result": {"tiers": Value::from_iter(memory.census(&owner)?)}})).into()
            );
        }
        Mode::Recall => {
            let max = result_limit.unwrap_or(if call.caller.agent.is_some() { 5 } else { DEFAULT_RECALLED });
            let query = query.unwrap_or_default();
            let found = memory.recall(&owner, &query, tier, max.into())?;
            let room = usize::from(max).saturating_sub(found.entries.len());
            let sealed = if tier.is_none() { sealed_events(call, &query, room)? } else { Vec::new() };
            return recalled(call, found, sealed, tier);
        }
        Mode::Inspect => {
            let entries = memory.get(&owner, &id()?)?.into_iter().collect();
            return recalled(call, Recalled { entries, matched_by: "id", notice: None }, Vec::new(), None);
        }
        Mode::Forget => MemoryChange::Forget,
        Mode::Remember | Mode::Set => MemoryChange::Store(NewEntry {
            id: given_id.clone(),
            content: content.or(query).unwrap_or_default(),
            tier,
            reason,
            confidence,
            tags: tags.unwrap_or_default(),
            ttl_seconds: ttl.or((mode == Mode::Set).then_some(DEFAULT_TTL_SECONDS)).filter(|ttl| *ttl > 0),
            is_suspect,
        }),
        Mode::Revise => MemoryChange::Amend(Amendment::Correct { content: content.unwrap_or_default(), is_suspect }),
        Mode::Pin | Mode::Unpin => MemoryChange::Amend(Amendment::Pin(mode == Mode::Pin)),
        Mode::Promote => MemoryChange::Amend(Amendment::Promote(tier)),
        Mode::Downgrade => MemoryChange::Amend(Amendment::Downgrade(tier)),
        Mode::Attest => MemoryChange::Amend(Amendment::Verify),
    };

    call.caller.needs_to_act()?;
    if let Some(profile) = call.caller.actor().profile.filter(|profile| *profile < Profile::Forge) {
        return Err(ToolError::Forbidden(format!("the {profile} profile does not allow a change to the memory")));
    }
    // The ledger cannot forget, so it gets the mode, and neither the memory's text nor an id that the caller chose.
    let operation =
        Operation::Tool { name: Tool::MEMORY.name.to_owned(), steps: vec![ToolStep::Memory(mode.to_string())], input };
    call.carry_out(call.request(operation), |_, _| {
        let fields = match change {
            MemoryChange::Forget => json!({"result": {"memory_id": id()?, "existed": memory.forget(&owner, &id()?)?}}),
            MemoryChange::Amend(amendment) => stored(&memory.amend(&owner, &id()?, amendment)?, true),
            MemoryChange::Store(new) => {
                let (entry, existed) = memory.remember(&owner, new)?;
                stored(&entry, existed)
            }
        };
        Ok(Worked::facts(fields))
    })
}

fn stored(entry: &Entry, existed: bool) -> Value {
    json!({"result": {"memory_id": entry.memory_id, "existed": existed, "tier": entry.tier, "expires": entry.expires}})
}

/// Returns up to `max` of the caller's own seals that have every word of `query`, newest first.
fn sealed_events(call: &Call, query: &str, max: usize) -> Result<Vec<SealedEvent>, ToolError> {
    let query = query.to_lowercase();
    let words: Vec<&str> = query.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()).collect();
    if words.is_empty() || max == 0 || call.caller.is_anonymous() {
        return Ok(Vec::new());
    }
    let mut found = Vec::new();
    for receipt in call.tools.engine.vault()?.seals_by(&call.caller.name, SEALS_SEARCHED)? {
        let Event::Seal { purpose, summary, .. } = receipt.event else { continue };
        let text = format!("{purpose} {summary}").to_lowercase();
        if found.len() < max && words.iter().all(|word| text.contains(word)) {
            found.push(SealedEvent { entry_id: receipt.id, tier: "vault", content: summary, created: receipt.time });
        }
    }
    Ok(found)
}

fn recalled(
    call: &Call,
    Recalled { mut entries, matched_by, notice }: Recalled,
    sealed: Vec<SealedEvent>,
    tier: Option<Tier>,
) -> Result<ToolReply, ToolError> {
    for entry in entries.iter_mut().filter(|entry| entry.tier == Tier::Quarantine && !call.caller.oversees()) {
        entry.content = "[in quarantine until a person verifies it]".to_owned();
        (entry.particulars.reason, entry.particulars.tags) = Default::default();
    }
    if call.caller.agent.is_some() && entries.len() + sealed.len() > 0 {
        call.tools.engine.note_reading(&call.caller.principal(), "memory", &[Content::Private, Content::Untrusted])?;
    }
    let texts = entries.iter().flat_map(|entry| {
        [&entry.memory_id, &entry.content].into_iter().chain(&entry.particulars.reason).chain(&entry.particulars.tags)
    });
    let text =
        texts.chain(sealed.iter().map(|event| &event.content)).map(String::as_str).collect::<Vec<_>>().join("\n\n");
    let searched = tier.map_or(vec![Tier::Ephemeral, Tier::Working, Tier::Canon, Tier::Sacred], |tier| vec![tier]);
    let results: Vec<Value> =
        entries.iter().map(|entry| json!(entry)).chain(sealed.iter().map(|event| json!(event))).collect();
    let result = json!({
        "count": results.len(),
        "found": !results.is_empty(),
        "hits": entries.iter().map(|entry| &entry.memory_id).collect::<Vec<_>>(),
        "value": entries.first().filter(|_| matched_by == "id").map(|entry| &entry.content),
        "results": results,
        "matched_by": matched_by,
        "tiers_searched": searched,
        "notice": notice,
        "untrusted": true,
    });
    let injection_signs = call.scan("a recalled memory", &text)?;
    Ok(ToolAnswer { injection_signs, ..ToolAnswer::unjudged(json!({"result": result})) }.into())
}
