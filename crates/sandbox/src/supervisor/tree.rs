//! Tracks every process that a command has started. The supervisor adopts orphans, so none can leave the tree.

use std::time::{Duration, Instant};

use aforge_core::{Ending, Limits, Tier};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rustix::io::Errno;
use rustix::process::{WaitOptions, WaitStatus};

use super::restarts::Restarter;

/// A process that belongs to another user, after `sudo`, cannot be killed and is given up on.
const KILLING_TIMEOUT: Duration = Duration::from_secs(5);

/// Reaps, signals and measures all the processes beneath the supervisor.
pub(super) struct Tree {
    first: u32,
    tier: Tier,
    ending: Option<Ending>,
    /// The stops of traced threads arrive among the endings of children.
    pub restarter: Restarter,
}

impl Tree {
    /// Tracks the tree whose first process, the command itself, has the id `first`.
    pub(super) fn new(first: u32, tier: Tier) -> Self {
        Self { first, tier, ending: None, restarter: Restarter::default() }
    }

    /// Returns how the command itself ended, once it has been reaped.
    pub(super) fn ending(&self) -> Option<Ending> {
        self.ending.clone()
    }

    /// Collects the processes that have ended, and says whether that was all of them.
    pub(super) fn reap(&mut self) -> bool {
        loop {
            match rustix::process::wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) if status.stopped() => self.restarter.resume(pid.as_raw_pid(), status.as_raw()),
                Ok(Some((pid, status))) => {
                    self.restarter.note_exit(pid.as_raw_pid());
                    if pid.as_raw_nonzero().get().unsigned_abs() == self.first {
                        self.ending = ending_of(status);
                    }
                }
                Err(Errno::INTR) => {}
                Ok(None) => return false,
                Err(_) => return true,
            }
        }
    }

    /// Sends `signal` to every process in the tree, and returns how many were signalled.
    pub(super) fn signal_all(&self, signal: i32) -> u32 {
        let signal = Signal::try_from(signal).ok();
        let mut signalled: u32 = 0;
        for pid in descendants() {
            if kill(Pid::from_raw(pid), signal).is_ok() {
                signalled = signalled.saturating_add(1);
            }
        }
        signalled
    }

    /// Kills and reaps every process in the tree, and gives up after [`KILLING_TIMEOUT`].
    pub(super) fn kill_all(&mut self) {
        let started = Instant::now();
        while !self.reap() && started.elapsed() < KILLING_TIMEOUT {
            // A process that forks without end can outrun a list, but not a signal to its group or its namespace.
            if std::process::id() == 1 && self.tier == Tier::Bubblewrap {
                let _ = kill(Pid::from_raw(-1), Signal::SIGKILL);
            } else if let Ok(group) = i32::try_from(self.first) {
                let _ = kill(Pid::from_raw(-group), Signal::SIGKILL);
            }
            self.signal_all(Signal::SIGKILL as i32);
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    /// Returns the ending for the limit that the tree has passed, if it has passed one.
    ///
    /// Memory is what the processes hold privately: files that they only map are not counted.
    pub(super) fn exceeded(&self, limits: &Limits) -> Option<Ending> {
        let processes = descendants();
        if processes.len() > limits.processes as usize {
            return Some(Ending::ProcessLimit);
        }
        let mut pages: u64 = 0;
        for pid in processes {
            pages = pages.saturating_add(private_pages(pid).unwrap_or(0));
        }
        let bytes = pages.saturating_mul(rustix::param::page_size() as u64);
        if bytes >> 20 >= u64::from(limits.memory_mib) {
            return Some(Ending::MemoryLimit);
        }
        None
    }
}

fn ending_of(status: WaitStatus) -> Option<Ending> {
    if let Some(signal) = status.terminating_signal() {
        return Some(Ending::Signalled(signal as u8));
    }
    let code = status.exit_status()?;
    Some(Ending::Exited(code as u8))
}

/// Returns how many of a process's resident pages are not shared, or `None` if the process has gone.
fn private_pages(pid: i32) -> Option<u64> {
    let statm = std::fs::read_to_string(format!("/proc/{pid}/statm")).ok()?;
    let mut columns = statm.split(' ').skip(1);
    let resident: u64 = columns.next()?.parse().ok()?;
    let shared: u64 = columns.next()?.parse().ok()?;
    resident.checked_sub(shared)
}

fn descendants() -> Vec<i32> {
    crate::jobs::descendants(Pid::this().as_raw(), 0)
}
