//! The supervisor is the parent of every process of one command, outside their seccomp filter and out of reach of
//! their signals.

mod calls;
mod connections;
mod filter;
mod landlock;
mod mediator;
mod metadata;
mod opening;
mod paths;
mod reporting;
mod restarts;
mod sockets;
mod start;
mod tree;
mod writes;

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use aforge_core::Ending;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{PollFd, PollFlags, Timespec};

use self::mediator::Mediator;
use self::reporting::Reporter;
pub use self::sockets::{ListeningSocket, listening_sockets};
use self::start::StartError;
use self::tree::Tree;
use super::SandboxSpec;
use super::spec::{Report, SupervisorCommand, receive, send};
use crate::sys;

/// aforge passes this as the first argument when it starts itself as a supervisor.
pub const SUPERVISOR_ARGUMENT: &str = "--supervisor-of-descriptors";

const TICK: Duration = Duration::from_millis(20);
const MEASURING_INTERVAL: Duration = Duration::from_millis(100);
/// A job or a server can last all day, so after this long it is measured less often.
const LONG_RUN: Duration = Duration::from_secs(30);
const LONG_MEASURING_INTERVAL: Duration = Duration::from_secs(1);
/// An interrupted command has this long to end by itself.
const GRACE: Duration = Duration::from_secs(2);
/// The processes that a command leaves behind have this long to finish, and then as long again to obey SIGTERM.
const STRAY_GRACE: Duration = Duration::from_millis(300);

/// Runs this process as the supervisor of one command, and returns the process's exit status.
///
/// `descriptors` holds the numbers of the control socket, the request socket and any log, with commas between them.
pub fn supervisor_main(descriptors: &str) -> u8 {
    match supervise(descriptors) {
        Ok(()) => 0,
        Err(_) => Ending::FAILURE_STATUS,
    }
}

fn supervise(descriptors: &str) -> io::Result<()> {
    SigSet::all().thread_block()?;
    let mut numbers = descriptors.split(',');
    let control = UnixStream::from(inherited(numbers.next().unwrap_or_default())?);
    let requests = UnixStream::from(inherited(numbers.next().unwrap_or_default())?);
    let log = numbers.next().map(inherited).transpose()?.map(File::from);
    let spec = receive(&control)?;
    let report = match Supervisor::start(&spec, &control, requests, log) {
        Ok(supervisor) => supervisor.watch(),
        Err(error) => error.into_report(),
    };
    send(&control, &report)
}

fn inherited(number: &str) -> io::Result<OwnedFd> {
    sys::take_inherited(number.parse().map_err(io::Error::other)?)
}

/// Records the first signal with which aforge interrupted the run.
#[derive(Clone, Copy)]
struct Interruption {
    at: Instant,
    signal: i32,
}

impl Interruption {
    fn ending(self) -> Ending {
        Ending::Signalled(self.signal as u8)
    }
}

struct Supervisor<'a> {
    spec: &'a SandboxSpec,
    control: &'a UnixStream,
    child_signals: SignalFd,
    tree: Tree,
    mediator: Option<Mediator>,
    /// The listener hangs up as the last process begins to exit, and would then end every wait at once.
    may_be_called: bool,
    /// This is set when the whole tree must be stopped at once.
    stop: Option<Ending>,
    interrupted: Option<Interruption>,
}

impl<'a> Supervisor<'a> {
    fn start(
        spec: &'a SandboxSpec,
        control: &'a UnixStream,
        requests: UnixStream,
        log: Option<File>,
    ) -> Result<Self, StartError> {
        let flags = SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK;
        let child_signals = SignalFd::with_flags(&Signal::SIGCHLD.into(), flags)
            .map_err(|error| StartError::Supervisor(error.into()))?;
        let (tree, listener) = start::start(spec)?;
        let mediator = listener.map(|listener| Mediator::new(listener, spec, requests, log));
        Ok(Self { spec, control, child_signals, tree, mediator, may_be_called: true, stop: None, interrupted: None })
    }

    fn watch(mut self) -> Report {
        let started = Instant::now();
        self.serve_until(started, |tree| tree.ending().is_some());
        let mut ending = self.tree.ending().or(self.stop.clone()).unwrap_or(Ending::Halted);
        let mut strays = 0;
        if self.stop.is_none() && !self.wait_until_empty() {
            if self.spec.detaches && self.interrupted.is_none() && self.stop.is_none() {
                ending = self.stay(started, ending);
            } else {
                strays = self.tree.signal_all(Signal::SIGTERM as i32);
                self.wait_until_empty();
            }
        }
        if self.stop == Some(Ending::TimedOut) {
            // The stop is cleared, so that the processes get their moment to obey SIGTERM.
            self.stop = None;
            self.tree.signal_all(Signal::SIGTERM as i32);
            self.wait_until_empty();
        }
        self.tree.kill_all();
        Report { strays, ..self.report(ending) }
    }

