//! Queues the signals that would end aforge while a command runs.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{PollFd, PollFlags, Timespec};

use crate::{Streams, sys};

const ENDING_SIGNALS: [Signal; 4] = [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP, Signal::SIGQUIT];

/// While this value lives, the signals that would end aforge are queued, so that the outcome is always recorded.
pub struct Signals {
    queue: SignalFd,
    mask_before: SigSet,
}

impl Signals {
    /// Starts to queue this thread's ending signals, except any that the process ignores.
    ///
    /// With [`Streams::Captured`] nothing is queued, because a server handles its own signals.
    pub fn hold(streams: Streams) -> io::Result<Self> {
        let mut held = SigSet::empty();
        if streams != Streams::Captured {
            for signal in ENDING_SIGNALS {
                if !sys::is_ignored(signal as i32) {
                    held.add(signal);
                }
            }
        }
        let mask_before = held.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        let queue = SignalFd::with_flags(&held, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
        Ok(Self { queue, mask_before })
    }

    /// Returns whether a signal is queued, and leaves it there.
    pub fn is_pending(&self) -> bool {
        let mut watched = [PollFd::new(&self.queue, PollFlags::IN)];
        rustix::event::poll(&mut watched, Some(&Timespec::default())) == Ok(1)
    }

    /// Returns the next queued signal, and whether the terminal sent it to the whole process group. Never waits.
    pub fn next(&self) -> Option<(i32, bool)> {
        let Ok(Some(signal)) = self.queue.read_signal() else {
            return None;
        };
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
