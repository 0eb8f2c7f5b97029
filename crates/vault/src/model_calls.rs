//! The last minute's calls to each model that has a rate limit.

use jiff::{SignedDuration, Timestamp};
use rusqlite::{Connection, OptionalExtension};

use crate::{Vault, VaultError, Writer};

const MINUTE_MS: i64 = 60_000;

impl Writer<'_> {
    pub fn count_model_call(&self, model: &str, now: Timestamp) -> Result<(), VaultError> {
        let now = now.as_millisecond();
        self.transaction
            .execute("DELETE FROM model_calls WHERE time NOT BETWEEN ?1 - ?2 AND ?1 + ?2", (now, MINUTE_MS))?;
        Ok(self.transaction.execute("INSERT INTO model_calls VALUES (?1, ?2)", (model, now)).map(drop)?)
    }

    /// `None` if the model has had fewer than `most` calls.
    pub fn wait_for_model(&self, model: &str, most: u32, now: Timestamp) -> Result<Option<SignedDuration>, VaultError> {
        wait(&self.transaction, model, most, now)
    }
}

impl Vault {
    pub fn wait_for_model(&self, model: &str, most: u32, now: Timestamp) -> Result<Option<SignedDuration>, VaultError> {
        wait(&self.connection, model, most, now)
    }
}

fn wait(connection: &Connection, model: &str, most: u32, now: Timestamp) -> Result<Option<SignedDuration>, VaultError> {
    let query = "SELECT time + ?2 - ?3 FROM model_calls WHERE model = ?1 AND time > ?3 - ?2 AND time <= ?3 + ?2
        ORDER BY time DESC LIMIT 1 OFFSET ?4 - 1";
    let left = connection.query_row(query, (model, MINUTE_MS, now.as_millisecond(), most), |row| row.get(0));
    Ok(left.optional()?.map(|milliseconds: i64| SignedDuration::from_secs(milliseconds / 1000 + 1)))
}
