//! Builds the seccomp filter, which decides which system calls are refused and which are passed to the supervisor.

use std::collections::BTreeMap;

use aforge_core::Tier;
use libc::*;
use seccompiler::SeccompCmpOp::{self, Eq, MaskedEq, Ne};
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCondition, SeccompFilter, SeccompRule,
    sock_filter,
};

use super::metadata::CHANGES_METADATA;
use super::restarts::RECURRING_SIGNALS;
use super::writes::WRITES_PATHS;
use crate::{SandboxSpec, sys};

const REFUSED: &[c_long] = &[
    // Mounts and namespaces could rearrange what the rules were written for.
    SYS_mount,
    SYS_umount2,
    SYS_pivot_root,
    SYS_chroot,
    SYS_fsopen,
    SYS_fsmount,
    SYS_fspick,
    SYS_move_mount,
    SYS_open_tree,
    SYS_mount_setattr,
    SYS_setns,
    SYS_open_by_handle_at,
    // The kernel's keyrings hold the session's credentials.
    SYS_add_key,
    SYS_keyctl,
    SYS_request_key,
    // Large parts of the kernel that no build needs.
    SYS_bpf,
    SYS_perf_event_open,
    SYS_userfaultfd,
    SYS_kexec_load,
    SYS_init_module,
    SYS_finit_module,
    SYS_delete_module,
    SYS_reboot,
    SYS_swapon,
    SYS_swapoff,
    SYS_syslog,
    SYS_acct,
];
/// A filter cannot see the arguments of these. Told that they are missing, programs use older calls.
const MISSING: &[c_long] = &[SYS_clone3, SYS_io_uring_setup, SYS_io_uring_enter, SYS_io_uring_register];
/// The supervisor knows only the older forms of `setxattrat`, `removexattrat` and `file_setattr`.
const NEW_ATTRIBUTE_SETTERS: &[c_long] = &[463, 466, 469];
/// These are the calls that open a path, each with the positions of its flags and its mode.
const OPENS: &[(c_long, u8, u8)] = &[
    (SYS_openat, 2, 3),
    #[cfg(target_arch = "x86_64")]
    (SYS_open, 1, 2),
];
/// These calls make a file, and have its mode at this position.
const MAKES_FILE: &[(c_long, u8)] = &[
    (SYS_mknodat, 2),
    #[cfg(target_arch = "x86_64")]
    (SYS_mknod, 1),
    #[cfg(target_arch = "x86_64")]
    (SYS_creat, 1),
];
#[cfg(target_arch = "x86_64")]
const OLD_TIME_SETTERS: &[c_long] = &[SYS_utime, SYS_utimes, SYS_futimesat];
#[cfg(not(target_arch = "x86_64"))]
const OLD_TIME_SETTERS: &[c_long] = &[];

#[cfg(target_arch = "x86_64")]
const OLD_FORKS: &[c_long] = &[SYS_fork, SYS_vfork];
#[cfg(not(target_arch = "x86_64"))]
const OLD_FORKS: &[c_long] = &[];

const SOCKET_KIND: u64 = 0xf;
const LANDLOCK_COVERS_PORTS: u32 = 4;
/// From this version Landlock covers messages sent to a named socket.
const LANDLOCK_COVERS_SOCKETS: u32 = 9;
const X32_CALLS: u32 = 0x4000_0000;

/// Says which calls the supervisor is able to answer.
#[derive(Clone, Copy)]
pub(super) struct Mediation {
    /// The supervisor can take the command's sockets, and so can connect and listen for it.
    pub connections: bool,
    /// The supervisor changes modes, owners and times for the command.
    pub metadata: bool,
    /// The supervisor writes paths for the command, and reports each write to the journal.
    pub writes: bool,
}

/// Compares one argument of a system call with a value.
#[derive(Clone)]
struct Condition {
    argument: u8,
    comparison: SeccompCmpOp,
    value: u64,
}

