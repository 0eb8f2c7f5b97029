//! Presents all the runs of one session, or of one turn, in a project as one record.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use aforge_core::Span;
use jiff::Timestamp;

use crate::merging::{History, MergedRow, merge};
use crate::node::are_alike;
use crate::rows::Row;
use crate::{Change, GitPart, Node, Record, SnapshotError, Store, Transcript, outermost};

/// The SQL condition for the records that make up a session: its runs, and the jobs that have ended.
const SESSION_PART: &str = "kind != 'reversal' AND NOT undone AND NOT open";

/// One record's changes, as [`Store::changes_since_session_began`] gives them.
pub struct RecordedChanges {
    /// The id of the record.
    pub id: String,
    /// The changes, sorted by path.
    pub changes: Vec<Change>,
}

impl Store {
    /// Returns one record for a span. Its session may be given by the start of its id, and an empty one selects the
    /// session that last changed files.
    pub(crate) fn span(&self, span: &Span) -> Result<Record, SnapshotError> {
        let span = Span { session: self.session_id(&span.session)?, turn: span.turn };
        let parts = self.parts_of(&span, SESSION_PART)?;
        // The session takes its git state from the last run that changed a repository.
        let last_in_git = parts.iter().filter(|part| part.git_state.is_some()).max_by_key(|part| part.closed);
        let Some(template) = last_in_git.or(parts.last()) else { return Err(SnapshotError::NoTurn) };
        let mut whole = template.clone();
        whole.id = span.to_string();
        whole.opened = parts.iter().map(|part| part.opened).min().unwrap_or(whole.opened);
        whole.closed = parts.iter().filter_map(|part| part.closed).max();
        whole.is_shared = parts.iter().any(|part| part.is_shared);
        whole.outside = outermost(parts.iter().flat_map(|part| part.outside.clone()).collect());
        whole.parts = parts;
        Ok(whole)
    }

    /// Returns the records of a span that meet the SQL condition `filter`, oldest first.
    pub(crate) fn parts_of(&self, span: &Span, filter: &str) -> Result<Vec<Record>, SnapshotError> {
        let mut parts = self.records(&format!("{filter} AND session = ?1"), [&span.session])?;
        if let Some(number) = span.turn {
            let transcript = self.transcript(&span.session);
            parts.retain(|part| turn_of(part, &transcript) == number);
        }
        Ok(parts)
    }

    fn transcript(&self, session: &str) -> Transcript {
        Transcript::read(self.file.parent().unwrap_or(Path::new("/")), session)
    }

    /// Returns the last turn of a session that has changes left to undo.
    pub fn last_turn(&self, session: &Record) -> Result<usize, SnapshotError> {
        let transcript = self.transcript(session.session.as_deref().unwrap_or_default());
        if transcript.prompts().next().is_none() {
            return Err(SnapshotError::NoPrompts);
        }
        session.parts.iter().map(|part| turn_of(part, &transcript)).max().ok_or(SnapshotError::NoTurn)
    }

    /// Returns the turn whose undo was the last change to the project, if that is what the last change was.
    pub fn turn_just_undone(&self) -> Result<Option<Span>, SnapshotError> {
        let last = self.records("seq = (SELECT max(seq) FROM records WHERE NOT open)", [])?.pop();
        Ok(last.and_then(|record| Span::parse(&record.undoes?)).filter(|span| span.turn.is_some()))
    }

    /// Returns the paths that somebody else changed between a session's own changes to them.
    pub fn paths_shared_with_others(&self, session: &Record) -> Result<Vec<PathBuf>, SnapshotError> {
        let shared = self.merge_rows(&session.parts)?.into_iter().filter(|it| it.has_gap || it.row.displaced.is_some());
        let changes = shared.map(|merged| merged.row.change);
        Ok(changes.filter(|change| !change.is_in_git() && !change.is_only_folder()).map(|change| change.path).collect())
    }

    /// Counts the files that a session changed, whether or not that has been undone since.
    pub fn count_files_of(&self, session: &str) -> Result<usize, SnapshotError> {
        let parts = self.parts_of(&Span::whole(session), "kind != 'reversal' AND NOT open")?;
        let changes = Vec::from_iter(self.merge_rows(&parts)?.into_iter().map(|merged| merged.row.change));
        Ok(Change::real_among(&changes).filter(|change| !change.is_in_git() && !change.is_only_folder()).count())
    }

