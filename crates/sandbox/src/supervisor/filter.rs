//! The seccomp filter: which system calls are refused, and which are put to the supervisor.

use std::collections::BTreeMap;

use libc::*;
use seccompiler::SeccompCmpOp::{self, Eq, MaskedEq, Ne};
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCondition, SeccompFilter, SeccompRule,
    sock_filter,
};

use super::metadata::CHANGES_METADATA;
use crate::SandboxSpec;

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
/// Landlock does not cover extended attributes. The numbers are `setxattrat`, `removexattrat` and `file_setattr`.
const SETS_ATTRIBUTES: &[c_long] =
    &[SYS_setxattr, SYS_lsetxattr, SYS_fsetxattr, SYS_removexattr, SYS_lremovexattr, SYS_fremovexattr, 463, 466, 469];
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

/// Which calls the supervisor is able to answer.
#[derive(Clone, Copy)]
pub(super) struct Mediation {
    pub connections: bool,
    pub metadata: bool,
}

/// An argument's position, a comparison and a value.
type Test = (u8, SeccompCmpOp, u64);
/// A call matches if all its tests hold.
type Case = (c_long, Vec<Test>);

fn always(calls: &[c_long]) -> Vec<Case> {
    calls.iter().map(|&call| (call, Vec::new())).collect()
}

fn is(argument: u8, value: c_int) -> Test {
    (argument, Eq, value as u64)
}

fn is_not(argument: u8, value: c_int) -> Test {
    (argument, Ne, value as u64)
}

fn has(argument: u8, bits: c_int) -> Test {
    (argument, MaskedEq(bits as u64), bits as u64)
}

fn dangerous_arguments() -> Vec<Case> {
    let set_user_id = S_ISUID as c_int;
    let mut cases = vec![
        (SYS_unshare, vec![has(0, CLONE_NEWUSER)]),
        (SYS_clone, vec![has(0, CLONE_NEWUSER)]),
        // These two type into the caller's terminal.
        (SYS_ioctl, vec![is(1, TIOCSTI as c_int)]),
        (SYS_ioctl, vec![is(1, TIOCLINUX as c_int)]),
        // Fast Open connects without a call to `connect`.
        (SYS_sendto, vec![has(3, MSG_FASTOPEN)]),
        (SYS_sendmsg, vec![has(2, MSG_FASTOPEN)]),
        (SYS_sendmmsg, vec![has(3, MSG_FASTOPEN)]),
        (SYS_openat, vec![has(2, O_CREAT), has(3, set_user_id)]),
    ];
    cases.extend(
        CHANGES_METADATA.iter().filter_map(|call| Some((call.number, vec![has(call.mode_argument()?, set_user_id)]))),
    );
    cases
}

/// Only TCP, UDP, local sockets and the routing table are ever reachable: not MPTCP, SCTP, raw packets or vsock.
fn refused_sockets(spec: &SandboxSpec, mediation: Mediation) -> Vec<Case> {
    let (reach, of_kind) = (&spec.reach, |kind: c_int| (1, MaskedEq(SOCKET_KIND), kind as u64));
    let mut cases = vec![[AF_UNIX, AF_INET, AF_INET6, AF_NETLINK].map(|family| is_not(0, family)).to_vec()];
    cases.push(vec![
        is(0, AF_NETLINK),
        is_not(2, NETLINK_ROUTE),
        is_not(2, if spec.observes { NETLINK_SOCK_DIAG } else { NETLINK_ROUTE }),
    ]);
    for family in [AF_INET, AF_INET6] {
        cases.push(vec![is(0, family), is_not(2, 0), is_not(2, IPPROTO_TCP), is_not(2, IPPROTO_UDP)]);
        // With protocol zero, the last two would be SCTP and DCCP. The other kinds take a capability.
        let is_kept_to_proxy = reach.proxy_port.is_some() && crate::sys::landlock_version() >= LANDLOCK_COVERS_PORTS;
        let may_stream = mediation.connections || reach.remote || !reach.local_ports.is_empty() || is_kept_to_proxy;
        let kinds =
            [(SOCK_STREAM, may_stream), (SOCK_DGRAM, reach.remote), (SOCK_SEQPACKET, false), (SOCK_DCCP, false)];
        let refused = kinds.into_iter().filter(|(_, is_allowed)| !is_allowed).map(|(kind, _)| kind);
        cases.extend(refused.map(|kind| vec![is(0, family), of_kind(kind)]));
    }
    if crate::sys::landlock_version() < LANDLOCK_COVERS_SOCKETS {
        cases.extend([SOCK_DGRAM, SOCK_RAW].map(|kind| vec![is(0, AF_UNIX), of_kind(kind)]));
        cases.extend((!mediation.connections && reach.sockets.is_empty()).then(|| vec![is(0, AF_UNIX)]));
    }
    cases.into_iter().map(|tests| (SYS_socket, tests)).collect()
}

