//! Opens a file on the command's behalf, so that it gets just what its own call would have given it.

use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::time::Duration;

use rustix::fs::{Access, AtFlags, FileType, Mode, OFlags, Statx};
use rustix::io::{Errno, Result};

use super::calls::{Call, Reply};
use super::paths::{Location, Resolved, file_type, path_to, real_path_of, status_of};
use super::reporting::Reporter;
use super::writes::PathArgument;
use crate::WriteKind;

/// A name that somebody else creates just as the command does is looked at again this many times.
const MAX_ATTEMPTS: u32 = 8;
/// These are the device numbers of `/dev/tty`.
const OWN_TERMINAL: (u32, u32) = (5, 0);
/// Terminals under `/dev/pts` have this major number.
const PSEUDO_TERMINALS: u32 = 136;
const FIFO_POLL_INTERVAL: Duration = Duration::from_millis(2);
/// The kernel turns this into a restart or into `EINTR`, as the caller's signal handler asks.
const ERESTARTSYS: i32 = 512;

/// The arguments of `open`, `openat` or `creat`.
#[derive(Clone, Copy)]
pub(super) struct OpenArguments {
    pub path: PathArgument,
    pub flags: OFlags,
    pub mode: u32,
}

/// A named pipe that the command is waiting to open until it has a reader.
pub(super) struct WaitingFifo {
    fifo: OwnedFd,
    flags: OFlags,
}

impl OpenArguments {
    /// Says whether the call can change nothing.
    pub(super) fn only_reads(&self) -> bool {
        !self.flags.intersects(OFlags::WRONLY | OFlags::RDWR | OFlags::CREATE | OFlags::TRUNC)
    }
}

/// Opens the copy, if the call means one of the files in `substitutes`. Any other call is left to the kernel, which is safe
/// whatever becomes of its arguments, since Landlock hides those files.
pub(super) fn open_substitute(
    call: &Call,
    arguments: &OpenArguments,
    substitutes: &[(PathBuf, PathBuf)],
) -> Option<Reply> {
    let path = call.path_at(arguments.path.address).ok()?;
    let name = path.file_name();
    // The copy has the name by which tools know the file, which may be that of a symlink.
    substitutes.iter().find(|(file, copy)| name == copy.file_name() || name == file.file_name())?;
    let real = real_path_of(&call.pin(arguments.path.folder, &path, true).ok()?).ok()?;
    let (_, copy) = substitutes.iter().find(|(file, _)| *file == real)?;
    Some(Reply::descriptor(std::fs::File::open(copy).ok()?.into(), arguments.flags))
}

/// Reports the write that an open may lead to, and opens the file.
pub(super) fn open(call: &Call, arguments: OpenArguments, reporter: &mut Reporter) -> Result<Reply> {
    let OpenArguments { path, flags, mode } = arguments;
    let mode = Mode::from_raw_mode(mode);
    let text = call.path_at(path.address)?;
    if flags.contains(OFlags::TMPFILE) {
        let folder = call.follow(call.locate(path.folder, &text)?)?.pin()?;
        call.adopt_umask()?;
        return give(call, flags, || rustix::fs::openat(&folder, ".", own_flags(flags), mode));
    }
    let is_exclusive = flags.contains(OFlags::CREATE | OFlags::EXCL);
    for _ in 0..MAX_ATTEMPTS {
        let location = call.locate(path.folder, &text)?;
        let resolved = if is_exclusive || flags.contains(OFlags::NOFOLLOW) {
            let status = location.status()?;
            Resolved::Name(location, status)
        } else {
            call.follow(location)?
        };
        let location = match resolved {
            Resolved::File(file) => return reopen(call, file, flags, reporter),
            Resolved::Name(location, _) if location.is_in_proc() => return Err(Errno::ACCESS),
            Resolved::Name(_, Some(_)) if is_exclusive => return Err(Errno::EXIST),
            Resolved::Name(location, Some(status)) => {
                return open_existing(call, location, &status, (flags, mode), reporter);
            }
            Resolved::Name(_, None) if !flags.contains(OFlags::CREATE) => return Err(Errno::NOENT),
            Resolved::Name(location, None) => location,
        };
        call.adopt_umask()?;
        let create = || rustix::fs::openat(&location.folder, &location.name, own_flags(flags) | OFlags::EXCL, mode);
        match reporter.creating(&location, || give(call, flags, create)) {
            Err(Errno::EXIST) if !is_exclusive => {}
            result => return result,
        }
    }
    Err(Errno::EXIST)
}

fn open_existing(
    call: &Call,
    location: Location,
    status: &Statx,
    (flags, mode): (OFlags, Mode),
    reporter: &mut Reporter,
) -> Result<Reply> {
    match file_type(status) {
        FileType::Symlink => return Err(Errno::LOOP),
        FileType::RegularFile if may_write(flags) && !location.must_be_folder() => {
            // A file that the command may not write need not be saved.
            rustix::fs::accessat(&location.folder, &location.name, Access::WRITE_OK, AtFlags::empty())
                .inspect_err(|_| reporter.note_if_read_only(&location))?;
            reporter.changing(WriteKind::Contents, &location, status)?;
        }
        FileType::Fifo | FileType::CharacterDevice => {
            return reopen(call, Resolved::Name(location, None).pin()?, flags, reporter);
        }
        _ => {}
    }
    give(call, flags, || {
        rustix::fs::openat(&location.folder, &location.name, own_flags(flags) | OFlags::NOFOLLOW, mode)
    })
}

