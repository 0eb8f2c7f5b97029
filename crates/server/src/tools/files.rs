//! The `read`, `write` and `edit` tools.
//!
//! They run in no sandbox. So a path is resolved before it is judged, and then opened through no symlink at all.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use aforge_core::{Digest, Finding, Operation, ToolStep, Verdict};
use aforge_engine::ProjectContext;
use aforge_inspect::real_path;
use rustix::fs::{CWD, Mode, OFlags, mkdirat, openat};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::call::{Call, parse};
use crate::{ApiError, reply};

const MAX_FILE_BYTES: u64 = 16 << 20;
const MAX_READ_LEN: usize = 256 << 10;

#[derive(Serialize, Deserialize, JsonSchema)]
pub(crate) struct ReadArguments {
    #[serde(alias = "file_path")]
    path: String,
    /// The first line to give, counting from 1.
    offset: Option<u32>,
    /// The most lines to give.
    limit: Option<u32>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub(crate) struct WriteArguments {
    #[serde(alias = "file_path")]
    path: String,
    content: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub(crate) struct EditArguments {
    #[serde(alias = "file_path")]
    path: String,
    /// It must occur exactly once, unless replace_all is set.
    old_string: String,
    new_string: String,
    #[serde(default)]
    replace_all: bool,
}

fn resolved(context: &ProjectContext, path: &str) -> Result<PathBuf, ApiError> {
    let real = real_path(&context.cwd.join(path));
    let is_plain = real.to_str().is_some_and(|text| text.len() < 4096 && !text.contains('\0'));
    if is_plain { Ok(real) } else { Err(ApiError::Invalid("the path is too long, or is not text".to_owned())) }
}

fn operation(
    name: &str,
    step: fn(String) -> ToolStep,
    real: &Path,
    arguments: &impl Serialize,
) -> Result<Operation, ApiError> {
    Ok(Operation::Tool {
        name: name.to_owned(),
        steps: vec![step(real.to_string_lossy().into_owned())],
        input: Digest::of_json(arguments)?,
    })
}

impl WriteArguments {
    pub(crate) fn operation(&self, context: &ProjectContext) -> Result<Operation, ApiError> {
        operation("write", ToolStep::Write, &resolved(context, &self.path)?, self)
    }
}

fn objection_to(context: &ProjectContext, real: &Path) -> Option<Finding> {
    let reason = || format!("{} is outside the project, and the file tools keep inside it", real.display());
    (!context.includes(real)).then(|| Finding::new(Verdict::Void, "tools.outside-the-project", reason()))
}

/// What a call of one of these tools would put to the judge.
pub(crate) fn proposed(
    context: &ProjectContext,
    name: &str,
    arguments: &Value,
) -> Result<(Operation, Option<Finding>), ApiError> {
    let (step, path): (fn(String) -> ToolStep, _) = match name {
        "read" => (ToolStep::Read, parse::<ReadArguments>(arguments)?.path),
        "write" => (ToolStep::Write, parse::<WriteArguments>(arguments)?.path),
        "edit" => (ToolStep::Edit, parse::<EditArguments>(arguments)?.path),
        _ => {
            return Err(ApiError::Invalid(format!(
                "a step can call read, write, edit or a federated tool, and not {name:.100}"
            )));
        }
    };
    let real = resolved(context, &path)?;
    Ok((operation(name, step, &real, arguments)?, objection_to(context, &real)))
}

/// Takes a step on one path through the gate, and then calls `work` with the real path.
pub(super) fn governed(
    call: &mut Call,
    (name, step, path): (&str, fn(String) -> ToolStep, &str),
    arguments: &impl Serialize,
    work: impl FnOnce(&Call, &Path) -> Result<Value, ApiError>,
) -> Result<Value, ApiError> {
    call.caller.needs_to_look()?;
    let real = resolved(&call.context, path)?;
    call.evidence.objections.extend(objection_to(&call.context, &real));
    let action = call.action(operation(name, step, &real, arguments)?);
    call.perform(action, |call, passed| Ok(reply::merged(passed.reply, work(call, &real)?)))
}

pub(crate) fn read(call: &mut Call, arguments: ReadArguments) -> Result<Value, ApiError> {
    governed(call, ("read", ToolStep::Read, &arguments.path), &arguments, |call, real| {
        let text = text_at(real).map_err(cannot("read", real))?;
        let skipped = arguments.offset.unwrap_or(1).saturating_sub(1) as usize;
        let wanted: String =
            text.split_inclusive('\n').skip(skipped).take(arguments.limit.unwrap_or(u32::MAX) as usize).collect();
        let content = wanted.get(..wanted.floor_char_boundary(MAX_READ_LEN)).unwrap_or_default();
        let result =
            json!({"content": content, "total_lines": text.lines().count(), "truncated": content.len() < wanted.len()});
        call.screened(result, &arguments.path, content)
    })
}

pub(crate) fn write(call: &mut Call, arguments: WriteArguments) -> Result<Value, ApiError> {
    call.caller.needs_to_act()?;
    governed(call, ("write", ToolStep::Write, &arguments.path), &arguments, |call, real| {
        replace(call, real, &arguments.content).map(|()| json!({"bytes": arguments.content.len()}))
    })
}

pub(crate) fn edit(call: &mut Call, arguments: EditArguments) -> Result<Value, ApiError> {
    call.caller.needs_to_act()?;
    if arguments.old_string.is_empty() {
        return Err(ApiError::missing("old_string"));
    }
    governed(call, ("edit", ToolStep::Edit, &arguments.path), &arguments, |call, real| {
        let text = text_at(real).map_err(cannot("read", real))?;
        let as_in_file = |part: &str| match text.contains("\r\n") && !text.contains(&arguments.old_string) {
            true => part.replace("\r\n", "\n").replace('\n', "\r\n"),
            false => part.to_owned(),
        };
        let (old, new) = (as_in_file(&arguments.old_string), as_in_file(&arguments.new_string));
        match text.matches(&old).count() {
            0 => Err(ApiError::Invalid("old_string is not in the file; read it again".to_owned())),
            count @ 2.. if !arguments.replace_all => {
                Err(ApiError::Invalid(format!("old_string occurs {count} times; give more of it, or set replace_all")))
            }
            count if count.saturating_mul(new.len()) as u64 > MAX_FILE_BYTES => {
                Err(ApiError::Invalid("the file would be over the limit of 16 MiB".to_owned()))
            }
            count => replace(call, real, &text.replace(&old, &new)).map(|()| json!({"replacements": count})),
        }
    })
}

/// The text of a project's file that is no secret.
pub(crate) fn open_text(context: &ProjectContext, path: impl AsRef<Path>) -> Option<String> {
    let real = real_path(&context.cwd.join(path));
    (context.includes(&real) && !context.hides(&real) && !context.is_secret(&real)).then(|| text_at(&real).ok())?
}

fn cannot(verb: &'static str, real: &Path) -> impl FnOnce(io::Error) -> ApiError {
    move |error| ApiError::Invalid(format!("cannot {verb} {}: {error}", real.display()))
}

fn text_at(real: &Path) -> io::Result<String> {
    let file = open(real, OFlags::RDONLY)?;
    if file.metadata()?.len() > MAX_FILE_BYTES {
        return Err(io::Error::other("it is over the limit of 16 MiB; use the shell tool"));
    }
    io::read_to_string(file.take(MAX_FILE_BYTES))
}

fn replace(call: &Call, real: &Path, content: &str) -> Result<(), ApiError> {
    let written = open(real, OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC)
        .and_then(|mut file| file.write_all(content.as_bytes()));
    call.server.engine.finalize_edits(&call.context.cwd)?;
    written.map_err(cannot("write", real))
}

fn open(real: &Path, flags: OFlags) -> io::Result<File> {
    let (safely, mut names) = (OFlags::NOFOLLOW | OFlags::CLOEXEC, real.iter());
    let (last, mut folder) = (names.next_back().unwrap_or_default(), None::<OwnedFd>);
    for name in names {
        let parent = folder.as_ref().map_or(CWD, std::os::fd::AsFd::as_fd);
        let enter = || openat(parent, name, safely | OFlags::PATH | OFlags::DIRECTORY, Mode::empty());
        folder = Some(match enter() {
            Err(rustix::io::Errno::NOENT) if flags.contains(OFlags::CREATE) => {
                mkdirat(parent, name, 0o777.into()).and_then(|()| enter())?
            }
            entered => entered?,
        });
    }
    let parent = folder.ok_or(io::ErrorKind::IsADirectory)?;
    // Without waiting, since it might be a pipe.
    let file = File::from(openat(parent, last, flags | safely | OFlags::NONBLOCK, 0o666.into())?);
    if file.metadata()?.is_file() { Ok(file) } else { Err(io::Error::other("it is not an ordinary file")) }
}