/// Matches a system call if all of the conditions hold.
#[derive(Clone)]
struct Case {
    call: c_long,
    conditions: Vec<Condition>,
}

fn when(call: c_long, conditions: &[Condition]) -> Case {
    Case { call, conditions: conditions.to_vec() }
}

fn always(calls: &[c_long]) -> Vec<Case> {
    calls.iter().map(|&call| when(call, &[])).collect()
}

fn is(argument: u8, value: c_int) -> Condition {
    Condition { argument, comparison: Eq, value: value as u64 }
}

fn is_not(argument: u8, value: c_int) -> Condition {
    Condition { argument, comparison: Ne, value: value as u64 }
}

fn has(argument: u8, bits: c_int) -> Condition {
    Condition { argument, comparison: MaskedEq(bits as u64), value: bits as u64 }
}

fn lacks(argument: u8, bits: c_int) -> Condition {
    Condition { argument, comparison: MaskedEq(bits as u64), value: 0 }
}

/// Matches a call to `socket` for this family and kind, whatever flags come with the kind.
fn socket_of_kind(family: c_int, kind: c_int) -> Case {
    let is_kind = Condition { argument: 1, comparison: MaskedEq(SOCKET_KIND), value: kind as u64 };
    when(SYS_socket, &[is(0, family), is_kind])
}

fn dangerous_arguments() -> Vec<Case> {
    let set_user_id = S_ISUID as c_int;
    let mut cases = vec![
        when(SYS_unshare, &[has(0, CLONE_NEWUSER)]),
        when(SYS_clone, &[has(0, CLONE_NEWUSER)]),
        // These two type into the caller's terminal.
        when(SYS_ioctl, &[is(1, TIOCSTI as c_int)]),
        when(SYS_ioctl, &[is(1, TIOCLINUX as c_int)]),
        // Fast Open connects without a call to `connect`.
        when(SYS_sendto, &[has(3, MSG_FASTOPEN)]),
        when(SYS_sendmsg, &[has(2, MSG_FASTOPEN)]),
        when(SYS_sendmmsg, &[has(3, MSG_FASTOPEN)]),
    ];
    for &(call, flags, mode) in OPENS {
        cases.push(when(call, &[has(flags, O_CREAT), has(mode, set_user_id)]));
        cases.push(when(call, &[has(flags, O_TMPFILE), has(mode, set_user_id)]));
    }
    for &(call, mode) in MAKES_FILE {
        cases.push(when(call, &[has(mode, set_user_id)]));
    }
    for call in CHANGES_METADATA {
        if let Some(mode) = call.mode_argument() {
            cases.push(when(call.number, &[has(mode, set_user_id)]));
        }
    }
    cases
}

/// Only TCP, UDP, local sockets and the routing table are ever reachable: not MPTCP, SCTP, raw packets or vsock.
fn refused_sockets(spec: &SandboxSpec, mediation: Mediation) -> Vec<Case> {
    let reach = &spec.reach;
    let other_netlink = if spec.observes { NETLINK_SOCK_DIAG } else { NETLINK_ROUTE };
    let mut cases = vec![
        when(SYS_socket, &[is_not(0, AF_UNIX), is_not(0, AF_INET), is_not(0, AF_INET6), is_not(0, AF_NETLINK)]),
        when(SYS_socket, &[is(0, AF_NETLINK), is_not(2, NETLINK_ROUTE), is_not(2, other_netlink)]),
    ];
    for family in [AF_INET, AF_INET6] {
        cases.push(when(SYS_socket, &[is(0, family), is_not(2, 0), is_not(2, IPPROTO_TCP), is_not(2, IPPROTO_UDP)]));
        let is_kept_to_proxy = reach.proxy_port.is_some() && sys::landlock_version() >= LANDLOCK_COVERS_PORTS;
        let may_stream = mediation.connections || reach.remote || !reach.local_ports.is_empty() || is_kept_to_proxy;
        if !may_stream {
            cases.push(socket_of_kind(family, SOCK_STREAM));
        }
        if !reach.remote {
            cases.push(socket_of_kind(family, SOCK_DGRAM));
        }
        // With protocol zero, these two would be SCTP and DCCP. The other kinds take a capability.
        cases.push(socket_of_kind(family, SOCK_SEQPACKET));
        cases.push(socket_of_kind(family, SOCK_DCCP));
    }
    if sys::landlock_version() < LANDLOCK_COVERS_SOCKETS {
        cases.push(socket_of_kind(AF_UNIX, SOCK_DGRAM));
        cases.push(socket_of_kind(AF_UNIX, SOCK_RAW));
        if !mediation.connections && reach.sockets.is_empty() {
            cases.push(when(SYS_socket, &[is(0, AF_UNIX)]));
        }
    }
    cases
}

