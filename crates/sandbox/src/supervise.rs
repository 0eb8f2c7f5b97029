//! aforge's side of a run: starts the supervisor, relays the output, and passes on signals and the halt.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};
use std::sync::atomic::Ordering;
use std::time::Instant;

use aforge_core::{Ending, Network, Outcome, Tier};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, WaitOptions, waitpid};
use rustix::termios::LocalModes;

use crate::jobs::JobEntry;
use crate::proxy::Proxy;
use crate::relay::{self, Meter, Relay};
use crate::spec::{Report, SupervisorCommand, receive, send};
use crate::{Connection, Halt, SUPERVISOR_ARGUMENT, SandboxError, SandboxSpec, Streams, bubblewrap, questions, sys};

const TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };
const ENDING_SIGNALS: [Signal; 4] = [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP, Signal::SIGQUIT];

/// While this lives, the signals that would end aforge are queued, so that the outcome is always recorded.
pub struct Signals {
    queue: SignalFd,
    mask_before: SigSet,
}

impl Signals {
    pub fn hold(streams: Streams) -> io::Result<Self> {
        let held: SigSet = ENDING_SIGNALS
            .into_iter()
            .filter(|signal| streams != Streams::Captured && !sys::is_ignored(*signal as i32))
            .collect();
        let mask_before = held.thread_swap_mask(nix::sys::signal::SigmaskHow::SIG_BLOCK)?;
        Ok(Self { queue: SignalFd::with_flags(&held, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?, mask_before })
    }

    /// The next signal, and whether the terminal sent it to the whole process group.
    pub fn next(&self) -> Option<(i32, bool)> {
        let signal = self.queue.read_signal().ok()??;
        Some((signal.ssi_signo as i32, signal.ssi_code == libc::SI_KERNEL))
    }
}

impl Drop for Signals {
    fn drop(&mut self) {
        while self.next().is_some() {}
        // This cannot fail for a mask that was in force before.
        let _ = self.mask_before.thread_set_mask();
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.queue.as_fd()
    }
}

/// A supervisor at work. Dropping this closes its socket, which makes it stop the command.
pub struct Supervised {
    supervisor: Child,
    control: UnixStream,
    questions: UnixStream,
    relays: [Option<Relay>; 2],
    proxy: Option<Proxy>,
    network: Network,
    pub entry: JobEntry,
    streams: Streams,
    has_terminal: bool,
    output_mib: u32,
}

/// What was learnt of a command, besides its outcome.
#[derive(Default)]
pub struct CapturedOutput {
    /// The end of its error stream, unless that went to a terminal.
    pub stderr: String,
    /// The end of its output, where that is captured.
    pub stdout: String,
    /// The hosts that the proxy refused, each with the reason.
    pub refused_hosts: Vec<(String, String)>,
    _leaving: Option<ReapOnDrop>,
}

/// A supervisor that has reported. Its namespaces take a while to go, so it is reaped after the outcome is recorded.
struct ReapOnDrop(Pid);

impl Drop for ReapOnDrop {
    fn drop(&mut self) {
        let _ = rustix::io::retry_on_intr(|| waitpid(Some(self.0), WaitOptions::empty()));
    }
}

impl Supervised {
    /// `meanwhile` is called once the sandbox is on its way. Unless it succeeds, nothing runs.
    pub fn start(
        spec: &SandboxSpec,
        (streams, connection): (Streams, Option<&Connection>),
        proxy: Option<Proxy>,
        network: Network,
        mut entry: JobEntry,
        meanwhile: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<Self> {
        let ((control, supervisors_control), (questions, supervisors_questions)) =
            (UnixStream::pair()?, UnixStream::pair()?);
        // By descriptor, because the binary's own path may be hidden, or replaced by an upgrade.
        let binary = File::open("/proc/self/exe")?;
        let mut command = supervisor_command(spec, &format!("/proc/self/fd/{}", binary.as_raw_fd()))?;
        let descriptors = format!("{},{}", supervisors_control.as_raw_fd(), supervisors_questions.as_raw_fd());
        command.arg(SUPERVISOR_ARGUMENT).arg(descriptors).env_clear();
        sys::hand_down(
            &mut command,
            [binary.into(), supervisors_control.into(), supervisors_questions.into()],
            !spec.has_terminal,
        );
        let mut relays = relay::attach(&mut command, streams)?;
        if let Some(connection) = connection {
            command.stdin(connection.input.try_clone()?).stdout(connection.output.try_clone()?);
            relays[0] = None;
        }
        let mut supervisor = command.spawn()?;
        drop(command);
        if let Err(error) = meanwhile() {
            drop(control);
            return supervisor.wait().and(Err(error));
        }
        entry.job.sandbox = supervisor.id().cast_signed();
        // If the supervisor has already gone, waiting for its report says how.
        let _ = send(&control, spec);
        let (has_terminal, output_mib) = (spec.has_terminal, spec.limits.output_mib);
        Ok(Self { supervisor, control, questions, relays, proxy, network, entry, streams, has_terminal, output_mib })
    }

    /// Waits for the command to end, or if it has left a job, for that. Calls `on_tick` many times a second.
    pub fn watch(
        &mut self,
        signals: &Signals,
        halt: &Halt,
        on_tick: &mut dyn FnMut(),
    ) -> Result<(Outcome, CapturedOutput), SandboxError> {
        let (started, meter, relays) = (Instant::now(), Meter::new(self.output_mib)?, std::mem::take(&mut self.relays));
        let (report, copied) = std::thread::scope(|scope| {
            let copying = relays.map(|relay| relay.map(|relay| scope.spawn(|| relay.copy(&meter))));
            let report = self.await_report(signals, halt, &meter, on_tick);
            if !report.as_ref().is_ok_and(|report| report.stays) {
                // Whatever went wrong, a closed socket makes the supervisor stop the command.
                let _ = [&self.control, &self.questions].map(|socket| socket.shutdown(std::net::Shutdown::Both));
            }
            meter.command_ended.store(true, Ordering::Relaxed);
            if report.as_ref().is_ok_and(left_nothing) {
                meter.note_silence();
            }
            (report, copying.map(|thread| thread.and_then(|thread| thread.join().ok())))
        });
        let [(stdout, first), (stderr, second)] = copied.map(Option::unzip);
        self.relays = [first.flatten(), second.flatten()];
        let report = match report {
            Ok(report) if report.stays || left_nothing(&report) => report,
            report => self.supervisor.wait().map(|status| report.map_err(|_| SandboxError::Lost(status)))??,
        };
        let _leaving = left_nothing(&report).then(|| ReapOnDrop(Pid::from_child(&self.supervisor)));
        let stderr_tail =
            stderr.as_ref().or(stdout.as_ref()).map(|stream| String::from_utf8_lossy(&stream.tail).into_owned());
        let output =
            stdout.as_ref().map(|stream| String::from_utf8_lossy(&stream.tail).into_owned()).unwrap_or_default();
        let (proxied, refused_hosts) = self.proxy.as_ref().map(Proxy::take_history).unwrap_or_default();
        let refused = refused_hosts.iter().map(|(host, _)| host.clone());
        let outcome = Outcome {
            milliseconds: started.elapsed().as_millis().try_into().unwrap_or(u64::MAX),
            stdout: stdout.map(|stream| stream.output),
            stderr: stderr.map(|stream| stream.output),
            hosts: [proxied, report.contacted].concat(),
            refused_connections: report.refused_connections.into_iter().chain(refused).collect(),
            strays: report.strays,
            detached: report.stays,
            ..Outcome::new(if meter.is_over() { Ending::OutputLimit } else { report.ending })
        };
        Ok((
            outcome,
            CapturedOutput { stderr: stderr_tail.unwrap_or_default(), stdout: output, refused_hosts, _leaving },
        ))
    }

    /// Sends all further output to `log`, and lets go of the caller's streams.
    pub fn redirect(&mut self, log: &File) -> io::Result<()> {
        self.relays
            .iter_mut()
            .flatten()
            .try_for_each(|relay| log.try_clone().map(|log| relay.destination = Some(log.into())))
    }

    fn await_report(
        &mut self,
        signals: &Signals,
        halt: &Halt,
        meter: &Meter,
        on_tick: &mut dyn FnMut(),
    ) -> io::Result<Report> {
        loop {
            let mut watched = [self.control.as_fd(), self.questions.as_fd(), signals.as_fd()]
                .map(|source| PollFd::from_borrowed_fd(source, PollFlags::IN));
            // A failed wait reports nothing as ready.
            let _ = rustix::event::poll(&mut watched, Some(&TICK));
            let [has_report, has_question, _] = watched.map(|watched| !watched.revents().is_empty());
            if has_report {
                return receive(&self.control);
            }
            if has_question && let Ok(question) = receive(&self.questions) {
                let answer = questions::answer(question, &mut self.entry, &self.network);
                send(&self.questions, &answer.err().map_or(0, |errno| errno as i32))?;
            }
            on_tick();
            let order = match signals.next() {
                Some((libc::SIGINT, true)) if self.deals_with_interrupts() => continue,
                Some((signal, from_terminal)) => {
                    SupervisorCommand::Interrupt { signal, forward: !(from_terminal && self.has_terminal) }
                }
                None if self.entry.take_cancellation() => {
                    SupervisorCommand::Interrupt { signal: libc::SIGTERM, forward: true }
                }
                None if halt.was_seen_on() => SupervisorCommand::Stop(Ending::Halted),
                None if meter.is_over() => SupervisorCommand::Stop(Ending::OutputLimit),
                None => continue,
            };
            // If the supervisor has just ended, its report is still there to be read.
            let _ = send(&self.control, &order);
        }
    }

    /// A program that reads single keys, such as a REPL or a pager, takes Ctrl-C as one of its own commands.
    fn deals_with_interrupts(&self) -> bool {
        let settings = File::open("/dev/tty").and_then(|terminal| Ok(rustix::termios::tcgetattr(terminal)?));
        settings.is_ok_and(|settings| {
            self.streams == Streams::Interactive || !settings.local_modes.contains(LocalModes::ICANON)
        })
    }
}

/// The command ended by itself, and the supervisor has no children.
fn left_nothing(report: &Report) -> bool {
    !report.stays && report.strays == 0 && matches!(report.ending, Ending::Exited(_))
}

#[expect(clippy::disallowed_methods, reason = "this starts the sandbox itself")]
fn supervisor_command(spec: &SandboxSpec, binary: &str) -> io::Result<Command> {
    if spec.tier != Tier::Bubblewrap {
        return Ok(Command::new(binary));
    }
    let mut command = bubblewrap::command(spec)?;
    command.arg(binary);
    Ok(command)
}
