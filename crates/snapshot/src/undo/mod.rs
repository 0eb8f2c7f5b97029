//! Works out what undoing a record would take, given all that has happened since.
//!
//! Each path is first judged by itself. Then the paths that only make sense together are made to go or stay together:
//! the files of a repository, those of a database, both ends of a move, and a folder with what is in it.

mod databases;
mod folders;
mod refs;
mod repositories;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::Read;
use std::path::{Path, PathBuf};

use aforge_inspect::{MAX_SAVED_FILE_BYTES, stage_the_same};
use rustix::fs::OFlags;

pub(crate) use self::databases::database_of_log;
pub use self::databases::{Process, main_file};
use crate::content::ContentWriter;
use crate::disk::FolderCursor;
use crate::git::MAX_INDEX_BYTES;
use crate::merging::MergedRow;
use crate::mirror::{MirrorCache, Stamp};
use crate::node::{Identity, are_alike, are_same, identity_of, is_folder, is_not_saved};
use crate::rows::{Author, Row};
use crate::{Change, GitPart, Node, Record, SnapshotError, Store};

/// Says how much of a record to undo.
#[derive(Clone, Copy, Default)]
pub struct Selection<'a> {
    /// Only the changes at or beneath these paths are taken back. With none, all are.
    pub paths: &'a [PathBuf],
    /// Whether a path is put back even if somebody else has changed it, or may have.
    pub force: bool,
}

/// The steps that would undo a record, and what they would leave.
#[derive(Debug, Default)]
pub struct UndoPlan {
    /// Each step goes from what is at a path now to what will be. A folder comes just before what is in it.
    pub steps: Vec<Change>,
    /// The paths that are not put back, sorted.
    pub left: Vec<Left>,
    /// Whether the run moved remote-tracking refs. Those stay, since the remote is as they say.
    pub keeps_remote_refs: bool,
    /// Whether the record has changes that the selection leaves out.
    pub is_partial: bool,
    /// These files stay where the run moved them, and a step needs a copy of each.
    pub(crate) copied: Vec<PathBuf>,
}

/// A path that an undo leaves as it is. For a database on a server, `path` holds its name in words.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Left {
    pub path: PathBuf,
    pub reason: Reason,
}

/// Says why a path is left as it is.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reason {
    /// Somebody else has changed it too.
    Edited,
    /// The run could not be watched, so the change may be somebody else's.
    Unsure,
    /// This process has it open as a database.
    InUse(Process),
    /// It is a repository that has this work tree, which the run made where nothing is recorded.
    WorkTree(PathBuf),
    /// It is a repository to which somebody has since committed, or whose refs they have moved.
    History,
    /// It is a work tree or a submodule that the run made, in a repository whose history stays.
    LinkedTree,
    /// What it held was not saved, or has been dropped to make room.
    NotSaved,
    /// It was a cache or large build output, which is not saved.
    Regenerable,
    /// A store of format 3 put the change down to an overlapping run.
    OtherRun,
    /// It is a database that somebody else may have written while the run, or between the runs, did.
    SharedDatabase,
    /// It is a database that could not be restored for this reason, and is as it was before the undo.
    NotRestored(String),
}

impl Reason {
    /// Returns whether forcing the undo would put the path back.
    pub fn yields_to_force(&self) -> bool {
        matches!(self, Self::Edited | Self::Unsure | Self::SharedDatabase)
    }

    /// Returns whether a later undo could still put the path back.
    pub fn is_passing(&self) -> bool {
        self.yields_to_force() || matches!(self, Self::InUse(_) | Self::WorkTree(_) | Self::NotRestored(_))
    }

    /// Returns whether an undo that leaves such a path has fallen short.
    pub fn is_failure(&self) -> bool {
        !matches!(self, Self::Regenerable | Self::OtherRun)
    }
}

impl std::fmt::Display for Reason {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Edited => "somebody else has changed that too",
            Self::Unsure => "the run's writes could not all be watched, so that may be somebody else's change",
            Self::InUse(Process { id, name }) => {
                return write!(f, "{name} (process {id}) has that database open; stop it, and undo again");
            }
            Self::WorkTree(folder) => {
                return write!(f, "the run made a work tree elsewhere; run `git worktree remove {}`, and undo again", folder.display());
            }
            Self::History => "somebody has since committed or moved a ref there, so its history stays; `git revert` takes a commit back",
            Self::LinkedTree => "a work tree or a submodule stays with its history; `git worktree remove` or `git rm` removes one",
            Self::NotSaved => "what was there was not saved, or has been dropped to make room",
            Self::Regenerable => "a large cache or build folder is not saved; build it again",
            Self::OtherRun => "another run changed that at the same time",
            Self::SharedDatabase => "some of the change to that database may be somebody else's",
            Self::NotRestored(cause) => return write!(f, "{cause}; once that is mended, undo again"),
        })
    }
}

