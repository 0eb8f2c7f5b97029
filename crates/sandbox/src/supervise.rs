//! aforge's side of a run: starts the supervisor, relays the output, and passes on signals and the halt.

use std::fs::File;
use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};
use std::sync::atomic::Ordering;
use std::thread::ScopedJoinHandle;
use std::time::Instant;

use aforge_core::{Ending, Network, Outcome, Tier};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, WaitOptions, waitpid};
use rustix::termios::LocalModes;

use crate::jobs::JobEntry;
use crate::local_services::{LocalServices, ServiceAuthorizer};
use crate::proxy::{HostHistory, Proxy};
use crate::relay::{self, Meter, Relay, Relayed, Relays};
use crate::requests::Responder;
use crate::spec::{Report, SupervisorCommand, receive, send};
use crate::{
    Broker, Connection, Halt, Journal, Masking, RefusedWrite, SUPERVISOR_ARGUMENT, SandboxError, SandboxSpec, Signals,
    Streams, bubblewrap, sys,
};

const TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };

/// Holds what [`Supervised::start`] needs to start one command.
pub struct StartInput<'a> {
    pub spec: &'a SandboxSpec,
    pub streams: Streams,
    /// For a server that aforge talks to, these pipes replace the standard input and output.
    pub connection: Option<&'a Connection>,
    /// The proxy stops when the [`Supervised`] is dropped.
    pub proxy: Option<Proxy>,
    /// The broker stops when the [`Supervised`] is dropped.
    pub broker: Option<Broker>,
    pub service_authorizer: Option<ServiceAuthorizer>,
    pub masking: Masking,
    /// The granted network access decides the connections that the supervisor asks about.
    pub network: Network,
    pub entry: JobEntry,
    /// The supervisor appends to this log each path that the command creates.
    pub log: Option<&'a File>,
}

/// A handle on a running supervisor. Dropping it closes the control socket, and the supervisor then stops the command.
pub struct Supervised {
    supervisor: Child,
    control: UnixStream,
    requests: UnixStream,
    relays: Relays,
    proxy: Option<Proxy>,
    broker: Option<Broker>,
    services: LocalServices,
    network: Network,
    /// Other runs and the job commands find this run through its entry in the list of jobs.
    pub entry: JobEntry,
    streams: Streams,
    has_terminal: bool,
    output_mib: u32,
}

/// Holds what was learnt about a command besides its outcome.
#[derive(Default)]
pub struct CapturedOutput {
    /// This is the end of the command's standard error. It is empty if the output went to a terminal.
    pub stderr: String,
    /// This is the end of the command's standard output. It is empty if the output went to a terminal.
    pub stdout: String,
    /// The proxy refused these hosts, and the broker these uses of `git`. Each is paired with the reason.
    pub refused_hosts: Vec<(String, String)>,
    /// The sandbox refused these writes.
    pub refused_writes: Vec<RefusedWrite>,
    /// Whether a secret in the output was masked.
    pub has_masks: bool,
    _reaper: Option<ReapOnDrop>,
}

/// Reaps a supervisor that has reported. Its namespaces take a while to go, so this waits until the outcome is
/// recorded.
struct ReapOnDrop(Pid);

impl Drop for ReapOnDrop {
    fn drop(&mut self) {
        let _ = rustix::io::retry_on_intr(|| waitpid(Some(self.0), WaitOptions::empty()));
    }
}

/// Holds the supervisor's report, and what was relayed while waiting for it.
struct Watched {
    report: io::Result<Report>,
    stdout: Option<Relayed>,
    stderr: Option<Relayed>,
}

impl Supervised {
    /// Starts a supervisor, and has it start the command.
    ///
    /// `before_command` is called while the sandbox starts up. The command runs only if that call succeeds.
    pub fn start(input: StartInput<'_>, before_command: impl FnOnce() -> io::Result<()>) -> io::Result<Self> {
        let StartInput {
            spec,
            streams,
            connection,
            proxy,
            broker,
            service_authorizer,
            masking,
            network,
            mut entry,
            log,
        } = input;
        let (control, supervisors_control) = UnixStream::pair()?;
        let (requests, supervisors_requests) = UnixStream::pair()?;
        let mut inherited: Vec<OwnedFd> = vec![supervisors_control.into(), supervisors_requests.into()];
        if let Some(log) = log {
            inherited.push(log.try_clone()?.into());
        }
        let shares_terminal = spec.has_terminal && !masking.needs_terminal(streams);
        let mut command = supervisor_command(spec, inherited, !shares_terminal)?;
        let mut relays = relay::attach(&mut command, streams, &masking)?;
        if let Some(connection) = connection {
            command.stdin(connection.input.try_clone()?);
            command.stdout(connection.output.try_clone()?);
            relays.stdout = None;
        }
        let mut services = LocalServices::default();
        services.authorizer = service_authorizer;
        services.door = broker.as_ref().map(|broker| broker.door.clone());
        if matches!(streams, Streams::Inherited | Streams::Detachable) {
            services.output = Some(io::stderr().as_fd().try_clone_to_owned()?.into());
        }
        let mut supervisor = command.spawn()?;
        drop(command);
        tracing::debug!(pid = supervisor.id(), tier = %spec.tier, run = entry.job.id, "started the supervisor");
        if let Err(error) = before_command() {
            drop(control);
            supervisor.wait()?;
            return Err(error);
        }
        entry.job.sandbox = supervisor.id().cast_signed();
        // If the supervisor has already gone, waiting for its report says how.
        if let Err(error) = send(&control, spec) {
            tracing::debug!(%error, "could not send the specification to the supervisor");
        }
        Ok(Self {
            supervisor,
            control,
            requests,
            relays,
            proxy,
            broker,
            services,
            network,
            entry,
            streams,
            has_terminal: shares_terminal,
            output_mib: spec.limits.output_mib,
        })
    }

