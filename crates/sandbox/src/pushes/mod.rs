//! Searches what git is about to push for secrets, and asks a person if it has any.
//!
//! The check is made when git builds its pack. So it sees a commit that the same command has just made, works over
//! every transport, and is not skipped by `--no-verify`. All of git runs inside the sandbox, and aforge only reads bytes.

mod helpers;

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use aforge_core::{Secrets, may_be_secret, secrets_in, start_of};
use aforge_inspect::has_secret_name;

use crate::proxy::is_from_this_user;
use crate::scanning::each_secret;

const MAX_FINDINGS: usize = 20;
const MAX_HEADER_LEN: u64 = 16 * 1024;
const MAX_SETTINGS_LEN: u64 = 1 << 20;
const READ_TIMEOUT: Duration = Duration::from_secs(600);

/// Takes the secrets in a push through the gate, and may wait for a person until the flag is set. The error is the
/// reason for a refusal.
pub type PushAuthorizer = Box<dyn Fn(Vec<String>, &AtomicBool) -> Result<(), String> + Send + Sync>;

/// Answers one run's pushes on a thread of its own, until this value is dropped.
pub struct PushCheck {
    /// The check listens on this port of 127.0.0.1.
    pub port: u16,
    /// The command must be able to read this folder.
    pub helpers: PathBuf,
    shared: Arc<Shared>,
}

struct Shared {
    secrets: Secrets,
    authorizer: PushAuthorizer,
    has_ended: AtomicBool,
    refusals: Mutex<Vec<String>>,
}

impl PushCheck {
    /// Starts the check. Returns `None` if git is not installed.
    pub fn start(state: &Path, secrets: Secrets, authorizer: PushAuthorizer) -> io::Result<Option<Self>> {
        let Some(helpers) = helpers::folder(state)? else { return Ok(None) };
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let port = listener.local_addr()?.port();
        let shared =
            Arc::new(Shared { secrets, authorizer, has_ended: AtomicBool::new(false), refusals: Mutex::default() });
        let check = Self { port, helpers, shared: Arc::clone(&shared) };
        std::thread::Builder::new().stack_size(aforge_core::STACK_BYTES).spawn(move || {
            while let Ok((stream, peer)) = listener.accept()
                && !shared.has_ended.load(Ordering::Relaxed)
            {
                if is_from_this_user(peer.port(), port) {
                    shared.answer(&stream);
                }
            }
        })?;
        Ok(Some(check))
    }

    /// Returns the variables that make git use the check.
    pub fn variables(&self) -> [(OsString, OsString); 2] {
        [
            ("GIT_EXEC_PATH".into(), self.helpers.clone().into()),
            ("AFORGE_PUSH_PORT".into(), self.port.to_string().into()),
        ]
    }

    /// Returns the refusals since this was last called, each after the words `git push`.
    pub(crate) fn take_refusals(&self) -> Vec<(String, String)> {
        let mut refusals = self.shared.refusals.lock().unwrap_or_else(PoisonError::into_inner);
        refusals.drain(..).map(|reason| ("git push".to_owned(), reason)).collect()
    }
}

impl Drop for PushCheck {
    fn drop(&mut self) {
        self.shared.has_ended.store(true, Ordering::Relaxed);
        // This wakes the thread. If it fails, the thread ends with the process.
        let _ = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port));
    }
}

impl Shared {
    fn answer(&self, mut stream: &TcpStream) {
        let found = stream.set_read_timeout(Some(READ_TIMEOUT)).and_then(|()| self.secrets_in(BufReader::new(stream)));
        let answer = match found {
            Ok(findings) if findings.is_empty() => Ok(()),
            Ok(findings) => (self.authorizer)(findings, &self.has_ended),
            Err(error) => Err(format!("its objects could not be read: {error}")),
        };
        let line = answer.as_ref().map_or_else(|reason| reason.replace('\n', " "), |()| "allowed".to_owned());
        let mut refusals = self.refusals.lock().unwrap_or_else(PoisonError::into_inner);
        if refusals.len() < MAX_FINDINGS {
            refusals.extend(answer.err());
        }
        // With no answer, git sends nothing.
        let _ = writeln!(stream, "{line}");
    }

    /// Reads the objects as `git cat-file --batch` gives them, each after the commit that first has it.
    fn secrets_in(&self, mut objects: impl BufRead) -> io::Result<Vec<String>> {
        let mut findings: Vec<(String, String)> = Vec::new();
        let mut commit = String::new();
        loop {
            let mut header = Vec::new();
            objects.by_ref().take(MAX_HEADER_LEN).read_until(b'\n', &mut header)?;
            let header = String::from_utf8_lossy(&header);
            let (kind, id, size, path) = match header.trim_end_matches('\n').splitn(4, ' ').collect::<Vec<_>>()[..] {
                ["end"] => return Ok(findings.into_iter().map(|(_, words)| words).collect()),
                [kind, id, size, path] => (kind, id, size.parse::<u64>().map_err(io::Error::other)?, path),
                _ => return Err(io::Error::other("git could not list them")),
            };
            if kind == "commit" || kind == "tag" {
                commit = format!("{kind} {}", id.get(..10).unwrap_or(id));
            }
            let place = if kind == "blob" { start_of(path, 300) } else { "its message".to_owned() };
            let mut note = |name: String, line: usize| {
                // Each later version of a file would name the same secret again.
                let key = format!("{name} {place}");
                if findings.len() < MAX_FINDINGS && findings.iter().all(|(known, _)| *known != key) {
                    findings.push((key, format!("{name}, on line {line} of {place} in {commit}")));
                }
            };
            let mut contents = objects.by_ref().take(size);
            if kind == "blob" && has_secret_name(path) && size <= MAX_SETTINGS_LEN {
                let mut bytes = Vec::new();
                contents.read_to_end(&mut bytes)?;
                self.search_secret_file(&bytes, &mut note)?;
            } else if kind != "tree" {
                each_secret(&self.secrets, &mut contents, |found, line| note(found.name(), line))?;
            }
            io::copy(&mut contents, &mut io::sink())?;
            objects.read_exact(&mut [0])?;
        }
    }

    /// A file such as `.env` may have been committed and then removed, so that its values are no longer known.
    fn search_secret_file(&self, bytes: &[u8], note: &mut impl FnMut(String, usize)) -> io::Result<()> {
        each_secret(&self.secrets, bytes, |found, line| note(found.name(), line))?;
        let text = String::from_utf8_lossy(bytes);
        for assignment in secrets_in(&text, true) {
            let value = text.get(assignment.range.clone()).unwrap_or_default();
            // The search has already found a value that it knows, or has seen that it is upstream.
            if may_be_secret(value) && self.secrets.with_public().find(value.as_bytes()).is_empty() {
                let line = text.get(..assignment.range.start).unwrap_or_default().split('\n').count();
                note(start_of(&assignment.name, 64), line);
            }
        }
        Ok(())
    }
}
