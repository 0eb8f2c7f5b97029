//! Finds entries by their meaning and by their words.

use std::collections::{BTreeMap, HashSet};

use super::rows::READABLE;
use super::{EMBEDDED_IN_PASSING, Entry, Memory, MemoryOwner, Tier};
use crate::embedding::{Embedder, cosine, crowding, nearest};
use crate::{AgentError, prompt};

const CANDIDATES: usize = 200;
/// Many entries of one kind can be nearer to a query than its answer is, until their crowding is taken off.
const CANDIDATES_BY_MEANING: usize = 2000;
const MAX_MATCHES: usize = 400;
const MAX_WORDS: usize = 32;
/// A task may be given an entry from the first cosine on. Unrelated sentences stay under the second, so `recall` shows
/// none below it. Those on one subject mostly pass the third.
const FAINT: f32 = 0.1;
const RELATED: f32 = 0.2;
const CLOSE: f32 = 0.4;
/// What the best match by words adds to a cosine. It lifts an exact name or number, which embeddings blur.
const WEIGHT_OF_WORDS: f32 = 0.05;
/// Entries that are much like many others are near to most queries, and would fill every answer. The correction is
/// the local scaling of Conneau et al., "Word Translation Without Parallel Data".
const DEFAULT_CROWDING: f32 = 0.3;
const WEIGHT_OF_CROWDING: f32 = 0.65;
/// A task starts with all memories while they fit in this many bytes.
const BUDGET_BYTES: usize = 12_000;
/// No line is shorter than its framing, so this many are over the budget.
const MAX_LINES: u32 = BUDGET_BYTES as u32 / 16;
/// Past that, it starts with so many of those that bear on it most.
const MAX_RANKED: usize = 60;
/// Sacred memories come before those, and may take this much of the budget.
const SACRED_BYTES: usize = 8000;
const MAX_EXCHANGES: usize = 3;
/// Leaves out the notes of earlier tasks, and what is in quarantine.
const IS_FACT: &str =
    "tier != 'quarantine' AND NOT EXISTS (SELECT 1 FROM json_each(particulars, '$.tags') WHERE value = 'exchange')";
const LITTLE_WORDS: &str = "a an and are as at be by can do does for from how i in is it me my of on or our please that \
    the this to was we what when where which who why with you";

pub struct Recalled {
    /// Best first.
    pub entries: Vec<Entry>,
    pub matched_by: &'static str,
    /// What kept the search from being all that it could be.
    pub notice: Option<String>,
}

#[derive(Default)]
struct Match {
    cosine: f32,
    crowding: f32,
    /// As a share of the best.
    bm25: f32,
}

impl Memory {
    /// With no query, the newest.
    pub fn recall(
        &self,
        owner: &MemoryOwner,
        query: &str,
        tier: Option<Tier>,
        max: usize,
    ) -> Result<Recalled, AgentError> {
        if query.trim().is_empty() {
            return Ok(Recalled { entries: self.list(owner, tier, max as u32)?, matched_by: "time", notice: None });
        }
        let (ranked, mut recalled) = self.rank(owner, query)?;
        let is_wanted = |entry: &Entry| tier.map_or(entry.tier != Tier::Quarantine, |tier| tier == entry.tier);
        let related = ranked.into_iter().filter(|(_, found)| found.cosine >= RELATED || found.bm25 > 0.0);
        recalled.entries = related.map(|(entry, _)| entry).filter(is_wanted).take(max).collect();
        Ok(recalled)
    }

    /// Returns every fact, newest first, unless they are too many to give to a model.
    pub fn all_facts(&self, owner: &MemoryOwner) -> Result<Option<Vec<Entry>>, AgentError> {
        let newest = format!("{READABLE} AND {IS_FACT} ORDER BY seq DESC LIMIT {MAX_LINES}");
        let facts = self.select(&newest, [owner.readable()])?;
        let bytes: usize = facts.iter().map(|fact| prompt::recalled_line(fact).len()).sum();
        Ok((bytes <= BUDGET_BYTES).then_some(facts))
    }

