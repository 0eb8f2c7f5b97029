//! Runs ssh for git, outside the sandbox.

use std::net::TcpStream;
use std::process::Command;

use aforge_core::{is_loopback, shell_quote};

use super::Door;
use super::messages::{Reply, SshSession};
use super::relay::relay;

pub(super) const PUSH_SERVICE: &str = "git-receive-pack";
pub(super) const LFS_SERVICE: &str = "git-lfs-authenticate";
const FETCH_SERVICES: [&str; 2] = ["git-upload-pack", "git-upload-archive"];
/// Whatever the user's settings say, the remote gets no way back into this machine.
const OPTIONS: [&str; 4] = ["ForwardAgent=no", "ForwardX11=no", "ClearAllForwardings=yes", "PermitLocalCommand=no"];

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
    let command = command_for(door, &ssh, session);
    door.note_repository(session.repository.clone());
    door.note_contact(format!("{host}:{}", session.port.unwrap_or(22)));
    let pushed_to = (session.service == PUSH_SERVICE).then(|| session.address());
    relay(door, pushed_to.as_deref(), command, stream).map_err(|error| format!("ssh failed: {error}"))?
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