/// Opens a file that has been pinned.
fn reopen(call: &Call, file: OwnedFd, flags: OFlags, reporter: &mut Reporter) -> Result<Reply> {
    let flags = flags - OFlags::NOFOLLOW - OFlags::CREATE;
    let status = status_of(file.as_fd())?;
    match file_type(&status) {
        FileType::RegularFile if rustix::fs::fstatfs(&file)?.f_type == rustix::fs::PROC_SUPER_MAGIC => {
            return Err(Errno::ACCESS);
        }
        FileType::RegularFile if may_write(flags) => reporter.changing_file(WriteKind::Contents, &file)?,
        FileType::Fifo if !flags.intersects(OFlags::NONBLOCK | OFlags::RDWR) && !call.is_left_to_kernel => {
            return Ok(Reply::WhenOpen(WaitingFifo { fifo: file, flags }));
        }
        FileType::CharacterDevice if (status.stx_rdev_major, status.stx_rdev_minor) == OWN_TERMINAL => {
            return open_own_terminal(call, &file, flags);
        }
        FileType::CharacterDevice
            if status.stx_rdev_major == PSEUDO_TERMINALS && would_adopt_terminal(call, flags)? =>
        {
            // Only the process's own call can give it a controlling terminal.
            reporter.lose_track()?;
            return Ok(Reply::Continue);
        }
        _ => {}
    }
    give(call, flags, || rustix::fs::open(path_to(&file), own_flags(flags), Mode::empty()))
}

/// Opens the caller's controlling terminal, which need not be the supervisor's.
fn open_own_terminal(call: &Call, dev_tty: &OwnedFd, flags: OFlags) -> Result<Reply> {
    let terminal = Session::of(&call.thread.to_string())?.terminal;
    if terminal == 0 {
        return Err(Errno::NXIO);
    }
    let path = if terminal == Session::of("self")?.terminal {
        path_to(dev_tty)
    } else {
        format!("/dev/pts/{}", rustix::fs::minor(terminal)).into()
    };
    give(call, flags, || rustix::fs::open(&path, own_flags(flags), Mode::empty()))
}

/// Returns whether opening a terminal would make it the caller's controlling one.
fn would_adopt_terminal(call: &Call, flags: OFlags) -> Result<bool> {
    if flags.contains(OFlags::NOCTTY) || !flags.contains(OFlags::RDWR) {
        return Ok(false);
    }
    let session = Session::of(&call.thread.to_string())?;
    Ok(session.terminal == 0 && session.leader == call.thread)
}

/// The session of a process, from `/proc/PID/stat`.
struct Session {
    leader: u32,
    /// This is the device number of the controlling terminal, or zero if there is none.
    terminal: u64,
}

impl Session {
    fn of(process: &str) -> Result<Self> {
        let stat = std::fs::read(format!("/proc/{process}/stat")).map_err(|_| Errno::SRCH)?;
        let stat = String::from_utf8_lossy(&stat);
        // The process's name comes first, and may hold anything.
        let mut fields = stat.rsplit(')').next().unwrap_or_default().split_ascii_whitespace().skip(3);
        let leader = fields.next().and_then(|field| field.parse().ok()).ok_or(Errno::SRCH)?;
        let terminal = fields.next().and_then(|field| field.parse().ok()).ok_or(Errno::SRCH)?;
        Ok(Self { leader, terminal })
    }
}

impl WaitingFifo {
    /// Opens the pipe if that needs no wait. Returns `None` if it has no reader yet.
    pub(super) fn try_open(&self) -> Option<Result<Reply>> {
        // A reader that need not wait cannot be told from one that must, so it always gets a thread.
        if !self.flags.contains(OFlags::WRONLY) {
            return None;
        }
        match rustix::fs::open(path_to(&self.fifo), own_flags(self.flags) | OFlags::NONBLOCK, Mode::empty()) {
            Err(Errno::NXIO) => None,
            Err(errno) => Some(Err(errno)),
            Ok(file) => Some(rustix::fs::fcntl_setfl(&file, self.flags).map(|()| Reply::descriptor(file, self.flags))),
        }
    }

    /// Waits until the pipe has another end, or the caller has a signal to handle or has gone.
    pub(super) fn wait(&self, call: &Call) -> Result<Reply> {
        if !self.flags.contains(OFlags::WRONLY) {
            let file = rustix::fs::open(path_to(&self.fifo), own_flags(self.flags), Mode::empty())?;
            return Ok(Reply::descriptor(file, self.flags));
        }
        loop {
            std::thread::sleep(FIFO_POLL_INTERVAL);
            let status = call.status()?;
            let mask = |name| status.field(name).and_then(|mask| u64::from_str_radix(mask, 16).ok()).unwrap_or(0);
            // A signal to the whole process may be meant for another of its threads.
            let shared = if status.field("Threads") == Some("1") { mask("ShdPnd") } else { 0 };
            if (mask("SigPnd") | shared) & !mask("SigBlk") != 0 {
                // The supervisor would restart a traced caller's call whatever its handler asks.
                let is_traced = status.field("TracerPid") != Some("0");
                return Err(if is_traced { Errno::INTR } else { Errno::from_raw_os_error(ERESTARTSYS) });
            }
            if let Some(opened) = self.try_open() {
                return opened;
            }
        }
    }
}

fn may_write(flags: OFlags) -> bool {
    flags.intersects(OFlags::WRONLY | OFlags::RDWR | OFlags::TRUNC)
}

/// The supervisor must neither leak the descriptor nor take a terminal as its own.
fn own_flags(flags: OFlags) -> OFlags {
    flags | OFlags::CLOEXEC | OFlags::NOCTTY
}

fn give(call: &Call, flags: OFlags, open: impl FnOnce() -> Result<OwnedFd>) -> Result<Reply> {
    if call.is_left_to_kernel {
        return Ok(Reply::Continue);
    }
    Ok(Reply::descriptor(open()?, flags))
}
