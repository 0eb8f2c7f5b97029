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
use crate::spec::{SupervisorRequest, receive, send};
use crate::{Layout, SandboxSpec, sys};

pub(super) struct Mediator {
    listener: Arc<OwnedFd>,
    layout: Layout,
    connections: Connections,
    aforge: CallHandler,
}

/// aforge, outside the sandbox.
pub(super) struct CallHandler(UnixStream);

impl CallHandler {
    pub(super) fn ask(&self, question: &SupervisorRequest) -> Result<()> {
        match send(&self.0, question).and_then(|()| receive(&self.0)) {
            Ok(0) => Ok(()),
            Ok(errno) => Err(Errno::from_raw_os_error(errno)),
            Err(_) => Err(Errno::ACCESS),
        }
    }
}

/// A system call that waits for its answer.
pub(super) struct Call {
    listener: Arc<OwnedFd>,
    id: u64,
    thread: u32,
    arguments: [u64; 6],
}

impl Mediator {
    pub(super) fn new(listener: OwnedFd, spec: &SandboxSpec, questions: UnixStream) -> Self {
        Self {
            aforge: CallHandler(questions),
            listener: Arc::new(listener),
            layout: spec.layout.clone(),
            connections: Connections::new(spec.reach.clone()),
        }
    }

    pub(super) fn listener(&self) -> &OwnedFd {
        &self.listener
    }

    /// The destinations reached since this was last called, and those refused.
    pub(super) fn take_history(&mut self) -> [Vec<String>; 2] {
        [&mut self.connections.contacted, &mut self.connections.refused]
            .map(|list| std::mem::take(list).into_iter().collect())
    }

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
            libc::SYS_kill => {
                let own_group =
                    || rustix::process::getpgid(Pid::from_raw(call.thread as i32)).map(|group| -group.as_raw_pid());
                let (target, signal) = (call.argument(0) as i32, call.argument(1) as i32);
                let target = if target == 0 { own_group() } else { Ok(target) };
                call.answer(target.and_then(|target| self.aforge.ask(&SupervisorRequest::Signal { target, signal })));
            }
            libc::SYS_connect => match self.connections.permit(&call, &self.aforge) {
                Ok(connection) if connection.may_block() => {
                    let (listener, id) = (Arc::clone(&self.listener), call.id);
                    if std::thread::Builder::new().spawn(move || call.answer(connection.open())).is_err() {
                        sys::answer_call(listener.as_fd(), id, libc::EAGAIN);
                    }
                }
                connection => call.answer(connection.and_then(|connection| connection.open())),
            },
            number => call.answer(metadata::change(&call, number, &self.layout)),
        }
    }
}

impl Call {
    fn answer(&self, result: Result<()>) {
        sys::answer_call(self.listener.as_fd(), self.id, result.err().map_or(0, Errno::raw_os_error));
    }

    pub(super) fn argument(&self, index: u8) -> u64 {
        self.arguments.get(usize::from(index)).copied().unwrap_or(0)
    }

    /// What was reached through the caller's id is the caller's only if it still waits.
    fn if_still_waiting<T>(&self, reached: T) -> Result<T> {
        sys::is_waiting(self.listener.as_fd(), self.id).then_some(reached).ok_or(Errno::SRCH)
    }

    /// Up to `most` bytes of the caller's memory. Fewer come back where the mapping ends.
    pub(super) fn bytes_at(&self, address: u64, max: usize) -> Result<Vec<u8>> {
        let memory =
            self.if_still_waiting(File::open(format!("/proc/{}/mem", self.thread)).map_err(|_| Errno::ACCESS)?)?;
        let mut bytes = vec![0; max];
        let length = memory.read_at(&mut bytes, address).map_err(|_| Errno::FAULT)?;
        bytes.truncate(length);
        Ok(bytes)
    }

    pub(super) fn path_at(&self, address: u64) -> Result<PathBuf> {
        let bytes = self.bytes_at(address, libc::PATH_MAX as usize)?;
        let path = std::ffi::CStr::from_bytes_until_nul(&bytes).map_err(|_| Errno::NAMETOOLONG)?;
        Ok(OsStr::from_bytes(path.to_bytes()).into())
    }

    /// The very socket that the caller holds, not a new one.
    pub(super) fn descriptor(&self, number: u64) -> Result<OwnedFd> {
        let status = std::fs::read(format!("/proc/{}/status", self.thread)).map_err(|_| Errno::SRCH)?;
        let status = String::from_utf8_lossy(&status);
        let process = status.lines().find_map(|line| Pid::from_raw(line.strip_prefix("Tgid:")?.trim().parse().ok()?));
        let process =
            self.if_still_waiting(rustix::process::pidfd_open(process.ok_or(Errno::SRCH)?, PidfdFlags::empty())?)?;
        rustix::process::pidfd_getfd(process, number as i32, PidfdGetfdFlags::empty())
    }

    /// Pins the file that `path` means to the caller. An empty path means `folder` itself.
    pub(super) fn pin(&self, folder: i32, path: &Path, follows: bool) -> Result<OwnedFd> {
        let (own, flags) = (PathBuf::from(format!("/proc/{}", self.thread)), OFlags::PATH | OFlags::CLOEXEC);
        let aliases = [("/proc/self", own.clone()), ("/proc/thread-self", own.clone()), ("/dev/fd", own.join("fd"))];
        let aliased = aliases.iter().find_map(|(alias, meaning)| Some(meaning.join(path.strip_prefix(alias).ok()?)));
        let (path, last) = (aliased.as_deref().unwrap_or(path), if follows { flags } else { flags | OFlags::NOFOLLOW });
        if path.is_absolute() {
            return rustix::fs::open(path, last, Mode::empty());
        }
        let start = if folder == libc::AT_FDCWD { own.join("cwd") } else { own.join(format!("fd/{folder}")) };
        let start = self.if_still_waiting(rustix::fs::open(start, flags, Mode::empty()).map_err(|_| Errno::BADF)?)?;
        if path.as_os_str().is_empty() { Ok(start) } else { rustix::fs::openat(start, path, last, Mode::empty()) }
    }
}

/// A path that leads to a pinned file and nowhere else.
pub(super) fn path_to(pinned: &OwnedFd) -> PathBuf {
    format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(pinned)).into()
}

pub(super) fn real_path_of(pinned: &OwnedFd) -> Result<PathBuf> {
    std::fs::read_link(path_to(pinned)).map_err(|_| Errno::ACCESS)
}
