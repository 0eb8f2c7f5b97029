//! One system call that the filter has put to the supervisor: its arguments, its caller and its answer.
//!
//! The caller's other threads can change its arguments at any moment. So a call that matters is not let through: the
//! supervisor copies the arguments once, checks the copy, and makes the call itself.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::{Arc, Once};

use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, Result};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags};
use serde::de::DeserializeOwned;

use super::opening::WaitingFifo;
use crate::spec::{SupervisorRequest, receive, send};
use crate::sys;

/// Nearly every path is shorter than this, and copying less is quicker.
const USUAL_PATH_LEN: usize = 256;
/// This holds all the lines of `/proc/PID/status` that are used, unless a user is in hundreds of groups.
const STATUS_LEN: usize = 4096;

/// Carries the supervisor's requests to aforge, which is outside the sandbox.
#[derive(Clone)]
pub(super) struct RequestChannel(pub Arc<UnixStream>);

impl RequestChannel {
    /// Sends a request and waits for aforge's answer. Returns `None` if aforge cannot be reached.
    pub(super) fn request<T: DeserializeOwned>(&self, request: &SupervisorRequest) -> Option<T> {
        send(&*self.0, request).ok()?;
        receive(&*self.0).ok()
    }

    /// Sends a request whose answer is an error number. If aforge cannot be reached, the request is refused.
    pub(super) fn ask(&self, request: &SupervisorRequest) -> Result<()> {
        match self.request::<i32>(request) {
            Some(0) => Ok(()),
            Some(errno) => Err(Errno::from_raw_os_error(errno)),
            None => Err(Errno::ACCESS),
        }
    }
}

/// Represents a system call that waits for its answer.
pub(super) struct Call {
    listener: Arc<OwnedFd>,
    id: u64,
    pub thread: u32,
    arguments: [u64; 6],
    /// When this is set, the supervisor only reports a write, and the kernel then makes the caller's own call.
    pub is_left_to_kernel: bool,
}

/// The ways in which a call can succeed.
pub(super) enum Reply {
    /// The call returns zero.
    Done,
    /// The kernel makes the call itself.
    Continue,
    /// The call returns a descriptor for this file.
    Descriptor { file: OwnedFd, closes_on_exec: bool },
    /// The call returns a descriptor once a named pipe can be opened.
    WhenOpen(WaitingFifo),
}

/// The text of a thread's `/proc/PID/status`.
pub(super) struct ThreadStatus(String);

impl Reply {
    /// Makes the reply to an open with these flags.
    pub(super) fn descriptor(file: OwnedFd, flags: OFlags) -> Self {
        Self::Descriptor { file, closes_on_exec: flags.contains(OFlags::CLOEXEC) }
    }
}

impl ThreadStatus {
    /// Returns the value on the line that begins with `name`.
    pub(super) fn field(&self, name: &str) -> Option<&str> {
        self.0.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(":\t"))
    }
}

impl Call {
    /// Waits for the next call on `listener`. Also returns its system call number.
    pub(super) fn receive(listener: &Arc<OwnedFd>) -> Option<(Self, libc::c_long)> {
        let notice = sys::receive_call(listener.as_fd()).ok()?;
        let call = Self {
            listener: Arc::clone(listener),
            id: notice.id,
            thread: notice.pid,
            arguments: notice.data.args,
            is_left_to_kernel: false,
        };
        Some((call, notice.data.nr.into()))
    }

    /// Ends the call with this result.
    pub(super) fn reply(self, result: Result<Reply>) {
        let listener = self.listener.as_fd();
        match result {
            Ok(Reply::Done) => sys::answer_call(listener, self.id, 0),
            Ok(Reply::Continue) => sys::continue_call(listener, self.id),
            Ok(Reply::Descriptor { file, closes_on_exec }) => {
                sys::answer_with_file(listener, self.id, file, closes_on_exec)
            }
            Ok(Reply::WhenOpen(fifo)) => match fifo.try_open() {
                Some(opened) => self.reply(opened),
                None => self.reply_from_thread(move |call| fifo.wait(call)),
            },
            Err(errno) => sys::answer_call(listener, self.id, errno.raw_os_error()),
        }
    }

