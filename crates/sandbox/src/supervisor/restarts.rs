//! Keeps a signal from failing a call that waits for the supervisor.
//!
//! Until the supervisor has received a call, a signal interrupts it. If the handler lacks `SA_RESTART`, the program
//! then sees `EINTR` from a call such as `mkdir`, which never fails that way by itself. So a process that installs such a
//! handler is traced, and the supervisor has the kernel restart the call. Tracing ends when the process runs another
//! program, or when a debugger wants it.

use std::collections::HashMap;

use rustix::io::Errno;

use super::calls::{Call, Reply};
use crate::sys::tracing::{self, Resume};

/// A program may get these signals again and again as it works. The others end it, or come from a person.
pub(super) const RECURRING_SIGNALS: [i32; 11] = [
    libc::SIGCHLD,
    libc::SIGALRM,
    libc::SIGVTALRM,
    libc::SIGPROF,
    libc::SIGIO,
    libc::SIGURG,
    libc::SIGWINCH,
    libc::SIGUSR1,
    libc::SIGUSR2,
    FIRST_FREE_REALTIME_SIGNAL,
    FIRST_FREE_REALTIME_SIGNAL + 1,
];
/// The C library keeps the two before this for itself.
const FIRST_FREE_REALTIME_SIGNAL: i32 = 34;
/// The kernel restarts a call that ends with this, whatever the signal handler asks.
const ERESTARTNOINTR: i32 = 513;

/// Traces the processes whose calls a signal could fail.
#[derive(Default)]
pub(super) struct Restarter {
    /// These threads are let go at their next stop. A debugger's call may be waiting for that.
    leaving: HashMap<i32, Option<Call>>,
}

impl Restarter {
    /// Looks at a call to `rt_sigaction`, and traces the caller if the new handler does not restart calls.
    pub(super) fn note_handler(call: &Call) {
        let Ok(action) = call.bytes_at(call.argument(1), 16) else { return };
        let [handler, flags] = action.as_chunks::<8>().0 else { return };
        let has_handler = u64::from_ne_bytes(*handler) > libc::SIG_IGN as u64;
        if !has_handler || u64::from_ne_bytes(*flags) & libc::SA_RESTART as u64 != 0 {
            return;
        }
        let Ok(threads) = std::fs::read_dir(format!("/proc/{}/task", call.thread)) else { return };
        for thread in threads.flatten() {
            if let Some(id) = thread.file_name().to_str().and_then(|name| name.parse().ok()) {
                tracing::seize(id);
            }
        }
    }

    /// Answers a call to `ptrace`. A thread can have only one tracer, so the supervisor first lets it go.
    pub(super) fn make_way(&mut self, call: Call) {
        let wants_tracer = call.argument(0) == libc::PTRACE_TRACEME as u64;
        let thread = if wants_tracer { call.thread as i32 } else { call.argument(1) as i32 };
        if !tracing::interrupt(thread) {
            call.reply(Ok(Reply::Continue));
            return;
        }
        if wants_tracer {
            // The caller stops on its way out of this call, and makes it again once it is free.
            self.leaving.insert(thread, None);
            call.reply(Err(Errno::from_raw_os_error(ERESTARTNOINTR)));
            return;
        }
        self.leaving.insert(thread, Some(call));
    }

    /// Lets a debugger's call go on if the thread that it waits for has ended.
    pub(super) fn note_exit(&mut self, thread: i32) {
        if let Some(Some(call)) = self.leaving.remove(&thread) {
            call.reply(Ok(Reply::Continue));
        }
    }

    /// Resumes a traced thread that has stopped with the raw wait status `status`.
    pub(super) fn resume(&mut self, thread: i32, status: i32) {
        let event = status >> 16;
        let stop_signal = libc::WSTOPSIG(status);
        // With no event, the thread is about to be given the signal.
        let signal = if event == 0 { stop_signal } else { 0 };
        if event == 0 {
            tracing::restart_interrupted_call(thread, super::filter::is_restartable);
        }
        if self.leaving.contains_key(&thread) || event == libc::PTRACE_EVENT_EXEC {
            tracing::resume(thread, Resume::Detach, signal);
            self.note_exit(thread);
            return;
        }
        let is_job_stop = event == libc::PTRACE_EVENT_STOP && stop_signal != libc::SIGTRAP;
        tracing::resume(thread, if is_job_stop { Resume::StayStopped } else { Resume::Continue }, signal);
    }
}
