//! An index of the ledger, so that listing sessions and searching take no longer as it grows.
//!
//! Whoever reads brings it up to date, so recording costs nothing more. It holds only what the ledger says, and is made
//! again if it is deleted or belongs to another ledger. Nothing is proved by it: `verify` and `report` read the ledger.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::path::{Path, PathBuf};

use aforge_core::{Decision, Digest, Event, Outcome, Receipt};
use aforge_vault::{Database, Durability, Vault, VaultError, cells};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Filter;
use super::filter::{action_behind, time_of};
use super::terms::{query_for, terms_of};

const FILE: &str = "index-v1.db";
const FORMATS: [&str; 1] = ["
    CREATE TABLE progress (one INTEGER PRIMARY KEY, last INTEGER NOT NULL, digest TEXT NOT NULL);
    CREATE VIRTUAL TABLE found USING fts5(terms, content = '', contentless_delete = 1, detail = none, tokenize = ascii);
    CREATE TABLE minutes (minute INTEGER PRIMARY KEY, first INTEGER NOT NULL, last INTEGER NOT NULL);
    CREATE TABLE sessions (id TEXT PRIMARY KEY, last INTEGER NOT NULL, summary TEXT NOT NULL);
    CREATE INDEX sessions_by_age ON sessions (last);
    CREATE TABLE holds (session TEXT NOT NULL, ticket TEXT NOT NULL, PRIMARY KEY (session, ticket)) WITHOUT ROWID;"];
const TABLES: [&str; 5] = ["progress", "found", "minutes", "sessions", "holds"];
/// One transaction takes in about this many receipts.
const BATCH_SIZE: usize = 2000;
const MAX_PROJECTS: usize = 20;
const MAX_OUTCOMES: u32 = 4;

/// What one session came to.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct SessionSummary {
    pub id: String,
    /// The actor that began it.
    pub agent: String,
    /// The team's member on whose machine it was.
    pub member: Option<String>,
    /// The project that it began in.
    pub project: Option<PathBuf>,
    /// The other projects that it worked in.
    pub other_projects: Vec<PathBuf>,
    pub began: Timestamp,
    pub ended: Timestamp,
    /// The number of commands and calls that were carried out.
    pub runs: u64,
    /// This is unknown if the session's snapshots are on another machine, or expired before it was first listed.
    pub files_changed: Option<u64>,
    /// The number of tickets that held it.
    pub holds: u64,
    pub denials: u64,
    /// The number of runs that did not end with status 0.
    pub failures: u64,
    /// The position of its last receipt in the ledger.
    pub position: i64,
}

impl SessionSummary {
    /// Yields every project that it worked in.
    pub fn projects(&self) -> impl Iterator<Item = &PathBuf> {
        self.project.iter().chain(&self.other_projects)
    }
}

pub(super) struct Index(Database);

/// Some receipts on their way into the index.
#[derive(Default)]
struct Batch {
    /// The terms by position. The search table takes rows fastest in order.
    terms: BTreeMap<i64, String>,
    /// The intents among the receipts, by id, each with its position.
    intents: HashMap<String, (i64, Receipt)>,
    minutes: BTreeMap<i64, (i64, i64)>,
    sessions: HashMap<String, SessionSummary>,
}

impl Index {
    /// Opens the index in the folder `state`, and adds whatever has been recorded since it was last used.
    pub(super) fn current(state: &Path, vault: &Vault) -> Result<Self, VaultError> {
        let index = Self(Database::open(None, &state.join(FILE), &FORMATS)?);
        while !vault.page_from(index.next_position(vault)?.unwrap_or(0))?.is_empty() {
            index.0.write(Durability::WithNextWrite, || index.add_batch(vault))?;
        }
        if index.next_position(vault)?.is_none() {
            index.0.write(Durability::WithNextWrite, || index.add_batch(vault))?;
        }
        Ok(index)
    }

    /// Returns the first position that is not indexed, or `None` if what is indexed is not this ledger.
    fn next_position(&self, vault: &Vault) -> Result<Option<i64>, VaultError> {
        let read = |row: aforge_vault::Row<'_>| Ok((row.integer(0)?, row.text(1)?.to_owned()));
        let Some((last, digest)) = self.0.row("SELECT last, digest FROM progress", &[], read)? else {
            return Ok(Some(0));
        };
        let is_same =
            vault.lines_at(&[last])?.iter().any(|(_, line)| Digest::of_bytes(line.as_bytes()).as_str() == digest);
        Ok(is_same.then_some(last.saturating_add(1)))
    }

