//! Keeps each git repository sound through an undo.
//!
//! Its refs, logs and index go back together or not at all. Somebody else's commits stay, and so do remote-tracking refs.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use aforge_inspect::{real_path, remotes_in};

use super::{Planner, Reason};
use crate::git::repository_of;
use crate::merging::MergedRow;
use crate::{Change, GitPart, Node, SnapshotError};

impl Planner<'_> {
    /// With `may_need_objects`, something other than the run may refer to the objects that it added.
    pub(super) fn keep_repositories_whole(
        &mut self,
        rows: &[&MergedRow],
        may_need_objects: bool,
    ) -> Result<(), SnapshotError> {
        let mut repositories: BTreeMap<&Path, Vec<(&Change, GitPart)>> = BTreeMap::new();
        for merged in rows {
            let change = &merged.row.change;
            if let Some(part) = GitPart::of(&change.path)
                && let Some(repository) = repository_of(&change.path)
            {
                repositories.entry(repository).or_default().push((change, part));
            }
        }
        for (repository, changes) in repositories {
            self.keep_whole(repository, &changes, may_need_objects)?;
        }
        self.keep_linked_trees(rows)
    }

    /// Leaves each work tree or submodule that the run made, if its history stays.
    ///
    /// Without its `.git` file, git would take what is left of it for a part of the repository around it.
    fn keep_linked_trees(&mut self, rows: &[&MergedRow]) -> Result<(), SnapshotError> {
        let changes = || rows.iter().map(|merged| &merged.row.change);
        let is_new_pointer = |change: &&Change| {
            change.path.ends_with(".git") && change.before.is_none() && change.after.as_ref().is_some_and(Node::is_file)
        };
        for pointer in changes().filter(is_new_pointer) {
            let text = self.text_of(&pointer.after)?;
            let (Some(tree), Some(target)) = (pointer.path.parent(), text.trim().strip_prefix("gitdir: ")) else {
                continue;
            };
            let target = real_path(&tree.join(target));
            if repository_of(&target).and_then(|repository| self.left.get(repository)) != Some(&Reason::History) {
                continue;
            }
            for change in changes().filter(|change| change.path.starts_with(tree)) {
                self.pass_over(&change.path);
            }
            self.left.insert(tree.to_owned(), Reason::LinkedTree);
        }
        Ok(())
    }

    fn keep_whole(
        &mut self,
        repository: &Path,
        changes: &[(&Change, GitPart)],
        may_need_objects: bool,
    ) -> Result<(), SnapshotError> {
        let made = new_repositories(changes);
        let is_new = |change: &Change| made.iter().any(|folder| change.path.starts_with(folder));
        self.follow_packed_refs(repository, changes)?;
        let obstacle = self.obstacle(repository, changes, may_need_objects)?;
        if let Some(reason) = &obstacle {
            for (change, part) in changes {
                let is_restored_object = *part == GitPart::Object && change.before.is_some();
                if is_new(change) || !(is_restored_object || *part == GitPart::Settings) {
                    self.pass_over(&change.path);
                }
            }
            self.steps.remove(&repository.join("packed-refs"));
            self.left.insert(repository.to_owned(), reason.clone());
        }
        let removed_remotes = self.folders_of_removed_remotes(repository)?;
        let goes_whole =
            |change: &Change| is_new(change) || removed_remotes.iter().any(|it| change.path.starts_with(it));
        let changes: Vec<&(&Change, GitPart)> = changes.iter().filter(|(change, _)| !goes_whole(change)).collect();

        let mut keeps_refs = false;
        for (change, part) in &changes {
            // An editor's own fetch rewrites `FETCH_HEAD`, and a later clean-up repacks objects. Neither is a conflict.
            if matches!(part, GitPart::Other | GitPart::Object)
                && self.left.get(&change.path) == Some(&Reason::Edited)
                && change.path != repository
            {
                self.pass_over(&change.path);
            }
            if *part == GitPart::RemoteRef && (change.after.is_some() || self.edited.contains(&change.path)) {
                keeps_refs |= !change.is_only_folder();
                self.pass_over(&change.path);
            }
        }
        if !made.contains(&repository) {
            keeps_refs |= self.keep_packed_remote_refs(repository)?;
        }
        self.keeps_remote_refs |= keeps_refs;
        if may_need_objects || keeps_refs || obstacle.is_some() {
            for (change, part) in changes {
                if *part == GitPart::Object && change.before.is_none() {
                    self.pass_over(&change.path);
                }
            }
        }
        Ok(())
    }

    /// Returns the reason why the repository's refs and index cannot go back, if there is one.
    fn obstacle(
        &mut self,
        repository: &Path,
        changes: &[(&Change, GitPart)],
        has_moved_on: bool,
    ) -> Result<Option<Reason>, SnapshotError> {
        let is_history = |(change, part): &(&Change, GitPart)| *part == GitPart::History && !change.is_only_folder();
        if changes.iter().filter(|entry| is_history(entry)).any(|(change, _)| self.edited.contains(&change.path)) {
            return Ok(Some(Reason::History));
        }
        if let Some(folder) = self.unrecorded_work_tree(changes)? {
            return Ok(Some(Reason::WorkTree(folder)));
        }
        // Somebody has switched to a branch that the run made.
        let head = repository.join("HEAD");
        if has_moved_on && !self.steps.contains_key(&head) {
            let text = String::from_utf8_lossy(&self.read(&head)?.unwrap_or_default()).into_owned();
            let branch = text.trim().strip_prefix("ref: ").map(|name| repository.join(name));
            if branch.and_then(|branch| self.steps.get(&branch)).is_some_and(|step| step.wanted.is_none()) {
                return Ok(Some(Reason::History));
            }
        }
        let decisive = changes.iter().filter(|entry| is_history(entry) || entry.1 == GitPart::Index);
        Ok(decisive.filter_map(|(change, _)| self.left.get(&change.path)).min().cloned())
    }

    /// Returns a work tree that would be left without its repository, since the run made it where nothing is recorded.
    fn unrecorded_work_tree(&mut self, changes: &[(&Change, GitPart)]) -> Result<Option<PathBuf>, SnapshotError> {
        for (change, _) in changes {
            if change.before.is_none() && change.path.ends_with("gitdir") && self.steps.contains_key(&change.path) {
                let pointer = PathBuf::from(self.text_of(&change.after)?.trim());
                let is_recorded = self.steps.contains_key(&pointer) || self.left.contains_key(&pointer);
                if !is_recorded && pointer.is_absolute() && pointer.is_file() {
                    return Ok(pointer.parent().map(Path::to_owned));
                }
            }
        }
        Ok(None)
    }

    /// Returns the folders of the refs and logs of each remote that the undo takes out of the config.
    fn folders_of_removed_remotes(&mut self, repository: &Path) -> Result<Vec<PathBuf>, SnapshotError> {
        let config = repository.join("config");
        let Some(step) = self.steps.get(&config).cloned() else { return Ok(Vec::new()) };
        let restored = remotes_in(self.text_of(&step.wanted)?.as_bytes());
        let mut folders = Vec::new();
        for (name, _) in remotes_in(&self.read(&config)?.unwrap_or_default()) {
            if restored.iter().all(|(other, _)| *other != name) {
                folders.extend(["refs/remotes", "logs/refs/remotes"].map(|parent| repository.join(parent).join(&name)));
            }
        }
        Ok(folders)
    }
}

/// Returns the repositories that the run made, which go whole. A submodule's is inside the project's own.
fn new_repositories<'a>(changes: &[(&'a Change, GitPart)]) -> Vec<&'a Path> {
    let created: HashSet<&Path> =
        changes.iter().filter(|(change, _)| change.before.is_none()).map(|(change, _)| change.path.as_path()).collect();
    let is_repository = |folder: &&Path| created.contains(folder) && created.contains(folder.join("objects").as_path());
    created
        .iter()
        .filter(|path| path.ends_with("HEAD"))
        .filter_map(|head| head.parent())
        .filter(is_repository)
        .collect()
}
