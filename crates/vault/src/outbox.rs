//! What the approval channels have yet to be told.
//!
//! A notice is stored in the transaction that changes its ticket, so none is lost. Each channel works through the
//! notices in order, and stores how far it has got. One that is cut off mid-way sends that notice again.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use strum::Display;

use crate::{Ticket, Vault, VaultError, Writer, cells};

const RETENTION: SignedDuration = SignedDuration::from_hours(7 * 24);

/// What has happened to a ticket.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum News {
    Held,
    /// The first of two people has approved.
    HalfApproved,
    Approved,
    Denied,
    Expired,
    Withdrawn,
    Revoked,
}

/// One change to a ticket, which every approval channel is to be told of.
#[derive(Debug, Serialize, Deserialize)]
pub struct Notice {
    pub ticket: String,
    pub news: News,
    pub by: Option<String>,
    pub time: Timestamp,
}

/// How far one channel has got through the notices, and whether it is failing.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Delivery {
    /// The position of the last notice that the channel has finished with.
    pub done: i64,
    pub failures: u32,
    pub retry_at: Timestamp,
    pub error: Option<String>,
    /// The channel's own name for its message about each ticket that is still open.
    pub messages: BTreeMap<String, String>,
}

impl Writer<'_> {
    /// Queues a notice for the approval channels, and deletes some week-old notices about tickets that are settled.
    pub(crate) fn queue_notice(&self, ticket: &Ticket, news: News, by: Option<&str>) -> Result<(), VaultError> {
        let notice = Notice { ticket: ticket.id.clone(), news, by: by.map(str::to_owned), time: Timestamp::now() };
        let now = notice.time.as_second();
        let json = serde_json::to_string(&notice)?;
        let is_settled = "ticket NOT IN (SELECT id FROM tickets WHERE status = 'open')";
        let oldest = "SELECT seq FROM notices ORDER BY seq LIMIT 100";
        let delete = format!("DELETE FROM notices WHERE seq IN ({oldest}) AND time < ?1 AND {is_settled}");
        self.database.execute(&delete, cells![now.saturating_sub(RETENTION.as_secs())])?;
        self.database.insert("notices (time, ticket, notice)", "", cells![now, &ticket.id, &json])
    }

    /// Stores a channel's progress, in place of what was stored before.
    pub fn store_delivery(&self, channel: &str, delivery: &Delivery) -> Result<(), VaultError> {
        let sql = "INSERT INTO channels VALUES (?1, ?2) ON CONFLICT (id) DO UPDATE SET progress = ?2";
        self.database.execute(sql, cells![channel, &serde_json::to_string(delivery)?])
    }
}

impl Vault {
    /// Returns a channel's progress, and whether the channel is new. A new channel starts at the oldest ticket that is
    /// still open.
    pub fn delivery(&self, channel: &str) -> Result<(Delivery, bool), VaultError> {
        let stored =
            self.database.row("SELECT progress FROM channels WHERE id = ?1", cells![channel], |row| row.json(0))?;
        if let Some(known) = stored {
            return Ok((known, false));
        }
        let open = "SELECT min(seq) - 1 FROM notices WHERE ticket IN (SELECT id FROM tickets WHERE status = 'open')";
        let sql = format!("SELECT coalesce(({open}), (SELECT max(seq) FROM notices), 0)");
        Ok((Delivery { done: self.database.number(&sql, &[])?, ..Delivery::default() }, true))
    }

    /// Returns the first notice after position `done`, with its own position.
    pub fn notice_after(&self, done: i64) -> Result<Option<(i64, Notice)>, VaultError> {
        let sql = "SELECT seq, notice FROM notices WHERE seq > ?1 ORDER BY seq LIMIT 1";
        self.database.row(sql, cells![done], |row| Ok((row.integer(0)?, row.json(1)?)))
    }

    /// Counts the notices after position `done`.
    pub fn notices_after(&self, done: i64) -> Result<u32, VaultError> {
        let count = self.database.number("SELECT count(*) FROM notices WHERE seq > ?1", cells![done])?;
        Ok(count.try_into().unwrap_or(u32::MAX))
    }
}
