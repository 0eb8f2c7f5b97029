//! What the approval channels have yet to be told.
//!
//! A notice is stored in the transaction that changes its ticket, so none is lost. Each channel works through the
//! notices in order, and stores how far it has got. One that is cut off mid-way sends that notice again.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use rusqlite::OptionalExtension;
use serde::{Deserialize, Serialize};
use strum::Display;

use crate::{Ticket, Vault, VaultError, Writer};

const KEPT_FOR: SignedDuration = SignedDuration::from_hours(7 * 24);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum News {
    Held,
    /// By the first of two people.
    HalfApproved,
    Approved,
    Denied,
    Expired,
    Withdrawn,
    Revoked,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Notice {
    pub ticket: String,
    pub news: News,
    pub by: Option<String>,
    pub time: Timestamp,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Delivery {
    /// The position of the last notice that is done with.
    pub done: i64,
    pub failures: u32,
    pub retry_at: Timestamp,
    pub error: Option<String>,
    /// The channel's own name for its message about each ticket that is still open.
    pub messages: BTreeMap<String, String>,
}

impl Writer<'_> {
    pub(crate) fn announce(&self, ticket: &Ticket, news: News, by: Option<&str>) -> Result<(), VaultError> {
        let notice = Notice { ticket: ticket.id.clone(), news, by: by.map(str::to_owned), time: Timestamp::now() };
        let (now, json) = (notice.time.as_second(), serde_json::to_string(&notice)?);
        let is_settled = "ticket NOT IN (SELECT id FROM tickets WHERE status = 'open')";
        let oldest = "SELECT seq FROM notices ORDER BY seq LIMIT 100";
        let forget = format!("DELETE FROM notices WHERE seq IN ({oldest}) AND time < ?1 AND {is_settled}");
        self.transaction.execute(&forget, [now - KEPT_FOR.as_secs()])?;
        Ok(self
            .transaction
            .execute("INSERT INTO notices VALUES (NULL, ?1, ?2, ?3)", (now, &ticket.id, json))
            .map(drop)?)
    }

    pub fn store_delivery(&self, channel: &str, delivery: &Delivery) -> Result<(), VaultError> {
        let row = (channel, serde_json::to_string(delivery)?);
        Ok(self.transaction.execute("INSERT OR REPLACE INTO channels VALUES (?1, ?2)", row).map(drop)?)
    }
}

impl Vault {
    /// A channel that is new starts at the oldest ticket which is still open.
    pub fn delivery(&self, channel: &str) -> Result<(Delivery, bool), VaultError> {
        let mut query = self.connection.prepare_cached("SELECT progress FROM channels WHERE id = ?1")?;
        if let Some(json) = query.query_row([channel], |row| row.get::<_, String>(0)).optional()? {
            return Ok((serde_json::from_str(&json)?, false));
        }
        let open = "SELECT min(seq) - 1 FROM notices WHERE ticket IN (SELECT id FROM tickets WHERE status = 'open')";
        let sql = format!("SELECT coalesce(({open}), (SELECT max(seq) FROM notices), 0)");
        Ok((Delivery { done: self.connection.query_row(&sql, [], |row| row.get(0))?, ..Delivery::default() }, true))
    }

    /// The next notice, with its position.
    pub fn notice_after(&self, done: i64) -> Result<Option<(i64, Notice)>, VaultError> {
        let mut query =
            self.connection.prepare_cached("SELECT seq, notice FROM notices WHERE seq > ?1 ORDER BY seq")?;
        let row: Option<(i64, String)> = query.query_row([done], |row| Ok((row.get(0)?, row.get(1)?))).optional()?;
        row.map(|(seq, json)| Ok((seq, serde_json::from_str(&json)?))).transpose()
    }

    pub fn notices_after(&self, done: i64) -> Result<u32, VaultError> {
        Ok(self.connection.query_row("SELECT count(*) FROM notices WHERE seq > ?1", [done], |row| row.get(0))?)
    }
}
