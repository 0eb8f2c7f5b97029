//! Wraps the system calls that have no safe wrapper.

pub(crate) mod tracing;

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use seccompiler::sock_filter;

const LANDLOCK_CREATE_RULESET_VERSION: libc::c_uint = 1;
const SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP: libc::c_ulong = 1;

fn checked(result: libc::c_long) -> io::Result<libc::c_long> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// Returns the kernel's Landlock ABI version, or zero if the kernel has no Landlock.
pub fn landlock_version() -> u32 {
    static VERSION: std::sync::LazyLock<u32> = std::sync::LazyLock::new(|| {
        // SAFETY: with this flag the kernel reads no memory and makes no descriptor.
        let version = unsafe {
            libc::syscall(libc::SYS_landlock_create_ruleset, 0_usize, 0_usize, LANDLOCK_CREATE_RULESET_VERSION)
        };
        version.try_into().unwrap_or(0)
    });
    *VERSION
}

/// Says whether a filter passes calls to a supervisor, and how their callers wait.
#[derive(Clone, Copy)]
pub(crate) enum Listener {
    None,
    /// A signal can restart a call that has already been carried out, so only calls that bear that may be passed on.
    Interruptible,
    /// This takes Linux 5.19.
    Steady,
}

impl Listener {
    fn flags(self) -> libc::c_ulong {
        match self {
            Self::None => 0,
            Self::Interruptible => libc::SECCOMP_FILTER_FLAG_NEW_LISTENER,
            Self::Steady => libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV,
        }
    }

    /// Says whether the kernel knows this kind. It looks at the flags before it looks for the filter.
    pub(crate) fn is_known(self) -> bool {
        let no_filter = std::ptr::null::<libc::sock_fprog>();
        // SAFETY: the kernel refuses a null pointer, and changes nothing.
        let result =
            unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, self.flags(), no_filter) };
        checked(result).is_err_and(|error| error.raw_os_error() == Some(libc::EFAULT))
    }
}

/// Installs a seccomp filter on this thread, and returns its listener's descriptor if it has one.
pub(crate) fn install_filter(filter: &[sock_filter], listener: Listener) -> io::Result<Option<OwnedFd>> {
    let length = filter.len().try_into().map_err(|_| io::ErrorKind::InvalidInput)?;
    let program = libc::sock_fprog { len: length, filter: filter.as_ptr().cast_mut().cast() };
    // SAFETY: both `sock_filter` types have the kernel's layout, and the kernel only copies `len` of them.
    let result = unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, listener.flags(), &program) };
    let descriptor = checked(result)?;
    if matches!(listener, Listener::None) {
        return Ok(None);
    }
    // SAFETY: the kernel has just made this descriptor, so nothing else owns it.
    Ok(Some(unsafe { OwnedFd::from_raw_fd(descriptor as RawFd) }))
}

/// Says whether any seccomp filter binds this thread.
pub(crate) fn has_filter() -> bool {
    // SAFETY: this call takes no pointer.
    unsafe { libc::prctl(libc::PR_GET_SECCOMP) != 0 }
}

/// Waits for the next system call that the filter passes to the supervisor.
pub(crate) fn receive_call(listener: BorrowedFd<'_>) -> io::Result<libc::seccomp_notif> {
    let data = libc::seccomp_data { nr: 0, arch: 0, instruction_pointer: 0, args: [0; 6] };
    let mut call = libc::seccomp_notif { id: 0, pid: 0, flags: 0, data };
    // SAFETY: the request's number encodes the size of `seccomp_notif`, and the kernel writes no more than that.
    checked(unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &mut call) }.into())?;
    Ok(call)
}

/// Returns whether the caller of call `id` still waits, which proves that its process id has not been reused.
pub(crate) fn is_waiting(listener: BorrowedFd<'_>, id: u64) -> bool {
    // SAFETY: the kernel reads one `u64` from the pointer.
    unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &id) == 0 }
}

/// Makes call `id` fail with `errno`, or succeed if `errno` is zero.
///
/// A caller that has died meanwhile needs no answer, so failure is not reported.
pub(crate) fn answer_call(listener: BorrowedFd<'_>, id: u64, errno: i32) {
    send_answer(listener, libc::seccomp_notif_resp { id, val: 0, error: errno.saturating_neg(), flags: 0 });
}