    fn add_batch(&self, vault: &Vault) -> Result<(), VaultError> {
        let Some(mut next) = self.next_position(vault)? else {
            return TABLES.iter().try_for_each(|table| self.0.execute(&format!("DELETE FROM {table}"), &[]));
        };
        let mut batch = Batch::default();
        while batch.terms.len() < BATCH_SIZE {
            let page = vault.page_from(next)?;
            let Some((last, line)) = page.last() else { break };
            let digest = Digest::of_bytes(line.as_bytes());
            self.0.execute("INSERT OR REPLACE INTO progress VALUES (1, ?1, ?2)", cells![*last, digest.as_str()])?;
            next = last.checked_add(1).ok_or(VaultError::Malformed)?;
            for (position, line) in &page {
                self.add(vault, &mut batch, *position, serde_json::from_str(line)?)?;
            }
        }
        for (position, terms) in &batch.terms {
            self.0.execute("INSERT OR REPLACE INTO found (rowid, terms) VALUES (?1, ?2)", cells![*position, terms])?;
        }
        for (minute, (first, last)) in batch.minutes {
            let sql = "INSERT INTO minutes VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET last = ?3";
            self.0.execute(sql, cells![minute, first, last])?;
        }
        for summary in batch.sessions.values() {
            let json = serde_json::to_string(summary)?;
            let sql = "INSERT OR REPLACE INTO sessions VALUES (?1, ?2, ?3)";
            self.0.execute(sql, cells![&summary.id, summary.position, &json])?;
        }
        Ok(())
    }

    fn add(&self, vault: &Vault, batch: &mut Batch, position: i64, receipt: Receipt) -> Result<(), VaultError> {
        batch.minutes.entry(minute_of(time_of(&receipt))).or_insert((position, position)).1 = position;
        let in_batch = receipt.event.outcome().and_then(|(run, _)| batch.intents.get(run)).cloned();
        let parent = match &in_batch {
            Some((_, intent)) => Some(intent.clone()),
            None => action_behind(vault, &receipt)?,
        };
        let action = parent.as_ref().unwrap_or(&receipt);
        let mut terms = terms_of(&receipt, action, &[]);
        // A run and each of its outcomes are found by the paths that any of them changed.
        if let Some((run, outcome)) = receipt.event.outcome()
            && parent.is_some()
            && (!outcome.paths.is_empty() || matches!(receipt.event, Event::JobEnded { .. }))
        {
            let endings = vault.receipts_about(run, MAX_OUTCOMES)?;
            let outcomes: Vec<&Outcome> = endings.iter().filter_map(|it| Some(it.event.outcome()?.1)).collect();
            terms = terms_of(&receipt, action, &outcomes);
            let position_of = |id: &str| Ok::<_, VaultError>(vault.position_of(id)?.0.saturating_sub(1));
            batch.terms.insert(in_batch.map_or_else(|| position_of(run), |(known, _)| Ok(known))?, terms.clone());
            for other in endings.iter().take_while(|ending| ending.id != receipt.id) {
                batch.terms.insert(position_of(&other.id)?, terms.clone());
            }
        }
        batch.terms.insert(position, terms);
        self.count(batch, position, &receipt, action)?;
        if matches!(receipt.event, Event::Intent { .. }) {
            batch.intents.insert(receipt.id.clone(), (position, receipt));
        }
        Ok(())
    }