/// What is at a path now, and what the undo is to put there.
#[derive(Clone)]
struct Step {
    current: Option<Node>,
    wanted: Option<Node>,
}

/// An undo plan while it is being built.
struct Planner<'a> {
    store: &'a Store,
    force: bool,
    cursor: FolderCursor,
    mirror: MirrorCache,
    steps: BTreeMap<PathBuf, Step>,
    left: BTreeMap<PathBuf, Reason>,
    /// These paths stay too, but nobody need be told.
    passed_over: HashSet<PathBuf>,
    /// Somebody else has changed these paths, whether or not the undo is forced.
    edited: HashSet<PathBuf>,
    /// An earlier undo of the same record left this at each of these paths, perhaps half done.
    left_by_undo: HashMap<PathBuf, Option<Node>>,
    keeps_remote_refs: bool,
    copied: Vec<PathBuf>,
}

impl Store {
    /// Plans the undo of a closed record. The plan is true of the files as they are now.
    pub fn plan_undo(&self, record: &Record, selection: Selection<'_>) -> Result<UndoPlan, SnapshotError> {
        if record.is_open {
            return Err(SnapshotError::Running(record.id.clone()));
        }
        let mut all = if record.parts.is_empty() {
            self.rows(record)?.into_iter().map(|row| MergedRow { row, has_gap: false }).collect()
        } else {
            self.merge_rows(&record.parts)?
        };
        let git_has_moved_on =
            self.git_has_moved_on(record, &all.iter().map(|merged| &merged.row).collect::<Vec<_>>())?;

        let mut planner = Planner::new(self, selection.force);
        for undo in self.records("undoes = ?1 AND NOT undone", [&record.id])? {
            planner.left_by_undo.extend(self.changes(&undo)?.into_iter().map(|change| (change.path, change.after)));
        }
        planner.spell_out_omitted(&mut all, record.closed)?;
        let selected = select(&all, selection.paths)?;
        let is_partial = selected.len() < all.len();
        let in_git = |merged: &&MergedRow| merged.row.change.is_in_git();
        let splits_repository = selected.iter().copied().filter(in_git).count() < all.iter().filter(in_git).count();
        planner.judge_each(&selected)?;
        planner.keep_repositories_whole(&selected, git_has_moved_on || splits_repository)?;
        planner.leave_databases_in_use();
        // One transaction serves all these look-ups, each of which would otherwise lock the database for itself.
        let reading = self.connection.unchecked_transaction()?;
        planner.settle(&all)?;
        reading.commit()?;
        let plan = UndoPlan { is_partial, ..planner.finish() };
        tracing::debug!(
            id = record.id,
            git_has_moved_on,
            steps = plan.steps.len(),
            left = plan.left.len(),
            "planned an undo"
        );
        Ok(plan)
    }

    /// Plans the steps that revert `changes` whatever has happened since. They must be sorted by path.
    pub fn plan_reversal(&self, changes: &[Change]) -> Result<UndoPlan, SnapshotError> {
        let mut rows: Vec<MergedRow> =
            changes.iter().map(|change| MergedRow { row: Row::own(change.clone()), has_gap: false }).collect();
        let mut planner = Planner::new(self, true);
        planner.spell_out_omitted(&mut rows, None)?;
        planner.judge_each(&rows.iter().collect::<Vec<_>>())?;
        planner.settle(&rows)?;
        Ok(planner.finish())
    }
}

/// Returns the rows at or beneath `paths`, with those of the deleted folders on the way to them.
///
/// A file that the run moved to one of the paths goes back to where it came from, so that row is among them too.
fn select<'a>(all: &'a [MergedRow], paths: &[PathBuf]) -> Result<Vec<&'a MergedRow>, SnapshotError> {
    if paths.is_empty() {
        return Ok(all.iter().collect());
    }
    let changes = || all.iter().map(|merged| &merged.row.change);
    for path in paths {
        if !changes().any(|change| change.path.starts_with(path)) {
            return Err(SnapshotError::NotChanged(path.clone()));
        }
    }
    let is_named = |change: &Change| paths.iter().any(|path| change.path.starts_with(path));
    let arrived: HashSet<Identity> =
        changes().filter(|change| is_named(change)).filter_map(|change| identity_of(&change.after)).collect();
    let is_wanted = |change: &Change| {
        let was_moved = change.after.is_none() && identity_of(&change.before).is_some_and(|it| arrived.contains(&it));
        was_moved || is_named(change)
    };
    let on_the_way: HashSet<&Path> =
        changes().filter(|change| is_wanted(change)).flat_map(|change| change.path.ancestors().skip(1)).collect();
    let is_needed_folder = |change: &Change| {
        is_folder(&change.before) && !is_folder(&change.after) && on_the_way.contains(change.path.as_path())
    };
    Ok(all.iter().filter(|merged| is_wanted(&merged.row.change) || is_needed_folder(&merged.row.change)).collect())
}

