//! Fills the record of a run whose writes cannot be watched, from what a scan finds changed while it is open.
//!
//! A scan cannot say who made a change. So only a path that the run's action named counts as the run's own.

use std::path::Path;

use crate::rows::Author;
use crate::{Change, Kind, Record, SnapshotError, Store};

impl Store {
    /// Adds a difference between the project and its mirror to each open record that is filled by scanning.
    pub(crate) fn add_to_unwatched(&self, change: &Change, open_records: &[Record]) -> Result<(), SnapshotError> {
        for record in open_records {
            if !record.is_scanned || !record.covers(&change.path, open_records) {
                continue;
            }
            let is_rival = |other: &&Record| {
                other.seq != record.seq && (other.session.is_none() || other.session != record.session)
            };
            let is_contested = open_records.iter().filter(is_rival).any(|rival| rival.names(&change.path));
            let author = if record.names(&change.path) && !is_contested { Author::Own } else { Author::Unsure };
            self.add_scanned(record, change, author)?;
        }
        Ok(())
    }
}

impl Record {
    /// Returns whether the record's action named `path`, a folder above it, or something inside it.
    fn names(&self, path: &Path) -> bool {
        // The named paths are sorted and none is beneath another, so only the two neighbours of `path` can match.
        let next = self.named.partition_point(|named| named.as_path() <= path);
        if let Some(previous) = next.checked_sub(1)
            && let Some(named) = self.named.get(previous)
            && path.starts_with(named)
        {
            return true;
        }
        self.named.get(next).is_some_and(|named| named.starts_with(path))
    }

    /// Returns whether a change to `path` may be this record's.
    ///
    /// It is not if a person approved the path only for another record, or if an undo is under way beside a job.
    fn covers(&self, path: &Path, open_records: &[Self]) -> bool {
        if self.kind == Kind::Tool {
            return self.names(path);
        }
        for other in open_records {
            if other.is_unguarded(path) && !self.is_unguarded(path) {
                return false;
            }
            if other.undoes.is_some() && self.kind == Kind::Job {
                return false;
            }
        }
        true
    }

    fn is_unguarded(&self, path: &Path) -> bool {
        self.unguarded.iter().any(|approved| path.starts_with(approved))
    }
}
