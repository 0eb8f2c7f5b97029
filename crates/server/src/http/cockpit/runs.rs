//! A person's controls over HTTP: the diff of a run, a turn or a session, undo, halt and resume.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use aforge_core::{Digest, Ending, Span, plain};
use aforge_engine::{PastRun, Principal, Reply, Request, RunOptions, Whose};
use aforge_sandbox::Streams;
use aforge_snapshot::{Change, Selection};
use aforge_tools::{Call, parse};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::ApiError;
use crate::http::routes::Asked;

/// A page of a diff ends after this many files, or once it has this many bytes.
const MAX_FILES: usize = 200;
const MAX_PAGE_BYTES: usize = 256 << 10;
/// A file that is asked for by itself is shown up to this size.
const MAX_FILE_BYTES: u64 = 32 << 20;

#[derive(Deserialize, JsonSchema)]
pub(in crate::http) struct Part {
    /// For a session or a turn, the root of the project whose changes are meant.
    project: Option<PathBuf>,
    /// The `next` of the last page.
    from: Option<String>,
    /// The `key` of the one file that is meant.
    file: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
pub(in crate::http) struct Undoing {
    #[serde(flatten)]
    part: Part,
    /// Overwrite files that were edited after the run.
    #[serde(default)]
    force: bool,
    /// Undo nothing, and say what stands in the way. The answer has a `seen`.
    #[serde(default)]
    dry_run: bool,
    /// From a dry run. If anything that would be overwritten has changed since, nothing is undone.
    seen: Option<String>,
}

pub(super) fn needs_files(call: &Call) -> Result<(), ApiError> {
    let is_owner = call.caller.is_person || call.caller.band.may_act();
    let reason = "a project's files take a forge, and `aforge open` or a key that acts";
    Ok(call.caller.needs(is_owner && call.tools.has_forge, reason)?)
}

/// `ends_calls` closes the record of an agent's call that may still be going on, which only an undo should do.
fn past_run(call: &Call, id: &str, part: &Part, ends_calls: bool) -> Result<PastRun, ApiError> {
    needs_files(call)?;
    let engine = &call.tools.engine;
    let Some(span) = Span::parse(id) else { return Ok(engine.past_run(Some(id), &call.context.cwd, Whose::Anyones)?) };
    let root = part.project.as_deref().or(call.context.project()).ok_or(ApiError::missing("project"))?;
    Ok(engine.span_in_store(&span, root, ends_calls)?)
}

/// Names a file in a request, whatever bytes its path has.
fn key_of(change: &Change) -> String {
    format!("{:.24}", Digest::of_bytes(change.path.as_os_str().as_encoded_bytes()).as_str())
}

impl Part {
    /// Returns the changes to the one file that is meant, or else to all.
    fn changes_in(&self, past: &PastRun) -> Result<Vec<Change>, ApiError> {
        let mut changes = past.changed_files()?;
        if let Some(key) = &self.file {
            changes.retain(|change| key_of(change) == *key);
            if changes.is_empty() {
                return Err(ApiError::NotFound("that file is no longer among the changes; reload the page".to_owned()));
            }
        }
        Ok(changes)
    }
}

pub(in crate::http) fn diff(call: &Call, asked: Asked) -> Result<Value, ApiError> {
    let part: Part = parse(&asked.input)?;
    let past = past_run(call, &asked.id, &part, false)?;
    let first = part.from.as_deref().map_or(Ok(0), str::parse);
    let first: usize = first.map_err(|_| ApiError::Invalid("for `from`, give a number".to_owned()))?;
    let (changes, secrets) = (part.changes_in(&past)?, past.secrets_in(&past.changed_files()?)?);
    let max = if part.file.is_some() { MAX_FILE_BYTES } else { MAX_PAGE_BYTES as u64 };
    let (mut files, mut bytes) = (Vec::new(), 0);
    for change in changes.iter().skip(first).take(MAX_FILES) {
        if bytes >= MAX_PAGE_BYTES {
            break;
        }
        let file = past.describe_change(change, &secrets, max)?;
        bytes += file.diff.as_ref().map_or(0, String::len);
        files.push(json!({"key": key_of(change), "file": file}));
    }
    let is_whole = part.file.is_none();
    let mut databases = Vec::new();
    for database in past.database_diffs()?.into_iter().filter(|_| is_whole && first == 0) {
        let tables = Vec::from_iter(database.tables.iter().map(|table| plain(table)));
        databases.push(json!({"name": plain(&database.name), "word": database.word, "tables": tables}));
    }
    let next = first + files.len();
    Ok(json!({
        "run": past.record.id,
        "command": plain(&past.command),
        "files": files,
        "count": changes.len(),
        "next": (next < changes.len()).then(|| next.to_string()),
        "databases": databases,
        "in_git": past.store.changes(&past.record)?.iter().filter(|change| is_whole && change.is_in_git()).count(),
        "shared": past.record.is_shared,
        "is_undone": past.store.is_undone(&past.record.id)?,
        "lasting_effects": if is_whole && first == 0 { lasting_effects(call, &past)? } else { Vec::new() },
    }))
}

pub(in crate::http) fn undo(call: &Call, asked: Asked) -> Result<Value, ApiError> {
    let Undoing { part, force, dry_run, seen } = parse(&asked.input)?;
    let past = past_run(call, &asked.id, &part, true)?;
    let chosen = if part.file.is_some() { part.changes_in(&past)? } else { Vec::new() };
    let paths: Vec<PathBuf> = chosen.into_iter().map(|change| change.path).collect();
    if dry_run {
        // The digest comes first, so that it covers no edit which the words leave out.
        let seen = digest_of_present(&past, &paths)?;
        let left = past.plan_undo(Selection { paths: &paths, force: false })?.files.left;
        let can_force = left.iter().any(|left| left.reason.yields_to_force());
        let left = Vec::from_iter(past.describe_left(&left).iter().map(|it| plain(it)));
        return Ok(json!({"left": left, "can_force": can_force, "seen": seen}));
    }
    if let Some(seen) = seen
        && seen != digest_of_present(&past, &paths)?.as_str()
    {
        return Err(ApiError::Conflict("more has changed since that warning, so nothing was overwritten".to_owned()));
    }
    let caller = &call.caller;
    let principal = if caller.is_person { Principal::local(caller.actor(), None) } else { caller.principal() };
    let request = Request::new(principal, &past.context, past.undoing(force, &paths));
    let options = RunOptions { streams: Streams::Captured, ..RunOptions::default() };
    let completed = match call.tools.engine.execute(&past.context, request, &options)? {
        Reply::Completed(completed) => completed,
        Reply::Refused(refusal) => return Err(ApiError::Forbidden(plain(&refusal.ruling.reason))),
    };
    let left = Vec::from_iter(past.describe_left(&completed.report.left).iter().map(|it| plain(it)));
    match &completed.report.outcome.ending {
        Ending::Failed(cause) => Err(ApiError::Invalid(plain(cause))),
        Ending::Exited(0) => {
            let lasting = if paths.is_empty() { lasting_effects(call, &past)? } else { Vec::new() };
            let changes = plain(&completed.report.outcome.changes_in_words());
            Ok(json!({"run": completed.run, "changes": changes, "left": left, "lasting_effects": lasting}))
        }
        _ => Err(ApiError::Conflict(format!("the rest is undone, but not {}", left.join("; nor ")))),
    }
}

fn lasting_effects(call: &Call, past: &PastRun) -> Result<Vec<String>, ApiError> {
    Ok(call.tools.engine.lasting_effects(past)?.iter().map(|sentence| plain(sentence)).collect())
}

/// Returns a digest of all that a forced undo would replace, as it is now.
fn digest_of_present(past: &PastRun, paths: &[PathBuf]) -> Result<Digest, ApiError> {
    let plan = past.plan_undo(Selection { paths, force: true })?;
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
