//! Passes a command's output on with its secrets masked, and takes the digest of that on the way.

use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use aforge_core::{Output, Secrets, StreamMasker};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;

use crate::terminal::Terminal;

/// This much of the end of a stream is kept, to find what the sandbox refused.
const TAIL_BYTES: usize = 4096;
const CAPTURED_BYTES: usize = 256 * 1024;
const SMALL_BUFFER: usize = 64 * 1024;
/// A command that fills its pipe is given one of this size, so that it is woken less often.
const LARGE_PIPE: usize = 1024 * 1024;
const LARGE_BUFFER: usize = 256 * 1024;
/// This much empties the largest pipe, and is little enough that a job which never stops writing cannot hold the
/// caller up.
const MAX_BYTES_AFTER_END: usize = LARGE_PIPE + SMALL_BUFFER;
/// Bytes that could begin a secret are passed on after this much silence.
const TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };

/// Says how a command's standard input, output and error are connected.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Streams {
    /// The command uses the caller's own standard input, output and error.
    Inherited,
    /// The command uses the caller's streams and handles Ctrl-C itself, so aforge does not stop it on Ctrl-C.
    Interactive,
    /// The command uses the caller's streams, and may leave a job running. A job could go on using a terminal, so the
    /// command is given none.
    Detachable,
    /// The command gets no input, and only the end of its output is kept.
    Quiet,
    /// The command runs for a server: it gets no input and no terminal, and its output is kept. The server handles its
    /// own signals.
    Captured,
}

impl Streams {
    /// Returns whether a command with these streams can leave a background job running.
    pub fn may_leave_job(self) -> bool {
        matches!(self, Self::Detachable | Self::Captured)
    }

    fn is_quiet(self) -> bool {
        matches!(self, Self::Quiet | Self::Captured)
    }
}

/// Says what is masked in a command's output.
pub struct Masking {
    pub secrets: Secrets,
    /// Without this, a terminal is handed to the command untouched, and shows the real values.
    pub covers_terminal: bool,
}

impl Masking {
    /// Returns whether the command gets a terminal of its own, because it would otherwise print to the caller's.
    pub fn needs_terminal(&self, streams: Streams) -> bool {
        let keeps_terminal = matches!(streams, Streams::Inherited | Streams::Interactive);
        self.covers_terminal && keeps_terminal && (io::stdout().is_terminal() || io::stderr().is_terminal())
    }
}

/// Copies one of a command's output pipes to its destination.
pub(crate) struct Relay {
    source: File,
    masker: StreamMasker,
    /// With no destination, the output is only hashed and its end kept.
    pub destination: Option<OwnedFd>,
    kept_bytes: usize,
}

/// Holds the relays of one command. A stream has none if it goes straight to a terminal or shares the other's pipe.
#[derive(Default)]
pub(crate) struct Relays {
    pub stdout: Option<Relay>,
    pub stderr: Option<Relay>,
    pub terminal: Option<Terminal>,
}

/// Holds the size, the digest and the last bytes of what a relay copied.
pub(crate) struct Relayed {
    pub output: Output,
    pub tail: Vec<u8>,
    pub has_masks: bool,
}

/// Counts the output of all the relays of one command, and tells them when to stop.
pub(crate) struct Meter {
    bytes: AtomicU64,
    limit: u64,
    pub command_ended: AtomicBool,
    /// This event becomes readable once no process can write any more.
    no_writers: OwnedFd,
}

impl Meter {
    /// Makes a meter that allows `limit_mib` mebibytes of output.
    pub(crate) fn new(limit_mib: u32) -> io::Result<Self> {
        let no_writers = rustix::event::eventfd(0, rustix::event::EventfdFlags::CLOEXEC)?;
        Ok(Self {
            bytes: AtomicU64::new(0),
            limit: u64::from(limit_mib) << 20,
            command_ended: AtomicBool::new(false),
            no_writers,
        })
    }

    /// Makes the relays end as soon as their pipes are empty. If this fails, they end when the pipes close.
    pub(crate) fn note_no_writers(&self) {
        let _ = rustix::io::write(&self.no_writers, &1_u64.to_ne_bytes());
    }

    /// Counts `length` more bytes of output, and returns how many of them are within the limit.
    fn count(&self, length: usize) -> usize {
        let counted_before = self.bytes.fetch_add(length as u64, Ordering::Relaxed);
        let room = self.limit.saturating_sub(counted_before);
        length.min(room.try_into().unwrap_or(usize::MAX))
    }

    /// Returns whether the command has written more than its limit.
    pub(crate) fn is_over(&self) -> bool {
        self.bytes.load(Ordering::Relaxed) > self.limit
    }
}

/// Connects the standard streams of `command`. Streams with one destination share a pipe, which keeps their order.
pub(crate) fn attach(command: &mut Command, streams: Streams, masking: &Masking) -> io::Result<Relays> {
    let stdout = io::stdout();
    let stderr = io::stderr();
    let shares_pipe = match streams {
        Streams::Captured => false,
        Streams::Quiet => true,
        Streams::Inherited | Streams::Interactive | Streams::Detachable => {
            file_identity(stdout.as_fd()) == file_identity(stderr.as_fd())
        }
    };
    let withholds_terminal = streams.is_quiet() || streams == Streams::Detachable;
    if streams.is_quiet() || (withholds_terminal && io::stdin().is_terminal()) {
        command.stdin(std::process::Stdio::null());
    }
    let mut relays = Relays::default();
    if withholds_terminal || !stdout.is_terminal() {
        let (source, sink) = io::pipe()?;
        if shares_pipe {
            command.stderr(sink.try_clone()?);
        }
        command.stdout(sink);
        relays.stdout = Some(Relay::new(OwnedFd::from(source).into(), stdout.as_fd(), streams, masking)?);
    }
    if !shares_pipe && (withholds_terminal || !stderr.is_terminal()) {
        let (source, sink) = io::pipe()?;
        command.stderr(sink);
        relays.stderr = Some(Relay::new(OwnedFd::from(source).into(), stderr.as_fd(), streams, masking)?);
    }
    if masking.needs_terminal(streams) {
        let terminal = Terminal::attach(command)?;
        let slot = if stdout.is_terminal() { &mut relays.stdout } else { &mut relays.stderr };
        *slot = Some(Relay::new(terminal.output()?, terminal.outer.as_fd(), streams, masking)?);
        relays.terminal = Some(terminal);
    }
    Ok(relays)
}

