//! The commits that a push would erase, as the remote has them now.
//!
//! The remote is asked with ordinary git commands, each judged and recorded as the caller's own would be.

use std::path::Path;
use std::time::Duration;

use aforge_core::{Decision, Effect, EffectKind, Operation, Preview, Push, mask_secrets, shell_quote, start_of};
use aforge_sandbox::Streams;

use super::Held;
use crate::{EngineError, Reply, Request, RunOptions};

const MAX_LISTED: usize = 30;
const MAX_BRANCHES: usize = 8;

/// What was found, or why nothing was.
type Asked<T> = Result<Result<T, String>, EngineError>;

impl Held<'_> {
    pub(super) fn lost_commits(&self, effects: &[Effect]) -> Result<Preview, EngineError> {
        let pushing: Vec<&Effect> = effects.iter().filter(|effect| effect.push.is_some()).collect();
        let is_of_a_push = |effect: &Effect| pushing.iter().any(|push| push.part == effect.part);
        let last = effects.iter().rposition(|effect| effect.push.is_some()).unwrap_or_default();
        let may_move = |it: &Effect| !it.kind.is_routine() && it.kind != EffectKind::Fetch && !is_of_a_push(it);
        let updates: Vec<_> = (pushing.iter().flat_map(|effect| &effect.push))
            .flat_map(|push| push.updates.iter().map(move |(source, name)| (push, source.as_deref(), name)))
            .collect();
        if self.context.policy.settings.preview_seconds == 0 {
            return Ok(Preview::none("`tickets.preview_seconds` is 0"));
        } else if effects.iter().take(last).any(may_move) {
            return Ok(Preview::none(
                "an earlier part of the command may change what is pushed; run the push by itself",
            ));
        } else if updates.len() > MAX_BRANCHES || updates.iter().any(|(.., name)| name.contains('*')) {
            return Ok(Preview::none("it does not name a few branches, so there is nothing to compare"));
        }
        let (mut findings, mut commits) = (Vec::new(), Vec::new());
        for (push, source, name) in updates {
            match self.lost_from(push, source, name)? {
                Err(cause) => return Ok(Preview::none(format!("the remote could not be compared: {cause}"))),
                Ok((count, listed)) => {
                    findings.push(match count {
                        0 => format!("no commit from {name}"),
                        1 => format!("1 commit from {name}"),
                        _ if count > MAX_LISTED => {
                            format!("{count} commits from {name}, of which {MAX_LISTED} are shown")
                        }
                        _ => format!("{count} commits from {name}"),
                    });
                    commits.extend(listed);
                }
            }
        }
        Ok(Preview {
            summary: format!("the remote would lose {}", findings.join(", and ")),
            commits,
            ..Preview::default()
        })
    }

    /// How many, and the newest of them.
    fn lost_from(&self, push: &Push, source: Option<&str>, name: &str) -> Asked<(usize, Vec<String>)> {
        let quoted = |word: &str| shell_quote(word.as_bytes());
        if [&push.address, source.unwrap_or_default()].iter().any(|word| word.starts_with('-')) {
            return Ok(Err("a name in it could pass for an option".to_owned()));
        }
        let names = [format!("refs/heads/{name}"), format!("refs/tags/{name}"), name.to_owned()];
        let listed = match self.ask(push, &format!("git ls-remote {} {}", quoted(&push.address), quoted(name)), &[])? {
            Ok(listed) => listed,
            Err(cause) => return Ok(Err(cause)),
        };
        let tip_of = |name: &String| listed.lines().find_map(|line| line.strip_suffix(name)?.strip_suffix('\t'));
        let Some((name_there, tip)) = names.iter().find_map(|name| Some((name, quoted(tip_of(name)?)))) else {
            return Ok(Ok((0, Vec::new())));
        };
        // What a deleted branch shares with the remote's others is not lost.
        let kept = source.map_or_else(|| quoted(&format!("--exclude=*/{name}")) + " --remotes", quoted);
        let range = format!("{tip} --not {kept} --");
        let format = "--no-show-signature --no-color --format='%h %s (%an, %as)'";
        let list = format!("git rev-list --count {range} && git log -n {MAX_LISTED} {format} {range}");
        let mut found = self.ask(push, &list, &[])?;
        if let (Err(_), Ok(borrowed)) = (&found, tempfile::TempDir::with_prefix("aforge-preview-")) {
            // The commits that this clone lacks are fetched beside it, so that it does not change.
            let git = aforge_inspect::Project::at(&push.repository).git;
            let own = git.map(|git| git.common.join("objects")).unwrap_or_default();
            let variables = [("GIT_OBJECT_DIRECTORY", borrowed.path()), ("GIT_ALTERNATE_OBJECT_DIRECTORIES", &own)];
            let flags = "-q --no-tags --no-write-fetch-head --no-auto-gc --no-recurse-submodules --refmap=";
            let fetch = format!("git fetch {flags} {} {}", quoted(&push.address), quoted(name_there));
            found = self.ask(push, &format!("{fetch} && {list}"), &variables)?;
        }
        Ok(found.and_then(|found| {
            let mut lines = found.lines();
            let count = lines.next().and_then(|count| count.parse().ok()).ok_or("git's answer was too long")?;
            Ok((count, lines.map(|commit| start_of(&mask_secrets(commit), 200)).collect()))
        }))
    }

    fn ask(&self, push: &Push, script: &str, variables: &[(&str, &Path)]) -> Asked<String> {
        let context = self.engine.context(&push.repository)?;
        // The output goes on the ticket and not to the caller, so it must not count as the caller's reading.
        let principal = self.engine.untracked(&self.request.principal)?;
        let request =
            Request::new(principal, &context, Operation::Shell { script: format!("{script} # for a preview") });
        if self.engine.evaluate(&context, request.clone())?.ruling().decision != Decision::Allow {
            return Ok(Err("reading from it is not allowed either".to_owned()));
        }
        let timeout = Some(Duration::from_secs(context.policy.settings.preview_seconds.into()));
        let options = RunOptions { streams: Streams::Captured, timeout, variables, ..RunOptions::default() };
        let report = match self.engine.execute(&context, request, &options)? {
            Reply::Completed(completed) => completed.report,
            Reply::Refused(refusal) => return Ok(Err(refusal.ruling.reason)),
        };
        if report.outcome.exit == 0 {
            return Ok(Ok(report.captured.stdout.clone()));
        }
        Ok(Err(match report.captured.stderr.trim().lines().next() {
            Some(problem) => start_of(&mask_secrets(problem), 200),
            None => format!("git ended with status {}", report.outcome.exit),
        }))
    }
}
