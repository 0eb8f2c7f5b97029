//! The long-term memory. Every entry names its source and can be forgotten, and none is believed.

mod entry;
mod qdrant;
mod recall;
mod rows;
mod vectors;

use std::path::PathBuf;

use aforge_core::{SessionState, start_of};
use aforge_engine::{Engine, ProjectContext};
use aforge_inspect::injection_signs;
use jiff::{SignedDuration, Timestamp};

pub use self::entry::{Amendment, Entry, MemoryOwner, NewEntry, Tier};
use self::entry::{EXCHANGE_TAG, Metadata};
use self::qdrant::Qdrant;
pub use self::recall::Recalled;
use crate::{AgentError, Masker, Records, embedder_folder, new_id};

const MAX_ENTRY_BYTES: usize = 64 << 10;
/// So many entries get their vectors during each change or recall, which takes about a second at most.
const EMBEDDED_IN_PASSING: usize = 64;

pub struct Memory {
    pub records: Records,
    masker: Masker,
    embedder: Option<PathBuf>,
    qdrant: Option<Qdrant>,
}

impl Memory {
    pub fn open(engine: &Engine, context: &ProjectContext) -> Result<Self, AgentError> {
        let (records, masker) = (Records::open(engine)?, Masker::new(context));
        let qdrant = Qdrant::from_environment(engine, &records)?;
        let memory = Self { records, masker, embedder: embedder_folder(engine, context), qdrant };
        if memory.purge(Timestamp::now())? {
            engine.vault()?.move_notes(|notes| memory.take_in(notes))?;
        }
        Ok(memory)
    }

    fn take_in(&self, notes: Vec<aforge_vault::Note>) -> Result<(), AgentError> {
        let transaction = self.writing()?;
        for note in notes {
            let MemoryOwner { owner, source, .. } = MemoryOwner::of_actor(&note.actor, None, false);
            let particulars = Metadata { source, time: note.time, ..Metadata::default() };
            let (memory_id, content, tier) = (note.id, note.content, Tier::Canon);
            self.put(&Entry { memory_id, owner, content, tier, expires: None, particulars, score: None })?;
        }
        transaction.commit()?;
        self.records.leave_no_trace()
    }

    /// Also says whether it replaced another.
    pub fn remember(&self, owner: &MemoryOwner, new: NewEntry) -> Result<(Entry, bool), AgentError> {
        let transaction = self.writing()?;
        let stored = self.store(owner, new)?;
        transaction.commit()?;
        self.index_in_passing();
        Ok(stored)
    }

    /// Keeps a short note of a finished task, for a week.
    pub(crate) fn remember_exchange(
        &self,
        owner: &MemoryOwner,
        task: &str,
        answer: &str,
        state: &SessionState,
    ) -> Result<(), AgentError> {
        let note = NewEntry {
            content: format!("Asked: {}\nAnswered: {}", start_of(task.trim(), 300), start_of(answer.trim(), 500)),
            tier: Some(Tier::Working),
            tags: vec![EXCHANGE_TAG.to_owned()],
            is_suspect: state.injected_by.is_some(),
            ..NewEntry::default()
        };
        self.remember(owner, note).map(drop)
    }

    /// Stores all or none, and returns how many are new. Their vectors are left to [`Self::index`].
    pub fn remember_all(
        &self,
        owner: &MemoryOwner,
        all: impl IntoIterator<Item = NewEntry>,
    ) -> Result<usize, AgentError> {
        let transaction = self.writing()?;
        let count = all
            .into_iter()
            .try_fold(0, |count, new| self.store(owner, new).map(|(_, existed)| count + usize::from(!existed)))?;
        Ok(transaction.commit().map(|()| count)?)
    }

    fn store(&self, owner: &MemoryOwner, new: NewEntry) -> Result<(Entry, bool), AgentError> {
        let NewEntry { id, content, tier, reason, confidence, tags, ttl_seconds, is_suspect } = new;
        let size = id.iter().chain(&reason).chain(&tags).map(String::len).sum();
        let (content, now) = (self.acceptable(&content, size)?, Timestamp::now());
        if confidence.is_some_and(|confidence| !(0.0..=1.0).contains(&confidence)) {
            return Err(AgentError::Invalid("`confidence` lies from 0 to 1".to_owned()));
        }
        let old = id
            .as_ref()
            .map(|id| self.find(owner, id))
            .transpose()?
            .into_iter()
            .flatten()
            .find(|old| old.owner == owner.owner);
        old.iter().try_for_each(|old| owner.may_change(old))?;
        let is_worded = owner.is_person() && id.is_none() && ttl_seconds.is_none();
        let usual = if is_worded { Tier::of_wording(&content) } else { Tier::Working };
        let kept = old.as_ref().map(|old| old.tier).filter(|tier| *tier != Tier::Quarantine);
        let is_for_good = tier.is_none() && ttl_seconds.is_none();
        let tier = match tier.or(kept).unwrap_or(usual) {
            Tier::Sacred => owner.needs_sovereignty("make a memory sacred").map(|()| Tier::Sacred)?,
            _ if is_doubtful(owner, &content, is_suspect) => Tier::Quarantine,
            tier => tier,
        };
        let lives_until = ttl_seconds.and_then(|ttl| now.checked_add(SignedDuration::from_secs(ttl.into())).ok());
        let (existed, earlier) = (old.is_some(), old.map(|old| old.particulars).unwrap_or_default());
        let (source, reason) = (owner.source.clone(), reason.map(|reason| self.masker.mask(&reason).to_string()));
        let is_pinned = match tier {
            Tier::Ephemeral | Tier::Working if owner.speaks_for_person() => is_for_good,
            _ => earlier.is_pinned && lives_until.is_none(),
        };
        let particulars = Metadata { source, time: now, reason, confidence, tags, lives_until, is_pinned, ..earlier };
        let memory_id = id.map_or_else(|| new_id("mem-"), Ok)?;
        let mut entry =
            Entry { memory_id, owner: owner.owner.clone(), content, tier, expires: None, particulars, score: None };
        entry.note(if existed { "replaced" } else { "stored" }, owner, now);
        self.put(&entry).map(|()| (entry, existed))
    }

