//! Answers the system calls that the filter puts to the supervisor.
//!
//! The caller's other threads can change its arguments at any moment. So no call is ever let through: the supervisor
//! copies the arguments once, checks the copy, and makes the call itself.

use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, Result};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags};

use super::connections::Connections;
use super::metadata;
use crate::spec::{Report, SupervisorRequest, receive, send};
use crate::{Layout, SandboxSpec, sys};

/// Receives the command's mediated system calls, and refuses or carries out each one.
pub(super) struct Mediator {
    listener: Arc<OwnedFd>,
    layout: Layout,
    connections: Connections,
    aforge: RequestChannel,
}

/// Carries the supervisor's requests to aforge, which is outside the sandbox.
pub(super) struct RequestChannel(UnixStream);

impl RequestChannel {
    /// Sends a request and waits for aforge's answer. If aforge cannot be reached, the request is refused.
    pub(super) fn ask(&self, request: &SupervisorRequest) -> Result<()> {
        send(&self.0, request).map_err(|_| Errno::ACCESS)?;
        let errno: i32 = receive(&self.0).map_err(|_| Errno::ACCESS)?;
        if errno != 0 {
            return Err(Errno::from_raw_os_error(errno));
        }
        Ok(())
    }
}

/// Represents a system call that waits for its answer.
pub(super) struct Call {
    listener: Arc<OwnedFd>,
    id: u64,
    thread: u32,
    arguments: [u64; 6],
}

impl Mediator {
    /// Makes a mediator for the calls that arrive on the seccomp descriptor `listener`.
    pub(super) fn new(listener: OwnedFd, spec: &SandboxSpec, requests: UnixStream) -> Self {
        Self {
            aforge: RequestChannel(requests),
            listener: Arc::new(listener),
            layout: spec.layout.clone(),
            connections: Connections::new(spec.reach.clone()),
        }
    }

    /// Returns the descriptor that becomes readable when a call is waiting.
    pub(super) fn listener(&self) -> &OwnedFd {
        &self.listener
    }

    /// Moves into `report` the destinations that were reached or refused since the last report.
    pub(super) fn move_history_to(&mut self, report: &mut Report) {
        report.contacted.extend(std::mem::take(&mut self.connections.contacted));
        report.refused_connections.extend(std::mem::take(&mut self.connections.refused));
    }

    /// Receives one waiting call and answers it.
    pub(super) fn answer_one(&mut self) {
        let Ok(notice) = sys::receive_call(self.listener.as_fd()) else { return };
        let call = Call {
            listener: Arc::clone(&self.listener),
            id: notice.id,
            thread: notice.pid,
            arguments: notice.data.args,
        };
        match libc::c_long::from(notice.data.nr) {
            libc::SYS_listen => call.answer(self.connections.listen(&call, &self.aforge)),
            libc::SYS_kill => call.answer(self.kill(&call)),
            libc::SYS_connect => self.answer_connect(call),
            number => call.answer(metadata::change(&call, number, &self.layout)),
        }
    }

    /// Has aforge send the signal, since the project's jobs are outside this sandbox.
    fn kill(&self, call: &Call) -> Result<()> {
        let mut target = call.argument(0) as i32;
        let signal = call.argument(1) as i32;
        if target == 0 {
            let own_group = rustix::process::getpgid(Pid::from_raw(call.thread as i32))?;
            target = own_group.as_raw_pid().saturating_neg();
        }
        self.aforge.ask(&SupervisorRequest::Signal { target, signal })
    }

    /// A connection that may block is made on a thread of its own, so that the supervisor goes on serving.
    fn answer_connect(&mut self, call: Call) {
        let connection = match self.connections.permit(&call, &self.aforge) {
            Ok(connection) => connection,
            Err(errno) => {
                call.answer(Err(errno));
                return;
            }
        };
        if !connection.may_block() {
            call.answer(connection.open());
            return;
        }
        let id = call.id;
        let thread = std::thread::Builder::new().spawn(move || call.answer(connection.open()));
        if thread.is_err() {
            sys::answer_call(self.listener.as_fd(), id, libc::EAGAIN);
        }
    }
}

impl Call {
    fn answer(&self, result: Result<()>) {
        let errno = match result {
            Ok(()) => 0,
            Err(errno) => errno.raw_os_error(),
        };
        sys::answer_call(self.listener.as_fd(), self.id, errno);
    }

    /// Returns the call's argument at `index`, counting from zero.
    pub(super) fn argument(&self, index: u8) -> u64 {
        self.arguments.get(usize::from(index)).copied().unwrap_or(0)
    }

