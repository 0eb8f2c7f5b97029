//! Says what matters among the changes to files: deletions, losses, commits, and files that run later.

use std::path::{Path, PathBuf};

use aforge_core::{Secrets, mask_secrets, plain, wildcard};
use aforge_inspect::Guarded;
use aforge_snapshot::{Change, Node, SnapshotError};
use serde::Serialize;

use crate::PastRun;

/// A build, an installer, a shell or CI runs what these say. Agents must be free to change them, so they are not guarded.
const RUN_LATER: &str = "*/.github/workflows/* */.github/actions/* */.gitlab-ci.yml */.circleci/* */Jenkinsfile \
    */package.json */.npmrc */.yarnrc.yml */Makefile */GNUmakefile *.mk */justfile */Justfile */Taskfile.yml */Rakefile \
    */Gemfile */build.rs */Cargo.toml */.cargo/config.toml */setup.py */pyproject.toml */conftest.py */tox.ini */noxfile.py \
    */requirements*.txt */go.mod */pom.xml */build.gradle */build.gradle.kts */CMakeLists.txt */Dockerfile* \
    */compose.y*ml */docker-compose*.y*ml */.devcontainer/* */.envrc */mise.toml *.sh *.tf \
    */.bashrc */.bash_profile */.profile */.zshrc */.gitconfig */.config/systemd/* */.config/autostart/* */.local/bin/*";
const MAX_REFLOG_BYTES: u64 = 64 << 20;
/// An entry in git's log of `HEAD` that begins with one of these made a commit.
const COMMITTING: [&str; 6] = ["commit", "merge", "cherry-pick", "revert", "am:", "rebase (finish)"];

/// One file that a run, a turn or a session changed.
#[derive(Serialize)]
pub struct ChangedFile {
    /// This is relative to the project's root, if the file is in the project.
    pub path: String,
    /// This is `create`, `change` or `delete`.
    pub word: &'static str,
    /// This tells of a change of kind or of mode.
    pub detail: String,
    /// The hunks of a unified diff, with secrets masked.
    pub diff: Option<String>,
    /// Why there is no diff.
    pub unshown: Option<&'static str>,
}

/// The changes within one folder of build output or of packages.
pub struct BuiltFolder {
    pub path: PathBuf,
    pub changes: Vec<Change>,
}

impl PastRun {
    /// Returns the changes to files that a person would look at, with those to build output last.
    pub fn changed_files(&self) -> Result<Vec<Change>, SnapshotError> {
        let (mut changes, built) = self.changed_files_and_built_folders()?;
        changes.extend(built.into_iter().flat_map(|folder| folder.changes));
        Ok(changes)
    }

    /// Returns the same changes as [`Self::changed_files`], with those to build output set apart by their folders.
    pub fn changed_files_and_built_folders(&self) -> Result<(Vec<Change>, Vec<BuiltFolder>), SnapshotError> {
        let (mut others, mut built) = (Vec::new(), Vec::<BuiltFolder>::new());
        for change in self.shown_changes()? {
            if let Some(last) = built.last_mut().filter(|last| change.path.starts_with(&last.path)) {
                last.changes.push(change);
            } else if let Some(path) = self.built_folder_around(&change.path) {
                built.push(BuiltFolder { path, changes: vec![change] });
            } else {
                others.push(change);
            }
        }
        Ok((others, built))
    }

    fn built_folder_around(&self, path: &Path) -> Option<PathBuf> {
        let project = self.context.host_env.project.as_ref()?;
        path.ancestors().skip(1).filter(|folder| project.is_regenerable(folder)).last().map(Path::to_owned)
    }

    /// Returns the changes in the order of their paths, apart from folders and git's own.
    fn shown_changes(&self) -> Result<Vec<Change>, SnapshotError> {
        let changes = self.store.changes(&self.record)?;
        let has_inside = |place: usize, change: &Change| {
            changes.get(place + 1).is_some_and(|next| next.path.starts_with(&change.path))
        };
        let with_contents: std::collections::HashSet<&Path> = changes
            .iter()
            .enumerate()
            .filter(|(place, it)| has_inside(*place, it))
            .map(|(_, it)| it.path.as_path())
            .collect();
        let is_shown = |change: &&Change| {
            !(change.is_in_git() || change.is_only_folder() && with_contents.contains(change.path.as_path()))
        };
        Ok(Change::real_among(&changes).filter(is_shown).cloned().collect())
    }

