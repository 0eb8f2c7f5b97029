//! The broker logs in and signs for git, outside the sandbox, and has each push judged on what git really sends.
//!
//! Git finds shims in place of `ssh`, `gpg` and some of its own helpers, and each shim asks the broker. Over HTTP the proxy
//! asks it. Wherever the broker lends a login, it reads the push for itself, so nothing rests on a shim's word.

mod door;
mod helpers;
mod messages;
mod objects;
mod on_disk;
mod relay;
mod shim;
mod signing;
mod ssh;
mod ssh_settings;
mod updates;
mod user;

use std::ffi::OsString;
use std::io::{self, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use aforge_core::shell_quote;

pub use self::door::{Door, DoorInput, GitAuthorizer};
use self::messages::{Reply, Request};
pub use self::objects::secrets_among;
pub use self::shim::{SHIM_ARGUMENT, shim_main};
pub use self::updates::{RefUpdate, read_updates};
pub use self::user::User;
use crate::proxy::is_from_this_user;
use crate::{receive, send};

const MAX_REQUEST_LEN: u64 = 16 << 20;
const MAX_CONNECTIONS: usize = 64;
const PORT_VARIABLE: &str = "AFORGE_BROKER_PORT";
const PROGRAM_VARIABLE: &str = "AFORGE_PROGRAM";

/// Answers one run's shims on threads of its own, until this value is dropped.
pub struct Broker {
    /// The broker listens on this port of 127.0.0.1.
    pub port: u16,
    /// The command must be able to read this folder of shims.
    pub helpers: PathBuf,
    /// It must also be able to run aforge itself, which is this file.
    pub program: PathBuf,
    pub door: Arc<Door>,
}

impl Broker {
    /// Starts the broker. Returns `None` if git is not installed.
    pub fn start(state: &Path, input: DoorInput) -> io::Result<Option<Self>> {
        let Some(helpers) = helpers::folder(state, &input.user)? else { return Ok(None) };
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let port = listener.local_addr()?.port();
        let door = Arc::new(Door::new(input, state));
        let broker = Self { port, helpers, program: std::env::current_exe()?, door: Arc::clone(&door) };
        std::thread::Builder::new().spawn(move || {
            while let Ok((stream, peer)) = listener.accept()
                && !door.has_ended.load(Ordering::Relaxed)
            {
                if Arc::strong_count(&door) < MAX_CONNECTIONS && is_from_this_user(peer.port(), port) {
                    let door = Arc::clone(&door);
                    // With no thread the connection closes, and the shim fails.
                    let _ = std::thread::Builder::new()
                        .stack_size(aforge_core::STACK_BYTES)
                        .spawn(move || serve(&door, &stream));
                }
            }
        })?;
        Ok(Some(broker))
    }

    /// Returns the variables that make git use the shims.
    pub fn variables(&self) -> Vec<(OsString, OsString)> {
        let mut variables: Vec<(OsString, OsString)> = vec![
            (PORT_VARIABLE.into(), self.port.to_string().into()),
            (PROGRAM_VARIABLE.into(), self.program.clone().into()),
        ];
        if self.door.checks_pushes || self.door.may_ask {
            variables.push(("GIT_EXEC_PATH".into(), self.helpers.clone().into()));
        }
        let ssh = shell_quote(self.helpers.join("shims/ssh").as_os_str().as_encoded_bytes());
        variables.extend(std::env::var_os("GIT_SSH_COMMAND").map(|own| (shim::OWN_SSH_VARIABLE.into(), own)));
        variables.extend([("GIT_SSH_COMMAND".into(), ssh.into()), ("GIT_SSH_VARIANT".into(), "ssh".into())]);
        let mut settings: Vec<(String, OsString)> = Vec::new();
        if self.door.signs_or_checks {
            for format in signing::FORMATS {
                settings
                    .push((format!("gpg.{format}.program"), self.helpers.join(format!("shims/sign-{format}")).into()));
            }
        }
        if self.door.is_open(false) {
            // Git LFS notes which servers want a login, and would then look for one in the sandbox before it asked them.
            settings.extend(self.door.user.lfs_access_keys().map(|key| (key.to_owned(), "none".into())));
        }
        let mut count = std::env::var("GIT_CONFIG_COUNT").ok().and_then(|count| count.parse().ok()).unwrap_or(0_u32);
        for (key, value) in settings {
            variables.push((format!("GIT_CONFIG_KEY_{count}").into(), key.into()));
            variables.push((format!("GIT_CONFIG_VALUE_{count}").into(), value));
            count = count.saturating_add(1);
            variables.push(("GIT_CONFIG_COUNT".into(), count.to_string().into()));
        }
        variables
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        self.door.has_ended.store(true, Ordering::Relaxed);
        // This wakes the thread. If it fails, the thread ends with the process.
        let _ = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port));
    }
}

/// Answers the one request that a connection carries.
fn serve(door: &Door, stream: &TcpStream) {
    let Ok(request) = stream.set_nodelay(true).and_then(|()| receive(stream.take(MAX_REQUEST_LEN))) else { return };
    let answered = match request {
        Request::Updates { .. } if !door.could_push() => Ok(Reply::Allowed),
        Request::Objects => door.check_objects(BufReader::new(stream)).map(|()| Reply::Allowed),
        Request::Updates { remote, repository, updates } => {
            door.note_repository(repository);
            door.check_updates(&remote, &updates).map(|()| Reply::Allowed)
        }
        Request::Ssh(session) => ssh::serve(door, &session, stream),
        Request::Receive { remote, repository } => {
            door.note_repository(repository);
            on_disk::serve(door, &remote, stream)
        }
        Request::Sign(signing) => signing::sign(door, &signing, stream),
        Request::Verify(verifying) => signing::verify(door, &verifying, stream),
    };
    let reply = answered.unwrap_or_else(|reason| {
        door.note_refusal(&reason);
        Reply::Refused(reason)
    });
    // With no answer, the shim fails.
    let _ = send(stream, &reply);
}

/// Copies one side of a conversation. `io::copy` would use splice, which keeps a pipe locked while it waits for more, so
/// that the other end could not read what is already in it.
fn copy(mut from: impl Read, mut to: impl Write) -> io::Result<()> {
    let mut buffer = vec![0; 64 * 1024];
    loop {
        match from.read(&mut buffer)? {
            0 => return Ok(()),
            length => to.write_all(buffer.get(..length).unwrap_or_default())?,
        }
    }
}
