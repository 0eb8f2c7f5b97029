//! One memory, its tier, and who may do what to it.

use aforge_engine::ProjectContext;
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use strum::{Display, EnumString};

use crate::AgentError;

const PERSON: &str = "person";
/// Marks the note that the chat agent keeps of a finished task.
pub(super) const EXCHANGE_TAG: &str = "exchange";
const DECAY: SignedDuration = SignedDuration::from_hours(7 * 24);
const MAX_HISTORY_LEN: usize = 20;

/// From the least standing to the most.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Display, EnumString)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum Tier {
    Quarantine,
    Ephemeral,
    Working,
    Canon,
    Sacred,
}

#[derive(Debug, Clone, Serialize)]
pub struct Entry {
    pub memory_id: String,
    /// `person`, `project:FOLDER` for the chat agent there, or `actor:NAME` for a caller of the server.
    pub owner: String,
    pub content: String,
    pub tier: Tier,
    pub expires: Option<Timestamp>,
    #[serde(flatten)]
    pub particulars: Metadata,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub score: Option<f32>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Metadata {
    pub source: String,
    pub time: Timestamp,
    pub reason: Option<String>,
    /// As its author stated it.
    pub confidence: Option<f64>,
    pub tags: Vec<String>,
    pub is_pinned: bool,
    /// The end of a time to live, which comes before any tier's.
    pub lives_until: Option<Timestamp>,
    /// What was done to it, and by whom. Old text is not kept, so that a correction really removes it.
    pub history: Vec<String>,
}

#[derive(Default)]
pub struct NewEntry {
    /// An entry with the same id is replaced.
    pub id: Option<String>,
    pub content: String,
    pub tier: Option<Tier>,
    pub reason: Option<String>,
    pub confidence: Option<f64>,
    pub tags: Vec<String>,
    pub ttl_seconds: Option<u32>,
    /// Whether its author has read text that tried to give it orders.
    pub is_suspect: bool,
}

pub enum Amendment {
    Correct {
        content: String,
        is_suspect: bool,
    },
    Pin(bool),
    /// With no tier, by one step.
    Promote(Option<Tier>),
    Downgrade(Option<Tier>),
    /// Lets it out of quarantine.
    Verify,
}

/// Who is using the memory.
pub struct MemoryOwner {
    pub(super) owner: String,
    /// The owners whose memories it may read. With none named, all.
    pub(super) reads: Option<Vec<String>>,
    pub(super) source: String,
    pub(super) is_sovereign: bool,
}

impl MemoryOwner {
    pub fn of_person() -> Self {
        Self { owner: PERSON.to_owned(), reads: None, source: "the person".to_owned(), is_sovereign: true }
    }

    /// It has a layer for each project, and reads the person's too.
    pub fn of_chat(context: &ProjectContext, session: &str) -> Self {
        let owner = format!("project:{}", context.project().unwrap_or(&context.cwd).display());
        Self {
            reads: Some(vec![owner.clone(), PERSON.to_owned()]),
            owner,
            source: session.to_owned(),
            is_sovereign: false,
        }
    }

    pub fn of_actor(name: &str, session: Option<&str>, is_sovereign: bool) -> Self {
        let (owner, during) =
            (format!("actor:{name}"), session.map(|session| format!(" in {session}")).unwrap_or_default());
        Self { reads: Some(vec![owner.clone()]), owner, source: format!("{name}{during}"), is_sovereign }
    }

    pub fn owner(&self) -> &str {
        &self.owner
    }

    pub(super) fn is_person(&self) -> bool {
        self.owner == PERSON
    }

    /// Whether a person is there to ask for something to be remembered, as they are with the chat agent.
    pub(super) fn speaks_for_person(&self) -> bool {
        !self.owner.starts_with("actor:")
    }

    /// For `json_each`.
    pub(super) fn readable(&self) -> Option<String> {
        self.reads.as_ref().map(|owners| serde_json::json!(owners).to_string())
    }

    pub(super) fn needs_sovereignty(&self, act: &str) -> Result<(), AgentError> {
        self.is_sovereign
            .then_some(())
            .ok_or(AgentError::Forbidden(format!("only a person can {act}, with `aforge memory`")))
    }

    pub(super) fn may_change(&self, entry: &Entry) -> Result<(), AgentError> {
        if entry.owner != self.owner && !self.is_person() {
            self.needs_sovereignty("change the person's own memory")
        } else if entry.tier == Tier::Sacred {
            Err(AgentError::Forbidden(format!(
                "{} is sacred and cannot change; a person can forget it",
                entry.memory_id
            )))
        } else {
            Ok(())
        }
    }
}

impl Tier {
    /// For what the person says without naming a tier.
    pub(super) fn of_wording(text: &str) -> Self {
        let text = text.to_lowercase().replace('’', "'");
        let words: Vec<&str> = text.split(|c: char| !c.is_alphanumeric() && c != '\'').collect();
        let has = |wanted: &[&str]| words.iter().any(|word| wanted.contains(word));
        match () {
            () if has(&["constitution", "sovereign", "never", "always"]) => Self::Sacred,
            () if has(&["my", "i'm"]) || words.windows(2).any(|pair| matches!(pair, ["i", "am" | "prefer"])) => {
                Self::Canon
            }
            () if has(&["temp", "temporary", "now"]) => Self::Ephemeral,
            () => Self::Working,
        }
    }

    pub(super) fn next(self, is_up: bool) -> Self {
        match (self, is_up) {
            (Self::Quarantine | Self::Ephemeral, false) => Self::Quarantine,
            (Self::Quarantine, true) | (Self::Working, false) => Self::Ephemeral,
            (Self::Ephemeral, true) | (Self::Canon, false) => Self::Working,
            (Self::Working, true) | (Self::Sacred, false) => Self::Canon,
            (Self::Canon | Self::Sacred, true) => Self::Sacred,
        }
    }
}

impl Entry {
    pub fn is_the_persons(&self) -> bool {
        self.owner == PERSON
    }

    pub(super) fn is_exchange(&self) -> bool {
        self.particulars.tags.iter().any(|tag| tag == EXCHANGE_TAG)
    }

    /// Notes the act, and starts its decay afresh.
    pub(super) fn note(&mut self, act: &str, owner: &MemoryOwner, now: Timestamp) {
        let Metadata { history, is_pinned, lives_until, .. } = &mut self.particulars;
        history.push(format!("{now:.0} {act} by {}", owner.source));
        history.drain(..history.len().saturating_sub(MAX_HISTORY_LEN));
        let decay = now.checked_add(DECAY).ok().filter(|_| self.tier < Tier::Canon);
        self.expires = lives_until.or(decay).filter(|_| !*is_pinned);
    }
}