    /// Describes one change. A file of more than `max` bytes gets no diff.
    pub fn describe_change(&self, change: &Change, secrets: &Secrets, max: u64) -> Result<ChangedFile, SnapshotError> {
        let is_large = change.before.iter().chain(&change.after).any(|node| node.size() > max);
        let unshown = if self.context.is_secret(&change.path) { Some("secret") } else { is_large.then_some("large") };
        let hunks = if unshown.is_none() { self.store.hunks(change, max)? } else { None };
        let lines = |hunks: String| secrets.mask(&hunks).lines().map(|line| plain(line) + "\n").collect();
        let is_saved = |node: &Node| !node.is_file() || self.store.holds(node).unwrap_or(false);
        let is_whole = change.before.iter().chain(&change.after).all(is_saved);
        Ok(ChangedFile {
            path: plain(&self.context.relative(&change.path)) + if change.is_only_folder() { "/" } else { "" },
            word: change.word(),
            detail: change.in_words(),
            unshown: unshown.or(hunks.is_none().then_some(if is_whole { "binary" } else { "unsaved" })),
            diff: hunks.map(lines),
        })
    }
}

/// The lists of a review that come from the snapshots.
#[derive(Default)]
pub(super) struct FileFacts {
    pub unsaved: Vec<String>,
    pub deleted: Vec<String>,
    pub runs_later: Vec<String>,
    pub commits: Vec<String>,
    pub shared: Vec<String>,
}

impl FileFacts {
    /// Adds one project's changes. Those in another project than the session's first are named by their whole paths.
    pub(super) fn add(&mut self, past: &PastRun, is_elsewhere: bool) -> Result<(), SnapshotError> {
        let name = |path: &Path| if is_elsewhere { path.display().to_string() } else { past.context.relative(path) };
        let changes = past.store.changes(&past.record)?;
        let real: Vec<&Change> = Change::real_among(&changes).collect();
        let moved = Change::moved_among(&changes);
        let mut deleted_folder: Option<&Path> = None;
        for (place, change) in real.iter().enumerate() {
            if runs_later(past, change) {
                self.runs_later.push(format!("{} ({}d)", name(&change.path), change.word()));
            }
            if change.is_in_git() {
                continue;
            }
            if matches!(change.before, Some(Node::Unsaved { .. })) {
                self.unsaved.push(format!(
                    "{} was {}d, and no copy of it was saved",
                    name(&change.path),
                    change.word()
                ));
            }
            if change.after.is_some() || deleted_folder.is_some_and(|folder| change.path.starts_with(folder)) {
                continue;
            }
            deleted_folder = Some(&change.path);
            let inside = real.iter().skip(place + 1).take_while(|other| other.path.starts_with(&change.path));
            let files = inside.filter(|other| !other.is_only_folder());
            let (moved_files, lost): (Vec<&&Change>, Vec<_>) = files.partition(|it| moved.contains(it.path.as_path()));
            self.deleted.push(match lost.len() {
                0 if !moved_files.is_empty() || moved.contains(change.path.as_path()) => continue,
                0 if change.is_only_folder() => format!("{}/", name(&change.path)),
                0 => name(&change.path),
                1 => format!("{}/, with 1 file", name(&change.path)),
                count => format!("{}/, with {count} files", name(&change.path)),
            });
        }
        for database in past.database_diffs()? {
            let dropped = database.tables.iter().filter(|table| table.contains("dropped"));
            self.deleted.extend(dropped.map(|table| format!("in the database {}, {table}", database.name)));
            self.deleted.extend((database.word == "deleted").then(|| format!("the database {}", database.name)));
        }
        self.shared.extend(past.store.paths_shared_with_others(&past.record)?.iter().map(|path| name(path)));
        self.add_commits(past)
    }

    /// Reads each run's own additions to git's log of `HEAD`, so that a person's commits between them are left out.
    fn add_commits(&mut self, past: &PastRun) -> Result<(), SnapshotError> {
        for id in past.record.run_ids() {
            let changes = past.store.changes(&past.store.find(id)?)?;
            for log in changes.iter().filter(|change| change.is_in_git() && change.path.ends_with("logs/HEAD")) {
                let Some(after) = &log.after else { continue };
                let text = past.store.contents(after, MAX_REFLOG_BYTES)?.unwrap_or_default();
                let known = usize::try_from(log.before.as_ref().map_or(0, Node::size)).unwrap_or(usize::MAX);
                for line in String::from_utf8_lossy(text.get(known..).unwrap_or_default()).lines() {
                    let Some((ids, message)) = line.split_once('\t') else { continue };
                    if COMMITTING.iter().any(|start| message.starts_with(start)) {
                        let commit = ids.split(' ').nth(1).unwrap_or_default();
                        self.commits
                            .push(mask_secrets(&format!("{commit:.7} {}", message.trim_start_matches("commit: "))));
                    }
                }
            }
        }
        Ok(())
    }
}

fn runs_later(past: &PastRun, change: &Change) -> bool {
    if change.is_only_folder() || change.after.is_none() {
        return false;
    }
    let project = past.context.host_env.project.as_ref();
    if project.and_then(|it| it.guarded(&change.path)).is_some_and(|guarded| guarded != Guarded::OnTheWay) {
        return true;
    }
    let is_built = project.is_some_and(|project| project.is_in_regenerable(&change.path));
    let path = change.path.to_string_lossy();
    !is_built && !change.is_in_git() && RUN_LATER.split_whitespace().any(|pattern| wildcard(pattern, &path))
}
