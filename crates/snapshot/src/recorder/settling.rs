//! Notes what a run has left at the paths that it wrote, so that any later change there is known to be somebody else's.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use aforge_inspect::{Guarded, MAX_SAVED_FILE_BYTES};

use super::Recorder;
use super::areas::Area;
use crate::disk::FolderCursor;
use crate::node::{ObservedFile, are_alike, identity_of};
use crate::open_files::files_written_by;
use crate::outside::Phase;
use crate::restore::replace_with_copy;
use crate::rows::{Author, Row, sort_rows};
use crate::undo::database_of_log;
use crate::{Change, Node, SnapshotError, Watcher};

/// While the run goes on, a larger file is not read, since it may well be written again.
const MAX_BYTES_MID_RUN: u64 = 1 << 20;

impl Recorder {
    /// Notes the result of each write that has ended. `processes` are the run's own.
    ///
    /// Returns whether one of them still has a file open that it is writing.
    pub fn checkpoint(&mut self, processes: &[i32]) -> Result<bool, SnapshotError> {
        self.log.catch_up()?;
        let unsettled = self.log.unsettled_paths();
        if unsettled.is_empty() {
            return Ok(false);
        }
        let open: HashSet<PathBuf> = files_written_by(processes).into_iter().collect();
        let (still_open, ended): (Vec<_>, Vec<_>) = unsettled.into_iter().partition(|path| open.contains(path));
        for path in &still_open {
            self.note_if_guarded(path);
        }
        self.mirror = Default::default();
        let noted = self.note_results(&ended);
        self.commit()?;
        noted.map(|()| !still_open.is_empty())
    }

    fn note_results(&mut self, paths: &[PathBuf]) -> Result<(), SnapshotError> {
        let mut cursor = FolderCursor::default();
        for path in paths {
            // The run may have hidden a descriptor, with which it could go on to write in the person's name.
            if self.is_guarded(path) {
                replace_with_copy(&mut FolderCursor::default(), path)?;
            }
            let node = self.observe(path, MAX_BYTES_MID_RUN, &mut cursor)?;
            self.log.note_after(path, node)?;
        }
        Ok(())
    }

    /// Returns the changes that may concern the guard, for a run that is still going on.
    ///
    /// Where the run overwrote somebody else's edit, `before` is that edit.
    pub fn suspects_so_far(&mut self) -> Result<Vec<Change>, SnapshotError> {
        self.log.catch_up()?;
        let mut rows = self.log.rows();
        let mut cursor = FolderCursor::default();
        for row in &mut rows {
            let path = &row.change.path;
            if self.log.is_unsettled(path) && self.project().is_some_and(|project| project.guarded(path).is_some()) {
                row.change.after = self.observe(path, MAX_BYTES_MID_RUN, &mut cursor)?;
            }
        }
        let rows = self.with_scanned_rows(rows, &super::unstoppable);
        self.commit()?;
        Ok(self.suspects_among(&rows?))
    }

    /// Notes the result of every write, since the run has ended, and returns the rows of its record.
    ///
    /// The transaction is left open, so that the record can be closed in it.
    pub(super) fn final_rows(&mut self, on_progress: Watcher<'_>) -> Result<Vec<Row>, SnapshotError> {
        self.begin_transaction()?;
        self.log.catch_up()?;
        let mut cursor = FolderCursor::default();
        self.settled_at = self.log.position;
        let unsettled = self.log.unsettled_paths();
        self.last_written.extend(unsettled.iter().cloned());
        for path in unsettled {
            let Some(found) = cursor.find(&path)? else {
                self.log.settle_unlogged(&path, None);
                continue;
            };
            if self.died.is_some_and(|died| found.changed() > died) {
                self.unsure.insert(path.clone());
            }
            // A later run could write a guarded file through another name, and it would pass for the person's edit.
            if found.status.stx_nlink > 1 && self.is_guarded(&path) {
                replace_with_copy(&mut FolderCursor::default(), &path)?;
            }
            let node = self.observe(&path, MAX_SAVED_FILE_BYTES, &mut cursor)?;
            self.log.settle_unlogged(&path, node);
        }
        let mut rows = Vec::new();
        for mut row in self.log.rows() {
            if self.unsure.contains(&row.change.path) && !row.change.is_only_folder() {
                row.author = Author::Unsure;
            }
            self.complete(&mut row, &mut cursor)?;
            rows.push(row);
        }
        drop(cursor);
        self.with_scanned_rows(rows, on_progress)
    }

