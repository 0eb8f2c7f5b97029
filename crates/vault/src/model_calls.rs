//! The last minute's calls to each model that has a rate limit.

use jiff::{SignedDuration, Timestamp};

use crate::{Database, Vault, VaultError, Writer, cells};

const MINUTE_MS: i64 = 60_000;

impl Writer<'_> {
    pub fn count_model_call(&self, model: &str, now: Timestamp) -> Result<(), VaultError> {
        let now = now.as_millisecond();
        self.database
            .execute("DELETE FROM model_calls WHERE time NOT BETWEEN ?1 - ?2 AND ?1 + ?2", cells![now, MINUTE_MS])?;
        self.database.insert("model_calls", "", cells![model, now])
    }

    /// `None` if the model has had fewer than `most` calls.
    pub fn wait_for_model(&self, model: &str, max: u32, now: Timestamp) -> Result<Option<SignedDuration>, VaultError> {
        wait(self.database, model, max, now)
    }
}

impl Vault {
    pub fn wait_for_model(&self, model: &str, max: u32, now: Timestamp) -> Result<Option<SignedDuration>, VaultError> {
        match &self.team {
            Some(team) => team.ask(crate::Query::ModelWait(model.to_owned(), max)),
            None => wait(&self.database, model, max, now),
        }
    }
}

fn wait(database: &Database, model: &str, max: u32, now: Timestamp) -> Result<Option<SignedDuration>, VaultError> {
    let query = "SELECT time + ?2 - ?3 FROM model_calls WHERE model = ?1 AND time > ?3 - ?2 AND time <= ?3 + ?2
        ORDER BY time DESC LIMIT 1 OFFSET ?4 - 1";
    let left = database
        .row(query, cells![model, MINUTE_MS, now.as_millisecond(), i64::from(max.max(1))], |row| row.integer(0))?;
    Ok(left.map(|milliseconds| SignedDuration::from_secs(milliseconds / 1000 + 1)))
}
