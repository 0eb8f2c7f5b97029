//! Fetched pages, kept under their hashes so that a claim can be checked against what was really seen.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{AgentError, Records};

const MAX_KEPT: u32 = 1000;

#[derive(Serialize, Deserialize)]
pub struct Fetched {
    pub url: String,
    /// Of the text that is kept.
    pub sha256: String,
    pub time: Timestamp,
    /// The run that fetched it. Its receipt has the digest of every byte.
    pub run_id: String,
    /// Whether the text is all that came, byte for byte.
    pub is_whole: bool,
}

impl Fetched {
    pub fn hash_of(body: &str) -> String {
        format!("{:x}", Sha256::digest(body))
    }
}

impl Records {
    pub fn keep_evidence(&self, owner: &str, fetched: &Fetched, body: &str) -> Result<(), AgentError> {
        let row = (owner, &fetched.sha256, serde_json::to_string(fetched)?, body);
        self.connection.execute("INSERT INTO evidence (owner, sha256, fetched, body) VALUES (?1, ?2, ?3, ?4)", row)?;
        let newest = self.connection.last_insert_rowid();
        Ok(self.connection.execute("DELETE FROM evidence WHERE seq <= ?1 - ?2", (newest, MAX_KEPT)).map(drop)?)
    }

    /// Newest first, each with its text. `wanted` is a hash or an address.
    pub fn evidence(&self, owner: &str, wanted: Option<&str>, max: u32) -> Result<Vec<(Fetched, String)>, AgentError> {
        let mut query = self.connection.prepare(
            "SELECT fetched, body FROM evidence WHERE owner = ?1 AND (?2 IS NULL OR ?2 IN (sha256, fetched ->> 'url'))
            ORDER BY seq DESC LIMIT ?3",
        )?;
        let rows = query.query_map((owner, wanted, max), |row| Ok((row.get::<_, String>(0)?, row.get(1)?)))?;
        rows.map(|row| row.map_err(Into::into).and_then(|(about, body)| Ok((serde_json::from_str(&about)?, body))))
            .collect()
    }
}