impl<'a> Planner<'a> {
    fn new(store: &'a Store, force: bool) -> Self {
        Self {
            store,
            force,
            cursor: FolderCursor::default(),
            mirror: MirrorCache::default(),
            steps: BTreeMap::new(),
            left: BTreeMap::new(),
            passed_over: HashSet::new(),
            edited: HashSet::new(),
            left_by_undo: HashMap::new(),
            keeps_remote_refs: false,
            copied: Vec::new(),
        }
    }

    fn judge_each(&mut self, rows: &[&MergedRow]) -> Result<(), SnapshotError> {
        // Nothing is known of what was beneath a path that was not saved.
        let mut unsaved_path: Option<&Path> = None;
        for merged in rows {
            let Change { path, before, after } = &merged.row.change;
            if unsaved_path.is_some_and(|folder| path.starts_with(folder)) {
                continue;
            }
            if !is_not_saved(before) {
                self.judge(merged)?;
                continue;
            }
            unsaved_path = Some(path);
            if !is_folder(after) {
                let reason = if *before == Some(Node::Omitted) { Reason::Regenerable } else { Reason::NotSaved };
                self.left.insert(path.clone(), reason);
            }
        }
        Ok(())
    }

    /// Gives one path a step, or a reason to be left, unless it is already as it was before the run.
    fn judge(&mut self, merged: &MergedRow) -> Result<(), SnapshotError> {
        let Row { change: Change { path, before, after }, author, displaced, .. } = &merged.row;
        if *author == Author::OtherRun {
            self.left.insert(path.clone(), Reason::OtherRun);
            return Ok(());
        }
        let current = self.current(path, merged.row.nodes())?;
        let is_as_left = are_alike(&current, after);
        if are_same(&current, before) || (!is_as_left && are_alike(&current, before)) {
            return Ok(());
        }
        let is_half_undone = self.left_by_undo.get(path).is_some_and(|left| are_alike(&current, left));
        let mut is_edited = merged.has_gap || !(is_as_left || is_half_undone);
        let mut displaced = displaced.as_ref();
        if GitPart::of(path) == Some(GitPart::Index) && (is_edited || displaced.is_some() || *author == Author::Unsure)
        {
            if self.store.is_same_index(displaced.unwrap_or(before), after)? {
                self.passed_over.insert(path.clone());
                return Ok(());
            }
            is_edited = merged.has_gap || (is_edited && !self.is_refreshed_index(path, after)?);
            is_edited |= displaced.take().is_some();
        }
        if is_edited || displaced.is_some() {
            self.edited.insert(path.clone());
        }

        let mut wanted = before;
        if !self.force {
            if is_edited || *author == Author::Unsure {
                self.left.insert(path.clone(), if is_edited { Reason::Edited } else { Reason::Unsure });
                return Ok(());
            }
            // The run's writes since somebody else's edit can be taken back, and those before it cannot.
            if let Some(theirs) = displaced {
                self.left.insert(path.clone(), Reason::Edited);
                wanted = theirs;
            }
        }
        if !are_same(&current, wanted) {
            self.steps.insert(path.clone(), Step { current, wanted: wanted.clone() });
        }
        Ok(())
    }

