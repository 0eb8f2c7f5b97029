//! Decides which run made a change, when several records were open.
//!
//! The kernel does not say which process changed a file, so the decision rests on the paths that each action named.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::{Kind, Record, SnapshotError, Store};

/// Says who made one of the changes in a record. The numbers are stored, so they must not change.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Claim {
    /// The record's own run or session made the change.
    Own = 0,
    /// Either this run or another that overlapped it may have made the change.
    Disputed = 1,
    /// An overlapping run named the path, and this run did not.
    OtherRun = 2,
}

impl Record {
    /// Returns whether the record's action named `path`, a folder above it, or something inside it.
    ///
    /// For a session, the actions of all its runs count.
    pub fn names(&self, path: &Path) -> bool {
        self.with_parts().any(|record| record.own_action_names(path))
    }

    fn own_action_names(&self, path: &Path) -> bool {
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

    /// Decides whether a change to `path` belongs to this record, given all the records that are open.
    ///
    /// The runs of one session count as one author, so they never dispute a change with each other.
    pub(crate) fn claim_to(&self, path: &Path, open_records: &[Self]) -> Claim {
        if !self.is_run_or_tool() {
            return Claim::Own;
        }
        let mut has_rival = false;
        let mut is_named_by_rival = false;
        let mut is_named_by_author = false;
        for record in open_records {
            if !record.is_run_or_tool() || !record.covers(path, open_records) {
                continue;
            }
            if self.has_same_author(record) {
                is_named_by_author = is_named_by_author || record.names(path);
            } else {
                has_rival = true;
                is_named_by_rival = is_named_by_rival || record.names(path);
            }
        }
        if !has_rival {
            return Claim::Own;
        }
        if is_named_by_author && !is_named_by_rival {
            return Claim::Own;
        }
        if is_named_by_rival && !is_named_by_author {
            return Claim::OtherRun;
        }
        Claim::Disputed
    }

    fn is_run_or_tool(&self) -> bool {
        matches!(self.kind, Kind::Run | Kind::Tool)
    }

    fn has_same_author(&self, other: &Self) -> bool {
        other.seq == self.seq || (other.session.is_some() && other.session == self.session)
    }
}

impl Store {
    /// Returns the record's paths that another run changed or may have changed, each with its claim.
    pub(crate) fn contested_paths(&self, record: &Record) -> Result<HashMap<PathBuf, Claim>, SnapshotError> {
        let seqs: Vec<String> = record.with_parts().map(|part| part.seq.to_string()).collect();
        let sql = format!(
            "SELECT path, min(claim) FROM changes WHERE record IN ({}) GROUP BY path HAVING max(claim)",
            seqs.join(",")
        );
        let mut query = self.connection.prepare(&sql)?;
        let mut rows = query.query([])?;
        let mut contested = HashMap::new();
        while let Some(row) = rows.next()? {
            let lowest_claim: u8 = row.get(1)?;
            let claim = if lowest_claim == Claim::OtherRun as u8 { Claim::OtherRun } else { Claim::Disputed };
            let path: Vec<u8> = row.get(0)?;
            contested.insert(OsStr::from_bytes(&path).into(), claim);
        }
        Ok(contested)
    }
}
