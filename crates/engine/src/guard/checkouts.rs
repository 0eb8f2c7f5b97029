//! Tells the guarded files that git has checked out from a trusted commit from those that a run has planted.
//!
//! A run can forge any ref, or check out a stranger's pull request. So a commit is trusted only if a ref that no run
//! wrote leads to it, or a branch does on a remote that was set up before the session, and no run made or pushed it.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use aforge_core::is_object_id;
use aforge_core::{Decision, EffectKind, Operation, shell_quote};
use aforge_inspect::{Project, addresses_in, real_path, remotes_in};
use aforge_sandbox::Streams;
use aforge_snapshot::{Change, GitPart, Node, RecordedChanges, Recorder, SnapshotError, Store, are_alike};

use super::commits::{Blob, Objects};
use crate::{Engine, EngineError, Principal, ProjectContext, Reply, Request, RunOptions, read_text_up_to};

const MAX_FILE_BYTES: u64 = 16 << 20;
const MAX_REMOTES: usize = 4;
const REMOTE_TIMEOUT: Duration = Duration::from_secs(20);
/// While a merge, a rebase or a cherry-pick waits, the work tree has files from these commits too.
const HEADS: [&str; 4] = ["HEAD", "MERGE_HEAD", "REBASE_HEAD", "CHERRY_PICK_HEAD"];

/// What the session's runs have done to a project's repository.
pub(crate) struct Checkouts<'a> {
    engine: &'a Engine,
    context: &'a ProjectContext,
    store: &'a Store,
    root: &'a Path,
    /// This folder holds the work tree's `HEAD`.
    own: &'a Path,
    /// This folder holds the refs and the objects.
    common: &'a Path,
    /// These are all the runs since the session began. The one that is being checked comes last.
    runs: Vec<RecordedChanges>,
}

/// A folder into which git checks files out.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct WorkTree {
    root: PathBuf,
    /// This folder holds its `HEAD`.
    own: PathBuf,
}

impl<'a> Checkouts<'a> {
    /// Gathers the session's changes. Returns `None` if the project has no repository.
    pub(crate) fn of(
        engine: &'a Engine,
        context: &'a ProjectContext,
        recorder: &'a Recorder,
    ) -> Result<Option<Self>, SnapshotError> {
        let Some(Project { root, git: Some(git), .. }) = recorder.project() else { return Ok(None) };
        let store = recorder.store();
        let mut runs = store.changes_since_session_began(recorder.record())?;
        runs.push(RecordedChanges { id: recorder.record().id.clone(), changes: recorder.changes() });
        Ok(Some(Self { engine, context, store, root, own: &git.own, common: &git.common, runs }))
    }

    /// Remembers the commits that are on the remotes now. Call this before a run that both fetches and pushes, since
    /// afterwards what it fetched could not be told from what it made.
    pub(crate) fn note_remotes(&self) -> Result<(), SnapshotError> {
        let made = self.made_by_runs();
        for tip in self.remote_tips() {
            if !made.contains(&tip) {
                self.store.trust_commit(&tip)?;
            }
        }
        Ok(())
    }

    /// Returns the addresses of the repository's remotes and submodules, as they were before the session. A submodule that
    /// has not been set up is only a colleague's word, so it counts only for a command that does not push.
    pub(crate) fn pinned_addresses(&self, pushes: bool) -> Vec<String> {
        let files = [self.common.join("config")].into_iter().chain((!pushes).then(|| self.root.join(".gitmodules")));
        files
            .filter_map(|file| self.text_before(&self.runs, &file))
            .flat_map(|text| addresses_in(text.as_bytes()))
            .collect()
    }