    fn session_id(&self, prefix: &str) -> Result<String, SnapshotError> {
        let sql = format!(
            "SELECT session FROM records WHERE {SESSION_PART} AND session IS NOT NULL GROUP BY session ORDER BY max(seq)"
        );
        let mut query = self.connection.prepare(&sql)?;
        let mut ids = query.query_map([], |row| row.get(0))?.collect::<Result<Vec<String>, _>>()?;
        if ids.iter().any(|id| id == prefix) {
            return Ok(prefix.to_owned());
        }
        ids.retain(|id| id.starts_with(prefix));
        if ids.len() > 1 && !prefix.is_empty() {
            return Err(SnapshotError::AmbiguousSession(prefix.to_owned()));
        }
        ids.pop().ok_or(SnapshotError::NoSession)
    }

    /// Returns the jobs that a run or a session left behind, and that its own record does not cover.
    ///
    /// A job that has been undone is left out.
    pub fn jobs_beside(&self, record: &Record) -> Result<Vec<Record>, SnapshotError> {
        if record.parts.is_empty() {
            return self.records("id = ?1 || '-job' AND NOT undone", [&record.id]);
        }
        self.records("kind = 'job' AND open AND session = ?1", [&record.session])
    }

    /// Returns the first record of the session that `record` belongs to. A run with no session is one by itself.
    pub(crate) fn first_in_session(&self, record: &Record) -> Result<Record, SnapshotError> {
        let first = self.records("seq = (SELECT min(seq) FROM records WHERE session = ?1)", [&record.session])?.pop();
        Ok(first.unwrap_or_else(|| record.clone()))
    }

    /// Returns what every other run has changed since the session of `record` began, oldest first.
    ///
    /// A run that is still going on is included, though its changes may lack their `after`.
    pub fn changes_since_session_began(&self, record: &Record) -> Result<Vec<RecordedChanges>, SnapshotError> {
        let first = self.first_in_session(record)?;
        let mut all = Vec::new();
        for other in
            self.records("seq != ?1 AND (seq >= ?2 OR open OR closed >= ?3)", (record.seq, first.seq, first.opened))?
        {
            let rows = [self.rows(&other)?, self.logged_rows(&other)?].concat();
            all.push(RecordedChanges { id: other.id, changes: rows.into_iter().map(|row| row.change).collect() });
        }
        Ok(all)
    }

    /// Combines the rows of several records, which must be given oldest first. The result is sorted by path.
    pub(crate) fn merge_rows(&self, parts: &[Record]) -> Result<Vec<MergedRow>, SnapshotError> {
        let mut by_path: BTreeMap<PathBuf, Vec<Row>> = BTreeMap::new();
        for part in parts {
            for row in self.rows(part)? {
                by_path.entry(row.change.path.clone()).or_default().push(row);
            }
        }
        let mut histories = Vec::new();
        for mut rows in by_path.into_values() {
            self.drop_refreshes(&mut rows)?;
            let mut has_gap = self.has_gap(&rows)?;
            if has_gap {
                // A job may write a path after a run that began later has done so.
                let mut by_time = rows.clone();
                by_time.sort_by_key(|row| row.touched);
                if !self.has_gap(&by_time)? {
                    (rows, has_gap) = (by_time, false);
                }
            }
            histories.push(History { rows, has_gap });
        }
        Ok(merge(&histories))
    }

    /// Leaves out the runs that only refreshed an index, unless that is all that any of them did.
    fn drop_refreshes(&self, rows: &mut Vec<Row>) -> Result<(), SnapshotError> {
        let is_index = rows.first().is_some_and(|row| GitPart::of(&row.change.path) == Some(GitPart::Index));
        if rows.len() < 2 || !is_index || !self.has_gap(rows)? {
            return Ok(());
        }
        let mut staging = Vec::new();
        for row in rows.iter() {
            if !self.is_same_index(&row.change.before, &row.change.after)? {
                staging.push(row.clone());
            }
        }
        *rows = if staging.is_empty() { Vec::from_iter(rows.pop()) } else { staging };
        Ok(())
    }

    /// Returns whether some row does not begin where the one before it ended.
    fn has_gap(&self, rows: &[Row]) -> Result<bool, SnapshotError> {
        let original: &Option<Node> = rows.first().map_or(&None, |first| &first.change.before);
        for (earlier, later) in rows.iter().zip(rows.iter().skip(1)) {
            let (ended, began) = (&earlier.change.after, &later.change.before);
            // A path that is back as it first was has lost nobody's edit, and that is what an undo of one path leaves.
            if are_alike(ended, began) || are_alike(original, began) {
                continue;
            }
            let is_index = GitPart::of(&later.change.path) == Some(GitPart::Index);
            if !is_index || !self.is_same_index(ended, began)? {
                return Ok(true);
            }
        }
        Ok(rows.len() > 1 && rows.iter().any(|row| row.displaced.is_some()))
    }
}

fn turn_of(record: &Record, transcript: &Transcript) -> usize {
    transcript.turn_at(Timestamp::from_microsecond(record.opened).unwrap_or_default())
}
