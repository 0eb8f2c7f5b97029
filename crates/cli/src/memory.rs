//! `aforge memory`: the person's own layer, and their hand on every other.

use std::io::Write;
use std::path::{Path, PathBuf};

use aforge_agent::{AgentError, Amendment, Entry, Memory, MemoryOwner, NewEntry, Tier, embedder_folder};
use aforge_engine::{Engine, local_time, read_text_up_to};
use clap::Subcommand;

use crate::embedder::{self, index};
use crate::error::{CliError, Status};
use crate::explain::detail;
use crate::output::write_json;
use crate::terminal::{CAUTION, FAINT, GOOD, STRONG, out, plain, say, tell};

const MAX_IMPORT_MIB: u64 = 64;
const MAX_LISTED_LEN: usize = 1000;

#[derive(Subcommand)]
pub(crate) enum Action {
    /// Keep something, which the chat agent can then recall in every project
    #[command(alias = "track")]
    Remember {
        #[arg(required = true)]
        text: Vec<String>,
        /// sacred, canon, working or ephemeral [default: from the wording]
        #[arg(long, value_parser = tier)]
        tier: Option<Tier>,
        /// An id of your own. It replaces an entry with the same one
        #[arg(long)]
        key: Option<String>,
        /// Forget it after this many seconds
        #[arg(long, value_name = "SECONDS")]
        ttl: Option<u32>,
    },
    /// Find memories by their words and their meaning
    Recall {
        #[arg(required = true)]
        query: Vec<String>,
        #[arg(long = "most", short = 'n', value_name = "N", default_value_t = 5)]
        max: u16,
    },
    /// List the newest memories
    List {
        /// Those in quarantine are listed only with this
        #[arg(long, value_parser = tier)]
        tier: Option<Tier>,
        #[arg(long = "most", short = 'n', value_name = "N", default_value_t = 50)]
        max: u32,
    },
    /// Show one memory, with its source and history
    Show { id: String },
    /// Replace a memory's text
    Correct {
        id: String,
        #[arg(required = true)]
        text: Vec<String>,
    },
    /// Keep a memory from expiring
    Pin { id: String },
    /// Let it expire again
    Unpin { id: String },
    /// Move a memory to a higher tier
    Promote {
        id: String,
        #[arg(value_parser = tier)]
        tier: Option<Tier>,
    },
    /// Move it to a lower one
    Downgrade {
        id: String,
        #[arg(value_parser = tier)]
        tier: Option<Tier>,
    },
    /// Let a memory out of quarantine
    Verify { id: String },
    /// Remove a memory from the disk
    Forget { id: String },
    /// Remember each line of a text file, as canon
    Import { file: PathBuf },
    /// Turn on recall by meaning: fetch the embedding model (91 MB) if there is none, and embed every memory
    Index,
}

fn tier(name: &str) -> Result<Tier, &'static str> {
    name.parse().or(Err("give sacred, canon, working, ephemeral or quarantine"))
}

pub(crate) fn memory(engine: &Engine, action: Option<Action>, json: bool) -> Status {
    let context = engine.context(".".as_ref())?;
    if let Some(config_error) = &context.config_error {
        return Err(CliError::Other(config_error.clone()));
    }
    match action {
        Some(Action::Index) if embedder_folder(engine, &context).is_none() => embedder::fetch(engine)?,
        Some(Action::Recall { .. }) if !json => embedder::offer(engine, &context)?,
        _ => {}
    }
    act(&Memory::open(engine, &context)?, action.unwrap_or(Action::List { tier: None, max: 50 }), json)
}

