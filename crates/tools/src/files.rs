//! The `read`, `write` and `edit` tools.
//!
//! They run in no sandbox. So a path is resolved before it is judged, and then opened through no symlink at all.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use aforge_core::{Actor, Digest, Finding, Operation, Restored, RuleId, Secrets, ToolStep, Verdict, has_mask};
use aforge_engine::{ProjectContext, lost_value};
use aforge_inspect::real_path;
use rustix::fs::{CWD, Mode, OFlags, mkdirat, openat};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::call::Worked;
use crate::{Call, ToolError, ToolReply, parse};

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
pub struct WriteArguments {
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

fn resolved(context: &ProjectContext, path: &str) -> Result<PathBuf, ToolError> {
    let real = real_path(&context.cwd.join(path));
    let is_plain = real.to_str().is_some_and(|text| text.len() < 4096 && !text.contains('\0'));
    if is_plain { Ok(real) } else { Err(ToolError::Invalid("the path is too long, or is not text".to_owned())) }
}

fn operation(
    name: &str,
    step: fn(String) -> ToolStep,
    real: &Path,
    arguments: &impl Serialize,
) -> Result<Operation, ToolError> {
    Ok(Operation::Tool {
        name: name.to_owned(),
        steps: vec![step(real.to_string_lossy().into_owned())],
        input: Digest::of_json(arguments)?,
    })
}

impl WriteArguments {
    /// Returns the operation that the `write` tool would put to the judge.
    pub fn operation(&self, context: &ProjectContext) -> Result<Operation, ToolError> {
        operation("write", ToolStep::Write, &resolved(context, &self.path)?, self)
    }
}

fn objection_to(context: &ProjectContext, real: &Path) -> Option<Finding> {
    let reason = || format!("{} is outside the project, and the file tools keep inside it", real.display());
    (!context.includes(real)).then(|| Finding::new(Verdict::Void, RuleId::ToolsOutsideTheProject, reason()))
}

/// What a call of one of these tools would put to the judge.
pub(crate) fn proposed(
    context: &ProjectContext,
    name: &str,
    arguments: &Value,
) -> Result<(Operation, Option<Finding>), ToolError> {
    let (step, path): (fn(String) -> ToolStep, _) = match name {
        "read" => (ToolStep::Read, parse::<ReadArguments>(arguments)?.path),
        "write" => (ToolStep::Write, parse::<WriteArguments>(arguments)?.path),
        "edit" => (ToolStep::Edit, parse::<EditArguments>(arguments)?.path),
        _ => {
            return Err(ToolError::Invalid(format!(
                "a step can call read, write, edit or a federated tool, and not {name:.100}"
            )));
        }
    };
    let real = resolved(context, &path)?;
    Ok((operation(name, step, &real, arguments)?, objection_to(context, &real)))
}

/// A tool's one step on one path.
pub(crate) struct FileStep<'a> {
    pub tool: &'a str,
    pub step: fn(String) -> ToolStep,
    pub path: &'a str,
}

/// Takes a step on one path through the pipeline. `work` is given the real path.
pub(crate) fn governed(
    call: &Call,
    FileStep { tool, step, path }: FileStep<'_>,
    arguments: &impl Serialize,
    work: impl FnOnce(&Call, &Path, &Secrets) -> Result<Worked, ToolError>,
) -> Result<ToolReply, ToolError> {
    call.caller.needs_to_look()?;
    let real = resolved(&call.context, path)?;
    let request = call.request(operation(tool, step, &real, arguments)?).objecting(objection_to(&call.context, &real));
    call.carry_out(request, |call, secrets| work(call, &real, secrets))
}

pub(crate) fn read(call: &mut Call, arguments: ReadArguments) -> Result<ToolReply, ToolError> {
    governed(
        call,
        FileStep { tool: "read", step: ToolStep::Read, path: &arguments.path },
        &arguments,
        |_, real, secrets| {
            let text = secrets.mask(&text_at(real).map_err(cannot("read", real))?);
            let skipped = arguments.offset.unwrap_or(1).saturating_sub(1) as usize;
            let wanted: String =
                text.split_inclusive('\n').skip(skipped).take(arguments.limit.unwrap_or(u32::MAX) as usize).collect();
            let content = wanted.get(..wanted.floor_char_boundary(MAX_READ_LEN)).unwrap_or_default();
            let result = json!({"content": content, "total_lines": text.lines().count(), "truncated": content.len() < wanted.len()});
            Ok(Worked::showing(result, &arguments.path, content.to_owned()))
        },
    )
}