/// Matches each call that the write journal must see. Opening a file only to read it is not among them.
fn journaled() -> Vec<Case> {
    let mut cases = always(WRITES_PATHS);
    for &(call, flags, _) in OPENS {
        for flag in [O_WRONLY, O_RDWR, O_CREAT, O_TRUNC] {
            cases.push(when(call, &[has(flags, flag), lacks(flags, O_PATH)]));
        }
    }
    for call in CHANGES_METADATA {
        if !call.sets_only_times() {
            cases.push(when(call.number, &[]));
        }
    }
    cases.push(when(SYS_landlock_restrict_self, &[]));
    for signal in RECURRING_SIGNALS {
        cases.push(when(SYS_rt_sigaction, &[is(0, signal), is_not(1, 0)]));
    }
    for request in [PTRACE_TRACEME, PTRACE_ATTACH, PTRACE_SEIZE] {
        cases.push(when(SYS_ptrace, &[is(0, request as c_int)]));
    }
    cases
}

/// Returns whether a signal can interrupt this call only because it waits for the supervisor.
pub(super) fn is_restartable(number: c_long) -> bool {
    let others = [SYS_listen, SYS_kill, SYS_rt_sigaction, SYS_ptrace, SYS_landlock_restrict_self];
    others.contains(&number)
        || WRITES_PATHS.contains(&number)
        || OPENS.iter().any(|(call, ..)| *call == number)
        || CHANGES_METADATA.iter().any(|call| call.number == number)
}

/// Isolated code is killed if it starts a process or opens a socket.
fn fatal_when_isolated() -> Vec<Case> {
    let mut cases = always(OLD_FORKS);
    cases.push(when(SYS_socket, &[]));
    cases.push(when(SYS_clone, &[lacks(0, CLONE_THREAD)]));
    cases
}

/// Isolated code is refused the ways to hold memory that no limit counts.
fn refused_when_isolated() -> Vec<Case> {
    let mut cases =
        always(&[SYS_memfd_create, SYS_memfd_secret, SYS_shmget, SYS_shmat, SYS_msgget, SYS_semget, SYS_mq_open]);
    cases.push(when(SYS_mmap, &[has(3, MAP_SHARED)]));
    cases
}

