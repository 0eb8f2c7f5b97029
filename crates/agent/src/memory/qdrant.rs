//! Qdrant's REST API. It gets vectors and a hash of each owner. The text stays here, so it cannot add to what is recalled.

use std::time::Duration;

use aforge_core::{Digest, start_of};
use aforge_engine::{client_for, host_of};
use serde_json::{Value, json};

use super::MemoryOwner;
use crate::embedding::Vector;
use crate::{AgentError, Records, variable};

const TIMEOUT: Duration = Duration::from_secs(5);
const BATCH: u32 = 256;

pub(super) struct Qdrant {
    url: String,
    key: Option<String>,
    client: ureq::Agent,
    /// Tells this store's points from those of others in the same collection.
    store: String,
}

impl Qdrant {
    pub(super) fn from_environment(
        engine: &aforge_engine::Engine,
        records: &Records,
    ) -> Result<Option<Self>, AgentError> {
        let Some(url) =
            engine.variable("AFORGE_QDRANT_URL", &["QDRANT_URL"]).map(|url| url.trim_end_matches('/').to_owned())
        else {
            return Ok(None);
        };
        host_of(&url)
            .ok_or(AgentError::Invalid("AFORGE_QDRANT_URL must be a URL, such as http://localhost:6333".into()))?;
        let store = records.connection.query_row("SELECT id FROM store", [], |row| row.get(0))?;
        Ok(Some(Self { client: client_for(&url, TIMEOUT), url, key: variable("AFORGE_QDRANT_API_KEY"), store }))
    }

    /// Sends every point again if Qdrant has fewer than it was sent, as when it has lost the collection.
    pub(super) fn restore_lost_points(&self, records: &Records, model: &str) -> Result<(), AgentError> {
        let own = json!({"filter": {"must": [{"key": "store", "match": {"value": self.store}}]}, "exact": true});
        let answer = self.send(("POST", model, "/points/count"), &own)?;
        let held = answer.and_then(|answer| answer.pointer("/result/count")?.as_i64()).unwrap_or(0);
        let forget_sending = "UPDATE vectors SET sent_to = NULL
            WHERE model = ?1 AND ?2 < (SELECT count(*) FROM vectors WHERE model = ?1 AND sent_to IS NOT NULL)";
        if records.connection.execute(forget_sending, (model, held))? > 0 {
            self.catch_up(records, model)?;
        }
        Ok(())
    }

    /// Removes the points of what has been forgotten, and sends those that it lacks.
    pub(super) fn catch_up(&self, records: &Records, model: &str) -> Result<(), AgentError> {
        let (connection, place) = (&records.connection, Digest::of_bytes(format!("{} {model}", self.url).as_bytes()));
        let mut stale = connection.prepare("SELECT seq FROM stale_points WHERE sent_to = ?1")?;
        let stale: Vec<i64> = stale.query_map([place.as_str()], |row| row.get(0))?.collect::<Result<_, _>>()?;
        if !stale.is_empty() {
            let points: Vec<String> = stale.iter().map(|seq| self.point(*seq)).collect();
            self.send(("POST", model, "/points/delete?wait=true"), &json!({"points": points}))?;
            let done = "DELETE FROM stale_points WHERE sent_to = ?1 AND seq IN (SELECT value FROM json_each(?2))";
            connection.execute(done, (place.as_str(), json!(stale).to_string()))?;
        }
        let mut unsent = connection
            .prepare("SELECT seq, owner, vector FROM vectors WHERE model = ?1 AND sent_to IS NOT ?2 LIMIT ?3")?;
        loop {
            let rows =
                unsent.query_map((model, place.as_str(), BATCH), |row| Ok((row.get(0)?, row.get(1)?, row.get(2)?)))?;
            let rows: Vec<(i64, String, Vec<u8>)> = rows.collect::<Result<_, _>>()?;
            let Some((.., first)) = rows.first() else { return Ok(()) };
            let points = rows.iter().map(|(seq, owner, vector)| {
                let payload = json!({"store": self.store, "owner": self.hashed(owner), "seq": seq});
                json!({"id": self.point(*seq), "vector": floats(bytemuck::cast_slice(vector)), "payload": payload})
            });
            let (upsert, points) = (("PUT", model, "/points?wait=true"), json!({"points": points.collect::<Vec<_>>()}));
            if self.send(upsert, &points)?.is_none() {
                self.create(model, first.len())?;
                self.send(upsert, &points)?.ok_or_else(|| self.failure("it has no collection, and made none"))?;
                // The collection was lost, and every earlier point with it.
                connection.execute("UPDATE vectors SET sent_to = NULL", [])?;
            }
            let sent = json!(rows.iter().map(|(seq, ..)| seq).collect::<Vec<_>>()).to_string();
            connection.execute(
                "UPDATE vectors SET sent_to = ?1 WHERE seq IN (SELECT value FROM json_each(?2))",
                (place.as_str(), sent),
            )?;
        }
    }