    /// Does work that may block on a thread of its own, so that the supervisor goes on serving.
    pub(super) fn reply_from_thread(self, work: impl FnOnce(&Self) -> Result<Reply> + Send + 'static) {
        let (listener, id) = (Arc::clone(&self.listener), self.id);
        let thread = std::thread::Builder::new().spawn(move || {
            let result = work(&self);
            self.reply(result);
        });
        if thread.is_err() {
            sys::answer_call(listener.as_fd(), id, libc::EAGAIN);
        }
    }

    /// Has `work` do what the call asks, unless that is left to the kernel.
    pub(super) fn make(&self, work: impl FnOnce() -> Result<()>) -> Result<Reply> {
        if self.is_left_to_kernel {
            return Ok(Reply::Continue);
        }
        work().map(|()| Reply::Done)
    }

    /// Returns the call's argument at `index`, counting from zero.
    pub(super) fn argument(&self, index: u8) -> u64 {
        self.arguments.get(usize::from(index)).copied().unwrap_or(0)
    }

    /// Call this after opening anything through the caller's id. Unless the caller still waits, the id may have been
    /// reused, and what was opened may be another process's.
    pub(super) fn check_still_waiting(&self) -> Result<()> {
        if !sys::is_waiting(self.listener.as_fd(), self.id) {
            return Err(Errno::SRCH);
        }
        Ok(())
    }

    /// Copies up to `max` bytes of the caller's memory. Fewer come back where the mapping ends.
    pub(super) fn bytes_at(&self, address: u64, max: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; max];
        let length = match sys::read_memory(self.thread, address, &mut bytes) {
            Ok(length) => length,
            Err(error) if error.raw_os_error() == Some(libc::EFAULT) => return Err(Errno::FAULT),
            Err(_) => return Err(Errno::ACCESS),
        };
        self.check_still_waiting()?;
        bytes.truncate(length);
        Ok(bytes)
    }

    /// Copies a NUL-terminated path from the caller's memory.
    pub(super) fn path_at(&self, address: u64) -> Result<PathBuf> {
        for max in [USUAL_PATH_LEN, libc::PATH_MAX as usize] {
            let bytes = self.bytes_at(address, max).inspect_err(|errno| explain_unreadable(*errno))?;
            if let Ok(path) = std::ffi::CStr::from_bytes_until_nul(&bytes) {
                return Ok(OsStr::from_bytes(path.to_bytes()).into());
            }
        }
        Err(Errno::NAMETOOLONG)
    }

    /// Reads what the kernel says of the calling thread.
    pub(super) fn status(&self) -> Result<ThreadStatus> {
        let mut file = File::open(format!("/proc/{}/status", self.thread)).map_err(|_| Errno::SRCH)?;
        self.check_still_waiting()?;
        let mut bytes = [0; STATUS_LEN];
        let length = file.read(&mut bytes).map_err(|_| Errno::SRCH)?;
        Ok(ThreadStatus(String::from_utf8_lossy(bytes.get(..length).unwrap_or_default()).into_owned()))
    }

    /// Gives the supervisor the caller's umask, so that what it creates gets the mode that the caller's own call would.
    pub(super) fn adopt_umask(&self) -> Result<()> {
        let status = self.status()?;
        let umask = status.field("Umask").and_then(|octal| u32::from_str_radix(octal, 8).ok()).ok_or(Errno::SRCH)?;
        rustix::process::umask(Mode::from_raw_mode(umask));
        Ok(())
    }

    /// Duplicates one of the caller's descriptors. The result is the very socket that the caller holds, not a new one.
    pub(super) fn descriptor(&self, number: u64) -> Result<OwnedFd> {
        let status = self.status()?;
        let pid = status.field("Tgid").and_then(|id| Pid::from_raw(id.parse().ok()?)).ok_or(Errno::SRCH)?;
        let process = rustix::process::pidfd_open(pid, PidfdFlags::empty())?;
        self.check_still_waiting()?;
        rustix::process::pidfd_getfd(process, number as i32, PidfdGetfdFlags::empty())
    }
}

/// Says once why a program's writes are refused, since the program itself can only say "permission denied".
fn explain_unreadable(errno: Errno) {
    static EXPLAINED: Once = Once::new();
    if errno != Errno::ACCESS {
        return;
    }
    EXPLAINED.call_once(|| {
        let message = "aforge: refused: a write by a program whose file you cannot read, since its paths cannot be seen; \
                       make the program readable, or run it outside aforge";
        // With no error stream there is nobody to tell.
        let _ = writeln!(std::io::stderr(), "{message}");
    });
}