    /// Returns what is at `path` now. A file is hashed if it could be the same as one of the `known` nodes.
    fn current<'n>(
        &mut self,
        path: &Path,
        mut known: impl Iterator<Item = &'n Node>,
    ) -> Result<Option<Node>, SnapshotError> {
        let Some(found) = self.cursor.find(path)? else { return Ok(None) };
        let mut node = found.node();
        let Node::ObservedFile(file) = &mut node else { return Ok(Some(node)) };
        if !known.any(|node| node.content().is_some_and(|(_, size)| size == file.size)) {
            return Ok(Some(node));
        }
        let mirrored = self.mirror.entry(&self.store.connection, path)?;
        if let Some(entry) = mirrored.filter(|entry| entry.stamp == Some(Stamp::of_statx(&found.status))) {
            file.content = entry.node.content().map(|(hash, _)| hash);
        } else if let Ok(opened) = found.open(OFlags::empty()) {
            let hashed =
                ContentWriter::hashing_only(&self.store.connection).save((&opened.file).take(MAX_SAVED_FILE_BYTES))?;
            file.content = hashed.map(|hashed| hashed.hash);
        }
        Ok(Some(node))
    }

    /// Returns the bytes of the regular file at `path`, if it is no larger than an index can be.
    fn read(&mut self, path: &Path) -> Result<Option<Vec<u8>>, SnapshotError> {
        let Some(found) = self.cursor.find(path)? else { return Ok(None) };
        let Ok(opened) = found.open(OFlags::empty()) else { return Ok(None) };
        let mut bytes = Vec::new();
        Ok((&opened.file).take(MAX_INDEX_BYTES).read_to_end(&mut bytes).ok().map(|_| bytes))
    }

    fn is_refreshed_index(&mut self, path: &Path, left_by_run: &Option<Node>) -> Result<bool, SnapshotError> {
        let Some(left_by_run) = left_by_run else { return Ok(false) };
        match (self.read(path)?, self.store.contents(left_by_run, MAX_INDEX_BYTES)?) {
            (Some(now), Some(then)) => Ok(stage_the_same(&now, &then)),
            _ => Ok(false),
        }
    }

    /// Drops the steps that cannot be taken. A file that then has no folder to go back to must stay where it was moved.
    fn settle(&mut self, rows: &[MergedRow]) -> Result<(), SnapshotError> {
        loop {
            self.copied.clear();
            self.find_contents(rows)?;
            let left_before = self.left.len();
            self.fit_folders()?;
            if self.left.len() <= left_before {
                return Ok(());
            }
        }
    }

    /// Leaves each path whose earlier bytes are nowhere, and keeps both ends of a move together.
    fn find_contents(&mut self, rows: &[MergedRow]) -> Result<(), SnapshotError> {
        let changes = || rows.iter().map(|merged| &merged.row.change);
        let moved_to: HashMap<Identity, &Change> =
            changes().filter_map(|change| Some((identity_of(&change.after)?, change))).collect();
        for change in changes() {
            let destination = identity_of(&change.before).and_then(|identity| moved_to.get(&identity)).copied();
            let destination = destination.filter(|destination| destination.path != change.path);
            let Some(step) = self.steps.get(&change.path).cloned() else {
                // The file cannot go back, so it must not vanish from where the run put it.
                if let Some(destination) = destination
                    && let Some(reason) = self.left.get(&change.path).cloned()
                    && self.steps.contains_key(&destination.path)
                {
                    self.leave(&destination.path, reason);
                }
                continue;
            };
            let Some(wanted) = &step.wanted else { continue };
            let is_in_place = identity_of(&step.current).is_some()
                && identity_of(&step.current) == identity_of(&step.wanted)
                && step.current.as_ref().is_some_and(|current| current.has_bytes_of(wanted));
            if is_in_place || self.store.holds(wanted)? {
                continue;
            }
            let Some(destination) = destination else {
                self.leave(&change.path, Reason::NotSaved);
                continue;
            };
            let there = self.current(&destination.path, std::iter::empty())?;
            let is_there = identity_of(&there) == identity_of(&step.wanted);
            if is_there && self.steps.contains_key(&destination.path) {
                continue;
            }
            if there.as_ref().is_some_and(|there| there.has_bytes_of(wanted)) {
                // A file that was restored by a copy is another inode, so the step must ask for that one.
                if let (Some(Node::ObservedFile(there)), Some(Step { wanted: Some(Node::ObservedFile(wanted)), .. })) =
                    (&there, self.steps.get_mut(&change.path))
                {
                    wanted.identity = there.identity;
                }
                if !self.steps.contains_key(&destination.path) {
                    self.copied.push(destination.path.clone());
                }
                continue;
            }
            let reason = self.left.get(&destination.path).cloned().unwrap_or(Reason::NotSaved);
            self.leave(&change.path, reason);
        }
        Ok(())
    }

    fn leave(&mut self, path: &Path, reason: Reason) {
        self.steps.remove(path);
        self.left.insert(path.to_owned(), reason);
    }

    fn pass_over(&mut self, path: &Path) {
        self.steps.remove(path);
        self.left.remove(path);
        self.passed_over.insert(path.to_owned());
    }

    fn finish(self) -> UndoPlan {
        let steps =
            self.steps.into_iter().map(|(path, step)| Change { path, before: step.current, after: step.wanted });
        UndoPlan {
            steps: steps.collect(),
            left: self.left.into_iter().map(|(path, reason)| Left { path, reason }).collect(),
            keeps_remote_refs: self.keeps_remote_refs,
            is_partial: false,
            copied: self.copied,
        }
    }
}
