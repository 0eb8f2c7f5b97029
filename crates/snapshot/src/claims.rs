//! Whose change it is, when several records were open. The kernel does not say, so it goes by what each action named.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::{Kind, Record, SnapshotError, Store};

/// The numbers are stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Claim {
    Own = 0,
    Disputed = 1,
    Anothers = 2,
}

impl Record {
    /// Whether its action named the path, a folder above it, or something in it.
    pub fn names(&self, path: &Path) -> bool {
        let names = |record: &Self| {
            // They are in order, and none is beneath another.
            let after = record.named.partition_point(|named| named.as_path() <= path);
            let before = after.checked_sub(1).and_then(|place| record.named.get(place));
            before.is_some_and(|it| path.starts_with(it))
                || record.named.get(after).is_some_and(|it| it.starts_with(path))
        };
        self.parts.iter().chain([self]).any(names)
    }

    /// The runs of one session are one party's work.
    pub(crate) fn claim_to(&self, path: &Path, open: &[Self]) -> Claim {
        let is_work = |record: &Self| matches!(record.kind, Kind::Run | Kind::Tool);
        let is_party =
            |other: &&Self| other.seq == self.seq || (other.session.is_some() && other.session == self.session);
        let (party, rivals): (Vec<_>, Vec<_>) =
            open.iter().filter(|it| is_work(it) && it.holds(path, open)).partition(is_party);
        match [party, rivals].map(|records| (records.is_empty(), records.iter().any(|record| record.names(path)))) {
            _ if !is_work(self) => Claim::Own,
            [_, (true, _)] | [(_, true), (_, false)] => Claim::Own,
            [(_, false), (_, true)] => Claim::Anothers,
            _ => Claim::Disputed,
        }
    }
}

impl Store {
    /// Of a record's paths, those that are not its own alone.
    pub(crate) fn contested(&self, record: &Record) -> Result<HashMap<PathBuf, Claim>, SnapshotError> {
        let parts: Vec<String> = record.parts.iter().chain([record]).map(|part| part.seq.to_string()).collect();
        let sql = format!(
            "SELECT path, min(claim) FROM changes WHERE record IN ({}) GROUP BY path HAVING max(claim)",
            parts.join(",")
        );
        let mut query = self.connection.prepare(&sql)?;
        let rows = query.query_map([], |row| {
            let claim = if row.get::<_, u8>(1)? == Claim::Anothers as u8 { Claim::Anothers } else { Claim::Disputed };
            Ok((OsStr::from_bytes(&row.get::<_, Vec<u8>>(0)?).into(), claim))
        })?;
        Ok(rows.collect::<Result<_, _>>()?)
    }
}
