//! Works out what undoing a record would take, given all that has happened since.

use std::collections::{BTreeMap, HashMap, HashSet, hash_map};
use std::ffi::OsStr;
use std::ops::ControlFlow;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::claims::Claim;
use crate::git::{is_git_index, is_git_object};
use crate::mirror::{Entry, Listing, load_listing};
use crate::node::{is_folder, is_not_saved};
use crate::store::Durability;
use crate::{Change, Node, Record, SnapshotError, Store};

/// The steps that would undo a record, and the paths that a person should hear about first.
#[derive(Debug, Default)]
pub struct UndoPlan {
    /// Each step goes from what is at a path now to what will be. A folder comes just before what is in it.
    pub steps: Vec<Change>,
    /// The paths where a later edit would be overwritten.
    pub conflicts: Vec<PathBuf>,
    /// The paths among `conflicts` that an overlapping run may have changed.
    pub disputed: Vec<PathBuf>,
    /// The paths that an overlapping run named and this run did not. They are left as they are.
    pub others: Vec<PathBuf>,
    /// The paths that the run changed and that cannot be restored, because no snapshot held them.
    pub lost: Vec<PathBuf>,
}

impl UndoPlan {
    /// Removes the conflicts that an interrupted undo of the same record would have caused.
    ///
    /// Such an undo leaves paths that are cleared for what goes there, and folders that still lack their modes.
    fn ignore_half_done_steps(&mut self) {
        let mut half_done = HashSet::new();
        for step in &self.steps {
            let is_cleared = step.before.is_none();
            let lacks_mode = is_folder(&step.before) && is_folder(&step.after);
            if is_cleared || lacks_mode {
                half_done.insert(&step.path);
            }
        }
        self.conflicts.retain(|path| !half_done.contains(path));
    }
}

/// Reads and caches the listings of the mirror, which must have just been synced.
struct MirrorReader<'a> {
    store: &'a Store,
    listings: HashMap<PathBuf, Listing>,
}

impl<'a> MirrorReader<'a> {
    /// Makes a reader that also knows what is now at the `outside` paths, which have no mirror.
    fn new(store: &'a Store, outside: &[PathBuf]) -> Result<Self, SnapshotError> {
        let mut listings: HashMap<PathBuf, Listing> = HashMap::new();
        for (path, node) in store.survey(outside)? {
            if let Some(folder) = path.parent()
                && let Some(name) = path.file_name()
            {
                let listing = listings.entry(folder.to_owned()).or_default();
                listing.insert(name.as_bytes().to_vec(), Entry::unstamped(node));
            }
        }
        Ok(Self { store, listings })
    }

    fn listing(&mut self, folder: &Path) -> Result<&Listing, SnapshotError> {
        match self.listings.entry(folder.to_owned()) {
            hash_map::Entry::Occupied(cached) => Ok(cached.into_mut()),
            hash_map::Entry::Vacant(slot) => Ok(slot.insert(load_listing(&self.store.connection, folder)?)),
        }
    }

    fn node(&mut self, path: &Path) -> Result<Option<Node>, SnapshotError> {
        let roots = self.listing(Path::new(""))?;
        if let Some(root) = roots.get(path.as_os_str().as_bytes()) {
            return Ok(Some(root.node.clone()));
        }
        let folder = path.parent().unwrap_or(path);
        let name = path.file_name().unwrap_or_default();
        Ok(self.listing(folder)?.get(name.as_bytes()).map(|entry| entry.node.clone()))
    }
}

/// An undo plan while it is being built.
struct Planner<'a> {
    mirror: MirrorReader<'a>,
    root: &'a Path,
    steps: BTreeMap<PathBuf, Step>,
    conflicts: Vec<PathBuf>,
    lost: Vec<PathBuf>,
}

/// What is at a path now, and what the undo is to put there.
#[derive(Clone)]
struct Step {
    current: Option<Node>,
    wanted: Option<Node>,
}