    /// Returns what a task starts with: facts, and then a few notes of earlier tasks that bear on it.
    pub(crate) fn bring_to_mind(&self, owner: &MemoryOwner, task: &str) -> Result<Recalled, AgentError> {
        let (ranked, mut recalled) = self.rank(owner, task)?;
        let (exchanges, facts): (Vec<_>, Vec<_>) = ranked
            .into_iter()
            .filter(|(entry, _)| entry.tier != Tier::Quarantine)
            .partition(|(entry, _)| entry.is_exchange());
        let best = facts.into_iter().map(|(fact, _)| fact);
        recalled.entries = match self.all_facts(owner)? {
            Some(all) => best.chain(all).collect(),
            None => within(SACRED_BYTES, self.list(owner, Some(Tier::Sacred), MAX_LINES)?)
                .into_iter()
                .chain(best.take(MAX_RANKED))
                .collect(),
        };
        let mut given = HashSet::new();
        recalled.entries.retain(|entry| given.insert((entry.owner.clone(), entry.memory_id.clone())));
        recalled.entries = within(BUDGET_BYTES, recalled.entries);
        let words = words_in(task);
        let bears_on_it = |(entry, found): &(Entry, Match)| {
            let content = entry.content.to_lowercase();
            let shared = words.iter().filter(|word| content.contains(word.trim_end_matches('s'))).count();
            found.cosine >= CLOSE || (found.bm25 > 0.0 && shared * 2 >= words.len())
        };
        recalled.entries.extend(exchanges.into_iter().filter(bears_on_it).map(|(entry, _)| entry).take(MAX_EXCHANGES));
        // The conversation that wrote a memory has it already.
        recalled.entries.retain(|entry| entry.particulars.source != owner.source);
        Ok(recalled)
    }

    /// Returns the matches, best first, and how they were found. Every fact comes before any note of an earlier task,
    /// since such a note repeats a question and so matches it better than its answer does.
    fn rank(&self, owner: &MemoryOwner, query: &str) -> Result<(Vec<(Entry, Match)>, Recalled), AgentError> {
        let (mut matches, mut recalled) =
            (BTreeMap::<i64, Match>::new(), Recalled { entries: Vec::new(), matched_by: "words", notice: None });
        for (seq, bm25) in self.by_words(owner, query)? {
            matches.entry(seq).or_default().bm25 = bm25;
        }
        for seq in self.by_characters(owner, query)? {
            matches.entry(seq).or_default().bm25 = 1.0;
        }
        if let Err(error) = self.by_meaning((owner, query), &mut matches, &mut recalled) {
            recalled.notice = Some(format!("recall is by words alone: {error}"));
        }
        let score = |found: &Match| match recalled.matched_by {
            "words" => found.bm25,
            _ => {
                let excess = (found.crowding - DEFAULT_CROWDING).max(0.0);
                found.cosine.max(FAINT) + WEIGHT_OF_WORDS * found.bm25 - WEIGHT_OF_CROWDING * excess
            }
        };
        let mut matches: Vec<(i64, Match)> = matches.into_iter().rev().collect();
        matches.sort_by(|(_, one), (_, other)| score(other).total_cmp(&score(one)));
        let mut ranked = Vec::new();
        for (seq, found) in matches.into_iter().take(MAX_MATCHES) {
            let entry = self.select(&format!("{READABLE} AND seq = ?2"), (owner.readable(), seq))?.pop();
            ranked.extend(entry.map(|entry| (Entry { score: Some(score(&found)), ..entry }, found)));
        }
        ranked.sort_by_key(|(entry, _)| entry.is_exchange());
        Ok((ranked, recalled))
    }

    fn by_words(&self, owner: &MemoryOwner, query: &str) -> Result<Vec<(i64, f32)>, AgentError> {
        let any_word = words_in(query).iter().map(|word| format!("\"{word}\"")).collect::<Vec<_>>().join(" OR ");
        if any_word.is_empty() {
            return Ok(Vec::new());
        }
        let mut query = self.records.connection.prepare(&format!(
            "SELECT seq, rank FROM words JOIN memories ON seq = words.rowid WHERE words MATCH ?2 AND {READABLE}
            ORDER BY rank LIMIT {CANDIDATES}"
        ))?;
        let rows = query.query_map((owner.readable(), any_word), |row| Ok((row.get(0)?, row.get(1)?)))?;
        let rows: Vec<(i64, f64)> = rows.collect::<Result<_, _>>()?;
        let best = rows.first().map_or(1.0, |(_, rank)| *rank);
        Ok(rows.into_iter().map(|(seq, rank)| (seq, (rank / best) as f32)).collect())
    }

