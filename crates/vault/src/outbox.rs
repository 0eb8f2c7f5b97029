//! What the approval channels have yet to be told.
//!
//! A notice is stored in the transaction that changes its ticket, so none is lost. Each channel works through the
//! notices in order, and stores how far it has got. One that is cut off mid-way sends that notice again.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use strum::Display;

use crate::{Ticket, Vault, VaultError, Writer, cells};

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
        self.database.execute(&forget, cells![now - KEPT_FOR.as_secs()])?;
        self.database.insert("notices (time, ticket, notice)", "", cells![now, &ticket.id, &json])
    }

    pub fn store_delivery(&self, channel: &str, delivery: &Delivery) -> Result<(), VaultError> {
        let sql = "INSERT INTO channels VALUES (?1, ?2) ON CONFLICT (id) DO UPDATE SET progress = ?2";
        self.database.execute(sql, cells![channel, &serde_json::to_string(delivery)?])
    }
}

impl Vault {
    /// A channel that is new starts at the oldest ticket which is still open.
    pub fn delivery(&self, channel: &str) -> Result<(Delivery, bool), VaultError> {
        if let Some(known) =
            self.database.row("SELECT progress FROM channels WHERE id = ?1", cells![channel], |row| row.json(0))?
        {
            return Ok((known, false));
        }
        let open = "SELECT min(seq) - 1 FROM notices WHERE ticket IN (SELECT id FROM tickets WHERE status = 'open')";
        let sql = format!("SELECT coalesce(({open}), (SELECT max(seq) FROM notices), 0)");
        Ok((Delivery { done: self.database.number(&sql, &[])?, ..Delivery::default() }, true))
    }

    /// The next notice, with its position.
    pub fn notice_after(&self, done: i64) -> Result<Option<(i64, Notice)>, VaultError> {
        let sql = "SELECT seq, notice FROM notices WHERE seq > ?1 ORDER BY seq LIMIT 1";
        self.database.row(sql, cells![done], |row| Ok((row.integer(0)?, row.json(1)?)))
    }

    pub fn notices_after(&self, done: i64) -> Result<u32, VaultError> {
        Ok(self
            .database
            .number("SELECT count(*) FROM notices WHERE seq > ?1", cells![done])?
            .try_into()
            .unwrap_or(u32::MAX))
    }
}
