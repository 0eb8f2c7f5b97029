//! Signs a commit or a tag with the user's own key, outside the sandbox. It signs nothing else.

use std::io;
use std::net::TcpStream;
use std::process::Output;

use super::Door;
use super::messages::{Reply, Signing};
use super::user::{PROMPT_TIMEOUT, run};
use crate::send;

/// These are the values of git's `gpg.format`.
pub(super) const FORMATS: [&str; 3] = ["openpgp", "x509", "ssh"];

/// Returns the settings that name the program for a format, and the program that git uses without them.
pub(super) fn program_of(format: &str) -> (&'static [&'static str], &'static str) {
    match format {
        "ssh" => (&["gpg.ssh.program"], "ssh-keygen"),
        "x509" => (&["gpg.x509.program"], "gpgsm"),
        _ => (&["gpg.program", "gpg.openpgp.program"], "gpg"),
    }
}

/// Sends the signature and what the program said, and returns the last reply.
pub(super) fn serve(door: &Door, signing: &Signing, stream: &TcpStream) -> Result<Reply, String> {
    if !door.rights.signs || !is_commit_or_tag(&signing.payload) {
        return Err("only a commit or a tag is signed, and only for a command that makes one".to_owned());
    }
    let (keys, usual) = program_of(&signing.format);
    let is_usual = |program: &str| ["gpg", "gpg2", "gpgsm", "ssh-keygen"].contains(&program);
    let program = door.user.program(keys, is_usual)?.unwrap_or(usual);
    let signed = sign(door, program, signing).and_then(|output| {
        send(stream, &Reply::Output(output.stdout))?;
        send(stream, &Reply::Errors(output.stderr))?;
        Ok(Reply::Exited(output.status.code().unwrap_or(1)))
    });
    signed.map_err(|error| format!("{program} could not sign: {error}"))
}

fn sign(door: &Door, program: &str, signing: &Signing) -> io::Result<Output> {
    let mut command = door.user.command(program);
    if signing.format != "ssh" {
        command.args(["--status-fd=2", "-bsau", &signing.key]);
        return run(&mut command, &signing.payload, PROMPT_TIMEOUT, &door.has_ended);
    }
    let folder = tempfile::tempdir_in(&door.state_folder)?;
    let payload = folder.path().join("payload");
    std::fs::write(&payload, &signing.payload)?;
    command.args(["-Y", "sign", "-n", "git", "-f", &signing.key]).args(signing.is_key_in_agent.then_some("-U"));
    let output = run(command.arg(&payload), b"", PROMPT_TIMEOUT, &door.has_ended)?;
    Ok(Output { stdout: std::fs::read(payload.with_extension("sig")).unwrap_or_default(), ..output })
}

/// A signature of any other text could stand for the user's word on a release or in a letter.
fn is_commit_or_tag(payload: &[u8]) -> bool {
    let header = payload.split(|byte| *byte == b'\n').take_while(|line| !line.is_empty());
    let fields: Vec<&[u8]> = header.filter_map(|line| line.split(|byte| *byte == b' ').next()).collect();
    match fields.as_slice() {
        [b"tree", rest @ ..] => rest.contains(&&b"author"[..]) && rest.contains(&&b"committer"[..]),
        [b"object", b"type", b"tag", b"tagger", ..] => true,
        _ => false,
    }
}