/// Compiles the filter for one command. A call that matches no case is allowed.
pub(super) fn compile(spec: &SandboxSpec, mediation: Mediation) -> Result<BpfProgram, BackendError> {
    let mut fatal = Vec::new();
    let mut refused = [always(REFUSED), dangerous_arguments()].concat();
    let mut missing = always(MISSING);
    let mut unsupported = Vec::new();
    let mut mediated = Vec::new();
    if mediation.connections {
        mediated.extend(always(&[SYS_connect, SYS_listen]));
    }
    if mediation.connections && spec.signals_jobs {
        mediated.extend(always(&[SYS_kill]));
        missing.extend(always(&[SYS_pidfd_send_signal]));
    }
    if mediation.metadata {
        mediated.extend(CHANGES_METADATA.iter().map(|call| when(call.number, &[])));
        unsupported.push(when(SYS_ioctl, &[is(1, FS_IOC_SETFLAGS as c_int)]));
        missing.extend(always(OLD_TIME_SETTERS));
    }
    if mediation.metadata || mediation.writes {
        missing.extend(always(NEW_ATTRIBUTE_SETTERS));
    }
    let mut ignored = Vec::new();
    if mediation.writes {
        mediated.extend(journaled());
        if spec.tier == Tier::Landlock && !spec.layout.substitutes.is_empty() {
            let opens_file = |&(call, flags, _)| when(call, &[lacks(flags, O_PATH | O_DIRECTORY)]);
            mediated.extend(OPENS.iter().map(opens_file));
        }
        // Its flags are in memory, where a filter cannot tell reading from writing.
        missing.push(when(SYS_openat2, &[]));
        // The supervisor could not read the paths of a process that had made itself undumpable.
        ignored.push(when(SYS_prctl, &[is(0, PR_SET_DUMPABLE), is(1, 0)]));
    }
    if spec.is_isolated {
        fatal.extend(fatal_when_isolated());
        refused.extend(refused_when_isolated());
    }
    let errno = |number: c_int| SECCOMP_RET_ERRNO | number as u32;
    // The first group that matches a call decides it.
    let groups = [
        (fatal, SECCOMP_RET_KILL_PROCESS),
        (refused, errno(EPERM)),
        (refused_sockets(spec, mediation), errno(EACCES)),
        (missing, errno(ENOSYS)),
        (unsupported, errno(EOPNOTSUPP)),
        (ignored, errno(0)),
        (mediated, SECCOMP_RET_USER_NOTIF),
    ];
    // The x32 calls share this architecture's tag and have numbers of their own.
    let mut program = vec![
        instruction(BPF_LD | BPF_W | BPF_ABS, 0),
        sock_filter { jf: 1, ..instruction(BPF_JMP | BPF_JGE | BPF_K, X32_CALLS) },
        instruction(BPF_RET | BPF_K, errno(ENOSYS)),
    ];
    for (cases, answer) in groups {
        if !cases.is_empty() {
            program.extend(section(cases, answer)?);
        }
    }
    program.push(instruction(BPF_RET | BPF_K, SECCOMP_RET_ALLOW));
    Ok(program)
}

/// Seccompiler gives a filter one answer, and cannot name the listener. So each answer is compiled by itself, and
/// where that filter would allow a call, it goes on to the next.
fn section(cases: Vec<Case>, answer: u32) -> Result<BpfProgram, BackendError> {
    let mut rules: BTreeMap<c_long, Vec<SeccompRule>> = BTreeMap::new();
    for case in cases {
        let mut conditions = Vec::new();
        for Condition { argument, comparison, value } in case.conditions {
            conditions.push(SeccompCondition::new(argument, SeccompCmpArgLen::Dword, comparison, value & 0xffff_ffff)?);
        }
        // To seccompiler, a call that is listed with no rules always matches.
        let rules_of_call = rules.entry(case.call).or_default();
        if !conditions.is_empty() {
            rules_of_call.push(SeccompRule::new(conditions)?);
        }
    }
    let filter =
        SeccompFilter::new(rules, SeccompAction::Allow, SeccompAction::Log, std::env::consts::ARCH.try_into()?)?;
    let mut program = BpfProgram::try_from(filter)?;
    for (steps_after, step) in program.iter_mut().rev().enumerate() {
        if u32::from(step.code) != BPF_RET | BPF_K {
            continue;
        }
        match step.k {
            SECCOMP_RET_ALLOW => *step = instruction(BPF_JMP | BPF_JA, steps_after as u32),
            SECCOMP_RET_LOG => step.k = answer,
            _ => {}
        }
    }
    Ok(program)
}

fn instruction(code: u32, operand: u32) -> sock_filter {
    sock_filter { code: code as u16, jt: 0, jf: 0, k: operand }
}