    /// Returns those of the `violations` that need not be put back. Each is a file that git checked out from a trusted
    /// commit or that is as an earlier run found it, or a folder that holds such a file.
    pub(crate) fn excusable(&self, violations: &[Change]) -> Result<Vec<Change>, SnapshotError> {
        let files = violations.iter().filter(|change| !change.is_only_folder() && !change.is_in_git());
        let (mut excused, others): (Vec<&Change>, Vec<&Change>) =
            files.partition(|change| self.was_there_earlier(change));
        let mut by_tree: BTreeMap<WorkTree, Vec<&Change>> = BTreeMap::new();
        for change in others {
            by_tree.entry(self.work_tree_of(&change.path)).or_default().push(change);
        }
        for (tree, changes) in by_tree {
            match self.checked_out(&tree, changes) {
                Ok(checked_out) => excused.extend(checked_out),
                Err(error) => tracing::debug!(%error, "could not tell whether git checked the files out"),
            }
        }
        let is_excused = |change: &&Change| {
            excused.iter().any(|file| {
                file.path == change.path || (change.is_only_folder() && file.path.starts_with(&change.path))
            })
        };
        Ok(violations.iter().filter(is_excused).cloned().collect())
    }

    /// This is how `git stash pop` brings back the person's own edit, which some earlier run found on disk.
    fn was_there_earlier(&self, change: &Change) -> bool {
        let earlier = self.runs.split_last().map_or(&[][..], |(_, earlier)| earlier);
        let found_it = |run: &&RecordedChanges| {
            run.changes.iter().any(|other| other.path == change.path && are_alike(&other.before, &change.after))
        };
        let finders: Vec<&RecordedChanges> = earlier.iter().filter(found_it).collect();
        // What the guard put back was not the person's.
        change.after.is_some() && finders.first().is_some_and(|first| !first.id.contains("-guard"))
    }

    /// Returns the linked work tree inside the project that holds `path`, or else the project's own.
    fn work_tree_of(&self, path: &Path) -> WorkTree {
        let linked = |root: &Path| {
            let pointer = text_on_disk(&root.join(".git"))?;
            let own = real_path(&root.join(pointer.trim().strip_prefix("gitdir: ")?));
            own.starts_with(self.common.join("worktrees")).then(|| WorkTree { root: root.to_owned(), own })
        };
        let inner = path.ancestors().skip(1).take_while(|folder| *folder != self.root).find_map(linked);
        inner.unwrap_or_else(|| WorkTree { root: self.root.to_owned(), own: self.own.to_owned() })
    }