    /// Reads a source file that was too large to read in mid-run, and lets go of a link that was kept in vain.
    fn complete(&mut self, row: &mut Row, cursor: &mut FolderCursor) -> Result<(), SnapshotError> {
        let Change { path, before, after } = &mut row.change;
        if let Some(Node::ObservedFile(file)) = after
            && file.is_source
            && file.content.is_none()
        {
            let now = self.observe(path, MAX_SAVED_FILE_BYTES, cursor)?;
            if are_alike(&now, after) {
                *after = now;
            }
        }
        if let Some(file) = before.as_ref().and_then(Node::observed_file)
            && identity_of(after) == Some(file.identity)
            && !file.has_other_names
        {
            // Usually there is no such link.
            let _ = std::fs::remove_file(self.store.kept.link_path(file));
        }
        Ok(())
    }

    /// Adds what scans have found if the run was not watched throughout, and drops the rows that hold no change.
    fn with_scanned_rows(&mut self, logged: Vec<Row>, on_progress: Watcher<'_>) -> Result<Vec<Row>, SnapshotError> {
        let mut rows = logged;
        if self.record.is_scanned {
            self.begin_transaction()?;
            self.sync(on_progress)?;
            if !self.is_watched {
                self.store.record_outside_paths(&self.record, Phase::Settling)?;
            }
            let mut by_path: HashMap<PathBuf, Row> = HashMap::new();
            by_path.extend(self.store.rows(&self.record)?.into_iter().map(|row| (row.change.path.clone(), row)));
            // The journal knows better than a scan, unless the path changed in a way that it did not see. Even then it
            // knows what was there first, since the scans began only when it lost track.
            for row in rows {
                match by_path.get_mut(&row.change.path).filter(|_| row.is_empty()) {
                    Some(scanned) => scanned.change.before = row.change.before,
                    None => _ = by_path.insert(row.change.path.clone(), row),
                }
            }
            rows = by_path.into_values().collect();
            sort_rows(&mut rows);
        }
        // Commits in a log reach the database's own file later, so undo will need that too as it was.
        let changed = rows.iter().filter(|row| !row.is_empty());
        let logged_databases: HashSet<PathBuf> =
            changed.filter_map(|row| database_of_log(&row.change.path)).map(Path::to_owned).collect();
        let mut kept = Vec::new();
        for row in rows {
            let is_in_cache = row.change.before.is_none() && matches!(self.area_of(&row.change.path)?, Area::Cache(_));
            if (!row.is_empty() || logged_databases.contains(&row.change.path)) && !is_in_cache {
                kept.push(row);
            }
        }
        Ok(kept)
    }

    /// Describes what is at `path` now. A source file of up to `max` bytes is stored, and so are a few small others.
    pub(super) fn observe(
        &mut self,
        path: &Path,
        max: u64,
        cursor: &mut FolderCursor,
    ) -> Result<Option<Node>, SnapshotError> {
        let area = self.area_of(path)?;
        let Some(found) = cursor.find(path)? else { return Ok(None) };
        let mut node = found.node();
        if let Node::ObservedFile(file) = &mut node
            && !matches!(area, Area::Cache(_))
        {
            if file.has_other_names {
                self.names.entry(file.identity).or_default().insert(path.to_owned());
            }
            self.read_if_source(&found, file, &area, max)?;
            // The guard must be able to read a repository's settings, even in a folder of build output.
            let is_for_guard = file.content.is_none() && file.size <= MAX_BYTES_MID_RUN && self.is_guarded(path);
            if is_for_guard || self.spends_budget_on(file) {
                self.read(&found, file)?;
            }
        }
        Ok(Some(node))
    }

    /// A little build or scratch output is read too, so that a diff can show it.
    fn spends_budget_on(&mut self, file: &ObservedFile) -> bool {
        if file.content.is_some() || file.is_source {
            return false;
        }
        let Some(left) = self.output_budget.checked_sub(file.size.max(super::LEAST_COST_OF_FILE)) else { return false };
        self.output_budget = left;
        true
    }

    /// Returns whether a change to the file at `path` could make code run later, outside the sandbox.
    fn is_guarded(&self, path: &Path) -> bool {
        let guarded = self.areas.project.as_ref().and_then(|project| project.guarded(path));
        guarded.is_some_and(|guarded| guarded != Guarded::OnTheWay)
    }

    /// Remembers that the guard has something new to look at.
    pub(super) fn note_if_guarded(&mut self, path: &Path) {
        if self.project().is_some_and(|project| project.guarded(path).is_some()) {
            self.has_new_guarded = true;
        }
    }
}
