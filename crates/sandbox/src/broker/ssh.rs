//! Runs ssh for git, outside the sandbox, and reads a push's updates before it passes them on.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::process::{ChildStdin, Command};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::time::Duration;

use aforge_core::{is_loopback, shell_quote};

use super::messages::{Reply, SshSession};
use super::user::wait;
use super::{Door, copy, read_updates};
use crate::send;

pub(super) const PUSH_SERVICE: &str = "git-receive-pack";
pub(super) const LFS_SERVICE: &str = "git-lfs-authenticate";
const FETCH_SERVICES: [&str; 2] = ["git-upload-pack", "git-upload-archive"];
/// Whatever the user's settings say, the remote gets no way back into this machine.
const OPTIONS: [&str; 4] = ["ForwardAgent=no", "ForwardX11=no", "ClearAllForwardings=yes", "PermitLocalCommand=no"];
/// A connection that ssh keeps for later use holds its error stream open, so the end of that is not waited for long.
const LAST_ERRORS_TIMEOUT: Duration = Duration::from_millis(200);

impl SshSession {
    /// Returns the remote's address.
    pub(super) fn address(&self) -> String {
        let port = self.port.map(|port| format!(":{port}")).unwrap_or_default();
        format!("ssh://{}{port}/{}", self.destination, self.path.trim_start_matches('/'))
    }

    fn is_plain(&self) -> bool {
        let is_in_name = |c: char| c.is_ascii_alphanumeric() || "._-@:+".contains(c);
        let is_name =
            self.destination.chars().all(is_in_name) && self.destination.split('@').all(|part| !part.starts_with('-'));
        let is_service = [PUSH_SERVICE, LFS_SERVICE].iter().chain(&FETCH_SERVICES).any(|it| *it == self.service);
        is_name && is_service && !self.path.starts_with('-') && !self.path.contains(char::is_control)
    }
}

/// Carries out the session, and returns the last reply.
pub(super) fn serve(door: &Door, session: &SshSession, stream: &TcpStream) -> Result<Reply, String> {
    let pushes = session.service == PUSH_SERVICE || session.uploads;
    let ssh = match door.user.ssh_command() {
        Ok(ssh) => ssh,
        Err(reason) => return Ok(Reply::Declined(reason)),
    };
    let host = session.destination.rsplit('@').next().unwrap_or_default();
    // Tests that bring their own ssh, or their own server, do not mean the user's keys.
    let means_users_keys = door.may_ask && session.own_command == ssh && !is_loopback(host);
    if !session.is_plain() || !(door.is_open(pushes) || means_users_keys) {
        return Ok(Reply::Declined("the command does not name this use of git".to_owned()));
    }
    door.check_remote(&session.address(), pushes)?;
    let mut command = command_for(door, &ssh, session);
    door.note_repository(session.repository.clone());
    door.note_contact(format!("{host}:{}", session.port.unwrap_or(22)));
    relay(door, session, &mut command, stream).map_err(|error| format!("ssh failed: {error}"))?
}

fn command_for(door: &Door, ssh: &str, session: &SshSession) -> Command {
    let mut command = door.user.command("sh");
    command.args(["-c", &format!("exec env {ssh} \"$@\""), "ssh"]).env_remove("GIT_PROTOCOL");
    command.args(OPTIONS.into_iter().flat_map(|option| ["-o", option]));
    if session.wants_version_2 {
        command.env("GIT_PROTOCOL", "version=2").args(["-o", "SendEnv=GIT_PROTOCOL"]);
    }
    command.args(session.port.into_iter().flat_map(|port| ["-p".to_owned(), port.to_string()]));
    let mut remote_command = format!("{} '{}'", session.service, session.path.replace('\'', r"'\''"));
    if session.service == LFS_SERVICE {
        let operation = if session.uploads { "upload" } else { "download" };
        remote_command = format!("{LFS_SERVICE} {} {operation}", shell_quote(session.path.as_bytes()));
    }
    command.arg(&session.destination).arg(remote_command);
    command
}

fn relay(
    door: &Door,
    session: &SshSession,
    command: &mut Command,
    stream: &TcpStream,
) -> io::Result<Result<Reply, String>> {
    let mut ssh = command.spawn()?;
    let (Some(stdin), Some(stdout), Some(stderr)) = (ssh.stdin.take(), ssh.stdout.take(), ssh.stderr.take()) else {
        return Err(io::ErrorKind::BrokenPipe.into());
    };
    send(stream, &Reply::Allowed)?;
    let replies = Arc::new(Mutex::new(stream.try_clone()?));
    let (errors_ended, errors_end) = mpsc::channel();
    let for_errors = Arc::clone(&replies);
    std::thread::Builder::new().spawn(move || {
        pass_back(stderr, Reply::Errors, &for_errors);
        errors_ended.send(())
    })?;

    let is_refused = AtomicBool::new(false);
    let (status, passed_on) = std::thread::scope(|scope| {
        let output = scope.spawn(|| pass_back(stdout, Reply::Output, &replies));
        let input = std::thread::Builder::new().stack_size(aforge_core::STACK_BYTES).spawn_scoped(scope, || {
            pass_on(door, session, stream, stdin).inspect_err(|_| is_refused.store(true, Ordering::Relaxed))
        });
        let status = wait(&mut ssh, || {
            input.is_err() || is_refused.load(Ordering::Relaxed) || door.has_ended.load(Ordering::Relaxed)
        });
        let _ = output.join();
        // This ends the thread that waits for more from git.
        let _ = stream.shutdown(std::net::Shutdown::Read);
        (status, input.ok().and_then(|input| input.join().ok()))
    });
    let _ = errors_end.recv_timeout(LAST_ERRORS_TIMEOUT);
    if let Some(Err(reason)) = passed_on {
        return Ok(Err(reason));
    }
    Ok(Ok(Reply::Exited(status?.code().unwrap_or(255))))
}

/// Sends git's bytes to ssh. The error is the reason why a push's updates were not sent.
fn pass_on(door: &Door, session: &SshSession, mut git: &TcpStream, mut ssh: ChildStdin) -> Result<(), String> {
    let mut raw = Vec::new();
    if session.service == PUSH_SERVICE {
        match read_updates(&mut git, &mut raw) {
            Ok(updates) => door.check_updates(&session.address(), &updates)?,
            // Either side has hung up, and says why for itself.
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(()),
            Err(error) => return Err(error.to_string()),
        }
    }
    let _ = ssh.write_all(&raw).and_then(|()| copy(git, ssh));
    Ok(())
}

/// Sends one of ssh's streams to the shim, until either has gone.
fn pass_back(mut source: impl Read, reply: fn(Vec<u8>) -> Reply, replies: &Mutex<TcpStream>) {
    let mut buffer = vec![0; 64 * 1024];
    while let Ok(length @ 1..) = source.read(&mut buffer) {
        let bytes = buffer.get(..length).unwrap_or_default().to_vec();
        if send(&*replies.lock().unwrap_or_else(PoisonError::into_inner), &reply(bytes)).is_err() {
            return;
        }
    }
}