    /// Waits for the command to end. If the command left a job running, a second call waits for that job.
    ///
    /// `journal` hears of the writes, if the specification asked for that.
    pub fn watch(
        &mut self,
        signals: &Signals,
        halt: &Halt,
        journal: &mut dyn Journal,
    ) -> Result<(Outcome, CapturedOutput), SandboxError> {
        let started = Instant::now();
        let meter = Meter::new(self.output_mib)?;
        let Watched { report, stdout, stderr } = self.relay_until_report(signals, halt, &meter, journal);
        let report = self.await_exit(report)?;
        tracing::debug!(
            pid = self.supervisor.id(),
            ending = ?report.ending,
            strays = report.strays,
            detached = report.stays,
            refused_connections = ?report.refused_connections,
            "the supervisor reported"
        );
        let has_masks = stdout.iter().chain(&stderr).any(|stream| stream.has_masks);
        let mut captured = CapturedOutput { has_masks, ..CapturedOutput::default() };
        if left_nothing(&report) {
            captured._reaper = Some(ReapOnDrop(Pid::from_child(&self.supervisor)));
        }
        // When the two streams share a pipe, the errors are in the standard output.
        if let Some(stream) = stderr.as_ref().or(stdout.as_ref()) {
            captured.stderr = String::from_utf8_lossy(&stream.tail).into_owned();
        }
        if let Some(stream) = &stdout {
            captured.stdout = String::from_utf8_lossy(&stream.tail).into_owned();
        }

        let proxied = match &self.proxy {
            Some(proxy) => proxy.take_history(),
            None => HostHistory::default(),
        };
        let mut refused_connections = report.refused_connections;
        for (host, _) in &proxied.refused {
            refused_connections.push(host.clone());
        }
        captured.refused_writes = report.refused_writes;
        captured.refused_hosts = proxied.refused;
        let brokered = self.broker.as_ref().map(|broker| broker.door.take_history()).unwrap_or_default();
        captured.refused_hosts.extend(brokered.refused);
        let ending = if meter.is_over() { Ending::OutputLimit } else { report.ending };
        let outcome = Outcome {
            milliseconds: started.elapsed().as_millis().try_into().unwrap_or(u64::MAX),
            stdout: stdout.map(|stream| stream.output),
            stderr: stderr.map(|stream| stream.output),
            hosts: [proxied.contacted, brokered.contacted, report.contacted].concat(),
            refused_connections,
            strays: report.strays,
            detached: report.stays,
            ..Outcome::new(ending)
        };
        Ok((outcome, captured))
    }

    /// Sends all further output to `log`, and closes this run's copies of the caller's streams.
    pub fn redirect(&mut self, log: &File) -> io::Result<()> {
        self.services.output = Some(log.try_clone()?);
        if let Some(relay) = &mut self.relays.stdout {
            relay.destination = Some(log.try_clone()?.into());
        }
        if let Some(relay) = &mut self.relays.stderr {
            relay.destination = Some(log.try_clone()?.into());
        }
        Ok(())
    }

    /// Copies the output on other threads until the supervisor reports, and keeps the relays that can be used again.
    fn relay_until_report(
        &mut self,
        signals: &Signals,
        halt: &Halt,
        meter: &Meter,
        journal: &mut dyn Journal,
    ) -> Watched {
        let relays = std::mem::take(&mut self.relays);
        std::thread::scope(|scope| {
            let stdout_thread = relays.stdout.map(|relay| scope.spawn(|| relay.copy(meter)));
            let stderr_thread = relays.stderr.map(|relay| scope.spawn(|| relay.copy(meter)));
            if let Some(terminal) = &relays.terminal {
                scope.spawn(|| terminal.pass_input(&meter.command_ended));
            }
            let report = self.await_report(signals, halt, meter, journal);
            let supervisor_stays = report.as_ref().is_ok_and(|report| report.stays);
            if !supervisor_stays {
                // Whatever went wrong, a closed socket makes the supervisor stop the command.
                let _ = self.control.shutdown(Shutdown::Both);
                let _ = self.requests.shutdown(Shutdown::Both);
            }
            meter.command_ended.store(true, Ordering::Relaxed);
            if report.as_ref().is_ok_and(left_nothing) {
                meter.note_no_writers();
            }
            let stdout = join_relay(stdout_thread, &mut self.relays.stdout);
            let stderr = join_relay(stderr_thread, &mut self.relays.stderr);
            Watched { report, stdout, stderr }
        })
    }

