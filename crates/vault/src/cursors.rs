//! How far each sink of telemetry has read the ledger. Servers that share one each take a stretch that no other gets.

use std::ops::Range;

use crate::{Delivery, Durability, Vault, VaultError, cells};

impl Vault {
    /// Takes up to `most` of the next positions, after skipping all but the newest `kept`. Also says how many were
    /// skipped. A sink that is new starts at the ledger's end.
    pub fn claim(&mut self, sink: &str, max: i64, kept: i64) -> Result<(Range<i64>, i64), VaultError> {
        let done = |database: &crate::Database| {
            let sql = "SELECT progress FROM channels WHERE id = ?1";
            database.row(sql, cells![sink], |row| Ok(row.json::<Delivery>(0)?.done))
        };
        if done(&self.database)? == Some(self.size()?) {
            return Ok((0..0, 0));
        }
        self.write(Durability::WithNextWrite, |writer| {
            let size = writer.size().cast_signed();
            let done = done(writer.database)?.map_or(size, |done| done.min(size));
            let first = done.max(size.saturating_sub(kept));
            let end = size.min(first + max);
            writer.store_delivery(sink, &Delivery { done: end, ..Delivery::default() })?;
            Ok((first..end, first - done))
        })
    }
}
