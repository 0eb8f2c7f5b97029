//! The shims, which are aforge itself, started by git inside the sandbox. They hold nothing that the command does not.

mod pushes;
mod signatures;
mod ssh;

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::net::{Ipv4Addr, Shutdown, TcpStream};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitStatus, Stdio};

use super::helpers::REAL_GIT;
use super::messages::{Reply, Request};
use super::{PORT_VARIABLE, copy};
use crate::{receive, send};

/// This first argument makes aforge a shim. The next says which.
pub const SHIM_ARGUMENT: &str = "--shim-for-git";
/// This has the user's own `GIT_SSH_COMMAND`, whose place the shim has taken.
pub(super) const OWN_SSH_VARIABLE: &str = "AFORGE_GIT_SSH_COMMAND";

/// Runs the shim that the first of `words` names, and returns its exit status.
pub fn shim_main(words: &[OsString]) -> u8 {
    let Some((name, arguments)) = words.split_first() else { return 2 };
    let result = match name.to_str().unwrap_or_default() {
        "pack-objects" => pushes::pack_objects(arguments),
        "send-pack" => pushes::send_pack(arguments),
        "receive-pack" => pushes::receive_pack(arguments),
        "ssh" => ssh::run(arguments),
        name => signatures::run(name.trim_start_matches("sign-"), arguments),
    };
    match result {
        Ok(status) => status.try_into().unwrap_or(u8::MAX),
        Err(error) => {
            // With no error stream there is nobody to tell.
            let _ = writeln!(io::stderr(), "aforge: {error}");
            1
        }
    }
}

#[expect(clippy::disallowed_methods, reason = "a shim runs inside the sandbox, and starts what git would have")]
fn program(name: impl AsRef<std::ffi::OsStr>) -> Command {
    Command::new(name)
}

/// Returns the command for git itself, and not for its shim.
fn git() -> Command {
    let beside_shims = std::env::var_os("GIT_EXEC_PATH").map(|folder| PathBuf::from(folder).join(REAL_GIT));
    program(beside_shims.filter(|git| git.exists()).unwrap_or_else(|| "git".into()))
}

/// Returns what a git command prints, if it succeeds.
fn ask_git(command: &mut Command) -> Option<String> {
    let output = command.stdin(Stdio::null()).stderr(Stdio::null()).output().ok().filter(|it| it.status.success())?;
    Some(String::from_utf8(output.stdout).ok()?.trim_end_matches('\n').to_owned()).filter(|text| !text.is_empty())
}

/// Returns the git folder of the repository that git is working in.
fn repository() -> PathBuf {
    let folder = ask_git(git().args(["rev-parse", "--git-common-dir"])).unwrap_or_default();
    std::env::current_dir().unwrap_or_default().join(folder)
}

/// Replaces this process by `command`, and returns only if that fails.
fn become_program(command: &mut Command) -> io::Result<i32> {
    Err(command.exec())
}

fn code_of(status: ExitStatus) -> i32 {
    status.code().unwrap_or(1)
}

/// Returns a standard stream with no buffer, since a buffer would keep back what the other side waits for.
fn unbuffered(stream: impl AsFd) -> io::Result<File> {
    Ok(stream.as_fd().try_clone_to_owned()?.into())
}

fn ask_broker(request: &Request) -> io::Result<TcpStream> {
    let port: u16 = std::env::var(PORT_VARIABLE).unwrap_or_default().parse().map_err(io::Error::other)?;
    let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
    stream.set_nodelay(true)?;
    send(&stream, request)?;
    Ok(stream)
}

/// Returns the broker's next reply. A refusal is an error.
fn next_reply(stream: &TcpStream) -> io::Result<Reply> {
    match receive(stream) {
        Ok(Reply::Refused(reason)) => Err(io::Error::other(format!("refused: {reason}"))),
        Ok(reply) => Ok(reply),
        Err(error) => Err(io::Error::other(format!("the broker gave no answer: {error}"))),
    }
}

/// Passes on what the broker's program prints, beginning with `reply`, and returns its exit status.
fn follow(stream: &TcpStream, mut reply: Reply, output: &mut impl Write) -> io::Result<i32> {
    loop {
        match reply {
            Reply::Output(bytes) => output.write_all(&bytes)?,
            Reply::Errors(bytes) => io::stderr().write_all(&bytes)?,
            Reply::Exited(status) => return Ok(status),
            _ => return Err(io::ErrorKind::InvalidData.into()),
        }
        reply = next_reply(stream)?;
    }
}

/// Connects git to the program that the broker has started for it, and returns that program's exit status.
fn converse(broker: &TcpStream) -> io::Result<i32> {
    let (from_git, to_broker) = (unbuffered(io::stdin())?, broker.try_clone()?);
    std::thread::Builder::new().spawn(move || {
        // If either has gone, the replies say why.
        let _ = copy(from_git, &to_broker);
        let _ = to_broker.shutdown(Shutdown::Write);
    })?;
    follow(broker, next_reply(broker)?, &mut unbuffered(io::stdout())?)
}
