//! The shim for the programs that make and check signatures.

use std::ffi::OsString;
use std::io::{self, Read};
use std::process::Command;

use rustix::fs::MemfdFlags;

use super::{ask_broker, ask_git, become_program, follow, git, next_reply, program, unbuffered};
use crate::broker::messages::{Reply, Request, Signing, Verifying};
use crate::broker::signing::{KEYRING_VARIABLE, program_of};
use crate::files::in_memory;

/// Has the broker do what git asks of the program for `format`. What needs none of the user's keys is done here.
pub(super) fn run(format: &str, arguments: &[OsString]) -> io::Result<i32> {
    let words: Vec<&str> = arguments.iter().map(|word| word.to_str().unwrap_or_default()).collect();
    let keyring = || std::env::var_os(KEYRING_VARIABLE);
    let signing = |key: String, is_key_in_agent, payload| {
        Request::Sign(Signing { format: format.to_owned(), key, is_key_in_agent, payload, keyring: keyring() })
    };
    let mut input = Vec::new();
    let mut signature_file = None;
    let request = match words[..] {
        ["--status-fd=2", "-bsau", key] => {
            io::stdin().read_to_end(&mut input)?;
            signing(key.to_owned(), false, input.clone())
        }
        [.., "--status-fd=1", "--verify", file, "-"] => {
            io::stdin().read_to_end(&mut input)?;
            let (format, signature) = (format.to_owned(), std::fs::read(file)?);
            Request::Verify(Verifying { format, signature, payload: input.clone(), keyring: keyring() })
        }
        ["-Y", "sign", "-n", "git", "-f", key, ref flags @ .., file]
            if matches!(flags, [] | ["-U"]) && !has_private_key(key) =>
        {
            signature_file = Some(format!("{file}.sig"));
            let key = std::path::absolute(key)?.to_string_lossy().into_owned();
            signing(key, !flags.is_empty(), std::fs::read(file)?)
        }
        _ => return become_program(&mut own_program(format, arguments)),
    };

    let broker = ask_broker(&request)?;
    let reply = next_reply(&broker)?;
    if let Reply::Declined(_) = reply {
        return become_program(own_program(format, arguments).stdin(in_memory(&input, MemfdFlags::CLOEXEC)?));
    }
    match signature_file {
        Some(file) => follow(&broker, reply, &mut std::fs::File::create(file)?),
        None => follow(&broker, reply, &mut unbuffered(io::stdout())?),
    }
}

/// A key that can be read here is the command's own, as a test's is.
fn has_private_key(key: &str) -> bool {
    std::fs::read_to_string(key.trim_end_matches(".pub")).is_ok_and(|text| text.contains("PRIVATE KEY"))
}

/// Returns the command that git would have run without the shim.
fn own_program(format: &str, arguments: &[OsString]) -> Command {
    let (keys, usual) = program_of(format);
    let configured = keys.iter().find_map(|key| ask_git(git().env("GIT_CONFIG_COUNT", "0").args(["config", key])));
    let mut command = program(configured.as_deref().unwrap_or(usual));
    command.args(arguments);
    command
}
