//! Each entry's vector: made here, kept here, and searched here unless there is a Qdrant.

use super::rows::READABLE;
use super::{Memory, MemoryOwner};
use crate::AgentError;
use crate::embedding::{Embedder, Encoder, Vector};

const BATCH: usize = 32;

impl Memory {
    /// Embeds up to `most` entries that lack a vector, newest first, and brings Qdrant up to date. Returns how many
    /// still lack one. `on_progress` hears that number as it falls.
    pub fn index(&self, max: usize, on_progress: &dyn Fn(usize)) -> Result<usize, AgentError> {
        let connection = &self.records.connection;
        let is_empty = !connection.prepare("SELECT 1 FROM memories UNION ALL SELECT 1 FROM stale_points")?.exists([])?;
        let Some(folder) = self.embedder.as_ref().filter(|_| !is_empty) else { return Ok(0) };
        let embedder = Embedder::shared(folder)?;
        let lacking = self.lacking(&embedder.id)?;
        let (wanted, mut left) = (lacking.get(..max).unwrap_or(&lacking), lacking.len());
        if !wanted.is_empty() {
            let encoder = embedder.encoder()?;
            for batch in wanted.chunks(BATCH) {
                self.embed(&encoder, &embedder.id, batch)?;
                left -= batch.len();
                on_progress(left);
            }
        }
        if let Some(qdrant) = &self.qdrant {
            qdrant.catch_up(&self.records, &embedder.id)?;
            qdrant.restore_lost_points(&self.records, &embedder.id)?;
        }
        Ok(left)
    }

    /// Newest first. Counting is quicker than comparing, and only an entry outside quarantine has a vector.
    fn lacking(&self, model: &str) -> Result<Vec<i64>, AgentError> {
        let (all, embedded) = ("memories WHERE tier != 'quarantine'", "vectors WHERE model = ?1");
        let counts = format!("SELECT 1 WHERE (SELECT count(*) FROM {all}) = (SELECT count(*) FROM {embedded})");
        if self.records.connection.prepare(&counts)?.exists([model])? {
            return Ok(Vec::new());
        }
        let query = format!("SELECT seq FROM {all} EXCEPT SELECT seq FROM {embedded} ORDER BY 1 DESC");
        Ok(self.records.connection.prepare(&query)?.query_map([model], |row| row.get(0))?.collect::<Result<_, _>>()?)
    }

    fn embed(&self, encoder: &Encoder<'_>, model: &str, batch: &[i64]) -> Result<(), AgentError> {
        let connection = &self.records.connection;
        let mut query = connection
            .prepare_cached("SELECT seq, content FROM memories WHERE seq IN (SELECT value FROM json_each(?1))")?;
        let rows = query.query_map([serde_json::to_string(batch)?], |row| Ok((row.get(0)?, row.get(1)?)))?;
        let rows: Vec<(i64, String)> = rows.collect::<Result<_, _>>()?;
        let vectors = rows.iter().map(|(_, content)| encoder.embed(content)).collect::<Result<Vec<_>, _>>()?;
        let transaction = self.writing()?;
        // An entry that was forgotten meanwhile gets no vector.
        let mut insert = connection.prepare_cached(
            "INSERT OR REPLACE INTO vectors SELECT seq, owner, ?2, NULL, ?3 FROM memories WHERE seq = ?1",
        )?;
        for ((seq, _), vector) in rows.iter().zip(&vectors) {
            insert.execute((seq, model, bytemuck::cast_slice::<i8, u8>(vector)))?;
        }
        Ok(transaction.commit()?)
    }

    /// Those of the entries that are named, or else all.
    pub(super) fn vectors(
        &self,
        owner: &MemoryOwner,
        model: &str,
        only: Option<&[i64]>,
    ) -> Result<Vec<(i64, Vector)>, AgentError> {
        let named = only.map_or("?3 = 'null'", |_| "seq IN (SELECT value FROM json_each(?3))");
        let query = format!("SELECT seq, vector FROM vectors WHERE {READABLE} AND +model = ?2 AND {named}");
        let mut query = self.records.connection.prepare(&query)?;
        let rows = query.query_map((owner.readable(), model, serde_json::to_string(&only)?), |row| {
            Ok((row.get(0)?, bytemuck::cast_slice(row.get_ref(1)?.as_blob()?).to_vec()))
        })?;
        Ok(rows.collect::<Result<_, _>>()?)
    }
}
