//! The commits that a push would erase, as the remote has them now.
//!
//! The remote is asked with ordinary git commands, each judged and recorded as the caller's own would be.

use std::path::Path;
use std::time::Duration;

use aforge_core::{Decision, Effect, EffectKind, Operation, Preview, Push, mask_secrets, shell_quote, start_of};
use aforge_sandbox::Streams;

use super::{Held, no_preview};
use crate::{EngineError, Reply, Request, RunOptions};

const MAX_LISTED: usize = 30;
const MAX_BRANCHES: usize = 8;

/// One branch or tag that a push would update.
struct RefUpdate<'a> {
    push: &'a Push,
    /// What is pushed. There is nothing if the push deletes the branch.
    source: Option<&'a str>,
    name: &'a str,
}

/// The commits that the remote would lose from one branch.
#[derive(Default)]
struct LostCommits {
    count: usize,
    newest: Vec<String>,
}

/// Why the remote could not be compared.
enum CompareError {
    /// Git was refused or failed. The cause goes on the ticket in place of a preview.
    Unavailable(String),
    /// The engine itself failed, which ends the request.
    Engine(EngineError),
}

impl From<EngineError> for CompareError {
    fn from(error: EngineError) -> Self {
        Self::Engine(error)
    }
}

impl Held<'_> {
    /// Returns a preview of the commits that the pushes among `effects` would erase from their remotes.
    pub(super) fn lost_commits(&self, effects: &[Effect]) -> Result<Preview, EngineError> {
        let pushing: Vec<&Effect> = effects.iter().filter(|effect| effect.push.is_some()).collect();
        let is_of_a_push = |effect: &Effect| pushing.iter().any(|push| push.part == effect.part);
        let last = effects.iter().rposition(|effect| effect.push.is_some()).unwrap_or_default();
        let may_move = |it: &Effect| !it.kind.is_routine() && it.kind != EffectKind::Fetch && !is_of_a_push(it);
        let mut updates = Vec::new();
        for push in pushing.iter().flat_map(|effect| &effect.push) {
            for (source, name) in &push.updates {
                updates.push(RefUpdate { push, source: source.as_deref(), name });
            }
        }
        if self.context.policy.settings.preview_seconds == 0 {
            return Ok(no_preview("`tickets.preview_seconds` is 0"));
        }
        if effects.iter().take(last).any(may_move) {
            return Ok(no_preview("an earlier part of the command may change what is pushed; run the push by itself"));
        }
        if updates.len() > MAX_BRANCHES || updates.iter().any(|update| update.name.contains('*')) {
            return Ok(no_preview("it does not name a few branches, so there is nothing to compare"));
        }
        let mut findings = Vec::new();
        let mut commits = Vec::new();
        for update in updates {
            let lost = match self.lost_from(&update) {
                Ok(lost) => lost,
                Err(CompareError::Engine(error)) => return Err(error),
                Err(CompareError::Unavailable(cause)) => {
                    tracing::debug!("there is no preview, because the remote could not be compared");
                    return Ok(Preview::none(format!("the remote could not be compared: {cause}")));
                }
            };
            let name = update.name;
            findings.push(match lost.count {
                0 => format!("no commit from {name}"),
                1 => format!("1 commit from {name}"),
                count if count > MAX_LISTED => format!("{count} commits from {name}, of which {MAX_LISTED} are shown"),
                count => format!("{count} commits from {name}"),
            });
            commits.extend(lost.newest);
        }
        Ok(Preview {
            summary: format!("the remote would lose {}", findings.join(", and ")),
            commits,
            ..Preview::default()
        })
    }

    fn lost_from(&self, update: &RefUpdate<'_>) -> Result<LostCommits, CompareError> {
        let RefUpdate { push, source, name } = *update;
        let quoted = |word: &str| shell_quote(word.as_bytes());
        if [&push.address, source.unwrap_or_default()].iter().any(|word| word.starts_with('-')) {
            return Err(CompareError::Unavailable("a name in it could pass for an option".to_owned()));
        }
        let names = [format!("refs/heads/{name}"), format!("refs/tags/{name}"), name.to_owned()];
        let listed = self.run_git(push, &format!("git ls-remote {} {}", quoted(&push.address), quoted(name)), &[])?;
        let tip_of = |name: &String| listed.lines().find_map(|line| line.strip_suffix(name)?.strip_suffix('\t'));
        let Some((name_there, tip)) = names.iter().find_map(|name| Some((name, quoted(tip_of(name)?)))) else {
            return Ok(LostCommits::default());
        };
        // What a deleted branch shares with the remote's others is not lost.
        let kept = match source {
            Some(source) => quoted(source),
            None => quoted(&format!("--exclude=*/{name}")) + " --remotes",
        };
        let range = format!("{tip} --not {kept} --");
        let format = "--no-show-signature --no-color --format='%h %s (%an, %as)'";
        let list = format!("git rev-list --count {range} && git log -n {MAX_LISTED} {format} {range}");
        let mut found = self.run_git(push, &list, &[]);
        if matches!(found, Err(CompareError::Unavailable(_)))
            && let Ok(borrowed) = tempfile::TempDir::with_prefix("aforge-preview-")
        {
            // The commits that this clone lacks are fetched beside it, so that it does not change.
            let git = aforge_inspect::Project::at(&push.repository).git;
            let own = git.map(|git| git.common.join("objects")).unwrap_or_default();
            let variables = [("GIT_OBJECT_DIRECTORY", borrowed.path()), ("GIT_ALTERNATE_OBJECT_DIRECTORIES", &own)];
            let flags = "-q --no-tags --no-write-fetch-head --no-auto-gc --no-recurse-submodules --refmap=";
            let fetch = format!("git fetch {flags} {} {}", quoted(&push.address), quoted(name_there));
            found = self.run_git(push, &format!("{fetch} && {list}"), &variables);
        }
        let found = found?;
        let mut lines = found.lines();
        let Some(count) = lines.next().and_then(|count| count.parse().ok()) else {
            return Err(CompareError::Unavailable("git's answer was too long".to_owned()));
        };
        let newest = lines.map(|commit| start_of(&mask_secrets(commit), 200)).collect();
        Ok(LostCommits { count, newest })
    }

    /// Runs a git script through the pipeline, and returns its standard output.
    fn run_git(&self, push: &Push, script: &str, variables: &[(&str, &Path)]) -> Result<String, CompareError> {
        let context = self.engine.context(&push.repository)?;
        // The output goes on the ticket and not to the caller, so it must not count as the caller's reading.
        let principal = self.engine.untracked(&self.request.principal)?;
        let mut request =
            Request::new(principal, &context, Operation::Shell { script: format!("{script} # for a preview") });
        request.action.is_for_preview = true;
        if self.engine.evaluate(&context, request.clone())?.ruling().decision != Decision::Allow {
            return Err(CompareError::Unavailable("reading from it is not allowed either".to_owned()));
        }
        let timeout = Some(Duration::from_secs(context.policy.settings.preview_seconds.into()));
        let options = RunOptions { streams: Streams::Captured, timeout, variables, ..RunOptions::default() };
        let report = match self.engine.execute(&context, request, &options)? {
            Reply::Completed(completed) => completed.report,
            Reply::Refused(refusal) => return Err(CompareError::Unavailable(refusal.ruling.reason)),
        };
        if report.outcome.exit == 0 {
            return Ok(report.captured.stdout.clone());
        }
        Err(CompareError::Unavailable(match report.captured.stderr.trim().lines().next() {
            Some(problem) => start_of(&mask_secrets(problem), 200),
            None => format!("git ended with status {}", report.outcome.exit),
        }))
    }
}
