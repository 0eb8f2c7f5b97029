//! A person's controls over HTTP: a run's diff, undo, halt and resume.

use std::os::unix::fs::MetadataExt;

use aforge_core::{Digest, Ending, plain};
use aforge_engine::{PastRun, Principal, Reply, Request, RunOptions, Whose};
use aforge_sandbox::Streams;
use aforge_snapshot::{Change, Selection};
use aforge_tools::{Call, parse};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::ApiError;
use crate::http::routes::Asked;

const MAX_FILES: usize = 200;
const MAX_DIFF_LEN: usize = 256 << 10;

#[derive(Deserialize, JsonSchema)]
pub(in crate::http) struct Undoing {
    /// Overwrite files that were edited after the run.
    #[serde(default)]
    force: bool,
    /// Undo nothing, and say what stands in the way. The answer has a `seen`.
    #[serde(default)]
    dry_run: bool,
    /// From a dry run. If anything that would be overwritten has changed since, nothing is undone.
    seen: Option<String>,
}

fn past_run(call: &Call, id: &str) -> Result<PastRun, ApiError> {
    let is_owner = call.caller.is_person || call.caller.band.may_act();
    call.caller.needs(
        is_owner && call.tools.has_forge,
        "a project's files take a forge, and `aforge open` or a key that acts",
    )?;
    Ok(call.tools.engine.past_run(Some(id), &call.context.cwd, Whose::Anyones)?)
}

pub(in crate::http) fn diff(call: &Call, asked: Asked) -> Result<Value, ApiError> {
    let past = past_run(call, &asked.id)?;
    let changes = past.store.changes(&past.record)?;
    let (in_git, shown): (Vec<_>, Vec<_>) = Change::real_among(&changes).partition(|change| change.is_in_git());
    let secrets = past.secrets_in(&changes)?;
    let (mut details, mut bytes) = (Vec::new(), 0);
    for change in shown.iter().take(MAX_FILES) {
        details.push(("file", plain(&format!("{}: {}", past.context.relative(&change.path), change.in_words()))));
        let hunks = match past.context.is_secret(&change.path) {
            true => Some("(a secret, so it is not shown)".to_owned()),
            false if bytes < MAX_DIFF_LEN => {
                past.store.hunks(change, MAX_DIFF_LEN as u64)?.map(|hunks| secrets.mask(&hunks))
            }
            false => None,
        };
        let hunks = hunks.unwrap_or_else(|| "(binary, or too large to show)".to_owned());
        bytes += hunks.len();
        details.extend(hunks.split_terminator('\n').map(|line| ("diff", plain(line))));
    }
    for database in past.database_diffs()? {
        details.push(("file", plain(&format!("the database {}: {}", database.name, database.word))));
        details.extend(database.tables.iter().take(MAX_FILES).map(|table| ("diff", plain(&format!(" {table}")))));
    }
    let unshown = shown.len().saturating_sub(MAX_FILES) + in_git.len();
    Ok(
        json!({"run": past.record.id, "command": plain(&past.command), "details": details, "unshown": unshown, "shared": past.record.is_shared, "lasting_effects": lasting_effects(call, &past)?}),
    )
}

pub(in crate::http) fn undo(call: &Call, asked: Asked) -> Result<Value, ApiError> {
    let (past, Undoing { force, dry_run, seen }) = (past_run(call, &asked.id)?, parse(&asked.input)?);
    if dry_run {
        // The digest comes first, so that it covers no edit which the words leave out.
        let seen = digest_of_present(&past)?;
        let left = past.describe_left(&past.plan_undo(Selection { paths: &[], force: false })?.files.left);
        return Ok(json!({"left": Vec::from_iter(left.iter().map(|it| plain(it))), "seen": seen}));
    }
    if let Some(seen) = seen
        && seen != digest_of_present(&past)?.as_str()
    {
        return Err(ApiError::Conflict("more has changed since that warning, so nothing was overwritten".to_owned()));
    }
    let caller = &call.caller;
    let principal = if caller.is_person { Principal::local(caller.actor(), None) } else { caller.principal() };
    let request = Request::new(principal, &past.context, past.undoing(force, &[]));
    let options = RunOptions { streams: Streams::Captured, ..RunOptions::default() };
    let completed = match call.tools.engine.execute(&past.context, request, &options)? {
        Reply::Completed(completed) => completed,
        Reply::Refused(refusal) => return Err(ApiError::Forbidden(plain(&refusal.ruling.reason))),
    };
    match &completed.report.outcome.ending {
        Ending::Failed(cause) => Err(ApiError::Invalid(plain(cause))),
        Ending::Exited(0) => {
            let changes = completed.report.outcome.changes_in_words();
            Ok(json!({"run": completed.run, "changes": changes, "lasting_effects": lasting_effects(call, &past)?}))
        }
        _ => {
            let left = past.describe_left(&completed.report.left).join("; nor ");
            Err(ApiError::Conflict(plain(&format!("the rest is undone, but not {left}"))))
        }
    }
}

fn lasting_effects(call: &Call, past: &PastRun) -> Result<Vec<String>, ApiError> {
    Ok(call.tools.engine.lasting_effects(past)?.iter().map(|sentence| plain(sentence)).collect())
}

/// Returns a digest of all that a forced undo would replace, as it is now.
fn digest_of_present(past: &PastRun) -> Result<Digest, ApiError> {
    let plan = past.plan_undo(Selection { paths: &[], force: true })?;
    let mut state = String::new();
    for step in &plan.files.steps {
        let status =
            step.path.symlink_metadata().ok().map(|file| (file.ino(), file.len(), file.mtime(), file.mtime_nsec()));
        state += &format!("{:?} {status:?}\n", step.path);
    }
    for step in &plan.databases {
        state += &format!("{} {:?}\n", step.database, step.present.checkpoint().map(|it| &it.contents.digest));
    }
    Ok(Digest::of_bytes(state.as_bytes()))
}

pub(in crate::http) fn halt(call: &Call, _: Asked) -> Result<Value, ApiError> {
    call.tools.engine.halt(call.caller.approver("over HTTP").1)?;
    Ok(json!({"halted": true}))
}

pub(in crate::http) fn resume(call: &Call, _: Asked) -> Result<Value, ApiError> {
    if call.tools.engine.is_halted() {
        call.tools.engine.resume(call.caller.approver("over HTTP").1)?;
    }
    Ok(json!({"halted": false}))
}
