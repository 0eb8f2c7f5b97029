//! The store's own clock, by which records age.
//!
//! The machine's clock can be years out for a while. So the store counts only time that the kernel's uptime bears out,
//! and across a restart at most one day.

use jiff::Timestamp;
use rusqlite::OptionalExtension;

use crate::{SnapshotError, Store};

/// The length of a day, in the seconds that the store's clock counts.
pub(crate) const SECONDS_PER_DAY: i64 = 86_400;

/// What the machine says of the time.
pub(crate) struct Reading {
    /// The seconds since the Unix epoch.
    pub wall: i64,
    /// This differs after each restart. It is empty if the kernel does not say.
    pub boot: String,
    /// The seconds since the restart, including any spent asleep.
    pub uptime: i64,
}

impl Reading {
    /// Reads the machine's clocks.
    pub(crate) fn now() -> Self {
        let read = |file: &str| std::fs::read_to_string(file).unwrap_or_default();
        Self {
            wall: Timestamp::now().as_second(),
            boot: read("/proc/sys/kernel/random/boot_id"),
            uptime: read("/proc/uptime").split('.').next().and_then(|seconds| seconds.parse().ok()).unwrap_or(0),
        }
    }

    fn seconds_since(&self, earlier: &Self) -> i64 {
        let is_same_boot = !self.boot.is_empty() && self.boot == earlier.boot;
        let at_most = if is_same_boot { self.uptime.saturating_sub(earlier.uptime) } else { SECONDS_PER_DAY };
        self.wall.saturating_sub(earlier.wall).min(at_most).max(0)
    }
}

impl Store {
    /// Moves the store's clock on to `now`, and returns its time in seconds. The store must be locked.
    pub(crate) fn advance_clock(&self, now: &Reading) -> Result<i64, SnapshotError> {
        let mut query = self.connection.prepare_cached("SELECT time, wall, boot, uptime FROM clock")?;
        let last = query.query_row([], |row| {
            Ok((row.get::<_, i64>(0)?, Reading { wall: row.get(1)?, boot: row.get(2)?, uptime: row.get(3)? }))
        });
        let time = match last.optional()? {
            Some((time, earlier)) if earlier.wall == now.wall => return Ok(time),
            Some((time, earlier)) => time.saturating_add(now.seconds_since(&earlier)),
            None => now.wall,
        };
        let mut update = self.connection.prepare_cached("INSERT OR REPLACE INTO clock VALUES (1, ?1, ?2, ?3, ?4)")?;
        update.execute((time, now.wall, &now.boot, now.uptime))?;
        Ok(time)
    }
}