/// Has the kernel make call `id` itself, with whatever its arguments point to by then.
pub(crate) fn continue_call(listener: BorrowedFd<'_>, id: u64) {
    let flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32;
    send_answer(listener, libc::seccomp_notif_resp { id, val: 0, error: 0, flags });
}

/// Gives the caller of call `id` a copy of `file`, and makes the call return its number.
pub(crate) fn answer_with_file(listener: BorrowedFd<'_>, id: u64, file: OwnedFd, closes_on_exec: bool) {
    // Nobody can run a program that is open for writing, so for a program the caller waits until this copy is closed.
    let is_program = rustix::fs::fstat(&file).is_ok_and(|status| status.st_mode & 0o111 != 0);
    let addition = libc::seccomp_notif_addfd {
        id,
        flags: if is_program { 0 } else { libc::SECCOMP_ADDFD_FLAG_SEND as u32 },
        srcfd: file.as_raw_fd().cast_unsigned(),
        newfd: 0,
        newfd_flags: if closes_on_exec { libc::O_CLOEXEC.cast_unsigned() } else { 0 },
    };
    // SAFETY: the kernel reads one `seccomp_notif_addfd` from the pointer.
    let added =
        checked(unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_ADDFD, &addition) }.into());
    drop(file);
    match added {
        Ok(number) if is_program => {
            send_answer(listener, libc::seccomp_notif_resp { id, val: number, error: 0, flags: 0 })
        }
        Ok(_) => {}
        Err(error) => answer_call(listener, id, error.raw_os_error().unwrap_or(libc::EMFILE)),
    }
}

fn send_answer(listener: BorrowedFd<'_>, answer: libc::seccomp_notif_resp) {
    // SAFETY: the kernel reads one `seccomp_notif_resp` from the pointer.
    unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &answer) };
}

/// Copies memory of `thread` into `buffer`, and returns how much was copied. The copy ends where the mapping does.
pub(crate) fn read_memory(thread: u32, address: u64, buffer: &mut [u8]) -> io::Result<usize> {
    let local = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
    let remote = libc::iovec { iov_base: std::ptr::without_provenance_mut(address as usize), iov_len: buffer.len() };
    // SAFETY: the kernel writes only into `buffer`, and takes the other address as one in the other process.
    let length =
        checked(unsafe { libc::process_vm_readv(thread.cast_signed(), &local, 1, &remote, 1, 0) } as libc::c_long)?;
    Ok(length as usize)
}

/// Has a caller and the supervisor take turns on one processor. Before Linux 6.6 this does nothing.
pub(crate) fn wake_on_same_processor(listener: BorrowedFd<'_>) {
    let flag = SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP;
    // SAFETY: this request takes its argument as a number, and touches no memory.
    unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS, flag) };
}

/// Takes the descriptor that the parent left open, and stops every other from reaching a child.
pub(crate) fn take_inherited(descriptor: RawFd) -> io::Result<OwnedFd> {
    for entry in std::fs::read_dir("/proc/self/fd")? {
        if let Some(open) = descriptor_number(&entry?)
            && open > libc::STDERR_FILENO
        {
            // SAFETY: this changes only a flag, which has no bearing on whoever owns the descriptor in this process.
            unsafe { libc::fcntl(open, libc::F_SETFD, libc::FD_CLOEXEC) };
        }
    }
    // SAFETY: duplicating touches no memory, and fails cleanly if the number is not open.
    let copy = checked(unsafe { libc::fcntl(descriptor, libc::F_DUPFD_CLOEXEC, 3) }.into())?;
    // SAFETY: the copy is new, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(copy as RawFd) })
}

/// Returns whether this process ignores `signal`, as it ignores SIGHUP under `nohup`.
pub(crate) fn is_ignored(signal: i32) -> bool {
    // SAFETY: all zeroes is a valid `sigaction`, and with no new action the call only fills in the old one.
    unsafe {
        let mut current: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut current) == 0 && current.sa_sigaction == libc::SIG_IGN
    }
}

