//! Passes a command's output on, and takes its digest on the way. A terminal is handed over untouched.

use std::io::{self, IsTerminal, PipeReader, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use aforge_core::Output;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;

/// This much of the end of a stream is kept, to find what the sandbox refused.
const TAIL_BYTES: usize = 4096;
const CAPTURED_BYTES: usize = 256 * 1024;
/// Enough to empty the largest pipe, and few enough that a job which never stops writing cannot hold the caller up.
const MAX_READS_AFTER_END: usize = 17;
const TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Streams {
    /// The caller's own standard input, output and error.
    Inherited,
    /// The same, for a program that deals with Ctrl-C itself, and so is not stopped by it.
    Interactive,
    /// The same, in a process that can stay on with a job. A job could go on using a terminal, so it is given none.
    Detachable,
    /// No input, and only the end of the output is kept.
    Quiet,
    /// For a server: no input and no terminal, and the output is kept. Signals are the server's own business.
    Captured,
}

impl Streams {
    pub fn may_leave_job(self) -> bool {
        matches!(self, Self::Detachable | Self::Captured)
    }
}

pub(crate) struct Relay {
    source: PipeReader,
    pub destination: Option<OwnedFd>,
    kept_bytes: usize,
}

pub(crate) struct Relayed {
    pub output: Output,
    pub tail: Vec<u8>,
}

/// Shared by the relays of one command.
pub(crate) struct Meter {
    bytes: AtomicU64,
    limit: u64,
    pub command_ended: AtomicBool,
    /// Readable once nothing can write any more.
    silenced: OwnedFd,
}

impl Meter {
    pub(crate) fn new(limit_mib: u32) -> io::Result<Self> {
        let silenced = rustix::event::eventfd(0, rustix::event::EventfdFlags::CLOEXEC)?;
        Ok(Self {
            bytes: AtomicU64::new(0),
            limit: u64::from(limit_mib) << 20,
            command_ended: AtomicBool::new(false),
            silenced,
        })
    }

    /// The relays then end as soon as their pipes are empty. If this fails, they end when those close.
    pub(crate) fn note_silence(&self) {
        let _ = rustix::io::write(&self.silenced, &1_u64.to_ne_bytes());
    }

    pub(crate) fn is_over(&self) -> bool {
        self.bytes.load(Ordering::Relaxed) > self.limit
    }
}

/// Returns the relays for stdout and stderr. Streams with one destination share a pipe, which keeps their order.
pub(crate) fn attach(command: &mut Command, streams: Streams) -> io::Result<[Option<Relay>; 2]> {
    let (stdout, stderr) = (io::stdout(), io::stderr());
    let identity = |stream: BorrowedFd<'_>| rustix::fs::fstat(stream).map(|file| (file.st_dev, file.st_ino));
    let (is_captured, is_quiet) = (streams == Streams::Captured, matches!(streams, Streams::Quiet | Streams::Captured));
    let is_shared = !is_captured && (is_quiet || identity(stdout.as_fd()) == identity(stderr.as_fd()));
    let relay = |source, stream: BorrowedFd<'_>| {
        let kept_bytes = if is_captured { CAPTURED_BYTES } else { TAIL_BYTES };
        (!is_quiet)
            .then(|| stream.try_clone_to_owned())
            .transpose()
            .map(|destination| Some(Relay { source, destination, kept_bytes }))
    };
    let mut relays = [None, None];
    let withholds_terminal = is_quiet || streams == Streams::Detachable;
    if is_quiet || (withholds_terminal && io::stdin().is_terminal()) {
        command.stdin(std::process::Stdio::null());
    }
    if withholds_terminal || !stdout.is_terminal() {
        let (source, sink) = io::pipe()?;
        if is_shared {
            command.stderr(sink.try_clone()?);
        }
        command.stdout(sink);
        relays[0] = relay(source, stdout.as_fd())?;
    }
    if !is_shared && (withholds_terminal || !stderr.is_terminal()) {
        let (source, sink) = io::pipe()?;
        command.stderr(sink);
        relays[1] = relay(source, stderr.as_fd())?;
    }
    Ok(relays)
}

impl Relay {
    /// Ends early if the reader has gone or the limit is reached. The command then gets SIGPIPE, as in any pipeline.
    /// Otherwise the relay comes back too, since a job may have more to say.
    pub(crate) fn copy(mut self, meter: &Meter) -> (Relayed, Option<Self>) {
        let (mut reads_after_end, mut is_broken) = (0, false);
        let (mut buffer, mut hasher, mut tail) = (vec![0; 64 * 1024], blake3::Hasher::new(), Vec::new());
        while reads_after_end < MAX_READS_AFTER_END
            && self.has_more(meter)
            && let Ok(length @ 1..) = self.source.read(&mut buffer)
        {
            let room = meter.limit.saturating_sub(meter.bytes.fetch_add(length as u64, Ordering::Relaxed));
            let bytes = buffer.get(..length.min(room.try_into().unwrap_or(usize::MAX))).unwrap_or_default();
            hasher.update(bytes);
            tail.extend(bytes.rchunks(self.kept_bytes).next().unwrap_or_default());
            tail.drain(..tail.len().saturating_sub(self.kept_bytes));
            reads_after_end += usize::from(meter.command_ended.load(Ordering::Relaxed));
            is_broken = self.destination.as_ref().is_some_and(|destination| write_all(destination, bytes).is_err());
            if is_broken || meter.is_over() {
                break;
            }
        }
        let output = Output { bytes: hasher.count(), digest: hasher.finalize().into() };
        (Relayed { output, tail }, (!is_broken && !meter.is_over()).then_some(self))
    }

    /// A process that could not be stopped may hold the pipe open for ever.
    fn has_more(&self, meter: &Meter) -> bool {
        loop {
            let has_ended = meter.command_ended.load(Ordering::Relaxed);
            // In this order, so that what was written before the silence is seen along with it.
            let mut watched = [PollFd::new(&meter.silenced, PollFlags::IN), PollFd::new(&self.source, PollFlags::IN)];
            let _ = rustix::event::poll(&mut watched, Some(&TICK));
            let [is_silent, has_more] = watched.map(|watched| !watched.revents().is_empty());
            if has_more {
                return true;
            } else if has_ended || is_silent {
                return false;
            }
        }
    }
}

/// The caller may have made its end non-blocking.
fn write_all(destination: &OwnedFd, mut bytes: &[u8]) -> Result<(), Errno> {
    while !bytes.is_empty() {
        match rustix::io::write(destination, bytes) {
            Err(Errno::AGAIN | Errno::INTR) => {
                _ = rustix::event::poll(&mut [PollFd::new(destination, PollFlags::OUT)], None)
            }
            written => bytes = bytes.get(written?..).unwrap_or_default(),
        }
    }
    Ok(())
}