/// What ends isolated code, and what it is only refused. The second are ways to hold memory that no limit counts.
fn beyond_isolation() -> [Vec<Case>; 2] {
    let new_process = (SYS_clone, vec![(0, MaskedEq(CLONE_THREAD as u64), 0)]);
    let ending = [always(OLD_FORKS), always(&[SYS_socket]), vec![new_process]].concat();
    let stores =
        always(&[SYS_memfd_create, SYS_memfd_secret, SYS_shmget, SYS_shmat, SYS_msgget, SYS_semget, SYS_mq_open]);
    [ending, [stores, vec![(SYS_mmap, vec![has(3, MAP_SHARED)])]].concat()]
}

pub(super) fn compile(spec: &SandboxSpec, mediation: Mediation) -> Result<BpfProgram, BackendError> {
    let (mut mediated, mut unsupported, mut missing) = (Vec::new(), Vec::new(), always(MISSING));
    if mediation.connections {
        mediated.extend(always(&[SYS_connect, SYS_listen]));
    }
    if mediation.connections && spec.signals_jobs {
        mediated.extend(always(&[SYS_kill]));
        missing.extend(always(&[SYS_pidfd_send_signal]));
    }
    if mediation.metadata {
        mediated.extend(CHANGES_METADATA.iter().map(|call| (call.number, Vec::new())));
        unsupported.extend(always(SETS_ATTRIBUTES));
        unsupported.push((SYS_ioctl, vec![is(1, FS_IOC_SETFLAGS as c_int)]));
        missing.extend(always(OLD_TIME_SETTERS));
    }
    let errno = |number: c_int| SECCOMP_RET_ERRNO | number as u32;
    let [ending, uncounted] = if spec.is_isolated { beyond_isolation() } else { Default::default() };
    let groups = [
        (ending, SECCOMP_RET_KILL_PROCESS),
        ([always(REFUSED), dangerous_arguments(), uncounted].concat(), errno(EPERM)),
        (refused_sockets(spec, mediation), errno(EACCES)),
        (missing, errno(ENOSYS)),
        (unsupported, errno(EOPNOTSUPP)),
        (mediated, SECCOMP_RET_USER_NOTIF),
    ];
    // The x32 calls share this architecture's tag and have numbers of their own.
    let mut program = vec![
        instruction(BPF_LD | BPF_W | BPF_ABS, 0),
        sock_filter { jf: 1, ..instruction(BPF_JMP | BPF_JGE | BPF_K, X32_CALLS) },
        instruction(BPF_RET | BPF_K, errno(ENOSYS)),
    ];
    for (cases, answer) in groups.into_iter().filter(|(cases, _)| !cases.is_empty()) {
        program.extend(section(cases, answer)?);
    }
    program.push(instruction(BPF_RET | BPF_K, SECCOMP_RET_ALLOW));
    Ok(program)
}

/// Seccompiler gives a filter one answer, and cannot name the listener. So each answer is compiled by itself, and
/// where that filter would allow a call, it goes on to the next.
fn section(cases: Vec<Case>, answer: u32) -> Result<BpfProgram, BackendError> {
    let mut rules: BTreeMap<c_long, Vec<SeccompRule>> = BTreeMap::new();
    for (call, tests) in cases {
        let condition = |(argument, comparison, value): Test| {
            SeccompCondition::new(argument, SeccompCmpArgLen::Dword, comparison, value & 0xffff_ffff)
        };
        let conditions = tests.into_iter().map(condition).collect::<Result<Vec<_>, _>>()?;
        rules
            .entry(call)
            .or_default()
            .extend((!conditions.is_empty()).then(|| SeccompRule::new(conditions)).transpose()?);
    }
    let filter =
        SeccompFilter::new(rules, SeccompAction::Allow, SeccompAction::Log, std::env::consts::ARCH.try_into()?)?;
    let mut program = BpfProgram::try_from(filter)?;
    for (left, step) in program.iter_mut().rev().enumerate().filter(|(_, step)| u32::from(step.code) == BPF_RET | BPF_K)
    {
        match step.k {
            SECCOMP_RET_ALLOW => *step = instruction(BPF_JMP | BPF_JA, left as u32),
            SECCOMP_RET_LOG => step.k = answer,
            _ => {}
        }
    }
    Ok(program)
}

fn instruction(code: u32, operand: u32) -> sock_filter {
    sock_filter { code: code as u16, jt: 0, jf: 0, k: operand }
}