/// Leaves `descriptors` open in the child, and gives it a session of its own if asked.
pub(crate) fn pass_descriptors(command: &mut Command, descriptors: Vec<OwnedFd>, own_session: bool) {
    let prepare = move || {
        for descriptor in &descriptors {
            rustix::io::fcntl_setfd(descriptor, rustix::io::FdFlags::empty())?;
        }
        if own_session {
            rustix::process::setsid()?;
        }
        Ok(())
    };
    // SAFETY: the hook runs between fork and exec. It makes only system calls, allocates nothing and takes no lock.
    unsafe { command.pre_exec(prepare) };
}

/// Makes `terminal` the controlling terminal of `command`, which must have been given a session of its own.
pub(crate) fn give_terminal(command: &mut Command, terminal: OwnedFd) {
    let take = move || Ok(rustix::process::ioctl_tiocsctty(&terminal)?);
    // SAFETY: the hook runs between fork and exec. It makes one system call, allocates nothing and takes no lock.
    unsafe { command.pre_exec(take) };
}

/// Runs `confine` in the child before its program starts. Refuses if this process has a second thread.
pub(crate) fn before_exec(
    command: &mut Command,
    confine: impl FnMut() -> io::Result<()> + Send + Sync + 'static,
) -> io::Result<()> {
    require_one_thread()?;
    // SAFETY: with one thread no lock can be held across the fork, so the hook may allocate. The supervisor starts its
    // child before it starts any thread.
    unsafe { command.pre_exec(confine) };
    Ok(())
}

/// Forks, and returns the child's id in the parent and `None` in the child. Refuses if this process has a second
/// thread.
pub(crate) fn fork() -> io::Result<Option<i32>> {
    require_one_thread()?;
    // SAFETY: with one thread no lock can be held across the fork, so the child is a whole copy of this process.
    let child = checked(unsafe { libc::fork() }.into())?;
    if child == 0 {
        return Ok(None);
    }
    Ok(Some(child as i32))
}

/// Fails unless this process has one thread. A thread that has been told to stop gets a moment to do so.
fn require_one_thread() -> io::Result<()> {
    for _ in 0..500 {
        if std::fs::read_dir("/proc/self/task")?.count() == 1 {
            return Ok(());
        }
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    Err(io::Error::other("this process has more than one thread"))
}

/// Flushes the standard output and exits, without running destructors or exit handlers.
///
/// The kernel then frees the memory that the allocator would first hand back piece by piece.
pub fn exit_at_once(status: u8) -> ! {
    let _ = io::Write::flush(&mut io::stdout());
    // SAFETY: no code of this process runs afterwards, so nothing can see what was left undone.
    unsafe { libc::_exit(status.into()) }
}

/// Makes the process exit with `STATUS` where it would abort, as it does when memory or its stack runs out.
pub fn exit_on_abort<const STATUS: u8>() {
    extern "C" fn exit<const STATUS: u8>(_signal: i32) {
        // SAFETY: `_exit` may be called in a signal's handler.
        unsafe { libc::_exit(STATUS.into()) }
    }
    // SAFETY: the handler has the type that `signal` expects, and touches no memory.
    unsafe { libc::signal(libc::SIGABRT, exit::<STATUS> as *const () as libc::sighandler_t) };
}

/// Closes every descriptor above the standard streams. Whoever waits for the end of an inherited pipe would otherwise
/// wait for this process.
///
/// # Precondition
///
/// Call this first in a newly executed process, before it opens any file or starts any thread. The function cannot tell
/// an inherited descriptor from one that a `File` or a socket owns. Such an owner would go on to use and close a number
/// that may by then belong to another file.
pub(crate) fn close_inherited() -> io::Result<()> {
    let listing = std::fs::read_dir("/proc/self/fd")?;
    let descriptors: Vec<RawFd> = listing.flatten().filter_map(|entry| descriptor_number(&entry)).collect();
    for descriptor in descriptors {
        if descriptor > libc::STDERR_FILENO {
            // SAFETY: by this function's precondition nothing in this process owns a descriptor yet, and the listing's
            // own is closed already.
            unsafe { libc::close(descriptor) };
        }
    }
    Ok(())
}

/// Returns the descriptor that an entry of `/proc/self/fd` stands for.
fn descriptor_number(entry: &std::fs::DirEntry) -> Option<RawFd> {
    entry.file_name().to_str()?.parse().ok()
}
