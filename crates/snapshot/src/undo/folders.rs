//! Makes an undo's steps fit the folders as they are: none goes while something is in it, and nothing comes back
//! without its folder.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use super::{Planner, Reason, Step};
use crate::merging::MergedRow;
use crate::node::{is_folder, is_not_saved};
use crate::rows::{Author, Row};
use crate::{Change, Node, SnapshotError, outermost};

impl Planner<'_> {
    /// Replaces each large folder that a scan did not look into by rows for what the run left in it.
    ///
    /// Whatever changed after `closed` is somebody else's, and gets no row.
    pub(super) fn spell_out_omitted(
        &mut self,
        rows: &mut Vec<MergedRow>,
        closed: Option<i64>,
    ) -> Result<(), SnapshotError> {
        let changes = || rows.iter().map(|merged| &merged.row.change);
        // A scan cannot tell a move from a loss and a gain, so what seems new may be the only copy of what seems lost.
        let may_have_moved = changes().any(|change| is_not_saved(&change.before) && change.after.is_none());
        let is_new_folder = |change: &&Change| change.before.is_none() && matches!(change.after, Some(Node::Folder(_)));
        let new_folders = changes().filter(|change| may_have_moved && is_new_folder(change) && !change.is_in_git());
        let new_folders = outermost(new_folders.map(|change| change.path.clone()).collect());
        for MergedRow { row, .. } in rows.iter_mut() {
            if new_folders.iter().any(|folder| row.change.path.starts_with(folder)) {
                row.author = row.author.max(Author::Unsure);
            }
        }

        let changes = || rows.iter().map(|merged| &merged.row.change);
        let is_opaque = |change: &Change| is_not_saved(&change.after) && !is_not_saved(&change.before);
        let opaque: Vec<usize> =
            changes().enumerate().filter(|(_, change)| is_opaque(change)).map(|(index, _)| index).collect();
        if opaque.is_empty() {
            return Ok(());
        }
        let known: HashMap<PathBuf, usize> =
            changes().enumerate().map(|(index, change)| (change.path.clone(), index)).collect();
        for index in opaque {
            let Some(MergedRow { row, .. }) = rows.get_mut(index) else { continue };
            if may_have_moved {
                row.author = row.author.max(Author::Unsure);
            }
            if row.change.after != Some(Node::Omitted) {
                continue;
            }
            let (root, author) = (row.change.path.clone(), row.author);
            for path in self.cursor.tree(&root)? {
                let Some(found) = self.cursor.find(&path)? else { continue };
                let after = found.node();
                if !after.is_folder() && closed.is_some_and(|closed| found.changed() > closed) {
                    continue;
                }
                match known.get(&path).and_then(|index| rows.get_mut(*index)) {
                    Some(merged) => merged.row.change.after = Some(after),
                    None => {
                        let row = Row { author, ..Row::own(Change { path, before: None, after: Some(after) }) };
                        rows.push(MergedRow { row, has_gap: false });
                    }
                }
            }
        }
        rows.sort_by(|a, b| a.row.change.path.cmp(&b.row.change.path));
        Ok(())
    }

    /// Adds the steps that the others depend on if the undo is forced, and otherwise drops those that cannot be taken.
    pub(super) fn fit_folders(&mut self) -> Result<(), SnapshotError> {
        let is_removal = |step: &Step| is_folder(&step.current) && !is_folder(&step.wanted);
        let removed: Vec<PathBuf> =
            self.steps.iter().filter(|(_, step)| is_removal(step)).map(|(path, _)| path.clone()).collect();
        for folder in removed.iter().rev() {
            self.empty_or_keep(folder)?;
        }
        let restored: Vec<PathBuf> =
            self.steps.iter().filter(|(_, step)| step.wanted.is_some()).map(|(path, _)| path.clone()).collect();
        let mut provided: Option<&Path> = None;
        for path in &restored {
            let Some(folder) = path.parent() else { continue };
            if provided == Some(folder) || self.provide_folder(folder)? {
                provided = Some(folder);
            } else {
                let reason = self.left.get(folder).cloned().unwrap_or(Reason::Edited);
                self.leave(path, reason);
            }
        }
        Ok(())
    }

    /// Keeps a folder that is to go, unless all that is in it goes too.
    fn empty_or_keep(&mut self, folder: &Path) -> Result<(), SnapshotError> {
        let mut stays = false;
        for name in self.cursor.children(folder)? {
            let child = folder.join(name);
            if self.steps.get(&child).is_some_and(|step| step.wanted.is_none()) {
                continue;
            }
            if self.steps.contains_key(&child) || self.left.contains_key(&child) || self.passed_over.contains(&child) {
                stays = true;
            } else if self.force {
                for path in self.cursor.tree(&child)? {
                    let current = self.current(&path, std::iter::empty())?;
                    self.steps.insert(path, Step { current, wanted: None });
                }
            } else {
                self.left.insert(child, Reason::Edited);
                stays = true;
            }
        }
        if !stays {
            return Ok(());
        }
        // What is in it has been named, so the folder need be only if a file was to take its place.
        if self.steps.get(folder).is_some_and(|step| step.wanted.is_some()) {
            self.leave(folder, Reason::Edited);
        } else {
            self.pass_over(folder);
        }
        Ok(())
    }

    /// Returns whether `folder` will be there. A forced undo brings back one that somebody has since removed.
    fn provide_folder(&mut self, folder: &Path) -> Result<bool, SnapshotError> {
        if let Some(step) = self.steps.get(folder) {
            return Ok(is_folder(&step.wanted));
        }
        let Some(parent) = folder.parent() else { return Ok(true) };
        let current = self.current(folder, std::iter::empty())?;
        if is_folder(&current) {
            return Ok(true);
        }
        if !self.force || self.left.contains_key(folder) || !self.provide_folder(parent)? {
            return Ok(false);
        }
        self.steps.insert(folder.to_owned(), Step { current, wanted: Some(Node::new_folder()) });
        Ok(true)
    }
}