    fn checked_out<'c>(&self, tree: &WorkTree, changes: Vec<&'c Change>) -> std::io::Result<Vec<&'c Change>> {
        let now = |path: &Path| text_on_disk(path);
        let heads: Vec<String> = HEADS.iter().filter_map(|name| self.resolve(&tree.own.join(name), &now)).collect();
        if heads.is_empty() {
            return Ok(Vec::new());
        }
        let mut objects = Objects::open(self.common, &self.engine.folders.state)?;

        let last_run = self.runs.last().map(std::slice::from_ref).unwrap_or_default();
        let earlier_head = self.resolve(&tree.own.join("HEAD"), &|path| self.text_before(last_run, path));
        let mut candidates = Vec::new();
        let in_tree = |change: &'c Change| change.path.strip_prefix(&tree.root).unwrap_or(&change.path);
        for change in changes {
            // A file that git does not track is in no commit either, and deleting it is no checkout.
            let was_tracked = |objects: &mut Objects| {
                earlier_head.as_ref().is_some_and(|head| self.is_in(objects, head, in_tree(change), &change.before))
            };
            if heads.iter().any(|head| self.is_in(&mut objects, head, in_tree(change), &change.after))
                && (change.after.is_some() || was_tracked(&mut objects))
            {
                candidates.push(change);
            }
        }

        let mut kept = Vec::new();
        for asks_remotes in [false, true] {
            if candidates.is_empty() {
                break;
            }
            let trusted = self.trusted(&mut objects, asks_remotes).map_err(std::io::Error::other)?;
            let mut bases = objects.history(heads.clone(), &trusted);
            bases.retain(|commit| trusted.contains(commit));
            for change in std::mem::take(&mut candidates) {
                let Some(base) =
                    bases.iter().find(|base| self.is_in(&mut objects, base, in_tree(change), &change.after))
                else {
                    candidates.push(change);
                    continue;
                };
                self.store.trust_commit(base).map_err(std::io::Error::other)?;
                kept.push(change);
            }
        }
        Ok(kept)
    }

    /// Returns whether a commit has `node` at `path`. Git may have changed the line endings on the way.
    fn is_in(&self, objects: &mut Objects, commit: &str, path: &Path, node: &Option<Node>) -> bool {
        let Ok(committed) = objects.file_in(commit, path) else {
            return false;
        };
        let (Some(Blob { is_symlink, bytes }), Some(node)) = (&committed, node) else {
            return committed.is_none() && node.is_none();
        };
        let Ok(Some(found)) = self.store.contents(node, MAX_FILE_BYTES) else { return false };
        let as_unix = |bytes: &[u8]| std::str::from_utf8(bytes).ok().map(|text| text.replace("\r\n", "\n"));
        *is_symlink == matches!(node, Node::Link(_))
            && (found == *bytes || (as_unix(bytes).is_some() && as_unix(&found) == as_unix(bytes)))
    }

    fn trusted(&self, objects: &mut Objects, asks_remotes: bool) -> Result<HashSet<String>, SnapshotError> {
        let before_session = |path: &Path| self.text_before(&self.runs, path);
        let mut tips: Vec<String> = self.resolve(&self.own.join("HEAD"), &before_session).into_iter().collect();
        tips.extend(self.refs(&before_session).into_values());
        let mut trusted: HashSet<String> = objects.history(tips, &HashSet::new()).into_iter().collect();
        // The person may have put a branch on a run's commit.
        let made = self.made_by_runs();
        trusted.retain(|commit| !made.contains(commit));
        trusted.extend(objects.history(self.store.trusted_commits()?, &trusted));
        if asks_remotes {
            let pushed: HashSet<String> = objects.history(self.pushed_tips(), &trusted).into_iter().collect();
            let on_remotes = objects.history(self.remote_tips(), &trusted);
            trusted.extend(on_remotes.into_iter().filter(|commit| !made.contains(commit) && !pushed.contains(commit)));
        }
        Ok(trusted)
    }

    /// Returns the objects that runs have added, other than by fetching.
    fn made_by_runs(&self) -> HashSet<String> {
        let mut made = HashSet::new();
        for run in &self.runs {
            let has_fetched = run.changes.iter().any(|change| change.path.ends_with("FETCH_HEAD"));
            if has_fetched && !self.has_pushed(run) {
                continue;
            }
            for change in run.changes.iter().filter(|change| change.before.is_none()) {
                if let Ok(name) = change.path.strip_prefix(self.common.join("objects")) {
                    made.insert(name.to_string_lossy().replace('/', ""));
                }
            }
        }
        made
    }

    fn pushed_tips(&self) -> Vec<String> {
        let mut tips = Vec::new();
        for run in self.runs.iter().filter(|run| self.has_pushed(run)) {
            for change in run.changes.iter().filter(|change| GitPart::of(&change.path) == Some(GitPart::RemoteRef)) {
                tips.extend(
                    self.text_of(&change.after).map(|text| text.trim().to_owned()).filter(|id| is_object_id(id)),
                );
            }
        }
        tips
    }

    /// A run whose intent cannot be read counts as having pushed.
    fn has_pushed(&self, run: &RecordedChanges) -> bool {
        let id = run.id.split('-').next().unwrap_or_default();
        let Ok(Some(intent)) = self.engine.vault().and_then(|vault| Ok(vault.receipt(id)?)) else { return true };
        let effects = intent.event.request().into_iter().flat_map(|request| &request.ruling.effects);
        effects
            .into_iter()
            .any(|effect| effect.kind.is_outward() && !matches!(effect.kind, EffectKind::Fetch | EffectKind::Connect))
    }

    /// Asks each remote that is as it was before the session for the commits at the tips of its branches.
    fn remote_tips(&self) -> Vec<String> {
        let config = self.common.join("config");
        let pinned = remotes_in(self.text_before(&self.runs, &config).unwrap_or_default().as_bytes());
        let current = remotes_in(text_on_disk(&config).unwrap_or_default().as_bytes());
        let addresses = |remotes: &[(String, String)], name: &str| -> Vec<String> {
            remotes.iter().filter(|(other, _)| other == name).map(|(_, url)| url.clone()).collect()
        };
        let mut tips = Vec::new();
        for (name, _) in pinned.iter().take(MAX_REMOTES) {
            if name.starts_with('-') || addresses(&pinned, name) != addresses(&current, name) {
                continue;
            }
            match self.list_branches(name) {
                Ok(listing) => {
                    tips.extend(listing.split_whitespace().filter(|word| is_object_id(word)).map(str::to_owned))
                }
                Err(error) => tracing::debug!(remote = name, %error, "could not ask a remote for its branches"),
            }
        }
        tips
    }

    /// The remote is asked with an ordinary command, which is judged, sandboxed and recorded like any other.
    fn list_branches(&self, remote: &str) -> Result<String, EngineError> {
        let context = self.engine.context(self.context.project().unwrap_or(self.root))?;
        let script = format!("git ls-remote --heads {} # for the guard", shell_quote(remote.as_bytes()));
        let request = Request::new(Principal::guard(), &context, Operation::Shell { script });
        if self.engine.evaluate(&context, request.clone())?.ruling().decision != Decision::Allow {
            return Ok(String::new());
        }
        let options = RunOptions { streams: Streams::Captured, timeout: Some(REMOTE_TIMEOUT), ..RunOptions::default() };
        match self.engine.execute(&context, request, &options)? {
            Reply::Completed(completed) => Ok(completed.report.captured.stdout.clone()),
            Reply::Refused(_) => Ok(String::new()),
        }
    }

    /// Returns the commit that a file such as `HEAD` stands for, in the files that `read` gives.
    fn resolve(&self, file: &Path, read: &dyn Fn(&Path) -> Option<String>) -> Option<String> {
        let text = read(file)?;
        let first_line = text.lines().next()?;
        match first_line.strip_prefix("ref: ") {
            Some(branch) => self.refs(read).remove(&self.common.join(branch)),
            None => is_object_id(first_line).then(|| first_line.to_owned()),
        }
    }

    /// Returns the id in each ref, by the path of the ref's own file.
    fn refs(&self, read: &dyn Fn(&Path) -> Option<String>) -> BTreeMap<PathBuf, String> {
        let mut refs = BTreeMap::new();
        for line in read(&self.common.join("packed-refs")).unwrap_or_default().lines() {
            if let Some((id, name)) = line.split_once(' ').filter(|(id, _)| is_object_id(id)) {
                refs.insert(self.common.join(name), id.to_owned());
            }
        }
        let folder = self.common.join("refs");
        let changed = self.runs.iter().flat_map(|run| &run.changes).map(|change| &change.path);
        let mut waiting: Vec<PathBuf> =
            changed.filter(|path| path.starts_with(&folder) && !path.exists()).cloned().collect();
        waiting.push(folder);
        while let Some(path) = waiting.pop() {
            if path.symlink_metadata().is_ok_and(|file| file.is_dir()) {
                waiting.extend(path.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()));
            } else if let Some(id) = read(&path).map(|text| text.trim().to_owned()).filter(|id| is_object_id(id)) {
                refs.insert(path, id);
            }
        }
        refs
    }

    /// Returns the text that a file had before any of `runs` wrote it.
    fn text_before(&self, runs: &[RecordedChanges], path: &Path) -> Option<String> {
        for run in runs {
            if let Ok(index) = run.changes.binary_search_by(|change| change.path.as_path().cmp(path)) {
                return self.text_of(&run.changes.get(index)?.before);
            }
        }
        text_on_disk(path)
    }

    fn text_of(&self, node: &Option<Node>) -> Option<String> {
        let file = node.as_ref().filter(|node| node.is_file())?;
        String::from_utf8(self.store.contents(file, MAX_FILE_BYTES).ok()??).ok()
    }
}

/// A symlink is not followed, since a run could change what it leads to without writing the ref itself.
fn text_on_disk(path: &Path) -> Option<String> {
    path.symlink_metadata().ok().filter(|file| file.is_file())?;
    read_text_up_to(path, MAX_FILE_BYTES >> 20).ok()
}