    /// Counts `receipt` towards the session of its action. A person's answer is not the session's doing.
    fn count(&self, batch: &mut Batch, position: i64, receipt: &Receipt, action: &Receipt) -> Result<(), VaultError> {
        let Some(request) = action.event.request().filter(|it| !it.is_for_preview && receipt.event.by().is_none())
        else {
            return Ok(());
        };
        let Some(id) = &request.session else { return Ok(()) };
        let known = match batch.sessions.remove(id) {
            Some(summary) => Some(summary),
            None => self.0.row("SELECT summary FROM sessions WHERE id = ?1", cells![id], |row| row.json(0))?,
        };
        let mut summary = known.unwrap_or_else(|| SessionSummary {
            id: id.clone(),
            agent: request.actor.name.clone(),
            member: receipt.member.clone(),
            began: receipt.time,
            ..SessionSummary::default()
        });
        summary.ended = receipt.time;
        summary.position = position;
        summary.files_changed = None;
        if let Some(project) = request.project.clone().filter(|project| summary.projects().all(|it| it != project)) {
            if summary.project.is_none() {
                summary.project = Some(project);
            } else if summary.other_projects.len() < MAX_PROJECTS {
                summary.other_projects.push(project);
            }
        }
        match &receipt.event {
            Event::Intent { .. } => summary.runs += 1,
            Event::Outcome { outcome, .. } if outcome.exit != 0 => summary.failures += 1,
            Event::Refusal { .. } if request.ruling.decision == Decision::Deny => summary.denials += 1,
            Event::Refusal { ticket, .. } => {
                let sql = "INSERT OR IGNORE INTO holds VALUES (?1, ?2) RETURNING 1";
                let added = self.0.row(sql, cells![id, ticket.as_ref().unwrap_or(&receipt.id)], |_| Ok(()))?;
                summary.holds += u64::from(added.is_some());
            }
            _ => {}
        }
        batch.sessions.insert(id.clone(), summary);
        Ok(())
    }

    /// Narrows `within` to the positions at which a receipt could be from the filter's times.
    pub(super) fn narrow(&self, filter: &Filter, within: Range<i64>) -> Result<Range<i64>, VaultError> {
        if filter.since.is_none() && filter.until.is_none() {
            return Ok(within);
        }
        let sql =
            "SELECT coalesce(min(first), 0), coalesce(max(last) + 1, 0) FROM minutes WHERE minute BETWEEN ?1 AND ?2";
        let (first, last) = (filter.since.map_or(i64::MIN, minute_of), filter.until.map_or(i64::MAX, minute_of));
        let found = self.0.row(sql, cells![first, last], |row| Ok(row.integer(0)?..row.integer(1)?))?.unwrap_or(0..0);
        Ok(within.start.max(found.start)..within.end.min(found.end))
    }

    /// Returns up to `max` positions that the filter may admit, from one end of `within`. Returns `None` if any may be.
    pub(super) fn candidates(
        &self,
        filter: &Filter,
        within: &Range<i64>,
        newest_first: bool,
        max: i64,
    ) -> Result<Option<Vec<i64>>, VaultError> {
        let Some(query) = query_for(filter) else { return Ok(None) };
        let order = if newest_first { "DESC" } else { "ASC" };
        let sql = format!(
            "SELECT rowid FROM found WHERE found MATCH ?1 AND rowid >= ?2 AND rowid < ?3 ORDER BY rowid {order} LIMIT ?4"
        );
        self.0.rows(&sql, cells![&query, within.start, within.end, max], |row| row.integer(0)).map(Some)
    }

    /// Returns up to `max` of the sessions whose last receipt is before position `end`, newest first.
    pub(super) fn sessions(&self, end: i64, max: u32) -> Result<Vec<SessionSummary>, VaultError> {
        let sql = "SELECT summary FROM sessions WHERE last < ?1 ORDER BY last DESC LIMIT ?2";
        self.0.rows(sql, cells![end, i64::from(max)], |row| row.json(0))
    }

    /// Returns up to two sessions whose ids begin with `prefix`. One whose id is just that comes first.
    pub(super) fn sessions_starting_with(&self, prefix: &str) -> Result<Vec<SessionSummary>, VaultError> {
        let sql = "SELECT summary FROM sessions WHERE id >= ?1 AND id < ?1 || char(1114111) ORDER BY id LIMIT 2";
        self.0.rows(sql, cells![prefix], |row| row.json(0))
    }

    /// Keeps the count of a session's files, unless the session has gone on meanwhile.
    pub(super) fn keep_count(&self, summary: &SessionSummary) -> Result<(), VaultError> {
        let sql = "UPDATE sessions SET summary = ?3 WHERE id = ?1 AND last = ?2";
        let json = serde_json::to_string(summary)?;
        self.0.write(Durability::WithNextWrite, || self.0.execute(sql, cells![&summary.id, summary.position, &json]))
    }
}

fn minute_of(time: Timestamp) -> i64 {
    time.as_second().div_euclid(60)
}
