//! Takes a push to a remote on this disk, for a command that may not write there.
//!
//! The remote has hooks of its own, which may run what was pushed, so `receive-pack` gets a sandbox too.

use std::io;
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Stdio;

use super::Door;
use super::helpers::installed_git;
use super::messages::Reply;
use super::relay::relay;
use crate::spec::Report;
use crate::supervise::supervisor_command;
use crate::{SandboxSpec, receive, send};

/// Carries out the push, and returns the last reply.
pub(super) fn serve(door: &Door, remote: &Path, stream: &TcpStream) -> Result<Reply, String> {
    let Some(spec) = door.receivers.get(remote) else {
        return Ok(Reply::Declined("the command does not name a push there".to_owned()));
    };
    door.user.check_settings()?;
    receive_pack(door, remote, spec.clone(), stream).map_err(|error| format!("git receive-pack failed: {error}"))?
}

fn receive_pack(
    door: &Door,
    remote: &Path,
    mut spec: SandboxSpec,
    stream: &TcpStream,
) -> io::Result<Result<Reply, String>> {
    let (git, _) = installed_git(&door.user).ok_or(io::ErrorKind::NotFound)?;
    let address = remote.to_string_lossy();
    spec.argv = vec![git.to_string_lossy().into_owned(), "receive-pack".to_owned(), address.to_string()];
    spec.env.push(("PATH".into(), std::env::join_paths(door.user.search_path()).unwrap_or_default()));

    let (control, supervisors_control) = UnixStream::pair()?;
    // Nobody answers on this socket, so whatever the supervisor would ask for is refused.
    let (_, supervisors_requests) = UnixStream::pair()?;
    let mut command = supervisor_command(&spec, vec![supervisors_control.into(), supervisors_requests.into()], true)?;
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let relayed = std::thread::scope(|scope| {
        scope.spawn(|| send(&control, &spec));
        relay(door, Some(&address), command, stream)
    })?;
    if relayed.is_err() {
        return Ok(relayed);
    }
    let report: Report = receive(&control)?;
    Ok(Ok(Reply::Exited(report.ending.exit_status().into())))
}
