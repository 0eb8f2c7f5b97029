//! Records an edit that an agent makes with its own tool, after the process that opened the record has gone.
//!
//! No journal sees such an edit. It is the agent's only if the file has become what the call said that it would.

use std::path::{Path, PathBuf};

use aforge_core::{Digest, FileEdit};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Recorder, log::Log, open_log, remove_log, unstoppable};
use crate::disk::FolderCursor;
use crate::node::Hash;
use crate::record::decode_column;
use crate::rows::{Author, Row};
use crate::{SnapshotError, Store};

/// An agent may ask its own user before it makes an edit that aforge has allowed.
const EDIT_TIMEOUT_MICROSECONDS: i64 = 15 * 60 * 1_000_000;
/// A larger file is not read to work out what an edit makes of it.
const MAX_EDITED_BYTES: u64 = 64 << 20;

/// What a call says that it will do to one file.
pub struct IntendedEdit {
    /// The file's real path.
    pub path: PathBuf,
    /// The change.
    pub edit: FileEdit,
}

/// What a file should become. This is stored, so the order of the variants must not change.
#[derive(Serialize, Deserialize, PartialEq)]
enum Expected {
    Absent,
    Text(Hash),
    /// The call's arguments do not say.
    Unknown,
}

impl Recorder {
    /// Leaves the record open for an agent's edit, which [`Store::take_in_edits`] later looks for.
    ///
    /// `call` is the digest of the call's arguments. Unless the record is filled by scanning, the paths must have been saved
    /// with [`Self::expect_writes`].
    pub fn leave_for_edit(mut self, call: &Digest, edits: &[IntendedEdit]) -> Result<(), SnapshotError> {
        self.log.catch_up()?;
        let mut expected = Vec::new();
        for IntendedEdit { path, edit } in edits {
            expected.push((path, expected_after(path, edit)));
        }
        let intended = postcard::to_stdvec(&(call.as_str(), expected))?;
        self.begin_transaction()?;
        self.store.replace_rows(&self.record, &self.log.rows())?;
        let sql = "UPDATE records SET intended = ?2, log_start = NULL WHERE seq = ?1";
        self.store.connection.execute(sql, (self.record.seq, &intended))?;
        // The same edit, if it is still open from earlier, was never carried out.
        let is_earlier = "open AND NOT scanned AND seq < ?1 AND intended = ?2";
        for earlier in self.store.records(is_earlier, (self.record.seq, &intended))? {
            self.store.delete_record(&earlier)?;
        }
        self.commit()?;
        remove_log(&self.log.path);
        Ok(self.store.unsynced().sync()?)
    }

    /// Closes the record of an edit if it has been made, or can no longer be.
    fn take_in_edit(&mut self, reported: Option<&Digest>, ends_scans: bool) -> Result<(), SnapshotError> {
        self.begin_transaction()?;
        let sql = "SELECT intended FROM records WHERE seq = ?1 AND open";
        let stored: Vec<(String, Vec<(PathBuf, Expected)>)> = self
            .store
            .connection
            .prepare(sql)?
            .query_and_then([self.record.seq], |row| decode_column(row, 0))?
            .collect::<Result<_, _>>()?;
        let Some((call, expected)) = stored.first() else { return self.commit() };
        let is_reported = reported.is_some_and(|reported| reported.as_str() == call);

        let is_as_said = |(path, expected): &(PathBuf, Expected)| match expected {
            Expected::Unknown => is_reported,
            _ => *expected == state_of(path),
        };
        let is_overdue = (Timestamp::now().as_microsecond() - self.record.opened).abs() > EDIT_TIMEOUT_MICROSECONDS;
        if self.record.is_scanned {
            if is_reported {
                self.write_rows(&unstoppable)?;
            } else if is_overdue || ends_scans {
                // The call may never have been made, and then what has changed is somebody else's work.
                let mut rows = self.final_rows(&unstoppable)?;
                for row in &mut rows {
                    if !expected.iter().any(|entry| entry.0 == row.change.path && is_as_said(entry)) {
                        row.author = Author::Unsure;
                    }
                }
                self.settled = Some(rows);
                self.write_rows(&unstoppable)?;
            }
            return self.commit();
        }

        let mut rows: Vec<Row> = self.store.rows(&self.record)?;
        let mut cursor = FolderCursor::default();
        for row in &mut rows {
            row.change.after = self.observe(&row.change.path, u64::MAX, &mut cursor)?;
        }
        drop(cursor);
        rows.retain(|row| !row.is_empty());
        let is_made =
            !rows.is_empty() && if expected.is_empty() { is_reported } else { expected.iter().all(is_as_said) };
        if !is_made && !is_reported && !is_overdue {
            return self.commit();
        }
        if !is_made && !is_reported {
            rows.clear();
        }
        for row in &mut rows {
            // The agent says that it has edited the file, but something else has too, such as a formatter.
            if expected.iter().any(|entry| entry.0 == row.change.path && !is_as_said(entry)) {
                row.author = Author::Unsure;
            }
        }
        self.settled = Some(rows);
        self.write_rows(&unstoppable)?;
        self.commit()
    }
}

impl Store {
    /// Closes the records of the edits that agents have made.
    ///
    /// `reported` is the digest of the arguments of a call that an agent has just said that it carried out.
    pub fn take_in_edits(&self, reported: Option<&Digest>) -> Result<(), SnapshotError> {
        self.take_in(reported, false)
    }

    /// Also closes the record of each call that is followed by scanning, and whose end no agent has reported.
    pub fn take_in_calls(&self) -> Result<(), SnapshotError> {
        self.take_in(None, true)
    }

    fn take_in(&self, reported: Option<&Digest>, ends_scans: bool) -> Result<(), SnapshotError> {
        for record in self.records("open AND intended IS NOT NULL", [])? {
            let path = self.log_path(&record);
            let log = Log::new(open_log(&path)?, path.clone(), 0);
            let taken = Recorder::new(self.reopen()?, record, log).take_in_edit(reported, ends_scans);
            remove_log(&path);
            taken?;
        }
        Ok(())
    }
}

fn expected_after(path: &Path, edit: &FileEdit) -> Expected {
    if *edit == FileEdit::Delete {
        return Expected::Absent;
    }
    match edit.applied_to(|source| read_text(source.map_or(path, Path::new))) {
        Some(text) => Expected::Text(hash_of(&text)),
        None => Expected::Unknown,
    }
}

fn state_of(path: &Path) -> Expected {
    if path.symlink_metadata().is_err() {
        return Expected::Absent;
    }
    read_text(path).map_or(Expected::Unknown, |text| Expected::Text(hash_of(&text)))
}

/// Reads a file with its line endings made alike. A file that is missing is empty.
fn read_text(path: &Path) -> Option<String> {
    match path.metadata() {
        Err(_) => Some(String::new()),
        Ok(file) if file.is_file() && file.len() <= MAX_EDITED_BYTES => {
            Some(String::from_utf8_lossy(&std::fs::read(path).ok()?).replace("\r\n", "\n"))
        }
        Ok(_) => None,
    }
}

/// Agents keep a file's byte order mark and line endings, and trim or add white space at the end of a line.
fn hash_of(text: &str) -> Hash {
    let mut hasher = blake3::Hasher::new();
    for line in text.trim_start_matches('\u{feff}').trim_end().lines() {
        hasher.update(line.trim_end().as_bytes()).update(b"\n");
    }
    hasher.finalize().into()
}
