//! The shim for ssh.

use std::ffi::OsString;
use std::io::{self, Write};

use super::pushes::run_checked;
use super::{OWN_SSH_VARIABLE, ask_broker, ask_git, become_program, converse, git, next_reply, program, repository};
use crate::broker::messages::{Reply, Request, SshSession};
use crate::broker::ssh::{LFS_SERVICE, PUSH_SERVICE};
use crate::broker::ssh_settings::chosen_command;

/// Has the broker run ssh. What the broker declines is tried here, with whatever the command has been lent.
pub(super) fn run(arguments: &[OsString]) -> io::Result<i32> {
    let words: Option<Vec<&str>> = arguments.iter().map(|word| word.to_str()).collect();
    let Some(session) = words.as_deref().and_then(session_of) else { return become_program(&mut own_ssh(arguments)) };
    let (address, pushes) = (session.address(), session.service == PUSH_SERVICE);
    let broker = ask_broker(&Request::Ssh(session))?;
    if let Reply::Declined(reason) = next_reply(&broker)? {
        let mut command = own_ssh(arguments);
        let status = if pushes { run_checked(&mut command, address)? } else { super::code_of(command.status()?) };
        if status != 0 {
            writeln!(io::stderr(), "aforge: the broker did not run ssh, because {reason}")?;
        }
        return Ok(status);
    }
    converse(&broker)
}

/// Reads the arguments that git gives to OpenSSH.
fn session_of(words: &[&str]) -> Option<SshSession> {
    let [options @ .., destination, remote_command] = words else { return None };
    let mut port = None;
    let mut options = options.iter();
    while let Some(option) = options.next() {
        match *option {
            "-p" => port = Some(options.next()?.parse().ok()?),
            "-o" if options.next() == Some(&"SendEnv=GIT_PROTOCOL") => {}
            "-4" | "-6" | "--" => {}
            _ => return None,
        }
    }
    let (service, rest) = remote_command.split_once(' ')?;
    let (path, operation) = if service == LFS_SERVICE { rest.rsplit_once(' ')? } else { (rest, "") };
    let path = path.strip_prefix('\'').and_then(|path| path.strip_suffix('\'')).unwrap_or(path);
    Some(SshSession {
        destination: (*destination).to_owned(),
        port,
        service: service.to_owned(),
        path: path.replace(r"'\''", "'").replace(r"'\!'", "!"),
        uploads: operation == "upload",
        wants_version_2: std::env::var("GIT_PROTOCOL").is_ok_and(|protocol| protocol == "version=2"),
        repository: if service == PUSH_SERVICE { repository() } else { Default::default() },
        own_command: own_command(),
    })
}

/// Returns the ssh command that git would have run without the shim.
fn own_command() -> String {
    chosen_command(std::env::var(OWN_SSH_VARIABLE).ok(), ask_git(git().args(["config", "core.sshCommand"])))
}

fn own_ssh(arguments: &[OsString]) -> std::process::Command {
    let mut command = program("sh");
    command.args(["-c", &format!("{} \"$@\"", own_command()), "ssh"]).args(arguments);
    command
}
