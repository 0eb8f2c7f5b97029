//! The last minute's calls to each model that has a rate limit.

use jiff::{SignedDuration, Timestamp};

use crate::{Database, Vault, VaultError, Writer, cells};

const MINUTE_MS: i64 = 60_000;

impl Writer<'_> {
    /// Records a call to `model`, and deletes the calls that are more than a minute from `now`.
    pub fn count_model_call(&self, model: &str, now: Timestamp) -> Result<(), VaultError> {
        let now = now.as_millisecond();
        self.database
            .execute("DELETE FROM model_calls WHERE time NOT BETWEEN ?1 - ?2 AND ?1 + ?2", cells![now, MINUTE_MS])?;
        self.database.insert("model_calls", "", cells![model, now])
    }

    /// Returns how long to wait before calling `model`, or `None` if it has had fewer than `max` calls in the last
    /// minute.
    pub fn wait_for_model(&self, model: &str, max: u32, now: Timestamp) -> Result<Option<SignedDuration>, VaultError> {
        time_to_wait(self.database, model, max, now)
    }
}

impl Vault {
    /// Returns how long to wait before calling `model`, or `None` if it has had fewer than `max` calls in the last
    /// minute. With a team, the team's server counts the calls.
    pub fn wait_for_model(&self, model: &str, max: u32, now: Timestamp) -> Result<Option<SignedDuration>, VaultError> {
        match &self.team {
            Some(team) => team.ask(crate::Query::ModelWait(model.to_owned(), max)),
            None => time_to_wait(&self.database, model, max, now),
        }
    }
}

fn time_to_wait(
    database: &Database,
    model: &str,
    max: u32,
    now: Timestamp,
) -> Result<Option<SignedDuration>, VaultError> {
    let query = "SELECT time + ?2 - ?3 FROM model_calls WHERE model = ?1 AND time > ?3 - ?2 AND time <= ?3 + ?2
        ORDER BY time DESC LIMIT 1 OFFSET ?4 - 1";
    let left = database
        .row(query, cells![model, MINUTE_MS, now.as_millisecond(), i64::from(max.max(1))], |row| row.integer(0))?;
    Ok(left.map(|milliseconds| SignedDuration::from_secs(milliseconds / 1000 + 1)))
}