    /// Reports how the command ended, and watches over what it left running. Returns how that ended.
    fn stay(&mut self, started: Instant, ending: Ending) -> Ending {
        let report = Report { stays: true, ..self.report(ending) };
        if send(self.control, &report).is_ok() {
            self.serve_until(started, Tree::reap);
        }
        if let Some(stop) = &self.stop {
            return stop.clone();
        }
        if let Some(interruption) = self.interrupted {
            return interruption.ending();
        }
        Ending::Exited(0)
    }

    /// Serves the command and enforces its limits, until `is_done` or until the tree must be stopped.
    fn serve_until(&mut self, started: Instant, is_done: impl Fn(&mut Tree) -> bool) {
        let mut measured = Instant::now();
        while !is_done(&mut self.tree) && self.stop.is_none() {
            self.serve();
            if started.elapsed() >= self.spec.time {
                self.stop = Some(Ending::TimedOut);
            } else if let Some(interruption) = self.interrupted
                && interruption.at.elapsed() > GRACE
            {
                self.stop = Some(interruption.ending());
            } else if measured.elapsed() > measuring_interval(started) {
                if self.stop.is_none() {
                    self.stop = self.tree.exceeded(&self.spec.limits);
                }
                measured = Instant::now();
            }
        }
    }

    fn report(&mut self, ending: Ending) -> Report {
        let mut report = Report::new(ending);
        if let Some(mediator) = &mut self.mediator {
            mediator.move_history_to(&mut report);
        }
        report
    }

    /// Waits a moment for the last process to end, and says whether it did.
    fn wait_until_empty(&mut self) -> bool {
        let started = Instant::now();
        while !self.tree.reap() {
            if started.elapsed() > STRAY_GRACE || self.stop.is_some() {
                return false;
            }
            self.serve();
        }
        true
    }

    /// Waits for at most one tick, and deals with whatever has happened.
    fn serve(&mut self) {
        let mut watched =
            vec![PollFd::new(self.control, PollFlags::IN), PollFd::new(&self.child_signals, PollFlags::IN)];
        if self.may_be_called
            && let Some(mediator) = &self.mediator
        {
            watched.push(PollFd::new(mediator.listener(), PollFlags::IN));
        }
        let reporter = self.mediator.as_ref().and_then(|mediator| mediator.reporter.as_ref());
        let timeout = reporter.and_then(Reporter::time_to_checkpoint).unwrap_or(TICK).min(TICK);
        let timeout = Timespec { tv_sec: 0, tv_nsec: timeout.subsec_nanos().into() };
        // A failed wait reports nothing as ready, and the caller comes back.
        let _ = rustix::event::poll(&mut watched, Some(&timeout));
        let is_ready =
            |index: usize, events| watched.get(index).is_some_and(|watched| watched.revents().intersects(events));
        let has_command = is_ready(0, PollFlags::all());
        let has_child = is_ready(1, PollFlags::IN);
        let has_call = is_ready(2, PollFlags::IN);
        if is_ready(2, PollFlags::HUP) {
            self.may_be_called = false;
        }
        if let Some(mediator) = &mut self.mediator {
            if has_call {
                mediator.answer_one(&mut self.tree.restarter);
            } else if !has_child
                && self.may_be_called
                && let Some(reporter) = &mut mediator.reporter
            {
                reporter.checkpoint_if_due();
            }
        }
        if has_child && self.child_signals.read_signal().is_ok() {
            self.tree.reap();
        }
        if has_command {
            self.receive_command();
        }
    }

    fn receive_command(&mut self) {
        match receive(self.control) {
            Ok(SupervisorCommand::Interrupt { signal, forward }) => {
                if forward {
                    self.tree.signal_all(signal);
                }
                if self.interrupted.is_none() {
                    self.interrupted = Some(Interruption { at: Instant::now(), signal });
                }
            }
            Ok(SupervisorCommand::Stop(ending)) => self.stop = Some(ending),
            Err(_) => self.stop = Some(Ending::Failed("aforge itself was killed".to_owned())),
        }
    }
}

fn measuring_interval(started: Instant) -> Duration {
    if started.elapsed() > LONG_RUN { LONG_MEASURING_INTERVAL } else { MEASURING_INTERVAL }
}
