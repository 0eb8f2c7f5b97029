//! The diff from a throw-away run, for a command that changes files which the project's snapshot does not cover.

use std::path::{Path, PathBuf};
use std::time::Duration;

use aforge_core::{Decision, Effect, EffectKind, Ending, FilePreview, Place, Preview, Tier, mask_secrets, start_of};
use aforge_snapshot::{Change, outermost, state_of};
use aforge_vault::Vault;
use jiff::Timestamp;

use super::Held;
use crate::{EngineError, Executor, PreviewResult, ProjectContext, RunOptions};

const MAX_FILES: usize = 50;
const MAX_DIFFS_LEN: usize = 60_000;

pub(super) struct Targets {
    /// Outside the project, or guarded. For a path that is missing, the first folder on the way that is.
    pub changed: Vec<PathBuf>,
    pub read: Vec<PathBuf>,
}

impl Targets {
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
    /// Those of the paths that a snapshot can hold beside the project's, and that an undo could put back.
    pub(super) fn undoable(&self, paths: &[PathBuf]) -> Vec<PathBuf> {
        let (host_env, Some(project)) = (&self.context.host_env, &self.context.host_env.project) else {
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

    /// Also returns the paths that it changed.
    pub(super) fn try_out(
        &self,
        vault: &mut Vault,
        effects: &[Effect],
        targets: &Targets,
    ) -> Result<(Preview, Vec<PathBuf>), EngineError> {
        let none = |cause: &str| Ok((Preview::none(cause), Vec::new()));
        if let Some(cause) = self.obstacle(effects, targets) {
            return none(cause);
        }
        let Some(trial) = self.gate.authorize_preview(vault, self.proposal, Timestamp::now())? else {
            return none("the gate objects to it for another reason too");
        };
        let seconds = self.context.policy.settings.preview_seconds;
        let executor = self.engine.executor(self.context, &RunOptions::default());
        let tried = Executor { timeout: Some(Duration::from_secs(seconds.into())), ..executor }.try_out(trial);
        match tried {
            Err(cause) => none(&cause),
            Ok(PreviewResult { ending: Ending::TimedOut, .. }) => {
                none(&format!("a throw-away run did not end in {seconds} s; `tickets.preview_seconds` sets that"))
            }
            Ok(PreviewResult { ending: Ending::Failed(cause), .. }) => none(&cause),
            Ok(tried) => {
                // A ticket is JSON, so a name that is not text is covered by its folder.
                let named = tried
                    .changes
                    .iter()
                    .filter_map(|(change, _)| change.path.ancestors().find(|it| it.to_str().is_some()));
                let changed = outermost(named.map(Path::to_owned).collect());
                let outside = self.undoable(&outermost([changed.as_slice(), &targets.changed].concat()));
                Ok((Preview { result: Some(tried.result(&outside)), ..self.shown(&tried) }, changed))
            }
        }
    }

    fn obstacle(&self, effects: &[Effect], targets: &Targets) -> Option<&'static str> {
        let has = |is: fn(EffectKind) -> bool| effects.iter().any(|effect| is(effect.kind));
        let host_env = &self.context.host_env;
        let holds_secrets = |path: &PathBuf| {
            host_env.is_secret(path) || host_env.hidden.iter().any(|it| it.starts_with(path) && it.exists())
        };
        let is_for_files =
            |effect: &String| effects.iter().any(|it| it.kind.changes_files() && it.to_string() == *effect);
        let mut holds = self.proposal.ruling.findings.iter().filter(|it| it.verdict.decision() == Decision::Hold);
        Some(match () {
            () if self.context.policy.settings.preview_seconds == 0 => "`tickets.preview_seconds` is 0",
            () if self.rights.uncontained => "it would run with no sandbox, so it cannot be tried first",
            () if has(|kind| kind.is_outward() || kind == EffectKind::UseSocket) => {
                "it also reaches the network or a service, which a throw-away run may not"
            }
            () if has(|kind| kind == EffectKind::ReadSecret) || targets.changed.iter().any(holds_secrets) => {
                "a diff could show a secret"
            }
            () if has(|kind| matches!(kind, EffectKind::Detach | EffectKind::Signal)) => "it starts or signals a job",
            () if holds.any(|finding| finding.effect.as_ref().is_some_and(|effect| !is_for_files(effect))) => {
                "it is held for more than its changes to files, so it is not even tried"
            }
            () if self.gate.tier != Tier::Bubblewrap => "a throw-away run takes the bubblewrap sandbox",
            () => return None,
        })
    }

    fn shown(&self, tried: &PreviewResult) -> Preview {
        let mut room = MAX_DIFFS_LEN;
        let mut file = |(change, hunks): &(Change, Option<String>)| {
            let diff = match hunks {
                _ if self.context.is_secret(&change.path) => "(a secret, so it is not shown)".to_owned(),
                None => "(binary, or too large to show)".to_owned(),
                Some(hunks) if hunks.chars().count() > room => {
                    let start = start_of(&mask_secrets(hunks), std::mem::take(&mut room));
                    format!("{start}\n(cut here; the whole diff has {} lines)", hunks.lines().count())
                }
                Some(hunks) => {
                    room -= hunks.chars().count();
                    mask_secrets(hunks)
                }
            };
            FilePreview { path: change.path.to_string_lossy().into_owned(), change: change.in_words(), diff }
        };
        let files = tried.changes.iter().take(MAX_FILES).map(&mut file).collect();
        let what = match tried.changes.len() {
            0 => "changed nothing outside the project".to_owned(),
            1 => "changed 1 path".to_owned(),
            count if count > MAX_FILES => format!("changed {count} paths, of which {MAX_FILES} are shown"),
            count => format!("changed {count} paths"),
        };
        let problem = start_of(&mask_secrets(tried.stderr.trim().lines().last().unwrap_or_default()), 200);
        let failure = match tried.ending.exit_status() {
            0 => String::new(),
            status if problem.is_empty() => format!(", and failed with status {status}"),
            status => format!(", and failed with status {status}: {problem}"),
        };
        let summary = format!("a throw-away run, with no input and no network, {what}{failure}");
        Preview { summary, files, ..Preview::default() }
    }
}