impl Planner<'_> {
    /// Adds a step for each changed path that is not already as it was before the run.
    fn reverse(&mut self, changes: &[Change], git_has_changed: bool) -> Result<(), SnapshotError> {
        // Nothing is known of what was beneath a path that was not saved.
        let mut unsaved_path: Option<&Path> = None;
        for Change { path, before, after } in changes {
            if unsaved_path.is_some_and(|folder| path.starts_with(folder)) {
                continue;
            }
            if is_not_saved(before) {
                unsaved_path = Some(path);
                if !is_folder(after) {
                    self.lost.push(path.clone());
                }
                continue;
            }
            let current = self.mirror.node(path)?;
            if current == *before {
                continue;
            }
            // A later commit may need an object that this run added.
            if git_has_changed && before.is_none() && is_git_object(path) {
                continue;
            }
            let is_refreshed_index = !git_has_changed && is_git_index(path);
            if current != *after && !is_refreshed_index {
                self.conflicts.push(path.clone());
            }
            self.steps.insert(path.clone(), Step { current, wanted: before.clone() });
        }
        Ok(())
    }

    /// Adds the steps that the other steps depend on. Each one reverts something done later, so each is a conflict.
    ///
    /// What was put later into a folder that must go goes with it, and a folder that went later comes back.
    fn add_implied_steps(&mut self) -> Result<(), SnapshotError> {
        let mut pending: Vec<PathBuf> = self.steps.keys().cloned().collect();
        while let Some(path) = pending.pop() {
            let Some(step) = self.steps.get(&path).cloned() else { continue };
            let mut implied = Vec::new();
            if is_folder(&step.current) && !is_folder(&step.wanted) {
                for (name, entry) in self.mirror.listing(&path)? {
                    let removal = Step { current: Some(entry.node.clone()), wanted: None };
                    implied.push((path.join(OsStr::from_bytes(name)), removal));
                }
            }
            if step.wanted.is_some()
                && path != self.root
                && let Some(parent) = path.parent()
                && let Some(creation) = self.step_to_create(parent)?
            {
                implied.push((parent.to_owned(), creation));
            }
            for (path, step) in implied {
                if self.steps.contains_key(&path) {
                    continue;
                }
                self.steps.insert(path.clone(), step);
                self.conflicts.push(path.clone());
                pending.push(path);
            }
        }
        Ok(())
    }

    /// Returns the step that creates `folder`, or `None` if it exists or already has a step.
    fn step_to_create(&mut self, folder: &Path) -> Result<Option<Step>, SnapshotError> {
        if self.steps.contains_key(folder) {
            return Ok(None);
        }
        let current = self.mirror.node(folder)?;
        let exists = match current {
            Some(Node::Folder(_) | Node::Omitted) => true,
            Some(_) => false,
            // The mirror does not hold the folders outside the project.
            None => folder.is_dir(),
        };
        if exists {
            return Ok(None);
        }
        Ok(Some(Step { current, wanted: Some(Node::new_folder()) }))
    }

    fn finish(mut self) -> UndoPlan {
        self.conflicts.sort();
        let steps =
            self.steps.into_iter().map(|(path, step)| Change { path, before: step.current, after: step.wanted });
        UndoPlan { steps: steps.collect(), conflicts: self.conflicts, lost: self.lost, ..UndoPlan::default() }
    }
}

impl Store {
    /// Plans the undo of a closed record. The project is scanned first, so the plan is true of it as it is now.
    pub fn plan_undo(&self, record: &Record) -> Result<UndoPlan, SnapshotError> {
        if record.is_open {
            return Err(SnapshotError::Running(record.id.clone()));
        }
        let transaction = self.lock(Durability::Deferred)?;
        self.sync(&|_| ControlFlow::Continue(()))?;
        let git_has_changed = match &record.git_state {
            Some(state_at_close) => self.git_state()? != *state_at_close,
            None => false,
        };
        let contested = self.contested_paths(record)?;
        let mut own_changes = Vec::new();
        let mut others = Vec::new();
        for change in self.changes(record)? {
            if contested.get(&change.path) == Some(&Claim::OtherRun) {
                others.push(change.path);
            } else {
                own_changes.push(change);
            }
        }

        let mut plan = self.plan_reversal(&own_changes, &record.outside, git_has_changed)?;
        plan.others = others;
        if self.has_interrupted_undo(record)? {
            plan.ignore_half_done_steps();
        }
        for step in &plan.steps {
            // Any `git status` rewrites the index.
            if contested.contains_key(&step.path) && !is_git_index(&step.path) {
                plan.disputed.push(step.path.clone());
                plan.conflicts.push(step.path.clone());
            }
        }
        plan.conflicts.extend(self.merge_changes(&record.parts)?.changed_by_others);
        plan.conflicts.sort();
        plan.conflicts.dedup();
        transaction.commit()?;
        tracing::debug!(
            id = record.id,
            git_has_changed,
            steps = plan.steps.len(),
            conflicts = plan.conflicts.len(),
            lost = plan.lost.len(),
            "planned an undo"
        );
        Ok(plan)
    }

    /// Returns whether an undo of the record was started, although the record is not marked as undone.
    fn has_interrupted_undo(&self, record: &Record) -> Result<bool, SnapshotError> {
        let filter = "undoes = ?1 AND EXISTS (SELECT 1 FROM records WHERE id = ?1 AND NOT undone)";
        Ok(!self.records(filter, [&record.id])?.is_empty())
    }

    /// Plans the steps that revert `changes`, which must be sorted by path. The mirror must have just been synced.
    ///
    /// `outside` lists the paths outside the project that the changes may touch. `git_has_moved_on` says that a
    /// repository has changed since, in which case the git objects that the changes added are kept.
    pub fn plan_reversal(
        &self,
        changes: &[Change],
        outside: &[PathBuf],
        git_has_moved_on: bool,
    ) -> Result<UndoPlan, SnapshotError> {
        let mut planner = Planner {
            mirror: MirrorReader::new(self, outside)?,
            root: &self.root,
            steps: BTreeMap::new(),
            conflicts: Vec::new(),
            lost: Vec::new(),
        };
        planner.reverse(changes, git_has_moved_on)?;
        planner.add_implied_steps()?;
        Ok(planner.finish())
    }
}
