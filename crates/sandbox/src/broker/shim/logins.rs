//! The shims for the programs that need the user's keys: ssh, and the one that signs.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::path::Path;

use aforge_core::shell_quote;

use super::pushes::run_checked;
use super::{
    OWN_SSH_VARIABLE, ask_broker, ask_git, become_program, follow, git, next_reply, program, repository, unbuffered,
};
use crate::broker::copy;
use crate::broker::messages::{Reply, Request, Signing, SshSession};
use crate::broker::signing::program_of;
use crate::broker::ssh::{LFS_SERVICE, PUSH_SERVICE};

/// Has the broker run ssh. What the broker declines is tried here, with whatever the command has been lent.
pub(super) fn ssh(arguments: &[OsString]) -> io::Result<i32> {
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
    let (from_git, to_broker) = (unbuffered(io::stdin())?, broker.try_clone()?);
    std::thread::Builder::new().spawn(move || {
        // If either has gone, the replies say why.
        let _ = copy(from_git, &to_broker);
        let _ = to_broker.shutdown(Shutdown::Write);
    })?;
    follow(&broker, &mut unbuffered(io::stdout())?)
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
    })
}

/// Returns the ssh command that git would have run without the shim.
fn own_ssh(arguments: &[OsString]) -> std::process::Command {
    let configured = || ask_git(git().args(["config", "core.sshCommand"]));
    let named = || std::env::var("GIT_SSH").ok().map(|program| shell_quote(program.as_bytes()));
    let ssh =
        std::env::var(OWN_SSH_VARIABLE).ok().or_else(configured).or_else(named).unwrap_or_else(|| "ssh".to_owned());
    let mut command = program("sh");
    command.args(["-c", &format!("{ssh} \"$@\""), "ssh"]).args(arguments);
    command
}

/// Has the broker sign. Any other use of the program, such as checking a signature, runs here.
pub(super) fn sign(format: &str, arguments: &[OsString]) -> io::Result<i32> {
    let words: Vec<&str> = arguments.iter().map(|word| word.to_str().unwrap_or_default()).collect();
    let request = |key: String, is_key_in_agent, payload| {
        ask_broker(&Request::Sign(Signing { format: format.to_owned(), key, is_key_in_agent, payload }))
    };
    match words[..] {
        ["--status-fd=2", "-bsau", key] => {
            let mut payload = Vec::new();
            io::stdin().read_to_end(&mut payload)?;
            follow(&request(key.to_owned(), false, payload)?, &mut unbuffered(io::stdout())?)
        }
        ["-Y", "sign", "-n", "git", "-f", key, ref flags @ .., file] if matches!(flags, [] | ["-U"]) => {
            let key = std::path::absolute(key)?.to_string_lossy().into_owned();
            let mut signature = Vec::new();
            let status = follow(&request(key, !flags.is_empty(), std::fs::read(file)?)?, &mut signature)?;
            std::fs::write(Path::new(&format!("{file}.sig")), signature)?;
            Ok(status)
        }
        _ => {
            let (keys, usual) = program_of(format);
            let configured =
                keys.iter().find_map(|key| ask_git(git().env("GIT_CONFIG_COUNT", "0").args(["config", key])));
            become_program(program(configured.as_deref().unwrap_or(usual)).args(arguments))
        }
    }
}
