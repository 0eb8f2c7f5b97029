//! Every process that a command has started. The supervisor adopts orphans, so none can leave the tree.

use std::time::{Duration, Instant};

use aforge_core::{Ending, Limits, Tier};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rustix::io::Errno;
use rustix::process::WaitOptions;

/// A process that belongs to another user, after `sudo`, cannot be killed and is given up on.
const KILLING_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct Tree {
    first: u32,
    tier: Tier,
    ending: Option<Ending>,
}

impl Tree {
    pub(super) fn new(first: u32, tier: Tier) -> Self {
        Self { first, tier, ending: None }
    }

    /// How the command itself ended, once it has.
    pub(super) fn ending(&self) -> Option<Ending> {
        self.ending.clone()
    }

    /// Collects the processes that have ended, and says whether that was all of them.
    pub(super) fn reap(&mut self) -> bool {
        loop {
            match rustix::process::wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) if pid.as_raw_nonzero().get().unsigned_abs() == self.first => {
                    let signalled = status.terminating_signal().map(|signal| Ending::Signalled(signal as u8));
                    self.ending = signalled.or(status.exit_status().map(|status| Ending::Exited(status as u8)));
                }
                Ok(Some(_)) | Err(Errno::INTR) => {}
                Ok(None) => return false,
                Err(_) => return true,
            }
        }
    }

    /// Returns how many were signalled.
    pub(super) fn signal_all(&self, signal: i32) -> u32 {
        let signalled =
            descendants().into_iter().filter(|&pid| kill(Pid::from_raw(pid), Signal::try_from(signal).ok()).is_ok());
        signalled.count().try_into().unwrap_or(u32::MAX)
    }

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

    /// Memory is what the processes hold privately: files that they only map are not counted.
    pub(super) fn exceeded(&self, limits: &Limits) -> Option<Ending> {
        let processes = descendants();
        let private_pages = |pid: &i32| {
            let sizes = std::fs::read_to_string(format!("/proc/{pid}/statm")).ok()?;
            let mut sizes = sizes.split(' ').skip(1).map(|pages| pages.parse::<u64>().ok());
            sizes.next()??.checked_sub(sizes.next()??)
        };
        if processes.len() > limits.processes as usize {
            return Some(Ending::ProcessLimit);
        }
        let bytes = processes.iter().filter_map(private_pages).sum::<u64>() * rustix::param::page_size() as u64;
        (bytes >> 20 >= limits.memory_mib.into()).then_some(Ending::MemoryLimit)
    }
}

fn descendants() -> Vec<i32> {
    crate::jobs::descendants(Pid::this().as_raw(), 0)
}
