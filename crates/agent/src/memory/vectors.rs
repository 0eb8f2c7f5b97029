//! Each entry's vector: made here, kept here, and searched here unless there is a Qdrant.

use super::rows::READABLE;
use super::{Hand, Memory};
use crate::AgentError;
use crate::embedding::{Embedder, Vector, cosine};

const BATCH: usize = 32;

impl Memory {
    /// Embeds up to `most` entries that lack a vector, newest first, and brings Qdrant up to date. Returns how many
    /// still lack one. `on_progress` hears that number as it falls.
    pub fn index(&self, most: usize, on_progress: &dyn Fn(usize)) -> Result<usize, AgentError> {
        let connection = &self.records.connection;
        let is_empty = !connection.prepare("SELECT 1 FROM memories UNION ALL SELECT 1 FROM stale_points")?.exists([])?;
        let Some(folder) = self.embedder.as_ref().filter(|_| !is_empty) else { return Ok(0) };
        let embedder = Embedder::shared(folder)?;
        let mut lacking = connection.prepare(
            "SELECT seq FROM memories WHERE tier != 'quarantine' EXCEPT SELECT seq FROM vectors WHERE model = ?1 ORDER BY 1 DESC",
        )?;
        let lacking: Vec<i64> = lacking.query_map([&embedder.id], |row| row.get(0))?.collect::<Result<_, _>>()?;
        let (wanted, mut left) = (lacking.get(..most).unwrap_or(&lacking), lacking.len());
        for batch in wanted.chunks(BATCH) {
            self.embed(&embedder, batch)?;
            left -= batch.len();
            on_progress(left);
        }
        self.qdrant.iter().try_for_each(|qdrant| qdrant.catch_up(&self.records, &embedder.id)).map(|()| left)
    }

    fn embed(&self, embedder: &Embedder, batch: &[i64]) -> Result<(), AgentError> {
        let connection = &self.records.connection;
        let mut query = connection
            .prepare_cached("SELECT seq, content FROM memories WHERE seq IN (SELECT value FROM json_each(?1))")?;
        let rows = query.query_map([serde_json::to_string(batch)?], |row| Ok((row.get(0)?, row.get(1)?)))?;
        let rows: Vec<(i64, String)> = rows.collect::<Result<_, _>>()?;
        let vectors = embedder.embed(&rows.iter().map(|(_, content)| content.as_str()).collect::<Vec<_>>())?;
        let transaction = self.writing()?;
        // An entry that was forgotten meanwhile gets no vector.
        let mut insert = connection.prepare_cached(
            "INSERT OR REPLACE INTO vectors SELECT seq, owner, ?2, NULL, ?3 FROM memories WHERE seq = ?1",
        )?;
        for ((seq, _), vector) in rows.iter().zip(&vectors) {
            insert.execute((seq, &embedder.id, bytemuck::cast_slice::<i8, u8>(vector)))?;
        }
        Ok(transaction.commit()?)
    }

    /// The nearest entries, each with its cosine.
    pub(super) fn nearest(
        &self,
        hand: &Hand,
        (model, wanted): (&str, &Vector),
        most: usize,
    ) -> Result<Vec<(i64, f32)>, AgentError> {
        let query = format!("SELECT seq, vector FROM vectors WHERE {READABLE} AND model = ?2");
        let mut query = self.records.connection.prepare(&query)?;
        let rows = query.query_map((hand.readable(), model), |row| {
            Ok((row.get(0)?, cosine(wanted, bytemuck::cast_slice(row.get_ref(1)?.as_blob()?))))
        })?;
        let mut all: Vec<(i64, f32)> = rows.collect::<Result<_, _>>()?;
        all.sort_unstable_by(|one, other| other.1.total_cmp(&one.1));
        all.truncate(most);
        Ok(all)
    }
}