/// Creates or replaces a file in the project.
pub fn write(call: &mut Call, arguments: WriteArguments) -> Result<ToolReply, ToolError> {
    call.caller.needs_to_act()?;
    governed(
        call,
        FileStep { tool: "write", step: ToolStep::Write, path: &arguments.path },
        &arguments,
        |_, real, secrets| {
            replace(real, &arguments.content, secrets)
                .map(|()| Worked::facts(json!({"bytes": arguments.content.len()})))
        },
    )
}

pub(crate) fn edit(call: &mut Call, arguments: EditArguments) -> Result<ToolReply, ToolError> {
    call.caller.needs_to_act()?;
    if arguments.old_string.is_empty() {
        return Err(ToolError::missing("old_string"));
    }
    governed(
        call,
        FileStep { tool: "edit", step: ToolStep::Edit, path: &arguments.path },
        &arguments,
        |_, real, secrets| {
            let mut text = text_at(real).map_err(cannot("read", real))?;
            if has_mask(arguments.old_string.as_bytes()) {
                text = secrets.mask(&text);
            }
            let as_in_file = |part: &str| match text.contains("\r\n") && !text.contains(&arguments.old_string) {
                true => part.replace("\r\n", "\n").replace('\n', "\r\n"),
                false => part.to_owned(),
            };
            let (old, new) = (as_in_file(&arguments.old_string), as_in_file(&arguments.new_string));
            match text.matches(&old).count() {
                0 => Err(ToolError::Invalid("old_string is not in the file; read it again".to_owned())),
                count @ 2.. if !arguments.replace_all => Err(ToolError::Invalid(format!(
                    "old_string occurs {count} times; give more of it, or set replace_all"
                ))),
                count if count.saturating_mul(new.len()) as u64 > MAX_FILE_BYTES => {
                    Err(ToolError::Invalid("the file would be over the limit of 16 MiB".to_owned()))
                }
                count => replace(real, &text.replace(&old, &new), secrets)
                    .map(|()| Worked::facts(json!({"replacements": count}))),
            }
        },
    )
}

/// Returns the text of a project's file as `actor` may be shown it, or `None` if it is secret or forbidden.
pub fn shown_text(context: &ProjectContext, actor: &Actor, path: impl AsRef<Path>) -> Option<String> {
    let real = real_path(&context.cwd.join(path));
    if context.forbids_reading(actor, &real) {
        return None;
    }
    Some(context.secrets().mask(&open_text(context, real)?))
}

/// The text of a project's file that is no secret.
pub(crate) fn open_text(context: &ProjectContext, path: impl AsRef<Path>) -> Option<String> {
    let real = real_path(&context.cwd.join(path));
    (context.includes(&real) && !context.hides(&real) && !context.is_secret(&real)).then(|| text_at(&real).ok())?
}

fn cannot(verb: &'static str, real: &Path) -> impl FnOnce(io::Error) -> ToolError {
    move |error| ToolError::Invalid(format!("cannot {verb} {}: {error}", real.display()))
}

fn text_at(real: &Path) -> io::Result<String> {
    let file = open(real, OFlags::RDONLY)?;
    if file.metadata()?.len() > MAX_FILE_BYTES {
        return Err(io::Error::other("it is over the limit of 16 MiB; use the shell tool"));
    }
    io::read_to_string(file.take(MAX_FILE_BYTES))
}

/// A mask in `content` gets back the value that it stood for in the file.
fn replace(real: &Path, content: &str, secrets: &Secrets) -> Result<(), ToolError> {
    let old = if has_mask(content.as_bytes()) { text_at(real).unwrap_or_default() } else { String::new() };
    let content = match secrets.restore(&old, content) {
        Restored::Unchanged => content.to_owned(),
        Restored::Text(text) => text,
        Restored::Lost(name) => {
            return Err(ToolError::Invalid(lost_value(&real.to_string_lossy(), &name, "is left as it was")));
        }
    };
    let written = open(real, OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC)
        .and_then(|mut file| file.write_all(content.as_bytes()));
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