pub(crate) fn act(memory: &Memory, action: Action, json: bool) -> Status {
    let owner = &MemoryOwner::of_person();
    let missing =
        |id: &str| AgentError::NotFound(format!("there is no memory {id}; `aforge memory list` shows their ids"));
    let (id, amendment) = match action {
        Action::Remember { text, tier, key, ttl } => {
            let new = NewEntry { id: key, content: text.join(" "), tier, ttl_seconds: ttl, ..NewEntry::default() };
            return show(&[memory.remember(owner, new)?.0], json, false);
        }
        Action::Recall { query, max } => {
            // Recall reports the cause if this fails, and goes on by words.
            let _ = index(memory);
            let recalled = memory.recall(owner, &query.join(" "), None, max.into())?;
            recalled.notice.iter().for_each(|notice| tell(CAUTION, "note", notice));
            if recalled.entries.is_empty() && recalled.matched_by == "words" && !json {
                tell(
                    CAUTION,
                    "note",
                    "none has those words, so these are the newest; `aforge memory index` finds them by meaning",
                );
                return show(&memory.list(owner, None, max.into())?, json, false);
            }
            return show(&recalled.entries, json, false);
        }
        Action::List { tier, max } => {
            let isolated =
                memory.census(owner)?.into_iter().find(|(listed, _)| listed == "quarantine" && tier.is_none());
            isolated.inspect(|(_, count)| {
                tell(CAUTION, "note", &format!("{count} in quarantine; --tier quarantine lists them"))
            });
            return show(&memory.list(owner, tier, max)?, json, false);
        }
        Action::Show { id } => return show(&[memory.get(owner, &id)?.ok_or_else(|| missing(&id))?], json, true),
        Action::Forget { id } if memory.forget(owner, &id)? => return if json { Ok(0) } else { say("Forgotten.") },
        Action::Forget { id } => return Err(missing(&id).into()),
        Action::Import { file } => return import(memory, owner, &file),
        Action::Index => {
            return index(memory)
                .map(|()| tell(GOOD, "indexed", "memories are recalled by their meaning too"))
                .map(|()| 0);
        }
        Action::Correct { id, text } => (id, Amendment::Correct { content: text.join(" "), is_suspect: false }),
        Action::Pin { id } => (id, Amendment::Pin(true)),
        Action::Unpin { id } => (id, Amendment::Pin(false)),
        Action::Promote { id, tier } => (id, Amendment::Promote(tier)),
        Action::Downgrade { id, tier } => (id, Amendment::Downgrade(tier)),
        Action::Verify { id } => (id, Amendment::Verify),
    };
    show(&[memory.amend(owner, &id, amendment)?], json, false)
}

/// A line's id follows from its text, so a second import adds nothing twice.
fn import(memory: &Memory, owner: &MemoryOwner, file: &Path) -> Status {
    let text = read_text_up_to(file, MAX_IMPORT_MIB)?;
    let entries = text.lines().map(str::trim).filter(|line| !line.is_empty()).map(|line| NewEntry {
        id: Some(format!("mem-{:.12}", aforge_core::Digest::of_bytes(line.as_bytes()).as_str())),
        content: line.to_owned(),
        tier: Some(Tier::Canon),
        reason: Some(format!("imported from {}", file.display())),
        ..NewEntry::default()
    });
    let count = memory.remember_all(owner, entries)?;
    index(memory)?;
    say(&format!("Remembered {}.", crate::terminal::counted(count, "new line")))
}

fn show(entries: &[Entry], json: bool, is_whole: bool) -> Status {
    let mut out = out();
    if entries.is_empty() && !json {
        writeln!(out, "There are no such memories.")?;
    }
    for entry in entries {
        if json {
            write_json(&mut out, entry)?;
            continue;
        }
        let Entry { memory_id, tier, expires, particulars, .. } = entry;
        let until = expires.map(|time| format!(" until {}", local_time(time))).unwrap_or_default();
        let about = plain(&format!("{tier}{until}, from {}", particulars.source));
        let mut text = format!("{STRONG}{}{STRONG:#} {FAINT}{about}{FAINT:#}\n", plain(memory_id));
        let content = aforge_core::start_of(&entry.content, if is_whole { usize::MAX } else { MAX_LISTED_LEN });
        text.extend(content.lines().map(|line| format!("  {}\n", plain(line))));
        if is_whole {
            detail(&mut text, "owner", &entry.owner);
            particulars.reason.iter().for_each(|reason| detail(&mut text, "reason", reason));
            particulars.history.iter().for_each(|event| detail(&mut text, "history", event));
        }
        write!(out, "{text}")?;
    }
    Ok(out.flush().map(|()| 0)?)
}
