//! How far each sink of telemetry has read the ledger. Servers that share one each take a stretch that no other gets.

use std::ops::Range;

use crate::{Database, Delivery, Durability, Vault, VaultError, cells};

impl Vault {
    /// Claims up to `max` of the positions that `sink` has not read, after skipping all but the newest `kept`.
    ///
    /// Returns the positions, and how many were skipped. A new sink starts at the ledger's end.
    pub fn claim(&mut self, sink: &str, max: i64, kept: i64) -> Result<(Range<i64>, i64), VaultError> {
        if read_cursor(&self.database, sink)? == Some(self.size()?) {
            return Ok((0..0, 0));
        }
        self.write(Durability::WithNextWrite, |writer| {
            let size = writer.size().cast_signed();
            let done = read_cursor(writer.database, sink)?.unwrap_or(size).min(size);
            let first = done.max(size.saturating_sub(kept));
            let end = size.min(first.saturating_add(max));
            writer.store_delivery(sink, &Delivery { done: end, ..Delivery::default() })?;
            Ok((first..end, first.saturating_sub(done)))
        })
    }
}

fn read_cursor(database: &Database, sink: &str) -> Result<Option<i64>, VaultError> {
    let sql = "SELECT progress FROM channels WHERE id = ?1";
    database.row(sql, cells![sink], |row| Ok(row.json::<Delivery>(0)?.done))
}
