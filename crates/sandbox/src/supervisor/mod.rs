//! The supervisor: the parent of every process of one command, outside their Landlock domain and their seccomp filter.

mod calls;
mod connections;
mod filter;
mod landlock;
mod metadata;
mod start;
mod tree;

use std::io;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use aforge_core::Ending;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{PollFd, PollFlags, Timespec};

use self::calls::Mediator;
use self::start::StartError;
use self::tree::Tree;
use super::SandboxSpec;
use super::spec::{Report, SupervisorCommand, receive, send};
use crate::sys;

/// The first argument with which aforge starts itself as a supervisor.
pub const SUPERVISOR_ARGUMENT: &str = "--warden-of-descriptor";

const TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };
const MEASURING_INTERVAL: Duration = Duration::from_millis(100);
/// A job or a server can last all day, so after this long it is measured less often.
const LONG_RUN: Duration = Duration::from_secs(30);
const LONG_MEASURING_INTERVAL: Duration = Duration::from_secs(1);
/// How long an interrupted command has to end by itself.
const GRACE: Duration = Duration::from_secs(2);
/// How long what a command leaves behind has to finish, and then again to obey SIGTERM.
const STRAY_GRACE: Duration = Duration::from_millis(300);

/// `descriptors` are the numbers of the socket for orders and of that for questions, with a comma between.
pub fn supervisor_main(descriptors: &str) -> u8 {
    let serve = || -> io::Result<()> {
        SigSet::all().thread_block()?;
        let take = |number: &str| sys::take_inherited(number.parse().map_err(io::Error::other)?).map(UnixStream::from);
        let (control, questions) = descriptors.split_once(',').ok_or(io::ErrorKind::InvalidInput)?;
        let (control, questions) = (take(control)?, take(questions)?);
        let spec = receive(&control)?;
        let report =
            Supervisor::start(&spec, &control, questions).map_or_else(StartError::into_report, Supervisor::watch);
        send(&control, &report)
    };
    serve().map_or(Ending::FAILURE_STATUS, |()| 0)
}

struct Supervisor<'a> {
    spec: &'a SandboxSpec,
    control: &'a UnixStream,
    child_signals: SignalFd,
    tree: Tree,
    mediator: Option<Mediator>,
    /// The listener hangs up as the last process begins to exit, and would then end every wait at once.
    may_be_called: bool,
    /// Set when the whole tree must go at once.
    stop: Option<Ending>,
    interrupted: Option<(Instant, i32)>,
}

impl<'a> Supervisor<'a> {
    fn start(spec: &'a SandboxSpec, control: &'a UnixStream, questions: UnixStream) -> Result<Self, StartError> {
        let flags = SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK;
        let child_signals = SignalFd::with_flags(&Signal::SIGCHLD.into(), flags)
            .map_err(|error| StartError::Supervisor(error.into()))?;
        let (tree, listener) = start::start(spec)?;
        let mediator = listener.map(|listener| Mediator::new(listener, spec, questions));
        Ok(Self { spec, control, child_signals, tree, mediator, may_be_called: true, stop: None, interrupted: None })
    }

    fn watch(mut self) -> Report {
        let started = Instant::now();
        self.serve_until(started, |tree| tree.ending().is_some());
        let mut ending = self.tree.ending().or(self.stop.clone()).unwrap_or(Ending::Halted);
        let mut strays = 0;
        if self.stop.is_none() && !self.empties() {
            if self.spec.detaches && self.interrupted.is_none() && self.stop.is_none() {
                ending = self.stay(started, ending);
            } else {
                strays = self.tree.signal_all(Signal::SIGTERM as i32);
                self.empties();
            }
        }
        if self.stop.take_if(|stop| *stop == Ending::TimedOut).is_some() {
            self.tree.signal_all(Signal::SIGTERM as i32);
            self.empties();
        }
        self.tree.kill_all();
        Report { strays, ..self.report(ending) }
    }

    /// Reports how the command ended, and watches over what it left running. Returns how that ended.
    fn stay(&mut self, started: Instant, ending: Ending) -> Ending {
        if send(self.control, &Report { stays: true, ..self.report(ending) }).is_ok() {
            self.serve_until(started, Tree::reap);
        }
        let cancelled = self.interrupted.map(|(_, signal)| Ending::Signalled(signal as u8));
        self.stop.clone().or(cancelled).unwrap_or(Ending::Exited(0))
    }

    fn serve_until(&mut self, started: Instant, is_done: impl Fn(&mut Tree) -> bool) {
        let mut measured = Instant::now();
        while !is_done(&mut self.tree) && self.stop.is_none() {
            self.serve();
            if started.elapsed() >= self.spec.time {
                self.stop = Some(Ending::TimedOut);
            } else if let Some((_, signal)) = self.interrupted.filter(|(when, _)| when.elapsed() > GRACE) {
                self.stop = Some(Ending::Signalled(signal as u8));
            } else if measured.elapsed()
                > if started.elapsed() > LONG_RUN { LONG_MEASURING_INTERVAL } else { MEASURING_INTERVAL }
            {
                (self.stop, measured) =
                    (self.stop.take().or_else(|| self.tree.exceeded(&self.spec.limits)), Instant::now());
            }
        }
    }

    fn report(&mut self, ending: Ending) -> Report {
        let [contacted, refused_connections] = self.mediator.as_mut().map(Mediator::take_history).unwrap_or_default();
        Report { contacted, refused_connections, ..Report::new(ending) }
    }

    /// Waits a moment for the last process to end, and says whether it did.
    fn empties(&mut self) -> bool {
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
        let listening = self.mediator.iter().filter(|_| self.may_be_called);
        watched.extend(listening.map(|mediator| PollFd::new(mediator.listener(), PollFlags::IN)));
        // A failed wait reports nothing as ready, and the caller comes back.
        let _ = rustix::event::poll(&mut watched, Some(&TICK));
        let is_ready =
            |index: usize, events| watched.get(index).is_some_and(|watched| watched.revents().intersects(events));
        let (has_order, has_child, has_call) =
            (is_ready(0, PollFlags::all()), is_ready(1, PollFlags::IN), is_ready(2, PollFlags::IN));
        self.may_be_called &= !is_ready(2, PollFlags::HUP);
        if let Some(mediator) = self.mediator.as_mut().filter(|_| has_call) {
            mediator.answer_one();
        }
        if has_child && self.child_signals.read_signal().is_ok() {
            self.tree.reap();
        }
        match has_order.then(|| receive(self.control)) {
            Some(Ok(SupervisorCommand::Interrupt { signal, forward })) => {
                if forward {
                    self.tree.signal_all(signal);
                }
                self.interrupted.get_or_insert((Instant::now(), signal));
            }
            Some(Ok(SupervisorCommand::Stop(ending))) => self.stop = Some(ending),
            Some(Err(_)) => self.stop = Some(Ending::Failed("aforge itself was killed".to_owned())),
            None => {}
        }
    }
}