    /// Waits for the supervisor to exit, unless its report says that it stays or that it has no process left.
    fn await_exit(&mut self, report: io::Result<Report>) -> Result<Report, SandboxError> {
        let report = match report {
            Ok(report) => report,
            Err(error) => {
                let status = self.supervisor.wait()?;
                tracing::debug!(pid = self.supervisor.id(), %status, %error, "the supervisor ended without a report");
                return Err(SandboxError::Lost(status));
            }
        };
        if !report.stays && !left_nothing(&report) {
            self.supervisor.wait()?;
        }
        Ok(report)
    }

    fn await_report(
        &mut self,
        signals: &Signals,
        halt: &Halt,
        meter: &Meter,
        journal: &mut dyn Journal,
    ) -> io::Result<Report> {
        loop {
            let mut watched = [
                PollFd::new(&self.control, PollFlags::IN),
                PollFd::new(&self.requests, PollFlags::IN),
                PollFd::from_borrowed_fd(signals.as_fd(), PollFlags::IN),
            ];
            // A failed wait reports nothing as ready.
            let _ = rustix::event::poll(&mut watched, Some(&TICK));
            let has_report = !watched[0].revents().is_empty();
            let has_request = !watched[1].revents().is_empty();
            if has_report {
                return receive(&self.control);
            }
            if has_request {
                let (socket, entry, network) = (&self.requests, &mut self.entry, &self.network);
                Responder { socket, entry, network, journal, services: &mut self.services }.answer_burst()?;
            }
            journal.tick();
            self.services.tick();
            if let Some(command) = self.next_command(signals, halt, meter) {
                // If the supervisor has just ended, its report is still there to be read.
                let _ = send(&self.control, &command);
            }
        }
    }

    /// Returns what the supervisor must be told now, if there is a reason to interrupt or stop the run.
    fn next_command(&mut self, signals: &Signals, halt: &Halt, meter: &Meter) -> Option<SupervisorCommand> {
        if let Some((signal, from_terminal)) = signals.next() {
            if signal == libc::SIGINT && from_terminal && self.handles_interrupts() {
                return None;
            }
            let already_received = from_terminal && self.has_terminal;
            return Some(SupervisorCommand::Interrupt { signal, forward: !already_received });
        }
        if self.entry.take_cancellation() {
            return Some(SupervisorCommand::Interrupt { signal: libc::SIGTERM, forward: true });
        }
        if halt.was_seen_on() {
            return Some(SupervisorCommand::Stop(Ending::Halted));
        }
        if meter.is_over() {
            return Some(SupervisorCommand::Stop(Ending::OutputLimit));
        }
        None
    }

    /// A program that reads single keys, such as a REPL or a pager, takes Ctrl-C as one of its own commands.
    fn handles_interrupts(&self) -> bool {
        let Ok(terminal) = File::open("/dev/tty") else {
            return false;
        };
        let Ok(settings) = rustix::termios::tcgetattr(terminal) else {
            return false;
        };
        self.streams == Streams::Interactive || !settings.local_modes.contains(LocalModes::ICANON)
    }
}

/// Waits for a relay's thread and returns what it copied. A relay that can be used again is put into `slot`.
fn join_relay(
    thread: Option<ScopedJoinHandle<'_, (Relayed, Option<Relay>)>>,
    slot: &mut Option<Relay>,
) -> Option<Relayed> {
    let (relayed, relay) = thread?.join().ok()?;
    *slot = relay;
    Some(relayed)
}

/// Returns whether the command ended by itself and the supervisor has no children.
fn left_nothing(report: &Report) -> bool {
    !report.stays && report.strays == 0 && matches!(report.ending, Ending::Exited(_))
}

/// Returns the command that starts a supervisor, which inherits its two sockets and any log.
#[expect(clippy::disallowed_methods, reason = "this starts the sandbox itself")]
pub(crate) fn supervisor_command(
    spec: &SandboxSpec,
    mut inherited: Vec<OwnedFd>,
    has_own_session: bool,
) -> io::Result<Command> {
    // The binary is run by descriptor, because its own path may be hidden, or replaced by an upgrade.
    let binary = File::open("/proc/self/exe")?;
    let path = format!("/proc/self/fd/{}", binary.as_raw_fd());
    let mut command = Command::new(&path);
    if spec.tier == Tier::Bubblewrap {
        command = bubblewrap::command(spec)?;
        command.arg(&path);
    }
    let numbers: Vec<String> = inherited.iter().map(|descriptor| descriptor.as_raw_fd().to_string()).collect();
    command.arg(SUPERVISOR_ARGUMENT).arg(numbers.join(",")).env_clear();
    inherited.push(binary.into());
    sys::pass_descriptors(&mut command, inherited, has_own_session);
    Ok(command)
}
