//! Wraps the `ptrace` requests with which the supervisor restarts an interrupted call.
//!
//! A request for a thread that has just died fails harmlessly, so most report nothing.

/// Says how a stopped thread goes on.
#[derive(Clone, Copy)]
pub(crate) enum Resume {
    /// It runs, and is still traced.
    Continue,
    /// It runs, and is no longer traced.
    Detach,
    /// It stays stopped until it gets `SIGCONT`, as job control asked.
    StayStopped,
}

fn request(request: libc::c_long, thread: i32, data: usize) -> bool {
    // SAFETY: every request that is made through this function takes `data` as a number, and touches no memory.
    unsafe { libc::syscall(libc::SYS_ptrace, request, thread, 0_usize, data) == 0 }
}

/// Starts to trace a thread, and the threads and forks that it makes. Does nothing where calls cannot be restarted.
pub(crate) fn seize(thread: i32) {
    if cfg!(target_arch = "x86_64") {
        let options = libc::PTRACE_O_TRACEEXEC | libc::PTRACE_O_TRACEFORK | libc::PTRACE_O_TRACECLONE;
        request(libc::PTRACE_SEIZE.into(), thread, options as usize);
    }
}

/// Asks a thread to stop. Returns false if this process does not trace it.
pub(crate) fn interrupt(thread: i32) -> bool {
    request(libc::PTRACE_INTERRUPT.into(), thread, 0)
}

/// Lets a stopped thread go on, and gives it `signal` unless that is zero.
pub(crate) fn resume(thread: i32, how: Resume, signal: i32) {
    let how = match how {
        Resume::Continue => libc::PTRACE_CONT,
        Resume::Detach => libc::PTRACE_DETACH,
        Resume::StayStopped => libc::PTRACE_LISTEN,
    };
    request(how.into(), thread, signal as usize);
}

/// If a signal has interrupted the stopped thread's call, and `is_wanted` accepts its number, makes the kernel restart
/// that call after the handler.
#[cfg(target_arch = "x86_64")]
pub(crate) fn restart_interrupted_call(thread: i32, is_wanted: fn(libc::c_long) -> bool) {
    const ERESTARTSYS: i64 = 512;
    const ERESTARTNOINTR: i64 = 513;
    // SAFETY: all zeroes is a valid `user_regs_struct`, and each request reads or writes exactly one of them.
    unsafe {
        let mut registers: libc::user_regs_struct = std::mem::zeroed();
        if libc::ptrace(libc::PTRACE_GETREGS, thread, 0_usize, &raw mut registers) == 0
            && registers.rax.cast_signed() == -ERESTARTSYS
            && is_wanted(registers.orig_rax.cast_signed())
        {
            registers.rax = (-ERESTARTNOINTR).cast_unsigned();
            libc::ptrace(libc::PTRACE_SETREGS, thread, 0_usize, &raw const registers);
        }
    }
}

/// On other processors the kernel has decided on the restart before a tracer is told, so no thread is traced.
#[cfg(not(target_arch = "x86_64"))]
pub(crate) fn restart_interrupted_call(_: i32, _: fn(libc::c_long) -> bool) {}
