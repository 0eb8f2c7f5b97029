//! Finds entries by their meaning and by their words.

use std::collections::BTreeMap;

use super::rows::READABLE;
use super::{EMBEDDED_IN_PASSING, Entry, Memory, MemoryOwner, Tier};
use crate::AgentError;
use crate::embedding::{Embedder, cosine, crowding, nearest};

const CANDIDATES: usize = 200;
const MAX_WORDS: usize = 32;
/// Unrelated sentences stay under the first cosine, and those on one subject mostly pass the second.
const RELATED: f32 = 0.2;
const CLOSE: f32 = 0.4;
/// What the best match by words adds to a cosine. It lifts an exact name or number, which embeddings blur.
const WEIGHT_OF_WORDS: f32 = 0.05;
/// Entries that are much like many others are near to most queries, and would fill every answer. The correction is
/// the local scaling of Conneau et al., "Word Translation Without Parallel Data".
const DEFAULT_CROWDING: f32 = 0.3;
const WEIGHT_OF_CROWDING: f32 = 0.5;
const BROUGHT_TO_MIND: usize = 5;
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
        self.search(owner, query, max, |entry, _| {
            tier.map_or(entry.tier != Tier::Quarantine, |tier| tier == entry.tier)
        })
    }

    /// What a task should start with: the person's sacred entries, and a few from other sessions that bear on it.
    pub(crate) fn bring_to_mind(&self, owner: &MemoryOwner, task: &str) -> Result<Recalled, AgentError> {
        let words = words_in(task);
        let bears_on_it = |entry: &Entry, found: &Match| {
            let content = entry.content.to_lowercase();
            let shared = words.iter().filter(|word| content.contains(word.trim_end_matches('s'))).count();
            let is_close = found.cosine >= CLOSE || (found.bm25 > 0.0 && shared * 2 >= words.len());
            is_close
                && entry.particulars.source != owner.source
                && !matches!(entry.tier, Tier::Quarantine | Tier::Sacred)
        };
        let mut recalled = self.search(owner, task, BROUGHT_TO_MIND, bears_on_it)?;
        recalled.entries.splice(..0, self.list(owner, Some(Tier::Sacred), 2 * BROUGHT_TO_MIND as u32)?);
        Ok(recalled)
    }

    fn search(
        &self,
        owner: &MemoryOwner,
        query: &str,
        max: usize,
        is_wanted: impl Fn(&Entry, &Match) -> bool,
    ) -> Result<Recalled, AgentError> {
        let (mut matches, mut recalled) =
            (BTreeMap::<i64, Match>::new(), Recalled { entries: Vec::new(), matched_by: "words", notice: None });
        for (seq, bm25) in self.by_words(owner, query)? {
            matches.entry(seq).or_default().bm25 = bm25;
        }
        if let Err(error) = self.by_meaning((owner, query), &mut matches, &mut recalled) {
            recalled.notice = Some(format!("recall is by words alone: {error}"));
        }
        let score = |found: &Match| match recalled.matched_by {
            "words" => found.bm25,
            _ => {
                let excess = (found.crowding - DEFAULT_CROWDING).max(0.0);
                found.cosine.max(RELATED) + WEIGHT_OF_WORDS * found.bm25 - WEIGHT_OF_CROWDING * excess
            }
        };
        let mut ranked: Vec<(f32, i64, Match)> =
            matches.into_iter().map(|(seq, found)| (score(&found), seq, found)).collect();
        ranked.sort_by(|one, other| other.0.total_cmp(&one.0).then(other.1.cmp(&one.1)));
        for (score, seq, found) in ranked {
            if recalled.entries.len() == max {
                break;
            }
            let entry = self.select(&format!("{READABLE} AND seq = ?2"), (owner.readable(), seq))?.pop();
            let entry = entry.filter(|entry| is_wanted(entry, &found));
            recalled.entries.extend(entry.map(|entry| Entry { score: Some(score), ..entry }));
        }
        Ok(recalled)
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
            let embedding = scope.spawn(|| embedder.embed(&[query]));
            (self.index(EMBEDDED_IN_PASSING, &|_| {}), self.qdrant.is_none().then(all_vectors), embedding.join())
        });
        let wanted = wanted.unwrap_or(Ok(Vec::new()))?.pop().unwrap_or_default();
        let from_qdrant = lacking.and_then(|lacking| {
            recalled.notice =
                (lacking > 0).then(|| format!("{lacking} memories have no vector; run `aforge memory index`"));
            self.qdrant.as_ref().map(|qdrant| qdrant.nearest(owner, (&embedder.id, &wanted), CANDIDATES)).transpose()
        });
        let from_qdrant = from_qdrant.unwrap_or_else(|error| {
            recalled.notice = Some(format!("{error}; the vectors kept here are searched instead"));
            None
        });
        let (mut candidates, matched_by) = match from_qdrant {
            Some(found) => (found, "words and qdrant"),
            None => (nearest(&stored.unwrap_or_else(all_vectors)?, &wanted, CANDIDATES), "words and embeddings"),
        };
        candidates.extend(matches.keys());
        let candidates = self.vectors(owner, &embedder.id, Some(&candidates))?;
        for ((seq, vector), crowding) in candidates.iter().zip(crowding(&candidates)) {
            let cosine = cosine(&wanted, vector);
            if cosine >= RELATED || matches.contains_key(seq) {
                let found = matches.entry(*seq).or_default();
                (found.cosine, found.crowding) = (cosine, crowding);
            }
        }
        recalled.matched_by = matched_by;
        Ok(())
    }
}

/// Only letters and digits, so that none is syntax to the full-text index.
fn words_in(query: &str) -> Vec<String> {
    let all = || query.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()).map(str::to_lowercase);
    let telling: Vec<String> =
        all().filter(|word| !LITTLE_WORDS.split(' ').any(|little| little == word)).take(MAX_WORDS).collect();
    if telling.is_empty() { all().take(MAX_WORDS).collect() } else { telling }
}