/// Returns the device and the inode of an open file.
fn file_identity(stream: BorrowedFd<'_>) -> Result<(u64, u64), Errno> {
    let file = rustix::fs::fstat(stream)?;
    Ok((file.st_dev, file.st_ino))
}

impl Relay {
    fn new(source: File, callers_stream: BorrowedFd<'_>, streams: Streams, masking: &Masking) -> io::Result<Self> {
        let kept_bytes = if streams == Streams::Captured { CAPTURED_BYTES } else { TAIL_BYTES };
        let destination = if streams.is_quiet() { None } else { Some(callers_stream.try_clone_to_owned()?) };
        Ok(Self { source, masker: StreamMasker::new(masking.secrets.clone()), destination, kept_bytes })
    }

    /// Copies the stream until the command has ended, and hands the relay back, since a job may write more.
    ///
    /// If the reader has gone or the output limit is reached, the copy ends early and the relay is dropped. The command
    /// then gets SIGPIPE, as in any pipeline.
    pub(crate) fn copy(mut self, meter: &Meter) -> (Relayed, Option<Self>) {
        let mut passed = Passed { hasher: blake3::Hasher::new(), tail: Vec::new(), kept_bytes: self.kept_bytes };
        let mut result = self.copy_into(&mut passed, meter);
        if result.is_ok() {
            result = passed.add(&self.masker.flush(), self.destination.as_ref());
        }
        let output = Output { bytes: passed.hasher.count(), digest: passed.hasher.finalize().into() };
        let relayed = Relayed { output, tail: passed.tail, has_masks: self.masker.has_masked() };
        if result.is_err() || meter.is_over() {
            return (relayed, None);
        }
        (relayed, Some(self))
    }

    fn copy_into(&mut self, passed: &mut Passed, meter: &Meter) -> Result<(), Errno> {
        let mut bytes_after_end = 0;
        let mut room = SMALL_BUFFER;
        while bytes_after_end < MAX_BYTES_AFTER_END && !meter.is_over() {
            match self.wait(meter) {
                Source::Readable => {}
                Source::Ended => break,
                Source::Silent => {
                    if self.masker.is_waiting() {
                        passed.add(&self.masker.flush(), self.destination.as_ref())?;
                    }
                    continue;
                }
            }
            let Ok(length @ 1..) = self.source.read(self.masker.room(room)) else {
                break;
            };
            if meter.command_ended.load(Ordering::Relaxed) {
                bytes_after_end += length.max(TAIL_BYTES);
            }
            passed.add(self.masker.advance(meter.count(length)), self.destination.as_ref())?;
            if length == SMALL_BUFFER && room == SMALL_BUFFER {
                // With small pipes the copy is only slower.
                let _ = rustix::pipe::fcntl_setpipe_size(&self.source, LARGE_PIPE);
                let _ = self.destination.as_ref().map(|pipe| rustix::pipe::fcntl_setpipe_size(pipe, LARGE_PIPE));
                room = LARGE_BUFFER;
            }
        }
        Ok(())
    }

    /// Waits for one tick at most. The end of the pipe is not waited for, because a process that could not be stopped
    /// may hold it open for ever.
    fn wait(&self, meter: &Meter) -> Source {
        let has_ended = meter.command_ended.load(Ordering::Relaxed);
        // The pipe is polled second, so that whatever was written before the last writer went is seen too.
        let mut watched = [PollFd::new(&meter.no_writers, PollFlags::IN), PollFd::new(&self.source, PollFlags::IN)];
        let _ = rustix::event::poll(&mut watched, Some(&TICK));
        let has_no_writers = !watched[0].revents().is_empty();
        if !watched[1].revents().is_empty() {
            return Source::Readable;
        }
        if has_ended || has_no_writers { Source::Ended } else { Source::Silent }
    }
}

/// The digest and the last bytes of what has been passed on so far.
struct Passed {
    hasher: blake3::Hasher,
    tail: Vec<u8>,
    kept_bytes: usize,
}

impl Passed {
    fn add(&mut self, bytes: &[u8], destination: Option<&OwnedFd>) -> Result<(), Errno> {
        let written = destination.map_or(Ok(()), |destination| write_all(destination, bytes));
        self.hasher.update(bytes);
        self.tail.extend(bytes.rchunks(self.kept_bytes).next().unwrap_or_default());
        self.tail.drain(..self.tail.len().saturating_sub(self.kept_bytes));
        written
    }
}

/// What a wait for output came to.
enum Source {
    Readable,
    Silent,
    Ended,
}

/// Writes all of `bytes`, and waits for room if the caller has made its end non-blocking.
fn write_all(destination: &OwnedFd, mut bytes: &[u8]) -> Result<(), Errno> {
    while !bytes.is_empty() {
        match rustix::io::write(destination, bytes) {
            Ok(written) => bytes = bytes.get(written..).unwrap_or_default(),
            Err(Errno::AGAIN | Errno::INTR) => {
                let _ = rustix::event::poll(&mut [PollFd::new(destination, PollFlags::OUT)], None);
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
