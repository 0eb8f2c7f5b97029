//! The write journal, as aforge sees it: what the supervisor reports, and the log that both of them append to.
//!
//! The supervisor makes every call that writes a path for the command. Before one that changes what already exists,
//! it waits until the [`Journal`] has saved that. A new path has nothing to save, so it goes straight into the log.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Write as _};
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::sys;

/// From this setting Yama forbids reading a child's memory, which is where a call's path is.
const YAMA_ADMIN_ONLY: u8 = 2;

/// Hears of a command's writes before they happen.
pub trait Journal {
    /// Saves what the write would destroy. The command's call waits for the answer.
    fn before(&mut self, write: &Write) -> WriteAnswer;

    /// Is called when the command has paused in its writing. `processes` are the command's own.
    ///
    /// Returns whether some file is still open, so that this should be called again later.
    fn checkpoint(&mut self, processes: &[i32]) -> bool;

    /// Is called before the first write that the supervisor cannot vouch for. Returns whether it may go ahead.
    fn lose_track(&mut self) -> bool;

    /// Is called before the command first connects to `localhost:PORT` or to a socket's path. The call waits for this.
    fn before_connection(&mut self, _service: &str) -> ConnectAnswer {
        ConnectAnswer::Proceed
    }

    /// Is called many times a second for as long as the command runs.
    fn tick(&mut self) {}
}

/// The journal of a command whose writes are not watched.
pub struct NoJournal;

impl Journal for NoJournal {
    fn before(&mut self, _: &Write) -> WriteAnswer {
        WriteAnswer::Refuse
    }

    fn checkpoint(&mut self, _: &[i32]) -> bool {
        false
    }

    fn lose_track(&mut self) -> bool {
        false
    }
}

/// A write that is about to happen.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Write {
    /// What is to be done to the path.
    pub kind: WriteKind,
    path: OsString,
}

/// The ways in which a system call can change a path.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum WriteKind {
    /// Something is made where nothing was.
    Create,
    /// A file is opened for writing, or truncated.
    Contents,
    /// The mode, the owner or an extended attribute changes.
    Metadata,
    /// The name is removed.
    Remove,
    /// The file gets a second name.
    Link { to: OsString },
    /// The path moves, and replaces what is at `to`. With `swaps`, that moves here instead.
    Rename { to: OsString, swaps: bool },
}

/// A write that the sandbox has refused, because the path is outside what the command was granted.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RefusedWrite {
    pub path: PathBuf,
    /// Whether the command wanted to make a folder there.
    pub is_folder: bool,
}

/// Says whether a write may go ahead.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum WriteAnswer {
    /// It may.
    Proceed,
    /// It may, and so may all later writes beneath this folder, which need not be reported.
    Ignore(OsString),
    /// What it would destroy is not saved, and no person has allowed that.
    Refuse,
}

/// Says whether a connection to a service on this machine may go ahead.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum ConnectAnswer {
    /// It may, and so may all later ones to that service.
    Proceed,
    /// It may, but nothing listens there yet, so the next one must be announced too.
    ProceedOnce,
    /// What the command could destroy there is not saved, and no person has allowed that.
    Refuse,
}

/// Says how the journal treats each place that a command may write.
///
/// Any other writable place is scratch space, where only changes to what the run did not make are reported.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct JournalScope {
    /// Every change at or beneath these paths is reported.
    pub tracked: Vec<PathBuf>,
    /// No change beneath these folders is reported.
    pub ignored: Vec<PathBuf>,
    /// At or beneath these, a new path waits for the [`Journal`] too, which may refuse it.
    pub restricted: Vec<PathBuf>,
}

/// One entry of a run's log. The log outlives a run that is killed, so the order of the variants must not change.
#[derive(Debug, Serialize, Deserialize)]
pub enum LogEntry<T> {
    /// The supervisor is about to create this path.
    Creating(OsString),
    /// The creation that was just announced has failed.
    NotCreated(OsString),
    /// The [`Journal`] has made a note of its own.
    Note(T),
}

impl Write {
    /// Describes a write to `path`, which has no symlink before its last name.
    pub fn new(kind: WriteKind, path: &Path) -> Self {
        Self { kind, path: path.as_os_str().to_owned() }
    }

