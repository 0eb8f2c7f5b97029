//! Works out what undoing a record would take, given all that has happened since.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::OsStr;
use std::ops::ControlFlow;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::claims::Claim;
use crate::git::is_git_object;
use crate::scan::{Entry, Listing, listing};
use crate::{Change, Node, Record, SnapshotError, Store};

#[derive(Debug, Default)]
pub struct UndoPlan {
    /// Each goes from what is there now to what will be. A folder comes just before what is in it.
    pub steps: Vec<Change>,
    /// Paths where a later edit would be overwritten.
    pub conflicts: Vec<PathBuf>,
    /// Those of the conflicts that another run, under way at the same time, may have changed.
    pub disputed: Vec<PathBuf>,
    /// Paths that such a run named and this one did not. They are left as they are.
    pub others: Vec<PathBuf>,
    /// Paths that the run changed and no snapshot held.
    pub lost: Vec<PathBuf>,
}

impl UndoPlan {
    /// An undo that was cut short leaves paths cleared for what goes there, and folders that still lack their modes.
    fn excuse_half_done_steps(&mut self) {
        let is_half_done = |step: &&Change| match (&step.before, &step.after) {
            (Some(now), Some(wanted)) => now.is_folder() && wanted.is_folder(),
            (now, _) => now.is_none(),
        };
        let half_done: HashSet<&PathBuf> = self.steps.iter().filter(is_half_done).map(|step| &step.path).collect();
        self.conflicts.retain(|path| !half_done.contains(path));
    }
}

/// Reads the mirror, which must have just been synced.
struct Mirror<'a> {
    store: &'a Store,
    listings: HashMap<PathBuf, Listing>,
}

impl Mirror<'_> {
    fn listing(&mut self, folder: &Path) -> Result<&Listing, SnapshotError> {
        Ok(match self.listings.entry(folder.to_owned()) {
            std::collections::hash_map::Entry::Occupied(known) => known.into_mut(),
            std::collections::hash_map::Entry::Vacant(new) => new.insert(listing(&self.store.connection, folder)?),
        })
    }

    fn node(&mut self, path: &Path) -> Result<Option<Node>, SnapshotError> {
        for (folder, name) in [(Some(Path::new("")), Some(path.as_os_str())), (path.parent(), path.file_name())] {
            if let Some(entry) = self.listing(folder.unwrap_or(path))?.get(name.unwrap_or_default().as_bytes()) {
                return Ok(Some(entry.node.clone()));
            }
        }
        Ok(None)
    }
}

impl Store {
    /// Looks at the project first, so the plan is true of it as it is now.
    pub fn plan_undo(&self, record: &Record) -> Result<UndoPlan, SnapshotError> {
        if record.is_open {
            return Err(SnapshotError::Running(record.id.clone()));
        }
        let transaction = self.lock(false)?;
        self.sync(&|_| ControlFlow::Continue(()))?;
        let git_has_moved_on =
            record.git_state.as_ref().map(|then| self.git_state().map(|now| now != *then)).transpose()?;
        let claims = self.contested(record)?;
        let (others, own): (Vec<_>, Vec<_>) =
            self.changes(record)?.into_iter().partition(|change| claims.get(&change.path) == Some(&Claim::Anothers));
        let mut plan = self.plan_reversal(&own, &record.outside, git_has_moved_on == Some(true))?;
        if !self
            .records("undoes = ?1 AND EXISTS (SELECT 1 FROM records WHERE id = ?1 AND NOT undone)", [&record.id])?
            .is_empty()
        {
            plan.excuse_half_done_steps();
        }
        // Any `git status` rewrites the index.
        let steps = plan.steps.iter().filter(|step| !(step.is_in_git() && step.path.ends_with("index")));
        plan.disputed = steps.map(|step| step.path.clone()).filter(|path| claims.contains_key(path)).collect();
        plan.others = others.into_iter().map(|change| change.path).collect();
        plan.conflicts.extend(plan.disputed.iter().cloned());
        plan.conflicts.extend(self.joined_changes(&record.parts)?.1);
        plan.conflicts.sort();
        plan.conflicts.dedup();
        transaction.commit()?;
        Ok(plan)
    }

    pub fn plan_reversal(
        &self,
        changes: &[Change],
        outside: &[PathBuf],
        git_has_moved_on: bool,
    ) -> Result<UndoPlan, SnapshotError> {
        let (mut mirror, mut plan) = (Mirror { store: self, listings: HashMap::new() }, UndoPlan::default());
        for (path, node) in self.survey(outside)? {
            if let Some((folder, name)) = path.parent().zip(path.file_name()) {
                mirror.listings.entry(folder.to_owned()).or_default().insert(name.as_bytes().to_vec(), Entry::of(node));
            }
        }
        let mut steps: BTreeMap<PathBuf, (Option<Node>, Option<Node>)> = BTreeMap::new();
        let mut unknown_before: Option<&Path> = None;
        for Change { path, before, after } in changes {
            if unknown_before.is_some_and(|folder| path.starts_with(folder)) {
                continue;
            }
            if before.as_ref().is_some_and(|before| !before.is_saved()) {
                unknown_before = Some(path);
                plan.lost.extend((!after.as_ref().is_some_and(Node::is_folder)).then(|| path.clone()));
                continue;
            }
            // A later commit may need an object that this run added.
            let is_needed = git_has_moved_on && before.is_none() && is_git_object(path);
            let now = mirror.node(path)?;
            if now == *before || is_needed {
                continue;
            }
            let is_refreshed_index = !git_has_moved_on && super::node::is_in_git(path) && path.ends_with("index");
            if now != *after && !is_refreshed_index {
                plan.conflicts.push(path.clone());
            }
            steps.insert(path.clone(), (now, before.clone()));
        }

        // What was put later into a folder that must go goes with it, and a folder that went later comes back.
        let mut waiting: Vec<PathBuf> = steps.keys().cloned().collect();
        while let Some(path) = waiting.pop() {
            let is_folder = |node: &Option<Node>| node.as_ref().is_some_and(Node::is_folder);
            let Some((now, wanted)) = steps.get(&path).cloned() else { continue };
            let mut more = Vec::new();
            if is_folder(&now) && !is_folder(&wanted) {
                more.extend(
                    mirror
                        .listing(&path)?
                        .iter()
                        .map(|(name, entry)| (path.join(OsStr::from_bytes(name)), (Some(entry.node.clone()), None))),
                );
            }
            if let Some(folder) = path.parent().filter(|_| {
                wanted.is_some() && path != self.root && !steps.contains_key(path.parent().unwrap_or(&path))
            }) {
                let there = mirror.node(folder)?;
                if !is_folder(&there) && there != Some(Node::Omitted) && (there.is_some() || !folder.is_dir()) {
                    more.push((folder.to_owned(), (there, Some(Node::new_folder()))));
                }
            }
            for (path, step) in more {
                if !steps.contains_key(&path) {
                    steps.insert(path.clone(), step);
                    plan.conflicts.push(path.clone());
                    waiting.push(path);
                }
            }
        }
        plan.conflicts.sort();
        plan.steps = steps.into_iter().map(|(path, (before, after))| Change { path, before, after }).collect();
        Ok(plan)
    }
}
