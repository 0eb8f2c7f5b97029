//! Keeps each session's prompts, and the end of each command's output.
//!
//! They are kept beside the snapshots and expire with them, because the ledger can forget nothing. A session may work in
//! several projects, so each has one file of its own, with a line of JSON for each entry.

use std::fs::{DirBuilder, File};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use aforge_core::Digest;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::retention::age_of;
use crate::{SnapshotError, Snapshots, file_error, readable_entries};

const FOLDER: &str = "transcripts-v1";

/// A prompt, or the end of a run's output.
#[derive(Serialize, Deserialize)]
pub struct TranscriptEntry {
    pub time: Timestamp,
    /// The run that printed the text. A prompt has none.
    pub run: Option<String>,
    /// Its secrets must be masked already.
    pub text: String,
    /// The transcript is deleted once nothing has been added to it for this long.
    pub days: u32,
}

/// All that is kept of one session, oldest first.
pub struct Transcript(pub Vec<TranscriptEntry>);

impl Transcript {
    /// Reads a session's transcript from the folder of snapshots. A line that a crash cut short is passed over.
    pub(crate) fn read(folder: &Path, session: &str) -> Self {
        Self(entries_in(&path_of(folder, session)).collect())
    }

    /// Yields the prompts. The first begins turn 1.
    pub fn prompts(&self) -> impl Iterator<Item = &TranscriptEntry> {
        self.0.iter().filter(|entry| entry.run.is_none())
    }

    /// Returns the number of the turn that was going on at `time`.
    pub fn turn_at(&self, time: Timestamp) -> usize {
        self.prompts().take_while(|prompt| prompt.time <= time).count()
    }
}

fn path_of(folder: &Path, session: &str) -> PathBuf {
    folder.join(FOLDER).join(format!("{:.32}", Digest::of_bytes(session.as_bytes()).as_str()))
}

fn entries_in(path: &Path) -> impl Iterator<Item = TranscriptEntry> + use<> {
    let lines = File::open(path).into_iter().flat_map(|file| BufReader::new(file).split(b'\n').map_while(Result::ok));
    lines.filter_map(|line| serde_json::from_slice(&line).ok())
}

impl Snapshots {
    /// Returns what is kept of a session.
    pub fn transcript(&self, session: &str) -> Transcript {
        Transcript::read(&self.folder, session)
    }

    /// Adds an entry with one write, so that those of two commands never mix.
    pub fn add_to_transcript(&self, session: &str, entry: &TranscriptEntry) -> Result<(), SnapshotError> {
        let path = path_of(&self.folder, session);
        let append = || -> io::Result<()> {
            DirBuilder::new().recursive(true).mode(0o700).create(self.folder.join(FOLDER))?;
            // The line break comes first, so that it also ends a line that was cut short.
            let line = format!("\n{}", serde_json::to_string(entry)?);
            File::options().create(true).append(true).mode(0o600).open(&path)?.write_all(line.as_bytes())
        };
        append().map_err(file_error(&path))
    }

    /// Deletes the transcripts that have expired. Each keeps the limit that it began with, unless `days` gives another.
    pub(crate) fn collect_transcripts(&self, days: Option<u32>) {
        for path in readable_entries(&self.folder.join(FOLDER)).map(|entry| entry.path()) {
            let days = days.or_else(|| Some(entries_in(&path).next()?.days)).unwrap_or(1);
            if days == 0 || age_of(&path).is_some_and(|age| age > Duration::from_secs(u64::from(days) * 86_400)) {
                // If this fails, the next collection tries again.
                let _ = std::fs::remove_file(path);
            }
        }
    }
}
