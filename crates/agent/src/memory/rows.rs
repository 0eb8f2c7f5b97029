//! Entries as rows.

use jiff::Timestamp;
use rusqlite::{Params, Row, Transaction, TransactionBehavior};

use super::{Entry, Memory, MemoryOwner, Tier};
use crate::AgentError;

/// With the owners that may be read as the first parameter.
pub(super) const READABLE: &str = "(?1 IS NULL OR owner IN (SELECT value FROM json_each(?1)))";

impl Memory {
    pub(super) fn writing(&self) -> Result<Transaction<'_>, AgentError> {
        Ok(Transaction::new_unchecked(&self.records.connection, TransactionBehavior::Immediate)?)
    }

    /// Drops what has expired, and says whether the store has never held anything.
    pub(super) fn purge(&self, now: Timestamp) -> Result<bool, AgentError> {
        let (connection, now) = (&self.records.connection, [now.as_millisecond()]);
        if connection.prepare("SELECT 1 FROM memories WHERE expires <= ?1")?.exists(now)? {
            connection.execute("DELETE FROM memories WHERE expires <= ?1", now)?;
        }
        Ok(!connection.prepare("SELECT 1 FROM sqlite_sequence WHERE name = 'memories'")?.exists([])?)
    }

    pub(super) fn put(&self, entry: &Entry) -> Result<(), AgentError> {
        self.delete(entry)?;
        let (tier, expires) = (entry.tier.to_string(), entry.expires.map(Timestamp::as_millisecond));
        let row =
            (&entry.owner, &entry.memory_id, &entry.content, tier, expires, serde_json::to_string(&entry.particulars)?);
        let insert =
            "INSERT INTO memories (owner, id, content, tier, expires, particulars) VALUES (?1, ?2, ?3, ?4, ?5, ?6)";
        Ok(self.records.connection.prepare_cached(insert)?.execute(row).map(drop)?)
    }

    pub(super) fn delete(&self, entry: &Entry) -> Result<(), AgentError> {
        let mut delete = self.records.connection.prepare_cached("DELETE FROM memories WHERE owner = ?1 AND id = ?2")?;
        Ok(delete.execute((&entry.owner, &entry.memory_id)).map(drop)?)
    }

    pub(super) fn find(&self, owner: &MemoryOwner, id: &str) -> Result<Vec<Entry>, AgentError> {
        let own = self.select("owner = ?1 AND id = ?2", (&owner.owner, id))?;
        if !own.is_empty() {
            return Ok(own);
        }
        self.select(
            &format!("{READABLE} AND owner != ?3 AND ?2 IN (id, owner || '/' || id)"),
            (owner.readable(), id, &owner.owner),
        )
    }

    /// Newest first. What is in quarantine is listed only when that tier is asked for.
    pub fn list(&self, owner: &MemoryOwner, tier: Option<Tier>, max: u32) -> Result<Vec<Entry>, AgentError> {
        // The inner query reads only an index, where a rare tier would otherwise take a walk through every row.
        let of_tier = match tier {
            Some(_) => "seq IN (SELECT seq FROM memories INDEXED BY memories_by_tier WHERE tier = ?2)",
            None => "tier != 'quarantine'",
        };
        let condition = format!("{READABLE} AND {of_tier} ORDER BY seq DESC LIMIT ?3");
        self.select(&condition, (owner.readable(), tier.map(|tier| tier.to_string()), max))
    }

    /// How many there are in each tier.
    pub fn census(&self, owner: &MemoryOwner) -> Result<Vec<(String, u32)>, AgentError> {
        let query = format!("SELECT tier, count(*) FROM memories WHERE {READABLE} GROUP BY tier");
        let mut query = self.records.connection.prepare(&query)?;
        Ok(query.query_map([owner.readable()], |row| Ok((row.get(0)?, row.get(1)?)))?.collect::<Result<_, _>>()?)
    }

    pub(super) fn select(&self, condition: &str, parameters: impl Params) -> Result<Vec<Entry>, AgentError> {
        let query = format!("SELECT id, owner, content, tier, expires, particulars FROM memories WHERE {condition}");
        self.records.connection.prepare_cached(&query)?.query_and_then(parameters, entry_in)?.collect()
    }
}

fn entry_in(row: &Row<'_>) -> Result<Entry, AgentError> {
    Ok(Entry {
        memory_id: row.get(0)?,
        owner: row.get(1)?,
        content: row.get(2)?,
        tier: row.get::<_, String>(3)?.parse().unwrap_or(Tier::Quarantine),
        expires: row.get::<_, Option<i64>>(4)?.and_then(|time| Timestamp::from_millisecond(time).ok()),
        particulars: serde_json::from_str(&row.get::<_, String>(5)?)?,
        score: None,
    })
}