    /// Returns the path that is written.
    pub fn path(&self) -> &Path {
        Path::new(&self.path)
    }

    /// Returns the new name, if this is a link or a rename.
    pub fn destination(&self) -> Option<&Path> {
        match &self.kind {
            WriteKind::Link { to } | WriteKind::Rename { to, .. } => Some(Path::new::<OsStr>(to)),
            _ => None,
        }
    }
}

impl<T: Serialize> LogEntry<T> {
    /// Adds this entry to `log`, which must be open for appending.
    ///
    /// A zero byte stands on both sides of the entry and nowhere in it, so one that a full disk cut short spoils no
    /// other.
    pub fn append_to(&self, mut log: &File) -> io::Result<()> {
        let mut frame = vec![0];
        frame.extend(postcard::to_stdvec_cobs(self).map_err(io::Error::other)?);
        if log.write(&frame)? < frame.len() {
            return Err(io::ErrorKind::StorageFull.into());
        }
        Ok(())
    }
}

impl<T: DeserializeOwned> LogEntry<T> {
    /// Decodes the whole entries in `bytes`. Also returns how many bytes they took.
    pub fn decode_all(bytes: &mut [u8]) -> (Vec<Self>, usize) {
        let length = memchr::memrchr(0, bytes).map_or(0, |last| last + 1);
        let mut entries = Vec::new();
        for frame in bytes.get_mut(..length).unwrap_or_default().split_mut(|byte| *byte == 0) {
            if !frame.is_empty()
                && let Ok(entry) = postcard::from_bytes_cobs(frame)
            {
                entries.push(entry);
            }
        }
        (entries, length)
    }
}

/// Returns whether this machine lets a supervisor watch a command's writes.
///
/// A process can have only one seccomp listener, so this is false inside a container or a sandbox that has its own.
pub fn can_journal() -> bool {
    static ANSWER: std::sync::OnceLock<bool> = std::sync::OnceLock::new();
    *ANSWER.get_or_init(|| {
        let yama = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
        if yama.trim().parse::<u8>().is_ok_and(|scope| scope >= YAMA_ADMIN_ONLY) {
            return false;
        }
        if sys::read_memory(std::process::id(), 0, &mut []).is_err() {
            return false;
        }
        sys::Listener::Steady.is_known() && (!sys::has_filter() || try_listener().is_ok())
    })
}

/// Says whether another program already answers this process's system calls. The kernel allows only one.
pub fn is_listener_taken() -> bool {
    try_listener().is_err_and(|error| error.raw_os_error() == Some(libc::EBUSY))
}

/// A filter stays with its thread, so the trial gets a thread of its own.
fn try_listener() -> std::io::Result<()> {
    let trial = std::thread::Builder::new().spawn(install_listener)?;
    trial.join().unwrap_or_else(|_| Err(std::io::ErrorKind::Other.into()))
}

fn install_listener() -> std::io::Result<()> {
    let code = (libc::BPF_RET | libc::BPF_K) as u16;
    let allow_all = seccompiler::sock_filter { code, jt: 0, jf: 0, k: libc::SECCOMP_RET_ALLOW };
    rustix::thread::set_no_new_privs(true)?;
    sys::install_filter(&[allow_all], sys::Listener::Interruptible).map(drop)
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Seek};

    use super::*;

    #[test]
    fn an_entry_that_was_cut_short_spoils_no_other() {
        let mut log = tempfile::tempfile().unwrap();
        LogEntry::Note(1_u8).append_to(&log).unwrap();
        LogEntry::<u8>::Creating("/a/long/path".into()).append_to(&log).unwrap();
        log.seek_relative(-6).unwrap();
        LogEntry::Note(0_u8).append_to(&log).unwrap();
        let mut bytes = Vec::new();
        log.rewind().and_then(|()| log.read_to_end(&mut bytes)).unwrap();
        let (entries, _) = LogEntry::<u8>::decode_all(&mut bytes);
        assert!(matches!(entries[..], [LogEntry::Note(1), LogEntry::Note(0)]), "{entries:?}");
    }
}
