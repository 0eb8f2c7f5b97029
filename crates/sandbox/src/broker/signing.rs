//! Signs a commit or a tag with the user's own key, outside the sandbox, and checks signatures against their keyring.

use std::io;
use std::net::TcpStream;
use std::process::Output;

use super::messages::{Reply, Signing, Verifying};
use super::user::{PROMPT_TIMEOUT, QUICK_TIMEOUT, run};
use super::{Door, User};
use crate::send;

pub(super) const KEYRING_VARIABLE: &str = "GNUPGHOME";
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
pub(super) fn sign(door: &Door, signing: &Signing, stream: &TcpStream) -> Result<Reply, String> {
    let has_own_keyring = signing.format != "ssh" && signing.keyring != std::env::var_os(KEYRING_VARIABLE);
    if has_own_keyring || !(door.rights.signs || door.may_ask) {
        return Ok(Reply::Declined("the command does not sign with your key".to_owned()));
    }
    if !is_commit_or_tag(&signing.payload) {
        return Err("only a commit or a tag is signed".to_owned());
    }
    let program = users_program(&door.user, &signing.format)?;
    door.check_signing()?;
    let signed = make_signature(door, program, signing).and_then(|output| pass_back(output, stream));
    signed.map_err(|error| format!("{program} could not sign: {error}"))
}

/// Sends what the program says of a signature, and returns the last reply. Only public keys are used for that.
pub(super) fn verify(door: &Door, verifying: &Verifying, stream: &TcpStream) -> Result<Reply, String> {
    let is_gnupg = ["openpgp", "x509"].contains(&verifying.format.as_str());
    if !is_gnupg || verifying.keyring != std::env::var_os(KEYRING_VARIABLE) {
        return Ok(Reply::Declined("the command has a keyring of its own".to_owned()));
    }
    let program = match users_program(&door.user, &verifying.format) {
        Ok(program) => program,
        Err(reason) => return Ok(Reply::Declined(reason)),
    };
    let checked = check_signature(door, program, verifying).and_then(|output| pass_back(output, stream));
    checked.map_err(|error| format!("{program} could not check a signature: {error}"))
}

/// Returns the program that the user's git runs for a format, or the reason why the broker may not run it.
fn users_program<'a>(user: &'a User, format: &str) -> Result<&'a str, String> {
    let (keys, usual) = program_of(format);
    let is_usual = |program: &str| ["gpg", "gpg2", "gpgsm", "ssh-keygen"].contains(&program);
    Ok(user.program(keys, is_usual)?.unwrap_or(usual))
}

fn pass_back(output: Output, stream: &TcpStream) -> io::Result<Reply> {
    send(stream, &Reply::Output(output.stdout))?;
    send(stream, &Reply::Errors(output.stderr))?;
    Ok(Reply::Exited(output.status.code().unwrap_or(1)))
}

fn check_signature(door: &Door, program: &str, verifying: &Verifying) -> io::Result<Output> {
    let signature = tempfile::NamedTempFile::new_in(&door.state_folder)?;
    std::fs::write(&signature, &verifying.signature)?;
    let mut command = door.user.command(program);
    // Looking a key or a certificate up would reach a host of the signature's choosing.
    if verifying.format == "openpgp" {
        command.args(["--no-auto-key-retrieve", "--keyid-format=long"]);
    } else {
        command.arg("--disable-dirmngr");
    }
    command.args(["--status-fd=1", "--verify"]).arg(signature.path()).arg("-");
    run(&mut command, &verifying.payload, QUICK_TIMEOUT, &door.has_ended)
}

fn make_signature(door: &Door, program: &str, signing: &Signing) -> io::Result<Output> {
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
