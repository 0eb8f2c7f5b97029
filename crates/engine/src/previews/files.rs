//! The diff from a throw-away run, for a command that changes files which the project's snapshot does not cover.

use std::path::{Path, PathBuf};
use std::time::Duration;

use aforge_core::{Decision, Effect, EffectKind, Ending, FilePreview, Place, Preview, Tier, mask_secrets, start_of};
use aforge_snapshot::{Change, outermost, state_of};
use aforge_vault::Vault;
use jiff::Timestamp;

use super::{Held, no_preview};
use crate::{EngineError, Executor, PreviewResult, ProjectContext, RunOptions};

const MAX_FILES: usize = 50;
const MAX_DIFFS_LEN: usize = 60_000;

/// The paths on which a preview of a command depends.
pub(super) struct Targets {
    /// The paths that the command changes outside the project, and the guarded ones within it. A missing path is
    /// represented by its outermost missing ancestor.
    pub changed: Vec<PathBuf>,
    /// The paths that the command reads, and whose contents may end up in what it writes.
    pub read: Vec<PathBuf>,
}

/// A preview, with the paths that a throw-away run changed in making it.
pub(super) struct Observed {
    pub preview: Preview,
    pub changed: Vec<PathBuf>,
}

impl Observed {
    /// Wraps a preview for which no file was seen to change.
    pub(super) fn without_changes(preview: Preview) -> Self {
        Self { preview, changed: Vec::new() }
    }
}

impl Targets {
    /// Collects the paths from a command's effects.
    pub(super) fn of(effects: &[Effect], context: &ProjectContext) -> Self {
        let path_of = |effect: &Effect| PathBuf::from(effect.known_folder().unwrap_or(&effect.target));
        let is_change = |it: &&Effect| it.kind.changes_files() && matches!(it.place, Place::Outside | Place::Guarded);
        let changes: Vec<&Effect> = effects.iter().filter(is_change).collect();
        let first_missing = |path: PathBuf| {
            path.ancestors().take_while(|it| it.symlink_metadata().is_err()).last().unwrap_or(&path).to_owned()
        };
        let changed = changes.iter().map(|effect| path_of(effect)).filter(|path| path.is_absolute()).map(first_missing);
        // A whole folder counts only where it is what is being copied, since anything may change in one.
        let feeds = |read: &&Effect| {
            let path = path_of(read);
            let is_ordinary =
                read.place.is_in_project() || read.place == Place::Scratch || path.starts_with(context.home());
            let is_copied = read.place != Place::Repository && changes.iter().any(|change| change.part == read.part);
            read.kind == EffectKind::Read && is_ordinary && (path.is_file() || is_copied)
        };
        Self { changed: outermost(changed.collect()), read: effects.iter().filter(feeds).map(path_of).collect() }
    }
}