    fn create(&self, model: &str, size: usize) -> Result<(), AgentError> {
        self.send(("PUT", model, ""), &json!({"vectors": {"size": size, "distance": "Cosine"}}))?;
        ["store", "owner"].iter().try_for_each(|field| {
            self.send(("PUT", model, "/index?wait=true"), &json!({"field_name": field, "field_schema": "keyword"}))
                .map(drop)
        })
    }

    pub(super) fn nearest(
        &self,
        owner: &MemoryOwner,
        (model, wanted): (&str, &Vector),
        max: usize,
    ) -> Result<Vec<i64>, AgentError> {
        let must = match &owner.reads {
            Some(owners) => {
                json!({"key": "owner", "match": {"any": owners.iter().map(|owner| self.hashed(owner)).collect::<Vec<_>>()}})
            }
            None => json!({"key": "store", "match": {"value": self.store}}),
        };
        let query = json!({"query": floats(wanted), "filter": {"must": [must]}, "limit": max, "with_payload": true});
        let answer = self
            .send(("POST", model, "/points/query"), &query)?
            .ok_or_else(|| self.failure("it has lost the collection"))?;
        let points = answer
            .pointer("/result/points")
            .and_then(Value::as_array)
            .ok_or_else(|| self.failure("it gave no points"))?;
        Ok(points.iter().filter_map(|point| point.pointer("/payload/seq")?.as_i64()).collect())
    }

    /// `None` if there is no such collection.
    fn send(&self, (method, model, path): (&str, &str, &str), body: &Value) -> Result<Option<Value>, AgentError> {
        let request =
            ureq::http::Request::builder().method(method).uri(format!("{}/collections/aforge_{model}{path}", self.url));
        let request = self.key.iter().fold(request, |request, key| request.header("api-key", key));
        let request = request
            .header("content-type", "application/json")
            .body(body.to_string())
            .map_err(|error| self.failure(error))?;
        let mut response = self.client.run(request).map_err(|error| self.failure(error))?;
        let text = response.body_mut().read_to_string().map_err(|error| self.failure(error))?;
        match response.status().as_u16() {
            200 => serde_json::from_str(&text).map(Some).map_err(|error| self.failure(error)),
            404 => Ok(None),
            status => Err(self.failure(format!("it answered {status}: {}", start_of(&text, 200)))),
        }
    }

    fn failure(&self, cause: impl std::fmt::Display) -> AgentError {
        AgentError::Unavailable(format!("Qdrant at {} failed: {cause}", host_of(&self.url).unwrap_or_default()))
    }

    /// A UUID in its plain form.
    fn point(&self, seq: i64) -> String {
        format!("{}{seq:016x}", self.store)
    }

    fn hashed(&self, owner: &str) -> String {
        Digest::of_bytes(format!("{} {owner}", self.store).as_bytes()).to_string()
    }
}

fn floats(vector: &[i8]) -> Vec<f32> {
    vector.iter().copied().map(f32::from).collect()
}