    /// Call this after opening anything through the caller's id. Unless the caller still waits, the id may have been
    /// reused, and what was opened may be another process's.
    fn check_still_waiting(&self) -> Result<()> {
        if !sys::is_waiting(self.listener.as_fd(), self.id) {
            return Err(Errno::SRCH);
        }
        Ok(())
    }

    /// Copies up to `max` bytes of the caller's memory. Fewer come back where the mapping ends.
    pub(super) fn bytes_at(&self, address: u64, max: usize) -> Result<Vec<u8>> {
        let memory = File::open(format!("/proc/{}/mem", self.thread)).map_err(|_| Errno::ACCESS)?;
        self.check_still_waiting()?;
        let mut bytes = vec![0; max];
        let length = memory.read_at(&mut bytes, address).map_err(|_| Errno::FAULT)?;
        bytes.truncate(length);
        Ok(bytes)
    }

    /// Copies a NUL-terminated path from the caller's memory.
    pub(super) fn path_at(&self, address: u64) -> Result<PathBuf> {
        let bytes = self.bytes_at(address, libc::PATH_MAX as usize)?;
        let path = std::ffi::CStr::from_bytes_until_nul(&bytes).map_err(|_| Errno::NAMETOOLONG)?;
        Ok(OsStr::from_bytes(path.to_bytes()).into())
    }

    /// Duplicates one of the caller's descriptors. The result is the very socket that the caller holds, not a new one.
    pub(super) fn descriptor(&self, number: u64) -> Result<OwnedFd> {
        let status = std::fs::read(format!("/proc/{}/status", self.thread)).map_err(|_| Errno::SRCH)?;
        let status = String::from_utf8_lossy(&status);
        let pid = status.lines().find_map(thread_group_in).ok_or(Errno::SRCH)?;
        let process = rustix::process::pidfd_open(pid, PidfdFlags::empty())?;
        self.check_still_waiting()?;
        rustix::process::pidfd_getfd(process, number as i32, PidfdGetfdFlags::empty())
    }

    /// Opens with `O_PATH` the file that `path` means to the caller, so that it cannot be swapped after it is checked.
    ///
    /// A relative path starts at the caller's descriptor `folder`, and an empty path means `folder` itself.
    pub(super) fn pin(&self, folder: i32, path: &Path, follows: bool) -> Result<OwnedFd> {
        let callers_proc = PathBuf::from(format!("/proc/{}", self.thread));
        let aliased = resolve_self_alias(path, &callers_proc);
        let path = aliased.as_deref().unwrap_or(path);
        let folder_flags = OFlags::PATH | OFlags::CLOEXEC;
        let file_flags = if follows { folder_flags } else { folder_flags | OFlags::NOFOLLOW };
        if path.is_absolute() {
            return rustix::fs::open(path, file_flags, Mode::empty());
        }
        let start =
            if folder == libc::AT_FDCWD { callers_proc.join("cwd") } else { callers_proc.join(format!("fd/{folder}")) };
        let start = rustix::fs::open(start, folder_flags, Mode::empty()).map_err(|_| Errno::BADF)?;
        self.check_still_waiting()?;
        if path.as_os_str().is_empty() {
            return Ok(start);
        }
        rustix::fs::openat(start, path, file_flags, Mode::empty())
    }
}

/// Returns the process id in a line of `/proc/PID/status`, if it is the line for the thread group.
fn thread_group_in(line: &str) -> Option<Pid> {
    let number = line.strip_prefix("Tgid:")?.trim().parse().ok()?;
    Pid::from_raw(number)
}

/// Rewrites a path such as `/proc/self/fd/3`, which would otherwise mean the supervisor and not the caller.
fn resolve_self_alias(path: &Path, callers_proc: &Path) -> Option<PathBuf> {
    for alias in ["/proc/self", "/proc/thread-self"] {
        if let Ok(rest) = path.strip_prefix(alias) {
            return Some(callers_proc.join(rest));
        }
    }
    let rest = path.strip_prefix("/dev/fd").ok()?;
    Some(callers_proc.join("fd").join(rest))
}

/// Returns a path that leads to a pinned file and nowhere else.
pub(super) fn path_to(pinned: &OwnedFd) -> PathBuf {
    format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(pinned)).into()
}

/// Returns the path at which a pinned file is now.
pub(super) fn real_path_of(pinned: &OwnedFd) -> Result<PathBuf> {
    std::fs::read_link(path_to(pinned)).map_err(|_| Errno::ACCESS)
}
