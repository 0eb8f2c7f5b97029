//! Keeps the two ends of a run of quick requests on one processor.
//!
//! Waking a thread on an idle processor takes several times as long as the request itself, and only one end ever has
//! work to do.

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// Holds the calling thread on one processor, until it is released or dropped.
#[derive(Default)]
pub(crate) struct Affinity {
    /// The processor that the thread is held on, and those that it could use before.
    held: Option<(usize, CpuSet)>,
}

impl Affinity {
    /// Moves the thread to `processor`. If that fails, requests only take longer.
    pub(crate) fn hold_on(&mut self, processor: usize) {
        let usual = match self.held {
            Some((current, _)) if current == processor => return,
            Some((_, usual)) => Ok(usual),
            None => sched_getaffinity(None),
        };
        let Ok(usual) = usual else { return };
        if processor >= CpuSet::MAX_CPU {
            return;
        }
        let mut only = CpuSet::new();
        only.set(processor);
        if sched_setaffinity(None, &only).is_ok() {
            self.held = Some((processor, usual));
        }
    }

    /// Lets the thread run on its usual processors again.
    pub(crate) fn release(&mut self) {
        if let Some((_, usual)) = self.held.take() {
            // If this fails, the thread only has fewer processors.
            let _ = sched_setaffinity(None, &usual);
        }
    }
}

impl Drop for Affinity {
    fn drop(&mut self) {
        self.release();
    }
}