    /// Chinese, Japanese and Thai put no space between words, so the index takes a whole phrase for one.
    fn by_characters(&self, owner: &MemoryOwner, query: &str) -> Result<Vec<i64>, AgentError> {
        let is_unspaced = |c: char| matches!(c, '\u{0e00}'..='\u{0eff}' | '\u{3040}'..='\u{9fff}');
        let words: Vec<String> = words_in(query).into_iter().filter(|word| word.contains(is_unspaced)).collect();
        if words.is_empty() {
            return Ok(Vec::new());
        }
        let mut query = self.records.connection.prepare(&format!(
            "SELECT seq FROM memories WHERE {READABLE}
            AND EXISTS (SELECT 1 FROM json_each(?2) WHERE instr(content, value)) ORDER BY seq DESC LIMIT {CANDIDATES}"
        ))?;
        let rows = query.query_map((owner.readable(), serde_json::to_string(&words)?), |row| row.get(0))?;
        Ok(rows.collect::<Result<_, _>>()?)
    }

    /// Adds the nearest entries to the matches, and measures them all.
    fn by_meaning(
        &self,
        (owner, query): (&MemoryOwner, &str),
        matches: &mut BTreeMap<i64, Match>,
        recalled: &mut Recalled,
    ) -> Result<(), AgentError> {
        let Some(folder) = &self.embedder else {
            let idle = "AFORGE_QDRANT_URL is set, but there is no embedding model; run `aforge memory index`";
            return self.qdrant.as_ref().map_or(Ok(()), |_| Err(AgentError::Unavailable(idle.to_owned())));
        };
        if self.list(owner, None, 1)?.is_empty() {
            return Ok(());
        }
        let embedder = Embedder::shared(folder)?;
        let all_vectors = || self.vectors(owner, &embedder.id, None);
        // A person is waiting for a first token, so the query is embedded while the store is read.
        let (lacking, stored, wanted) = std::thread::scope(|scope| {
            let embedding = scope.spawn(|| embedder.encoder()?.embed(query));
            (self.index(EMBEDDED_IN_PASSING, &|_| {}), self.qdrant.is_none().then(all_vectors), embedding.join())
        });
        let wanted = wanted.unwrap_or(Ok(Vec::new()))?;
        let from_qdrant = lacking.and_then(|lacking| {
            recalled.notice = (lacking > 0).then(|| {
                format!("{lacking} memories are yet to be indexed, and until then are found only by their words")
            });
            self.qdrant
                .as_ref()
                .map(|qdrant| qdrant.nearest(owner, (&embedder.id, &wanted), CANDIDATES_BY_MEANING))
                .transpose()
        });
        let from_qdrant = from_qdrant.unwrap_or_else(|error| {
            recalled.notice = Some(format!("{error}; the vectors kept here are searched instead"));
            None
        });
        let (mut candidates, matched_by) = match from_qdrant {
            Some(found) => (found, "words and qdrant"),
            None => {
                (nearest(&stored.unwrap_or_else(all_vectors)?, &wanted, CANDIDATES_BY_MEANING), "words and embeddings")
            }
        };
        candidates.extend(matches.keys());
        let candidates = self.vectors(owner, &embedder.id, Some(&candidates))?;
        for ((seq, vector), crowding) in candidates.iter().zip(crowding(&candidates)) {
            let cosine = cosine(&wanted, vector);
            if cosine >= FAINT || matches.contains_key(seq) {
                let found = matches.entry(*seq).or_default();
                (found.cosine, found.crowding) = (cosine, crowding);
            }
        }
        recalled.matched_by = matched_by;
        Ok(())
    }
}

/// Returns as many of the first entries as fit in `max_bytes` of a prompt.
fn within(max_bytes: usize, mut entries: Vec<Entry>) -> Vec<Entry> {
    let mut bytes = 0;
    entries.retain(|entry| {
        bytes += prompt::recalled_line(entry).len();
        bytes <= max_bytes
    });
    entries
}

/// Only letters and digits, so that none is syntax to the full-text index.
fn words_in(query: &str) -> Vec<String> {
    let all = || query.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()).map(str::to_lowercase);
    let telling: Vec<String> =
        all().filter(|word| !LITTLE_WORDS.split(' ').any(|little| little == word)).take(MAX_WORDS).collect();
    if telling.is_empty() { all().take(MAX_WORDS).collect() } else { telling }
}
