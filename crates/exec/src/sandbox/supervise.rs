//! aforge's side of a run: starts the warden, relays the output, and passes on signals and the halt.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::sync::atomic::Ordering;
use std::time::Instant;

use aforge_core::{Ending, Outcome, Tier};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{PollFd, PollFlags, Timespec};

use super::plan::{Order, Report, receive, send};
use super::relay::{self, Meter};
use super::{Plan, SandboxError, Streams, WARDEN_ARGUMENT, bubblewrap};
use crate::{Halt, sys};

const TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };
const ENDING_SIGNALS: [Signal; 4] = [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP, Signal::SIGQUIT];

/// While this lives, the signals that would end aforge are queued, so that the outcome is always recorded.
pub(crate) struct Signals {
    queue: SignalFd,
    mask_before: SigSet,
}

impl Signals {
    pub(crate) fn hold() -> io::Result<Self> {
        let held: SigSet = ENDING_SIGNALS.into_iter().filter(|signal| !sys::is_ignored(*signal as i32)).collect();
        let mask_before = held.thread_swap_mask(nix::sys::signal::SigmaskHow::SIG_BLOCK)?;
        Ok(Self { queue: SignalFd::with_flags(&held, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?, mask_before })
    }

    /// The next signal, and whether the terminal sent it to the whole process group.
    pub(crate) fn next(&self) -> Option<(i32, bool)> {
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

/// Returns the outcome, and the end of what the command wrote to its error stream.
pub(crate) fn supervise(
    plan: &Plan,
    streams: Streams,
    signals: &Signals,
    halt: &Halt,
) -> Result<(Outcome, String), SandboxError> {
    let (started, (control, wardens_end)) = (Instant::now(), UnixStream::pair()?);
    // By descriptor, because the binary's own path may be hidden, or replaced by an upgrade.
    let binary = File::open("/proc/self/exe")?;
    let mut command = warden_command(plan, &format!("/proc/self/fd/{}", binary.as_raw_fd()))?;
    command.arg(WARDEN_ARGUMENT).arg(wardens_end.as_raw_fd().to_string()).env_clear();
    sys::hand_down(&mut command, [binary.into(), wardens_end.into()], !plan.has_terminal);
    let relays = relay::attach(&mut command, streams)?;
    let mut warden = command.spawn()?;
    drop(command);

    let meter = Meter::new(plan.limits.output_mib);
    let (report, [stdout, stderr]) = std::thread::scope(|scope| {
        let copying = relays.map(|relay| relay.map(|relay| scope.spawn(|| relay.copy(&meter))));
        let report = send(&control, plan).and_then(|()| await_report(&control, plan, signals, halt, &meter));
        // Whatever went wrong, a closed socket makes the warden stop the command.
        drop(control);
        meter.command_ended.store(true, Ordering::Relaxed);
        (report, copying.map(|thread| thread.and_then(|thread| thread.join().ok())))
    });
    let status = warden.wait()?;
    let report = report.map_err(|_| SandboxError::Lost(status))?;
    let complaints =
        stderr.as_ref().or(stdout.as_ref()).map(|stream| String::from_utf8_lossy(&stream.tail).into_owned());
    let outcome = Outcome {
        milliseconds: started.elapsed().as_millis().try_into().unwrap_or(u64::MAX),
        stdout: stdout.map(|stream| stream.output),
        stderr: stderr.map(|stream| stream.output),
        strays: report.strays,
        refused_connections: report.refused_connections,
        ..Outcome::new(if meter.is_over() { Ending::OutputLimit } else { report.ending })
    };
    Ok((outcome, complaints.unwrap_or_default()))
}

#[expect(clippy::disallowed_methods, reason = "this starts the sandbox itself")]
fn warden_command(plan: &Plan, binary: &str) -> io::Result<Command> {
    if plan.tier != Tier::Bubblewrap {
        return Ok(Command::new(binary));
    }
    let mut command = bubblewrap::command(plan)?;
    command.arg(binary);
    Ok(command)
}

fn await_report(
    control: &UnixStream,
    plan: &Plan,
    signals: &Signals,
    halt: &Halt,
    meter: &Meter,
) -> io::Result<Report> {
    loop {
        let mut watched = [PollFd::new(control, PollFlags::IN), PollFd::new(&signals.queue, PollFlags::IN)];
        if rustix::event::poll(&mut watched, Some(&TICK)).is_ok() && !watched[0].revents().is_empty() {
            return receive(control);
        }
        let order = match signals.next() {
            Some((signal, from_terminal)) => {
                Order::Interrupt { signal, forward: !(from_terminal && plan.has_terminal) }
            }
            None if halt.is_on() => Order::Stop(Ending::Halted),
            None if meter.is_over() => Order::Stop(Ending::OutputLimit),
            None => continue,
        };
        // If the warden has just ended, its report is still there to be read.
        let _ = send(control, &order);
    }
}