    fn acceptable(&self, content: &str, other_bytes: usize) -> Result<String, AgentError> {
        match content.len() + other_bytes {
            _ if content.trim().is_empty() => Err(AgentError::Invalid("`content` is missing or empty".to_owned())),
            ..=MAX_ENTRY_BYTES => Ok(self.masker.mask(content).to_string()),
            _ => Err(AgentError::Invalid("the memory is over the limit of 64 KiB; split it".to_owned())),
        }
    }

    /// One's own comes before another's with the same id, which is then named as `OWNER/ID`.
    pub fn get(&self, owner: &MemoryOwner, id: &str) -> Result<Option<Entry>, AgentError> {
        let mut found = self.find(owner, id)?;
        if found.is_empty() && owner.is_person() {
            return self.beginning_with(owner, id);
        }
        match found.iter().position(|entry| entry.owner == owner.owner) {
            Some(own) => Ok(Some(found.swap_remove(own))),
            None if found.len() < 2 => Ok(found.pop()),
            None => {
                let names: Vec<String> = found.iter().map(|entry| format!("{}/{id}", entry.owner)).collect();
                Err(AgentError::Invalid(format!("several have that id; give one of {}", names.join(", "))))
            }
        }
    }

    /// Only an id that aforge made can be cut short, since one chosen key may be the start of another.
    fn beginning_with(&self, owner: &MemoryOwner, start: &str) -> Result<Option<Entry>, AgentError> {
        if !start
            .strip_prefix("mem-")
            .is_some_and(|rest| !rest.is_empty() && rest.chars().all(|c| c.is_ascii_hexdigit()))
        {
            return Ok(None);
        }
        let mut found = self.select("owner = ?1 AND id GLOB ?2 || '*' LIMIT 2", (&owner.owner, start))?;
        match found.len() {
            ..2 => Ok(found.pop()),
            _ => Err(AgentError::Invalid(format!("more than one memory begins with {start}; give more of the id"))),
        }
    }

    pub fn amend(&self, owner: &MemoryOwner, id: &str, amendment: Amendment) -> Result<Entry, AgentError> {
        let transaction = self.writing()?;
        let missing = || AgentError::NotFound(format!("there is no memory {id:.100}; it may have expired"));
        let mut entry = self.get(owner, id)?.ok_or_else(missing)?;
        owner.may_change(&entry)?;
        let (before, wrong_way) =
            (entry.tier, |why: &str| Err(AgentError::Invalid(format!("it is {}, {why}", entry.tier))));
        let act = match amendment {
            Amendment::Promote(Some(tier)) if tier <= before => return wrong_way("so that is no promotion"),
            Amendment::Downgrade(Some(tier)) if tier >= before => return wrong_way("so that is no downgrade"),
            Amendment::Verify if before != Tier::Quarantine => return wrong_way("and not in quarantine"),
            Amendment::Correct { content, is_suspect } => {
                (entry.content, entry.particulars.source) =
                    (self.acceptable(&content, id.len())?, owner.source.clone());
                entry.tier = if is_doubtful(owner, &content, is_suspect) { Tier::Quarantine } else { before };
                "corrected"
            }
            Amendment::Pin(is_pinned) => {
                (entry.particulars.is_pinned, entry.particulars.lives_until) = (is_pinned, None);
                if is_pinned { "pinned" } else { "unpinned" }
            }
            Amendment::Promote(tier) => {
                (entry.tier, entry.particulars.lives_until) = (tier.unwrap_or(before.next(true)), None);
                "promoted"
            }
            Amendment::Downgrade(tier) => {
                entry.tier = tier.unwrap_or(before.next(false));
                "downgraded"
            }
            Amendment::Verify => {
                entry.tier = Tier::Working;
                "verified"
            }
        };
        if entry.tier == Tier::Sacred || (before == Tier::Quarantine && entry.tier != before) {
            owner.needs_sovereignty("let a memory out of quarantine, or make it sacred")?;
        }
        entry.note(act, owner, Timestamp::now());
        self.put(&entry)?;
        transaction.commit()?;
        self.index_in_passing();
        self.records.leave_no_trace().map(|()| entry)
    }

    /// Says whether there was one. Its text and its vector leave the disk.
    pub fn forget(&self, owner: &MemoryOwner, id: &str) -> Result<bool, AgentError> {
        let Some(entry) = self.get(owner, id)? else { return Ok(false) };
        if entry.tier == Tier::Sacred || entry.owner != owner.owner {
            owner.needs_sovereignty("forget that memory")?;
        }
        self.delete(&entry)?;
        self.index_in_passing();
        self.records.leave_no_trace().map(|()| true)
    }

    /// The entry is stored whatever happens here. What is left undone is done by the next recall, which reports a fault.
    fn index_in_passing(&self) {
        let _ = self.index(EMBEDDED_IN_PASSING, &|_| {});
    }
}

fn is_doubtful(owner: &MemoryOwner, content: &str, is_suspect: bool) -> bool {
    !owner.is_person() && (is_suspect || !injection_signs(content).is_empty())
}