impl Held<'_> {
    /// Returns the paths that a snapshot can hold beside the project's, and that an undo could put back.
    pub(super) fn undoable(&self, paths: &[PathBuf]) -> Vec<PathBuf> {
        let host_env = &self.context.host_env;
        let Some(project) = &host_env.project else {
            return Vec::new();
        };
        let kept: Vec<&Path> = project.folders().into_iter().chain(host_env.own.iter().map(PathBuf::as_path)).collect();
        let is_apart = |path: &&PathBuf| !kept.iter().any(|kept| kept.starts_with(path) || path.starts_with(kept));
        let is_ours = |path: &&PathBuf| {
            path.parent().is_some_and(|folder| rustix::fs::access(folder, rustix::fs::Access::WRITE_OK).is_ok())
        };
        let paths: Vec<PathBuf> = paths.iter().filter(is_apart).filter(is_ours).cloned().collect();
        if state_of(&paths).is_some() { paths } else { Vec::new() }
    }

    /// Runs the command where all that it writes is thrown away, and reports what it changed.
    pub(super) fn try_out(
        &self,
        vault: &mut Vault,
        effects: &[Effect],
        targets: &Targets,
    ) -> Result<Observed, EngineError> {
        if let Some(cause) = self.obstacle(effects, targets) {
            return Ok(Observed::without_changes(no_preview(cause)));
        }
        let Some(permit) = self.gate.authorize_preview(vault, self.proposal, Timestamp::now())? else {
            return Ok(Observed::without_changes(no_preview("the gate objects to it for another reason too")));
        };
        let seconds = self.context.policy.settings.preview_seconds;
        let executor = self.engine.executor(self.context, &RunOptions::default());
        let executor = Executor { timeout: Some(Duration::from_secs(seconds.into())), ..executor };
        let run = match executor.try_out(permit) {
            Ok(PreviewResult { ending: Ending::TimedOut, .. }) => {
                tracing::debug!(seconds, "there is no preview, because the throw-away run timed out");
                let cause = format!("a throw-away run did not end in {seconds} s; `tickets.preview_seconds` sets that");
                return Ok(Observed::without_changes(Preview::none(&cause)));
            }
            Err(cause) | Ok(PreviewResult { ending: Ending::Failed(cause), .. }) => {
                tracing::debug!("there is no preview, because the throw-away run failed; the ticket says why");
                return Ok(Observed::without_changes(Preview::none(&cause)));
            }
            Ok(run) => run,
        };
        // A ticket is JSON, so a name that is not text is covered by its folder.
        let named =
            run.changes.iter().filter_map(|(change, _)| change.path.ancestors().find(|it| it.to_str().is_some()));
        let changed = outermost(named.map(Path::to_owned).collect());
        let outside = self.undoable(&outermost([changed.as_slice(), &targets.changed].concat()));
        let preview = Preview { result: Some(run.result(&outside)), ..self.describe(&run) };
        Ok(Observed { preview, changed })
    }

    /// Returns why the command cannot have a throw-away run, if it cannot.
    fn obstacle(&self, effects: &[Effect], targets: &Targets) -> Option<&'static str> {
        let has = |is: fn(EffectKind) -> bool| effects.iter().any(|effect| is(effect.kind));
        let host_env = &self.context.host_env;
        let holds_secrets = |path: &PathBuf| {
            host_env.is_secret(path) || host_env.hidden.iter().any(|it| it.starts_with(path) && it.exists())
        };
        let is_for_files =
            |effect: &String| effects.iter().any(|it| it.kind.changes_files() && it.to_string() == *effect);
        let mut holds = self.proposal.ruling.findings.iter().filter(|it| it.verdict.decision() == Decision::Hold);
        if self.context.policy.settings.preview_seconds == 0 {
            return Some("`tickets.preview_seconds` is 0");
        }
        if self.rights.uncontained {
            return Some("it would run with no sandbox, so it cannot be tried first");
        }
        if has(|kind| kind.is_outward() || kind == EffectKind::UseSocket) {
            return Some("it also reaches the network or a service, which a throw-away run may not");
        }
        if has(|kind| kind == EffectKind::ReadSecret) || targets.changed.iter().any(holds_secrets) {
            return Some("a diff could show a secret");
        }
        if has(|kind| matches!(kind, EffectKind::Detach | EffectKind::Signal)) {
            return Some("it starts or signals a job");
        }
        if holds.any(|finding| finding.effect.as_ref().is_some_and(|effect| !is_for_files(effect))) {
            return Some("it is held for more than its changes to files, so it is not even tried");
        }
        if self.gate.tier != Tier::Bubblewrap {
            return Some("a throw-away run takes the bubblewrap sandbox");
        }
        None
    }

    fn describe(&self, run: &PreviewResult) -> Preview {
        let files = file_previews(self.context, &run.changes);
        let what = match run.changes.len() {
            0 => "changed nothing outside the project".to_owned(),
            1 => "changed 1 path".to_owned(),
            count if count > MAX_FILES => format!("changed {count} paths, of which {MAX_FILES} are shown"),
            count => format!("changed {count} paths"),
        };
        let problem = start_of(&mask_secrets(run.stderr.trim().lines().last().unwrap_or_default()), 200);
        let failure = match run.ending.exit_status() {
            0 => String::new(),
            status if problem.is_empty() => format!(", and failed with status {status}"),
            status => format!(", and failed with status {status}: {problem}"),
        };
        let summary = format!("a throw-away run, with no input and no network, {what}{failure}");
        Preview { summary, files, ..Preview::default() }
    }
}

/// Returns what a ticket shows of each change, given the hunks of its diff if it has one.
pub(crate) fn file_previews(context: &ProjectContext, changes: &[(Change, Option<String>)]) -> Vec<FilePreview> {
    let mut room = MAX_DIFFS_LEN;
    let mut files = Vec::new();
    for (change, hunks) in changes.iter().take(MAX_FILES) {
        let diff = diff_to_show(context, &change.path, hunks.as_deref(), &mut room);
        files.push(FilePreview { path: change.path.to_string_lossy().into_owned(), change: change.in_words(), diff });
    }
    files
}

/// Returns the diff to show for one file, and takes its length from the characters left in `room`.
fn diff_to_show(context: &ProjectContext, path: &Path, hunks: Option<&str>, room: &mut usize) -> String {
    if context.is_secret(path) {
        return "(a secret, so it is not shown)".to_owned();
    }
    let Some(hunks) = hunks else {
        return "(binary, or too large to show)".to_owned();
    };
    let length = hunks.chars().count();
    if length > *room {
        let start = start_of(&mask_secrets(hunks), *room);
        *room = 0;
        return format!("{start}\n(cut here; the whole diff has {} lines)", hunks.lines().count());
    }
    *room -= length;
    mask_secrets(hunks)
}
